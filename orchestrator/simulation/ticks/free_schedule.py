"""The free schedule: each cell runs as its reply comes, and no one waits for the slow.

Time decides two things only: which replies are taken up next, and when the tick ends. Both are
recorded, and all else follows from them, so a tick can be played again from its record.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from townsim import protocol as p
from townsim.agents.human import HumanModel
from townsim.kernel.cells.suspend import no_running_loop
from townsim.orchestrator.simulation.events import CellRan
from townsim.orchestrator.simulation.records import RunRecorder
from townsim.orchestrator.simulation.ticks.participants import Participants
from townsim.orchestrator.simulation.ticks.tick import Lockstep, TickReplay
from townsim.orchestrator.simulation.ticks.turn import Observed, Participant, TickCalls, Turn
from townsim.runtime.event_loop import block_on, run_watched
from townsim.runtime.results import result_of, waits
from townsim.storage.journal import JournalRecord

_MOMENT = 0.005
"""Seconds in which a reply that has reached this process finds its way to its task."""

PATIENCE = 1.0
"""Seconds that a tick lasts at most, once a character that needed no reply has had its turn."""
GRACE = 0.1
"""A tick goes on for this share of its time after the quickest model's turn, so that models of
about the same speed stay in step."""


@dataclass
class PendingTurn:
    """A turn that waits for its model or, if it has `segments`, for its cell's call out."""

    turn: Turn
    task: "asyncio.Task[Any]"
    calls_before: int = 0
    segments: list[JournalRecord] = field(default_factory=list)


class LateTurn(msgspec.Struct):
    """The stored form of a turn that outlasted its tick, from which its request is made again."""

    shown: Observed
    calls_before: int


class PendingTurns:
    """The turns that wait for a model or a call out, kept from one tick to the next.

    Their tasks run only while one of these methods, or another blocking call, waits.
    """

    def __init__(self) -> None:
        self.of: dict[str, PendingTurn] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._owns_loop = False

    def start(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        if self._loop is None:
            # The thread's usual loop, to which a model's connections may belong, unless it is busy.
            usual = block_on(_running_loop())
            self._owns_loop = usual.is_closed()
            self._loop = asyncio.new_event_loop() if self._owns_loop else usual
        return self._loop.create_task(work)

    def _run(self, work: Coroutine[Any, Any, Any]) -> None:
        assert self._loop is not None
        with no_running_loop():
            run_watched(self._loop, self._loop.create_task(work))

    def send_off(self) -> None:
        """Let the tasks begin. A task whose reply is on record also ends within this call."""
        if self.of:
            self._run(asyncio.sleep(0))

    def first(self, seconds: float | None) -> list[str]:
        """The agents whose wait is over, as soon as there is one, or none after `seconds`."""
        tasks = [wait.task for wait in self.of.values()]
        timeout = None if seconds is None else max(seconds, _MOMENT)
        self._run(asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED))
        return self.until([name for name, wait in self.of.items() if wait.task.done()])

    def until(self, names: Iterable[str]) -> list[str]:
        """Wait for each of these agents that has a pending turn, and return their names."""
        tasks = {name: self.of[name].task for name in names if name in self.of}
        if not all(task.done() for task in tasks.values()):
            self._run(asyncio.wait(tasks.values()))
        for task in tasks.values():
            if (error := task.exception()) is not None:
                # The other calls have begun and are paid for, so their replies should be kept.
                self._run(asyncio.wait([wait.task for wait in self.of.values()]))
                raise error
        return list(tasks)

    def cancel(self, names: Iterable[str]) -> None:
        if tasks := [self.of.pop(name).task for name in list(names) if name in self.of]:
            self._run(_cancelled(tasks))

    def close(self) -> None:
        try:
            self.cancel(self.of)
        finally:
            if self._owns_loop and self._loop is not None:
                self._loop.close()
            self._loop = None


async def _running_loop() -> asyncio.AbstractEventLoop:
    return asyncio.get_running_loop()


async def _cancelled(tasks: "list[asyncio.Task[Any]]") -> None:
    await asyncio.wait(tasks, timeout=_MOMENT)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class ArrivalLog:
    """The order in which the replies of one tick were taken up, as the run file keeps it.

    Each row is queued ahead of the entries that it leads to. A resumed tick follows its own rows,
    and a fork's tick follows those of its parent.
    """

    def __init__(self, records: RunRecorder, tick: int) -> None:
        self.records, self.tick = records, tick
        self.groups = records.arrivals(tick, late=False)
        """The agents that went on together, in order."""
        self.late = next(iter(records.arrivals(tick, late=True)), None)
        """Who was still thinking at the end of round 0. None if the record does not go that far."""

    def add(self, agents: list[str]) -> None:
        self.records.add_arrivals(self.tick, len(self.groups), agents, late=False)
        self.groups.append(agents)

    def end(self, pending: dict[str, PendingTurn]) -> None:
        self.records.add_arrivals(self.tick, len(self.groups), list(pending), late=True)
        for name, wait in pending.items():
            if wait.turn.tick == self.tick:
                turn = LateTurn(wait.turn.observed, wait.calls_before)
                self.records.add_late_turn(self.tick, name, turn)

    def end_later_rounds(self, pending: dict[str, PendingTurn]) -> None:
        """Note who is still thinking, now that later rounds may have waited for some."""
        self.records.add_arrivals(self.tick, len(self.groups) + 1, list(pending), late=True)

    def late_before(self) -> list[str]:
        """Who was still thinking at the end of the tick before this one."""
        return next(reversed(self.records.arrivals(self.tick - 1, late=True)), [])

    def late_turn(self, agent: str) -> tuple[int, LateTurn]:
        """The tick in which an agent's late turn began, and that turn."""
        tick, turn = self.records.late_turn(agent, before=self.tick)
        return tick, msgspec.json.decode(turn, type=LateTurn)


class Free(Lockstep):
    """One tick of the free schedule."""

    def __init__(
        self, replay: TickReplay, calls: TickCalls, records: RunRecorder, pending: PendingTurns
    ) -> None:
        super().__init__(replay, calls, records.settings)
        self.pending = pending
        self.arrival_log = ArrivalLog(records, self.tick)
        self.is_last = self.tick == records.settings.planned_ticks
        self._owed: dict[str, Participant] = {}
        """The agents that act in this tick once they have ended a turn of an earlier tick."""
        self._landed: set[Turn] = set()
        """The turns of earlier ticks whose replies have come in this one."""
        self._began = time.monotonic()
        self._deadline: float | None = None
        self._in_rounds = False

    def _play_rounds(self, agents: Participants, after_turns: Callable[[], None]) -> int:
        self._in_rounds = True
        rounds = super()._play_rounds(agents, after_turns)
        self._in_rounds = False
        if self._players.has_rounds:
            self.arrival_log.end_later_rounds(self.pending.of)
        return rounds

    def _still_thinking(self) -> list[str]:
        return list(self.pending.of) if self.round else self.arrival_log.late_before()

    def _take_turns(self, participants: list[Participant], *, sealed: bool) -> None:
        if self.round == 0:
            self._take_first_turns(participants, sealed=sealed)
        elif sealed:
            self._land(self.pending.of, sealed=True)
            super()._take_turns(participants, sealed=True)
        else:
            # A conversation waits for its speakers. A reply that is under way is that one's turn.
            thinking = {each.name for each in participants} & self.pending.of.keys()
            self._land(thinking, sealed=False)
            super()._take_turns([x for x in participants if x.name not in thinking], sealed=False)

    def _take_first_turns(self, participants: list[Participant], *, sealed: bool) -> None:
        self._take_over()
        if sealed:
            self._land(self.pending.of, sealed=True)
            super()._take_turns(participants, sealed=True)
        else:
            self._owed = {
                participant.name: participant
                for participant in participants
                if participant.name in self.pending.of
            }
            self._go(
                [self._begin(s, sealed=False) for s in participants if s.name not in self._owed]
            )
            for group in self.arrival_log.groups:
                self._take_up(self.pending.until(group))
            if self.arrival_log.late is None:
                self._follow_the_clock()
            else:
                self._wait_for_all_but(set(self.arrival_log.late))
        self.arrival_log.end(self.pending.of)

    def _begin(self, participant: Participant, *, sealed: bool) -> Turn:
        earlier, turn = self.turns.get(participant.name), super()._begin(participant, sealed=sealed)
        if earlier is not None:
            turn.sealed_code = earlier.sealed_code
        return turn

    def _end_turns(self, name: str) -> None:
        super()._end_turns(name)
        # Outside the rounds, it is left to the next `_take_over`, as for any who have left.
        if self._in_rounds and name in self.pending.of and not self.pending.of[name].segments:
            self.pending.cancel([name])
            self.report_problem(name, "It retired before its reply came.")

    def _take_over(self) -> None:
        """Take over the turns that the last tick left. After a stop, they ask again."""
        for name in self.arrival_log.late_before():
            participant, wait = self.participants.get(name), self.pending.of.get(name)
            if wait is not None and wait.turn.participant is participant:
                continue
            self.pending.cancel([name])
            if (
                participant is None
                or participant.model is None
                or isinstance(participant.model, HumanModel)
            ):
                self.report_problem(name, "Its model no longer played it when its reply was due.")
                continue
            began, late = self.arrival_log.late_turn(name)
            calls = self.calls.of_earlier_tick(began, name, late.calls_before)
            turn = Turn(participant, calls, began, self.report_problem, sealed=False)
            turn.observed = late.shown
            self.pending.of[name] = PendingTurn(turn, self.pending.start(turn.decide()))

    def _follow_the_clock(self) -> None:
        while self.pending.of:
            arrived = self.pending.first(self._time_left())
            if not arrived:
                return
            self.arrival_log.add(arrived)
            self._take_up(arrived)

    def _time_left(self) -> float | None:
        """Seconds until the tick ends, or None if it cannot end yet, as while a cell calls out."""
        pending, now = self.pending.of, time.monotonic()
        over = [turn for name, turn in self.turns.items() if name not in pending]
        over = [turn for turn in over if turn not in self._landed]
        awake = [turn for turn in over if turn.conversation.state.rest is None]
        if self._deadline is None and any(turn.has_replied for turn in awake):
            self._deadline = now + (now - self._began) * GRACE
        if self.is_last or any(wait.segments for wait in pending.values()):
            return None
        thinking = any(wait.turn.tick == self.tick for wait in pending.values())
        held_up = awake or not (thinking or (self._owed and not over))
        ends = [self._deadline, self._began + PATIENCE if held_up else None]
        return min((end - now for end in ends if end is not None), default=None)

    def _wait_for_all_but(self, late: set[str]) -> None:
        """A fork may have turns that its parent's order does not know. They go together."""
        while due := sorted(n for n, w in self.pending.of.items() if w.segments or n not in late):
            self._take_up(self.pending.until(due))

    def _go(self, turns: list[Turn]) -> None:
        """Take each turn as far as it gets without waiting."""
        while turns := [turn for turn in turns if turn.name not in self._ended]:
            self._observe(turns)
            for turn in turns:
                if turn.needs_model:
                    task = self.pending.start(turn.decide())
                    self.pending.of[turn.name] = PendingTurn(turn, task, self.calls.made[turn.name])
            self.pending.send_off()
            ready = [turn for turn in turns if turn.name not in self.pending.of]
            turns = self._send(
                [(turn, turn.cell() if turn.goes_on else None, []) for turn in ready]
            )

    def _take_up(self, names: list[str]) -> None:
        steps: list[tuple[Turn, p.Cell | p.ResumeCell | None, list[JournalRecord]]] = []
        for wait in map(self.pending.of.pop, names):
            entry = wait.task.result() if wait.segments else self._decided(wait, sealed=False)
            steps.append((wait.turn, entry, wait.segments))
        self._go(self._send(steps))

    def _decided(self, wait: PendingTurn, *, sealed: bool) -> p.Cell | None:
        turn = wait.turn
        turn.accept(wait.task.result())
        if turn.tick != self.tick:
            turn.catch_up(self.calls, self.tick, self.report_problem, sealed=sealed)
            self.turns[turn.name] = turn
            self._landed.add(turn)
        turn.sealed = sealed
        return turn.cell()

    def _send(
        self, steps: list[tuple[Turn, p.Cell | p.ResumeCell | None, list[JournalRecord]]]
    ) -> list[Turn]:
        """Run each turn's next segment, if it has one. Returns the turns that observe next."""
        ran = iter(self._submit([entry for _, entry, _ in steps if entry is not None]))
        going = []
        for turn, entry, earlier in steps:
            if entry is not None:
                segments = [*earlier, next(ran)]
                if waits(segments[-1]):
                    task = self.pending.start(self._answer(segments[-1], alone=False))
                    self.pending.of[turn.name] = PendingTurn(turn, task, segments=segments)
                    continue
                self.cells.append(result_of(segments))
                if self.events.wants(CellRan):
                    self.events.publish(CellRan(self.tick, self.cells[-1], sealed=False))
                turn.add_result(self.cells[-1])
            if turn not in self._landed:
                going += [turn] if self._goes_again(turn) else []
            elif turn.name in self._owed:  # what it was shown is too old for a further step
                going.append(self._begin(self._owed.pop(turn.name), sealed=False))
        return going

    def _land(self, names: Iterable[str], *, sealed: bool) -> None:
        """Wait for these late replies, and run their cells. A sealed round waits for all."""
        late = map(self.pending.of.pop, self.pending.until(sorted(names)))
        cells = [cell for wait in late if (cell := self._decided(wait, sealed=sealed))]
        for result in self._run(cells):
            self.turns[result.author].add_result(result)
