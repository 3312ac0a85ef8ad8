"""The lists, dicts and sets of a field, which check and log every access.

They do not inherit from `list`, `dict` and `set`, because C code writes straight past a subclass.
They do claim those as their `__class__`, so that `isinstance` gives the expected answer.
"""

from __future__ import annotations

import copy
import operator
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self, SupportsIndex

from townsim.errors import Refused
from townsim.state.access import check_read, check_write
from townsim.state.decoding import OrderedMembers
from townsim.state.encoding import Encoder, Untrackable, record_fields
from townsim.state.rights import current
from townsim.state.scalars import SCALAR_TYPES, is_scalar
from townsim.state.storage import Box, EntityBase, Node, Tracked, node_of, set_node

if TYPE_CHECKING:
    from townsim.state.transaction import Transaction

MAX_DEPTH = 50
_MISSING: Any = object()


def stored(value: Any, node: Node, encoder: Encoder, depth: int = 0) -> Any:
    """The form in which a value is kept at `node`: itself if immutable, else a tracked copy."""
    kind = type(value)
    if kind in SCALAR_TYPES:
        return value
    if depth > MAX_DEPTH:
        raise Untrackable(f"it contains itself, or is nested more than {MAX_DEPTH} deep")
    face: type[_Container]
    if kind is list or kind is TrackedList:
        face = TrackedList
        node.data = [_child(item, node, i, encoder, depth) for i, item in enumerate(value)]
    elif kind is dict or kind is TrackedDict:
        face = TrackedDict
        node.data = {
            _key(key, encoder): _child(item, node, key, encoder, depth)
            for key, item in value.items()
        }
    elif kind is set or kind is TrackedSet or kind is OrderedMembers:
        face = TrackedSet
        members = encoder.in_order(value) if kind is set else value
        node.data = {_key(member, encoder): None for member in members}
    elif _is_immutable(value, depth):
        encoder.encode(value)  # refuses what could not be saved
        return value
    elif node.record is None:
        return value
    else:
        node.data = encoder.box(value)
        if node.parent is not None:
            node.parent.boxed = True
        return Box(node)
    container = object.__new__(face)
    set_node(container, node)
    return container


def _child(value: Any, parent: Node, key: Any, encoder: Encoder, depth: int = 0) -> Any:
    if type(value) in SCALAR_TYPES:
        return value
    return stored(value, parent.child(key), encoder, depth + 1)


def _key(key: Any, encoder: Encoder) -> Any:
    if type(key) not in SCALAR_TYPES:
        hash(key)
        if not _is_immutable(key, 0):
            raise Untrackable(
                f"a key or a set's member must be immutable, not {type(key).__name__}"
            )
        encoder.encode(key)
    return key


def _is_immutable(value: Any, depth: int) -> bool:
    kind = type(value)
    if issubclass(kind, EntityBase | type) or is_scalar(value):
        return True
    if depth > MAX_DEPTH:
        raise Untrackable(f"it is nested more than {MAX_DEPTH} deep")
    if kind is not tuple and kind is not frozenset:
        fields = record_fields(value)
        if fields is None:
            return False
        value = fields.values()
    return all(_is_immutable(item, depth + 1) for item in value)


def unboxed(value: Any) -> Any:
    if type(value) is not Box:
        return value
    store, txn = value.node.record.store, current.get()  # type: ignore[union-attr]
    assert store is not None
    if txn is not None and txn.store is store:
        return txn.open(value)
    return store.decode(value.node.data)


def plain(value: Any) -> Any:
    """The value with its tracked containers replaced by ordinary ones, at any depth."""
    kind = type(value)
    if kind is list or kind is TrackedList:
        return [plain(item) for item in value]
    if kind is dict or kind is TrackedDict:
        return {key: plain(item) for key, item in value.items()}
    if kind is tuple:
        return tuple(plain(item) for item in value)
    return set(value) if kind is TrackedSet else value


def _read(container: Tracked) -> Node:
    node = node_of(container)
    if node.record is not None and node.record.store is not None:
        check_read(node.record, node.field, node.private)
    return node


def _view(container: Tracked) -> Any:
    """The data to read from. It must not be written to, or handed out."""
    node = _read(container)
    if not node.boxed:
        return node.data
    if type(node.data) is dict:
        return {key: unboxed(item) for key, item in node.data.items()}
    return [unboxed(item) for item in node.data]


def _write(container: Tracked) -> tuple[Node, Transaction]:
    node = node_of(container)
    if node.record is None:
        raise Refused(
            f"{node.field} is a constant of its class. To make it a field, annotate it with a type."
        )
    return node, check_write(node.record, node.field)


def _splice(node: Node, txn: Transaction, start: int, stop: int, items: list[Any]) -> None:
    data = node.data
    if stop > start or items:
        txn.edit(node, "splice", [start, stop], items)
        txn.undo.append((_unsplice, data, start, len(data) - stop, data[start:stop]))
        data[start:stop] = items


def _unsplice(data: list[Any], start: int, tail: int, removed: list[Any]) -> None:
    data[start : len(data) - tail] = removed


def _put(node: Node, txn: Transaction, key: Any, value: Any) -> None:
    data = node.data
    old = data.get(key, _MISSING)
    if old is not value:
        txn.edit(node, "put", key, value)
        txn.undo.append((data.pop, key, None) if old is _MISSING else (data.__setitem__, key, old))
        data[key] = value


def _drop(node: Node, txn: Transaction, key: Any) -> None:
    data = node.data
    if key not in data:
        raise KeyError(key)
    # A dict cannot put a key back in its place, so the first removal saves the whole order.
    if node not in txn.orders_saved:
        txn.undo.append((_refill, data, data.copy()))
        txn.orders_saved.add(node)
    txn.edit(node, "drop", key, None)
    del data[key]


def _refill(data: dict[Any, Any], content: dict[Any, Any]) -> None:
    data.clear()
    data.update(content)


def _as_plain(operation: Callable[[Any, Any], Any], *, swap: bool = False) -> Any:
    """An operator that gives what it would give for an ordinary container."""

    def method(self: _Container, other: Any) -> Any:
        if isinstance(other, _Container):
            other = other.copy()
        return operation(other, self.copy()) if swap else operation(self.copy(), other)

    return method


class _Container(Tracked):
    __slots__ = ()
    _plain: ClassVar[type]
    __hash__: ClassVar[None] = None  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(x)(...)`, as libraries write it, makes an ordinary container."""
        return cls._plain(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._plain

    def copy(self) -> Any:
        return self._plain(_view(self))

    def __len__(self) -> int:
        return len(_read(self).data)

    def __iter__(self) -> Iterator[Any]:
        node = _read(self)
        items: Iterator[Any] = iter(node.data)
        return map(unboxed, items) if node.boxed and self._plain is list else items

    def __repr__(self) -> str:
        return repr(_view(self))

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.copy(), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self._plain, (self.copy(),)

    __eq__ = _as_plain(operator.eq)
    __lt__ = _as_plain(operator.lt)
    __le__ = _as_plain(operator.le)
    __gt__ = _as_plain(operator.gt)
    __ge__ = _as_plain(operator.ge)


class TrackedList(_Container, abc.MutableSequence[Any]):
    __slots__ = ()
    _plain = list

    def __getitem__(self, index: Any) -> Any:
        node = _read(self)
        item = node.data[index]
        if not node.boxed:
            return item
        return [unboxed(each) for each in item] if type(index) is slice else unboxed(item)

    def __contains__(self, item: object) -> bool:
        return item in _view(self)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(_view(self))

    def index(self, *args: Any) -> int:  # type: ignore[override]
        return int(_view(self).index(*args))

    def count(self, value: Any) -> int:
        return int(_view(self).count(value))

    __add__ = _as_plain(operator.add)
    __radd__ = _as_plain(operator.add, swap=True)
    __mul__ = __rmul__ = _as_plain(operator.mul)

    def __setitem__(self, index: Any, value: Any) -> None:
        node, txn = _write(self)
        data, encoder = node.data, txn.store.encoder()
        if type(index) is not slice:
            if data[index] is not value:
                at = operator.index(index) % len(data)
                _splice(node, txn, at, at + 1, [_child(value, node, at, encoder)])
            return
        start, stop, step = index.indices(len(data))
        items = [_child(item, node, max(start, 0) + i, encoder) for i, item in enumerate(value)]
        if step == 1:
            _splice(node, txn, start, max(start, stop), items)
        else:
            whole = list(data)
            whole[index] = items
            _splice(node, txn, 0, len(data), whole)

    def __delitem__(self, index: Any) -> None:
        node, txn = _write(self)
        positions = range(len(node.data))
        if type(index) is not slice:
            node.data[index]  # raises as a list does
            _splice(node, txn, positions[index], positions[index] + 1, [])
        elif (gone := positions[index]).step == 1:
            _splice(node, txn, gone.start, max(gone.start, gone.stop), [])
        else:
            _splice(
                node, txn, 0, len(positions), [node.data[i] for i in positions if i not in gone]
            )

    def insert(self, index: int, value: Any) -> None:
        self[index:index] = [value]

    def append(self, value: Any) -> None:
        self.extend([value])

    def extend(self, values: Iterable[Any]) -> None:
        items = list(values)
        self[len(node_of(self).data) :] = items

    def pop(self, index: int = -1) -> Any:
        if not _write(self)[0].data:
            raise IndexError("pop from empty list")
        return super().pop(index)

    def remove(self, value: Any) -> None:
        _write(self)
        try:
            del self[self.index(value)]
        except ValueError:
            raise ValueError("list.remove(x): x not in list") from None

    def clear(self) -> None:
        del self[:]

    def reverse(self) -> None:
        node, txn = _write(self)
        _splice(node, txn, 0, len(node.data), node.data[::-1])

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        node, txn = _write(self)
        rank = unboxed if key is None else lambda item: key(unboxed(item))
        items = sorted(_read(self).data, key=rank, reverse=reverse)
        _splice(node, txn, 0, len(node.data), items)

    def __imul__(self, times: int) -> Self:
        if times <= 0:
            self.clear()
        self.extend(self * (times - 1))
        return self


class _View(abc.MappingView):
    __slots__ = ()
    _mapping: TrackedDict
    _method: ClassVar[str]

    def _native(self) -> Any:
        return getattr(_view(self._mapping), self._method)()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._native())

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._native())

    def __repr__(self) -> str:
        return repr(self._native())


class _Keys(_View, abc.KeysView[Any]):
    _method = "keys"


class _Values(_View, abc.ValuesView[Any]):
    _method = "values"


class _Items(_View, abc.ItemsView[Any, Any]):
    _method = "items"


class TrackedDict(_Container, abc.MutableMapping[Any, Any]):
    __slots__ = ()
    _plain = dict
    fromkeys = dict.fromkeys

    def __getitem__(self, key: Any) -> Any:
        return unboxed(_read(self).data[key])

    def get(self, key: Any, default: Any = None) -> Any:
        return unboxed(_read(self).data.get(key, default))

    def __contains__(self, key: object) -> bool:
        return key in _read(self).data

    def __reversed__(self) -> Iterator[Any]:
        return reversed(_read(self).data)

    def keys(self) -> _Keys:
        return _Keys(self)

    def values(self) -> _Values:
        return _Values(self)

    def items(self) -> _Items:
        return _Items(self)

    __or__ = _as_plain(operator.or_)
    __ror__ = _as_plain(operator.or_, swap=True)

    def __setitem__(self, key: Any, value: Any) -> None:
        node, txn = _write(self)
        if node.data.get(key, _MISSING) is not value:
            encoder = txn.store.encoder()
            _put(node, txn, _key(key, encoder), _child(value, node, key, encoder))

    def __delitem__(self, key: Any) -> None:
        _drop(*_write(self), key)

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
        node, txn = _write(self)
        for key in list(node.data):
            _drop(node, txn, key)

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self


class TrackedSet(_Container, abc.MutableSet[Any]):
    """Iterates in insertion order. A plain set that is added to it goes in sorted."""

    __slots__ = ()
    _plain = set

    def __contains__(self, member: object) -> bool:
        return member in _read(self).data

    def __repr__(self) -> str:
        return f"{{{', '.join(map(repr, self))}}}" if self else "set()"

    __or__ = __ror__ = _as_plain(operator.or_)
    __and__ = __rand__ = _as_plain(operator.and_)
    __xor__ = __rxor__ = _as_plain(operator.xor)
    __sub__ = _as_plain(operator.sub)
    __rsub__ = _as_plain(operator.sub, swap=True)
    issubset = _as_plain(set.issubset)
    issuperset = _as_plain(set.issuperset)
    symmetric_difference = _as_plain(set.symmetric_difference)

    def union(self, *others: Iterable[Any]) -> set[Any]:
        return set(self).union(*others)

    def intersection(self, *others: Iterable[Any]) -> set[Any]:
        return set(self).intersection(*others)

    def difference(self, *others: Iterable[Any]) -> set[Any]:
        return set(self).difference(*others)

    def add(self, value: Any) -> None:
        node, txn = _write(self)
        _put(node, txn, _key(value, txn.store.encoder()), None)

    def discard(self, value: Any) -> None:
        node, txn = _write(self)
        if value in node.data:
            _drop(node, txn, value)

    def clear(self) -> None:
        self.difference_update(self)

    def update(self, *others: Iterable[Any]) -> None:
        encoder = _write(self)[1].store.encoder()
        for other in others:
            unordered = type(other) in (set, frozenset)
            for member in encoder.in_order(other) if unordered else list(other):  # type: ignore[arg-type]
                self.add(member)

    def difference_update(self, *others: Iterable[Any]) -> None:
        self.intersection_update(self.difference(*others))

    def intersection_update(self, *others: Iterable[Any]) -> None:
        kept = self.intersection(*others)
        for member in [member for member in self if member not in kept]:
            self.discard(member)

    def symmetric_difference_update(self, other: Iterable[Any]) -> None:
        members = other if type(other) in (set, frozenset) else list(other)
        shared = self.intersection(members)
        self.update(members)
        self.difference_update(shared)

    def __ior__(self, other: abc.Set[Any]) -> Self:  # type: ignore[misc,override]
        self.update(other)
        return self

    def __iand__(self, other: abc.Set[Any]) -> Self:
        self.intersection_update(other)
        return self

    def __isub__(self, other: abc.Set[Any]) -> Self:
        self.difference_update(other)
        return self

    def __ixor__(self, other: abc.Set[Any]) -> Self:  # type: ignore[misc,override]
        self.symmetric_difference_update(other)
        return self
