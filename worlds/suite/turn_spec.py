"""`TurnSpec`: one request of a task, with its solutions and its right result."""

import json
import random
import re
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from townsim import ToolCall
from townsim.worlds.suite.api import Api, Service

T = TypeVar("T")
Job = tuple[Any, ...]
Calls = Generator[list[ToolCall], list[Any], T]
"""Yields the calls of each reply, is sent what they returned, and returns its finding."""


class AmbiguousDraw(Exception):
    """Raised when the drawn data would not tell the right solution from the wrong one."""


class CallFailed(Exception):
    """The error that is thrown into `Calls` when a tool call fails."""


def need(condition: object) -> None:
    if not condition:
        raise AmbiguousDraw


def some(items: Iterable[T], test: Callable[[T], object]) -> list[T]:
    """Those that pass the test, which must be neither all nor none."""
    items = list(items)
    chosen = [item for item in items if test(item)]
    need(0 < len(chosen) < len(items))
    return chosen


def call(tool: str, /, **arguments: Any) -> ToolCall:
    return ToolCall(tool, json.dumps(arguments))


@dataclass(frozen=True)
class ServiceSpec:
    """A service, and the names of its method that does a job and of the one that lists them."""

    kind: type[Service]
    name: str
    do: str
    parameters: tuple[str, ...]
    done: str


@dataclass(frozen=True, kw_only=True)
class TurnSpec:
    """One turn of a task. Its solutions may use what its text says, and read all else by API."""

    text: str
    changes: dict[tuple[str, str], Any]
    """The right value of each record's field that is to change, worked out from the raw data."""
    answer: int | None = None
    code: str
    """It prints the answer, if there is one."""
    recall: str = ""
    """Rebuilds the earlier variables that `code` uses, for an interface that has lost them."""
    calls: Callable[[], Calls[int | None]]
    mistake: tuple[str, str] | None = None
    """A replacement in the code that makes it plausible but wrong."""
    service_spec: ServiceSpec | None = None
    jobs: list[Job] = field(default_factory=list)
    """What the service is to have done, once each."""
    find: str = ""
    retry: str = ""
    """The cell that follows a fault, and `find` rebuilds its variables."""


Family = Callable[[random.Random, int], tuple[Api, list[TurnSpec]]]
"""Draws a task, given how many records it is to be about."""


def service_turn(
    text: str,
    service_spec: ServiceSpec,
    jobs: list[Job],
    find: str,
    finding: Callable[[], Calls[list[Job]]],
    *,
    changes: dict[tuple[str, str], Any] | None = None,
    afterwards: str = "",
    last_calls: Callable[[list[Job]], list[ToolCall]] = lambda jobs: [],
) -> TurnSpec:
    """Jobs for a service that will fail part of the way through. `find` sets `jobs`."""
    need(len(jobs) >= 3)
    name, do, done = service_spec.name, service_spec.do, service_spec.done

    def send(jobs: Iterable[Job]) -> list[ToolCall]:
        arguments = (dict(zip(service_spec.parameters, job, strict=True)) for job in jobs)
        return [call(f"{name}_{do}", **each) for each in arguments]

    def calls() -> Calls[None]:
        found = yield from finding()
        try:
            yield send(found) + last_calls(found)
        except CallFailed as failure:
            # A refusal says how far the calls got. Only a lost answer has to be looked up.
            if refused := re.search(r"Call (\d+) failed.*\nConnectionError", str(failure)):
                sent = found[: int(refused[1]) - 1]
            else:
                [listed] = yield [call(f"{name}_{done}")]
                sent = [tuple(job) for job in listed]
            yield send(job for job in found if job not in sent) + last_calls(found)

    loop = f"for job in {{}}:\n    {name}.{do}(*job)\n"
    left = "[job for job in jobs if job not in done]"
    return TurnSpec(
        text=text,
        changes=changes or {},
        code=f"{find}\n{loop.format('jobs')}{afterwards}",
        calls=calls,
        mistake=(left, "jobs"),
        service_spec=service_spec,
        jobs=jobs,
        find=find,
        retry=f"done = {name}.{done}()\n{loop.format(left)}{afterwards}",
    )
