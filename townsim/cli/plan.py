"""What a command wants driven."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from townsim.cli.models import Models
from townsim.cli.spending import Spending
from townsim.orchestrator.simulation import Simulation

Ready = Callable[[Simulation], None]


@dataclass(frozen=True, kw_only=True)
class Plan:
    title: str
    start: Callable[[Ready], Simulation]
    """Builds the simulation, and calls its argument before any file is made or replaced."""
    ticks: int | None
    """How many more to run. None is to the planned end."""
    models: Models
    spending: Spending
    interventions: Sequence[tuple[int, str]] = ()
    place: Sequence[str] = ()
    """The flags that a later command needs, to run where this one does."""
    resumes: bool = False
    try_with_model: str = ""
    """A command to suggest if all the characters are rule-based."""
