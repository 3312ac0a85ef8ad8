"""What all models behind a server do alike: queue, retry, fit the window, and word their errors."""

import asyncio
import base64
import json
import logging
import math
import random
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from townsim.agents.models.base import (
    Reasoning,
    Reply,
    Request,
    Usage,
    estimate_usage,
    guessed_tokens,
)
from townsim.agents.models.http import workarounds
from townsim.agents.models.http.endpoint import Address, Endpoint
from townsim.agents.models.http.failures import AttemptError, FailureKind
from townsim.agents.models.http.window import PromptCounts, Window, overfills, undercounted
from townsim.agents.models.http.workers import WorkerPool
from townsim.errors import ContextOverflow, ModelError, ModelUnavailable, UsageError
from townsim.kernel.serialization.modules import API_KEYS
from townsim.runtime.event_loop import Network, in_thread
from townsim.util import check_choice, check_count

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
CONNECT_SECONDS = 10.0
_GRACE = 0.4
_FIRST_WAIT, _LONGEST_BACKOFF, _LONGEST_WAIT = 0.5, 30.0, 120.0
_TIMEOUTS_PER_DEADLINE = 4
_MOST_CHARACTERS = 4_000_000
_MOST_FORBIDDEN = 5
"""403s in a row that are each taken to be about their own request, once the key has worked."""
_SMALLEST_OVERFLOW = 750
"""Tokens. No window is so small that a shorter request would overflow it."""
_SMALLEST_LOWERED_CAP = 512
_ROOMY_WINDOW = 8_000
"""Tokens. It is a simulation's default context."""
_SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie|password", re.IGNORECASE)
_RAISE_WINDOW = "raise its context length (OLLAMA_CONTEXT_LENGTH or num_ctx in Ollama)"
_CUT_PROMPT = (
    "the server counted fewer tokens than were sent, so it is probably cutting prompts short: "
    + _RAISE_WINDOW
)

_log = logging.getLogger("townsim.models")
_importing = threading.Lock()  # two threads that import one package can see it half made
_jitter = random.Random()  # the shared generator may be seeded for a world


@dataclass(frozen=True)
class Attempt:
    """One try at a request."""

    request: Request
    settings: dict[str, Any]
    rejected: Set[str]
    """The names in `workarounds` of what the server is known to reject."""
    on_text: Callable[[str], None]


class ServedModel(ABC):
    """A model behind an HTTP API. A subclass makes one attempt, and this class decides the rest."""

    key_variable: str
    """The environment variable that an error names when the key is refused."""
    _advice_if_not_found = "check the model's name and the base URL"

    def __init__(
        self,
        name: str,
        address: Address,
        key: str,
        settings: dict[str, Any],
        *,
        headers: Mapping[str, str] | None,
        timeout: float,
        deadline: float | None,
        retries: int,
        concurrency: int,
        workers: int,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError("a model needs a name: the one that its server knows it by")
        _check_number("timeout", timeout, 0.001)
        deadline = timeout * _TIMEOUTS_PER_DEADLINE if deadline is None else deadline
        _check_number("deadline", deadline, 0.001)
        check_count("retries", retries, least=0)
        check_count("concurrency", concurrency)
        check_count("workers", workers, least=0)
        self.name, self.settings, self.base_url = name, settings, address.url
        self._key, self._address, self._headers = key, address, _checked_headers(headers)
        if address.login:
            login = base64.b64encode(":".join(address.login).encode()).decode()
            self._headers["Authorization"] = f"Basic {login}"
        self._keys = [key]
        for header, value in self._headers.items():
            if _SECRET_HEADER.search(header):
                self._keys += [value, value.rpartition(" ")[2]]
        self._secrets = [*self._keys, *address.query.values(), *(address.login or ())]
        self._timeout, self._deadline = timeout, deadline
        self._retries, self._concurrency, self._workers = retries, concurrency, workers
        self._rejected: frozenset[str] = frozenset()
        self._warned: set[str] = set()
        self._window: Window | None = None
        self._counts = PromptCounts()
        self._largest_answered = self._forbidden_in_a_row = 0
        self._most_reply = math.inf
        """A lower reply cap than was set, which the model has turned out to need."""
        self._join_this_process()

    def _join_this_process(self) -> None:
        API_KEYS.update(self._keys)
        self._endpoint = Endpoint.at(self.base_url)
        self._clients: dict[Network, asyncio.Future[Any]] = {}
        self._pool: asyncio.Future[WorkerPool] | None = None
        self._asking: asyncio.Future[Window] | None = None
        self._refusal = (-math.inf, "")

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds the key, and makes connections of its own."""
        return vars(self) | dict.fromkeys(("_endpoint", "_clients", "_pool", "_asking"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._join_this_process()

    @property
    def window(self) -> int:
        """The context window in tokens, as learnt from the calls so far, or 0 if it is unknown."""
        return self._window.tokens if self._window else 0

    @abstractmethod
    def _connect(self) -> Any:
        """Make the SDK's client, which `_send` is given. It sends nothing."""

    @abstractmethod
    async def _send(self, client: Any, attempt: Attempt) -> Reply:
        """The reply, with zero for each count that was not reported, or raise `AttemptError`."""

    @abstractmethod
    def _rejected_part(self, failure: AttemptError, attempt: Attempt) -> str | None:
        """The name in `workarounds` of a part that the server objects to, if there is one."""

    @abstractmethod
    async def _ask_window(self, client: Any) -> Window:
        """The window. It is asked for after the first answer, when a server has loaded a model."""

    async def complete(self, request: Request) -> Reply:
        """Answer `request`, from any event loop. `request.on_text` is called on that loop."""
        if request.on_text is None:
            return await Network.shared().run(self._call(request, lambda piece: None))
        loop = asyncio.get_running_loop()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()

        def forward(piece: str) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        call = Network.shared().run(self._call(request, forward))
        call.add_done_callback(lambda _: pieces.put_nowait(None))
        received = []
        try:
            while (piece := await pieces.get()) is not None:
                if not isinstance(piece, Reasoning):
                    received.append(piece)
                    request.on_text(piece)
                elif request.on_reasoning is not None:
                    request.on_reasoning(str(piece))
        finally:
            call.cancel()
        reply, shown = call.result(), "".join(received)
        if reply.text != shown and reply.text.startswith(shown):
            request.on_text(reply.text[len(shown) :])
        return reply

    async def _client(self) -> Any:
        """The SDK's client. Its imports take seconds, in which other models' calls must go on."""

        def connect() -> Any:
            with _importing:
                return self._connect()

        network = Network.shared()
        if network not in self._clients:
            self._clients[network] = asyncio.ensure_future(in_thread(connect))
        try:
            return await asyncio.shield(self._clients[network])
        except Exception:
            self._clients.pop(network, None)
            raise

    async def _worker_pool(self) -> WorkerPool | None:
        if not self._workers:
            return None
        if self._pool is not None and self._pool.done() and not self._pool.result().is_connected:
            self._pool = None
        self._pool = self._pool or asyncio.ensure_future(
            in_thread(lambda: WorkerPool(self, self._workers))
        )
        try:
            return await asyncio.shield(self._pool)
        except Exception:
            self._pool = None
            raise

    async def _call(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        asked_at, client, pool = time.monotonic(), await self._client(), await self._worker_pool()
        rejected: set[str] = set()
        failures, time_left = 0, self._deadline
        streaming_attempts: dict[type, int] = {}
        lowered, model_limit = math.inf, math.inf

        def first_stream_only(piece: str) -> None:
            if streaming_attempts.setdefault(type(piece), failures) == failures:
                on_text(piece)

        while True:
            await self._endpoint.acquire(self._concurrency)
            try:
                if self._refusal[0] > asked_at:
                    raise ModelUnavailable(self._refusal[1])
                rejected |= self._rejected
                settings = self._fitted(request, lowered)
                attempt = Attempt(request, settings, rejected, first_stream_only)
                sent_at = time.monotonic()
                outcome = await self._attempt(client, pool, attempt, time_left)
                time_left -= time.monotonic() - sent_at
                cap = settings.get("max_tokens", 0)
                if isinstance(outcome, Reply):
                    # Only a change that led to a reply is kept: an error's words can mislead.
                    self._rejected |= rejected - workarounds.FOR_ONE_CALL
                    self._most_reply = min(self._most_reply, model_limit)
                    return self._accepted(request, outcome, workarounds.notes(rejected))
                if outcome.kind is FailureKind.CAP_REACHED:
                    return self._used_up(request, cap, outcome)
                if self._refuses_cap(outcome, attempt):
                    fitted = self._fitted(request, lowered)["max_tokens"]
                    lowered = fitted if fitted < cap else cap // 2
                    if outcome.kind is FailureKind.REQUEST and cap < (self.window or math.inf) / 2:
                        model_limit = lowered
                    continue
                if (part := self._rejected_part(outcome, attempt)) and part not in rejected:
                    rejected.add(part)
                    continue
                failures += 1
                self._raise_if_final(request, outcome, failures)
                self._endpoint.slow_down(sent_at, pause=outcome.retry_after or 0)
            finally:
                self._endpoint.release()
            if outcome.retry_after is None:
                backoff = min(_LONGEST_BACKOFF, _FIRST_WAIT * 2 ** min(failures - 1, 16))
                await asyncio.sleep(backoff * _jitter.uniform(0.5, 1))

    def _fitted(self, request: Request, lowered: float) -> dict[str, Any]:
        """The settings, with a reply cap that the window has room for beside this prompt."""
        if not isinstance(cap := self.settings.get("max_tokens"), int):
            return self.settings
        window = self.window
        # The prompt's size is a guess. Compaction leaves a quarter of the window in any case.
        room = max(window // 4, window - guessed_tokens(request) * 3 // 2) if window else cap
        return self.settings | {"max_tokens": min(cap, room, lowered, self._most_reply)}

    def _refuses_cap(self, failure: AttemptError, attempt: Attempt) -> bool:
        """Whether a lower reply cap may be accepted."""
        cap = attempt.settings.get("max_tokens", 0)
        if failure.kind not in (FailureKind.REQUEST, FailureKind.OVERFLOW):
            return False
        if not isinstance(cap, int) or cap < 2 * _SMALLEST_LOWERED_CAP:
            return False
        if 0 < self.window < 2 * guessed_tokens(attempt.request) + cap:
            return True
        names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
        gives_limit = any(map(failure.names, names)) and re.search(r"\b\d{3,}\b", failure.message)
        return bool(gives_limit or re.search(rf"\b{cap}\b", failure.message))

    async def _attempt(
        self, client: Any, pool: WorkerPool | None, attempt: Attempt, seconds: float
    ) -> Reply | AttemptError:
        endpoint = self._endpoint
        # A call that outlives the connect timeout has connected. That tells calls which found a
        # slow server's backlog full that there is a server, before it has answered anyone.
        connected = None
        if not endpoint.reached:
            connected = asyncio.get_running_loop().call_later(
                CONNECT_SECONDS + _GRACE / 2, setattr, endpoint, "reached", True
            )
        outcome: Reply | AttemptError
        try:
            async with asyncio.timeout(seconds):
                outcome = await (pool.send(attempt) if pool else self._send(client, attempt))
        except AttemptError as failure:
            outcome = failure
        except TimeoutError:
            raise ModelUnavailable(
                f"{self._who} gave no whole reply within the deadline of {self._deadline:g} "
                "seconds: if it is only slow, raise the model's timeout or deadline"
            ) from None
        finally:
            if connected is not None:
                connected.cancel()
        kind = None if isinstance(outcome, Reply) else outcome.kind
        if kind is not FailureKind.UNREACHABLE:
            endpoint.reached = True
        elif not endpoint.reached:
            await asyncio.sleep(_GRACE)
        if self._window is None and kind in (None, FailureKind.REQUEST, FailureKind.OVERFLOW):
            self._asking = self._asking or asyncio.ensure_future(self._ask_window(client))
            window = await asyncio.shield(self._asking)
            self._window, self._asking = self._window or window, None
            if window.cuts and window.tokens < _ROOMY_WINDOW:
                self._warn_once(
                    f"the server's window is {window.tokens:,} tokens, so histories are compacted "
                    f"early. For longer ones, {_RAISE_WINDOW}"
                )
        return outcome

    @property
    def _who(self) -> str:
        from townsim.agents.models.http.connections import proxy_for, without_login

        proxy = proxy_for(self.base_url)
        through = f" through the proxy {without_login(proxy)}" if proxy else ""
        return f"{self.name} at {self.base_url}{through}"

    def _raise_if_final(self, request: Request, failure: AttemptError, failures: int) -> None:
        """Raise the `ModelError` that `failure` amounts to, unless another attempt may succeed."""
        who, why = self._who, self._printable(failure)
        self._forbidden_in_a_row += failure.kind is FailureKind.FORBIDDEN
        key_works = self._largest_answered and self._forbidden_in_a_row <= _MOST_FORBIDDEN
        match failure.kind:
            case FailureKind.OVERFLOW:
                raise self._overflow(f"the request is too long for {who} ({why})")
            case FailureKind.REQUEST if self._may_overflow(request):
                self._warn_once("a refused request had grown, so it is taken to be too long", why)
                line = f"{who} refused a request that has grown, so it may be too long ({why})"
                raise self._overflow(line, suspected=True)
            case FailureKind.REQUEST | FailureKind.FILTERED | FailureKind.UNREADABLE:
                raise ModelError(f"{who} gave no reply ({why})")
            case FailureKind.FORBIDDEN if key_works:
                raise ModelError(f"{who} gave no reply ({why})")
            case FailureKind.KEY | FailureKind.FORBIDDEN:
                line = f"{who} denied access ({why}): set {self.key_variable} to a key for it"
            case FailureKind.QUOTA:
                line = f"the account has no quota left for {who} ({why})"
            case FailureKind.NOT_FOUND:
                line = f"there is no model {who} ({why}): {self._advice_if_not_found}"
            case FailureKind.UNREACHABLE if not self._endpoint.reached:
                line = f"cannot reach {who} ({why}): check the base URL and that the server is up"
            case _ if (wait := failure.retry_after or 0) > _LONGEST_WAIT:
                line = f"{who} asks for a wait of {wait:.0f} seconds ({why})"
            case _ if failures > self._retries:
                raise ModelUnavailable(f"{who} still fails after {self._retries} retries ({why})")
            case _:
                return
        # Calls that are already queued would meet the same refusal, so they get it unsent.
        self._refusal = time.monotonic(), line
        raise ModelUnavailable(line)

    def _may_overflow(self, request: Request) -> bool:
        """Whether a refused request is large enough for its size to be the cause."""
        size, largest = guessed_tokens(request), self._largest_answered
        has_grown = largest or any(message.role == "assistant" for message in request.messages)
        # Texts differ in their tokens per byte, so the sizes are compared with a margin.
        return bool(has_grown) and size > max(_SMALLEST_OVERFLOW, largest * 0.8, self.window / 3)

    def _overflow(self, line: str, *, suspected: bool = False) -> ContextOverflow:
        overflow = ContextOverflow(line)
        overflow.window, overflow.suspected = self.window, suspected
        return overflow

    def _printable(self, failure: AttemptError) -> str:
        """A server's words as one short line, without secrets or control characters."""
        message = failure.message
        for secret in sorted(filter(None, self._secrets), key=len, reverse=True):
            # A short one, such as a placeholder key, also occurs inside ordinary words.
            edge = r"\b" if len(secret) < 8 and secret.isalnum() else ""
            message = re.sub(edge + re.escape(secret) + edge, "***", message)
        message = re.sub(r"\bsk-[\w*-]+", "***", message)
        line = " ".join("".join(c if c.isprintable() else " " for c in message).split())
        line = line if len(line) <= 300 else line[:300] + "..."
        return f"HTTP {failure.status}: {line}" if failure.status else line

    def _used_up(self, request: Request, cap: int, failure: AttemptError) -> Reply:
        """The empty, cut-off reply that a server means by an error about the reply cap."""
        usage = replace(estimate_usage(request, ""), completion_tokens=cap, reasoning_tokens=cap)
        note = f"the reply cap leaves no room for reasoning ({self._printable(failure)})"
        return Reply("", finish_reason="length", usage=usage, notes=(note,), window=self.window)

    def _accepted(self, request: Request, reply: Reply, notes: list[str]) -> Reply:
        """The reply with its notes, its window, and an estimate of any usage that it lacks."""
        self._endpoint.speed_up()
        self._forbidden_in_a_row = 0
        written = reply.reasoning + reply.text + "".join(c.arguments for c in reply.tool_calls)
        if len(written) > _MOST_CHARACTERS:
            raise ModelError(f"{self._who} sent a reply of over {_MOST_CHARACTERS:,} characters")
        if reply.usage.prompt_tokens and self._was_cut(request, reply.usage.prompt_tokens):
            notes.append(_CUT_PROMPT)
        self._largest_answered = max(self._largest_answered, guessed_tokens(request))
        for note in notes:
            self._warn_once(note)
        usage = _completed(reply.usage, request, written)
        if usage is reply.usage and not (notes or self.window):
            return reply
        return replace(reply, usage=usage, notes=tuple(notes), window=self.window)

    def _warn_once(self, note: str, detail: str = "") -> None:
        if note not in self._warned:
            self._warned.add(note)
            _log.warning("%s: %s%s", self.name, note, detail and f" ({detail})")

    def _was_cut(self, request: Request, counted: int) -> bool:
        """Whether the server seems to have cut the prompt. If it surely has, that is raised."""
        window = self._window or Window()
        if window.tokens and not window.cuts:
            return False
        stalled = self._counts.stalled_at(request, counted)
        if window.tokens and window.source:
            if stalled or overfills(request, counted, window):
                raise self._overflow(
                    f"the request is too long for {self._who}, which cuts prompts to "
                    f"{window.tokens:,} tokens: {_RAISE_WINDOW}"
                )
            return False
        if stalled or counted > window.tokens > 0:
            self._window = Window(max(stalled, counted), cuts=True)
        return bool(stalled) or undercounted(request, counted)


def _completed(usage: Usage, request: Request, written: str) -> Usage:
    if usage.prompt_tokens and (usage.completion_tokens or not written):
        return usage
    guess = estimate_usage(request, written)
    return replace(
        usage,
        prompt_tokens=usage.prompt_tokens or guess.prompt_tokens,
        completion_tokens=usage.completion_tokens or guess.completion_tokens,
        estimated=True,
    )


def checked_key(key: object) -> str:
    if not isinstance(key, str) or not re.fullmatch(r"[ -~]*", key := key.strip()):
        raise UsageError("the API key must be one line of plain ASCII text: copy it again")
    return key


def _checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(headers, Mapping | None):
        raise UsageError(f"headers must be a dict, not {type(headers).__name__}")
    for name, value in (headers or {}).items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise UsageError("a header's name is a word such as X-Title, with no space or colon")
        if not isinstance(value, str) or not re.fullmatch(r"[ -~]*", value.strip()):
            raise UsageError(f"the header {name} must be one line of plain ASCII text")
    # The SDKs replace a header of their own only if the name is spelt as they spell it.
    return {name.title(): value.strip() for name, value in (headers or {}).items()}


def checked_settings(
    extra_body: Mapping[str, Any] | None,
    *,
    temperature: float | None,
    max_tokens: int | None,
    seed: int | None,
    stop: str | Sequence[str] | None,
    reasoning_effort: str | None,
) -> dict[str, Any]:
    """A model's `settings`: what was given, as plain JSON values."""
    if temperature is not None:
        _check_number("temperature", temperature, 0)
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    if reasoning_effort is not None:
        check_choice("a reasoning_effort", reasoning_effort, EFFORTS)
    if not isinstance(extra_body := extra_body or {}, Mapping):
        raise UsageError(f"extra_body must be a dict, not {type(extra_body).__name__}")
    if taken := {"model", "messages", "stream", "response_format"}.intersection(extra_body):
        raise UsageError(f"extra_body cannot set {', '.join(sorted(taken))}: townsim does")
    named = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed, "stop": stop}
    pairs = [*extra_body.items(), *named.items(), ("reasoning_effort", reasoning_effort)]
    try:
        text = json.dumps({k: v for k, v in pairs if v is not None}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"a model's settings must be plain JSON values: {error}") from None
    return dict(json.loads(text))


def _check_number(name: str, value: float, least: float) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not least <= value < math.inf
    ):
        raise UsageError(f"{name} must be a number of at least {least}, not {value!r}")
