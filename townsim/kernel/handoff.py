"""The kernel's end of a handoff: takes an object from one session, checks it, and gives it on."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from townsim import protocol as p
from townsim.errors import CheckFailed, Refused, UsageError, WrongType
from townsim.kernel.cells.cell import Cells
from townsim.kernel.cells.tracebacks import error_text
from townsim.kernel.guard.runtime_checks import ModuleView
from townsim.kernel.serialization.by_value import EntityTable
from townsim.kernel.serialization.pickling import (
    Pickler,
    Reduction,
    deferred_hook,
    hook,
    is_cell_function,
)
from townsim.kernel.sessions import SessionTable
from townsim.kernel.skills.activate import new_scope
from townsim.state.codec.catalog import Catalog
from townsim.state.contracts import complaint_of, conforming
from townsim.state.objects.copying import independent
from townsim.state.objects.statics import global_names
from townsim.state.permissions.rights import run_as
from townsim.state.records import EntityBase
from townsim.state.transaction import Transaction


class Handoffs:
    """One kernel's steps of a handoff: packing an object, and receiving it under a contract."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self.sessions = cells.sessions
        self.transfer = cells.transfer
        self.store = cells.executor.store

    def _parked(self, ref: p.VariableRef) -> list[Any]:
        run = self.cells.waiting.get(ref.cell)
        if run is None or run.session.name != ref.session:
            raise UsageError("the cell that asked for this has ended.")
        return run.parked

    def _value_at(self, ref: p.VariableRef) -> Any:
        if ref.cell:
            return self._parked(ref)[ref.slot]
        names = self.sessions[ref.session].variables()
        names = names if ref.own else self.sessions.shared | names
        if ref.name not in names:
            known = ", ".join(name for name in names if not name.startswith("_")) or "none"
            raise UsageError(f"{ref.session} has no variable {ref.name!r}. It has: {known}.")
        return names[ref.name]

    def _copying(
        self, txn: Transaction, ref: p.VariableRef, advice: str, work: Callable[[], Any]
    ) -> Any:
        """Run `work` with the session's rights, so that a copy holds only what it may read."""
        try:
            return run_as(txn, self.sessions[ref.session].rights, work)
        except MemoryError:
            raise
        except Exception as error:
            raise UsageError(
                f"it cannot be copied: {error_text(error).rstrip('.')}.{advice}"
            ) from None

    def pack(self, query: p.Pack, txn: Transaction) -> p.Payload:
        txn.recording = False
        value, catalog = self._value_at(query.origin), _ForeignCatalog(self.store.catalog, {})

        def work() -> p.Payload:
            if query.for_host:
                return self.transfer.pack(value, copy=True)
            pickler = _HandoffPickler(catalog, self.sessions)
            pickler.dump({"value": value})
            pickler.dump({})
            payload = pickler.payload()
            payload.entities, payload.names = pickler.entity_table.packed(), list(catalog.used)
            if self.store.in_host:
                payload.buffers = [bytearray(buffer) for buffer in payload.buffers]
            return payload

        payload: p.Payload = self._copying(txn, query.origin, "", work)
        if payload.entities and not query.with_entities:
            raise UsageError("it holds entities, which stay in their own runtime. Send plain data.")
        return payload

    def receive(self, entry: p.Handoff, txn: Transaction) -> tuple[Any, list[int]]:
        """The object as the receiver is to have it, and the numbers of the contract's entities."""
        to = entry.to
        self.sessions.require(to.session)
        contract, numbers = self.transfer.unpack(entry.terms, txn)
        if entry.origin is not None:
            value = self._value_at(entry.origin)
            if not entry.share:
                kept = (record.entity for record in self.store.records.values())
                advice = " To hand over the object itself, ask for share=True."
                value = self._copying(txn, entry.origin, advice, lambda: independent(value, kept))
        elif "value" in contract:
            value = contract["value"]
        else:
            value = self._copying(txn, to, "", lambda: self._unpack_foreign(entry, txn))
        kind = self._value_at(to) if to.cell else contract.get("kind")
        try:
            value = value if kind is None else conforming(kind, value, from_json=entry.from_json)
        except TypeError as error:
            raise WrongType(f"it {error}.") from None
        if contract.get("check") is not None:
            self._check(contract["check"], value)
        return value, numbers

    def _unpack_foreign(self, entry: p.Handoff, txn: Transaction) -> Any:
        if entry.values is None:
            raise UsageError("Ray's object store has lost it")
        enforcer = self.sessions.enforcer

        def module(name: str) -> ModuleType:
            if not entry.to.cell and name.partition(".")[0] not in sys.stdlib_module_names:
                enforcer.grant_packages_of([__import__(name)])
            if not enforcer.checks.permits(name):
                raise Refused(f"its code uses {name}, which the receiver may not import")
            return enforcer.checks.module(name)

        return self.transfer.unpack(
            entry.values,
            txn,
            _ForeignCatalog(self.store.catalog, entry.aliases),
            helper=self.sessions.helpers.__getitem__,
            module=module,
            scope=lambda: new_scope(self.sessions[entry.to.session].builtins),
        )[0]["value"]

    @staticmethod
    def _check(check: Callable[[Any], object], value: Any) -> None:
        try:
            complaint = complaint_of(check(value))
        except MemoryError:
            raise
        except Exception as error:
            complaint = f"{type(error).__name__}: {error_text(error)}".removesuffix(": ")
        if complaint is not None:
            raise CheckFailed(f"it failed the check: {complaint.rstrip('.')}.")

    def park(self, ref: p.VariableRef, value: Any) -> None:
        self._parked(ref)[ref.slot] = value


class _ForeignCatalog(Catalog):
    """A view of a catalog that notes the names it gives, and resolves another runtime's names."""

    def __init__(self, catalog: Catalog, aliases: dict[str, str]) -> None:
        vars(self).update(vars(catalog))
        self.aliases = aliases
        self.used: dict[str, None] = {}

    def name_of(self, thing: Any, mark: str = "") -> str | None:
        name = super().name_of(thing, mark)
        self.used.update({} if name is None else {name: None})
        return name

    def resolve(self, name: str) -> Any:
        return super().resolve(self.aliases.get(name, name))


class _HandoffPickler(Pickler):
    """A pickler for another kernel, where a cell's functions run with the receiver's rights."""

    def __init__(self, catalog: _ForeignCatalog, sessions: SessionTable) -> None:
        super().__init__(catalog)
        self.sessions = sessions
        self.entity_table = EntityTable(catalog, lambda entity: None)
        self._helpers = {id(helper): name for name, helper in sessions.helpers.items()}
        self._scopes: dict[int, Any] = {}

    def entity_number(self, entity: EntityBase) -> int:
        return self.entity_table.number_of(entity)

    def special(self, obj: Any) -> Reduction | None:
        if id(obj) in self._helpers:
            return hook("helper", self._helpers[id(obj)])
        if type(obj) is ModuleView:
            return hook("module", obj.__name__)
        if not is_cell_function(obj):
            return None
        known = self.sessions.shared | obj.__globals__
        names = {n: known[n] for n in global_names(obj.__code__) if n in known and n[:2] != "__"}
        scope = self._scopes.setdefault(id(obj.__globals__), deferred_hook("scope"))
        return self.function_in(obj, scope, names)
