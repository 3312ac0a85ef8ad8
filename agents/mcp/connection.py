"""One connection to a server, kept on a thread of its own, since callers' loops come and go."""

import asyncio
import contextlib
import logging
import os
import sys
import tempfile
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.abc import TaskStatus
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError, SessionNotFoundError
from mcp.types import CallToolResult, Tool

from townsim.errors import ToolError

log = logging.getLogger("townsim.agents")

MAX_TOOLS = 5_000
_LAST_WORDS = 300
"""Characters from the end of a server's standard error that an error quotes."""
_SHORTEST_SECRET = 8
_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))


@dataclass(frozen=True)
class Target:
    """The command or URL by which an MCP server is reached."""

    label: str
    timeout: float
    command: list[str]
    cwd: str | None
    url: str = field(repr=False)
    env: dict[str, str] = field(repr=False)
    headers: dict[str, str] = field(repr=False)


class _Session(NamedTuple):
    """One MCP session, and the scope whose end closes it."""

    client: Client
    scope: anyio.CancelScope


class Connection:
    """An open connection to an MCP server, with the tools that the server lists."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.tools: list[Tool] = []
        self.instructions = ""
        self._pid = os.getpid()
        self._stderr = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._status = ""
        self._started: Future[None] = Future()
        self._scope: Future[anyio.CancelScope] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve()), name="townsim-mcp", daemon=True
        )
        self._thread.start()
        try:
            self._started.result(target.timeout)
        except BaseException as error:
            why = self._explain(error)
            self.close()
            if not isinstance(error, Exception):
                raise
            raise ToolError(f"{target.label} did not start: {why}") from None

    async def _serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            with anyio.CancelScope() as scope:
                self._scope.set_result(scope)
                async with anyio.create_task_group() as self._sessions:
                    self._renewing = asyncio.Lock()
                    self._session: _Session = await self._sessions.start(self._keep_session)
                    await self._list(self._session.client)
                    self._started.set_result(None)
                    await anyio.sleep_forever()
        except Exception as error:
            if not self._started.done():
                self._started.set_exception(error)

    async def _keep_session(self, *, task_status: TaskStatus[_Session]) -> None:
        with anyio.CancelScope() as scope:
            async with Client(self._transport()) as client:
                task_status.started(_Session(client, scope))
                await anyio.sleep_forever()

    async def _call(self, tool: str, arguments: dict[str, Any]) -> CallToolResult:
        session, timeout = self._session, self.target.timeout
        try:
            return await session.client.call_tool(tool, arguments, timeout)
        except SessionNotFoundError:  # the server has not made the call, so it is safe to repeat
            async with self._renewing:
                if self._session is session:
                    self._session = await self._sessions.start(self._keep_session)
                    session.scope.deadline = anyio.current_time() + timeout  # for calls under way
                    log.warning(
                        "%s had ended its session, so a new one was begun, without any state "
                        "that the old one held.",
                        self.target.label,
                    )
            return await self._session.client.call_tool(tool, arguments, timeout)

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        target = self.target
        if target.command:
            parameters = StdioServerParameters(
                command=sys.executable,
                args=["-I", "-S", _SUPERVISOR, str(self._pid), *target.command],
                env=target.env,
                cwd=target.cwd,
            )
            async with stdio_client(parameters, self._stderr) as streams:
                yield streams
            return
        http = httpx2.AsyncClient(
            headers=target.headers,
            timeout=None,
            limits=httpx2.Limits(max_connections=256),
            event_hooks={"response": [self._note_status]},
            # A proxy would not find this machine's servers.
            trust_env=urlsplit(target.url).hostname not in ("localhost", "127.0.0.1", "::1"),
        )
        transport = streamable_http_client(
            target.url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
        )
        async with http, transport as streams:
            yield streams

    async def _note_status(self, response: httpx2.Response) -> None:
        """The SDK words a wrong key and a crash alike."""
        if response.request.method == "POST":
            self._status = f"HTTP {response.status_code}" if response.is_error else ""

    async def _list(self, client: Client) -> None:
        self.instructions = client.instructions or ""
        cursor = None
        while True:
            page = await client.list_tools(cursor=cursor)
            self.tools.extend(page.tools)
            if len(self.tools) > MAX_TOOLS:
                raise ToolError(f"it lists more than {MAX_TOOLS:,} tools")
            if not (cursor := page.next_cursor):
                return

    async def call(self, tool: str, arguments: dict[str, Any]) -> CallToolResult:
        try:
            if not self._thread.is_alive():
                raise ConnectionError("it has been closed")
            # The SDK's own limit does not cover a server that has stopped reading.
            limited = asyncio.wait_for(self._call(tool, arguments), self.target.timeout + 1)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(limited, self._loop))
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            why = "it was closed during the call."
        except Exception as error:
            why = self._explain(error)
        raise ToolError(f"{self.target.label} failed in {tool}: {why}")

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError | RequestTimeoutError):
            why = f"no answer came in {self.target.timeout:g} s.{self._last_words()}"
        elif isinstance(error, ConnectionClosedError) and self.target.command:
            why = f"its process has ended.{self._last_words()}"
        elif isinstance(error, ConnectionClosedError):
            why = f"it cannot be reached ({error})."
        else:
            why = f"{str(error).rstrip('.') or type(error).__name__}"
            why += f" ({self._status})." if self._status else "."
        return " ".join(self._without_secrets(why).split())

    def _last_words(self) -> str:
        if self._stderr.closed:
            return ""
        size = os.fstat(self._stderr.fileno()).st_size
        tail = os.pread(self._stderr.fileno(), 2**16, max(0, size - 2**16))
        text = self._without_secrets(tail.decode(errors="replace"))
        words = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return words and f" Its last words: {words[-_LAST_WORDS:]}"

    def _without_secrets(self, text: str) -> str:
        """An error goes to a model, and into the run file."""
        target = self.target
        tokens = (value.rpartition(" ")[2] for value in target.headers.values())
        for secret in (*target.env.values(), *tokens, urlsplit(target.url).query):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "<hidden>")
        return text

    def close(self) -> None:
        if os.getpid() == self._pid:
            scope = self._scope.result()
            with contextlib.suppress(RuntimeError):  # the loop has ended
                self._loop.call_soon_threadsafe(scope.cancel)
            if threading.current_thread() is not self._thread:
                self._thread.join()
            self._stderr.close()
