"""One character's turn in a tick: what it observes, the cells that it sends, and its rest."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from townsim import protocol as p
from townsim.agents import prompts
from townsim.agents.conversation import Conversation
from townsim.agents.helpers import HostHelpers
from townsim.agents.human import HumanConversation, HumanModel
from townsim.agents.interfaces import Decision, Words
from townsim.agents.loop import AgentLoop
from townsim.agents.menu import BadChoice, Menu
from townsim.agents.models.base import Model, Reply, Request, Usage, name_of
from townsim.agents.models.recording import CallKey, CallRecorder
from townsim.agents.parsing import fenced
from townsim.errors import ModelError, ModelUnavailable
from townsim.orchestrator.simulation.events import (
    CallEnded,
    CallStarted,
    EventStream,
    describe_error,
)
from townsim.orchestrator.simulation.ticks.lost_turns import LostTurns
from townsim.runtime.results import CellResult
from townsim.storage.journal import JournalRecord
from townsim.storage.model_calls import PERSON

_HABIT_OUTPUT = 500
_PENDING_KEPT = 3
KEEPS_TURN = "tool_calls"
"""The finish reason of a human's reply after which the turn stays open, even if the cell acts."""


@dataclass
class Participant:
    """A character's agent. Without a model, the character follows its routine."""

    name: str
    model: Model | None
    conversation: Conversation


class Observed(NamedTuple):
    """What a character has observed, and has to decide on."""

    prompt_context: p.PromptContext
    entry: int | None
    """The number of the journal entry that holds the observation."""


class Decided(msgspec.Struct):
    """The outcome of asking a model, before the turn has accepted it."""

    conversation: Conversation
    """A copy of the conversation, with the request and the reply added."""
    decision: Decision | ModelError


class TickCalls:
    """The model calls of one tick, numbered so that each is found again if the tick is resumed."""

    def __init__(
        self,
        recorder: CallRecorder,
        tick: int,
        usages: list[Usage],
        events: EventStream,
        lost_turns: LostTurns,
    ) -> None:
        """The usage of each reply is added to `usages`, in whichever tick it comes."""
        self.recorder = recorder
        self.tick = tick
        self.usages = usages
        self.events = events
        self.lost_turns = lost_turns
        self.made: Counter[str] = Counter()
        recorder.begin(tick)

    def of_earlier_tick(self, tick: int, agent: str, made: int) -> "TickCalls":
        """The calls of a turn that began in `tick`, and made so many before its present step."""
        recorder = CallRecorder(self.recorder.tracker, self.recorder.conversations)
        calls = TickCalls(recorder, tick, self.usages, self.events, self.lost_turns)
        calls.made[agent] = made
        return calls

    def _next(self, participant: Participant) -> CallKey:
        name = participant.name
        number = self.made[name] = self.made.get(name, 0) + 1
        return self.tick, name, number

    async def ask(
        self, participant: Participant, request: Request, number: int | None = None
    ) -> Reply:
        """Make the participant's next call, or the one with this number."""
        assert participant.model is not None
        key = self._next(participant) if number is None else (self.tick, participant.name, number)
        events = self.events
        if events.wants(CallStarted):
            events.publish(CallStarted(*key, name_of(participant.model), request.purpose))
        try:
            reply = await self.recorder.ask(key, participant.model, request)
        except BaseException as error:
            events.publish(CallEnded(*key, Usage(), describe_error(error)))
            raise
        self.usages.append(reply.usage)
        if events.wants(CallEnded):
            events.publish(CallEnded(*key, reply.usage, None))
        return reply

    def typed(
        self, participant: Participant, request: Request, read: Callable[[], str | Reply]
    ) -> tuple[Reply, bool]:
        assert participant.model is not None
        return self.recorder.typed(self._next(participant), participant.model, request, read)

    def transcript(self, participant: Participant) -> list[str]:
        return self.recorder.transcript((self.tick, participant.name, self.made[participant.name]))


class Turn(AgentLoop):
    """The agent loop for one character in one round of a tick.

    In each step, the schedule calls `observation`, `see`, `decide` and `accept` (if `needs_model`),
    `cell`, and `add_result` (if a cell ran).
    """

    scheduled = True
    words: Words = "pass"

    def __init__(
        self,
        participant: Participant,
        calls: TickCalls,
        tick: int,
        problem: Callable[[str, str], None],
        *,
        sealed: bool,
    ) -> None:
        super().__init__(participant.conversation)
        self.name = participant.name  # the rule-based share one conversation, which has no name
        self.participant = participant
        self.calls = calls
        self.tick = tick
        self.problem = problem
        self.sealed = sealed
        self.sealed_code: list[str] = []
        self.stepped_down = False
        self.is_first = True
        """Whether the character has had no turn in an earlier round of this tick."""
        self._prompt_context = p.PromptContext()
        self._observation_entry: int | None = None
        self._resting = False
        self._decision: Decision | None = None
        self._failure = ""

    @property
    def needs_model(self) -> bool:
        return self.goes_on and self.participant.model is not None and not self._resting

    @property
    def has_replied(self) -> bool:
        """Whether the model answered in the latest step."""
        return self._decision is not None and not isinstance(self.participant.model, HumanModel)

    @property
    def observed(self) -> Observed:
        return Observed(self._prompt_context, self._observation_entry)

    @observed.setter
    def observed(self, observed: Observed) -> None:
        self._prompt_context, self._observation_entry = observed

    def observation(self) -> p.Observe:
        assert self.participant.model is not None
        state, model = self.conversation.state, name_of(self.participant.model)
        if self._observation_entry is None and (state.retry or state.stepped_down):
            self.conversation.retry_code(self.tick, model)
        if state.code_stats.bad and self._reason_to_step_down():
            self.conversation.step_down(self.tick, model)
            self.stepped_down = True
        if (
            self._observation_entry is None
            and state.rest is not None
            and self.tick > state.rest.until
        ):
            self._wake("your time is up")
        since = (
            state.rest.looked
            if state.rest is not None and self._observation_entry is None
            else None
        )
        return p.Observe(
            self.name, self.conversation.interface, self._observation_entry is not None, since
        )

    def see(self, record: JournalRecord) -> None:
        prompt_context, rest = record.outcome.value, self.conversation.state.rest
        if not isinstance(prompt_context, p.PromptContext):
            self.goes_on, self.conversation.state.rest = False, None
            message, model = getattr(record.outcome.failure, "message", ""), self.participant.model
            has_model = model is not None and not isinstance(model, HumanModel)
            self.calls.lost_turns.lost(message, has_model=has_model)
            self.problem(self.name, message)
            return
        self.calls.lost_turns.observed()
        self._prompt_context, self._resting = prompt_context, prompt_context.resting
        if prompt_context.resting and rest is not None:
            rest.looked = record.number
            self.calls.lost_turns.model_played()  # the rest is its model's choice
        elif self._observation_entry is None and self.participant.model is not None:
            self._observation_entry = record.number
            self._wake(prompt_context.wakes_because)
            if not self.is_first:  # it forgets between ticks, not between rounds
                prompt_context = msgspec.structs.replace(prompt_context, forgets=False)
            self.conversation.observe(self.tick, prompt_context)
            if prompt_context.memories and "memory" in prompt_context.helpers:
                self.conversation.memories.form(prompt_context.memories)

    def _wake(self, reason: str) -> None:
        rest, self.conversation.state.rest, self._resting = (
            self.conversation.state.rest,
            None,
            False,
        )
        if rest is not None:
            wording = self.conversation.state.wording
            self.conversation.tell(prompts.waking(rest.since, reason, rest.printed, wording))

    def _ask(self, request: Request) -> Awaitable[Reply]:
        return self.calls.ask(self.participant, request)

    def helpers(self) -> HostHelpers:
        return HostHelpers(
            self.conversation, self._ask, lambda: self.calls.transcript(self.participant), self.tick
        )

    async def decide_and_accept(self) -> None:
        """Take `decide` and `accept` as one, with no copy of the conversation."""
        self._count((await self._decide_in(self.conversation)).decision)

    async def decide(self) -> Decided:
        """Ask the model, in a copy of the conversation: the original may be saved meanwhile."""
        conversation = self.conversation.copy()
        if conversation.memories.unreflected():
            conversation.memories = deepcopy(
                conversation.memories, {id(conversation.config.memory): conversation.config.memory}
            )
            conversation.memories.unsaved = []
        return await self._decide_in(conversation)

    async def _decide_in(self, conversation: Conversation) -> Decided:
        try:
            return Decided(
                conversation,
                await conversation.decide(self._ask, self._prompt_context, self.tick, self.words),
            )
        except ModelUnavailable:
            raise
        except ModelError as error:
            return Decided(conversation, error)

    def accept(self, decided: Decided) -> None:
        """Count a step, and adopt the conversation and the decision that `decide` gave."""
        self.conversation.history, self.conversation.state = (
            decided.conversation.history,
            decided.conversation.state,
        )
        self.conversation.system = decided.conversation.system
        self.conversation.pending_images = decided.conversation.pending_images
        if decided.conversation.memories is not self.conversation.memories:
            for reflection in decided.conversation.memories.unsaved:
                self.conversation.memories.add(reflection)
        self._count(decided.decision)

    def _count(self, decision: Decision | ModelError) -> None:
        self.steps += 1
        if isinstance(decision, ModelError):
            self._decision, self._failure = None, str(decision)
            self.calls.lost_turns.lost(decision, has_model=True)
        else:
            self.calls.lost_turns.model_played()
            self._decision = decision

    def catch_up(
        self, calls: TickCalls, tick: int, problem: Callable[[str, str], None], *, sealed: bool
    ) -> None:
        """Move the turn on to the tick in which its reply has come."""
        if self._decision is not None:
            self.conversation.tell(
                f"The world went on while you thought. Your reply came in tick {tick}."
            )
        self.calls, self.tick, self.problem, self.sealed = calls, tick, problem, sealed

    def cell(self) -> p.Cell | None:
        """The cell to run in this step, if any: the habit or the model's decision."""
        state, decision = self.conversation.state, self._decision
        if self._resting:
            self.goes_on = False
            if state.rest is None or not state.rest.has_habit:
                return None
            return p.Cell(
                self.name,
                p.HABIT_CELL,
                scheduled=True,
                sealed=self.sealed,
                of_agent=True,
                habit=True,
            )
        if decision is None:
            self.problem(self.name, self._failure)
            self.goes_on = False
            state.pending = state.pending[-_PENDING_KEPT:]  # or they pile up
            self.conversation.pending_images = ()
            return None
        return self.cell_for(decision)

    def _reject(self, decision: Decision, advice: str) -> None:
        self.problem(self.name, decision.problem or advice)
        super()._reject(decision, advice)

    def add_result(self, result: CellResult) -> None:
        if self.sealed and (result.ok or result.segments > 1):
            self.sealed_code.append(result.code)
        if self._resting:
            self._after_habit(result)
        elif self.participant.model is not None:
            super().add_result(result)
            rest = self.conversation.state.rest
            if rest is not None:
                rest.looked = self._observation_entry or 0
            has_more = not result.ok or (bool(result.output.strip()) and rest is None)
            self.goes_on = has_more and not result.finished

    def _after_habit(self, result: CellResult) -> None:
        self.conversation.absorb(result, self.tick)
        rest = self.conversation.state.rest
        assert rest is not None
        rest.printed = result.output.strip()[-_HABIT_OUTPUT:] or rest.printed
        if result.error is not None:
            self._wake("your habit failed")
            self.conversation.tell(f"Error:\n{fenced(result.error)}")
            self.goes_on = True
        elif result.finished:
            rest.until = self.tick

    def revealed(self, result: CellResult) -> None:
        """Take in the result of the sealed actions, now that they have been applied."""
        rest = self.conversation.state.rest
        if self.participant.model is not None and (not self._resting or not result.ok):
            self.conversation.tell(prompts.report(result, wording=self.conversation.state.wording))
        if rest is not None and not result.ok:
            rest.until = self.tick


class HumanTurn(Turn):
    """The turn of a character that a human plays. Only a cell that acts counts as a step.

    A program in the human's place gives a `Reply`, which may call an action in place of code.
    """

    conversation: HumanConversation

    def __init__(
        self,
        participant: Participant,
        calls: TickCalls,
        tick: int,
        problem: Callable[[str, str], None],
        *,
        sealed: bool,
    ) -> None:
        def tell_too(name: str, message: str) -> None:
            problem(name, message)
            self.human_input.tell(f"Your turn in tick {tick} was lost. {message}")

        super().__init__(participant, calls, tick, tell_too, sealed=sealed)
        assert isinstance(participant.model, HumanModel)
        self.human, self.human_input = participant.model, participant.model.human_input
        self._moves = 0
        self._keeps_turn = False

    @property
    def needs_model(self) -> bool:
        return False

    def observation(self) -> p.Observe:
        if self.conversation.state.rest is not None and not self.conversation.state.rest.by_human:
            self.conversation.state.rest = None
        return msgspec.structs.replace(super().observation(), interface=PERSON)

    def _ask(self, request: Request) -> Awaitable[Reply]:
        """Make a call for `llm_query`, with the model that the character would have had."""
        if self.human.model is None:
            return self.human.complete(request)
        return self.calls.ask(replace(self.participant, model=self.human.model), request)

    def cell(self) -> p.Cell | None:
        """Read the human's cell. The models have replied by now, so its result comes at once."""
        prompt_context = self._prompt_context
        if self._resting:
            self.human_input.tell(f"Tick {self.tick}: you rest.")
            return super().cell()
        request = replace(self.conversation.request(prompt_context), purpose=PERSON)
        reply, on_record = self.calls.typed(
            self.participant, request, lambda: self.human_input.read(prompt_context)
        )
        code, targets = reply.text, dict[str, int]()
        try:
            # Looked up again, since a name may stand for another entity in a fork.
            for call in reply.tool_calls:
                code = Menu(prompt_context).called(call.name, json.loads(call.arguments), targets)
        except BadChoice as error:
            self.human_input.tell(f"{code} is on record, and cannot be done here. {error}")
            return None
        if on_record:
            self.human_input.repeat(prompt_context, code)
        self._decision = msgspec.structs.replace(self.conversation.take(code), targets=targets)
        self._keeps_turn = reply.finish_reason == KEEPS_TURN
        self.goes_on = bool(code)
        return super().cell() if code else None

    def add_result(self, result: CellResult) -> None:
        habit, chose = self._resting, result._moves > self._moves
        self._moves = max(self._moves, result._moves)
        if not habit or (result.ok and (result.changes or result.output.strip())):
            self.human_input.show(result, sealed=chose)
        super().add_result(result)
        if habit:
            return
        acted = chose or bool(result._effects.changes)
        self.steps += acted
        if self.conversation.state.rest is not None:
            self.human_input.tell(
                f"You rest until tick {self.conversation.state.rest.until + 1} at the latest."
            )
        elif (self._keeps_turn or not acted) and not result.finished:
            self.goes_on = True
        if self.sealed and not self._moves:
            self.sealed_code.clear()  # it has only looked, so there is nothing to reveal

    def revealed(self, result: CellResult) -> None:
        self.human_input.show(result)
        self.conversation.note(prompts.report(result, wording=self.conversation.state.wording))
        if self.conversation.state.rest is not None and not result.ok:
            self.conversation.state.rest.until = self.tick


def turn_class(participant: Participant) -> type[Turn]:
    return HumanTurn if isinstance(participant.model, HumanModel) else Turn
