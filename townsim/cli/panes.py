"""The parts of the live view. Each fills a box of a given size with lines."""

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from townsim.cli.cells import code_of, effect_of, highlights, is_intervention
from townsim.cli.text import fit, number, printable
from townsim.orchestrator.reports import TickReport
from townsim.runtime.results import CellResult

_BARS = "▁▂▃▄▅▆▇█"
_WIDEST_NAME = 16


class Notice(NamedTuple):
    tick: int
    text: str
    style: str


def row(width: int, *parts: tuple[str, str]) -> Text:
    """Pieces of text and their styles, with spaces between, cut to the width."""
    line = Text()
    for text, style in parts:
        if text and (room := width - line.cell_len) > 1:
            line.append(fit(text, room), style).append(" ")
    line.rstrip()
    return line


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
    """The latest words at the bottom, each said once."""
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
    """Who ran what, and to what effect: on one line where that fits, else on two."""
    rows_each = 1 if width >= 120 or height < 8 else 2
    chosen: list[tuple[CellResult, bool]] = []
    for report in reversed(reports):
        room = height // rows_each - len(chosen)
        chosen[:0] = [(cell, report is not reports[-1]) for cell in highlights(report.cells, room)]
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
    """The latest at the bottom. They take more lines where there is room."""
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
    """As many to a line as fit."""
    lines: list[Text] = []
    for name, value in metrics.items():
        item = row(width, (fit(name, width // 2), "dim"), (number(value), "bold"))
        if lines and lines[-1].cell_len + 2 + item.cell_len <= width:
            lines[-1].append("  ").append_text(item)
        elif len(lines) < most:
            lines.append(item)
    return lines


def metric_trends(history: Sequence[Mapping[str, float]], width: int, height: int) -> list[Text]:
    """One to a line, with its course so far."""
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
