"""Runs a journal entry again in a recovery. If the result differs, the recorded changes win."""

from collections.abc import Callable

from townsim.errors import UsageError
from townsim.kernel.cells.tracebacks import hook_failure
from townsim.kernel.executor import Executor
from townsim.kernel.serialization.by_value import entity_class
from townsim.kernel.simulation.large_setup import is_in_parts
from townsim.protocol import (
    Failure,
    Outcome,
    Redo,
    Reveal,
)
from townsim.state.changes import ChangeSet, FieldChange
from townsim.state.codec.encoding import to_json
from townsim.state.objects.rebuild import Builder, FieldDecoder
from townsim.state.permissions.rights import Rights, run_as
from townsim.state.records import blank
from townsim.state.schema import schema_of
from townsim.state.store import NOBODY
from townsim.state.transaction import Transaction
from townsim.state.world import RETIRED, World


class Differs(BaseException):
    """Raised when an entry that had failed succeeds. Also the kind of failure when the recorded
    changes cannot be applied.
    """


class Overruled(BaseException):
    """Raised when an entry makes other changes than the recorded ones."""


def redo(
    executor: Executor, message: Redo, author: str, run: Callable[[], Outcome]
) -> tuple[Outcome, bool]:
    """Run the entry again. Returns the new outcome, and whether it matches the recorded one."""
    recorded = message.recorded
    overruled: list[str] = []

    def veto(txn: Transaction, changes: list[FieldChange]) -> None:
        if recorded.failure:
            raise Differs
        sealed = txn.moves is not None and not isinstance(message.entry, Reveal)
        if sealed or to_json(changes) == to_json(recorded.effects.changes):
            return
        if not (differing := _differences(changes, recorded.effects)):
            return
        if _can_be_imposed(recorded.effects) or any(entity > 0 for entity, _ in differing):
            entity, field = differing[0]
            label = recorded.effects.labels.get(entity, f"#{entity}")
            overruled.append(f"{label}.{field}".removesuffix("."))
            raise Overruled
        txn.warn(
            f"Cell {executor.entry} changed a plain object in another way when it was run again, "
            "and the record cannot restore that object's first state."
        )

    outcome = None
    if message.run:
        executor.veto = veto
        try:
            outcome = run()
        finally:
            executor.veto = None
        if getattr(message.entry, "part", None):  # of a large setup, which has no transaction
            if not _differences(outcome.effects.changes, recorded.effects):
                return outcome, True
        elif outcome.failure is None:
            return outcome, recorded.failure is None
        elif recorded.failure is not None:
            return outcome, outcome.failure.kind == recorded.failure.kind
    in_parts = is_in_parts(message.entry, recorded.effects, executor.store.format)
    imposed = executor.attempt(
        Rights(author, trusted=True),
        lambda txn: _impose(txn, recorded.effects, in_parts=in_parts),
        lambda error: hook_failure(error, "applying the recorded changes"),
        None,
    )
    if imposed.failure is not None:
        imposed.failure.kind = Differs.__name__
        imposed.failure.stopped = True
    elif overruled:
        imposed.failure = Failure(Overruled.__name__, f"first in {overruled[0]}")
    elif outcome is not None:
        imposed.failure = outcome.failure  # so that the user can be told why
    return imposed, False


def _differences(changes: list[FieldChange], recorded: ChangeSet) -> list[tuple[int, str]]:
    """Each entity and field that was changed in another way. Their order does not count.

    Nor does a field of a new entity that its class has gained since the entry was recorded.
    """
    sides = (changes, recorded.changes)
    now, was = ({(x.entity, x.field): to_json(x) for x in side} for side in sides)
    gained = {key for key in now.keys() - was if key[0] in recorded.created and key[1] != RETIRED}
    return [key for key in was | now if now.get(key) != was.get(key) and key not in gained]


def _impose(txn: Transaction, effects: ChangeSet, *, in_parts: bool) -> None:
    """With `in_parts`, one entry may create entities and a later one give them their fields."""
    store = txn.store
    txn.checks_laws = not in_parts  # a law may read any entity, and some have yet to be restored
    for number, kind in effects.created.items():
        cls = entity_class(store.catalog.resolve, kind)
        if in_parts and number in store.records:
            if type(store.entity(number)) is not cls:
                raise UsageError(f"setup() made another class of entity as number {number:,}.")
            continue
        txn.create(record := blank(cls), number)
        record.hash = number
        if store.world is None and isinstance(record.entity, World):
            store.world = record.entity
    builder = Builder(store, effects.objects.defined if effects.objects else {})
    decoder = FieldDecoder(store, builder.find)
    of_objects: dict[int, list[FieldChange]] = {}
    for change in effects.changes:
        if change.entity < 0:
            of_objects.setdefault(change.entity, []).append(change)
            continue
        record = store.records[change.entity]
        before = store.encoder().encode(record.values[change.field]) if change.edits else None
        with txn.looking("an object that is being restored"):
            value = run_as(txn, NOBODY, decoder.decode, change.applied_to(before))
        with txn.aliases.off():
            schema_of(type(record.entity)).stored[change.field].write(txn, record, value)
    for number, changes in of_objects.items():
        builder.impose(number, changes)


def _can_be_imposed(effects: ChangeSet) -> bool:
    """Not if it has a part whose state the record does not hold."""
    text = to_json([effects.changes, effects.objects])
    return b'{"$opaque":' not in text and b'{"$weak":' not in text
