"""Posts JSON to an OpenAI-compatible server, and reads its answer whole or as a stream of events.

The SDK supplies the headers. Its own way to the server takes several times the CPU time of the
exchange itself, which a tick of a thousand calls would wait for.
"""

import asyncio
import json
from collections.abc import AsyncIterable, Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import aiohttp
import httpx2
import msgspec
import openai

from townsim.agents.models.http.connections import SizeLimit, client_for, proxy_for
from townsim.agents.models.http.failures import AttemptError, FailureKind, transport_failure
from townsim.runtime.event_loop import Network

_END_SECONDS = 1.0
"""The longest wait for the end of a body after its last event. It saves the connection."""


class _Session:
    """The process's connections to the servers that need no SOCKS proxy."""

    def __init__(self) -> None:
        # The limits are the SDK's, and this context reads SSL_CERT_FILE.
        connector = aiohttp.TCPConnector(
            limit=1_000, keepalive_timeout=5, ssl=httpx2.create_ssl_context()
        )
        self.http = aiohttp.ClientSession(connector=connector, auto_decompress=False)

    async def aclose(self) -> None:
        await self.http.close()


class Transport:
    """One model's way to its server. It is used on the network loop."""

    def __init__(self, sdk: openai.AsyncOpenAI, base_url: str, query: Mapping[str, str]) -> None:
        assert isinstance(sdk.timeout, httpx2.Timeout)
        self.sdk, self._base_url = sdk, base_url
        self._query = f"?{urlencode(query)}" if query else ""
        self._proxy, self._timeout = proxy_for(base_url), sdk.timeout
        self._timeouts = aiohttp.ClientTimeout(
            sock_connect=sdk.timeout.connect, sock_read=sdk.timeout.read
        )
        # The limit on size counts the bytes that arrive, so they must not be compressed.
        given = {"Accept-Encoding": "identity", **sdk.auth_headers}, sdk.default_headers
        named = {name.lower(): (name, value) for each in given for name, value in each.items()}
        self._headers = {
            name: value
            for name, value in named.values()
            if isinstance(value, str) and not name.startswith("X-Stainless-")
        }

    async def post(self, path: str, body: dict[str, Any], add: Callable[[Any], None]) -> bool:
        """Give `add` the answer, or each of its events. Returns whether it was a stream.

        A failure is raised as an `AttemptError`, and JSON that is not valid as a `ValueError`.
        """
        pieces: AsyncIterable[bytes]
        url, data = f"{self._base_url}/{path}{self._query}", _encoded(body)
        try:
            if self._proxy.startswith("socks"):  # which aiohttp does not speak
                async with client_for(self._base_url).stream(
                    "POST", url, content=data, headers=self._headers, timeout=self._timeout
                ) as through:
                    pieces = through.aiter_bytes()
                    streamed = await _read(through.status_code, through.headers, pieces, add)
                    await _finish(pieces)
                    return streamed
            session: _Session = Network.shared().client("direct", _Session)
            async with session.http.post(
                url,
                data=data,
                headers=self._headers,
                timeout=self._timeouts,
                proxy=self._proxy or None,
            ) as answer:
                pieces = answer.content.iter_any()
                streamed = await _read(answer.status, answer.headers, pieces, add)
                if not answer.content.is_eof():
                    await _finish(pieces)
                return streamed
        except (aiohttp.ClientError, httpx2.HTTPError, OSError) as error:
            dropped = AttemptError(FailureKind.TRANSIENT, "the connection was dropped")
            raise transport_failure(error) or dropped from None


def _encoded(body: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:  # a lone surrogate, which only an escape can carry
        return json.dumps(body).encode()


def _decoded(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:  # servers also send NaN, and halves of surrogate pairs
        return json.loads(data)


async def _read(
    status: int,
    headers: Mapping[str, str],
    pieces: AsyncIterable[bytes],
    add: Callable[[Any], None],
) -> bool:
    # The answer decides how it is read, because some servers ignore `stream`.
    kind = headers.get("content-type", "")
    limit, is_good = SizeLimit(kind), 200 <= status < 300
    if is_good and "event-stream" in kind:
        await _read_events(pieces, limit, add)
        return True
    if is_good and "html" in kind:
        raise AttemptError(FailureKind.NOT_FOUND, "it answered with a web page")
    whole = b"".join([limit.counted(piece) async for piece in pieces])
    if is_good:
        add(_decoded(whole))
        return False
    said: object = whole.decode(errors="replace").strip()
    with suppress(ValueError, RecursionError):
        said = _decoded(whole)
    raise AttemptError.of(status, said, headers)


async def _read_events(
    pieces: AsyncIterable[bytes], limit: SizeLimit, add: Callable[[Any], None]
) -> None:
    """Read server-sent events up to `[DONE]`. Only their `data` lines matter here."""
    begun: list[bytes] = []
    data: list[bytes] = []
    after_return = False
    async for piece in pieces:
        lines = limit.counted(piece).splitlines(keepends=True)
        if after_return and piece.startswith(b"\n"):  # the second half of a line's end
            del lines[0]
        after_return = piece.endswith(b"\r")
        for line in lines:
            if not line.endswith((b"\n", b"\r")):
                begun.append(line)
                continue
            text, begun = b"".join([*begun, line]).rstrip(b"\r\n"), []
            if text.startswith(b"data:"):
                data.append(text[5:].removeprefix(b" "))
            elif data and not text:
                event, data = b"\n".join(data), []
                if event.startswith(b"[DONE]"):
                    return
                if event:
                    add(_decoded(event))


async def _finish(rest: AsyncIterable[bytes]) -> None:
    with suppress(Exception):  # the reply is whole, and only its connection is lost
        async with asyncio.timeout(_END_SECONDS):
            await anext(aiter(rest), None)
