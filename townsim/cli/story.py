"""Remembers what is worth telling when a run ends."""

from collections import Counter, deque

from townsim.cli.cells import code_of, is_intervention
from townsim.orchestrator.reports import TickReport
from townsim.runtime.results import CellResult

_MOST_KINDS = 1_000
_LAST_LINES = 10


def intervention(cell: CellResult) -> str:
    return f"Intervention: {code_of(cell)}"


def news_of(report: TickReport) -> list[str]:
    ran = [intervention(cell) for cell in report.cells if is_intervention(cell)]
    return ran + (report.scene.news if report.scene else [])


def step_downs(report: TickReport) -> list[str]:
    if not (names := report.stepped_down):
        return []
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return [f"{', '.join(names[:3])}{more} kept failing at code, and stepped down to choice."]


class Story:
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
