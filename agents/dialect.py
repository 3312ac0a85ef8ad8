"""Words a request for one server, working round what that server has rejected."""

import json
import re
from collections.abc import Set
from dataclasses import replace
from itertools import pairwise
from typing import Any

from townsim.agents.faults import Fault, Kind
from townsim.agents.model import Message, Request

_DROPPABLE = ("temperature", "stop", "seed", "stream_options", "stream")

# Each thing that a server may reject, and what is done instead.
_INSTEAD = {
    **dict.fromkeys(_DROPPABLE, "it is left out"),
    "max_tokens": "max_completion_tokens is sent instead",
    "strict": "the schema is sent without it",
    "json_schema": "the schema is given in the prompt and is not enforced",
    "json_object": "JSON is asked for in the prompt alone",
    "after_tool": "a short assistant message goes between them",
    "system": "its text goes in a user message",
}
_TITLES = {
    "system": "the system role",
    "strict": "strict mode",
    "after_tool": "a user message after a tool's",
}
_FORMAT = re.compile(r"response.format|schema|json.(object|mode)|grammar|guided|structured", re.I)
_STRICT = re.compile(r"strict|invalid schema|additionalProperties", re.IGNORECASE)
_AFTER_TOOL = re.compile(r"user\W+after\b.{0,12}\btool|must alternate", re.IGNORECASE)
_ROLES = re.compile(
    r"\bsystem\W{1,3}(role|message|prompt|instruction)|\brole\b.{0,80}\bsystem\b"
    r"|must alternate|developer instruction",
    re.IGNORECASE,
)


def build(request: Request, base: dict[str, Any], rejected: Set[str]) -> dict[str, Any]:
    """The JSON body for `request`. `base` holds the model's name and settings."""
    body = dict(base)
    messages = list(request.messages)
    if request.on_text and "stream" not in rejected:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if "max_tokens" in rejected and "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")
    if request.schema is not None and "json_schema" not in rejected:
        strict = {} if "strict" in rejected else {"strict": True}
        schema = {"name": "reply", "schema": request.schema, **strict}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif request.schema is not None:
        shape = json.dumps(request.schema, ensure_ascii=False, separators=(",", ":"))
        messages.append(Message("user", f"Reply with one JSON object of this schema: {shape}"))
        if "json_object" not in rejected:
            body["response_format"] = {"type": "json_object"}
    if request.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
    if "system" in rejected:
        messages = [replace(m, role="user") if m.role == "system" else m for m in messages]
    if "after_tool" in rejected:
        for index in range(len(messages) - 1, 0, -1):
            if (messages[index - 1].role, messages[index].role) == ("tool", "user"):
                messages.insert(index, Message("assistant", "Noted."))
    body["messages"] = _merged(messages)
    return {key: value for key, value in body.items() if key not in rejected}


def culprit(fault: Fault, body: dict[str, Any]) -> str | None:
    """Which part of `body` the server objects to, if it is one that can be done without."""
    # llama.cpp answers 500 when a chat template or a grammar fails.
    if fault.kind is not Kind.REQUEST and (fault.kind, fault.status) != (Kind.PASSING, 500):
        return None
    text = f"{fault.param} {fault.message}"
    if fault.kind is Kind.REQUEST:
        sent = [name for name in ("max_tokens", *_DROPPABLE) if name in body]
        if fault.param in sent:
            return fault.param
        for name in sent:
            if re.search(rf"\b{name}(_?sequences)?\b", text, re.IGNORECASE):
                return name
    if (shape := body.get("response_format")) and _FORMAT.search(text):
        if shape.get("json_schema", {}).get("strict") and _STRICT.search(text):
            return "strict"
        return shape.get("type") if shape.get("type") in _INSTEAD else None
    roles = [message["role"] for message in body["messages"]]
    if _AFTER_TOOL.search(text) and ("tool", "user") in pairwise(roles):
        return "after_tool"
    if _ROLES.search(text) and any(m["role"] == "system" for m in body["messages"]):
        return "system"
    return None


def notes(rejected: Set[str]) -> list[str]:
    """One line for each thing that was worked round."""
    return [
        f"the server rejects {_TITLES.get(name, name)}, so {instead}"
        for name, instead in _INSTEAD.items()
        if name in rejected
    ]


def _merged(messages: list[Message]) -> list[dict[str, Any]]:
    """Join neighbours of one role: many chat templates insist that roles alternate."""
    merged: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        content = message.content.encode(errors="replace").decode()  # lone surrogates
        if message.role == "tool":
            # Every call needs an answer of its own, though the calls ran as one cell.
            *first, last = (call["id"] for call in merged[-1]["tool_calls"])
            answers = [*((call, "See the last result.") for call in first), (last, content)]
            merged += [{"role": "tool", "tool_call_id": i, "content": text} for i, text in answers]
        elif merged and merged[-1]["role"] == message.role:
            merged[-1]["content"] += "\n\n" + content
        else:
            merged.append({"role": message.role, "content": content})
        if message.tool_calls:
            merged[-1]["tool_calls"] = [
                {
                    "id": f"c{index:04}{position:04}",  # Mistral wants nine letters and digits
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments or "{}"},
                }
                for position, call in enumerate(message.tool_calls)
            ]
    return merged
