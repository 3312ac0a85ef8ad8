"""Copies a session's arguments into a form that cannot borrow an action's rights or lie to it."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from townsim.errors import WorldError
from townsim.state.arguments import TypeCheck
from townsim.state.containers import TrackedDict, TrackedList, TrackedSet
from townsim.state.keeping import MAX_DEPTH
from townsim.state.ordering import OrderedSet
from townsim.state.rights import CELL_MODULE, Rights, current, has_author, run_as
from townsim.state.scalars import SCALAR_TYPES, is_numpy_number
from townsim.state.schema import resolve_hint
from townsim.state.storage import is_entity
from townsim.state.transaction import Transaction

Inner = Callable[[Any], Any]


def handed_over(value: Any, txn: Transaction, rights: Rights, depth: int = 0) -> Any:
    """The value for the action to use. Else a TypeError that goes on from the parameter's name."""
    kind = type(value)
    if kind is float and math.isnan(value):
        raise TypeError("must not be NaN")  # it passes every `if amount <= 0` guard
    if kind in SCALAR_TYPES:
        return value
    if is_entity(value):
        txn.store.number_of(value)
        return value
    if depth > MAX_DEPTH:
        raise TypeError(f"contains itself, or is nested more than {MAX_DEPTH} deep")
    inner: Inner = partial(handed_over, txn=txn, rights=rights, depth=depth + 1)
    if kind in (dict, TrackedDict):
        return _pairs(value, inner)
    if kind in (list, tuple, set, frozenset, TrackedList):
        return value.__class__(map(inner, value))
    if kind in (TrackedSet, OrderedSet):
        return OrderedSet(map(inner, value))
    if is_numpy_number(value) and kind.__module__ == "numpy":
        return inner(value.item())
    return value if rights.trusted else _disarmed(value, rights, inner)


def _pairs(mapping: Any, inner: Inner) -> dict[Any, Any]:
    return {inner(key): inner(item) for key, item in mapping.items()}


def _disarmed(value: Any, rights: Rights, inner: Inner) -> Any:
    kind = type(value)
    own = kind.__module__ == CELL_MODULE
    if value.__class__ is not kind or (own and any(map(_is_data, kind.__mro__))):
        raise TypeError(f"must be a plain value, not your own {kind.__name__}")
    if kind in (Counter, OrderedDict):
        return kind(_pairs(value, inner))
    if kind is defaultdict:
        return defaultdict(inner(value.default_factory), _pairs(value, inner))
    if kind is deque:
        return deque(map(inner, value), value.maxlen)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        items = zip(kind._fields, value, strict=True)
        return tuple.__new__(kind, [_part(kind, name, inner(item)) for name, item in items])
    if dataclasses.is_dataclass(kind) and not own:
        result = copy.copy(value)
        for field in dataclasses.fields(kind):
            item = _part(kind, field.name, inner(getattr(value, field.name)))
            object.__setattr__(result, field.name, item)
        return result
    if isinstance(value, Iterator):
        return iter(inner(list(value)))
    if callable(value) and not isinstance(value, type) and not has_author(value):
        return _running_as(rights, value)
    return value


def _is_data(kind: type) -> bool:
    """Whether an action that gets one takes its content on trust, so a subclass could lie."""
    builtin = kind in SCALAR_TYPES or kind in (list, dict, set, frozenset, deque)
    record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    return builtin or (record and kind.__module__ != CELL_MODULE)


def _part(kind: type, name: str, value: Any) -> Any:
    try:
        return _check_for(kind, name)(value)
    except TypeError as error:
        raise TypeError(f"has a {kind.__name__}.{name} that {error}") from None


@lru_cache(maxsize=1024)
def _check_for(kind: type, name: str) -> TypeCheck:
    """A record's constructor checks nothing, so its fields are checked like parameters."""
    for base in kind.__mro__:
        with suppress(KeyError, NameError, WorldError):
            return TypeCheck(resolve_hint(inspect.get_annotations(base)[name], base, name))
    return TypeCheck(Any)


def _running_as(rights: Rights, function: Callable[..., Any]) -> Callable[..., Any]:
    """For a callable with no frame of the session's, such as `partial(setattr, me, "coins", 9)`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        txn = current.get()
        if txn is None:
            return function(*args, **kwargs)
        return run_as(txn, rights, function, *args, **kwargs)

    return call
