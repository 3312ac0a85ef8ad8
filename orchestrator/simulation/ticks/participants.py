"""The agents of a simulation: a model and a conversation for each character."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from townsim import protocol as p
from townsim.agents.conversation import AgentConfig, Conversation
from townsim.agents.human import HumanConversation, HumanInput, HumanModel, NoHumanInput
from townsim.agents.models.base import Model, Request, check_model, name_of
from townsim.agents.models.prices import Pricing
from townsim.agents.models.recording import load_conversation
from townsim.agents.models.reply_cap import ReplyCapModel
from townsim.errors import UsageError, WorldError
from townsim.orchestrator.simulation.config import ModelAssignment
from townsim.orchestrator.simulation.forecast import (
    RECENT_TICKS,
    UNSEEN,
    Forecast,
    Profile,
    forecast,
)
from townsim.orchestrator.simulation.ticks.director import DIRECTOR, directors_config
from townsim.orchestrator.simulation.ticks.turn import Participant
from townsim.runtime.client import KernelClient, value_of
from townsim.runtime.ref import Address
from townsim.state.permissions.rights import WORLD
from townsim.state.world import Character
from townsim.storage.model_calls import Conversations
from townsim.util import close_matches

_MOST_TURNS = 20_000
"""How many recorded turns an estimate reads, at most, beyond those of two ticks."""

log = logging.getLogger("townsim.simulation")


def check_name(name: str, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        near = close_matches(str(name), known, n=3, cutoff=0.4) or list(known)[:3]
        raise UsageError(f"there is no character named {name!r}. Try: {', '.join(near)}.")


class Participants:
    """The agents of one simulation, each made when it is first needed."""

    def __init__(
        self,
        client: KernelClient,
        assignment: ModelAssignment,
        conversations: Conversations,
        config: AgentConfig,
    ) -> None:
        self.client = client
        self.assignment = assignment
        self._raised_caps = 0
        self.conversations = conversations
        self.config = config
        self._by_session: dict[str, Participant] = {}
        self._rule_based: dict[str, Participant] = {}
        self._no_conversation = Conversation("", config)
        self._as_of = 0
        self._named = self._models_recorded = -1
        self.human: str | None = None
        """The session of the character that a human plays."""
        self._human_input: HumanInput = NoHumanInput()
        self.has_lost_human = False
        """Whether the human's character had left the world when the latest tick began."""
        recorded = conversations.file.settings().get("models") or {}
        self._lost_world_model = recorded.get(WORLD.name) and WORLD.name not in assignment.models

    def hand_over(self, session: str | None, human_input: HumanInput, entry: int) -> None:
        """Let a human play this character, or none. `entry` ends the last whole tick."""
        self.human, self._human_input = session, human_input
        self.conversations.file.set(person=session)
        self.rewind(entry)

    def rewind(self, entry: int) -> None:
        """Go back to the conversations as they were recorded at this entry."""
        self._by_session, self._rule_based, self._as_of = {}, {}, entry
        self._models_recorded = -1

    def has_rounds(self) -> bool:
        return self.find([]).has_rounds

    def find(self, only: list[str | int] | None, *, name_newcomers: bool = False) -> p.Players:
        """The characters with these sessions or numbers, or all."""
        return value_of(self.client.ask(p.ListCharacters(only, name_newcomers)), p.Players)

    def players(self, *, retired_too: bool = False) -> list[p.Player]:
        players = self.find(None)
        return players.everyone + players.retired if retired_too else players.everyone

    def check_models(self, recorded: Mapping[str, object]) -> None:
        """Refuse a misspelt name among the models. Newcomers get their sessions' names too."""
        players = self.find([*self.assignment.models], name_newcomers=True)
        try:
            self.assignment.check(players.everyone + players.retired, recorded)
        except UsageError:  # listing a large world takes long
            self.assignment.check(self.players(retired_too=True), recorded)

    def world(self) -> Participant | None:
        """What answers the prompts of `World.step()`. None if no model is named `world`."""
        if self._lost_world_model:
            self._lost_world_model = False
            log.warning(
                "This run had a model named world, and the models that replace the recorded ones "
                "include none. step() goes on without one."
            )
        model = self.assignment.models.get(WORLD.name)
        if model is None:
            return None
        return Participant(WORLD.name, model, Conversation(WORLD.name, self.config))

    def for_players(self, players: list[p.Player]) -> dict[str, Participant]:
        """The participant for each player, by session. New ones load their conversations."""
        participants = {x.session: self._by_session.get(x.session) or self._new(x) for x in players}
        self._record_models()
        return participants

    def _new(self, player: p.Player) -> Participant:
        name, model = player.session, self._model_for(player)
        conversation = Conversation(name, self.config)
        if name == self.human:
            model = HumanModel(self._human_input, model)
            conversation = HumanConversation(name, self.config, self._human_input)
        if model is not None:
            load_conversation(self.conversations, conversation, self._as_of)
        participant = self._by_session[name] = Participant(name, model, conversation)
        return participant

    def _model_for(self, player: p.Player) -> Model | None:
        return self.assignment.model_for(player, lambda: self.character(player.session)())

    def _record_models(self) -> None:
        if self._models_recorded != len(self.assignment.models):
            self._models_recorded = len(self.assignment.models)
            self.conversations.file.set(**self.assignment.record(), person=self.human)

    def for_round(self, players: p.Players) -> dict[str, Participant]:
        """The participants of a round. The rule-based get no conversation of their own."""
        if self.assignment.is_by_function and players.named != self._named:
            for player in self.players():  # or a resume without the function would lack some
                self._model_for(player)
            self._named = players.named
        participants, known = {}, self._rule_based
        for player in players.everyone:
            name = player.session
            found = known.get(name) or self._by_session.get(name)
            if found is None and name != self.human and self._model_for(player) is None:
                found = known[name] = Participant(name, None, self._no_conversation)
            participants[name] = found or self._new(player)
        self._record_models()
        human = self.human
        self.has_lost_human = not (
            human is None or human in participants or self.find([human]).everyone
        )
        return participants

    def free(self, gone: list[str]) -> None:
        """As a tick begins, free these conversations. One that is needed is loaded again."""
        for name in gone:
            self._rule_based.pop(name, None)
            if self._by_session.pop(name, None) is not None:
                self._as_of = self.client.last_number
                self.conversations.forget(name)

    def record_raised_caps(self) -> None:
        """Store that a model was found to reason, so that a resume begins with its larger cap."""
        models = self.assignment.models.values()
        raised = sum(isinstance(model, ReplyCapModel) and model.is_raised for model in models)
        if raised != self._raised_caps:
            self._raised_caps = raised
            self.conversations.file.set(**self.assignment.record())

    def character(self, name: str) -> Callable[[], Any]:
        """A function that gives a Ref to the character, at the cost of a query to the kernel."""
        return Address(self.client, ("name", "me", name), "me").get

    def prompt_context(self, name: str, interface: str, tick: int) -> p.PromptContext:
        """What a character would be shown in `tick`, as the world is now. Nothing is recorded."""
        outcome = self.client.ask(p.Describe(name, interface, tick))
        if not isinstance(outcome.value, p.PromptContext):
            raise WorldError(outcome.failure and outcome.failure.message)
        return outcome.value

    def director(self, model: Model | None = None) -> Participant:
        models = self.assignment.models
        if model is not None:
            check_model(model)
            models[DIRECTOR] = model
            self.conversations.file.set(**self.assignment.record())
        model = models.get(DIRECTOR) or models.get(Character.__name__)
        if model is None:
            raise UsageError(
                f"the director needs a model. Give one to direct(), or name it {DIRECTOR} among "
                "the models."
            )
        if DIRECTOR not in self._by_session:
            conversation = Conversation(DIRECTOR, directors_config(self.config))
            load_conversation(self.conversations, conversation, self._as_of)
            self._by_session[DIRECTOR] = Participant(DIRECTOR, model, conversation)
        self._by_session[DIRECTOR].model = model
        return self._by_session[DIRECTOR]

    def prompt(self, name: str, tick: int) -> Request:
        return self._next(name, tick)[0]

    def _next(self, name: str, tick: int) -> tuple[Request, p.PromptContext]:
        participants = self.for_players(self.players())
        check_name(name, participants)
        conversation = participants[name].conversation.copy()
        prompt_context = self.prompt_context(name, conversation.interface, tick)
        conversation.observe(tick, prompt_context)
        return conversation.request(prompt_context), prompt_context

    def estimate(
        self, tick: int, ticks: int, looks: int, pricing: Callable[[Model], Pricing | None]
    ) -> Forecast:
        """The usage to expect of `ticks` ticks from `tick` on, in `looks` of which a director acts.

        Each model is judged by its latest calls, or else by one character's next prompt.
        """
        groups: dict[int, list[Participant]] = {}
        for name, each in self.for_players(self.players()).items():
            if each.model is not None and name != self.human:
                groups.setdefault(id(each.model), []).append(each)
        played = [(group, self._profile(group, tick)) for group in groups.values()]
        if looks:
            played.append(([self.director()], replace(UNSEEN, calls_per_tick=looks / ticks)))
        if (world := self.world()) is not None:
            played.append(([world], replace(UNSEEN, observation=0, kept=0)))
        agents = sum(len(group) for group, _ in played)
        first = max(1, tick - max(2, min(RECENT_TICKS, _MOST_TURNS // max(1, agents))))
        recent = self.conversations.call_sizes(first, tick - 1) if played else []
        parts = []
        for group, profile in played:
            names, model = {each.name for each in group}, group[0].model
            assert model is not None
            theirs = [call for call in recent if call.agent in names]
            own = [call for call in theirs if call.model == name_of(model)]
            # If another model played them at first, this one has been seen for fewer ticks.
            seen = tick - (first if len(own) == len(theirs) or not own else own[0].tick)
            context = self.config.context
            parts.append(forecast(profile, names, ticks, context, pricing(model), own, seen))
        return Forecast.sum(parts)

    def _profile(self, group: list[Participant], tick: int) -> Profile:
        for participant in group[:3]:
            with suppress(WorldError):
                request, prompt_context = self._next(participant.name, tick)
                return Profile.of(request, forgets=prompt_context.forgets, span=prompt_context.span)
        return UNSEEN
