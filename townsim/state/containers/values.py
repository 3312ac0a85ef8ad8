"""The stored form of a field's value: the value itself, a tracked container or a box."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from townsim.state.codec.encoding import (
    PRIMITIVE_TYPES,
    SCALAR_TYPES,
    Untrackable,
    is_scalar,
    record_fields,
)
from townsim.state.containers.aliases import Source
from townsim.state.containers.copies import with_field_name
from townsim.state.containers.places import node_in, path_to
from townsim.state.objects.copying import independent
from townsim.state.objects.fields import Restored, tracked_box
from townsim.state.objects.heap import Root
from townsim.state.objects.strategies import walk
from townsim.state.ordered_set import OrderedSet, in_order
from townsim.state.permissions.disguise import is_stranger
from townsim.state.permissions.rights import current
from townsim.state.records import (
    MAX_DEPTH,
    Box,
    EntityBase,
    Node,
    Tracked,
    is_entity,
    set_node,
)
from townsim.state.store import Store

if TYPE_CHECKING:
    from townsim.state.transaction import Transaction


TRACKED_CLASSES: dict[type, type[Tracked]] = {}
"""The tracked class for each of list, dict and set. Each registers itself when defined."""


def _store(node: Node) -> Store | None:
    return None if node.record is None else node.record.store


def stored(value: Any, node: Node) -> Any:
    """The stored form of a value that goes into a new node."""
    try:
        return _stored_form(value, node)
    except Untrackable as error:
        raise with_field_name(node, error) from None


def stored_in(parent: Node, key: Any, value: Any) -> Any:
    return value if type(value) in PRIMITIVE_TYPES else stored(value, parent.child(key))


def stored_key(parent: Node, key: Any) -> Any:
    try:
        return _key(key, parent)
    except Untrackable as error:
        raise with_field_name(parent, error) from None


def _stored_form(value: Any, node: Node, holder: Source | None = None, top: bool = True) -> Any:
    """`holder` is what the value is an item of. It is not `top` inside a field's own container."""
    if node.depth > MAX_DEPTH:
        raise Untrackable(f"it contains itself, or is nested more than {MAX_DEPTH} deep")
    kind, store, txn = type(value), _store(node), current.get()
    is_tracked = issubclass(kind, Tracked)
    if is_tracked or kind in (list, dict, set):
        kind = value.__class__
    elif kind is OrderedSet:
        kind = set
    elif store is None:
        return value
    elif kind is not Restored and _is_immutable(value, node.depth):
        if issubclass(kind, EntityBase):
            store.number_of(value)  # refuses what could not be saved
        else:
            store.encoder().encode(value)
            store.has_objects = store.has_objects or not _is_plain(value)
        return value
    txn = txn if txn is not None and txn.store is store else None
    if txn is not None and txn.aliases.is_on:
        original = value if is_tracked else _box_of(value, txn)
        if original is not None and (place := node_in(original)) and place.record is not None:
            if txn.aliases.is_removed(place) and txn.aliases.move(original, node):
                return original
            if top and path_to(place) is not None:
                txn.aliases.duplicated(original, node)
            if is_tracked:
                txn.aliases.pair(place, node)
            holder, top = None, False
        elif type(value) in (list, dict, set):
            holder = txn.aliases.copied(value, node, holder)
    if kind is list:
        node.data = [_item(item, node, at, holder, top) for at, item in enumerate(value)]
    elif kind is dict:
        node.data = {_key(k, node): _item(item, node, k, holder, top) for k, item in value.items()}
    elif kind is set:
        members = in_order(value) if store is None else store.encoder().in_order(value)
        node.data = {_key(member, node): None for member in members}
    else:
        assert store is not None
        node.mark_boxed()
        store.has_objects = True
        if store.format > 1 and txn is not None and (box := tracked_box(value, node, txn)):
            return box
        node.data = store.box(value)
        return Box(node)
    container = object.__new__(TRACKED_CLASSES[kind])
    set_node(container, node)
    return container


def _box_of(value: Any, txn: Transaction) -> Box | None:
    """The box that holds this very object."""
    tracked = txn.store.objects.heap.node_of(value)
    root: Root | None = None if tracked is None else tracked.root
    return root.box if root is not None and root.value is value else None


def _item(value: Any, parent: Node, key: Any, holder: Source | None, top: bool) -> Any:
    if type(value) in PRIMITIVE_TYPES:
        return value
    return _stored_form(value, parent.child(key), holder, top)


def _key(key: Any, parent: Node) -> Any:
    store = _store(parent)
    if type(key) not in (str, int) and store is not None:
        hash(key)
        if not _is_immutable(key, parent.depth):
            raise Untrackable(
                f"a key or a set's member must be immutable, not {type(key).__name__}"
            )
        encoded = store.encoder().encode(key)
        store.has_objects = store.has_objects or not _is_plain(key)
        if store.decode(encoded) != key or key != key:
            raise Untrackable(f"the key {key!r} would not equal itself once it is restored")
    return key


def _is_plain(value: Any) -> bool:
    if type(value) is tuple or type(value) is frozenset:
        return all(map(_is_plain, value))
    return type(value) in SCALAR_TYPES or is_entity(value)


def _is_immutable(value: Any, depth: int) -> bool:
    kind = type(value)
    if issubclass(kind, EntityBase | type) or is_scalar(value):
        return True
    if depth > MAX_DEPTH:
        raise Untrackable(f"it is nested more than {MAX_DEPTH} deep")
    if kind is not tuple and kind is not frozenset:
        fields = record_fields(value)
        if fields is None:
            return False
        value = fields.values()
    return all(_is_immutable(item, depth + 1) for item in value)


def unboxed(value: Any) -> Any:
    """A stored value as running code gets it."""
    if type(value) is not Box:
        return value
    store, txn = _store(value.node), current.get()
    assert store is not None
    root = value.root
    if txn is None or txn.store is not store:
        if root is None:
            return store.decode(value.node.data)
        return independent(root.value, filter(is_entity, walk([root.value]).values()))
    if root is None:
        return txn.copies.open(value)
    if value.node.private and is_stranger(value.node.record.entity):  # type: ignore[union-attr]
        # A list inside the original could be watched for good, in sight or not.
        with store.objects.paused():
            copy = independent(root.value, filter(is_entity, walk([root.value]).values()))
            txn.copies.shown(root.label, copy)
        return copy
    if root.node and root.node.root:  # or it has left the world, and is an ordinary object
        root.was_used = True
        txn.aliases.handed_out(value)
        store.objects.hand_out(root.node)
    return root.value
