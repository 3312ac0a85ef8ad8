"""The command's dealings with its process: streams, signals and the exit status."""

import io
import os
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from townsim.errors import TownsimError, UsageError, WorldError

STOPPED, MISTAKE = 1, 2
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM)
_reserved: list[TextIO] = []


def prepare() -> None:
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in _INTERRUPTS:
        signal.signal(number, signal.default_int_handler)


def ignore_interrupts() -> None:
    """Once the command is ending, a second Ctrl-C must not cut its cleaning up short."""
    for number in _INTERRUPTS:
        signal.signal(number, lambda *_: None)  # children would inherit SIG_IGN


def reserve_stdout() -> TextIO:
    """Take standard output. Whatever else writes there, C code included, goes to standard error."""
    sys.stdout.flush()
    ours = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    _reserved.append(ours)
    return ours


def flush_output() -> None:
    for stream in (sys.stdout, *_reserved):
        stream.flush()


def discard_output() -> None:
    """The reader has gone, and Python would complain of that as it flushes at exit."""
    for descriptor in (1, 2, *(stream.fileno() for stream in _reserved)):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def complain(message: str, command: str = "") -> None:
    """One line. A command at its end keeps its spaces, so that it can be copied."""
    from townsim.cli.display.text import one_line, printable

    ending = printable(f" {command}").replace("\n", "\\n") if command else ""
    print(f"townsim: {one_line(message)}{ending}", file=sys.stderr, flush=True)


def program() -> str:
    """How a suggested command begins. `make run` starts .venv/bin/townsim, which is on no PATH."""
    typed = sys.argv[0]
    is_nearby = os.path.basename(typed) == "townsim" and not os.path.isabs(typed)
    return shlex.quote(typed) if is_nearby else "townsim"


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A line on a terminal that each call rewrites, and that is gone at the end."""
    from townsim.cli.display.text import fit

    shown = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    def show(text: str) -> None:
        if shown:
            print(f"\r{fit(text, 70)}\x1b[K", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        show("")


def status_of(error: TownsimError) -> int:
    """For an error that kept a run from starting."""
    return MISTAKE if isinstance(error, UsageError | WorldError) else STOPPED
