"""`Experiment`: a checked plan, the estimate of its model calls, and the dispatch of its trials."""

import math
import os
import tempfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from townsim.agents.models.base import Usage
from townsim.agents.models.budget import BudgetTracker, checked_budget
from townsim.errors import UsageError, WorldError
from townsim.orchestrator.experiments.conditions import (
    ConditionSpec,
    Design,
    design,
    folder_name,
    merged,
)
from townsim.orchestrator.experiments.dry_run import check_hooks
from townsim.orchestrator.experiments.folder import Folder
from townsim.orchestrator.experiments.models import TrialModels
from townsim.orchestrator.experiments.plan import located, read_plan, table
from townsim.orchestrator.experiments.planned_survey import ask_planned, expected_of_survey
from townsim.orchestrator.experiments.survey import spent_on_surveys
from townsim.orchestrator.experiments.trial import TrialRunner
from townsim.orchestrator.simulation.forecast import Forecast, scaled
from townsim.orchestrator.simulation.records import reading
from townsim.orchestrator.simulation.simulation import Simulation
from townsim.protocol.types import Limits
from townsim.runs.experiment import Condition, ExperimentResults, Trial, cost_of
from townsim.runtime.backends import ray_start
from townsim.runtime.options import BackendName, check_options
from townsim.runtime.watch import check_cancelled
from townsim.state.world import World
from townsim.util import PathLike, check_count

_REPORT_EVERY = 0.5
_SAMPLE_TICKS = 12
_WAITING_TOGETHER = 8
"""Trials at once, at the least, where they mostly wait for a model."""


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a running experiment is."""

    total: int
    finished: int
    """The finished trials, with those that the folder already held."""
    failed: int
    stopped: int
    running: int
    usage: Usage
    """The model calls since this call of `run` began."""
    ended: Trial | None
    """The trial that has just ended, if one has."""


class Experiment:
    """A plan that runs every condition with every seed. The keywords are a plan file's keys.

    `world` is a World class, a built-in world's name, or a `FILE.py`. A `model` is a name, or
    anything that a `Simulation` takes.
    """

    def __init__(self, world: type[World] | PathLike, **plan: Any) -> None:
        self._adopt(design({"world": world, **plan}, Path()))

    @classmethod
    def load(cls, plan: PathLike, /, **changes: Any) -> Self:
        """From a TOML file, or a built-in plan's name. `changes` replace keys at its top."""
        keys, folder = read_plan(plan)
        experiment = cls.__new__(cls)
        with located(str(plan)):
            experiment._adopt(design(_changed(keys, changes), folder))
        return experiment

    def _adopt(self, checked: Design) -> None:
        self._design = checked
        self.name = checked.manifest.name
        self.seeds = list(checked.manifest.seeds)
        self.conditions: list[Condition] = list(checked.manifest.conditions)
        self.metrics = list(checked.manifest.metrics)
        self.folder = Path("runs", folder_name(self.name))
        """Where it is written, unless `out` is given."""
        self.budget = checked.budget
        """The budget of all the plan's trials together, with those already in the folder."""

    def _folder(self, out: PathLike | None, overwrite: bool) -> Folder:
        folder = Folder(self.folder if out is None else Path(out), self._design)
        return folder if overwrite else folder.with_its_own_code()

    def estimate(
        self, out: PathLike | None = None, *, overwrite: bool = False, check: bool = False
    ) -> Forecast:
        """What is still to be spent, from `low` to `high`.

        A condition is judged by its finished trials. Without any, each turn is taken to be one
        call, and no world to end early.

        `check` makes it a dry run, which tries each condition's hooks and raises their errors.
        """
        folder = self._folder(out, overwrite)
        standing = folder.trials(overwrite=overwrite)
        if check:
            check_hooks(folder.design)
        asking = expected_of_survey(folder, standing, overwrite=overwrite)
        return Forecast.sum([forecast(self._design, standing), *asking])

    def run(
        self,
        out: PathLike | None = None,
        *,
        overwrite: bool = False,
        parallel: int | None = None,
        backend: BackendName = "ray",
        address: str | None = None,
        on_progress: Callable[[Progress], object] = lambda progress: None,
    ) -> ExperimentResults:
        """Run the trials that the folder lacks, and write its tables.

        A trial that fails, or that the budget stops, raises nothing: see `trials` in the result.
        """
        check_options(backend, address, 0, Limits())
        if parallel is not None:
            check_count("parallel", parallel)
        if backend == "inline" and parallel not in (None, 1):
            raise UsageError("the inline backend runs one trial at a time.")
        budget = replace(checked_budget(self.budget), whole_run=True)
        variants = filter(None, (self._design.prefix, *self._design.variants))
        models = [model for variant in variants for model in variant.spec.models]
        BudgetTracker(budget, earlier=Usage()).check_prices(models)  # before a folder is made
        folder = self._folder(out, overwrite)
        has_work = any(t.status != "finished" for t in folder.trials(overwrite=overwrite).values())
        ray = ray_start.connect(address) if backend == "ray" and has_work else None
        cores = int(ray.cluster_resources().get("CPU", 1)) if ray else os.cpu_count() or 1
        waits = not all(variant.spec.is_rule_based for variant in self._design.variants)
        usual = 1 if backend == "inline" else max(cores + 1, _WAITING_TOGETHER * waits)
        with folder.claimed(overwrite=overwrite):
            standing = folder.trials()
            earlier = spent_on_trials(list(standing.values())) + spent_on_surveys(
                folder.run_files()
            )
            tracker = BudgetTracker(budget, earlier=earlier)
            tracker.check_prices(models)
            try:
                with closing(TrialModels(tracker)) as shared:
                    runner = TrialRunner(
                        folder, folder.design.prefix, shared, ray, backend, address
                    )
                    Dispatch(folder.design, standing, runner, on_progress).run(parallel or usual)
                with closing(TrialModels(tracker)) as shared:
                    ask_planned(folder, shared, "inline" if backend == "inline" else "process")
            finally:
                results = folder.write_tables()
        return results


def _changed(keys: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A plan's keys after `changes`. A key that is given one value is no longer swept."""
    sweep = table("sweep", keys.get("sweep", {}))
    fixed = table("settings", changes.get("settings", {}))
    fields = table("sweep.settings", sweep.get("settings", {}))
    sweep = {key: values for key, values in sweep.items() if key not in changes}
    sweep["settings"] = {name: values for name, values in fields.items() if name not in fixed}
    return merged(keys | {"sweep": sweep}, changes)


class Dispatch:
    """The queue of unfinished trials. It keeps a number of them running, and reports progress."""

    def __init__(
        self,
        design: Design,
        standing: dict[tuple[str, int], Trial],
        runner: TrialRunner,
        on_progress: Callable[[Progress], object],
    ) -> None:
        self._design, self._runner, self._on_progress = design, runner, on_progress
        self._running: dict[Future[Trial], ConditionSpec] = {}
        self._ready: deque[tuple[ConditionSpec, int]] = deque()
        self._after_prefix: dict[int, list[ConditionSpec]] = {}
        self._total = len(design.variants) * len(design.manifest.seeds)
        self._counts = {"finished": self._total, "failed": 0, "stopped": 0}
        prefix = design.prefix
        # Seed by seed, so that an experiment which is cut short has whole pairs.
        for seed in design.manifest.seeds:
            due = [
                a
                for a in design.variants
                if standing[a.condition.folder, seed].status != "finished"
            ]
            self._counts["finished"] -= len(due)
            if due and prefix and standing[prefix.condition.folder, seed].status != "finished":
                self._after_prefix[seed], due = due, [prefix]
            self._ready.extend((variant, seed) for variant in due)

    def run(self, parallel: int) -> None:
        with ThreadPoolExecutor(parallel, "townsim-trial") as pool:
            try:
                while self._ready or self._running:
                    while self._ready and len(self._running) < parallel:
                        variant, seed = self._ready.popleft()
                        self._running[pool.submit(self._play, variant, seed)] = variant
                    check_cancelled()
                    self._tell(None)
                    for future in wait(self._running, _REPORT_EVERY, FIRST_COMPLETED).done:
                        self._ended(self._running.pop(future), future.result())
            finally:
                self._runner.models.stop()

    def _play(self, variant: ConditionSpec, seed: int) -> Trial:
        trial = self._runner.play(variant, seed)
        self._runner.folder.save(variant, trial)
        return trial

    def _ended(self, variant: ConditionSpec, trial: Trial) -> None:
        if variant is not self._design.prefix:
            self._counts[trial.status] += 1
            self._tell(trial)
        elif trial.status == "finished":
            self._ready.extendleft((a, trial.seed) for a in self._after_prefix[trial.seed][::-1])
        else:
            folder, error = self._runner.folder, f"in the shared prefix, {trial.error}"
            for branch in self._after_prefix[trial.seed]:
                lost = folder.measure(branch, trial.seed, trial.status, error)
                folder.save(branch, lost)
                self._ended(branch, lost)

    def _tell(self, ended: Trial | None) -> None:
        self._on_progress(
            Progress(
                total=self._total,
                **self._counts,
                running=len(self._running),
                usage=self._runner.models.tracker.spent,
                ended=ended,
            )
        )


def spent_on_trials(trials: list[Trial]) -> Usage:
    return Usage(
        calls=sum(trial.calls for trial in trials),
        prompt_tokens=sum(trial.prompt_tokens for trial in trials),
        completion_tokens=sum(trial.completion_tokens for trial in trials),
        cost=cost_of(trials),
    )


def forecast(design: Design, standing: dict[tuple[str, int], Trial]) -> Forecast:
    """An estimate of the model calls that are still to come. It makes none."""
    parts = []
    for variant in filter(None, (design.prefix, *design.variants)):
        trials = [standing[variant.condition.folder, seed] for seed in design.manifest.seeds]
        start = variant.start or 0
        left = sum(
            variant.spec.ticks - max(t.ticks, start) for t in trials if t.status != "finished"
        )
        if left > 0 and not variant.spec.is_rule_based:
            if finished := [trial for trial in trials if trial.status == "finished"]:
                one = _like(finished)
            else:
                with located(f"condition {variant.condition.name}"):
                    one = _trial_usage(variant, design.prefix, trials[0].seed)
            parts.append(one.times(left / (variant.spec.ticks - start)))
    return Forecast.sum(parts)


def _like(finished: list[Trial]) -> Forecast:
    """The usage to expect of one more trial. The range narrows as more have finished."""
    usages = sorted(
        (spent_on_trials([trial]) for trial in finished), key=lambda usage: usage.tokens
    )
    slack, mean = 1 + 0.5 / len(usages), scaled(spent_on_trials(finished), 1 / len(usages))
    return Forecast.of(scaled(usages[0], 1 / slack), mean, scaled(usages[-1], slack), measured=True)


def _trial_usage(variant: ConditionSpec, prefix: ConditionSpec | None, seed: int) -> Forecast:
    """The usage to expect of one trial. A short rule-based run shows how many act in a tick."""
    spec, ticks = variant.spec, variant.spec.ticks - (variant.start or 0)
    settings = (prefix.spec.settings if prefix else {}) | spec.settings
    options = {"seed": seed, "settings": settings, "backend": "process", **spec.options}
    activity = 1.0
    with tempfile.TemporaryDirectory() as folder:
        # The trial itself will tell of an error. Here, `step()` also lacks its model.
        with suppress(WorldError, UsageError):
            with Simulation(spec.world, out=Path(folder, "rules.db"), **options) as sim:
                agents = sim.summary.agents
                played = sim.run(min(ticks, _SAMPLE_TICKS)).ticks
            with reading(sim.path) as sample:
                turns = sample.count_turns()
            if turns:
                activity = turns / max(played * agents, 1)
        turns_each = activity * ticks
        try:
            out = Path(folder, "model.db")
            with Simulation(spec.world, model=spec.model, out=out, **options) as sim:
                usage = sim.estimate(math.ceil(turns_each))
        except WorldError:
            guess = Usage(calls=round(spec.options["agents"] * turns_each))
            return Forecast.of(guess, guess, guess)
    return usage.times(turns_each / math.ceil(turns_each))
