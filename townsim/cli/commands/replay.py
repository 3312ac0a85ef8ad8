"""`townsim replay`: runs a file again, and says whether and where it differs."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from townsim.cli import options as o
from townsim.cli import process
from townsim.cli.options import RuntimeFlags, grouped, with_flags_named
from townsim.errors import UsageError
from townsim.util import count

if TYPE_CHECKING:
    from townsim.orchestrator.simulation.replay import Replay


app = typer.Typer()


@app.command()
@grouped
def replay(
    file: o.RunFile,
    *,
    world: o.NewCode = None,
    stored: Annotated[
        bool, typer.Option("--stored", help="Use the stored code, even if its files were edited.")
    ] = False,
    runtime: RuntimeFlags,
    as_json: o.Json = False,
) -> int:
    """Run it all again with no model, and check every hash. This runs the code in the file."""
    from townsim.cli.reopening import settings_of
    from townsim.orchestrator.simulation.simulation import Simulation

    if stored and world is not None:
        raise UsageError("--stored and --world each say which code to run. Give one of them.")
    out = process.reserve_stdout()
    options = runtime.options(settings_of(file))
    with process.progress() as show:
        show(f"Starting {file}")
        found = Simulation.replay(
            file,
            world=world,
            stored=stored,
            on_match=lambda tick: show(f"Replaying {file}: tick {tick:,} matches"),
            **options,
        )
    for note in found.notes:
        process.complain(f"note: {with_flags_named(note)}")
    print(_as_json(found, file) if as_json else _as_text(found, file), file=out, flush=True)
    if found.difference is None:
        return 0
    process.complain(f"the replay differs at {found.difference}")
    return process.STOPPED


def _as_json(found: "Replay", file: Path) -> str:
    from townsim.cli.display.text import to_json

    fields = {"status": "finished" if found.ok else "stopped", **asdict(found)}
    if not found.ok:
        fields["reason"] = f"the replay differs at {found.difference}"
    run_file = str(file.expanduser().resolve())
    return to_json(fields | {"model_calls": 0, "tokens": 0, "run_file": run_file})


def _as_text(found: "Replay", file: Path) -> str:
    from townsim.cli.display.text import metrics_line, one_line

    if found.difference is not None:
        before = found.difference.tick - 1
        agrees = f"matches up to tick {before}" if before > 0 else "does not match"
        return one_line(f"{shlex.quote(str(file))} {agrees}.")
    lines = [
        f"{count(found.agents, 'agent')} · {count(found.cells, 'cell')}, "
        f"{found.failed_cells:,} failed · no model call",
        metrics_line(found.metrics),
        f"state hash {found.state_hash}",
    ]
    title = f"Replayed {count(found.ticks, 'tick')}, and every hash matches"
    return "\n".join([title, *(f"  {one_line(line)}" for line in lines if line)])
