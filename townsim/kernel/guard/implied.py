"""Finds the packages that an injected object belongs to, which cells may then import."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from townsim.state.rights import CELL_MODULE
from townsim.state.storage import EntityBase

_MOST_OBJECTS = 1_000
_MOST_PARTS = 100
_BUILT_ON_NUMPY = {"pandas", "scipy", "sklearn", "matplotlib", "shapely", "xarray", "torch"}
_NEVER = {"townsim", "__main__", CELL_MODULE, *sys.stdlib_module_names}


def packages_of(values: Iterable[Any]) -> set[str]:
    """Looks a little way into containers and dataclasses, and runs none of their code."""
    modules: set[str] = set()
    pending = deque(values)
    for _ in range(_MOST_OBJECTS):
        if not pending:
            break
        value = pending.popleft()
        if not issubclass(type(value), EntityBase):
            modules.update(name for name in _modules_of(value) if type(name) is str)
            pending.extend(itertools.islice(_parts_of(value), _MOST_PARTS))
    found = {name.partition(".")[0] for name in modules if _can_be_granted(name)}
    return found | {"numpy"} if found & _BUILT_ON_NUMPY else found


def _modules_of(value: Any) -> Iterator[object]:
    kind = type(value)
    if issubclass(kind, ModuleType):
        yield value.__name__
    elif kind in (FunctionType, BuiltinFunctionType):
        yield value.__module__
    else:
        yield from (base.__module__ for base in (value if issubclass(kind, type) else kind).__mro__)


def _parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    for container in (list, tuple):
        if issubclass(kind, container):
            return container.__iter__(value)
    # What a library keeps inside its objects is its own business.
    if hasattr(kind, "__dataclass_fields__") and kind.__dictoffset__:
        return dict.values(object.__getattribute__(value, "__dict__"))
    return ()


def _can_be_granted(name: str) -> bool:
    """Never the module of a world, whose constants and functions are not for its players."""
    module = sys.modules.get(name)
    if module is None or name.partition(".")[0] in _NEVER:
        return False
    return not any(
        issubclass(type(thing), type) and issubclass(thing, EntityBase)
        for thing in list(vars(module).values())
    )
