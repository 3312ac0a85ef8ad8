"""Opens a run file, after making sure that it is one, is whole, and is of a format that we know."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec

from townsim.errors import UsageError

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"town")
PathLike = str | os.PathLike[str]


def to_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def connect(path: Path, *, write: bool) -> sqlite3.Connection:
    # Never `open()` the file itself: closing it would drop the locks that SQLite holds on it.
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if write else 'ro'}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False, timeout=30)


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _connect_to_read(given: Path) -> sqlite3.Connection:
    path = given.resolve()
    if os.access(path.parent, os.W_OK):
        # A writer that was killed as it opened or closed the file left a step to be undone.
        return connect(path, write=beside(path, "-journal").exists() and os.access(path, os.W_OK))
    db = connect(path, write=False)
    try:
        db.execute("PRAGMA user_version")
    except sqlite3.Error as error:
        db.close()
        if error.sqlite_errorname not in ("SQLITE_CANTOPEN", "SQLITE_READONLY_DIRECTORY"):
            raise
        if beside(path, "-wal").exists():
            raise UsageError(
                f"{given} cannot be read in a read-only folder. Copy it and {path.name}-wal to "
                "another."
            ) from None
        # SQLite would make a -wal file just to read. With none there, nobody is writing.
        return sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True, isolation_level=None)
    return db


def create(path: Path) -> sqlite3.Connection:
    db = connect(path, write=True)
    schema = files("townsim.runs").joinpath("schema.sql").read_text(encoding="utf-8")
    try:
        db.executescript(
            f"PRAGMA synchronous = OFF; BEGIN; PRAGMA application_id = {APPLICATION_ID};"
            f"PRAGMA user_version = {FORMAT}; {schema} COMMIT;"
        )
    except BaseException:
        db.close()
        raise
    return db


@contextmanager
def reading(path: Path, *, thorough: bool = False) -> Iterator[sqlite3.Connection]:
    """A read-only view of the file as it is now, whatever a writer goes on to do."""
    if not os.path.isfile(path):
        raise _missing(path)
    try:
        with closing(_connect_to_read(path)) as db:
            db.execute("BEGIN")
            _check(db, path, thorough=thorough)
            yield db
    except msgspec.DecodeError as error:
        raise _damaged(path, str(error)) from None
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name == "SQLITE_NOTADB":
            raise _not_ours(path) from None
        if name.startswith("SQLITE_CORRUPT"):
            raise _damaged(path, str(error)) from None
        raise UsageError(f"{path} cannot be read: {error}.") from None


def _check(db: sqlite3.Connection, path: Path, *, thorough: bool) -> None:
    def pragma(name: str) -> Any:
        return db.execute(f"PRAGMA {name}").fetchone()[0]

    if pragma("application_id") != APPLICATION_ID:
        raise _not_ours(path)
    if (version := pragma("user_version")) > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this townsim reads up to format {FORMAT}. "
            "Upgrade townsim to open it."
        )
    if path.stat().st_size % pragma("page_size") and pragma("journal_mode") != "wal":
        raise _damaged(path, "its last page is incomplete")
    if thorough and (verdict := pragma("quick_check(1)")) != "ok":
        raise _damaged(path, verdict.splitlines()[-1])


def _missing(path: Path) -> UsageError:
    if path.is_dir():
        return UsageError(f"{path} is a folder.")
    if beside(path, "-new").exists():
        return UsageError(
            f"there is no file {path}: its run is still starting, or was killed before it began. "
            "If so, start it again."
        )
    return UsageError(f"there is no file {path}.")


def _not_ours(path: Path) -> UsageError:
    return UsageError(
        f"{path} is not a townsim run file{'' if path.stat().st_size else ': it is empty'}."
    )


def _damaged(path: Path, detail: str) -> UsageError:
    return UsageError(f"{path} is cut off or damaged ({detail}). Copy it again from its source.")


def settings_of(db: sqlite3.Connection) -> dict[str, Any]:
    rows = db.execute("SELECT name, value FROM settings ORDER BY name")
    return {name: msgspec.json.decode(value) for name, value in rows}


def end_of(db: sqlite3.Connection, tick: int) -> int:
    """The number of a tick's last entry."""
    known = type(tick) is int and abs(tick) < 2**63
    row = db.execute("SELECT entry FROM ticks WHERE tick = ?", (tick if known else -1,)).fetchone()
    if row is None:
        last = db.execute("SELECT max(tick) FROM ticks").fetchone()[0]
        have = "has no ticks" if last is None else f"has ticks 0 to {last}"
        raise UsageError(f"there is no tick {tick!r}: this run {have}.")
    return int(row[0])
