"""`Guard`, with which a user restricts cells, and the stored form of its rules."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, Self

import cloudpickle

from townsim.errors import UsageError
from townsim.kernel.guard.analysis import AnalysisImportRule
from townsim.kernel.guard.paths import is_installed
from townsim.kernel.guard.rules import (
    FOR_ANALYSIS,
    AttributeRule,
    FunctionRule,
    ImportRule,
    RegexRule,
    Rule,
)
from townsim.kernel.serialization.pickling import Pickler, Reduction, Unpickler, hook
from townsim.protocol import Payload
from townsim.protocol.types import StoredRule
from townsim.state.codec.catalog import Catalog
from townsim.util import PathLike

_INTERNALS = (
    *("__builtins__", "__globals__", "__import__", "__loader__", "__spec__", "__subclasses__"),
    *("__closure__", "__code__", "__defaults__", "__kwdefaults__", "cell_contents"),
    *("__func__", "__self__", "__wrapped__", "__reduce__", "__reduce_ex__"),
    *("__getattribute__", "__setattr__", "__delattr__", "__getstate__", "__setstate__"),
    *("f_back", "f_builtins", "f_code", "f_globals", "f_locals", "tb_frame"),
    *("ag_code", "ag_frame", "cr_code", "cr_frame", "gi_code", "gi_frame"),
)
_EVALUATORS = (
    *("eval", "exec", "compile", "__import__"),
    *("typing.get_type_hints", "typing.ForwardRef", "string.Formatter"),
)
_ALWAYS = (
    FunctionRule(_EVALUATORS, "Write the code itself in the cell; json.loads reads data."),
    AttributeRule(_INTERNALS, "Use the object's own fields, methods and actions."),
)
DEFAULT_RULES: tuple[Rule, ...] = (
    ImportRule(),
    *_ALWAYS,
    AttributeRule("__dict__", f"Use vars(x) to see an object's fields. {FOR_ANALYSIS}"),
)


@dataclass(frozen=True, kw_only=True)
class Guard:
    """How a runtime's code is restricted, and what it is granted."""

    rules: Sequence[Rule] = DEFAULT_RULES
    """Layer 1, for every cell. `[*Guard.rules, mine]` extends it, and `()` switches it off."""
    audit: bool = True
    """Layer 2: Python refuses files, sockets and processes that are not granted."""
    confine: bool = True
    """Layer 3: so does the operating system."""
    read: Sequence[PathLike] = ()
    """Files and folders that may be read."""
    write: Sequence[PathLike] = ()
    """Files and folders that may be read and changed."""
    network: bool = False
    processes: bool = False

    @classmethod
    def for_analysis(
        cls,
        *,
        read: Sequence[PathLike] = (),
        write: Sequence[PathLike] = (),
        network: bool = False,
        processes: bool = False,
    ) -> Self:
        """A guard for data analysis, to be given with a `workspace`.

        Cells may import any installed package, and standard modules such as `os` and `pickle`.
        Other files, the network and processes stay closed unless they are granted here.
        """
        rules = (AnalysisImportRule(), *_ALWAYS)
        return cls(rules=rules, read=read, write=write, network=network, processes=processes)

    def __post_init__(self) -> None:
        rules = _listed("rules", self.rules, Rule, "rules")
        object.__setattr__(self, "rules", self.rules if self.rules is DEFAULT_RULES else rules)
        for name in ("read", "write"):
            paths = _listed(name, getattr(self, name), (str, os.PathLike), "paths")
            object.__setattr__(self, name, tuple(absolute(f"Guard.{name}", x) for x in paths))
        for name in ("audit", "confine", "network", "processes"):
            if type(value := getattr(self, name)) is not bool:
                raise UsageError(f"Guard.{name} must be True or False, not {value!r:.60}.")


def _listed(name: str, given: Any, kind: Any, plural: str) -> tuple[Any, ...]:
    single = isinstance(given, kind) or not isinstance(given, Iterable)
    items = (given,) if single else tuple(given)
    for item in items:
        if not isinstance(item, kind):
            raise UsageError(f"Guard.{name} must be a list of {plural}, but holds {item!r:.60}.")
    return items


def absolute(what: str, path: object) -> str:
    """The absolute form of a path. An empty one is refused: it would grant the current folder."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"{what} needs a path, not {path!r:.60}.")
    return os.path.abspath(os.path.expanduser(text))


# Rules as data, which names none of townsim's modules


_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Rule, ImportRule, AnalysisImportRule, FunctionRule, AttributeRule, RegexRule)
}


def is_for_analysis(stored: Sequence[StoredRule] | None) -> bool:
    return any(rule.kind == AnalysisImportRule.__name__ for rule in stored or ())


def store_rules(rules: Sequence[Rule]) -> tuple[StoredRule, ...]:
    return tuple(map(_stored, rules))


def _stored(rule: Any) -> StoredRule:
    name = type(rule).__name__
    if type(rule).check is Rule.check:
        raise UsageError(f"the rule {name} needs a method check(self, cell).")
    if _KINDS.get(name) is type(rule):
        fields = dataclasses.asdict(rule).items()
        return StoredRule(name, {k: v if isinstance(v, str) else sorted(v) for k, v in fields})
    pickler = _RulePickler()
    try:
        pickler.dump(rule)
    except Exception as error:
        raise UsageError(f"the rule {name} cannot be sent to the runtime: {error}.") from None
    finally:
        for module in pickler.registered:
            cloudpickle.unregister_pickle_by_value(module)
    payload = pickler.payload()
    if payload.buffers:
        raise UsageError(f"the rule {name} holds an array. Give it a list instead.")
    return StoredRule(name, pickle=payload.data, python=payload.python)


def load_rules(stored: Sequence[StoredRule] | None) -> tuple[Rule, ...]:
    return DEFAULT_RULES if stored is None else tuple(map(_loaded, stored))


def _loaded(stored: StoredRule) -> Any:
    try:
        if not stored.pickle:
            return _KINDS[stored.kind](**stored.fields)
        payload = Payload(stored.pickle, python=stored.python)
        return Unpickler(payload, Catalog(grows=False), rule=_KINDS.__getitem__).load()
    except Exception as error:
        raise UsageError(
            f"the rule {stored.kind} could not be loaded ({error}). Give Guard(rules=...) anew."
        ) from None


class _RulePickler(Pickler):
    """A pickler that includes the user's code, because rules load before any module is sent."""

    def __init__(self) -> None:
        super().__init__(Catalog(grows=False))
        self.registered: list[ModuleType] = []

    def special(self, obj: Any) -> Reduction | None:
        for name, kind in _KINDS.items():
            if obj is kind:
                return hook("rule", name)
        is_code = isinstance(obj, (type, FunctionType))
        module = sys.modules.get(obj.__module__) if is_code else obj
        if isinstance(module, ModuleType) and _is_the_users(module):
            cloudpickle.register_pickle_by_value(module)
            self.registered.append(module)
        return None


def _is_the_users(module: ModuleType) -> bool:
    path = getattr(module, "__file__", None)
    return (
        path is not None
        and not is_installed(path)
        and module.__name__.partition(".")[0] != "townsim"
        and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    )
