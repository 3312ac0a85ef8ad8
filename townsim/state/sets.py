"""The set of a field."""

from __future__ import annotations

from collections import abc
from collections.abc import Iterable, Iterator
from typing import Any

from townsim.state.edits import drop, drop_all, put, reading, walk, writing
from townsim.state.keeping import stored_key
from townsim.state.ordering import SetAlgebra
from townsim.state.tracked import Container, as_plain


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
    """Iterates in insertion order. A plain set that is added to it goes in sorted."""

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
