"""Rolls back a cell's session. Its transaction rolls back the world."""

from typing import Any

from townsim.errors import Refused
from townsim.kernel.sessions import SessionState, SessionTable
from townsim.state.objects.strategies import walk
from townsim.state.objects.tracker import Reached
from townsim.state.objects.undo import Before, restore
from townsim.state.records import EntityBase, is_entity
from townsim.state.transaction import Transaction


class SessionSavepoint:
    """A session as it was when a segment of a cell began."""

    def __init__(self, session: SessionState) -> None:
        self.session = session
        self.variables = session.namespace.copy()
        self._rest = session.count, session.skills, session.descriptions

    def roll_back(self, reached: Reached, *, stopped: bool) -> None:
        """After an ordinary error the session's own variables and objects stay as they are.

        A stopped segment loses them too, since a restored kernel will not run it again.
        """
        for node, _ in reversed(reached.own):
            if stopped or node.root is not None:
                restore(node, Before.of(node))
        if stopped:
            session = self.session
            session.namespace.clear()
            session.namespace.update(self.variables)
            session.count, session.skills, session.descriptions = self._rest


def changed_names(reached: Reached) -> set[str]:
    """The names and variables whose objects a segment has left changed."""
    return {*reached.changed, *(name for node, name in reached.own if node.differs())}


def check_read_only_entities(sessions: SessionTable, txn: Transaction) -> None:
    """Refuse a change to an entity that a read-only name leads to."""
    if sessions.fixed is None:
        sessions.fixed = {}
        for home, name in sorted(sessions.read_only):
            root = txn.store.objects.heap.named.get((home, name))
            with txn.store.objects.paused():
                parts = walk([root and root.value]).values()
            records = txn.store.reachable(filter(is_entity, parts))
            sessions.fixed.update((record.entity, name) for record in records)
        for record, _ in txn.touched:  # that walk made digests, which would outlast a rollback
            txn.store.note_change(record)
    txn.settle()
    boxes = filter(None, (root.box for root in txn.store.objects.changed_roots))
    changed: list[Any] = [*(record for record, _ in txn.touched), *(x.node.record for x in boxes)]
    for record in changed:
        entity: EntityBase = record.entity
        if entity in sessions.fixed:
            raise Refused(f"{sessions.fixed[entity]} is read-only.")
