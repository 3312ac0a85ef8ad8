"""The turn of a character that a person plays."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from townsim.agents import prompts
from townsim.agents.model import Reply, Request
from townsim.agents.person import Person, PersonMind
from townsim.kernel import protocol as p
from townsim.orchestrator.turns import Calls, Seat, Turn
from townsim.runs.conversations import PERSON
from townsim.runtime.results import CellResult


def turn_of(seat: Seat) -> type[Turn]:
    return PersonTurn if isinstance(seat.model, Person) else Turn


class PersonTurn(Turn):
    """Only a cell that acts is a step, and it ends the turn when a model's would."""

    mind: PersonMind

    def __init__(
        self,
        seat: Seat,
        calls: Calls,
        tick: int,
        problem: Callable[[str, str], None],
        *,
        sealed: bool,
    ) -> None:
        def tell_too(name: str, message: str) -> None:
            problem(name, message)
            self.desk.tell(f"Your turn in tick {tick} was lost. {message}")

        super().__init__(seat, calls, tick, tell_too, sealed=sealed)
        assert isinstance(seat.model, Person)
        self.person, self.desk = seat.model, seat.model.desk
        self._moves = 0

    @property
    def needs_model(self) -> bool:
        return False

    def observation(self) -> p.Observe:
        if self.mind.state.rest is not None and not self.mind.state.rest.by_person:
            self.mind.state.rest = None
        return super().observation()

    def _ask(self, request: Request) -> Awaitable[Reply]:
        """For `llm_query`, which is a model call like any other."""
        if self.person.model is None:
            return self.person.complete(request)
        return self.calls.ask(replace(self.seat, model=self.person.model), request)

    def cell(self) -> p.Cell | None:
        """The person is asked once the models have replied, so that results come at once."""
        briefing = self._briefing
        if self._resting:
            self.desk.tell(f"Tick {self.tick}: you rest.")
            return super().cell()
        request = replace(self.mind.request(briefing), purpose=PERSON)
        code, on_record = self.calls.typed(self.seat, request, lambda: self.desk.read(briefing))
        if on_record:
            self.desk.repeat(briefing, code)
        self._move = self.mind.take(code)
        self.goes_on = bool(code)
        return super().cell() if code else None

    def after(self, result: CellResult) -> None:
        habit, chose = self._resting, result._moves > self._moves
        self._moves = max(self._moves, result._moves)
        if not habit or (result.ok and (result.changes or result.output.strip())):
            self.desk.show(result, sealed=chose)
        super().after(result)
        if habit:
            return
        acted = chose or bool(result._effects.changes)
        self.thoughts += acted
        if self.mind.state.rest is not None:
            self.desk.tell(f"You rest until tick {self.mind.state.rest.until + 1} at the latest.")
        elif not (acted or result.finished):
            self.goes_on = True
        if self.sealed and not self._moves:
            self.sealed_code.clear()  # it has only looked, so there is nothing to reveal

    def revealed(self, result: CellResult) -> None:
        self.desk.show(result)
        self.mind.note(prompts.report(result))
        if self.mind.state.rest is not None and not result.ok:
            self.mind.state.rest.until = self.tick
