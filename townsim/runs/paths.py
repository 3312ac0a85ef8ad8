"""Follows a typed path such as `shop.db.orders['#W1'].status` through a run's recorded state."""

import ast
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from townsim.errors import UsageError
from townsim.runs.history import StateAtTick
from townsim.state.changes import Edit, FieldChange
from townsim.state.codec.decoding import PlainDecoder, tag_of
from townsim.state.objects.table import is_graph, is_item, is_mapping, pairs_of
from townsim.state.records import Encoded
from townsim.util import did_you_mean

_STEP = re.compile(r"""\.(\w+)|\[('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^\]]+)\]""")
_BY_NUMBER = re.compile(r"\w+#(\d+)")
_GRAPH_PARTS = {"nodes": "_node", "edges": "_adj", "adj": "_adj", "succ": "_adj", "pred": "_pred"}


class _Id(NamedTuple):
    """The number of an entity or an object, standing for it while a path is followed."""

    number: int


class _Shallow(PlainDecoder):
    """A decoder that leaves entities and objects as numbers."""

    def __init__(self) -> None:
        super().__init__(_Id)

    def _read_ref(self, number: int) -> _Id:
        return _Id(number)

    _read_weak = _read_ref


@dataclass
class Place:
    """Where a path ends: in an entity or an object, at a field or an item, and how far inside."""

    number: int
    label: str
    """The part of the path that leads to that entity or object."""
    field: str | None = None
    """None for a whole object."""
    item: Encoded = None
    """The encoded key, if the field is an item."""
    keys: tuple[Any, ...] = ()
    """The keys that follow inside the field's value."""
    content: Encoded = None
    """The field's value."""
    inside: Collection[int] = ()
    """The objects that the path's value consists of."""

    def is_written_by(self, change: FieldChange) -> bool:
        if change.entity != self.number or self.field is None:
            return change.entity in self.inside
        if is_item(self.field):
            is_there = is_item(change.field) and change.edits[0].key == self.item
        else:
            is_there = change.field == self.field
        return is_there and self._is_reached_by(change)

    def _is_reached_by(self, change: FieldChange) -> bool:
        if not self.keys:
            return True
        if change.edits and not is_item(change.field):
            return any(self._is_edited_by(x) for x in change.edits if x.op != "summary")
        old, new = _Shallow().decode(change.old), _Shallow().decode(change.new)
        try:
            for key in self.keys:
                old, new = old[key], new[key]
        except (LookupError, TypeError):
            return True
        return repr(old) != repr(new)

    def _is_edited_by(self, edit: Edit) -> bool:
        first = self.keys[0]
        if edit.op == "items":
            shape = self.content["$array"][1]
            sizes = [math.prod(shape[axis + 1 :]) for axis in range(len(self.keys))]
            start = sum(key * size for key, size in zip(self.keys, sizes, strict=True))
            return any(start <= at < start + sizes[-1] for at in edit.key)
        if edit.path[:1] == ["$frame"]:
            column = _Shallow().decode(self.content["$frame"]["columns"][edit.path[2]])
            rows = (*edit.path[3:4], *self.keys[1:2])
            return bool(column == first) and len(set(rows)) < 2
        if edit.op == "splice" and not edit.path and type(first) is int:
            start, end = edit.key
            return bool(start <= first and (first < end or len(edit.value) != end - start))
        inside = edit.path or ([edit.key] if edit.op in ("put", "drop") else [])
        return type(first) is int or not inside or _Shallow().decode(inside[0]) == first


def locate(state: StateAtTick, names: dict[str, int], path: str) -> Place:
    root, number = _start(state, names, path)
    walk = _Walk(state, Place(number, root))
    at = len(root)
    while at < len(path):
        step = _STEP.match(path, at)
        if step is None:
            raise UsageError(f"{path} is not a path such as {root}.name or {root}.items[0].")
        try:
            walk.take(path[:at], step[1], step[2])
        except (LookupError, TypeError):
            raise UsageError(f"{path[:at]} has no {step[0].removeprefix('.')}.") from None
        at = step.end()
    if walk.place.field is None and number > 0:
        raise UsageError(f"name a field of {root}: {', '.join(state.fields[number])}.")
    if tops := _objects_among(walk.value):
        walk.place.inside = state.parts_of(tops, names)
    return walk.place


def _start(state: StateAtTick, names: dict[str, int], path: str) -> tuple[str, int]:
    """The name that a path begins with, and the entity or object that it stands for."""
    # An object's longer path may have been another's since, so that is followed step by step.
    labels = {
        label: number
        for number, label in state.labels.items()
        if number in state.fields and (number > 0 or label.isidentifier())
    }
    known = labels | state.names | names
    if (found := _BY_NUMBER.match(path)) and state.by_number(-int(found[1][:18])) == found[0]:
        known.setdefault(found[0], -int(found[1]))
    starts = [name for name in known if path == name or path.startswith((f"{name}.", f"{name}["))]
    if not starts:
        name = re.split(r"[.\[]", path)[0]
        raise _unknown(f"there is no entity named {name!r}", name, [*{**names, **known}])
    root = max(starts, key=len)
    return root, known[root]


class _Walk:
    """A path that has been followed part of the way."""

    def __init__(self, state: StateAtTick, place: Place) -> None:
        self.state, self.place = state, place
        self.value: Any = _Id(place.number)
        self._at_edges = False

    def take(self, so_far: str, name: str | None, subscript: str | None) -> None:
        text = name or subscript or ""
        if self._at_edges and subscript:
            self._at_edges = False
            for end in _literal(subscript):
                self.take(so_far, None, repr(end))
                so_far = re.sub(r"\.edges$", ".adj", so_far) + f"[{end!r}]"
            return
        if not isinstance(self.value, _Id):
            return self._index(name or _literal(text))
        number = self.value.number
        fields = self.state.fields[number]
        if number < 0 and is_graph(fields) and (subscript or name in _GRAPH_PARTS):
            part = _GRAPH_PARTS[name or "adj"]
            self._enter(Place(number, so_far, part), fields.get(part) or fields["_succ"])
            self._at_edges = name == "edges"
            return self.take(so_far, None, subscript) if subscript else None
        if "" not in fields or (name and name in fields):
            attribute = _attribute(so_far, text, fields, is_object=number < 0)
            return self._enter(Place(number, so_far, attribute), fields[attribute])
        if not is_mapping(fields[""]):
            self._enter(Place(number, so_far, ""), fields[""])
            return self._index(name or _literal(text))
        wanted = name or _literal(text)
        for key, value in pairs_of(fields[""]):
            plain = self.state.key(key)
            is_member = type(key) is dict and "$enum" in key and text.endswith(f".{plain}")
            if plain == wanted or repr(plain) == text or is_member:
                return self._enter(Place(number, so_far, f"[{plain!r}]", key), value)
        raise KeyError(text)

    def _enter(self, place: Place, content: Encoded) -> None:
        place.content = content
        self.place, self.value = place, _Shallow().decode(content)

    def _index(self, key: Any) -> None:
        is_array = type(self.place.content) is dict and tag_of(self.place.content) == "$array"
        for part in key if is_array and type(key) is tuple else [key]:
            holder, self.value = self.value, self.value[part]
            is_position = type(holder) is list and type(part) is int
            self.place.keys += (part % len(holder) if is_position else part,)


def _attribute(so_far: str, name: str, fields: dict[str, Encoded], *, is_object: bool) -> str:
    """A property has no record of its own, so `cell` also finds a lone `_cell` or `_x_cell`."""
    if name in fields:
        return name
    behind = [x for x in fields if is_object and x[:1] == "_" and x.endswith(f"_{name}")]
    if len(behind) != 1:
        raise _unknown(f"{so_far} has no field {name}", name, list(fields))
    return behind[0]


def _objects_among(value: Any) -> list[int]:
    if isinstance(value, _Id):
        return [value.number] * (value.number < 0)
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return []
    parts = value.values() if isinstance(value, dict) else value
    return [number for part in parts for number in _objects_among(part)]


def _unknown(what: str, name: str, known: list[str]) -> UsageError:
    hint = did_you_mean(name, known) or f" There is: {', '.join(known[:12])}."
    return UsageError(f"{what}.{hint}")


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text  # the shell took the quotes
