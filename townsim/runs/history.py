"""Rebuilds the entities at any point of a run, as encoded data, from a checkpoint and changes."""

import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from townsim.runtime.results import Label
from townsim.state.changes import FieldChange
from townsim.state.codec.decoding import PlainDecoder
from townsim.state.codec.encoding import entities_in, objects_in
from townsim.state.objects.table import (
    ObjectDecoder,
    apply_changes,
    class_name,
    is_mapping,
    pairs_of,
)
from townsim.state.records import Encoded
from townsim.storage import checkpoints, database
from townsim.storage.journal import decode_effects


class Home(NamedTuple):
    """Where an object is held: the entity or object, and the step from there."""

    holder: int
    """0 for a shared name, which is then the step."""
    step: str
    """Such as `.orders` or `['#W1']`. Empty for a key or a member of a set."""


class _Keys(PlainDecoder):
    """A decoder for the keys of a dict, which gives them as a path spells them."""

    def __init__(self, state: "StateAtTick") -> None:
        super().__init__(lambda number: Label(state.labels.get(number, f"#{number}")))
        self.state = state

    def _read_ref(self, number: int) -> Label:
        return Label(self.state.by_number(number))

    _read_weak = _read_ref


@dataclass
class StateAtTick:
    """The encoded state after one entry of a run, by number. Tracked objects' are negative."""

    kinds: dict[int, str] = field(default_factory=dict)
    labels: dict[int, str] = field(default_factory=dict)
    fields: dict[int, dict[str, Encoded]] = field(default_factory=dict)
    names: dict[str, int] = field(default_factory=dict)
    """The tracked object that each shared name stands for."""

    def reachable(self, roots: list[int]) -> list[int]:
        """The entities that the roots lead to, through tracked objects too."""
        found, pending = set(roots), list(roots)
        while pending:
            values = list(self.fields.get(pending.pop(), {}).values())
            fresh = {*entities_in(values), *objects_in(values)} - found
            found |= fresh
            pending.extend(fresh)
        return sorted(number for number in found if number > 0)

    def by_number(self, number: int) -> str:
        """The name of an object that has no path, such as `Household#12`."""
        return f"{self.kinds.get(number, '')}#{abs(number)}"

    def key(self, encoded: Encoded) -> Any:
        return _Keys(self)._key(encoded) if type(encoded) is dict else encoded

    def homes(self, entities: Iterable[int]) -> dict[int, Home]:
        """A home for each object that the entities or the names lead to, holders first.

        A path with fewer subscripts is preferred. A grid's cell is thus at home in the grid, and
        not in whichever agent stands on it.
        """
        homes = {x: Home(0, name) for name, x in self.names.items() if x in self.fields}
        pending = deque([*entities, *homes])
        while pending:
            items: list[tuple[int, Home]] = []
            while pending:
                holder = pending.popleft()
                for name, value in self.fields[holder].items():
                    for step, child in self._steps(value, f".{name}" if name else ""):
                        if step != f".{name}":
                            items.append((child, Home(holder, step)))
                        elif child not in homes and child in self.fields:
                            homes[child] = Home(holder, step)
                            pending.append(child)
            for child, home in items:
                if child not in homes and child in self.fields:
                    homes[child] = home
                    pending.append(child)
        return homes

    def _steps(self, value: Encoded, step: str) -> Iterator[tuple[str, int]]:
        """Each object in a value, with the steps to it."""
        if type(value) not in (list, dict) or not (held := objects_in(value)):
            return
        if "$ref" in value:
            yield step, held[0]
        elif type(value) is list or "$tuple" in value:
            for at, item in enumerate(value["$tuple"] if isinstance(value, dict) else value):
                yield from self._steps(item, f"{step}[{at}]")
        elif is_mapping(value):
            for key, item in pairs_of(value):
                if type(key) is dict:
                    yield from (("", number) for number in objects_in(key))
                if type(item) in (list, dict):
                    yield from self._steps(item, f"{step}[{self.key(key)!r}]")
        else:
            yield from (("", number) for number in held)

    def parts_of(self, objects: list[int], names: Mapping[str, int]) -> set[int]:
        """These objects with what is inside them, but not what they only refer back to."""
        homes = self.homes(self.entities(names))
        found = dict.fromkeys(objects)
        for holder in (pending := list(found)):
            fields = self.fields.get(holder, {})
            for child in objects_in(fields):
                # The data of a graph's edge is in the dicts of both its ends.
                is_nested = "" in fields and "" in self.fields.get(child, ())
                is_at_home = child not in homes or homes[child].holder == holder
                if child not in found and (is_nested or is_at_home):
                    found[child] = None
                    pending.append(child)
        return set(found)

    def entities(self, names: Mapping[str, int]) -> list[int]:
        """Those in the world, given the shared names of entities. Without a world, all of them."""
        if "world" in names:
            return self.reachable([*names.values(), *self.names.values()])
        return sorted(number for number in self.fields if number > 0)

    def decoder(self, labels: Mapping[int, str] | None = None) -> Callable[[Encoded], Any]:
        """Decodes a value as plain data, with the tracked objects in it written out."""
        known = self.labels if labels is None else labels

        def named(number: int) -> Label:
            return Label(known.get(number) or self.by_number(number))

        return ObjectDecoder(named, self.fields.get, named).value


def state_at(db: sqlite3.Connection, entry: int) -> StateAtTick:
    """The state after this entry: the latest checkpoint, with the later changes applied."""
    state, query = StateAtTick(), database.query_of(db)
    [(start,)] = query("SELECT max(entry) FROM checkpoints WHERE entry <= ?", entry)
    for entity in () if start is None else checkpoints.read_entities(query, start):
        if not entity.kind:
            state.fields[entity.number] |= entity.fields
            continue
        state.kinds[entity.number] = class_name(entity.kind)
        state.labels[entity.number] = entity.label
        state.fields[entity.number] = entity.fields
        if entity.number < 0 and entity.label:
            state.names[entity.label] = entity.number
    advance(state, db, start or 0, entry)
    return state


def advance(state: StateAtTick, db: sqlite3.Connection, start: int, entry: int) -> None:
    """Bring the state from after the entry `start` to after `entry`."""
    pending: dict[int, list[FieldChange]] = {}
    for (text,) in db.execute(
        "SELECT effects FROM entries WHERE number > ? AND number <= ? AND kind != 'Observe' "
        "AND effects IS NOT NULL ORDER BY number",
        (start, entry),
    ):
        effects = decode_effects(text)
        for number, kind in effects.created.items():
            state.kinds[number], state.fields[number] = class_name(kind), {}
        state.labels.update(effects.labels)
        for change in effects.changes:
            if change.entity < 0:
                pending.setdefault(change.entity, []).append(change)
            else:
                fields = state.fields[change.entity]
                fields[change.field] = change.applied_to(fields.get(change.field))
        if effects.objects is not None:
            for number, (kind, fields) in effects.objects.defined.items():
                state.kinds[number], state.fields[number] = class_name(kind), fields
                pending.pop(number, None)
            state.names = {k: v for k, v in (state.names | effects.objects.names).items() if v}
    for number, changes in pending.items():  # together, as each call indexes a dict's keys
        apply_changes(state.fields[number], changes)


def point_at(db: sqlite3.Connection, tick: int | None) -> tuple[int, dict[str, int]]:
    """A tick's last entry (by default the run's), and the entity behind each shared name then."""
    last = db.execute("SELECT coalesce(max(number), 0) FROM entries").fetchone()[0]
    entry = last if tick is None else database.end_of(db, tick)
    after, roots = db.execute(
        "SELECT entry, roots FROM ticks WHERE entry <= ? ORDER BY tick DESC LIMIT 1", (entry,)
    ).fetchone() or (0, "{}")
    names: dict[str, int] = msgspec.json.decode(roots)
    for (text,) in db.execute(
        "SELECT text FROM entries WHERE number > ? AND number <= ? "
        "AND kind = 'Inject' AND text LIKE '% = #%'",
        (after, entry),
    ):
        name, _, number = text.partition(" = #")
        names[name] = int(number)
    return entry, names
