"""Keeps checkpoints: each shares what has not changed, and old ones are thinned.

An entity's row serves every checkpoint from the one that wrote it until the one that replaced it.
So a checkpoint writes only the entities that changed, and a restore reads each entity once.

A large row, or the rest of a checkpoint, is cut into chunks where its content says so, and not at
fixed offsets, so an insertion changes only the chunk that it falls in. A chunk is stored once.
"""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby, pairwise

import msgspec

from townsim import protocol as p
from townsim.errors import StorageError
from townsim.storage.database import Query, to_json
from townsim.storage.file import RunFile

CHUNKS_IN_USE = (
    "SELECT part.value FROM checkpoint_rows, "
    "json_each(json_array(json(entity_chunks), json(rest_chunks))) AS list, "
    "json_each(list.value) AS part WHERE entry <= {entry} "
    "UNION SELECT part.value FROM entity_rows, json_each(chunks) AS part "
    "WHERE chunks IS NOT NULL AND entry <= {entry}"
)
"""A query for the chunks of the checkpoints up to an entry."""
_LISTED = "(SELECT value FROM json_each(?))"

_PAGE = 2_000
_INLINE = 1 << 16
"""Bytes. A smaller part stays in its row."""
_MIN_CHUNK, _MAX_CHUNK = 1 << 11, 1 << 17
_BLOCK = 1 << 20
_MULTIPLIER = int.from_bytes(hashlib.sha256(b"townsim").digest()) | 1
_BOUNDARY = re.compile(rb"\x5a[\x50-\x57]")
"""In a rolling hash, this occurs once in 8 KB."""
_ALWAYS_KEPT = 2
_SPACING = 8
"""Two kept checkpoints are at most this fraction of their distance from the run's end apart,
or `_TICKS_APART`."""
_TICKS_APART = 25
_BUSY_TICKS_APART, _BUSY_ENTRIES = 4, 10_000
"""Fewer ticks are too far apart if they have this many entries, which a fork would run again, and
the world has still more entities. Only then does a checkpoint hold little of it."""


def _rolling_hash(data: memoryview) -> bytes:
    """Each byte of a product depends on the 32 before it, and Python multiplies in C."""
    blocks = (data[at : at + _BLOCK] for at in range(0, len(data), _BLOCK))
    return b"".join(
        (int.from_bytes(x, "little") * _MULTIPLIER).to_bytes(len(x) + 32, "little")[:-32]
        for x in blocks
    )


def _chunks(data: bytes, kind: bytes) -> Iterator[tuple[bytes, int, memoryview]]:
    """Each chunk's digest, start and content. Chunks of two kinds never have one digest."""
    view, start = memoryview(data), 0
    hashed = _rolling_hash(view)
    while start < len(view):
        found = _BOUNDARY.search(hashed, start + _MIN_CHUNK, start + _MAX_CHUNK)
        end = found.end() if found else start + _MAX_CHUNK
        yield kind + hashlib.sha256(view[start:end]).digest()[:20], start, view[start:end]
        start = end


class _ChunkWriter:
    """The writer of one checkpoint's large parts."""

    def __init__(self, file: RunFile) -> None:
        self.file = file
        self._last = 0

    @cached_property
    def _known(self) -> dict[bytes, int]:
        known = dict(self.file.query("SELECT digest, id FROM chunks"))
        self._last = max(known.values(), default=0)
        return known

    def text(self, data: bytes) -> tuple[str, str | None]:
        """Either the text itself, or the list of its chunks."""
        return (data.decode(), None) if len(data) <= _INLINE else ("", self._put(data, b"t", {}))

    def binary(self, data: bytes) -> tuple[bytes, str | None]:
        if len(data) <= _INLINE:
            return data, None
        return b"", self._put(data, b"b", _chunks_sent(self.file.query))

    def _put(self, data: bytes, kind: bytes, sent: dict[bytes, tuple[int, int]]) -> str:
        known, ids = self._known, []
        for digest, _, content in _chunks(data, kind):
            if digest not in known:
                known[digest] = self._last = self._last + 1
                place = (None, *sent[digest]) if digest in sent else (content, None, None)
                self.file.put("chunks", (self._last, digest, len(content), *place))
            ids.append(known[digest])
        return to_json(ids)


def write(
    file: RunFile, entry: int, tick: int, snapshot: p.Snapshot, pages: Iterable[p.Page]
) -> None:
    """Commit a checkpoint page by page. It exists only once the last is in the file."""
    file.commit()  # the rows are compared with what the file has
    chunks = _ChunkWriter(file)
    for page in pages:
        with file.now_or_never():
            _put_page(file, entry, page, chunks)
            if page.is_last:
                objects, object_chunks = chunks.text(snapshot.entities)
                rest, rest_chunks = chunks.binary(
                    p.encode(msgspec.structs.replace(snapshot, entities=b""))
                )
                row = (entry, tick, snapshot.exact, objects, rest, object_chunks, rest_chunks)
                file.put("checkpoint_rows", row)


def _put_page(file: RunFile, entry: int, page: p.Page, chunks: _ChunkWriter) -> None:
    select = "SELECT rowid, number, field, data, chunks FROM entity_rows WHERE +until IS NULL"
    found = file.query(f"{select} AND number IN {_LISTED}", to_json(page.numbers))
    ended, fresh = {row[1:3]: row for row in found}, []
    for number, field, data in page.rows:
        old = ended.get((number, field))
        stored = chunks.text(data) if data else None
        if old is not None and stored in (None, old[3:]):
            del ended[number, field]
        elif stored is None:
            raise StorageError(f"{file.path} has lost the row of a field {field}.")
        else:
            fresh.append((number, field, entry, None, *stored))
    if ids := [row[0] for row in ended.values()]:
        file.run(f"UPDATE entity_rows SET until = ? WHERE rowid IN {_LISTED}", entry, to_json(ids))
    file.put("entity_rows", *fresh)


def newest(query: Query) -> int | None:
    """The newest checkpoint's entry, unless a later one was begun or has been deleted."""
    [(entry, written, replaced)] = query(
        "SELECT max(entry), (SELECT entry FROM entity_rows ORDER BY rowid DESC LIMIT 1), "
        "(SELECT max(until) FROM entity_rows WHERE until IS NOT NULL) FROM checkpoint_rows"
    )
    return int(entry) if entry is not None and entry >= max(written or 0, replaced or 0) else None


def _chunks_sent(query: Query) -> dict[bytes, tuple[int, int]]:
    """The entry and start of each chunk of the large payloads sent since the last checkpoint."""
    large = query(
        "SELECT number FROM entries WHERE length(message) > ? "
        "AND number > (SELECT coalesce(max(entry), 0) FROM checkpoint_rows)",
        _INLINE,
    )
    return {
        digest: (number, start)
        for (number,) in large
        for digest, start, _ in _chunks(_message(query, number), b"b")
    }


def _message(query: Query, entry: int) -> bytes:
    return b"".join(x for (x,) in query("SELECT message FROM entries WHERE number = ?", entry))


def read(query: Query, entry: int) -> tuple[bytes, bytes]:
    """A checkpoint without its entities' rows: the tracked objects, and the rest."""
    [(objects, object_chunks, rest, rest_chunks)] = query(
        "SELECT CAST(entities AS BLOB), entity_chunks, rest, rest_chunks FROM checkpoint_rows "
        "WHERE entry = ?",
        entry,
    )
    return _joined(query, objects, object_chunks), _joined(query, rest, rest_chunks)


def read_rows(query: Query, entry: int) -> Iterator[bytes]:
    """A checkpoint's entities, as JSON lists of `SavedEntity` in the order of their numbers."""
    select = (
        "SELECT number, field, CAST(data AS BLOB), chunks FROM entity_rows "
        "WHERE (number, field) > (?, ?) AND +entry <= ? AND coalesce(until > ?, 1) "
        f"ORDER BY number, field LIMIT {_PAGE}"
    )
    after = 0, ""
    while rows := query(select, *after, entry, entry):
        yield _as_list(_joined(query, data, ids) for _, _, data, ids in rows)
        after = rows[-1][:2]


def read_entities(query: Query, entry: int) -> Iterator[p.SavedEntity]:
    """A checkpoint's entities, and then its tracked objects."""
    select = "SELECT CAST(entities AS BLOB), entity_chunks FROM checkpoint_rows WHERE entry = ?"
    for rows in chain(read_rows(query, entry), [_joined(query, *query(select, entry)[0])]):
        yield from msgspec.json.decode(rows, type=list[p.SavedEntity])


def _as_list(rows: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(rows)


def _joined(query: Query, inline: bytes, ids: str | None) -> bytes:
    if ids is None:
        return inline
    rows = query(
        "SELECT data, entry, start, size FROM json_each(?) AS part "
        "JOIN chunks ON chunks.id = part.value ORDER BY part.key",
        ids,
    )
    if len(rows) != len(msgspec.json.decode(ids)):
        raise msgspec.DecodeError("a chunk is missing")
    messages = {x: memoryview(_message(query, x)) for x in {row[1] for row in rows} - {None}}
    return b"".join(data or messages[x][start : start + size] for data, x, start, size in rows)


def thin(file: RunFile, entities: int, *, keeps_history: bool) -> None:
    """Delete the checkpoints that are not worth their room, and the chunks that only they had.

    The latest two stay, and the latest two exact ones. With `keeps_history`, so do enough others
    that a fork from any tick runs only a small part of the journal again.
    """
    rows = file.query("SELECT entry, tick, whole FROM checkpoint_rows ORDER BY entry")
    ticks = {entry: tick for entry, tick, _ in rows}
    every, exact = list(ticks), [x for x, _, whole in rows if whole]
    kept = {*every[-_ALWAYS_KEPT:], *exact[-_ALWAYS_KEPT:]}
    if keeps_history:
        code = [x for (x,) in file.query("SELECT number FROM entries WHERE kind = 'Define'")]
        code.sort()
        # A checkpoint on each side of a change of code spares running old cells on new code.
        for entries in (every, exact):
            for _, run in groupby(entries, lambda entry: bisect_right(code, entry)):
                kept.update(_spaced(list(run), every[-1], ticks, entities))
    if gone := [entry for entry in every if entry not in kept]:
        with file.now_or_never():
            file.run(f"DELETE FROM checkpoint_rows WHERE entry IN {_LISTED}", to_json(gone))
            file.run(
                "DELETE FROM entity_rows WHERE until > ? AND NOT EXISTS (SELECT 1 FROM "
                "checkpoint_rows WHERE entry >= entity_rows.entry AND entry < until)",
                gone[0],
            )
            file.run(
                f"DELETE FROM chunks WHERE id NOT IN ({CHUNKS_IN_USE.format(entry=every[-1])})"
            )


def _spaced(entries: Sequence[int], end: int, ticks: dict[int, int], entities: int) -> list[int]:
    """The first, the last, and between them a number that grows as the logarithm of the span."""
    kept = [entries[0]]
    for entry, following in pairwise(entries[1:]):
        is_busy = _BUSY_ENTRIES < following - kept[-1] < entities
        is_far = ticks[following] - ticks[kept[-1]] > (
            _BUSY_TICKS_APART if is_busy else _TICKS_APART
        )
        if is_far and (following - kept[-1]) * _SPACING > end - following:
            kept.append(entry)
    return [*kept, entries[-1]]


RowsInMemory = dict[int, dict[str, bytes]]
"""The entities of a checkpoint that is in no run file: each one's rows, by field."""


def with_pages(before: RowsInMemory, pages: Iterable[p.Page]) -> RowsInMemory:
    """The next checkpoint's rows. The one before stays as it is, and shares what it can."""
    rows = dict(before)
    for page in pages:
        for number in page.numbers:
            rows.pop(number, None)
        for number, field, data in page.rows:
            rows.setdefault(number, {})[field] = data or before[number][field]
    return rows


def as_lists(rows: RowsInMemory) -> Iterator[bytes]:
    """The same as `read_rows` gives for a file."""
    numbers = sorted(rows)
    for at in range(0, len(numbers), _PAGE):
        yield _as_list(data for x in numbers[at : at + _PAGE] for data in rows[x].values())
