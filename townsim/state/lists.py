"""The list of a field."""

from __future__ import annotations

import operator
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from townsim.state.edits import reading, splice, writing
from townsim.state.keeping import stored_in, unboxed
from townsim.state.storage import Box
from townsim.state.tracked import Container, as_plain


def _opened(items: Iterable[Any]) -> Iterator[Any]:
    return (unboxed(item) if type(item) is Box else item for item in items)


class TrackedList(Container, abc.MutableSequence[Any]):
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
        return _opened(reading(self).data)

    def __reversed__(self) -> Iterator[Any]:
        return _opened(reversed(reading(self).data))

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
