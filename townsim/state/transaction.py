"""The transaction of one segment of a cell: its undo log, its reads and its changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol

from townsim.errors import LawBroken
from townsim.state.changes import (
    NO_CHANGES,
    SMALL,
    ChangeSet,
    Edit,
    FieldChange,
    FieldRead,
    excerpts,
    text_edit,
)
from townsim.state.codec.encoding import PRIMITIVE_TYPES, entities_in, same
from townsim.state.containers.aliases import Aliases
from townsim.state.containers.copies import Copies
from townsim.state.containers.places import items_of, node_in, note_change_in, path_to
from townsim.state.objects.heap import Root
from townsim.state.objects.recording import Recording
from townsim.state.objects.tracker import NOTHING_REACHED
from townsim.state.permissions.access import may_see
from townsim.state.permissions.rights import WORLD, Rights, run_as
from townsim.state.records import Box, Encoded, EntityBase, Node, Record, Tracked, Writer, node_of
from townsim.state.schema import Schema, schema_of
from townsim.state.store import Store

if TYPE_CHECKING:
    from townsim.state.actions import Law, Supervisor

_UNSET: Any = object()
_NESTED = (list, dict)
_ENTITY = attrgetter("entity")


class MoveLog(Protocol):
    """An observer of the actions that a session calls directly."""

    @property
    def trial(self) -> str:
        """The name of the next move if it is only tried, and else nothing."""

    def starting(self, move: list[Any]) -> None: ...

    def made(self) -> None: ...


class _Edits(list[Edit]):
    """The edits to a field whose old value is too large to copy into `touched`."""


class _ReadOnly:
    """A context in which a transaction may read but not write."""

    __slots__ = ("inner", "outer", "txn")

    def __init__(self, txn: Transaction, what: str, recorded: bool) -> None:
        self.txn = txn
        self.outer = txn.read_only, txn.recording
        self.inner = what, recorded and txn.recording

    def __enter__(self) -> None:
        if self.txn.store.objects.watched:
            self.txn.store.objects.settle()
        self.txn.read_only, self.txn.recording = self.inner

    def __exit__(self, *exc: object) -> None:
        if self.txn.store.objects.watched:
            self.txn.store.objects.settle()
        self.txn.read_only, self.txn.recording = self.outer


class Transaction:
    """A set of changes to a store that commits or rolls back as a whole.

    A cell can be interrupted at any instruction. So each write logs its undo step first, and each
    undo step is right whether or not the write then happened.
    """

    __slots__ = (
        *("store", "writer", "rights", "opener", "is_trusted", "is_sealed", "caller", "closed"),
        *("recording", "read_only", "secrets", "seen", "in_sight", "answers", "is_answered"),
        *("supervisor", "moves", "notes", "warnings", "undo", "touched", "reads", "created"),
        *("orders_saved", "reached", "given", "_aliases", "_awaited", "_recording"),
        "checks_laws",
    )

    def __init__(self, store: Store, writer: Writer, rights: Rights) -> None:
        self.store = store
        self.writer = writer
        self.rights = rights
        self.opener = rights
        self.is_trusted = rights.trusted
        """Whether the code that opened it is, whichever code is running now."""
        self.is_sealed = False
        self.caller: EntityBase | None = None
        self.closed = False
        self.checks_laws = True
        self.recording = True
        self.read_only = ""
        """What is running, if it may not write."""
        self.secrets: dict[tuple[Record, str, int], Any] | None = None
        """The private values that the running action has read, by their owner, field and id."""
        self.seen: set[tuple[Record, str]] = set()
        """The private fields of others that its session has been let read."""
        self.in_sight: dict[tuple[Record, str], bool] = {}
        """Whether its session sees each `visible_to` field, both before and after it changes."""
        self.answers: list[str] = []
        """What its session's actions have answered in their own words."""
        self.is_answered = True
        """Whether all those actions have."""
        self.supervisor: Supervisor | None = None
        self.moves: MoveLog | None = None
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.undo: list[tuple[Any, ...]] = []
        self.touched: dict[tuple[Record, str], Encoded] = {}
        self.reads: dict[tuple[Record, str], FieldRead] = {}
        self.created: list[Record] = []
        self.orders_saved: set[Node] = set()
        self.given: Copies | None = None
        """`copies`, if that has been needed."""
        self._aliases: Aliases | None = None
        self._awaited: dict[int, Box] | None = None
        self.reached = NOTHING_REACHED
        """The plain objects that its latest segment reached."""
        self._recording: Recording | None = None
        store.objects.begin(self)

    @property
    def copies(self) -> Copies:
        if self.given is None:
            self.given = Copies(self)
        return self.given

    @property
    def aliases(self) -> Aliases:
        if self._aliases is None:
            self._aliases = Aliases(self)
        return self._aliases

    @property
    def awaited_boxes(self) -> dict[int, Box]:
        """While a checkpoint is restored: the boxes that still lack their objects, by number."""
        if self._awaited is None:
            self._awaited = {}
        return self._awaited

    def note_change_in_vain(self, field: str) -> None:
        note = f"You changed only your own copy of {field}. The world changes through actions."
        self.notes.append(note)

    def settle(self, trusted: bool | None = None) -> None:
        """Take in what has been done to plain objects. This must precede each change of rights."""
        if self.given is not None:
            self.given.flush()
        if self.store.objects.watched:
            self.store.objects.settle(trusted)

    def warn(self, text: str) -> None:
        """Tell the world's author, once per runtime, even if this is undone. No agent sees it."""
        if text not in self.warnings:
            self.warnings.append(text)

    def note_read(self, record: Record, field: str, private: bool) -> None:
        """Note whose write a field's first read saw, unless that is this transaction's own."""
        if (key := (record, field)) not in self.touched and field in record.writers:
            entry, author = record.writers[field]
            self.reads[key] = FieldRead(record.number, field, private, entry, author)

    def create(self, record: Record, number: int | None = None) -> None:
        self.undo.append((self._uncreate, record, self.store.next_number, len(self.created)))
        self.store.add(record, number)
        self.created.append(record)

    def _uncreate(self, record: Record, next_number: int, count: int) -> None:
        record.undone = True
        self.store.records.pop(record.number, None)
        self.store.next_number = next_number
        del self.created[count:]
        if self.store.world is record.entity:
            self.store.world = None

    def assign(self, record: Record, field: str, value: Any) -> None:
        """Set a field to a value that is already in stored form."""
        values, key = record.values, (record, field)
        old = values.get(field, _UNSET)
        if key in self.touched:
            self._note_edit(record, field, "set", [], None, value)
        else:
            self.undo.append((self.touched.pop, key, None))
            self.touched[key] = old if old is _UNSET else self.store.encode(old)
        self.undo.append(
            (values.pop, field, None) if old is _UNSET else (values.__setitem__, field, old)
        )
        values[field] = value
        if type(old) not in PRIMITIVE_TYPES and old is not _UNSET and old is not value:
            self.aliases.taken_out([old])

    def edit(self, node: Node, op: str, key: Any, value: Any) -> None:
        """Note an edit that is about to be made inside a field."""
        record, field = node.record, node.field
        assert record is not None
        path = path_to(node)
        if path is None:
            return
        _make_digests_stale(node, op, key, value)
        in_text = self._text_edit(node, op, key, value)
        if in_text is not None:
            place, op, key, value = in_text.path, "text", in_text.key, in_text.value
            path += place
        if (record, field) not in self.touched:
            root = record.values[field]
            small = in_text is None and _room_left(root, SMALL) >= 0
            self.undo.append((self.touched.pop, (record, field), None))
            self.touched[record, field] = self.store.encode(root) if small else _Edits()
        self._note_edit(record, field, op, path, key, value)

    def _text_edit(self, node: Node, op: str, key: Any, value: Any) -> Edit | None:
        """The edit as one to a long text, if it replaces one item by a text that is much alike."""
        if op == "put":
            old = node.data.get(key)
        elif op == "splice" and len(value) == 1 == key[1] - key[0]:
            key, old, value = key[0], node.data[key[0]], value[0]
        else:
            return None
        if self.store.format == 1 or type(old) is not str or type(value) is not str:
            return None
        return text_edit(self.store.encode(old), self.store.encode(value), [key])

    def _note_edit(
        self, record: Record, field: str, op: str, path: list[Any], key: Any, value: Any
    ) -> None:
        edits = self.touched[record, field]
        if type(edits) is _Edits:
            encode = self.store.encode
            self.undo.append((edits.__delitem__, slice(len(edits), None)))
            edits.append(Edit(op, encode(path), encode(key), encode(value)))

    def savepoint(self) -> int:
        self.orders_saved.clear()
        return len(self.undo)

    def roll_back(self, savepoint: int = 0) -> None:
        self.store.objects.discard()
        self.undo_to(savepoint)
        self.orders_saved.clear()
        self._recording = None

    def undo_to(self, length: int) -> None:
        undo = self.undo
        while len(undo) > length:
            step = undo[-1]
            step[0](*step[1:])
            undo.pop()

    def looking(self, what: str, *, recorded: bool = False) -> _ReadOnly:
        """Let the enclosed code read but not write."""
        return _ReadOnly(self, what, recorded)

    def prepare(self) -> list[FieldChange]:
        """Work out the changes and check the laws. This runs the world's code, and may fail."""
        self.settle()
        if self.given is not None:
            for field in self.given.changed_in_vain():
                self.note_change_in_vain(field)
        if self._aliases is not None:
            self._aliases.check()
        changes = []
        changed = {record: schema_of(type(record.entity)) for record in self.created}
        for (record, field), old in self.touched.items():
            schema = schema_of(type(record.entity))
            private = field in schema.private
            if type(old) is _Edits:
                change = FieldChange(record.number, field, private, None, None, list(old))
            else:
                new = self.store.encode(record.values[field])
                if old == new and same(old, new):
                    continue
                change = FieldChange(
                    record.number, field, private, None if old is _UNSET else old, new
                )
                if type(new) is str and self.store.format > 1 and (edit := text_edit(old, new, [])):
                    was, now = excerpts(old, new, edit)
                    change = FieldChange(record.number, field, private, was, now, [edit])
            changes.append(change)
            changed[record] = schema
        if self.store.objects.is_used:
            changes += self._prepare_objects(changed)
        for record, schema in changed.items():
            if schema.laws and self.checks_laws:
                self.check(record, schema.laws)
        if self.in_sight:
            for (record, field), was_visible in self.in_sight.items():
                is_there = was_visible and not record.undone
                is_visible = is_there and may_see(self, self.opener.me, record, field)
                self.in_sight[record, field] = is_visible
        return changes

    def check_commit(self) -> None:
        """Raise what a commit would raise now. The work goes on, and is prepared again later."""
        self.prepare()
        if self._recording is not None:
            self._recording.discard()
            self._recording = None

    def _prepare_objects(self, changed: dict[Record, Schema]) -> list[FieldChange]:
        """The changes to tracked objects. The entities that hold those are added to `changed`."""
        objects = self.store.objects
        self._recording = recording = Recording(self.store)
        with objects.paused():
            recording.prepare()
        for root in dict.fromkeys([*objects.changed_roots, *objects.new_roots]):
            if root.box is not None and (record := root.box.node.record) is not None:
                changed[record] = schema_of(type(record.entity))
            self._check_root(root)
        return recording.changes

    def check(self, record: Record, laws: tuple[Law, ...]) -> None:
        for law in laws:
            if (why := self._breach(law.function, record.entity)) is not None:
                raise LawBroken(law.broken(record) + why)

    def _check_root(self, root: Root) -> None:
        for law in root.laws:
            if (why := self._breach(law, root.value)) is not None:
                name, doc = (
                    getattr(law, "__name__", "<lambda>"),
                    inspect.isroutine(law) and law.__doc__,
                )
                title = "a law" if name == "<lambda>" else f"the law {name}"
                text = f"{root.name} would break {title}. {' '.join((doc or '').split())}"
                raise LawBroken(text.strip() + why)

    def _breach(self, law: Callable[[Any], object], subject: Any) -> str | None:
        """None if the law holds, and else what to add to the message."""
        read_only, recording = self.read_only, self.recording
        try:
            if self.store.objects.watched:
                self.store.objects.settle()
            try:  # as `looking` does, which would cost more than most laws
                self.read_only, self.recording = "a law", False
                holds = run_as(self, WORLD, law, subject)
            finally:
                if self.store.objects.watched:
                    self.store.objects.settle()
                self.read_only, self.recording = read_only, recording
        except Exception as error:
            # A law sees private fields, so its own words are for trusted readers only.
            why = f": {error}" if self.rights.trusted else ""
            return f" (It raised {type(error).__name__}{why}.)"
        return None if holds else " (It returned None, not True.)" if holds is None else ""

    def commit(self, changes: list[FieldChange]) -> ChangeSet:
        """Make prepared changes final. Nothing here can fail."""
        store = self.store
        for change in changes:
            if change.entity > 0:
                record = store.records[change.entity]
                record.writers[change.field] = self.writer
                store.note_change(record)
        created: dict[int, Any] = {}
        if self.created:
            created = {x.number: store.catalog.name_of(type(x.entity)) for x in self.created}
            self.created.clear()
        self.undo.clear()
        self.touched.clear()
        self.orders_saved.clear()
        aliases, self._aliases = self._aliases, None
        dropped = [] if aliases is None else _dropped_roots(aliases.removed.values())
        if self._recording is None and not dropped:
            return self.report(changes, created)
        self._recording = self._recording or Recording(self.store)
        with self.store.objects.paused():
            self._recording.commit(self.writer, dropped)
            effects = self.report(changes, created)
        self.store.objects.committed()
        if aliases is not None:
            aliases.committed()
        return effects

    def abort(self) -> ChangeSet:
        """Undo everything. What was read stays on record."""
        self.roll_back()
        return self.report([], {})

    def report(self, changes: list[FieldChange], created: dict[int, str]) -> ChangeSet:
        recording, self._recording = self._recording, None
        if recording is None and self.store.objects.reads.noted:
            recording = Recording(self.store)
        if not (changes or created or self.reads or recording):
            return NO_CHANGES
        reads = [*self.reads.values()]
        self.reads.clear()
        mentioned = {*created, *map(_ENTITY, reads + changes)}
        for change in changes:
            # Numbers are the commonest values, and name no entity.
            if (type(change.old) is not int or type(change.new) is not int) and _may_link(change):
                parts = [change.old, change.new, *([e.path, e.key, e.value] for e in change.edits)]
                mentioned.update(entities_in(parts))
        records = self.store.records
        labels = {n: records[n].label for n in sorted(mentioned) if n in records}
        if recording is None:
            return ChangeSet(changes, created, reads, labels)
        objects = recording.report(changes, reads, labels)
        inside = entities_in(objects.defined) if objects is not None else ()
        labels.update((n, records[n].label) for n in inside if n in records)
        return ChangeSet(changes, created, reads, labels, objects)


def _dropped_roots(removed: Iterable[Any]) -> list[Root]:
    """The tracked objects in the values that have left their fields."""
    pending = [box for box in removed if type(box) is Box or node_in(box).boxed]  # type: ignore[union-attr]
    roots = []
    for value in pending:
        if type(value) is not Box:
            pending.extend(x for x in items_of(node_of(value)) if node_in(x) is not None)
        elif value.root is not None and path_to(value.root.box.node) is None:  # type: ignore[union-attr]
            roots.append(value.root)
    return roots


def _make_digests_stale(node: Node, op: str, key: Any, value: Any) -> None:
    note_change_in(node)
    if node.chunks is None:
        return
    if op == "set":
        node.chunks = None
    elif op == "splice":
        node.chunks.note_splice(key[0], key[1] - key[0], len(value))
    else:
        node.chunks.note_key(key, removed=op == "drop")


def _may_link(change: FieldChange) -> bool:
    if type(change.old) is type(change.new) is str:
        return False
    return bool(change.edits) or type(change.old) in _NESTED or type(change.new) in _NESTED


def _room_left(value: Any, room: int) -> int:
    if issubclass(type(value), Tracked):
        data = node_of(value).data
        room -= len(data)
        for item in data.values() if type(data) is dict else data:
            if room < 0:
                break
            room = _room_left(item, room)
    return room
