"""Copies a run up to the end of a tick into a new file that needs nothing of its parent."""

import sqlite3
from pathlib import Path
from typing import Any

from townsim.errors import StorageError, UsageError
from townsim.kernel import protocol as p
from townsim.runs import database
from townsim.runs.database import PathLike
from townsim.runs.file import RunFile

_KEPT = {
    "entries": "number <= :entry",
    "sources": "entry <= :entry",
    "calls_out": "entry <= :entry",
    "memories": "entry <= :entry",
    "minds": "entry <= :entry",
    "checkpoints": "entry <= :entry",
    "ticks": "tick <= :tick",
    "metrics": "tick <= :tick",
    "problems": "tick <= :tick",
    "calls": "tick <= :tick",
    "texts": "id <= (SELECT max(max(system, coalesce(schema, 0))) FROM calls WHERE tick <= :tick)",
    "messages": (
        "id <= max((SELECT coalesce(max(prompt), 0) FROM calls WHERE tick <= :tick),"
        "(SELECT coalesce(max(message), 0) FROM minds WHERE entry <= :entry))"
    ),
    "interventions": "1",
    "sessions": "1",
    "spare_replies": "tick > :tick",
}
_LATER_REPLIES = "SELECT tick, agent, number, digest, reply FROM calls WHERE tick > :tick"
_LATER_EDITS = (
    "SELECT tick, message FROM entries WHERE number > :entry AND error IS NULL AND kind IN "
    "('Define', 'Inject', 'Bridge', 'OpenSession', 'CloseSession', 'RefCell', 'Cell', "
    "'OfferSkills') "
    "ORDER BY number"
)


def branch(parent: PathLike, tick: int, out: PathLike | None, *, overwrite: bool) -> RunFile:
    """The new file, not yet published."""
    path = Path(parent).expanduser()
    with database.reading(path, thorough=True) as db:
        settings = database.settings_of(db)
        at = {"tick": tick, "entry": database.end_of(db, tick)}
        if out is not None and Path(out).expanduser().resolve() == path.resolve():
            raise UsageError(f"a fork of {parent} needs a file of its own.")
        file = RunFile.create(out, f"{path.stem}-fork", overwrite=overwrite)
        try:
            _copy(db, file, at)
            del settings["created"], settings["versions"]
            file.set(**settings | {"parent": str(parent), "parent_tick": tick})
            file.commit()
        except BaseException:
            file.close()
            raise
    return file


def _copy(db: sqlite3.Connection, file: RunFile, at: dict[str, int]) -> None:
    def insert(table: str, rows: Any, width: int) -> None:
        marks = ", ".join("?" * width)
        file.db.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", rows)

    try:
        file.db.execute("BEGIN")
        for table, condition in _KEPT.items():
            rows = db.execute(f"SELECT * FROM {table} WHERE {condition} ORDER BY rowid", at)
            insert(table, rows, len(rows.description))
        insert("spare_replies", db.execute(_LATER_REPLIES, at), 5)
        # What the parent's orchestrator did between later ticks is part of the parent's future.
        edits = (row for row in db.execute(_LATER_EDITS, at) if _by_hand(p.decode_entry(row[1])))
        waiting = db.execute("SELECT tick, message FROM inherited ORDER BY position")
        insert("inherited", ((i, *row) for i, row in enumerate([*edits, *waiting])), 3)
        file.db.execute("COMMIT")
    except sqlite3.OperationalError as error:
        raise StorageError(f"{file.path} could not be written: {error}.") from None


def _by_hand(entry: p.Entry) -> bool:
    return not getattr(entry, "scheduled", False)
