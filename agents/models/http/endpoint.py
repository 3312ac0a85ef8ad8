"""What all models on one server share: its address, and the limit on calls in flight."""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit
from weakref import WeakValueDictionary

from townsim.errors import UsageError

_RECOVERY = 0.25  # added to the limit by each success, so it grows by a quarter per round of calls
_STARTED_TOGETHER = 8
"""Calls that start in one pass of the event loop. Building a thousand requests in one pass would
hold the loop until the first of them had run out of time to connect."""


@dataclass(frozen=True)
class Address:
    """A server's URL, with the parts that may be secret kept apart."""

    url: str
    login: tuple[str, str] | None = field(repr=False)
    query: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, text: str, source: str) -> "Address":
        try:
            parts = urlsplit(text.strip())
            host = parts.netloc.rpartition("@")[2]
            valid = (
                parts.scheme in ("http", "https")
                and (parts.hostname or "").encode("idna")
                and parts.port != 0
                and (host + parts.path).isprintable()
                and " " not in host
            )
        except (ValueError, AttributeError, TypeError):
            valid = False
        if not valid:
            # The text is not repeated, since it may hold a password.
            raise UsageError(f"{source} is not a URL of the form http://127.0.0.1:8080/v1")
        path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/responses")
        login = unquote(parts.username or ""), unquote(parts.password or "")
        return cls(
            f"{parts.scheme}://{host.lower()}{path}",
            login if any(login) else None,
            dict(parse_qsl(parts.query)),
        )


class Endpoint:
    """The queue of calls to one server. It admits fewer at once while the server struggles.

    It is used only from the network thread, so it need not be thread-safe.
    """

    def __init__(self) -> None:
        self.reached = False
        self._limit = math.inf
        self._active = 0
        self._admitted: deque[asyncio.Future[None]] = deque()
        """The calls that have a slot, and have not started."""
        self._start_is_due = False
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._slowed_at = -math.inf
        self._paused_until = -math.inf

    @staticmethod
    def at(url: str) -> "Endpoint":
        return _endpoints.setdefault(url, Endpoint())

    async def acquire(self, concurrency: int) -> None:
        """Wait until fewer than `concurrency` calls are in flight, from whichever model."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((concurrency, turn))
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._admit()
            else:
                self.release()
            raise

    def release(self) -> None:
        self._active -= 1
        self._admit()

    def speed_up(self) -> None:
        self._limit += _RECOVERY

    def slow_down(self, sent_at: float, pause: float) -> None:
        """Halve the limit, once for all the calls that were in flight together."""
        now = time.monotonic()
        self._paused_until = max(self._paused_until, now + pause)
        if sent_at > self._slowed_at:
            self._slowed_at = now
            self._limit = max(1, min(self._limit, self._active) / 2)

    def _admit(self) -> None:
        while self._waiting:
            concurrency, turn = self._waiting[0]
            if not turn.cancelled():
                if self._active + 1 > min(concurrency, self._limit):
                    break
                self._active += 1
                self._admitted.append(turn)
            self._waiting.popleft()
        if self._admitted and not self._start_is_due:
            self._start_is_due = True
            self._admitted[0].get_loop().call_soon(self._start_some)

    def _start_some(self) -> None:
        if (pause := self._paused_until - time.monotonic()) > 0:
            asyncio.get_running_loop().call_later(pause, self._start_some)
            return
        for _ in range(min(len(self._admitted), _STARTED_TOGETHER)):
            if (turn := self._admitted.popleft()).cancelled():
                self._active -= 1
            else:
                turn.set_result(None)
        self._start_is_due = False
        self._admit()


_endpoints: WeakValueDictionary[str, Endpoint] = WeakValueDictionary()
