"""The commands and their flags. What does the work is imported on use, so `--help` is quick."""

import contextlib
import errno
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from townsim.cli import automl, evaluation, experiment, notes, process, report
from townsim.cli import options as o
from townsim.cli.grants import GrantFlags
from townsim.cli.groups import BudgetOptions, ModelOptions, OtherModelOptions, grouped
from townsim.cli.reopening import Continuing, Place
from townsim.errors import TownsimError, UsageError

_TYPER_INTERRUPTED = 130  # what typer makes of Ctrl-C

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"townsim {version('townsim')}")
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
]


@app.callback(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
def root(context: typer.Context, version: Version = False) -> None:
    """LLM agents that share one live Python runtime. Start with: townsim run town"""
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command(cls=o.TakesInterventions)
@grouped
def run(
    world: Annotated[
        str,
        typer.Argument(metavar="WORLD", help="town, commons, naming, FILE.py, or FILE.py:Class."),
    ],
    *,
    agents: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="How many characters. [default: the world's own]"),
    ] = None,
    ticks: Annotated[int, typer.Option(metavar="N", min=0, help="How many ticks to run.")] = 48,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed of all randomness.")] = 0,
    assignments: o.Assignments = None,
    at: o.At = None,
    direct: Annotated[
        str | None,
        typer.Option(metavar="GOAL", help="Have a director steer the world towards this goal."),
    ] = None,
    direct_every: Annotated[
        int, typer.Option(metavar="N", min=1, help="The director looks every N ticks.")
    ] = 1,
    schedule: o.Schedule = "lockstep",
    personas: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The town's residents, as CSV or TOML.")
    ] = None,
    models: ModelOptions,
    interface: Annotated[
        o.Interface, typer.Option(help="How models act. auto: code, then choice if that fails.")
    ] = "auto",
    max_steps: Annotated[
        int, typer.Option(metavar="N", min=1, help="Most steps per character and tick.")
    ] = 3,
    context: o.Context = 8_000,
    skills: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER", help="A skill, or a folder of skills. Repeatable."),
    ] = None,
    notes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show these notes beside the actions.")
    ] = None,
    play: o.Play = None,
    show_prompt: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print a character's prompt; call nothing.")
    ] = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    budget: BudgetOptions,
    yes: o.Yes = False,
    backend: o.Backend = "ray",
    address: o.Address = None,
    grants: GrantFlags,
    time_limit: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", callback=o.positive, help="How long a cell may run. [default: 30]"
        ),
    ] = None,
    pace: o.Pace = o.PACE,
    as_json: o.Json = False,
) -> int:
    """Run a world, with or without a model."""
    from townsim.cli.driver import drive
    from townsim.cli.plan import Part
    from townsim.cli.prompt import print_prompt
    from townsim.cli.run import RunFlags

    flags = RunFlags(
        world=world,
        agents=agents,
        ticks=ticks,
        seed=seed,
        assignments=assignments or [],
        interventions=o.interventions(at),
        direct=direct,
        direct_every=direct_every,
        schedule=schedule,
        personas=personas,
        models=models.flags(),
        interface=interface,
        max_steps=max_steps,
        context=context,
        skills=skills or [],
        notes=notes,
        part=Part.of(play),
        out=out,
        overwrite=overwrite,
        spending=budget.spending(agreed=yes),
        backend=backend,
        address=address,
        grants=grants,
        time_limit=time_limit,
    )
    if show_prompt is not None:
        return print_prompt(flags, show_prompt, as_json=as_json)
    return drive(flags.plan, pace=pace, as_json=as_json)


@app.command()
@grouped
def resume(file: o.RunFile, flags: Continuing) -> int:
    """Carry a run on from where it stopped. This runs the code in the file."""
    from townsim.cli.driver import drive
    from townsim.cli.stored import resume_plan

    return drive(lambda: resume_plan(file, flags), pace=flags.pace, as_json=flags.as_json)


@app.command()
@grouped
def replay(
    file: o.RunFile,
    *,
    world: o.NewCode = None,
    stored: Annotated[
        bool, typer.Option("--stored", help="Use the stored code, even if its files were edited.")
    ] = False,
    place: Place,
    as_json: o.Json = False,
) -> int:
    """Run it all again with no model, and check every hash. This runs the code in the file."""
    from townsim.cli.replay import replay

    return replay(file, world=world, stored=stored, place=place, as_json=as_json)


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
    from townsim.cli.stored import fork_plan

    if tick is None and not (without_cell or without_agent):
        raise UsageError("give --tick N to branch from, or --without-cell or --without-agent.")
    plan = partial(
        fork_plan,
        file,
        flags,
        tick=tick,
        do=do or (),
        without_cell=without_cell or (),
        without_agent=without_agent or (),
        out=out,
        overwrite=overwrite,
    )
    return drive(plan, pace=flags.pace, as_json=flags.as_json)


@app.command()
@grouped
def interview(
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
    place: Place,
    as_json: o.Json = False,
) -> int:
    """Ask characters a question, without changing the run. This runs the code in the file."""
    from townsim.cli.interview import answer_type, print_interview

    return print_interview(
        file,
        question,
        agents=agent,
        tick=tick,
        returns=answer_type(returns, choice),
        models=models,
        limits=budget,
        place=place,
        as_json=as_json,
    )


@app.command()
def why(
    file: o.RunFile,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A field, such as town.weather.")],
    tick: Annotated[
        int | None, typer.Option(metavar="N", help="As of the end of this tick. [default: now]")
    ] = None,
    depth: Annotated[int, typer.Option(metavar="N", help="How many steps back, up to 6.")] = 2,
    as_json: o.Json = False,
) -> int:
    """Show who wrote a field, and whose writes they had read."""
    from townsim.cli.why import print_why

    print_why(file, path, tick, depth, as_json=as_json)
    return 0


@app.command()
def new(file: Annotated[Path, typer.Argument(metavar="FILE.py", help="Where to write it.")]) -> int:
    """Write a small world to start from."""
    from townsim.cli.new import write_starter

    write_starter(file)
    return 0


for more in (report, experiment, evaluation, notes, automl):
    app.add_typer(more.app)


def main() -> None:
    process.prepare()
    try:
        status = _dispatch()
        process.flush_output()
    except BrokenPipeError:
        process.discard_output()
        status = process.STOPPED
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        with contextlib.suppress(OSError):
            process.complain(f"stopped: {error.filename or 'the output'}: {error.strerror}.")
        process.discard_output()
        status = process.STOPPED
    sys.exit(status)


def _dispatch() -> int:
    try:
        status = app(prog_name="townsim", standalone_mode=False) or 0
    except typer.TyperException as error:
        process.complain(error.format_message())
        return process.MISTAKE
    except TownsimError as error:
        process.complain(str(error))
        return process.status_of(error)
    except KeyboardInterrupt:
        status = _TYPER_INTERRUPTED
    except SystemExit:  # how typer ends at a closed pipe, with our output still in its buffer
        process.flush_output()
        raise
    finally:
        process.ignore_interrupts()
    if status == _TYPER_INTERRUPTED:
        process.complain("stopped: interrupted.")
        return process.STOPPED
    return status
