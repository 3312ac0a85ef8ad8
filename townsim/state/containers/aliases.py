"""What becomes of a value's other names when it is assigned to a field.

Assignment copies. A value that is taken out of a field and put into one within the same
transaction is moved instead, and keeps its identity, as in a swap, a shuffle or a sort. Wherever
else the copy makes a write go missing that plain Python would show, the world's author is warned.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from townsim.state.codec.encoding import Untrackable
from townsim.state.containers.places import children_of, node_in, path_to
from townsim.state.objects.heap import ObjectNode
from townsim.state.objects.strategies import address_of, layout_of
from townsim.state.records import MAX_DEPTH, Box, Node

if TYPE_CHECKING:
    from townsim.state.transaction import Transaction

Part = Node | ObjectNode
"""A container in a field, or a tracked object."""

_ADVICE = (
    "Assignment to a field copies, so the two are separate. Make the change through the field; "
    "share the value as an Entity; or, if a copy is what you mean, assign a deepcopy."
)


@dataclass(eq=False, slots=True)
class Source:
    """An object outside the world, as it was when a field got a copy of it."""

    saved: ObjectNode
    copy: Part
    holder: Source | None


@dataclass(eq=False, slots=True)
class _Duplicate:
    """A stored value that may yet leave its place, and then takes that of its copy."""

    original: Any
    copy: Node
    is_open: bool = True


class Aliases:
    """The assignments of one transaction."""

    def __init__(self, txn: Transaction) -> None:
        self.txn = txn
        self.is_on = txn.store.format > 1
        self.removed: dict[Node, Any] = {}
        """The stored values that have left their places."""
        self._duplicates: dict[Node, list[_Duplicate]] = {}
        """Under the original's node and each container around it, and under the copy's."""
        self._sources: dict[int, list[Source]] = {}
        self._source_of: dict[Part, Source] = {}
        self._in_reach: set[Box] = set()
        self._later: list[tuple[Part, ObjectNode]] = []

    @contextmanager
    def off(self) -> Iterator[None]:
        """For values that were just decoded, and so have no other name."""
        was_on, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = was_on

    def is_removed(self, node: Node | None) -> bool:
        while node is not None and node not in self.removed:
            node = node.parent
        return node is not None

    def move(self, value: Any, place: Node) -> bool:
        """Give a stored value that was removed the place of this new node."""
        node: Any = node_in(value)
        parts = [node]
        for part in parts:
            children = children_of(part)
            if any(child.parent is not part for child in children):
                return False  # something in it has been moved out already
            parts.extend(children)
        shift = place.depth - node.depth
        if any(part.depth + shift > MAX_DEPTH for part in parts):
            raise Untrackable(f"it is nested more than {MAX_DEPTH} deep")
        undo = self.txn.undo
        for part in parts:
            was = (part.record, part.field, part.private, part.depth, part.parent, part.key)
            undo.append((_place, part, *was))
            at = place if part is node else part
            _place(
                part,
                place.record,
                place.field,
                place.private,
                part.depth + shift,
                at.parent,
                at.key,
            )
        if node in self.removed:
            undo.append((self.removed.__setitem__, node, value))
            del self.removed[node]
        if node.boxed or type(value) is Box:
            place.mark_boxed()
        return True

    def duplicated(self, original: Any, copy: Node) -> None:
        """A stored value that is still in its place has been copied to another."""
        duplicate, node = _Duplicate(original, copy), node_in(original)
        self._duplicates[copy] = [duplicate]
        while node is not None:
            self._duplicates.setdefault(node, []).append(duplicate)
            node = node.parent

    def taken_out(self, values: Iterable[Any]) -> None:
        """These stored values have just left their places."""
        for value in values:
            if (node := node_in(value)) is None:
                continue
            self.txn.undo.append((self.removed.pop, node, None))
            self.removed[node] = value
            for duplicate in self._duplicates.pop(node, ()):
                if duplicate.is_open and duplicate.copy is not node:
                    self._substitute(duplicate)

    def _substitute(self, duplicate: _Duplicate) -> None:
        copy, original, txn = duplicate.copy, duplicate.original, self.txn
        if not self.is_removed(node_in(original)) or path_to(copy) is None:
            return
        assert copy.record is not None
        values = copy.record.values if copy.parent is None else copy.parent.data
        key = copy.field if copy.parent is None else copy.key
        box = values[key]
        if (type(box) is Box and box.root and box.root.was_used) or not self.move(original, copy):
            return
        if type(original) is Box or node_in(original).boxed:  # type: ignore[union-attr]
            txn.edit(copy, "set", None, original)  # as the objects in it have other numbers
        txn.undo.append((values.__setitem__, key, box))
        values[key], duplicate.is_open = original, False
        txn.undo.append((self.removed.pop, copy, None))
        self.removed[copy] = box

    def pair(self, original: Part, copy: Part) -> None:
        """Plain Python would have one object for these two."""
        for part, other in ((original, copy), (copy, original)):
            twins = part.twins or []
            part.twins = [*(filter(self._is_alive, twins) if len(twins) > 3 else twins), other][-8:]

    def copied(self, value: Any, copy: Part, holder: Source | None) -> Source | None:
        """A field has been given a copy of an ordinary object."""
        tracked = self.txn.store.objects.heap.node_of(value)
        if tracked is not None:
            self.pair(tracked, copy)
            return None
        source = Source(ObjectNode(value, layout_of(type(value)), None), copy, holder)
        source.saved.save()
        earlier = self._sources.setdefault(address_of(value), [])
        copy.twins = copy.twins or []
        if earlier:
            self.pair(earlier[-1].copy, copy)
        earlier.append(source)
        self._source_of[copy] = source
        return source

    def handed_out(self, box: Box) -> None:
        """A write to an object is found later, when its source's variable may be gone."""
        if box.root and box.root.node and self._is_held(self._source_of.get(box.root.node)):
            self._in_reach.add(box)

    def written(self, part: Part) -> None:
        """A container is about to change, or a tracked object has."""
        box = part.root.box if type(part) is ObjectNode else None
        node = part if type(part) is Node else box and box.node
        while node is not None:
            for duplicate in self._duplicates.get(node, ()):
                duplicate.is_open &= duplicate.copy is not node
            node = node.parent
        for twin in part.twins or ():
            if type(twin) is ObjectNode and twin.root is not None and twin is not twin.root.node:
                self._later.append((part, twin))  # it may have been taken out of its holder
            elif self._is_alive(twin):
                self._warn_of_twins(part, twin)
        is_held = type(part) is Node and self._is_held(self._source_of.get(part))
        if is_held or box in self._in_reach:
            self.txn.warn(
                f"{_name(part)} was changed, and the variable that it was assigned from was not. "
                + _ADVICE
            )
        part.twins = part.twins if part.twins or part in self._source_of else None

    def _warn_of_twins(self, part: Part, twin: Part) -> None:
        names = _name(part), _name(twin)
        other = "its other place" if names[0] == names[1] else names[1]
        self.txn.warn(
            f"A value in {names[0]} was changed, but not the same value in {other}. {_ADVICE}"
        )

    def _is_alive(self, part: Part) -> bool:
        if type(part) is ObjectNode:
            if part.root is None or part.root.box is None:
                return part.root is not None
            part = part.root.box.node
        assert type(part) is Node
        return not (self.is_removed(part) or path_to(part) is None or part.record.undone)  # type: ignore[union-attr]

    def _is_held(self, source: Source | None) -> bool:
        """Whether any code still has the object that was copied."""
        if source is None:
            return False
        sources = self._sources[address_of(source.saved.obj)]
        # Each source refers to it, and so do its holder, the holder's saved state and this call.
        known = sum(3 if each.holder else 1 for each in sources) + 1
        return sys.getrefcount(source.saved.obj) > known or self._is_held(source.holder)

    def check(self) -> None:
        """Before a commit: warn of the objects that were changed after they had been assigned."""
        for sources in self._sources.values():
            for source in sources:
                if source.saved.differs() and self._is_alive(source.copy):
                    kind = type(source.saved.obj).__name__
                    self.txn.warn(
                        f"A {kind} was changed after it was assigned to {_name(source.copy)}, "
                        f"which did not change. {_ADVICE}"
                    )

    def committed(self) -> None:
        for part, twin in self._later:
            is_in_world = isinstance(part, Node) or part.root is not None
            if is_in_world and self._is_alive(twin):
                self._warn_of_twins(part, twin)


def _place(node: Node, *where: Any) -> None:
    node.record, node.field, node.private, node.depth, node.parent, node.key = where


def _name(part: Part) -> str:
    if type(part) is ObjectNode:
        if part.root.box is None:
            return str(part.root.name)
        part = part.root.box.node
    assert type(part) is Node and part.record is not None
    return f"{part.record.kind}.{part.field}"
