"""The kernel's end of inject, retrieve and Refs."""

import itertools
import pickle
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from townsim.errors import UsageError
from townsim.kernel.cells.awaiting import AWAITABLE, DEFER, awaitable, defer
from townsim.kernel.cells.compile import CLASS, FILENAME, RESUME
from townsim.kernel.cells.hashing import with_stable_hash
from townsim.kernel.guard.runtime_checks import original
from townsim.kernel.serialization.by_value import (
    EntityTable,
    Live,
    entity_class,
    live_part,
    shape_of,
    with_live,
)
from townsim.kernel.serialization.pickling import (
    Pickler,
    Reduction,
    Unpickler,
    hook,
    is_cell_function,
)
from townsim.kernel.sessions import SessionTable
from townsim.protocol import Payload, RefValue
from townsim.state.codec.catalog import Catalog
from townsim.state.codec.decoding import Decoder
from townsim.state.codec.encoding import PRIMITIVE_TYPES, Untrackable, is_scalar, valid_text
from townsim.state.containers.types import plain
from townsim.state.containers.values import unboxed
from townsim.state.fields import Field
from townsim.state.objects.statics import global_names
from townsim.state.permissions.rights import CELL_MODULE
from townsim.state.records import EntityBase, Record, Tracked, blank, is_entity, record_of
from townsim.state.schema import schema_of
from townsim.state.store import Store
from townsim.state.transaction import Transaction

MAX_REPR = 2_000


class _HostPickler(Pickler):
    """A pickler of values for the host. What the host sent by value goes back by name."""

    def __init__(self, store: Store, sessions: SessionTable) -> None:
        super().__init__(store.catalog)
        self.sessions = sessions
        self.entity_table = EntityTable(store.catalog, lambda entity: None)
        self.store = store
        self.met_state = False
        self.written: dict[str, bool] = {}
        """The names of the code that goes by value, and whether a cell wrote it."""
        self._namespaces: dict[int, dict[str, Any]] = {}

    def entity_number(self, entity: EntityBase) -> int:
        self.met_state = True
        if record_of(entity).store is not None:
            self.store.number_of(entity)
        return self.entity_table.number_of(entity)

    def special(self, obj: Any) -> Reduction | None:
        kind = type(obj)
        if issubclass(kind, Tracked):
            self.met_state = True
        elif kind is CodeType:
            self.written[obj.co_qualname] = obj.co_filename == FILENAME
        elif issubclass(kind, type) and obj.__module__ == CELL_MODULE:
            if (shape := shape_of(obj)) is not None:
                return hook("class", *shape)
            self.written[obj.__qualname__] = True
        elif _holds_only_primitives(obj):
            return hook("objects", obj.shape, pickle.dumps(obj.ravel().tolist(), 5))
        if not is_cell_function(obj):
            return None
        base = self.sessions.base
        scope = {"random": base["random"], "math": base["math"], RESUME: tuple}
        scope |= {DEFER: defer, AWAITABLE: awaitable, CLASS: with_stable_hash}
        scope |= self.sessions.shared | obj.__globals__
        names = {n: original(scope[n]) for n in global_names(obj.__code__) if n in scope}
        names |= _submodules(names, set(global_names(obj.__code__)))
        return self.function_in(obj, self._namespaces.setdefault(id(obj.__globals__), {}), names)

    def code(self) -> list[str]:
        """Outermost names only, and without what libraries added to a cell's classes."""
        names = [name for name, by_cell in self.written.items() if by_cell] or self.written
        return list(dict.fromkeys(name.partition(".")[0] for name in names))


def _holds_only_primitives(obj: Any) -> bool:
    """A column of text, which the host can then read without checking each step."""
    numpy = sys.modules.get("numpy")
    return (
        numpy is not None
        and type(obj) is numpy.ndarray
        and obj.dtype == object
        and obj.size > 1000
        and set(map(type, obj.flat)) <= PRIMITIVE_TYPES
    )


def _submodules(names: dict[str, Any], used: set[str]) -> dict[str, ModuleType]:
    """After `import xml.dom`, a function knows only `xml`, and the host must import both."""
    pending = [value for value in names.values() if type(value) is ModuleType]
    found: dict[str, ModuleType] = {}
    for parent in pending:
        for name in sorted(f"{parent.__name__}.{part}" for part in used):
            if name in sys.modules and name not in found:
                found[name] = sys.modules[name]
                pending.append(found[name])
    return {f"<{name}>": module for name, module in found.items()}


class Transfer:
    """The kernel's packing and unpacking of payloads, and the objects that Refs point to."""

    def __init__(self, store: Store, sessions: SessionTable) -> None:
        self.store = store
        self.sessions = sessions
        self.kept: dict[int, Any] = {}
        """The results of calls through Refs, by entry number."""
        self.functions: dict[str, FunctionType] = {}
        """The functions that came in payloads, by their names in the host."""

    def unpack(
        self, payload: Payload, txn: Transaction, catalog: Catalog | None = None, **hooks: Any
    ) -> tuple[dict[str, Any], list[int]]:
        """The payload's values, and the numbers that its entities now have."""
        store, live = self.store, live_part(payload)
        catalog = catalog or store.catalog
        if live is not None:
            records = [self._borrow(record_of(entity), txn) for entity in live.entities]
        else:
            records = [blank(entity_class(catalog.resolve, k)) for k, _ in payload.entities]
        for record in records:
            txn.create(record)
            if live is None:
                record.hash = record.number

        def entity(number: int) -> EntityBase:
            return store.entity(number) if number > 0 else records[-number - 1].entity

        values: dict[str, Any] = {}
        pickled = payload if live is None else live.rest
        decoder = Decoder(catalog.resolve, entity, for_fields=True)
        for record, (_, fields) in zip(records, payload.entities, strict=True):
            with txn.aliases.off():
                fill(record, fields, decoder, lambda x, field, value: field.write(txn, x, value))
        if pickled is not None:
            unpickler = Unpickler(pickled, catalog, entity=entity, ref=self._follow, **hooks)
            values = unpickler.load()
            if live is None:
                self.list_functions(unpickler.load())
        if live is not None:
            values.update(live.values)
        return values, [record.number for record in records]

    def list_functions(self, functions: dict[str, FunctionType]) -> None:
        self.functions.update(functions)
        for name, function in functions.items():
            self.store.catalog.add(name, function)

    @staticmethod
    def _borrow(record: Record, txn: Transaction) -> Record:
        """Take in the host's own object, and give it back untouched if that fails."""
        txn.undo.append((_give_back, record, record.values))
        record.values = {}
        return record

    def release(self) -> None:
        """Turn the host's objects into ordinary ones again."""
        values = {
            record: {name: plain(unboxed(value)) for name, value in record.values.items()}
            for record in self.store.records.values()
        }
        for record, fields in values.items():
            _give_back(record, fields)
            record.home = self.store.world

    def pack(self, value: Any, *, copy: bool = False) -> Payload:
        with self.store.objects.without_barriers():
            return self._pack(value, copy)

    def _pack(self, value: Any, copy: bool) -> Payload:
        node = self.store.objects.heap.node_of(value)
        by_reference = self.store.in_host and not copy and not (node and node.root.box)
        pickler = _HostPickler(self.store, self.sessions)
        live = Live({"value": value}, [], None)
        try:
            pickler.dump(value)
        except Exception:
            if not by_reference or pickler.met_state:
                raise
            return with_live(Payload(b"", code=pickler.code()), live)
        payload = pickler.payload()
        payload.entities, payload.code = pickler.entity_table.packed(), pickler.code()
        # Code is copied even inline, or it would lose its globals along with its session.
        if by_reference and not (pickler.met_state or payload.code):
            return with_live(payload, live)
        if copy or self.store.in_host:  # else the buffers are on the pipe before a cell runs
            payload.buffers = [bytearray(buffer) for buffer in payload.buffers]
        return payload

    def _follow(self, root: tuple[Any, ...], steps: Sequence[tuple[str, Any]]) -> Any:
        value = self._root(*root)
        for kind, key in steps:
            if kind == "attribute":
                value = getattr(value, key)
            elif kind == "item":
                value = value[key]
            else:
                value = next(itertools.islice(value, key, None))
        return value

    def _root(self, kind: str, key: Any, session: str = "") -> Any:
        if kind == "entity":
            return self.store.entity(key)
        if kind == "names":
            return list(self.sessions.shared)
        if kind == "kept":
            return self.kept[key]
        names = self.sessions.shared
        if session:
            own = self.sessions[session]
            names = names | own.variables()
        if key not in names:
            known = ", ".join(name for name in names if not name.startswith("_")) or "nothing"
            raise UsageError(f"there is no variable {key!r}. There is: {known}.")
        return names[key]

    def ref_value(self, value: Any) -> RefValue:
        if is_entity(value) and record_of(value).store is not None:
            kind = self.store.catalog.name_of(type(value))
            return RefValue("entity", kind, self.store.number_of(value), record_of(value).label)
        if is_scalar(value):
            try:
                return RefValue("scalar", self.store.encoder().encode(value))
            except Untrackable:
                pass
        return RefValue("other")

    def query(self, question: str, subject: Any, other: Any = None) -> RefValue:
        if question == "items":
            if iter(subject) is subject:
                raise TypeError("an iterator would be used up; go through it in a cell")
            indexed = isinstance(subject, Sequence) and not isinstance(subject, Mapping)
            return RefValue(
                "item" if indexed else "nth", items=[self.ref_value(x) for x in subject]
            )
        if question == "dir":
            return RefValue("item", items=[self.ref_value(name) for name in dir(subject)])
        return self.ref_value(_QUESTIONS[question](subject, other))


def _repr(value: Any, _: Any) -> str:
    text = valid_text(re.sub(r" at 0x[0-9a-f]+>", ">", repr(value)))
    return text if len(text) <= MAX_REPR else text[:MAX_REPR] + "…"


def _equal(left: Any, right: Any) -> bool:
    return left is right or bool(left == right)


_QUESTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "value": lambda subject, _: subject,
    "len": lambda subject, _: len(subject),
    "bool": lambda subject, _: bool(subject),
    "contains": lambda subject, item: item in subject,
    "equal": _equal,
    "repr": _repr,
}


def fill(
    record: Record,
    fields: dict[str, Any],
    decoder: Decoder,
    write: Callable[[Record, Field, Any], None],
) -> bool:
    """Set a new entity's fields from their encoded values, and any others to their defaults.

    Returns whether there were others.
    """
    schema = schema_of(type(record.entity))
    declared = schema.stored
    for name, value in fields.items():
        if name not in declared:
            raise UsageError(
                f"the class {record.kind} has no field {name}, which was saved for it."
            )
        write(record, declared[name], decoder.decode(value))
    others = [
        x for name, x in schema.fields.items() if name not in record.values and not x.required
    ]
    for field in others:
        write(record, field, field.default())
    return bool(others)


def _give_back(record: Record, values: dict[str, Any]) -> None:
    record.values, record.writers = values, {}
    record.store, record.number, record.undone, record.summary = None, 0, False, None
