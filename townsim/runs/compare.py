"""Finds where two runs part, and how they differ in the end. Nothing in either file is run."""

import sqlite3
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from townsim.errors import UsageError
from townsim.runs.history import StateAtTick, state_at
from townsim.runtime.results import Label, path_of, short_repr
from townsim.state.codec.decoding import PlainDecoder
from townsim.state.objects.table import is_container, is_graph, is_mapping, pairs_of
from townsim.storage import database
from townsim.util import PathLike

Fields = dict[str, Any]
_ITEMS = "[:]"
"""The field that stands for the content of a list, a set, an array or a frame."""


@dataclass(frozen=True, kw_only=True)
class FieldDifference:
    """A field that differs between two runs. Values are plain data, with entities by name."""

    entity: str
    """The name of an entity, or the path of a plain object."""
    field: str
    """Empty if only one run has the entity. Its class is then the value, and the other is None."""
    parent: Any
    fork: Any

    @property
    def path(self) -> str:
        return path_of(self.entity, self.field.removesuffix(_ITEMS))

    def __str__(self) -> str:
        if not self.field:
            return f"{self.entity} is only in the {'fork' if self.parent is None else 'parent'}"
        path, old, new = narrowed(self.parent, self.fork)
        return f"{self.path}{path}: {short_repr(old)} → {short_repr(new)}"


@dataclass(frozen=True, kw_only=True)
class MetricDifference:
    """A metric that differed in some tick. It may be the same again by the last tick."""

    name: str
    first_tick: int
    parent: float | None
    """At the last tick compared. None if it had no value."""
    fork: float | None
    widest_gap: float | None = None
    """The fork's value minus the parent's where they lie furthest apart, if both had values."""
    widest_tick: int | None = None
    """The first tick with that gap."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """How two runs differ."""

    first_tick: int | None
    """The first tick at whose end the worlds differ. None if they never do."""
    first_fields: list[FieldDifference]
    """What differed then."""
    tick: int
    """The last tick compared."""
    fields: list[FieldDifference]
    """What differs at its end."""
    metrics: list[MetricDifference]
    parent_ticks: int
    fork_ticks: int
    """How long each run is. Only the ticks that both have are compared."""


def compare(parent: PathLike, fork: PathLike, tick: int | None = None) -> Comparison:
    """Compare a fork with its parent, or any two runs, up to `tick` or the last that both have."""
    first, second = (_Side(path) for path in (parent, fork))
    last = min(first.last, second.last) if tick is None else tick
    at_end = _differences(first.entities(last), second.entities(last))
    parted = next((t for t in range(last + 1) if first.hashes[t] != second.hashes[t]), None)
    at_first = [] if parted is None else at_end
    if parted is not None and parted != last:
        at_first = _differences(first.entities(parted), second.entities(parted))
    return Comparison(
        first_tick=parted,
        first_fields=at_first,
        tick=last,
        fields=at_end,
        metrics=_metrics(first.metrics, second.metrics, last),
        parent_ticks=first.last,
        fork_ticks=second.last,
    )


class _Side:
    """One of two compared runs, read on its own so that an error names the right file."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        with database.reading(self.path) as db:
            self.hashes: dict[int, str] = dict(db.execute("SELECT tick, state_hash FROM ticks"))
            rows = db.execute("SELECT tick, name, value FROM metrics ORDER BY tick, rowid")
            self.metrics = {(tick, name): value for tick, name, value in rows}
        if not self.hashes:
            raise UsageError(f"{path} holds no simulation, so it has no ticks to compare.")
        self.last = max(self.hashes)

    def entities(self, tick: int) -> dict[str, tuple[str, Fields]]:
        with database.reading(self.path) as db:
            return _entities(db, tick)


def _entities(db: sqlite3.Connection, tick: int) -> dict[str, tuple[str, Fields]]:
    """Entities by name and objects by path, since an extra one changes all later numbers."""
    state = state_at(db, database.end_of(db, tick))
    [(roots,)] = db.execute("SELECT roots FROM ticks WHERE tick = ?", (tick,))
    numbers = state.reachable([*msgspec.json.decode(roots).values(), *state.names.values()])
    names, seen = {}, Counter[str]()
    for number in numbers:
        label = state.labels[number]
        seen[label] += 1
        names[number] = label if seen[label] == 1 else f"{label} ({seen[label]})"
    return _Records(state, names).all()


class _Records(PlainDecoder):
    """The fields of every entity and object as plain data, each object's under its own path.

    A list, set, array or frame is part of the field that holds it, and so is a graph's inside.
    """

    def __init__(self, state: StateAtTick, names: dict[int, str]) -> None:
        super().__init__(self._read_weak)
        self.state, self.names = state, dict(names)
        self.homes = state.homes(names)
        for number, (holder, step) in self.homes.items():
            path = self.names.get(holder, "") + step
            self.names[number] = path if step else state.by_number(number)
        self._holder = 0
        self._pending = [*names, *(x for x, home in self.homes.items() if not home.holder)]
        self._met = set(self._pending)

    def all(self) -> dict[str, tuple[str, Fields]]:
        return {
            self.names[number]: (self._kind(number), self._fields(number))
            for number in self._pending
        }

    def _kind(self, number: int) -> str:
        """Empty for an object that is inside another, or in a field."""
        return "" if number < 0 and self.homes[number].holder else self.state.kinds[number]

    def _fields(self, number: int) -> Fields:
        self._holder, fields = number, self.state.fields[number]
        if number < 0 and is_graph(fields):
            graph: Fields = self.state.decoder(self.names)({"$ref": number})
            return graph
        found = {name or _ITEMS: self.decode(x) for name, x in fields.items()}
        if _is_dict(fields):
            items = zip(pairs_of(fields[""]), found.pop(_ITEMS).values(), strict=False)
            found |= {f"[{self.state.key(key)!r}]": item for (key, _), item in items}
        return found

    def _read_weak(self, number: int) -> Label:
        return Label(self.names.get(number) or self.state.by_number(number))

    def _read_ref(self, number: int) -> Any:
        home = self.homes.get(number)
        if home is None or home.holder != self._holder or number in self._met:
            return self._read_weak(number)
        self._met.add(number)
        fields = self.state.fields[number]
        if is_container(fields) and not _is_dict(fields) and self.names[number].count("[") < 40:
            self._holder = number
            content, self._holder = self.decode(fields[""]), home.holder
            return content
        self._pending.append(number)
        return Label(self.state.kinds[number]) if home.step else self._read_weak(number)


def _is_dict(fields: Fields) -> bool:
    content = fields.get("")
    return is_mapping(content) and not {"$set", "$frozenset"} & content.keys()  # type: ignore[union-attr]


def _differences(
    parent: dict[str, tuple[str, Fields]], fork: dict[str, tuple[str, Fields]]
) -> list[FieldDifference]:
    found = []
    for entity in parent | fork:
        (old_kind, old), (new_kind, new) = (side.get(entity, (None, {})) for side in (parent, fork))
        if old_kind is None or new_kind is None:
            if old_kind != "" and new_kind != "":  # the holder of an object tells of it
                found.append(
                    FieldDifference(entity=entity, field="", parent=old_kind, fork=new_kind)
                )
            continue
        found += [
            FieldDifference(entity=entity, field=name, parent=old.get(name), fork=new.get(name))
            for name in old | new
            if _differ(old.get(name), new.get(name))
        ]
    return found


def _differ(old: Any, new: Any) -> bool:
    return bool(old != new) and repr(old) != repr(new)  # NaN is not equal to itself


def narrowed(old: Any, new: Any) -> tuple[str, Any, Any]:
    """The part of two containers that differs, as a shortened whole might show none of it."""
    if type(old) is type(new) is dict:
        keys = [k for k in old | new if k not in old or k not in new or _differ(old[k], new[k])]
        return "", {k: old[k] for k in keys if k in old}, {k: new[k] for k in keys if k in new}
    if type(old) is type(new) is list:
        unlike = (i for i, pair in enumerate(zip(old, new, strict=False)) if _differ(*pair))
        if start := next(unlike, min(len(old), len(new))):
            return f"[{start}:]", old[start:], new[start:]
    return "", old, new


def _metrics(
    parent: dict[tuple[int, str], float | None], fork: dict[tuple[int, str], float | None], end: int
) -> list[MetricDifference]:
    since: dict[str, int] = {}
    widest: dict[str, tuple[float, int]] = {}
    for tick, name in sorted(parent | fork, key=lambda key: key[0]):
        old, new = parent.get((tick, name)), fork.get((tick, name))
        if tick <= end and old != new:
            since.setdefault(name, tick)
            if isinstance(old, int | float) and isinstance(new, int | float):
                gaps = widest.get(name, (0, tick)), (new - old, tick)
                widest[name] = max(gaps, key=lambda gap: abs(gap[0]))
    return [
        MetricDifference(
            name=name,
            first_tick=tick,
            parent=parent.get((end, name)),
            fork=fork.get((end, name)),
            widest_gap=widest[name][0] if name in widest else None,
            widest_tick=widest[name][1] if name in widest else None,
        )
        for name, tick in since.items()
    ]
