"""The way into and out of a field's containers, for the rest of townsim."""

from collections.abc import Callable, Iterable
from typing import Any

from townsim.state.dicts import TrackedDict
from townsim.state.keeping import stored, unboxed
from townsim.state.lists import TrackedList
from townsim.state.sets import TrackedSet

__all__ = ["TrackedDict", "TrackedList", "TrackedSet", "plain", "stored", "unboxed"]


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
