"""Puts a plain object into an entity's field, where it is tracked like an injected one."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from townsim.state.codec.encoding import Untrackable
from townsim.state.objects.copying import independent
from townsim.state.objects.heap import Root
from townsim.state.objects.strategies import (
    CODE,
    DICT_VIEWS,
    OPAQUE,
    VALUE,
    Array,
    address_of,
    is_value,
    layout_of,
    memory_of,
    parts_of,
    walk,
)
from townsim.state.permissions.rights import CELL_MODULE
from townsim.state.records import Box, Node, Tracked, is_entity, node_of

if TYPE_CHECKING:
    from townsim.state.store import Store
    from townsim.state.transaction import Transaction


class Restored(NamedTuple):
    """An object that goes into a field as it is, since a record names it by this number."""

    number: int
    value: Any


def tracked_box(value: Any, node: Node, txn: Transaction) -> Box | None:
    """A box with a tracked copy of the value. None if it holds what cannot be tracked."""
    tracker, aliases = txn.store.objects, txn.aliases
    if type(value) is Restored:
        return _restored_box(value, node, txn)
    with tracker.paused():
        parts = walk([value])
        if not layout_of(type(value)).tracked or not all(
            _fits(x, txn.store) for x in parts.values()
        ):
            return None
        memo: dict[int, Any] = {}
        copy = _copy(value, parts.values(), memo) if aliases.is_on else value
        box = _box(copy, node, txn)
        if box is not None and aliases.is_on:
            for part in parts.values():
                twin = tracker.heap.node_of(memo.get(id(part)))
                if twin is not None and issubclass(type(part), Tracked):
                    aliases.pair(node_of(part), twin)
                elif twin is not None and memo[id(part)] is not part:
                    aliases.copied(part, twin, None)
    return box


def _fits(part: Any, store: Store) -> bool:
    layout = layout_of(type(part))
    if is_entity(part):
        return bool(store.number_of(part))
    if layout is CODE:
        # A copy of the object would still use the original through a closure.
        closure = part.__closure__ if type(part) is FunctionType else None
        return part.__module__ != CELL_MODULE and all(
            is_value(x) or layout_of(type(x)) is CODE
            for cell in closure or ()
            for x in parts_of(cell)
        )
    if layout is VALUE and not issubclass(type(part), Tracked):
        return (
            type(part).__module__ not in ("_thread", "threading")
            and type(part).__name__ != "module"
        )
    return layout.content is not OPAQUE and type(part).__module__ != CELL_MODULE


def _copy(value: Any, parts: Iterable[Any], memo: dict[int, Any]) -> Any:
    try:
        return independent(value, filter(is_entity, parts), memo)
    except RecursionError:
        raise Untrackable("its parts are nested too deep to be copied") from None
    except Exception as error:
        why = f"{type(error).__name__}: {error}"
        raise Untrackable(f"a {type(value).__name__} cannot be restored ({why})") from None


def _box(value: Any, node: Node, txn: Transaction) -> Box | None:
    tracker, box = txn.store.objects, Box(node)
    box.root = root = Root(value, box=box)
    tracker.add_root(root)
    if root.node is None:
        return None
    tracker.number(root.node)
    node.data = {"$ref": root.node.number}
    return box


def _restored_box(restored: Restored, node: Node, txn: Transaction) -> Box | None:
    tracker = txn.store.objects
    known = tracker.heap.node_of(restored.value)
    if known is not None and type(known.home) is Root and known.home.box is not None:
        box = Box(node)
        txn.undo.append((setattr, known.home, "box", known.home.box))
        box.root, known.home.box, node.data = known.home, box, {"$ref": known.number}
        return box
    if restored.value is None:  # a checkpoint's objects come after its entities
        box = Box(node)
        node.data = {"$ref": restored.number}
        txn.awaited_boxes[restored.number] = box
        return box
    tracker.presets[address_of(restored.value)] = restored.number
    return _box(restored.value, node, txn)


def check_untracked(root: Root | None, others: list[Any] | None, txn: Transaction) -> None:
    """Refuse what has come into a field's object and cannot be saved. Name it for any other."""
    if root is None:
        return
    for other in others or ():
        layout = layout_of(type(other))
        if root.box is not None and (layout.content is OPAQUE or not _fits(other, txn.store)):
            try:
                txn.store.box(other)
            except Untrackable as error:
                raise Untrackable(f"{root.label} cannot hold this value: {error}.") from None
    if problem := why_untracked(others):
        txn.warn(f"{root.label} is not tracked in full: {problem}.")


def why_untracked(others: list[Any] | None) -> str:
    """What it means for an object that these parts of it could not be tracked."""
    if others is None:
        return (
            "it is larger than Limits.snapshot, so changes to it are neither recorded nor rolled "
            "back. Raise that limit, or keep the data in arrays or DataFrames"
        )
    layouts = {type(other): layout_of(type(other)) for other in others}
    lost = [kind.__name__ for kind, layout in layouts.items() if layout.content is OPAQUE]
    unrecorded = [
        kind.__name__
        for kind, layout in layouts.items()
        if layout.attributes and layout.content is None and kind.__module__[:7] != "townsim"
    ]
    problems = [
        f"changes to a {', '.join(names[:3])} in it are {fate}"
        for names, fate in (
            (lost, "neither recorded nor rolled back, as its state is in C code"),
            (unrecorded, "rolled back, but not recorded"),
        )
        if names
    ]
    return "; ".join(problems)


def without_private_objects(result: Any, store: Store) -> Any:
    """An action's result, or a copy of it if it holds an object of a private field."""
    heap, pending, seen = store.objects.heap, [result], set()
    while pending and heap.nodes:
        value = pending.pop()
        if (node := heap.node_of(value)) is not None:
            if node.root.box is not None and node.root.box.node.private:
                return _copy_of_result(result)
        elif not is_value(value) and address_of(value) not in seen:
            seen.add(address_of(value))
            pending.extend(parts_of(value))
            if type(layout_of(type(value)).content) is Array:  # a slice shows later writes
                pending.extend(x.obj for x in heap.views.get(address_of(memory_of(value)), ()))
    return result


def _copy_of_result(result: Any) -> Any:
    """A dict's view cannot be copied, so it becomes a list."""
    parts = walk([result]).values()
    views = [part for part in parts if isinstance(part, DICT_VIEWS)]
    memo: dict[int, Any] = {id(view): [] for view in views}
    copy, *contents = independent([result, *map(list, views)], filter(is_entity, parts), memo)
    for view, items in zip(views, contents, strict=True):
        memo[id(view)].extend(items)
    return copy
