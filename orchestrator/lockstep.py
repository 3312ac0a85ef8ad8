"""One tick in lockstep: all observe, all decide, and the cells apply in a seeded order."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from townsim.agents import prompts
from townsim.agents.mind import Mind, Move
from townsim.agents.model import Model, Reply, Request
from townsim.errors import ModelError, ModelUnavailable, UsageError, WorldError
from townsim.kernel import protocol as p
from townsim.kernel.kernel import author_of
from townsim.kernel.seeding import digest
from townsim.orchestrator.reports import TickReport
from townsim.orchestrator.tape import Tape
from townsim.runtime.blocking import block_on
from townsim.runtime.journal import Logged
from townsim.runtime.results import CellResult
from townsim.runtime.switchboard import Switchboard, all_of, directly, result_of, waits

T = TypeVar("T")

NO_CODE = "Nothing happened, because your reply has no code. Act in one ```python block."


@dataclass
class Seat:
    """A character's agent. Without a model it follows its routine."""

    name: str
    model: Model | None
    mind: Mind

    @property
    def interface(self) -> str:
        return "routine" if self.model is None else self.mind.interface


@dataclass
class _Turn:
    seat: Seat
    briefing: p.Briefing
    sealed_code: list[str] = field(default_factory=list)


Ask = Callable[[Seat, Request], Awaitable[Reply]]


def hook_value(logged: Logged, kind: type[T]) -> T:
    failure, value = logged.outcome.failure, logged.outcome.value
    if failure is not None:
        raise (UsageError if failure.kind == "UsageError" else WorldError)(failure.message)
    assert isinstance(value, kind)
    return value


def intervention_failed(what: str, error: str) -> UsageError:
    cause = " ".join(error.partition(" The world is unchanged")[0].split())
    return UsageError(f"{what} failed. {cause}")


def opening_words(tick: int, briefing: p.Briefing) -> str:
    return f"Tick {tick}. It is your turn.\n{briefing.observation}".rstrip()


class Lockstep:
    def __init__(
        self,
        tape: Tape,
        switchboard: Switchboard,
        ask: Ask,
        *,
        tick: int,
        seed: int,
        max_steps: int,
    ) -> None:
        self.tape = tape
        self.switchboard = switchboard
        self.ask = ask
        self.tick = tick
        self.seed = seed
        self.max_steps = max_steps
        self.sealed = False
        self.minds: list[Mind] = []
        """The conversations that have moved on."""
        self.cells: list[CellResult] = []
        self.problems: list[tuple[str, str]] = []
        self.output: list[str] = []

    def play(
        self, interventions: Sequence[str], seat: Callable[[list[p.Player]], dict[str, Seat]]
    ) -> tuple[TickReport, Logged]:
        """The report, and the survey that ended the tick."""
        self._hook(p.BeginTick(), type(None))
        for code in interventions:
            self._intervene(code)
        players = self._hook(p.Cast(), p.Players)
        seats = seat(players.everyone)
        self.sealed = players.simultaneous
        # Each name has its own draw, so one character more or less does not reorder the others.
        order = sorted(players.acting, key=lambda name: digest(self.seed, self.tick, name, "order"))
        everyone = turns = self._observe([seats[name] for name in order])
        for step in range(self.max_steps):
            if step:
                self._refresh(turns)
            turns = self._step(turns)
        self._reveal(everyone)
        self._hook(p.Step(), type(None))
        [survey] = self.tape.submit([p.Survey()])
        self.output.append(survey.outcome.output)
        measures = hook_value(survey, p.Measures)
        self.minds = [turn.seat.mind for turn in everyone if turn.seat.model is not None]
        report = TickReport(
            tick=self.tick,
            state_hash=measures.state_hash,
            metrics=measures.metrics,
            agents=measures.agents,
            scene=measures.scene,
            cells=self.cells,
            problems=self.problems,
            output="".join(self.output),
        )
        return report, survey

    def _hook(self, entry: p.AnyEntry, kind: type[T]) -> T:
        [logged] = self.tape.submit([entry])
        self.output.append(logged.outcome.output)
        return hook_value(logged, kind)

    def _run(self, cells: Sequence[p.Cell | p.Reveal]) -> list[CellResult]:
        """Cells that call out go on in rounds, in the same order, however quick each call is."""
        everyone = [[logged] for logged in self.tape.submit(cells)]
        while waiting := [segments for segments in everyone if waits(segments[-1])]:
            alone = len(waiting) == 1
            answers = block_on(all_of([self._answer(s[-1], alone=alone) for s in waiting]))
            for segments, logged in zip(waiting, self.tape.submit(answers), strict=True):
                segments.append(logged)
        results = [result_of(segments) for segments in everyone]
        self.cells.extend(results)
        return results

    async def _answer(self, waiting: Logged, *, alone: bool) -> p.Answer:
        recorded = p.Answer(author_of(waiting.entry), 0)
        if self.tape.has_next(recorded):
            return recorded
        return await self.switchboard.answer(waiting, directly, alone=alone)

    def _intervene(self, code: str) -> None:
        cell = p.Cell(p.ORCHESTRATOR, code, scheduled=True)
        already_told = self.tape.has_next(cell)
        error = self._run([cell])[0].error
        if error is not None and not already_told:
            raise intervention_failed(f"the intervention at tick {self.tick}", error)

    def _observe(self, seats: list[Seat]) -> list[_Turn]:
        turns = []
        entries = [p.Observe(seat.name, seat.interface) for seat in seats]
        for seat, logged in zip(seats, self.tape.submit(entries), strict=True):
            outcome = logged.outcome
            self.output.append(outcome.output)
            if isinstance(outcome.value, p.Briefing):
                turns.append(_Turn(seat, outcome.value))
                if seat.model is not None:
                    seat.mind.tell(opening_words(self.tick, outcome.value))
            elif outcome.failure is not None:
                self.problems.append((seat.name, outcome.failure.message))
        return turns

    def _refresh(self, turns: list[_Turn]) -> None:
        """What is possible may have changed since the start of the tick."""
        entries = [p.Observe(turn.seat.name, turn.seat.interface, again=True) for turn in turns]
        for turn, logged in zip(turns, self.tape.submit(entries), strict=True):
            if isinstance(logged.outcome.value, p.Briefing):
                turn.briefing = logged.outcome.value

    def _step(self, turns: list[_Turn]) -> list[_Turn]:
        """Get a cell from each and run them. Returns those who may take another step."""
        asked = [turn for turn in turns if turn.seat.model is not None]
        replies = block_on(self._decide_all(asked)) if asked else []
        moves = {turn.seat.name: move for turn, move in zip(asked, replies, strict=True)}
        cells, again = {}, set()
        for turn in turns:
            name, move = turn.seat.name, moves.get(turn.seat.name)
            if move is None:
                if turn.briefing.routine.strip():
                    cells[name] = self._cell(name, turn.briefing.routine, {})
            elif isinstance(move, ModelError):
                self.problems.append((name, str(move)))
                turn.seat.mind.unheard = turn.seat.mind.unheard[-3:]  # or they would pile up
            elif move.code is not None:
                cells[name] = self._cell(name, move.code, move.targets)
            else:
                self.problems.append((name, move.problem or NO_CODE))
                turn.seat.mind.tell("" if move.problem else NO_CODE)
                again.add(name)
        by_name = {turn.seat.name: turn for turn in turns}
        for result in self._run(list(cells.values())):
            turn = by_name[result.author]
            if self.sealed and (result.ok or result.segments > 1):
                turn.sealed_code.append(result.code)
            if turn.seat.model is not None:
                turn.seat.mind.tell(prompts.report(result, sealed=self.sealed))
                if not result.finished and (not result.ok or result.output.strip()):
                    again.add(result.author)
        return [turn for turn in turns if turn.seat.name in again]

    def _cell(self, name: str, code: str, targets: dict[str, int]) -> p.Cell:
        return p.Cell(name, code, targets, scheduled=True, sealed=self.sealed)

    async def _decide_all(self, turns: list[_Turn]) -> list[Move | ModelError]:
        # When one call stops the run, the others are paid for already: let them arrive.
        results = await asyncio.gather(*map(self._decide, turns), return_exceptions=True)
        moves = []
        for result in results:
            if not isinstance(result, Move | ModelError) or isinstance(result, ModelUnavailable):
                raise result
            moves.append(result)
        return moves

    async def _decide(self, turn: _Turn) -> Move:
        seat = turn.seat
        return await seat.mind.decide(lambda request: self.ask(seat, request), turn.briefing)

    def _reveal(self, turns: list[_Turn]) -> None:
        chosen = [turn for turn in turns if turn.sealed_code]
        entries = [p.Reveal(turn.seat.name, "\n".join(turn.sealed_code)) for turn in chosen]
        revealed = {turn.seat.name for turn in chosen}
        # The moves take the place of the cells that chose them.
        self.cells = [cell for cell in self.cells if not (cell.ok and cell.author in revealed)]
        for turn, result in zip(chosen, self._run(entries), strict=True):
            if turn.seat.model is not None:
                turn.seat.mind.tell(prompts.report(result))
