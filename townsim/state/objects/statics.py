"""The state of functions and classes: the global variables and class attributes that they use."""

from __future__ import annotations

import dis
import io
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import zip_longest
from types import CodeType, FunctionType
from typing import Any

from townsim.state.objects.barriers import BASE_CALL, HOOKS, LARGE_KINDS
from townsim.state.objects.strategies import (
    ABSENT,
    CODE,
    SaveStrategy,
    is_method,
    is_value,
    layout_of,
)
from townsim.state.permissions.rights import CELL_MODULE

_LIBRARIES = (sysconfig.get_path("stdlib"), "<frozen")
_WRAPPERS = (staticmethod, classmethod, property, cached_property)
_DECLARATIONS = ("__", "_abc_", "model_config", "_field")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__", "model_post_init")
_BASE_NAMES = frozenset(kind.__name__ for kind in LARGE_KINDS)


def global_names(code: CodeType) -> Iterator[str]:
    """Every name that the code might look up as a global, and its attribute names besides."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)


def _assigned_globals(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _assigned_globals(constant)


def _calls_base_method(code: CodeType) -> bool:
    """Whether it has a `BASE_CALL`, other than a subclass's call of its base on `self`."""
    if not _BASE_NAMES.isdisjoint(code.co_names):
        steps = [x for x in dis.get_instructions(code) if x.opname != "PUSH_NULL"]
        for base, method, first, then in zip_longest(*(steps[at:] for at in range(4))):
            if _is_attribute(method) and BASE_CALL.match(f"{base.argval}.{method.argval}"):
                # From Python 3.13, one instruction can load two variables.
                is_self = first.argrepr.partition(",")[0] == "self" and not _is_attribute(then)
                if not is_self:
                    return True
    return any(isinstance(x, CodeType) and _calls_base_method(x) for x in code.co_consts)


def _is_attribute(step: dis.Instruction | None) -> bool:
    return step is not None and step.opname in ("LOAD_ATTR", "LOAD_METHOD")


def is_users_scope(scope: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the user's own code, and not of a library or a cell."""
    name, path = scope.get("__name__") or "", scope.get("__file__")
    if name == CELL_MODULE:
        return False
    if "__spec__" not in scope or name == "__main__":
        return True
    is_library = not path or path.startswith(_LIBRARIES) or "-packages" in path
    return not (is_library or name.partition(".")[0] == "townsim")


def _is_users_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return cls.__module__ != CELL_MODULE and (module is None or is_users_scope(vars(module)))


class Statics(SaveStrategy):
    """The values of some variables, each in a module's globals or in a class."""

    def __init__(self, places: list[tuple[Any, str]], calls_base_method: bool) -> None:
        self.places = places
        self.calls_base_method = calls_base_method

    def take(self, obj: Any) -> list[Any]:
        return [(x if type(x) is dict else vars(x)).get(name, ABSENT) for x, name in self.places]

    def differs(self, obj: Any, state: Any) -> bool:
        return any(now is not was for now, was in zip(self.take(obj), state, strict=True))

    def put(self, obj: Any, state: Any) -> None:
        for (holder, name), now, was in zip(self.places, self.take(obj), state, strict=True):
            if now is not was and type(holder) is dict:
                holder.pop(name) if was is ABSENT else holder.update({name: was})
            elif now is not was:
                type.__setattr__(holder, name, was)

    def referents(self, obj: Any) -> list[Any]:
        return [value for value in self.take(obj) if _is_data(value)]


class ClassMembers(SaveStrategy):
    """The methods and public attributes of a class, apart from those that its constructor names.

    Anyone may make an instance, and that often counts up a class attribute.
    """

    def take(self, obj: Any) -> dict[str, Any]:
        members = vars(obj)
        codes = (getattr(getattr(obj, name, None), "__code__", None) for name in _CONSTRUCTORS)
        counters = {name for code in filter(None, codes) for name in code.co_names}
        return {
            name: member
            for name, member in members.items()
            if (name not in HOOKS if is_method(member) else name[0] != "_" and name not in counters)
        }

    def differs(self, obj: Any, state: Any) -> bool:
        now = self.take(obj)
        return now.keys() != state.keys() or any(now[name] is not state[name] for name in now)

    def put(self, obj: Any, state: Any) -> None:
        for name in self.take(obj).keys() - state.keys():
            type.__delattr__(obj, name)
        for name, member in state.items():
            if vars(obj).get(name, ABSENT) is not member:
                type.__setattr__(obj, name, member)


def _is_data(value: Any) -> bool:
    """Whether a variable holds state of the program's own, unlike a logger or a client."""
    layout = layout_of(type(value))
    if layout is CODE or is_value(value) or callable(value) or isinstance(value, io.IOBase):
        return False
    return layout.content is not None or _is_users_class(type(value))


@lru_cache(maxsize=4096)
def statics_of(code: Any) -> Statics | None:
    """The variables that a function or a class, and the user's code that it names, can change."""
    places: dict[tuple[int, str], tuple[Any, str]] = {}
    pending, seen, calls_base_method = [code], set(), False
    while pending:
        thing = pending.pop()
        for name in ("__func__", "fget", "func") if isinstance(thing, _WRAPPERS) else ():
            thing = getattr(thing, name, thing)
        if layout_of(type(thing)) is not CODE or id(thing) in seen:
            continue
        seen.add(id(thing))
        if type(thing) is FunctionType:
            pending.append(vars(thing).get("__wrapped__"))
            is_users = is_users_scope(scope := thing.__globals__)
            if is_users or thing.__module__ == CELL_MODULE:
                calls_base_method = calls_base_method or _calls_base_method(thing.__code__)
            if is_users:
                used = {x: scope[x] for x in global_names(thing.__code__) if x in scope}
                names = [
                    *_assigned_globals(thing.__code__),
                    *(x for x in used if _is_data(used[x])),
                ]
                places.update(((id(scope), name), (scope, name)) for name in names)
                pending.extend(used.values())
        elif type(thing).__module__ != "enum" and (thing is code or _is_users_class(thing)):
            if _is_users_class(thing) or thing.__module__ == CELL_MODULE:
                for name, member in vars(thing).items():
                    if not (name.startswith(_DECLARATIONS) or is_method(member)):
                        places[id(thing), name] = (thing, name)
                pending.extend(vars(thing).values())
            pending.extend(thing.__bases__)
    is_needed = places or calls_base_method
    return Statics(list(places.values()), calls_base_method) if is_needed else None


@lru_cache(maxsize=4096)
def with_statics(method: Any, *owners: Any) -> tuple[Any, ...]:
    """Of a method and those of the owners' that it names, at any depth, the ones with statics."""
    found = [method]
    for function in found:
        is_users = type(function) is FunctionType and is_users_scope(function.__globals__)
        for name in global_names(function.__code__) if is_users else ():
            for member in (vars(base).get(name) for owner in owners for base in owner.__mro__):
                member = getattr(member, "fget", getattr(member, "__func__", member))
                if type(member) is FunctionType and member not in found:
                    found.append(member)
    return tuple(function for function in found if statics_of(function) is not None)
