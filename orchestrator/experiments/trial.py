"""Runs one trial from wherever it stands to its end, in this process or on a Ray worker."""

import os
import threading
import time
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from townsim.errors import (
    ModelUnavailable,
    RuntimeLost,
    StorageError,
    TownsimError,
    UsageError,
    WorldError,
)
from townsim.kernel.guard.policy import Guard
from townsim.orchestrator.experiments.conditions import ConditionSpec, TrialSpec
from townsim.orchestrator.experiments.folder import Folder, write_whole
from townsim.orchestrator.experiments.models import INTERRUPTED, TrialModels
from townsim.orchestrator.simulation.records import reading
from townsim.orchestrator.simulation.simulation import Simulation, new_simulation
from townsim.orchestrator.simulation.ticks.tick import intervention_failed
from townsim.runs.experiment import TRIALS, Status, Trial
from townsim.runs.run import Run
from townsim.runtime.backends.kernel_process import Scratch
from townsim.runtime.options import BackendName
from townsim.state.world import Character
from townsim.storage import database

NO_MODELS = {Character: None}
FIRST_SEGMENT = 20.0
"""Seconds until a worker first sends the run file back. Each later segment is twice as long."""


class Halted(Exception):
    """The signal that ends a run between two ticks."""


class TrialRunner:
    """Runs the trials of one experiment, each in the thread that calls `play`.

    A trial with models is driven from this process, with only its runtime elsewhere. Its API key
    then stays here, each reply reaches the disk as it arrives, and one budget sees every call.
    """

    def __init__(
        self,
        folder: Folder,
        prefix: ConditionSpec | None,
        models: TrialModels,
        ray: ModuleType | None,
        backend: BackendName,
        address: str | None,
    ) -> None:
        self.folder = folder
        self.prefix = prefix
        self.models = models
        self.ray = ray
        self._place = {"backend": backend, "address": address}
        self._local_kernels = threading.Semaphore(os.cpu_count() or 1)

    def play(self, variant: ConditionSpec, seed: int) -> Trial:
        """Run a trial. Whatever goes wrong becomes its outcome, and affects no other trial."""
        status: Status = "stopped"
        try:
            try:
                self._play(variant, seed)
            except SystemError:
                # Early Python 3.11 can raise this when two threads are in `ast.parse` at once.
                self._play(variant, seed)
            status, cause = "finished", ""
        except Halted:
            cause = INTERRUPTED
        except (ModelUnavailable, StorageError, RuntimeLost) as error:
            cause = str(error)
        except TownsimError as error:
            status, cause = "failed", str(error)
        except Exception as error:
            status, cause = "failed", f"{type(error).__name__}: {error}"
        return self.folder.measure(variant, seed, status, cause.encode(errors="replace").decode())

    def _play(self, variant: ConditionSpec, seed: int) -> None:
        spec, path = variant.spec, self.folder.run_file(variant, seed)
        if not spec.is_rule_based and (obstacle := self.models.obstacle(spec.models)):
            raise ModelUnavailable(obstacle)
        is_new = not path.exists() or bool(self.folder.refusal(variant, seed))
        if not is_new and (failed := self.folder.failed_intervention(variant, seed)):
            # A resumed run skips an intervention that failed, and would pass for one that had it.
            raise intervention_failed(f"the intervention at tick {failed[0]}", failed[1])
        if self.ray is not None and spec.is_rule_based:
            # Opening a file that a killed run left also folds its log into it.
            if is_new or database.beside(path, "-wal").exists():
                with self._local_kernels:
                    self._open(variant, seed, is_new, {"backend": "process"}).close()
            play_on_worker(self.ray, path, spec, self.models.stopping)
        else:
            with self._open(variant, seed, is_new, self._place) as sim:
                sim.run(max(0, spec.ticks - sim.tick), on_tick=self._watch)
        # A run judges only the ticks that it played, and a resumed trial may have played none.
        if failure := self.folder.hook_failure(variant, seed):
            raise WorldError(f"no agent could act: {failure}")
        if refusal := self.folder.refusal(variant, seed):
            raise UsageError(f"no call has succeeded: {refusal}")

    @cached_property
    def _rules(self) -> int | None:
        """The format whose rules the folder's trials follow, so that added ones follow them too."""
        for path in sorted(self.folder.path.glob(f"{TRIALS}/*/seed-*.db")):
            with suppress(TownsimError), reading(path) as reader:
                return int(reader.settings()["rules"])
        return None

    def _watch(self, report: object = None) -> None:
        if self.models.stopping.is_set():
            raise Halted

    def _open(
        self, variant: ConditionSpec, seed: int, is_new: bool, place: dict[str, Any]
    ) -> Simulation:
        self._watch()
        spec, path = variant.spec, self.folder.run_file(variant, seed)
        model = self.models.wrap(spec.model) or NO_MODELS
        if not is_new:
            return Simulation.resume(path, model=model, guard=spec.guard, **place)

        def prepare(sim: Simulation) -> None:
            if variant.start is not None:
                for name, value in spec.settings.items():
                    setattr(sim.world, name, value)
            for tick, code in spec.at:
                sim.at(tick, code)

        options = {"model": model, "out": path, "overwrite": True, "on_ready": prepare, **place}
        if self.prefix is None or variant.start is None:
            self.folder.check_code_is_unedited()
            return new_simulation(
                spec.world,
                spec.stored_code,
                self._rules,
                seed=seed,
                settings=spec.settings,
                **spec.options,
                **options,
            )
        parent = self.folder.run_file(self.prefix, seed)
        # The world may have been done before the branch.
        return Simulation.fork(
            parent, Run.open(parent).ticks()[-1]["tick"], guard=spec.guard, **options
        )


def play_segment(
    data: bytes, ticks: int, seconds: float, guard: Guard | None = None
) -> tuple[bytes, bool, str]:
    """Resume a run file for `seconds`. Gives the file, whether the trial is over, and any error."""
    scratch, until = Scratch(), time.monotonic() + seconds
    path, is_over, problem = Path(scratch.path, "trial.db"), False, ""

    def watch(report: object) -> None:
        if time.monotonic() > until:
            raise Halted

    try:
        path.write_bytes(data)
        try:
            with (
                suppress(Halted),
                Simulation.resume(path, model=NO_MODELS, backend="process", guard=guard) as sim,
            ):
                sim.run(max(0, ticks - sim.tick), on_tick=watch)
                is_over = True
        except TownsimError as error:
            problem = str(error)
        return path.read_bytes(), is_over, problem
    finally:
        scratch.remove()


@cache
def _task(ray: ModuleType) -> Any:
    return ray.remote(num_cpus=1)(play_segment)


def play_on_worker(ray: ModuleType, path: Path, spec: TrialSpec, stopping: threading.Event) -> None:
    """Play a rule-based trial on a Ray worker, where it has a core to itself.

    The run file holds the world's code, so the file is all that travels and the nodes share no
    folder. If a worker dies, Ray plays the segment again on another.
    """
    seconds, is_over = FIRST_SEGMENT, False
    while not is_over:
        segment = _task(ray).remote(path.read_bytes(), spec.ticks, seconds, spec.guard)
        while not ray.wait([segment], timeout=0.2)[0]:
            if stopping.is_set():
                ray.cancel(segment, force=True)
                raise Halted
        try:
            data, is_over, problem = ray.get(segment)
        except ray.exceptions.RayError as error:
            said = str(error).strip().splitlines() or [type(error).__name__]
            raise RuntimeLost(f"Ray could not play the trial: {said[-1]}") from None
        write_whole(path, data)
        if problem:
            raise WorldError(problem)
        seconds *= 2
