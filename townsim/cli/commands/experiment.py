"""`townsim experiment`: its flags, its run, and the table and warnings that it prints."""

from __future__ import annotations

import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from townsim.cli import options as o
from townsim.cli import process
from townsim.errors import UsageError
from townsim.util import aligned, count, money

if TYPE_CHECKING:
    from townsim.agents.models.base import Usage
    from townsim.orchestrator.experiments.experiment import Experiment, Progress
    from townsim.runs.experiment import Contrast, Estimate, ExperimentResults, Trial
    from townsim.runtime.options import BackendName

app = typer.Typer()

_CAUSES_SHOWN = 5


def _count(about: str) -> object:
    return typer.Option(metavar="N", min=1, help=about)


def _limit(metavar: str, about: str) -> object:
    return typer.Option(metavar=metavar, min=0, help=about)


@app.command()
def experiment(
    plan: Annotated[
        str, typer.Argument(metavar="PLAN", help="PLAN.toml, or a built-in one such as commons.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Where to write, or to resume. [default: runs/NAME]"),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Discard the trials that the folder holds.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the plan and count the calls; run nothing.")
    ] = False,
    seeds: Annotated[int | None, _count("How many seeds. [default: the plan's]")] = None,
    agents: Annotated[int | None, _count("How many characters. [default: the plan's]")] = None,
    ticks: Annotated[int | None, _count("Most ticks in a trial. [default: the plan's]")] = None,
    assignments: o.Assignments = None,
    model: o.Models = None,
    models_file: o.ModelsFile = None,
    base_url: o.BaseUrl = None,
    interface: Annotated[
        o.Interface | None, typer.Option(help="How models act. [default: the plan's]")
    ] = None,
    temperature: o.Temperature = None,
    reply_tokens: o.ReplyTokens = None,
    max_calls: Annotated[
        int | None, _limit("N", "Most model calls of all trials together, earlier ones too.")
    ] = None,
    max_tokens: o.MaxTokens = None,
    max_cost: o.MaxCost = None,
    input_price: o.InputPrice = None,
    output_price: o.OutputPrice = None,
    yes: o.Yes = False,
    parallel: Annotated[
        int | None, _count("Trials at once. [default: one more than the cores, or 8 with models]")
    ] = None,
    backend: o.Backend = "ray",
    address: o.Address = None,
    as_json: o.Json = False,
) -> int:
    """Run a plan's conditions over seeds, and compare them. Run it again to resume."""
    from townsim.cli.models import ModelFlags

    names = ModelFlags(model or [], None, None, None).names()
    return ExperimentFlags(
        plan=plan,
        changes={
            "seeds": seeds,
            "agents": agents,
            "ticks": ticks,
            "model": names or None,
            "models": models_file and models_file.expanduser().absolute(),
            "base_url": base_url,
            "interface": interface,
            "temperature": temperature,
            "reply_tokens": reply_tokens,
        },
        assignments=assignments or [],
        limits={
            "calls": max_calls,
            "tokens": max_tokens,
            "cost": max_cost,
            "input_price": input_price,
            "output_price": output_price,
        },
        agreed=yes,
        out=out,
        overwrite=overwrite,
        dry_run=dry_run,
        parallel=parallel,
        backend=backend,
        address=address,
        as_json=as_json,
    ).run()


@dataclass(frozen=True, kw_only=True)
class ExperimentFlags:
    """The flags of one `townsim experiment`, and the run that they ask for."""

    plan: str
    changes: dict[str, Any]
    """The plan's keys that flags can give. None is one that was not given."""
    assignments: list[str]
    limits: dict[str, Any]
    agreed: bool
    out: Path | None
    overwrite: bool
    dry_run: bool
    parallel: int | None
    backend: BackendName
    address: str | None
    as_json: bool

    def run(self) -> int:
        from townsim.cli.display.text import one_line, to_json
        from townsim.cli.models import CostControl, agrees
        from townsim.runs.report import write_report

        output = process.reserve_stdout()  # the user's world may print
        told = sys.stderr if self.as_json else output

        def say(line: str) -> None:
            print(line, file=told, flush=True)

        experiment = self._load()
        with process.progress() as show:
            show("counting the calls to expect")
            expected = experiment.estimate(self.out, overwrite=self.overwrite, check=self.dry_run)
        cost_control = CostControl(experiment.budget, self.agreed)
        conditions, seeds = len(experiment.conditions), len(experiment.seeds)
        size = f"{count(conditions, 'condition')} by {count(seeds, 'seed')}"
        say(one_line(f"{experiment.name}: {size}, {count(conditions * seeds, 'trial')}."))
        players = ", ".join(dict.fromkeys(each.players for each in experiment.conditions))
        forecast = cost_control.forecast(expected) if expected.calls else "Expect no model calls."
        if expected.calls and not expected.measured:
            forecast += " It is fewer if trials end early, and more if turns take several steps."
        facts: dict[str, Any] = {"name": experiment.name, "trials": conditions * seeds}
        facts |= {"expected_calls": expected.calls, "expected_tokens": expected.tokens}
        facts["expected_cost"] = experiment.budget.cost_of(expected) if expected.calls else 0.0
        for end, usage in (("low", expected.low), ("high", expected.high)):
            cost = experiment.budget.cost_of(usage) if expected.calls else 0.0
            facts[f"expected_{end}"] = {"calls": usage.calls, "tokens": usage.tokens, "cost": cost}
        asks = not self.dry_run and cost_control.must_ask(expected)
        say(one_line(f"Players: {players}. {'' if asks else forecast}"))
        if self.dry_run or (asks and not agrees(forecast)):
            if self.as_json:
                print(to_json({"status": "planned", **facts}), file=output, flush=True)
            return 0 if self.dry_run else process.STOPPED

        results, calls = self._carry_out(experiment, say, is_guess=not expected.measured)
        page = write_report(results.path, results.path / "report.html")
        if self.as_json:
            print(to_json(facts | _as_json(results, calls, page)), file=output, flush=True)
        else:
            for line in _account(results, page):
                say(line)
        _warn(results, experiment)
        return 0 if results.complete else process.STOPPED

    def _load(self) -> Experiment:
        from townsim.cli.assignments import read_settings
        from townsim.orchestrator.experiments import Experiment
        from townsim.orchestrator.experiments.conditions import world_of
        from townsim.orchestrator.experiments.plan import read_plan

        changes = {key: value for key, value in self.changes.items() if value is not None}
        if self.assignments:
            keys, folder = read_plan(self.plan)
            world = changes["world"] = world_of(keys.get("world"), folder)
            changes["settings"] = read_settings(world, self.assignments)
        experiment = Experiment.load(self.plan, **changes)
        if "base_url" in changes and all(c.players == "rule-based" for c in experiment.conditions):
            raise UsageError("--base-url needs --model NAME: which of the server's models?")
        limits = {name: value for name, value in self.limits.items() if value is not None}
        experiment.budget = replace(experiment.budget, **limits)
        return experiment

    def _carry_out(
        self, experiment: Experiment, say: Callable[[str], None], *, is_guess: bool
    ) -> tuple[ExperimentResults, int]:
        from townsim.cli.display.text import one_line
        from townsim.cli.models import CostControl
        from townsim.runs.experiment import ExperimentResults

        latest: Progress | None = None
        on_terminal = sys.stderr.isatty()
        unmeasured = {each.name for each in experiment.conditions} if is_guess else set()

        def correct(trial: Trial, now: Progress) -> None:
            """Estimate again, once each condition has a finished trial to go by."""
            if trial.status != "finished" or trial.condition not in unmeasured:
                return
            unmeasured.remove(trial.condition)
            if not unmeasured and (expected := experiment.estimate(self.out)).calls:
                show("")
                forecast = CostControl(experiment.budget, True).forecast(expected, "more ")
                say(f"{forecast} That is corrected from the finished trials.")

        def watch(now: Progress) -> None:
            nonlocal latest
            if latest is None and now.finished:
                say(f"Resuming: {count(now.finished, 'trial')} had finished.")
            latest, done = now, now.finished + now.failed + now.stopped
            if now.ended:
                correct(now.ended, now)
            show(_progress_line(now))
            if (trial := now.ended) and not on_terminal:
                line = f"[{done}/{now.total}] {trial.condition}, seed {trial.seed}: {trial.status}"
                print(one_line(line), file=sys.stderr, flush=True)

        with process.progress() as show:
            show("starting")
            try:
                results = experiment.run(
                    self.out,
                    overwrite=self.overwrite,
                    parallel=self.parallel,
                    backend=self.backend,
                    address=self.address,
                    on_progress=watch,
                )
            except KeyboardInterrupt:
                if latest is None:
                    raise
                process.ignore_interrupts()
                results = ExperimentResults.open(self.out or experiment.folder)
        return results, latest.usage.calls if latest else 0


def _progress_line(now: Progress) -> str:
    filled = 20 * (now.finished + now.failed + now.stopped) // now.total
    parts = [f"{'━' * filled}{'─' * (20 - filled)} {now.finished}/{now.total}"]
    amounts = {"running": now.running, "failed": now.failed, "calls": now.usage.calls}
    parts += [f"{n:,} {what}" for what, n in amounts.items() if n]
    return " · ".join(
        parts if now.usage.cost is None else [*parts, f"cost {money(now.usage.cost)}"]
    )


def _spent(results: ExperimentResults) -> Usage:
    """The calls of all trials, shared prefixes and surveys."""
    from townsim.orchestrator.experiments.experiment import spent_on_trials
    from townsim.orchestrator.experiments.survey import spent_on_surveys

    runs = [results.path / trial.run_file for trial in results.trials if trial.run_file]
    return spent_on_trials(results.trials + results.prefixes) + spent_on_surveys(runs)


def _as_json(results: ExperimentResults, calls: int, page: Path) -> dict[str, Any]:
    import msgspec

    spent = _spent(results)
    statuses = Counter(trial.status for trial in results.trials)
    return {
        "status": "finished" if results.complete else "stopped",
        "finished": statuses["finished"],
        "failed": statuses["failed"],
        "model_calls": calls,
        "total_calls": spent.calls,
        "total_tokens": spent.tokens,
        "total_cost": spent.cost if spent.tokens else 0.0,
        "conditions": [
            {key: value for key, value in msgspec.structs.asdict(each).items() if key != "recipe"}
            for each in results.conditions
        ],
        "summary": [asdict(each) for each in results.summary()],
        "differences": [asdict(each) for each in results.differences()],
        "folder": str(results.path),
        "report": str(page),
    }


def _interval(row: Estimate | Contrast | None, *, signed: bool = False) -> str:
    from townsim.cli.display.text import number

    if row is None or row.mean is None:
        return ""
    mean = f"{'+' if signed and row.mean > 0 else ''}{number(row.mean)}"
    if row.low is None or row.high is None:
        return mean
    return f"{mean} [{number(row.low)}, {number(row.high)}]"


def _account(results: ExperimentResults, page: Path) -> Iterator[str]:
    from townsim.cli.display.text import fit, one_line, short_path
    from townsim.cli.models import costing
    from townsim.runs.experiment import FEW_SEEDS

    differences = {(each.metric, each.condition): each for each in results.differences()}
    versus = f"minus {fit(results.baseline, 40)}, by seed" if differences else ""
    rows, metric = [("metric", "condition", "n", "mean [95% interval]", versus)], None
    for each in (summary := results.summary()):
        title, metric = "" if each.metric == metric else fit(each.metric, 30), each.metric
        difference = _interval(differences.get((each.metric, each.condition)), signed=True)
        rows.append((title, fit(each.condition, 60), str(each.n), _interval(each), difference))
    yield ""
    if results.metrics:
        yield from [aligned(rows, len(rows[0])), ""]
        if any(1 < each.n < FEW_SEEDS for each in summary):
            yield f"With fewer than {FEW_SEEDS} seeds, an interval is narrower than it should be."
    elif any(trial.status == "finished" for trial in results.trials):
        yield "The world has no metrics(), so there is nothing to compare."
    if (spent := _spent(results)).calls:
        calls, price = count(spent.calls, "model call"), costing(spent.cost)
        yield f"Spent in all: {calls} and {spent.tokens:,} tokens{price}."
    size = _megabytes(results.path)
    large = f" ({size:,} MB; the figures need no .db of a finished trial)" if size >= 100 else ""
    yield one_line(f"Tables and run files: {shlex.quote(short_path(results.path))}{large}")
    if answers := results.answers():
        table = shlex.quote(short_path(results.path / "answers.csv"))
        yield one_line(f"Survey: {count(len(answers), 'answer')} in {table}")
    yield one_line(f"Figures: {shlex.quote(short_path(page))}")


def _troubles(trials: list[Trial]) -> Iterator[str]:

    cells = sum(trial.cells for trial in trials)
    if problems := sum(trial.problems for trial in trials):
        yield f"{count(problems, 'step')} gave no cell"
        if not cells:
            yield "no agent ever acted, so the figures are of an idle world"
    if failed := sum(trial.failed_cells for trial in trials):
        yield f"{failed:,} of {count(cells, 'cell')} failed"
    if cut := sum(trial.cut_off for trial in trials):
        yield f"{count(cut, 'call')} ran out of tokens (--reply-tokens allows longer replies)"
    if confounded := sum(bool(trial.stepped_down) for trial in trials):
        yield (
            f"agents stepped down from code to choice in {count(confounded, 'trial')}, which "
            "confounds the comparison (--interface code or choice treats all alike)"
        )


def _megabytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*.db")) // 10**6


def _warn(results: ExperimentResults, experiment: Experiment) -> None:
    """Warn of what the figures alone would hide."""
    from townsim.cli.display.text import fit
    from townsim.orchestrator.experiments.plan import nearest

    finished = [trial for trial in results.trials if trial.status == "finished"]
    recorded = dict.fromkeys(name for trial in finished for name in trial.series)
    for name in experiment.metrics if recorded else ():
        if name not in recorded:
            process.complain(f"no trial has the metric {name}. {nearest(name, recorded)}")
    for condition in results.conditions:
        own = [trial for trial in finished if trial.condition == condition.name]
        if troubles := ", and ".join(_troubles(own)):
            process.complain(f"in {condition.name}, {troubles}.")
    causes: dict[tuple[str, str], list[str]] = {}
    for trial in results.trials:
        if trial.status in ("failed", "stopped"):
            where = f"{trial.condition}, seed {trial.seed}"
            causes.setdefault((trial.status, trial.error), []).append(where)
    for (status, error), places in list(causes.items())[:_CAUSES_SHOWN]:
        first = f"first {places[0]}" if len(places) > 1 else places[0]
        process.complain(f"{count(len(places), 'trial')} {status} ({first}): {fit(error, 400)}")
    if len(finished) < len(results.trials):
        left = count(len(results.trials) - len(finished), "trial")
        process.complain(
            f"the figures leave out {left} (see trials.csv). To carry on, run the command again "
            "without --overwrite."
        )
