"""Finds where in its field a container or a box is."""

from collections.abc import Iterable
from typing import Any

from townsim.state.records import Box, Node, Tracked, node_of


def node_in(value: Any) -> Node | None:
    """The node of a stored value, if it has one."""
    if type(value) is Box:
        return value.node
    return node_of(value) if issubclass(type(value), Tracked) else None


def path_to(node: Node) -> list[Any] | None:
    """The keys that lead from the field to the node; None if it has been taken out."""
    path = []
    while node.parent is not None:
        siblings = node.parent.data
        if type(siblings) is dict:
            if node_in(siblings.get(node.key)) is not node:
                return None
        elif node.key >= len(siblings) or node_in(siblings[node.key]) is not node:
            for index, sibling in enumerate(siblings):
                if (moved := node_in(sibling)) is not None:
                    moved.key = index
            if node.key >= len(siblings) or node_in(siblings[node.key]) is not node:
                return None
        path.append(node.key)
        node = node.parent
    if node.record is None or node_in(node.record.values.get(node.field)) is not node:
        return None
    return path[::-1]


def note_change_in(node: Node) -> None:
    """Tell the large containers around a node that it changes. `path_to` must have found it."""
    while (parent := node.parent) is not None:
        if parent.chunks is not None and type(parent.data) is dict:
            parent.chunks.note_key(node.key)
        elif parent.chunks is not None:
            parent.chunks.note_splice(node.key, 1, 1)
        node = parent


def children_of(node: Node) -> list[Node]:
    """A box has none: its data is an encoding."""
    return [child for child in map(node_in, items_of(node)) if child is not None]


def items_of(node: Node) -> Iterable[Any]:
    items: Iterable[Any] = node.data.values() if type(node.data) is dict else node.data
    return items
