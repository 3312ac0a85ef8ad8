"""Names for classes and functions, so that they travel and are stored by name."""

import importlib
import sys
from collections.abc import Callable
from functools import reduce
from types import ModuleType
from typing import Any

from townsim.errors import UsageError
from townsim.state.permissions.rights import CELL_MODULE


class Catalog:
    """A map from classes and functions to `module:qualname`, and back.

    What cannot be imported by that name (from `__main__`, a notebook or inside a function) is
    *listed* here instead. A catalog that `grows` lists such things as it meets them.
    """

    def __init__(self, *, grows: bool) -> None:
        self.grows = grows
        self.listed: dict[str, Any] = {}
        self.modules: dict[str, ModuleType] = {}
        """Modules loaded from sent source. They come before those in `sys.modules`."""
        self.fallback: Callable[[], None] | None = None
        """Loads more code, the first time that a name is not found."""
        self.met: list[str] = []
        """Every name that has been given out, in order."""
        self._names: dict[int, tuple[str, Any]] = {}

    def add(self, name: str, thing: Any) -> None:
        self.listed[name] = thing
        self._names[id(thing)] = (name, thing)

    def forget(self, name: str) -> None:
        self._names.pop(id(self.listed.pop(name)), None)

    def name_of(self, thing: Any, mark: str = "") -> str | None:
        """None for what a cell defined, and for what is unknown to a catalog that cannot grow.

        `mark` is added to the name if the thing has to be listed now.
        """
        known = self._names.get(id(thing))
        if known is not None:
            return known[0]
        module = getattr(thing, "__module__", None) or "builtins"
        path = getattr(thing, "__qualname__", None) or getattr(thing, "__name__", "")
        if module == CELL_MODULE:
            return None
        name = f"{module}:{path}"
        if module != "__main__" and name not in self.listed and self._loaded(module, path) is thing:
            self._names[id(thing)] = (name, thing)
            self.met.append(name)
            return name
        if not self.grows:
            return None
        name += mark
        if name in self.listed or self._is_taken(name):
            name = f"{name}#{len(self.listed) + 2}"
        self.add(name, thing)
        self.met.append(name)
        return name

    def resolve(self, name: str) -> Any:
        if name in self.listed:
            return self.listed[name]
        module, _, path = name.partition(":")
        try:
            holder = self.modules.get(module) or importlib.import_module(module)
            return reduce(getattr, path.split("."), holder)
        except (ImportError, AttributeError) as error:
            if self.load_more():
                return self.resolve(name)
            raise UsageError(f"cannot find {path} of module {module}: {error}") from None

    def load_more(self) -> bool:
        load, self.fallback = self.fallback, None
        if load is not None:
            load()
        return load is not None

    def _is_taken(self, name: str) -> bool:
        """A class from before a module was reloaded must not hide its successor."""
        module, _, path = name.partition(":")
        return module != "__main__" and self._loaded(module, path) is not None

    def _loaded(self, module: str, path: str) -> Any:
        holder: Any = self.modules.get(module) or sys.modules.get(module)
        for part in path.split("."):
            holder = getattr(holder, part, None)
        return holder
