"""What a field's lists, dicts and sets share: their base class, and the edits that can be undone.

The containers do not inherit from `list`, `dict` and `set`, because C code writes straight past a
subclass. They do claim those as their `__class__`, so that `isinstance` gives the expected answer.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, ClassVar, SupportsIndex

from townsim.errors import Refused
from townsim.state.codec.encoding import PRIMITIVE_TYPES, same
from townsim.state.containers.places import node_in
from townsim.state.containers.values import TRACKED_CLASSES
from townsim.state.permissions.access import check_read, check_write
from townsim.state.permissions.rights import authority, current
from townsim.state.records import Box, Node, Tracked, node_of
from townsim.state.transaction import Transaction

MISSING: Any = object()


def reading(container: Tracked) -> Node:
    node = node_of(container)
    if node.record is not None and node.record.store is not None:
        check_read(node.record, node.field, node.private)
    return node


def writing(container: Tracked) -> tuple[Node, Transaction]:
    node = node_of(container)
    if node.record is None:
        raise Refused(
            f"{node.field} is a constant of its class. To make it a field, annotate it with a type."
        )
    txn = check_write(node.record, node.field)
    if node.twins is not None:
        txn.aliases.written(node)
    # The rest of the container is still another's write, so an edit counts as reading it.
    return reading(container), txn


def as_seen_now(node: Node, items: Iterator[Any]) -> Iterator[Any]:
    """A viewer gets the items at once, or a kept iterator would show them after its sight ends."""
    if node.private and node.record is not None and (txn := current.get()) is not None:
        rights = authority(txn)
        if not rights.trusted and rights.me is not node.record.entity:
            return iter(list(items))
    return items


def walk(node: Node, part: Callable[[Any], Iterable[Any]] = iter) -> Iterator[Any]:
    return as_seen_now(node, _walk(node, part))


def _walk(node: Node, part: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Go through a dict. Undoing a failed action rebuilds it, and the loop must keep its place."""
    done = 0
    while True:
        rebuilt = node.rebuilt
        for item in islice(part(node.data), done, None):
            yield item
            done += 1
            if node.rebuilt != rebuilt:
                break
        else:
            return


def _unchanged(txn: Transaction, old: Any, new: Any) -> bool:
    """By value: whether two equal strings are one object differs between runs."""
    kind = type(old)
    if old is new or kind is not type(new) or kind is Box or issubclass(kind, Tracked):
        return old is new
    if kind is str or kind is int:
        return bool(old == new)
    encode = txn.store.encode
    return same(encode(old), encode(new))


def splice(node: Node, txn: Transaction, start: int, stop: int, items: list[Any]) -> None:
    data = node.data
    first, last = 0, len(items)
    while start < stop and first < last and _unchanged(txn, data[start], items[first]):
        start, first = start + 1, first + 1
    while start < stop and first < last and _unchanged(txn, data[stop - 1], items[last - 1]):
        stop, last = stop - 1, last - 1
    if start < stop or first < last:
        items = items[first:last]
        txn.edit(node, "splice", [start, stop], items)
        removed = data[start:stop]
        txn.undo.append((_unsplice, data, start, len(data) - stop, removed))
        data[start:stop] = items
        if removed and not PRIMITIVE_TYPES.issuperset(map(type, removed)):
            kept = set(map(node_in, items))
            txn.aliases.taken_out(x for x in removed if node_in(x) not in kept)


def _unsplice(data: list[Any], start: int, tail: int, removed: list[Any]) -> None:
    data[start : len(data) - tail] = removed


class _Probe:
    """A stand-in for a key, which learns which of a dict's own keys equals it."""

    __array_ufunc__ = None  # or a numpy key would be converted before it is compared

    def __init__(self, key: Any) -> None:
        self.key = key
        self.found = MISSING

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        if other is self.key or other == self.key:
            self.found = other
        return self.found is other


def own_key(data: dict[Any, Any], key: Any) -> Any:
    """The key as the dict has it. 1, 1.0 and an IntEnum are one key, with three encodings."""
    probe = _Probe(key)
    if probe in data and probe.found is not MISSING:
        return probe.found
    return next(own for own in data if own is key or (hash(own) == hash(key) and own == key))


def put(node: Node, txn: Transaction, key: Any, value: Any) -> None:
    """`key` is new, or the dict's own."""
    data = node.data
    old = data.get(key, MISSING)
    if not _unchanged(txn, old, value):
        txn.edit(node, "put", key, value)
        txn.undo.append((_unput, node, key) if old is MISSING else (data.__setitem__, key, old))
        data[key] = value
        if old is not MISSING and type(old) not in PRIMITIVE_TYPES:
            txn.aliases.taken_out([old])


def _unput(node: Node, key: Any) -> None:
    node.rebuilt += 1
    node.data.pop(key, None)


def drop(node: Node, txn: Transaction, key: Any) -> None:
    if key not in node.data:
        raise KeyError(key)
    _save_order(node, txn)
    txn.edit(node, "drop", own_key(node.data, key), None)
    if type(old := node.data.pop(key)) not in PRIMITIVE_TYPES:
        txn.aliases.taken_out([old])


def drop_all(node: Node, txn: Transaction, empty: dict[Any, Any] | set[Any]) -> None:
    if node.data:
        _save_order(node, txn)
        txn.edit(node, "set", None, empty)
        removed = list(node.data.values())
        node.data.clear()
        txn.aliases.taken_out(removed)


def _save_order(node: Node, txn: Transaction) -> None:
    """A dict cannot put a key back in its place, so the first removal saves the whole of it."""
    if node not in txn.orders_saved:
        txn.undo.append((_refill, node, node.data.copy()))
        txn.orders_saved.add(node)


def _refill(node: Node, content: dict[Any, Any]) -> None:
    node.rebuilt += 1
    node.data.clear()
    node.data.update(content)


def as_plain(operation: Callable[[Any, Any], Any], *, swap: bool = False) -> Any:
    """An operator that gives what it would give for an ordinary container."""

    def method(self: Container, other: Any) -> Any:
        if isinstance(other, Container):
            other = other.copy()
        return operation(other, self.copy()) if swap else operation(self.copy(), other)

    return method


class Container(Tracked):
    """The base of a field's lists, dicts and sets. Its operators give ordinary containers."""

    __slots__ = ()
    _plain: ClassVar[type]
    __hash__: ClassVar[None] = None  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        TRACKED_CLASSES.setdefault(cls._plain, cls)

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """`type(x)(...)`, as libraries write it, makes an ordinary container."""
        return cls._plain(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._plain

    def copy(self) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(reading(self).data)

    def __repr__(self) -> str:
        return repr(self.copy())

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.copy(), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self._plain, (self.copy(),)

    __eq__ = as_plain(operator.eq)
    __ne__ = as_plain(operator.ne)
    __lt__ = as_plain(operator.lt)
    __le__ = as_plain(operator.le)
    __gt__ = as_plain(operator.gt)
    __ge__ = as_plain(operator.ge)
