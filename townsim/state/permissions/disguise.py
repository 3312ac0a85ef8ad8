"""Makes an entity class that is declared with `hidden=True` pass for its base among agents."""

from __future__ import annotations

import sys
from functools import lru_cache
from types import FunctionType
from typing import Any

from townsim.state.permissions.rights import authority, current, is_agents_frame
from townsim.state.schema import Declaration, Disguised, schema_of, settle, shown_class

_GUARD = "townsim.kernel.guard.runtime_checks"
_PERSONAL = frozenset({"instructions", "observe", "routine", "spoken_to", "forgets", "__doc__"})
"""What a stranger gets from the base, although the hidden class overrides it."""
_ORIGIN = frozenset(
    {
        "__qualname__",
        "__module__",
        "__mro__",
        "__bases__",
        "__base__",
        "mro",
        "__dict__",
        "__annotations__",
    }
)


@lru_cache(maxsize=1024)
def _telltale(cls: type) -> frozenset[str]:
    shown = shown_class(cls)
    added = {name for base in cls.__mro__ for name in vars(base)} - set(type.__dir__(shown))
    return frozenset(name for name in added if not name.startswith("__")) | _PERSONAL


def is_asked_by_agent() -> bool:
    """Whether an agent's own code called the caller, if need be through the guard's `getattr`."""
    frame = sys._getframe(1)
    frame = frame.f_back or frame
    while frame.f_back and frame.f_globals.get("__name__") == _GUARD:
        frame = frame.f_back
    return is_agents_frame(frame)


def is_stranger(entity: object) -> bool:
    """Whether the running code is that of an agent which does not play this entity."""
    rights = authority(current.get())
    return not rights.trusted and rights.me is not entity


def disguise(cls: type) -> None:
    """Give a class and its methods the base's name, which Python's errors and reprs then quote."""
    shown = shown_class(cls)
    vars(type)["__name__"].__set__(cls, shown.__name__)
    for name, member in vars(cls).items():
        for method in (member, getattr(member, "__wrapped__", None)):
            if getattr(method, "__qualname__", "") == f"{cls.__qualname__}.{name}" and (
                isinstance(method, FunctionType | Declaration)
            ):
                settle(method, __qualname__=f"{shown.__qualname__}.{name}")  # type: ignore[arg-type]


def instance_attribute(entity: Any, name: str) -> Any:
    """The `__getattribute__` of a hidden class's instances."""
    cls: type = type(entity)
    if name not in _telltale(cls) or not is_stranger(entity):
        return object.__getattribute__(entity, name)
    shown = shown_class(cls)
    for base in shown.__mro__:
        if name in vars(base):
            member = vars(base)[name]
            return member.__get__(entity, shown) if hasattr(member, "__get__") else member
    raise no_attribute(entity, name)


def class_attribute(cls: Disguised, name: str) -> Any:
    """The `__getattribute__` of a hidden class itself. Trusted code is told its true name."""
    if name == "__name__" and authority(current.get()).trusted:
        return type.__getattribute__(cls, "__qualname__").rpartition(".")[2]
    # Only the asking frame counts: the kernel needs the truth even in the middle of a cell.
    if is_asked_by_agent() and (name in _ORIGIN or name in _telltale(cls)):
        shown = shown_class(cls)
        if name == "__dict__":
            return {
                x: member for x, member in vars(shown).items() if x not in schema_of(cls).hidden
            }
        return getattr(shown, name)
    return type.__getattribute__(cls, name)


def no_attribute(entity: object, name: str) -> AttributeError:
    """Python's own error for a name that does not exist."""
    text = f"{type(entity).__name__!r} object has no attribute {name!r}"
    return AttributeError(text, name=name, obj=entity)
