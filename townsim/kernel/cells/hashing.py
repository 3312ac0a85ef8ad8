"""Hashes the objects of a cell's classes by the order in which cells first hashed them.

Python hashes them by their addresses, so a set of them would have another order in each process.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from townsim.kernel.seeding import digest
from townsim.state.objects.strategies import address_of, layout_of

_numbers: ContextVar[Iterator[int]] = ContextVar("townsim_hashes")
_outside_cells = itertools.count(-1, -1)
_hashes: dict[int, tuple[int, Any]] = {}
"""By address, each object's hash and the weak reference that removes its entry."""


def start_hashes(cells_run: int) -> None:
    """Called as a cell starts, with how many its session has run."""
    _numbers.set(itertools.count(cells_run << 32))


def stable_hash(obj: Any) -> int:
    known = _hashes.get(address_of(obj))
    if known is None:
        return _assign(obj, digest(next(_numbers.get(_outside_cells))) >> 4)
    return known[0]


def _assign(obj: Any, value: int) -> int:
    address, forget = address_of(obj), _hashes.pop
    _hashes[address] = value, weakref.ref(obj, lambda _: forget(address, None))
    return value


def with_stable_hash(cls: Any) -> Any:
    """The outermost decorator of every class in a cell."""
    if issubclass(type(cls), type) and cls.__hash__ in (object.__hash__, stable_hash):
        # A base that was given the stable hash must not hide a later base's own.
        hashes = (vars(base).get("__hash__", stable_hash) for base in cls.__mro__)
        wanted = next(found for found in hashes if found is not stable_hash)
        if wanted is not object.__hash__:
            type.__setattr__(cls, "__hash__", wanted)
        elif cls.__weakrefoffset__ and layout_of(cls).content is None:
            type.__setattr__(cls, "__hash__", stable_hash)
    return cls


def given_hash(obj: Any) -> int | None:
    """The hash that an object has been given, which a checkpoint must keep."""
    known = _hashes.get(address_of(obj))
    return None if known is None else known[0]


def make_with_hash(value: int, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    obj = make(*arguments)
    _assign(obj, value)
    return obj
