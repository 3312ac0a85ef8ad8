"""`townsim resume`: carries a run on from where it stopped."""

from functools import partial

import typer

from townsim.cli import options as o
from townsim.cli.options import Continuing, Listening, grouped

app = typer.Typer()


@app.command()
@grouped
def resume(
    file: o.RunFile, *, flags: Continuing, serve: o.Serve = False, listening: Listening
) -> int:
    """Carry a run on from where it stopped. This runs the code in the file."""
    from townsim.cli.driver import drive
    from townsim.cli.reopening import resuming_plan

    listening.check_wanted(serve)
    plan = partial(resuming_plan, file, flags)
    if not serve:
        return drive(plan, pace=flags.pace, as_json=flags.as_json)
    from townsim.cli.server.server import Server

    with Server(listening, flags, None, playing=True) as server:
        return server.drive(plan)
