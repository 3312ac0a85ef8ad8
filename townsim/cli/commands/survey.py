"""`townsim survey`: puts a questionnaire to a run or an experiment, and writes the answers."""

from pathlib import Path
from typing import Annotated

import typer

from townsim.cli import options as o
from townsim.cli import process
from townsim.cli.options import BudgetOptions, OtherModelOptions, RuntimeFlags, grouped
from townsim.util import count

app = typer.Typer()


@app.command()
@grouped
def survey(
    source: o.RunOrExperiment,
    items: Annotated[Path, typer.Argument(metavar="ITEMS", help="The questionnaire, as TOML.")],
    *,
    tick: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="A wave. Repeatable. [default: the file's, or the last]"),
    ] = None,
    agent: Annotated[
        list[str] | None,
        typer.Option(metavar="WHO", help="A name or a kind. Repeatable. [default: everyone]"),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Discard the answers that are kept, and ask anew.")
    ] = False,
    models: OtherModelOptions,
    budget: BudgetOptions,
    runtime: RuntimeFlags,
    as_json: o.Json = False,
) -> int:
    """Ask typed items in waves, and print the answers as CSV. Run it again to resume."""
    from townsim.agents.models.budget import BudgetTracker
    from townsim.cli.display.text import printable, to_json
    from townsim.cli.driver import logging_to
    from townsim.cli.models import Models, costing
    from townsim.orchestrator.experiments.questionnaire import questionnaire
    from townsim.orchestrator.experiments.survey import Subject, Survey, has_models, runs_in
    from townsim.orchestrator.simulation.simulation import SimulationOptions
    from townsim.runs.answers import answers_as_csv
    from townsim.runtime.options import RuntimeOptions

    out = process.reserve_stdout()
    asked = questionnaire(items, Path(), ticks=tick, agent=agent)
    limits = budget.cost_control(agreed=True).budget
    chosen: dict[str, Models] = {}
    subjects = []
    with logging_to(lambda text: process.complain(f"warning: {text}")):
        for condition, run in runs_in(source):
            settings, assignment = run.settings, None
            if has_models(settings):
                if (key := repr(settings["models"])) not in chosen:
                    chosen[key] = Models(models.flags(), settings, limits.calls)
                    BudgetTracker(limits).check_prices(chosen[key].all)
                assignment = chosen[key].assignment
            # The process backend gives the same answers, seconds sooner.
            place = RuntimeOptions(**runtime.options({"backend": "process"}))
            subjects.append(Subject(run, condition, assignment, SimulationOptions(runtime=place)))
        asking = Survey(asked, subjects, limits, overwrite=overwrite)
        with process.progress() as show:
            answers = asking.carry_out(lambda done, waves: show(f"Wave {done + 1:,} of {waves:,}"))
    spent = asking.tracker.spent
    cost = limits.cost_of(spent) if spent.tokens else 0.0
    if as_json:
        facts = {"model_calls": spent.calls, "tokens": spent.tokens, "cost": cost}
        print(to_json({"answers": list(map(vars, answers))} | facts), file=out, flush=True)
    else:
        table = answers_as_csv(answers).decode()
        print(printable(table) if out.isatty() else table, end="", file=out, flush=True)
        price = costing(cost) if spent.tokens else ""
        process.complain(
            f"{count(len(answers), 'answer')}, for {count(spent.calls, 'new model call')}{price}."
        )
    if missing := [each for each in answers if each.error is not None]:
        process.complain(f"{len(missing):,} of {len(answers):,} have no value: {missing[0].error}")
    return process.STOPPED if missing else 0
