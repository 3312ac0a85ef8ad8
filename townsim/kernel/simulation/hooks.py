"""Calls a world's hooks, at the points of a tick that a simulation asks for."""

import math
import numbers
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from itertools import chain
from typing import Any

from townsim.errors import UsageError, WorldError
from townsim.kernel.cells.helpers import helpers_of
from townsim.kernel.cells.tracebacks import hook_failure
from townsim.kernel.describe.names import Describer
from townsim.kernel.describe.tools import AvailableActions, function_specs
from townsim.kernel.executor import Executor, Work
from townsim.kernel.sessions import SessionState, SessionTable
from townsim.kernel.simulation.game_master import GameMaster, stepping
from townsim.kernel.simulation.large_setup import leaving_parts
from townsim.kernel.simulation.remembering import forming_memories
from townsim.kernel.simulation.resting import reason_to_wake
from townsim.kernel.simulation.roster import Roster
from townsim.kernel.simulation.routines import Routines, has_own_observation, observing
from townsim.kernel.simulation.scenes import SceneBuilder
from townsim.protocol import (
    ListCharacters,
    Outcome,
    Players,
    PromptContext,
    SelectActors,
    TickMetrics,
)
from townsim.protocol.types import HOOK_TIME_FACTOR
from townsim.state.codec.encoding import is_numpy_number, valid_text
from townsim.state.permissions.rights import WORLD, Rights
from townsim.state.prompt import Prompt
from townsim.state.records import is_entity, record_of
from townsim.state.schema import schema_of
from townsim.state.transaction import Transaction
from townsim.state.world import SETTINGS, Character, World, has_retired
from townsim.util import signature_of

MAX_TEXT = 100_000
"""Characters that `observe()`, `instructions()` or `routine()` may return."""
_ROUTINE_LOOKS = "a routine returns the code or the function that acts, and itself"
"""Completes "… may only read", for an author who called an action instead of returning it."""
_is_prompt = partial(type.__instancecheck__, Prompt)


class WorldHooks:
    """The handlers of a simulation's entries: setup, and the phases of each tick."""

    def __init__(self, executor: Executor, sessions: SessionTable, routines: Routines) -> None:
        self.routines = routines
        self.executor = executor
        self.store = executor.store
        self.sessions = sessions
        self.roster = Roster(executor.store, sessions)
        self.scenes = SceneBuilder(self.roster.census)
        self.describer = Describer(executor.store, sessions)
        self.game_master = GameMaster(executor, self._step)
        self._running = ""

    @property
    def world(self) -> World:
        if not isinstance(self.store.world, World):  # as after a setup that could not be redone
            raise UsageError("this runtime has no World.")
        return self.store.world

    def as_world(self, what: str, work: Work) -> Outcome:
        self._running = what
        self.executor.reseed(WORLD.name, what.rpartition(".")[2])
        seconds = self.executor.limits.time * HOOK_TIME_FACTOR
        outcome = self.executor.attempt(
            WORLD, work, lambda error: hook_failure(error, self._running), seconds
        )
        if outcome.failure is not None and outcome.failure.stopped:
            outcome.failure.message = f"{self._running}: {outcome.failure.message}"
        return outcome

    def _call(self, entity: Any, hook: str) -> Any:
        self._running = f"{type(entity).__name__}.{hook}()"
        return getattr(entity, hook)()

    def _forget_moves(self) -> None:
        for session in self.sessions.used():
            session.moves = []

    def begin_tick(self) -> Outcome:
        self._forget_moves()
        world = record_of(self.world)
        return self.as_world("tick", lambda txn: txn.assign(world, "tick", self.executor.tick + 1))

    def _step(self, before_commit: Callable[[], None]) -> Outcome:
        def work(txn: Transaction) -> None:
            stepping.set(self.game_master)
            self._call(self.world, "step")
            before_commit()

        return self.as_world("step", work)

    def _has_rounds(self) -> bool:
        parameter = signature_of(self.world.turn).parameters.get("round")
        # Under the rules of format 1, such a parameter only ever had its default.
        return parameter is not None and (
            self.store.format > 1 or parameter.default is parameter.empty
        )

    def _named_by_turn(self, round: int | None) -> list[int]:
        """The characters that `turn()` names. `round` is None for a world without rounds."""
        self._running = f"{type(self.world).__name__}.turn()"
        chosen = self.world.turn() if round is None else self.world.turn(round=round)
        if chosen is None:
            return [] if round else sorted(self.roster.living)
        numbers: dict[int, None] = {}
        for who in [chosen] if isinstance(chosen, Character) else chosen:
            record = record_of(who) if isinstance(who, Character) else None
            is_ours = record is not None and self.store.records.get(record.number) is record
            if not (
                record and is_ours and (record.number in self.roster.living or has_retired(who))
            ):
                raise WorldError(f"it must give characters of the world, not {who!r}")
            numbers[record.number] = None
        return list(numbers)

    def select_actors(self, entry: SelectActors) -> Outcome:
        roster, sessions = self.roster, self.sessions

        def work(txn: Transaction) -> Players:
            roster.update()
            roster.name_newcomers()
            with txn.looking("turn()"):
                has_rounds = self._has_rounds()
                round = entry.round if has_rounds else None
                named = self._named_by_turn(round) if entry.ask_turn else []
                simultaneous = bool(self.world.simultaneous)
            listed = roster.living.intersection([*named, *map(sessions.reserved.get, entry.also)])
            return Players(
                roster.players(listed, self.routines.batched),
                # The retired stay in the list, or a round of theirs alone would end the rounds.
                [sessions.names.get(number) or f"#{number}" for number in named],
                simultaneous,
                has_rounds=has_rounds,
                left=[] if entry.round else roster.take_leavers(),
                named=len(sessions.reserved) + len(sessions.departed),
            )

        if entry.round:
            self._forget_moves()
        return self.as_world(f"turn {entry.round}" if entry.round else "turn", work)

    def list_characters(self, query: ListCharacters) -> Outcome:
        roster, sessions = self.roster, self.sessions

        def work(txn: Transaction) -> Players:
            roster.update()
            groups = roster.living, roster.retired
            if query.only is None or query.name_newcomers:
                roster.name_newcomers()
            if query.only is not None:
                asked = (sessions.reserved.get(x) if isinstance(x, str) else x for x in query.only)
                known = {number for number in asked if number in sessions.names}
                groups = roster.living & known, roster.retired & known
            living, retired = (roster.players(group, self.routines.batched) for group in groups)
            return Players(living, [], False, retired, has_rounds=self._has_rounds())

        return self.as_world("turn", work)

    def prompt_context(
        self,
        session: SessionState,
        interface: str,
        *,
        observe: bool,
        resting_since: int | None = None,
        round: int = 0,
    ) -> Outcome:
        """What an agent needs in order to decide. It is all read with the session's rights."""
        me = session.rights.me

        def work(txn: Transaction) -> PromptContext:
            prompt_context = PromptContext()
            with txn.looking("an observation", recorded=True):
                if resting_since is not None:
                    self._running = f"{type(me).__name__}.spoken_to()"
                    with self.executor.dice.aside("wake"):  # the agent wrote the condition
                        because = reason_to_wake(session, resting_since, self.store.objects)
                    prompt_context.wakes_because = because
                    if not prompt_context.wakes_because:
                        return PromptContext(resting=True)
                if observe:
                    prompt_context.observation, prompt_context.memories = self._observe(me)
                if isinstance(me, Character):
                    prompt_context.instructions = _text(self._call(me, "instructions"))
                    forgets = type(me).forgets
                    prompt_context.span = forgets if type(forgets) is int and forgets > 1 else 0
                    prompt_context.forgets = bool(forgets) and not prompt_context.span
                prompt_context.prompt = self._prompt(me) if session.plays else {}
                self._running = "listing the actions"
                available = AvailableActions(self.describer, session, txn)
                prompt_context.helpers = helpers_of(self.store, session)
                if interface in ("choice", "tools", "person"):
                    prompt_context.offers = available.specs(
                        lasting=interface != "choice"
                    ) + function_specs(self.sessions, session)
                    prompt_context.watchable = _watchable(self.store.world)
                if interface not in ("choice", "tools"):
                    reference = self.describer.reference(session, available.classes)
                    prompt_context.reference = valid_text(reference)
                    prompt_context.access = self.sessions.enforcer.summary()
                    prompt_context.openings = available.conditional_lines()
            return prompt_context

        self.executor.reseed(session.name, observing(round))
        self._running = "describing the names"
        return self.executor.attempt(
            session.rights,
            work,
            lambda error: hook_failure(error, self._running),
            self.executor.limits.time * (HOOK_TIME_FACTOR if resting_since is None else 1),
        )

    def routine(self, rights: Rights, round: int) -> Outcome:
        """What a rule-based character observes, and the code or the function that it sends."""
        me, functions = rights.me, []

        def work(txn: Transaction) -> PromptContext:
            with txn.looking("an observation", recorded=True):
                observation = self._observe(me)[0] if has_own_observation(me) else None
                with txn.looking(_ROUTINE_LOOKS, recorded=True):
                    result = self._call(me, "routine")
                if callable(result):
                    functions.append((result, not self.store.objects.is_used))
                    label = self.routines.label(result)
                    return PromptContext(
                        observation=observation or "", routine=label, is_function=True
                    )
                code = _text(result, "text or a function")
                observation = self._observe(me)[0] if observation is None else observation
                return PromptContext(observation=observation, routine=code)

        self.executor.reseed(rights.name, observing(round))
        outcome = self.executor.attempt(
            rights,
            work,
            lambda error: hook_failure(error, self._running),
            self.executor.limits.time,
        )
        for function, is_plain in functions if outcome.failure is None else ():
            self.routines.hold(rights, function, is_plain=is_plain)
        return outcome

    def _observe(self, me: Any) -> tuple[str, list[tuple[int, str, float]]]:
        return forming_memories(self.executor.tick, lambda: _text(self._call(me, "observe")))

    def _prompt(self, me: Any) -> dict[str, str]:
        """The texts of the `Prompt` that the character holds, or else the world."""
        for holder in (me, self.store.world):
            values = () if holder is None else record_of(holder).values.values()
            for prompt in filter(_is_prompt, values):
                return {name: valid_text(text) for name, text in vars(prompt).items()}
        return {}

    def measure(self, *, ends_tick: bool = False) -> Outcome:
        def work(txn: Transaction) -> TickMetrics:
            self.roster.update()
            census = self.roster.census
            self._running = f"at the end of tick {self.executor.tick}"
            bound = (x for cls, x in census.by_class.items() if schema_of(cls).tick_laws)
            for record in census.records(chain.from_iterable(bound)):
                txn.check(record, schema_of(type(record.entity)).tick_laws)
            with txn.looking("a measurement"):
                return TickMetrics(
                    tick=self.executor.tick,
                    state_hash=self.store.state_hash(census),
                    agents=len(self.roster.living),
                    roots={
                        name: record_of(value).number
                        for name, value in (self.sessions.shared | {"world": self.world}).items()
                        if is_entity(value)
                    },
                    metrics=_metrics(self._call(self.world, "metrics")),
                    done=bool(self._call(self.world, "done")),
                    scene=self.scenes.build(self._call(self.world, "scene")),
                )

        outcome = self.as_world("survey", work)  # the word goes into the seed, so it cannot change
        if isinstance(outcome.value, TickMetrics):
            self.scenes.hand_over(outcome.value, ends_tick=ends_tick)
        return outcome

    def set_up(self, make: Callable[[Transaction], World], name: str, agents: int) -> Outcome:
        def work(txn: Transaction) -> None:
            if self.store.world is not None:
                raise UsageError("this runtime already has a World.")
            with leaving_parts(txn):
                make(txn).setup(agents)
            # Or a misspelt annotation would only make every cell fail.
            for cls in dict.fromkeys(type(record.entity) for record in txn.created):
                for action in (*schema_of(cls).actions.values(), *schema_of(cls).views.values()):
                    _ = action.hints

        return self.as_world(f"{name}.setup()", work)


def _text(value: Any, wanted: str = "text") -> str:
    if value is not None and not isinstance(value, str):
        raise WorldError(f"it must return {wanted}, not {type(value).__name__}")
    if len(value or "") > MAX_TEXT:
        raise WorldError(f"it returned more than {MAX_TEXT:,} characters")
    return valid_text(str(value or ""))


def _watchable(world: Any) -> list[str]:
    if world is None:
        return []
    values = record_of(world).values
    public = (name for name, field in schema_of(type(world)).fields.items() if not field.private)
    return [n for n in public if n not in SETTINGS and isinstance(values[n], str | bool | Enum)]


def _metrics(values: Any) -> dict[str, int | float]:
    if not isinstance(values, Mapping):
        raise WorldError(f"it must return a dict of numbers, not {type(values).__name__}")
    result: dict[str, int | float] = {}
    for name, value in values.items():
        value = value.item() if is_numpy_number(value) else math.nan if value is None else value
        if not isinstance(value, numbers.Number) or isinstance(value, complex):
            raise WorldError(f"{name!r} must be a number, not {type(value).__name__}")
        whole = isinstance(value, int) and abs(value) < 2**63
        result[valid_text(str(name))] = int(value) if whole else float(value)  # type: ignore[call-overload,arg-type]
    return result
