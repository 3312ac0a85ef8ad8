"""Finds a run's read dependencies: each time that an agent acted on another's write.

A dependency counts as `talk` if the field holds agents' words, and else as `environment`.
"""

import gc
import re
import sqlite3
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from townsim.errors import UsageError
from townsim.protocol import ORCHESTRATOR
from townsim.state.changes import NO_CHANGES, ChangeSet, FieldChange
from townsim.state.codec.decoding import tag_of
from townsim.state.codec.encoding import objects_in
from townsim.state.objects.table import class_name, is_graph, is_item
from townsim.state.permissions.rights import WORLD
from townsim.state.records import Encoded, Writer
from townsim.storage.journal import decode_effects

MAX_MESSAGES = 20
"""How many of a list's latest messages a reader of the list is taken to have read."""

_SAMPLE = 200
_WORD = re.compile(r"\w+")
_SENTENCE = re.compile(r"\S+\s+\S+\s+\S|\w[.!?…]$|[\u3040-\u9fff\u0e00-\u0e7f]{4}")
_TALK_FIELD = re.compile(
    r"(^|_)(announcement|chat|conversation|discussion|heard|inbox|mail|message|remark|said|speech"
    r"|talk|transcript|utterance|word)s?($|_)"
)

OUTSIDERS = (WORLD.name, ORCHESTRATOR)
ACTS = ("Cell", "Answer", "Reveal")

Slot = tuple[int, str]
"""The number of an entity or an object, and one of its fields."""


class FieldNames:
    """Names slots as `Class.field`. It must be given a run's effects in order.

    A container or a graph counts as part of the field that first held it, and if it was injected,
    as `name.items`.
    """

    def __init__(self) -> None:
        self.known: set[str] = set()
        self._kinds: dict[int, str] = {}
        self._held_in: dict[int, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def of(self, slot: Slot) -> str:
        number, field = slot
        kind = self._kinds.get(number, "")
        name = self._names.get((kind, field))
        if name is None:
            if kind and field and not is_item(field):
                name = self._names[kind, field] = f"{kind}.{field}"
            else:
                name = self.holder_of(number)
            self.known.add(name)
        return name

    def holder_of(self, number: int) -> str:
        return self._held_in.get(number, "object.items")

    def note(self, effects: ChangeSet) -> None:
        for number, kind in effects.created.items():
            self._kinds[number] = class_name(kind)
        if effects.objects is None:
            return
        for name, number in effects.objects.names.items():
            self._held_in.setdefault(number, f"{name}.items")
        for change in effects.changes:
            values = [change.new, [(edit.key, edit.value) for edit in change.edits]]
            self._hold((change.entity, change.field), values)
        for number, (kind, fields) in effects.objects.defined.items():
            if not is_graph(fields):
                self._kinds[number] = class_name(kind)
            for field, value in fields.items():
                self._hold((number, field), value)

    def _hold(self, slot: Slot, value: Encoded) -> None:
        name = self.of(slot)
        for number in objects_in(value) if type(value) in (list, dict) else ():
            self._held_in.setdefault(number, name)


def kept_of(old: list[Encoded], new: list[Encoded]) -> int:
    """How many items at the end of `old` begin `new`, as when a log gains lines and loses some."""
    return next(n for n in range(min(len(old), len(new)), -1, -1) if old[len(old) - n :] == new[:n])


def only_appends(change: FieldChange) -> bool:
    if is_item(change.field):
        return change.edits[0].op == "add"
    if change.edits:
        return all(edit.op == "splice" and edit.key[0] == edit.key[1] for edit in change.edits)
    if type(change.old) is type(change.new) is dict and change.old.keys() == change.new.keys():
        pairs = [(old, change.new[key]) for key, old in change.old.items()]
    else:
        pairs = [(change.old, change.new)]
    return all(
        old == new or (type(old) is type(new) is list and new[: len(old)] == old)
        for old, new in pairs
    )


def _added(change: FieldChange) -> Encoded:
    old, new = change.old, change.new
    if is_item(change.field):
        return new
    if change.edits:
        return [edit.value for edit in change.edits if edit.op not in ("summary", "items")]
    if type(old) is type(new) is list:
        return new[kept_of(old, new) :]
    if type(old) is type(new) is dict and tag_of(new) is None:
        return [value for key, value in new.items() if old.get(key) != value]
    return new


def _texts(value: Encoded) -> Iterator[str]:
    if type(value) is str:
        yield value
    elif type(value) in (list, dict):
        for part in value.values() if type(value) is dict else value:
            yield from _texts(part)


def _with_new_objects(value: Encoded, effects: ChangeSet) -> list[Encoded]:
    """A value, and the fields of the new objects in it, such as a message's."""
    values, seen = [value], set()
    defined = effects.objects.defined if effects.objects else {}
    for each in values if defined else ():
        fresh = [x for x in objects_in(each) if x in defined and x not in seen]
        seen.update(fresh)
        values.extend(list(defined[x][1].values()) for x in fresh)
    return values


def _is_own_sentence(text: str, code: str) -> bool:
    words = _WORD.findall(text[:500])
    return bool(_SENTENCE.search(text[:500])) and 2 * sum(w in code for w in words) > len(words)


def guess_talk(db: sqlite3.Connection) -> set[str]:
    """The fields, as `Class.field`, in which most of the agents' writes were words."""
    fields = FieldNames()
    writes: Counter[str] = Counter()
    wordy: Counter[str] = Counter()
    for by_agent, code, text in db.execute(
        "SELECT z.author NOT IN ('world', 'orchestrator'), a.text, z.effects FROM entries AS z "
        "JOIN entries AS a ON a.number = coalesce(z.cell, z.number) "
        "WHERE z.kind != 'Observe' AND z.effects IS NOT NULL ORDER BY z.number"
    ):
        effects = decode_effects(text)
        fields.note(effects)
        for change in effects.changes if by_agent else ():
            field = fields.of((change.entity, change.field))
            if writes[field] < _SAMPLE and (added := _added(change)) not in ([], "", None):
                named = _TALK_FIELD.search(field.rpartition(".")[2])
                added = _with_new_objects(added, effects)
                writes[field] += 1
                wordy[field] += any(named or _is_own_sentence(t, code) for t in _texts(added))
    return {field for field, count in writes.items() if 2 * wordy[field] > count}


def credit(authors: list[Writer], change: FieldChange, stamp: Writer) -> list[Writer]:
    """Who wrote each item of a list after this change. Empty if the field holds no list."""
    if not change.edits:
        if type(change.new) is not list:
            return []
        kept = kept_of(change.old, change.new) if type(change.old) is list else 0
        return authors[max(0, len(authors) - kept) :] + [stamp] * (len(change.new) - kept)
    for edit in change.edits:
        if edit.op == "splice" and not edit.path:
            authors[edit.key[0] : edit.key[1]] = [stamp] * len(edit.value)
        elif edit.op == "set" and not edit.path:
            authors = [stamp] * len(edit.value) if type(edit.value) is list else []
    return authors


class Entry(NamedTuple):
    """One row of the `entries` table, with its effects decoded."""

    number: int
    tick: int
    kind: str
    author: str
    cell: int | None
    text: str
    output: str
    error: str | None
    effects: ChangeSet


class ReadDependency(NamedTuple):
    """One write that a reader read before it acted."""

    tick: int
    entry: int
    """The reader's cell, or the world's `step()`."""
    reader: str
    written_in: int
    writer: str
    entity: int
    field: str
    """As `Class.field`."""
    talk: bool

    @property
    def is_between_agents(self) -> bool:
        return self.writer not in OUTSIDERS and self.reader not in OUTSIDERS


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses garbage collection, which is wasted on a large run's millions of acyclic tuples."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def entries_of(
    db: sqlite3.Connection, after: int = 0, until: int = sys.maxsize, *, observer: str | None = None
) -> Iterator[Entry]:
    """The entries with numbers above `after`, up to `until`.

    With an `observer`, others' observations are left empty, as their reads are most of a run.
    """
    wanted = "kind != 'Observe' OR author = coalesce(:observer, author)"
    for *row, text in db.execute(
        f"SELECT number, tick, kind, author, cell, iif({wanted}, text, ''), output, error, "
        f"iif({wanted}, effects, NULL) FROM entries "
        "WHERE number > :after AND number <= :until ORDER BY number",
        {"observer": observer, "after": after, "until": until},
    ):
        yield Entry._make([*row, decode_effects(text) if text else NO_CHANGES])


def _owner(effects: ChangeSet, number: int) -> str:
    """The name of an entity, or the name that an object's path begins with."""
    label = effects.labels.get(effects.owner_of(number), "")
    return label if effects.owner_of(number) > 0 else label.partition(".")[0]


def _is_blind_write(cell: Entry, change: FieldChange, field: str) -> bool:
    """Whether a cell edited a field without looking at it. An edit is also recorded as a read."""
    if change.private and _owner(cell.effects, change.entity) != cell.author:
        return True
    may_have_looked = cell.output or not cell.text or field.rpartition(".")[2] in cell.text
    return not may_have_looked and only_appends(change)


def _in_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def agents_of(db: sqlite3.Connection) -> list[str]:
    """The names of all agents that were told something or ran a cell."""
    rows = db.execute("SELECT DISTINCT author FROM entries ORDER BY 1")
    return sorted((name for (name,) in rows if name not in OUTSIDERS), key=_in_order)


def span_of(db: sqlite3.Connection, start: int | None, end: int | None) -> tuple[int, int]:
    """The first and the last tick of a range. Either end may be left open."""
    last = db.execute("SELECT tick FROM entries ORDER BY number DESC LIMIT 1").fetchone() or (0,)
    for tick in (start, end):
        if tick is not None and (type(tick) is not int or not 0 <= tick <= last[0]):
            raise UsageError(f"there is no tick {tick!r}: this run has ticks 0 to {last[0]}.")
    span = start or 0, last[0] if end is None else end
    if span[0] > span[1]:
        raise UsageError(f"the range starts at tick {start}, after its end at tick {end}.")
    return span


class ReadDependencies:
    """A finder of read dependencies, which is given a run's entries in order.

    A write counts once for each reader, however often it is read. The setup's writes are nobody's
    influence, and are left out, except for the entry numbered `also`.
    """

    def __init__(self, is_talk: Callable[[str], bool], *, guessed: bool, also: int = 0) -> None:
        self.is_talk, self.guessed, self.also = is_talk, guessed, also
        self.fields = FieldNames()
        self.setups: set[int] = set()
        self._messages: dict[Slot, list[Writer]] = {}
        self._with_words: set[tuple[int, int]] = set()
        self._observed: dict[str, tuple[int, list[tuple[int, str, Slot]]]] = {}
        self._seen: dict[str, dict[Slot, int]] = {}
        """For each reader, the latest write to each slot that it has acted on."""
        self._characters: set[str] = set()

    def of_run(self, db: sqlite3.Connection) -> Iterator[ReadDependency]:
        for entry in entries_of(db):
            yield from self.of_entry(entry)

    def of_entry(self, entry: Entry) -> list[ReadDependency]:
        number, tick, kind, author = entry[:4]
        found = []
        if kind in ("Setup", "Inject") and tick == 0 and number != self.also:
            self.setups.add(number)
        if kind == "Step":
            found = self._fresh(number, tick, author, self._reads(entry))
        elif author not in OUTSIDERS:
            self._characters.add(author)
            reads = self._reads(entry)
            observed_in, observed = self._observed.pop(author, (tick, []))
            if kind in ACTS:
                found = self._fresh(number, tick, author, observed + reads)
            else:
                # An observation counts when a cell follows. One who only rested did not act.
                self._observed[author] = tick, observed + reads if observed_in == tick else reads
        self._note_writes(Writer(number, author), entry.effects)
        return found

    def _reads(self, cell: Entry) -> list[tuple[int, str, Slot]]:
        reader = cell.author
        edited = () if cell.kind == "Step" else cell.effects.changes
        changes = {(change.entity, change.field): change for change in edited}
        reads, lists, setups = [], self._messages, self.setups
        for read in cell.effects.reads:
            slot = read.entity, read.field
            if slot in changes and _is_blind_write(cell, changes[slot], self.fields.of(slot)):
                continue
            if messages := lists.get(slot):
                latest = messages[-MAX_MESSAGES:]
                reads += [(x, by, slot) for x, by in latest if by != reader and x not in setups]
            elif read.entry not in setups and read.author != reader:
                reads.append((read.entry, read.author, slot))
        return reads

    def _fresh(
        self, number: int, tick: int, reader: str, reads: list[tuple[int, str, Slot]]
    ) -> list[ReadDependency]:
        seen, found = self._seen.setdefault(reader, {}), []
        for entry, writer, slot in sorted(reads):
            if entry > seen.get(slot, 0):
                seen[slot] = entry
                field = self.fields.of(slot)
                talk = self.is_talk(field) or (entry, slot[0]) in self._with_words
                talk = talk or (slot[0] < 0 and self.is_talk(self.fields.holder_of(slot[0])))
                if self.guessed and WORLD.name in (writer, reader):
                    talk = False  # it only tidies up
                found.append(
                    ReadDependency(tick, number, reader, entry, writer, slot[0], field, talk)
                )
        return found

    def _note_writes(self, stamp: Writer, effects: ChangeSet) -> None:
        self.fields.note(effects)
        for change in effects.changes:
            slot = change.entity, change.field
            if self.is_talk(self.fields.of(slot)):
                self._messages[slot] = credit(self._messages.get(slot, []), change, stamp)
                listener = _owner(effects, change.entity)
                spoken = stamp.author not in (listener, *OUTSIDERS) and listener in self._characters
                if self.guessed and spoken:
                    self._with_words.add((stamp.entry, change.entity))


@dataclass(frozen=True, kw_only=True)
class Spread:
    """How far and how fast one write went."""

    entry: int
    tick: int
    author: str
    agents: int
    """How many it could have reached: all but its author."""
    reached: list[dict[str, Any]]
    """In order: each `agent`, its `tick`, its `hops` (1 if it read the write itself), and `via`."""

    @property
    def share(self) -> float:
        return len(self.reached) / self.agents if self.agents else 0.0

    @property
    def hops(self) -> int:
        """The length of the longest chain."""
        return max((each["hops"] for each in self.reached), default=0)

    def by_tick(self) -> dict[int, int]:
        """How many it had reached by the end of each tick in which it reached anyone."""
        return {each["tick"]: count for count, each in enumerate(self.reached, 1)}

    def ticks_to(self, share: float) -> int | None:
        """How many ticks it took to reach this share of the agents. None if it never did."""
        if not 0 < share <= 1:
            raise UsageError(f"a share is above 0 and at most 1, such as 0.5, not {share!r}.")
        enough = (t for t, count in self.by_tick().items() if count / self.agents >= share)
        return next((tick - self.tick for tick in enough), None)


def follow(
    dependencies: Iterable[ReadDependency],
    is_source: Callable[[ReadDependency], bool],
    author: str,
    carries: Callable[[ReadDependency], bool] = lambda _: True,
) -> list[dict[str, Any]]:
    """The readers of a write, the readers of what they wrote afterwards, and so on."""
    reached: dict[str, dict[str, Any]] = {}
    since: dict[str, int] = {}
    for each in dependencies:
        if each.reader == author or since.get(each.reader, each.entry) < each.entry:
            continue
        if is_source(each):
            hops = 1
        elif since.get(each.writer, each.entry + 1) <= each.written_in and carries(each):
            hops = reached[each.writer]["hops"] + 1
        else:
            continue
        if each.reader not in reached or hops < reached[each.reader]["hops"]:
            since[each.reader] = each.entry
            step = {"agent": each.reader, "tick": each.tick, "hops": hops, "via": each.writer}
            reached[each.reader] = step
    return [step for name, step in reached.items() if name not in OUTSIDERS]
