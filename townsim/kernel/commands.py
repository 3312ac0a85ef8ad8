"""Carries out the host's commands: inject, bridge, handoff, sessions and calls through Refs."""

from typing import Any

from townsim import protocol as p
from townsim.errors import UsageError
from townsim.kernel.cells.cell import Cells, evaluate
from townsim.kernel.cells.compile import SHOW, compile_cell
from townsim.kernel.cells.subagents import proxy_for
from townsim.kernel.cells.tracebacks import cell_failure, hook_failure
from townsim.kernel.executor import Work
from townsim.kernel.gc_tuning import collecting_seldom
from townsim.kernel.handoff import Handoffs
from townsim.kernel.serialization.by_value import live_part
from townsim.protocol.names import check_name
from townsim.state.objects.fields import why_untracked
from townsim.state.objects.heap import Root
from townsim.state.objects.methods import action_names
from townsim.state.objects.strategies import is_value
from townsim.state.permissions.rights import WORLD, Rights
from townsim.state.records import is_entity
from townsim.state.transaction import Transaction
from townsim.state.world import World


class HostCommands:
    """The handlers of the journal entries that run with the orchestrator's rights."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self.executor = cells.executor
        self.store = cells.executor.store
        self.sessions = cells.sessions
        self.transfer = cells.transfer
        self.enforcer = cells.enforcer
        self.handoffs = Handoffs(cells)
        self.world_name = ""

    def attempt(self, work: Work, *, keep: bool = True, timed: bool = False) -> p.Outcome:
        rights = self.sessions[p.ORCHESTRATOR].rights
        seconds = self.executor.limits.time if timed else None
        return self.executor.attempt(
            rights, work, lambda e: hook_failure(e, ""), seconds, keep=keep
        )

    def inject(self, entry: p.Inject) -> p.Outcome:
        self.sessions.require(entry.session)
        arrived: dict[str, Any] = {}

        def work(txn: Transaction) -> p.Injected:
            values, numbers = self._unpack(entry.values, txn)
            laws = values.pop(p.LAWS, ())
            arrived.update(values)
            [(name, value)] = values.items()
            if isinstance(value, World) and (self.store.world is None or name == self.world_name):
                txn.undo.append((setattr, self.store, "world", self.store.world))
                self.store.world = value
            elif isinstance(value, World) and value is not self.store.world:
                raise UsageError(f"a runtime has one World, and this one has {self.world_name}.")
            root = Root(value, name, entry.session or "", read_only=entry.read_only, laws=laws)
            if entry.actions is not False:
                root.actions = action_names(name, value, entry.actions)
            self._track(root, txn)
            return p.Injected(numbers, self.transfer.ref_value(value))

        with collecting_seldom():  # each part of a large object gets a node
            outcome = self.attempt(work)
        if outcome.failure is None:
            self.enforcer.grant_packages_of(arrived.values())
            self._bind(entry, arrived[entry.name])
        return outcome

    def hand_off(self, entry: p.Handoff) -> p.Outcome:
        arrived: list[Any] = []

        def work(txn: Transaction) -> p.Injected:
            value, numbers = self.handoffs.receive(entry, txn)
            arrived.append(value)
            if not entry.to.cell:
                self._track(Root(value, entry.to.name, entry.to.session), txn)
            return p.Injected(numbers, self.transfer.ref_value(value))

        self.executor.reseed(p.ORCHESTRATOR, "check")
        outcome, to = self.attempt(work, timed=True), entry.to
        if outcome.failure is None and to.cell:
            self.handoffs.park(to, arrived[0])
        elif outcome.failure is None:
            self.enforcer.grant_packages_of(() if entry.origin else arrived)
            self._bind(p.Inject(to.name, entry.terms, to.session, entry.description), arrived[0])
        return outcome

    def bridge(self, entry: p.Bridge) -> p.Outcome:
        heap = self.store.objects.heap
        replaced = heap.named.get((entry.session or "", entry.name))
        heap.collect(heap.drop_roots(filter(None, [replaced])))
        self._bind(entry, proxy_for(entry))
        self.sessions.can_call_out = True
        return p.Outcome()

    def _bind(self, entry: p.Inject | p.Bridge, value: Any) -> None:
        sessions, key = self.sessions, (entry.session or "", entry.name)
        session = None if entry.session is None else sessions[entry.session]
        if session is not None:
            session.give(entry.name, value, entry.description)
        else:
            self.share(entry.name, value, entry.description)
        (session or sessions).versions[entry.name] = self.executor.entry
        sessions.read_only.discard(key)
        sessions.read_only.update([key] if getattr(entry, "read_only", False) else [])
        sessions.fixed = None

    def _track(self, root: Root, txn: Transaction) -> None:
        """Have the changes to a named object recorded, and say what of it cannot be."""
        tracker = self.store.objects
        if is_value(root.value):
            if root.laws:
                raise UsageError(
                    f"laws= is for plain objects that can change, and {root.name} is a "
                    f"{type(root.value).__name__}. An Entity declares its laws with @law."
                )
            if root.read_only or (root.session, root.name) in tracker.heap.named:
                tracker.add_root(root)
            return
        others = tracker.add_root(root)
        if root.is_protected:
            tracker.reach.save([root.value] if others is None else others, root)
            for node in tracker.fresh:
                if node.layout.content is not None and node.content is None:
                    tracker.touch(node)
            for why in tracker.reach.unprotected.values() if root.read_only else ():
                raise UsageError(f"{root.name} cannot be kept read-only: {why}.")
        if others is None and root.actions is not None:
            raise UsageError(f"{root.name} cannot be given actions: {why_untracked(None)}.")
        if problem := why_untracked(others):
            txn.warn(f"{root.name} is not tracked in full: {problem}.")

    def share(self, name: str, value: Any, description: str) -> None:
        old = self.sessions.shared.get(self.world_name)
        self.sessions.share(name, value, description)
        if value is self.store.world and value is not None:
            self.world_name = self.world_name or name
            if self.sessions.shared.get("world", old) is old:
                self.sessions.share("world", value)

    def _unpack(self, payload: p.Payload, txn: Transaction) -> tuple[dict[str, Any], list[int]]:
        if payload.unsaved and live_part(payload) is None:
            raise UsageError(f"{', '.join(payload.unsaved)} could not be saved.")
        values, numbers = self.transfer.unpack(payload, txn)
        for name in values.keys() - {p.LAWS}:
            check_name(name)
        return values, numbers

    def open_session(self, entry: p.OpenSession) -> p.Outcome:
        existing = self.sessions.get(entry.session)
        original = self.sessions[entry.like] if entry.like else None
        arrived: dict[str, Any] = {}

        def work(txn: Transaction) -> p.Injected:
            values, numbers = self._unpack(entry.values, txn)
            arrived.update(values)
            if existing is not None and (
                (entry.admin and not existing.rights.trusted)
                or (is_entity(values.get("me")) and values["me"] is not existing.rights.me)
            ):
                raise UsageError(f"the session {entry.session!r} exists, with other rights.")
            for name, value in values.items():
                self._track(Root(value, name, entry.session), txn)
            return p.Injected(numbers)

        if entry.session == WORLD.name:
            raise UsageError(f"{WORLD.name!r} is the author of the world's own changes.")
        outcome = self.attempt(work)
        if outcome.failure is None:
            self.enforcer.grant_packages_of(arrived.values())
            me = arrived["me"] if is_entity(arrived.get("me")) else None
            rights = Rights(entry.session, me, entry.admin)
            if original is not None:
                rights = Rights(entry.session, original.rights.me, original.rights.trusted)
            session = existing or self.sessions.open(rights)
            if original is not None:
                session.share_from(original)
            for name, value in arrived.items():
                session.give(name, value, "")
        return outcome

    def close_session(self, entry: p.CloseSession) -> p.Outcome:
        heap = self.store.objects.heap
        heap.collect(
            heap.drop_roots([x for x in heap.named.values() if x.session == entry.session])
        )
        if entry.reset:
            self.sessions[entry.session].reset()
        else:
            self.sessions.close(entry.session)
        return p.Outcome()

    def ref_cell(self, entry: p.RefCell) -> p.Outcome:
        session = self.sessions[p.ORCHESTRATOR]
        changed: set[str] = set()
        for number in entry.released:
            self.transfer.kept.pop(number, None)

        def work(txn: Transaction) -> p.Injected:
            values, numbers = self.transfer.unpack(entry.values, txn)
            self.store.objects.reach.save(values.values(), None)
            results: list[Any] = [None]
            self.cells.count(session)
            scope = {**values, "__builtins__": session.builtins, SHOW: results.append}
            evaluate(compile_cell(entry.source).code, scope)
            txn.settle()
            changed.update(root.name for root in self.store.objects.changed_roots)
            found = self.transfer.ref_value(results[-1])
            if found.kind == "other":
                found = p.RefValue("kept", number=self.executor.entry)
                self.transfer.kept[found.number] = results[-1]
            return p.Injected(numbers, found)

        count = session.count
        outcome = self.executor.attempt(
            session.rights,
            work,
            lambda error: cell_failure(error, entry.source, ()),
            self.executor.limits.time,
        )
        if outcome.failure is None:
            self.sessions.note_changed(session, changed, self.executor.entry)
        elif outcome.failure.kind != p.OVERRULED:
            session.count = count if outcome.failure.stopped else session.count
        return outcome
