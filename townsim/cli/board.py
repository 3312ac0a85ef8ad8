"""What the live view knows of a run, and how that is laid out on a screen of any size."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import replace

from rich.text import Text

from townsim.cli import panes
from townsim.cli.display import Opening
from townsim.cli.options import SMALL_RUN
from townsim.cli.panes import Notice, beside, boxed, row, titled
from townsim.cli.plan import Plan
from townsim.cli.story import intervention, news_of, step_downs
from townsim.cli.streetmap import StreetMap, has_map
from townsim.cli.text import count, fit, printable
from townsim.kernel.protocol import Measures
from townsim.orchestrator.reports import TickReport
from townsim.runtime.results import CellResult

_WIDE = 120
_SMALLEST = (40, 12)
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏" if printable("⠋") == "⠋" else "|/-\\"


def spinner(seconds: float) -> str:
    return _SPINNER[int(seconds * 10) % len(_SPINNER)]


class Board:
    def __init__(self, plan: Plan, opening: Opening) -> None:
        self._plan, self._opening = plan, opening
        self._reports = deque([opening.report], maxlen=20)
        self._metrics: deque[Mapping[str, float]] = deque([opening.report.metrics], maxlen=200)
        self._notices: deque[Notice] = deque(maxlen=60)
        self._totals: Counter[str] = Counter()
        self._has_speech = False
        self.hint = ("", "")
        """What to say of the keyboard, and in which style."""
        self._map: tuple[object, StreetMap] | None = None

    @property
    def _now(self) -> TickReport:
        return self._reports[-1]

    def add(self, report: TickReport) -> None:
        self._reports.append(report)
        self._metrics.append(report.metrics)
        self._has_speech |= bool(report.scene and report.scene.speech)
        self._totals["cells"] += len(report.cells)
        self._totals["failed"] += sum(not cell.ok for cell in report.cells)
        self._totals["problems"] += len(report.problems)
        for line in report.output.splitlines()[-3:]:
            self.note(line, "")
        if report.problems:
            (who, why), others = report.problems[0], len(report.problems) - 1
            self.note(f"{who}{f' and {others:,} more' if others else ''}: {why}", "bold red")
        for line in news_of(report):
            self.note(line, "bold magenta")
        for line in step_downs(report):
            self.note(line, "bold yellow")

    def amend(self, cell: CellResult, measures: Measures | None) -> None:
        """Take in what the orchestrator has changed since the latest tick."""
        now = replace(self._now, cells=[*self._now.cells, cell])
        if measures is not None:
            now = replace(
                now, scene=measures.scene, metrics=measures.metrics, agents=measures.agents
            )
        self._reports[-1], self._metrics[-1], self._map = now, now.metrics, None
        self.note(intervention(cell), "bold magenta")

    def note(self, text: str, style: str) -> None:
        self._notices.append(Notice(self._now.tick, text, style))

    def lines(self, width: int, height: int, *, walked: float, seconds: float) -> list[Text]:
        """`seconds` is how long this tick has been on the screen."""
        foot = [self._progress(width, seconds), self._roster(width, seconds)]
        if width < _SMALLEST[0] or height < _SMALLEST[1]:
            return [self._headline(width), *foot][:height]
        layout = self._wide if width >= _WIDE else self._narrow
        return [self._headline(width), *boxed(layout(width, height - 3, walked), height - 3), *foot]

    def _narrow(self, width: int, height: int, walked: float) -> list[Text]:
        metrics = panes.metric_rows(self._now.metrics, width, 2)
        if has_map(self._now.scene):
            top = self._street_map(width, (height - 2) // 2, walked)
            news = 1 + (height > 26)
            top += boxed(panes.notices(self._notices, self._now.tick, width, news), news)
        else:
            top, metrics = self._trends(width, height // 3), []
            top += self._news(width, height // 4) if self._notices else []
        left = height - len(top) - len(metrics)
        talk = self._speech(width, left * 4 // 9)
        return [*top, *talk, *self._cells(width, left - len(talk)), *metrics]

    def _wide(self, width: int, height: int, walked: float) -> list[Text]:
        side = width * 2 // 5
        main = width - side - 2
        if has_map(self._now.scene):
            tall = height // 2
            right = self._trends(side, tall // 2)
            right += self._news(side, tall - len(right))
            left = titled("Map", self._street_map(main, tall - 1, walked), main, tall)
            talk = self._speech(width, (height - tall) * 4 // 9)
            top = beside(left, main + 2, right) + talk
        else:
            top = self._trends(width, height // 3)
            top += self._news(width, height // 5) if self._notices else []
            top += self._speech(width, height // 5)
        return top + self._cells(width, height - len(top))

    def _street_map(self, width: int, height: int, walked: float) -> list[Text]:
        key, scene = (self._now.tick, width, height), self._now.scene
        assert scene is not None
        if self._map is None or self._map[0] != key:
            earlier = self._reports[-2].scene if len(self._reports) > 1 else None
            self._map = key, StreetMap(scene, earlier.people if earlier else {}, width, height)
        return self._map[1].draw(walked)

    def _trends(self, width: int, most: int) -> list[Text]:
        lines = panes.metric_trends(self._metrics, width, most - 1)
        return titled("Metrics", lines, width, len(lines) + 1) if lines else []

    def _news(self, width: int, height: int) -> list[Text]:
        lines = panes.notices(self._notices, self._now.tick, width, height - 1)
        return titled("News", lines, width, height)

    def _speech(self, width: int, height: int) -> list[Text]:
        if not self._has_speech or height < 2:
            return []
        return titled("Speech", panes.speech(self._reports, width, height - 1), width, height)

    def _cells(self, width: int, height: int) -> list[Text]:
        lines = panes.cells(self._reports, width, max(height - 1, 0))
        return titled("Cells", lines, width, height)

    def _headline(self, width: int) -> Text:
        agents = count(self._now.agents, "agent")
        line = Text.assemble((f" {fit(self._plan.title, width // 3)} ", "bold reverse"), " ")
        headline = self._now.scene.headline if self._now.scene else ""
        line.append(fit(headline, width - line.cell_len), "bold")
        if (gap := width - line.cell_len - len(agents)) > 1:
            line.append(" " * gap + agents, "dim")
        return line

    def _progress(self, width: int, seconds: float) -> Text:
        models, totals = self._plan.models, self._totals
        tick, first, last = self._now.tick, self._opening.report.tick, self._opening.last_tick
        line = Text.assemble((spinner(seconds), "green"), f" tick {tick}/{last} ")
        length = width // 8 if width < _WIDE else width // 4
        full = length * (tick - first) // max(last - first, 1)
        line.append(printable("━" * full), "green").append(printable("─" * (length - full)), "dim")
        hint = row(width - line.cell_len, self.hint)
        facts = row(
            width - line.cell_len - hint.cell_len - 2,
            (count(totals["cells"], "cell"), ""),
            (f"· {totals['failed']:,} failed" if totals["failed"] else "", "red"),
            (f"· {count(totals['problems'], 'problem')}" if totals["problems"] else "", "red"),
            (f"· {count(models.usage.tokens, 'token')}", ""),
        )
        gap = width - line.cell_len - facts.cell_len - hint.cell_len - 1
        return Text.assemble(line, " ", facts, " " * gap, hint)

    def _roster(self, width: int, seconds: float) -> Text:
        roster, command = self._opening.roster, self._plan.try_with_model
        if roster.has_model or not roster.rule_based or not command:
            waiting = self._plan.models.waiting
            busy = f"{waiting:,} thinking, {seconds:.0f} s ·" if waiting else ""
            return row(width, (busy, "bold green"), (roster.text, "dim"))
        if len(roster.text + command) + 6 > width:
            return row(width, ("Rule-based, no model.", "yellow"), (f"Try {SMALL_RUN}", "dim"))
        return row(width, (roster.text, "yellow"), (f"Try: {command}", "dim"))
