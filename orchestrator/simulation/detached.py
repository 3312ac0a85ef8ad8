"""The program that plays a simulation in a detached Ray actor, from its run file."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from townsim.errors import TownsimError

if TYPE_CHECKING:
    from townsim.orchestrator.simulation.simulation import Simulation


class _Stopping(Exception):
    """Raised at the end of a tick, when the actor has been asked to stop."""


@dataclass(frozen=True)
class DetachedRun:
    """A program that resumes a run and plays it to its planned end. It stays open after that."""

    resume: Callable[[], "AbstractContextManager[Simulation]"]

    def __call__(self, report: Callable[[str], None], stopping: threading.Event) -> None:
        def on_tick(_: object) -> None:
            report(f"running, {progress()}")
            if stopping.is_set():
                raise _Stopping

        def progress() -> str:
            return f"tick {sim.tick:,} of {sim.planned_ticks:,}"

        with self.resume() as sim:
            try:
                on_tick(None)
                sim.run(on_tick=on_tick)
                report(f"finished, {progress()}")
            except _Stopping:
                report(f"stopped, {progress()}")
            except TownsimError as error:
                report(f"stopped, {progress()}: {' '.join(str(error).split())}")
            stopping.wait()
