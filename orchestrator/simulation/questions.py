"""Puts an interview's question to characters, outside their conversations and the run's record."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from townsim import protocol as p
from townsim.agents import prompts
from townsim.agents.compaction import History, as_text, tokens_in
from townsim.agents.conversation import Conversation
from townsim.agents.human import HumanModel
from townsim.agents.interfaces import Decision
from townsim.agents.loop import AgentLoop
from townsim.agents.models.base import Message, Model, Reply, Request, Usage
from townsim.agents.models.budget import Budget, BudgetTracker
from townsim.agents.models.recording import CallRecorder
from townsim.agents.parsing import fenced, parse_json, prose_of
from townsim.errors import (
    BudgetSpent,
    ContextOverflow,
    ModelError,
    ModelUnavailable,
    UsageError,
    WorldError,
)
from townsim.kernel.describe.tools import json_schema
from townsim.orchestrator.simulation.config import ModelAssignment, ModelChoice
from townsim.orchestrator.simulation.ticks.participants import Participants, check_name
from townsim.runtime.client import check_type
from townsim.runtime.event_loop import all_of, block_on
from townsim.state.arguments import TypeCheck, type_text
from townsim.state.codec.encoding import valid_text
from townsim.storage.activity import observations_and_cells

MEMORIES = 10
"""The least number of memories that an interview recalls."""
PAST_TICKS = 5
"""How far back a rule-based character's record stands in for a conversation."""
ANSWER_TYPES: dict[str, Any] = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "list": list[str],
}
"""The types that a command or a file can ask for by name."""
_ATTEMPTS = 2

_FRAME = (
    "You are a character in a world, and are being interviewed. Answer as that character, from "
    "what you have seen and done. Write no code: nothing that you say now changes the world."
)


@dataclass(frozen=True, kw_only=True)
class InterviewAnswer:
    """One character's answer in an interview."""

    agent: str
    tick: int
    value: Any = None
    """The answer, of the type that was asked for. None if there is an `error`."""
    text: str = ""
    """The model's last reply, without its reasoning."""
    error: str | None = None
    stand_in: bool = False
    """Whether a model speaks for a character that rules or a human played."""
    usage: Usage = Usage()


class Question:
    """An interview's question, with the type that its answer must have."""

    def __init__(self, text: str, returns: Any) -> None:
        if not isinstance(text, str) or not text.strip():
            raise UsageError("an interview needs a question, as text.")
        check_type("returns", returns)
        self.text, self.check = valid_text(text), TypeCheck(returns)
        self.schema: dict[str, Any] | None = None
        self.ending = "Answer in plain words."
        if returns is not str:
            if returns is None or (value := json_schema(self.check)) is None:
                raise UsageError(
                    f"a model cannot answer with a {type_text(returns)}. Ask for plain data."
                )
            self.schema = {
                "type": "object",
                "properties": {"value": value},
                "required": ["value"],
                "additionalProperties": False,
            }
            shape = json.dumps(value, ensure_ascii=False)
            self.ending = (
                f'Answer with one JSON object, {{"value": ...}}, whose value fits: {shape}'
            )

    def read(self, reply: Reply) -> Any:
        """The answer in a reply. Raises a TypeError that says why, if there is none."""
        text = valid_text(prose_of(reply))
        if not text:
            raise TypeError("it was empty")
        if self.schema is None:
            return text
        data = parse_json(reply).data
        if data is not None:
            return self.check(data["value"] if data.keys() == {"value"} else data)
        with suppress(ValueError, RecursionError):  # a bare value, where no schema is enforced
            return self.check(json.loads(text))
        with suppress(TypeError):
            return self.check(text)
        raise TypeError('it was not a JSON object with a "value"')


class Outcome(NamedTuple):
    """What came of putting one question to one character."""

    question: Question
    answer: InterviewAnswer
    failure: Exception | None
    """What kept the model from replying. Replies that do not fit are no failure."""


class _Interviewee(NamedTuple):
    """A character to be asked, with the model that answers for it and the history that it has."""

    conversation: Conversation
    model: Model
    history: History
    stand_in: bool


class _Interview(AgentLoop):
    """The agent loop for one character's answer. It runs no cell, and changes no conversation."""

    def __init__(
        self, interviewee: _Interviewee, question: Question, tick: int, recorder: CallRecorder
    ) -> None:
        super().__init__(interviewee.conversation)
        self.interviewee, self.question, self.tick = interviewee, question, tick
        self.recorder = recorder
        self._history = interviewee.history
        self._system = Message("system", _FRAME)
        self._exchange: History = ()
        self._usage = Usage()
        self._value: Any = None
        self._text = self._why_unusable = ""

    async def outcome(self, prompt_context: p.PromptContext | WorldError) -> Outcome:
        failure = problem = None
        try:
            if isinstance(prompt_context, WorldError):
                raise prompt_context
            self._begin(prompt_context)
            await self.run(_ATTEMPTS, self._decide)
            if self.goes_on:
                problem = f"its answer could not be used: {self._why_unusable}."
        except (ModelError, BudgetSpent, WorldError) as error:
            # Raising it would lose the answers that are paid for.
            failure, problem = error, str(error)
        answer = InterviewAnswer(
            agent=self.name,
            tick=self.tick,
            value=self._value,
            text=self._text,
            error=problem,
            stand_in=self.interviewee.stand_in,
            usage=self._usage,
        )
        return Outcome(self.question, answer, failure)

    def _begin(self, prompt_context: p.PromptContext) -> None:
        conversation, question = self.conversation, self.question
        count = max(MEMORIES, conversation.config.memory.recalled)
        recalled = conversation.memories.recall(
            question.text, self.tick, count, also=prompt_context.memories
        )
        memories = "\n".join(f"- {memory}" for memory in recalled)
        asked = prompts.paragraphs(
            conversation.state.returned,
            prompts.with_actions(conversation.state.pending, ""),
            f"Tick {self.tick} is over.\n{prompt_context.observation}".rstrip(),
            memories and f"You remember:\n{memories}",
            f"The interviewer asks: {question.text}",
            question.ending,
        )
        self._system = Message("system", prompts.paragraphs(_FRAME, prompt_context.instructions))
        self._exchange = (Message("user", valid_text(asked)),)

    async def _decide(self) -> Decision:
        reply, problem = await self._ask(), ""
        self._text = valid_text(prose_of(reply))
        try:
            self._value = self.question.read(reply)
        except TypeError as error:
            self._why_unusable = str(error)
            problem = f"That answer could not be used: {error}. {self.question.ending}"
        said = Message("assistant", self._text[:500] or "(nothing)")
        return Decision(reply=reply, said=said, text=self._text, problem=problem)

    def _reject(self, decision: Decision, advice: str) -> None:
        self._exchange += (decision.said, Message("user", decision.problem))

    async def _ask(self) -> Reply:
        """Ask the model, with as much of the latest history as leaves room for the question."""
        room = self.conversation.prompt_limit - tokens_in((self._system, *self._exchange))
        while True:
            self._history = _latest(self._history, room)
            request = Request(
                messages=(self._system, *self._history, *self._exchange),
                schema=self.question.schema,
                agent=self.name,
                purpose="interview",
            )
            try:
                reply = await self.recorder.ask((0, self.name, 0), self.interviewee.model, request)
            except ContextOverflow:
                if not self._history:
                    raise
                room = tokens_in(self._history) / 2
            else:
                self._usage += reply.usage
                return reply


def _latest(history: History, room: float) -> History:
    """The whole exchanges at the end of `history` that fit in `room` tokens."""
    cut, size = len(history), 0
    for index in reversed(range(len(history))):
        size += tokens_in(history[index : index + 1])
        if size > room:
            break
        if index == 0 or history[index - 1].role == "assistant":
            cut = index
    return history[cut:]


def _recent_histories(participants: Participants, tick: int) -> dict[str, History]:
    """Each character's recent observations and cells, in the form of a conversation."""
    rows = observations_and_cells(participants.conversations.file.query, max(tick - PAST_TICKS, 0))
    seen: dict[str, str] = {}
    histories: dict[str, History] = defaultdict(tuple)
    for author, at, kind, text, error in rows:
        if kind == "Observe":
            seen[author] = prompts.observation(at, p.PromptContext(observation=text), ())
        elif author in seen:
            did = fenced(text, "python") + (f"\n(That failed: {error})" if error else "")
            histories[author] += (Message("user", seen.pop(author)), Message("assistant", did))
    return histories


def _interviewees(
    participants: Participants, tick: int, names: list[str], model: ModelChoice
) -> dict[str, _Interviewee]:
    players = participants.players(retired_too=True)
    by_session, assignment = participants.for_players(players), ModelAssignment(model)
    assignment.check(players, participants.assignment.models)
    by_name = {player.session: player for player in players}
    models, stand_ins = {}, set()
    for name in names:
        check_name(name, by_session)
        own = by_session[name].model
        if own is None or isinstance(own, HumanModel):
            stand_ins.add(name)
        given = assignment.model_for(by_name[name], participants.character(name))
        models[name] = given or (own.model if isinstance(own, HumanModel) else own)
    if without_model := [name for name, chosen in models.items() if chosen is None]:
        who = (
            f"{without_model[0]} has"
            if len(without_model) == 1
            else f"{without_model[0]} and {len(without_model) - 1:,} more have"
        )
        raise UsageError(
            f"{who} no language model, and rules cannot answer a question. "
            "Give a model to speak for them."
        )
    histories = _recent_histories(participants, tick) if stand_ins else {}
    return {
        name: _Interviewee(
            by_session[name].conversation,
            chosen,
            as_text(by_session[name].conversation.history) or histories.get(name, ()),
            stand_in=name in stand_ins,
        )
        for name, chosen in models.items()
        if chosen is not None
    }


def put_question(
    participants: Participants,
    tick: int,
    question: Question,
    agent: str | Sequence[str] | None,
    model: ModelChoice,
    budget: Budget | None,
) -> dict[str, InterviewAnswer]:
    """Ask the characters at once. A failure is reported in that character's answer."""
    names = None if agent is None else list(agent) if isinstance(agent, list | tuple) else [agent]
    if names is None:
        names = [player.session for player in participants.players()]
    recorder = CallRecorder(BudgetTracker(budget or Budget()), None)
    asked = [(name, question) for name in names]
    outcomes = put_questions(participants, tick, asked, model, recorder)  # type: ignore[arg-type]
    for outcome in outcomes if not recorder.tracker.spent.calls else ():
        if isinstance(outcome.failure, ModelUnavailable | BudgetSpent):
            raise outcome.failure
    return {outcome.answer.agent: outcome.answer for outcome in outcomes}


def played_by_models(participants: Participants) -> list[p.Player]:
    """The characters that a language model plays, without the retired."""
    players = participants.players()
    by_session = participants.for_players(players)
    models = ((player, by_session[player.session].model) for player in players)
    return [one for one, model in models if model is not None and not isinstance(model, HumanModel)]


def put_questions(
    participants: Participants,
    tick: int,
    asked: Sequence[tuple[str, Question]],
    model: ModelChoice,
    recorder: CallRecorder,
    on_outcome: Callable[[Outcome], object] = lambda outcome: None,
) -> list[Outcome]:
    """Ask each question of its character, all at once. No question knows of another."""
    names = [name for name, _ in asked]
    interviewees = _interviewees(participants, tick, names, model)
    contexts: dict[str, p.PromptContext | WorldError] = {}
    for name in interviewees:
        try:
            contexts[name] = participants.prompt_context(name, "code", tick)
        except WorldError as error:
            contexts[name] = error

    async def ask(name: str, question: Question) -> Outcome:
        interview = _Interview(interviewees[name], question, tick, recorder)
        outcome = await interview.outcome(contexts[name])
        on_outcome(outcome)
        return outcome

    outcomes: list[Outcome] = block_on(all_of([ask(*each) for each in dict.fromkeys(asked)]))
    return outcomes
