"""The live view: redraws the board from a thread of its own, and holds ticks to a pace."""

import threading
import time
from typing import TextIO

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from townsim.cli import process
from townsim.cli.board import Board, spinner
from townsim.cli.display import Opening
from townsim.cli.outcome import Outcome
from townsim.cli.plan import Plan
from townsim.cli.spending import agrees
from townsim.cli.text import fit, one_line
from townsim.orchestrator.reports import TickReport

_FRAMES_PER_SECOND = 12
_WALKING_SHARE, _LONGEST_WALK = 0.45, 1.5
_LONGEST_MESSAGE = 600
# Terminals disagree on the width of some scripts, and a line that wrapped would scroll the view.
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"


class LiveDisplay:
    def __init__(self, out: TextIO, pace: float) -> None:
        self._console = Console(file=out, markup=False, emoji=False, highlight=False)
        self._pace = pace
        self._lock = threading.RLock()
        self._live: Live | None = None
        self._board: Board | None = None
        self._early_warnings: list[str] = []
        self._forecast = ""
        self._shown_at = self._due_at = time.monotonic()

    @property
    def is_possible(self) -> bool:
        return self._console.is_terminal and not self._console.is_dumb_terminal

    def open(self, plan: Plan) -> None:
        self._plan = plan
        # The inline backend swaps the standard streams while cells run, so rich must not.
        self._live = Live(
            self,
            console=self._console,
            screen=True,
            refresh_per_second=_FRAMES_PER_SECOND,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._console.file.write(_WRAP_OFF)
        self._live.start(refresh=True)

    def expect(self, forecast: str) -> None:
        self._forecast = forecast

    def confirm(self, forecast: str) -> bool:
        self.close()
        self._live = None
        if agreed := agrees(forecast):
            self.open(self._plan)
        return agreed

    def begin(self, opening: Opening) -> None:
        with self._lock:
            self._board = Board(self._plan, opening)
            self._shown_at = time.monotonic()
            for message in self._early_warnings:
                self.warn(message)
            if self._forecast:
                self._board.note(self._forecast, "bold")

    def tick(self, report: TickReport) -> None:
        """The next tick is worked out while this one is watched, so the wait comes first."""
        assert self._board is not None
        self._wait()
        with self._lock:
            self._board.add(report)
            self._shown_at = time.monotonic()
            self._due_at = self._shown_at + self._pace

    def warn(self, message: str) -> None:
        with self._lock:
            if self._board is not None:
                self._board.note(message, "bold yellow")
            elif self._live is not None:
                self._early_warnings.append(message)
            else:
                process.complain(f"warning: {message}")

    def linger(self) -> None:
        assert self._live is not None
        self._live.refresh()
        self._wait()

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            print(_WRAP_ON, end="", file=self._console.file, flush=True)

    def end(self, outcome: Outcome) -> None:
        for title, lines in outcome.sections(recap=True):
            if lines:
                self._console.print(Text.assemble("\n", (title, "bold cyan")))
            for text, style in lines:
                line = Text(fit(text, _LONGEST_MESSAGE), style)
                if text in (
                    outcome.try_with_model,
                    outcome.file_line,
                ):  # unbroken, so that it can be copied
                    self._console.print(Text.assemble("  ", line), soft_wrap=True)
                else:
                    self._console.print(Padding(line, (0, 0, 0, 2), expand=False))

    def _wait(self) -> None:
        time.sleep(max(0, self._due_at - time.monotonic()))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        with self._lock:
            seconds = time.monotonic() - self._shown_at
            if self._board is None:
                lines = [Text(one_line(f"{spinner(seconds)} Starting {self._plan.title}"))]
            else:
                walk = min(self._pace * _WALKING_SHARE, _LONGEST_WALK)
                walked = min(seconds / walk, 1) if walk else 1
                lines = self._board.lines(*options.size, walked=walked, seconds=seconds)
        yield Text("\n", no_wrap=True, overflow="crop").join(lines)
