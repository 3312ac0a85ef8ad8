"""Turns rules into data and back, with no word on where our modules live."""

import dataclasses
import sys
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from townsim.errors import UsageError
from townsim.kernel.guard.places import is_installed
from townsim.kernel.guard.policy import DEFAULT_RULES, StoredRule
from townsim.kernel.guard.rules import AttributeRule, FunctionRule, ImportRule, RegexRule, Rule
from townsim.kernel.pickling import Pickler, Recipe, Unpickler, hook
from townsim.kernel.protocol import Parcel
from townsim.state.catalog import Catalog

_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Rule, ImportRule, FunctionRule, AttributeRule, RegexRule)
}


class _ByValue(Pickler):
    """Takes the user's code along, because rules are loaded before any module has been sent."""

    def __init__(self) -> None:
        super().__init__(Catalog(grows=False))
        self.registered: list[ModuleType] = []

    def special(self, obj: Any) -> Recipe | None:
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


def store_rules(rules: Sequence[Rule]) -> tuple[StoredRule, ...]:
    return tuple(map(_stored, rules))


def _stored(rule: Any) -> StoredRule:
    name = type(rule).__name__
    if type(rule).check is Rule.check:
        raise UsageError(f"the rule {name} needs a method check(self, cell).")
    if _KINDS.get(name) is type(rule):
        fields = dataclasses.asdict(rule).items()
        return StoredRule(name, {k: v if isinstance(v, str) else sorted(v) for k, v in fields})
    pickler = _ByValue()
    try:
        pickler.dump(rule)
    except Exception as error:
        raise UsageError(f"the rule {name} cannot be sent to the runtime: {error}.") from None
    finally:
        for module in pickler.registered:
            cloudpickle.unregister_pickle_by_value(module)
    parcel = pickler.parcel()
    if parcel.buffers:
        raise UsageError(f"the rule {name} holds an array. Give it a list instead.")
    return StoredRule(name, pickle=parcel.data, python=parcel.python)


def load_rules(stored: Sequence[StoredRule] | None) -> tuple[Rule, ...]:
    return DEFAULT_RULES if stored is None else tuple(map(_loaded, stored))


def _loaded(stored: StoredRule) -> Any:
    try:
        if not stored.pickle:
            return _KINDS[stored.kind](**stored.fields)
        parcel = Parcel(stored.pickle, python=stored.python)
        return Unpickler(parcel, Catalog(grows=False), rule=_KINDS.__getitem__).load()
    except Exception as error:
        raise UsageError(
            f"the rule {stored.kind} could not be loaded ({error}). Give Guard(rules=...) anew."
        ) from None
