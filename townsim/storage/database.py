"""Opens a run file, after making sure that it is one, is whole, and is of a format that we know.

Readers and writers only ever see the current format: an older file is migrated, or its copy is.
"""

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import IO, Any

import msgspec

from townsim.errors import UsageError
from townsim.storage import pieces

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"town")

Query = Callable[..., list[Any]]
"""Runs an SQL statement with its parameters, and returns the rows."""


def query_of(db: sqlite3.Connection) -> Query:
    return lambda statement, *values: db.execute(statement, values).fetchall()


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


def _script(name: str) -> str:
    text = files("townsim.storage").joinpath(name).read_text(encoding="utf-8")
    return text.replace("$entries", pieces.entries_view())


def create(path: Path) -> sqlite3.Connection:
    db = connect(path, write=True)
    try:
        db.executescript(
            "PRAGMA auto_vacuum = INCREMENTAL;"
            f"PRAGMA synchronous = OFF; BEGIN; PRAGMA application_id = {APPLICATION_ID};"
            f"PRAGMA user_version = {FORMAT}; {_script('schema.sql')} COMMIT;"
        )
    except BaseException:
        db.close()
        raise
    return db


def _format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def migrate(db: sqlite3.Connection) -> None:
    """Bring a database of format 1 to the current format, in one transaction."""
    if _format_of(db) == FORMAT:
        return
    listing = "SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL"
    with closing(sqlite3.connect(":memory:")) as new:
        new.executescript(_script("schema.sql"))
        wanted = new.execute(listing).fetchall()
    views = [name for kind, name, _ in db.execute(listing) if kind == "view"]
    replaced = [name for _, name, _ in wanted if name in views]
    kept = {(kind, name) for kind, name, _ in db.execute(listing) if name not in replaced}
    steps = [
        "BEGIN IMMEDIATE",
        *(f"DROP VIEW {name}" for name in replaced),
        *(sql for kind, name, sql in wanted if kind == "table" and (kind, name) not in kept),
        _script("migration.sql"),
        *(sql for kind, name, sql in wanted if kind != "table" and (kind, name) not in kept),
        f"PRAGMA user_version = {FORMAT}",
        "COMMIT",
    ]
    try:
        db.executescript(";\n".join(steps))
    finally:
        db.rollback()


def _revision(path: Path) -> tuple[object, ...]:
    """A value that changes whenever the file's content does."""
    found = [part.stat() for part in (path, beside(path, "-wal")) if part.exists()]
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in found if stat.st_size)


@lru_cache(maxsize=4)
def _migrated_copy(path: Path, revision: object) -> IO[bytes]:
    """A temporary file, which lasts while it is cached, since a `Run` opens it for each query."""
    copy = tempfile.NamedTemporaryFile(prefix="townsim-", suffix=".db")  # noqa: SIM115
    with (
        closing(_connect_to_read(path)) as source,
        closing(connect(Path(copy.name), write=True)) as db,
    ):
        db.execute("PRAGMA synchronous = OFF")
        source.backup(db)
        db.execute("PRAGMA journal_mode = OFF")
        migrate(db)
    return copy


@contextmanager
def reading(
    path: Path, *, thorough: bool = False, as_stored: bool = False
) -> Iterator[sqlite3.Connection]:
    """A read-only view of the file as it is now, whatever a writer goes on to do.

    The view is in the current format, unless `as_stored`.
    """
    if not os.path.isfile(path):
        raise _missing(path)
    try:
        with closing(_connect_to_read(path)) as db:
            db.execute("BEGIN")
            _check(db, path, thorough=thorough)
            if _format_of(db) == FORMAT:
                pieces.read_quickly(db)
            if as_stored or _format_of(db) == FORMAT:
                yield db
                return
        copy = _migrated_copy(path.resolve(), _revision(path.resolve()))
        with closing(connect(Path(copy.name), write=False)) as db:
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


LIGHT = 'This run was made with record="light" (--record light), which keeps no reads.'


def is_light(db: sqlite3.Connection) -> bool:
    select = "SELECT 1 FROM settings WHERE name = 'record' AND value = '\"light\"'"
    return db.execute(select).fetchone() is not None


def require_reads(db: sqlite3.Connection) -> None:
    if is_light(db):
        raise UsageError(f"{LIGHT} Run it again with the same seed and the full record.")


def end_of(db: sqlite3.Connection, tick: int) -> int:
    """The number of a tick's last entry."""
    known = type(tick) is int and abs(tick) < 2**63
    row = db.execute("SELECT entry FROM ticks WHERE tick = ?", (tick if known else -1,)).fetchone()
    if row is None:
        last = db.execute("SELECT max(tick) FROM ticks").fetchone()[0]
        have = "has no ticks" if last is None else f"has ticks 0 to {last}"
        raise UsageError(f"there is no tick {tick!r}: this run {have}.")
    return int(row[0])
