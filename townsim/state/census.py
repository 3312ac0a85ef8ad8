"""Keeps track of the entities that some roots lead to, at the cost of what has changed.

Each member knows which members hold it. When a link is removed, a search goes back along these
from its target: if it meets no root, all that it has met have left.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from townsim.state.records import EntityBase, Record, record_of

if TYPE_CHECKING:
    from townsim.state.store import EntityDigest, Store


class Census:
    """The entities that fields, or only public ones, lead to. They are known by number alone."""

    def __init__(self, store: Store, *, public: bool = False) -> None:
        self.store = store
        self.members: dict[int, EntityDigest] = {}
        """Each member's digest and links, as of the latest `update`."""
        self.stale: set[int] = set()
        """The members that have changed since then."""
        self.by_class: dict[type, set[int]] = {}
        self.total = 0
        """The sum of the members' digests."""
        self._public = public
        self._holders: dict[int, dict[int, int]] = {}
        """For each member, those that hold it, and in how many of their fields."""
        self._roots: set[int] = set()
        self._watchers: list[set[int]] = []
        self._is_whole = True
        store.censuses.append(self)

    def watch(self) -> set[int]:
        """A set that is given each entity that joins, changes or leaves. Its reader empties it."""
        self._watchers.append(set(self.members))
        return self._watchers[-1]

    def records(self, numbers: Iterable[int] | None = None) -> list[Record]:
        """These members, or all of them, oldest first."""
        records = self.store.records
        return [records[x] for x in sorted(self.members if numbers is None else numbers)]

    def update(self, roots: Iterable[EntityBase]) -> None:
        numbers = {record_of(root).number for root in roots}
        if self._is_whole and not self.stale and numbers == self._roots:
            return
        was_whole, self._is_whole = self._is_whole, False  # a time limit can strike anywhere
        if not (was_whole and self._catch_up(numbers)):
            self._tell(self.members)
            self.members, self.by_class, self._holders, self.total = {}, {}, {}, 0
            self._roots = set()
            self._catch_up(numbers)
        self._is_whole = True

    def _catch_up(self, roots: set[int]) -> bool:
        """False if it has given up, because counting afresh takes less."""
        members, records = self.members, self.store.records
        fresh, suspects = list(roots - self._roots), list(self._roots - roots)
        changed = [x for x in self.stale if x in members and x in records]
        self._roots = roots
        self._tell(changed)
        for number in changed:
            record, old = records[number], members[number]
            new = members[number] = self._summary(record)
            self.total += int.from_bytes(new.digest) - int.from_bytes(old.digest)
            if old.links != new.links:
                for name in old.links.keys() | new.links.keys():
                    before, now = old.links.get(name, ()), new.links.get(name, ())
                    if before != now:
                        then, at_present = set(before), set(now)
                        self._link(number, at_present - then, fresh)
                        self._unlink(number, then - at_present, suspects)
        self.stale.clear()
        self._admit(fresh)
        return self._sweep(suspects)

    def _summary(self, record: Record) -> EntityDigest:
        summary = self.store.summary(record)
        if not self._public:
            return summary
        private = record.private
        return summary._replace(links={k: v for k, v in summary.links.items() if k not in private})

    def _tell(self, numbers: Iterable[int]) -> None:
        for watcher in self._watchers:
            watcher.update(numbers)

    def _link(self, holder: int, targets: Iterable[int], fresh: list[int]) -> None:
        for target in targets:
            if (holders := self._holders.get(target)) is None:
                self._holders[target] = {holder: 1}
                fresh.append(target)
            else:
                holders[holder] = holders.get(holder, 0) + 1

    def _unlink(self, holder: int, targets: Iterable[int], suspects: list[int]) -> None:
        for target in targets:
            if (holders := self._holders.get(target)) is not None:
                if holders[holder] > 1:
                    holders[holder] -= 1
                else:
                    del holders[holder]
                    suspects.append(target)

    def _admit(self, fresh: list[int]) -> None:
        for number in fresh:  # which grows
            if number not in self.members:
                record = self.store.records[number]
                summary = self.members[number] = self._summary(record)
                self.total += int.from_bytes(summary.digest)
                self.by_class.setdefault(type(record.entity), set()).add(number)
                self._holders.setdefault(number, {})
                for targets in summary.links.values():
                    self._link(number, set(targets), fresh)
        self._tell(fresh)

    def _sweep(self, suspects: list[int]) -> bool:
        alive, steps_left = set(self._roots), 2 * len(self.members)
        while suspects:
            suspect = suspects.pop()
            if suspect in self.members and suspect not in alive:
                met = self._search_back(suspect, alive)
                if suspect not in alive:
                    self._drop(met, suspects)
                elif (steps_left := steps_left - len(met)) < 0:
                    return False
        return True

    def _search_back(self, suspect: int, alive: set[int]) -> list[int]:
        """Those met on the way back. If it reaches a root, that way is added to `alive`."""
        met, towards = [suspect], {suspect: 0}
        for number in met:
            holders = self._holders[number]
            is_held = self._is_held_by_root(number)
            for holder in () if is_held else holders:
                if is_held := holder in alive or self._is_held_by_root(holder):
                    break
                if holder not in towards:
                    towards[holder] = number
                    met.append(holder)
            if is_held:
                while number:
                    alive.add(number)
                    number = towards[number]
                break
        return met

    def _is_held_by_root(self, number: int) -> bool:
        return not self._holders[number].keys().isdisjoint(self._roots)

    def _drop(self, numbers: list[int], suspects: list[int]) -> None:
        self._tell(numbers)
        for number in numbers:
            del self._holders[number]
        for number in numbers:
            summary = self.members.pop(number)
            self.total -= int.from_bytes(summary.digest)
            for of_class in self.by_class.values():
                of_class.discard(number)
            for targets in summary.links.values():
                self._unlink(number, set(targets), suspects)
