"""The `townsim` program: gathers the commands, and turns each ending into an exit status."""

import contextlib
import errno
import sys
from typing import Annotated

import typer

from townsim.cli import process
from townsim.cli.commands import (
    automl,
    check,
    cluster,
    eval,
    experiment,
    fork,
    interview,
    mcp,
    new,
    notes,
    panel,
    predict,
    replay,
    report,
    resume,
    run,
    serve,
    survey,
    why,
)
from townsim.errors import TownsimError

_TYPER_INTERRUPTED = 130  # what typer makes of Ctrl-C
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        from townsim import __version__

        print(f"townsim {__version__}")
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


# In the order of `townsim --help`.
_COMMANDS = (
    run,
    serve,
    resume,
    replay,
    fork,
    mcp,
    interview,
    survey,
    panel,
    why,
    new,
    check,
    report,
    experiment,
    eval,
    notes,
    automl,
    predict,
    cluster,
)
for command in _COMMANDS:
    app.add_typer(command.app)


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
