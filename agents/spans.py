"""The spans of tasks and model calls, under OpenTelemetry's GenAI conventions (version 1.41)."""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import urlsplit

from townsim.agents.events import Answer
from townsim.agents.models.base import (
    Message,
    Model,
    ModelWrapper,
    Reply,
    Request,
    ToolCall,
    complete,
    name_of,
)
from townsim.runtime.tracing import Span, is_tracing, operation

_PROVIDERS = {"gemini": "gcp.gemini", "bedrock": "aws.bedrock", "azure": "azure.ai.openai"}
"""Those that the conventions name otherwise than townsim does."""
_SETTINGS = ("max_tokens", "temperature", "top_p", "seed", "frequency_penalty", "presence_penalty")


def _innermost(model: Model) -> Model:
    return _innermost(model.inner) if isinstance(model, ModelWrapper) else model


def _of_model(model: Model) -> dict[str, Any]:
    """A model with a server but no `provider` speaks OpenAI's API."""
    model = _innermost(model)
    url = getattr(model, "base_url", None)
    provider = getattr(model, "provider", None) or ("openai" if url else "townsim")
    return {
        "gen_ai.provider.name": _PROVIDERS.get(str(provider), str(provider)),
        "gen_ai.request.model": name_of(model),
    }


def _server_of(model: Model) -> dict[str, Any]:
    try:
        url = urlsplit(str(getattr(_innermost(model), "base_url", "")))
        port = url.port or {"http": 80, "https": 443}.get(url.scheme)
    except ValueError:
        return {}
    return {"server.address": url.hostname, "server.port": port}


def _text(content: str, kind: str = "text") -> list[dict[str, Any]]:
    return [{"type": kind, "content": content}] if content else []


def _calls(calls: Iterable[ToolCall]) -> list[dict[str, Any]]:
    return [{"type": "tool_call", "name": x.name, "arguments": x.arguments} for x in calls]


def _message(message: Message) -> dict[str, Any]:
    """An image is given by its description, since backends refuse spans of many megabytes."""
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "response": message.content}]
    else:
        images = (x for image in message.images for x in _text(f"[Image: {image.description}]"))
        parts = [*_text(message.content), *_calls(message.tool_calls), *images]
    return {"role": message.role, "parts": parts}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _said(parts: list[dict[str, Any]], reason: str) -> str:
    return _json([{"role": "assistant", "parts": parts, "finish_reason": reason}])


async def traced_call(model: Model, request: Request) -> Reply:
    """`complete`, within a `chat` span."""
    if not is_tracing():
        return await complete(model, request)
    settings = getattr(model, "settings", None) or {}
    attributes = {
        **_of_model(model),
        **_server_of(model),
        **{f"gen_ai.request.{name}": settings.get(name) for name in _SETTINGS},
        "gen_ai.output.type": "json" if request.schema else None,
        "gen_ai.agent.name": request.agent or None,
        "townsim.call.purpose": request.purpose or None,
        "townsim.model.scripted": bool(getattr(model, "scripted", False)) or None,
    }
    with operation("chat", name_of(model), attributes, "CLIENT") as span:
        if span.wants_content:
            tools = [{"type": "function", **tool} for tool in request.tools]
            span.set_content(
                {
                    "gen_ai.input.messages": _json(list(map(_message, request.messages))),
                    "gen_ai.tool.definitions": _json(tools) if tools else None,
                }
            )
        reply = await complete(model, request)
        _note_reply(span, reply)
        return reply


def _note_reply(span: Span, reply: Reply) -> None:
    usage = reply.usage
    span.set(
        {
            "gen_ai.response.finish_reasons": [reply.finish_reason],
            "gen_ai.usage.input_tokens": usage.prompt_tokens,
            "gen_ai.usage.output_tokens": usage.completion_tokens,
            "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
            "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens or None,
            "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
            "townsim.usage.estimated": usage.estimated or None,
        }
    )
    if span.wants_content:
        parts = _text(reply.reasoning, "reasoning") + _text(reply.text) + _calls(reply.tool_calls)
        span.set_content({"gen_ai.output.messages": _said(parts, reply.finish_reason)})


def task_span(agent: str, model: Model) -> AbstractContextManager[Span]:
    return operation("invoke_agent", agent, {"gen_ai.agent.name": agent, **_of_model(model)})


def note_task(span: Span, task: str) -> None:
    if span.wants_content:
        span.set_content({"gen_ai.input.messages": _json([_message(Message("user", task))])})


def note_answer(span: Span, answer: Answer) -> None:
    """Tokens are on the `chat` spans alone, or a backend that adds them up would count twice."""
    span.set({"townsim.stop_reason": answer.stop_reason, "townsim.steps": answer.steps})
    if not answer.ok:
        span.fail(answer.stop_reason, answer.text)
    elif span.wants_content:
        span.set_content({"gen_ai.output.messages": _said(_text(answer.text), "stop")})
