"""`interview`: asks the characters of a run file a question, as they were at one of its ticks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from townsim.agents.memory import Memory
from townsim.agents.models.budget import Budget
from townsim.errors import UsageError
from townsim.kernel.guard.policy import Guard
from townsim.orchestrator.simulation.config import ModelChoice
from townsim.orchestrator.simulation.questions import InterviewAnswer, Question
from townsim.orchestrator.simulation.simulation import (
    Simulation,
    SimulationOptions,
    open_simulation,
)
from townsim.runs.run import Run
from townsim.runtime.options import BackendName, RuntimeOptions
from townsim.storage.fork import branch
from townsim.util import PathLike

__all__ = ["InterviewAnswer", "interview"]


def interview(
    run: PathLike,
    question: str,
    *,
    agent: str | Sequence[str] | None = None,
    tick: int | None = None,
    returns: Any = str,
    model: ModelChoice = None,
    budget: Budget | None = None,
    memory: Memory | None = None,
    backend: BackendName = "process",
    address: str | None = None,
    packages: Iterable[str] = (),
    workspace: PathLike | None = None,
    guard: Guard | None = None,
) -> dict[str, InterviewAnswer]:
    """Ask one character, several or all, at the end of a tick (by default the last).

    Each answers with the persona, conversation and memories that it had then. `model` replaces the
    recorded ones, and is needed for rule-based characters. This runs the code in the file, and
    does not change the file.
    """
    Question(question, returns)  # refused before anything starts
    run = recorded_simulation(run)
    tick = run.ticks()[-1]["tick"] if tick is None else tick
    runtime = RuntimeOptions(
        backend=backend, address=address, packages=packages, workspace=workspace, guard=guard
    )
    with as_it_was(run, tick, SimulationOptions(runtime=runtime, memory=memory)) as then:
        return then.interview(question, agent=agent, returns=returns, model=model, budget=budget)


def recorded_simulation(path: PathLike) -> Run:
    if isinstance(path, Simulation):
        raise UsageError("use sim.interview(...) for the present, or give sim.path for any tick.")
    run = Run(path)
    if run.settings.get("kind") != "simulation":
        raise UsageError(f"{run.path} holds a runtime, not a simulation, so it has no characters.")
    return run


@contextmanager
def as_it_was(run: Run, tick: int, options: SimulationOptions) -> Iterator[Simulation]:
    """The simulation at the end of a tick, in a temporary copy of its file."""
    with TemporaryDirectory(prefix="townsim-") as folder:
        copy = branch(run.path, tick, Path(folder, run.path.name), overwrite=False)
        with open_simulation(copy, options) as then:
            yield then
