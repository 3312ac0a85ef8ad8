"""Finds out whether the code of a world's classes could lead a cell to a library.

If it cannot, a cell that names only entities needs no figures or display options of its own. The
answer errs towards yes.
"""

import dis
import sys
from collections.abc import Iterable
from enum import Enum
from functools import cached_property
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.fields import Field
from townsim.state.objects.statics import global_names
from townsim.state.records import Tracked, node_of
from townsim.state.schema import Declaration

_FINDING_MODULES = {"sys", "importlib", "pkgutil", "runpy", "pickle", "_pickle", "inspect", "gc"}
_RUNNING_CODE = frozenset({"__import__", "eval", "exec", "globals", "__builtins__", "__globals__"})
_IMPORT = dis.opmap["IMPORT_NAME"]
_OF_THE_METACLASS = ("__dict__", "__getattribute__", "_abc_impl", "__weakref__")
_ANNOTATIONS = ("__annotat", "__dataclass_", "__orig_bases__", "__parameters__", "__type_params__")
_PARTS = {
    property: ("fget", "fset", "fdel"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__",),
}


def may_reach_libraries(classes: Iterable[type]) -> bool:
    pending: list[Any] = list(classes)
    seen: dict[int, Any] = {}
    while pending:
        thing = pending.pop()
        if id(thing) not in seen:
            seen[id(thing)] = thing
            if (parts := _parts(thing)) is None:
                return True
            pending += parts
    return False


def _parts(thing: Any) -> list[Any] | None:
    """What something leads to. None if that could be anything."""
    kind = type(thing)
    if kind in SCALAR_TYPES:
        return []
    if kind is ModuleType:
        return [] if _is_harmless(thing.__name__) else None
    if kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type):
        if _is_harmless(thing.__module__) and not getattr(thing, "__closure__", None):
            return []
        if kind is FunctionType:
            return _parts_of_function(thing)
        if kind is BuiltinFunctionType:
            return None
        skipped = (*_OF_THE_METACLASS, *_ANNOTATIONS)
        members = type.__dict__["__dict__"].__get__(thing).items()
        return [*thing.__bases__, *(x for name, x in members if not name.startswith(skipped))]
    if issubclass(kind, Field):
        return [thing.visible_to]  # what a default makes is stored, and so is seen in the field
    if issubclass(kind, Declaration):
        options = getattr(thing, "options", {}).values()
        return [thing.function, getattr(thing, "when", None), *options]
    if kind in _PARTS:
        return [getattr(thing, name) for name in _PARTS[kind]]
    if issubclass(kind, Enum):
        return [kind, thing.value]
    if kind is tuple or kind is frozenset:
        return list(thing)
    if issubclass(kind, Tracked):  # a class's constant. A module's list could be given anything
        data = node_of(thing).data
        return [*data, *data.values()] if type(data) is dict else list(data)
    return None


def _parts_of_function(function: FunctionType) -> list[Any] | None:
    names, scope = set(global_names(function.__code__)), function.__globals__
    if _imports_or_rebinds(function.__code__) or not _RUNNING_CODE.isdisjoint(names):
        return None
    try:
        held = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that is yet to be set
        return None
    defaults = [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
    return [*held, *defaults, *(scope[name] for name in names if name in scope)]


def _imports_or_rebinds(code: CodeType) -> bool:
    steps = code.co_code[::2]
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return (
        _IMPORT in steps
        or dis.opmap["STORE_GLOBAL"] in steps
        or any(map(_imports_or_rebinds, inner))
    )


def _is_harmless(module: str | None) -> bool:
    """A built-in method, such as `random.random`, has no module."""
    package = (module or "builtins").partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package not in _FINDING_MODULES
    return is_standard or (module or "").startswith(("townsim.state.", "townsim.errors"))
