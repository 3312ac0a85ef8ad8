"""An MCP server for tests, on the official SDK. With the argument `http`, it prints its port."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from typing import Annotated, Literal

import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ImageContent, TextContent
from pydantic import BaseModel, Field
from starlette.responses import Response

TOKEN = "Bearer open-sesame"
server = MCPServer("shop", instructions="A corner shop.", log_level="ERROR")
arrived = []


class Line(BaseModel):
    item: str = Field(description="What to buy")
    count: int = 1


class Receipt(BaseModel):
    total: float
    lines: list[Line]


@server.tool()
def add(a: int, b: Annotated[int, Field(description="What to add")] = 1) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="place-order")
def order(lines: list[Line], speed: Literal["slow", "fast"] = "slow") -> Receipt:
    """Order some goods."""
    if not lines:
        raise ToolError("the order is empty")
    return Receipt(total=2.5 * sum(line.count for line in lines), lines=lines)


@server.tool(structured_output=False)
def label():
    return ["A label", Image(data=b"\x89PNG", format="png")]


@server.tool()
def chart() -> CallToolResult:
    image = ImageContent(type="image", data="iVBORw==", mime_type="image/png")
    texts = [TextContent(type="text", text=text) for text in ('{"sales": 3}', "Up a third.")]
    return CallToolResult(content=[*texts, image], structured_content={"sales": 3})


@server.tool()
def shelves() -> list[list[str | float | Line | None]]:
    return [["tea", "7", 2], [Line(item="jam"), None], []]


@server.tool()
async def meet(party: int) -> int:
    """Answers only once this many calls are waiting."""
    arrived.append(party)
    while arrived.count(party) < party:
        await asyncio.sleep(0.01)
    return party


@server.tool()
def spawn() -> list[int]:
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    return [os.getpid(), child.pid]


@server.tool()
def variable(name: str) -> str | None:
    return os.environ.get(name)


@server.tool()
async def freeze() -> None:
    time.sleep(120)


@server.tool()
def die() -> None:
    print("out of stock, with", os.environ.get("SHOP_KEY"), file=sys.stderr, flush=True)
    os._exit(3)


def serve_http():
    app = server.streamable_http_app()

    async def guarded(scope, receive, send):
        known = scope["type"] != "http" or (b"authorization", TOKEN.encode()) in scope["headers"]
        await (app if known else Response(status_code=401))(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([listener])


if __name__ == "__main__":
    serve_http() if sys.argv[1:] == ["http"] else server.run()
