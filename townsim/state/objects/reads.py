"""Notes whose writes a transaction reads in tracked objects."""

from __future__ import annotations

from typing import Any

from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.objects.heap import Heap, ObjectNode
from townsim.state.objects.paths import item_field
from townsim.state.objects.strategies import ABSENT, address_of
from townsim.state.records import Writer


class ReadLog:
    """The fields of tracked objects that have been read, each with the write that was seen."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.noted: dict[tuple[ObjectNode, str, Writer], None] = {}

    def item(self, node: ObjectNode, key: Any) -> None:
        """Of a large container. With ABSENT as the key, all of it counts as read."""
        if key is ABSENT:
            self.whole(node)
        elif node.born is not None:
            field = item_field(key, self.heap)
            self.noted[node, field, (node.writers or {}).get(field, node.born)] = None

    def attribute(self, node: ObjectNode, field: str, value: Any) -> None:
        if node.born is not None:
            writers = node.writers
            self.noted[node, field, writers.get(field, node.born) if writers else node.born] = None
        if type(value) not in SCALAR_TYPES:
            child = self.heap.nodes.get(address_of(value))
            if child is not None and not (child.large or child.layout.has_barrier):
                self.whole(child, since_birth=True)

    def attributes(self, node: ObjectNode) -> None:
        """All of them, as `repr` does. What came with its holder counts as a part of that."""
        if node.born is not None:
            if node.born != getattr(node.home, "born", None):
                self.noted[node, "", node.born] = None
            for field, writer in (node.writers or {}).items():
                self.noted[node, field, writer] = None
            for child in node.followers[0] if node.followers else ():
                self.whole(child, since_birth=True)

    def whole(self, node: ObjectNode, *, since_birth: bool = False) -> None:
        """No barrier tells which items are read, so each author's latest write counts."""
        if node.born is None or "" in node.seen:
            return
        if not since_birth:
            self.noted[node, "", node.born] = None
        pending = [node]
        for each in pending:
            if each.watched:
                each.seen.add("")
            for field, writer in (each.latest or {}).values():
                self.noted[each, field, writer] = None
            for child in each.followers[0] if each.followers else ():
                if child.watched and "" not in child.seen and not child.large:
                    child.seen.add("")
                    pending.append(child)
