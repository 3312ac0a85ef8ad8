"""The table of one runtime's entities, and their state hash."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from townsim.state.census import Census
from townsim.state.codec.catalog import Catalog
from townsim.state.codec.decoding import Decoder
from townsim.state.codec.digests import LARGE, LONG, Chunks, TextDigests, digest_of
from townsim.state.codec.encoding import (
    REFERENCE,
    Encoder,
    Untrackable,
    entities_in,
    objects_in,
    same,
    to_json,
)
from townsim.state.objects.recording import ObjectEncoder
from townsim.state.objects.tracker import Tracker
from townsim.state.permissions.rights import Rights, current, run_as
from townsim.state.records import (
    Box,
    Encoded,
    EntityBase,
    Node,
    Record,
    Tracked,
    node_of,
    record_of,
    refuse_undone,
)
from townsim.state.schema import schema_of

NOBODY = Rights("nobody")


class EntityDigest(NamedTuple):
    """An entity's hash and its links to others, cached until it changes."""

    digest: bytes
    links: dict[str, tuple[int, ...]]
    """The entities that each field refers to, for the fields that refer to any."""


class Store:
    """The entities of one runtime, by number."""

    def __init__(self, catalog: Catalog, *, in_host: bool, format: int, room: int) -> None:
        self.catalog = catalog
        self.format = format
        """The run file format whose rules apply: a run keeps those under which it began."""
        self.in_host = in_host
        """Whether the user's own program holds these very objects, and may look at them."""
        self.records: dict[int, Record] = {}
        self.next_number = 1
        self.objects = Tracker(room)
        """The plain objects that names and fields lead to. `room` is what may be saved of them."""
        self.world: EntityBase | None = None
        self.censuses: list[Census] = []
        self.has_final_action = False
        """Whether any entity that it has held has a final action."""
        self.classes: set[type] = set()
        self.has_objects = False
        """Whether a field has held anything but scalars, entities and plain containers of them."""
        self.unsaved: set[int] | None = None
        """The entities that have come, changed or gone since the last checkpoint, if any."""
        self.unlogged_from: int | None = None
        """While a setup runs, the first entity whose constructor logs none of its writes."""

    def add(self, record: Record, number: int | None = None) -> None:
        record.number = self.next_number if number is None else number
        record.store = self
        self.records[record.number] = record
        self.note_unsaved(record.number)
        self.next_number = max(self.next_number, record.number + 1)
        if (cls := type(record.entity)) not in self.classes:
            self.has_final_action |= any(x.final for x in schema_of(cls).actions.values())
            self.classes.add(cls)

    def entity(self, number: int) -> EntityBase:
        return self.records[number].entity

    def number_of(self, entity: EntityBase) -> int:
        record = record_of(entity)
        if record.store is not self:
            raise Untrackable(
                f"this {record.kind} was made outside the runtime. Create it in setup() or in an "
                "action, or inject it"
            )
        if record.undone:
            raise refuse_undone(record)
        return record.number

    def encoder(self) -> Encoder:
        return Encoder(self.catalog, self.number_of)

    def encode(self, value: Any) -> Encoded:
        kind = type(value)  # the commonest need no encoder
        if (kind is int and value.bit_length() < 64) or (kind is str and value.isascii()):
            return value
        return Encoder(self.catalog, self.number_of).encode(value)

    def decode(self, encoded: Encoded, *, for_fields: bool = False) -> Any:
        decode = Decoder(self.catalog.resolve, self.entity, for_fields=for_fields).decode
        txn = current.get()
        if txn is None:
            return decode(encoded)
        # An object says itself how it is rebuilt, and it may have come from a session.
        with txn.looking("an object that is being restored"):
            return run_as(txn, NOBODY, decode, encoded)

    def box(self, value: Any) -> Encoded:
        return self.settled(self.encoder().box(value), type(value))

    def settled(self, data: Encoded, kind: type) -> Encoded:
        """A box's data as it encodes once restored, which also proves that it can be.

        Some objects share their parts differently after being rebuilt. Kept as first encoded,
        they would change the state hash when a checkpoint is loaded.
        """
        for _ in range(3):
            try:
                again = self.encoder().box(self.decode(data))
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
                raise Untrackable(f"a {kind.__name__} cannot be restored ({reason})") from None
            if same(again, data):
                return data
            data = again
        raise Untrackable(f"this {kind.__name__} is different each time that it is restored")

    def note_unsaved(self, number: int) -> None:
        if self.unsaved is not None:
            self.unsaved.add(number)

    def fields_of(self, record: Record) -> dict[str, Encoded]:
        encode = self.encoder().encode
        return {name: encode(value) for name, value in record.values.items()}

    def note_change(self, record: Record) -> None:
        """Forget an entity's digest. Without one, it is already stale in each census."""
        if self.unsaved is not None:
            self.unsaved.add(record.number)
        if record.summary is not None:
            record.summary = None
            for census in self.censuses:
                if record.number in census.members:
                    census.stale.add(record.number)

    def summary(self, record: Record) -> EntityDigest:
        if record.summary is None:
            fields, links = _HashingEncoder(self, record).fields()
            text = to_json([record.number, record.kind, fields])
            if b'{"$ref":' in text:
                text = self.with_digests(text)
                for name, value in fields:
                    if found := self.links_through(objects_in(value)):
                        links[name] = (*links.get(name, ()), *found)
            record.summary = EntityDigest(digest_of(text), links)
        return record.summary

    def with_digests(self, text: bytes) -> bytes:
        """Encoded text with each tracked object's hash in place of its number."""
        return REFERENCE.sub(lambda ref: self.digest(int(ref[1]))[0].encode(), text)

    def links_through(self, objects: list[int]) -> list[int]:
        return [entity for number in objects for entity in self.digest(number)[1]]

    def digest(self, number: int) -> tuple[str, tuple[int, ...]]:
        """A tracked object's hash, and the entities in it."""
        node = self.objects.heap.numbered.get(number)
        if node is None:  # it has not been committed yet
            return "", ()
        if node.digest is None:
            with self.objects.paused():
                return ObjectEncoder(self).digest(node)
        return node.digest

    def reachable(self, roots: Iterable[EntityBase]) -> list[Record]:
        """The entities that fields lead to from the roots; oldest first."""
        found = {record_of(root).number for root in roots}
        pending = list(found)
        while pending:
            record = self.records[pending.pop()]
            for numbers in self.summary(record).links.values():
                fresh = [number for number in numbers if number not in found]
                found.update(fresh)
                pending.extend(fresh)
        return [self.records[number] for number in sorted(found)]

    def state_hash(self, census: Census) -> str:
        """A hash of these entities, and of the plain objects that have shared names."""
        if self.format == 1:
            digests = b"".join(census.members[x].digest for x in sorted(census.members))
        else:
            digests = census.total.to_bytes(32)
        for (session, name), root in sorted(self.objects.heap.named.items()):
            if self.format > 1 and not session and root.node is not None:
                digests += to_json([name, self.digest(root.node.number)[0]])
        return digest_of(digests).hex()


class _HashingEncoder(Encoder):
    """An encoder of one entity's fields that gives digests for long texts and large containers."""

    def __init__(self, store: Store, record: Record) -> None:
        super().__init__(store.catalog, store.number_of)
        self.store, self.record = store, record
        self.links: list[int] = []
        """The entities that it has met in the present field."""

    def fields(self) -> tuple[list[tuple[str, Encoded]], dict[str, tuple[int, ...]]]:
        """The fields in order of name, and the entities in each."""
        record, fields, links = self.record, [], {}
        for name, value in sorted(record.values.items()):
            kind = type(value)
            if value is None or kind is bool or (kind is int and -(2**63) <= value < 2**63):
                fields.append((name, value))
                continue
            fields.append((name, self.encode(value)))
            if self.links:
                links[name], self.links = tuple(self.links), []
        record.texts = record.texts and record.texts.finished()
        return fields, links

    def encode(self, value: Any) -> Encoded:
        kind = type(value)
        if kind is str:
            if len(value) > LONG and self.store.format > 1:
                self.record.texts = texts = self.record.texts or TextDigests()
                return {"$digest": texts.of(value)}
        elif issubclass(kind, EntityBase):
            self.links.append(number := self.number_of(value))
            return {"$entity": number}
        elif kind is Box:
            self.links += entities_in(value.node.data)
        elif issubclass(kind, Tracked) and self.store.format > 1:
            node = node_of(value)
            if len(node.data) > LARGE:
                return {"$digest": [value.__class__.__name__, self._chunked(node)]}
        return Encoder.encode(self, value)

    def _chunked(self, node: Node) -> str:
        store = self.store
        if (node.record, node.field) in store.objects.txn.touched:  # which may yet be undone
            chunks = Chunks()
        else:
            chunks = node.chunks = node.chunks or Chunks()
        outer = self.links
        for index, items in chunks.stale(node.data, type(node.data)).items():
            self.links = []
            encoded = self._all(items)
            through = store.links_through(objects_in(encoded))
            links = [*self.links, *through]
            chunks.update(index, store.with_digests(to_json(encoded)), links)
        self.links = outer + chunks.links()
        return chunks.digest()
