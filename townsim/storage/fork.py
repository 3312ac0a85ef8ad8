"""Copies a run up to the end of a tick into a new file that needs nothing of its parent."""

import sqlite3
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from townsim import protocol as p
from townsim.errors import StorageError, UsageError
from townsim.state.changes import NO_CHANGES
from townsim.storage import checkpoints, database
from townsim.storage.file import RunFile
from townsim.storage.journal import JournalRecord, decode_effects, leaves_a_mark
from townsim.util import PathLike

_LAST_CHECKPOINT = "(SELECT max(entry) FROM checkpoint_rows WHERE entry <= :entry)"
_KEPT = {
    "entry_rows": "number <= :entry",
    "pieces": "entry <= :entry",
    "sources": "entry <= :entry",
    "calls_out": "entry <= :entry",
    "images": "digest IN (SELECT image FROM figures WHERE entry <= :entry)",
    "figures": "entry <= :entry",
    "memories": "entry <= :entry",
    "minds": "entry <= :entry",
    "checkpoint_rows": "entry <= :entry",
    "entity_rows": f"entry <= {_LAST_CHECKPOINT}",
    "chunks": f"id IN ({checkpoints.CHUNKS_IN_USE.format(entry=_LAST_CHECKPOINT)})",
    "ticks": "tick <= :tick",
    "metrics": "tick <= :tick",
    "problems": "tick <= :tick",
    "calls": "tick <= :tick",
    "texts": (
        "id <= (SELECT max(max(coalesce(system, 0), coalesce(schema, 0))) "
        "FROM calls WHERE tick <= :tick)"
    ),
    "messages": (
        "id <= max((SELECT coalesce(max(prompt), 0) FROM calls WHERE tick <= :tick),"
        "(SELECT coalesce(max(message), 0) FROM minds WHERE entry <= :entry))"
    ),
    "interventions": "1",
    "sessions": "1",
    "spare_replies": "tick > :tick",
}
_KEPT_IF_FREE = {"arrivals": "1", "late_turns": "tick <= :tick"}
"""A fork keeps the parent's later order of turns, or it would differ by chance."""
_LATER_REPLIES = "SELECT tick, agent, number, digest, reply FROM calls WHERE tick > :tick"
_LATER_EDITS = (
    "SELECT number, tick, message, outcome, effects FROM entries WHERE number > :entry AND kind IN "
    "('Define', 'Inject', 'Bridge', 'OpenSession', 'CloseSession', 'RefCell', 'Cell', "
    "'OfferSkills', 'Hand') "
    "ORDER BY number"
)
_LATER_SEGMENT_FAILED = "SELECT 1 FROM entries WHERE cell = ? AND error IS NOT NULL"


def left_out(number: int) -> str:
    """The code that runs in a cell's place, so that its author's later cells keep their places."""
    return f"pass  # cell {number} of the parent run is left out"


def branch(
    parent: PathLike,
    tick: int,
    out: PathLike | None,
    *,
    overwrite: bool,
    without_edits: Collection[int] = (),
) -> RunFile:
    """Copy a run up to the end of a tick. The new file is returned unpublished."""
    path = Path(parent).expanduser()
    with database.reading(path, thorough=True) as db:
        settings = database.settings_of(db)
        at = {"tick": tick, "entry": database.end_of(db, tick)}
        if out is not None and Path(out).expanduser().resolve() == path.resolve():
            raise UsageError(f"a fork of {parent} needs a file of its own.")
        file = RunFile.create(out, f"{path.stem}-fork", overwrite=overwrite)
        try:
            tables = _KEPT | (_KEPT_IF_FREE if settings.get("schedule") == "free" else {})
            _copy(db, file, at, tables, without_edits)
            del settings["created"], settings["versions"]
            file.set(**settings | {"parent": str(parent), "parent_tick": tick})
            file.commit()
        except BaseException:
            file.close()
            raise
    return file


def _copy(
    db: sqlite3.Connection,
    file: RunFile,
    at: dict[str, int],
    tables: dict[str, str],
    without_edits: Collection[int],
) -> None:
    def insert(table: str, rows: Any, width: int) -> None:
        marks = ", ".join("?" * width)
        file.db.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", rows)

    try:
        file.db.execute("BEGIN")
        for table, condition in tables.items():
            rows = db.execute(f"SELECT * FROM {table} WHERE {condition} ORDER BY rowid", at)
            insert(table, rows, len(rows.description))
        file.db.execute(f"UPDATE entity_rows SET until = NULL WHERE until > {_LAST_CHECKPOINT}", at)
        insert("spare_replies", db.execute(_LATER_REPLIES, at), 5)
        # What the parent's orchestrator did between later ticks is part of the parent's future.
        waiting = db.execute(
            "SELECT tick, failed, entities, message FROM inherited ORDER BY position"
        )
        edits = [*_later_edits(db, at, without_edits), *waiting]
        insert("inherited", ((i, *edit) for i, edit in enumerate(edits)), 5)
        file.db.execute("COMMIT")
    except sqlite3.OperationalError as error:
        raise StorageError(f"{file.path} could not be written: {error}.") from None


def _later_edits(
    db: sqlite3.Connection, at: dict[str, int], without: Collection[int]
) -> Iterator[tuple[int, bool, str, bytes]]:
    """The parent's later edits, with failed ones, which still set variables and move the seed."""
    for number, tick, message, rest, text in db.execute(_LATER_EDITS, at):
        entry = p.decode_entry(message)
        if number in without:
            yield tick, False, "{}", p.encode(p.Cell(p.author_of(entry), left_out(number)))
        elif not getattr(entry, "scheduled", False):
            outcome = p.decode_outcome(rest)
            if not leaves_a_mark(JournalRecord(0, entry, message, outcome)):
                continue
            if outcome.failure is not None and outcome.failure.stopped:
                # Any stop moves its author on to new random numbers, and this one takes no time.
                stop = f"raise MemoryError  # cell {number} of the parent run was stopped"
                yield tick, True, "{}", p.encode(p.Cell(p.author_of(entry), stop))
            else:
                named = _entities_named(text) if isinstance(entry, p.RefCell) else {}
                failed = outcome.failure or db.execute(_LATER_SEGMENT_FAILED, [number]).fetchone()
                yield tick, bool(failed), database.to_json(named), message


def _entities_named(text: str | None) -> dict[int, str]:
    """The entities that an edit wrote to, and that it may have known by number alone."""
    effects = decode_effects(text) if text else NO_CHANGES
    renamed = {change.entity for change in effects.changes if change.field == "name"}
    written = {change.entity for change in effects.changes} - effects.created.keys()
    # An object's path begins with the entity whose field holds it, and that field was read.
    paths = [effects.labels[number] for number in written if number < 0]
    holders = {
        read.entity
        for read in effects.reads
        if any(path.startswith(f"{effects.labels[read.entity]}.") for path in paths)
    }
    written = {number for number in written | holders if number > 0}
    return {number: effects.labels[number] for number in sorted(written - renamed)}
