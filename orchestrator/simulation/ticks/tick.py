"""One tick: its hooks and interventions, and its rounds of turns in lockstep or in sequence.

A tick that was interrupted is played again from its beginning. `TickReplay` and `TickCalls` answer
what it had already done from the record, so that nothing is done or paid for twice.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from townsim import protocol as p
from townsim.agents.conversation import Conversation
from townsim.errors import UsageError, WorldError
from townsim.kernel.seeding import digest_between
from townsim.orchestrator.simulation.config import RunSettings
from townsim.orchestrator.simulation.events import (
    CellRan,
    EventStream,
    Problem,
    Retired,
    RoundStarted,
    SteppedDown,
    TickReport,
)
from townsim.orchestrator.simulation.fork import Exclusions
from townsim.orchestrator.simulation.ticks.director import Directing, DirectorsTurn
from townsim.orchestrator.simulation.ticks.game_master import WorldQueries
from townsim.orchestrator.simulation.ticks.overlap import Listener, OverlappingStep, can_overlap
from townsim.orchestrator.simulation.ticks.participants import Participants
from townsim.orchestrator.simulation.ticks.routine_turn import RoutineTurn, routine_labels
from townsim.orchestrator.simulation.ticks.turn import Participant, TickCalls, Turn, turn_class
from townsim.runtime.client import KernelClient
from townsim.runtime.event_loop import all_of, block_on, directly
from townsim.runtime.results import CellResult, asks_helper, result_of, waits
from townsim.state.permissions.rights import WORLD
from townsim.state.world import RETIRED
from townsim.storage.journal import JournalRecord

T = TypeVar("T")
_OBSERVED_TOGETHER = 2_000


def _key(entry: p.Entry) -> tuple[type, str]:
    return type(entry), p.author_of(entry)


def _belongs_to_the_tick(record: JournalRecord) -> bool:
    if isinstance(record.outcome.value, p.Prompts):
        return False
    if isinstance(record.entry, p.BeginTick | p.SelectActors | p.Step | p.EndTick):
        return record.outcome.failure is None  # a hook that failed is tried again
    return isinstance(record.entry, p.Observe | p.CallRoutines | p.Reveal) or getattr(
        record.entry, "scheduled", False
    )


class TickReplay:
    """The way by which a tick submits entries. Those that it has run before are not run again."""

    def __init__(self, client: KernelClient) -> None:
        self.client = client
        self._waiting: dict[tuple[type, str], deque[JournalRecord]] = defaultdict(deque)

    def reset(self, already_run: Iterable[JournalRecord] = ()) -> None:
        """Prepare for a tick, of which these entries are on record."""
        self._waiting.clear()
        for record in filter(_belongs_to_the_tick, already_run):
            self._waiting[_key(record.entry)].append(record)

    @property
    def is_empty(self) -> bool:
        return not any(self._waiting.values())

    def has_next(self, entry: p.Entry) -> bool:
        return bool(self._waiting and self._waiting.get(_key(entry)))

    def submit(
        self, entries: Sequence[p.AnyEntry], listener: Listener | None = None
    ) -> list[JournalRecord]:
        if entries and not self._waiting:
            return self.client.submit(entries, listener)
        known = [self._waiting[_key(e)].popleft() if self.has_next(e) else None for e in entries]
        fresh = [entry for entry, record in zip(entries, known, strict=True) if record is None]
        if listener is not None and len(fresh) < len(known):
            listener([record for record in known if record is not None])
        ran = iter(self.client.submit(fresh, listener) if fresh else ())
        return [record or next(ran) for record in known]


class Lockstep:
    """One tick of the lockstep schedule: all observe, all decide, and cells run in a seeded order.

    The other schedules are subclasses, which differ in `_take_turns`.
    """

    def __init__(self, replay: TickReplay, calls: TickCalls, settings: RunSettings) -> None:
        self.replay = replay
        self.client = replay.client
        self.calls = calls
        self.events = calls.events
        self.tick = calls.tick
        self.exclusions = Exclusions(settings.left_out, self.tick)
        self.seed = settings.seed
        self.max_steps = settings.max_steps
        self.max_rounds = settings.max_rounds
        self.round = 0
        self._players = p.Players([], [], simultaneous=False)
        self.participants: dict[str, Participant] = {}
        self._batched: set[str] = set()
        self.turns: dict[str, Turn] = {}
        """Each agent's latest turn."""
        self.retired: list[str] = []
        """The characters that have retired in this tick."""
        self._ended: set[str] = set()
        """The sessions that take no further step, because their characters have retired."""
        self.conversations: list[Conversation] = []
        """The conversations that have moved on."""
        self.cells: list[CellResult] = []
        self.problems: list[tuple[str, str]] = []
        # Not a method: turns hold it, and a cycle would keep a whole tick's results in memory.
        self.report_problem = partial(_report_problem, self.problems, self.events, self.tick)
        self._stepped_down: set[str] = set()
        self.output: list[str] = []

    def play(
        self,
        interventions: Sequence[str],
        directing: Directing | None,
        agents: Participants,
        after_turns: Callable[[], None],
    ) -> tuple[TickReport, JournalRecord]:
        """Play the tick. Returns its report, and the `EndTick` entry that ended it.

        `after_turns` may stop a tick of one round while nothing has yet followed from its turns.
        """
        self._agents = agents
        self._hook(p.BeginTick(), type(None))
        for code in interventions:
            self._intervene(code)
        directed = [] if directing is None else [self._direct(directing)]
        rounds = self._play_rounds(agents, after_turns)
        self._step_world(agents.world())
        [end] = self.replay.submit([p.EndTick()])
        self.output.append(end.outcome.output)
        metrics = hook_value(end, p.TickMetrics)
        self.conversations = [
            turn.conversation
            for turn in (*directed, *self.turns.values())
            if turn.participant.model is not None
        ]
        report = TickReport(
            tick=self.tick,
            state_hash=metrics.state_hash,
            metrics=metrics.metrics,
            agents=metrics.agents,
            scene=metrics.scene,
            cells=self.cells,
            problems=self.problems,
            stepped_down=[name for name in self.turns if name in self._stepped_down],
            rounds=rounds,
            retired=self.retired,
            output="".join(self.output),
        )
        return report, end

    def _play_rounds(self, agents: Participants, after_turns: Callable[[], None]) -> int:
        """Have those act whom `turn()` names, round after round. Returns the number of rounds."""
        while True:
            select = p.SelectActors(round=self.round, also=self._still_thinking())
            self._players = players = self._hook(select, p.Players)
            agents.free(players.left)
            absent, everyone = self.exclusions.agents, agents.for_round(players)
            self.participants = {n: each for n, each in everyone.items() if n not in absent}
            self._batched = {each.session for each in players.everyone if each.is_batched}
            named = [name for name in players.acting if name in self.participants]
            # Each name has its own draw, so one character more or less does not reorder the others.
            occasion = f"order {self.round}" if self.round else "order"
            order = sorted(named, key=digest_between((self.seed, self.tick), occasion))
            if players.acting and self.round == self.max_rounds:
                self.report_problem(WORLD.name, _too_many_rounds(players.acting, self.max_rounds))
                return self.round
            if players.has_rounds and players.acting:
                self.events.publish(RoundStarted(self.tick, self.round, order))
            # Round 0 is played even if it is empty, since late replies land in it.
            if players.acting or not self.round:
                first_cell = len(self.cells)
                self._take_turns([self.participants[n] for n in order], sealed=players.simultaneous)
                if not players.has_rounds:
                    after_turns()
                self._reveal(first_cell)
            if not (players.has_rounds and players.acting):
                return self.round if players.has_rounds else 1
            self.round += 1

    def _still_thinking(self) -> list[str]:
        """Those who may go on with an earlier turn in this round, though they are not named."""
        return []

    def _step_world(self, world: Participant | None) -> None:
        """Run `step()`. One that was interrupted had committed nothing, and begins again."""
        [record] = self._record([p.Step(has_model=world is not None)])
        queries = None
        while isinstance(record.outcome.value, p.Prompts):
            assert world is not None
            queries = queries or WorldQueries(world, self.calls)
            [record] = self._record([queries.answer(record.outcome.value)])
        if queries and record.outcome.failure:
            queries.discard_failures()
        self.output.append(record.outcome.output)
        hook_value(record, type(None))

    def _direct(self, directing: Directing) -> Turn:
        turn = DirectorsTurn(
            directing.participant, self.calls, self.tick, self.report_problem, sealed=False
        )
        turn.progress_report, self.turns[turn.name] = directing.progress_report, turn
        while self._goes_again(turn):
            self._step([turn])
        return self.turns.pop(turn.name)

    def _take_turns(self, participants: list[Participant], *, sealed: bool) -> None:
        """Take the turns of those who act in this tick, who are given in the seeded order."""
        acting = [each for each in participants if each.name not in self._ended]
        crowd = [] if sealed else self._batched_among(acting)
        if 2 * len(crowd) > len(acting):
            going = self._step_crowd(acting, crowd)
        else:
            going = [self._begin(participant, sealed=sealed) for participant in acting]
        while going:
            self._step(going)
            going = list(filter(self._goes_again, going))

    def _batched_among(self, participants: list[Participant]) -> list[str]:
        return [x.name for x in participants if x.model is None and x.name in self._batched]

    def _step_crowd(self, acting: list[Participant], crowd: list[str]) -> list[Turn]:
        """Take the first step where most give functions, which need no `Turn`.

        Returns the others' turns that go on.
        """
        labels = self._call_routines(crowd)
        self._batched.difference_update(crowd)  # the rest of them need an observation
        turns = {x.name: self._begin(x, sealed=False) for x in acting if x.name not in labels}
        self._step(
            [
                turns.get(name) or p.Cell(name, labels[name], scheduled=True, is_function=True)
                for name in [each.name for each in acting]
                if name in turns or labels[name]
            ]
        )
        return list(filter(self._goes_again, turns.values()))

    def _begin(self, participant: Participant, *, sealed: bool) -> Turn:
        kind = RoutineTurn if participant.model is None else turn_class(participant)
        turn = kind(participant, self.calls, self.tick, self.report_problem, sealed=sealed)
        if self.round:  # sealed moves are made in the order of `turns`
            earlier = self.turns.pop(participant.name, None)
            turn.is_first = earlier is None
        self.turns[participant.name] = turn
        return turn

    def _goes_again(self, turn: Turn) -> bool:
        return turn.has_next_step(self.max_steps) and turn.name not in self._ended

    def _hook(self, entry: p.AnyEntry, kind: type[T]) -> T:
        [record] = self.replay.submit([entry])
        self.output.append(record.outcome.output)
        return hook_value(record, kind)

    def _submit(self, entries: Sequence[p.Cell | p.Reveal | p.ResumeCell]) -> list[JournalRecord]:
        if self.exclusions.has_cells:
            entries = list(map(self.exclusions.applied_to, entries))
        return self._record(entries)

    def _record(self, entries: Sequence[p.AnyEntry]) -> list[JournalRecord]:
        """Submit entries that belong to the present round, and note whom they retire."""
        return self._noted(self._send_entries(entries))

    def _send_entries(
        self, entries: Sequence[p.AnyEntry], listener: Listener | None = None
    ) -> list[JournalRecord]:
        for entry in entries if self.round else ():
            if isinstance(entry, p.Cell | p.Reveal | p.Observe | p.CallRoutines):
                entry.round = self.round
        return self.replay.submit(entries, listener)

    def _noted(self, records: list[JournalRecord]) -> list[JournalRecord]:
        retired = {
            change.entity: record.outcome.effects.labels[change.entity]
            for record in records
            for change in record.outcome.effects.changes
            if change.field == RETIRED
        }
        if retired:
            self._note_retirements(retired)
        for record in records:
            if (failure := record.outcome.failure) and failure.kind == p.HAD_RETIRED:
                author = p.author_of(record.entry)
                if author not in self._ended:  # an attached process has retired it
                    self._end_turns(author)
        return records

    def _note_retirements(self, labels: dict[int, str]) -> None:
        """One who has no session yet may share its label with another's session."""
        sessions = {x.number: x.session for x in self._players.everyone}
        if others := labels.keys() - sessions.keys():
            sessions |= {x.number: x.session for x in self._agents.find([*others]).retired}
        for number, label in labels.items():
            self.retired.append(sessions.get(number, label))
            self.events.publish(Retired(self.tick, self.retired[-1]))
            if number in sessions:
                self._end_turns(sessions[number])

    def _end_turns(self, name: str) -> None:
        self._ended.add(name)

    def _run(self, cells: Sequence[p.Cell | p.Reveal]) -> list[CellResult]:
        """Run cells to their end. Those that call out go on together, in the same order."""
        return self._finish(cells, self._submit(cells), {})

    def _finish(
        self,
        cells: Sequence[p.Cell | p.Reveal],
        first_segments: list[JournalRecord],
        known: dict[int, CellResult],
    ) -> list[CellResult]:
        everyone = [[record] for record in first_segments]
        while waiting := [segments for segments in everyone if waits(segments[-1])]:
            alone = len(waiting) == 1
            answers = block_on(all_of([self._answer(s[-1], alone=alone) for s in waiting]))
            for segments, record in zip(waiting, self._record(answers), strict=True):
                segments.append(record)
        results = [known.get(segments[0].number) or result_of(segments) for segments in everyone]
        self.cells.extend(results)
        if self.events.wants(CellRan):
            for cell, result in zip(cells, results, strict=True):
                self.events.publish(CellRan(self.tick, result, getattr(cell, "sealed", False)))
        return results

    async def _answer(self, waiting: JournalRecord, *, alone: bool) -> p.ResumeCell:
        author = p.author_of(waiting.entry)
        turn, recorded = self.turns.get(author), p.ResumeCell(author, 0)
        if author in self._ended:
            assert isinstance(waiting.outcome.value, p.CallOut)
            return p.ResumeCell(author, waiting.outcome.value.cell, scheduled=True)
        # A helper is served even then, from the recorded replies, to keep the calls' numbers.
        if self.replay.has_next(recorded) and not asks_helper(waiting):
            return recorded
        serve = turn.helpers() if turn and turn.participant.model else None
        return await self.client.answer(waiting, directly, serve, alone=alone)

    def _intervene(self, code: str) -> None:
        cell = p.Cell(p.ORCHESTRATOR, code, scheduled=True)
        already_told = self.replay.has_next(cell)
        error = self._run([cell])[0].error
        if error is not None and not already_told:
            raise intervention_failed(f"the intervention at tick {self.tick}", error)

    def _observe(self, turns: list[Turn]) -> None:
        """Observe in groups, since what thousands of observations have read takes much memory."""
        for start in range(0, len(turns), _OBSERVED_TOGETHER):
            group = self._observers(turns[start : start + _OBSERVED_TOGETHER])
            observations = self._record([turn.observation() for turn in group])
            for turn, record in zip(group, observations, strict=True):
                self._see(turn, record)

    def _observers(self, turns: list[Turn]) -> list[Turn]:
        """Call the routines that need no observation. Returns the other turns."""
        labels = self._call_routines(self._batched_among([x.participant for x in turns]))
        for turn in turns if labels else ():
            if isinstance(turn, RoutineTurn) and turn.name in labels:
                turn.take_function(labels[turn.name])
        return [turn for turn in turns if turn.name not in labels]

    def _see(self, turn: Turn, record: JournalRecord) -> None:
        self.output.append(record.outcome.output)
        if turn.stepped_down and turn.name not in self._stepped_down:
            self._stepped_down.add(turn.name)
            self.events.publish(SteppedDown(self.tick, turn.name))
        turn.see(record)

    def _call_routines(self, names: list[str]) -> dict[str, str]:
        """The label of each one's function. One who is left out needs an observation."""
        labels: dict[str, str] = {}
        for start in range(0, len(names), _OBSERVED_TOGETHER):
            [record] = self._record([p.CallRoutines(names[start : start + _OBSERVED_TOGETHER])])
            assert isinstance(record.entry, p.CallRoutines)
            self.output.append(record.outcome.output)
            labels |= routine_labels(record.entry, record.outcome)
        if labels:
            self.calls.lost_turns.observed()
        return labels

    def _step(self, steps: Sequence[Turn | p.Cell]) -> None:
        """Take one step of each turn. A cell in a turn's place is run as it is."""
        turns = {step.name: step for step in steps if isinstance(step, Turn)}
        if can_overlap(self.client, listed := [*turns.values()]):
            results = self._overlap(steps, turns)
        else:
            self._observe(listed)
            if thinking := [turn for turn in listed if turn.needs_model]:
                block_on(_think(thinking))
            made = [(x.goes_on and x.cell()) if isinstance(x, Turn) else x for x in steps]
            results = self._run([cell for cell in made if cell])
        for result in results if turns else ():
            if result.author in turns:
                turns[result.author].add_result(result)

    def _overlap(self, steps: Sequence[Turn | p.Cell], turns: dict[str, Turn]) -> list[CellResult]:
        """Take an `OverlappingStep`. Returns the results that their turns have yet to be given."""
        listed, given = [*turns.values()], dict[int, CellResult]()
        last_group = (len(listed) - 1) // _OBSERVED_TOGETHER * _OBSERVED_TOGETHER
        self._observe(listed[:last_group])
        observations = [turn.observation() for turn in self._observers(listed[last_group:])]

        def submit(entries: list[Any], listener: Listener) -> list[JournalRecord]:
            if self.exclusions.has_cells and entries is not observations:
                entries = list(map(self.exclusions.applied_to, entries))
            return self._send_entries(entries, listener)

        def take(record: JournalRecord) -> None:
            turn = turns.get(p.author_of(record.entry))
            if turn and isinstance(record.entry, p.Observe):
                if record.outcome.failure:
                    self._noted([record])
                self._see(turn, record)
            elif turn and not waits(record):
                turn.add_result(given.setdefault(record.number, result_of([record])))

        step = OverlappingStep(self.client, submit, take)
        with self.calls.recorder.gathering():
            cells, records = block_on(step.run(steps, observations))
        return [
            x for x in self._finish(cells, self._noted(records), given) if x.number not in given
        ]

    def _reveal(self, first_cell: int) -> None:
        """Make the sealed moves of the round whose cells begin at this position."""
        chosen = [turn for turn in self.turns.values() if turn.sealed_code]
        entries = [p.Reveal(turn.name, "\n".join(turn.sealed_code)) for turn in chosen]
        revealed = {turn.name for turn in chosen}
        # The moves take the place of the cells that chose them.
        self.cells[first_cell:] = [
            cell for cell in self.cells[first_cell:] if not (cell.ok and cell.author in revealed)
        ]
        for turn, result in zip(chosen, self._run(entries), strict=True):
            turn.revealed(result)
            turn.sealed_code = []


class Sequential(Lockstep):
    """One tick of the sequential schedule: each turn is over before the next one observes."""

    def _take_turns(self, participants: list[Participant], *, sealed: bool) -> None:
        # Sealed moves have no effect to be seen, so waiting for each other would only be slower.
        for group in [participants] if sealed else [[participant] for participant in participants]:
            super()._take_turns(group, sealed=sealed)


def hook_value(record: JournalRecord, kind: type[T]) -> T:
    """The value that a hook returned. If it failed, its error is raised."""
    failure, value = record.outcome.failure, record.outcome.value
    if failure is not None:
        raise (UsageError if failure.kind == "UsageError" else WorldError)(failure.message)
    assert isinstance(value, kind)
    return value


def intervention_failed(what: str, error: str) -> UsageError:
    cause = " ".join(error.partition(" The world is unchanged")[0].split())
    return UsageError(f"{what} failed. {cause}")


def _too_many_rounds(named: list[str], limit: int) -> str:
    more = f" and {len(named) - 1:,} more" if len(named) > 1 else ""
    return (
        f"turn() still named {named[0]}{more} after {limit:,} rounds, so the tick went on without "
        "them. Have it name no one sooner, or raise max_rounds (--max-rounds)."
    )


def _report_problem(
    problems: list[tuple[str, str]], events: EventStream, tick: int, agent: str, message: str
) -> None:
    problems.append((agent, message))
    events.publish(Problem(tick, agent, message))


async def _think(turns: list[Turn]) -> None:
    await all_of([turn.decide_and_accept() for turn in turns])
