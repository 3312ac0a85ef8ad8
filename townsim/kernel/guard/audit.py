"""Layer 2: refuses files, sockets and processes that are not granted, whichever library asks."""

import errno
import gc
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit
from weakref import WeakKeyDictionary

from townsim.errors import Refused
from townsim.kernel.cells.compile import is_cell_frame
from townsim.kernel.guard.paths import AllowedPaths, beneath, is_installed
from townsim.protocol.types import Grants
from townsim.state.permissions.rights import current, run_as
from townsim.state.store import Store

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_IMPORTER = ("<frozen importlib", "<frozen zipimport")
_AF_UNIX = 1


class Denied(Refused, PermissionError):
    """The audit's refusal. It is also an `OSError`, so that a library which can do without the
    thing carries on.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.errno, self.strerror = errno.EACCES, message

    def __str__(self) -> str:
        return str(self.strerror)


class Auditor:
    """The checks for audit events. Each method returns why its event is refused, or None."""

    def __init__(self, grants: Grants, allowed: AllowedPaths, *, in_host: bool) -> None:
        self.grants = grants
        self.in_host = in_host
        self._readable = allowed.readable
        self._writable = list(allowed.writable)
        self._temporary = os.path.realpath(tempfile.gettempdir())
        self._lasting = [os.path.realpath(x) for x in (grants.workspace, *grants.write) if x]
        self.effect = ""
        """The latest thing that was done outside the kernel, which a recovery would do again."""

    def reading(self, path: Any, *_: Any) -> str | None:
        return self._file(path, "read", [*self._writable, *self._readable])

    def writing(self, path: Any, *_: Any) -> str | None:
        if isinstance(path, str | bytes | os.PathLike):
            name = os.fsdecode(path)
            if beneath(os.path.realpath(name), self._lasting):
                self.effect = f"wrote to {name}"
        return self._file(path, "write", self._writable)

    def _file(self, path: Any, verb: str, allowed: list[str]) -> str | None:
        if isinstance(path, int):
            return None
        name = os.curdir if path is None else os.fsdecode(path)
        if beneath(os.path.realpath(name), allowed):
            return None
        instead = (
            "Use a relative path, which is in the workspace."
            if self.grants.workspace
            else "There is no workspace; keep data in variables."
        )
        to_grant = name if verb == "read" else os.path.dirname(name) or os.curdir
        grant = f"guard=Guard({verb}=[{to_grant!r}])"
        if not self.grants.workspace and not os.path.isabs(name):
            grant = f'workspace="folder", or {grant}'
        return (
            f"{name!r} is not granted for {verb.removesuffix('e')}ing. {instead} "
            f"The runtime's owner can give {grant}."
        )

    def opening(self, path: Any, mode: Any, flags: int) -> str | None:
        if isinstance(path, int):
            by_cell = is_cell_frame(next(_callers()))
            return "a file is opened by its name, not by a number." if by_cell else None
        if self.in_host and path == tempfile.tempdir:
            return None  # how `tempfile` begins; the file itself is checked next
        return self.writing(path) if flags & _WRITING else self.reading(path)

    def making_folder(self, path: Any, *_: Any) -> str | None:
        return None if os.path.isdir(path) else self.writing(path)

    def moving(self, source: Any, target: Any, *_: Any) -> str | None:
        return self.writing(source) or self.writing(target)

    def making_temporary(self, path: Any) -> None:
        """An inline kernel has no temporary folder of its own, so it gets what it makes there."""
        real = os.path.realpath(os.fsdecode(path))
        if self.in_host and os.path.dirname(real) == self._temporary and not os.path.lexists(real):
            self._writable = [*filter(os.path.lexists, self._writable), real]

    def database(self, path: Any) -> str | None:
        name, options = os.fsdecode(path), dict[str, list[str]]()
        if name.startswith("file:"):
            parts = urlsplit(name)
            name, options = unquote(parts.path), parse_qs(parts.query)
        if name in ("", ":memory:") or options.get("mode") == ["memory"]:
            return None
        return self.reading(name) if options.get("mode") == ["ro"] else self.writing(name)

    def linking(self, *_: Any) -> str:
        return "symbolic links cannot be made. Copy the file instead."

    def changing_folder(self, *_: Any) -> str:
        return "all sessions share the working folder, so it cannot change. Use a longer path."

    def networking(self, *_: Any) -> str | None:
        if self.grants.network:
            return None
        return (
            "there is no network here. Work with what you were given. "
            "The runtime's owner can give guard=Guard(network=True)."
        )

    def making_socket(self, socket: Any, family: int, *_: Any) -> str | None:
        # Every event loop wraps a connected pair of local sockets.
        return None if family in (_AF_UNIX, -1) else self.networking()

    def addressing(self, socket: Any, address: Any) -> str | None:
        if address is not None and socket.family == _AF_UNIX:
            return "local sockets cannot be used. The runtime's owner can bridge the service."
        if address is not None and self.grants.network:
            self.effect = "used the network"
        return None if address is None else self.networking()

    def starting(self, *_: Any) -> str | None:
        if self.grants.processes:
            self.effect = "started a process"
            return None
        return (
            "other processes cannot be started or signalled. Do the work in Python, in this one. "
            "The runtime's owner can give guard=Guard(processes=True)."
        )

    def signalling(self, pid: int, *_: Any) -> str | None:
        return None if pid == os.getpid() and not self.in_host else self.starting()

    def calling_c(self, *_: Any) -> str | None:
        """Only cells are refused, since scikit-learn finds its thread pools through ctypes."""
        for frame in _callers():
            if not str(frame.f_globals.get("__name__")).startswith(("ctypes", "numpy.ctypeslib")):
                if not is_cell_frame(frame):
                    return None
                break
        return "a cell cannot call C through ctypes. Use Python and the granted packages."


_CHECKS: dict[str, Any] = {
    event: check
    for check, events in {
        Auditor.opening: "open",
        Auditor.reading: "os.listdir os.scandir os.getxattr os.listxattr",
        Auditor.writing: "os.remove os.rmdir os.truncate os.chmod os.chown os.utime os.chflags "
        "os.setxattr os.removexattr shutil.rmtree",
        Auditor.making_folder: "os.mkdir",
        Auditor.moving: "os.rename os.link",
        Auditor.linking: "os.symlink",
        Auditor.changing_folder: "os.chdir",
        Auditor.making_temporary: "tempfile.mkstemp tempfile.mkdtemp",
        Auditor.database: "sqlite3.connect",
        Auditor.making_socket: "socket.__new__",
        Auditor.addressing: "socket.connect socket.bind socket.sendto socket.sendmsg",
        Auditor.networking: "socket.getaddrinfo socket.gethostbyname socket.gethostbyaddr "
        "socket.getnameinfo",
        Auditor.starting: "subprocess.Popen os.system os.exec os.fork os.forkpty os.posix_spawn "
        "os.spawn os.killpg _posixsubprocess.fork_exec",
        Auditor.signalling: "os.kill",
        Auditor.calling_c: "ctypes.dlopen ctypes.dlsym ctypes.dlsym/handle ctypes.call_function "
        "ctypes.cdata ctypes.string_at ctypes.wstring_at sqlite3.load_extension",
    }.items()
    for event in events.split()
}

_inline: WeakKeyDictionary[Store, Auditor] = WeakKeyDictionary()
_of_process: Auditor | None = None
_installed = False


def audit_process(auditor: Auditor) -> None:
    """Audit every thread of this process from now on."""
    global _of_process
    _of_process = auditor
    sys.addaudithook(_audit_hook)


def audit_inline(auditor: Auditor, store: Store) -> None:
    """Audit only this store's transactions, since all else in the process is the host's."""
    global _installed
    _inline[store] = auditor
    if not _installed:
        _installed = True
        sys.addaudithook(_audit_hook)
        _collections.watch()


def take_effect(store: Store) -> str:
    """The latest outside effect of this store's kernel since the last call, if there was one."""
    auditor = _of_process or _inline.get(store)
    if auditor is None:
        return ""
    effect, auditor.effect = auditor.effect, ""
    return effect


class _Collections:
    """The garbage collector's latest phase. It may run in a cell, and remove the host's own files.

    Its callbacks run no Python code, in which Ctrl-C or a time limit would be raised and ignored.
    """

    __slots__ = ("in_this_thread", "start")

    def __init__(self) -> None:
        self.start: object = None
        self.in_this_thread = threading.local()

    def watch(self) -> None:
        """A callback is given "start" or "stop", and a new dict for each phase."""
        gc.callbacks.extend(partial(setattr, target) for target in (self, self.in_this_thread))

    @property
    def is_running_here(self) -> bool:
        return getattr(self.in_this_thread, "start", self) is self.start


# One slot under both names, so that the end of a collection overwrites its start.
_Collections.stop = vars(_Collections)["start"]  # type: ignore[attr-defined]
_collections = _Collections()


def _audit_hook(event: str, args: tuple[Any, ...]) -> None:
    # Python calls this for every `id()` too, so the usual way out comes first. As it exits, it
    # sets this module's variables to None and still calls the hook.
    if _CHECKS and event in _CHECKS:
        _check_event(event, args)


def _check_event(event: str, args: tuple[Any, ...]) -> None:
    auditor = _of_process
    if auditor is None:
        txn = current.get()
        auditor = None if txn is None else _inline.get(txn.store)
        if auditor is None or _collections.is_running_here:
            return
    if _is_housekeeping(args):
        return
    refusal = _CHECKS[event](auditor, *args)
    if refusal is not None and not _is_importing_a_library():
        raise Denied(refusal)


def _callers() -> Iterator[FrameType]:
    """The frames from the one that raised the event out to where the cell or hook began."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    while frame is not None:
        yield frame
        frame = None if frame.f_code is run_as.__code__ else frame.f_back


def _is_housekeeping(args: tuple[Any, ...]) -> bool:
    """Finding a module or its source, or the steps of an `rmtree` that was checked as a whole."""
    frame = next(_callers(), None)
    if frame is None:
        return False
    code = frame.f_code
    if code.co_filename.startswith(_IMPORTER):
        return True
    module = None if is_cell_frame(frame) else frame.f_globals.get("__name__")
    if module == "tokenize":
        return str(args[0]).endswith(".py")
    return module == "shutil" and code.co_name.startswith("_rmtree")


def _is_importing_a_library() -> bool:
    """A package may need its settings or its cache in order to load at all."""
    for frame in _callers():
        code = frame.f_code
        if is_cell_frame(frame) or code.co_name == "<module>":
            return is_installed(code.co_filename)
    return False
