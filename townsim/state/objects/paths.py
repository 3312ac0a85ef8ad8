"""Names a tracked object by a path that a person can read and type: `shop.db.orders['#W1']`."""

from __future__ import annotations

import sys
from enum import Enum
from typing import Any
from weakref import ReferenceType

from townsim.state.codec.encoding import SCALAR_TYPES, is_numpy_number, record_fields, valid_text
from townsim.state.containers.places import path_to
from townsim.state.objects.heap import Heap, ObjectNode, Root
from townsim.state.objects.strategies import ABSENT, Pairs, Sequence
from townsim.state.records import is_entity, record_of

MAX_STEPS = 12
"""An object that is further from its root, or is a key, is named by its class and number."""
_MAX_KEY = 200
GRAPH_PARTS = {"_adj": "adj", "_succ": "adj", "_pred": "pred", "_node": "nodes"}


def is_graph(obj: Any) -> bool:
    networkx = sys.modules.get("networkx")
    return networkx is not None and issubclass(type(obj), networkx.Graph)


def item_field(key: Any, heap: Heap) -> str:
    """A dict's key or a set's member as a subscript, which serves as its field's name."""
    return f"[{key!r}]" if type(key) is str and len(key) < _MAX_KEY else f"[{_text(key, heap)}]"


def _text(key: Any, heap: Heap) -> str:
    """The same in every process, so with no address and none of the user's code."""
    kind = type(key)
    if kind is ReferenceType:
        return _text(key(), heap)
    if is_numpy_number(key):
        return _text(key.item(), heap)
    if kind is int and abs(key) > 10**_MAX_KEY:
        return hex(key)[:_MAX_KEY]
    if kind in SCALAR_TYPES:
        return repr(key)[:_MAX_KEY]
    if is_entity(key):
        return f"<{record_of(key).label}>"
    if isinstance(key, Enum):
        return f"{kind.__name__}.{key.name}"
    if isinstance(key, type):
        return key.__name__
    if (node := heap.node_of(key)) is not None:
        return f"<{_by_number(node)}>"
    if kind is tuple:
        return f"({', '.join(_text(part, heap) for part in key)}{',' * (len(key) == 1)})"
    parts = (_text(part, heap) for part in (record_fields(key) or {}).values())
    return f"{kind.__name__}({', '.join(parts)})"


def _by_number(node: ObjectNode) -> str:
    return f"{node.obj.__class__.__name__}#{-node.number}"


class Paths:
    """The paths of objects at one moment."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self._known: dict[ObjectNode, tuple[str, int]] = {}

    def of(self, node: ObjectNode) -> str:
        return valid_text(self._find(node, 0)[0])

    def _find(self, node: ObjectNode, depth: int) -> tuple[str, int]:
        """The path, and how many steps it has."""
        known, home = self._known.get(node), node.home
        if known is not None:
            return known
        if type(home) is Root:
            known = (self._of_root(home) or _by_number(node), 0)
        elif type(home) is ObjectNode and (step := self._step(home, node)):
            path, steps = self._find(home, depth + 1) if depth < MAX_STEPS else ("", MAX_STEPS)
            if steps >= MAX_STEPS:
                return _by_number(node), MAX_STEPS
            known = (path + step, steps + 1)
        self._known[node] = known = known or (_by_number(node), 0)
        return known

    def _of_root(self, root: Root) -> str:
        if root.box is None:
            return root.name
        place = root.box.node
        assert place.record is not None
        keys = "".join(item_field(key, self.heap) for key in path_to(place) or ())
        return f"{place.record.label}.{place.field}{keys}"

    def _step(self, home: ObjectNode, node: ObjectNode) -> str:
        if node.born and node.key is not ABSENT and not _is_at(home, node.key, node.obj):
            node.key = ABSENT
            for key, child in reversed(list(self.heap.children(home))):
                if child.home is home and key is not ABSENT:
                    child.key = key
        key = node.key
        if key is ABSENT:
            return ""
        was_attribute = not node.born and home.layout.content is None and type(key) is tuple
        if not (was_attribute or is_attribute(home, key, node.obj)):
            return item_field(key, self.heap)
        return f".{GRAPH_PARTS.get(key[0], key[0]) if is_graph(home.obj) else key[0]}"


def is_attribute(home: ObjectNode, key: Any, obj: Any) -> bool:
    is_name = type(key) is tuple and len(key) == 1 and home.attributes is not None
    return is_name and home.attributes.get(key[0], ABSENT) is obj


def _is_at(home: ObjectNode, key: Any, obj: Any) -> bool:
    content = home.layout.content
    if is_attribute(home, key, obj):
        return True
    if type(content) is Pairs:
        return dict.get(home.obj, key, ABSENT) is obj
    return (
        type(content) is Sequence
        and type(key) is int
        and key < content.base.__len__(home.obj)
        and content.base.__getitem__(home.obj, key) is obj
    )
