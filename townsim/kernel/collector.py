"""Frees the entities that nothing leads to, and the sessions of such characters.

A variable, a closure or the user's own program may hold an entity that the world has dropped. So
the kernel lets go of each candidate, has Python collect its garbage, and takes back what is left.
"""

import gc
import weakref
from collections import defaultdict
from contextlib import ExitStack
from typing import NamedTuple

from townsim.kernel.serialization.transfer import Transfer
from townsim.kernel.sessions import SessionState
from townsim.state.objects.heap import ObjectNode, Root
from townsim.state.objects.statics import statics_of, with_statics
from townsim.state.objects.strategies import address_of, walk
from townsim.state.permissions.rights import claim, unheld
from townsim.state.records import EntityBase, Record, record_of

AT_LEAST = 500
"""New entities between two collections, or a quarter of those that the last one left."""


class Belongings(NamedTuple):
    """What lives as long as an entity does. Only the entity holds it during a collection."""

    linked: list[EntityBase]
    """The entities in its fields, some of which may be there by number alone."""
    objects: dict[Root, list[ObjectNode]]
    sessions: list[SessionState]


class Collector:
    """The garbage collector of one kernel's entities."""

    def __init__(self, transfer: Transfer) -> None:
        self.transfer = transfer
        self.store, self.sessions = transfer.store, transfer.sessions
        self._left = 0

    def collect(self, pinned: list[int]) -> list[str]:
        """Collect, if enough entities are new. Returns the names of the sessions that went."""
        store, sessions = self.store, self.sessions
        self._left = min(self._left, len(store.records))
        is_due = len(store.records) - self._left >= max(AT_LEAST, self._left // 4)
        if not is_due or any(session.moves for session in sessions.all.values()):
            return []
        names = list(sessions.all)
        for cached in (statics_of, with_statics):
            cached.cache_clear()  # it holds the functions of cells, and so their sessions
        with store.objects.without_barriers(), ExitStack() as unclaimed:
            candidates = self._let_go(pinned, unclaimed)
            try:
                if candidates:
                    gc.collect()
            finally:
                unclaimed.close()
                for record in self._survivors(candidates):
                    self._take_back(record)
        store.records = dict(sorted(store.records.items()))
        sessions.all = {name: sessions.all[name] for name in names if name in sessions.all}
        self._left = len(store.records)
        return sessions.forget_freed(store.records)

    def _let_go(self, pinned: list[int], unclaimed: ExitStack) -> list[weakref.ref[EntityBase]]:
        store, sessions, heap = self.store, self.sessions, self.store.objects.heap
        roots = [store.world, *sessions.shared_entities()]
        roots.extend(store.entity(number) for number in pinned if number in store.records)
        alive = set(store.reachable(root for root in roots if root is not None))
        found = {
            record: Belongings([store.entity(n) for n in self._links(record)], {}, [])
            for record in store.records.values()
            if record not in alive
        }
        given = {session for session, _ in heap.named} | sessions.skill_registry.offers.keys()
        for session in sessions.all.values():
            me = session.rights.me if session.plays and session.name not in given else None
            if me is not None and record_of(me) in found:
                found[record_of(me)].sessions.append(session)
        for record, objects in self._objects_of(found).items():
            found[record].objects.update(objects)
        for record, belongings in found.items():
            record.belongings = belongings
            del store.records[record.number]
            store.note_unsaved(record.number)
            for root, nodes in belongings.objects.items():
                heap.set_aside(root, nodes)
            for session in belongings.sessions:
                del sessions.all[session.name]
                unclaimed.callback(unheld(session.builtins))
        return [weakref.ref(record.entity) for record in found]

    def _links(self, record: Record) -> list[int]:
        return [n for numbers in self.store.summary(record).links.values() for n in numbers]

    def _objects_of(
        self, records: dict[Record, Belongings]
    ) -> dict[Record, dict[Root, list[ObjectNode]]]:
        """The tracked objects that these alone hold. Any other keeps its entity alive."""
        heap = self.store.objects.heap
        owners = ((root, root.box and root.box.node.record) for root in heap.in_fields)
        roots = [(root, owner) for root, owner in owners if owner is not None and owner in records]
        if not roots:
            return {}
        leaving = {x for belongings in records.values() for x in belongings.sessions}
        scopes = (x.variables() for x in self.sessions.all.values() if x not in leaving)
        in_variables = walk([*scopes, self.transfer.kept])
        found: dict[Record, dict[Root, list[ObjectNode]]] = defaultdict(dict)
        for root, owner in roots:
            nodes = heap.beneath(filter(None, [root.node]))
            if all(
                address_of(node.obj) not in in_variables
                and all(parent is root or parent in nodes for parent in node.parents)
                and all(child in nodes for _, child in heap.children(node))
                for node in nodes
            ):
                found[owner][root] = list(nodes)
        return found

    def _survivors(self, candidates: list[weakref.ref[EntityBase]]) -> list[Record]:
        held = [record_of(x) for candidate in candidates if (x := candidate()) is not None]
        if len(held) < len(candidates):
            # A finalizer can bring an entity back after its weak references have been cleared.
            records = (x for x in gc.get_objects() if type(x) is Record and x.belongings)
            held.extend(record for record in records if record.store is self.store)
        return list(dict.fromkeys(held))

    def _take_back(self, record: Record) -> None:
        belongings, record.belongings = record.belongings, None
        self.store.records[record.number] = record
        for root, nodes in belongings.objects.items():
            self.store.objects.heap.take_back(root, nodes)
        for session in belongings.sessions:
            self.sessions.all[session.name] = session
            claim(session.builtins, session.rights)
