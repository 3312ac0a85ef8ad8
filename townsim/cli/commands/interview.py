"""`townsim interview`: asks the characters of a run a question, and prints their answers."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from townsim.cli import options as o
from townsim.cli import process
from townsim.cli.options import BudgetOptions, OtherModelOptions, RuntimeFlags, grouped
from townsim.errors import UsageError
from townsim.util import count

if TYPE_CHECKING:
    from townsim.agents.models.base import Usage
    from townsim.orchestrator.simulation.interview import InterviewAnswer


app = typer.Typer()


@app.command("interview")
@grouped
def ask(
    file: o.RunFile,
    question: Annotated[str, typer.Argument(metavar="QUESTION", help="What to ask, in quotes.")],
    *,
    agent: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Whom to ask. Repeatable. [default: everyone]"),
    ] = None,
    tick: Annotated[
        int | None, typer.Option(metavar="N", help="At the end of this tick. [default: the last]")
    ] = None,
    returns: Annotated[
        Literal["str", "int", "float", "bool", "list"] | None,
        typer.Option(help="The type of an answer. [default: str]"),
    ] = None,
    choice: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="One possible answer. Repeatable.")
    ] = None,
    models: OtherModelOptions,
    budget: BudgetOptions,
    runtime: RuntimeFlags,
    as_json: o.Json = False,
) -> int:
    """Ask characters a question, without changing the run. This runs the code in the file."""
    from townsim.agents.models.budget import BudgetTracker
    from townsim.cli.display.text import to_json
    from townsim.cli.driver import logging_to
    from townsim.cli.models import Models
    from townsim.cli.reopening import settings_of
    from townsim.orchestrator.simulation.interview import interview
    from townsim.runs.experiment import is_experiment

    answer_type = _answer_type(returns, choice)
    if is_experiment(file):
        raise UsageError(
            f"{file} is an experiment. Give one trial's file, or use `townsim survey`."
        )
    out = process.reserve_stdout()
    settings, limits = settings_of(file), budget.cost_control(agreed=True).budget

    def warn(text: str) -> None:
        process.complain(f"warning: {text}")

    with logging_to(warn):
        chosen = Models(models.flags(), settings, limits.calls)
    BudgetTracker(limits).check_prices(chosen.all)
    options = runtime.options(settings)
    if runtime.backend is None and runtime.address is None:
        options["backend"] = "process"  # the same answers, seconds sooner
    with process.progress() as show, logging_to(warn):
        show(f"Asking in {file}")
        try:
            answers = interview(
                file,
                question,
                agent=agent,
                tick=tick,
                returns=answer_type,
                model=chosen.assignment,
                budget=limits,
                **options,
            )
        except UsageError as error:
            raise UsageError(str(error).replace("Give a model", "Give --model NAME")) from None
    responses, cost = list(answers.values()), limits.cost_of(chosen.usage)
    cost = cost if chosen.usage.tokens else 0.0
    if as_json:
        fields = {
            "question": question,
            "answers": [{k: v for k, v in vars(r).items() if k != "usage"} for r in responses],
            "model_calls": chosen.calls,
            "tokens": chosen.usage.tokens,
        }
        print(to_json(fields | {"cost": cost}), file=out, flush=True)
    else:
        lines = [
            *_lines(question, responses, answer_type),
            _spent(chosen.calls, chosen.usage, cost),
        ]
        print(*lines, sep="\n", file=out, flush=True)
    if failed := [each for each in responses if each.error is not None]:
        process.complain(f"{len(failed):,} of {len(responses):,} gave no answer: {failed[0].error}")
    return process.STOPPED if failed else 0


def _answer_type(returns: str | None, choices: list[str] | None) -> Any:
    from townsim.orchestrator.simulation.questions import ANSWER_TYPES

    if not choices:
        return ANSWER_TYPES[returns or "str"]
    if returns is not None or len(set(choices)) < 2:
        raise UsageError("give --choice at least twice, for different answers, and no --returns.")
    return Literal[tuple(choices)]


def _lines(question: str, responses: "list[InterviewAnswer]", returns: Any) -> Iterator[str]:
    from statistics import fmean

    from townsim.cli.display.text import fit, number, one_line, to_json

    if not responses:
        yield "The world has no characters in that tick."
        return
    yield one_line(f"After tick {responses[0].tick}: {question}")
    for each in responses:
        said = each.value if isinstance(each.value, str) else to_json(each.value)
        said = said if each.error is None else f"(no answer: {each.error})"
        yield f"  {fit(each.agent, 60)}: {one_line(said)}"
    values = [each.value for each in responses if each.error is None]
    if len(values) > 1 and returns in (int, float):
        if max(map(abs, values)) < 1e300:
            low, mean, high = map(number, (min(values), fmean(values), max(values)))
            yield f"Mean {mean}, from {low} to {high}"
    elif len(values) > 1 and returns not in (str, list[str]):
        tally = Counter(v if isinstance(v, str) else to_json(v) for v in values).most_common()
        yield one_line(" · ".join(f"{value}: {times:,}" for value, times in tally))
    if stand_ins := sum(each.stand_in for each in responses):
        who = count(stand_ins, "character")
        yield f"The model spoke for {who} that it had not played. Such answers are its guesses."


def _spent(calls: int, usage: "Usage", cost: float | None) -> str:
    from townsim.util import money

    price = f" · cost {money(cost)}" if usage.tokens else ""
    return f"{count(calls, 'model call')} · {count(usage.tokens, 'token')}{price}"
