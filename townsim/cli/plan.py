"""What a command wants driven."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from townsim.cli.models import Models
from townsim.orchestrator.simulation import Simulation


@dataclass(frozen=True, kw_only=True)
class Plan:
    title: str
    start: Callable[[], Simulation]
    """Builds the simulation. The driver closes it."""
    ticks: int
    """How many more to run."""
    models: Models
    interventions: Sequence[tuple[int, str]] = ()
    try_with_model: str = ""
    """A command to suggest if all the characters are rule-based."""
