"""What a simulation reports: its events as they happen, each tick, and the whole run.

One call of `Simulation.run` publishes these events, in this order:

    RunStarted
        TickStarted
            RoundStarted, CallStarted, CallEnded, CellRan, Problem, SteppedDown, Retired
        TickEnded
    RunEnded

A tick that is interrupted has no `TickEnded`. On the free schedule, a call may end in a later tick.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, TypeVar

from townsim.agents.models.base import Usage, money_spent
from townsim.runtime.results import CellResult
from townsim.state.codec.encoding import added_field
from townsim.state.world import Scene


@dataclass(frozen=True, kw_only=True)
class TickReport:
    """One completed tick, as `on_tick` is given it."""

    tick: int
    state_hash: str
    metrics: dict[str, float]
    agents: int
    scene: Scene | None = None
    cells: list[CellResult] = field(default_factory=list)
    """The cells in the order in which they ran. An intervention's author is `orchestrator`."""
    problems: list[tuple[str, str]] = field(default_factory=list)
    """Each agent that could not send a cell, and why: its reply, its model or its own hooks."""
    stepped_down: list[str] = field(default_factory=list)
    """The agents that `auto` moved from `code` to `choice` in this tick."""
    rounds: int = added_field(1, repr=False)
    """How many rounds were played. Always 1 unless `World.turn` takes `round`."""
    retired: Sequence[str] = added_field((), repr=False)
    """The characters that retired in this tick."""
    output: str = ""
    """What the world's hooks printed."""
    usage: Usage = Usage()


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The totals of a run so far, and the state of its last whole tick."""

    ticks: int
    agents: int
    cells: int
    failed_cells: int
    problems: int
    """Steps that gave no cell, so that an unusable reply does not pass for a choice to wait."""
    usage: Usage
    """The requests that this `Simulation` object has made."""
    reused_replies: int
    """The replies that a fork took from its parent, in place of making a request."""
    state_hash: str
    metrics: dict[str, float]
    done: bool
    """Whether the world says that it is over."""
    stepped_down: tuple[str, ...] = added_field(())
    """The agents that `auto` has ever moved from code to a menu, which confounds a comparison."""
    total_usage: Usage = added_field(Usage(), repr=False)
    """The requests that the run has paid for, across its resumes. A fork's begin at the fork."""

    @property
    def cost(self) -> float | None:
        """What `usage` cost in money. None if a model's price is unknown."""
        return money_spent(self.usage)


@dataclass(frozen=True, slots=True)
class Event:
    """Something that has just happened in a simulation."""

    tick: int


@dataclass(frozen=True, slots=True)
class RunStarted(Event):
    """The start of a call of `run`. `tick` is the last whole tick."""

    planned_ticks: int


@dataclass(frozen=True, slots=True)
class TickStarted(Event):
    """The start of a tick, before its hooks and interventions."""

    resumed: bool
    """Whether the tick was begun before. Its events so far then come again, from the record."""


@dataclass(frozen=True, slots=True)
class RoundStarted(Event):
    """The start of a round, in a world whose `turn` takes `round`."""

    round: int
    agents: list[str]
    """Those who act in it, in the seeded order."""


@dataclass(frozen=True, slots=True)
class CallStarted(Event):
    """A request for a model's reply. `tick`, `agent` and `number` identify the call.

    The agent is `world` for a call that `World.step()` makes.
    """

    agent: str
    number: int
    model: str
    purpose: str


@dataclass(frozen=True, slots=True)
class CallEnded(Event):
    """The end of a model call, however it ended. `tick` is that of its `CallStarted`."""

    agent: str
    number: int
    usage: Usage
    """As in `TickReport.usage`: a reply from the record counts what it took when it was made."""
    error: str | None


@dataclass(frozen=True, slots=True)
class CellRan(Event):
    """A cell that has ended, with or without an error."""

    result: CellResult
    sealed: bool
    """Whether the cell only chose a move. The move is made by a later cell of the same tick."""


@dataclass(frozen=True, slots=True)
class Problem(Event):
    """An agent's step that gave no cell, because of its reply, its model or its own hooks."""

    agent: str
    message: str


@dataclass(frozen=True, slots=True)
class SteppedDown(Event):
    """An agent's move from the `code` interface to `choice`, under `interface="auto"`."""

    agent: str


@dataclass(frozen=True, slots=True)
class Retired(Event):
    """A character's retirement, once the cell or hook that retired it has committed."""

    agent: str


@dataclass(frozen=True, slots=True)
class TickEnded(Event):
    """The end of a tick, once it is in the run file. A subscriber may now edit the world."""

    report: TickReport


@dataclass(frozen=True, slots=True)
class RunEnded(Event):
    """The end of a call of `run`, however it ended. `tick` is the last whole tick."""

    error: str | None


E = TypeVar("E", bound=Event)
_KIND = itemgetter(0)


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class EventStream:
    """The events of one simulation, passed to each subscriber as they happen.

    Subscribers are called in the thread that runs the simulation, in the order of subscription,
    and the run waits for them. So a subscriber pauses a run by not returning from `TickEnded`, and
    a slow consumer must subscribe a function that only puts the event on a queue.

    A subscriber's exception is held until the tick is whole. Raised at once, it could pass for the
    failure of a model or a cell, and be recorded as one. Ctrl-C is not held.
    """

    def __init__(self) -> None:
        # Replaced and never changed, so that any thread can subscribe while events are published.
        self._subscribers: dict[object, tuple[type[Event], Callable[[Any], object]]] = {}
        self._lock = threading.Lock()
        self._held: Exception | None = None

    @contextmanager
    def subscribed(self, kind: type[E], subscriber: Callable[[E], object]) -> Iterator[None]:
        """Pass events of this kind to `subscriber` within the block. `Event` stands for all."""
        key = object()
        with self._lock:
            self._subscribers = {**self._subscribers, key: (kind, subscriber)}
        try:
            yield
        finally:
            with self._lock:
                self._subscribers = {k: v for k, v in self._subscribers.items() if k is not key}

    def wants(self, kind: type[Event]) -> bool:
        """Whether anyone subscribes to this kind. If not, its events need not be built."""
        return issubclass(kind, tuple(map(_KIND, self._subscribers.values())))

    def publish(self, event: Event) -> None:
        for kind, subscriber in self._subscribers.values():
            if isinstance(event, kind):
                try:
                    subscriber(event)
                except Exception as error:
                    if self._held is None:
                        self._held = error

    def raise_held(self) -> None:
        """Raise the first exception that a subscriber has raised, if one is held."""
        error, self._held = self._held, None
        if error is not None:
            raise error

    def add_held_to(self, cause: BaseException) -> None:
        """Note a held exception on the one that ends the run, which it must not replace."""
        error, self._held = self._held, None
        if error is not None:
            cause.add_note(f"A subscriber to the run's events raised {describe_error(error)}")
