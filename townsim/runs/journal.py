"""A journal that is kept in a run file."""

import logging
from collections.abc import Iterator, Sequence

import msgspec

from townsim.errors import UsageError
from townsim.kernel import protocol as p
from townsim.runs.entries import read_definitions, read_entries, row_of
from townsim.runs.file import RunFile
from townsim.runtime.journal import Journal, Logged, Plan

log = logging.getLogger("townsim.runs")

MAX_ROW = 900_000_000
"""Bytes in one entry or checkpoint. SQLite refuses a row of a gigabyte."""
_KEPT_FOR_A_RUNTIME = 2
_SETTLE = (
    "UPDATE calls_out SET result = x'' WHERE result IS NOT NULL "
    "AND entry = coalesce((SELECT max(number) FROM entries WHERE cell = ?), ?)"
)


class FileJournal(Journal):
    lasting = True

    def __init__(self, file: RunFile, *, simulation: bool) -> None:
        super().__init__()
        self.file = file
        self.simulation = simulation
        self.replacement: Logged | None = None
        """New code that is being tried. It is recorded only once the kernel has accepted it."""
        last = file.query("SELECT number, tick FROM entries ORDER BY number DESC LIMIT 1")
        self.last_number = last[0][0] if last else 0
        self.tick: int = last[0][1] if last else 0

    def admit(self, encoded: bytes) -> None:
        if len(encoded) > MAX_ROW:
            raise UsageError(f"a run file cannot hold an object of over {MAX_ROW // 10**6} MB.")

    def append(self, entries: Sequence[Logged]) -> None:
        for logged in entries:
            if isinstance(logged.entry, p.Answer):  # it holds the results from now on
                self.file.run(_SETTLE, logged.entry.cell, logged.entry.cell)
        rows, open_tick, tick = [], [], self.tick
        for logged in entries:
            entry, outcome = logged.entry, logged.outcome
            tick += isinstance(entry, p.BeginTick) and outcome.failure is None
            rows.append(row_of(logged, tick))
            if isinstance(entry, p.Observe | p.Cast | p.Survey) and outcome.value is not None:
                if getattr(entry, "interface", "") != "routine":
                    open_tick.append((logged.number, p.encode(p.Outcome(value=outcome.value))))
            elif isinstance(entry, p.Define) and outcome.failure is None:
                self.file.put(
                    "sources", *((logged.number, m.name, m.path, m.text) for m in entry.modules)
                )
        self.file.put("open_tick", *open_tick)
        self.file.put("entries", *rows)
        self.last_number, self.tick = entries[-1].number, tick
        self.file.commit()

    def checkpoint(self, snapshot: p.Snapshot) -> None:
        rest = p.encode(msgspec.structs.replace(snapshot, entities=b""))
        if len(rest) + len(snapshot.entities) > MAX_ROW:
            log.warning("The state is too large for a checkpoint, so a recovery will take longer.")
            return
        row = (self.last_number, self.tick, snapshot.exact, snapshot.entities.decode(), rest)
        self.file.put("checkpoints", row)
        if not self.simulation:
            self.file.run(
                "DELETE FROM checkpoints WHERE entry NOT IN "
                "(SELECT entry FROM checkpoints ORDER BY entry DESC LIMIT ?)",
                _KEPT_FOR_A_RUNTIME,
            )
        self.file.commit()

    def plans(self) -> Iterator[Plan]:
        self.file.commit()
        query = self.file.query
        definitions = [*filter(None, [self.replacement]), *read_definitions(query)]
        # A simulation must go on exactly, so it passes over a checkpoint that is not exact.
        usable = "WHERE whole" if self.simulation else ""
        for (entry,) in query(
            f"SELECT entry FROM checkpoints {usable} ORDER BY entry DESC LIMIT 2"
        ):
            [(entities, rest)] = query(
                "SELECT entities, rest FROM checkpoints WHERE entry = ?", entry
            )
            try:
                snapshot = msgspec.msgpack.decode(rest, type=p.Snapshot)
            except msgspec.DecodeError:
                continue
            snapshot.entities = entities.encode()
            if snapshot.objects.python in ("", p.PYTHON):
                yield Plan(definitions, snapshot, self._after(entry))
        yield Plan(definitions, None, self._after(0))

    def _after(self, entry: int) -> Iterator[Logged]:
        entries = read_entries(self.file.query, entry, self.last_number, observations=False)
        return (logged for logged in entries if not isinstance(logged.entry, p.Define))

    def open_tick(self, after: int) -> list[Logged]:
        """The entries since the last whole tick, with all that they answered."""
        values = dict(self.file.query("SELECT entry, value FROM open_tick WHERE entry > ?", after))
        entries = list(read_entries(self.file.query, after, self.last_number, observations=True))
        for logged in entries:
            if logged.number in values:
                logged.outcome.value = p.decode_outcome(values[logged.number]).value
        return entries

    def note_session(self, name: str, ttl: float | None, last_used: float) -> None:
        self.file.put("sessions", (name, ttl, last_used))

    def forget_session(self, name: str, *, closed: bool) -> None:
        self.file.put("minds", (name, self.last_number + 1, None, "{}"))
        self.file.run("DELETE FROM memories WHERE agent = ?", name)
        if closed:
            self.file.run("DELETE FROM sessions WHERE name = ?", name)

    def sessions(self) -> list[tuple[str, float | None, float]]:
        return self.file.query("SELECT name, ttl, last_used FROM sessions")

    def note_call(self, entry: int, position: int, text: str, result: p.Result | None) -> None:
        error = f"{result.error}: {result.message}" if result and result.error else None
        self.file.put("calls_out", (entry, position, text, error, result and p.encode(result)))
        self.file.commit()

    def calls_begun(self, entry: int) -> dict[int, p.Result | None]:
        rows = self.file.query("SELECT position, result FROM calls_out WHERE entry = ?", entry)
        return {
            at: msgspec.msgpack.decode(data, type=p.Result) if data else None for at, data in rows
        }

    def flush(self) -> None:
        self.file.commit()

    def close(self) -> None:
        self.file.close()
