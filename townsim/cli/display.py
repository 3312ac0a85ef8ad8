"""What the driver asks of a display, and the two that only print: plain lines, and JSON."""

import sys
from dataclasses import dataclass
from typing import Protocol, TextIO

from townsim.cli import process
from townsim.cli.cells import code_of, effect_of, highlights, is_intervention
from townsim.cli.outcome import Outcome
from townsim.cli.plan import Plan
from townsim.cli.roster import Roster
from townsim.cli.spending import agrees
from townsim.cli.story import news_of, step_downs
from townsim.cli.text import count, fit, metrics_line, one_line, printable
from townsim.orchestrator.reports import TickReport

_SAMPLE = 3
_WIDTH = 300


@dataclass(frozen=True, kw_only=True)
class Opening:
    """A simulation before this command's first tick."""

    report: TickReport
    last_tick: int
    roster: Roster


class Display(Protocol):
    """Only `warn` may be called from another thread, or before `open`."""

    def open(self, plan: Plan) -> None:
        """The simulation is about to be started, which can take seconds."""

    def expect(self, forecast: str) -> None:
        """Say what the run will cost. This comes before `begin`."""

    def confirm(self, forecast: str) -> bool:
        """The same, and ask whether to go on."""

    def begin(self, opening: Opening) -> None: ...

    def tick(self, report: TickReport) -> None: ...

    def warn(self, message: str) -> None: ...

    def linger(self) -> None:
        """The last tick is done."""

    def close(self) -> None:
        """Give the terminal back, however the run ended."""

    def end(self, outcome: Outcome) -> None: ...


class _Printer:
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

    def linger(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _print(self, lines: list[str]) -> None:
        print(*lines, sep="\n", file=self._out, flush=True)


class JsonDisplay(_Printer):
    """What the world prints, and why agents sent nothing, go to standard error."""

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
    """A line for each tick, then its news and a sample of its speech, cells and problems."""

    def begin(self, opening: Opening) -> None:
        self._last_tick = opening.last_tick
        agents = count(opening.report.agents, "agent")
        since = f", after tick {opening.report.tick}" if opening.report.tick else ""
        self._print([one_line(f"{self._title}, {agents}{since}. {opening.roster.text}")])

    def tick(self, report: TickReport) -> None:
        scene, failed = report.scene, sum(not cell.ok for cell in report.cells)
        facts = [
            f"tick {report.tick}/{self._last_tick}",
            scene.headline if scene else "",
            count(len(report.cells), "cell") + (f", {failed:,} failed" if failed else ""),
            count(len(report.problems), "problem") if report.problems else "",
            count(report.usage.tokens, "token") if report.usage.calls else "",
            metrics_line(report.metrics),
        ]
        details = [f"news: {line}" for line in news_of(report)]
        details += [f"note: {line}" for line in step_downs(report)]
        details += [
            f"{who} says: {words}" for who, words in (scene.speech if scene else [])[:_SAMPLE]
        ]
        for cell in highlights([c for c in report.cells if not is_intervention(c)], _SAMPLE):
            verb = "ran" if cell.ok else "failed"
            details.append(f"{cell.author} {verb}: {fit(code_of(cell), 100)} => {effect_of(cell)}")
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
