"""Puts a plain object back as it was, in place, so that references to it stay valid."""

from __future__ import annotations

from typing import Any, NamedTuple

from townsim.state.objects.heap import ObjectNode
from townsim.state.objects.strategies import ABSENT, Members, Step


class Before(NamedTuple):
    """What puts an object back as it was."""

    attributes: Any
    content: Any
    log: list[tuple[Step, int]] | None = None
    order: list[Any] | None = None

    @classmethod
    def of(cls, node: ObjectNode) -> Before:
        return cls(node.attributes, node.content, node.log, node.order)


def restore(node: ObjectNode, before: Before) -> None:
    """Also sets the node's saved state back. Doing it twice does no harm."""
    (attributes, content), obj = node.layout[:2], node.obj
    node.attributes, node.log, node.order, node.followers = before.attributes, None, None, None
    if attributes and before.attributes is not None and attributes.differs(obj, before.attributes):
        attributes.put(obj, before.attributes)
    if content and before.content is not None and content.differs(obj, before.content):
        content.put(obj, before.content)
    if before.log is not None:
        _undo_log(node, before.log, before.order)
    if content and node.content is not None:
        node.content = content.take(obj) if node.large else before.content


def _undo_log(node: ObjectNode, log: list[tuple[Step, int]], order: list[Any] | None) -> None:
    """The last step may not have happened, if the code was interrupted."""
    strategy: Any = node.layout.content
    obj, base = node.obj, strategy.base
    items = obj if base is list or base is set or issubclass(base, dict) else strategy.take(obj)
    for (kind, key, old, new), size in reversed(log):
        if kind == "splice":
            if len(old) == len(new) or list.__len__(items) != size:
                list.__setitem__(items, slice(key, key + len(new)), old)
        elif type(strategy) is Members:
            (set.discard if old is ABSENT else set.add)(obj, key)
        elif old is not ABSENT:
            base.__setitem__(obj, key, old)
        elif dict.__contains__(obj, key):
            base.__delitem__(obj, key)
    if order is not None:
        present = (key for key in order if dict.__contains__(obj, key))
        strategy.put(obj, {key: dict.__getitem__(obj, key) for key in present})
    elif items is not obj:
        strategy.put(obj, items)
