"""The director: an agent outside the world that watches it, and steers it towards a goal."""

from dataclasses import replace
from typing import NamedTuple

from townsim import protocol as p
from townsim.agents.conversation import AgentConfig
from townsim.agents.parsing import fenced
from townsim.orchestrator.simulation.ticks.turn import Participant, Turn
from townsim.storage import activity
from townsim.storage.database import Query
from townsim.storage.journal import JournalRecord

DIRECTOR = "director"
_MAX_LISTED = 12
_ROLE = (
    "You are the director of this world. You are none of its characters, and they cannot see you. "
    "Unlike them, you may read any field, assign to it directly and create entities; the laws "
    "still hold. Steer by changing their circumstances, and do no more than your goal needs. "
    "To leave the world alone, answer in plain words."
)


class Direction(NamedTuple):
    """What the director was asked to do. A run's settings keep each, for resumes and forks."""

    since: int
    goal: str | None
    every: int


def directors_config(config: AgentConfig) -> AgentConfig:
    """The director always writes code, because a menu of actions could not set a field."""
    return replace(config, interface="code", instructions=_ROLE)


def progress_report(query: Query, tick: int, direction: Direction) -> str:
    """What happened since the director's last turn. It is read from the file, so forks agree."""
    then, now = max(0, tick - 1 - direction.every), tick - 1
    before = activity.metrics_at(query, then)
    metrics = [
        f"{name}={_number(value)}"
        + ("" if before.get(name, value) == value else f" (was {_number(before[name])})")
        for name, value in activity.metrics_at(query, now).items()
    ]
    after, last = activity.last_entry_of(query, then), activity.last_entry_of(query, now)
    fields = activity.changes_by_field(query, after, last)
    cells = activity.cells_of_others(query, DIRECTOR, after, last)
    lines = [f"Tick {tick} is about to be played.", f"Your goal: {direction.goal}"]
    if metrics:
        lines.append(f"Metrics: {', '.join(metrics)}")
    if fields:
        counts = (f"{field} ×{count}" for field, count in fields.most_common(_MAX_LISTED))
        lines.append(f"Fields that changed since tick {then}: {', '.join(counts)}")
    if cells:
        latest = (
            f"{author}: {' '.join(code.split())[:100]}{'' if ok else '  # failed'}"
            for author, code, ok in cells[-_MAX_LISTED:]
        )
        listed = fenced("\n".join(latest))
        lines.append(f"The latest of the {len(cells):,} cells that others ran:\n{listed}")
    return "\n".join(lines)


def _number(value: float | None) -> str:
    return "nan" if value is None else f"{value:.4g}"


class Directing(NamedTuple):
    """The director's agent, and what it is to be told in this tick."""

    participant: Participant
    progress_report: str


class DirectorsTurn(Turn):
    """The director's turn. It is told a progress report, and may end in plain words."""

    progress_report = ""
    words = "answer"  # which leaves the world alone

    def observation(self) -> p.Observe:
        return p.Observe(self.name, "code", again=True)

    def see(self, record: JournalRecord) -> None:
        self._observation_entry = (
            record.number
        )  # it has no character, and so no observation to be told
        super().see(record)
        self.conversation.tell(self.progress_report)
        self.progress_report = ""
