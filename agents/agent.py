"""`Agent`: a model that does tasks by running cells in a session."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from townsim.agents.approval import Approvals, Approver, NeedsApproval
from townsim.agents.conversation import AgentConfig
from townsim.agents.events import Answer, Event
from townsim.agents.interfaces import Interface
from townsim.agents.memory import Memory
from townsim.agents.models.base import Model, Usage, check_model
from townsim.agents.models.budget import Budget, BudgetTracker
from townsim.agents.models.recording import CallRecorder
from townsim.agents.notes import NotesChoice, shown_notes
from townsim.agents.skills.install import Skills, give_skills
from townsim.agents.subagents import Subagents
from townsim.agents.task import AgentState, Returned, TaskRun
from townsim.errors import UsageError
from townsim.protocol.images import images_of
from townsim.runtime.bridges import Tools, bridge_of, check_timeout, tool_functions
from townsim.runtime.client import client_of, renewed_client
from townsim.runtime.event_loop import block_on
from townsim.runtime.ref import Ref
from townsim.runtime.runtime import Runtime
from townsim.util import PathLike, check_count


def _by_name(tools: Any) -> dict[str, Callable[..., Any]]:
    found: dict[str, Callable[..., Any]] = {}
    for name, tool in tool_functions(tools):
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
    A call that takes over `tool_timeout` seconds raises TimeoutError in the cell.
    `skills` are folders that it may activate, and it saves new ones in `skill_folder`.
    `context` is the model's window in tokens, and `budget` limits all its tasks together.
    It sees the advice in `notes` beside the methods.

    `needs_approval` is "cells", or names of tools and bridges. Each such cell or call waits for
    `approver`, which gets an `ApprovalRequest` and returns True, False, a reason or an edit.

    Its cells can lead the `agents`, and spawn new ones to a depth of `spawn_depth`. What those
    spend for it counts in its own usage and budget.
    """

    def __init__(
        self,
        name: str,
        *,
        model: Model,
        runtime: Runtime,
        instructions: str = "",
        tools: Tools = (),
        tool_timeout: float | None = None,
        agents: "Sequence[Agent] | Mapping[str, Agent]" = (),
        spawn_depth: int = 0,
        skills: Skills = (),
        skill_folder: PathLike | None = None,
        interface: Interface = "auto",
        context: int = 32_000,
        memory: Memory | None = None,
        budget: Budget | None = None,
        max_steps: int = 10,
        notes: NotesChoice = None,
        needs_approval: NeedsApproval = (),
        approver: Approver | None = None,
    ) -> None:
        check_model(model)
        check_count("max_steps", max_steps)
        check_count("spawn_depth", spawn_depth, 0)
        check_timeout("tool_timeout", tool_timeout)
        if not isinstance(runtime, Runtime):
            raise UsageError(f"runtime must be a Runtime, not {runtime!r:.60}.")
        config = AgentConfig(
            interface=interface,
            context=context,
            memory=memory or Memory(),
            instructions=instructions,
            notes=shown_notes(notes),
        )
        functions = _by_name(tools)
        approvals = Approvals(needs_approval, approver, functions, client_of(runtime).bridged_names)
        tracker = BudgetTracker(budget or Budget())
        tracker.check_prices([model])
        self._recorder = CallRecorder(tracker, client_of(runtime).conversations)
        self.name = name
        self.model = model
        self.runtime = runtime
        self._subagents = Subagents(self, agents)
        self.session = runtime.session(name)
        self.max_steps = max_steps
        give_skills(client_of(runtime), name, skills, skill_folder)
        self._agent_state = AgentState(self.session, config, self._recorder, approvals)

        self._equipment: dict[str, Any] = {
            "tools": functions,
            "tool_timeout": tool_timeout,
            "skills": skills,
        }
        """The options that the agents made from this one are given."""
        self._copied = {"agents": agents, "spawn_depth": spawn_depth, "skill_folder": skill_folder}
        """The further options that a copy is given."""

        def spawn(child: str, its_instructions: str, me: Ref | None) -> Agent:
            """Make a sub-agent, which is no admin even if its leader is one."""
            if me is not None:  # or its `caller()` would be None, like the orchestrator's
                runtime.session(f"{name}/{child}", me=me)
            its_config = replace(config, instructions=its_instructions)
            return self._derive(f"{name}/{child}", its_config, spawn_depth=spawn_depth - 1)

        def connect() -> None:
            """Bridge the tools and sub-agents. A reset drops them, like any variable."""
            if functions:
                bridge = bridge_of("tools", functions, "Tools", "", name, timeout=tool_timeout)
                client_of(runtime).bridge(bridge)
            self._subagents.connect(spawn if spawn_depth else None)

        connect()
        self._agent_state.after_reset = connect

    def _derive(self, name: str, config: AgentConfig, **options: Any) -> "Agent":
        options |= self._equipment
        made = Agent(
            name, model=self.model, runtime=self.runtime, max_steps=self.max_steps, **options
        )
        agent_state = AgentState(made.session, config, made._recorder, self._agent_state.approvals)
        agent_state.after_reset, made._agent_state = made._agent_state.after_reset, agent_state
        return made

    def _copy(self, name: str) -> "Agent":
        """An agent with this one's options, rights and given objects, and a new conversation."""
        renewed_client(self.session).open_like(self.name, name)
        return self._derive(name, self._agent_state.config, **self._copied)

    def _close(self) -> None:
        """Close the sessions of a copy, and of the agents that it spawned."""
        for agent in (self, *self._subagents.spawned):
            agent.session.close()

    @property
    def usage(self) -> Usage:
        """What all its tasks have cost, with summaries, `llm_query` and the agents that it led."""
        return self._recorder.tracker.spent

    @property
    def budget(self) -> Budget:
        return self._recorder.tracker.budget

    @budget.setter
    def budget(self, budget: Budget) -> None:
        self._recorder.tracker.budget = budget

    def _task(
        self, text: str, images: Any, returns: Any, max_steps: int | None, trust: bool
    ) -> TaskRun:
        steps = self.max_steps if max_steps is None else max_steps
        goal = Returned(returns, trust)
        return TaskRun(self._agent_state, self.model, text, goal, steps, images=images_of(images))

    def run(
        self,
        task: str,
        *,
        images: Any = (),
        returns: Any = None,
        max_steps: int | None = None,
        trust: bool = False,
    ) -> Answer:
        """Do a task. With `returns`, it must end in `finish(value)` with a value of that type.

        `images` are shown with the task: paths, bytes, PIL images or matplotlib figures.
        A value that holds code which the agent wrote needs `trust`, as in `Runtime.retrieve`.
        """
        return block_on(self._task(task, images, returns, max_steps, trust).do(threaded=False))

    async def arun(
        self,
        task: str,
        *,
        images: Any = (),
        returns: Any = None,
        max_steps: int | None = None,
        trust: bool = False,
    ) -> Answer:
        """`run`, for async code. Cancelling it interrupts the running cell, which rolls back."""
        return await self._task(task, images, returns, max_steps, trust).do(threaded=True)

    async def stream(
        self,
        task: str,
        *,
        images: Any = (),
        returns: Any = None,
        max_steps: int | None = None,
        trust: bool = False,
        details: bool = False,
    ) -> AsyncIterator[Event]:
        """Do a task, and yield what happens. The last event is `Stopped`, with the answer.

        `details` adds reasoning, each cell's start, its output as it comes, and its tool calls.
        Closing the stream cancels the task.
        """
        events: asyncio.Queue[Event | None] = asyncio.Queue()
        task_run = self._task(task, images, returns, max_steps, trust)
        work = task_run.do(threaded=True, emit=events.put_nowait, details=details)
        running = asyncio.ensure_future(work)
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
