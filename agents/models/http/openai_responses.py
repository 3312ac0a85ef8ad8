"""One attempt through OpenAI's Responses API: its request body and its reply.

The server is asked to store nothing, so that a run can resume or fork at any later time. Reasoning
comes back encrypted instead, and is sent again with its reply.
"""

from collections.abc import Callable, Set
from typing import Any

import msgspec

from townsim.agents.models.base import Message, Reasoning, Reply, Request, ToolCall
from townsim.agents.models.http import workarounds
from townsim.agents.models.http.failures import AttemptError, FailureKind
from townsim.agents.models.http.openai_chat import TokenCounts, TokenDetails, whole_characters

PATH = _API = "responses"
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_LEAST_CAP = 16


def build(request: Request, base: dict[str, Any], rejected: Set[str]) -> dict[str, Any]:
    """The JSON body for `request`. `base` holds the model's name and settings."""
    body = {key: value for key, value in base.items() if key not in rejected}
    body.setdefault("store", False)
    if "encrypted_content" not in rejected:
        body.setdefault("include", ["reasoning.encrypted_content"])
    if caps := [body.pop(name) for name in ("max_tokens", "max_completion_tokens") if name in body]:
        body["max_output_tokens"] = max(_LEAST_CAP, caps[0])
    if "reasoning_effort" in body:
        body["reasoning"] = body.get("reasoning", {}) | {"effort": body.pop("reasoning_effort")}
    if request.on_text and "stream" not in rejected:
        body["stream"] = True
    if mode := workarounds.schema_mode(request, rejected):
        schema = {"name": "reply", "schema": request.schema, "strict": mode == "strict"}
        shape = {"type": mode} if mode == "json_object" else {"type": "json_schema", **schema}
        body["text"] = body.get("text", {}) | {"format": shape}
    if request.tools:
        # Here a tool is strict unless it says otherwise, which would make every argument required.
        body["tools"] = [{"type": "function", "strict": False, **tool} for tool in request.tools]
    body["input"] = _items(workarounds.messages_of(request, rejected), base["model"])
    return body


def _items(messages: list[Message], model: str) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    ids: list[str] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            results = workarounds.tool_results(ids, message.content)
            items += [
                {"type": "function_call_output", "call_id": i, "output": t} for i, t in results
            ]
            continue
        said = _as_it_came(message, model) or _plain(index, message)
        ids = [item["call_id"] for item in said if item.get("type") == "function_call"]
        items += said
    return items


def _as_it_came(message: Message, model: str) -> list[dict[str, Any]]:
    """The reply's own items, with the text that the conversation kept of it."""
    items, text = [], message.content
    for item in workarounds.from_provider_data(message, _API, model) or ():
        if item.get("type") != "message":
            items.append(item)
        elif text:
            part = {"type": "output_text", "text": text, "annotations": []}
            items.append(item | {"content": [part]})
            text = ""
    return [*items, _said("assistant", text)] if items and text else items


def _said(role: str, text: str) -> dict[str, Any]:
    return {"type": "message", "role": role, "content": text}  # llama.cpp needs the type


def _plain(index: int, message: Message) -> list[dict[str, Any]]:
    calls = [
        {
            "type": "function_call",
            "call_id": workarounds.call_id(index, position),
            "name": call.name,
            "arguments": call.arguments or "{}",
        }
        for position, call in enumerate(message.tool_calls)
    ]
    said = _said(message.role, message.content)
    if message.images:
        images = [
            {"type": "input_image", "image_url": x.url, "detail": "auto"} for x in message.images
        ]
        said["content"] = [{"type": "input_text", "text": message.content}, *images]
    return [said, *calls] if message.content or not calls else calls


class _Part(msgspec.Struct):
    """A piece of a message, of reasoning, or of its summary."""

    text: str = ""
    refusal: str = ""


class _Item(msgspec.Struct):
    """One item of a response's output: a message, reasoning or a function call."""

    type: str = ""
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    name: str = ""
    arguments: str = ""

    @property
    def text(self) -> str:
        return "".join(part.text or part.refusal for part in self.content or self.summary or ())


class _Counts(msgspec.Struct):
    """The token counts of a response."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Response(msgspec.Struct):
    """A whole response."""

    output: list[dict[str, Any]]
    incomplete_details: dict[str, Any] | None = None
    usage: _Counts | None = None


class ResponseReader:
    """The `Reader` of a response. A stream's last event holds the whole of it."""

    def __init__(self, body: dict[str, Any], on_text: Callable[[str], None]) -> None:
        self._model, self._cap = body["model"], body.get("max_output_tokens")
        self._on_text = on_text
        self._response: _Response | None = None
        self._items: list[_Item] = []

    @property
    def finished(self) -> bool:
        return self._response is not None

    def add(self, raw: Any) -> None:
        event = msgspec.convert(raw, dict[str, Any])
        kind = event.get("type")
        whole = event.get("response") if kind in _LAST_EVENTS else event
        if kind == "error" or (isinstance(whole, dict) and whole.get("error")):
            raise AttemptError.of(200, whole, {})
        if kind == "response.output_text.delta":
            self._on_text(whole_characters(str(event.get("delta", ""))))
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            self._on_text(Reasoning(whole_characters(str(event.get("delta", "")))))
        elif kind is None or kind in _LAST_EVENTS:
            self._response = msgspec.convert(whole, _Response, strict=False)
            self._items = msgspec.convert(self._response.output, list[_Item], strict=False)

    def reply(self) -> Reply:
        response, items = self._response, self._items
        if response is None or not (items or response.incomplete_details):
            raise AttemptError(FailureKind.TRANSIENT, "the answer has no output")
        reason = (response.incomplete_details or {}).get("reason") or "stop"
        usage = TokenCounts(*msgspec.structs.astuple(response.usage or _Counts())).usage()
        if usage.completion_tokens == self._cap:  # Ollama calls such a response complete
            reason = "max_output_tokens"
        # Reasoning that is not encrypted cannot be sent back to a server that stores nothing.
        kept: list[dict[str, Any]] = [
            raw | ({"content": []} if item.type == "message" else {})
            for raw, item in zip(response.output, items, strict=True)
            if item.type != "reasoning" or item.encrypted_content or item.content
        ]
        reasons = any(raw.get("type") == "reasoning" for raw in kept)
        texts = {
            kind: whole_characters("\n\n".join(i.text for i in items if i.type == kind and i.text))
            for kind in ("message", "reasoning")
        }
        return Reply(
            texts["message"],
            reasoning=texts["reasoning"],
            finish_reason="length" if reason == "max_output_tokens" else str(reason),
            tool_calls=tuple(
                ToolCall(item.name, item.arguments)
                for item in items
                if item.type == "function_call"
            ),
            usage=usage,
            provider_data=workarounds.to_provider_data(_API, self._model, kept) if reasons else "",
        )
