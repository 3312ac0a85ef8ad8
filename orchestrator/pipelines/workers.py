"""Has an agent, or a function, make one attempt at a stage."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from townsim import protocol as p
from townsim.agents.agent import Agent
from townsim.agents.events import Answer, Event
from townsim.agents.models.base import Usage
from townsim.agents.task import ParentContext, Returned, TaskRun
from townsim.errors import UsageError, WrongType
from townsim.kernel.cells.tracebacks import hook_failure
from townsim.kernel.describe.names import value_classes
from townsim.orchestrator.pipelines.stage import FEEDBACK, Stage, arguments_for, one_or_all
from townsim.runtime.bridges import holds_sqlite
from townsim.runtime.client import client_of, renewed_client
from townsim.runtime.event_loop import in_thread
from townsim.runtime.handoff import Contract, End, transfer_object
from townsim.runtime.ref import Address
from townsim.runtime.session import Session
from townsim.state.arguments import type_text
from townsim.state.contracts import conforming
from townsim.state.objects.copying import independent

_CLOSING_REMARK = re.compile(
    r"(all |task )?(done|ok|okay|ready|finished|completed?|success)\W*", re.I
)


class Artifact(NamedTuple):
    """A value of the pipeline, with the session that also holds it if an agent just made it."""

    value: Any
    digest: str
    output_session: Session | None = None
    place: str = ""
    """The expression that gives it in that session, such as `plans[2]`."""
    items: "tuple[Artifact | None, ...] | None" = None
    """The items of a list that a fan-out made. None is one that failed or was skipped."""


class AttemptResult(NamedTuple):
    """What one attempt at a stage gave: its outputs, or a problem."""

    values: dict[str, Any]
    problem: str = ""
    error: BaseException | None = None
    """Set if another attempt would be no use."""
    usage: Usage = Usage()
    output_session: Session | None = None


def own_copy(value: Any) -> Any:
    """A copy of the value, or the value itself if it cannot be copied, like a connection."""
    try:
        return independent(value)
    except Exception:
        return value


def copies_of(artifacts: Mapping[str, Artifact]) -> dict[str, Any]:
    return {name: own_copy(artifact.value) for name, artifact in artifacts.items()}


async def call_in_host(function: Callable[..., Any], values: Mapping[str, Any], alone: Any) -> Any:
    """Call a user's function, in a thread where possible, so that other stages go on."""
    given = arguments_for(function, values, alone)
    call = partial(function, *given.args, **given.kwargs)
    direct = inspect.iscoroutinefunction(function) or holds_sqlite(call, 4)
    result = call() if direct else await in_thread(call)
    return await result if inspect.isawaitable(result) else result


async def attempt_by_function(
    function: Callable[..., Any], stage: Stage, values: Mapping[str, Any], feedback: str
) -> AttemptResult:
    try:
        given = {FEEDBACK: feedback or None, **values}
        result = await call_in_host(function, given, one_or_all(values))
    except Exception as error:
        return AttemptResult({}, hook_failure(error, "").message, error)
    names = list(stage.outputs)
    if isinstance(result, dict) and (len(names) > 1 or list(result) == names):
        missing = [name for name in names if name not in result]
        problem = f"it returned no {', '.join(missing)}." if missing else ""
        return AttemptResult({name: result.get(name) for name in names}, problem)
    if len(names) == 1 and result is not None:
        return AttemptResult({names[0]: result})
    if isinstance(result, tuple) and len(result) == len(names):
        return AttemptResult(dict(zip(names, result, strict=True)))
    return AttemptResult(
        {},
        f"it returned {'None' if result is None else type(result).__name__}, and "
        f"must return {' and '.join(names)}.",
    )


class _Outputs(Returned):
    """A stage's goal. Outputs are collected after the task, so a rejection costs an attempt."""

    takes_words = True

    def __init__(self, outputs: Mapping[str, Any], wanted: Mapping[str, list[Any]]) -> None:
        self.outputs = outputs
        self.wanted = wanted
        super().__init__(next(iter(outputs.values())), trust=False)
        self.classes = tuple(cls for kind in outputs.values() for cls in value_classes(kind))
        self.from_json = self.has_value = False

    @property
    def ending(self) -> str:
        texts = {
            name: " and ".join(dict.fromkeys(map(type_text, [kind, *self.wanted[name]])))
            for name, kind in self.outputs.items()
        }
        if len(texts) == 1:
            [(name, text)] = texts.items()
            return f"The result is {name}, of type {text}. End with finish({name})."
        listed = "\n".join(f"- {name}: {text}" for name, text in texts.items())
        return f"Leave the results in these variables, and end with finish():\n{listed}"

    def schema(self) -> dict[str, Any] | None:
        return super().schema() if len(self.outputs) == 1 else None

    def take(self, session: Session, *, from_json: bool) -> str | None:
        """The value only if it is text, which may be no more than a last word."""
        found = _look(session, p.ANSWER)
        self.from_json, self.has_value = from_json, found != p.RefValue("scalar")
        return _text_of(found)


class AgentWorker:
    """An agent that makes attempts at one stage.

    Its outputs are copied to a separate session, where its later cells cannot change them.
    """

    def __init__(
        self,
        agent: Agent,
        stage: Stage,
        wanted: Mapping[str, list[Any]],
        parent_context: ParentContext,
        *,
        threaded: bool,
        emit: Callable[[Event], None] | None,
    ) -> None:
        """With `threaded`, even an inline runtime's cells leave the event loop free."""
        self.agent = agent
        self.stage = stage
        self.parent_context = parent_context
        self.goal = _Outputs(stage.outputs, wanted)
        # No spawned agent has this name.
        self.output_session = agent.runtime.session(f"{agent.name}/(outputs)")
        self._last_cell_ok = True
        self._offered: dict[str, Any] = {}
        self._is_inline = agent.runtime.backend == "inline"
        self._threaded = threaded or not self._is_inline
        self._emit = emit

    async def _blocking(self, function: Callable[..., Any], *args: Any) -> Any:
        return await in_thread(partial(function, *args)) if self._threaded else function(*args)

    async def attempt(self, inputs: Mapping[str, Artifact], feedback: str) -> AttemptResult:
        agent_state = self.agent._agent_state
        await agent_state.wait_until_idle()
        agent_state.reserved = True
        try:
            return await self._attempt(inputs, feedback)
        finally:
            agent_state.reserved = False

    async def _attempt(self, inputs: Mapping[str, Artifact], feedback: str) -> AttemptResult:
        agent, stage = self.agent, self.stage
        if feedback:
            text = f"Your result was not accepted: {feedback}\nPut that right."
        else:
            text = stage.task + (f"\n\nYour inputs: {', '.join(inputs)}." if inputs else "")
        work = TaskRun(
            agent._agent_state, agent.model, text, self.goal, agent.max_steps, self.parent_context
        )
        work.identity += "".join(f"\n{artifact.digest}" for artifact in inputs.values())
        if not (feedback or work.resumes):
            await self._blocking(self._give_inputs, inputs)
        answer = await work.do(threaded=self._threaded, emit=self._emit, details=True)
        if work.last_cell_ok is not None:
            self._last_cell_ok = work.last_cell_ok
        if not answer.ok:
            is_final = answer.stop_reason in ("model_error", "budget")
            problem = answer.text
            if answer.stop_reason == "max_steps" and work.last_error:
                cause = " ".join(work.last_error.partition(" The world is unchanged")[0].split())
                problem += f" Its last cell failed: {cause:.300}"
            return AttemptResult(
                {}, problem, UsageError(problem) if is_final else None, answer.usage
            )
        values, problems = {}, []
        for name in stage.outputs:
            try:
                await self._blocking(self._collect, name, answer)
                values[name] = await self._blocking(self._retrieve, name)
            except UsageError as error:
                problems.append(str(error))
        self._offered |= values
        return AttemptResult(
            values, " ".join(dict.fromkeys(problems)), None, answer.usage, self.output_session
        )

    def _give_inputs(self, inputs: Mapping[str, Artifact]) -> None:
        session = self.agent.session
        # What an earlier task left under an output's name must not pass for this one's result.
        drop_variables(session, self.stage.outputs)
        for name, artifact in inputs.items():
            self._give(artifact, session, name)

    def _give(self, artifact: Artifact | None, session: Session, name: str) -> None:
        """What an agent made goes from session to session, so that entities stay themselves."""
        if artifact is None:
            session.inject(name, None)
        elif any(item and item.output_session for item in artifact.items or ()):
            gathering = self.output_session
            gathering.execute("_items = []")
            for item in artifact.items or ():
                self._give(item, gathering, "_item")
                gathering.execute("_items.append(_item)")
            self._give(Artifact(None, "", gathering, "_items"), session, name)
        elif (source := artifact.output_session) is not None:
            variable = re.sub(r"\[(\d+)\]", r"_item_\1", artifact.place)
            if variable != artifact.place:
                source.execute(f"{variable} = {artifact.place}")
            transfer_object(_at(source, variable), _at(session, name), Contract(trust=True), name)
        else:
            session.inject(name, own_copy(artifact.value) if self._is_inline else artifact.value)

    def _collect(self, name: str, answer: Answer) -> None:
        session, kind = self.agent.session, self.stage.outputs[name]
        target, alone = _at(self.output_session, name), len(self.stage.outputs) == 1
        given = Contract(kind, from_json=self.goal.from_json)
        tries = [partial(transfer_object, _at(session, name), target, Contract(kind), name)]
        if answer.stop_reason == "answered":
            tries *= self._last_cell_ok  # a cell that failed leaves its variables half made
            if alone and kind is str:
                tries.append(partial(self.output_session.inject, name, answer.text))
            if not tries:
                raise UsageError("the last cell failed, and words alone are no result.")
        elif alone and self.goal.has_value:
            place = int(self._variable_is_meant(name, answer.value))
            tries.insert(
                place, partial(transfer_object, _at(session, p.ANSWER), target, given, name)
            )
        errors: list[UsageError] = []
        for each in tries:
            try:
                each()
            except UsageError as error:
                errors.append(error)
            else:
                return
        raise next((x for x in reversed(errors) if isinstance(x, WrongType)), errors[0])

    def _variable_is_meant(self, name: str, said: str | None) -> bool:
        """Text that was given to `finish` may be the result, or a remark such as "done"."""
        kind = self.stage.outputs[name]
        if said is None or self.goal.from_json:
            return False
        if _CLOSING_REMARK.fullmatch(said):
            return True
        try:
            conforming(kind, said)
            transfer_object(
                _at(self.agent.session, name), _at(self.output_session, name), Contract(kind), name
            )
        except (TypeError, UsageError):
            return False
        held, earlier = _text_of(_look(self.output_session, name)), self._offered.get(name)
        if held is not None and (held == said or (type(earlier) is str and held == earlier)):
            return False
        raise UsageError(
            f"finish() was given some text, and the variable {name} holds something else. Put the "
            f"result in {name}, and end with finish({name})."
        )

    def _retrieve(self, name: str) -> Any:
        value = self.output_session.retrieve(name, trust=self.stage.trust)
        return own_copy(value) if self._is_inline else value


def drop_variables(session: Session, names: Iterable[str]) -> None:
    session.execute("\n".join(f"try: del {name}\nexcept NameError: pass" for name in names))


def _look(session: Session, name: str) -> p.RefValue:
    return client_of(session).look(
        "value", Address(client_of(session), ("name", name, session.name), "")
    )


def _text_of(found: p.RefValue) -> str | None:
    return found.value if found.kind == "scalar" and isinstance(found.value, str) else None


def _at(session: Session, name: str) -> End:
    return End(renewed_client(session), p.VariableRef(session.name, name, own=True))
