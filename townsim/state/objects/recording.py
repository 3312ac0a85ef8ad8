"""Turns what a transaction did to plain objects into changes, and hashes the objects' state."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import chain
from types import FunctionType
from typing import TYPE_CHECKING, Any
from weakref import ReferenceType

from townsim.state.changes import (
    SMALL,
    Edit,
    FieldChange,
    FieldRead,
    ObjectChanges,
    excerpts,
    text_edit,
)
from townsim.state.codec.digests import LARGE, LONG, Chunks, TextDigests, digest_of
from townsim.state.codec.encoding import PRIMITIVE_TYPES, entities_in, objects_in, same, to_json
from townsim.state.containers.places import path_to
from townsim.state.objects import bulk
from townsim.state.objects.heap import ObjectNode, Root, edges_of
from townsim.state.objects.paths import GRAPH_PARTS, Paths, is_graph, item_field
from townsim.state.objects.strategies import (
    ABSENT,
    Array,
    Frame,
    Members,
    Pairs,
    Sequence,
    Step,
    address_of,
    is_value,
)
from townsim.state.records import Encoded, Writer

if TYPE_CHECKING:
    from townsim.state.store import Store

_HIDDEN = Edit("summary", [], None, "")


class ObjectEncoder:
    """Writes an object's own state, with the tracked objects that it holds as references."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.nodes = store.objects.heap.nodes
        self.encoder = store.encoder()
        self._names: dict[type, str] = {}
        self.hashing: ObjectNode | None = None
        """The object whose digest is being made."""

    def value(self, value: Any) -> Encoded:
        if type(value) in PRIMITIVE_TYPES:
            if type(value) is str and len(value) > LONG and self.hashing is not None:
                self.hashing.texts = texts = self.hashing.texts or TextDigests()
                return {"$digest": texts.of(value)}
            return self.encoder.encode(value)
        if type(value) is ReferenceType:
            target = self.nodes.get(address_of(value()))
            return {"$weak": target.number} if target else bulk.opaque("weak reference")
        node = self.nodes.get(address_of(value))
        if node is not None and node.number:
            if self.hashing is not None and node.home is self.hashing and node.digest:
                return {"$digest": node.digest[0]}
            return {"$ref": node.number}
        is_code = type(value) is FunctionType or isinstance(value, type)
        # Such a function has a name in the host's catalog only, and hashes must agree everywhere.
        is_local = type(value) is FunctionType and value.__module__ == "__main__"
        if value is not ABSENT and not is_local and (is_code or is_value(value)):
            try:
                return self.encoder.encode(value)
            except Exception:
                pass
        elif getattr(value, "__module__", None) == "builtins":  # such as `defaultdict(int)` holds
            return {"$named": f"builtins:{value.__name__}"}
        name = value.__qualname__ if is_code else type(value).__name__
        return None if value is ABSENT else bulk.opaque(name)

    def block(self, node: ObjectNode, state: Any) -> Encoded:
        assert node.layout.content is not None
        whole = node.root.box is not None
        return bulk.encode_block(node.layout.content, state, self.encoder, self.value, whole=whole)

    def content(self, node: ObjectNode, state: Any) -> Encoded:
        strategy, value = node.layout.content, self.value
        if isinstance(strategy, Members):
            tag = "$set" if strategy.base is set else "$frozenset"
            return {tag: sorted(map(value, state), key=to_json)}
        if isinstance(strategy, Sequence):
            items = list(map(value, state))
            return {"$tuple": items} if strategy.base is tuple else items
        pairs = [[value(key), value(item)] for key, item in state.items()]
        is_named = all(type(key) is str and key[:1] != "$" for key, _ in pairs)
        return dict(pairs) if is_named else {"$dict": pairs}

    def fields(self, node: ObjectNode, *, items: bool = True) -> dict[str, Encoded]:
        """Its attributes by name, and its content under the empty name. `items` are optional."""
        attributes, content = node.layout[:2]
        fields = {}
        if attributes is not None:
            fields = {str(name): self.value(x) for name, x in attributes.edges(node.attributes)}
        if isinstance(content, Sequence | Pairs):
            if items:
                state = content.take(node.obj) if node.large else node.content
                fields[""] = self.content(node, state)
            if content.base is deque:
                fields["maxlen"] = node.obj.maxlen
        elif content is not None:
            fields[""] = self.block(node, node.obj)
        return fields

    def definition(self, node: ObjectNode) -> tuple[str, dict[str, Encoded]]:
        kind = node.obj.__class__ if node.large else type(node.obj)
        if kind not in self._names:
            self._names[kind] = self.store.catalog.name_of(kind) or kind.__name__
        return self._names[kind], self.fields(node)

    def digest(self, top: ObjectNode) -> tuple[str, tuple[int, ...]]:
        """A hash of an object with all that it is the home of, and the entities in those."""
        stale = [top] if top.digest is None else []
        below: dict[ObjectNode, list[ObjectNode]] = {}
        chunked: dict[ObjectNode, tuple[Chunks, dict[int, list[Any]]]] = {}
        for node in stale:
            if (parts := _stale_chunks(node)) is None:
                below[node] = held = self._homed(node, (value for _, value in node.edges()))
            else:
                chunked[node], attributes = parts, node.layout.attributes
                own = [x for _, x in attributes.edges(node.attributes)] if attributes else []
                below[node] = self._homed(node, own)
                held = self._homed(node, chain(own, *parts[1].values()))
            stale.extend(child for child in held if child.digest is None)
        for node in reversed(stale):
            self.hashing = node
            fields, content = self.fields(node, items=node not in chunked), node.layout.content
            links = _links_of(below[node])
            if node in chunked:
                fields[""] = self._update_chunks(node, *chunked[node])
                links += chunked[node][0].links()
            elif isinstance(content, Array | Frame) and "$opaque" in fields[""]:
                fields[""] = [fields[""], bulk.digest_block(content, node.obj)]
            text = to_json([node.obj.__class__.__name__, sorted(fields.items())])
            links += entities_in(fields) if b'{"$entity"' in text else ()
            node.digest = (digest_of(text).hex(), tuple(set(links)))
            node.texts = node.texts and node.texts.finished()
        self.hashing = None
        assert top.digest is not None
        return top.digest

    def _held(self, values: Iterable[Any]) -> list[ObjectNode]:
        return list(dict.fromkeys(filter(None, map(self.store.objects.heap.node_of, values))))

    def _homed(self, node: ObjectNode, values: Iterable[Any]) -> list[ObjectNode]:
        return [child for child in self._held(values) if child.home is node]

    def _update_chunks(self, node: ObjectNode, chunks: Chunks, stale: dict[int, list[Any]]) -> str:
        for index, values in stale.items():
            encoded, held = list(map(self.value, values)), self._held(values)
            links = entities_in(encoded) + _links_of(x for x in held if x.home is node)
            chunks.update(index, to_json(encoded), links, (x.number for x in held))
        return chunks.digest()


def _links_of(nodes: Iterable[ObjectNode]) -> list[int]:
    return [entity for node in nodes if node.digest for entity in node.digest[1]]


def _stale_chunks(node: ObjectNode) -> tuple[Chunks, dict[int, list[Any]]] | None:
    """For a container that is hashed in chunks, the keys and values of those that are stale."""
    content = node.layout.content
    if not isinstance(content, Sequence | Pairs) or isinstance(content, Members):
        return None
    data, base = (node.obj, content.base) if node.large else (node.content, type(node.content))
    if base.__len__(data) <= LARGE:
        return None
    if node.watched:  # it may have changes that will be undone
        chunks = Chunks()
    else:
        chunks = node.chunks = node.chunks or Chunks()
    stale = chunks.stale(data, base)
    if isinstance(content, Pairs):
        stale = {index: [*chain.from_iterable(pairs)] for index, pairs in stale.items()}
    return chunks, stale


def _note_step(chunks: Chunks, step: Step) -> None:
    kind, key, old, new = step
    if kind == "splice":
        chunks.note_splice(key, len(old), len(new))
    elif kind == "item":
        chunks.note_key(key, removed=new is ABSENT)


class Recording:
    """The changes of one transaction to plain objects, from before it commits until it has."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.tracker = tracker = store.objects
        self.heap = tracker.heap
        self.encoder = ObjectEncoder(store)
        self.changes: list[FieldChange] = []
        self.new: list[ObjectNode] = []
        self.defined: dict[int, tuple[str, dict[str, Encoded]]] = {}
        self.steps: dict[ObjectNode, list[Step]] = {}
        self.late: dict[ObjectNode, list[Step]] = {}
        self.roots: list[Root] = []
        self._children: dict[ObjectNode, list[tuple[Any, ObjectNode]]] = {}
        """Those of each new object."""
        self._unlinked: list[ObjectNode] = []
        self._placed: list[tuple[ObjectNode, Any, ObjectNode]] = []
        self._edges: set[tuple[ObjectNode, Any]] = set()

    def prepare(self) -> None:
        """Number the new objects, and work out the changes."""
        tracker = self.tracker
        for node, _, steps in tracker.late if tracker.steps or tracker.new_roots else ():
            if node.born is not None:
                self.late.setdefault(node, []).extend(steps)
        for node, step in sorted(tracker.steps, key=lambda pair: -pair[0].number):
            if node.born is not None:
                self.steps.setdefault(node, []).append(step)
        self.steps = {node: _coalesced(steps) for node, steps in self.steps.items()}
        self.number_new_objects()
        if self.store.format == 1:
            return
        for node, steps in self.late.items():
            for change in self._changes(node, steps, whole=False):
                edits = [edit for edit in change.edits if edit.op != "summary"]
                change.edits[:] = [*edits, _HIDDEN]
                self.changes.append(change)
        for node, steps in self.steps.items():
            self.changes.extend(self._changes(node, steps, whole=True))
        self.defined = {node.number: self.encoder.definition(node) for node in self.new}

    def number_new_objects(self) -> None:
        """Breadth first, so that each object's home is on its path with the fewest subscripts.

        A grid's cell is thus at home in the grid, and not in whichever agent stands on it.
        """
        self.tracker.txn.undo.append((self.discard,))
        self.roots = [
            root
            for root in self.tracker.new_roots
            if root.box is None or (root.node is not None and path_to(root.box.node) is not None)
        ]
        for root in self.roots:
            self._house(root, None, root.node)
        for node, steps in (*self.late.items(), *self.steps.items()):
            for key, value in (edge for step in steps for edge in edges_of(step)[1]):
                self._house(node, key, self.heap.node_of(value))
        items: list[tuple[ObjectNode, Any, ObjectNode]] = []
        for node in self.new:
            children = list(self.heap.children(node))
            if children:
                self._children[node] = children
            if isinstance(node.layout.content, Members):  # whose order differs between processes
                children.sort(key=lambda pair: self._own_text(pair[1]))
            for key, child in children:
                if node.layout.content is None:
                    self._house(node, key, child)
                else:
                    items.append((node, key, child))
            if node is self.new[-1]:
                for item in items:
                    self._house(*item)
                items.clear()

    def discard(self) -> None:
        """Make the new objects new again, for whichever recording is committed."""
        for node in self.new:
            node.home = None
        self.new.clear()

    def _own_text(self, node: ObjectNode) -> bytes:
        values = (value for _, value in node.edges() if type(value) in PRIMITIVE_TYPES)
        return to_json(list(map(self.encoder.value, values)))

    def _house(self, home: ObjectNode | Root, key: Any, node: ObjectNode | None) -> None:
        if node is not None and node.home is None:
            node.home, node.key = home, key
            node.root = home.root if type(home) is ObjectNode else home
            self.new.append(node)
            self.tracker.number(node)

    def _changes(self, node: ObjectNode, steps: list[Step], *, whole: bool) -> list[FieldChange]:
        value, changes = self.encoder.value, []
        private = node.root.box is not None and node.root.box.node.private

        def add(field: str, old: Encoded, new: Encoded, *edits: Edit) -> None:
            changes.append(FieldChange(node.number, field, private, old, new, list(edits)))

        splices = [step for step in steps if step[0] == "splice"]
        for kind, key, old, new in steps:
            if kind == "state":
                self._add_block(node, old, new, add)
            elif kind != "splice":
                was, now = value(old), value(new)
                op = "add" if old is ABSENT else "drop" if new is ABSENT else "put"
                if op == "put" and same(was, now) and not _is_opaque(now):
                    continue
                in_text = []
                if (edit := text_edit(was, now, [])) is not None:
                    (was, now), in_text = excerpts(was, now, edit), [edit]
                if kind == "item":
                    more = self._graph_summary(node, op, key, old if op == "drop" else new)
                    item = Edit(op, [], value(key))
                    add(item_field(key, self.heap), was, now, item, *more, *in_text)
                elif in_text:
                    add(str(key), was, now, *in_text)
                else:
                    add(str(key), was, now, *([Edit("delete", [])] if op == "drop" else []))
        if splices and whole and not node.large and len(node.content) <= SMALL:
            before = list(node.content)
            for _, start, old, new in reversed(splices):
                before[start : start + len(new)] = old
            was, now = (self.encoder.content(node, state) for state in (before, node.content))
            if len(before) <= SMALL:
                splices = []
                if not same(was, now):
                    add("", was, now)
        edits = [
            Edit("splice", [], [start, start + len(old)], items)
            for _, start, old, new in splices
            if not same(items := list(map(value, new)), list(map(value, old)))
        ]
        if edits:
            add("", None, None, *edits)
        return changes

    def _add_block(self, node: ObjectNode, old: Any, new: Any, add: Any) -> None:
        strategy = node.layout.content
        assert strategy is not None
        if isinstance(strategy, Array | Frame):
            edits = bulk.edit_block(strategy, old, new, lambda x: self.encoder.block(node, x))
        else:
            edits = [Edit("set", [], None, self.encoder.block(node, node.obj))]
        text = bulk.describe_block(strategy, old, new)
        add("", None, None, *edits, Edit("summary", [], None, f": {text}"))

    def _graph_summary(self, node: ObjectNode, op: str, key: Any, value: Any) -> list[Edit]:
        """A graph keeps an edge in two dicts. One of the two changes says so, as `edges gained`."""
        if op == "put":
            return []
        home: Any = node.home
        if (part := _graph_part(node)) == "nodes":
            graph, items = home, [item_field(key, self.heap)[1:-1]]
        elif part:
            graph, pairs = home, [(key, other) for other in value] if type(value) is dict else []
        elif type(home) is ObjectNode and (part := _graph_part(home)) in ("adj", "pred"):
            graph, pairs = home.home, [(node.key, key)]
        else:
            return []
        if part != "nodes":
            items = []
            for pair in pairs:
                pair = pair[::-1] if part == "pred" else pair
                edge = (graph, (op, pair if "_pred" in graph.attributes else frozenset(pair)))
                if edge not in self._edges:
                    self._edges.add(edge)
                    items.append(item_field(pair, self.heap)[1:-1])
        if not items:
            return [_HIDDEN]
        more = f" and {len(items) - 3} more" if len(items) > 3 else ""
        text = f" {'gained' if op == 'add' else 'lost'} {', '.join(items[:3])}{more}"
        return [
            Edit("summary", [graph.number, "nodes" if part == "nodes" else "edges"], None, text)
        ]

    def commit(self, writer: Writer, dropped: list[Root]) -> None:
        """Make the changes final. `dropped` are the roots whose boxes have left their fields."""
        heap, tracker = self.heap, self.tracker
        for node in self.new:
            node.born, heap.numbered[node.number] = writer, node
        for root in self.roots:
            dropped.extend(filter(None, [heap.named.get((root.session, root.name))]))
        self._unlinked = heap.drop_roots(dropped)
        for node, children in self._children.items():
            for _, child in children:
                heap.link(node, child)
        for root in self.roots:
            heap.add_root(root)
        for node, steps in (*self.late.items(), *self.steps.items()):
            heap.changed(node)
            for step in steps if node.chunks is not None else ():
                _note_step(node.chunks, step)  # type: ignore[arg-type]
            for removed, added in map(edges_of, steps):
                for key, value in added:
                    if (added_node := heap.node_of(value)) is not None:
                        heap.link(node, added_node)
                        self._placed.append((node, key, added_node))
                for child in filter(None, map(heap.node_of, removed)):
                    heap.unlink(node, child)
                    self._unlinked.append(child)
        for change in self.changes:
            note_write(heap.numbered[change.entity], change.field, writer)
        for node in reversed(self.new):
            if node in self._children or (type(node.content) in (list, dict) and node.content):
                heap.weigh(node)
        for node in self.steps:
            heap.weigh(node)
        tracker.late = [] if self.late else tracker.late

    def report(
        self, changes: list[FieldChange], reads: list[FieldRead], labels: dict[int, str]
    ) -> ObjectChanges | None:
        """Add the reads and names of objects, and drop those that have left the world."""
        heap = self.heap
        mentioned = {change.entity for change in changes if change.entity < 0}
        for node, field, (entry, author) in (
            self.tracker.reads.noted if self.store.format > 1 else ()
        ):
            if node.root is not None:
                private = node.root.box is not None and node.root.box.node.private
                reads.append(FieldRead(node.number, field, private, entry, author))
                mentioned.add(node.number)
        defined = dict(self.defined)
        for change in changes if heap.numbered else ():
            if change.edits or type(change.old) in (list, dict) or type(change.new) in (list, dict):
                mentioned.update(objects_in([change.new, [(e.key, e.value) for e in change.edits]]))
                mentioned.update(e.path[0] for e in change.edits if e.op == "summary" and e.path)
                self._preview(objects_in(change.old), defined, mentioned)
        if self.defined:
            mentioned.update(x for x in objects_in(self.defined) if x not in self.defined)
        nodes = [heap.numbered[x] for x in sorted(mentioned, reverse=True) if x in heap.numbered]
        places = ((node, node.root.box.node) for node in nodes if node.root.box is not None)
        owners = {node.number: place.record.number for node, place in places if place.private}
        if self._unlinked:
            heap.collect(self._unlinked)
        for number in defined.keys() - self.defined.keys():
            if number in heap.numbered and objects_in(defined[number][1]):
                del defined[number]  # it is still in the world, so its path says more
        for parent, key, child in self._placed:
            child.key = key if child.home is parent and child.key is None else child.key
        paths = Paths(heap)
        labels.update((node.number, paths.of(node)) for node in nodes)
        shared = (x for x in self.roots if x.box is None and not x.session)
        names = {root.name: root.node.number if root.node else 0 for root in shared}
        if self.store.format > 1 and (
            defined or owners or any(names.values()) or (self._unlinked and names)
        ):
            return ObjectChanges(defined, names, owners)
        return None

    def _preview(self, numbers: Iterable[int], defined: dict[int, Any], named: set[int]) -> None:
        """Define a few of the objects that were replaced, so that a change can show them."""
        pending = list(numbers)
        for count, number in enumerate(pending):
            named.add(number)
            node = self.heap.numbered.get(number)
            if node is not None and count < SMALL and number not in defined and _is_small(node):
                defined[number] = self.encoder.definition(node)
                pending.extend(objects_in(defined[number][1]))


def note_write(node: ObjectNode, field: str, writer: Writer) -> None:
    if node.writers is None or node.latest is None:
        node.writers, node.latest = {}, {}
    node.writers.pop(field, None)  # so that they stay in the order of their writes
    node.writers[field], node.latest[writer.author] = writer, (field, writer)


def _is_opaque(encoded: Encoded) -> bool:
    return type(encoded) is dict and "$opaque" in encoded


def _is_small(node: ObjectNode) -> bool:
    if isinstance(node.layout.content, Sequence | Pairs):
        return not node.large and len(node.content) <= SMALL
    return node.layout.content is None or getattr(node.obj, "size", SMALL + 1) <= SMALL


def _graph_part(node: ObjectNode) -> str:
    home = node.home
    if type(home) is not ObjectNode or not is_graph(home.obj):
        return ""
    names = (name for name in GRAPH_PARTS if home.attributes.get(name) is node.obj)
    return GRAPH_PARTS.get(next(names, ""), "")


def _coalesced(steps: list[Step]) -> list[Step]:
    """Repeated writes to one place as one step, and none for what is as it was."""
    merged: list[Any] = []
    places: dict[tuple[str, Any], int] = {}
    for step in steps:
        kind, key, _, new = step
        at = None if kind == "splice" else places.get((kind, key))
        # A key that was removed and added again has moved, unlike an attribute.
        if at is None or (kind == "item" and merged[at][3] is ABSENT):
            places[kind, key] = len(merged)
            merged.append(step)
        else:
            merged[at] = (*merged[at][:3], new)
    return [step for step in merged if step[2] is not step[3]]
