"""The plain objects that a runtime tracks: their numbers, and which leads to which.

Each object has one *home*, an object or a root that holds it. The homes form a tree, which gives
every object its path and its rights, and tells when nothing leads to it any more.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from townsim.state.codec.digests import Chunks, TextDigests
from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.containers.places import note_change_in, path_to
from townsim.state.objects import barriers
from townsim.state.objects.strategies import (
    ABSENT,
    Array,
    Frame,
    Layout,
    Step,
    address_of,
    memory_of,
)
from townsim.state.records import Box, Writer

LARGE = 512
"""A container gets a barrier once saving it would cost more than this many items do."""
_ITEMS_PER_OBJECT = 16

NOTHING_SEEN: Any = frozenset()


@dataclass(eq=False, slots=True)
class Root:
    """A plain object that a name or an entity's field holds, and the rights that go with it."""

    value: Any
    name: str = ""
    session: str = ""
    """The session that was given the name. Empty for a shared name and for a field."""
    box: Box | None = None
    """Where it sits in a field."""
    read_only: bool = False
    actions: frozenset[str] | None = None
    """The methods through which alone sessions may change it."""
    laws: tuple[Callable[[Any], object], ...] = ()
    node: ObjectNode | None = None
    """None if its changes cannot be recorded."""
    was_used: bool = False
    """Whether code has ever been given it from its field."""
    number = 0

    @property
    def label(self) -> str:
        """The name, or the field as `Class.field`."""
        if self.box is None:
            return self.name
        assert self.box.node.record is not None
        return f"{self.box.node.record.kind}.{self.box.node.field}"

    @property
    def is_protected(self) -> bool:
        return self.read_only or self.actions is not None or self.box is not None


IN_FIELDS = Root(None, actions=frozenset())
"""The rights of a class whose instances are in fields. No one field's root would outlast all."""


class ObjectNode:
    """An object, its state when it was last looked at, and its place among the others."""

    __slots__ = (
        *("attributes", "born", "content", "digest", "followers", "home", "key", "large"),
        *("latest", "layout", "log", "number", "obj", "order", "parents", "root", "seen", "twins"),
        *("chunks", "texts", "watched", "writers"),
    )

    def __init__(self, obj: Any, layout: Layout, root: Root | None) -> None:
        self.obj = obj
        self.layout = layout
        self.root: Any = root
        self.attributes: Any = None
        self.content: Any = None
        """None for a large container, which has a `log` instead, and for an array not yet used."""
        self.number = 0
        """Negative, to tell it from an entity's."""
        self.home: ObjectNode | Root | None = None
        self.key: Any = None
        """The attribute, as a 1-tuple, or the key or index at which its home last had it."""
        self.parents: list[Any] = []
        """Whatever holds it, once for each reference."""
        self.born: Writer | None = None
        """The write that brought it into the world. None until that commits."""
        self.writers: dict[str, Writer] | None = None
        self.latest: dict[str, tuple[str, Writer]] | None = None
        """Each author's latest write to it, with the field."""
        self.digest: tuple[str, tuple[int, ...]] | None = None
        """Its hash and the entities in it, each with those of all that it is the home of."""
        self.chunks: Chunks | None = None
        self.texts: TextDigests | None = None
        self.large = False
        self.log: list[tuple[Step, int]] | None = None
        """A large container's latest steps, each with its length before."""
        self.order: list[Any] | None = None
        """A large dict's keys before the first removal in its log."""
        self.followers: tuple[list[ObjectNode], list[Any]] | None = None
        """What is saved along with it: tracked objects that have no barrier, and untracked ones."""
        self.watched = False
        self.seen: Any = NOTHING_SEEN
        """The attributes whose use the tracker has already heard of."""
        self.twins: list[Any] | None = None

    def save(self) -> None:
        attributes, content = self.layout[:2]
        self.attributes = attributes and attributes.take(self.obj)
        self.content = content and content.take(self.obj)

    def differs(self) -> bool:
        try:
            layout: Any = self.layout
            return (
                (self.attributes is not None and layout[0].differs(self.obj, self.attributes))
                or (self.content is not None and layout[1].differs(self.obj, self.content))
                or self.log is not None
            )
        except Exception:  # what can no longer be read, such as a closed buffer, has changed
            return True

    def edges(self) -> Iterator[tuple[Any, Any]]:
        """Each value that it holds, with its key."""
        attributes, content = self.layout[:2]
        if attributes is not None:
            yield from (((name,), value) for name, value in attributes.edges(self.attributes))
        if content is not None:
            yield from content.edges(content.take(self.obj) if self.large else self.content)


def edges_of(step: Step) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """The values that a step takes out, and those that it puts in, each with its key."""
    kind, key, old, new = step
    if kind == "splice":
        return old, list(enumerate(new, key))
    if kind == "attribute":
        return [old], [((key,), new)]
    if kind == "state":
        return [], []
    removed = [old, key] if new is ABSENT else [old]
    return removed, [(key, new), (ABSENT, key)] if old is ABSENT else [(key, new)]


def _dict_address(node: ObjectNode) -> int | None:
    has_dict = node.layout.attributes is not None and node.layout.attributes.has_dict
    return address_of(object.__getattribute__(node.obj, "__dict__")) if has_dict else None


def _note_in_chunks(holder: Any, node: ObjectNode) -> None:
    if type(holder) is ObjectNode and holder.chunks is not None:
        holder.chunks.note_object(node.number)


class Heap:
    """The tracked objects of one runtime."""

    def __init__(self) -> None:
        self.nodes: dict[int, ObjectNode] = {}
        """By address."""
        self.numbered: dict[int, ObjectNode] = {}
        self.next_number = -1
        self.named: dict[tuple[str, str], Root] = {}
        """By session and name."""
        self.in_fields: dict[Root, None] = {}
        self.untracked: dict[int, Root] = {}
        """The named roots that have no node, by the address of their value."""
        self.views: dict[int, list[ObjectNode]] = {}
        """The arrays that use each array's memory, by its address."""
        self.frames: dict[ObjectNode, None] = {}
        self.attribute_dicts: dict[int, ObjectNode] = {}
        """The objects whose `__dict__` code may hold, by the address of that dict."""
        self.class_roots: dict[type, Root | None] = {}
        """The classes of tracked instances, each with a protected root that has led to one."""
        self._classes: dict[type, barriers.ClassBarrier] = {}
        self._large: dict[ObjectNode, None] = {}
        self._has_barriers = False

    def node_of(self, value: Any) -> ObjectNode | None:
        return None if type(value) in SCALAR_TYPES else self.nodes.get(address_of(value))

    def children(self, node: ObjectNode) -> Iterator[tuple[Any, ObjectNode]]:
        find = self.nodes.get
        for key, value in node.edges():
            if type(value) not in SCALAR_TYPES and (child := find(address_of(value))):
                yield key, child

    def set_barriers(self, on: bool) -> None:
        """They are off whenever objects are pickled, or are in the hands of the host."""
        if on != self._has_barriers:
            self._has_barriers = on
            for barrier in self._classes.values():
                barrier.install() if on else barrier.remove()
            for node in self._large:
                is_shut = on and node.content is None
                (barriers.add_barrier if is_shut else barriers.remove_barrier)(node.obj)

    @property
    def has_barriers(self) -> bool:
        return self._has_barriers

    def add(self, node: ObjectNode) -> None:
        self.nodes[address_of(node.obj)] = node
        if node.attributes is not None and not node.layout.has_barrier:
            self.note_dict(node)
        if node.layout.has_barrier:
            self.add_barrier(type(node.obj))
            if node.root is not None and node.root.is_protected:
                self.class_roots[type(node.obj)] = IN_FIELDS if node.root.box else node.root
        elif type(node.layout.content) is Frame:
            self.frames[node] = None
        elif type(node.layout.content) is Array:
            self.views.setdefault(address_of(memory_of(node.obj)), []).append(node)

    def note_dict(self, node: ObjectNode) -> None:
        """Code can get the object's `__dict__`, and could write to it in a later transaction."""
        if (address := _dict_address(node)) is not None:
            self.attribute_dicts[address] = node

    def owner_of(self, address: int) -> ObjectNode | None:
        """The tracked object whose `__dict__` is at this address."""
        node = self.attribute_dicts.get(address)
        return node if node and node.root and _dict_address(node) == address else None

    def add_barrier(self, cls: type) -> None:
        if cls not in self._classes:
            self.class_roots.setdefault(cls, None)
            barrier = self._classes[cls] = barriers.ClassBarrier(cls)
            if self._has_barriers:
                barrier.install()

    def remove(self, node: ObjectNode) -> None:
        self.nodes.pop(address_of(node.obj), None)
        if self.numbered.get(node.number) is node:
            del self.numbered[node.number]
        self.set_large(node, False)
        self._forget_block(node)
        node.root = node.born = node.twins = node.chunks = None

    def _forget_block(self, node: ObjectNode) -> None:
        self.frames.pop(node, None)
        if self.attribute_dicts:
            self.attribute_dicts.pop(_dict_address(node) or 0, None)
        if type(node.layout.content) is Array:
            memory = address_of(memory_of(node.obj))
            if others := [x for x in self.views.pop(memory, ()) if x is not node]:
                self.views[memory] = others

    def set_aside(self, root: Root, nodes: list[ObjectNode]) -> None:
        """Stop holding a field's objects, and leave them as they are. Barriers must be off."""
        del self.in_fields[root]
        for node in nodes:
            del self.nodes[address_of(node.obj)], self.numbered[node.number]
            self._large.pop(node, None)
            self._forget_block(node)

    def take_back(self, root: Root, nodes: list[ObjectNode]) -> None:
        self.in_fields[root] = None
        for node in nodes:
            self.add(node)
            self.numbered[node.number] = node
            if node.large:
                self._large[node] = None

    def set_large(self, node: ObjectNode, large: bool) -> None:
        """Also shuts a large container that was opened."""
        if large:
            self._large[node] = None
            node.large, node.content, node.followers = True, None, None
            if self._has_barriers:
                barriers.add_barrier(node.obj)
        elif node.large:
            del self._large[node]
            node.large = False
            barriers.remove_barrier(node.obj)
            node.save()

    def weigh(self, node: ObjectNode) -> None:
        """Give a container a barrier if it has grown, counting the small containers inside it."""
        if node.large or type(node.obj) not in barriers.LARGE_KINDS:
            return
        weight, pending, seen = 0, [node], {node}
        while pending and weight <= LARGE:
            each = pending.pop()
            weight += len(each.content) if type(each.content) in (list, dict) else 0
            for _, child in self.children(each) if weight <= LARGE else ():
                if not (child.large or child.layout.has_barrier or child in seen):
                    seen.add(child)
                    pending.append(child)
                    weight += _ITEMS_PER_OBJECT
        if weight > LARGE:
            # Going through keys reports nothing, so they must have barriers of their own.
            keys = (child for key, child in self.children(node) if key is ABSENT)
            self.set_large(node, all(child.layout.has_barrier for child in keys))

    def link(self, parent: ObjectNode | Root, child: ObjectNode) -> None:
        child.parents.append(parent)
        root = parent if isinstance(parent, Root) else parent.root
        if root.is_protected and not child.root.is_protected and not self._holds(child, parent):
            self._move(child, parent)  # or a session could change it by its other path

    def unlink(self, parent: ObjectNode | Root, child: ObjectNode) -> None:
        if parent in child.parents:
            child.parents.remove(parent)

    def _holds(self, node: ObjectNode, other: Any) -> bool:
        while type(other) is ObjectNode and other is not node:
            other = other.home
        return other is node

    def _move(self, node: ObjectNode, home: ObjectNode | Root) -> None:
        for holder in (node.home, home):
            _note_in_chunks(holder, node)
            self.changed(holder)
        node.home, node.key = home, None
        root = home if isinstance(home, Root) else home.root
        if root is not node.root:
            for each in self.beneath([node]):
                each.root = root

    def beneath(self, tops: Iterable[ObjectNode]) -> dict[ObjectNode, None]:
        """These nodes, and all that have their homes in them. A home comes before what it holds."""
        found = dict.fromkeys(tops)
        pending = list(found)
        for node in pending:
            for _, child in self.children(node):
                if child.home is node and child not in found:
                    found[child] = None
                    pending.append(child)
        return found

    def changed(self, node: Any) -> None:
        """Forget the digests that include this node."""
        if type(node) is ObjectNode and node.root.box is not None:
            place = node.root.box.node
            if place.record.store is not None:
                place.record.store.note_change(place.record)
            if place.parent is not None and path_to(place) is not None:
                note_change_in(place)
        while type(node) is ObjectNode and node.digest is not None:
            _note_in_chunks(node.home, node)
            node.digest, node = None, node.home

    def collect(self, unlinked: Iterable[ObjectNode]) -> None:
        """Find new homes for the nodes that have lost theirs, and drop what nothing leads to."""
        orphans = {x: x.home for x in unlinked if x.born and x.home not in x.parents}
        for node in orphans:
            node.home = None
        lost = self.beneath(x for x in orphans if not self._rehouse(x, self._is_rooted))
        found = [x for x in lost if self._rehouse(x, lambda parent: parent not in lost)]
        for node in found:
            lost.pop(node)
        for node in found:
            for _, child in self.children(node):
                if child in lost:
                    del lost[child]
                    self._move(child, node)
                    found.append(child)
        for node in lost:
            for _, child in self.children(node):
                if child not in lost:
                    self.unlink(node, child)
        for node in lost:
            node.home = orphans.get(node, node.home)  # so that it can still be named by its path
            self.remove(node)

    def _rehouse(self, node: ObjectNode, suits: Callable[[Any], bool]) -> bool:
        """The oldest holder is chosen, as the order of `parents` does not survive a checkpoint."""
        ranked = sorted(node.parents, key=lambda x: (-x.number, getattr(x, "name", "")))
        home = next(filter(suits, ranked), None)
        if home is not None:
            self._move(node, home)
        return home is not None

    @staticmethod
    def _is_rooted(node: Any) -> bool:
        while type(node) is ObjectNode:
            node = node.home
        return node is not None

    def add_root(self, root: Root) -> None:
        if root.box is not None:
            self.in_fields[root] = None
        else:
            self.named[root.session, root.name] = root
        if root.node is not None:
            self.link(root, root.node)
        elif type(root.value) not in SCALAR_TYPES:
            self.untracked[address_of(root.value)] = root

    def release(self, session: str, names: Iterable[str], namespace: dict[str, Any]) -> None:
        """Stop tracking what a session was given under these names, and no longer has."""
        roots = filter(None, (self.named.get((session, name)) for name in names))
        gone = [x for x in roots if namespace.get(x.name) is not x.value and not x.is_protected]
        self.collect(self.drop_roots(gone))

    def drop_roots(self, roots: Iterable[Root]) -> list[ObjectNode]:
        """The result is for `collect`."""
        unlinked = []
        for root in roots:
            if self.named.get((root.session, root.name)) is root:
                del self.named[root.session, root.name]
            self.in_fields.pop(root, None)
            if self.untracked.get(address_of(root.value)) is root:
                del self.untracked[address_of(root.value)]
            if root.node is not None:
                self.unlink(root, root.node)
                unlinked.append(root.node)
        return unlinked
