"""`Episode`: one try at one task, and its conversation as chat messages for training."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from townsim.agents.events import Answer
from townsim.agents.models.base import Message, Reply, Request, Usage
from townsim.agents.models.http import openai_chat
from townsim.orchestrator.evaluation.task import Verdict
from townsim.storage.model_calls import ASIDES

FORMAT = 1
Chat = dict[str, Any]


@dataclass(frozen=True)
class FailedCell:
    """A cell that ended in an error during an episode."""

    method: str
    """Whose call raised the error. Empty for a mistake in the cell's own code."""
    cell: str
    error: str


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One try at a task, by one model through one interface."""

    task: str
    tags: tuple[str, ...]
    interface: str
    model: str = ""
    scripted: bool = False
    repeat: int = 1
    verdicts: tuple[Verdict, ...]
    answers: tuple[Answer, ...]
    """How each turn ended."""
    failed_cells: tuple[FailedCell, ...]
    unusable_replies: int
    usage: Usage
    calls: tuple[tuple[Request, Reply], ...] = field(repr=False)

    @property
    def passed(self) -> bool:
        return all(verdict.score == 1 for verdict in self.verdicts)

    @property
    def reward(self) -> float:
        """The mean of the checks, or 0 if a constraint was broken."""
        if any(verdict.constraint and verdict.score < 1 for verdict in self.verdicts):
            return 0.0
        return fmean(verdict.score for verdict in self.verdicts if not verdict.constraint)

    @property
    def steps(self) -> int:
        return sum(answer.steps for answer in self.answers)

    @property
    def stepped_down(self) -> bool:
        """Whether `auto` replaced code with a menu in any turn."""
        return any(answer.stepped_down for answer in self.answers)

    @property
    def api_errors(self) -> int:
        """The cells that ended in an error from a method."""
        return sum(bool(cell.method) for cell in self.failed_cells)

    @property
    def other_errors(self) -> int:
        """The other cells that failed, and the replies that could not be used."""
        return len(self.failed_cells) - self.api_errors + self.unusable_replies

    @property
    def model_error(self) -> str:
        """Why the model gave no reply, if that ended the episode."""
        return next((a.text for a in self.answers if a.stop_reason == "model_error"), "")

    def record(self) -> dict[str, Any]:
        """Its outcome, as plain data."""
        return {
            "task": self.task,
            "tags": list(self.tags),
            "model": self.model,
            "scripted": self.scripted,
            "interface": self.interface,
            "repeat": self.repeat,
            "reward": self.reward,
            "passed": self.passed,
            "checks": [asdict(verdict) for verdict in self.verdicts],
            "stop_reasons": [answer.stop_reason for answer in self.answers],
            "steps": self.steps,
            "tokens": self.usage.tokens,
            "api_errors": self.api_errors,
            "other_errors": self.other_errors,
            "stepped_down": self.stepped_down,
        }

    def trajectory(self) -> list[Chat]:
        """Its conversation, in as few parts as give every reply the exact prompt that it had."""
        parts = _parts(self.calls)
        head = {"format": FORMAT, **self.record(), "parts": len(parts)}
        return [head | {"part": n} | part.chat() for n, part in enumerate(parts, start=1)]


def chat_of(request: Request) -> Chat:
    """`messages`, and any `tools` or `response_format`, just as a server is sent them."""
    return openai_chat.build(request, {}, frozenset())


@dataclass
class _Part:
    """A run of model calls in which each prompt continues the one before it."""

    request: Request
    """The last of its requests."""
    messages: tuple[Message, ...]
    given: int
    """The assistant messages that its first request had already."""

    def goes_on_in(self, request: Request) -> bool:
        same = (request.tools, request.schema) == (self.request.tools, self.request.schema)
        return same and request.messages[: len(self.messages)] == self.messages

    def chat(self) -> Chat:
        asked = self.request
        chat = chat_of(Request(messages=self.messages, tools=asked.tools, schema=asked.schema))
        for number, message in enumerate(_by_assistant(chat["messages"])):
            message["weight"] = int(number >= self.given)
        return {"purpose": asked.purpose} | chat


def _by_assistant(messages: list[Chat]) -> Iterator[Chat]:
    return (message for message in messages if message["role"] == "assistant")


def _parts(calls: Sequence[tuple[Request, Reply]]) -> list[_Part]:
    parts: list[_Part] = []
    current: _Part | None = None
    for request, reply in calls:
        thought = f"<think>{reply.reasoning}</think>\n" if reply.reasoning else ""
        said = (*request.messages, Message("assistant", thought + reply.text, reply.tool_calls))
        if current is not None and current.goes_on_in(request):
            current.request, current.messages = request, said
            continue
        given = len(list(_by_assistant(chat_of(request)["messages"])))
        parts.append(_Part(request, said, given))
        if request.purpose not in ASIDES:
            current = parts[-1]
    return parts
