"""`townsim fork`: branches a run, runs the branch, and compares it with its parent."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from townsim.cli import options as o
from townsim.cli.options import Continuing, grouped
from townsim.errors import UsageError

if TYPE_CHECKING:
    from townsim.cli.plan import Plan


app = typer.Typer()


@app.command()
@grouped
def fork(
    file: o.RunFile,
    *,
    tick: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Branch from the end of this tick. [default: before what is left out]"
        ),
    ] = None,
    do: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE", help="Run code there as the orchestrator. Repeatable."),
    ] = None,
    without_cell: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Leave out this cell, as `why` numbers it. Repeatable."),
    ] = None,
    without_agent: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave out this character's later turns. Repeatable."),
    ] = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    flags: Continuing,
) -> int:
    """Branch a run, run the branch, and say what changed. This runs the code in the file."""
    from townsim.cli.driver import drive
    from townsim.cli.reopening import continuing_plan
    from townsim.orchestrator.simulation.simulation import Simulation

    if tick is None and not (without_cell or without_agent):
        raise UsageError("give --tick N to branch from, or --without-cell or --without-agent.")
    branch = partial(
        Simulation.fork,
        tick=tick,
        do=do or (),
        without_cell=without_cell or (),
        without_agent=without_agent or (),
        out=out,
        overwrite=overwrite,
    )

    def plan() -> "Plan":
        return replace(continuing_plan(file, flags, branch), parent=file)

    return drive(plan, pace=flags.pace, as_json=flags.as_json)
