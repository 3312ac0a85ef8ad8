"""An agent calls an MCP server's tools as Python functions. The rows never enter its prompt."""

import sys
from pathlib import Path

from common import chosen_model, show_cells

from townsim import Agent, MCPServer, Runtime, ScriptedModel

SERVER = Path(__file__).with_name("assets") / "library_server.py"
TASK = "Which branch of the library has the most loans that are over 30 days late?"
SCRIPT = [
    "```python\ntools.list_loans?\n```",
    """```python
branches = tools.list_branches()
loans = tools.list_loans.map(branches)
late = {b: sum(x["days_late"] > 30 for x in rows) for b, rows in zip(branches, loans)}
print(sum(map(len, loans)), "loans;", late)
finish(max(late, key=late.get))
```""",
]


def main() -> None:
    with (
        chosen_model(__doc__, "scripted") as model,
        MCPServer(command=[sys.executable, SERVER]) as library,
        Runtime("process") as rt,
    ):
        agent = Agent("clerk", model=model or ScriptedModel(SCRIPT), runtime=rt, tools=[library])
        show_cells(agent, TASK, returns=str)


if __name__ == "__main__":
    main()
