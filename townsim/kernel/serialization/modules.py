"""Sends the user's own modules to a kernel as source, so that it need not read their folders."""

import ast
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from townsim.kernel.cells.compile import ONE_PARSER
from townsim.kernel.guard.paths import is_installed
from townsim.kernel.seeding import GeneratorsKept
from townsim.protocol import Source
from townsim.state.codec.catalog import Catalog
from townsim.state.permissions.rights import current

API_KEYS: set[str] = set()
"""Keys that models were given. One may be written in the world's file, which is sent and stored."""
_SHORTEST_KEY = 12
CHANGED_IN_HOST: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()
"""The host's modules, classes and functions whose variables changed under an inline kernel, with
the digests that those had before. Such a module no longer stands in for its stored source."""


# Finding source, in the host


def own_sources(module: str, seen: set[str]) -> list[Source]:
    """The module and all that it imports, as far as they are the user's and not in `seen`."""
    found, pending = [], [module]
    while pending:
        name = pending.pop()
        if name and name not in seen:
            seen.add(name)
            source = _own_source(name)
            if source is not None:
                found.append(source)
                pending.extend([name.rpartition(".")[0], *imports_of(source)])
    return found


def _own_source(name: str) -> Source | None:
    """A module's source, if it is the user's. The built-in worlds count as the user's, so that a
    run file holds the one that it ran.
    """
    top = name.partition(".")[0]
    built_in_world = name.startswith("townsim.worlds.")
    if not built_in_world and (top in ("townsim", "__main__") or top in sys.stdlib_module_names):
        return None
    location = locate(name)
    if location is None:
        return None
    if not location.path:
        is_bare_package = location.folders is not None and not any(
            map(is_installed, location.folders)
        )
        return Source(name, "", "", is_package=True) if is_bare_package else None
    if not location.path.endswith(".py") or (is_installed(location.path) and not built_in_world):
        return None
    text = read_source(location.path)
    return None if text is None else Source(name, text, location.path, location.folders is not None)


@lru_cache(maxsize=1024)
def is_own(module: str) -> bool:
    return bool(module) and _own_source(module) is not None


def imports_of(source: Source) -> Iterator[str]:
    package = source.name if source.is_package else source.name.rpartition(".")[0]
    try:
        with ONE_PARSER:
            tree = ast.parse(source.text)
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            try:
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:
                continue
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)


class _Location(NamedTuple):
    """A module's file, and its folders if it is a package."""

    path: str
    folders: list[str] | None


def locate(name: str) -> _Location | None:
    """Where a module is or would be, without importing anything."""
    module = sys.modules.get(name)
    if module is not None:
        folders = vars(module).get("__path__")
        return _Location(
            vars(module).get("__file__") or "", None if folders is None else list(folders)
        )
    parent = name.rpartition(".")[0]
    above = locate(parent) if parent else None
    if parent and (above is None or above.folders is None):
        return None
    try:
        spec = importlib.machinery.PathFinder.find_spec(name, above.folders if above else None)
    except KeyError:  # a namespace package inside a package that is not imported
        return None
    if spec is None:
        return None
    folders = spec.submodule_search_locations
    return _Location(spec.origin or "", None if folders is None else list(folders))


def read_source(path: str) -> str | None:
    try:
        text = importlib.util.decode_source(Path(path).read_bytes())
    except (OSError, SyntaxError, UnicodeDecodeError):
        return None
    for key in known_keys():
        text = text.replace(key, "<key removed>")
    return text


def known_keys() -> list[str]:
    keys = (*API_KEYS, os.environ.get("OPENAI_API_KEY", ""))
    return [key for key in keys if len(key) >= _SHORTEST_KEY]


# Importing the source that was sent


class SentModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An importer of the modules whose source was sent."""

    def __init__(self, imported: Callable[[ModuleType], None] = lambda module: None) -> None:
        """`imported` is told of each module, once its code has run."""
        self._imported = imported
        self.sources: dict[str, Source] = {}

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        source = self.sources.get(fullname)
        if source is None:
            return None
        spec = importlib.machinery.ModuleSpec(
            fullname, self, origin=source.path, is_package=source.is_package
        )
        spec.has_location = bool(source.path)
        if source.is_package and source.path:
            spec.submodule_search_locations = [str(Path(source.path).parent)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        code = compile(source.text, source.path, "exec", dont_inherit=True)
        # As in the host, where it was imported before any cell or hook began.
        running = current.set(None)
        try:
            with GeneratorsKept():
                exec(code, vars(module))
        finally:
            current.reset(running)
        self._imported(module)

    def get_source(self, fullname: str) -> str:
        return self.sources[fullname].text

    def install(self, sources: list[Source], catalog: Catalog) -> None:
        """In a kernel of its own, these are simply the modules that `import` finds."""
        for source in sources:
            if self.sources.setdefault(source.name, source) is source and source.path:
                # Or `inspect` would look for the file, which this process cannot read.
                lines = source.text.splitlines(keepends=True)
                linecache.cache[source.path] = (len(source.text), None, lines, source.path)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def load_aside(self, sources: list[Source], catalog: Catalog) -> None:
        """In the host, import them for this catalog alone, unless the host has the same code."""
        sources = [self.sources.setdefault(source.name, source) for source in sources]
        if not catalog.modules and all(_is_loaded(source) for source in sources):
            return
        before = {name: sys.modules.pop(name, None) for name in self.sources}
        parents = {name: _parent_attribute(name) for name in self.sources}
        sys.modules.update(catalog.modules)
        sys.meta_path.insert(0, self)
        try:
            for source in sources:
                catalog.modules[source.name] = importlib.import_module(source.name)
        finally:
            sys.meta_path.remove(self)
            for name, module in before.items():
                sys.modules.pop(name, None)
                if module is not None:
                    sys.modules[name] = module
            for name, (parent, value) in parents.items():
                if parent is not None:
                    vars(parent).pop(name.rpartition(".")[2], None)
                    if value is not None:
                        setattr(parent, name.rpartition(".")[2], value)


def _parent_attribute(name: str) -> tuple[ModuleType | None, object]:
    parent_name, _, child = name.rpartition(".")
    parent = sys.modules.get(parent_name)
    return parent, vars(parent).get(child) if parent else None


def _is_loaded(source: Source) -> bool:
    module = sys.modules.get(source.name)
    if module is None or source.edited or module in CHANGED_IN_HOST:
        return False
    path = getattr(module, "__file__", None)
    return (read_source(path) if path else "") == source.text
