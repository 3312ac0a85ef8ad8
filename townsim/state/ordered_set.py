"""Gives sets an order that does not depend on hashes, which differ from process to process."""

from __future__ import annotations

from collections import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

from townsim.state.records import EntityBase, record_of


def age(entity: EntityBase) -> int:
    record = record_of(entity)
    return record.number or record.hash


def in_order(members: Iterable[Any], spelling: Callable[[Any], Any] = repr) -> list[Any]:
    """A plain set's members sorted, and anything else's as they come."""
    if type(members) not in (set, frozenset):
        return list(members)
    kinds = {type(member) for member in members}
    if kinds <= {int} or kinds == {str}:
        return sorted(members)
    entities = all(issubclass(kind, EntityBase) for kind in kinds)
    return sorted(members, key=age if entities else spelling)


def _combined(operation: Callable[..., set[Any]], *operands: Iterable[Any]) -> OrderedSet:
    parts = [part if type(part) in (set, frozenset) else list(part) for part in operands]
    members = operation(set(parts[0]), *parts[1:])
    result = OrderedSet(m for part in parts if type(part) is list for m in part if m in members)
    result.update(members)
    return result


def _method(operation: Callable[..., set[Any]]) -> Any:
    return lambda self, *others: _combined(operation, self, *others)


def _operator(operation: Callable[..., set[Any]], *, swap: bool = False) -> Any:
    def method(self: Any, other: Any) -> Any:
        if not isinstance(other, abc.Set):
            return NotImplemented
        return _combined(operation, other, self) if swap else _combined(operation, self, other)

    return method


class SetAlgebra:
    """A mixin of set operations whose results keep the order of their operands."""

    __slots__ = ()

    union = _method(set.union)
    intersection = _method(set.intersection)
    difference = _method(set.difference)
    symmetric_difference = _method(set.symmetric_difference)
    __or__, __ror__ = _operator(set.union), _operator(set.union, swap=True)
    __and__, __rand__ = _operator(set.intersection), _operator(set.intersection, swap=True)
    __sub__, __rsub__ = _operator(set.difference), _operator(set.difference, swap=True)
    __xor__ = _operator(set.symmetric_difference)
    __rxor__ = _operator(set.symmetric_difference, swap=True)

    def copy(self: Any) -> OrderedSet:
        return OrderedSet(self)

    def __repr__(self: Any) -> str:
        return f"{{{', '.join(map(repr, self))}}}" if self else "set()"


class OrderedSet(SetAlgebra, set[Any]):
    """A real set that iterates in the order in which it was made. Later members follow, sorted."""

    __slots__ = ("_order",)

    def __init__(self, members: Iterable[Any] = ()) -> None:
        self._order = dict.fromkeys(in_order(members))
        super().__init__(self._order)

    def __iter__(self) -> Iterator[Any]:
        first = [member for member in self._order if member in self]
        return iter(first + in_order(set.difference(self, self._order)))

    def pop(self) -> Any:
        for member in self:
            self.remove(member)
            return member
        raise KeyError("pop from an empty set")

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return set, (list(self),)
