"""Attaching on one machine: a name is a Unix socket, in a folder only its user can enter."""

import contextlib
import fcntl
import os
import re
import socket
import stat
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from townsim.errors import UsageError
from townsim.protocol.framing import COUNTER, LARGE
from townsim.runtime.attach.rpc import Transport

FOLDER_VARIABLE = "TOWNSIM_NAMES"
_LONGEST_PATH = 103

_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _let_go() -> None:
    """Close inherited sockets, or a forked child would keep a dead process's name alive."""
    for inherited in list(_open):
        inherited.close()


os.register_at_fork(after_in_child=_let_go)


def check_runtime_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,47}", name, re.ASCII):
        raise UsageError(
            f"{name!r:.60} cannot be a runtime's name. Use up to 48 letters, digits, _, . and -."
        )


def _folder() -> Path:
    # Not under TMPDIR, which differs between a user's terminals, notebooks and Ray workers.
    folder = Path(os.environ.get(FOLDER_VARIABLE) or f"/tmp/townsim-names-{os.getuid()}").absolute()
    advice = f"Set {FOLDER_VARIABLE} to a folder that only you can enter."
    try:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        found = folder.lstat()
    except OSError as error:
        raise UsageError(f"{folder} cannot hold names: {error.strerror}. {advice}") from None
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise UsageError(f"{folder} cannot hold names: it is not a private folder. {advice}")
    return folder


def path_of(name: str) -> Path:
    path = _folder() / f"{name}.sock"
    if len(os.fsencode(path)) > _LONGEST_PATH:
        raise UsageError(f"{path} is too long for a socket. Shorten the name or {FOLDER_VARIABLE}.")
    return path


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


class SocketTransport:
    """A transport of length-prefixed messages over a Unix socket."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._socket = connection
        self._sending, self._ending = threading.Lock(), threading.RLock()
        _open.add(connection)

    def send(self, message: bytes) -> None:
        head = COUNTER.pack(len(message))
        with self._sending:
            for part in (head + message,) if len(message) < LARGE else (head, message):
                self._socket.sendall(part)

    def receive(self) -> bytes:
        return self._read(COUNTER.unpack(self._read(COUNTER.size))[0])

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            parts.append(self._socket.recv(size, socket.MSG_WAITALL))
            if not parts[-1]:
                raise EOFError
            size -= len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        with self._ending, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def release(self) -> None:
        self.close()
        with self._sending, self._ending:  # or a thread could use the descriptor's number again
            self._socket.close()


def connect(name: str) -> SocketTransport | None:
    """A transport to the owner of a name, or None if no process holds the name."""
    path, connection = path_of(name), socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(True)
        connection.connect(str(path))
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return SocketTransport(connection)


def names_in_use() -> list[str]:
    found = []
    for path in sorted(_folder().glob("*.sock")):
        if transport := connect(path.stem):
            transport.release()
            found.append(path.stem)
    return found


class Listener:
    """The holder of a name. Clients that connect to it wait until `accept` is called."""

    def __init__(self, name: str) -> None:
        self._name, self._path = name, path_of(name)
        self._closed = False
        with _alone_in(self._path.parent):
            if transport := connect(name):
                transport.release()
                raise UsageError(
                    f"a runtime named {name!r} is already open on this machine. "
                    "Attach to it, or choose another name."
                )
            self._path.unlink(missing_ok=True)  # its owner was killed
            self._socket = socket.socket(socket.AF_UNIX)
            _open.add(self._socket)
            self._socket.setblocking(True)
            self._socket.bind(str(self._path))
            self._socket.listen(socket.SOMAXCONN)

    def accept(self, admit: Callable[[Transport], None]) -> None:
        def loop() -> None:
            while not self._closed:
                try:
                    admit(SocketTransport(self._socket.accept()[0]))
                except OSError:  # closed, or out of descriptors for now
                    time.sleep(0.1)

        threading.Thread(target=loop, name="townsim-attach", daemon=True).start()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # on Linux, only this ends an accept()
            self._socket.close()
