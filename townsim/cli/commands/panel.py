"""`townsim panel`: prints chosen fields of each character at each tick, as a tidy table."""

import sys
from typing import Annotated

import typer

from townsim.cli import options as o

app = typer.Typer()


@app.command()
def panel(
    source: o.RunOrExperiment,
    fields: Annotated[
        list[str], typer.Argument(metavar="FIELD...", help="Fields of the characters.")
    ],
    tick: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=0, help="Only this tick. Repeatable. [default: all]"),
    ] = None,
    as_json: o.Json = False,
) -> int:
    """Print characters' fields at the end of each tick, as CSV. No code is run."""
    from townsim.cli import process
    from townsim.cli.display.text import printable, to_json
    from townsim.runs.answers import as_cell
    from townsim.runs.experiment import ExperimentResults, is_experiment
    from townsim.runs.run import Run
    from townsim.util import csv_table

    rows = (ExperimentResults if is_experiment(source) else Run)(source).panel(fields, ticks=tick)
    if as_json:
        print(to_json({"rows": rows}))
    elif rows:
        table = csv_table(rows[0], (map(as_cell, row.values()) for row in rows)).decode()
        print(printable(table) if sys.stdout.isatty() else table, end="")
    else:
        process.complain("there are no rows: no finished run has reached such a tick.")
    return 0
