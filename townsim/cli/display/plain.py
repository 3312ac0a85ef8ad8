"""What the driver asks of a display, and the two that only print: plain lines, and JSON."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol, TextIO

from townsim.cli import process
from townsim.cli.display.summary import Outcome, news_of
from townsim.cli.display.text import (
    account_of,
    fit,
    is_intervention,
    metrics_line,
    notable_cells,
    one_line,
    printable,
)
from townsim.cli.models import PlayerSummary, agrees
from townsim.cli.plan import Plan
from townsim.orchestrator.simulation.events import EventStream, TickReport
from townsim.util import count, money

_SAMPLE = 3
_WIDTH = 300


@dataclass(frozen=True, kw_only=True)
class Opening:
    """The state of a simulation before this command's first tick."""

    report: TickReport
    last_tick: int
    player_summary: PlayerSummary


class Display(Protocol):
    """The interface by which the driver shows a run.

    Only `warn` may be called from another thread, or before `open`.
    """

    def open(self, plan: Plan) -> None:
        """The simulation is about to be started, which can take seconds."""

    def expect(self, forecast: str) -> None:
        """Say what the run will cost. This comes before `begin`."""

    def confirm(self, forecast: str) -> bool:
        """Say what the run will cost, and ask whether to go on."""

    def begin(self, opening: Opening) -> None: ...

    def following(self, events: EventStream) -> AbstractContextManager[object]:
        """Subscribe to whatever this display shows of a tick that is under way."""

    def tick(self, report: TickReport) -> None: ...

    def warn(self, message: str) -> None: ...

    def linger(self) -> None:
        """Leave the last tick in view for as long as the others were."""

    def close(self) -> None:
        """Give the terminal back, however the run ended."""

    def end(self, outcome: Outcome) -> None: ...


class _Printer:
    """The base of the displays that only print lines."""

    def __init__(self, out: TextIO) -> None:
        self._out = out

    def open(self, plan: Plan) -> None:
        self._title = plan.title

    def expect(self, forecast: str) -> None:
        self._print([forecast])

    def confirm(self, forecast: str) -> bool:
        return agrees(forecast)

    def warn(self, message: str) -> None:
        process.complain(f"warning: {message}")

    def following(self, events: EventStream) -> AbstractContextManager[object]:
        return nullcontext()

    def linger(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _print(self, lines: list[str]) -> None:
        print(*lines, sep="\n", file=self._out, flush=True)


class JsonDisplay(_Printer):
    """The `--json` display. The world's output and the agents' problems go to standard error."""

    def expect(self, forecast: str) -> None:
        process.complain(forecast)

    def begin(self, opening: Opening) -> None:
        pass

    def tick(self, report: TickReport) -> None:
        sys.stderr.write(printable(report.output))

    def end(self, outcome: Outcome) -> None:
        for line in outcome.troubles():
            process.complain(f"problem: {line}")
        self._print([outcome.as_json()])


class PlainDisplay(_Printer):
    """The display for a pipe: a line for each tick, its news, and a sample of what happened."""

    def begin(self, opening: Opening) -> None:
        self._last_tick = opening.last_tick
        self._metrics: Mapping[str, float] = {}
        agents = count(opening.report.agents, "agent")
        since = f", after tick {opening.report.tick}" if opening.report.tick else ""
        self._print([one_line(f"{self._title}, {agents}{since}. {opening.player_summary.text}")])

    def tick(self, report: TickReport) -> None:
        scene, failed = report.scene, sum(not cell.ok for cell in report.cells)
        # Beside a world's own story, the metrics that stay the same would drown those that move.
        known, self._metrics = self._metrics if scene else {}, report.metrics
        facts = [
            f"tick {report.tick}/{self._last_tick}",
            scene.headline if scene else "",
            count(report.rounds, "round") if report.rounds > 1 else "",
            count(len(report.cells), "cell") + (f", {failed:,} failed" if failed else ""),
            count(len(report.problems), "problem") if report.problems else "",
            count(report.usage.tokens, "token") if report.usage.calls else "",
            "" if report.usage.cost is None else f"cost {money(report.usage.cost)}",
            metrics_line({name: x for name, x in report.metrics.items() if known.get(name) != x}),
        ]
        details = [f"news: {line}" for line in news_of(report)]
        details += [
            f"{who} says: {words}" for who, words in (scene.speech if scene else [])[:_SAMPLE]
        ]
        agents_cells = [cell for cell in report.cells if not is_intervention(cell)]
        details += map(account_of, notable_cells(agents_cells, _SAMPLE))
        details += [f"problem: {who}: {why}" for who, why in report.problems[:_SAMPLE]]
        self._print(
            [
                one_line(" · ".join(filter(None, facts))),
                *(f"  {fit(line, _WIDTH)}" for line in details),
                *(f"  printed: {line}" for line in printable(report.output).splitlines()),
            ]
        )

    def end(self, outcome: Outcome) -> None:
        for title, lines in outcome.sections(recap=False):
            if lines:
                self._print(["", title, *(f"  {one_line(text)}" for text, _ in lines)])
