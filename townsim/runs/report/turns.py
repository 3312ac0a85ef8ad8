"""Packs what everyone saw, wrote, changed and read, in parts that the page opens one at a time."""

import sqlite3
from typing import Any

from townsim.runs.conversations import decode_reply
from townsim.runs.exposure import Entry
from townsim.runs.report.page import pack
from townsim.runs.report.wording import clip, worded

MAX_BYTES = 100_000_000
"""Of packed turns. Later ticks keep their map and metrics, and the page says what it lacks."""
_PART_WEIGHT = 5_000
_QUIET = ("Define", "Cast", "Survey", "BeginTick", "OpenSession", "CloseSession")


class Turns:
    """Is given a run's entries in order."""

    def __init__(self, db: sqlite3.Connection, start: int, end: int, setups: set[int]) -> None:
        self.db, self.start, self.end, self.setups = db, start, end, setups
        self.parts: dict[str, str] = {}
        self.index: list[tuple[int, int]] = []
        """The first tick and the first entry of each part."""
        self.slots: dict[tuple[int, str], int] = {}
        self.slot_names: list[tuple[str, str]] = []
        self.names: dict[str, int] = {}
        self.authors: list[int] = []
        """Of each entry, by its number, as a position in `names`."""
        self._observed: dict[str, tuple[int, int]] = {}
        self._entries: list[dict[str, Any]] = []
        self._weight = self._bytes = 0

    def note(self, row: Entry) -> None:
        number, tick, kind, author, cell, text, output, error, effects = row
        writer = self.names.setdefault(author, len(self.names))
        self.authors += [writer] * (number + 1 - len(self.authors))
        if kind == "Observe" and (text or author not in self._observed):
            self._observed[author] = tick, number
        if self._weight > _PART_WEIGHT and tick != self._entries[-1]["tick"]:
            self.close_part()
        if not self.start <= tick <= self.end:
            return
        if kind in _QUIET and not (error or (effects.reads and effects.changes)):
            return
        labels = effects.labels
        texts = {"text": text, "output": output, "error": error}
        entry: dict[str, Any] = {"number": number, "tick": tick, "kind": kind, "author": author}
        entry |= {name: clip(said) for name, said in texts.items() if said}
        if cell:
            entry["cell"] = cell
        if kind == "Cell" and self._observed.get(author, (tick,))[0] < tick:
            entry["saw"] = self._observed[author][1]  # its reply came in a later tick
        entry["changes"] = [
            (
                self._slot(c.entity, c.field, labels),
                *worded(c, labels, created=c.entity in effects.created),
            )
            for c in effects.changes
        ]
        # Each read is a slot and how far back its write was, which packs well.
        reads = [read for read in effects.reads if read.entry not in self.setups or not tick]
        entry["read"] = [self._slot(read.entity, read.field, labels) for read in reads]
        entry["back"] = [number - read.entry for read in reads]
        self._entries.append(entry)
        self._weight += 1 + len(effects.changes) + len(reads)

    def _slot(self, entity: int, field: str, labels: dict[int, str]) -> int:
        slot = self.slots.get((entity, field))
        if slot is None:
            slot = self.slots[entity, field] = len(self.slots)
            self.slot_names.append((labels.get(entity, f"#{entity}"), field))
        return slot

    def close_part(self, *, last: bool = False) -> None:
        if not self._entries and self.index:
            return
        first = self._entries[0] if self._entries else {"tick": self.start, "number": 0}
        until = self.end if last else self._entries[-1]["tick"]
        span = first["tick"], until
        problems = self.db.execute(
            "SELECT tick, agent, message FROM problems WHERE tick BETWEEN ? AND ?", span
        )
        packed = pack(
            {
                "entries": self._entries,
                "calls": self._calls(span),
                "problems": [(tick, agent, clip(message)) for tick, agent, message in problems],
            }
        )
        self.parts[f"turns{len(self.index)}"] = packed
        self.index.append((first["tick"], first["number"]))
        self._entries, self._weight, self._bytes = [], 0, self._bytes + len(packed)
        if self._bytes > MAX_BYTES:
            self.end = until

    def _calls(self, span: tuple[int, int]) -> list[dict[str, Any]]:
        # Outside a simulation, all is shown as tick 0, whatever a call is filed under.
        [(has_ticks,)] = self.db.execute("SELECT EXISTS (SELECT 1 FROM ticks)")
        calls = []
        for tick, agent, purpose, model, reused, told, stored in self.db.execute(
            "SELECT tick * ?, agent, purpose, model, reused, messages.text, reply FROM calls "
            "LEFT JOIN messages ON messages.id = prompt "
            "WHERE tick * ? BETWEEN ? AND ? ORDER BY calls.id",
            (has_ticks, has_ticks, *span),
        ):
            reply = decode_reply(stored)
            said = "\n".join([reply.text, *(f"{name}({args})" for name, args in reply.tool_calls)])
            calls.append(
                {"tick": tick, "agent": agent, "purpose": purpose, "model": model, "reused": reused}
                | {"told": clip(told or ""), "text": clip(said.strip()), "error": reply.error}
                | {"reasoning": clip(reply.reasoning)}
                | {"tokens": reply.prompt_tokens + reply.completion_tokens}
            )
        return calls
