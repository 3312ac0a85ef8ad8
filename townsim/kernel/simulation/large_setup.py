"""Records a setup that makes very many entities in parts, so that no message holds all of it.

The setup's own entry has the changes to the first entities. Each later `Setup` entry changes
nothing, and has the fields of some of the others as its changes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from townsim import protocol as p
from townsim.state.changes import ChangeSet, FieldChange
from townsim.state.codec.encoding import Encoder
from townsim.state.permissions.rights import WORLD
from townsim.state.records import EntityBase, Writer, record_of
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
    if store.format > 1:
        for key in [key for key in txn.touched if key[0].number >= FIRST_IN_PARTS]:
            del txn.touched[key]


def record_part(store: Store, entry: int, part: tuple[int, int]) -> ChangeSet:
    """Make this entry the writer of all the fields of these entities, and list those."""
    changes, created, labels = [], {}, {}

    def number_of(entity: EntityBase) -> int:
        if (number := store.number_of(entity)) not in labels:
            labels[number] = record_of(entity).label
        return number

    encode, writer = Encoder(store.catalog, number_of).encode, Writer(entry, WORLD.name)
    for record in filter(None, map(store.records.get, range(*part))):
        number, private = number_of(record.entity), record.private
        created[number] = store.catalog.name_of(type(record.entity)) or record.kind
        changes += [
            FieldChange(number, name, name in private, None, encode(value))
            for name, value in record.values.items()
        ]
        record.writers = dict.fromkeys(record.values, writer)
        store.note_change(record)
    return ChangeSet(changes, created, [], labels)
