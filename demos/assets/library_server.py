"""An ordinary MCP server, which knows nothing of townsim. Its loans are made up."""

import random
from dataclasses import dataclass

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

BRANCHES = ["Harbour", "Hilltop", "Market Street", "Old Mill"]
server = MCPServer("library")


@dataclass
class Loan:
    card: int
    days_late: int


@server.tool(name="list-branches")
def branches() -> list[str]:
    """The names of the library's branches."""
    return BRANCHES


@server.tool(name="list-loans")
def loans(branch: str) -> list[Loan]:
    """Every open loan of a branch, each with its card and days_late."""
    if branch not in BRANCHES:
        raise ToolError(f"there is no branch {branch!r}")
    draw = random.Random(branch)
    return [Loan(card=card, days_late=int(draw.expovariate(1 / 12))) for card in range(500)]


if __name__ == "__main__":
    server.run()
