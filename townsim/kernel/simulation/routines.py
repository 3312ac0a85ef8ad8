"""Holds the functions that `routine()` returns, and runs each as its character's cell.

A function is held from the start of a round until its turn. It is never saved: no checkpoint is
made in between, and a recovery calls `routine()` again.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import (
    BuiltinFunctionType,
    CodeType,
    CoroutineType,
    FunctionType,
    GeneratorType,
    MethodType,
)
from typing import Any, NamedTuple

import msgspec

from townsim import protocol as p
from townsim.errors import TownsimError, WorldError
from townsim.kernel.action_calls import ActionCalls
from townsim.kernel.cells.cell import ROUTINE, UNCHANGED, Cells
from townsim.kernel.cells.tracebacks import cell_failure, hook_failure, sentence
from townsim.kernel.executor import active
from townsim.kernel.rollback import check_read_only_entities
from townsim.protocol.types import StreamCounts
from townsim.state.actions import Action
from townsim.state.changes import NO_CHANGES, FieldRead
from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.objects.statics import statics_of
from townsim.state.objects.strategies import address_of
from townsim.state.permissions.rights import WORLD, Rights, run_as
from townsim.state.records import EntityBase, Record
from townsim.state.schema import true_name
from townsim.state.transaction import Transaction
from townsim.state.world import Character, has_retired

_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class _Held(msgspec.Struct):
    """A function that waits for its turn."""

    function: Callable[[], object]
    rights: Rights
    reads: dict[tuple[Record, str], FieldRead]
    """What `routine()` read, if no observation has recorded it."""
    is_bare: bool = False
    """Whether it is known to lead to no plain object."""


class _Code(NamedTuple):
    """What is known of all the functions that share one code object."""

    label: str
    uses_globals: bool


class _Final(BaseException):
    """Raised to give up a function that has called a final action outside a session."""


class _FinalActionWatch:
    """The committer of a function that runs outside a session, and so cannot commit halfway.

    It meets a final action only if that function has made the world's first entity with one.
    """

    has_met_one = False

    def check_final(self, txn: Transaction) -> None:
        self.has_met_one = True
        raise _Final

    def commit_final(self, txn: Transaction, name: str) -> None:
        raise _Final


def has_own_observation(character: Any) -> bool:
    return type(character).observe is not Character.observe


class Routines:
    """The functions that a kernel's rule-based characters are about to run."""

    def __init__(self, cells: Cells) -> None:
        self.cells, self.executor, self.sessions = cells, cells.executor, cells.sessions
        self.held: dict[str, _Held] = {}
        self.batched: set[str] = set()
        """The classes whose routines are called together, as they have nothing to observe."""
        self.any_draws = False
        """Whether a routine of those classes has drawn a random number."""
        self._codes: dict[int, tuple[CodeType, _Code]] = {}
        self._methods: dict[object, _Code] = {}
        """The same for the characters' own methods, which most routines give."""
        self._watch = _FinalActionWatch()
        self._calls = ActionCalls(self.executor.dice, self.executor.world_code, self._watch)

    def label(self, function: Any) -> str:
        """What stands for a function's code in the record, such as `Trader.trade()`."""
        return self._known(function).label

    def _known(self, function: Any) -> _Code:
        while type(function) is not FunctionType:
            if type(function) is MethodType:
                function = function.__func__
            elif type(function) is partial:
                function = function.func
            elif isinstance(function, Action):
                return _Code(f"{function.function.__qualname__}()", False)
            elif type(function) is BuiltinFunctionType:
                return _Code(f"{function.__qualname__}()", True)
            else:
                return _Code(f"{type(function).__name__}()", True)
        code = function.__code__
        if (known := self._codes.get(address_of(code))) is None:
            if code.co_flags & _SUSPENDS:
                raise WorldError("its function must run to its end: no async, no yield")
            name = code.co_qualname.replace(".<locals>", "").replace(".<lambda>", "")
            found = _Code(f"{name}()", statics_of(function) is not None)
            known = self._codes[address_of(code)] = code, found
        return known[1]

    def hold(self, rights: Rights, function: Callable[[], object], *, is_plain: bool) -> None:
        """Keep what an observation's `routine()` gave. `is_plain` if it touched no plain object."""
        self.held[rights.name] = _Held(function, rights, {})
        cls: Any = type(rights.me)
        # One that uses global variables must not be called twice, as `call_all` may do.
        if is_plain and not has_own_observation(rights.me) and statics_of(_body(cls)) is None:
            self.batched.add(true_name(cls))

    def call_all(self, entry: p.CallRoutines) -> p.Outcome:
        """Call many routines in one transaction, each as its own observation would.

        Any that gives text, fails or touches a plain object is left to such an observation.
        Seeding costs more than most routines, so it is left out until one is seen to draw.
        """
        executor, seeds_each = self.executor, self.any_draws
        held: dict[str, _Held] = {}
        tick, occasion = executor.tick, observing(entry.round)

        def work(txn: Transaction) -> p.Routines:
            labels: dict[str, int] = {}
            chosen, objects, rights_of = [], txn.store.objects, self.sessions.rights_of
            with txn.looking("an observation", recorded=True):
                for name in entry.sessions:
                    rights = txn.opener = rights_of(name)
                    if seeds_each:
                        executor.dice.start(name, tick, occasion, with_numpy)
                    txn.reads = {}
                    try:
                        result = run_as(txn, rights, _routine_of, rights.me)
                        label, is_bare = (
                            ("", True) if result is None else self._about(result, rights)
                        )
                    except Exception:
                        break
                    if objects.is_used or not (label or result is None or result == ""):
                        break
                    if label:
                        held[name] = _Held(result, rights, txn.reads, is_bare)
                    chosen.append(labels.setdefault(label, len(labels)))
            txn.reads, txn.opener = {}, rights_of_batch
            self.any_draws = seeds_each or executor.dice.was_used()
            return p.Routines(list(labels), chosen)

        rights_of_batch, with_numpy = Rights(WORLD.name), not executor.world_code.is_plain()
        executor.dice.start(WORLD.name, tick, occasion)
        outcome = executor.attempt(
            rights_of_batch, work, lambda error: hook_failure(error, ""), executor.limits.time
        )
        if self.any_draws and not seeds_each:
            return self.call_all(entry)
        outcome.effects = NO_CHANGES
        if outcome.failure is None:
            self.held.update(held)
        return outcome

    def _about(self, result: Any, rights: Rights) -> tuple[str, bool]:
        """The label of what a routine gave, and whether that surely leads to no plain object."""
        if type(result) is not MethodType or result.__self__ is not rights.me:
            return self.label(result) if callable(result) else "", False
        if (known := self._methods.get(result.__func__)) is None:
            known = self._methods[result.__func__] = self._known(result)
        return known.label, not known.uses_globals

    def run(self, cell: p.Cell) -> p.Outcome:
        executor, held = self.executor, self.held.pop(cell.session, None)
        if held is None:
            message = f"routine() gave {cell.session} no function this time. {UNCHANGED}."
            return p.Outcome(p.Failure("WorldError", message))
        dice, watch = executor.dice, self._watch
        if cell.sealed or dice.shared or executor.store.has_final_action:
            return self._run_in_session(cell, held)
        if has_retired(held.rights.me):
            return self._run_in_session(cell, held)

        def work(txn: Transaction) -> None:
            txn.supervisor = self._calls
            self._call(txn, held)
            if watch.has_met_one:  # though the function caught that
                raise _Final
            if self.sessions.read_only:
                check_read_only_entities(self.sessions, txn)

        watch.has_met_one, counts = False, dice.counts.get(cell.session)
        dice.start_segment(cell.session, executor.tick, not executor.world_code.is_plain())
        outcome = executor.attempt(held.rights, work, _explain, executor.limits.time)
        if watch.has_met_one:  # all is undone, and it begins again with the same random numbers
            dice.counts[cell.session] = counts or StreamCounts(executor.tick)
            return self._run_in_session(cell, held)
        if outcome.failure is not None:
            outcome.failure.message += f" {UNCHANGED}."
        return outcome

    def _run_in_session(self, cell: p.Cell, held: _Held) -> p.Outcome:
        """Sealed moves and final actions need all that an ordinary cell has."""
        builtins = self.sessions[cell.session].builtins
        builtins[ROUTINE] = lambda: self._call(active(), held)
        try:
            return self.cells.run(msgspec.structs.replace(cell, source=f"{ROUTINE}()"), _explain)
        finally:
            builtins.pop(ROUTINE, None)

    def _call(self, txn: Transaction, held: _Held) -> None:
        if not held.is_bare and self._leads_to_objects(held.function):
            txn.store.objects.reach.save([held.function], None)
        try:
            if isinstance(result := held.function(), (CoroutineType, GeneratorType)):
                result.close()
                raise WorldError(f"{result.__qualname__}() did not run: no async, no yield")
            if type(result) is str and not txn.undo and "me." in result:
                txn.warn(
                    f"{self.label(held.function)} changed nothing and returned code, which is not "
                    "run. Have it call the action, or have routine() itself return the code."
                )
        finally:
            if held.reads:
                txn.reads = held.reads | txn.reads
            if type(calls := txn.supervisor) is ActionCalls:
                calls.exposed.clear()  # the author's own function does not fail to cheat

    def _leads_to_objects(self, function: Any) -> bool:
        """Whether calling it could change a plain object that no field has handed out."""
        if type(function) is MethodType:
            parts = [function.__self__]
        elif type(function) is partial and not function.keywords:
            if self._leads_to_objects(function.func):
                return True
            parts = list(function.args)
        elif type(function) is FunctionType and not function.__kwdefaults__:
            try:
                parts = [cell.cell_contents for cell in function.__closure__ or ()]
            except ValueError:  # a variable that was never set
                return True
            parts += function.__defaults__ or ()
        else:
            return True
        for part in parts:
            if type(part) not in SCALAR_TYPES and not issubclass(type(part), EntityBase):
                return True
        return self._known(function).uses_globals


def observing(round: int) -> str:
    """The occasion from which an observation, with its `routine()`, takes its random numbers."""
    return f"observe {round}" if round else "observe"


def _body(cls: Any) -> Any:
    return cls.routine.function if isinstance(cls.routine, Action) else cls.routine


def _routine_of(character: Any) -> Any:
    return character.routine()


def _explain(error: BaseException) -> p.Failure:
    """A cell's failure, but for the world's author, who is told the file and the line."""
    failure, said = cell_failure(error, "", ()), hook_failure(error, "").message
    is_named = not isinstance(error, TownsimError)
    failure.message = sentence(said if is_named else f"{failure.kind}: {said}")
    return failure
