"""Packs the host's objects for a kernel, and unpacks what comes back."""

from __future__ import annotations

import logging
import sys
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from townsim.errors import UsageError, WorldError
from townsim.kernel.serialization.by_value import (
    EntityTable,
    Live,
    class_of,
    copies_of,
    entity_class,
    live_part,
    with_live,
)
from townsim.kernel.serialization.modules import known_keys, own_sources
from townsim.kernel.serialization.pickling import Pickler, Reduction, Unpickler, hook
from townsim.protocol import Define, Payload, RefValue, Source
from townsim.runtime.engine import Engine
from townsim.runtime.marshal.allowlist import MISSING, SentRegistry, defined_in
from townsim.runtime.marshal.fingerprint import fingerprint, is_importable
from townsim.runtime.marshal.safe_unpickle import FieldDecoder, SafeUnpickler, Untrusted, plain_data
from townsim.runtime.marshal.top_level_generators import warn_of_top_level_generators
from townsim.runtime.ref import Address, Ref, address_of
from townsim.state.codec.catalog import Catalog
from townsim.state.codec.decoding import Decoder
from townsim.state.records import EntityBase, Record, record_of

log = logging.getLogger("townsim.runtime")

_BRIDGE = " To let cells use an object that must stay in this process, give it to bridge()."


class SharedCode(Protocol):
    """The code that other processes have sent to a named runtime. `CodeSync` implements it."""

    def name_for(self, thing: Any) -> str | None: ...

    def provide(self, name: str) -> None: ...

    def publish_new(self, entry: Define | None) -> None: ...


class Packed(NamedTuple):
    """A payload, and the host's entities that it carries."""

    payload: Payload
    entities: list[EntityBase]


class _Sender(Pickler):
    """A pickler that sends a function by value, under a name by which it can come back."""

    def __init__(self, marshaller: Marshaller, entity_table: EntityTable | None) -> None:
        super().__init__(marshaller.catalog)
        self.marshaller = marshaller
        self.entity_table = entity_table
        self.by_value: dict[str, Any] = {}
        self.met_ref = False
        self._met: dict[int, Any] = {}

    def entity_number(self, entity: EntityBase) -> int:
        return self.entity_table.number_of(entity) if self.entity_table else 0

    def named(self, thing: Any) -> Reduction | None:
        defining = self.entity_table is None
        # Another process that opens this runtime has other functions of the same names.
        marked = type(thing) is FunctionType and (not defining or "<" in thing.__qualname__)
        name = self.catalog.name_of(thing, f"@{self.marshaller.entries_at_open}" if marked else "")
        unsent = name in self.catalog.listed and name not in self.marshaller.defined
        if name is not None and unsent and (defining or type(thing) is FunctionType):
            self.by_value[name] = thing
            return None
        return super().named(thing)

    def special(self, obj: Any) -> Reduction | None:
        self._met.setdefault(id(obj if callable(obj) else type(obj)), obj)
        if issubclass(type(obj), ModuleType):
            self.marshaller.modules_met.append(obj.__name__)
        address = address_of(obj) if type(obj) is Ref else obj
        if type(address) is not Address:
            return None
        if address.client.marshaller is not self.marshaller or self.entity_table is None:
            raise UsageError("a Ref works only in its own runtime. Retrieve the object first")
        self.met_ref = True
        return hook("ref", address.root, address.steps)

    def note(self, values: dict[str, Any]) -> None:
        self.marshaller.registry.note(self._met.values(), has_code=self.has_code)
        self.marshaller.registry.note(filter(callable, values.values()))

    def send(self, values: dict[str, Any]) -> Payload:
        self.dump(values)
        self.dump(dict(self.by_value))
        self.note(values)
        return self.payload()


class _SharedCatalog(Catalog):
    """A catalog that uses the names which other processes of a named runtime gave out."""

    code_sync: SharedCode | None = None
    client_mark = ""

    def name_of(self, thing: Any, mark: str = "") -> str | None:
        if self.code_sync is not None and id(thing) not in self._names:
            if name := self.code_sync.name_for(thing):
                return name
            if self.client_mark:
                own_class = isinstance(thing, type) and not is_importable(thing)
                mark = f"#{fingerprint(thing)}" if own_class else self.client_mark
        return super().name_of(thing, mark)


class _SharedRegistry(SentRegistry):
    """A registry that also admits what other processes of a named runtime have sent."""

    code_sync: SharedCode | None = None

    def find(self, name: str) -> Any:
        if self.code_sync is not None:
            self.code_sync.provide(name)
        return super().find(name)


class Marshaller:
    """The converter between the host's objects and one kernel's payloads."""

    def __init__(self, *, by_reference: bool, recorded: bool, client_id: str = "") -> None:
        """`client_id` tells an attached process from the owner, and from the others."""
        self.by_reference = by_reference
        self.recorded = recorded
        self.catalog = _SharedCatalog(grows=True)
        self.catalog.client_mark = client_id and f"@{client_id}"
        self.registry = _SharedRegistry(self.catalog, inline=by_reference)
        self.code_sync: SharedCode | None = None
        self.entries_at_open = 0
        """How many entries the runtime had when this process opened it."""
        self.numbers: WeakKeyDictionary[EntityBase, int] = WeakKeyDictionary()
        """The host's entities that have been injected."""
        self.defined: set[str] = set()
        self.modules_met: list[str] = []
        self.modules_sent: set[str] = set()
        self.sent_definitions: list[Define] = []
        """The code that the kernel has, for processes that attach later."""
        self._carried: set[str] = set()
        self._names_seen = self._names_checked = 0
        self._generators_named: set[int] = set()
        self._shapes: dict[str, type] = {}
        self._keys_named: set[str] = set()

    def share(self, code_sync: SharedCode) -> None:
        self.code_sync = self.catalog.code_sync = self.registry.code_sync = code_sync

    def copy_of(self, name: str) -> Payload:
        """A listed function by value, as the only item of a dict."""
        return _Sender(self, None).send({name: self.catalog.listed[name]})

    def _known(self, entity: Any) -> int | None:
        if type(entity) is Ref:
            address = address_of(entity)
            if (
                address.client.marshaller is not self
                or address.root[0] != "entity"
                or address.steps
            ):
                raise UsageError("a field can be given a Ref only to an entity of the same runtime")
            return int(address.root[1])
        store = record_of(entity).store
        if store is None:
            return self.numbers.get(entity)
        if store.catalog is not self.catalog:
            raise UsageError(f"this {type(entity).__name__} lives in another runtime that is open")
        return store.number_of(entity)

    def pack(self, values: dict[str, Any], *, copy: bool = False) -> Packed:
        entity_table = EntityTable(self.catalog, self._known, stand_in=Ref)
        if self.by_reference and not copy:
            payload = self._by_reference(values, entity_table)
        else:
            seen = len(self.catalog.met)
            try:
                payload = self._send(values, entity_table)
            except Exception as error:
                refusal = self._unsendable(values, error)
                self._forget(self.catalog.met[seen:])
                raise refusal from None
        payload.entities = entity_table.packed()
        self.registry.note(entity_table.met.values())
        self._warn_of_keys(payload.data)
        return Packed(payload, entity_table.entities)

    def _warn_of_keys(self, data: bytes) -> None:
        keys = {key for key in known_keys() if key.encode(errors="replace") in data}
        if keys - self._keys_named:
            self._keys_named |= keys
            log.warning(
                "An object that was given to the runtime holds a model's API key. Cells can read "
                "it there, and a run file stores it.%s",
                _BRIDGE,
            )

    def _send(self, values: dict[str, Any], entity_table: EntityTable) -> Payload:
        sender = _Sender(self, entity_table)
        payload = sender.send(values)
        self._carried.update(sender.by_value)
        return payload

    def _forget(self, names: list[str]) -> None:
        """Drop code that could not be sent, or every later payload would try to carry it."""
        for name in names:
            if name in self.catalog.listed:
                self.catalog.forget(name)
                self._carried.discard(name)

    def _unsendable(self, values: dict[str, Any], error: Exception) -> UsageError:
        for name, value in values.items():
            try:
                self._send({name: value}, EntityTable(self.catalog, self._known, stand_in=Ref))
            except Exception:
                break
        advice = "" if isinstance(error, UsageError) else _BRIDGE
        why = str(error).rstrip(".")
        return UsageError(f"{name} cannot be sent to the runtime: {why}.{advice}")

    def _by_reference(self, values: dict[str, Any], entity_table: EntityTable) -> Payload:
        """Pass objects to an inline kernel. Pickling finds entities and Refs, and fills a file."""
        referenced: dict[str, Any] = {}
        copied: dict[str, Any] = {}
        unsaved = []
        for name, value in values.items():
            sender = _Sender(self, entity_table)
            try:
                sender.dump(value)
            except UsageError as error:
                raise UsageError(f"{name} cannot be sent to the runtime: {error}.") from None
            except Exception:
                unsaved.append(name)
            sender.note({name: value})
            self._carried.update(sender.by_value)
            (copied if sender.met_ref and name not in unsaved else referenced)[name] = value
        payload = Payload(b"")
        if self.recorded:
            payload = self._send(
                {k: v for k, v in values.items() if k not in unsaved}, entity_table
            )
            payload.unsaved = unsaved
        rest = self._send(copied, entity_table) if copied else None
        return with_live(payload, Live(referenced, entity_table.entities, rest))

    def send_code(self, engine: Engine) -> None:
        """Give the kernel the code that packed objects need, and that it does not have."""
        definitions = self.definitions()
        if definitions is not None:
            failure = engine.submit([definitions])[0].outcome.failure
            if failure is not None:
                raise UsageError(f"the runtime could not load your code: {failure.message}")
        if self.code_sync is not None:
            self.code_sync.publish_new(definitions)
        elif definitions is not None:
            self.sent_definitions.append(definitions)

    def _check_new_classes(self) -> None:
        names, self._names_checked = self.catalog.met[self._names_checked :], len(self.catalog.met)
        for name in names:
            module, _, path = name.partition(":")
            thing = self.catalog.listed.get(name, defined_in(sys.modules.get(module), path))
            if isinstance(thing, type) and issubclass(thing, EntityBase):
                warn_of_top_level_generators(thing, self._generators_named)

    def definitions(self) -> Define | None:
        """The code that what was packed needs, and that the kernel has not been sent."""
        met = self.catalog.met
        self._check_new_classes()
        if (self.by_reference and not self.recorded) or (
            self._names_seen == len(met) and not self.modules_met
        ):
            return None
        listed = self.catalog.listed
        skipped = self.defined | self._carried
        wanted = {n: listed[n] for n in met[self._names_seen :] if n in listed and n not in skipped}
        classes = self._define(wanted) if wanted else None
        modules = [n.partition(":")[0] for n in met[self._names_seen :] if n not in listed]
        sources: list[Source] = []
        for module in dict.fromkeys([*modules, *self.modules_met]):
            sources.extend(own_sources(module, self.modules_sent))
        self._names_seen, self.modules_met = len(met), []
        self.registry.modules.update(source.name for source in sources)
        if not (sources or classes):
            return None
        entry = Define(sources, classes, list(wanted))
        vars(entry)["from_this_host"] = True
        return entry

    def definitions_of(self, code: list[Any]) -> Define | None:
        """The entry that gives a kernel these classes, modules and sources."""
        sources = [thing for thing in code if isinstance(thing, Source)]
        self.modules_sent.update(source.name for source in sources)
        self.registry.modules.update(source.name for source in sources)
        self.modules_met.extend(x.__name__ for x in code if isinstance(x, ModuleType))
        for thing in code:
            if isinstance(thing, type):
                self.catalog.name_of(thing)
        entry = self.definitions()
        if sources:
            entry = entry or Define()
            entry.modules = [*sources, *entry.modules]
        return entry

    def _define(self, wanted: dict[str, Any]) -> Payload | None:
        sender, seen = _Sender(self, None), len(self.catalog.met)
        try:
            payload = sender.send(wanted)
        except Exception as error:
            self._forget([*wanted, *self.catalog.met[seen:]])
            if isinstance(error, WorldError):
                raise
            names = ", ".join(thing.__name__ for thing in wanted.values())
            raise UsageError(
                f"the code of {names} cannot be sent to the runtime: {error}.{_BRIDGE}"
            ) from None
        self.defined.update(sender.by_value)
        return payload

    def unpack(self, payload: Payload, *, trust: bool = False) -> Any:
        """Every object that comes from a kernel is built here. Only `trust` lets it choose code."""
        if payload.code and not trust:
            names = ", ".join(payload.code[:5])[:300]
            raise Untrusted(f"it holds code from the runtime ({names}), which the host would run")
        live = live_part(payload)
        # An inline kernel's object is handed over as it is, but is held to the same rule.
        if live is not None and (trust or not payload.data):
            return live.values["value"]
        try:
            value = self._load(payload) if trust else self._load_checked(payload)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"{type(error).__name__}: {error!s:.300}") from error
        return value if live is None else live.values["value"]

    def _load_checked(self, payload: Payload) -> Any:
        with SafeUnpickler(self.registry) as unpickler:
            records = copies_of(payload, partial(FieldDecoder, unpickler))
            hooks = self._hooks(records)
            hooks["class"] = partial(unpickler.unblocked, self._class_of)
            return unpickler.unpickle(payload, **hooks)

    def _load(self, payload: Payload) -> Any:
        records = copies_of(payload, partial(Decoder, self._resolve))
        return Unpickler(payload, self.catalog, named=self._resolve, **self._hooks(records)).load()

    def _hooks(self, records: list[Record]) -> dict[str, Any]:
        return {
            "entity": lambda number: records[-number - 1].entity,
            "class": self._class_of,
            "objects": _object_array,
        }

    def _resolve(self, name: str) -> Any:
        found = self.registry.find(name)
        return self.catalog.resolve(name) if found is MISSING else found

    def _class_of(self, *shape: Any) -> type:
        """One class for each shape, so that two retrieved objects can be equal."""
        key = repr(shape)
        if key not in self._shapes:
            self._shapes[key] = class_of(*shape)
        return self._shapes[key]

    def scalar(self, found: RefValue) -> Any:
        if type(found.value) not in (dict, list):
            return found.value
        with SafeUnpickler(self.registry) as unpickler:
            return FieldDecoder(unpickler, int).decode(found.value)

    def entity_class(self, name: str) -> type:
        with SafeUnpickler(self.registry) as unpickler:
            return entity_class(unpickler.name, str(name))


def _object_array(shape: tuple[int, ...], data: bytes) -> Any:
    import numpy

    items = plain_data(data)
    return numpy.fromiter(items, object, len(items)).reshape(shape)
