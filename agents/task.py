"""One task of an `Agent`: its goal, its run of the agent loop, and the state between tasks."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec

from townsim import protocol as p
from townsim.agents import prompts, spans
from townsim.agents.approval import (
    ApprovalRequest,
    Approvals,
    Verdict,
    bound_arguments,
    call_text,
    refusal,
)
from townsim.agents.conversation import AgentConfig, Conversation
from townsim.agents.events import (
    Answer,
    CellRan,
    CellStarted,
    Event,
    OutputArrived,
    ReasoningArrived,
    Replied,
    Stopped,
    StopReason,
    TextArrived,
    ToolCalled,
    ToolReturned,
)
from townsim.agents.helpers import HostHelpers
from townsim.agents.interfaces import Decision
from townsim.agents.interruptions import EarlierCalls, cell_notice, cut_short, stage_notice
from townsim.agents.loop import AgentLoop
from townsim.agents.models.base import Model, Reply, Request, Usage
from townsim.agents.models.budget import BudgetTracker
from townsim.agents.models.recording import (
    CallRecorder,
    ReplyCache,
    load_conversation,
    request_digest,
    save_conversation,
)
from townsim.agents.parsing import fenced
from townsim.errors import BudgetSpent, ModelError, UsageError, WrongType
from townsim.kernel.cells.tracebacks import sentence
from townsim.kernel.describe.names import value_classes
from townsim.kernel.describe.tools import json_schema
from townsim.protocol.images import Image
from townsim.runtime.bridges import Arguments, EditedCall, tool_name
from townsim.runtime.client import check_trust, check_type, client_of, renewed_client, value_of
from townsim.runtime.event_loop import Blocking, directly, to_its_end
from townsim.runtime.ref import Address
from townsim.runtime.results import result_of, waits
from townsim.runtime.session import Session
from townsim.state.arguments import TypeCheck, type_text
from townsim.state.codec.encoding import valid_text
from townsim.state.contracts import conforming
from townsim.storage.approvals import HeldCell, held_cell, hold, segments_of
from townsim.storage.journal import JournalRecord
from townsim.storage.model_calls import ASIDES, PastCell
from townsim.util import check_count

log = logging.getLogger("townsim.agents")

FINISHED_WITH = "the value given to finish()"

MAX_UNUSABLE = 3
"""Replies in a row that hold nothing to run, before the agent gives up."""


class Goal:
    """What a task must end with. This base class accepts any ending, and takes no value."""

    type_text = ""
    """The type of the value that the agent must finish with, if any."""
    classes: tuple[type, ...] = ()
    """The classes that code needs in order to make the value."""

    @property
    def ending(self) -> str:
        return (
            self.type_text and f"End with finish(value), where value is of type {self.type_text}."
        )

    @property
    def takes_words(self) -> bool:
        return self.type_text in ("", "str")

    def schema(self) -> dict[str, Any] | None:
        """The value's JSON schema, for a model without code. None if only code can make it."""
        return json_schema(TypeCheck(str))

    def prepare(self, session: Session) -> None:
        for cls in self.classes:
            session.inject(cls.__name__, cls)

    def take(self, session: Session, *, from_json: bool) -> Any:
        """The value that the agent finished with. A UsageError sends the agent back to work."""


class Returned(Goal):
    """A goal whose value is copied to the host."""

    def __init__(self, kind: Any, trust: bool) -> None:
        check_type("returns", kind)
        check_trust(trust)
        self.kind = kind
        self.trust = trust
        self.type_text = "" if kind is None else type_text(kind)
        self.classes = tuple(value_classes(kind))

    def schema(self) -> dict[str, Any] | None:
        return super().schema() if self.kind is None else json_schema(TypeCheck(self.kind))

    def take(self, session: Session, *, from_json: bool) -> Any:
        address = Address(client_of(session), ("name", p.ANSWER, session.name), FINISHED_WITH)
        value = client_of(session).retrieve(address, None, trust=self.trust)
        try:
            return value if self.kind is None else conforming(self.kind, value, from_json=from_json)
        except TypeError as error:
            raise WrongType(f"{FINISHED_WITH} {error}.") from None


class ParentContext(NamedTuple):
    """What a task inherits from the task or pipeline that started it."""

    trackers: tuple[BudgetTracker, ...] = ()
    """The budgets above the agent's own."""
    parent: "TaskRun | None" = None
    cache: ReplyCache | None = None
    calls: EarlierCalls | None = None


_NO_PARENT = ParentContext()
_waiting_for_us: ContextVar[tuple["AgentState", ...]] = ContextVar(
    "townsim_waiting_agents", default=()
)


class AgentState:
    """What an agent keeps between tasks. It lasts as long as the session, in a run file too."""

    def __init__(
        self, session: Session, config: AgentConfig, recorder: CallRecorder, approvals: Approvals
    ) -> None:
        self.approvals = approvals
        self.held: HeldCell | None = None
        """The cell that waits for an approval, also if a cancelled or killed task left it."""
        self.session = session
        self.recorder = recorder
        self.config = config
        self.task_run: TaskRun | None = None
        self.reserved = False
        """Whether a pipeline stage has given the agent inputs, and has yet to take its outputs."""
        self.after_reset: Callable[[], None] = lambda: None
        self.calls = 0
        self._resets = client_of(session).resets_of(session)
        self._conversation = conversation = Conversation(session.name, config)
        if (stored := recorder.conversations) is not None:
            load_conversation(stored, conversation, client_of(session).last_number)
            self.calls = stored.count_calls(session.name)
            if not (conversation.history or conversation.state.task):
                conversation.state.calls = self.calls
            conversation.tell(*map(cell_notice, stored.unreported_cells(session.name)))
            self.held = held_cell(stored.file, session.name)

    def hold(self, held: HeldCell | None) -> None:
        if held != self.held and (stored := self.recorder.conversations) is not None:
            hold(stored.file, self.session.name, held)
        self.held = held

    def conversation(self) -> Conversation:
        """The agent's conversation, which starts afresh after a reset of its session."""
        resets = renewed_client(self.session).resets_of(self.session)
        if resets != self._resets:
            self._resets = resets
            self._conversation = Conversation(self.session.name, self.config)
            self._conversation.state.calls = self.calls
            self.after_reset()
        return self._conversation

    def refuse_cycle(self) -> None:
        if self in (chain := _waiting_for_us.get()):
            circle = " → ".join(x.session.name for x in (*chain[chain.index(self) :], self))
            raise UsageError(f"agents cannot wait for each other in a cycle: {circle}.")

    async def wait_until_idle(self) -> None:
        """Wait until the agent has no task."""
        while self.task_run is not None or self.reserved:
            self.refuse_cycle()
            await asyncio.sleep(0.01)

    def save(self) -> None:
        client, stored = client_of(self.session), self.recorder.conversations
        was_reset = self._resets != client.resets_of(self.session)
        if stored is not None and client.is_open(self.session) and not was_reset:
            save_conversation(stored, self._conversation, client.last_number)
            stored.file.commit()


class TaskRun(AgentLoop):
    """The agent loop for one task of one agent."""

    def __init__(
        self,
        agent_state: AgentState,
        model: Model,
        text: str,
        goal: Goal,
        max_steps: int,
        parent_context: ParentContext = _NO_PARENT,
        images: tuple[Image, ...] = (),
    ) -> None:
        if not isinstance(text, str) or not text.strip():
            raise UsageError("a task is some text that says what to do.")
        check_count("max_steps", max_steps)
        super().__init__(agent_state.conversation())
        self.agent_state = agent_state
        self.client = client_of(agent_state.session)
        self.model = model
        self.goal = goal
        self.images = images
        self.max_steps = max_steps
        self.parent_context = parent_context
        self.usage = Usage()
        self.threaded = False
        self.last_cell_ok: bool | None = None
        self.last_error = ""
        """Why the latest cell failed, if it did."""
        self.text = prompts.paragraphs(text, goal.ending)
        self.identity = self.text
        """What must be the same for a later task to be this one again."""
        self._unusable_in_a_row = 0
        self._calls_held = 0
        self._ending: tuple[StopReason, Any, str] = (
            "max_steps",
            None,
            f"{self.name} did not finish in {max_steps} steps.",
        )
        self._blocking: Blocking = directly
        self._emit: Callable[[Event], None] | None = None
        self._details = False
        self._has_reasoned = False
        """Whether this step's reasoning has been reported."""
        self._tool_calls = itertools.count(1)
        self.words = "answer" if goal.takes_words else "nothing"
        self.stepped_down = False
        """Whether `auto` stepped down the agent, or one that it led, in this task."""
        interface = self.conversation.config.interface
        if interface in ("tools", "choice") and goal.schema() is None:
            raise UsageError(
                f"the {interface} interface cannot make a value of type {goal.type_text}."
            )

    @property
    def _writes_code(self) -> bool:
        return self.conversation.interface in ("code", "stateless")

    async def do(
        self, *, threaded: bool, emit: Callable[[Event], None] | None = None, details: bool = False
    ) -> Answer:
        """Do the task. With `threaded`, a slow cell does not hold up the user's event loop."""
        parent = self.parent_context.parent
        self._emit = parent._emit if parent else emit
        self._details = parent._details if parent else details and emit is not None
        with spans.task_span(self.name, self.model) as span:
            spans.note_task(span, self.text)
            answer = await self._do(threaded)
            spans.note_answer(span, answer)
        if parent is None:
            self._report(Stopped, answer=answer)
        return answer

    async def _do(self, threaded: bool) -> Answer:
        agent_state, state = self.agent_state, self.conversation.state
        if agent_state.task_run is not None:
            agent_state.refuse_cycle()
            raise UsageError(f"{self.name} is in the middle of another task.")
        # Always the same thread, because an inline cell can go on only where it began.
        thread = ThreadPoolExecutor(1)
        if threaded:
            on_output = self._report_output if self._details else None
            self._blocking = partial(to_its_end, thread, on_output=on_output)
        agent_state.task_run, self.threaded = self, threaded
        outer = _waiting_for_us.set((*_waiting_for_us.get(), agent_state))
        try:
            agent_state.recorder.begin(None)
            self.conversation.step_up()  # what went wrong in one task says little of the next
            if self._writes_code:
                await self._blocking(self.goal.prepare, agent_state.session)
            held = agent_state.held if self.resumes else None
            state.task = self.text
            self.conversation.task_images = self.images
            if held is None:
                await self._give_up_held_cell()
                self.conversation.tell(self.text)
                self.conversation.pending_images += self.images
            else:
                self.steps += 1
                await self._go_on_with(held)
            await self.run(self.max_steps, self._decide, self._run_cell)
            reason, value, text = self._ending
        except (ModelError, BudgetSpent) as error:
            reason = "budget" if isinstance(error, BudgetSpent) else "model_error"
            value, text = None, str(error)
        except BaseException:
            await self._abandon_cell()
            raise
        finally:
            _waiting_for_us.reset(outer)
            agent_state.task_run = None
            thread.shutdown(wait=False)
            # A task that the model never saw must not be done along with the next.
            state.pending = tuple(each for each in state.pending if each != self.text)
            unseen = (x for x in self.conversation.pending_images if x not in self.images)
            self.conversation.pending_images = tuple(unseen)
            agent_state.save()
        return Answer(
            stop_reason=reason,
            value=value,
            text=text,
            steps=self.steps,
            usage=self.usage,
            stepped_down=self.stepped_down,
        )

    @property
    def resumes(self) -> bool:
        """Whether this same task left a cell waiting for an approval, and goes on from there."""
        held = self.agent_state.held
        # A reset of the session clears the conversation's task.
        if held is None or held.task != self.identity or self.conversation.state.task != self.text:
            return False
        waits = (x.outcome.value for x in self.client.waiting_cells)
        return not held.number or any(getattr(x, "cell", 0) == held.number for x in waits)

    async def _give_up_held_cell(self) -> None:
        if (held := self.agent_state.held) is not None:
            if held.number:
                await self._abandon_cell()
            elif self.conversation.history:
                self.conversation.tell("Your last code was not run, as nobody approved it.")
            self.agent_state.hold(None)

    async def _go_on_with(self, held: HeldCell) -> None:
        stored, state = self.agent_state.recorder.conversations, self.conversation.state
        if (calls := self.parent_context.calls) is not None:
            calls.carry_on()
        if not held.number or stored is None:
            return await self._begin_cell(held.cell, "")
        notice = cell_notice(PastCell(held.cell.source, [], has_ended=False))
        head = notice[: notice.rindex("```")]
        state.pending = tuple(text for text in state.pending if not text.startswith(head))
        blocking = self._blocking
        # In a thread other than the one that reopened it, an inline kernel must be rebuilt, and
        # then has copies of the objects that were injected since.
        if self.client.backend == "inline":
            self._blocking = directly
        try:
            await self._finish_cell(held.cell, segments_of(stored.file, held.number), "")
        finally:
            self._blocking = blocking

    async def _abandon_cell(self) -> None:
        """End a cell that called out as the task was cancelled, or it would wait for ever."""
        for waiting in self.client.waiting_cells:
            if getattr(waiting.entry, "session", "") == self.name and not self.client.closed:
                await self._blocking(self.client.abandon, waiting)

    def _end(self, reason: StopReason, value: Any, text: str) -> None:
        self.goes_on, self._ending = False, (reason, value, text)

    def _advice_on_words(self) -> str:
        return f"Words alone cannot end this task. {self.goal.ending}"

    def _end_with_words(self, decision: Decision) -> None:
        self._end("answered", decision.text if self.goal.type_text else None, decision.text)

    def _reject(self, decision: Decision, advice: str) -> None:
        super()._reject(decision, advice)
        self._unusable_in_a_row += 1
        if self._unusable_in_a_row == MAX_UNUSABLE:
            self._end("unusable_replies", None, decision.problem or decision.text)

    async def _prompt_context(self, interface: str) -> p.PromptContext:
        query = p.Describe(self.name, interface)
        return value_of(await self._blocking(self.client.ask, query), p.PromptContext)

    async def _decide(self) -> Decision:
        conversation = self.conversation
        renewed_client(self.agent_state.session)  # raises if the session has ended
        self.agent_state.save()
        # A menu is no use for a task that only code can do.
        reason = self._reason_to_step_down()
        if (
            reason
            and self.goal.schema() is not None
            and (await self._prompt_context("choice")).offers
        ):
            self._step_down(reason)
        prompt_context = await self._prompt_context(conversation.interface)
        answer = None if self._writes_code else self.goal.schema()
        _, _, cache, calls = self.parent_context
        if cache is not None and calls is not None and calls.has_unreported(self.name):
            # A cached reply leads to those calls again. A new one must be written knowing them.
            request = conversation.request(prompt_context, answer)
            if cache.lookup(request_digest(self.model, request)) is None:
                conversation.tell(stage_notice(calls.report(self.name)))
        self._has_reasoned = False
        decision = await conversation.decide(self._call, prompt_context, 0, self.words, answer)
        reply = decision.reply
        if self._details and decision.reasoning and not self._has_reasoned:
            self._report_reasoning(decision.reasoning)
        self._report(
            Replied,
            text=reply.text,
            reasoning=decision.reasoning,
            usage=reply.usage,
            problem=decision.problem,
            tool_calls=reply.tool_calls,
        )
        return decision

    def _step_down(self, reason: str) -> None:
        log.warning(
            "%s stepped down from code to choice for the rest of its task, as %s. "
            'interface="code" prevents that.',
            self.name,
            reason,
        )
        self.conversation.state.stepped_down = True
        for task_run in self._with_parents():
            task_run.stepped_down = True

    def _with_parents(self) -> Iterator["TaskRun"]:
        task_run: TaskRun | None = self
        while task_run is not None:
            yield task_run
            task_run = task_run.parent_context.parent

    async def _call(self, request: Request) -> Reply:
        if self._emit is not None and request.purpose not in ASIDES:
            request = replace(
                request,
                on_text=lambda text: self._report(TextArrived, text=text),
                on_reasoning=self._report_reasoning if self._details else None,
            )
        self.agent_state.calls += 1
        key, cache = (0, self.name, self.agent_state.calls), self.parent_context.cache
        reply = await self.agent_state.recorder.ask(
            key, self.model, request, self.parent_context.trackers, cache
        )
        for task_run in self._with_parents():
            task_run.usage += reply.usage
        return reply

    async def _query(self, request: Request) -> Reply:
        """Make a call for `llm_query`. A spent budget is an error that the cell can handle."""
        try:
            return await self._call(request)
        except (ModelError, BudgetSpent) as error:
            raise ModelError(str(error)) from None

    def _transcript(self) -> list[str]:
        last = (0, self.name, self.agent_state.calls)
        return self.agent_state.recorder.transcript(last, after=self.conversation.state.calls)

    async def _run_cell(self, cell: p.Cell, decision: Decision) -> None:
        await self._begin_cell(cell, decision.text)

    def _approvals(self) -> list[Approvals]:
        """A leader's rules bind the agents that it leads, or it could have them do the thing."""
        return [task_run.agent_state.approvals for task_run in self._with_parents()]

    async def _verdict(
        self, approvals: Approvals, request: ApprovalRequest, held: HeldCell
    ) -> Verdict:
        calls = self.parent_context.calls
        question = (self.name, request.code, request.tool, dict(request.arguments))
        verdict: Verdict | None = calls.recall_verdict(question) if calls else None
        if verdict is None:
            if self.parent_context.parent is None:  # a leader's cell does not outlive a restart
                self.agent_state.hold(held)
            if self._emit is not None:
                self._emit(request)
            verdict = await approvals.ask(request)
            if calls is not None:
                calls.keep_verdict(question, verdict)
        return verdict

    async def _approved(self, cell: p.Cell) -> p.Cell | None:
        """The cell as a person would have it run, if it needs their approval."""
        approvals = next((each for each in self._approvals() if each.of_cells), None)
        if approvals is None:
            return cell
        request = ApprovalRequest(agent=self.name, step=self.steps, code=cell.source)
        verdict = await self._verdict(approvals, request, HeldCell(self.identity, cell))
        if isinstance(verdict, str):
            self.conversation.tell(sentence(refusal("your code, so it was not run", verdict)))
            return None
        if verdict is True or verdict["code"] == cell.source:
            return cell
        edited = valid_text(verdict["code"])
        self.conversation.tell(f"A person edited your code, and this was run:\n{fenced(edited)}")
        return msgspec.structs.replace(cell, source=edited)

    async def _gate(
        self,
        held: HeldCell,
        call: p.Call,
        function: Callable[..., Any] | None,
        unpack: Callable[[], Arguments],
    ) -> p.Result | EditedCall | None:
        approvals = next((each for each in self._approvals() if each.covers(call)), None)
        if approvals is None:
            return None
        try:
            bound = bound_arguments(function, *unpack())
        except (TypeError, UsageError) as error:
            return p.Result(error=type(error).__name__, message=str(error))
        request = ApprovalRequest(
            agent=self.name,
            step=self.steps,
            code=held.cell.source,
            tool=tool_name(call),
            arguments=MappingProxyType(dict(bound.arguments)),
        )
        self._calls_held += 1
        try:
            verdict = await self._verdict(approvals, request, held)
        finally:
            self._calls_held -= 1
            if not self._calls_held:
                self.agent_state.hold(None)
        if isinstance(verdict, str):
            message = refusal(f"{call.text}, so the call was not made", verdict)
            return p.Result(error="PermissionError", message=message)
        if verdict is True:
            return None
        bound.arguments.update(verdict)
        text = valid_text(f"{call_text(request.edit(**verdict)):.500}")
        self.conversation.tell(f"A person edited your call {call.text}. It was made as {text}.")
        return EditedCall((bound.args, bound.kwargs), text)

    async def _begin_cell(self, cell: p.Cell, words: str) -> None:
        self._unusable_in_a_row = 0
        is_gated = any(each.of_cells or each.names for each in self._approvals())
        if is_gated:  # a restart must find the reply that the cell came from
            self.agent_state.save()
        approved = await self._approved(cell)
        self.agent_state.hold(None)
        if approved is None:
            self.last_cell_ok = False
        else:
            await self._finish_cell(approved, [], words)

    async def _finish_cell(self, cell: p.Cell, segments: list[JournalRecord], words: str) -> None:
        """Run a cell on from these segments, and end the task if it gave `finish` a fit value."""
        helpers = HostHelpers(self.conversation, self._query, self._transcript, self.tick)
        calls, observer = self.parent_context.calls, self._report_call if self._details else None
        if self._details:
            self._report(CellStarted, code=cell.source)
        try:
            if not segments:
                await self._blocking(self.client.begin, segments, cell)
            gate = partial(self._gate, HeldCell(self.identity, cell, segments[0].number))
            result = await self.client.finish(
                segments, self._blocking, helpers, calls, gate, observer
            )
        except BaseException as error:
            if segments or not isinstance(error, Exception):
                self._tell_of_stop(cell, segments)
            raise
        self.agent_state.hold(None)
        self.add_result(result)
        if result.figures and (cache := self.parent_context.cache) is not None:
            cache.record_figures(self.name, result.figures)
        self.last_cell_ok, self.last_error = result.ok, result.error or ""
        self._report(CellRan, result=result)
        if not result.finished:
            return
        take = partial(self.goal.take, self.agent_state.session, from_json=not self._writes_code)
        try:
            value = await self._blocking(take)
        except UsageError as error:
            self.conversation.tell(f"Your task is not over: {error}")
        else:
            self._end("finished", value, value if isinstance(value, str) else words)

    def _tell_of_stop(self, cell: p.Cell, segments: list[JournalRecord]) -> None:
        """Have the next task's prompt say what became of a cell whose task was stopped."""
        if not segments:
            self.conversation.tell(cell_notice(PastCell(cell.source, [], has_ended=False)))
        elif waits(segments[-1]) or len(segments) > 1:
            self.conversation.tell(cell_notice(cut_short(segments)))
        if segments and not waits(segments[-1]):
            self.add_result(result_of(segments))

    def _report_reasoning(self, text: str) -> None:
        self._has_reasoned = True
        self._report(ReasoningArrived, text=text)

    def _report_output(self, text: str) -> None:
        self._report(OutputArrived, text=text)

    def _report_call(self, tool: str, text: str) -> Callable[[str, str], None]:
        report = partial(self._report, number=next(self._tool_calls), tool=tool)
        report(ToolCalled, text=text)
        return lambda result, error: report(ToolReturned, result=result, error=error)

    def _report(self, kind: Callable[..., Event], **details: Any) -> None:
        if self._emit is not None:
            self._emit(kind(agent=self.name, step=self.steps, **details))
