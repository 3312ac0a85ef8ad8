"""Sub-agents: the host's side of an agent that leads others from its cells."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from townsim import protocol as p
from townsim.agents.task import FINISHED_WITH, Goal, ParentContext, TaskRun
from townsim.errors import Refused, UsageError
from townsim.kernel.describe.names import first_line
from townsim.protocol.names import agent_variable, check_name
from townsim.runtime.bridges import bridge_of
from townsim.runtime.client import client_of, renewed_client
from townsim.runtime.event_loop import in_thread
from townsim.runtime.handoff import Contract, End, transfer_object
from townsim.runtime.ref import Address, Ref
from townsim.runtime.session import Session

if TYPE_CHECKING:
    from townsim.agents.agent import Agent

MAX_SPAWNED = 100
"""The most agents that one agent may spawn, counting those that they spawn in turn."""
Spawner = Callable[[str, str, Ref | None], "Agent"]
_spawning = threading.Lock()


def _at(agent: Agent, name: str = "", cell: int = 0, slot: int = 0) -> End:
    if not cell:
        check_name(name)
    return End(renewed_client(agent.session), p.VariableRef(agent.name, name, cell, slot))


def _is(one: Agent, other: Agent) -> bool:
    return one.name == other.name and one.runtime is other.runtime


class _ForLeader(Goal):
    """A goal whose value goes to the leader's waiting cell, which holds its type."""

    def __init__(self, place: End, details: dict[str, Any]) -> None:
        self.place = place
        self.details = details
        self.type_text = details["type_text"]

    def schema(self) -> dict[str, Any] | None:
        schema: dict[str, Any] | None = self.details["schema"]
        return schema

    def prepare(self, session: Session) -> None:
        client, variable = self.place
        for name, slot in self.details["classes"].items():
            source = End(client, p.VariableRef(variable.session, "", variable.cell, slot))
            transfer_object(
                source, End(client_of(session), p.VariableRef(session.name, name)), Contract(), name
            )

    def take(self, session: Session, *, from_json: bool) -> None:
        source = End(client_of(session), p.VariableRef(session.name, p.ANSWER))
        transfer_object(source, self.place, Contract(from_json=from_json), FINISHED_WITH)


class _Signatures:
    """The signatures and docstrings of the calls, as the leader's cells see them."""

    @staticmethod
    def run(task: str, returns: type | None = None) -> Any:
        """Give this agent a task, and wait for its answer."""

    @staticmethod
    def inject(name: str, value: Any, description: str = "", share: bool = False) -> None:
        """Give this agent a copy of an object, or with `share` the object itself."""

    @staticmethod
    def retrieve(name: str, kind: type | None = None) -> Any:
        """Get a copy of one of this agent's variables."""

    @staticmethod
    def run_all(tasks: list[Any], returns: Any = None) -> Any:
        """Run (agent, task) pairs at once, and give their answers in the same order."""

    @staticmethod
    def spawn(name: str, instructions: str = "") -> Any:
        """Make a new Agent to work for you, with your model and tools, and return it."""


async def _blocking(function: Callable[[], Any], leader: Agent, *others: Agent) -> Any:
    """Call a function that waits for kernels, so that other agents and the user's loop go on."""
    task_run = leader._agent_state.task_run
    inline = any(agent.runtime.backend == "inline" for agent in (leader, *others))
    if inline and not (task_run and task_run.threaded):
        return function()
    return await in_thread(function)


class _Member:
    """One sub-agent, with the methods that its leader's cells call."""

    def __init__(self, leader: Agent, agent: Agent) -> None:
        self.leader = leader
        self.agent = agent

    async def _blocking(self, function: Callable[[], Any]) -> Any:
        return await _blocking(function, self.leader, self.agent)

    async def run(
        self, task: str, cell: int, slot: int, details: dict[str, Any]
    ) -> tuple[Any, ...]:
        leader, agent = self.leader, self.agent
        if details["local"] and agent.runtime is not leader.runtime:
            raise UsageError(
                f"{agent.name} has a runtime of its own, which knows no class that your cells "
                "defined. Ask it for plain data."
            )
        parent = leader._agent_state.task_run
        trackers = (
            leader._agent_state.recorder.tracker,
            *(parent.parent_context.trackers if parent else ()),
        )
        inherited = parent.parent_context if parent else ParentContext()
        parent_context = inherited._replace(trackers=trackers, parent=parent)
        goal = _ForLeader(_at(leader, "", cell, slot), details)
        await agent._agent_state.wait_until_idle()
        task_run = TaskRun(
            agent._agent_state, agent.model, task, goal, agent.max_steps, parent_context
        )
        # Only in the main thread can an inline kernel stop a cell that sleeps.
        threaded = agent.runtime.backend != "inline" or bool(parent and parent.threaded)
        answer = await task_run.do(threaded=threaded)
        return answer.ok, answer.stop_reason, answer.text, answer.value

    async def inject(
        self, name: str, cell: int, slot: int, description: str = "", share: bool = False
    ) -> None:
        if name == "me":
            raise Refused("an agent's character cannot be replaced.")
        source, target = _at(self.leader, "", cell, slot), _at(self.agent, name)
        contract = Contract(share=bool(share), description=str(description))
        await self._blocking(lambda: transfer_object(source, target, contract, name))

    async def retrieve(self, name: str, cell: int, slot: int) -> None:
        source, target = _at(self.agent, name), _at(self.leader, "", cell, slot)
        await self._blocking(
            lambda: transfer_object(source, target, Contract(), f"{self.agent.name}'s {name}")
        )


class Subagents:
    """The agents that one agent leads or has spawned."""

    def __init__(self, leader: Agent, agents: Sequence[Agent] | Mapping[str, Agent]) -> None:
        """Check the agents. The leader's cells cannot reach them until `connect`."""
        self.leader = leader
        self.members: dict[str, Agent] = {}
        self.spawned: list[Agent] = []
        """The spawned agents. The list is shared with their own `Subagents`, for the limit."""
        if not isinstance(agents, Sequence | Mapping):
            raise UsageError("agents is a list of agents, even of one.")
        for key, agent in agents.items() if isinstance(agents, Mapping) else enumerate(agents):
            if not isinstance(getattr(agent, "_subagents", None), Subagents):
                raise UsageError(f"agents holds Agent objects, not {agent!r:.60}.")
            name = key if isinstance(key, str) else agent_variable(agent.name)
            self._check_free(name)
            self.members[name] = agent
        for path in self._paths():
            if _is(path[-1], leader):
                circle = " → ".join(agent.name for agent in (leader, *path))
                raise UsageError(f"agents cannot lead each other in a cycle: {circle}.")

    def _check_free(self, name: str) -> None:
        check_name(name)
        if name in (*self.members, "me", "tools", "run_all", "spawn", "finish"):
            raise UsageError(f"the name {name!r} is taken. Give the agent another.")

    def _paths(self) -> Iterator[tuple[Agent, ...]]:
        pending: list[tuple[Agent, ...]] = [(agent,) for agent in self.members.values()]
        seen = set()
        for path in pending:
            if path[-1] not in seen:
                seen.add(path[-1])
                yield path
                pending.extend((*path, below) for below in path[-1]._subagents.members.values())

    def connect(self, spawner: Spawner | None) -> None:
        for name, agent in self.members.items():
            self._connect_member(name, agent)
        if self.members or spawner:
            self._connect("run_all", "run_all", {"": _Signatures.run_all})
        if spawner:
            functions = {"": partial(self._spawn_in_turn, spawner)}
            self._connect("spawn", "spawn", {"": _Signatures.spawn}, "", functions)

    async def _spawn_in_turn(self, /, *args: Any, **kwargs: Any) -> str:
        def spawn() -> str:
            with _spawning:
                return self._spawn(*args, **kwargs)

        name: str = await _blocking(spawn, self.leader)
        return name

    def _spawn(
        self,
        spawner: Spawner,
        name: str,
        instructions: str = "",
        *,
        suffix: str,
        character: int | None,
    ) -> str:
        """`suffix` keeps the agent's variable clear of one that the leader uses already."""
        if not isinstance(name, str) or not isinstance(instructions, str):
            raise TypeError("spawn takes a name and instructions, as text")
        variable = agent_variable(name)
        if self.members.get(variable) not in self.spawned:
            self._check_free(variable)
            if len(self.spawned) >= MAX_SPAWNED:
                raise Refused(f"a team may spawn {MAX_SPAWNED} agents. Use one of them again.")
            client = client_of(self.leader.session)
            me = None if character is None else Ref(Address(client, ("entity", character), "me"))
            agent = self.members[variable] = spawner(variable, instructions, me)
            self.spawned.append(agent)
            agent._subagents.spawned = self.spawned
        self._connect_member(variable + suffix, self.members[variable])
        return variable + suffix

    def _connect_member(self, name: str, agent: Agent) -> None:
        member, methods = _Member(self.leader, agent), ("run", "inject", "retrieve")
        about = first_line(agent._agent_state.config.instructions)
        signatures = {method: getattr(_Signatures, method) for method in methods}
        self._connect(name, "agent", signatures, about, {x: getattr(member, x) for x in methods})

    def _connect(
        self,
        name: str,
        role: str,
        signatures: dict[str, Any],
        about: str = "",
        functions: dict[str, Any] | None = None,
    ) -> None:
        kind = "Agent" if role == "agent" else ""
        bridge = bridge_of(name, signatures, kind, about, self.leader.name, threads=False)
        bridge.spec.role = role
        client_of(self.leader.session).bridge(replace(bridge, functions=functions or signatures))
