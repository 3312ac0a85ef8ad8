"""Finds out with a few small calls what a model and its server can do."""

import json
from dataclasses import dataclass, field, replace
from typing import Literal

from townsim.agents.agent import Agent
from townsim.agents.models.base import Message, Model, Reply, Request, complete
from townsim.agents.parsing import parse_code, parse_json
from townsim.errors import ModelError, ModelUnavailable
from townsim.runtime.event_loop import block_on
from townsim.runtime.runtime import Runtime

# The prompt does not name the colour, so only a server that applies the schema can give it.
_COLOUR = "ultramarine-7"
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"type": "string", "enum": [_COLOUR]}},
    "required": ["colour"],
    "additionalProperties": False,
}
_TOOL = {
    "name": "open_door",
    "description": "Open the door with this number.",
    "parameters": {
        "type": "object",
        "properties": {"number": {"type": "integer"}},
        "required": ["number"],
    },
}
_PRICES = [1_871, 4_093, 659]
_TASK = "Call finish() with the sum of the list `prices`."


@dataclass
class Findings:
    """What a check found. A finding is None if the check ended before it."""

    answers: bool = False
    window: int | None = None
    reasons: bool | None = None
    reports_usage: bool | None = None
    schemas: Literal["enforced", "followed", "no"] | None = None
    tools: bool | None = None
    writes_cells: bool | None = None
    notes: list[str] = field(default_factory=list)
    """What the server rejected, and what was done instead."""
    problems: dict[str, str] = field(default_factory=dict)
    """What went wrong, by the name of the finding."""

    @property
    def interface(self) -> str | None:
        """The most capable interface that the model has shown it can use."""
        usable = {
            "code": self.writes_cells,
            "choice": self.schemas in ("enforced", "followed"),
            "tools": self.tools,
        }
        return next((name for name, works in usable.items() if works), None)


def check(model: Model) -> Findings:
    """Make about five calls. The model's cells run in a process of their own, with no grants."""
    checker = _Checker(model)
    found = checker.found
    steps = {
        "answers": checker.answers,
        "schemas": checker.schemas,
        "tools": checker.tools,
        "writes_cells": checker.writes_cells,
    }
    for name, step in steps.items():
        try:
            setattr(found, name, step())
        except ModelError as error:
            found.problems[name] = str(error)
            if isinstance(error, ModelUnavailable) or not found.answers:
                break
            setattr(found, name, "no" if name == "schemas" else False)
    return found


class _Checker:
    """The steps of a check. It is also the model of their calls, so that it sees every reply."""

    def __init__(self, model: Model) -> None:
        self.name, self._model, self.found = model.name, model, Findings()
        self._unavailable: ModelUnavailable | None = None

    async def complete(self, request: Request) -> Reply:
        found = self.found
        try:
            reply = await complete(self._model, request)
        except ModelUnavailable as error:
            self._unavailable = error
            raise
        reasons = bool(reply.usage.reasoning_tokens or parse_code(reply).reasoning)
        found.reasons = found.reasons or reasons
        found.window = reply.window or None
        found.notes += [note for note in reply.notes if note not in found.notes]
        return reply

    def _ask(self, request: Request) -> Reply:
        return block_on(self.complete(request))

    def answers(self) -> bool:
        reply = self._ask(Request(messages=(Message("user", "Reply with one word: ready"),)))
        self.found.reports_usage = not reply.usage.estimated
        if not reply.text.strip():
            cut = " was cut off while it" * (reply.finish_reason == "length")
            raise ModelError(f"its reply{cut} was empty: try a higher --reply-tokens")
        return True

    def schemas(self) -> str:
        ask = Message("user", "Name a colour, as a JSON object.")
        reply = self._ask(Request(messages=(ask,), schema=_SCHEMA))
        if parse_json(reply).data != {"colour": _COLOUR}:
            raise ModelError(f"it ignored the schema, and wrote {reply.text!r:.80}")
        return "followed" if any("not enforced" in note for note in reply.notes) else "enforced"

    def tools(self) -> bool:
        """Whether it calls a tool and then takes the result, which is where signatures matter."""
        ask = Message("user", "Open door 7 with your tool, and then say what is behind it.")
        request = Request(messages=(ask,), tools=(_TOOL,))
        reply = self._ask(request)
        try:
            call = reply.tool_calls[0]
            is_right = (call.name, json.loads(call.arguments)) == ("open_door", {"number": 7})
        except IndexError:
            raise ModelError(f"it called no tool, and wrote {reply.text!r:.80}") from None
        except (ValueError, RecursionError):
            is_right = False
        if not is_right:
            raise ModelError(f"it called {call.name:.40}({call.arguments:.80})")
        said = Message("assistant", reply.text, reply.tool_calls, reply.provider_data)
        self._ask(replace(request, messages=(ask, said, Message("tool", "A goat."))))
        return True

    def writes_cells(self) -> bool:
        with Runtime("process") as runtime:
            runtime.inject("prices", _PRICES)
            agent = Agent("check", model=self, runtime=runtime, interface="code", max_steps=2)
            answer = agent.run(_TASK, returns=int)
        if self._unavailable:
            raise self._unavailable
        if answer.stop_reason == "model_error":
            raise ModelError(answer.text)
        if answer.value != sum(_PRICES):
            got = f"gave {answer.value!r:.40}" if answer.ok else "gave no sum in two steps"
            raise ModelError(f"asked to add up a list, it {got}")
        return True
