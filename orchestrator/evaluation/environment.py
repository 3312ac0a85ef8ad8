"""`Environment`: a task as `reset` and `step`, for a loop that brings its own replies."""

import asyncio
import hashlib
import json
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

from townsim.agents.agent import Agent
from townsim.agents.conversation import AgentConfig
from townsim.agents.events import Answer, CellRan, Replied, Stopped
from townsim.agents.interfaces import Interface
from townsim.agents.models.base import Reply, Request, ToolCall
from townsim.agents.notes import NotesChoice, shown_notes
from townsim.errors import ModelError, RuntimeLost, UsageError
from townsim.kernel.cells.suspend import no_running_loop
from townsim.kernel.cells.tracebacks import hook_failure
from townsim.orchestrator.evaluation.episode import Chat, Episode, FailedCell, chat_of
from townsim.orchestrator.evaluation.task import Grader, Task, Verdict, turns_of
from townsim.protocol.types import Limits
from townsim.runtime.client import client_of
from townsim.runtime.event_loop import run_watched
from townsim.runtime.options import BackendName, check_options
from townsim.runtime.runtime import Runtime
from townsim.util import check_count

AGENT = "agent"
CONTEXT = 128_000
# An inline kernel's own lock covers only its cells. While one runs, it has this process's `random`
# and streams, which another episode's setup or check must not see.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class Step:
    """What the agent is asked next or, once the task is over, how it went."""

    request: Request | None
    episode: Episode | None = None

    @property
    def done(self) -> bool:
        return self.episode is not None

    @property
    def reward(self) -> float:
        """0 until the end."""
        return self.episode.reward if self.episode else 0.0

    @property
    def chat(self) -> Chat:
        """The request as arguments of a chat completion: `messages`, and any `tools`."""
        return chat_of(self.request) if self.request else {}


@dataclass(frozen=True)
class Checkpoint:
    """A point in an episode. It is plain data, so it can be pickled for another process."""

    task: str
    replies: tuple[Reply | ModelError, ...]
    fingerprint: str


class _ExternalModel:
    """The agent's model, which holds each request until `step` brings the reply."""

    name = "environment"

    def __init__(self) -> None:
        self.waiting: deque[tuple[Request, asyncio.Future[Reply]]] = deque()
        self.changed = asyncio.Event()

    async def complete(self, request: Request) -> Reply:
        reply: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.waiting.append((replace(request, on_text=None, on_reasoning=None), reply))
        self.changed.set()
        return await reply


class _Rollout:
    """One episode in progress.

    It has an event loop of its own, because it pauses whenever it needs a reply, and other
    episodes may run in the same thread during that pause.
    """

    def __init__(self, task: Task, runtime: Runtime, options: dict[str, Any]) -> None:
        try:
            with _ONE_AT_A_TIME:
                host_objects = task.setup(runtime)
        except RuntimeLost:
            raise
        except Exception as error:
            raise UsageError(hook_failure(error, f"the setup of {task.name}").message) from error
        self.task, self.runtime, self.model = task, runtime, _ExternalModel()
        self.interface: str = options["interface"]
        self.agent = Agent(
            AGENT, model=self.model, runtime=runtime, instructions=task.instructions, **options
        )
        self.grader = Grader(task, self.agent, host_objects)
        self.replies: list[Reply | ModelError] = []
        self.calls: list[tuple[Request, Reply]] = []
        self.loop = asyncio.new_event_loop()
        self.playing = self.loop.create_task(self._play())
        self.playing.add_done_callback(lambda _: self.model.changed.set())

    async def _play(self) -> Episode:
        answers: list[Answer] = []
        verdicts: list[Verdict] = []
        failed, unusable = [], 0
        for number, turn in enumerate(turns_of(self.task), start=1):
            if answers and answers[-1].stop_reason == "model_error":
                verdicts += self.grader.verdicts(number, turn, None)
                continue
            async for event in self.agent.stream(turn.text, returns=turn.returns):
                if isinstance(event, CellRan) and (error := event.result.error) is not None:
                    failed.append(FailedCell(error.method, event.result.code, str(error)))
                elif isinstance(event, Replied):
                    unusable += bool(event.problem)
                elif isinstance(event, Stopped):
                    answers.append(event.answer)
            verdicts += self.grader.verdicts(number, turn, answers[-1])
        return Episode(
            task=self.task.name,
            tags=tuple(self.task.tags),
            interface=self.interface,
            verdicts=tuple(verdicts),
            answers=tuple(answers),
            failed_cells=tuple(failed),
            unusable_replies=unusable,
            usage=self.agent.usage,
            calls=tuple(self.calls),
        )

    def advance(self) -> Step:
        is_inline = self.runtime.backend == "inline"
        with _ONE_AT_A_TIME if is_inline else nullcontext(), no_running_loop():
            while not (self.model.waiting or self.playing.done()):
                self.model.changed.clear()
                run_watched(self.loop, self.loop.create_task(self.model.changed.wait()))
        if self.playing.done():
            return Step(None, self.playing.result())
        return Step(self.model.waiting[0][0])

    def answer(self, reply: Reply | ModelError) -> Step:
        request, waiting = self.model.waiting.popleft()
        self.replies.append(reply)
        if isinstance(reply, ModelError):
            waiting.set_exception(reply)
        else:
            self.calls.append((request, reply))
            waiting.set_result(reply)
        return self.advance()

    def fingerprint(self) -> str:
        """A digest of every prompt so far, and of the entities."""
        asked = [request for request, _ in (*self.calls, *self.model.waiting)]
        digest = hashlib.blake2b(repr(asked).encode(), digest_size=16)
        digest.update(client_of(self.runtime).saved_entities())
        return digest.hexdigest()

    def close(self) -> None:
        with no_running_loop():
            self.playing.cancel()
            self.loop.run_until_complete(asyncio.wait([self.playing]))
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        self.loop.close()


def _as_reply(reply: object) -> Reply | ModelError:
    if isinstance(reply, Reply | ModelError):
        return reply
    if isinstance(reply, str):
        return Reply(reply)
    if isinstance(reply, Mapping) and reply.keys() & {"content", "tool_calls"}:
        try:
            text = reply.get("content") or ""
            functions = [call["function"] for call in reply.get("tool_calls") or ()]
            calls = [(each["name"], each.get("arguments") or "{}") for each in functions]
            made = (ToolCall(name, a if isinstance(a, str) else json.dumps(a)) for name, a in calls)
            if isinstance(text, str) and all(isinstance(name, str) for name, _ in calls):
                return Reply(text, tool_calls=tuple(made))
        except (KeyError, TypeError, AttributeError):
            pass
    raise UsageError(f"a reply is text, a Reply or an assistant's chat message, not {reply!r:.60}.")


class Environment:
    """A task as `reset` and `step`, one episode at a time. Give each thread its own."""

    def __init__(
        self,
        task: Task,
        *,
        interface: Interface = "code",
        notes: NotesChoice = None,
        context: int = CONTEXT,
        max_steps: int | None = None,
        backend: BackendName = "process",
        address: str | None = None,
    ) -> None:
        if not isinstance(task, Task):
            raise UsageError(f"an Environment needs a Task, not {task!r:.60}.")
        steps = task.max_steps if max_steps is None else max_steps
        check_count("max_steps", steps)
        check_options(backend, address, 0, task.limits or Limits())
        config = AgentConfig(interface=interface, context=context, notes=shown_notes(notes))
        self.task = task
        self._backend, self._address = backend, address
        self._options: dict[str, Any] = {"interface": interface, "context": context}
        self._options |= {"notes": config.notes, "max_steps": steps}
        self._open = ExitStack()
        self._rollout: _Rollout | None = None

    def reset(self, checkpoint: Checkpoint | None = None) -> Step:
        """Begin in a new runtime: at the start of the task, or at a checkpoint.

        A checkpoint is reached by running the setup and its replies again, with no model.
        """
        task = self.task
        if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
            raise UsageError(f"reset takes what checkpoint() returned, not {checkpoint!r:.60}.")
        if checkpoint is not None and checkpoint.task != task.name:
            raise UsageError(f"that checkpoint is of {checkpoint.task}, not of {task.name}.")
        self.close()
        with ExitStack() as opened:
            runtime = Runtime(
                self._backend, address=self._address, limits=task.limits, packages=task.packages
            )
            opened.enter_context(runtime)
            rollout = _Rollout(task, runtime, self._options)
            opened.callback(rollout.close)
            step = rollout.advance()
            for reply in checkpoint.replies if checkpoint else ():
                step = step if step.done else rollout.answer(reply)
            if checkpoint is not None and rollout.fingerprint() != checkpoint.fingerprint:
                raise UsageError(
                    f"{task.name} did not come back to the checkpoint. It needs the same options, "
                    "a setup that does the same each time, and no cell before it that shows or "
                    "stores something new each time, such as the clock."
                )
            self._open, self._rollout = opened.pop_all(), rollout
        return step

    def step(self, reply: str | Reply | Mapping[str, Any] | ModelError) -> Step:
        """Give the agent's reply to the latest request, or the error that came in its place."""
        rollout = self._current()
        if not rollout.model.waiting:
            raise UsageError("this episode is over. Call reset().")
        return rollout.answer(_as_reply(reply))

    def checkpoint(self) -> Checkpoint:
        """This point, from which any environment of the same task and options can go on."""
        rollout = self._current()
        return Checkpoint(self.task.name, tuple(rollout.replies), rollout.fingerprint())

    def _current(self) -> _Rollout:
        if self._rollout is None:
            raise UsageError("no episode has begun. Call reset().")
        return self._rollout

    def close(self) -> None:
        self._rollout = None
        self._open.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()
