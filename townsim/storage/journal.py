"""The journal, from which a lost kernel is rebuilt: in memory, or in a run file."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from townsim import protocol as p
from townsim.errors import StorageError, UsageError
from townsim.state.changes import NO_CHANGES, ChangeSet
from townsim.state.codec.encoding import entities_in
from townsim.storage import checkpoints
from townsim.storage.database import FORMAT, Query, to_json
from townsim.storage.file import RunFile
from townsim.storage.images import figure_keys, load_images, store_images
from townsim.storage.pieces import PieceWriter

log = logging.getLogger("townsim.runs")

decode_effects = msgspec.json.Decoder(ChangeSet).decode

MAX_ROW = 900_000_000
"""Bytes in one entry. SQLite refuses a row of a gigabyte."""
IS_FUNCTION = f"x'{p.encode({'is_function': True})[1:].hex()}'"
"""An SQL literal that is in the message or the outcome of a routine's function."""
_PAGE = 200
_BATCH_CHANGES = 50_000
_COMMON, _AS_BEFORE = attrgetter("reference", "access", "prompt"), "\0"
_COLUMNS = "number, output, effects, outcome, message"
_OF_OPEN_TICK = (p.Observe, p.SelectActors, p.EndTick)
_SETTLE = (
    "UPDATE calls_out SET result = x'' WHERE result IS NOT NULL "
    "AND entry = coalesce((SELECT max(number) FROM entries WHERE cell = ?), ?)"
)


class JournalRecord(NamedTuple):
    """A numbered entry with its outcome."""

    number: int
    entry: p.AnyEntry
    encoded: bytes
    """The entry as it was sent. Its buffers, unlike those of `entry`, cannot change afterwards."""
    outcome: p.Outcome


class RecoveryPlan(NamedTuple):
    """One way to rebuild a kernel: load the code, restore the snapshot, and redo the rest."""

    definitions: Sequence[JournalRecord]
    snapshot: p.Snapshot | None
    tail: Iterable[JournalRecord]
    entry: int = 0
    """The last entry before the snapshot."""
    check: tuple[int, p.Digests] | None = None
    """A later checkpoint that is not exact, as its entry and its digests. If running the journal
    does not bring back its variables, this plan is given up for the one that restores it."""
    rows: Callable[[], Iterable[bytes]] = tuple
    """Reads the snapshot's entities, as JSON lists."""


class _Checkpoint(NamedTuple):
    """A snapshot, the last entry before it, and the reader of its entities."""

    entry: int
    snapshot: p.Snapshot
    rows: Callable[[], Iterable[bytes]]


def _plans(
    definitions: Sequence[JournalRecord],
    exact: Iterable[_Checkpoint],
    newest: Callable[[], _Checkpoint | None],
    after: Callable[[int], Iterable[JournalRecord]],
    *,
    from_start: bool,
) -> Iterator[RecoveryPlan]:
    """The plan of each exact checkpoint, and of the whole journal. The `newest` checkpoint, if it
    is not exact, stands in for the first of these where that fails or would repeat an effect.
    """

    def plan(base: _Checkpoint | None) -> RecoveryPlan:
        if base is None:
            return RecoveryPlan(definitions, None, after(0))
        return RecoveryPlan(
            definitions, base.snapshot, after(base.entry), base.entry, rows=base.rows
        )

    for at, base in enumerate(itertools.chain(exact, [None] * from_start)):
        later = newest() if at == 0 else None
        if later is not None and not later.snapshot.exact:
            # One of format 1 has no digests, and was always used.
            if later.snapshot.digests is not None and not later.snapshot.effect:
                yield plan(base)._replace(check=(later.entry, later.snapshot.digests))
            yield plan(later)
        yield plan(base)


def in_batches(
    records: Iterable[JournalRecord], most: int = 2_000
) -> Iterator[list[JournalRecord]]:
    """Batches to run again. One of large entries ends early, to bound its memory."""
    batch, changes = [], 0
    for record in records:
        batch.append(record)
        changes += len(record.outcome.effects.changes)
        if len(batch) >= most or changes >= _BATCH_CHANGES:
            yield batch
            batch, changes = [], 0
    if batch:
        yield batch


def leaves_a_mark(record: JournalRecord) -> bool:
    """Whether a kernel differs for having run this entry."""
    failure = record.outcome.failure
    if isinstance(record.entry, (p.Cell, p.ResumeCell, p.RefCell, p.Reveal)):
        return True  # even a stopped one moves its author on to new random numbers
    return failure is None and not isinstance(record.entry, (p.Observe, p.EndTick))


class Journal:
    """A journal in memory, which is cut back at each exact checkpoint."""

    persistent = False
    simulation = False

    def __init__(self) -> None:
        self.last_number = 0
        self.rules = FORMAT
        """The format whose rules the run follows, which is the format that it began in."""
        self._definitions: list[JournalRecord] = []
        self._exact: _Checkpoint | None = None
        self._newest: _Checkpoint | None = None
        self._tail: list[JournalRecord] = []
        self.saved_as_of: int | None = None
        """The entry of the newest checkpoint, if the next may build on its rows."""
        self._rows: checkpoints.RowsInMemory = {}

    def admit(self, encoded: bytes) -> None:
        """Refuse an entry that could not be kept."""

    def append(self, entries: Sequence[JournalRecord]) -> None:
        self._tail.extend(filter(leaves_a_mark, entries))
        self.last_number = entries[-1].number

    def now_or_never(self) -> AbstractContextManager[None]:
        """Entries that the block fails to store are dropped. Others wait for the next write."""
        return nullcontext()

    def checkpoint(self, snapshot: p.Snapshot, pages: Iterable[p.Page]) -> None:
        self._rows = checkpoints.with_pages(self._rows, pages)
        rows = partial(checkpoints.as_lists, self._rows)
        self._newest = _Checkpoint(self.last_number, snapshot, rows)
        self.saved_as_of = self.last_number
        if snapshot.exact:
            self._definitions.extend(x for x in self._tail if isinstance(x.entry, p.Define))
            self._exact, self._tail = self._newest, []

    def plans(self) -> Iterator[RecoveryPlan]:
        """The ways to rebuild, best first."""
        base, tail = self._exact, [x for x in self._tail if not isinstance(x.entry, p.Define)]
        code = [*self._definitions, *(x for x in self._tail if isinstance(x.entry, p.Define))]

        def after(entry: int) -> list[JournalRecord]:
            return [record for record in tail if record.number > entry]

        yield from _plans(
            code, filter(None, [base]), lambda: self._newest, after, from_start=not base
        )
        if base is not None:  # it was refused as not exact after all, and nothing older is left
            snapshot = msgspec.structs.replace(base.snapshot, exact=False)
            yield RecoveryPlan(code, snapshot, tail, base.entry, rows=base.rows)

    def note_session(self, name: str, ttl: float | None, last_used: float) -> None:
        """Store a session's lease. A journal in memory stores neither leases nor calls out."""

    def forget_session(self, name: str, *, closed: bool) -> None: ...

    def sessions(self) -> list[tuple[str, float | None, float]]:
        return []

    def note_call(self, entry: int, position: int, text: str, result: p.Result | None) -> None:
        """Called before a call out is made, and again with its result."""

    def calls_begun(self, entry: int) -> dict[int, p.Result | None]:
        return {}

    def flush(self) -> None: ...

    def close(self) -> None:
        self._definitions, self._exact, self._newest, self._tail = [], None, None, []
        self._rows = {}


def row_of(record: JournalRecord, tick: int) -> tuple[Any, ...]:
    number, entry, encoded, outcome = record
    text, value = getattr(entry, "source", ""), outcome.value
    if value is not None:
        text, value = _lasting(entry, text, value)
    rest = msgspec.structs.replace(outcome, output="", effects=NO_CHANGES, value=value, figures=[])
    if type(entry) is p.Observe:  # only a cell's result is shown to its author again
        rest.viewer, rest.other_reads = None, []
    return (
        number,
        tick,
        p.tag_of(entry),
        p.author_of(entry),
        entry.cell if type(entry) is p.ResumeCell else None,
        text,
        outcome.output,
        outcome.failure and outcome.failure.message,
        None if outcome.effects == NO_CHANGES else to_json(outcome.effects),
        p.encode(rest),
        encoded,
    )


def _lasting(entry: p.AnyEntry, text: str, value: p.Value) -> tuple[str, p.Value | None]:
    """A row's text and value. What only the tick in progress needs is kept apart, and not long."""
    if isinstance(value, p.PromptContext):
        kept = p.PromptContext(routine=value.routine, is_function=value.is_function)
        return value.observation, kept
    if isinstance(value, p.Injected) and isinstance(entry, p.Inject):
        found = value.found
        number = f" = #{found.number}" if found and found.kind == "entity" else ""
        return "" if entry.session else entry.name + number, None
    if isinstance(value, p.TickMetrics):
        return text, msgspec.structs.replace(
            value, scene=None, positions_changes=None, values_changes=None
        )
    return text, None if isinstance(value, p.Players | p.Injected) else value


def _lightened(record: JournalRecord) -> JournalRecord:
    """An entry without what it read, and without what a rule-based character observed."""
    entry, outcome, effects = record.entry, record.outcome, record.outcome.effects
    value = outcome.value
    if isinstance(entry, p.RefCell):  # a fork tells by its reads which entities it meant
        return record
    if isinstance(entry, p.Observe):
        effects = NO_CHANGES
        if entry.interface == "routine" and isinstance(value, p.PromptContext):
            value = msgspec.structs.replace(value, observation="")
    elif effects.reads:
        labels = effects.labels
        if effects.objects is None and all(change.entity > 0 for change in effects.changes):
            told = [
                [x.old, x.new, *([e.path, e.key, e.value] for e in x.edits)]
                for x in effects.changes
            ]
            named = {*(x.entity for x in effects.changes), *effects.created, *entities_in(told)}
            labels = {number: label for number, label in labels.items() if number in named}
        effects = msgspec.structs.replace(effects, reads=[], labels=labels)
    lighter = msgspec.structs.replace(outcome, effects=effects, value=value, other_reads=[])
    return record._replace(outcome=lighter)


def _open_tick_rows(values: list[tuple[int, p.Value]]) -> Iterator[tuple[int, bytes]]:
    """An observation's row leaves out the long texts that it shares with the one before it."""
    before = None
    for number, value in values:
        if isinstance(value, p.PromptContext):
            common = _COMMON(value)
            if common == before:
                value = msgspec.structs.replace(value, reference=_AS_BEFORE, access="", prompt={})
            before = common
        yield number, p.encode(p.Outcome(value=value))


def _record_of(
    number: int, output: str, effects: str | None, rest: bytes, message: bytes
) -> JournalRecord:
    outcome = p.decode_outcome(rest)
    outcome.output = output
    outcome.effects = decode_effects(effects) if effects else NO_CHANGES
    return JournalRecord(number, p.decode_entry(message), message, outcome)


def read_entries(
    query: Query, after: int, last: int, *, observations: bool
) -> Iterator[JournalRecord]:
    """Read entries a page at a time, so that a long run need not fit in memory.

    An observation whose routine gave a function is always among them, as its cell needs it.
    """
    kinds = "" if observations else f"AND (kind != 'Observe' OR instr(outcome, {IS_FUNCTION}))"
    select = f"SELECT {_COLUMNS} FROM entries WHERE number > ? AND number <= ? {kinds}"
    while rows := query(f"{select} ORDER BY number LIMIT {_PAGE}", after, last):
        figures = figure_keys(query, rows[0][0], rows[-1][0])
        for row in rows:
            record = _record_of(*row)
            if record.number in figures:
                record.outcome.figures = list(load_images(query, figures[record.number]))
            yield record
        after = rows[-1][0]


def read_definitions(query: Query) -> list[JournalRecord]:
    """The `Define` entries in loading order. The first of a name wins, so replacements lead."""
    rows = query(f"SELECT {_COLUMNS} FROM entries WHERE kind = 'Define' AND error IS NULL")
    found = sorted((_record_of(*row) for row in rows), key=lambda record: record.number)
    newer = [x for x in reversed(found) if isinstance(x.entry, p.Define) and x.entry.replaces]
    return [*newer, *(record for record in found if record not in newer)]


def read_payloads_naming(query: Query, name: str) -> Iterator[p.Payload]:
    """The payloads that the host sent and whose entries contain a name, newest first."""
    select = (
        "SELECT number FROM entries WHERE kind IN ('Inject', 'OpenSession', 'RefCell', 'Setup') "
        "AND instr(message, ?) ORDER BY number DESC"
    )
    for (number,) in query(select, name.encode()):
        [(message,)] = query("SELECT message FROM entries WHERE number = ?", number)
        entry: Any = p.decode_entry(message)
        yield entry.settings if isinstance(entry, p.Setup) else entry.values


def recovery_plans(
    query: Query, definitions: Sequence[JournalRecord], last: int, newest: int, *, exact: bool
) -> Iterator[RecoveryPlan]:
    """The ways to rebuild a kernel as of entry `last`, from checkpoints up to entry `newest`.

    With `exact`, as a simulation needs, a checkpoint that is not exact is never used.
    """

    def after(entry: int) -> Iterator[JournalRecord]:
        spans = _ticks_after(query, entry, last) if exact else [(entry, last, False)]
        for start, end, observations in spans:
            entries = read_entries(query, start, end, observations=observations)
            yield from (record for record in entries if not isinstance(record.entry, p.Define))

    select = "SELECT entry, whole FROM checkpoints WHERE entry <= ? ORDER BY entry DESC"
    rows = query(select, newest)
    usable = [entry for entry, whole in rows if whole][:2]

    read = partial(_read_checkpoint, query, cache(warn_of_checkpoint))  # each cause is told once

    def inexact() -> _Checkpoint | None:
        return None if exact or not rows or rows[0][1] else read(rows[0][0])

    loaded = filter(None, map(read, usable))
    return _plans(definitions, loaded, inexact, after, from_start=True)


def _ticks_after(query: Query, entry: int, last: int) -> Iterator[tuple[int, int, bool]]:
    """Each tick's span of entries, and whether its observations must be run again.

    They must where they may have changed a variable of the code, such as a cache.
    """
    select = "SELECT number, outcome FROM entries WHERE number > ? AND number <= ? AND kind = ?"
    for end, outcome in query(f"{select} ORDER BY number", entry, last, "EndTick"):
        digests = p.decode_outcome(outcome).digests
        yield entry, end, bool(digests and digests.statics)
        entry = end
    yield entry, last, True


def _read_checkpoint(query: Query, warn: Callable[[str], None], entry: int) -> _Checkpoint | None:
    try:
        entities, rest = checkpoints.read(query, entry)
        snapshot = msgspec.msgpack.decode(rest, type=p.Snapshot)
    except msgspec.DecodeError as error:
        warn(f"it is damaged ({error})")
        return None
    snapshot.entities = entities
    if snapshot.objects.python not in ("", p.PYTHON):
        warn(f"it holds bytecode of Python {snapshot.objects.python}")
        return None
    return _Checkpoint(entry, snapshot, partial(checkpoints.read_rows, query, entry))


def warn_of_checkpoint(cause: str) -> None:
    log.warning(
        "A checkpoint could not be used, so the journal is run again from an earlier one or from "
        "its start, which takes longer. The cause: %s.",
        cause.removesuffix("."),
    )


class FileJournal(Journal):
    """A journal in a run file, which keeps every entry and outlives the process."""

    persistent = True

    def __init__(self, file: RunFile, *, simulation: bool) -> None:
        super().__init__()
        self.file = file
        self.simulation = simulation
        settings = file.settings()
        self.rules = settings.get("rules", FORMAT)
        self._is_light = settings.get("record") == "light"
        self._pieces = PieceWriter(
            file.query("SELECT id, data FROM pieces ORDER BY id DESC LIMIT 100000")
        )
        self.replacement: JournalRecord | None = None
        """New code that is being tried. It is recorded only once the kernel has accepted it."""
        last = file.query("SELECT number, tick FROM entries ORDER BY number DESC LIMIT 1")
        self.last_number = last[0][0] if last else 0
        self.tick: int = last[0][1] if last else 0
        self.saved_as_of = checkpoints.newest(file.query)

    def admit(self, encoded: bytes) -> None:
        if len(encoded) > MAX_ROW:
            raise UsageError(f"a run file cannot hold an object of over {MAX_ROW // 10**6} MB.")

    def append(self, entries: Sequence[JournalRecord]) -> None:
        rows, open_tick, tick, compact = [], [], self.tick, self._pieces.compact
        for record in entries:
            entry, outcome = record.entry, record.outcome
            if type(entry) is p.BeginTick and outcome.failure is None:
                tick += 1
            rows.append(compact(row_of(_lightened(record) if self._is_light else record, tick)))
            if outcome.figures:
                keys = enumerate(store_images(self.file, outcome.figures))
                self.file.put("figures", *((record.number, at, *key) for at, key in keys))
            if type(entry) is p.Cell:
                continue
            if isinstance(entry, p.ResumeCell):  # it holds the results from now on
                self.file.run(_SETTLE, entry.cell, entry.cell)
            elif isinstance(entry, _OF_OPEN_TICK) and outcome.value is not None:
                if getattr(entry, "interface", "") != "routine":
                    open_tick.append((record.number, outcome.value))
            elif isinstance(entry, p.Define) and outcome.failure is None:
                self.file.put(
                    "sources", *((record.number, m.name, m.path, m.text) for m in entry.modules)
                )
        self.file.put("open_tick", *_open_tick_rows(open_tick))
        self.file.put("pieces", *self._pieces.take_rows())
        self.file.put("entry_rows", *rows)
        self.last_number, self.tick = entries[-1].number, tick
        self.file.commit()

    @contextmanager
    def now_or_never(self) -> Iterator[None]:
        before = self.last_number, self.tick
        try:
            with self.file.now_or_never():
                yield
        except StorageError:
            self.last_number, self.tick = before
            self._pieces.forget()
            raise

    def checkpoint(self, snapshot: p.Snapshot, pages: Iterable[p.Page]) -> None:
        checkpoints.write(self.file, self.last_number, self.tick, snapshot, pages)
        self.saved_as_of = self.last_number
        checkpoints.thin(self.file, snapshot.count or 0, keeps_history=self.simulation)

    def plans(self) -> Iterator[RecoveryPlan]:
        self.file.commit()
        query = self.file.query
        definitions = [*filter(None, [self.replacement]), *read_definitions(query)]
        last = self.last_number
        return recovery_plans(query, definitions, last, last, exact=self.simulation)

    def open_tick(self, after: int) -> list[JournalRecord]:
        """The entries since the last whole tick, with all that they answered."""
        values = dict(self.file.query("SELECT entry, value FROM open_tick WHERE entry > ?", after))
        entries = list(read_entries(self.file.query, after, self.last_number, observations=True))
        entries = [record for record in entries if values.get(record.number) != b""]
        common = _COMMON(p.PromptContext())
        for record in entries:
            if record.number in values:
                value = record.outcome.value = p.decode_outcome(values[record.number]).value
                if isinstance(value, p.PromptContext):
                    common = common if value.reference == _AS_BEFORE else _COMMON(value)
                    value.reference, value.access, value.prompt = common
        return entries

    def retry_observations(self) -> None:
        """Leave the failed observations out of the open tick, so that they are made again."""
        self.file.run(
            "INSERT OR REPLACE INTO open_tick SELECT number, x'' FROM entries WHERE "
            "number > (SELECT max(entry) FROM ticks) AND kind = 'Observe' AND error IS NOT NULL"
        )
        self.file.commit()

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
        # A call whose beginning cannot be stored is not made, so it must leave no row.
        with self.file.now_or_never() if result is None else nullcontext():
            row = (entry, position, text, error, result and p.encode(result))
            self.file.put("calls_out", row)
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
