"""What `run`, `resume` and `fork` hand to the driver."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from townsim.cli.models import CostControl, Models
from townsim.errors import UsageError
from townsim.orchestrator.simulation.simulation import Simulation, controls_of

Ready = Callable[[Simulation], None]
_PATIENCE = 10
"""Calls that a model may refuse, without one reply, before the run is given up."""


@dataclass(frozen=True)
class Part:
    """The character that a person is to play, and the one that a person has played so far."""

    name: str | None = None
    so_far: str | None = None
    is_given: bool = False
    """Whether `--play` or `--no-play` was given."""

    @classmethod
    def of(cls, names: list[str] | None, no_play: bool = False) -> Self:
        if len(set(names or ())) + no_play > 1:
            raise UsageError("give one --play NAME, or --no-play: only one person can play.")
        return cls(names[0] if names else None, None, bool(names) or no_play)

    def flags(self) -> list[str]:
        """What a later command needs, in case this one stops before the change is made."""
        if self.name == self.so_far:
            return []
        return ["--no-play" if self.name is None else f"--play {shlex.quote(self.name)}"]

    def continuing(self, settings: dict[str, Any]) -> Self:
        so_far = settings.get("person")
        return replace(self, name=self.name if self.is_given else so_far, so_far=so_far)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A simulation that a command wants run: how to open it, for how long, and at what cost."""

    title: str
    start: Callable[[Ready], Simulation]
    """Builds the simulation, and calls its argument before any file is made or replaced."""
    ticks: int | None
    """How many more ticks to run. None runs to the planned end."""
    models: Models
    cost_control: CostControl
    interventions: Sequence[tuple[int, str]] = ()
    runtime_flags: Sequence[str] = ()
    """The flags that a later command needs, to run where this one does."""
    part: Part = field(default_factory=Part)
    resumes: bool = False
    parent: Path | None = None
    """The run from which this one is forked, if any."""
    try_with_model: str = ""
    """A command to suggest if all the characters are rule-based."""

    def ticks_left(self, simulation: Simulation) -> int:
        """How many ticks are to be played on a simulation that has just been opened."""
        ticks = simulation.planned_ticks - simulation.tick if self.ticks is None else self.ticks
        return 0 if simulation.summary.done else max(ticks, 0)

    def check_models(self) -> None:
        """Raise if a model has refused many calls, and never replied."""
        self.models.check_answered(_PATIENCE)

    def settle_models(self, simulation: Simulation) -> None:
        """Have the run file name the models with which it is to be resumed."""
        if self.resumes and self.models.unproven:
            # A mistyped --model or --base-url must not replace what the run had.
            controls_of(simulation).restore_models()
        else:  # a model may have been found to reason
            controls_of(simulation).record_models()
