"""What a set of MCP tools is, and the tools, arguments and results that the sets share."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent, Tool, ToolAnnotations

from townsim.agents.prompts import paragraphs
from townsim.errors import UsageError
from townsim.protocol.images import Image
from townsim.state.codec.encoding import valid_text

CODE = {"code": {"type": "string", "description": "Python. The value of its last line is shown."}}
HOW_TO_WRITE = (
    "Variables last between calls. Print what you need to know. A line `x?` shows the fields, "
    "methods and docs of any object x. If the code fails, its changes to shared objects are undone."
)

Part = str | Image
"""A piece of a tool's result."""


class Caller(NamedTuple):
    """The client that makes a call."""

    program: str
    """The name that the client gives itself."""
    connection: str | None = None
    """What tells one HTTP client from another. None on stdio."""
    session: str | None = None
    """The `session` in the client's URL."""


class Toolset(Protocol):
    """The tools of one server. Its methods run on the server's event loop."""

    instructions: str

    async def tools(self) -> list[Tool]: ...

    async def call(self, name: str, arguments: dict[str, Any], caller: Caller) -> CallToolResult:
        """A `TownsimError` becomes a result that is marked as an error."""


def tool(
    name: str, about: str, properties: Mapping[str, Any] | None = None, *, read_only: bool = False
) -> Tool:
    """A tool whose arguments are all text. Only `code` is required."""
    properties = dict(properties or {})
    required = [key for key in properties if key in CODE]
    return Tool(
        name=name,
        description=about,
        input_schema={"type": "object", "properties": properties, "required": required},
        annotations=ToolAnnotations(read_only_hint=read_only),
    )


def checked(called: Tool, arguments: dict[str, Any]) -> dict[str, str]:
    """The arguments of one of the tools that `tool` makes. One that is null is left out."""
    names = called.input_schema["properties"]
    given = {name: value for name, value in arguments.items() if value is not None}
    if given.keys() - names.keys() or not all(isinstance(x, str) for x in given.values()):
        takes = f"these arguments, as text: {', '.join(names)}" if names else "no arguments"
        raise UsageError(f"{called.name} takes {takes}. Nothing was done.")
    for name in called.input_schema["required"]:
        if not given.get(name, "").strip():
            raise UsageError(f"{called.name} needs some {name}. Nothing was done.")
    return {name: valid_text(value) for name, value in given.items()}


def no_such_tool(name: str, tools: Iterable[Tool]) -> UsageError:
    names = ", ".join(each.name for each in tools)
    return UsageError(f"There is no tool named {name!r:.80}. Choose from: {names}.")


def result(parts: Iterable[Part], *, failed: bool = False) -> CallToolResult:
    """One text, and then the images."""
    parts = list(parts)
    text = valid_text(paragraphs(*(part for part in parts if isinstance(part, str))))
    content: list[ContentBlock] = [TextContent(text=text)]
    content += [
        ImageContent(data=base64.b64encode(part.data).decode(), mime_type=part.media_type)
        for part in parts
        if isinstance(part, Image)
    ]
    return CallToolResult(content=content, is_error=failed)


def failure(text: str) -> CallToolResult:
    return result([text], failed=True)
