"""Approval: an agent's cells, or its calls to chosen tools, wait for a person's yes, no or edit."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, Self

from townsim import protocol as p
from townsim.agents.events import Event
from townsim.errors import UsageError
from townsim.runtime.bridges import holds_sqlite
from townsim.runtime.event_loop import in_thread
from townsim.util import did_you_mean

NeedsApproval = Literal["cells"] | Collection[str]


@dataclass(frozen=True, kw_only=True)
class ApprovalRequest(Event):
    """A cell, or a cell's call to a tool, that waits for a person. It prints as what to approve."""

    code: str
    """The cell."""
    tool: str = ""
    """The tool, or the bridge and its method, that is called. Empty if the cell itself waits."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The call's arguments by name, with their defaults."""

    def edit(self, /, **changes: Any) -> Self:
        """The answer that approves with changes: a call's arguments by name, or a cell's `code`."""
        known = self.arguments if self.tool else ["code"]
        for name in changes.keys() - set(known):
            advice = did_you_mean(name, known) or f" It has: {', '.join(known) or 'none'}."
            raise UsageError(f"{self.tool or 'a cell'} has no {name} to edit.{advice}")
        if self.tool:
            return replace(self, arguments={**self.arguments, **changes})
        if not isinstance(code := changes.get("code", self.code), str):
            raise UsageError(f"a cell's code is text, not {code!r:.60}.")
        return replace(self, code=code)

    def __str__(self) -> str:
        """Control characters are spelled out, since they could hide code on a terminal."""
        text = f"wants to call {call_text(self)}" if self.tool else f"wants to run:\n{self.code}"
        shown = (x if x.isprintable() or x in "\n\t" else ascii(x)[1:-1] for x in text)
        return f"{self.agent} {''.join(shown)}"


Approver = Callable[[ApprovalRequest], object]
Verdict = Literal[True] | str | dict[str, Any]
"""A yes, the reason for a no, or the changes of an edit."""


def call_text(request: ApprovalRequest) -> str:
    return f"{request.tool}({', '.join(f'{k}={v!r}' for k, v in request.arguments.items())})"


def bound_arguments(
    function: Callable[..., Any] | None, args: Any, kwargs: Any
) -> inspect.BoundArguments:
    """Raises TypeError if the function does not take these arguments."""
    try:
        signature = inspect.signature(function)  # type: ignore[arg-type]
    except (TypeError, ValueError):  # a built-in, or a function of another process
        signature = inspect.signature(lambda *args, **kwargs: None)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound


@lru_cache(maxsize=1024)
def _lock_of(approver: int) -> threading.Lock:
    return threading.Lock()


class Approvals:
    """What of an agent's work needs approval, and the function that asks a person for it."""

    def __init__(
        self,
        needs: NeedsApproval,
        approver: Approver | None,
        tools: Collection[str],
        bridges: Collection[str],
    ) -> None:
        self.of_cells = needs == "cells"
        if not self.of_cells and (isinstance(needs, str) or not isinstance(needs, Collection)):
            raise UsageError(f'needs_approval is "cells" or a list of tools, not {needs!r:.60}.')
        self.names = frozenset(() if self.of_cells else needs)
        known = [*tools, *bridges, *["tools"] * bool(tools)]
        for name in self.names.difference(known):
            raise UsageError(
                f"needs_approval names {name!r:.60}, which is neither one of the tools nor a "
                f"bridge that has been made.{did_you_mean(str(name), known)}"
            )
        if bool(needs) != callable(approver):
            raise UsageError(
                'needs_approval ("cells" or a list of tools) and approver (a function that asks a '
                "person) must be given together."
            )
        self._approver = approver

    def covers(self, call: p.Call) -> bool:
        return call.bridge in self.names or (call.bridge == "tools" and call.method in self.names)

    async def ask(self, request: ApprovalRequest) -> Verdict:
        approver = self._approver
        assert approver is not None

        def in_turn() -> object:
            """A function that blocks is asked one thing at a time, as a terminal needs."""
            with _lock_of(id(getattr(approver, "__self__", approver))):
                return None if waiting is None or waiting.cancelling() else approver(request)

        waiting = asyncio.current_task()
        direct = inspect.iscoroutinefunction(approver) or holds_sqlite(approver)
        answer = approver(request) if direct else await in_thread(in_turn)
        answer = await answer if inspect.isawaitable(answer) else answer
        if isinstance(answer, ApprovalRequest):
            return dict(answer.arguments) if request.tool else {"code": answer.code}
        if isinstance(answer, bool | str):
            return answer or ""
        raise UsageError(
            f"the approver returned {answer!r:.60}, so nothing was approved. It must return True, "
            "False, the reason for a no, or request.edit(...)."
        )


def refusal(what: str, reason: str) -> str:
    return f"A person did not approve {what}" + (f": {reason}" if reason else "")
