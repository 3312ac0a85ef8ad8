"""Makes live objects agree with a record: a checkpoint's numbers, or an entry's changes."""

from __future__ import annotations

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from townsim.state.changes import FieldChange
from townsim.state.codec.decoding import Decoder, tag_of
from townsim.state.codec.encoding import Untrackable, objects_in
from townsim.state.objects.fields import Restored
from townsim.state.objects.recording import ObjectEncoder
from townsim.state.objects.strategies import (
    Frame,
    Members,
    Pairs,
    Sequence,
    address_of,
    layout_of,
)
from townsim.state.objects.table import Fields, apply_changes
from townsim.state.records import Encoded

if TYPE_CHECKING:
    from townsim.state.store import Store


class FieldDecoder(Decoder):
    """Decodes an entity's field, in which each tracked object is marked to go in as it is."""

    def __init__(self, store: Store, find: Callable[[int], Any]) -> None:
        super().__init__(store.catalog.resolve, store.entity, for_fields=True)
        self.find = find

    def _read_ref(self, number: int) -> Any:
        return Restored(number, self.find(number))


class Builder(Decoder):
    """Builds objects from their recorded fields, without calling their constructors."""

    def __init__(self, store: Store, defined: Mapping[int, tuple[str, Fields]]) -> None:
        super().__init__(store.catalog.resolve, store.entity)
        self.store, self.defined = store, defined
        self.built: dict[int, Any] = {}
        self._unfilled: list[int] = []

    def find(self, number: int) -> Any:
        """The object, whole."""
        found = self._read_ref(number)
        self._fill_all()
        return found

    def _read_weak(self, number: int) -> Any:
        raise Untrackable("a weak reference cannot be made again")

    def _read_opaque(self, text: str) -> Any:
        raise Untrackable(f"the record does not hold the state of a {text}")

    def _read_ref(self, number: int) -> Any:
        if (node := self.store.objects.heap.numbered.get(number)) is not None:
            return node.obj
        if number not in self.built:
            name, fields = self.defined[number]
            self.built[number] = obj = self._blank(self.resolve(name), fields)
            self.store.objects.presets[address_of(obj)] = number
            self._unfilled.append(number)
        return self.built[number]

    def _blank(self, kind: Any, fields: Fields) -> Any:
        content = layout_of(kind).content
        if content is None:
            return object.__new__(kind)
        if not isinstance(content, Sequence | Pairs):
            return self._block(kind, fields[""])
        if content.base in (tuple, frozenset):
            return content.base.__new__(kind, self.decode(fields[""]))
        obj = content.base.__new__(kind)
        if content.base is deque:
            deque.__init__(obj, (), fields["maxlen"])
        return obj

    def _block(self, kind: type, encoded: Encoded) -> Any:
        if tag_of(encoded) != "$frame":
            return self.decode({"$box": encoded} if tag_of(encoded) == "$array" else encoded)
        pandas, parts = sys.modules["pandas"], encoded["$frame"]
        index, names = pandas.Index(self._all(parts["index"])), self._all(parts["columns"])
        columns = [
            pandas.Series(self._all(values), index, dtype, name)
            for values, dtype, name in zip(parts["data"], parts["dtypes"], names, strict=True)
        ]
        if issubclass(kind, pandas.Series):
            return columns[0]
        table = pandas.DataFrame(dict(enumerate(columns)), index)
        return table.set_axis(names, axis=1)

    def _fill_all(self) -> None:
        """Attributes come first, as a key's hash may depend on them."""
        done: list[int] = []
        while self._unfilled:
            done.append(number := self._unfilled.pop())
            fields = self.defined[number][1]
            for other in objects_in(fields):
                self._read_ref(other)
            self._set_attributes(self.built[number], fields, fields)
        for number in done:
            self._set_items(self.built[number], self.defined[number][1])

    def _set_attributes(self, obj: Any, fields: Fields, names: Iterable[str]) -> None:
        strategy = layout_of(type(obj)).attributes
        if strategy is not None:
            state = {k: v for k, v in strategy.take(obj).items() if k not in strategy.caches}
            for name in names:
                if name not in fields:
                    state.pop(name, None)
                elif name and not (name == "maxlen" and isinstance(obj, deque)):
                    state[name] = self.decode(fields[name])
            for name, empty in strategy.bookkeeping.items():
                if name == "__pydantic_fields_set__":
                    state[name] = {*state.get(name, ()), *(x for x in names if x[:2] != "__")}
                else:
                    state[name] = empty()
            strategy.put(obj, state)

    def _set_items(self, obj: Any, fields: Fields) -> None:
        content = layout_of(type(obj)).content
        if isinstance(content, Sequence | Pairs) and content.base not in (tuple, frozenset):
            items = self.decode(fields[""])
            content.put(obj, list(items) if isinstance(content, Members) else items)

    def impose(self, number: int, changes: list[FieldChange]) -> None:
        """Make a tracked object's recorded changes."""
        tracker = self.store.objects
        node = tracker.heap.numbered[number]
        if not node.watched:
            tracker.touch(node)
        if node.large:
            tracker.open(node)
        fields = ObjectEncoder(self.store).fields(node)
        apply_changes(fields, copy.deepcopy(changes))
        for other in objects_in(fields):
            self.find(other)
        names = [change.field for change in changes]
        self._set_attributes(node.obj, fields, [x for x in names if x and x[0] != "["])
        content = node.layout.content
        if content is None or all(x and x[0] != "[" for x in names):
            return
        if isinstance(content, Sequence | Pairs):
            self._set_items(node.obj, fields)
        else:
            block = self._block(type(node.obj), fields[""])
            content.put(node.obj, block if isinstance(content, Frame) else content.take(block))
