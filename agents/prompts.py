"""The words that a model is shown. They hold no data, addresses or timings."""

from townsim.agents.fences import fenced
from townsim.kernel.protocol import Briefing
from townsim.runtime.results import CellResult

MAX_CHANGES_TOLD = 6

CODE = """\
You act by writing Python. It runs in a live runtime, on real objects that others use too.

- Reply with one ```python block. You are then shown what it printed, or its error.
- You see names and types, not the data. Print what you need to know.
- A line `x?` shows the fields, methods and docs of any object x; `x??` shows more.
- Your variables last from one block to the next; variables() lists them. \
`random` and `math` are imported.
- Change shared entities only through methods marked @action. A character's actions are for \
itself alone.
- If a block fails, its changes to the world are undone.
- If your task has a result, end it with finish(value), or answer in plain words without code.

An example from another world, where `me` has the action buy(item: str) and `shop` has \
prices: dict[str, int]. Asked to buy the cheapest item, you would reply:
```python
me.buy(min(shop.prices, key=shop.prices.get))
```"""

CHOICE = """\
You act by choosing one action from a list, in a world that others act in too.

Reply with one JSON object and nothing else. Use only the listed actions and values.

An example from another world, where the list has buy(item: "tea" | "jam"). To buy tea, you \
would reply:
{"action": {"name": "buy", "arguments": {"item": "tea"}}}"""


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def code_system(briefing: Briefing, instructions: str) -> str:
    """What agents have in common comes first, so that a server can cache it for all of them."""
    reference = briefing.reference and f"You have these:\n{fenced(briefing.reference, 'python')}"
    return paragraphs(CODE, reference, briefing.instructions, instructions)


def choice_system(briefing: Briefing, instructions: str) -> str:
    return paragraphs(CHOICE, briefing.instructions, instructions)


def openings(briefing: Briefing) -> str:
    lines = "\n".join(briefing.openings)
    return lines and f"Actions that are possible just now:\n{lines}"


def report(result: CellResult, *, sealed: bool = False) -> str:
    """What a model is told of its cell."""
    parts = [f"Output:\n{fenced(result.output.rstrip())}"] if result.output.strip() else []
    if result.error is not None:
        parts.append(f"Error:\n{fenced(result.error)}")
    elif sealed:
        parts.append("Your actions so far will take effect when everyone has chosen.")
    elif result.changes:
        told = "; ".join(map(str, result.changes[:MAX_CHANGES_TOLD]))
        more = len(result.changes) - MAX_CHANGES_TOLD
        parts.append(f"Done. {told}" + (f"; and {more} more." if more > 0 else ""))
    return "\n".join(parts) or "Done."
