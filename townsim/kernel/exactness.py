"""Tells whether a kernel that is restored from a snapshot would go on exactly as this one."""

import pickle
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from townsim.kernel.keeper import members


def module_state(module: ModuleType) -> dict[str, object]:
    """A fingerprint of each variable at a module's top level. No snapshot holds these."""
    state: dict[str, object] = {}
    for name, value in list(vars(module).items()):
        if not (name.startswith("__") or callable(value) or isinstance(value, ModuleType)):
            try:
                with warnings.catch_warnings(action="ignore"):
                    state[name] = hash(pickle.dumps(value))
            except Exception:
                # An iterator that cannot be looked into may have moved on.
                state[name] = object() if isinstance(value, Iterator) else id(value)
    return state


def sets_keep_their_order(roots: Iterable[Any]) -> bool:
    """A set's order follows from its history, which a pickle does not hold."""
    for part in members(roots).values():
        if type(part) in (set, frozenset):
            rebuilt = type(part)(list(part))
            if sys.getsizeof(rebuilt) != sys.getsizeof(part) or list(rebuilt) != list(part):
                return False
    return True
