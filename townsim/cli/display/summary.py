"""The summary at the end of a run: its highlights, its totals and the commands to try next."""

import shlex
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from townsim.agents.models.base import Usage
from townsim.agents.models.budget import Budget
from townsim.cli.display.text import (
    code_of,
    fit,
    is_intervention,
    metrics_line,
    number,
    printable,
    short_path,
    to_json,
)
from townsim.cli.models import Models, PlayerSummary
from townsim.cli.process import program
from townsim.errors import UsageError
from townsim.orchestrator.simulation.events import Summary, TickReport
from townsim.protocol import ORCHESTRATOR
from townsim.runs.compare import Comparison, FieldDifference, MetricDifference
from townsim.runs.run import Run
from townsim.runs.why import telling_writes
from townsim.runtime.results import CellResult
from townsim.util import count, money

_MOST_KINDS = 1_000
_LAST_LINES = 10

_MOST_NEWS = 40
_MOST_MESSAGES = 3
_COUNTS = ("ticks", "agents", "cells", "failed_cells", "problems")

Line = tuple[str, str]
"""Text, and the style that a terminal gives it."""

_MOST_FIELDS, _MOST_METRICS, _WIDTH = 5, 12, 140
_NOTHING_TO_TRACE = "world.tick"


def intervention(cell: CellResult) -> str:
    return f"Intervention: {code_of(cell)}"


def news_of(report: TickReport) -> list[str]:
    ran = [intervention(cell) for cell in report.cells if is_intervention(cell)]
    if report.scene is not None:  # the world tells its own story
        return ran + report.scene.news
    more = f" and {len(report.retired) - 3:,} more" if len(report.retired) > 3 else ""
    return ran + ([f"{', '.join(report.retired[:3])}{more} retired."] if report.retired else [])


class Highlights:
    """The news, failures and warnings of a run, kept for its summary."""

    def __init__(self) -> None:
        self.news: list[tuple[int, str]] = []
        self.problems: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.warnings: Counter[str] = Counter()
        self.printed: deque[str] = deque(maxlen=_LAST_LINES)

    def add(self, report: TickReport) -> None:
        self.news += [(report.tick, line) for line in news_of(report)]
        self.printed += report.output.splitlines()
        for _, problem in report.problems:
            _tally(self.problems, problem)
        for cell in report.cells:
            if cell.error is not None:
                _tally(self.failures, cell.error)

    def warn(self, message: str) -> None:
        _tally(self.warnings, message)


def _tally(counts: Counter[str], message: str) -> None:
    if message in counts or len(counts) < _MOST_KINDS:
        counts[message] += 1


@dataclass(kw_only=True)
class Outcome:
    """How a run ended, with all that its summary shows as text or as JSON."""

    highlights: Highlights
    models: Models
    summary: Summary | None = None
    """None if the run stopped before the world was set up."""
    player_summary: PlayerSummary = field(default_factory=PlayerSummary)
    reason: str | None = None
    """Why the run stopped early."""
    try_with_model: str = ""
    budget: Budget = field(default_factory=Budget)
    run_file: Path | None = None
    """None if the run stopped before it had a file."""
    carry_on: str = ""
    """The command that resumes the run, if it stopped early."""
    comparison: Comparison | None = None
    """The comparison with the parent, if the run is a finished fork."""
    next_commands: list[tuple[str, str]] = field(default_factory=list)

    @property
    def file_line(self) -> str:
        return f"recorded in {short_path(self.run_file)}" if self.run_file else ""

    @property
    def cost(self) -> float | None:
        """What this command's calls cost. None if a model's price is unknown."""
        return self._cost_of(self.models.usage)

    def _cost_of(self, usage: Usage) -> float | None:
        return self.budget.cost_of(usage) if usage.tokens else 0.0

    @property
    def to_copy(self) -> set[str]:
        """The lines that must not be wrapped."""
        return {self.try_with_model, self.file_line, *(line for _, line in self.next_commands)}

    def as_json(self) -> str:
        summary = self.summary
        fields: dict[str, Any] = {
            "status": "finished" if self.reason is None else "stopped",
            **{name: getattr(summary, name) if summary else 0 for name in _COUNTS},
            "stepped_down": summary.stepped_down if summary else [],
            "rule_based": self.player_summary.rule_based,
            "model_calls": self.models.calls,
            "tokens": self.models.usage.tokens,
            "reused_replies": summary.reused_replies if summary else 0,
            "state_hash": summary.state_hash if summary else None,
            "metrics": summary.metrics if summary else {},
            "run_file": self.run_file,
        }
        total = summary.total_usage if summary else Usage()
        fields |= {"cost": self.cost, "total_calls": total.calls, "total_tokens": total.tokens}
        fields["total_cost"] = self._cost_of(total)
        if self.comparison is not None:
            fields["comparison"] = asdict(self.comparison)
        if self.reason is not None:
            fields["reason"] = self.reason
            fields["resume"] = self.carry_on or None
        return to_json(fields)

    def troubles(self) -> Iterator[str]:
        """The commonest reasons why agents sent nothing."""
        yield from _commonest(self.highlights.problems)
        if cut := self.models.cut_off:
            yield f"{count(cut, 'call')} ran out of tokens. --reply-tokens allows longer replies."

    def sections(self, *, recap: bool) -> Iterator[tuple[str, list[Line]]]:
        """The news, what went wrong, then the totals. `recap` adds what a live view has wiped."""
        highlights = self.highlights
        yield "What happened", self._news()
        if recap:
            yield "Last printed by the world", [(line, "") for line in highlights.printed]
            yield "Warnings", [(line, "yellow") for line in highlights.warnings]
        yield "Failed cells", [(line, "red") for line in _commonest(highlights.failures)]
        yield "Problems (no cell was sent)", [(line, "yellow") for line in self.troubles()]
        if (summary := self.summary) is not None:
            ending = "Finished" if self.reason is None else "Stopped"
            why = ", as the world is done" if summary.done else ""
            yield f"{ending} after {count(summary.ticks, 'tick')}{why}", list(self._totals(summary))
        if self.comparison is not None:
            lines = against_parent(self.comparison)
            yield "What changed (parent → fork)", [(line, "") for line in lines]
        yield (
            "Try next",
            [
                line
                for about, command in self.next_commands
                for line in ((f"# {about}", "dim"), (command, "bold"))
            ],
        )

    def _news(self) -> list[Line]:
        news = self.highlights.news
        lines = [(f"tick {tick}: {line}", "") for tick, line in news]
        if len(lines) > _MOST_NEWS:
            half = _MOST_NEWS // 2
            lines[half:-half] = [(f"… and {len(news) - _MOST_NEWS:,} more …", "dim")]
        return lines

    def _totals(self, summary: Summary) -> Iterator[Line]:
        usage = self.models.usage
        totals = [
            count(summary.agents, "agent"),
            f"{count(summary.cells, 'cell')}, {summary.failed_cells:,} failed",
            count(summary.problems, "problem"),
            count(self.models.calls, "model call"),
            ("about " if usage.estimated else "") + count(usage.tokens, "token"),
        ]
        if usage.tokens:
            totals.append(f"cost {money(self.cost)}")
        if summary.reused_replies:
            totals.append(f"{summary.reused_replies:,} answered from the record")
        yield " · ".join(totals), ""
        if (whole := summary.total_usage).calls > summary.usage.calls:
            spent = f"{count(whole.calls, 'model call')} · {count(whole.tokens, 'token')}"
            yield f"the whole run: {spent} · cost {money(self._cost_of(whole))}", ""
        if summary.metrics:
            yield metrics_line(summary.metrics), ""
        if summary.stepped_down:
            who = count(len(summary.stepped_down), "agent")
            yield f"{who} took some turns from a menu. --interface code prevents that.", "yellow"
        yield f"state hash {summary.state_hash}", "dim"
        yield self.file_line, ""
        yield self.player_summary.text, "yellow" if self.player_summary.rule_based else ""
        if (
            self.player_summary.rule_based
            and not self.player_summary.has_model
            and self.try_with_model
        ):
            yield "To try a model, name it and its server (such as http://127.0.0.1:8080/v1):", ""
            yield self.try_with_model, "bold"


def _commonest(messages: Counter[str]) -> Iterator[str]:
    for message, times in messages.most_common(_MOST_MESSAGES):
        yield f"{count(times, 'time')}: {message}"
    if len(messages) > _MOST_MESSAGES:
        yield f"and {count(len(messages) - _MOST_MESSAGES, 'other message')}"


def against_parent(found: Comparison) -> Iterator[str]:
    """The lines that say how a fork differs from its parent."""
    if found.first_tick is None:
        yield f"The worlds are the same in every tick up to {found.tick}."
    else:
        yield f"They part in tick {found.first_tick}, in {count(len(found.first_fields), 'field')}:"
        yield from _fields(found.first_fields)
        if found.tick > found.first_tick and found.fields:
            yield f"By tick {found.tick} they differ in {count(len(found.fields), 'field')}:"
            yield from _fields(found.fields)
        elif found.tick > found.first_tick:
            yield f"By tick {found.tick} every field is the same again."
    if found.metrics:
        yield f"Metrics in tick {found.tick}:"
        yield from map(_metric, found.metrics[:_MOST_METRICS])
        if (more := len(found.metrics) - _MOST_METRICS) > 0:
            yield f"- and {more:,} more"
    elif found.first_tick is not None:
        yield "No metric differs in any tick."
    if found.fork_ticks > found.parent_ticks:
        yield f"The parent ends at tick {found.parent_ticks}, so later ticks are not compared."


def _fields(fields: list[FieldDifference]) -> Iterator[str]:
    """Lines for a few fields. Short ones come first, as a number says more than a long list."""
    texts = sorted(map(str, fields), key=lambda text: len(text) > _WIDTH // 2)
    yield from (f"- {fit(text, _WIDTH)}" for text in texts[:_MOST_FIELDS])
    if len(texts) > _MOST_FIELDS:
        yield f"- and {len(texts) - _MOST_FIELDS:,} more"


def _metric(metric: MetricDifference) -> str:
    old, new = ("none" if v is None else number(v) for v in (metric.parent, metric.fork))
    values = f"{old} in both" if metric.parent == metric.fork else f"{old} → {new}"
    course = f"first differed in tick {metric.first_tick}"
    ends = None if metric.parent is None or metric.fork is None else metric.fork - metric.parent
    if metric.widest_gap and abs(metric.widest_gap) > abs(ends or 0):
        side = "higher" if metric.widest_gap > 0 else "lower"
        course += f"; {number(abs(metric.widest_gap))} {side} in tick {metric.widest_tick}"
    return f"- {metric.name}: {values} ({course})"


def next_commands(path: Path, runtime_flags: Sequence[str]) -> list[tuple[str, str]]:
    """Commands to try next, each with its purpose. `why` and `fork` name a real write."""
    run, file = Run(path), _word(short_path(path))
    why, fork = _NOTHING_TO_TRACE, "--tick 0" + " --ticks 1" * (not run.settings["planned_ticks"])
    about = "Run it again from the start, to change something with --do"
    for target, tick, cell, author in telling_writes(path):
        try:
            is_that_write = run.why(target, tick, depth=0).entry == cell
        except UsageError:
            continue
        # One that a later write of its tick has covered serves only until a better is found.
        if _is_typable(target) and (is_that_write or why == _NOTHING_TO_TRACE):
            why, fork = f"{_word(target)} --tick {tick}", f"--without-cell {cell}"
            who = f"the {author}" if author == ORCHESTRATOR else fit(author, 40)
            deed = "made that change" if is_that_write else f"changed it in tick {tick}"
            about = f"What if {who} had not {deed}"
            if is_that_write:
                break
    return [
        ("See it in a browser. To watch a run live, add --serve", f"{program()} report {file}"),
        ("Trace a change", f"{program()} why {file} {why}"),
        (about, " ".join([program(), "fork", file, fork, *runtime_flags])),
    ]


def _is_typable(field: str) -> bool:
    """An agent may have chosen the name, and a command is shown on one line."""
    return len(field) < 80 and field[0] != "-" and printable(" ".join(field.split())) == field


def _word(text: str) -> str:
    if "'" in text and text[0] != "-" and not set(text) & set('"$`\\!'):
        return f'"{text}"'  # shlex would write each quote of `stock['egg']` as five characters
    return shlex.quote(f"./{text}" if text.startswith("-") else text)
