"""The HTTP clients that reach model servers: which proxy they use, and how much they read."""

import ipaddress
import os
from collections.abc import AsyncIterator
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import openai

from townsim.agents.models.http.failures import AttemptError, FailureKind
from townsim.errors import ModelUnavailable
from townsim.runtime.event_loop import Network

_MOST_BYTES = 16_000_000
_MOST_STREAMED_BYTES = 64_000_000  # a stream spends some 250 bytes on each token


def proxy_for(url: str) -> str:
    """The proxy that the environment sets for a URL, if any. This machine needs none."""
    parts = urlsplit(url)
    proxies = getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or _is_local(parts.hostname or "") or proxy_bypass(parts.netloc):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def without_login(proxy: str) -> str:
    scheme, _, rest = proxy.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2]}"


def headers_in(variable: str) -> list[str]:
    """The names of the headers that an SDK takes from this variable, and would send anywhere."""
    lines = os.environ.get(variable, "").split("\n")
    return [line.partition(":")[0].strip() for line in lines if ":" in line]


def without_openai_headers(key: str) -> dict[str, Any]:
    """Default headers for OpenAI's client that cancel those which it takes from the environment."""
    names = [
        name for name in headers_in("OPENAI_CUSTOM_HEADERS") if name.lower() != "authorization"
    ]
    names += ["OpenAI-Organization", "OpenAI-Project"]
    return dict.fromkeys(names, openai.omit) | {"Authorization": f"Bearer {key or 'none'}"}


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def client_for(url: str) -> httpx2.AsyncClient:
    """The process's client for a server. Its requests must be made on the network loop."""
    proxy = proxy_for(url)
    client: httpx2.AsyncClient = Network.shared().client(proxy, partial(_client, proxy))
    return client


def _client(proxy: str) -> httpx2.AsyncClient:
    options: dict[str, Any] = {
        "proxy": proxy or None,
        "trust_env": False,
        "verify": httpx2.create_ssl_context(),  # which does read SSL_CERT_FILE
        # The limit on size counts the bytes that arrive, so they must not be compressed.
        "headers": {"Accept-Encoding": "identity"},
        "event_hooks": {"response": [_limit_size]},
    }
    try:
        if proxy.startswith("socks"):  # aiohttp, which is the quicker, has no SOCKS
            return openai.DefaultAsyncHttpxClient(**options)
        return openai.DefaultAioHttpClient(**options)
    except (ValueError, httpx2.InvalidURL):
        raise ModelUnavailable(
            f"cannot use the proxy {without_login(proxy)} that the environment sets: its URL must "
            "start with http://, https:// or socks5://. To go round it, add the server to no_proxy"
        ) from None


class SizeLimit:
    """The count of the bytes of one answer, which fails once it has passed a size."""

    def __init__(self, content_type: str) -> None:
        self._most = _MOST_STREAMED_BYTES if "event-stream" in content_type else _MOST_BYTES
        self._size = 0

    def counted(self, piece: bytes) -> bytes:
        self._size += len(piece)
        if self._size > self._most:
            too_long = f"the answer is over {self._most // 10**6} MB"
            raise AttemptError(FailureKind.UNREADABLE, too_long)
        return piece


class _LimitedStream(httpx2.AsyncByteStream):
    """A response's body under a `SizeLimit`."""

    def __init__(self, stream: httpx2.AsyncByteStream, limit: SizeLimit) -> None:
        self._stream, self._limit = stream, limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for piece in self._stream:
            yield self._limit.counted(piece)

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _limit_size(response: httpx2.Response) -> None:
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    limit = SizeLimit(response.headers.get("content-type", ""))
    response.stream = _LimitedStream(response.stream, limit)
