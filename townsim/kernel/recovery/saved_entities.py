"""The entities of a checkpoint, as rows that go to the host and come back a page at a time.

A checkpoint that follows the host's newest has rows only for the entities that changed in between.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import msgspec

from townsim.errors import UsageError
from townsim.kernel.serialization.by_value import entity_class
from townsim.kernel.serialization.transfer import fill
from townsim.kernel.sessions import SessionTable
from townsim.protocol import EntityRow, Page, SavedEntity, Snapshot
from townsim.state.codec.encoding import to_json
from townsim.state.entity import set_unlogged
from townsim.state.objects.rebuild import FieldDecoder
from townsim.state.records import Record, Writer, blank
from townsim.state.store import Store
from townsim.state.transaction import Transaction

_PAGE_ENTITIES, _PAGE_BYTES = 2_000, 1 << 23
_LARGE = 1 << 13
"""Bytes. A larger field has a row of its own, which a change to another field leaves alone."""


class _Head(msgspec.Struct, gc=False):
    """The part of a `SavedEntity` from which a blank entity can be made."""

    number: int
    kind: str


_decode_heads = msgspec.json.Decoder(list[_Head]).decode
_decode_rows = msgspec.json.Decoder(list[SavedEntity]).decode


class SavedEntities:
    """What a kernel knows of the entities' rows in its host."""

    def __init__(self, store: Store, sessions: SessionTable) -> None:
        self.store, self.sessions = store, sessions
        self._as_of: int | None = None
        """The entry of the checkpoint to which `Store.unsaved` refers."""
        self._large: dict[int, dict[str, Writer]] = {}
        """The fields that have rows of their own, each with its writer when it was saved."""
        self._pages: Iterator[Page] = iter(())
        self._received: deque[bytes] = deque()

    def changed_since(self, entry: int | None) -> set[int] | None:
        """The entities that differ from that checkpoint. None if that is not known."""
        return self.store.unsaved if entry is not None and entry == self._as_of else None

    def begin_saving(self, entry: int | None, changed: set[int] | None, left_out: set[int]) -> None:
        """Get the pages ready. `left_out` has the store's entities that are not to be saved."""
        store = self.store
        if changed is None:
            self._large = {}
        numbers = range(1, store.next_number) if changed is None else sorted(changed | left_out)
        self._as_of, store.unsaved = entry, None if entry is None else set(left_out)
        self._pages = self._paged(iter(numbers), left_out)

    def next_page(self) -> Page:
        if (page := next(self._pages, None)) is None:
            raise UsageError("the kernel was lost while it was being saved.")
        return page

    def _paged(self, numbers: Iterator[int], left_out: set[int]) -> Iterator[Page]:
        page, size = Page([], []), 0
        for number in numbers:
            if len(page.numbers) >= _PAGE_ENTITIES or size >= _PAGE_BYTES:
                yield page
                page, size = Page([], []), 0
            page.numbers.append(number)
            record, large = self.store.records.get(number), self._large.pop(number, {})
            for row in () if record is None or number in left_out else self._rows(record, large):
                page.rows.append(row)
                size += len(row.data)
        page.is_last = True
        yield page

    def _rows(self, record: Record, large: dict[str, Writer]) -> list[EntityRow]:
        number, writers, encode = record.number, record.writers, self.store.encoder().encode
        apart = {name: b"" for name, writer in large.items() if writers.get(name) == writer}
        fields = {k: None if k in apart else encode(x) for k, x in record.values.items()}
        born = next(iter(writers.values()), None) if len(writers) == len(fields) else None
        saved = SavedEntity(
            number,
            self.store.catalog.name_of(type(record.entity)) or record.kind,
            record.label,
            fields,
            {name: writer for name, writer in writers.items() if writer != born},
            born=born,
            apart=list(apart),
            session=self.sessions.names.get(number, ""),
        )
        if len(data := to_json(saved)) > _LARGE:
            for name, value in fields.items():
                if len(text := to_json(value)) > _LARGE and name in writers:
                    apart[name] = to_json(
                        SavedEntity(number, "", "", {name: msgspec.Raw(text)}, {})
                    )
                    fields[name] = None
            saved.apart = list(apart)
            data = to_json(saved)
        if apart:
            self._large[number] = {name: writers[name] for name in apart}
        return [EntityRow(number, "", data), *(EntityRow(number, *x) for x in apart.items())]

    def receive(self, rows: bytes) -> None:
        """Keep a JSON list of rows until all have come, since each may refer to any other."""
        self._received.append(rows)

    def restore(self, snapshot: Snapshot, entry: int | None, txn: Transaction) -> None:
        store, pages = self.store, self._received
        if snapshot.count is None:  # format 1 has all in one list
            pages.append(snapshot.entities)
            entry = None
        class_of = cache(lambda kind: entity_class(store.catalog.resolve, kind))
        for head in (x for page in pages for x in _decode_heads(page) if x.number > 0 and x.kind):
            store.add(record := blank(class_of(head.kind)), head.number)
            record.hash = record.number
        if snapshot.count not in (None, len(store.records)):
            raise UsageError(f"it has {len(store.records):,} of its {snapshot.count:,} entities")
        store.next_number = snapshot.next_number
        store.world = store.entity(snapshot.world) if snapshot.world else None
        self._as_of, store.unsaved = entry, None if entry is None else set()
        decoder, writer_of = FieldDecoder(store, lambda number: None), cache(Writer._make)
        awaited = 0
        with txn.aliases.off():
            while pages:
                for saved in (x for x in _decode_rows(pages.popleft()) if x.number > 0):
                    self._fill(saved, decoder, writer_of)
                    awaited += len(saved.apart) if saved.kind else -1
                txn.undo.clear()
        if awaited:
            raise UsageError("it lacks the row of a large field")

    def _fill(
        self, saved: SavedEntity, decoder: FieldDecoder, writer_of: Callable[[Any], Writer]
    ) -> None:
        record = self.store.records[saved.number]
        if fill(record, saved.fields, decoder, set_unlogged):  # its class has gained a field
            self.store.note_unsaved(record.number)
        if saved.born is not None:
            record.writers = dict.fromkeys(saved.fields, writer_of(saved.born))
        record.writers.update((name, writer_of(x)) for name, x in saved.writers.items())
        for name in saved.apart:
            self._large.setdefault(record.number, {})[name] = record.writers[name]
        if saved.session:
            self.sessions.reserve(saved.session, record.number)
