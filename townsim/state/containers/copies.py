"""The copies of encoded boxes that running code holds, and how their changes reach the field."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from townsim.errors import Refused
from townsim.state.codec.encoding import Untrackable, same
from townsim.state.objects.heap import ObjectNode
from townsim.state.objects.strategies import is_value, layout_of, walk
from townsim.state.permissions.rights import WORLD, authority, run_as
from townsim.state.records import Box, Encoded, Node

if TYPE_CHECKING:
    from townsim.state.transaction import Transaction


def with_field_name(node: Node, error: Untrackable) -> Untrackable:
    owner = "" if node.record is None else f"{node.record.kind}."
    return Untrackable(f"{owner}{node.field} cannot hold this value: {error}.")


@dataclass(eq=False, slots=True)
class _Copy:
    """One decoded copy of a box's value."""

    box: Box
    value: Any
    source: Encoded
    """What the value encoded to when it was last looked at."""

    @property
    def stale(self) -> bool:
        return self.source is not self.box.node.data

    @property
    def field(self) -> str:
        node = self.box.node
        assert node.record is not None
        return f"{node.record.kind}.{node.field}"


_Held = dict[Box, list[_Copy]]
"""Each box's copies. All but the last are stale, but some variable may still hold them."""


class Copies:
    """The copies of boxed values that a transaction has given out.

    Trusted code, sessions and read-only code each get their own. Only changes that trusted code
    makes are written back.
    """

    def __init__(self, txn: Transaction) -> None:
        self._txn = txn
        self._of_trusted: _Held = {}
        self._of_sessions: _Held = {}
        self._of_readers: _Held = {}
        self._shown: list[tuple[str, ObjectNode]] = []
        """The parts of the copies that `shown` was told of, each with its field."""

    def shown(self, field: str, copy: Any) -> None:
        """A session is being given a copy of a tracked object in another's `visible_to` field."""
        for part in () if self._txn.read_only else walk([copy]).values():
            if (layout := layout_of(type(part))).tracked and not is_value(part):
                node = ObjectNode(part, layout, None)
                node.save()
                self._shown.append((field, node))

    def open(self, box: Box) -> Any:
        """The running code's copy. It is the same one until the box is changed by other means."""
        txn = self._txn
        if txn.read_only:
            held = self._of_readers
        else:
            held = self._of_trusted if authority(txn).trusted else self._of_sessions
        copies = held.setdefault(box, [])
        if not copies or copies[-1].stale:
            copies.append(_Copy(box, txn.store.decode(box.node.data), box.node.data))
        return copies[-1].value

    def stands_for(self, value: Any, in_field: Any) -> bool:
        """Whether the value is the stored one itself, as in the second half of `self.x += y`."""
        if type(in_field) is not Box:
            return value is in_field
        if in_field.root is not None:
            return value is in_field.root.value
        copies = self._of_trusted.get(in_field, [])
        return any(copy.value is value and not copy.stale for copy in copies)

    def flush(self) -> None:
        """Write back what trusted code has changed."""
        for copy in _each(self._of_trusted) if self._of_trusted else ():
            try:
                run_as(self._txn, WORLD, self._write_back, copy)
            except Untrackable as error:
                raise with_field_name(copy.box.node, error) from None

    def _write_back(self, copy: _Copy) -> None:
        txn, node = self._txn, copy.box.node
        data = txn.store.encoder().box(copy.value)
        if same(data, copy.source):
            return
        if copy.stale:
            raise Refused(
                f"this copy of {copy.field} is out of date, since an action that changed it "
                "failed or was called by an agent. Read the field again before changing it."
            )
        data = txn.store.settled(data, type(copy.value))
        if not same(data, node.data):
            replacement = Box(node.child(None))
            replacement.node.data = data
            txn.edit(node, "set", None, replacement)
            txn.undo.append((setattr, node, "data", node.data))
            txn.undo.append((setattr, copy, "source", node.data))
            node.data = copy.source = data

    def spoil(self) -> None:
        """After a rollback, put the copies that still have the undone changes out of use."""
        for copy in _each(self._of_trusted):
            try:
                data = run_as(self._txn, WORLD, self._txn.store.encoder().box, copy.value)
            except Refused:
                self._of_trusted[copy.box].remove(copy)
            else:
                if copy.stale or self._differs(copy, data):
                    copy.source = data

    def _differs(self, copy: _Copy, data: Encoded) -> bool:
        if same(data, copy.source):
            return False
        with suppress(Refused):
            return not same(self._txn.store.settled(data, type(copy.value)), copy.source)
        return True

    def set_aside(self) -> _Held:
        """For an action that a session calls: whatever it hands back is then only a copy."""
        self.flush()
        outer, self._of_trusted = self._of_trusted, {}
        return outer

    def take_back(self, held: _Held) -> None:
        self._of_trusted = held

    def changed_in_vain(self) -> list[str]:
        """The fields of which a session has changed its own copy."""
        fields = list({field: None for field, node in self._shown if _was_edited(node)})
        for copy in _each(self._of_sessions) if self._of_sessions else ():
            with suppress(Refused):
                if not self._differs(copy, self._txn.store.encoder().box(copy.value)):
                    continue
            fields.append(copy.field)
        return fields


def _was_edited(node: ObjectNode) -> bool:
    """Filling a cached property is no edit."""
    attributes, content = node.layout[:2]
    if attributes is not None and attributes.steps(node.attributes, attributes.take(node.obj)):
        return True
    return content is not None and content.differs(node.obj, node.content)


def _each(held: _Held) -> list[_Copy]:
    return [copy for copies in held.values() for copy in copies]
