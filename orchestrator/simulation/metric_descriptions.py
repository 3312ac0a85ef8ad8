"""Reads what each metric means from the docstring of a world's `metrics()`."""

import inspect
import re

from townsim.state.codec.encoding import valid_text
from townsim.state.world import World

_ITEM = re.compile(r"(?:[-*] +)?`?(?P<name>[^`]+?)`?: +(?P<text>\S.*)")


def metric_descriptions(world: type[World]) -> dict[str, str]:
    """The text of each line `name: text`, with those of the classes that the world extends."""
    found: dict[str, str] = {}
    for cls in reversed(world.__mro__):
        if cls is not World and (hook := vars(cls).get("metrics")):
            found |= _items(inspect.cleandoc(valid_text(hook.__doc__ or "")))
    return found


def _items(docstring: str) -> dict[str, str]:
    """A line that is indented further than an item continues it."""
    items: dict[str, str] = {}
    name, margin = None, 0
    for line in docstring.splitlines():
        text, indent = line.strip(), len(line) - len(line.lstrip())
        if name is not None and text and indent > margin:
            items[name] += f" {text}"
        elif item := _ITEM.fullmatch(text):
            name, margin = item["name"], indent
            items[name] = item["text"]
        else:
            name = None
    return items
