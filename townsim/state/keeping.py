"""Turns a value into the form in which a field keeps it: itself, a tracked copy or a box."""

from __future__ import annotations

from typing import Any

from townsim.state.encoding import Untrackable, record_fields
from townsim.state.ordering import OrderedSet, in_order
from townsim.state.rights import current
from townsim.state.scalars import PRIMITIVE_TYPES, is_scalar
from townsim.state.storage import Box, EntityBase, Node, Tracked, set_node
from townsim.state.store import Store

MAX_DEPTH = 50

FACES: dict[type, type[Tracked]] = {}
"""The tracked class for each of list, dict and set. They enter themselves when defined."""


def _store(node: Node) -> Store | None:
    return None if node.record is None else node.record.store


def naming(node: Node, error: Untrackable) -> Untrackable:
    owner = "" if node.record is None else f"{node.record.kind}."
    return Untrackable(f"{owner}{node.field} cannot hold this value: {error}.")


def stored(value: Any, node: Node) -> Any:
    """The value as it is kept at `node`, which is new."""
    try:
        return _kept(value, node)
    except Untrackable as error:
        raise naming(node, error) from None


def stored_in(parent: Node, key: Any, value: Any) -> Any:
    return value if type(value) in PRIMITIVE_TYPES else stored(value, parent.child(key))


def stored_key(parent: Node, key: Any) -> Any:
    try:
        return _key(key, parent)
    except Untrackable as error:
        raise naming(parent, error) from None


def _kept(value: Any, node: Node) -> Any:
    if node.depth > MAX_DEPTH:
        raise Untrackable(f"it contains itself, or is nested more than {MAX_DEPTH} deep")
    kind, store = type(value), _store(node)
    kind = value.__class__ if issubclass(kind, Tracked) else set if kind is OrderedSet else kind
    if kind is list:
        node.data = [_item(item, node, index) for index, item in enumerate(value)]
    elif kind is dict:
        node.data = {_key(key, node): _item(item, node, key) for key, item in value.items()}
    elif kind is set:
        members = in_order(value) if store is None else store.encoder().in_order(value)
        node.data = {_key(member, node): None for member in members}
    elif store is None:
        return value
    elif _is_immutable(value, node.depth):
        store.encoder().encode(value)  # refuses what could not be saved
        return value
    else:
        node.data = store.box(value)
        if node.parent is not None:
            node.parent.boxed = True
        return Box(node)
    container = object.__new__(FACES[kind])
    set_node(container, node)
    return container


def _item(value: Any, parent: Node, key: Any) -> Any:
    return value if type(value) in PRIMITIVE_TYPES else _kept(value, parent.child(key))


def _key(key: Any, parent: Node) -> Any:
    store = _store(parent)
    if type(key) not in (str, int) and store is not None:
        hash(key)
        if not _is_immutable(key, parent.depth):
            raise Untrackable(
                f"a key or a set's member must be immutable, not {type(key).__name__}"
            )
        encoded = store.encoder().encode(key)
        if store.decode(encoded) != key or key != key:
            raise Untrackable(f"the key {key!r} would not equal itself once it is restored")
    return key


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
    """A kept value as code gets it."""
    if type(value) is not Box:
        return value
    store, txn = _store(value.node), current.get()
    assert store is not None
    if txn is not None and txn.store is store:
        return txn.copies.open(value)
    return store.decode(value.node.data)
