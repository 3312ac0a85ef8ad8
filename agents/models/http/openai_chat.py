"""One HTTP attempt at a chat completion: its request body and its reply.

`openai` and `aiohttp` are slow to import, so they are imported at the first call.
"""

import json
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from townsim.agents.models.base import Message, Reasoning, Reply, Request, ToolCall, Usage
from townsim.agents.models.http import workarounds
from townsim.agents.models.http.failures import AttemptError, FailureKind

if TYPE_CHECKING:
    from townsim.agents.models.http.transport import Transport

PATH = "chat/completions"
_API = "chat"
_PLAIN_REASONING = ("reasoning_content", "reasoning")
# Any other field of a message or of a call is the provider's own, and is sent back.
_MESSAGE_FIELDS = frozenset(
    {"role", "name", "content", "refusal", "tool_calls", "function_call", "annotations", "audio"}
)
_CALL_FIELDS = frozenset({"id", "index", "type", "function"})
_BESIDES_TEXT = attrgetter("tool_calls", "provider_data", "images")
_CUT_OFF = ("length", "max_tokens", "model_length")


def build(request: Request, base: dict[str, Any], rejected: Set[str]) -> dict[str, Any]:
    """The JSON body for `request`. `base` holds the model's name and settings."""
    body = dict(base)
    if request.on_text and "stream" not in rejected:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if "max_tokens" in rejected and "max_tokens" in body:
        body["max_completion_tokens"] = body.pop("max_tokens")
    if (mode := workarounds.schema_mode(request, rejected)) == "json_object":
        body["response_format"] = {"type": mode}
    elif mode:
        strict = {"strict": True} if mode == "strict" else {}
        schema = {"name": "reply", "schema": request.schema, **strict}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if request.tools:
        body["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
        if "reasoning_with_tools" in rejected:
            body["reasoning_effort"] = "none"
    body["messages"] = _messages(workarounds.messages_of(request, rejected), base.get("model", ""))
    return {key: value for key, value in body.items() if key not in rejected}


def _messages(messages: list[Message], model: str) -> list[dict[str, Any]]:
    if not any(map(any, map(_BESIDES_TEXT, messages))):
        return [{"role": message.role, "content": message.content} for message in messages]
    sent: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            ids = [call["id"] for call in sent[-1]["tool_calls"]]
            results = workarounds.tool_results(ids, message.content)
            sent += [{"role": "tool", "tool_call_id": i, "content": text} for i, text in results]
            continue
        sent.append({"role": message.role, "content": message.content})
        if data := message.provider_data and workarounds.from_provider_data(message, _API, model):
            sent[-1] |= data.get("message", {})
        if message.images:
            images = [{"type": "image_url", "image_url": {"url": x.url}} for x in message.images]
            sent[-1]["content"] = [{"type": "text", "text": message.content}, *images]
        if message.tool_calls:
            sent[-1]["tool_calls"] = [
                {
                    "id": workarounds.call_id(index, position),
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments or "{}"},
                    **(data["calls"][position] if data else {}),
                }
                for position, call in enumerate(message.tool_calls)
            ]
    return sent


class Reader(Protocol):
    """Gathers a reply from the events of a stream. A whole answer is read as a stream of one."""

    @property
    def finished(self) -> bool: ...
    def add(self, raw: Any) -> None: ...
    def reply(self) -> Reply: ...


async def send(transport: "Transport", path: str, body: dict[str, Any], reader: Reader) -> Reply:
    """Return the reply, with zero for each count that was not reported, or raise `AttemptError`."""
    try:
        streamed = await transport.post(path, body, reader.add)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        what = "a chat completion" if path == PATH else "a response"
        raise AttemptError(FailureKind.UNREADABLE, f"the answer is not {what}: {error}") from None
    if streamed and not reader.finished:
        raise AttemptError(FailureKind.TRANSIENT, "the stream ended before the reply did")
    return reader.reply()


class _Function(msgspec.Struct):
    """The function of a tool call, as a server sends it."""

    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(msgspec.Struct):
    """A tool call, or a streamed piece of one."""

    id: str | int | None = None
    index: int | None = None
    function: _Function | None = None


class _Part(msgspec.Struct):
    """One part of a message whose content is a list."""

    type: str = "text"
    text: str = ""


class _Message(msgspec.Struct):
    """A message, or a streamed piece of one."""

    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _Choice(msgspec.Struct):
    """One of the answers in a completion."""

    message: dict[str, Any] | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None


class TokenDetails(msgspec.Struct):
    """The breakdown of the prompt's or the reply's tokens."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class TokenCounts(msgspec.Struct):
    """The token counts that a server reports."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None
    prompt_cache_hit_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    def usage(self) -> Usage:
        read = self.prompt_tokens_details or TokenDetails()
        written = self.completion_tokens_details or TokenDetails()
        prompt, shown = max(0, self.prompt_tokens or 0), max(0, self.completion_tokens or 0)
        # Some providers count reasoning in the total alone.
        hidden = max(0, (self.total_tokens or 0) - prompt - shown) if prompt else 0
        cache_writes = read.cache_write_tokens or self.cache_creation_input_tokens or 0
        return Usage(
            calls=1,
            prompt_tokens=prompt,
            completion_tokens=shown + hidden,
            cached_tokens=max(0, read.cached_tokens or self.prompt_cache_hit_tokens or 0),
            cache_write_tokens=max(0, cache_writes),
            reasoning_tokens=min(max(hidden, written.reasoning_tokens or 0), shown + hidden),
        )


class _Chunk(msgspec.Struct):
    """A whole completion, or one chunk of a stream."""

    choices: list[_Choice] | None = None
    usage: TokenCounts | None = None


@dataclass
class _GatheredCall:
    """A tool call as far as it has arrived."""

    id: str = ""
    name: str = ""
    arguments: str = ""
    extras: dict[str, Any] = field(default_factory=dict)

    def ends_before(self, piece: _Call) -> bool:
        """Whether a streamed piece begins another call. Some servers give all calls one index."""
        if not (self.name and piece.function and piece.function.name):
            return False
        if piece.id and self.id:
            return str(piece.id) != self.id
        try:
            return isinstance(json.loads(self.arguments), dict) and bool(piece.function.arguments)
        except ValueError:
            return False


class ChatReader:
    """The `Reader` of a chat completion."""

    def __init__(self, model: str, request: Request, on_text: Callable[[str], None]):
        self._model, self._has_tools, self._on_text = model, bool(request.tools), on_text
        self._finish_reason = ""
        self._answered = self._ended_with_usage = False
        self._text: list[str] = []
        self._extras: dict[str, Any] = {}
        self._calls: list[_GatheredCall] = []
        self._latest_at: dict[int, _GatheredCall] = {}
        self._counts = TokenCounts()

    @property
    def finished(self) -> bool:
        return bool(self._finish_reason or self._ended_with_usage)

    def add(self, raw: Any) -> None:
        if isinstance(raw, dict) and raw.get("error"):
            raise AttemptError.of(200, raw, {})
        chunk = msgspec.convert(raw, _Chunk, strict=False)
        self._counts = chunk.usage or self._counts
        self._ended_with_usage = bool(chunk.usage and not chunk.choices)
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        self._answered = True
        self._finish_reason = choice.finish_reason or self._finish_reason
        fields = choice.delta or choice.message or {}
        message = msgspec.convert(fields, _Message, strict=False)
        text = message.content or message.refusal or ""
        if isinstance(text, list):
            text = "".join(part.text for part in text if part.type == "text")
        if choice.delta and (thought := _reasoning_in(fields)):
            self._on_text(Reasoning(whole_characters(thought)))
        if text:
            self._text.append(text)
            if choice.delta:
                self._on_text(whole_characters(text))
        _gather(self._extras, fields, _MESSAGE_FIELDS)
        for position, call in enumerate(message.tool_calls or ()):
            self._add_call(position, call, is_whole=not choice.delta)

    def _add_call(self, position: int, fields: dict[str, Any], *, is_whole: bool) -> None:
        piece = msgspec.convert(fields, _Call, strict=False)
        index = position if piece.index is None else piece.index
        same_id = (each for each in self._calls if piece.id and each.id == str(piece.id))
        call = self._latest_at.get(index)
        if call is not None and piece.id and call.id != str(piece.id):
            call = next(same_id, call)
        if is_whole or call is None or call.ends_before(piece):
            self._calls.append(call := _GatheredCall())
        self._latest_at[index] = call
        function = piece.function or _Function()
        more = function.arguments or ""
        call.arguments += more if isinstance(more, str) else json.dumps(more)
        call.id, call.name = call.id or str(piece.id or ""), function.name or call.name
        _gather(call.extras, fields, _CALL_FIELDS)

    def reply(self) -> Reply:
        if not self._answered:
            raise AttemptError(FailureKind.TRANSIENT, "the answer has no choices")
        reason = self._finish_reason or "stop"
        return Reply(
            whole_characters("".join(self._text)),
            reasoning=whole_characters(_reasoning_in(self._extras)),
            finish_reason="length" if reason.lower() in _CUT_OFF else reason,
            tool_calls=tuple(ToolCall(call.name, call.arguments) for call in self._calls),
            usage=self._counts.usage(),
            provider_data=self._provider_data(),
        )

    def _provider_data(self) -> str:
        extras = self._extras
        if not self._has_tools:
            # Without tools, servers ignore or refuse the text of earlier reasoning.
            extras = {k: v for k, v in extras.items() if v and k not in _PLAIN_REASONING}
        if not (extras or any(call.extras for call in self._calls)):
            return ""
        calls = [call.extras | ({"id": call.id} if call.id else {}) for call in self._calls]
        return workarounds.to_provider_data(_API, self._model, {"message": extras, "calls": calls})


def _reasoning_in(fields: dict[str, Any]) -> str:
    thoughts = map(fields.get, _PLAIN_REASONING)
    return next((each for each in thoughts if each and isinstance(each, str)), "")


def _gather(gathered: dict[str, Any], piece: dict[str, Any], but: Set[str]) -> None:
    """Add a streamed piece's fields to those so far: texts and lists continue, and dicts merge."""
    for name, value in piece.items():
        if name in but or value is None:
            continue
        before = gathered.get(name)
        if isinstance(before, dict) and isinstance(value, dict):
            before.update(value)
        elif isinstance(before, str | list) and type(before) is type(value):
            gathered[name] += value
        else:
            gathered[name] = value


def whole_characters(text: str) -> str:
    """Join or replace the halves of surrogate pairs, which JSON allows and UTF-8 does not."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
