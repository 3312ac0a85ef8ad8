"""The live view: redraws the screen from a thread of its own, and holds ticks to a pace."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

from rich.console import Console, ConsoleOptions, ConsoleRenderable, RenderResult
from rich.control import Control
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from townsim.cli import process
from townsim.cli.display.layout import ViewState, spinner, titled
from townsim.cli.display.plain import Opening
from townsim.cli.display.prompt import PROMPT
from townsim.cli.display.summary import Outcome
from townsim.cli.display.terminal import KeyWatch, modes_kept
from townsim.cli.display.text import fit, one_line
from townsim.cli.models import agrees
from townsim.cli.plan import Plan
from townsim.orchestrator.simulation.events import CallEnded, CallStarted, EventStream, TickReport
from townsim.protocol import TickMetrics
from townsim.runtime.results import CellResult

_FRAMES_PER_SECOND = 12
_WALKING_SHARE, _LONGEST_WALK = 0.45, 1.5
_LONGEST_MESSAGE = 600
# Terminals disagree on the width of some scripts, and a line that wrapped would scroll the view.
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"
_CURSOR_OFF, _CURSOR_ON = "\x1b[?25l", "\x1b[?25h"
_SCREEN_OFF, _SCREEN_ON = "\x1b[?1049l", "\x1b[?1049h"
_PROMPT_ROWS = 7
"""Rows kept free under the view in a pause, so that it does not jump with each cell."""
_FOOT_ROWS = 3


class _Live(Live):
    """A rich `Live` that can lend the screen to the pause prompt or to the shell."""

    held = False
    """Whether the screen is someone else's for now."""

    def refresh(self) -> None:
        with self._lock:
            if not self.held:
                super().refresh()

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        return renderables if self.held else super().process_renderables(renderables)

    def hold(self) -> None:
        """Waits for a frame that is being drawn, but not for ever: a signal may be calling."""
        self.held = True
        if self._lock.acquire(timeout=1):
            self._lock.release()


class LiveDisplay:
    """The `Display` for a terminal: a full-screen view, which the space bar pauses."""

    def __init__(self, out: TextIO, pace: float) -> None:
        self._console = Console(file=out, markup=False, emoji=False, highlight=False)
        self._pace = pace
        self._lock = threading.RLock()
        self._live: _Live | None = None
        self._view: ViewState | None = None
        self._early_warnings: list[str] = []
        self._forecast = ""
        self._space = KeyWatch(b" ")
        self._stack = ExitStack()
        self._transcript: tuple[list[Text], list[Text]] | None = None
        self._shown_at = self._due_at = time.monotonic()

    @property
    def is_possible(self) -> bool:
        return self._console.is_terminal and not self._console.is_dumb_terminal

    def open(self, plan: Plan) -> None:
        self._plan = plan
        # The inline backend swaps the standard streams while cells run, so rich must not.
        self._live = _Live(
            self,
            console=self._console,
            screen=True,
            refresh_per_second=_FRAMES_PER_SECOND,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._stack.enter_context(modes_kept(self._step_aside, self._come_back))
        self._stack.callback(self._space.stop)
        self._space.start()
        self._console.file.write(_WRAP_OFF)
        self._live.start(refresh=True)

    def expect(self, forecast: str) -> None:
        with self._lock:
            self._forecast = forecast
            if self._view is not None:
                self._view.note(forecast, "bold")

    def confirm(self, forecast: str) -> bool:
        self.close()
        self._live = None
        if agreed := agrees(forecast):
            self.open(self._plan)
        return agreed

    def begin(self, opening: Opening) -> None:
        with self._lock:
            self._view = ViewState(self._plan, opening)
            self._shown_at = time.monotonic()
            for message in self._early_warnings:
                self.warn(message)
            if self._forecast:
                self._view.note(self._forecast, "bold")

    @contextmanager
    def following(self, events: EventStream) -> Iterator[None]:
        with (
            events.subscribed(CallStarted, self._count_call),
            events.subscribed(CallEnded, self._count_call),
        ):
            yield

    def _count_call(self, event: CallStarted | CallEnded) -> None:
        """Takes no lock, so that a call never waits for a frame. No other thread writes this."""
        assert self._view is not None
        self._view.thinking += 1 if isinstance(event, CallStarted) else -1

    def tick(self, report: TickReport) -> None:
        """The next tick is worked out while this one is watched, so the wait comes first."""
        assert self._view is not None
        self._wait()
        with self._lock:
            self._view.add(report)
            self._shown_at = time.monotonic()
            self._due_at = self._shown_at + self._pace

    def warn(self, message: str) -> None:
        with self._lock:
            if self._view is not None:
                self._view.note(message, "bold yellow")
            elif self._live is not None:
                self._early_warnings.append(message)
            else:
                process.complain(f"warning: {message}")

    def linger(self) -> None:
        assert self._live is not None
        self._live.refresh()
        self._wait()

    def pause_if_asked(self, converse: Callable[[], None]) -> None:
        if self._space.pressed.is_set():
            self._space.stop()
            converse()
            self._space.start()
            self._shown_at = self._due_at = time.monotonic() - _LONGEST_WALK
            self._take_screen()

    def hold(self, earlier: list[Text], latest: list[Text]) -> None:
        assert self._live is not None and self._view is not None
        self._live.hold()
        self._transcript = earlier, latest
        console, (width, height) = self._console, self._console.size
        new = [row for line in latest for row in line.wrap(console, width, overflow="fold")]
        rows = max(_PROMPT_ROWS, len(new) + 2)
        console.file.write(_WRAP_ON)
        if rows + _FOOT_ROWS >= height:  # only the ordinary screen can be scrolled back
            self._use_own_screen(False)
            console.print(*latest, sep="\n", soft_wrap=True)
        else:
            old = [row for line in earlier[-rows:] for row in line.wrap(console, width)]
            with self._lock:
                self._view.hint = ("paused", "bold yellow")
                view = self._view.lines(width, height - rows - 1, walked=1, seconds=0)
            rule = titled("Paused. An empty line goes on", [], width, 1)
            self._use_own_screen(True)
            console.control(Control.clear(), Control.home())
            for line in (*view, *rule, *(old + new)[2 - rows :]):
                console.print(line, no_wrap=True, overflow="crop")
        console.show_cursor(True)

    def amend(self, cell: CellResult, metrics: TickMetrics | None) -> None:
        assert self._view is not None
        with self._lock:
            self._view.amend(cell, metrics)

    def _use_own_screen(self, wanted: bool) -> None:
        if self._console.is_alt_screen != wanted:
            self._console.set_alt_screen(wanted)

    def _take_screen(self) -> None:
        assert self._live is not None
        self._use_own_screen(True)
        self._console.show_cursor(False)
        self._console.file.write(_WRAP_OFF)
        self._live.held, self._transcript = False, None

    def _step_aside(self) -> None:
        assert self._live is not None
        self._live.hold()
        self._send(_WRAP_ON + _CURSOR_ON + (_SCREEN_OFF if self._console.is_alt_screen else ""))

    def _come_back(self) -> None:
        assert self._live is not None
        self._send(_SCREEN_ON if self._console.is_alt_screen else "")
        if self._transcript is None:
            self._send(_WRAP_OFF + _CURSOR_OFF)
            self._live.held = False
        else:
            self.hold(*self._transcript)
            self._send(PROMPT)

    def _send(self, codes: str) -> None:
        """Write without a lock, as a signal's handler may have interrupted any lock's holder."""
        os.write(self._console.file.fileno(), codes.encode())

    def close(self) -> None:
        self._stack.close()
        if self._live is not None:
            self._live.stop()
            print(_WRAP_ON, end="", file=self._console.file, flush=True)

    def end(self, outcome: Outcome) -> None:
        for title, lines in outcome.sections(recap=True):
            if lines:
                self._console.print(Text.assemble("\n", (title, "bold cyan")))
            for text, style in lines:
                line = Text(fit(text, _LONGEST_MESSAGE), style)
                if text in outcome.to_copy:
                    self._console.print(Text.assemble("  ", line), soft_wrap=True)
                else:
                    self._console.print(Padding(line, (0, 0, 0, 2), expand=False))

    def _wait(self) -> None:
        self._space.pressed.wait(max(0, self._due_at - time.monotonic()))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        with self._lock:
            seconds = time.monotonic() - self._shown_at
            if self._view is None:
                lines = [Text(one_line(f"{spinner(seconds)} Starting {self._plan.title}"))]
            else:
                if self._space.pressed.is_set():
                    self._view.hint = ("pausing after this tick…", "bold reverse yellow")
                else:
                    self._view.hint = ("space pauses" if self._space.is_on else "", "cyan")
                walk = min(self._pace * _WALKING_SHARE, _LONGEST_WALK)
                walked = min(seconds / walk, 1) if walk else 1
                lines = self._view.lines(*options.size, walked=walked, seconds=seconds)
        yield Text("\n", no_wrap=True, overflow="crop").join(lines)
