"""What an agent reports while it works, and its answer."""

from dataclasses import dataclass
from typing import Any, Literal

from townsim.agents.models.base import ToolCall, Usage, money_spent
from townsim.runtime.results import CellResult
from townsim.state.codec.encoding import added_field

StopReason = Literal[
    "finished", "answered", "max_steps", "unusable_replies", "model_error", "budget"
]


@dataclass(frozen=True, kw_only=True)
class Answer:
    """How a task ended."""

    stop_reason: StopReason
    """`finished` by `finish(value)`, `answered` in words, or one of four ways to fail."""
    value: Any = None
    text: str = ""
    """The model's last words or, after a failure, what went wrong."""
    steps: int = 0
    usage: Usage = Usage()
    stepped_down: bool = added_field(False, repr=False)
    """Whether `auto` moved the agent, or one that it led, from code to a menu in this task."""

    @property
    def ok(self) -> bool:
        return self.stop_reason in ("finished", "answered")

    @property
    def cost(self) -> float | None:
        """What `usage` cost in money. None if a model's price is unknown."""
        return money_spent(self.usage)


@dataclass(frozen=True, kw_only=True)
class Event:
    """What `Agent.stream` yields."""

    agent: str
    step: int


@dataclass(frozen=True, kw_only=True)
class TextArrived(Event):
    """A piece of a reply that is still being written."""

    text: str


@dataclass(frozen=True, kw_only=True)
class ReasoningArrived(Event):
    """A piece of a model's reasoning. If its server does not stream that, it is the whole."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Replied(Event):
    """The arrival of a whole reply."""

    text: str
    reasoning: str
    usage: Usage
    problem: str
    """Why the reply could not be used, if so."""
    tool_calls: tuple[ToolCall, ...] = added_field((), repr=False)
    """The native calls of the `tools` interface, which become one cell."""


@dataclass(frozen=True, kw_only=True)
class CellStarted(Event):
    """The start of a reply's cell."""

    code: str


@dataclass(frozen=True, kw_only=True)
class OutputArrived(Event):
    """A piece of what the running cell prints."""

    text: str


@dataclass(frozen=True, kw_only=True)
class ToolCalled(Event):
    """The start of a cell's call to a tool, a bridge or a sub-agent."""

    number: int
    """Counts the task's calls, and pairs this event with its `ToolReturned`."""
    tool: str
    text: str
    """The call as code, with long arguments shortened."""


@dataclass(frozen=True, kw_only=True)
class ToolReturned(Event):
    """The end of a cell's call to a tool, a bridge or a sub-agent."""

    number: int
    tool: str
    result: str
    """The value's `repr`, shortened. Empty after an error, and for a sub-agent."""
    error: str


@dataclass(frozen=True, kw_only=True)
class CellRan(Event):
    """The end of a reply's cell, whether or not it succeeded."""

    result: CellResult


@dataclass(frozen=True, kw_only=True)
class Stopped(Event):
    """The end of the task, which is always the last event."""

    answer: Answer
