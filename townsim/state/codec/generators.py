"""Recognises the global generators of `random` and `numpy.random`, which are saved by name.

A copy of one would go on with the state that it had, and no seed would reach it.
"""

import importlib
import sys
from types import BuiltinFunctionType, MethodType
from typing import Any

_HOMES = {"random": "_inst", "numpy.random.mtrand": "_rand"}


def global_generators() -> dict[str, Any]:
    """Each global generator that is loaded, by its name."""
    found = {f"{m}:{name}": getattr(sys.modules.get(m), name, None) for m, name in _HOMES.items()}
    return {name: generator for name, generator in found.items() if generator is not None}


def generator_name(obj: Any) -> str | None:
    """The name of a global generator or of one of its methods. None for anything else."""
    owner = obj.__self__ if type(obj) in (MethodType, BuiltinFunctionType) else obj
    if type(owner).__name__ not in ("Random", "RandomState"):
        return None
    for name, generator in global_generators().items():
        if generator is obj:
            return name
        if generator is owner:
            module = name.partition(":")[0]
            is_exported = getattr(sys.modules[module], obj.__name__, None) is obj
            return f"{module}:{obj.__name__}" if is_exported else f"{name}.{obj.__name__}"
    return None


def named_generator(name: str) -> Any:
    """The generator or public method that `generator_name` gave this name, or else None."""
    module, _, path = name.partition(":")
    if module not in _HOMES:
        return None
    home, (first, _, method) = importlib.import_module(module), path.partition(".")
    found = vars(home).get(first)
    if method and first == _HOMES[module] and not method.startswith("_"):
        found = getattr(found, method, None)
    return found if generator_name(found) == name else None


def copy_memo() -> dict[int, Any]:
    """A memo with which `copy.deepcopy` leaves the global generators as they are."""
    return {id(generator): generator for generator in global_generators().values()}
