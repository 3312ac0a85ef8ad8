"""`townsim cluster`: starts, lists, attaches to and stops the named runtimes of a Ray cluster."""

import shlex
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from townsim.cli import options as o
from townsim.cli import process
from townsim.cli.options import GrantFlags, OtherModelOptions, RunBudgetOptions, grouped
from townsim.errors import UsageError

if TYPE_CHECKING:
    from townsim.runtime.detached import Status

app = typer.Typer()
commands = typer.Typer(rich_markup_mode=None, no_args_is_help=True)
app.add_typer(commands, name="cluster", help="Keep runs and runtimes going on a Ray cluster.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The runtime's name.")]
Cluster = Annotated[
    str, typer.Option("--address", metavar="HOST:PORT", envvar="RAY_ADDRESS", help="The cluster.")
]


@dataclass(frozen=True, kw_only=True)
class Playing:
    """The flags for a simulation."""

    ticks: o.MoreTicks = None
    models: OtherModelOptions
    budget: RunBudgetOptions
    yes: o.Yes = False


@commands.command()
@grouped
def start(
    name: Name,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A run to carry on, or a runtime's file, which may be new."
        ),
    ],
    *,
    address: Cluster,
    playing: Playing,
    grants: GrantFlags,
    as_json: o.Json = False,
) -> int:
    """Hand a file to a detached actor, which outlives this command. This runs the code in it."""
    from townsim.runs.run import Run
    from townsim.runtime import detached
    from townsim.runtime.runtime import Runtime

    flags = o.RuntimeFlags(backend="ray", address=address, grants=grants)
    with _warnings():
        if file.expanduser().exists() and Run(file).settings.get("kind") == "simulation":
            if not _start_simulation(name, file, playing, flags):
                process.complain("stopped: declined, so no call was made.")
                return process.STOPPED
        elif playing.ticks is not None or playing.models.flags().words():
            raise UsageError(
                f"{file} holds no simulation, so it takes no ticks or model. "
                f"To make one: {process.program()} run WORLD --ticks 0 --out {file}"
            )
        else:
            Runtime(
                name=name, address=address, path=file, detached=True, **grants.options()
            ).close()
        _show([status for status in detached.statuses(address) if status.name == name], as_json)
    if not as_json:
        where = f"--address {shlex.quote(address)}"
        for command in (f"list {where}", f"attach {name} {where}", f"stop {name} {where}"):
            print(f"  {process.program()} cluster {command}")
    return 0


def _start_simulation(name: str, file: Path, playing: Playing, flags: o.RuntimeFlags) -> bool:
    """Returns False if the user declines the cost."""
    from townsim.cli.models import agrees
    from townsim.cli.reopening import resuming_plan
    from townsim.orchestrator.simulation.simulation import controls_of

    plan = resuming_plan(file, o.Continuing(**vars(playing), runtime=flags), name)
    plan.models.take_prices(plan.cost_control.budget)
    with plan.start(lambda simulation: None) as simulation:
        expected = simulation.estimate(plan.ticks_left(simulation))
        forecast = plan.cost_control.forecast(expected) if expected.calls else ""
        if plan.cost_control.must_ask(expected) and not agrees(forecast):
            controls_of(simulation).restore_models()
            return False
        simulation.run(plan.ticks, detached=True)
    return True


@commands.command("list")
def list_names(address: Cluster, as_json: o.Json = False) -> int:
    """Show each named runtime, with its state and its warnings."""
    from townsim.runtime import detached

    _show(detached.statuses(address), as_json)
    return 0


@commands.command()
def attach(
    name: Name,
    address: Cluster,
    do: Annotated[
        list[str] | None,
        typer.Option(metavar="CODE", help="Run this in place of a prompt. Repeatable."),
    ] = None,
) -> int:
    """Run cells in a named runtime as its orchestrator. Ctrl-D leaves it running."""
    from townsim.cli.display.prompt import PROMPT, Keyboard, plain_console, result_lines
    from townsim.cli.display.text import one_line
    from townsim.runtime.runtime import Runtime
    from townsim.state.codec.encoding import valid_text

    console = plain_console()
    with _warnings(), Runtime.attach(name, address) as runtime:

        def run(code: str) -> bool:
            result = runtime.execute(valid_text(code))
            for line in result_lines(result):
                console.print(line)
            return result.ok

        if do:
            return 0 if all(map(run, do)) else process.STOPPED
        names = ", ".join(runtime.names) or "none yet"
        print(one_line(f"Type Python as the orchestrator. Shared names: {names}."))
        keyboard = Keyboard()
        try:
            while True:
                if code := keyboard.read(PROMPT):
                    run(code)
        except EOFError:
            return 0


@commands.command()
def stop(name: Name, address: Cluster, as_json: o.Json = False) -> int:
    """End a detached runtime and free its name. Its file stays, and can be carried on."""
    from townsim.runtime import detached

    _show([detached.stop(name, address)], as_json)
    return 0


def _warnings() -> AbstractContextManager[None]:
    from townsim.cli.driver import logging_to

    return logging_to(lambda message: process.complain(f"warning: {message}"))


def _show(statuses: list["Status"], as_json: bool) -> None:
    from townsim.cli.display.text import one_line, to_json

    if as_json:
        print(to_json({"runtimes": [asdict(status) for status in statuses]}))
        return
    if not statuses:
        print("No runtime has a name on this cluster.")
    for status in statuses:
        where = f"{status.path} on {status.host}" if status.detached else status.host
        how = "Restarted from" if status.restarted else "In" if status.detached else "Owned on"
        print(one_line(f"{status.name}: {status.state.removesuffix('.')}. {how} {where}."))
        for warning in status.warnings:
            print(f"  warning: {one_line(warning)}")
