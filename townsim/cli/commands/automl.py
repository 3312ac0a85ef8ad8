"""`townsim automl`: has a team of agents train a model on a table."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from townsim.cli import options as o
from townsim.errors import UsageError
from townsim.util import count

if TYPE_CHECKING:
    from townsim.worlds.automl.result import Result, Step

app = typer.Typer()
_LEADERS = 6


def _column(about: str) -> Any:
    return typer.Option(metavar="COLUMN", help=about)


@app.command()
def automl(
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help="A CSV, xlsx or Parquet file.", readable=False)
    ],
    target: Annotated[str, _column("What to predict.")],
    goal: Annotated[
        str, typer.Option(metavar="TEXT", help="What the predictions are for. A --model reads it.")
    ] = "",
    describe: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=TEXT", help="What a column means. Repeatable."),
    ] = None,
    dictionary: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="A CSV or xlsx file of columns and their meanings."
        ),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(metavar="M", help="Such as f1, auc or rmse. [default: accuracy, or r2]"),
    ] = None,
    time: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            callback=o.positive,
            help="The budget. [default: 30; 120 with --model; 600 with --write-code]",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For the splits and the search.")] = 0,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Where to save, or to resume. [default: a new one in runs/]"
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier result in --out.")
    ] = False,
    task: Annotated[
        Literal["classification", "regression"] | None,
        typer.Option(help="Classes or amounts. [default: by the target and the metric]"),
    ] = None,
    group: Annotated[str | None, _column("Keep rows together that share this value.")] = None,
    order_by: Annotated[
        str | None, _column("Split in time: learn from rows that are earlier in it.")
    ] = None,
    keep: Annotated[
        list[str] | None, _column("Never drop it as an identifier or a leak. Repeatable.")
    ] = None,
    drop: Annotated[list[str] | None, _column("Do not learn from it. Repeatable.")] = None,
    refit: Annotated[
        bool, typer.Option("--refit", help="Once it is scored, fit the model on all rows.")
    ] = False,
    sheet: o.Sheet = None,
    encoding: o.TableEncoding = None,
    decimal: o.DecimalMark = None,
    dates: o.DateOrder = None,
    na_labels: Annotated[
        Literal["class", "missing"] | None,
        typer.Option(help="What a target such as NA or - is, if it is unclear."),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop after this many rounds.")
    ] = None,
    trainers: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="How many at once. [default: one for each core, 2 to 4]"
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A language model whose ideas join the search."),
    ] = None,
    write_code: Annotated[
        bool,
        typer.Option(
            "--write-code",
            help="Let the --model write feature and model code, which runs confined. "
            "If that wins, model.pkl holds the code, and runs it when it predicts.",
        ),
    ] = False,
    attempts: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="How many scripts it may write. [default: 12]"),
    ] = None,
    models_file: o.ModelsFile = None,
    base_url: o.BaseUrl = None,
    temperature: o.Temperature = None,
    reply_tokens: o.ReplyTokens = None,
    max_calls: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="After this many, the rules go on alone.")
    ] = None,
    backend: Annotated[
        Literal["ray", "process", "inline"], typer.Option(help="Where the agents work.")
    ] = "ray",
    address: o.Address = None,
    as_json: o.Json = False,
) -> int:
    """Have a team of agents train a model on a table."""
    from townsim.agents.models.base import money_spent
    from townsim.agents.models.named import chosen_file
    from townsim.cli.display.text import to_json
    from townsim.cli.models import ModelFlags, Models
    from townsim.cli.process import reserve_stdout
    from townsim.worlds.automl import automl

    flags = ModelFlags(
        [] if model is None else [model], base_url, temperature, reply_tokens, models_file
    )
    if flags.names().keys() - {"Character"}:
        raise UsageError("--model takes one NAME here, for the whole team.")
    names = flags.names().values()
    if write_code and not (reply_tokens or any(map(chosen_file(models_file).has_cap, names))):
        # The usual cap would cut a script off.
        flags = replace(flags, reply_tokens=o.REASONING_REPLY_TOKENS)
    models = Models(flags, most_calls=max_calls)
    stdout = reserve_stdout()
    result = automl(
        data,
        target,
        goal=goal,
        describe=dict(map(_meaning, describe or ())),
        dictionary=dictionary,
        metric=metric,
        task=task,
        time=time,
        rounds=rounds,
        seed=seed,
        group=group,
        order_by=order_by,
        keep=keep or (),
        drop=drop or (),
        refit=refit,
        model=models.all[0] if models.all and max_calls != 0 else None,
        write_code=write_code,
        attempts=attempts,
        trainers=trainers,
        backend=backend,
        address=address,
        out=out,
        overwrite=overwrite,
        sheet=sheet,
        encoding=encoding,
        decimal=decimal,
        dates=dates,
        na_labels=na_labels,
        on_step=_show,
    )
    cost = money_spent(models.usage)
    spent = {"model_calls": models.calls, "tokens": models.usage.tokens, "cost": cost}
    text = (
        to_json(result.summary() | spent)
        if as_json
        else _summary(result, model, models.calls, cost)
    )
    print(text, file=stdout, flush=True)
    return 0


def _meaning(text: str) -> tuple[str, str]:
    column, equals, meaning = text.partition("=")
    if not equals:
        raise UsageError(
            f"--describe takes COLUMN=TEXT, not {text!r:.60}. For a file, use --dictionary."
        )
    return column.strip(), meaning


def _show(step: "Step") -> None:
    from townsim.cli.display.text import fit

    who = f"{step.agent} (rule-based)" if step.played_by == "rules" else step.agent
    print(fit(f"[round {step.round}] {who}: {step.did}", 200), file=sys.stderr, flush=True)


def _summary(result: "Result", model: str | None, calls: int, cost: float | None) -> str:
    from townsim.cli.display.text import one_line, printable, short_path
    from townsim.cli.models import costing
    from townsim.worlds.automl.result import rounded

    leaderboard = result.leaderboard
    always = leaderboard["name"].isin(["blend", "default boosting", "baseline"]) | (
        leaderboard["weight"] > 0
    )
    lines = [
        "",
        f"Cross-validated {result.metric} (all {len(leaderboard)} are in leaderboard.csv):",
    ]
    lines.append(f"  {'score':>11}  weight  {'candidate':<18}  ideas from")
    for row in leaderboard[always | (leaderboard.index < _LEADERS)].to_dict("records"):
        weight = f"{row['weight']:.0%}" if row["weight"] else ""
        line = f"  {rounded(row['score']):>11}  {weight:>6}  {row['name']:<18}  {row['ideas_from']}"
        lines.append(printable(line.rstrip()))
    facts = [f"Dropped {name} ({reason})." for name, reason in result.dropped.items()]
    facts += [f"Feature: {formula}" for formula in result.features.values()]
    if falls := [f"{name} {rounded(x)}" for name, x in result.importances.items() if x > 0]:
        facts.append(f"Most important, by the fall in the score: {', '.join(falls[:_LEADERS])}.")
    facts += result.notes
    if model is None:
        facts.append("The agents were rule-based: no language model was called.")
    else:
        fell = ", ".join(f"{step.agent} in round {step.round}" for step in result.fell_back)
        facts.append(
            f"{model} had {count(calls, 'call')}{costing(cost)}. "
            f"Fell back to the rules: {fell or 'none'}."
        )
    facts.append(
        f"{result.metric} on {count(len(result.hold_out), 'held-out row')}: "
        f"{rounded(result.score)} (baseline {rounded(result.baseline)}), in {result.seconds:.0f} s."
    )
    saved = printable(f"The model is in {short_path(result.model_file)}")
    return "\n".join([*lines, "", *map(one_line, facts), saved])
