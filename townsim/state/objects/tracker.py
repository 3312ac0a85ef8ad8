"""Finds what a transaction does to plain objects, by comparing those that its code has touched.

An object is compared with its saved state whenever the running code's rights change, and at the
end. A difference is then refused and undone, or logged in the transaction.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from townsim.errors import Refused
from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.objects import barriers
from townsim.state.objects.fields import check_untracked
from townsim.state.objects.heap import IN_FIELDS, NOTHING_SEEN, Heap, ObjectNode, Root, edges_of
from townsim.state.objects.reach import OVERHEAD, TOO_LARGE, Reach
from townsim.state.objects.reads import ReadLog
from townsim.state.objects.statics import statics_of
from townsim.state.objects.strategies import (
    ABSENT,
    CODE,
    Array,
    Frame,
    Pairs,
    Sequence,
    Step,
    address_of,
    is_value,
    layout_of,
    memory_of,
)
from townsim.state.objects.undo import Before, restore
from townsim.state.permissions.access import check_read
from townsim.state.permissions.rights import CELL_MODULE, authority

if TYPE_CHECKING:
    from townsim.state.transaction import Transaction

_SAVED_AT_ONCE = 1 << 16
"""Bytes. An injected array that is larger is first saved when it is first used."""
_FEW = 64


class Reached(NamedTuple):
    """What a transaction reached among plain objects, once it has ended."""

    own: list[tuple[ObjectNode, str]]
    """The session's own objects as they were, each with the variable that led to it."""
    others: list[tuple[Any, Root | None, bool]]
    """The rest, each with its root and whether it was a large container that had been opened."""
    names: dict[str, None]
    changed: set[str]
    """The injected names whose objects it changed."""
    unprotected: dict[str, str]


NOTHING_REACHED = Reached([], [], {}, set(), {})


class Tracker:
    """The plain objects that the open transaction has touched, and what it has done to them."""

    txn: Transaction
    as_action: Callable[[Any, str, Any], Any]

    def __init__(self, room: int) -> None:
        self.heap = Heap()
        self.heap.set_barriers(True)
        self.limit = room
        self._is_open = self.is_used = False
        """Whether the open transaction has touched any object."""
        self.has_tracked = False
        """Whether the heap has ever held an object. Until then, there are no barriers to switch."""
        self._reset()

    def _reset(self) -> None:
        self.watched: list[ObjectNode] = []
        self.steps: list[tuple[ObjectNode, Step]] = []
        self.late: list[tuple[ObjectNode, Before, list[Step]]] = []
        """The changes that were made outside any transaction, and found in this one."""
        self.fresh: list[ObjectNode] = []
        self.new_roots: list[Root] = []
        self.presets: dict[int, int] = {}
        """The numbers that some new objects must get, by address."""
        self.reads = ReadLog(self.heap)
        self.reach = Reach(self)
        self.opened: list[ObjectNode] = []
        self._shut: dict[ObjectNode, None] | None = {}
        """The large containers that code has been given. None once each is opened as it is."""
        self.changed_roots: list[Root] = []
        self._changed: set[str] = set()
        self._classes: set[type] = set()
        self._caches: set[int] = set()
        """The addresses of the cached values that code has been given."""
        self._filled: list[tuple[ObjectNode, Before]] = []
        """The objects in which the latest `settle` found only a cache changed."""
        self._has_undone = False
        """Whether the latest `settle` undid a change that was not allowed."""
        self._prune_at = _FEW

    def begin(self, txn: Transaction) -> None:
        self.txn, self._is_open = txn, True
        if self.heap.nodes:
            barriers.report_to(self)

    def enter(self) -> None:
        """The kernel is about to run code, perhaps of a transaction that has been waiting."""
        self.heap.set_barriers(True)
        barriers.report_to(self if self._is_open else None)

    def leave(self) -> None:
        """An inline kernel gives the host its classes and containers back as they were."""
        barriers.report_to(None)
        self.heap.set_barriers(False)

    def committed(self) -> None:
        """The transaction goes on, and its code still holds what it has touched."""
        self._changed.update(root.name for root in self.changed_roots if root.name)
        self.steps, self.new_roots, self.changed_roots = [], [], []
        self.reads.noted.clear()

    def end(self, *, for_now: bool = False) -> Reached:
        """Forget the transaction, once it has committed or rolled back."""
        barriers.report_to(None)
        self._is_open = False
        if not self.is_used:
            return NOTHING_REACHED
        held = [(x.obj, x.root, x.large and x.content is not None) for x in self.watched if for_now]
        reached = Reached(
            self.reach.own, held, self.reach.names, self._changed, self.reach.unprotected
        )
        self.is_used = False
        for node, before, _ in reversed(self.late):  # to be found again
            node.attributes, node.content, node.followers = before.attributes, before.content, None
        for node in self.watched:
            node.watched, node.seen = False, NOTHING_SEEN
        for node in self.fresh:
            if node.born is None and node.root is not None:
                self.heap.remove(node)
        for node in self.opened:
            self.heap.set_large(node, node.large)
        self._reset()
        return reached

    def resume(self, txn: Transaction, reached: Reached) -> None:
        """After a call out, code can go on with any object that it had, whatever its names are."""
        self.begin(txn)
        for obj, root, was_open in reached.others:
            if (node := self.heap.node_of(obj)) is None:
                self.reach.save([obj], root)
            elif was_open and node.large:
                self.open(node)
            elif not (node.watched or node.large):
                self.touch(node)
        for node, variable in reached.own:
            self.reach.save([node.obj], None, variable=variable)

    @contextmanager
    def without_barriers(self) -> Iterator[None]:
        """For pickling, which must find each container to be of its own type."""
        was_on = self.heap.has_barriers
        self.heap.set_barriers(False)
        try:
            with self.paused():
                yield
        finally:
            self.heap.set_barriers(was_on)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Our own work can run an object's `__hash__`, which is no use of it."""
        was_on = barriers.is_reporting()
        barriers.report_to(None)
        try:
            yield
        finally:
            barriers.report_to(self if was_on else None)

    # What the barriers report.

    def reading(self, node: ObjectNode, name: str) -> bool:
        """An attribute is about to be read. True if it is a method that runs as an action."""
        if name == "__class__" or not (node.watched or self.touch(node)):
            return False
        root, state = node.root, node.attributes
        is_private = root.box is not None and root.box.node.private
        if is_private:
            check_read(root.box.node.record, root.box.node.field, True)
        if root.actions and node is root.node and name in root.actions:
            return True  # even if the instance has its own, as a Mesa model has `step`
        attributes: Any = node.layout.attributes
        if name in state:
            if name in attributes.unrecorded:
                self._reach_cache(node, name)
            elif self.txn.recording:
                self.reads.attribute(node, name, state[name])
        elif name == "__dict__":
            self.heap.note_dict(node)
            if self.txn.recording:
                self.reads.attributes(node)
        elif name in attributes.class_data and root.is_protected:
            self.reach.protect(getattr(type(node.obj), name, None), root)
        if not is_private:
            node.seen.add(name)
        return False

    def writing(self, node: ObjectNode, name: str) -> None:
        if node.watched or self.touch(node):
            root = node.root
            # In a field, any other write is undone with a note. These two are not compared.
            attributes: Any = node.layout.attributes
            is_refused = root.box is None or name in attributes.caches or name == "__class__"
            is_refused = is_refused and name not in attributes.bookkeeping
            if root.is_protected and is_refused and not self._may_change(root):
                raise self._refusal(root, f"set {type(node.obj).__name__}.{name} directly")
            if name not in (root.actions or ()):
                node.seen.add(name)

    def changing_class(self, node: ObjectNode, cls: Any) -> None:
        if isinstance(cls, type) and layout_of(cls).has_barrier:
            self.heap.add_barrier(cls)
        self.txn.undo.append((object.__setattr__, node.obj, "__class__", type(node.obj)))
        self.heap.changed(node)
        self.txn.warn(f"An object in {node.root.label} changed its class, which is not recorded.")

    def reading_item(self, node: ObjectNode, key: Any, value: Any) -> None:
        """A large container gives out a value. With ABSENT as the key, all of it counts as read."""
        if self.is_exempt(node):
            return
        self.is_used = True
        if self.txn.recording:
            self.reads.item(node, key)
        if type(value) not in SCALAR_TYPES:
            if (child := self.heap.nodes.get(address_of(value))) is None:
                self.reach.save([value], node.root)
            else:
                self.hand_out(child)

    def log(self, node: ObjectNode, step: Step) -> None:
        """A large container is about to take a step."""
        if node.watched or self.touch(node, whole=False):
            base = node.obj.__class__
            if step[3] is ABSENT and node.order is None and issubclass(base, dict):
                node.order = list(base.__iter__(node.obj))
            if node.log is None:
                node.log = []
            node.log.append((step, base.__len__(node.obj)))

    def open(self, node: ObjectNode) -> None:
        """Save a large container whole, and take its barrier away for this transaction."""
        if node.content is None and (node.watched or self.touch(node, whole=False)):
            self.opened.append(node)
            node.content = node.layout.content.take(node.obj)  # type: ignore[union-attr]
            barriers.remove_barrier(node.obj)
            self._follow([node])
            if self.txn.recording:
                self.reads.whole(node)

    def open_from_now_on(self) -> None:
        """Code is about to run that would go past the barriers of large containers."""
        self.is_used = True
        shut, self._shut = self._shut, None
        for node in shut or ():
            self._hand_out_large(node)

    def _hand_out_large(self, node: ObjectNode) -> None:
        if self._shut is not None:
            self._shut[node] = None
        elif node.large:
            self.open(node)

    # Watching what code has touched.

    def is_exempt(self, node: ObjectNode) -> bool:
        """A sealed cell is always undone, so what its session was given counts as its own."""
        return self.txn.is_sealed and node.root is not None and bool(node.root.session)

    def hand_out(self, node: ObjectNode) -> None:
        """Code is being given this object."""
        if node.large:
            self.is_used = True
            return self._hand_out_large(node)
        is_watched = node.watched or self.touch(node)
        if is_watched and self.txn.recording and not node.layout.has_barrier:
            self.reads.whole(node)

    def touch(self, node: ObjectNode, *, whole: bool = True) -> bool:
        """Watch an object, and all that code can reach from it without meeting a barrier."""
        if self.is_exempt(node):
            return False
        self.is_used = True
        self._watch(node)
        if whole:
            self._follow([node])
        return True

    def _watch(self, node: ObjectNode) -> None:
        self.watched.append(node)
        node.watched, node.seen = True, set()
        content = node.layout.content
        if content is not None and node.content is None and not node.large:
            if content.size(node.obj) > self.limit:
                self.reach.unprotect(node.root, TOO_LARGE)
            else:
                node.content = content.take(node.obj)
        elif node.differs():
            with self.paused():
                before = Before.of(node)
                self.late.append((node, before, steps := self._advance(node)))
            is_expected = self.txn.store.in_host and self.txn.store.world is None
            if steps and not (is_expected or node.root.session or type(content) is Array):
                self.txn.warn(
                    f"{node.root.label} was changed outside any cell. That cannot be rolled back "
                    "or replayed, and is recorded only with the next change to it."
                )

    def _follow(self, pending: list[ObjectNode]) -> None:
        while pending:
            node = pending.pop()
            if node.followers is None:
                node.followers = self._followers(node)
            tracked, others = node.followers
            for child in tracked:
                if child.large:
                    self._hand_out_large(child)
                elif not child.watched:
                    self._watch(child)
                    pending.append(child)
            if others:
                if isinstance(node.layout.content, Array | Frame):
                    self.reach.inside.update(map(address_of, others))
                self.reach.save(others, node.root)
            kind: Any = type(node.obj)
            if node.attributes is not None and kind not in self._classes:
                self._classes.add(kind)
                if kind.__module__ == CELL_MODULE or statics_of(kind) is not None:
                    self.reach.statics(kind)

    def _followers(self, node: ObjectNode) -> tuple[list[ObjectNode], list[Any]]:
        tracked: list[ObjectNode] = []
        others: list[Any] = []
        for _, value in node.edges():
            if type(value) not in SCALAR_TYPES:
                if (child := self.heap.nodes.get(address_of(value))) is None:
                    others.extend(() if is_value(value) else [value])
                elif not child.layout.has_barrier:
                    tracked.append(child)
        if (content := node.layout.content) is not None:
            others.extend(x for x in content.referents(node.obj) if not is_value(x))
        if type(content) is Array:
            tracked.extend(self.heap.views[address_of(memory_of(node.obj))])
        return tracked, others

    def _reach_cache(self, node: ObjectNode, name: str) -> None:
        value = node.attributes[name]
        self._caches.add(address_of(value))
        if not self.reach.save([value], None, opening=False):
            # It would go past a barrier, and computing it again costs less than opening that.
            with suppress(AttributeError):
                object.__delattr__(node.obj, name)
        elif node.root.is_protected and name[0] != "_":
            self.reach.protect(value, node.root)

    # Adding objects to the heap.

    def adopt(self, values: Iterable[Any], root: Root, *, held: bool) -> list[Any] | None:
        """Track the new objects that these lead to, and give those that can only be rolled back.

        With `held`, running code may still have them. None means that they are too many.
        """
        self.is_used = self.has_tracked = True
        pending, others, first = list(values), [], len(self.fresh)
        room, nodes = self.limit, self.heap.nodes
        while pending:
            obj = pending.pop()
            if type(obj) in SCALAR_TYPES or address_of(obj) in nodes or is_value(obj):
                continue
            layout = layout_of(type(obj))
            size = layout.content.size(obj) if layout.content else 0
            is_bulky = type(layout.content) is Array and size > _SAVED_AT_ONCE
            room -= OVERHEAD + (0 if is_bulky else size)
            if room < 0:
                while len(self.fresh) > first:
                    self.heap.remove(self.fresh.pop())
                return None
            node = ObjectNode(obj, layout, root)
            try:
                if is_bulky:
                    node.attributes = layout.attributes and layout.attributes.take(obj)
                elif layout.tracked:
                    node.save()
            except Exception:
                layout = CODE
            if not layout.tracked:
                others.append(obj)
                continue
            self.fresh.append(node)
            self.heap.add(node)
            pending.extend(value for _, value in node.edges())
        if held:
            for node in self.fresh[first:]:
                if not node.watched:
                    self.touch(node)
        return others

    def add_root(self, root: Root) -> list[Any] | None:
        """Returns what `adopt` does. The root takes effect when the transaction commits."""
        with self.paused():
            others = self.adopt([root.value], root, held=False)
        barriers.report_to(self)
        root.node = self.heap.node_of(root.value)
        self.txn.undo.append((self.new_roots.__delitem__, slice(len(self.new_roots), None)))
        self.new_roots.append(root)
        return others

    def number(self, node: ObjectNode) -> None:
        if not node.number:
            heap = self.heap
            self.txn.undo.append((self._unnumber, node, heap.next_number))
            node.number = self.presets.get(address_of(node.obj)) or heap.next_number
            heap.next_number = min(heap.next_number, node.number - 1)

    def _unnumber(self, node: ObjectNode, next_number: int) -> None:
        node.number, self.heap.next_number = 0, next_number

    # Comparing, and undoing.

    def settle(self, trusted: bool | None = None) -> None:
        """Log what has changed, or refuse it. `trusted` is by default that of the running code."""
        if not self.watched:
            return
        if self.txn.read_only:
            return self.discard()
        changed = [node for node in self.watched if node.differs()]
        if changed:
            self._filled, self._has_undone = [], False
            with self.paused():
                refusals = [self._accept(node, trusted) for node in changed]
            # A cache may have been filled from what is now undone.
            for node, before in self._filled if self._has_undone or any(refusals) else ():
                self._restore(node, before)
            for refusal in filter(None, refusals):
                raise refusal
        if len(self.watched) > self._prune_at:
            self._prune()

    def _may_change(self, root: Root | None, trusted: bool | None = None) -> bool:
        if root is None:
            return True
        if root.read_only:
            return self.txn.is_trusted
        is_closed = root.is_protected or (self.txn.is_sealed and not root.session)
        return not is_closed or (authority(self.txn).trusted if trusted is None else trusted)

    def _refusal(self, root: Root, what: str = "") -> Refused:
        if root.read_only:
            detail = f" You cannot {what}." if what else ""
            return Refused(f"{root.name} is read-only. Change a copy of it.{detail}")
        if root is IN_FIELDS:
            return Refused("you cannot change a class that the world's objects belong to.")
        if root.box is not None:
            return Refused(f"you cannot {what}. {root.label} changes only through actions.")
        if root.actions is None:
            return Refused("while moves are sealed, shared objects change only through actions.")
        return Refused(
            f"you cannot {what or f'change {root.name} directly'}. {root.name} changes only "
            f"through its methods: {', '.join(sorted(root.actions))}."
        )

    def _accept(self, node: ObjectNode, trusted: bool | None) -> Refused | None:
        txn, root, mark = self.txn, node.root, len(self.txn.undo)
        txn.undo.append((self._restore, node, before := Before.of(node), len(self.steps)))
        is_allowed = self._may_change(root, trusted)
        try:
            steps = self._advance(node, adopting=is_allowed)
        except Refused as refusal:
            txn.undo_to(mark)
            return refusal
        if not steps or root is None:
            if not steps or address_of(node.obj) in self._caches:
                self._filled.append((node, before))
            return None
        if not is_allowed:
            txn.undo_to(mark)
            self._has_undone = True
            if root.box is None:
                return self._refusal(root)
            txn.note_change_in_vain(root.label)
            return None
        txn.undo.append((self.changed_roots.__delitem__, slice(len(self.changed_roots), None)))
        self.changed_roots.append(root)
        if self.heap.nodes.get(address_of(node.obj)) is node:
            self.steps.extend((node, step) for step in steps)
            if root.box is not None or node.twins:
                txn.aliases.written(node)
        elif root.node and self.reach.is_hidden_state(node):
            txn.warn(
                f"A {type(node.obj).__name__} in {root.label} changed, and that is not recorded: "
                "it is inside an array, a DataFrame, a closure or the like."
            )
        return None

    def _advance(self, node: ObjectNode, *, adopting: bool = True) -> list[Step]:
        """Save an object anew, track what has come into it, and give the steps between."""
        steps = [step for step, _ in node.log or ()]
        node.log = node.order = node.followers = None
        for part, strategy in zip(("attributes", "content"), node.layout, strict=False):
            old = getattr(node, part)
            if old is not None:
                assert not isinstance(strategy, bool) and strategy is not None
                try:
                    if strategy.differs(node.obj, old):
                        setattr(node, part, new := strategy.take(node.obj))
                        steps += strategy.steps(old, new)
                except Exception:
                    self.reach.unprotect(
                        node.root, f"a {type(node.obj).__name__} can no longer be read"
                    )
        if adopting:
            values = [value for step in steps for _, value in edges_of(step)[1]]
            if self.heap.nodes.get(address_of(node.obj)) is not node:
                self.reach.save(values, node.root)
            else:
                others = self.adopt(values, node.root, held=True)
                check_untracked(node.root, others, self.txn)
                self.reach.save(others or (), node.root)
        return steps

    def _restore(self, node: ObjectNode, before: Before, steps: int | None = None) -> None:
        if steps is not None:
            del self.steps[steps:]
        try:
            with self.paused():
                restore(node, before)
        except Exception:
            self.reach.unprotect(
                node.root, f"a {type(node.obj).__name__} in it could not be put back"
            )

    def discard(self) -> None:
        """Undo whatever has changed since the objects were last compared."""
        for node in reversed(self.watched):
            if node.differs():
                self._restore(node, Before.of(node))
            if node.watched:
                node.seen = set()

    def _prune(self) -> None:
        """Stop watching what no variable holds, or each action would compare all earlier work."""
        held = [node for node in self.watched if not node.watched or _may_be_held(node)]
        kept = dict.fromkeys(held)
        for node in held:
            if node.watched and node.content is not None and node.followers is None:
                node.followers = self._followers(node)
            for child in node.followers[0] if node.followers else ():
                if child.watched and child not in kept:
                    kept[child] = None
                    held.append(child)
        for node in self.watched:
            if node not in kept:
                node.watched, node.seen = False, NOTHING_SEEN
        self.watched = [node for node in self.watched if node in kept]
        self._prune_at = len(self.watched) + _FEW


def _may_be_held(node: ObjectNode) -> bool:
    if node.layout.has_barrier:
        return "__dict__" in node.seen
    if node.large:
        return node.content is not None
    if not isinstance(node.layout.content, Sequence | Pairs):
        return True
    # Each holder refers to it, and so does the holder's saved state. So do its node and this call.
    known = sum(0 if type(x) is Root else 1 if x.large else 2 for x in node.parents) + 2
    return sys.getrefcount(node.obj) > known
