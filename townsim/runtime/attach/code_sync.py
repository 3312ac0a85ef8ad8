"""Keeps the processes that share a runtime agreed on what each class's name means."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from townsim import protocol as p
from townsim.errors import UsageError
from townsim.kernel.serialization.modules import (
    SentModules,
    imports_of,
    is_own,
    locate,
    own_sources,
    read_source,
)
from townsim.kernel.serialization.pickling import Unpickler
from townsim.runtime.marshal.allowlist import MISSING
from townsim.runtime.marshal.fingerprint import (
    SCRIPTS,
    fingerprint,
    is_importable,
    local_equivalent,
)
from townsim.runtime.marshal.marshaller import Marshaller

_MARKED = re.compile(r"#([0-9a-f]{12})$")


class CodeBundle(NamedTuple):
    """Code that one process has given the kernel."""

    definitions: bytes
    """An encoded `Define`, which has the classes that have no module, and the user's modules."""
    fingerprints: dict[str, str]
    """By the name of each class from a script."""
    functions: dict[str, bytes]
    """The functions that travelled inside an object, each as the value of an encoded `Outcome`."""
    sent: list[str]
    """The other names that may come back from the kernel, because this process sent them."""


def bundle_of(entry: p.Define) -> CodeBundle:
    """The bundle for an entry. An attached client's class has its fingerprint in its name."""
    marks = {name: found[1] for name in entry.names if (found := _MARKED.search(name))}
    return CodeBundle(p.encode(p.Define(entry.modules, entry.classes, entry.names)), marks, {}, [])


class CodeSync:
    """One process's view of the code that the others have sent."""

    def __init__(
        self,
        marshaller: Marshaller,
        publish: Callable[[CodeBundle], None],
        refresh: Callable[[], None] = lambda: None,
    ) -> None:
        self.marshaller = marshaller
        self.publish = publish
        self.refresh = refresh
        """Asks the owner what is new."""
        self._catalog = marshaller.catalog
        self._class_payloads: dict[str, p.Payload] = {}
        self._fingerprints: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._functions: dict[str, bytes] = {}
        self._sent: set[str] = set()
        self._sources: dict[str, list[p.Source]] = {}
        self._agreed: set[str] = set()
        self._aside = SentModules()
        self._published = 0

    def learn(self, bundle: CodeBundle) -> None:
        entry = p.decode_entry(bundle.definitions)
        assert isinstance(entry, p.Define)
        for source in entry.modules:
            self._sources.setdefault(source.name, []).append(source)
            self.marshaller.registry.modules.add(source.name)
        for name in entry.names:
            if entry.classes is not None:
                self._class_payloads.setdefault(name, entry.classes)
        for name, mark in bundle.fingerprints.items():
            self._fingerprints[name] = mark
            self._names.setdefault(mark, name)
        self._functions.update(bundle.functions)
        self._sent.update(bundle.sent)

    def publish_new(self, entry: p.Define | None) -> None:
        """Tell the other processes of this entry, and of all that was packed since the last."""
        catalog = self._catalog
        if entry is None and self._published == len(catalog.met):
            return
        names, self._published = catalog.met[self._published :], len(catalog.met)
        bundle = bundle_of(entry or p.Define())
        for name in names:
            thing = catalog.listed.get(name)
            if name.startswith(f"{SCRIPTS[1]}:"):
                thing = thing or catalog.resolve(name)
            if isinstance(thing, type):
                bundle.fingerprints[name] = fingerprint(thing)
            elif thing is None and self.marshaller.registry.find(name) is not MISSING:
                bundle.sent.append(name)
            elif thing is not None and name not in self.marshaller.defined:
                with suppress(Exception):  # it holds a Ref, say, and so means nothing elsewhere
                    bundle.functions[name] = p.encode(
                        p.Outcome(value=self.marshaller.copy_of(name))
                    )
        if entry is not None or any(bundle[1:]):
            self.publish(bundle)

    def name_for(self, thing: Any) -> str | None:
        """For something that this process is about to send: the name that another gave it."""
        module = getattr(thing, "__module__", None) or ""
        if not hasattr(thing, "__qualname__"):
            return None
        if isinstance(thing, type) and not is_importable(thing):
            self.refresh()
            if name := self._names.get(fingerprint(thing)):
                self._adopt(name, thing)
                return name
        if is_importable(thing) or module == SCRIPTS[1]:
            self._agree_on(module)
        return None

    def _agree_on(self, module: str) -> None:
        if module in self._agreed or not is_own(module):
            return
        self.refresh()
        mine = own_sources(module, set())
        for source in mine:
            texts = [known.text for known in self._sources.get(source.name, ())]
            if texts and source.text not in texts:
                raise UsageError(
                    f"the runtime already has a module {source.name} from another process, and "
                    f"{source.path} differs from it. Use the same file, or rename yours"
                )
        self._agreed.add(module)
        self.marshaller.modules_sent.update(x.name for x in mine if x.name in self._sources)

    def _adopt(self, name: str, thing: Any) -> None:
        self._catalog.add(name, thing)
        self.marshaller.defined.add(name)

    def provide(self, name: str) -> None:
        """Give a meaning here to a name from the kernel, if another process gave it out."""
        catalog, (module, _, path) = self._catalog, name.partition(":")
        if name in catalog.listed:
            return
        mark = self._fingerprints.get(name)
        if mark and (
            equivalent := local_equivalent(path.partition("#")[0].partition("@")[0], mark)
        ):
            self._adopt(name, equivalent)
        elif name in self._class_payloads:
            unpickler = _Reader(self, self._class_payloads[name])
            for each, thing in (unpickler.load() | unpickler.load()).items():
                if each not in catalog.listed:
                    self._adopt(each, self._own_version(each, thing))
        elif name in self._functions:
            payload = p.decode_outcome(self._functions[name]).value
            assert isinstance(payload, p.Payload)
            catalog.add(name, _Reader(self, payload).load()[name])
        elif module in self._sources or name in self._sent:
            self._import(module)
            self.marshaller.registry.stored.update({name} & self._sent)

    def _own_version(self, name: str, thing: Any) -> Any:
        mark = self._fingerprints.get(name)
        return (mark and local_equivalent(thing.__qualname__, mark)) or thing

    def _import(self, module: str) -> None:
        """Import from this machine if it has the same code, and else from the sent source."""
        if module in self._catalog.modules or (module in sys.modules and module != SCRIPTS[1]):
            return
        if module not in self._sources or self._is_here(module):
            with suppress(ImportError):
                importlib.import_module(module)
            return
        missing = [self._sources[x][0] for x in list(self._sources) if not self._is_here(x)]
        self._aside.load_aside(_needed(module, missing), self._catalog)

    def _is_here(self, module: str) -> bool:
        place = locate(module)
        text = place and (read_source(place.path) if place.path else "")
        return any(text == source.text for source in self._sources[module])


def _needed(module: str, sources: Iterable[p.Source]) -> list[p.Source]:
    """The sources of a module and its imports. Importing the others could have any effect."""
    by_name = {source.name: source for source in sources}
    found: dict[str, p.Source] = {}
    pending = [module]
    for name in pending:
        if name in by_name and name not in found:
            found[name] = by_name[name]
            pending.extend([name.rpartition(".")[0], *imports_of(by_name[name])])
    return list(found.values())


class _Reader(Unpickler):
    """An unpickler for code, which loads on demand the other code that it names."""

    def __init__(self, code_sync: CodeSync, payload: p.Payload) -> None:
        super().__init__(payload, code_sync.marshaller.catalog)
        self.code_sync = code_sync

    def resolve(self, name: str) -> Any:
        self.code_sync.provide(name)
        return super().resolve(name)

    def find_class(self, module: str, name: str) -> Any:
        self.code_sync.provide(f"{module}:{name}")
        return super().find_class(module, name)
