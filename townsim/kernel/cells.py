"""Runs a session's cells."""

import builtins
import inspect
import sys
from collections.abc import Coroutine
from functools import lru_cache
from types import CodeType
from typing import Any, NoReturn

from townsim.errors import Refused
from townsim.kernel.alarm import OutOfTime
from townsim.kernel.compiling import RESUME, SHOW, compile_cell
from townsim.kernel.describe import Describer
from townsim.kernel.explain import cell_failure
from townsim.kernel.moves import Moves
from townsim.kernel.pickling import global_names
from townsim.kernel.protocol import ANSWER, Cell, Failure, Outcome, Reveal
from townsim.kernel.runner import Runner, active, with_notes
from townsim.kernel.seeding import seed_numpy
from townsim.kernel.sessions import Session, Sessions
from townsim.state.rights import CELL_MODULE, authority
from townsim.state.transaction import Transaction

UNCHANGED = "The world is unchanged."
DISCARDED = "The world is unchanged, and the variables that this cell set are discarded."


class _Finished(BaseException):
    """Not an `Exception`, so that ordinary handlers let it pass."""


class Cells:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.sessions = Sessions(
            {
                "finish": self._finish,
                "__import__": self._import,
                SHOW: _show,
                RESUME: self._resume,
            }
        )
        self._describer = Describer(runner.store, self.sessions)
        self._answer: list[Any] = []

    def count(self, session: Session) -> None:
        """Give the session's next cell its own random numbers."""
        tick, count = session.count
        session.count = (self.runner.tick, count + 1 if tick == self.runner.tick else 1)
        self.runner.reseed(session.name, session.count[1])

    def run(self, cell: Cell) -> Outcome:
        session = self.sessions[cell.session]
        namespace, count = session.namespace, session.count
        before = namespace.copy()
        moves: Moves | None = None

        def work(txn: Transaction) -> None:
            nonlocal moves
            code = compile_cell(cell.source)
            self._provide_classes(session, code)
            namespace.update((name, txn.store.entity(n)) for name, n in cell.targets.items())
            if cell.sealed:
                moves = Moves(self.runner, session, txn)
                moves.make_earlier()
            self.count(session)
            self.evaluate(code, namespace)

        def explain(error: BaseException) -> Failure:
            failure = cell_failure(error, cell.source, self.sessions.visible(session))
            failure.message += f" {UNCHANGED} Your variables are kept."
            return failure

        self._answer = []
        try:
            outcome = self.runner.attempt(
                session.rights, work, explain, self.runner.limits.time, keep=not cell.sealed
            )
        except KeyboardInterrupt:
            _reset(namespace, before)
            session.count = count
            raise
        for name in cell.targets:
            namespace.pop(name, None)
        namespace.update((name, before[name]) for name in cell.targets if name in before)
        namespace.update(__name__=CELL_MODULE, __builtins__=session.builtins)
        if outcome.failure is None:
            if moves is not None:
                session.moves = moves.chosen
            if self._answer:
                outcome.finished, namespace[ANSWER] = True, self._answer[0]
        elif outcome.failure.stopped:
            # As if it had never run, which is also all that a restored kernel could know of it.
            _reset(namespace, before)
            session.count = count
            outcome.failure.message += f" {DISCARDED}"
        self._answer = []
        outcome.output = with_notes(outcome.output, session.notices)
        session.notices = []
        return outcome

    def _provide_classes(self, session: Session, code: CodeType) -> None:
        """A class that the prompt shows becomes a variable when a cell first names it."""
        namespace = session.namespace
        wanted = [n for n in _class_names(code) if n not in namespace and n not in session.builtins]
        if wanted:
            classes = self._describer.classes(session)
            namespace.update((name, classes[name]) for name in wanted if name in classes)

    def reveal(self, entry: Reveal) -> Outcome:
        session = self.sessions[entry.session]

        def explain(error: BaseException) -> Failure:
            failure = cell_failure(error, "", ())
            failure.message = (
                f"When all moves were made, yours failed. {failure.message} It changed nothing."
            )
            return failure

        outcome = self.runner.attempt(
            session.rights,
            lambda txn: Moves(self.runner, session, txn).make_earlier(),
            explain,
            self.runner.limits.time,
        )
        session.moves = []
        return outcome

    def evaluate(self, code: CodeType, namespace: dict[str, Any]) -> None:
        try:
            result = eval(code, namespace)
            if code.co_flags & inspect.CO_COROUTINE:
                _await(result)
        except _Finished:
            pass

    def _finish(self, value: Any = None) -> NoReturn:
        """End your task, with a value as its result."""
        txn = active()
        if txn.read_only or authority(txn).name != txn.stamp.author or txn.secrets is not None:
            raise Refused("finish() ends your own task, so call it from your own cell.")
        self._answer = self._answer or [value]
        raise _Finished

    def _resume(self) -> None:
        if self.runner.alarm.rang:
            raise OutOfTime
        if self._answer:
            raise _Finished

    def _import(self, *args: Any, **kwargs: Any) -> Any:
        had_numpy = "numpy" in sys.modules
        module = builtins.__import__(*args, **kwargs)
        if not had_numpy:
            seed_numpy(self.runner.drawn)
        return module


@lru_cache(maxsize=2048)
def _class_names(code: CodeType) -> tuple[str, ...]:
    return tuple(name for name in global_names(code) if name[0].isupper())


def _show(value: Any) -> None:
    if value is not None:
        print(repr(value))


def _reset(namespace: dict[str, Any], content: dict[str, Any]) -> None:
    namespace.clear()
    namespace.update(content)


def _await(coroutine: Coroutine[Any, Any, Any]) -> None:
    """Run on a loop of its own, even if the host of an inline kernel is inside another."""
    import asyncio

    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)
    try:
        loop.run_until_complete(coroutine)
    finally:
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.call_soon(loop.stop)
        try:
            loop.run_forever()
        finally:
            loop.close()
            asyncio._set_running_loop(outer)
