"""Reads an experiment's folder, and estimates means over seeds. Nothing in the folder is run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

import msgspec

from townsim.errors import UsageError
from townsim.runs.answers import SurveyAnswer
from townsim.runs.panel import check_found, checked_fields, checked_ticks, read_panel
from townsim.runs.run import Run
from townsim.util import PathLike

FORMAT = 1
MANIFEST = "experiment.json"
TRIALS = "trials"
SURVEY = "survey.json"
MOST_BYTES = 2**28
Status = Literal["finished", "failed", "stopped", "waiting"]
T = TypeVar("T")


class Condition(msgspec.Struct, frozen=True, kw_only=True):
    """One variant of an experiment's setup, which is run once for each seed."""

    name: str
    folder: str
    """Where its trials are, under `trials/`."""
    players: str
    """`rule-based`, or the models' names, each marked if it is scripted."""
    varies: dict[str, Any] = {}
    """What sets it apart from the other conditions, by keys such as `settings.catch`."""
    recipe: dict[str, Any] = {}
    """All that decides its trials, so that a changed plan is not taken for the same."""


PREFIX = Condition(name="the shared prefix", folder="_prefix", players="")


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `experiment.json`: the question, the seeds and the conditions."""

    format: int = FORMAT
    name: str
    question: str = ""
    world: str
    seeds: list[int]
    baseline: str
    conditions: list[Condition]
    metrics: list[str] = []
    """The metrics that the plan asks about. An empty list means all."""
    branch_tick: int | None = None
    """The end of the prefix that all conditions share, if there is one."""


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    """The record of one condition with one seed. A `stopped` trial can be resumed."""

    condition: str
    seed: int
    status: Status = "waiting"
    error: str = ""
    ticks: int = 0
    cells: int = 0
    failed_cells: int = 0
    problems: int = 0
    """Steps that gave no cell, such as unusable replies."""
    calls: int = 0
    """Model calls made for this trial. Those of a shared prefix are not among them."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_off: int = 0
    """Replies that ran out of tokens."""
    state_hash: str = ""
    run_file: str = ""
    """The path, relative to the experiment's folder."""
    stepped_down: int = 0
    """Agents that `auto` moved from code to a menu, which confounds a comparison."""
    cost: float | None = None
    """What its calls cost in money. None if a model's price is unknown."""
    series: dict[str, list[float | None]] = {}
    """Each metric at each tick from 0. None stands for no value, or one that is not finite."""

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    @property
    def metrics(self) -> dict[str, float | None]:
        """Each metric as of the last tick."""
        return {name: values[-1] for name, values in self.series.items() if values}


def cost_of(trials: list[Trial]) -> float | None:
    """What these trials cost together. None if the price of any of their calls is unknown."""
    costs = [trial.cost for trial in trials if trial.tokens]
    return None if None in costs else sum(filter(None, costs), 0.0)


class SurveyRecord(msgspec.Struct):
    """The contents of `survey.json`: the answers to the plan's survey, and why it stopped."""

    answers: list[SurveyAnswer]
    error: str = ""


class _Version(msgspec.Struct):
    """A manifest's format number alone, which is read before the rest."""

    format: int


def run_file(folder: str, seed: int) -> str:
    """The path of a trial's run file. The trial's record lies beside it, as `.json`."""
    return f"{TRIALS}/{folder}/seed-{seed}.db"


def read_record(path: Path, kind: type[T]) -> T:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UsageError(f"{path} is larger than {MOST_BYTES // 2**20} MB.")
        text = path.read_text(encoding="utf-8-sig")
        if kind is Manifest and (found := msgspec.json.decode(text, type=_Version).format) > FORMAT:
            raise UsageError(
                f"{path} has format {found}, and this townsim reads {FORMAT}. Upgrade townsim."
            )
        return msgspec.json.decode(text, type=kind)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or is not an experiment's: {error}.") from None


def read_trial(experiment: Path, condition: Condition, seed: int) -> Trial:
    record = (experiment / run_file(condition.folder, seed)).with_suffix(".json")
    if record.is_file():
        return read_record(record, Trial)
    return Trial(condition=condition.name, seed=seed)


CONFIDENCE = 0.95
FEW_SEEDS = 10
"""With fewer seeds, an interval misses the true mean clearly more often than it says."""
RESAMPLES = 4_000
_AT_ONCE = 250  # samples resampled together, which bounds the memory


class Interval(NamedTuple):
    """A sample's mean with its percentile bootstrap interval.

    `n` counts the finite values. Without any there is no mean, and with one no interval.
    """

    n: int
    mean: float | None
    low: float | None
    high: float | None


def intervals(samples: Sequence[Sequence[float | None]]) -> list[Interval]:
    """An interval for each sample. Draws depend only on size, so equal data give equal figures."""
    import numpy as np  # slow to import, and the page of a run has no need of it

    finite = [values[np.isfinite(values)] for values in (np.array(s, float) for s in samples)]
    found = [Interval(len(v), float(v[0]) if len(v) else None, None, None) for v in finite]
    by_size: dict[int, list[int]] = defaultdict(list)
    for position, values in enumerate(finite):
        if len(values) > 1:
            by_size[len(values)].append(position)
    tail = (1 - CONFIDENCE) / 2
    for n, positions in by_size.items():
        # RandomState's stream is frozen across numpy's versions, and Generator's is not.
        weights = np.random.RandomState(n).multinomial(n, [1 / n] * n, RESAMPLES) / n
        for start in range(0, len(positions), _AT_ONCE):
            chunk = positions[start : start + _AT_ONCE]
            table = np.array([finite[position] for position in chunk])
            # Measured from the first value, a constant sample has no rounding error.
            offsets = table - table[:, :1]
            low, high = np.quantile(offsets @ weights.T, [tail, 1 - tail], axis=1)
            rows = np.column_stack([offsets.mean(axis=1), low, high]) + table[:, :1]
            for position, row in zip(chunk, rows.tolist(), strict=True):
                found[position] = Interval(n, *row)
    return found


@dataclass(frozen=True)
class Measurement:
    """A metric at the end of one trial."""

    condition: str
    seed: int
    metric: str
    value: float | None
    stepped_down: int = 0
    """The trial's agents that `auto` moved from code to a menu."""


@dataclass(frozen=True)
class Estimate:
    """The mean over `n` seeds, and its 95% bootstrap interval. One seed gives no interval."""

    condition: str
    metric: str
    n: int
    mean: float | None
    low: float | None
    high: float | None
    stepped_down: int = 0
    """The condition's trials in which `auto` moved an agent from code to a menu."""


@dataclass(frozen=True)
class Contrast:
    """The mean of a condition minus the baseline, over the `n` seeds that both finished."""

    condition: str
    baseline: str
    metric: str
    n: int
    mean: float | None
    low: float | None
    high: float | None
    stepped_down: int = 0
    """The trials of either side in which `auto` moved an agent from code to a menu."""


@dataclass(frozen=True)
class Point:
    """An `Estimate` at one tick."""

    condition: str
    metric: str
    tick: int
    n: int
    mean: float | None
    low: float | None
    high: float | None


def _rows(
    kind: Callable[..., T], keys: Sequence[tuple[Any, ...]], samples: Sequence[Sequence[Any]]
) -> list[T]:
    return [kind(*key, *each) for key, each in zip(keys, intervals(samples), strict=True)]


def is_experiment(path: PathLike) -> bool:
    """Whether this is an experiment's folder, or its manifest."""
    given = Path(path).expanduser()
    return (given if given.name == MANIFEST else given / MANIFEST).is_file()


class ExperimentResults:
    """The results in an experiment's folder, as it was when opened.

    Only finished trials count in the figures. The lists of records go straight into
    `pandas.DataFrame`.
    """

    def __init__(self, path: PathLike) -> None:
        if not is_experiment(path):
            raise UsageError(f"{path} is not an experiment's folder: it has no {MANIFEST}.")
        given = Path(path).expanduser().absolute()
        self.path = given.parent if given.name == MANIFEST else given
        manifest = read_record(self.path / MANIFEST, Manifest)
        self.name = manifest.name
        self.question = manifest.question
        self.world = manifest.world
        self.seeds = manifest.seeds
        self.baseline = manifest.baseline
        self.branch_tick = manifest.branch_tick
        self.conditions = manifest.conditions
        self.trials = [
            read_trial(self.path, c, seed) for c in self.conditions for seed in self.seeds
        ]
        """Every planned trial, whatever its status."""
        shared = [] if self.branch_tick is None else self.seeds
        self.prefixes = [read_trial(self.path, PREFIX, seed) for seed in shared]
        """The run that each seed's conditions branch from, if they do."""
        self._finished: dict[str, dict[int, Trial]] = {each.name: {} for each in self.conditions}
        recorded: dict[str, object] = {}
        for trial in self.trials:
            if trial.status == "finished":
                self._finished.setdefault(trial.condition, {})[trial.seed] = trial
                recorded.update(trial.series)
        self.metrics = [name for name in manifest.metrics if name in recorded] or list(recorded)
        """Those that the plan asks about, or else all."""

    @classmethod
    def open(cls, path: PathLike) -> Self:
        return cls(path)

    @property
    def complete(self) -> bool:
        """Whether every trial has finished, and the plan's survey too."""
        return all(trial.status == "finished" for trial in self.trials) and not self._survey.error

    def table(self) -> list[Measurement]:
        """The tidy table: a row for each finished trial and each metric that it recorded."""
        return [
            Measurement(trial.condition, trial.seed, metric, value, trial.stepped_down)
            for trials in self._finished.values()
            for trial in trials.values()
            for metric, value in trial.metrics.items()
        ]

    def summary(self) -> list[Estimate]:
        """Each metric in each condition, at the trials' ends."""
        keys = [(name, metric) for metric in self.metrics for name in self._finished]
        samples = [list(self._ends(*key).values()) for key in keys]
        rows = _rows(Estimate, keys, samples)
        return [replace(row, stepped_down=self._stepped_down(row.condition)) for row in rows]

    def differences(self, baseline: str | None = None) -> list[Contrast]:
        """Each other condition minus the baseline, paired by seed."""
        baseline = self.baseline if baseline is None else baseline
        if baseline not in self._finished:
            raise UsageError(f"{baseline!r} is no condition. Give one of: {self._names}.")
        keys: list[tuple[str, str, str]] = []
        samples = []
        for metric in self.metrics:
            base = self._ends(baseline, metric)
            for name in self._finished:
                if name != baseline:
                    ends = self._ends(name, metric)
                    keys.append((name, baseline, metric))
                    samples.append([ends[seed] - base[seed] for seed in ends if seed in base])
        rows = _rows(Contrast, keys, samples)
        return [replace(r, stepped_down=self._stepped_down(r.condition, baseline)) for r in rows]

    def series(self, metric: str, *, points: int = 200) -> list[Point]:
        """A metric over time, at no more than `points` evenly spread ticks for each condition.

        A trial that ended early keeps its last value, or the mean would be of survivors alone.
        """
        if type(points) is not int or points < 2:
            raise UsageError(f"points must be a whole number from 2 up, not {points!r}.")
        keys: list[tuple[str, str, int]] = []
        samples = []
        for name, trials in self._finished.items():
            lines = [line for trial in trials.values() if (line := trial.series.get(metric))]
            if lines:
                last = max(map(len, lines)) - 1
                count = min(points, last + 1)
                for tick in (last * i // max(count - 1, 1) for i in range(count)):
                    keys.append((name, metric, tick))
                    samples.append([line[min(tick, len(line) - 1)] for line in lines])
        if not keys and self.metrics:
            raise UsageError(f"{metric!r} is no metric. Give one of: {', '.join(self.metrics)}.")
        return _rows(Point, keys, samples)

    def finished_runs(self) -> list[tuple[Trial, Run]]:
        """Each finished trial, with its run file."""
        folders = {each.name: each.folder for each in self.conditions}
        return [
            (trial, Run(self.path / run_file(folders[trial.condition], trial.seed)))
            for trial in self.trials
            if trial.status == "finished"
        ]

    def panel(
        self, fields: str | Iterable[str], *, ticks: Iterable[int] | None = None
    ) -> list[dict[str, Any]]:
        """`Run.panel` of each finished trial, with `condition` and `seed` before the rest."""
        names, wanted, known = checked_fields(fields), checked_ticks(ticks), set[str]()
        runs = self.finished_runs()
        rows = [
            {"condition": trial.condition, "seed": trial.seed} | row
            for trial, run in runs
            for row in read_panel(run.path, names, wanted, known)
        ]
        if runs:
            check_found(names, known)
        return rows

    def answers(self) -> list[SurveyAnswer]:
        """The answers to the plan's `survey`, from the waves that are complete."""
        return self._survey.answers

    @cached_property
    def _survey(self) -> SurveyRecord:
        path = self.path / SURVEY
        return read_record(path, SurveyRecord) if path.is_file() else SurveyRecord([])

    def report(self, out: PathLike | None = None, *, overwrite: bool = False) -> Path:
        """Writes the figures as one HTML page, by default in the folder, and gives its path."""
        from townsim.runs.report import write_report

        return write_report(self.path, out, overwrite=overwrite)

    def _stepped_down(self, *conditions: str) -> int:
        trials = (trial for name in conditions for trial in self._finished[name].values())
        return sum(bool(trial.stepped_down) for trial in trials)

    def _ends(self, condition: str, metric: str) -> dict[int, float]:
        lines = {
            seed: trial.series.get(metric) for seed, trial in self._finished[condition].items()
        }
        return {seed: end for seed, line in lines.items() if line and (end := line[-1]) is not None}

    @property
    def _names(self) -> str:
        return ", ".join(self._finished)

    def __repr__(self) -> str:
        return f"ExperimentResults.open({str(self.path)!r})"
