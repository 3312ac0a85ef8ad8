"""What a session can see beyond public fields: entities, by name too, and changes."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, get_args

from townsim.state.changes import ChangeSet
from townsim.state.codec.decoding import PlainDecoder
from townsim.state.codec.encoding import is_scalar
from townsim.state.objects.strategies import Array, Frame, layout_of, parts_of
from townsim.state.permissions.access import may_see
from townsim.state.permissions.rights import Rights, run_as
from townsim.state.records import Box, EntityBase, Record, Tracked, is_entity, node_of, record_of
from townsim.state.schema import schema_of

if TYPE_CHECKING:
    from townsim.state.actions import View
    from townsim.state.store import Store
    from townsim.state.transaction import Transaction

_HOOKS = ("instructions", "observe", "routine", "spoken_to")


def offered_views(cls: type) -> list[View]:
    schema = schema_of(cls)
    hooks = _HOOKS if schema.is_character else ()
    return [view for name, view in schema.views.items() if name[0] != "_" and name not in hooks]


def own_links(store: Store, me: EntityBase) -> list[Record]:
    """The entities in those of a character's own fields that it knows of."""
    hidden, links = schema_of(type(me)).hidden, store.summary(record_of(me)).links
    numbers = (number for name in links if name not in hidden for number in links[name])
    return [store.records[number] for number in numbers]


def revealed(txn: Transaction, rights: Rights, known: Iterable[Record]) -> list[Record]:
    """The entities besides `known` that `visible_to` fields and views lead a session to."""
    old = dict.fromkeys(known)
    opened = [record for record in old if schema_of(type(record.entity)).opened]
    fresh = (record for record in _in_views(txn, rights) if record not in old)
    found = _reached(txn, rights.me, [*opened, *fresh], old)
    return sorted((x for x in found if x not in old), key=lambda record: record.number)


def _reached(
    txn: Transaction, me: EntityBase | None, roots: list[Record], known: Container[Record] = ()
) -> list[Record]:
    """The roots, and the entities that the fields which `me` may read lead to, short of `known`."""
    boxes = (root.box for root in txn.store.objects.changed_roots if root.box is not None)
    changed = {*(record for record, _ in txn.touched), *(box.node.record for box in boxes)}
    found = list(dict.fromkeys(roots))
    met = set(found)
    for record in found:
        private = record.private
        for name, linked in _links(record, is_changed=record in changed):
            fresh = [x for x in dict.fromkeys(linked) if x not in met and x not in known]
            if fresh and (name not in private or may_see(txn, me, record, name)):
                found += fresh
                met.update(fresh)
    return found


def _links(record: Record, *, is_changed: bool) -> list[tuple[str, list[Record]]]:
    """The entities in each field. No digest is made here, as it would outlast a rollback."""
    store = record.store
    assert store is not None
    if record.summary is not None and not is_changed:
        links = record.summary.links.items()
        return [(name, [store.records[n] for n in numbers]) for name, numbers in links]
    with store.objects.paused():
        return [
            (name, [record_of(part) for part in leaves_of(value) if is_entity(part)])
            for name, value in record.values.items()
            if not is_scalar(value)
        ]


def leaves_of(value: Any, items: int = 0) -> Iterator[Any]:
    """The scalars and entities in a value as a field stores it, without a check of rights.

    Of each array and table in it, the first and the last so many `items` are among them.
    """
    pending, seen = [value], {}
    while pending:
        value = pending.pop()
        if is_scalar(value) or is_entity(value):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            pending.extend(_parts(value))
            pending.extend(_items(value, items) if items else ())


def _items(value: Any, most: int) -> list[Any]:
    content = layout_of(type(value)).content
    if not isinstance(content, Array | Frame):
        return []
    flat = (value.to_numpy() if isinstance(content, Frame) else Array.plain(value)).flat
    return [*flat[:most].tolist(), *flat[-most:].tolist()]


def _parts(value: Any) -> list[Any]:
    if type(value) is Box and value.root is not None:
        return [value.root.value]
    if type(value) is Box:
        return [PlainDecoder(value.node.record.store.entity).decode(value.node.data)]  # type: ignore[union-attr]
    if issubclass(type(value), Tracked):
        value = node_of(value).data
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    return parts_of(value)


def _in_views(txn: Transaction, rights: Rights) -> Iterator[Record]:
    """What its own and the world's views give, if they need no argument and promise entities."""
    for owner in (x for x in (rights.me, txn.store.world) if x is not None):
        for view in filter(_lists_entities, offered_views(type(owner))):
            result = None
            # One that fails shows nothing, and whoever calls it is told why.
            with suppress(Exception), txn.looking("a view"):
                result = run_as(txn, rights, view, owner)
            yield from map(record_of, filter(is_entity, leaves_of(result)))


def _lists_entities(view: View) -> bool:
    parameters = view.signature.parameters.values()
    return all(x.default is not x.empty for x in parameters) and bool(_kinds(view.returns))


def _kinds(hint: Any) -> list[type]:
    if isinstance(hint, type) and issubclass(hint, EntityBase):
        return [hint]
    return [kind for part in get_args(hint) for kind in _kinds(part)]


def character_kinds(hint: Any) -> tuple[type, ...]:
    """The classes of character that an annotation names, at any depth."""
    return tuple(kind for kind in _kinds(hint) if schema_of(kind).is_character)


def characters_in_sight(txn: Transaction, rights: Rights, beside: Any) -> list[Record]:
    """The characters that a session can reach from itself, the world, and an entity that it has."""
    held: list[Any] = [rights.me, txn.store.world, beside]
    roots = [record_of(each) for each in held if is_entity(each)]
    found = _reached(txn, rights.me, [*roots, *_in_views(txn, rights)])
    characters = (record for record in found if schema_of(type(record.entity)).is_character)
    return sorted(characters, key=lambda record: record.number)


def exceptions(txn: Transaction, effects: ChangeSet) -> tuple[list[tuple[int, str]], ...]:
    """The private changes, and the reads, that break the rule that a session sees just its own."""
    me, store = txn.opener.me, txn.store
    assert me is not None
    hidden = schema_of(type(me)).hidden

    def among(items: Iterable[Any], opened: set[tuple[Record, str]]) -> list[tuple[int, str]]:
        found = []
        for item in (item for item in items if item.private):
            if item.entity > 0:
                record, field = store.records.get(item.entity), item.field
            elif (node := store.objects.heap.numbered.get(item.entity)) and node.root.box:
                record, field = node.root.box.node.record, node.root.box.node.field
            else:
                continue
            if (record, field) in opened or (record is record_of(me) and field in hidden):
                found.append((item.entity, item.field))
        return found

    throughout = {key for key, is_visible in txn.in_sight.items() if is_visible}
    return among(effects.changes, throughout), among(effects.reads, txn.seen)
