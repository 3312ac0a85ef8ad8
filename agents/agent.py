"""`Agent`: a model that does tasks by running cells in a session."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from townsim.agents import prompts
from townsim.agents.events import Answer, CellRan, Event, Replied, Stopped, StopReason, TextArrived
from townsim.agents.mind import Interface, Mind, Move, check_interface, check_model, complete
from townsim.agents.model import Model, Reply, Request, Usage
from townsim.agents.recording import load_mind, name_of, request_digest, save_mind, to_stored
from townsim.errors import ModelError, UsageError
from townsim.kernel import protocol as p
from townsim.kernel.describe import value_classes
from townsim.kernel.offers import json_schema
from townsim.runs.lasting import Runtime
from townsim.runtime.blocking import block_on
from townsim.runtime.bridges import bridge_of
from townsim.runtime.link import check_trust, check_type, value_of
from townsim.runtime.ref import Address
from townsim.runtime.roster import Lease
from townsim.runtime.switchboard import Blocking, directly
from townsim.state.arguments import TypeCheck, type_text

MAX_UNUSABLE = 3
"""Replies in a row that hold nothing to run, before the agent gives up."""


def check_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}.")


def _by_name(tools: Any) -> dict[str, Callable[..., Any]]:
    if callable(tools):
        raise UsageError("tools is a list of functions, even of one.")
    named = ((getattr(tool, "__name__", ""), tool) for tool in tools)
    found: dict[str, Callable[..., Any]] = {}
    for name, tool in tools.items() if isinstance(tools, Mapping) else named:
        if not callable(tool):
            raise UsageError(f"a tool is a function, not {tool!r:.60}.")
        if not name.isidentifier() or name.startswith("_") or name in found:
            raise UsageError(
                f"{tool!r:.60} needs a public name of its own. Give tools as a dict of names."
            )
        found[name] = tool
    return found


class Agent:
    """A model and the session of the same name. Each task continues the same conversation.

    To give it a character or variables, open that session first: `runtime.session(name, me=...)`.
    Its cells call each of `tools` as `tools.name(...)`, and the function runs in this process.
    """

    def __init__(
        self,
        name: str,
        *,
        model: Model,
        runtime: Runtime,
        instructions: str = "",
        tools: Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]] = (),
        interface: Interface = "code",
        max_steps: int = 10,
    ) -> None:
        check_model(model)
        check_interface(interface)
        check_count("max_steps", max_steps)
        functions = _by_name(tools)
        self.name = name
        self.model = model
        self.runtime = runtime
        self.session = runtime.session(name)
        if functions:
            runtime._link.switchboard.connect(bridge_of("tools", functions, "Tools", "", name))
        self.max_steps = max_steps
        self.usage = Usage()
        """What all its tasks have cost."""
        self._mind = Mind(name, interface, instructions)
        self._busy = False
        self._resets = self._lease.resets
        self._calls = 0
        if (stored := runtime._conversations) is not None:
            load_mind(stored, self._mind, runtime._link.engine.journal.last_number)
            self._calls = stored.count_calls(name)

    @property
    def _lease(self) -> Lease:
        assert self.session._lease is not None
        return self.session._lease

    def _recall(self) -> Mind:
        """The conversation, which ends when its session is reset."""
        self.session._use()
        if self._resets != self._lease.resets:
            self._resets = self._lease.resets
            self._mind = Mind(self.name, self._mind.interface, self._mind.instructions)
        return self._mind

    def _record(self, request: Request, reply: Reply) -> None:
        if (stored := self.runtime._conversations) is not None:
            self._calls += 1
            stored.record_call(
                (0, self.name, self._calls),
                name_of(self.model),
                request_digest(self.model, request),
                request.messages,
                request.schema,
                to_stored(reply),
            )

    def _save(self) -> None:
        link = self.runtime._link
        current = (
            link.roster.leases.get(self.name) is self._lease and self._resets == self._lease.resets
        )
        if (stored := self.runtime._conversations) is not None and current and not link.closed:
            save_mind(stored, self._mind, link.engine.journal.last_number)
            stored.file.commit()

    def run(
        self, task: str, *, returns: Any = None, max_steps: int | None = None, trust: bool = False
    ) -> Answer:
        """Do a task. With `returns`, it must end in `finish(value)` with a value of that type.

        Only with `trust` may the value hold code that the agent wrote, which then runs here.
        """
        return block_on(_Task(self, task, returns, max_steps, trust, threaded=False).do())

    async def arun(
        self, task: str, *, returns: Any = None, max_steps: int | None = None, trust: bool = False
    ) -> Answer:
        """`run`, for async code."""
        return await _Task(self, task, returns, max_steps, trust, threaded=True).do()

    async def stream(
        self, task: str, *, returns: Any = None, max_steps: int | None = None, trust: bool = False
    ) -> AsyncIterator[Event]:
        """Do a task, and yield what happens. The last event is `Stopped`, with the answer."""
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        work = _Task(self, task, returns, max_steps, trust, threaded=True, emit=events.put_nowait)
        running = asyncio.ensure_future(work.do())
        running.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            running.result()
        finally:
            running.cancel()
            await asyncio.wait([running])

    def __repr__(self) -> str:
        return f"Agent({self.name!r}, model={getattr(self.model, 'name', '?')!r})"


class _Task:
    """The loop: ask, run, report, until there is an answer."""

    def __init__(
        self,
        agent: Agent,
        text: str,
        returns: Any,
        max_steps: int | None,
        trust: bool,
        *,
        threaded: bool,
        emit: Callable[[Event], None] | None = None,
    ) -> None:
        if not isinstance(text, str) or not text.strip():
            raise UsageError("a task is some text that says what to do.")
        check_type("returns", returns)
        check_trust(trust)
        self.trust = trust
        self.max_steps = agent.max_steps if max_steps is None else max_steps
        check_count("max_steps", self.max_steps)
        self.agent = agent
        self.mind = agent._recall()
        self.link = agent.session._link
        self.returns = returns
        self._thread = ThreadPoolExecutor(1) if threaded else None
        self._blocking: Blocking = self._off_the_loop if threaded else directly
        self.emit = emit
        self.step = 0
        self.usage = Usage()
        self.ending = (
            "" if returns is None else f"End with finish(value), where value is {self._wanted}."
        )
        self.text = prompts.paragraphs(text, self.ending)
        self.schema = None
        if self.mind.interface == "choice":
            self.schema = json_schema(TypeCheck(str if returns is None else returns))
            if self.schema is None:
                raise UsageError(f"the choice interface cannot make a value {self._wanted}.")

    @property
    def _wanted(self) -> str:
        return f"of type {type_text(self.returns)}"

    async def do(self) -> Answer:
        if self.agent._busy:
            raise UsageError(f"{self.agent.name} is in the middle of another task.")
        self.agent._busy = True
        try:
            if self.mind.interface == "code":
                for cls in value_classes(self.returns):
                    await self._blocking(self.agent.session.inject, cls.__name__, cls)
            self.mind.task = self.text
            self.mind.tell(self.text)
            reason, value, text = await self._steps()
        finally:
            self.agent._busy = False
            if self._thread is not None:
                self._thread.shutdown(wait=False)
            self.agent._save()
            # A task that the model never heard must not be done along with the next.
            self.mind.unheard = tuple(news for news in self.mind.unheard if news != self.text)
        answer = Answer(
            stop_reason=reason, value=value, text=text, steps=self.step, usage=self.usage
        )
        self._report(Stopped, answer=answer)
        return answer

    async def _steps(self) -> tuple[StopReason, Any, str]:
        unusable = 0
        while self.step < self.max_steps:
            self.step += 1
            try:
                move = await self._decide()
            except ModelError as error:
                return "model_error", None, str(error)
            if move.code is not None:
                unusable = 0
                finished, value = await self._run(move)
                if finished:
                    return "finished", value, value if isinstance(value, str) else move.text
                continue
            if not move.problem:
                if self.returns in (None, str):
                    return "answered", move.text if self.returns else None, move.text
                self.mind.tell(f"Words alone cannot end this task. {self.ending}")
            unusable += 1
            if unusable == MAX_UNUSABLE:
                return "unusable_replies", None, move.problem or move.text
        return "max_steps", None, f"{self.agent.name} did not finish in {self.max_steps} steps."

    async def _decide(self) -> Move:
        self.agent.session._use()
        self.agent._save()
        query = p.Describe(self.agent.name, self.mind.interface)
        briefing = value_of(await self._blocking(self.link.engine.ask, query), p.Briefing)
        move = await self.mind.decide(self._call, briefing, self.schema)
        self._report(
            Replied,
            text=move.reply.text,
            reasoning=move.reasoning,
            usage=move.reply.usage,
            problem=move.problem,
        )
        return move

    async def _call(self, request: Request) -> Reply:
        if self.emit is not None:
            request = replace(request, on_text=lambda text: self._report(TextArrived, text=text))
        reply = await complete(self.agent.model, request)
        self.usage += reply.usage
        self.agent.usage += reply.usage
        self.agent._record(request, reply)
        return reply

    async def _run(self, move: Move) -> tuple[bool, Any]:
        """Run the cell, and take its result if it finished with a good one."""
        name, code = self.agent.name, move.code or ""
        segments = await self._blocking(self.link.engine.submit, [p.Cell(name, code, move.targets)])
        result = await self.link.switchboard.finish(segments, self._blocking)
        self.mind.tell(prompts.report(result))
        self._report(CellRan, result=result)
        if not result.finished:
            return False, None
        address = Address(self.link, ("name", p.ANSWER, name), "the value given to finish()")
        from_json = self.mind.interface == "choice"
        try:
            return True, await self._blocking(
                self.link.retrieve, address, self.returns, from_json, self.trust
            )
        except UsageError as error:
            self.mind.tell(f"Your task is not over: {error}")
            return False, None

    async def _off_the_loop(self, function: Callable[..., Any], *args: Any) -> Any:
        """A slow cell must not hold up the user's event loop. It is always the same thread,
        because an inline cell can go on only in the thread where it began.
        """
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    def _report(self, kind: Callable[..., Event], **details: Any) -> None:
        if self.emit is not None:
            self.emit(kind(agent=self.agent.name, step=self.step, **details))
