"""Runs `World.step()`, which may put questions to the model named `world`.

Unlike a cell, `step()` commits nothing when it asks. It waits with its transaction open, so that it
happens whole or not at all, and can be tried again. If the kernel has other work in the meantime,
the step is undone, and later runs again from its start with the answers that it had.
"""

import json
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar, overload

from townsim import protocol as p
from townsim.errors import Refused, UsageError
from townsim.kernel.cells.helpers import typed_answers
from townsim.kernel.cells.output import reclaim_streams
from townsim.kernel.cells.suspend import Stack, no_running_loop
from townsim.kernel.executor import Executor, OutOfTime, active
from townsim.protocol.types import HOOK_TIME_FACTOR
from townsim.state.permissions.rights import WORLD, authority, current

T = TypeVar("T")


class _Undone(BaseException):
    """Raised in a waiting `step()`, to end it and roll it back."""


class GameMaster:
    """A kernel's `step()`: the one that is running or waiting, and the answers that it has had."""

    def __init__(self, executor: Executor, run: Callable[[Callable[[], None]], p.Outcome]) -> None:
        """`run` calls the world's `step` as a hook, and then its argument, before the commit."""
        self._executor = executor
        self._run = run
        self.has_model = False
        self._stack: Stack | None = None
        self._asking: p.Prompts | None = None
        self._answered: list[tuple[p.Prompts, str]] = []
        self._queries = self._prompts = 0
        self._undoing = False

    @property
    def is_waiting(self) -> bool:
        """Whether a step has begun, and lacks an answer."""
        return self._asking is not None

    def step(self, entry: p.Step) -> p.Outcome:
        if entry.answers is None:
            self.set_aside()
            self.has_model, self._answered = entry.has_model, []
        elif self._asking is None:
            raise UsageError("step() is not waiting for an answer.")
        else:
            self._answered.append((self._asking, entry.answers))
        self._asking = None
        if not self.has_model:
            return self._from_the_start()
        resumed = None if self._stack is None else entry
        self._stack = self._stack or Stack(self._from_the_start)
        try:
            with no_running_loop():
                return self._stack.enter(resumed)
        finally:
            if not self.is_waiting:
                self._stack, self._answered = None, []

    def set_aside(self) -> None:
        """Undo a waiting step, so that other work finds the world as it was last committed."""
        if self._stack is not None:
            self._undoing = True
            try:
                with no_running_loop():
                    self._stack.enter(p.Step())
            finally:
                self._stack, self._undoing = None, False

    def _from_the_start(self) -> p.Outcome:
        self._queries = self._prompts = 0
        return self._run(self._stop_if_undoing)

    def _stop_if_undoing(self) -> None:
        if self._undoing:
            raise _Undone

    def ask(self, prompts: list[str], schema: dict[str, Any] | None) -> Any:
        """The status and the value of the model's answer to each prompt."""
        self._stop_if_undoing()
        asked, position = p.Prompts(prompts, json.dumps(schema)), self._queries
        limit = self._executor.limits.calls * HOOK_TIME_FACTOR
        if self._prompts + len(prompts) > limit:
            raise Refused(
                f"step() may send {limit:,} prompts in a tick, which is {HOOK_TIME_FACTOR} times "
                "Limits.calls."
            )
        if position >= len(self._answered) or self._answered[position][0] != asked:
            del self._answered[position:]
            self._wait(asked)
        self._queries += 1
        self._prompts += len(prompts)
        # An inline kernel's generators were the host's while it waited.
        self._executor.reseed(WORLD.name, f"step after query {position}")
        return json.loads(self._answered[position][1])

    def _wait(self, asked: p.Prompts) -> None:
        executor, txn = self._executor, active()
        if self._stack is None or not self._stack.is_current:
            raise Refused("call llm_query from step() itself, not from a thread.")
        if executor.veto is not None:
            executor.veto(txn, [])  # in a recovery, this entry may be on record as the step's end
        seconds = executor.deadline.remaining
        executor.deadline.disarm()
        if executor.deadline.expired:
            raise OutOfTime
        self._asking, txn.closed = asked, True
        self._stack.wait(p.Outcome(value=asked))
        txn.writer, txn.closed = txn.writer._replace(entry=executor.entry), False
        reclaim_streams()
        executor.deadline.arm(seconds)
        self._stop_if_undoing()


stepping: ContextVar[GameMaster | None] = ContextVar("townsim_stepping", default=None)
"""Set while `World.step()` runs."""


def _game_master() -> GameMaster | None:
    """None unless the world's own code is running within `step()`. A law does not count."""
    txn = current.get()
    is_the_world = txn is not None and not txn.read_only and authority(txn) is WORLD
    return stepping.get() if is_the_world else None


def llm_available() -> bool:
    """Whether `llm_query` may be called: within `World.step()`, with a model named `world`."""
    master = _game_master()
    return master is not None and master.has_model


@overload
def llm_query(prompt: str, returns: type[T]) -> T: ...
@overload
def llm_query(prompt: str, returns: Any = str) -> Any: ...
def llm_query(prompt: str, returns: Any = str) -> Any:
    """Within `World.step()`, ask the model named `world` for a value of this type.

    The model sees only this prompt. If it gives no usable answer, this raises `ModelError`.
    """
    return llm_query_batched([prompt], returns)[0]


@overload
def llm_query_batched(prompts: Iterable[str], returns: type[T]) -> list[T]: ...
@overload
def llm_query_batched(prompts: Iterable[str], returns: Any = str) -> list[Any]: ...
def llm_query_batched(prompts: Iterable[str], returns: Any = str) -> list[Any]:
    """`llm_query` for many prompts at once. The answers are in the same order."""
    master = _game_master()
    if master is None:
        raise Refused(
            "townsim.llm_query works only within World.step(), not in another hook, a law, a "
            "thread or an agent's action. Note the question in a field, and ask it in step()."
        )

    def ask(texts: list[str], schema: dict[str, Any] | None) -> Any:
        if not master.has_model:
            raise UsageError(
                'llm_query needs a model named world. Give model={"world": ...} or '
                "--model world=NAME, or have step() follow rules unless townsim.llm_available()."
            )
        return master.ask(texts, schema)

    return typed_answers(prompts, returns, ask)
