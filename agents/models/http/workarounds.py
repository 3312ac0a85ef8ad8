"""The parts of a request that a server may reject, and what is sent instead."""

import json
import re
from collections.abc import Iterable, Set
from dataclasses import replace
from itertools import filterfalse, pairwise
from operator import attrgetter, eq
from typing import Any

from townsim.agents.models.base import Message, Request
from townsim.agents.models.http.failures import AttemptError, FailureKind

_DROPPABLE = ("temperature", "stop", "seed", "reasoning_effort", "stream_options", "stream")
_INSTEAD = {
    **dict.fromkeys(_DROPPABLE, "it is left out"),
    "max_tokens": "max_completion_tokens is sent instead",
    "strict": "the schema is sent without it",
    "json_schema": "the schema is given in the prompt and is not enforced",
    "json_object": "JSON is asked for in the prompt alone",
    "after_tool": "a short assistant message goes between them",
    "system": "its text goes in a user message",
    "provider_data": "the replies are sent without it",
    "images": "the model is told of them in text",
    "chat": "the Responses API is used",
    "responses": "chat completions are used",
    "reasoning_with_tools": 'requests with tools have reasoning_effort="none"',
    "encrypted_content": "reasoning is not carried from one step to the next",
}
_TITLES = {
    "system": "the system role",
    "strict": "strict mode",
    "after_tool": "a user message after a tool's",
    "provider_data": "the reasoning that came with earlier replies",
    "chat": "chat completions for this request",
    "responses": "the Responses API",
    "reasoning_with_tools": "tools together with reasoning",
    "encrypted_content": "encrypted reasoning",
}
FOR_ONE_CALL = frozenset({"provider_data"})
"""What is not remembered: one stale signature says nothing of the next conversation's."""

_FORMAT = re.compile(
    r"(response|text|output).(config.)?format|schema|json.(object|mode)|grammar|guided|structured",
    re.IGNORECASE,
)
_STRICT = re.compile(r"strict|invalid schema|additionalProperties", re.IGNORECASE)
_AFTER_TOOL = re.compile(r"user\W+after\b.{0,12}\btool|must alternate", re.IGNORECASE)
_ROLES = re.compile(
    r"\bsystem\W{1,3}(role|message|prompt|instruction)|\brole\b.{0,80}\bsystem\b"
    r"|must alternate|developer instruction",
    re.IGNORECASE,
)
_PROVIDER_DATA = re.compile(
    r"signature|reasoning(?!.effort)|thinking|encrypted|extra.(content|inputs|fields)"
    r"|(unknown|unrecognized|unsupported|additional) (field|propert|parameter|key)",
    re.IGNORECASE,
)
_IMAGES = re.compile(
    r"image|vision|multi.?modal|mmproj|only concatenate str|content.{0,60}\b(string|array|type)\b",
    re.IGNORECASE,
)
MAX_IMAGES = 20
"""The most images in one request, which is Bedrock's limit. The latest are sent."""
_OF_MESSAGES = ("system", "provider_data", "after_tool")
_ROLE, _CONTENT, _IMAGES_OF = map(attrgetter, ("role", "content", "images"))


def notes(rejected: Set[str]) -> list[str]:
    """One line for each thing that was worked round."""
    if not rejected:
        return []
    shown = rejected - {"chat"} if "responses" in rejected else rejected
    return [
        f"the server rejects {_TITLES.get(name, name)}, so {instead}"
        for name, instead in _INSTEAD.items()
        if name in shown
    ]


def schema_mode(request: Request, rejected: Set[str]) -> str | None:
    """The strongest way of asking for the request's schema that the server has not rejected."""
    if request.schema is None:
        return None
    if "json_schema" not in rejected:
        return "json_schema" if "strict" in rejected else "strict"
    return None if "json_object" in rejected else "json_object"


def messages_of(request: Request, rejected: Set[str]) -> list[Message]:
    """The messages to send. Neighbours of one role are joined: many servers insist on turns."""
    messages = list(request.messages)
    if request.schema is not None and "json_schema" in rejected:
        shape = json.dumps(request.schema, ensure_ascii=False, separators=(",", ":"))
        messages.append(Message("user", f"Reply with one JSON object of this schema: {shape}"))
    if rejected.isdisjoint(_OF_MESSAGES) and _need_no_change(messages):
        return messages
    sent: list[Message] = []
    unsent = sum(map(len, map(_IMAGES_OF, messages)))
    unsent -= 0 if "images" in rejected else MAX_IMAGES
    role = ""
    for message in messages:
        if message.images and unsent > 0:
            why = "you cannot see images" if "images" in rejected else "there are too many"
            message, unsent = _without_images(message, unsent, why), unsent - len(message.images)
        if message.role == "system" and "system" in rejected:
            message = replace(message, role="user")
        if message.provider_data and "provider_data" in rejected:
            message = replace(message, provider_data="")
        if not _is_encodable(message.content):
            message = replace(message, content=message.content.encode(errors="replace").decode())
        before, role = role, message.role
        if before == "tool" and role == "user" and "after_tool" in rejected:
            sent.append(Message("assistant", "Noted."))
        elif before == role:
            first = sent.pop()
            text, images = f"{first.content}\n\n{message.content}", first.images + message.images
            message = replace(message, content=text, images=images)
        sent.append(message)
    return sent


def _need_no_change(messages: list[Message]) -> bool:
    """The usual case. Each request holds a whole history, so this has no loop in Python."""
    roles = list(map(_ROLE, messages))
    return (
        not any(map(eq, roles, roles[1:]))
        and not any(map(_IMAGES_OF, messages))
        and _is_encodable("".join(filterfalse(str.isascii, map(_CONTENT, messages))))
    )


def _is_encodable(text: str) -> bool:
    """False if the text has a lone surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _without_images(message: Message, count: int, why: str) -> Message:
    named = "; ".join(image.description or "a picture" for image in message.images[:count])
    note = f"[Not shown, as {why}: {named}. Work from data and text, and do not guess at it.]"
    return replace(message, content=f"{message.content}\n\n{note}", images=message.images[count:])


def tool_results(ids: list[str], text: str) -> list[tuple[str, str]]:
    """A result for each call's id. Servers need that, though the calls ran as one cell."""
    return [*((call, "See the last result.") for call in ids[:-1]), (ids[-1], text)]


def call_id(message: int, position: int) -> str:
    """An id for a tool call that has none of its provider's."""
    return f"c{message:04}{position:04}"  # Mistral wants nine letters and digits


def to_provider_data(api: str, model: str, data: Any) -> str:
    return json.dumps({"api": api, "model": model, "data": data}, separators=(",", ":"))


def from_provider_data(message: Message, api: str, model: str) -> Any:
    """The data that this model wrote, or None. A fork may hand a history to another model."""
    try:
        kept = json.loads(message.provider_data) if message.provider_data else {}
        return kept["data"] if (kept.get("api"), kept.get("model")) == (api, model) else None
    except (ValueError, AttributeError, KeyError):  # written by a user's own model
        return None


def rejected_part(
    failure: AttemptError, request: Request, settings: Iterable[str], rejected: Set[str]
) -> str | None:
    """Which part of a request the server objects to, if it is one that can be done without."""
    # llama.cpp answers 500 when a chat template or a grammar fails.
    refused = failure.kind is FailureKind.REQUEST
    failed = refused or (failure.kind, failure.status) == (FailureKind.TRANSIENT, 500)
    text = f"{failure.param} {failure.message}"
    has_images = "images" not in rejected and any(m.images for m in request.messages)
    # OpenRouter answers 404 when none of a model's providers takes images.
    if has_images and (failed or failure.kind is FailureKind.NOT_FOUND) and _IMAGES.search(text):
        return "images"
    if not failed:
        return None
    if refused:
        given = {*settings, *(("stream", "stream_options") if request.on_text else ())} - rejected
        sent = [name for name in ("max_tokens", *_DROPPABLE) if name in given]
        if failure.param in sent:
            return failure.param
        if named := next(filter(failure.names, sent), None):
            return named
    if (mode := schema_mode(request, rejected)) and _FORMAT.search(text):
        return "json_schema" if mode == "strict" and not _STRICT.search(text) else mode
    messages = messages_of(request, rejected)
    roles = [message.role for message in messages]
    if _AFTER_TOOL.search(text) and ("tool", "user") in pairwise(roles):
        return "after_tool"
    if _ROLES.search(text) and "system" in roles:
        return "system"
    if refused and _PROVIDER_DATA.search(text) and any(m.provider_data for m in messages):
        return "provider_data"
    return None
