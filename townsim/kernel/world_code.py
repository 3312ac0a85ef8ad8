"""Finds out from the code of a world's classes what a cell or an action cannot need.

Where no entity leads to a library, a cell that names only entities needs no figures or display
options. A cell or an action that cannot draw needs no random stream. Whatever is in doubt counts
as needed.
"""

import builtins
import dis
import operator
import random
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cached_property
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from townsim.state.actions import Action, Law
from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.fields import Field
from townsim.state.grid import Grid
from townsim.state.objects.statics import is_users_scope
from townsim.state.permissions.rights import CELL_MODULE
from townsim.state.records import EntityBase, Tracked, node_of
from townsim.state.schema import Declaration, Schema, schema_of
from townsim.state.store import Store
from townsim.state.transaction import Transaction

_OWN = ("townsim.state.", "townsim.errors")
_NEVER_DRAW = frozenset(
    {"builtins", "math", "itertools", "collections", "functools", "heapq", "bisect", "re"}
    | {"json", "enum", "typing", "datetime", "decimal", "fractions", "abc", "_heapq", "_bisect"}
)
_FINDING_MODULES = {"sys", "importlib", "pkgutil", "runpy", "pickle", "_pickle", "inspect", "gc"}
_RUNNING_CODE = {"__import__", "eval", "exec", "globals", "__builtins__", "__globals__"}
_RUNNING_CODE |= {"f_globals", "f_builtins", "f_locals", "__subclasses__"}
_FINDING_MEMBERS = {"getattr", "hasattr", "setattr", "vars", "__dict__", "__getattribute__"}
_FINDING_MEMBERS |= {"format", "format_map"}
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
# Not as attributes, in which a hidden class would pass for its base.
_members_of, _mro_of, _module_of = (
    vars(type)[x].__get__ for x in ("__dict__", "__mro__", "__module__")
)


class _Globals(NamedTuple):
    """The global variables that some code uses, as they were. A notebook can assign to them."""

    scopes: list[dict[str, Any]]
    names: list[str]
    values: list[Any]


class WorldCode:
    """What is known of the classes that one store has held."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._count, self._is_plain = -1, False
        self._has_erred = False
        self._epoch: Schema | None = None
        self._values = SCALAR_TYPES
        self._globals = _Globals([], [], [])
        self._suspects: set[str] = set()
        """The names that may lead to a draw. The empty one stands for what runs without a name."""
        self._drawing: set[str] = set()
        """Those of them that have been found to."""

    def is_plain(self) -> bool:
        """Whether the entities lead only to scalars, their own code and the standard library."""
        store = self._store
        if store.has_objects or self._has_erred:
            return False
        scopes, names, values = self._globals
        if (
            self._count != len(store.classes)
            or self._epoch is not schema_of(EntityBase)  # each is made anew if any class changes
            or any(map(operator.is_not, map(dict.get, scopes, names), values))
        ):
            walk = _Walk(store.classes)
            self._is_plain = walk.packages() is not None
            self._drawing = {"random", *_RUNNING_CODE, *_FINDING_MEMBERS}
            self._suspects = {"", *self._drawing, *walk.member_names}
            self._globals = walk.globals if self._is_plain else _Globals([], [], [])
            self._values = SCALAR_TYPES | store.classes
            self._count, self._epoch = len(store.classes), schema_of(EntityBase)
        return self._is_plain

    def note_unforeseen_draw(self, txn: Transaction) -> None:
        """Code has drawn where it was given no stream. From now on, all code gets its streams."""
        self._has_erred = True
        txn.warn(
            f"During entry {txn.writer.entry}, random numbers were drawn by code that had not been "
            "seeded, since it did not seem to need any. Unless another thread drew them, this run "
            "cannot be repeated, resumed or forked exactly. All later code is seeded."
        )

    def may_draw(self, action: Action, arguments: Iterable[Any]) -> bool:
        """Whether an action could draw a random number. Any object that it is given could."""
        if self.is_plain() and self._values.issuperset(map(type, arguments)):
            return self.lead_to_draws((action.name,))
        return True

    def lead_to_draws(self, names: tuple[str, ...]) -> bool:
        """Whether code with these names could draw, if all its objects are of a plain world."""
        if "" not in self._suspects and self._suspects.isdisjoint(names):
            return False
        for name in self._suspects.intersection(["", *names]):
            if name not in self._drawing:
                packages = _Walk(self._store.classes, name).packages()
                if packages is not None and packages <= _NEVER_DRAW:
                    self._suspects.remove(name)
                    continue
                self._drawing.add(name)
            return True
        return False


class _Unknown(Exception):
    """Raised at something that could lead anywhere."""


class _Walk:
    """A search through code, and through the constants, closures and classes that it names."""

    def __init__(self, classes: Iterable[type], name: str | None = None) -> None:
        """With a name, a method is searched only if it has that, or if searched code names it."""
        self._pending: list[Any] = list(classes)
        self._by_name = name is not None
        self._names = {name or ""}
        self.member_names: set[str] = set()
        self._members: list[tuple[str, Any]] = []
        self._packages: set[str] = set()
        self.globals = _Globals([], [], [])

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
            self.member_names.add(name)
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
        if kind is ModuleType and self._is_known(vars(thing)):
            return ()
        if kind is BuiltinFunctionType or kind is MethodType:
            owner = random if type(thing.__self__) is random.Random else thing.__self__
            return owner, getattr(thing, "__func__", None)
        if kind is FunctionType:
            # A standard decorator's wrapper has the user's function in its closure.
            if self._is_known(thing.__globals__) and not thing.__closure__:
                return ()
            return self._parts_of_function(thing)
        if issubclass(kind, type):
            return self._parts_of_class(thing)
        if issubclass(kind, Field):
            make = thing.options.default_factory
            if getattr(make, "__module__", "") == Field.__module__:  # it copies a constant
                make = _frozen([cell.cell_contents for cell in make.__closure__])
            return make, thing.visible_to
        if issubclass(kind, Action) and thing.final:
            raise _Unknown  # a cell takes its generators along past one, so they must be seeded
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
            return [_frozen(node_of(thing).data)]
        raise _Unknown

    def _parts_of_class(self, cls: type) -> list[type]:
        module = sys.modules.get(_module_of(cls))
        is_users_entity = issubclass(cls, EntityBase) and not _module_of(cls).startswith(_OWN)
        if not is_users_entity and module and self._is_known(vars(module)):
            return []
        if not issubclass(cls, EntityBase | Enum | BaseException):
            raise _Unknown  # code could give it new attributes
        members = _members_of(cls).items()
        self._members += [(name, x) for name, x in members if not name.startswith(_NOT_CODE)]
        return [type(cls), *_mro_of(cls)]

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        scope = function.__globals__
        if scope.get("__name__") == CELL_MODULE:  # its builtins hold the shared names
            raise _Unknown
        try:
            parts = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # a variable that is yet to be set
            raise _Unknown from None
        for code in _with_inner(function.__code__):
            self._names.update(code.co_names)
            if not _RUNNING_CODE.isdisjoint(code.co_names):
                raise _Unknown
            for step in dis.get_instructions(code):
                op, name = step.opname, step.argval
                is_nonlocal = op == "STORE_DEREF" and name in code.co_freevars
                if op in ("IMPORT_NAME", "STORE_GLOBAL") or is_nonlocal:
                    raise _Unknown
                if op == "MATCH_CLASS":  # a pattern's attributes are not among the names
                    self._names |= _FINDING_MEMBERS
                elif op in ("LOAD_GLOBAL", "LOAD_NAME"):
                    parts.append(self._global(scope, name))
        return [*parts, function.__defaults__, *(function.__kwdefaults__ or {}).values()]

    def _global(self, scope: dict[str, Any], name: str) -> Any:
        scopes, names, values = self.globals
        is_noted = any(x is scope for x, noted in zip(scopes, names, strict=True) if noted == name)
        if not is_noted and (name in scope or not hasattr(builtins, name)):
            scopes.append(scope)
            names.append(name)
            values.append(scope.get(name))
        return scope.get(name)

    def _is_known(self, scope: dict[str, Any]) -> bool:
        """Whether a module is of the standard library, and is then noted, or defines `Entity`."""
        module = scope.get("__name__") or ""
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names and not is_users_scope(scope):
            self._packages.add(package)
            return package not in _FINDING_MODULES
        return module.startswith(_OWN) and module != Grid.__module__


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _frozen(value: Any) -> Any:
    """The value with a tuple of the parts in place of each list, set and dict."""
    if type(value) is dict:
        value = [*value, *value.values()]
    return tuple(map(_frozen, value)) if type(value) in (list, set) else value
