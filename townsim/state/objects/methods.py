"""Runs the public methods of an object that was injected with `actions` as actions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import lru_cache, update_wrapper
from typing import Any

from townsim.errors import Refused, UsageError
from townsim.state.actions import Action
from townsim.state.objects.strategies import layout_of
from townsim.state.permissions.rights import WORLD, authority, current
from townsim.state.schema import settle
from townsim.util import did_you_mean


def action_names(name: str, obj: Any, wanted: bool | Iterable[str]) -> frozenset[str]:
    """The methods that `actions=` stands for."""
    if not layout_of(type(obj)).has_barrier:
        raise UsageError(
            f"actions= is for an instance of a Python class, and {name} is a {type(obj).__name__}. "
            "Put it in a class whose methods say how it may change, or use read_only=True."
        )
    # What a library's base class adds, such as pydantic's `copy`, is none of the object's own.
    packages = ("builtins", "pydantic") if type(obj).__module__[:8] != "pydantic" else ()
    own = [base for base in type(obj).__mro__ if base.__module__.partition(".")[0] not in packages]
    members = {x: inspect.getattr_static(obj, x) for base in own for x in vars(base)}
    public = [
        method
        for method, member in members.items()
        if method[0] != "_"
        and not isinstance(member, type)
        and (callable(member) or isinstance(member, classmethod))
    ]
    if isinstance(wanted, bool):
        return frozenset(public)
    for method in set(wanted) - set(public):
        hint = did_you_mean(method, public) or f" It has: {', '.join(sorted(public)) or 'none'}."
        raise UsageError(f"{name} has no public method {method!r}.{hint}")
    return frozenset(wanted)


def actions_of(obj: Any) -> frozenset[str] | None:
    """The actions of an object that was injected with some."""
    txn = current.get()
    node = None if txn is None else txn.store.objects.heap.node_of(obj)
    return node.root.actions if node and node.root.node is node else None


def has_protected_cache(obj: Any) -> bool:
    """Whether the running code could forge a cached property through the object's `__dict__`."""
    txn = current.get()
    node = None if txn is None else txn.store.objects.heap.node_of(obj)
    if node is None or not node.root.is_protected or authority(txn).trusted:
        return False
    return node.layout.attributes is not None and bool(node.layout.attributes.caches)


@lru_cache(maxsize=4096)
def _action(name: str) -> Action:
    def call(obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(obj, name)(*args, **kwargs)

    action = Action(call, None, {})
    settle(action, owner=object, name=name)
    return action


class BoundAction:
    """A method that is atomic, and may change its object whoever calls it."""

    def __init__(self, obj: Any, name: str, method: Callable[..., Any] | None = None) -> None:
        if method is not None:
            update_wrapper(self, method, updated=())
        self.__self__, self.__name__ = obj, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        obj, name, txn = self.__self__, self.__name__, current.get()
        node = None if txn is None else txn.store.objects.heap.node_of(obj)
        if txn is None or node is None or (rights := authority(txn)) is WORLD:
            return _action(name).function(obj, *args, **kwargs)
        if node is not node.root.node or name not in (node.root.actions or ()):
            raise Refused(f"{name} is not an action of this {type(obj).__name__}.")
        return _action(name).perform(txn, rights, obj, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundAction, (self.__self__, self.__name__)

    def __repr__(self) -> str:
        return f"<action {type(self.__self__).__name__}.{self.__name__}>"


def as_action(obj: Any, name: str, method: Any) -> Any:
    """An attribute of the object, as the running code gets it."""
    return method if authority(current.get()) is WORLD else BoundAction(obj, name, method)
