"""The turn of a rule-based character: one cell, which is what its `routine()` returned."""

from townsim import protocol as p
from townsim.orchestrator.simulation.ticks.turn import Turn
from townsim.runtime.results import CellResult
from townsim.storage.journal import JournalRecord


class RoutineTurn(Turn):
    """A turn with no model, which leaves its conversation alone."""

    _code = ""
    _is_function = False

    def observation(self) -> p.Observe:
        return p.Observe(self.name, "routine")

    def see(self, record: JournalRecord) -> None:
        if isinstance(given := record.outcome.value, p.PromptContext):
            self.calls.lost_turns.observed()
            self._code, self._is_function = given.routine, given.is_function
        else:
            super().see(record)

    def take_function(self, label: str) -> None:
        """Take what `routine()` gave without an observation. An empty label is nothing to do."""
        self._code, self._is_function = label, True

    def cell(self) -> p.Cell | None:
        self.goes_on = False
        if not self._code.strip():
            return None
        return p.Cell(
            self.name, self._code, scheduled=True, sealed=self.sealed, is_function=self._is_function
        )

    def add_result(self, result: CellResult) -> None:
        if self.sealed and (result.ok or result.segments > 1):
            self.sealed_code.append(result.code)


def routine_labels(entry: p.CallRoutines, outcome: p.Outcome) -> dict[str, str]:
    """The name of each session's function. A session that is left out needs an observation."""
    if not isinstance(given := outcome.value, p.Routines):
        return {}
    return dict(zip(entry.sessions, map(given.labels.__getitem__, given.chosen), strict=False))
