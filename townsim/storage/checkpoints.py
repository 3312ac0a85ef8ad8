"""Keeps checkpoints in a run file: each shares what has not changed, and old ones are thinned.

A large checkpoint is cut into chunks where its content says so, and not at fixed offsets, so an
insertion changes only the chunk that it falls in. A chunk is stored once.
"""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import msgspec

from townsim.storage.database import Query, to_json
from townsim.storage.file import RunFile

CHUNKS_IN_USE = (
    "SELECT part.value FROM checkpoint_rows, "
    "json_each(json_array(json(entity_chunks), json(rest_chunks))) AS list, "
    "json_each(list.value) AS part"
)

_INLINE = 1 << 16
"""Bytes. A smaller part stays in its checkpoint's row."""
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


def write(file: RunFile, entry: int, tick: int, whole: bool, entities: bytes, rest: bytes) -> None:
    """Queue a checkpoint, with those of its chunks that the file lacks."""
    lists: list[str | None] = [None, None]
    if max(len(entities), len(rest)) > _INLINE:
        known = dict(file.query("SELECT digest, id FROM chunks"))
        next_id = max(known.values(), default=0) + 1
        for at, (data, kind) in enumerate([(entities, b"t"), (rest, b"b")]):
            if len(data) <= _INLINE:
                continue
            sent = _chunks_sent(file.query) if data is rest else {}
            ids = []
            for digest, _, content in _chunks(data, kind):
                if digest not in known:
                    known[digest], next_id = next_id, next_id + 1
                    place = (None, *sent[digest]) if digest in sent else (content, None, None)
                    file.put("chunks", (known[digest], digest, len(content), *place))
                ids.append(known[digest])
            lists[at] = to_json(ids)
    inline = "" if lists[0] else entities.decode(), b"" if lists[1] else rest
    file.put("checkpoint_rows", (entry, tick, whole, *inline, *lists))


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
    """A checkpoint's entities, and the rest of it."""
    [(entities,)] = query("SELECT CAST(entities AS BLOB) FROM checkpoints WHERE entry = ?", entry)
    [(rest, ids)] = query("SELECT rest, rest_chunks FROM checkpoint_rows WHERE entry = ?", entry)
    if ids is None:
        return entities or b"", rest
    rows = query(
        "SELECT data, entry, start, size FROM json_each(?) AS part "
        "JOIN chunks ON chunks.id = part.value ORDER BY part.key",
        ids,
    )
    if len(rows) != len(msgspec.json.decode(ids)):
        raise msgspec.DecodeError("a chunk is missing")
    messages = {x: memoryview(_message(query, x)) for x in {row[1] for row in rows} - {None}}
    parts = (data or messages[x][start : start + size] for data, x, start, size in rows)
    return entities or b"", b"".join(parts)


def thin(file: RunFile, *, keeps_history: bool) -> None:
    """Delete the checkpoints that are not worth their room, and the chunks that only they had.

    The latest two stay, and the latest two exact ones. With `keeps_history`, so do enough others
    that a fork from any tick runs only a small part of the journal again.
    """
    file.commit()  # nothing is deleted unless the newest checkpoint is safe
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
                kept.update(_spaced(list(run), every[-1], ticks))
    if gone := [entry for entry in every if entry not in kept]:
        listed = "SELECT value FROM json_each(?)"
        file.run(f"DELETE FROM checkpoint_rows WHERE entry IN ({listed})", to_json(gone))
        file.run(f"DELETE FROM chunks WHERE id NOT IN ({CHUNKS_IN_USE})")


def _spaced(entries: Sequence[int], end: int, ticks: dict[int, int]) -> list[int]:
    """The first, the last, and between them a number that grows as the logarithm of the span."""
    kept = [entries[0]]
    for entry, following in pairwise(entries[1:]):
        is_far = ticks[following] - ticks[kept[-1]] > _TICKS_APART
        if is_far and (following - kept[-1]) * _SPACING > end - following:
            kept.append(entry)
    return [*kept, entries[-1]]
