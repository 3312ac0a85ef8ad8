"""Remembers what the host has sent to a kernel, which is what may come back by name."""

import copyreg
import dataclasses
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

from townsim.kernel.pickling import is_built_in_class
from townsim.runtime.sources import is_own
from townsim.runtime.vetted import MISSING, PACKAGES, defined_in
from townsim.state.catalog import Catalog
from townsim.state.storage import EntityBase

_MACHINERY = frozenset(
    {"builtins", "cloudpickle", "copyreg", "functools", "importlib", "marshal", "operator"}
    | {"pickle", "types", "typing", "weakref"}
)
"""Pickles of harmless things mention these modules, and they can make or call anything."""
_OURS = ("townsim.state", "townsim.kernel", "townsim.runtime")


def is_code(thing: Any) -> bool:
    """Whether it is a class or a function of some kind."""
    return callable(thing) and hasattr(thing, "__qualname__")


def package_of(thing: Any) -> str:
    return str(getattr(thing, "__module__", None) or "builtins").partition(".")[0].lstrip("_")


def reduces_itself(cls: Any) -> bool:
    return (
        cls.__reduce__ is not object.__reduce__
        or cls.__reduce_ex__ is not object.__reduce_ex__
        or cls in copyreg.dispatch_table
    )


def _is_data_class(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or any(
        hasattr(cls, mark) for mark in ("_fields", "__attrs_attrs__", "__pydantic_fields__")
    )


class Manifest:
    def __init__(self, catalog: Catalog, *, inline: bool) -> None:
        self.catalog = catalog
        self.modules: set[str] = set()
        """The user's own modules that were sent as source."""
        self.stored: set[str] = set()
        """The names of the classes that an earlier process sent."""
        self.recall: Callable[[str], Any] = lambda name: MISSING
        """Finds a function that an earlier process sent to the same runtime."""
        self._inline = inline
        self._sent: dict[int, Any] = {}
        self._makers: dict[int, Any] = {}
        self._kinds: set[type] = set()
        self._packages: set[str] = set()

    def note(self, met: Iterable[Any], *, has_code: bool = False) -> None:
        """These were pickled. What a function merely uses, such as `os.system`, was not given."""
        for thing in met:
            if not is_code(thing):
                self._note_instance(thing)
            elif not has_code or self._is_own(getattr(thing, "__module__", None) or ""):
                self._add(thing)

    def _add(self, thing: Any) -> None:
        if package_of(thing) not in _MACHINERY:
            self._sent[id(thing)] = thing

    def _note_instance(self, instance: Any) -> None:
        kind, package = type(instance), package_of(type(instance))
        if kind in self._kinds or package in _MACHINERY or kind.__module__.startswith(_OURS):
            return
        self._add(kind)
        self._kinds.add(kind)
        self._packages.add(package)
        if reduces_itself(kind) and not (package in PACKAGES and _is_bulky(instance)):
            with suppress(Exception):
                reducer = copyreg.dispatch_table.get(kind)
                recipe = reducer(instance) if reducer else instance.__reduce_ex__(5)
                if isinstance(recipe, str):
                    self._sent[id(instance)] = instance
                    self._kinds.remove(kind)  # the class may have more such constants
                elif package_of(maker := getattr(recipe[0], "__func__", recipe[0])) == package:
                    self._sent[id(maker)] = self._makers[id(maker)] = maker

    def _is_own(self, module: str) -> bool:
        return module in self.modules or (self._inline and is_own(module))

    def makes(self, thing: Any) -> bool:
        """Whether a class asks to be rebuilt by a call of this."""
        if isinstance(thing, type):
            return reduces_itself(thing)
        return id(thing) in self._makers

    def find(self, name: str) -> Any:
        """What this name means, if it may come back. Else MISSING."""
        catalog = self.catalog
        module, _, path = name.partition(":")
        if name in catalog.listed:
            listed = catalog.listed[name]
            return MISSING if is_built_in_class(listed) else listed
        found = defined_in(catalog.modules.get(module) or sys.modules.get(module), path)
        if found is not MISSING:
            return found if name in self.stored or self._admits(found) else MISSING
        return self.find(name) if catalog.load_more() else self.recall(name)

    def _admits(self, thing: Any) -> bool:
        if id(thing) in self._sent:
            return True
        if not isinstance(thing, type):
            return False
        return (
            issubclass(thing, EntityBase | Enum)
            or self._is_own(thing.__module__)
            or (package_of(thing) in self._packages and _is_data_class(thing))
        )


def _is_bulky(instance: Any) -> bool:
    """An array's recipe is vetted already, and asking for it could copy the data."""
    return hasattr(type(instance), "nbytes")
