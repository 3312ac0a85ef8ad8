"""Serves a set of tools over MCP from a thread of its own, on stdio or on HTTP behind a token."""

import asyncio
import contextlib
import io
import logging
import os
import secrets
import threading
from collections.abc import Callable
from typing import Any, Self

import anyio
import uvicorn
from mcp.server.lowlevel.server import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.server.transport_security import TransportSecuritySettings
from mcp.shared.subscriptions import ToolsListChanged
from mcp.types import CallToolRequestParams, CallToolResult, ListToolsResult
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from townsim import __version__
from townsim.cli import process
from townsim.cli.display.text import to_json
from townsim.cli.listener import listen
from townsim.cli.mcp.tools import Caller, Toolset, failure
from townsim.errors import TownsimError, UsageError

TOKEN_VARIABLE = "TOWNSIM_MCP_TOKEN"
IDLE_SECONDS = 24 * 3600
"""How long an HTTP client that names no session is remembered after its last call."""
_LEAST_TOKEN = 16
_PROGRESS_SECONDS = 5
_GRACE_SECONDS = 2
_COOKIE = "townsim-client"
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


class _ToolServer(Server[Any]):
    """The SDK's server for a `Toolset`. It reports progress on slow calls, and changed tools."""

    def __init__(self, toolset: Toolset) -> None:
        self._toolset, self._bus = toolset, InMemorySubscriptionBus()
        self._listed: object = None
        super().__init__(
            "townsim",
            version=__version__,
            instructions=toolset.instructions,
            on_list_tools=self._list,
            on_call_tool=self._call,
            on_subscriptions_listen=ListenHandler(self._bus),
            get_tool_input_schema=lambda name: None,  # no argument is sent as a header
        )

    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))

    async def _list(self, context: Any, _: object) -> ListToolsResult:
        self._listed = tools = await self._toolset.tools()
        return ListToolsResult(tools=tools)

    async def _call(self, context: Any, params: CallToolRequestParams) -> CallToolResult:
        progress = asyncio.create_task(_report_progress(context))
        try:
            result = await self._toolset.call(params.name, params.arguments or {}, _caller(context))
        except TownsimError as error:
            result = failure(str(error))
        finally:
            progress.cancel()
        if self._listed is not None and self._listed != (tools := await self._toolset.tools()):
            self._listed = tools
            await self._bus.publish(ToolsListChanged())
            await context.session.send_tool_list_changed()  # before 2026, there is no bus
        return result


async def _report_progress(context: Any) -> None:
    """Many clients wait longer for a call that shows signs of life."""
    seconds = 0
    while True:
        await asyncio.sleep(_PROGRESS_SECONDS)
        seconds += _PROGRESS_SECONDS
        await context.session.report_progress(seconds, message=f"Waiting, for {seconds} s so far")


def _caller(context: Any) -> Caller:
    hello, request = context.session.client_params, context.request
    program = hello.client_info.name if hello else "client"
    if request is None:
        return Caller(program)
    connection = request.headers.get("mcp-session-id") or request.scope[_COOKIE]
    return Caller(program, connection, request.query_params.get("session"))


class Transport:
    """The way in which clients reach a server. It is entered before any of the user's code runs."""

    def __init__(self, toolset: Toolset, on_close: Callable[[], None]) -> None:
        """`on_close` is called, in the server's thread, when no client can call any more."""
        self._server, self._on_close = _ToolServer(toolset), on_close
        self._started, self._closed = threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        # Not joined: a read from standard input cannot be cancelled.
        threading.Thread(target=self._run, name="townsim-mcp", daemon=True).start()
        self._started.wait()
        return self

    def __exit__(self, *exc: object) -> None:
        pass

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except* BrokenPipeError:  # the client has gone before its answer
            pass
        finally:
            self._started.set()
            self._on_close()
            self._closed.set()

    async def _serve(self) -> None:
        raise NotImplementedError

    def announce(self) -> None:
        """Tell the user how to connect, now that there is something to connect to."""

    def wait(self) -> None:
        """Serve until the client has left, or until Ctrl-C."""
        process.prepare()
        with contextlib.suppress(KeyboardInterrupt):
            self._closed.wait()
        process.ignore_interrupts()


class Stdio(Transport):
    """One client, which has started this process. Stray output goes to standard error."""

    def __enter__(self) -> Self:
        if process.can_ask():
            process.complain("waiting for an MCP client on standard input. Or use --http.")
        # The SDK would give standard output back when the client leaves, before the summary.
        self._out = process.reserve_stdout()
        assert isinstance(self._out, io.TextIOWrapper)
        self._out.reconfigure(encoding="utf-8")
        return super().__enter__()

    async def _serve(self) -> None:
        async with stdio_server(stdout=anyio.wrap_file(self._out)) as (reading, writing):
            self._started.set()
            await self._server.run(reading, writing, self._server.create_initialization_options())


class Http(Transport):
    """Streamable HTTP. Every request needs the token, and an allowed `Host` and `Origin`."""

    def __init__(
        self, toolset: Toolset, on_close: Callable[[], None], host: str, port: int, *, as_json: bool
    ) -> None:
        super().__init__(toolset, on_close)
        self._token, self._as_json = _token(), as_json
        self._socket, name, port, self._is_local = listen(host, port)
        self._url = f"http://{name}:{port}/mcp"
        security = TransportSecuritySettings(
            # Any port, for the other end of an SSH tunnel.
            allowed_hosts=[f"{each}{end}" for each in (name, *_LOOPBACK) for end in ("", ":*")],
            allowed_origins=[f"http://{each}:{port}" for each in (name, *_LOOPBACK)],
        )
        app = self._server.streamable_http_app(
            transport_security=security, session_idle_timeout=IDLE_SECONDS
        )
        config = uvicorn.Config(
            _TokenCheck(app, self._token),
            log_config=None,
            access_log=False,  # a URL may hold the token
            ws="none",
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._http = uvicorn.Server(config)

    def __enter__(self) -> Self:
        self._out = process.reserve_stdout()
        return super().__enter__()

    def __exit__(self, *exc: object) -> None:
        logging.getLogger("uvicorn.error").disabled = True  # open streams are ended on purpose
        self._http.should_exit = True
        self._closed.wait(2 * _GRACE_SECONDS)

    async def _serve(self) -> None:
        self._started.set()
        await self._http.serve([self._socket])

    def announce(self) -> None:
        if not self._is_local:
            process.complain(
                "warning: other machines can connect, and HTTP does not hide the token. "
                "Whoever has it can run code."
            )
        url = f"{self._url}?token={self._token}"
        said = to_json({"url": url, "token": self._token}) if self._as_json else f"Connect to {url}"
        print(said, file=self._out, flush=True)


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or secrets.token_urlsafe(32)
    is_safe = token.isascii() and token.replace("-", "").replace("_", "").isalnum()
    if len(token) < _LEAST_TOKEN or not is_safe:
        raise UsageError(
            f"{TOKEN_VARIABLE} must have at least {_LEAST_TOKEN} letters, digits, - and _."
        )
    return token


class _TokenCheck:
    """ASGI middleware that refuses requests without the token, and gives each client a cookie.

    Since 2026, MCP has no sessions. The cookie tells apart those clients that send it back.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else request.query_params.get("token", "")
        if not secrets.compare_digest(given.strip().encode(), self._token):
            why = "Give the token that townsim printed, as ?token= or as Authorization: Bearer."
            refusal = PlainTextResponse(why, 401, {"WWW-Authenticate": "Bearer"})
            return await refusal(scope, receive, send)
        known = request.cookies.get(_COOKIE)
        scope[_COOKIE] = client = known or secrets.token_hex(16)

        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start" and not known:
                cookie = f"{_COOKIE}={client}; Path=/mcp; HttpOnly; SameSite=Strict"
                MutableHeaders(scope=message).append("set-cookie", cookie)
            await send(message)

        await self._app(scope, receive, send_with_cookie)
