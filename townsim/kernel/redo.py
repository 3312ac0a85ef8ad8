"""Runs a recorded entry again. Where the result differs, the recorded changes win."""

from collections.abc import Callable

from townsim.kernel.explain import hook_failure
from townsim.kernel.parcels import entity_class
from townsim.kernel.protocol import Outcome, Redo, Reveal
from townsim.kernel.runner import Runner
from townsim.state.changes import ChangeSet, FieldChange
from townsim.state.encoding import to_json
from townsim.state.rights import Rights
from townsim.state.schema import schema_of
from townsim.state.storage import blank
from townsim.state.transaction import Transaction
from townsim.state.world import World


class Differs(BaseException):
    """An entry that had failed succeeded, or its recorded changes could not be applied."""


class Overruled(BaseException):
    """An entry made other changes than the recorded ones."""


def redo(
    runner: Runner, message: Redo, author: str, run: Callable[[], Outcome]
) -> tuple[Outcome, bool]:
    """The new outcome, and whether it is the recorded one."""
    recorded = message.recorded

    def veto(txn: Transaction, changes: list[FieldChange]) -> None:
        if recorded.failure:
            raise Differs
        sealed = txn.moves is not None and not isinstance(message.entry, Reveal)
        if not (sealed or to_json(changes) == to_json(recorded.effects.changes)):
            raise Overruled

    outcome = None
    if message.run:
        runner.veto = veto
        try:
            outcome = run()
        finally:
            runner.veto = None
        if outcome.failure is None:
            return outcome, recorded.failure is None
        if recorded.failure is not None:
            return outcome, outcome.failure.kind == recorded.failure.kind
    imposed = runner.attempt(
        Rights(author, trusted=True),
        lambda txn: _impose(txn, recorded.effects),
        lambda error: hook_failure(error, "applying the recorded changes"),
        None,
    )
    if imposed.failure is not None:
        imposed.failure.kind = Differs.__name__
        imposed.failure.stopped = True
    elif outcome is not None and outcome.failure and outcome.failure.kind != Overruled.__name__:
        imposed.failure = outcome.failure  # so that the user can be told why
    return imposed, False


def _impose(txn: Transaction, effects: ChangeSet) -> None:
    store = txn.store
    for number, kind in effects.created.items():
        record = blank(entity_class(store.catalog.resolve, kind))
        txn.create(record, number)
        record.hash = number
        if store.world is None and isinstance(record.entity, World):
            store.world = record.entity
    for change in effects.changes:
        record = store.records[change.entity]
        before = store.encoder().encode(record.values[change.field]) if change.edits else None
        value = store.decode(change.applied_to(before), for_fields=True)
        schema_of(type(record.entity)).fields[change.field].write(txn, record, value)
