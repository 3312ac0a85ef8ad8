"""`townsim serve`: shows a new run or a run file live in a browser."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from townsim.cli import options as o
from townsim.cli.commands.run import TICKS, Setup
from townsim.cli.options import (
    Continuing,
    GrantFlags,
    Listening,
    OtherModelOptions,
    RunBudgetOptions,
    RuntimeFlags,
    grouped,
)

app = typer.Typer()


@app.command(cls=o.TakesInterventions)
@grouped
def serve(
    source: Annotated[
        str, typer.Argument(metavar="WORLD", help="A world, as for `run`, or a run file.")
    ],
    *,
    listening: Listening,
    ticks: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help=f"How many ticks to plan. [default: {TICKS}, or as recorded]"
        ),
    ] = None,
    setup: Setup,
    models: o.ModelOptions,
    stand_in: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The model that answers interviews for the rule-based."),
    ] = None,
    play: o.Play = None,
    budget: RunBudgetOptions,
    yes: o.Yes = False,
    backend: Annotated[
        o.BackendName | None,
        typer.Option(help="Where the world lives. [default: ray, or process for a run file]"),
    ] = None,
    address: o.Address = None,
    grants: GrantFlags,
    pace: o.Pace = o.PACE,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the links as one JSON object, on the first line.")
    ] = False,
) -> int:
    """Watch a world in a browser: pause it, ask, intervene and fork."""
    from townsim.cli.server.server import Server

    speaker = None if stand_in is None else replace(models, model=[stand_in]).flags()
    if speaker is not None and not models.model:
        models = o.ModelOptions()  # the server and its settings are the stand-in's
    shared = Continuing(
        ticks=ticks,
        play=play,
        models=OtherModelOptions(**vars(models)),
        budget=budget,
        yes=yes,
        runtime=RuntimeFlags(backend=backend, address=address, grants=grants),
        pace=pace,
        as_json=as_json,
    )
    file = _run_file(source, setup)
    with Server(listening, shared, speaker, playing=False) as server:
        if file is not None:
            return server.show(file)
        return server.drive(setup.flags(source, TICKS if ticks is None else ticks, shared).plan)


def _run_file(source: str, setup: Setup) -> Path | None:
    """The file that `source` names, unless it names a world."""
    path = Path(source).expanduser()
    if o.names_a_world(source) or not (path.suffix == ".db" or path.exists()):
        return None
    o.refuse_given(setup, f"is for a new run, and {source} is a run file")
    return path
