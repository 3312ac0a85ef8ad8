"""`MCPServer`: a server's tools as functions that cells can call."""

import base64
import contextlib
import json
import os
import shlex
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit

from townsim.agents.mcp.schemas import Shape, python_names
from townsim.errors import ToolError, UsageError
from townsim.kernel.cells.proxies import Bridged
from townsim.runtime.bridges import Toolbox

if TYPE_CHECKING:
    from mcp.types import CallToolResult, Tool

    from townsim.agents.mcp.connection import Connection

Word = str | os.PathLike[str]
_MAX_DESCRIPTION = 400


class MCPServer(Toolbox):
    """A Model Context Protocol server: a `command` to run, or a `url` (Streamable HTTP).

    Give it to an agent among its `tools`, or to `Runtime.bridge`. It is connected on first use,
    until it is closed. `timeout` is the seconds allowed for its start, and for each call.
    """

    def __init__(
        self,
        *,
        command: str | Sequence[Word] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Word | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 60,
    ) -> None:
        if (command is None) == (url is None):
            raise UsageError("an MCPServer has either a command or a url.")
        if (env or cwd) if command is None else headers:
            raise UsageError("env and cwd go with a command, and headers with a url.")
        if type(timeout) not in (int, float) or not 0 < timeout < 10**7:
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        words = [] if command is None else _words(command)
        self._name = _address(url) if command is None else _program(words)
        self._options: dict[str, Any] = {
            "command": words,
            "env": _texts("env", env),
            "cwd": cwd and os.fspath(cwd),
            "url": url or "",
            "headers": _texts("headers", headers),
            "timeout": timeout,
        }
        self._connection: Connection | None = None
        self._end: Callable[[], object] | None = None
        self._closed = False
        self._lock = threading.Lock()

    def _connect(self) -> "Connection":
        with self._lock:
            if self._closed:
                raise UsageError(f"the MCP server {self._name} has been closed. Make another.")
            if self._connection is None:
                try:
                    from townsim.agents.mcp.connection import Connection, Target
                except ImportError as error:
                    raise UsageError(
                        f"MCP servers need the extra: pip install 'townsim[mcp]' ({error})."
                    ) from None
                connection = Connection(Target(f"the MCP server {self._name}", **self._options))
                self._connection, self._end = connection, weakref.finalize(self, connection.close)
            return self._connection

    def functions(self) -> dict[str, Callable[..., Any]]:
        """Its tools by their Python names, as async functions."""
        tools = {tool.name: tool for tool in self._connect().tools}
        names = python_names(tools, reserved=dir(Bridged))
        return {names[name]: self._function(names[name], tool) for name, tool in tools.items()}

    def description(self) -> str:
        return " ".join(self._connect().instructions.split())[:_MAX_DESCRIPTION]

    def _function(self, name: str, tool: "Tool") -> Callable[..., Any]:
        shape = Shape(tool.description or tool.title or "", tool.input_schema, tool.output_schema)

        async def function(*args: Any, **kwargs: Any) -> Any:
            try:
                arguments = _as_json(shape.arguments(args, kwargs))
            except (TypeError, ValueError) as error:
                raise TypeError(
                    f"{name}({', '.join(shape.signature.parameters)}): {error}"
                ) from None
            assert self._connection is not None
            return _value(await self._connection.call(tool.name, arguments), shape)

        function.__name__, function.__doc__ = name, shape.doc
        vars(function)["__signature__"] = shape.signature
        return function

    def close(self) -> None:
        """End the connection, and the server's processes. This also happens when Python ends."""
        with self._lock:
            self._closed = True
            if self._end is not None:
                self._end()

    def __enter__(self) -> Self:
        self._connect()
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"MCPServer({self._name!r})"


def _words(command: str | Sequence[Word]) -> list[str]:
    try:
        given = shlex.split(command) if isinstance(command, str) else command
        words = [os.fsdecode(word) for word in given]
    except (TypeError, ValueError):
        words = []
    if not words:
        raise UsageError("command is a program and its arguments, such as ['python', 'server.py'].")
    return words


def _program(words: list[str]) -> str:
    """Later arguments may be keys."""
    script = [word for word in words[1:2] if not word.startswith("-")]
    return " ".join(map(os.path.basename, [words[0], *script]))


def _address(url: object) -> str:
    try:
        parts = urlsplit(url if isinstance(url, str) else "")
        if parts.scheme in ("http", "https") and parts.hostname:
            return parts.netloc.rpartition("@")[2]
    except ValueError:
        pass
    raise UsageError("url must begin with http:// or https://, and name a host.")


def _texts(what: str, given: Mapping[str, str] | None) -> dict[str, str]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"{what} must be a dict of texts, not a {type(given).__name__}.")
    for key, value in (given or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise UsageError(f"{what}[{key!r}] must be text, not {type(value).__name__}.")
    # A key that was read from a file ends in a newline, which no header may hold.
    return {k: v.strip() if what == "headers" else v for k, v in (given or {}).items()}


def _as_json(arguments: dict[str, Any]) -> dict[str, Any]:
    from pydantic_core import to_jsonable_python

    def from_numpy(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
        return value.tolist()

    return dict(to_jsonable_python(arguments, fallback=from_numpy))


def _value(result: "CallToolResult", shape: Shape) -> Any:
    structured = result.structured_content
    parts = [_part(block.model_dump(mode="json", exclude_none=True)) for block in result.content]
    if result.is_error:
        said = " ".join(part for part in parts if isinstance(part, str))
        raise ToolError(said or str(structured or "the tool failed, and did not say why"))
    if structured is None:
        return parts if len(parts) > 1 else next(iter(parts), None)
    value = structured["result"] if shape.wrapped else structured
    if not (others := _without_copies(parts, [structured, value, *_items(value)])):
        return value
    fields = structured if isinstance(structured, dict) else {"result": structured}
    key = "content"
    while key in fields:
        key += "_"
    return {**fields, key: others}


def _without_copies(parts: list[Any], values: list[Any]) -> list[Any]:
    """The parts but for those that only repeat one of the values, as servers do for old clients."""
    copies = {json.dumps(value, sort_keys=True) for value in values}

    def is_copy(part: str) -> bool:
        if json.dumps(part) in copies:
            return True
        with contextlib.suppress(ValueError, RecursionError):
            read = json.loads(part)
            return json.dumps(read, sort_keys=True) in copies or read in values
        return False

    return [part for part in parts if not (isinstance(part, str) and is_copy(part))]


def _items(value: Any) -> Iterator[Any]:
    """The items of a list, which SDKs send as a text each."""
    for item in value if isinstance(value, list) else ():
        yield item
        yield from _items(item)


def _part(block: dict[str, Any]) -> Any:
    if block["type"] == "text":
        return block["text"]
    block |= block.pop("resource", {})
    for key in block.keys() & {"data", "blob"}:
        block["data"] = base64.b64decode(block.pop(key))
    return block
