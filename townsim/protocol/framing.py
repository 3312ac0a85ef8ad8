"""Length-prefixed messages on a pipe."""

import contextlib
import os
import select
import struct
import time
from typing import BinaryIO

COUNTER = struct.Struct("<Q")
LARGE = 1 << 20
"""Bytes from which a message is worth not copying."""
_MOMENT = 0.003
IN_KERNEL = "TOWNSIM_KERNEL"
"""Set in a kernel process's environment."""


def widen(pipe: int) -> None:
    """Enlarge a pipe, so that a large object needs fewer writes. A larger size would soon use up
    the user's quota.
    """
    import fcntl  # Windows has none, and gets as far as a clear error

    with contextlib.suppress(AttributeError, OSError):  # not Linux, or over the quota
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 18)


class PipePoller:
    """A poller of one pipe, which spins briefly before it sleeps while data keeps coming.

    Waking a sleeping process takes as long as a small cell.
    """

    def __init__(self, pipe: int) -> None:
        self._poller = select.poll()
        self._poller.register(pipe, select.POLLIN)
        self._is_quick = False

    def has_data(self, milliseconds: int | None) -> bool:
        poll, began = self._poller.poll, time.perf_counter()
        while self._is_quick and time.perf_counter() - began < _MOMENT:
            if poll(0):
                return True
            os.sched_yield()
        found = bool(poll(milliseconds))
        self._is_quick = found and time.perf_counter() - began < _MOMENT
        return found


def write_frame(descriptor: int, *parts: bytes | memoryview) -> None:
    size = sum(map(len, parts))
    parts = (COUNTER.pack(size), *parts)
    for part in (b"".join(parts),) if size < LARGE else parts:
        while (written := os.write(descriptor, part)) < len(part):
            part = memoryview(part)[written:]


def read_frame(reader: BinaryIO) -> bytes | None:
    """The next message, or None if the other end has closed."""
    header = reader.read(COUNTER.size)
    if len(header) < COUNTER.size:
        return None
    (size,) = COUNTER.unpack(header)
    data = reader.read(size)
    return data if len(data) == size else None
