"""Finds out from the code of a world's classes what a cell or an action cannot need.

Where no entity leads to a library, a cell that names only entities needs no figures or display
options. An action that cannot draw needs no random stream. Whatever is in doubt counts as needed.
"""

import dis
import random
import sys
from collections.abc import Iterable
from enum import Enum
from functools import cached_property
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from townsim.state.actions import Action, Law
from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.fields import Field
from townsim.state.objects.statics import global_names
from townsim.state.records import EntityBase, Tracked, node_of
from townsim.state.schema import Declaration, Schema, schema_of
from townsim.state.store import Store

_OWN = "townsim"
_NEVER_DRAW = frozenset(
    {"builtins", "math", "itertools", "collections", "functools", "heapq", "bisect", "re"}
    | {"json", "enum", "typing", "datetime", "decimal", "fractions", "abc", "_heapq", "_bisect"}
)
_FINDING_MODULES = {"sys", "importlib", "pkgutil", "runpy", "pickle", "_pickle", "inspect", "gc"}
_RUNNING_CODE = frozenset({"__import__", "eval", "exec", "globals", "__builtins__", "__globals__"})
_FINDING_MEMBERS = frozenset(
    {
        "getattr",
        "hasattr",
        "setattr",
        "vars",
        "__dict__",
        "__getattribute__",
        "format",
        "format_map",
    }
)
_NOT_CODE = (
    *("__dict__", "_abc_impl", "__weakref__", "__annotat"),
    *("__dataclass_", "__orig_bases__", "__parameters__", "__type_params__"),
)
_PARTS = {
    property: ("fget", "fset", "fdel"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_IMPORT, _GLOBAL, _NONLOCAL = (dis.opmap[x] for x in ("IMPORT_NAME", "STORE_GLOBAL", "STORE_DEREF"))
_MATCH = dis.opmap["MATCH_CLASS"]
_members_of = vars(type)["__dict__"].__get__


class WorldCode:
    """What is known of the classes that one store has held."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._count, self._is_plain = 0, True
        self._epoch: Schema | None = None
        self._values = SCALAR_TYPES
        self._draws: dict[Action, bool] = {}

    def is_plain(self) -> bool:
        """Whether the entities lead only to scalars, their own code and the standard library."""
        store = self._store
        if store.has_objects:
            return False
        # Every schema is made anew once any class has changed.
        if self._count != len(store.classes) or self._epoch is not schema_of(EntityBase):
            self._is_plain, self._draws = _Walk(store.classes).packages() is not None, {}
            self._values = SCALAR_TYPES | store.classes
            self._count, self._epoch = len(store.classes), schema_of(EntityBase)
        return self._is_plain

    def may_draw(self, action: Action, arguments: Iterable[Any]) -> bool:
        """Whether an action could draw a random number. Any object that it is given could."""
        if not (self.is_plain() and self._values.issuperset(map(type, arguments))):
            return True
        if action not in self._draws:
            packages = _Walk([action, *self._store.classes], by_name=True).packages()
            self._draws[action] = packages is None or not packages <= _NEVER_DRAW
        return self._draws[action]


class _Unknown(Exception):
    """Raised at something that could lead anywhere."""


class _Walk:
    """A search through code, and through the constants, closures and classes that it names."""

    def __init__(self, roots: Iterable[Any], *, by_name: bool = False) -> None:
        """With `by_name`, a method of a class is searched only if some code has its name."""
        self._pending = list(roots)
        self._by_name = by_name
        self._names: set[str] = set()
        self._members: list[tuple[str, Any]] = []
        self._packages: set[str] = set()

    def packages(self) -> set[str] | None:
        """The standard packages that it meets. None if it meets anything else."""
        seen: dict[int, Any] = {}
        try:
            while self._pending or self._take_members():
                thing = self._pending.pop()
                if id(thing) not in seen:
                    seen[id(thing)] = thing
                    self._pending += self._parts(thing)
        except _Unknown:
            return None
        return self._packages

    def _take_members(self) -> bool:
        wants_all = not self._by_name or not _FINDING_MEMBERS.isdisjoint(self._names)
        members, self._members = self._members, []
        for name, member in members:
            runs_unnamed = name.startswith("__") or isinstance(member, Field | Law)
            if wants_all or runs_unnamed or name in self._names:
                self._pending.append(member)
            else:
                self._members.append((name, member))
        return bool(self._pending)

    def _parts(self, thing: Any) -> Iterable[Any]:
        kind = type(thing)
        if kind in SCALAR_TYPES:
            return ()
        if kind is ModuleType and self._is_known(thing.__name__):
            return ()
        if kind is BuiltinFunctionType or kind is MethodType:
            owner = random if type(thing.__self__) is random.Random else thing.__self__
            return owner, getattr(thing, "__func__", None)
        if kind is FunctionType:
            # A standard decorator's wrapper has the user's function in its closure.
            module = thing.__globals__.get("__name__", "")
            if self._is_known(module) and (not thing.__closure__ or module.startswith(_OWN)):
                return ()
            return self._parts_of_function(thing)
        if issubclass(kind, type) and self._is_known(thing.__module__):
            return ()
        # Code could give any other class new attributes.
        if issubclass(kind, type) and issubclass(thing, EntityBase | Enum | BaseException):
            members = _members_of(thing).items()
            self._members += [(name, x) for name, x in members if not name.startswith(_NOT_CODE)]
            return list(thing.__bases__)
        if issubclass(kind, Field):
            return thing.options.default_factory, thing.visible_to
        if issubclass(kind, Declaration):
            options = getattr(thing, "options", {}).values()
            return thing.function, getattr(thing, "when", None), *options
        if kind in _PARTS:
            return [getattr(thing, name) for name in _PARTS[kind]]
        if issubclass(kind, Enum):
            return kind, thing.value
        if kind is tuple or kind is frozenset:
            return list(thing)
        if issubclass(kind, Tracked):  # a class's constant. A module's list could be given anything
            data = node_of(thing).data
            return [*data, *data.values()] if type(data) is dict else list(data)
        raise _Unknown

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        names, scope = set(global_names(function.__code__)), function.__globals__
        steps = _steps(function.__code__)
        if steps & {_IMPORT, _GLOBAL, _NONLOCAL} or not _RUNNING_CODE.isdisjoint(names):
            raise _Unknown
        try:
            held = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # a variable that is yet to be set
            raise _Unknown from None
        self._names |= names
        if _MATCH in steps:  # a pattern's attributes are not among the names
            self._names |= _FINDING_MEMBERS
        defaults = [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        return [*held, *defaults, *(scope[name] for name in names if name in scope)]

    def _is_known(self, module: str) -> bool:
        """Whether a module is of the standard library or of the entities' bases. It is noted."""
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names and package not in _FINDING_MODULES:
            self._packages.add(package)
            return True
        return module.startswith((f"{_OWN}.state.", f"{_OWN}.errors")) and "grid" not in module


def _steps(code: CodeType) -> set[int]:
    """The operations in some code. A store in a cell counts only where that can be another's."""
    steps = set(code.co_code[::2]) - (set() if code.co_freevars else {_NONLOCAL})
    return steps.union(*(_steps(x) for x in code.co_consts if isinstance(x, CodeType)))
