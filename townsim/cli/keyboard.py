"""Reads cells that a person types or pipes in, and prints their results."""

import codeop
import contextlib
import importlib
import io
import re
import sys
import warnings

from rich.console import Console
from rich.text import Text

from townsim.cli.terminal import heeding_signals
from townsim.cli.text import printable
from townsim.runtime.results import CellResult

PROMPT = ">>> "
"""The orchestrator's."""
_COMPOUND = re.compile(r"@|(async|class|def|for|if|match|try|while|with)\b")
_MOST_CHANGES = 8


class Keyboard:
    """Prompts go to standard output, where alone Python edits lines."""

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
    changes = [f"→ {change}" for change in result.changes]
    if len(changes) > _MOST_CHANGES + 1:
        changes[_MOST_CHANGES:] = [f"→ and {len(changes) - _MOST_CHANGES:,} more"]
    lines += [Text(printable(change), "green") for change in changes]
    return lines + [Text(line, "red") for line in printable(result.error or "").splitlines()]


def plain_console() -> Console:
    """Lines are broken between words on a terminal, and left whole elsewhere."""
    whole = not sys.stdout.isatty()
    return Console(file=sys.stdout, markup=False, emoji=False, highlight=False, soft_wrap=whole)
