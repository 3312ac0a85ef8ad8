"""The dict of a field, and its views."""

from __future__ import annotations

import operator
from collections import abc
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from townsim.state.edits import MISSING, drop, drop_all, own_key, put, reading, walk, writing
from townsim.state.keeping import stored_in, stored_key, unboxed
from townsim.state.ordering import OrderedSet, SetAlgebra
from townsim.state.tracked import Container, as_plain


class _View(abc.MappingView):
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
    __slots__ = ()
    _name = "dict_values"

    def __iter__(self) -> Iterator[Any]:
        return map(unboxed, walk(reading(self._mapping), dict.values))


class _Items(_View, abc.ItemsView[Any, Any]):
    __slots__ = ()
    _name = "dict_items"

    def __contains__(self, item: object) -> bool:
        return isinstance(item, tuple) and len(item) == 2 and super().__contains__(item)

    def __iter__(self) -> Iterator[Any]:
        return ((key, unboxed(item)) for key, item in walk(reading(self._mapping), dict.items))


class TrackedDict(Container, abc.MutableMapping[Any, Any]):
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
    kept = []
    for key, value in pairs:
        old = node.data.get(key, MISSING)
        if not txn.copies.stands_for(value, old):
            key = stored_key(node, key) if old is MISSING else own_key(node.data, key)
            kept.append((key, stored_in(node, key, value)))
    for key, value in kept:
        put(node, txn, key, value)
