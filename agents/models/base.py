"""The `Model` protocol, its requests and replies, and `ScriptedModel`."""

import hashlib
import inspect
import json
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Generic, Literal, Protocol, TypeVar

from townsim.errors import ModelError, UsageError
from townsim.protocol.images import Image
from townsim.state.codec.encoding import added_field

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 800
"""Providers count about 250 to 1,600 for a figure of the usual size."""
_TOKENS = attrgetter("_tokens")
T = TypeVar("T")


class _Cached(Generic[T]):
    """A `cached_property` that takes no lock, and makes no dict for each of a run's messages."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name = compute, compute.__name__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        object.__setattr__(instance, self._name, value := self._compute(instance))
        return value


@dataclass(frozen=True)
class ToolCall:
    """A native tool call in a reply. `arguments` is the model's JSON text, unchecked."""

    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    """Only the `tools` interface has `tool` messages. One answers all the calls before it."""
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    provider_data: str = added_field("", repr=False)
    """That of the reply which this message keeps."""
    images: tuple[Image, ...] = added_field((), repr=False)
    """Only a user's message has images. They follow its text."""

    # A message is in every later request of its conversation, so these are worked out once.
    @_Cached
    def _tokens(self) -> int:
        tokens = _tokens(self.content) + _TOKENS_PER_IMAGE * len(self.images)
        for call in self.tool_calls:
            tokens += _tokens(call.name + call.arguments)
        return tokens

    @_Cached
    def _digest(self) -> bytes:
        text = f"{self.role}\0{self.content}"
        for call in self.tool_calls:
            text += f"\0{call!r}"
        if self.provider_data:
            text += f"\0{self.provider_data}"
        for image in self.images:
            text += f"\0{image.digest}"
        return hashlib.sha256(text.encode(errors="replace")).digest()


@dataclass(frozen=True, kw_only=True)
class Request:
    """One question to a model."""

    messages: tuple[Message, ...]
    schema: dict[str, Any] | None = None
    """A JSON schema that the reply must follow. Its root is an object."""
    tools: tuple[dict[str, Any], ...] = ()
    """The `name`, `description` and `parameters` of each function that the reply may call."""
    purpose: str = ""
    """The interface of a step, or `summary`, `reflection` or `query`. It is not sent."""
    agent: str = ""
    """The name of the agent that asks. It is not sent."""
    on_text: Callable[[str], object] | None = field(default=None, compare=False, repr=False)
    """Called with each piece of the reply's text as it arrives, by models that can stream."""
    on_reasoning: Callable[[str], object] | None = field(default=None, compare=False, repr=False)
    """The same for its reasoning. It is given only along with `on_text`."""

    @_Cached
    def _tokens(self) -> int:
        tools = sum(_tokens(json.dumps(tool)) for tool in self.tools) if self.tools else 0
        return max(1, tools + sum(map(_TOKENS, self.messages)))


class Reasoning(str):
    """A piece of a streamed reply that is reasoning, and no part of its text."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What some model calls cost. Usages add up with `+`."""

    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    """How many of the prompt tokens the server had cached."""
    cache_write_tokens: int = added_field(0)
    """How many of the prompt tokens the server wrote to its cache, which some charge more for."""
    reasoning_tokens: int = added_field(0)
    """How many of the completion tokens were reasoning, shown or hidden."""
    estimated: bool = False
    """Whether any of these counts is a guess rather than a server's report."""
    cost: float | None = added_field(None, repr=False)
    """What the calls cost in money. None if the price of any of them is unknown."""

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: "Usage") -> "Usage":
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(
            calls=self.calls + other.calls,
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            completion_tokens=self.completion_tokens + other.completion_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            estimated=self.estimated or other.estimated,
            cost=None if self.cost is other.cost is None else _total_cost((self, other)),
        )


@dataclass(frozen=True)
class Reply:
    """A model's answer to one request."""

    text: str
    reasoning: str = ""
    finish_reason: str = "stop"
    """Why the model stopped. "length" means that the reply was cut off."""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = Usage()
    notes: tuple[str, ...] = ()
    """What the user should know about this call, such as a parameter that was dropped."""
    provider_data: str = added_field("", repr=False)
    """What the provider wants back with this reply in later requests, such as a signature of its
    reasoning. Only the model that wrote this text reads it."""
    window: int = added_field(0)
    """The model's context window in tokens, or 0 if it is not known."""


class Model(Protocol):
    """Anything that answers requests.

    A model may also have `settings`, a JSON-able dict of what shapes its replies (never a key or
    an address), `prices` as in a models file, and `scripted = True` if its replies come from no
    language model.
    """

    @property
    def name(self) -> str: ...

    async def complete(self, request: Request) -> Reply:
        """Answer, or raise `ModelError`. Many calls may be in flight at once."""
        ...


class ModelWrapper:
    """A model that passes its calls to `inner`. A run file describes it as that inner model."""

    def __init__(self, inner: Model) -> None:
        self.inner = inner
        self.name = name_of(inner)
        self.settings: dict[str, Any] = getattr(inner, "settings", {})
        self.scripted: bool = getattr(inner, "scripted", False)
        self.longest_reply: int | None = getattr(inner, "longest_reply", None)


def name_of(model: Model) -> str:
    try:
        return str(model.name)
    except AttributeError:
        return type(model).__name__


def check_model(model: object) -> None:
    if not callable(getattr(model, "complete", None)):
        hint = f" Write OpenAIModel({model!r})." if isinstance(model, str) else ""
        raise UsageError(f"a {type(model).__name__} is not a model: it has no complete().{hint}")


async def complete(model: Model, request: Request) -> Reply:
    """Ask any model. Whatever goes wrong in it comes out as a ModelError."""
    try:
        reply = await model.complete(request)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"the model raised {type(error).__name__}: {error}") from error
    if not isinstance(reply, Reply):
        raise ModelError(f"the model's complete() must return a Reply, not {type(reply).__name__}")
    if not isinstance(reply.text, str) or not isinstance(reply.reasoning, str):
        raise ModelError("a Reply's text and reasoning must be str. For none, give an empty one.")
    return with_usage(request, reply)


def total(usages: Sequence[Usage]) -> Usage:
    counts = (each.name for each in fields(Usage) if each.name not in ("estimated", "cost"))
    sums = {name: sum(map(attrgetter(name), usages)) for name in counts}
    estimated = any(usage.estimated for usage in usages)
    return Usage(**sums, estimated=estimated, cost=_total_cost(usages))


def _total_cost(usages: Sequence[Usage]) -> float | None:
    paid = None
    for usage in usages:
        if usage.cost is not None:
            paid = (paid or 0) + usage.cost
        elif usage.tokens:
            return None
    return paid


def money_spent(usage: Usage) -> float | None:
    """The cost of some calls. It is 0 if they used no tokens, and None if a price is unknown."""
    return usage.cost if usage.tokens else usage.cost or 0.0


def guessed_tokens(request: Request) -> int:
    """The size of a prompt, by its bytes."""
    return request._tokens


def estimate_usage(request: Request, text: str) -> Usage:
    """Guess what one call cost, for a model that reports nothing. Neither count is ever zero."""
    return Usage(
        calls=1, prompt_tokens=request._tokens, completion_tokens=_tokens(text), estimated=True
    )


def with_usage(request: Request, reply: Reply) -> Reply:
    """The reply, with its usage estimated if it has none. A call is never counted as free."""
    if reply.usage.tokens:
        return reply
    calls = "".join(call.name + call.arguments for call in reply.tool_calls)
    usage = estimate_usage(request, reply.reasoning + reply.text + calls)
    values: dict[str, Any] = vars(reply) | {"usage": usage}
    return Reply(**values)  # which is much quicker than `replace`


def _tokens(text: str) -> int:
    # Bytes track tokens better than characters do outside the Latin alphabet.
    return 1 + len(text.encode(errors="replace")) // _BYTES_PER_TOKEN


_Line = str | Reply | Exception
_Function = Callable[[Request], str | Reply | Awaitable[str | Reply]]


class ScriptedModel:
    """A model whose replies are written in advance. No language model is involved.

    `replies` is a sequence that is given out in order (an exception in it is raised), a mapping
    from an agent's name to such a sequence, or a function of the request, sync or async.
    `requests` lists what the model was asked.
    """

    name = "scripted"
    scripted = True

    def __init__(self, replies: Sequence[_Line] | Mapping[str, Sequence[_Line]] | _Function):
        self.requests: list[Request] = []
        self._script: deque[_Line] | dict[str, deque[_Line]] | _Function
        if callable(replies):
            self._script = replies
        elif isinstance(replies, Mapping):
            self._script = {agent: _queue(lines) for agent, lines in replies.items()}
        else:
            self._script = _queue(replies)

    async def complete(self, request: Request) -> Reply:
        self.requests.append(request)
        line = await self._next(request)
        if isinstance(line, Exception):
            raise line
        reply = Reply(line, usage=estimate_usage(request, line)) if isinstance(line, str) else line
        if not isinstance(reply, Reply):
            raise ModelError(
                f"the scripted model's function returned {type(reply).__name__}: "
                "return a str or a Reply"
            )
        if request.on_text and reply.text:
            request.on_text(reply.text)
        return with_usage(request, reply)

    async def _next(self, request: Request) -> _Line:
        script = self._script
        if callable(script):
            line = script(request)
            return line if isinstance(line, str) or not inspect.isawaitable(line) else await line
        if isinstance(script, dict):
            if request.agent not in script:
                raise ModelError(
                    f"the scripted model has no replies for {request.agent!r}, only for "
                    f"{', '.join(map(repr, script)) or 'nobody'}"
                )
            script = script[request.agent]
        if not script:
            asker = f" for {request.agent!r}" if request.agent else ""
            raise ModelError(
                f"the scripted model ran out of replies{asker} at request {len(self.requests)}"
            )
        return script.popleft()


def _queue(lines: Iterable[_Line]) -> deque[_Line]:
    if isinstance(lines, str) or not isinstance(lines, Iterable):
        raise UsageError(
            f"ScriptedModel needs a list of replies, not {type(lines).__name__}: write [reply]"
        )
    queue = deque(lines)
    for line in queue:
        if not isinstance(line, _Line):
            raise UsageError(
                f"a scripted reply is a str, a Reply or an exception, not {type(line).__name__}"
            )
    return queue
