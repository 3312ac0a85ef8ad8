"""Layer 1: checks a cell's source against the rules, and holds the cell to them while it runs."""

from __future__ import annotations

import ast
import builtins
import importlib
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from cloudpickle.cloudpickle import subimport

from townsim.kernel.cells.compile import Check
from townsim.kernel.guard.rules import (
    PREIMPORTED,
    AttributeRule,
    Code,
    FunctionRule,
    ImportRule,
    Rule,
    RuleBroken,
    can_withdraw,
    is_dunder,
    is_internal,
    private_part,
    shared_code,
    within,
    words_of,
)
from townsim.state.objects.barriers import without_barrier
from townsim.state.objects.methods import has_protected_cache
from townsim.state.objects.strategies import Unchanging
from townsim.state.permissions.rights import CELL_MODULE

_NOTHING: frozenset[str] = frozenset()
_PUBLIC_DUNDERS = ("__version__",)


class RuntimeChecks:
    """One kernel's rules, as a check of each cell's source and as checks while the cell runs.

    The source cannot show a name that is computed, or a module that is passed around. So the
    built-in rules also act through `stand_ins` and views of modules.
    """

    def __init__(self, rules: Sequence[Rule], packages: Iterable[str]) -> None:
        self.rules = rules
        self.packages = frozenset(packages)
        self.imports = [rule for rule in rules if isinstance(rule, ImportRule)]
        self._functions = _refusals(rules, FunctionRule)
        self._attributes = _refusals(rules, AttributeRule)
        self._views: dict[str, ModuleType] = {}
        self._checks: dict[frozenset[str], Check] = {}
        self.reusable = {*PREIMPORTED, *filter(can_withdraw, self._functions)}
        self.stand_ins = self._make_stand_ins()

    def _make_stand_ins(self) -> dict[str, StandIn]:
        functions: dict[str, Callable[..., Any]] = {}
        if self._attributes:
            functions = {"getattr": self._getattr, "vars": self._vars}
            functions |= {f.__name__: partial(self._change, f) for f in (setattr, delattr)}
            functions["operator.attrgetter"] = self._attrgetter
            functions["operator.methodcaller"] = self._methodcaller
        for name in filter(can_withdraw, self._functions):
            functions[name] = partial(_refuse, self._functions[name])
        return {
            path: StandIn(path.rpartition(".")[0] or "builtins", path.rpartition(".")[2], function)
            for path, function in functions.items()
        }

    def grant(self, packages: Iterable[str]) -> None:
        if not self.packages.issuperset(packages := set(packages)):
            self.packages |= packages
            self._checks.clear()

    def check_for(self, *scopes: Mapping[str, Any]) -> Check | None:
        """The check of a cell's source. It is the same object for as long as the verdicts stay the
        same, so that compiled cells can be cached.
        """
        if not self.rules:
            return None
        hidden = _NOTHING
        for scope in scopes:
            if not scope.keys().isdisjoint(self.reusable):
                taken = scope.keys() & self.reusable
                hidden |= {name for name in taken if not isinstance(scope[name], ModuleType)}
        if hidden not in self._checks:
            triggers = _triggers(self.rules)
            self._checks[hidden] = partial(_check, self.rules, triggers, self.packages, hidden)
        return self._checks[hidden]

    def permits(self, module: str) -> bool:
        return all(rule.permits(module, self.packages) for rule in self.imports)

    def _require(self, module: str) -> None:
        for rule in self.imports:
            if not rule.permits(module, self.packages):
                raise RuleBroken(rule.refusal(module, self.packages))

    def module(self, name: str) -> ModuleType:
        """The module as a cell is to see it."""
        return self._view(importlib.import_module(name), name)

    def import_(
        self, name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not self.imports:
            return builtins.__import__(name, scope, local, fromlist, level)
        if type(fromlist) is list:
            # C code, such as strptime, imports through its caller's builtins. It passes a list,
            # and takes the module from `sys.modules`.
            builtins.__import__(name, scope, local, fromlist, level)
            return None
        for path in [f"{name}.{part}" for part in fromlist] if fromlist else [name]:
            self._require(path)
        module = builtins.__import__(name, scope, local, fromlist, level)
        return self._view(module, name if fromlist else name.partition(".")[0])

    def _view(self, module: ModuleType, name: str) -> ModuleType:
        if not self.imports:
            return module
        if name not in self._views:
            self._views[name] = view_of(module, name, partial(self._admit, name))
        return self._views[name]

    def _admit(self, module: str, name: str, value: Any) -> Any:
        path = f"{module}.{name}"
        is_location = name in ("__file__", "__path__") and within(module, self.packages)
        if is_dunder(name) and name not in _PUBLIC_DUNDERS and not is_location:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if is_internal(module, name, self.packages):
            raise RuleBroken(private_part(path))
        if path in self._functions:
            raise RuleBroken(self._functions[path])
        if isinstance(value, ModuleType):
            path = path if sys.modules.get(path) is value else value.__name__
            if not any(granted.startswith(f"{path}.") for granted in self.packages):
                self._require(path)
            return self._view(value, path)
        if module not in PREIMPORTED:
            self._require(path)
        return self.stand_ins.get(path, value)

    def _allowed(self, name: Any) -> Any:
        # A subclass of str could compare as one name and be looked up as another.
        name = str.__str__(name) if isinstance(name, str) else name
        if type(name) is str and name in self._attributes:
            raise RuleBroken(self._attributes[name])
        return name

    def _getattr(self, thing: Any, name: Any, /, *default: Any) -> Any:
        return getattr(thing, self._allowed(name), *default)

    def _change(self, change: Callable[..., None], thing: Any, name: Any, /, *value: Any) -> None:
        if self.imports and _is_shared_code(thing):
            raise RuleBroken(shared_code(f"{thing.__name__}.{name}"))
        change(thing, self._allowed(name), *value)

    def _attrgetter(self, *paths: Any) -> Any:
        for path in paths:
            for name in str.split(path, "."):
                self._allowed(name)
        return operator.attrgetter(*paths)

    def _methodcaller(self, name: Any, /, *args: Any, **kwargs: Any) -> Any:
        return operator.methodcaller(self._allowed(name), *args, **kwargs)

    def _vars(self, *things: Any) -> Any:
        """The object's own dict only if assigning to its attributes would do the same."""
        if not things:
            names = sys._getframe(2).f_locals
            return names if type(names) is dict else dict(names)
        fields = vars(*things)
        kind: Any = type(things[0])
        assign = without_barrier(kind.__setattr__)
        is_open = assign is object.__setattr__ and not _is_shared_code(things[0])
        is_open = is_open and not has_protected_cache(things[0])
        if is_open or (kind.__module__ == CELL_MODULE and not isinstance(things[0], type)):
            return fields
        return {name: value for name, value in fields.items() if name not in self._attributes}


def _refusals(rules: Sequence[Rule], kind: type[FunctionRule | AttributeRule]) -> dict[str, str]:
    chosen = [rule for rule in rules if isinstance(rule, kind)]
    return {name: rule.refusal(name) for rule in chosen for name in rule.names}


def _check(
    rules: Sequence[Rule],
    triggers: frozenset[str] | None,
    packages: frozenset[str],
    hidden: frozenset[str],
    source: str,
    parse: Callable[[], ast.Module],
) -> None:
    if triggers is not None and triggers.isdisjoint(words_of(source)):
        return
    cell = Code(source, parse, packages, hidden)
    found = []
    for rule in rules:
        try:
            for line, message in rule.check(cell) or ():
                found.append((int(line), str(message)))
        except Exception as error:
            raise RuleBroken(f"the rule {type(rule).__name__} failed: {error!r}") from None
    if found:
        line, message = min(found, key=operator.itemgetter(0))
        raise RuleBroken(f"{message.rstrip('.')}. Nothing of this cell ran.", line)


def _triggers(rules: Sequence[Rule]) -> frozenset[str] | None:
    """The words without which no rule can object to a cell. None if a rule is of another kind."""
    words = {"import", *PREIMPORTED}
    for rule in rules:
        if type(rule) is FunctionRule or type(rule) is AttributeRule:
            words.update(name.rpartition(".")[2] for name in rule.names)
        elif type(rule) is not ImportRule:
            return None
    return frozenset(words)


def _refuse(message: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuleBroken(message)


def _is_shared_code(thing: Any) -> bool:
    return isinstance(thing, type | FunctionType) and thing.__module__ != CELL_MODULE


# What a cell gets in place of a module or a built-in function


class _ImmutableClass(type):
    """A metaclass whose classes refuse to have their attributes set or deleted."""

    def __setattr__(cls, name: str, value: Any) -> NoReturn:
        raise RuleBroken(shared_code(f"{cls.__name__}.{name}"))

    def __delattr__(cls, name: str) -> NoReturn:
        raise RuleBroken(shared_code(f"{cls.__name__}.{name}"))


class ModuleView(ModuleType, metaclass=_ImmutableClass):
    """A module that cannot be changed. Pickled, it is the module itself."""

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise RuleBroken(shared_code(f"{self.__name__}.{name}"))

    def __delattr__(self, name: str) -> NoReturn:
        raise RuleBroken(shared_code(f"{self.__name__}.{name}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return subimport, (self.__name__,)

    def __repr__(self) -> str:
        return f"<module {self.__name__!r}>"


def view_of(module: ModuleType, name: str, admit: Callable[[str, Any], Any]) -> ModuleView:
    """A view of a module. `admit` sees each attribute, and returns what the cell is to have."""
    view = ModuleView(name, module.__doc__)
    known = vars(view)

    def look_up(attribute: str) -> Any:
        if attribute == "__all__":
            return starred()
        value = admit(attribute, getattr(module, attribute))
        # Other values may be replaced in the module, and so are looked up each time.
        if callable(value) or isinstance(value, ModuleType) or name == "math":
            known[attribute] = value
        return value

    def starred() -> list[str]:
        names = []
        for attribute in getattr(module, "__all__", None) or public():
            try:
                admit(attribute, vars(module).get(attribute))
            except (RuleBroken, AttributeError):
                continue
            names.append(attribute)
        return names

    def public() -> list[str]:
        return [attribute for attribute in dir(module) if not attribute.startswith("_")]

    known.update(__getattr__=look_up, __dir__=public)
    return view


class StandIn(Unchanging, metaclass=_ImmutableClass):
    """A checked replacement for a built-in function. Pickled, it is the function itself."""

    __slots__ = ("__name__", "__wrapped__", "home")

    def __init__(self, home: str, name: str, function: Callable[..., Any]) -> None:
        for slot, value in (("home", home), ("__name__", name), ("__wrapped__", function)):
            object.__setattr__(self, slot, value)

    __name__: str
    __wrapped__: Callable[..., Any]
    home: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise RuleBroken(shared_code(f"{self.__name__}.{name}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (importlib.import_module(self.home), self.__name__)

    def __repr__(self) -> str:
        return f"<built-in function {self.__name__}>"


def original(value: Any) -> Any:
    """What a view or a stand-in is for, and anything else as it is."""
    if type(value) is StandIn:
        return getattr(importlib.import_module(value.home), value.__name__)
    return importlib.import_module(value.__name__) if type(value) is ModuleView else value
