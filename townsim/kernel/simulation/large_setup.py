"""Records a setup that makes very many entities in parts, so that no message holds all of it.

The setup's own entry has the changes to the first entities, and to those that hold plain objects,
since it defines these. Each later `Setup` entry changes nothing, and has the fields of some of the
other entities as its changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from townsim import protocol as p
from townsim.state.changes import ChangeSet, FieldChange
from townsim.state.codec.encoding import Encoder
from townsim.state.containers.places import node_in
from townsim.state.permissions.rights import WORLD
from townsim.state.records import Box, EntityBase, Writer, record_of
from townsim.state.store import Store
from townsim.state.transaction import Transaction

FIRST_IN_PARTS = 10_001
"""The number of the first entity that is left to the parts. Run files depend on it."""
_PART = 1_000


def parts_after(setup: ChangeSet, rules: int) -> list[p.Setup]:
    """The entries that must follow a setup."""
    end = max(setup.created, default=0) + 1 if rules > 1 else 0
    starts = range(FIRST_IN_PARTS, end, _PART)
    return [p.Setup("", 0, p.Payload(b""), part=(x, min(x + _PART, end))) for x in starts]


def is_in_parts(entry: p.Entry, effects: ChangeSet, rules: int) -> bool:
    """Whether the entry holds only some of a setup."""
    return isinstance(entry, p.Setup) and bool(entry.part or parts_after(effects, rules))


@contextmanager
def leaving_parts(txn: Transaction) -> Iterator[None]:
    """Keep what the block writes to the later entities out of the transaction's changes."""
    store = txn.store
    store.unlogged_from = FIRST_IN_PARTS if store.format > 1 else None
    try:
        yield
    finally:
        store.unlogged_from = None
    txn.settle()
    if store.format == 1 or store.next_number <= FIRST_IN_PARTS:
        return
    for key in [key for key in txn.touched if key[0].number >= FIRST_IN_PARTS]:
        del txn.touched[key]
    for record in txn.created if store.objects.is_used else ():
        if record.number >= FIRST_IN_PARTS and any(map(_holds_objects, record.values.values())):
            for name in list(record.values):
                txn.assign(record, name, record.values.pop(name))


def _holds_objects(value: object) -> bool:
    return type(value) is Box or ((node := node_in(value)) is not None and node.boxed)


def record_part(store: Store, entry: int, part: tuple[int, int]) -> ChangeSet:
    """Make this entry the writer of all the fields of these entities, and list those."""
    changes, created, labels = [], {}, {}

    def number_of(entity: EntityBase) -> int:
        if (number := store.number_of(entity)) not in labels:
            labels[number] = record_of(entity).label
        return number

    encode, writer = Encoder(store.catalog, number_of).encode, Writer(entry, WORLD.name)
    for record in filter(None, map(store.records.get, range(*part))):
        if record.writers:
            continue
        number, private = number_of(record.entity), record.private
        created[number] = store.catalog.name_of(type(record.entity)) or record.kind
        changes += [
            FieldChange(number, name, name in private, None, encode(value))
            for name, value in record.values.items()
        ]
        record.writers = dict.fromkeys(record.values, writer)
        store.note_change(record)
    return ChangeSet(changes, created, [], labels)
