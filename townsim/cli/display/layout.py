"""Lays the live view out on a screen of any size. Each pane fills a given box with lines."""

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from townsim.cli.display.map import StreetMap, has_map
from townsim.cli.display.plain import Opening
from townsim.cli.display.space import SpaceMap, has_space
from townsim.cli.display.summary import intervention, news_of
from townsim.cli.display.text import (
    code_of,
    effect_of,
    fit,
    is_intervention,
    notable_cells,
    number,
    printable,
    row,
)
from townsim.cli.options import SMALL_RUN
from townsim.cli.plan import Plan
from townsim.orchestrator.simulation.events import TickReport
from townsim.protocol import TickMetrics
from townsim.runtime.results import CellResult
from townsim.util import count, money

_BARS = "▁▂▃▄▅▆▇█"
_WIDEST_NAME = 16

_WIDE = 120
_SMALLEST = (40, 12)
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏" if printable("⠋") == "⠋" else "|/-\\"


class Notice(NamedTuple):
    """One line of the news pane."""

    tick: int
    text: str
    style: str


def boxed(lines: Sequence[Text], height: int) -> list[Text]:
    height = max(height, 0)
    return [*lines[:height], *(Text() for _ in range(height - len(lines)))]


def titled(title: str, lines: Sequence[Text], width: int, height: int) -> list[Text]:
    rule = row(width, ("──", "dim"), (title, "bold"))
    rule.append(printable(" " + "─" * (width - rule.cell_len - 1)), "dim")
    return boxed([rule, *lines], height)


def beside(left: list[Text], width: int, right: list[Text]) -> list[Text]:
    pairs = zip_longest(left, right, fillvalue=Text())
    return [Text.assemble(a, " " * (width - a.cell_len), b) for a, b in pairs]


def wrapped(line: str, style: str, width: int, most: int) -> list[Text]:
    words, lines = fit(line, most * width).split(" "), list[Text]()
    while words and len(lines) < most:
        taken = len(words)
        while len(lines) < most - 1 and taken > 1 and cell_len(" ".join(words[:taken])) > width:
            taken -= 1
        lines.append(row(width, (" ".join(words[:taken]), style)))
        words = words[taken:]
    return lines


def _padded(text: str, width: int) -> str:
    text = fit(text, width)
    return text + " " * (width - cell_len(text) + 1)


def _dim_if_old(lines: list[Text], old: bool) -> list[Text]:
    for line in lines if old else ():
        line.stylize("dim")
    return lines


def speech(reports: Sequence[TickReport], width: int, height: int) -> list[Text]:
    """The speech pane: the latest words at the bottom, each shown once."""
    lines: list[Text] = []
    for report in reversed(reports):
        if report.scene is not None:
            people = report.scene.people
            said = list({words: who for who, words in report.scene.speech}.items())
            fresh = [
                row(
                    width,
                    (fit(who, _WIDEST_NAME), "bold yellow"),
                    (f"({fit(people[who], _WIDEST_NAME)})" if who in people else "", "dim"),
                    (f"“{words}”", ""),
                )
                for words, who in said[: height - len(lines)]
            ]
            lines = _dim_if_old(fresh, report is not reports[-1]) + lines
    return lines


def cells(reports: Sequence[TickReport], width: int, height: int) -> list[Text]:
    """The cells pane: who ran what, and to what effect, on one line if that fits, else two."""
    rows_each = 1 if width >= 120 or height < 8 else 2
    chosen: list[tuple[CellResult, bool]] = []
    for report in reversed(reports):
        room = height // rows_each - len(chosen)
        chosen[:0] = [
            (cell, report is not reports[-1]) for cell in notable_cells(report.cells, room)
        ]
    names = min(_WIDEST_NAME, max((cell_len(fit(c.author, 99)) for c, _ in chosen), default=0))
    lines = []
    for cell, old in chosen:
        mark, colour = ("→", "green") if cell.ok else ("✗", "red")
        style = "bold magenta" if is_intervention(cell) else "bold"
        line = Text.assemble((_padded(cell.author, names), style))
        rest = width - line.cell_len
        if rows_each == 1:
            code = fit(code_of(cell), rest * 2 // 5)
            line.append(_padded(code, rest * 2 // 5) if width >= 120 else code + " ")
            effect = row(width - line.cell_len, (mark, colour), (effect_of(cell), colour))
            lines += _dim_if_old([Text.assemble(line, effect)], old)
        else:
            line.append(fit(code_of(cell), rest))
            effect = row(rest, (mark, colour), (effect_of(cell), colour))
            lines += _dim_if_old([line, Text.assemble(" " * (names + 1), effect)], old)
    return lines


def notices(items: Sequence[Notice], tick: int, width: int, height: int) -> list[Text]:
    """The news pane, with the latest at the bottom. A notice wraps where there is room."""
    lines: list[Text] = []
    for item in reversed(items):
        if len(lines) >= height:
            break
        most = min(3, height - len(lines)) if height > 3 else 1
        stamp = f"tick {item.tick:<3} "
        style = item.style if tick - item.tick < 3 else item.style.replace("bold", "dim")
        body = wrapped(item.text, style, width - len(stamp), most)
        lines = beside([Text(stamp, "dim")], len(stamp), body) + lines
    return lines


def metric_rows(metrics: Mapping[str, float], width: int, most: int) -> list[Text]:
    """The metrics, as many to a line as fit."""
    lines: list[Text] = []
    for name, value in metrics.items():
        item = row(width, (fit(name, width // 2), "dim"), (number(value), "bold"))
        if lines and lines[-1].cell_len + 2 + item.cell_len <= width:
            lines[-1].append("  ").append_text(item)
        elif len(lines) < most:
            lines.append(item)
    return lines


def metric_trends(history: Sequence[Mapping[str, float]], width: int, height: int) -> list[Text]:
    """The metrics, one to a line, each with a sparkline of its history."""
    latest = dict(list(history[-1].items())[:height])
    names = min(width // 3, max((cell_len(fit(name, width)) for name in latest), default=0))
    lines = []
    for name, value in latest.items():
        line = Text.assemble(_padded(name, names), (f"{number(value):>9}  ", "bold"))
        course = [past.get(name, math.nan) for past in history][line.cell_len - width :]
        lines.append(line.append(_sparkline(course), "cyan"))
    return lines


def _sparkline(values: list[float]) -> str:
    known = [value / 2 for value in values if math.isfinite(value)]
    low = min(known, default=0)
    span = max(known, default=0) - low or 1
    levels = ((value / 2 - low) / span * (len(_BARS) - 1) for value in values)
    return printable("".join(_BARS[round(at)] if math.isfinite(at) else " " for at in levels))


def spinner(seconds: float) -> str:
    return _SPINNER[int(seconds * 10) % len(_SPINNER)]


class ViewState:
    """What the live view knows of a run, from which it draws each frame."""

    def __init__(self, plan: Plan, opening: Opening) -> None:
        self._plan, self._opening = plan, opening
        self._reports = deque([opening.report], maxlen=20)
        self._metrics: deque[Mapping[str, float]] = deque([opening.report.metrics], maxlen=200)
        self._notices: deque[Notice] = deque(maxlen=60)
        self._totals: Counter[str] = Counter()
        self._has_speech = False
        self.thinking = 0
        """How many model calls have started and not ended."""
        self.hint = ("", "")
        """What to say of the keyboard, and in which style."""
        self._map: tuple[object, StreetMap | list[Text]] | None = None
        self._space = SpaceMap()
        self._space.take_in(opening.report.scene)

    @property
    def _now(self) -> TickReport:
        return self._reports[-1]

    def add(self, report: TickReport) -> None:
        self._space.take_in(report.scene)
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

    def amend(self, cell: CellResult, measures: TickMetrics | None) -> None:
        """Take in what the orchestrator has changed since the latest tick."""
        now = replace(self._now, cells=[*self._now.cells, cell])
        if measures is not None:
            now = replace(
                now, scene=measures.scene, metrics=measures.metrics, agents=measures.agents
            )
        self._space.take_in(now.scene)
        self._reports[-1], self._metrics[-1], self._map = now, now.metrics, None
        self.note(intervention(cell), "bold magenta")

    def note(self, text: str, style: str) -> None:
        self._notices.append(Notice(self._now.tick, text, style))

    def lines(self, width: int, height: int, *, walked: float, seconds: float) -> list[Text]:
        """`seconds` is how long this tick has been on the screen."""
        foot = [self._progress(width, seconds), self._players(width, seconds)]
        if width < _SMALLEST[0] or height < _SMALLEST[1]:
            return [self._headline(width), *foot][:height]
        layout = self._wide if width >= _WIDE else self._narrow
        return [self._headline(width), *boxed(layout(width, height - 3, walked), height - 3), *foot]

    def _narrow(self, width: int, height: int, walked: float) -> list[Text]:
        metrics = metric_rows(self._now.metrics, width, 2)
        if has_map(self._now.scene):
            top = self._street_map(width, (height - 2) // 2, walked)
            news = 1 + (height > 26)
            top += boxed(notices(self._notices, self._now.tick, width, news), news)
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
            if has_space(scene):
                self._map = key, self._space.draw(scene, width, height)
            else:
                self._map = key, StreetMap(scene, earlier.people if earlier else {}, width, height)
        picture = self._map[1]
        return list(picture) if isinstance(picture, list) else picture.draw(walked)

    def _trends(self, width: int, most: int) -> list[Text]:
        lines = metric_trends(self._metrics, width, most - 1)
        return titled("Metrics", lines, width, len(lines) + 1) if lines else []

    def _news(self, width: int, height: int) -> list[Text]:
        lines = notices(self._notices, self._now.tick, width, height - 1)
        return titled("News", lines, width, height)

    def _speech(self, width: int, height: int) -> list[Text]:
        if not self._has_speech or height < 2:
            return []
        return titled("Speech", speech(self._reports, width, height - 1), width, height)

    def _cells(self, width: int, height: int) -> list[Text]:
        lines = cells(self._reports, width, max(height - 1, 0))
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
            ("" if models.usage.cost is None else f"· cost {money(models.usage.cost)}", ""),
        )
        gap = width - line.cell_len - facts.cell_len - hint.cell_len - 1
        return Text.assemble(line, " ", facts, " " * gap, hint)

    def _players(self, width: int, seconds: float) -> Text:
        player_summary, command = self._opening.player_summary, self._plan.try_with_model
        if player_summary.has_model or not player_summary.rule_based or not command:
            busy = f"{self.thinking:,} thinking, {seconds:.0f} s ·" if self.thinking else ""
            return row(width, (busy, "bold green"), (player_summary.text, "dim"))
        if len(player_summary.text + command) + 6 > width:
            return row(width, ("Rule-based, no model.", "yellow"), (f"Try {SMALL_RUN}", "dim"))
        return row(width, (player_summary.text, "yellow"), (f"Try: {command}", "dim"))
