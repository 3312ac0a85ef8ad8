"""A prompt at which a person types cells: the orchestrator's in a pause, and that of `--play`."""

import codeop
import contextlib
import importlib
import io
import re
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Protocol, runtime_checkable

from rich.console import Console
from rich.text import Text

from townsim import protocol as p
from townsim.cli.display.summary import Highlights, intervention
from townsim.cli.display.terminal import heeding_signals
from townsim.cli.display.text import one_line, printable
from townsim.orchestrator.simulation.simulation import Simulation, controls_of
from townsim.runtime.results import CellResult
from townsim.state.codec.encoding import valid_text

PROMPT = ">>> "
"""The orchestrator's prompt."""
_COMPOUND = re.compile(r"@|(async|class|def|for|if|match|try|while|with)\b")
_MOST_CHANGES = 8


class Keyboard:
    """A reader of typed or piped cells. Prompts go to stdout, where alone Python edits lines."""

    def __init__(self) -> None:
        self._edits = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
        if isinstance(sys.stdin, io.TextIOWrapper):
            with contextlib.suppress(io.UnsupportedOperation):  # it has been read from
                sys.stdin.reconfigure(errors="replace")
        if self._edits:
            with contextlib.suppress(ImportError):
                importlib.import_module("readline")  # gives input() editing and history

    def read(self, prompt: str) -> str:
        """One cell, which may be empty. Raises EOFError at the end of the input."""
        lines = [self._line(prompt).lstrip("\ufeff \t")]
        if lines[0] and _is_unfinished(lines[0]):
            with contextlib.suppress(EOFError):
                while True:
                    lines.append(self._line(continuation(prompt)))
                    if _has_ended(lines):
                        break
        return "\n".join(lines).strip()

    def _line(self, prompt: str) -> str:
        try:
            if sys.stdin is None:
                raise EOFError
            with heeding_signals() if self._edits else contextlib.nullcontext():
                line = input(prompt).removesuffix("\r")
        except EOFError:
            print(flush=True)
            raise
        if not self._edits:
            print(printable(line.lstrip("\ufeff")), flush=True)
        return line


def continuation(prompt: str) -> str:
    return "... ".rjust(Text(prompt).cell_len)


def _is_unfinished(source: str) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return codeop.compile_command(source.replace("?", " "), symbol="exec") is None
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            return False  # the runtime will say what is wrong


def _has_ended(lines: list[str]) -> bool:
    """A block ends with an empty line, and anything else when its brackets are closed."""
    source = "\n".join(lines)
    if not lines[-1].strip():
        in_text = source.count('"""') % 2 or source.count("'''") % 2
        return not (in_text and _is_unfinished(source))
    return not (_COMPOUND.match(source) or _is_unfinished(source))


def typed_lines(prompt: str, code: str) -> list[Text]:
    first, *rest = printable(code).split("\n")
    return [Text(prompt + first), *(Text(continuation(prompt) + line) for line in rest)]


def result_lines(result: CellResult) -> list[Text]:
    lines = [Text(line) for line in printable(result.output).splitlines()]
    changes = [f"→ {change}" for change in (*result.answers, *result._unanswered)]
    if len(changes) > _MOST_CHANGES + 1:
        changes[_MOST_CHANGES:] = [f"→ and {len(changes) - _MOST_CHANGES:,} more"]
    lines += [Text(printable(change), "green") for change in changes]
    return lines + [Text(line, "red") for line in printable(result.error or "").splitlines()]


def plain_console() -> Console:
    """Lines are broken between words on a terminal, and left whole elsewhere."""
    whole = not sys.stdout.isatty()
    return Console(file=sys.stdout, markup=False, emoji=False, highlight=False, soft_wrap=whole)


@runtime_checkable
class Pausable(Protocol):
    """A display that can pause, and show the orchestrator's prompt under its view."""

    def pause_if_asked(self, converse: Callable[[], None]) -> None: ...

    def hold(self, earlier: list[Text], latest: list[Text]) -> None:
        """Draw the view once, with these lines under it, and leave the cursor below them."""

    def amend(self, cell: CellResult, measures: p.TickMetrics | None) -> None: ...


def offer_pause(simulation: Simulation, display: object, highlights: Highlights) -> None:
    if isinstance(display, Pausable):
        display.pause_if_asked(partial(_converse, simulation, display, highlights))


def _converse(simulation: Simulation, display: Pausable, highlights: Highlights) -> None:
    """Runs what a person types as the orchestrator, until an empty line."""
    keyboard, controls = Keyboard(), controls_of(simulation)
    roots = [name for name in controls.shared_names if name != "world"] or ["world"]
    earlier: list[Text] = []
    latest = [Text(f"Type Python as the orchestrator. `{roots[0]}?` lists the fields.", "dim")]
    if simulation.tick >= simulation.planned_ticks or simulation.summary.done:
        latest.append(Text("That was the last tick. Changes are kept for `townsim resume`.", "dim"))
    while True:
        display.hold(earlier, latest)
        try:
            code = valid_text(keyboard.read(PROMPT))
        except EOFError:
            return
        if not code:
            return
        result = simulation.runtime.execute(code)
        earlier, latest = earlier + latest, typed_lines(PROMPT, code) + result_lines(result)
        if result.changes:
            peeked = controls.peek_metrics()
            if peeked.failure is not None:
                latest += _trouble(peeked.failure.message)
            highlights.news.append((simulation.tick, intervention(result)))
            display.amend(result, peeked.value if isinstance(peeked.value, p.TickMetrics) else None)


def _trouble(message: str) -> list[Text]:
    return [Text(one_line(f"As things stand, the next tick will stop the run. {message}"), "red")]
