"""Refuses files, sockets, processes and new code while objects from a kernel are rebuilt.

A `__setstate__` that reopens `self.path` is harmless until a kernel chooses the path.
"""

import gc
import os
import sys
import threading
from functools import cache
from types import FrameType
from typing import Any

_EFFECTS = (
    *("open", "os.", "shutil.", "tempfile.", "mmap.", "sqlite3.", "ctypes.", "socket."),
    *("subprocess.", "pty.", "webbrowser.", "_thread.start", "_posixsubprocess."),
    *("exec", "compile", "code.", "function.", "marshal.", "pickle."),
)
_watches: dict[int, "Watch"] = {}


class Watch:
    """Covers this thread, from `start` to `stop`."""

    def __init__(self) -> None:
        self.refused = ""
        """The first effect that was tried, even if the code then caught the error."""
        self.on = False
        self._collecting = self._closed = False

    def start(self) -> None:
        if not (self.on or self._closed):
            _install()
            # Or the finalizer of some unrelated object could be refused.
            self.on, self._collecting = True, gc.isenabled()
            gc.disable()
            _watches[threading.get_ident()] = self

    def stop(self) -> None:
        if self.on:
            self.on = False
            _watches.pop(threading.get_ident(), None)
            if self._collecting:
                gc.enable()

    def close(self) -> None:
        self.stop()
        self._closed = True


@cache
def _install() -> None:
    """A hook cannot be removed, so a program that gets only plain data is spared this one."""
    sys.addaudithook(_hear)


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if _watches and event.startswith(_EFFECTS):
        watch = _watches.get(threading.get_ident())
        if watch is not None and not (event == "open" and _is_zone(*args)) and not _importing():
            watch.refused = watch.refused or event
            raise PermissionError(f"{event} is refused while an object is retrieved")


def _is_zone(path: Any, mode: Any, flags: int) -> bool:
    return (
        isinstance(path, str)
        and not flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        and "zoneinfo" in os.path.normpath(path).split(os.sep)
    )


def _importing() -> bool:
    """Whether an import has begun since the watch did. The program itself may be in one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != "townsim.runtime.cargo":
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
