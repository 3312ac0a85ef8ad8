"""Serves a runtime as a stateful code tool, with a session for each client."""

import asyncio
import hashlib
import threading
from functools import partial
from typing import Any

from mcp.types import CallToolResult, TextContent, Tool

from townsim import protocol as p
from townsim.agents import prompts
from townsim.cli.mcp import tools
from townsim.cli.mcp.tools import Caller, Part
from townsim.cli.mcp.transport import IDLE_SECONDS
from townsim.errors import UsageError
from townsim.runtime.client import client_of, value_of
from townsim.runtime.event_loop import in_thread
from townsim.runtime.runtime import Runtime
from townsim.runtime.session import Session

_PREFIX = "mcp:"
"""Keeps clients out of the owner's sessions, which may have more rights."""
_MOST_NAME = 100
_SESSION = {
    "session": {
        "type": "string",
        "description": "The name of your session, to get its variables back. Usually left out.",
    }
}


class RuntimeTools:
    """The tools with which clients run cells in a runtime. Calls wait until `open` is called."""

    instructions = (
        "A live Python runtime, whose shared objects others use too. Call observe to list them, "
        "and execute to run code. Your variables are your own."
    )

    def __init__(self, session: str | None, *, is_shared: bool) -> None:
        """With a `session`, every client uses that one. `is_shared`: there may be many clients."""
        self._fixed = session
        self._runtime: Runtime
        self._is_open, self._opening = threading.Event(), threading.Lock()
        named = _SESSION if is_shared and session is None else {}
        self._tools = [
            tools.tool(
                "observe",
                "The shared objects with their types and methods, and what you can import.",
                named,
                read_only=True,
            ),
            tools.tool(
                "execute",
                f"Run Python. {tools.HOW_TO_WRITE} Figures come back as images.",
                tools.CODE | named,
            ),
            tools.tool("reset", "Drop your variables. Shared objects stay as they are.", named),
        ]

    def open(self, runtime: Runtime) -> None:
        if self._fixed is not None:
            runtime.session(self._fixed)
        self._runtime = runtime
        self._is_open.set()

    async def tools(self) -> list[Tool]:
        return self._tools

    async def call(self, name: str, arguments: dict[str, Any], caller: Caller) -> CallToolResult:
        called = next((each for each in self._tools if each.name == name), None)
        if called is None:
            raise tools.no_such_tool(name, self._tools)
        given = tools.checked(called, arguments)
        while not self._is_open.is_set():
            await asyncio.sleep(0.05)
        answer: CallToolResult = await in_thread(partial(self._call, name, given, caller))
        return answer

    def _call(self, name: str, given: dict[str, str], caller: Caller) -> CallToolResult:
        session, note = self._session_of(caller, given.get("session", "").strip())
        parts: list[Part] = ["Your variables are gone."]
        failed = False
        if name == "execute":
            ran = session.execute(given["code"])
            parts, failed = [prompts.report(ran), *ran.figures], not ran.ok
        elif name == "observe":
            outcome = client_of(session).ask(p.Describe(session.name, "code"))
            known = prompts.system("code", value_of(outcome, p.PromptContext), "")
            parts = [known._replace(rules="", helpers="", template=None).text]
        else:
            session.reset()
        answer = tools.result(parts, failed=failed)
        answer.content += [TextContent(text=note)] if note else []
        return answer

    def _session_of(self, caller: Caller, asked: str) -> tuple[Session, str]:
        """The caller's session and, if that is new to an HTTP client, how to find it again."""
        if self._fixed is not None:
            return self._runtime.session(self._fixed), ""
        name, ttl = asked or caller.session, None
        if not name and caller.connection is not None:
            name = f"client-{hashlib.sha256(caller.connection.encode()).hexdigest()[:12]}"
            ttl = IDLE_SECONDS
        name = name or " ".join(caller.program.split())[:_MOST_NAME].strip() or "client"
        if len(name) > _MOST_NAME:
            raise UsageError(f"A session's name has at most {_MOST_NAME} characters.")
        with self._opening:
            is_new = _PREFIX + name not in self._runtime.sessions
            session = self._runtime.session(_PREFIX + name, ttl=ttl)
        note = f'This was in a new session. To stay in it, give session="{name}" in later calls.'
        return session, note if is_new and caller.connection is not None else ""
