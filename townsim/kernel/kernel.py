"""Dispatches each protocol message to the part of the kernel that handles it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from townsim import protocol as p
from townsim.errors import TownsimError, WorldError
from townsim.kernel.cells.cell import Cells
from townsim.kernel.cells.helpers import AgentHelpers
from townsim.kernel.cells.output import restore_streams, switch_streams
from townsim.kernel.cells.tracebacks import hook_failure
from townsim.kernel.collector import Collector
from townsim.kernel.commands import HostCommands
from townsim.kernel.executor import Executor
from townsim.kernel.guard.enforcer import PolicyEnforcer
from townsim.kernel.recovery import checkpoint
from townsim.kernel.recovery.redo import redo
from townsim.kernel.recovery.saved_entities import SavedEntities
from townsim.kernel.recovery.verifier import Verifier
from townsim.kernel.serialization.by_value import entity_class
from townsim.kernel.serialization.modules import SentModules
from townsim.kernel.serialization.pickling import Unpickler
from townsim.kernel.simulation.hooks import WorldHooks
from townsim.kernel.simulation.large_setup import record_part
from townsim.kernel.simulation.routines import Routines
from townsim.kernel.skills.activate import SkillHelpers
from townsim.state.codec.catalog import Catalog
from townsim.state.containers import adapters
from townsim.state.objects.methods import as_action
from townsim.state.records import record_of
from townsim.state.store import Store
from townsim.state.transaction import Transaction
from townsim.state.world import World


class Kernel:
    """One world with its sessions, which takes a message and returns its outcome."""

    def __init__(self, config: p.Config, host_catalog: Catalog | None = None) -> None:
        """An inline kernel shares its host's catalog."""
        adapters.install()
        catalog = host_catalog or Catalog(grows=False)
        self.store = Store(
            catalog,
            in_host=host_catalog is not None,
            format=config.format,
            room=config.limits.snapshot,
        )
        self.store.objects.as_action = as_action
        self.executor = Executor(self.store, config.seed, config.limits)
        self.enforcer = PolicyEnforcer(config.policy, self.store)
        self.cells = Cells(
            self.executor, self.enforcer, AgentHelpers().builtins() | SkillHelpers().builtins()
        )
        self.sessions = self.cells.sessions
        self.transfer = self.cells.transfer
        self.commands = HostCommands(self.cells)
        self.saved_entities = SavedEntities(self.store, self.sessions)
        self._is_setting_up = self._has_run_setup = False
        self.collector = Collector(self.transfer)
        self.routines = Routines(self.cells)
        self.hooks = WorldHooks(self.executor, self.sessions, self.routines)
        self.verifier = Verifier(self.transfer)
        self.modules = SentModules(self.verifier.statics.note_import)
        self._handlers: dict[type, Callable[[Any], p.Outcome]] = {
            p.Cell: self.cells.run,
            p.ResumeCell: self.cells.resume,
            p.Bridge: self.commands.bridge,
            p.OfferSkills: self._offer_skills,
            p.SkillSaved: lambda entry: self._untracked(
                lambda: self.sessions.skill_registry.share_saved(entry)
            ),
            p.Reveal: self.cells.reveal,
            p.RefCell: self.commands.ref_cell,
            p.Define: self._define,
            p.Inject: self.commands.inject,
            p.Handoff: self.commands.hand_off,
            p.Pack: lambda query: self.commands.attempt(
                partial(self.commands.handoffs.pack, query), keep=False
            ),
            p.OpenSession: self.commands.open_session,
            p.CloseSession: self.commands.close_session,
            p.Setup: self._setup,
            p.BeginTick: lambda _: self.hooks.begin_tick(),
            p.SelectActors: self.hooks.select_actors,
            p.ListCharacters: self.hooks.list_characters,
            p.Observe: self._prompt_context,
            p.CallRoutines: self.routines.call_all,
            p.Describe: self._prompt_context,
            p.Step: self.hooks.game_master.step,
            p.EndTick: lambda _: self._end_tick(),
            p.PeekMetrics: lambda _: self.hooks.measure(),
            p.RefQuery: self._query_ref,
            p.Retrieve: self._retrieve,
            p.Protections: lambda _: p.Outcome(value=self.enforcer.protection()),
            p.Save: self._save,
            p.NextPage: lambda _: self._untracked(self.saved_entities.next_page),
            p.LoadRows: lambda x: self._untracked(partial(self.saved_entities.receive, x.rows)),
            p.Collect: self._collect,
            p.Restore: self._restore,
            p.Redo: self._redo,
            p.Verify: self.verifier.verify,
        }

    def __enter__(self) -> None:
        """Must enclose calls to `handle`, in the thread that makes them."""
        self.enforcer.enter()
        switch_streams()
        if self.store.objects.has_tracked:
            self.store.objects.enter()
        self.executor.deadline.enter()

    def __exit__(self, *exc: object) -> None:
        self.executor.deadline.leave()
        if self.store.in_host and self.store.objects.has_tracked:
            self.store.objects.leave()
        restore_streams()
        self.enforcer.leave()

    def handle(self, number: int, message: p.Message) -> p.Outcome:
        """The outcome of a message. `number` is the journal entry that its changes belong to."""
        self.executor.entry = number
        if self.hooks.game_master.is_waiting and not _lets_step_wait(message):
            self.hooks.game_master.set_aside()
        self.enforcer.prepare_libraries()
        try:
            if type(message) is p.Cell and message.is_function:
                outcome = self.routines.run(message)
            else:
                outcome = self._handlers[type(message)](message)
        except TownsimError as error:
            return p.Outcome(hook_failure(error, ""))
        if outcome.failure is not None and outcome.failure.stopped:
            self._note_stop(message)
        return outcome

    def _note_stop(self, message: p.Message) -> None:
        if isinstance(message, p.Cell | p.ResumeCell | p.RefCell | p.Reveal):
            self.executor.dice.note_stop(p.author_of(message), self.executor.tick)

    def close(self) -> None:
        self.transfer.release()
        self.sessions.release()

    def _untracked(self, work: Callable[[], Any]) -> p.Outcome:
        """Run outside any transaction, so that entities that `work` makes stay out of the world."""
        try:
            return p.Outcome(value=work())
        except (Exception, SystemExit) as error:
            return p.Outcome(hook_failure(error, ""))

    def _define(self, entry: p.Define) -> p.Outcome:
        in_host = self.store.in_host
        self.sessions.skill_registry.add(entry.skills)

        def load() -> None:
            if not (in_host and vars(entry).get("from_this_host")):
                define(entry, self.store.catalog, self.modules, in_host=in_host)

        warnings: list[str] = []
        outcome = self._untracked(lambda: warnings.extend(self.verifier.statics.watch(entry, load)))
        outcome.warnings = warnings
        return outcome

    def _end_tick(self) -> p.Outcome:
        self._is_setting_up = False
        self.routines.held.clear()
        outcome = self.hooks.measure(ends_tick=True)
        if outcome.failure is None:
            outcome.digests = self.verifier.end_tick(self.executor.entry)
            waiting = {run.session for run in self.cells.waiting.values()}
            busy = (x.name for x in self.sessions.used() if x.moves or x in waiting)
            self.sessions.in_use = dict.fromkeys(busy)
        return outcome

    def _offer_skills(self, entry: p.OfferSkills) -> p.Outcome:
        self.sessions.can_call_out |= bool(entry.folder)
        return self._untracked(lambda: self.sessions.skill_registry.offer(entry))

    def _setup(self, entry: p.Setup) -> p.Outcome:
        if entry.part is not None:
            if not self._has_run_setup and self.executor.veto is None:  # a redo has the record
                raise WorldError(
                    "the kernel was lost before all of the setup was recorded, and setup() gave "
                    "another result when it was run again. Start the simulation again."
                )
            return p.Outcome(effects=record_part(self.store, self.executor.entry, entry.part))
        self._is_setting_up = True

        def make(txn: Transaction) -> World:
            cls = entity_class(self.store.catalog.resolve, entry.world)
            world = cls(**self.transfer.unpack(entry.settings, txn)[0])
            assert isinstance(world, World)
            return world

        name = entry.world.rpartition(":")[2].rpartition(".")[2].partition("#")[0]
        outcome = self.hooks.set_up(make, name, entry.agents)
        self._has_run_setup = outcome.failure is None
        self._name_world()
        return outcome

    def _name_world(self) -> None:
        world = self.store.world
        if world is not None and not self.commands.world_name:
            self.commands.share(record_of(world).label, world, "")

    def _prompt_context(self, message: p.Observe | p.Describe) -> p.Outcome:
        if isinstance(message, p.Observe) and message.interface == "routine":
            return self.hooks.routine(self.sessions.rights_of(message.session), message.round)
        session = self.sessions[message.session]
        if isinstance(message, p.Observe):
            return self.hooks.prompt_context(
                session,
                message.interface,
                observe=not message.again,
                resting_since=message.resting_since,
                round=message.round,
            )
        if message.tick is None:
            return self.hooks.prompt_context(session, message.interface, observe=False)
        clock = record_of(self.hooks.world).values
        now, clock["tick"] = clock["tick"], message.tick
        try:
            return self.hooks.prompt_context(session, message.interface, observe=True)
        finally:
            clock["tick"] = now

    def _query_ref(self, query: p.RefQuery) -> p.Outcome:
        def work(txn: Transaction) -> p.RefValue:
            txn.recording = False
            return self.transfer.query(query.question, **self.transfer.unpack(query.values, txn)[0])

        self.executor.reseed(p.ORCHESTRATOR, "look")
        return self.commands.attempt(work, keep=False, timed=True)

    def _retrieve(self, query: p.Retrieve) -> p.Outcome:
        def work(txn: Transaction) -> p.Payload:
            txn.recording = False
            return self.transfer.pack(self.transfer.unpack(query.values, txn)[0]["subject"])

        return self.commands.attempt(work, keep=False)

    def _collect(self, query: p.Collect) -> p.Outcome:
        def work(txn: Transaction) -> None:
            with txn.looking("a finalizer"):
                for name in self.collector.collect(query.pinned):
                    self.executor.dice.counts.pop(name, None)

        return self.commands.attempt(work, keep=False)

    def _save(self, query: p.Save) -> p.Outcome:
        if self.cells.waiting or self.hooks.game_master.is_waiting or self.routines.held:
            return p.Outcome()  # a stack cannot be saved, and a routine's function may not be
        if self._is_setting_up:  # parts of it may not be on record yet
            return p.Outcome()

        def work(txn: Transaction) -> p.Snapshot:
            txn.recording = False
            snapshot = checkpoint.save(
                self.transfer, self.saved_entities, self.commands.world_name, query
            )
            snapshot.departed = list(self.sessions.departed)
            snapshot.streams = dict(self.executor.dice.counts)
            snapshot.batched = sorted(self.routines.batched)
            snapshot.batched_draw = self.routines.any_draws
            txn.warnings.extend(self.verifier.judge(snapshot))
            return snapshot

        return self.commands.attempt(work, keep=False)

    def _restore(self, query: p.Restore) -> p.Outcome:
        self.commands.world_name = query.snapshot.world_name
        self.verifier.effect = query.snapshot.effect
        self.sessions.departed = dict.fromkeys(query.snapshot.departed)
        self.executor.dice.counts = dict(query.snapshot.streams)
        self.routines.batched = set(query.snapshot.batched)
        self.routines.any_draws = query.snapshot.batched_draw

        def work(txn: Transaction) -> None:
            txn.recording = False
            self.saved_entities.restore(query.snapshot, query.entry, txn)
            checkpoint.restore_objects(self.transfer, query.snapshot, txn, self.cells.imported)

        return self.commands.attempt(work)

    def _redo(self, message: p.Redo) -> p.Outcome:
        entry, author = message.entry, p.author_of(message.entry)
        outcome, same = redo(
            self.executor, message, author, lambda: self.handle(self.executor.entry, entry)
        )
        if isinstance(entry, p.Cell):  # even if it was not run again
            self.routines.held.pop(entry.session, None)
        if not isinstance(message.recorded.value, p.CallOut):
            self.cells.abandon(
                entry.cell if isinstance(entry, p.ResumeCell) else self.executor.entry
            )
        if message.recorded.failure is not None and message.recorded.failure.stopped:
            self._note_stop(entry)
            return p.Outcome(finished=True)
        if isinstance(entry, p.Setup):
            self._name_world()
        if isinstance(entry, p.EndTick):
            digests = self.verifier.differing(message.recorded.digests or p.Digests())
            return p.Outcome(outcome.failure, finished=same, value=outcome.value, digests=digests)
        if not same and author in self.sessions.all:
            what = f"`{entry.source[:60]}`" if isinstance(entry, p.Cell) else "an earlier step"
            self.sessions[author].notices.append(
                f"The runtime was restored, and {what} gave another result when it was run again. "
                "The world has the first result, but your variables may not."
            )
        return p.Outcome(outcome.failure, outcome.output, finished=same, warnings=outcome.warnings)


def _lets_step_wait(message: p.Message) -> bool:
    """Whether a message can be handled while `World.step()` has changes that are not committed."""
    inner = message.entry if isinstance(message, p.Redo) and message.run else message
    return isinstance(inner, p.Step | p.Save)


def define(entry: p.Define, catalog: Catalog, modules: SentModules, *, in_host: bool) -> None:
    """Load the user's code into a catalog. A host does this too, for a runtime that it reopens."""
    (modules.load_aside if in_host else modules.install)(entry.modules, catalog)
    if entry.classes is not None and not catalog.listed.keys() >= set(entry.names):
        unpickler = Unpickler(entry.classes, catalog)
        for name, thing in (unpickler.load() | unpickler.load()).items():
            if name not in catalog.listed:
                catalog.add(name, thing)
