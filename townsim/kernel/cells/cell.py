"""Runs a cell from start to end, as a series of atomic segments between its calls out."""

from __future__ import annotations

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any, NoReturn

from townsim import protocol as p
from townsim.errors import Refused, UsageError
from townsim.kernel.action_calls import ActionCalls
from townsim.kernel.cells import variables
from townsim.kernel.cells.awaiting import AWAITABLE, DEFER, awaitable, defer, run_to_end
from townsim.kernel.cells.compile import (
    ASK,
    CLASS,
    HELPER,
    RESUME,
    SHOW,
    Compiled,
    HelperNames,
    compile_cell,
)
from townsim.kernel.cells.display import CellDisplay, display
from townsim.kernel.cells.hashing import start_hashes, with_stable_hash
from townsim.kernel.cells.output import Capture
from townsim.kernel.cells.proxies import BridgeCall, running_cell
from townsim.kernel.cells.suspend import CallBatcher, Stack, incoming, no_running_loop, outgoing
from townsim.kernel.cells.tracebacks import cell_failure
from townsim.kernel.cells.variables import MAX_READS
from townsim.kernel.describe.help import help_text
from townsim.kernel.describe.names import Describer
from townsim.kernel.executor import (
    Executor,
    Explain,
    OutOfTime,
    Segments,
    active,
    viewer_of,
    with_notes,
)
from townsim.kernel.guard.enforcer import PolicyEnforcer
from townsim.kernel.rollback import SessionSavepoint, changed_names, check_read_only_entities
from townsim.kernel.seeding import keep_generators, put_back
from townsim.kernel.serialization.transfer import Transfer
from townsim.kernel.sessions import SessionState, SessionTable
from townsim.kernel.simulation.resting import note_last_spoken_to
from townsim.kernel.simulation.sealed_moves import RevealedMoves, SealedMoves
from townsim.protocol.names import KEPT_AS
from townsim.state.actions import Action
from townsim.state.changes import ChangeSet
from townsim.state.codec.encoding import PRIMITIVE_TYPES
from townsim.state.objects.barriers import BASE_CALL
from townsim.state.objects.tracker import NOTHING_REACHED, Reached
from townsim.state.permissions.rights import CELL_MODULE, authority
from townsim.state.schema import schema_of
from townsim.state.transaction import Transaction
from townsim.state.world import has_retired

UNCHANGED = "The world is unchanged"
SINCE_CALL = (
    " since this cell's last call out; earlier work is kept, and a call that gave no error "
    "did happen"
)
ROUTINE = "routine_function"
"""The builtin through which an ordinary cell calls the function that a routine gave."""
_ABSENT = object()
_FRAME_MEMORY = re.compile(r"\.array\b(?!\s*\()")
_LIST_NAMES = frozenset({"globals", "locals", "vars", "dir"})
_NO_PLANS = p.Plans()


class Finished(BaseException):
    """Raised by `finish` to end a cell.

    It is not an `Exception`, so that ordinary handlers let it pass.
    """


class CellRun:
    """One execution of a cell. It commits each segment, and rolls back the segment that fails."""

    # What most cells never change.
    stack: Stack | None = None
    final = ""
    """The final action that ended the previous segment, if one did."""
    resting: Mapping[str, Any] = {}
    """The functions that `rest` was given."""
    _display: CellDisplay | None = None
    _moves: SealedMoves | None = None
    _batcher: CallBatcher | None = None
    _calls = 0
    _committed_plans = _NO_PLANS
    """The plans of the segments that have committed."""
    _unprotected: Mapping[str, str] = {}

    def __init__(self, cells: Cells, cell: p.Cell) -> None:
        self.cells = cells
        self.cell = cell
        self.executor = executor = cells.executor
        self.session = session = cells.sessions[cell.session]
        self.number = executor.entry
        self.finish_value: list[Any] = []
        """Holds the value that `finish` was given, once it has been called."""
        self.parked: list[Any] = []
        self.segments = Segments(
            Capture(executor.limits.output, True, cells.on_output), executor.limits.time
        )
        self._names: tuple[str, ...] = ()
        self._txn: Transaction | None = None
        self._actions: ActionCalls | None = None
        self.plans = p.Plans()
        self.lent: dict[str, Any] = {}
        """The shared names that are in the namespace for now, so that `globals()` lists them."""
        self._hidden: dict[str, Any] = {}
        for name in ["habit", *cell.targets] if cell.habit else cell.targets:
            self._hidden[name] = session.namespace.get(name, _ABSENT)
        self._savepoint = SessionSavepoint(session)
        self._at_start = self._savepoint.variables

    def _begin_segment(self, txn: Transaction, names_objects: bool) -> None:
        objects = txn.store.objects
        if self.cell.sealed:
            self._moves = SealedMoves(self.executor, self.session, txn, self.cell.round)
            self._moves.make_earlier()
        if names_objects or objects.heap.nodes or objects.is_used:
            if objects.heap.nodes and BASE_CALL.search(self.cell.source):
                objects.open_from_now_on()
            objects.reach.by_names(self._names, self.session.namespace)
            if objects.heap.frames and _FRAME_MEMORY.search(self.cell.source):
                objects.reach.frames()
            self._lend_shared_names()

    def _work(self, txn: Transaction) -> None:
        cells, cell, session, executor = self.cells, self.cell, self.session, self.executor
        if executor.deadline.is_cancelled():
            raise OutOfTime
        running_cell.set(self)
        start_hashes(session.cells_run)
        self._txn, txn.is_sealed = txn, cell.sealed
        self._actions = txn.supervisor = calls = ActionCalls(
            executor.dice, executor.world_code, self
        )
        namespace = session.namespace
        if cell.fresh:  # only now, so that a habit keeps what it was defined with
            for name in session.variables().keys() - {*session.descriptions, KEPT_AS}:
                del namespace[name]
        code, self._names = cells.compile(cell.source, session)
        if not "".join(self._names).islower():
            cells.bind_classes(session, self._names)
        if self._hidden:
            self._bind_for_this_cell(txn)
        kinds = cells.kinds_named(namespace, self._names)
        names_objects = not kinds <= txn.store.classes
        names_library = names_objects or "import" in cell.source
        is_plain = not names_library and executor.world_code.is_plain()
        self._begin_segment(txn, names_objects)
        may_draw = not is_plain or executor.dice.shared or "match" in cell.source
        if may_draw or executor.world_code.lead_to_draws(self._names):
            cells.count(session, not is_plain)
        else:
            calls.may_draw = False
            executor.dice.start_unseeded()
        try:
            if not is_plain and (names_library or kinds) and cells.has_display(session):
                self._display = CellDisplay(session.display, namespace, self.segments.capture)
                self._display.enter()
            evaluate(code, namespace)
            if self._display:
                self._display.show_open_figures()
        finally:
            if self._display:
                self._display.leave()
            if self.lent:
                self._take_back_shared_names()
        if cells.sessions.read_only:
            self._check(txn)

    def _bind_for_this_cell(self, txn: Transaction) -> None:
        namespace = self.session.namespace
        for name, number in self.cell.targets.items():
            namespace[name] = txn.store.entity(number)
        if self.cell.habit:
            namespace["habit"] = namespace.get(p.HABIT)
            note_last_spoken_to(self.session)

    def _lend_shared_names(self) -> None:
        store = self.executor.store
        if (
            not _LIST_NAMES.isdisjoint([*self._names, *store.objects.reach.names])
            and store.format > 1
        ):
            namespace, shared = self.session.namespace, self.cells.sessions.shared
            self.lent = {name: value for name, value in shared.items() if name not in namespace}
            namespace.update(self.lent)

    def _take_back_shared_names(self) -> None:
        """Left as variables, they would hide what is injected under their names later."""
        namespace = self.session.namespace
        while self.lent:
            name, value = self.lent.popitem()
            if namespace.get(name, _ABSENT) is value:
                del namespace[name]

    def _note_replaced_helpers(self) -> None:
        """A call goes to the agent's own function of a helper's name, so the agent is told."""
        namespace, helpers = self.session.namespace, self.cells.sessions.helpers
        for name in sorted(self.cells.helper_names.intersection(self._names)):
            value = namespace.get(name)
            if (
                callable(value)
                and value is not self._at_start.get(name)
                and value is not helpers[name]
            ):
                self.session.notices.append(
                    f"Your own {name} now hides the built-in one. `del {name}` brings that back."
                )

    def _check(self, txn: Transaction) -> None:
        if self.cells.sessions.read_only and not self.session.rights.trusted:
            check_read_only_entities(self.cells.sessions, txn)

    def _explain(self, error: BaseException) -> p.Failure:
        names = self.cells.sessions.visible(self.session)
        return cell_failure(error, self.cell.source, names, self._own_cells())

    def run(self, explain: Explain | None = None) -> p.Outcome:
        session = self.session
        try:
            outcome = self.executor.attempt(
                session.rights,
                self._work,
                explain or self._explain,
                self.executor.limits.time,
                keep=not self.cell.sealed,
                segments=self.segments,
            )
        except KeyboardInterrupt:
            self._savepoint.roll_back(_reached_by(self._txn), stopped=True)
            raise
        failure, reached, plans = outcome.failure, _reached_by(self._txn), self.plans
        if self._display:
            self._display.end(stopped=failure is not None and failure.stopped)
            outcome.figures = self._display.figures
        if failure is not None:
            self._fail(outcome, failure, reached)
            plans = self._committed_plans
        elif self._moves is not None:
            session.moves = self._moves.chosen
        if self.finish_value and failure is None:
            outcome.finished, session.namespace[p.ANSWER] = True, self.finish_value[0]
        if reached.unprotected or self._unprotected:
            outcome.unprotected = [*{**self._unprotected, **reached.unprotected}]
        self._actions = None  # which refers back to this run, and would keep it in memory
        if self.cell.sealed:
            outcome.moves = len(session.moves)
        if self._hidden or self.cell.fresh:
            self._unbind()
        namespace = session.namespace
        namespace["__name__"], namespace["__builtins__"] = CELL_MODULE, session.builtins
        if len(session.descriptions) > ("me" in session.descriptions):
            self.executor.store.objects.heap.release(session.name, session.descriptions, namespace)
        if plans.memories or plans.rest:
            outcome.plans = plans
            session.namespace.update(self.resting if plans.rest else {})
        if failure is None or not failure.stopped:
            capture = self.segments.capture
            if capture.length and (whole := capture.overflow()) is not None:
                session.namespace[KEPT_AS] = whole
                self._names += (KEPT_AS,)
            self._note_changes(outcome.effects, reached)
            session.cells_run += 1
            if self.cell.of_agent and not self.cells.helper_names.isdisjoint(self._names):
                self._note_replaced_helpers()
            if session.notices:
                outcome.output, session.notices = with_notes(outcome.output, session.notices), []
        return outcome

    def _fail(self, outcome: p.Outcome, failure: p.Failure, reached: Reached) -> None:
        """Roll the session back, and say what is left."""
        if failure.kind != p.OVERRULED:
            self._savepoint.roll_back(reached, stopped=failure.stopped)
        left = aftermath(
            stopped=failure.stopped,
            called_out=self._calls > 0,
            final=self.final,
            sealed=self.cell.sealed,
            unprotected=(f"{name} ({why})" for name, why in reached.unprotected.items()),
        )
        failure.message += f" {left}"
        if self._actions is not None and not self.session.rights.trusted:
            outcome.warnings += self._actions.warnings()

    def source_of(self, name: str) -> str:
        """The cell that set a variable, which may be this one."""
        if self.session.namespace[name] is not self._savepoint.variables.get(name, _ABSENT):
            return self.cell.source
        origin = self.session.origins.get(name)
        return "" if origin is None else origin.source

    def _own_cells(self) -> Iterator[tuple[str, CodeType]]:
        """The source and code of this cell, and of those that set the session's variables."""
        origins = reversed(self.session.origins.values())
        for source in dict.fromkeys([self.cell.source, *(origin.source for origin in origins)]):
            with suppress(SyntaxError, ValueError):
                yield source, compile_cell(source, None, self.cells.helpers_in(self.session)).code

    def _unbind(self) -> None:
        """Give back the names that were bound for this cell alone."""
        session, namespace = self.session, self.session.namespace
        for name in self._hidden:
            namespace.pop(name, None)
            if self._hidden[name] is not _ABSENT:
                namespace[name] = self._hidden[name]
        if self.cell.fresh:
            given = session.descriptions.keys() & self._at_start.keys()
            namespace.update({name: self._at_start[name] for name in given})

    def _note_changes(self, effects: ChangeSet, reached: Reached) -> None:
        session = self.session
        if reached is not NOTHING_REACHED or session.rights.trusted:
            self.cells.sessions.note_changed(session, changed_names(reached), self.executor.entry)
        now, before = session.namespace, self._savepoint.variables
        for name in filter(now.__contains__, [*self._names, *reached.names]):
            if now[name] is not before.get(name, _ABSENT):
                break
        else:
            return
        origin = self._origin(effects)
        for name, value in now.items():  # in the order in which they were first set
            is_named = name in self._names or name in reached.names
            if is_named and value is not before.get(name, _ABSENT):
                session.origins[name], session.versions[name] = origin, self.executor.entry

    def _origin(self, effects: ChangeSet) -> p.Origin:
        rights = self.session.rights
        me, hidden = viewer_of(rights), schema_of(type(rights.me)).hidden
        reads = [
            (read.entity, read.field)
            for read in effects.reads
            if not read.private
            or me is None
            or (me == effects.owner_of(read.entity) and read.field not in hidden)
        ]
        entry, source = self.executor.entry, self.cell.source
        return p.Origin(entry, self.session.cells_run, source, reads[:MAX_READS])

    def park(self, value: Any) -> p.VariableRef:
        self.parked.append(value)
        return p.VariableRef(self.session.name, cell=self.number, slot=len(self.parked) - 1)

    def variable(self, name: str) -> Any:
        return self.session.namespace[name]

    def check_final(self, txn: Transaction) -> None:
        """Raise if the cell could not commit now, while the final action can still be undone."""
        if self.stack is None or not self.stack.is_current:
            raise Refused("call a final action from the cell itself, not from a thread.")
        self.cells.reraise_stop()
        if self._calls >= (limit := self.executor.limits.calls):
            raise Refused(
                f"a cell may make {limit:,} final actions and calls out. Go on in another cell."
            )
        self._check(txn)
        txn.check_commit()

    def commit_final(self, txn: Transaction, name: str) -> None:
        """End the segment as a call out does, so that it is journalled before the cell goes on."""
        if self._moves is not None:
            self._moves.mark_final()
        own = keep_generators()
        self.call_out([], 1, final=name)
        put_back(own)

    def call_out(
        self, requests: list[BridgeCall], weight: int | None = None, final: str = ""
    ) -> list[Any]:
        """Commit the segment, wait for the host's answer, and begin the next."""
        txn, limit = active(), self.executor.limits.calls
        if txn.read_only or txn.secrets is not None:
            raise Refused("an action, a law or a hook cannot call out.")
        if self.stack is None or not self.stack.is_current:
            raise Refused("call out from the cell itself, not from a thread. For many, use .map().")
        if any(r.bridge.session not in (None, authority(txn).name) for r in requests):
            raise Refused("that bridge belongs to another session.")
        self.cells.reraise_stop()
        weight = weight or len(requests)
        if self._calls + weight > limit:
            raise Refused(f"a cell may make {limit:,} calls out. Go on in another cell.")
        calls = [outgoing(request, self.cells.transfer) for request in requests]
        self._take_back_shared_names()
        self._check(txn)
        outcome = self.executor.end_segment(txn, self.segments, keep=not self.cell.sealed)
        self._calls, self.final = self._calls + weight, final
        if self._actions is not None:
            self._actions.exposed.clear()
        self._committed_plans = p.Plans(list(self.plans.memories))
        if self._moves is not None:
            self.session.moves = self._moves.chosen
        self._note_changes(outcome.effects, txn.reached)
        self._unprotected = {**self._unprotected, **txn.reached.unprotected}
        outcome.value = p.CallOut(self.number, calls, final)
        if self._display:
            self._display.leave()
        answer = self.stack.wait(outcome)
        if self._display:
            self._display.enter()
        self._savepoint = SessionSavepoint(self.session)
        self.executor.begin_segment(txn, self.segments)
        self._begin_segment(txn, names_objects=True)
        self.cells.count(self.session)
        pairs = zip(requests, [] if final else answer.results, strict=True)
        return [incoming(request, result, self.cells.transfer, txn) for request, result in pairs]

    async def call_with_others(self, request: BridgeCall) -> Any:
        self._batcher = self._batcher or CallBatcher(self.call_out)
        return await self._batcher.call(request)


class Cells:
    """A kernel's cells: it starts them, and holds those that are waiting for the host."""

    def __init__(
        self, executor: Executor, enforcer: PolicyEnforcer, helpers: dict[str, Any]
    ) -> None:
        """`helpers` are further builtins for every session."""
        self.executor = executor
        self.enforcer = enforcer
        self.sessions: SessionTable = SessionTable(
            {
                "finish": self._finish,
                "variables": self._variables,
                "drop": self._drop,
                "__import__": self._import,
                SHOW: display,
                ASK: _ask,
                "help": lambda value: _ask(getattr(value, "__name__", "it"), True, value),
                "display": display,
                CLASS: with_stable_hash,
                RESUME: self.reraise_stop,
                HELPER: lambda name: self.sessions.helpers[name],
                DEFER: defer,
                AWAITABLE: awaitable,
                **helpers,
            },
            enforcer,
        )
        names = ["finish", "variables", "drop", *helpers] if executor.store.format > 1 else []
        self.helper_names = frozenset(names)
        """The helpers that a variable of the same name does not put out of reach."""
        self._unhidden = HelperNames(self.helper_names)
        self._hideable = self.helper_names | enforcer.checks.reusable
        """The names whose use for a variable changes how a cell is compiled."""
        self._indirect_names = {*helpers, *_LIST_NAMES, "eval", "exec", ROUTINE}
        """The builtins that can lead to an object which the cell does not name."""
        self.transfer = Transfer(executor.store, self.sessions)
        self.waiting: dict[int, CellRun] = {}
        self.on_output: Callable[[str], object] | None = None
        """Is given what the running cell prints, if the host wants that as it comes."""
        self.describer = Describer(executor.store, self.sessions)
        # Freeing a stack would run its `finally` blocks, with no clock and no transaction.
        self._abandoned: list[CellRun] = []

    def kinds_named(self, namespace: dict[str, Any], names: tuple[str, ...]) -> set[type]:
        """The classes of what a cell's names stand for, but for numbers, text and the like."""
        if not self._indirect_names.isdisjoint(names):
            return {object}
        own, shared = map(namespace.get, names), map(self.sessions.shared.get, names)
        return {*map(type, own), *map(type, shared)} - PRIMITIVE_TYPES

    def has_display(self, session: SessionState) -> bool:
        """Whether a session could have figures and display options of its own."""
        checks = self.enforcer.checks
        has_no_packages = session.plays and checks.imports and not checks.packages
        return self.executor.store.format > 1 and not has_no_packages

    def count(self, session: SessionState, with_numpy: bool = True) -> None:
        """Give the session's next segment its own random numbers."""
        if not self.executor.dice.shared:
            self.executor.dice.start_segment(session.name, self.executor.tick, with_numpy)
            return
        (tick, count), now = session.count, self.executor.tick
        session.count = (now, count + 1 if tick == now else 1)
        self.executor.reseed(session.name, session.count[1])

    def run(self, cell: p.Cell, explain: Explain | None = None) -> p.Outcome:
        """`explain` words a failure, if the code is not an agent's."""
        if cell.scheduled and has_retired(self.sessions[cell.session].rights.me):
            return _retired(cell.session, "this cell did not run")
        run = CellRun(self, cell)
        if not (self.sessions.can_call_out or cell.of_agent or Action.any_final):
            return run.run(explain)
        run.stack = Stack(partial(run.run, explain))
        return self._enter(run)

    def resume(self, entry: p.ResumeCell) -> p.Outcome:
        run = self.waiting.get(entry.cell)
        if run is None:
            raise UsageError(f"cell {entry.cell} is not waiting for an answer.")
        if run.cell.scheduled and has_retired(run.session.rights.me):
            self.abandon(entry.cell)
            after = f"{run.final}()" if run.final else "its call out"
            return _retired(entry.session, f"this cell did not go on after {after}")
        if entry.results and self.sessions.all.get(entry.session) is run.session:
            run.segments.capture.listener = self.on_output
            return self._enter(run, entry)
        self.abandon(entry.cell)
        message = (
            "Stopped: the outcome of a call out was lost. The call may have happened, and the "
            "cell's work before it is kept."
        )
        if run.final:
            message = f"Stopped after {run.final}(), which is final. All work up to it is kept."
        run.session.notices.append(f"`{run.cell.source[:60]}` did not reach its end. {message}")
        return p.Outcome(p.Failure("OutcomeLost", message))

    def _enter(self, run: CellRun, *answer: p.ResumeCell) -> p.Outcome:
        assert run.stack is not None
        self.waiting.pop(run.number, None)
        with no_running_loop():
            outcome = run.stack.enter(*answer)
        if isinstance(outcome.value, p.CallOut):
            self.waiting[run.number] = run
        return outcome

    def compile(self, source: str, session: SessionState | None) -> Compiled:
        """Check and compile a cell. With no session, it is checked as if it had no variables."""
        if len(source) > (most := self.executor.limits.code):
            raise Refused(
                f"the cell has {len(source):,} characters, and the limit is {most:,}. "
                "Send it in parts, and compute data instead of writing it out."
            )
        own, shared = session.namespace if session else {}, self.sessions.shared
        if own.keys().isdisjoint(self._hideable) and shared.keys().isdisjoint(self._hideable):
            return compile_cell(source, self.enforcer.checks.check_for(), self._unhidden)
        check = self.enforcer.checks.check_for(own, shared)
        return compile_cell(source, check, self.helpers_in(session))

    def helpers_in(self, session: SessionState | None) -> HelperNames:
        names, own = self.helper_names, session.namespace if session else {}
        shared = self.sessions.shared
        return HelperNames(names, frozenset((own.keys() & names) | (shared.keys() & names)))

    def abandon(self, number: int) -> None:
        if number in self.waiting:
            self._abandoned.append(self.waiting.pop(number))

    def bind_classes(self, session: SessionState, names: tuple[str, ...]) -> None:
        """Bind each class that the prompt shows, when a cell first names it."""
        namespace, known = session.namespace, session.builtins
        wanted = [x for x in names if x[0].isupper() and x not in namespace and x not in known]
        if wanted:
            classes = self.describer.classes(session)
            namespace.update((name, classes[name]) for name in wanted if name in classes)

    def reveal(self, entry: p.Reveal) -> p.Outcome:
        session = self.sessions[entry.session]
        if has_retired(session.rights.me):
            return _retired(entry.session, "its sealed moves were not made")

        def explain(error: BaseException) -> p.Failure:
            failure = cell_failure(error, "", ())
            failure.message = (
                f"When all moves were made, yours failed. {failure.message} It changed nothing."
            )
            return failure

        outcome = self.executor.attempt(
            session.rights,
            lambda txn: RevealedMoves(self.executor, session, txn, entry.round).make_all(
                lambda error: cell_failure(error, "", ()).message
            ),
            explain,
            self.executor.limits.time,
        )
        session.moves = []
        return outcome

    def _finish(self, value: Any = None) -> NoReturn:
        """End your task, with a value as its result."""
        run = own_cell("finish")
        run.finish_value = run.finish_value or [value]
        raise Finished

    def _variables(self) -> variables.Variables:
        """Your variables, with their size and age, and what has made any of them stale."""
        run = own_cell("variables")
        listed = variables.VariableLister(self.sessions, run.session, self.executor.store).all()
        return variables.Variables(each for each in listed if each.name not in run.lent)

    def _drop(self, *names: str) -> None:
        """Remove variables, to free their memory."""
        variables.drop(own_cell("drop").session, names)

    def reraise_stop(self) -> None:
        """Raise the time limit or `finish` again, in case the cell has caught it."""
        if self.executor.deadline.expired:
            raise OutOfTime
        if getattr(running_cell.get(), "finish_value", None):
            raise Finished

    def _import(self, *args: Any, **kwargs: Any) -> Any:
        module = self.enforcer.checks.import_(*args, **kwargs)
        self.imported()
        return module

    def imported(self) -> None:
        self.enforcer.prepare_libraries()


def is_importing(thread: int) -> bool:
    """Whether a thread's cell is within an import, which an interruption can break for good."""
    for frame, _ in traceback.walk_stack(sys._current_frames()[thread]):
        if frame.f_code is Executor._guarded.__code__:
            break
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
    return False


def _reached_by(txn: Transaction | None) -> Reached:
    return NOTHING_REACHED if txn is None else txn.reached


def _retired(session: str, consequence: str) -> p.Outcome:
    return p.Outcome(p.Failure(p.HAD_RETIRED, f"{session} had retired, so {consequence}."))


def own_cell(helper: str) -> CellRun:
    """The cell that is calling `helper`. Actions, laws and other sessions' code are refused."""
    txn, run = active(), running_cell.get()
    in_world_code = txn.read_only or txn.secrets is not None
    if not isinstance(run, CellRun) or in_world_code or authority(txn) is not run.session.rights:
        raise Refused(f"call {helper}() from your own cell.")
    return run


def evaluate(code: CodeType, namespace: dict[str, Any]) -> None:
    try:
        result = eval(code, namespace)
        if code.co_flags & inspect.CO_COROUTINE:
            with no_running_loop():
                run_to_end(result)
        elif result is not None:
            (namespace.get(SHOW) or namespace["__builtins__"][SHOW])(result)
    except Finished:
        pass


def aftermath(
    *,
    stopped: bool,
    called_out: bool,
    final: str = "",
    sealed: bool = False,
    unprotected: Iterable[str] = (),
) -> str:
    """The sentences that tell an agent what its failed cell left behind."""
    world = UNCHANGED + (SINCE_CALL if called_out else "")
    if final:
        kept = "stay among your moves" if sealed else "are kept"
        world = f"{final}() is final, so it and this cell's earlier work {kept}. The rest is undone"
    if doubts := "; ".join(unprotected):
        world += f", except perhaps {doubts}"
    if stopped:
        return f"{world}, and the variables that this cell set are discarded."
    return f"{world}. Your variables are kept."


def _ask(text: str, full: bool, value: Any, attribute: str = "") -> None:
    print(help_text(authority(active()), text, full, value, attribute))
