"""Tracked objects as a record has them: encoded, by number, with no code to run."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from townsim.state.changes import Edit, FieldChange, apply_edit
from townsim.state.codec.decoding import PlainDecoder, tag_of
from townsim.state.codec.encoding import objects_in, to_json
from townsim.state.records import Encoded

Fields = dict[str, Encoded]
"""An object's attributes by name, and its items or other content under the empty name."""

MAX_DEPTH = 40


def is_item(field: str) -> bool:
    """Whether a change's field stands for one item of a dict or a set."""
    return field[:1] == "["


def apply_changes(fields: Fields, changes: Iterable[FieldChange]) -> None:
    """Bring one object's fields up to date. Their values may be altered."""
    index: dict[bytes, list[Encoded]] | None = None

    def write_back() -> None:
        if index is not None and tag_of(fields[""]) == "$set":
            fields[""] = {"$set": [key for key, _ in index.values()]}
        elif index is not None:
            pairs = list(index.values())
            is_named = all(type(key) is str and key[:1] != "$" for key, _ in pairs)
            fields[""] = dict(pairs) if is_named else {"$dict": pairs}

    for change in changes:
        edits = [edit for edit in change.edits if edit.op != "summary"]
        if is_item(change.field):
            index = {to_json(x[0]): x for x in pairs_of(fields[""])} if index is None else index
            if edits[0].op == "drop":
                index.pop(to_json(edits[0].key), None)
            elif edits[-1].op == "text":
                pair = index[to_json(edits[0].key)]
                pair[1] = apply_edit(pair[1], edits[-1])
            else:
                index[to_json(edits[0].key)] = [edits[0].key, change.new]
        elif edits == [Edit("delete", [])]:
            fields.pop(change.field, None)
        elif edits:
            for edit in edits:
                fields[change.field] = apply_edit(fields[change.field], edit)
        elif change.field or change.new is not None:
            fields[change.field] = change.new
    write_back()


def pairs_of(content: Encoded) -> list[list[Encoded]]:
    """The keys and values of an encoded dict, or the members of a set, each with None."""
    tag = tag_of(content)
    if tag is None:
        return [list(pair) for pair in content.items()]
    return content[tag] if tag == "$dict" else [[member, None] for member in content[tag]]


def is_mapping(content: Encoded) -> bool:
    """Whether an object's content changes item by item, as that of a dict or a set does."""
    return type(content) is dict and tag_of(content) in (None, "$dict", "$set", "$frozenset")


def is_container(fields: Fields) -> bool:
    """Whether an object is its content, with no attributes to speak of."""
    return "" in fields and fields.keys() <= {"", "maxlen", "default_factory", "gauss_next"}


def is_graph(fields: Mapping[str, Any]) -> bool:
    return "_node" in fields and "graph" in fields and ("_adj" in fields or "_succ" in fields)


def class_name(stored: str) -> str:
    return stored.partition("#")[0].rpartition(":")[2].rpartition(".")[2]


class ObjectDecoder(PlainDecoder):
    """A plain decoder that follows references. An instance is a dict, and a graph its nodes and
    edges. An object is written out once, where it is nearest; elsewhere it is given by name.
    """

    def __init__(
        self,
        entity: Callable[[int], Any],
        fields_of: Callable[[int], Fields | None],
        named: Callable[[int], Any],
    ) -> None:
        super().__init__(entity)
        self.fields_of, self.named = fields_of, named
        self._holder: dict[int, int] = {}
        self._path = [0]

    def value(self, encoded: Encoded) -> Any:
        if type(encoded) not in (list, dict):
            return encoded
        self._holder = dict.fromkeys(objects_in(encoded), 0)
        pending = deque(self._holder)
        while pending:
            holder = pending.popleft()
            for number in objects_in(self.fields_of(holder)):
                if number not in self._holder:
                    self._holder[number] = holder
                    pending.append(number)
        return self.decode(encoded)

    def _read_weak(self, number: int) -> Any:
        return self.named(number)

    def _read_ref(self, number: int) -> Any:
        fields = self.fields_of(number)
        if fields is None or len(self._path) > MAX_DEPTH:
            return self.named(number)
        # What holds no object can be written out any number of times.
        if self._holder.get(number) != self._path[-1] and objects_in(fields):
            return self.named(number)
        self._path.append(number)
        try:
            if is_graph(fields):
                return self._graph(fields)
            if is_container(fields):
                return self.decode(fields[""])
            return {
                name or "items": self.decode(value)
                for name, value in fields.items()
                if value is not None or name[:2] != "__"
            }
        finally:
            self._path.pop()

    def _key(self, encoded: Encoded) -> Any:
        is_object = type(encoded) is dict and tag_of(encoded) == "$ref"
        return self.named(encoded["$ref"]) if is_object else super()._key(encoded)

    def _pairs_in(self, reference: Encoded) -> list[list[Encoded]]:
        fields = self.fields_of(reference["$ref"]) if type(reference) is dict else None
        return pairs_of(fields[""]) if fields and "" in fields else []

    def _data(self, reference: Encoded) -> Any:
        self._holder[reference["$ref"]] = self._path[-1]
        return self.decode(reference)

    def _graph(self, fields: Fields) -> dict[str, Any]:
        nodes = {self._key(x): self._data(data) for x, data in self._pairs_in(fields["_node"])}
        edges: dict[tuple[Any, Any], Any] = {}
        for start, neighbours in self._pairs_in(fields.get("_adj") or fields["_succ"]):
            for end, data in self._pairs_in(neighbours):
                edge = (self._key(start), self._key(end))
                if "_pred" in fields or edge[::-1] not in edges:
                    edges[edge] = self._data(data)
        graph = self._data(fields["graph"])
        return {"nodes": nodes, "edges": edges} | ({"graph": graph} if graph else {})


def key_of(field: str) -> Any:
    """The key that an item's field stands for, or its text if it is no literal."""
    try:
        return ast.literal_eval(field[1:-1])
    except (ValueError, SyntaxError):
        return field[1:-1]
