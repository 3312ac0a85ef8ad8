"""Loopback fakes of the providers' own APIs. Each checks its requests against that provider's SDK.

    with Anthropic([Turn("hello", thought="hm")]) as server:
        model = server.model()

A script is a list of `Turn`s and of `fake_server` responses. Like the real one, a fake refuses a
history in which a tool call has lost the signature that came with it.
"""

import json
import struct
import types
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Required, Union, get_args, get_origin

from fake_server import FakeServer, Response, error
from typing_extensions import get_type_hints, is_typeddict

from townsim.agents.models.openai import OpenAIModel
from townsim.agents.models.provider import ProviderModel

SIGNATURE = "c2lnbmVkLXRob3VnaHQ="
KEY = "key-of-the-fake-provider"
# Every fake reports these, each in its provider's own way.
PROMPT, CACHED, WRITTEN, OUTPUT, REASONING = 100, 60, 30, 50, 40


@dataclass
class Turn:
    """What the model says. `call` is a tool's name and arguments."""

    text: str = ""
    thought: str = ""
    call: tuple[str, dict] | None = None
    cut_off: bool = False


@cache
def _fields(kind):
    hints = get_type_hints(kind, include_extras=True)
    required = {name for name, hint in hints.items() if get_origin(hint) is Required}
    return hints, required


def conforms(value, kind):
    """Whether JSON is of an SDK's type. Unlike pydantic, this refuses undeclared keys."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return True
    if origin in (Required, Annotated):
        return conforms(value, arguments[0])
    if origin in (Union, types.UnionType):
        return any(conforms(value, each) for each in arguments)
    if origin is Literal:
        return value in arguments
    if is_typeddict(kind):
        hints, required = _fields(kind)
        return (
            isinstance(value, dict)
            and required <= value.keys() <= hints.keys()
            and all(conforms(value[name], hints[name]) for name in value)
        )
    if origin and issubclass(origin, Mapping):
        return isinstance(value, dict) and all(conforms(v, arguments[1]) for v in value.values())
    if origin and issubclass(origin, Iterable):
        return isinstance(value, list) and all(conforms(each, arguments[0]) for each in value)
    return isinstance(value, int | float if kind is float else origin or kind)


def _events(events):
    lines = []
    for event in events:
        lines += [f"event: {event['type']}\n"] if "type" in event else []
        lines.append(f"data: {json.dumps(event)}\n\n")
    return Response("".join(lines).encode(), headers={"Content-Type": "text/event-stream"})


class FakeProvider(FakeServer):
    def __init__(self, script):
        self._turns = list(script)
        super().__init__(self._answer, paths=self.routes)

    def model(self, **options):
        options = {"base_url": self.root, "api_key": KEY, **options}
        return ProviderModel(options.pop("name", self.name), provider=self.provider, **options)

    def _answer(self, body):
        self.check(body)
        sent = json.dumps(body)
        if self.call_mark in sent and SIGNATURE not in sent:
            return error(400, "a tool call is missing its thought signature")
        turn = self._turns.pop(0)
        return self.render(turn, body) if isinstance(turn, Turn) else turn


class Anthropic(FakeProvider):
    provider, name = "anthropic", "claude-sonnet-5-5"
    routes, call_mark = ("/v1/messages",), '"tool_use"'

    def check(self, body):
        from anthropic.types.beta import message_create_params as params

        streams = body.get("stream")
        kind = (
            params.MessageCreateParamsStreaming
            if streams
            else params.MessageCreateParamsNonStreaming
        )
        assert conforms(body, kind), body

    def render(self, turn, body):
        from anthropic.types.beta import BetaMessage

        blocks = [{"type": "thinking", "thinking": turn.thought, "signature": SIGNATURE}] * bool(
            turn.thought
        )
        blocks += [{"type": "text", "text": turn.text}] * bool(turn.text)
        if turn.call:
            blocks.append(
                {"type": "tool_use", "id": "toolu_1", "name": turn.call[0], "input": turn.call[1]}
            )
        reason = "max_tokens" if turn.cut_off else "tool_use" if turn.call else "end_turn"
        usage = {
            "input_tokens": PROMPT - CACHED - WRITTEN,
            "cache_read_input_tokens": CACHED,
            "cache_creation_input_tokens": WRITTEN,
            "output_tokens": OUTPUT,
            "output_tokens_details": {"thinking_tokens": REASONING},
        }
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"]}
        message |= {"content": blocks, "stop_reason": reason, "usage": usage}
        BetaMessage.model_validate(message)
        if not body.get("stream"):
            return Response(message)
        events = [
            {"type": "message_start", "message": message | {"content": [], "stop_reason": None}}
        ]
        for index, block in enumerate(blocks):
            start = block | {"text": ""} if block["type"] == "text" else block
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            for letter in block.get("text", ""):
                delta = {"type": "text_delta", "text": letter}
                events.append({"type": "content_block_delta", "index": index, "delta": delta})
            events.append({"type": "content_block_stop", "index": index})
        events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage})
        return _events([*events, {"type": "message_stop"}])


class Gemini(FakeProvider):
    provider, name = "gemini", "gemini-3-flash-preview"
    routes, call_mark = ("/v1beta/models/{method}",), '"functionCall"'

    def check(self, body):
        from google.genai import types as sdk

        rest = dict(body)
        for content in rest.pop("contents"):
            sdk.Content.model_validate_json(json.dumps(content))
        sdk.GenerateContentConfig.model_validate(rest.pop("generationConfig", {}) | rest)

    def render(self, turn, body):
        from google.genai.types import GenerateContentResponse

        parts = [{"text": turn.thought, "thought": True}] * bool(turn.thought)
        parts += [{"text": letter} for letter in turn.text]
        if turn.call:
            parts.append({"functionCall": {"name": turn.call[0], "args": turn.call[1]}})
        if turn.thought:
            parts[-1] = parts[-1] | {"thoughtSignature": SIGNATURE}
        usage = {
            "promptTokenCount": PROMPT,
            "cachedContentTokenCount": CACHED,
            "candidatesTokenCount": OUTPUT - REASONING,
            "thoughtsTokenCount": REASONING,
            "totalTokenCount": PROMPT + OUTPUT,
        }

        def chunk(parts, **more):
            candidate = {"content": {"role": "model", "parts": parts}, **more}
            return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": self.name}

        end = {"finishReason": "MAX_TOKENS" if turn.cut_off else "STOP"}
        GenerateContentResponse.model_validate_json(json.dumps(chunk(parts, **end)))
        if "stream" not in self.paths[-1]:
            return Response(chunk(parts, **end))
        return _events([*(chunk([p]) for p in parts[:-1]), chunk(parts[-1:], **end)])


@cache
def _converse():
    from botocore.session import Session

    return Session().get_service_model("bedrock-runtime").operation_model("Converse")


def _aws_event(name, payload):
    """One message of AWS's binary event stream."""
    fields = {":message-type": "event", ":event-type": name}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = json.dumps(payload).encode()
    message = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


class Bedrock(FakeProvider):
    provider, name = "bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    routes, call_mark = ("/model/{name}/{method}",), '"toolUse"'

    def check(self, body):
        from botocore.validate import validate_parameters

        validate_parameters({"modelId": self.name, **body}, _converse().input_shape)

    def render(self, turn, body):
        from botocore.validate import validate_parameters

        thought = {"text": turn.thought, "signature": SIGNATURE}
        blocks = [{"reasoningContent": {"reasoningText": thought}}] * bool(turn.thought)
        blocks += [{"text": turn.text}] * bool(turn.text)
        if turn.call:
            blocks.append(
                {"toolUse": {"toolUseId": "t1", "name": turn.call[0], "input": turn.call[1]}}
            )
        reason = "max_tokens" if turn.cut_off else "tool_use" if turn.call else "end_turn"
        usage = {
            "inputTokens": PROMPT - CACHED - WRITTEN,
            "cacheReadInputTokens": CACHED,
            "cacheWriteInputTokens": WRITTEN,
            "outputTokens": OUTPUT,
            "totalTokens": PROMPT + OUTPUT,
        }
        end = {"usage": usage, "metrics": {"latencyMs": 1}}
        whole = {
            "output": {"message": {"role": "assistant", "content": blocks}},
            "stopReason": reason,
            **end,
        }
        validate_parameters(whole, _converse().output_shape)
        if not self.paths[-1].endswith("stream"):
            return Response(whole)
        events = [("messageStart", {"role": "assistant"})]
        for index, block in enumerate(blocks):
            at, deltas = {"contentBlockIndex": index}, [{"text": c} for c in block.get("text", "")]
            if "reasoningContent" in block:
                deltas = [{"reasoningContent": {key: value}} for key, value in thought.items()]
            if call := block.get("toolUse"):
                deltas = [{"toolUse": {"input": json.dumps(call.pop("input"))}}]
                events.append(("contentBlockStart", at | {"start": {"toolUse": call}}))
            events += [("contentBlockDelta", at | {"delta": delta}) for delta in deltas]
            events.append(("contentBlockStop", at))
        events += [("messageStop", {"stopReason": reason}), ("metadata", end)]
        return Response(b"".join(_aws_event(*event) for event in events))


class Responses(FakeProvider):
    """OpenAI's Responses API."""

    name = "gpt-5.4-mini"
    routes, call_mark = ("/v1/responses",), '"function_call"'

    def model(self, **options):
        options = {"base_url": self.url, "api_key": KEY, "api": "responses", **options}
        return OpenAIModel(options.pop("name", self.name), **options)

    def check(self, body):
        from openai.types.responses import response_create_params as params

        streams = body.get("stream")
        kind = (
            params.ResponseCreateParamsStreaming
            if streams
            else params.ResponseCreateParamsNonStreaming
        )
        assert conforms(body, kind), body

    def render(self, turn, body):
        from openai.types import responses

        summary = [{"type": "summary_text", "text": turn.thought}]
        thought = {
            "type": "reasoning",
            "id": "rs_1",
            "summary": summary,
            "encrypted_content": SIGNATURE,
        }
        part = {"type": "output_text", "text": turn.text, "annotations": []}
        message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        output = [thought] * bool(turn.thought) + [message | {"content": [part]}] * bool(turn.text)
        if turn.call:
            call = {
                "type": "function_call",
                "id": "fc_1",
                "call_id": "call_1",
                "name": turn.call[0],
            }
            output.append(call | {"arguments": json.dumps(turn.call[1])})
        status = "incomplete" if turn.cut_off else "completed"
        whole = {"id": "resp_1", "object": "response", "created_at": 1, "model": body["model"]}
        whole |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "output": []}
        begun = whole | {"status": "in_progress"}
        whole |= {"output": output, "status": status, "error": None}
        whole["incomplete_details"] = {"reason": "max_output_tokens"} if turn.cut_off else None
        whole["usage"] = {
            "input_tokens": PROMPT,
            "input_tokens_details": {"cached_tokens": CACHED, "cache_write_tokens": WRITTEN},
            "output_tokens": OUTPUT,
            "output_tokens_details": {"reasoning_tokens": REASONING},
            "total_tokens": PROMPT + OUTPUT,
        }
        responses.Response.model_validate(whole)
        if not body.get("stream"):
            return Response(whole)
        place = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "logprobs": []}
        events = [{"type": "response.created", "response": begun}]
        thinking = {"type": "response.reasoning_summary_text.delta", "summary_index": 0}
        events += [
            thinking | {"item_id": "rs_1", "output_index": 0, "delta": c} for c in turn.thought
        ]
        events += [{"type": "response.output_text.delta", "delta": c, **place} for c in turn.text]
        events.append({"type": f"response.{status}", "response": whole})
        return _events([event | {"sequence_number": n} for n, event in enumerate(events)])


class Azure(Responses):
    provider, routes = "azure", ("/openai/v1/responses",)
    model = FakeProvider.model
