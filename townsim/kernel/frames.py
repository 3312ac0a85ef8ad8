"""Length-prefixed messages on a pipe."""

import os
import struct
from typing import BinaryIO

COUNTER = struct.Struct("<Q")
IN_KERNEL = "TOWNSIM_KERNEL"
"""Set in a kernel process's environment."""


def write_frame(descriptor: int, data: bytes) -> None:
    header = COUNTER.pack(len(data))
    for part in (header + data,) if len(data) < 65_536 else (header, data):
        view = memoryview(part)
        while view:
            view = view[os.write(descriptor, view) :]


def read_frame(reader: BinaryIO) -> bytes | None:
    """None if the other end has closed."""
    header = reader.read(COUNTER.size)
    if len(header) < COUNTER.size:
        return None
    (size,) = COUNTER.unpack(header)
    data = reader.read(size)
    return data if len(data) == size else None
