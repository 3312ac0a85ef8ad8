"""`RunFile`, the one writer of a run file, and the lock that keeps it the only one."""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from platform import python_version
from typing import Any

import msgspec

from townsim.errors import StorageError, TownsimError, UsageError
from townsim.storage import database, pieces
from townsim.storage.database import beside, to_json
from townsim.util import PathLike

RESERVE = 2**20
"""Bytes set aside, so that replies which arrive on a full disk still have somewhere to go."""

log = logging.getLogger("townsim.runs")

_LIBRARIES = ("townsim", "cloudpickle", "networkx", "numpy", "openai", "pandas", "ray")
_OPENED_WITH = {
    "simulation": "Simulation.resume",
    "runtime": "Runtime(path=...)",
    "pipeline": "Pipeline(out=...)",
}
_versions: dict[str, str] = {}


def cannot_write(path: Path, error: OSError) -> TownsimError:
    kind = StorageError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UsageError
    return kind(f"{path} cannot be written: {error.strerror}.")


def _whole_lines(content: bytes) -> bytes:
    written = content.partition(b"\0")[0]
    return written[: written.rfind(b"\n") + 1]


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def abandoned_lines(path: Path) -> list[bytes]:
    """The lines that a dead writer left in a run's lock file. A live writer commits its own."""
    lock = beside(path.resolve(), "-lock")
    try:
        with lock.open("rb") as file:
            is_free = _try_lock(file.fileno(), fcntl.LOCK_SH)
            return _whole_lines(file.read()).splitlines() if is_free else []
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UsageError(f"{lock} cannot be read: {error.strerror}.") from None


class WriterLock:
    """An exclusive lock on a run file, which the system releases if its holder dies.

    The lock is held through a file beside the run file. That file also keeps model replies until
    they are committed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path.with_name(f"{path.name}-lock")
        self._descriptor = self._lock(path)
        size = os.fstat(self._descriptor).st_size
        self._rescued = bytearray(_whole_lines(os.pread(self._descriptor, size, 0)))
        with contextlib.suppress(OSError):
            wanted = min(RESERVE, shutil.disk_usage(path.parent).free // 8)
            os.pwrite(self._descriptor, bytes(max(0, wanted - size)), size)

    def _lock(self, path: Path) -> int:
        while True:
            try:
                descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o644)
            except OSError as error:
                raise cannot_write(path, error) from None
            if not _try_lock(descriptor, fcntl.LOCK_EX):
                only_readers = _try_lock(descriptor, fcntl.LOCK_SH)
                os.close(descriptor)
                if only_readers:  # `abandoned_lines` holds it for one read
                    time.sleep(0.001)
                    continue
                raise UsageError(
                    f"{path} is being written by another run. Wait for it to end, or fork the file."
                )
            # The last holder may have removed the file between our opening and locking it.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), self._path.stat()):
                    return descriptor
            os.close(descriptor)

    @property
    def rescued(self) -> list[bytes]:
        return bytes(self._rescued).splitlines()

    def rescue(self, line: bytes) -> bool:
        """Keep a line of JSON that the run file does not have yet, if there is room."""
        with contextlib.suppress(OSError):
            if os.pwrite(self._descriptor, line + b"\n", len(self._rescued)) > len(line):
                self._rescued += line + b"\n"
                return True
        return False

    def clear(self) -> None:
        if self._rescued:
            with contextlib.suppress(OSError):  # a reply that is kept twice does no harm
                os.pwrite(self._descriptor, bytes(len(self._rescued)), 0)
                self._rescued.clear()

    def release(self) -> None:
        if not self._rescued:
            self._path.unlink(missing_ok=True)
        os.close(self._descriptor)


def versions() -> dict[str, str]:
    if not _versions:
        _versions["python"] = python_version()
        for name in _LIBRARIES:
            with contextlib.suppress(metadata.PackageNotFoundError):
                _versions[name] = metadata.version(name)
    return _versions


def _remove(path: Path, *suffixes: str) -> None:
    for suffix in suffixes:
        beside(path, suffix).unlink(missing_ok=True)


def _sweep(folder: Path) -> None:
    """Remove what runs left that were killed as they started, and so had recorded nothing."""
    for draft in folder.glob("*.db-new"):
        path = draft.with_suffix(".db")
        if beside(path, "-lock").exists():
            with contextlib.suppress(TownsimError, OSError):
                writer_lock = WriterLock(path)
                try:
                    _remove(draft, "", "-journal")
                finally:
                    writer_lock.release()


class RunFile:
    """The writer of a run file.

    Writes are queued, and reach the file together or not at all. Each is safe to repeat, so a
    commit that fails or is interrupted is made again with the next.
    """

    def __init__(
        self, path: Path, writer_lock: WriterLock, db: sqlite3.Connection, draft: Path | None
    ) -> None:
        self.path = path
        self.writer_lock = writer_lock
        self.lock = threading.RLock()
        self.db = db
        self._draft = draft
        self._queue: list[tuple[str, Iterable[Sequence[Any]]]] = []
        self._gathering: dict[str, list[Sequence[Any]]] = {}
        """The rows for each table since the last other statement."""
        self._new_folders: list[Path] = []
        self._owner = os.getpid()
        self._closed = False

    @classmethod
    def create(cls, out: PathLike | None, stem: str, *, overwrite: bool = False) -> "RunFile":
        """Begin a new run file. It appears, and replaces any other, only at `publish`."""
        above = Path("runs/any" if out is None else out).expanduser().resolve().parents
        new_folders = [folder for folder in above if not os.path.lexists(folder)]
        path, writer_lock = cls._fresh(stem) if out is None else cls._named(Path(out), overwrite)
        draft = path.with_name(f"{path.name}-new")
        try:
            writer_lock.clear()
            _remove(draft, "", "-journal")
            file = cls(path, writer_lock, database.create(draft), draft)
            pieces.read_quickly(file.db)
        except BaseException as error:
            _remove(draft, "", "-journal")
            writer_lock.release()
            if not isinstance(error, OSError | sqlite3.Error):
                raise
            raise StorageError(f"{path} could not be created: {error}.") from None
        file._new_folders = new_folders
        created = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        file.set(created=created, versions=versions(), rules=database.FORMAT)
        return file

    @staticmethod
    def _named(given: Path, overwrite: bool) -> tuple[Path, WriterLock]:
        path = given.expanduser().resolve()
        if path.is_dir():
            raise UsageError(f"{given} is a folder. Name a file, such as {given / 'run.db'}.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise cannot_write(given, error) from None
        writer_lock = WriterLock(path)
        if path.exists() and not overwrite:
            writer_lock.release()
            raise UsageError(
                f"{given} exists. Resume it, choose another name, or ask to overwrite it."
            )
        return path, writer_lock

    @classmethod
    def _fresh(cls, stem: str) -> tuple[Path, WriterLock]:
        _sweep(Path("runs"))
        name = f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}"
        for count in itertools.count(1):
            path = Path("runs", f"{name}.db" if count == 1 else f"{name}-{count}.db")
            try:
                return cls._named(path, overwrite=False)
            except UsageError:
                if not (path.exists() or path.with_name(f"{path.name}-lock").exists()):
                    raise
        raise AssertionError

    @classmethod
    def reopen(cls, given: PathLike, kind: str) -> "RunFile":
        path = Path(given).expanduser()
        with database.reading(path, thorough=True, as_stored=True) as db:
            found = database.settings_of(db).get("kind")
        if found != kind:
            instead = _OPENED_WITH.get(str(found), "Run.open")
            raise UsageError(f"{path} holds a {found}, not a {kind}. Open it with {instead}.")
        path = path.resolve()
        if not os.access(path, os.W_OK):
            raise UsageError(f"{given} is read-only. Copy it, or fork it.")
        writer_lock = WriterLock(path)
        file = cls(path, writer_lock, database.connect(path, write=True), None)
        try:
            file._enable_wal()
            file._migrate()
            pieces.read_quickly(file.db)
            for line in writer_lock.rescued:
                call = msgspec.json.decode(line)
                file.put("spare_replies", call[:5])
                file.put("rescued_calls", (*call[:4], line.decode()))
            file.commit()
        except BaseException:
            file.close()
            raise
        return file

    @property
    def is_published(self) -> bool:
        return self._draft is None

    def publish(self) -> None:
        assert self._draft is not None
        self.commit()
        self.db.close()
        descriptor = os.open(self._draft, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
        _remove(self.path, "-wal", "-shm", "-journal")
        self._draft.replace(self.path)
        self._draft = None
        self.db = database.connect(self.path, write=True)
        self._enable_wal()
        pieces.read_quickly(self.db)

    def _enable_wal(self) -> None:
        """Let others read while we write. A commit survives our death with no wait for the disk."""
        try:
            self.db.execute("PRAGMA busy_timeout = 5000")
            self.db.execute("PRAGMA journal_mode = WAL")
            self.db.execute("PRAGMA busy_timeout = 30000")
            self.db.execute("PRAGMA synchronous = NORMAL")
            self.db.execute("SELECT count(*) FROM settings").fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def _migrate(self) -> None:
        try:
            database.migrate(self.db)
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def _failure(self, error: sqlite3.Error) -> StorageError:
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            return StorageError(
                f"{self.path} is held by another program, such as a replay or a database browser. "
                "Close that, then resume."
            )
        return StorageError(f"{self.path} could not be written: {error}. Make room, then resume.")

    def put(self, table: str, *rows: Sequence[Any]) -> None:
        if rows:
            with self.lock:
                if table not in self._gathering:
                    marks = ", ".join("?" * len(rows[0]))
                    batch = self._gathering[table] = []
                    self._queue.append((f"INSERT OR REPLACE INTO {table} VALUES ({marks})", batch))
                self._gathering[table] += rows

    def run(self, statement: str, *values: Any) -> None:
        with self.lock:
            self._queue.append((statement, [values]))
            self._gathering = {}

    def safeguard(self, reply: bytes) -> None:
        """Make a queued reply outlive a crash or a full disk, for far less than a commit costs."""
        if not self.writer_lock.rescue(reply):
            self.commit()

    def set(self, **settings: Any) -> None:
        self.put("settings", *((name, to_json(value)) for name, value in settings.items()))

    def commit(self) -> None:
        with self.lock:
            if not self._queue:
                return
            try:
                try:
                    self.db.execute("BEGIN IMMEDIATE")
                    for statement, rows in self._queue:
                        self.db.executemany(statement, rows)
                    self.db.execute("COMMIT")
                finally:
                    if self.db.in_transaction:
                        self.db.execute("ROLLBACK")
            except sqlite3.Error as error:
                raise self._failure(error) from None
            self._queue, self._gathering = [], {}
            self.writer_lock.clear()

    @contextlib.contextmanager
    def now_or_never(self) -> Iterator[None]:
        """Commit what the block queues. If that fails, it is dropped and not tried again."""
        with self.lock:
            earlier, self._gathering = len(self._queue), {}
            try:
                yield
                self.commit()
            except StorageError:
                del self._queue[earlier:]
                self._gathering = {}
                raise

    def query(self, statement: str, *values: Any) -> list[Any]:
        with self.lock:
            return self.db.execute(statement, values).fetchall()

    def settings(self) -> dict[str, Any]:
        with self.lock:
            return database.settings_of(self.db)

    def _merge_wal(self) -> None:
        """Merge the write-ahead log into the file, unless a reader or a full disk prevents it."""
        self.db.execute("PRAGMA busy_timeout = 200")
        with contextlib.suppress(sqlite3.Error):  # it frees the room of deleted checkpoints
            self.db.executescript("PRAGMA incremental_vacuum")
        _, pages, folded = self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if folded < pages:
            log.warning(
                "Another program is reading %s, so the end of the run is still in %s-wal. "
                "Keep the two together.",
                self.path,
                self.path.name,
            )
        self.db.execute("PRAGMA journal_mode = DELETE")

    def close(self) -> None:
        with self.lock:
            if self._closed or os.getpid() != self._owner:
                return
            self._closed = True
            if self._draft is None:
                with contextlib.suppress(StorageError):
                    self.commit()
                with contextlib.suppress(sqlite3.Error):
                    self._merge_wal()
            self.db.close()
            if self._draft is not None:
                _remove(self._draft, "", "-journal")
            self.writer_lock.release()
            for folder in self._new_folders if self._draft is not None else ():
                with contextlib.suppress(OSError):
                    folder.rmdir()
