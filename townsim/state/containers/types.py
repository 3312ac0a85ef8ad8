"""The list, dict and set that a field holds. Each checks and records its reads and writes."""

from __future__ import annotations

import operator
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

from townsim.state.containers.base import (
    MISSING,
    Container,
    as_plain,
    as_seen_now,
    drop,
    drop_all,
    own_key,
    put,
    reading,
    splice,
    walk,
    writing,
)
from townsim.state.containers.values import stored_in, stored_key, unboxed
from townsim.state.ordered_set import OrderedSet, SetAlgebra
from townsim.state.records import Box


def _opened(items: Iterable[Any]) -> Iterator[Any]:
    return (unboxed(item) if type(item) is Box else item for item in items)


class TrackedList(Container, abc.MutableSequence[Any]):
    """The list of a field."""

    __slots__ = ()
    _plain = list

    def copy(self) -> list[Any]:
        node = reading(self)
        return list(_opened(node.data) if node.boxed else node.data)

    def __getitem__(self, index: Any) -> Any:
        node = reading(self)
        item = node.data[index]
        if not node.boxed:
            return item
        return list(_opened(item)) if type(index) is slice else unboxed(item)

    def __iter__(self) -> Iterator[Any]:
        node = reading(self)
        return as_seen_now(node, _opened(node.data))

    def __reversed__(self) -> Iterator[Any]:
        node = reading(self)
        return as_seen_now(node, _opened(reversed(node.data)))

    def __contains__(self, item: object) -> bool:
        return item in _items(self)

    def index(self, *args: Any) -> int:
        return _items(self).index(*args)

    def count(self, value: Any) -> int:
        return _items(self).count(value)

    __add__ = as_plain(operator.add)
    __radd__ = as_plain(operator.add, swap=True)

    def __mul__(self, times: int) -> list[Any]:
        return self.copy() * times

    __rmul__ = __mul__

    def __setitem__(self, index: Any, value: Any) -> None:
        node, txn = writing(self)
        data = node.data
        if type(index) is not slice:
            if not txn.copies.stands_for(value, data[index]):
                at = operator.index(index) % len(data)
                splice(node, txn, at, at + 1, [stored_in(node, at, value)])
            return
        values = list(value)
        start, stop, step = index.indices(len(data))
        items = [stored_in(node, max(start, 0) + i, item) for i, item in enumerate(values)]
        if step == 1:
            splice(node, txn, start, max(start, stop), items)
        else:
            whole = list(data)
            whole[index] = items
            splice(node, txn, 0, len(data), whole)

    def __delitem__(self, index: Any) -> None:
        node, txn = writing(self)
        positions = range(len(node.data))
        if type(index) is not slice:
            node.data[index]  # raises as a list does
            splice(node, txn, positions[index], positions[index] + 1, [])
        elif (gone := positions[index]).step == 1:
            splice(node, txn, gone.start, max(gone.start, gone.stop), [])
        else:
            splice(node, txn, 0, len(positions), [node.data[i] for i in positions if i not in gone])

    def insert(self, index: int, value: Any) -> None:
        at = operator.index(index)
        self[at:at] = [value]

    def append(self, value: Any) -> None:
        node, txn = writing(self)
        end = len(node.data)
        splice(node, txn, end, end, [stored_in(node, end, value)])

    def extend(self, values: Iterable[Any]) -> None:
        node, items = writing(self)[0], list(values)
        self[len(node.data) :] = items

    def pop(self, index: int = -1) -> Any:
        if not writing(self)[0].data:
            raise IndexError("pop from empty list")
        return super().pop(operator.index(index))

    def remove(self, value: Any) -> None:
        writing(self)
        if value not in self:
            raise ValueError("list.remove(x): x not in list")
        del self[self.index(value)]

    def clear(self) -> None:
        del self[:]

    def reverse(self) -> None:
        node, txn = writing(self)
        splice(node, txn, 0, len(node.data), node.data[::-1])

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        node, txn = writing(self)
        rank = unboxed if key is None else lambda item: key(unboxed(item))
        items = sorted(node.data, key=rank, reverse=reverse)
        splice(node, txn, 0, len(node.data), items)

    def __imul__(self, times: int) -> Self:
        if operator.index(times) <= 0:
            self.clear()
        self.extend(self * (times - 1))
        return self


def _items(container: TrackedList) -> list[Any]:
    """The items to search in. They must not be written to, or handed out."""
    node = reading(container)
    items: list[Any] = container.copy() if node.boxed else node.data
    return items


class _View(abc.MappingView):
    """The base of a tracked dict's views."""

    __slots__ = ()
    _mapping: TrackedDict
    _name: ClassVar[str]

    @classmethod
    def _from_iterable(cls, members: Iterable[Any]) -> OrderedSet:
        return OrderedSet(members)

    def __reversed__(self: Any) -> Iterator[Any]:
        return iter(list(self)[::-1])

    def __repr__(self: Any) -> str:
        return f"{self._name}({list(self)})"


class _Keys(_View, abc.KeysView[Any]):
    """The view that `TrackedDict.keys()` gives."""

    __slots__ = ()
    _name = "dict_keys"

    def __iter__(self) -> Iterator[Any]:
        return iter(self._mapping)

    # The inherited ones would follow the order of the other operand, which may be a plain set.
    __or__, __ror__ = SetAlgebra.union, SetAlgebra.union
    __and__, __rand__ = SetAlgebra.intersection, SetAlgebra.intersection
    __xor__, __rxor__ = SetAlgebra.symmetric_difference, SetAlgebra.symmetric_difference

    def __rsub__(self, other: Iterable[Any]) -> Any:
        return OrderedSet(other).difference(self)


class _Values(_View, abc.ValuesView[Any]):
    """The view that `TrackedDict.values()` gives."""

    __slots__ = ()
    _name = "dict_values"

    def __iter__(self) -> Iterator[Any]:
        return map(unboxed, walk(reading(self._mapping), dict.values))


class _Items(_View, abc.ItemsView[Any, Any]):
    """The view that `TrackedDict.items()` gives."""

    __slots__ = ()
    _name = "dict_items"

    def __contains__(self, item: object) -> bool:
        return isinstance(item, tuple) and len(item) == 2 and super().__contains__(item)

    def __iter__(self) -> Iterator[Any]:
        return ((key, unboxed(item)) for key, item in walk(reading(self._mapping), dict.items))


class TrackedDict(Container, abc.MutableMapping[Any, Any]):
    """The dict of a field."""

    __slots__ = ()
    _plain = dict
    fromkeys = dict.fromkeys

    def copy(self) -> dict[Any, Any]:
        node = reading(self)
        return dict(self.items() if node.boxed else node.data)

    def __getitem__(self, key: Any) -> Any:
        return unboxed(reading(self).data[key])

    def get(self, key: Any, default: Any = None) -> Any:
        return unboxed(reading(self).data.get(key, default))

    def __contains__(self, key: object) -> bool:
        return key in reading(self).data

    def __iter__(self) -> Iterator[Any]:
        return walk(reading(self))

    def __reversed__(self) -> Iterator[Any]:
        return walk(reading(self), reversed)

    def keys(self) -> _Keys:
        return _Keys(self)

    def values(self) -> _Values:
        return _Values(self)

    def items(self) -> _Items:
        return _Items(self)

    def __or__(self, other: Any) -> Any:
        return self.copy() | (other.copy() if type(other) is TrackedDict else other)

    __ror__ = as_plain(operator.or_, swap=True)

    def __setitem__(self, key: Any, value: Any) -> None:
        _put_all(self, [(key, value)])

    def update(self, /, *others: Any, **named: Any) -> None:
        _put_all(self, dict(*others, **named).items())

    def __delitem__(self, key: Any) -> None:
        drop(*writing(self), key)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[Any, Any]:
        if not self:
            raise KeyError("popitem(): dictionary is empty")
        key = next(reversed(self))
        return key, self.pop(key)

    def clear(self) -> None:
        drop_all(*writing(self), {})

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self


def _put_all(container: TrackedDict, pairs: Iterable[tuple[Any, Any]]) -> None:
    """All are copied before any is put, since a value may hold this very dict."""
    node, txn = writing(container)
    converted = []
    for key, value in pairs:
        old = node.data.get(key, MISSING)
        if not txn.copies.stands_for(value, old):
            key = stored_key(node, key) if old is MISSING else own_key(node.data, key)
            converted.append((key, stored_in(node, key, value)))
    for key, value in converted:
        put(node, txn, key, value)


def _in_place(name: str) -> Any:
    def method(self: TrackedSet, other: Any) -> Any:
        if not isinstance(other, abc.Set):
            return NotImplemented
        getattr(self, name)(other)
        return self

    return method


def _hashable(member: Any) -> Any:
    """A set can be looked for in a set, as its frozen twin."""
    return frozenset(member) if isinstance(member, set) else member


class TrackedSet(SetAlgebra, Container, abc.MutableSet[Any]):
    """The set of a field. It iterates in insertion order, and a plain set is added to it sorted."""

    __slots__ = ()
    _plain = set

    def __contains__(self, member: object) -> bool:
        return _hashable(member) in reading(self).data

    def __iter__(self) -> Iterator[Any]:
        return walk(reading(self))

    issubset = as_plain(set.issubset)
    issuperset = as_plain(set.issuperset)

    def add(self, value: Any) -> None:
        node, txn = writing(self)
        if value not in node.data:
            put(node, txn, stored_key(node, value), None)

    def discard(self, value: Any) -> None:
        node, txn = writing(self)
        if value in self:
            drop(node, txn, _hashable(value))

    def clear(self) -> None:
        drop_all(*writing(self), set())

    def update(self, *others: Iterable[Any]) -> None:
        encoder = writing(self)[1].store.encoder()
        for other in others:
            for member in encoder.in_order(other):
                self.add(member)

    def difference_update(self, *others: Iterable[Any]) -> None:
        encoder = writing(self)[1].store.encoder()
        for other in others:
            for member in encoder.in_order({member for member in other if member in self}):
                self.discard(member)

    def intersection_update(self, *others: Iterable[Any]) -> None:
        self.difference_update(set(self).difference(self.intersection(*others)))

    def symmetric_difference_update(self, other: Iterable[Any]) -> None:
        members = writing(self)[1].store.encoder().in_order(other)
        shared = [member for member in members if member in self]
        self.update(members)
        self.difference_update(shared)

    __ior__ = _in_place("update")
    __iand__ = _in_place("intersection_update")
    __isub__ = _in_place("difference_update")
    __ixor__ = _in_place("symmetric_difference_update")


def plain(value: Any, make_set: Callable[[Iterable[Any]], set[Any]] = set) -> Any:
    """The value with its tracked containers replaced by ordinary ones, at any depth."""
    kind = type(value)
    if kind is list or kind is TrackedList:
        return [plain(item, make_set) for item in value]
    if kind is dict or kind is TrackedDict:
        return {key: plain(item, make_set) for key, item in value.items()}
    if kind is tuple:
        return tuple(plain(item, make_set) for item in value)
    return make_set(value) if kind is TrackedSet else value
