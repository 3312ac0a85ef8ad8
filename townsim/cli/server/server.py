"""`Server`: serves the live page from a thread of its own, for as long as a command lasts."""

import asyncio
import json
import logging
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from aiohttp import web
from aiohttp.http import HttpProcessingError

from townsim.cli import process
from townsim.cli.display.plain import JsonDisplay, PlainDisplay
from townsim.cli.display.text import printable, short_path
from townsim.cli.driver import drive, logging_to
from townsim.cli.models import ModelFlags
from townsim.cli.options import Continuing, Listening
from townsim.cli.plan import Plan
from townsim.cli.server.access import Access
from townsim.cli.server.branches import Branches
from townsim.cli.server.routes import Routes
from townsim.orchestrator.simulation.events import Summary, TickReport
from townsim.orchestrator.simulation.simulation import Simulation, controls_of
from townsim.orchestrator.simulation.ticks.participants import check_name


class _QuietDisplay(PlainDisplay):
    """The terminal's display beside a page. It leaves the ticks out, so the links stay in sight."""

    def tick(self, report: TickReport) -> None:
        if report.output:
            self._print([f"printed: {line}" for line in printable(report.output).splitlines()])


class Server:
    """The live page's server. It takes its port at once, and answers once it has a run."""

    def __init__(
        self, listening: Listening, flags: Continuing, stand_in: ModelFlags | None, *, playing: bool
    ) -> None:
        self.access = Access(listening.host, listening.port)
        self.branches = Branches(flags, stand_in)
        self._flags, self._playing = flags, playing
        self._out = process.reserve_stdout() if flags.as_json else sys.stdout
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="townsim-serve", daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join(5)
        self.branches.close()
        self.access.socket.close()

    def drive(self, prepare: Callable[[], Plan]) -> int:
        """Open and serve what `prepare` plans. Returns the exit status."""
        flags = self._flags
        display = JsonDisplay(self._out) if flags.as_json else _QuietDisplay(self._out)
        return drive(prepare, pace=flags.pace, as_json=flags.as_json, display=display, server=self)

    def show(self, path: Path) -> int:
        """Serve a run file for reading, until Ctrl-C."""

        def warn(message: str) -> None:
            process.complain(f"warning: {message}")
            self.warn(message)

        self.branches.add(path)
        with suppress(KeyboardInterrupt), logging_to(warn):
            self._start(path, "None of its code runs until you resume or fork it.")
            threading.Event().wait()
        process.ignore_interrupts()
        return 0

    def check(self, plan: Plan, simulation: Simulation) -> None:
        """Refuse a misspelt `--play`, before the run has a file."""
        if plan.part.name is not None and plan.part.is_given:
            check_name(plan.part.name, [each.session for each in controls_of(simulation).players()])

    def conduct(
        self, plan: Plan, simulation: Simulation, after_tick: Callable[[TickReport], None]
    ) -> Summary:
        """Play a simulation as the page asks, until Ctrl-C. It raises if the run is unfinished."""

        def is_over() -> bool:
            return simulation.summary.done or simulation.tick >= simulation.planned_ticks

        def on_tick(report: TickReport) -> None:
            after_tick(report)
            if is_over() and (report.tick == planned or simulation.summary.done):
                process.complain("the run has reached its end. The page stays open until Ctrl-C.")

        branch, planned = self.branches.add(simulation.path), simulation.planned_ticks
        branch.open(simulation, plan.part)
        branch.play(self._playing)
        try:
            self._start(simulation.path, "" if self._playing else "It waits for Play.")
            branch.conduct(on_tick)
        except KeyboardInterrupt:
            if branch.failure is not None:
                raise branch.failure from None
            if not is_over():
                raise
        finally:
            self.branches.stop()
        return simulation.summary

    def warn(self, message: str) -> None:
        for branch in self.branches.all[:1]:
            branch.tell(message)

    def _start(self, path: Path, remark: str) -> None:
        self._thread.start()
        access = self.access
        if self._flags.as_json:
            links = {"url": access.url, "watch_url": access.watch_url}
            text = json.dumps(links | {"run_file": str(path.absolute())})
        else:
            about = printable(f"Serving {short_path(path)} until Ctrl-C. {remark}".rstrip())
            text = f"{about}\n  Open:       {access.url}\n  Watch only: {access.watch_url}"
        print(text, file=self._out, flush=True)
        if not access.is_local:
            process.complain(
                "warning: the page is open to the network, without encryption. Whoever sees the "
                "first link can run code in this world."
            )

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()

    async def _serve(self) -> None:
        app = Routes(self.access, self.branches).application()
        # A malformed request is the sender's problem, and its line may hold a token.
        quiet = logging.Logger("townsim.server")
        quiet.addHandler(logging.lastResort or logging.NullHandler())
        # aiohttp also logs an error of its own for a request that is cut short as it closes.
        quiet.addFilter(lambda record: _is_our_fault(record) and not self._stop.is_set())
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, logger=quiet)
        await runner.setup()
        await web.SockSite(runner, self.access.socket).start()
        await self._stop.wait()
        await runner.cleanup()


def _is_our_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, HttpProcessingError | ConnectionError)
