"""The memory that a kernel process shares with its owner, for what cannot wait for an outcome."""

import mmap
from codecs import getincrementaldecoder

from townsim.protocol.framing import COUNTER

MAX_STREAMED = 1_000_000
"""The most characters of one cell that are passed on as they are printed."""
_STARTED, _CANCELLED, _STREAMED, _PRINTED, _OUTPUT = range(0, 5 * COUNTER.size, COUNTER.size)
SIZE = _OUTPUT + 4 * (MAX_STREAMED + 1000)
"""Pages that are never written take no memory."""


class KernelStatus:
    """Which message a kernel is running, whether that one is cancelled, and what it has printed.

    Messages are counted from 1. Unlike a write to a pipe, a write here cannot block, and leaves
    nothing half done if the cell is interrupted.
    """

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, SIZE)
        self._taken = 0
        self._decoder = getincrementaldecoder("utf-8")("replace")

    def _get(self, place: int) -> int:
        number: int = COUNTER.unpack_from(self._memory, place)[0]
        return number

    def close(self) -> None:
        self._memory.close()

    # The kernel's side

    def start(self, count: int) -> None:
        COUNTER.pack_into(self._memory, _STARTED, count)

    def is_cancelled(self) -> bool:
        return self._get(_CANCELLED) == self._get(_STARTED)

    def is_streamed(self, count: int) -> bool:
        if self._get(_STREAMED) != count:
            return False
        self._memory.seek(_OUTPUT)
        return True

    def write(self, text: str) -> None:
        self._memory.write(text.encode())
        COUNTER.pack_into(self._memory, _PRINTED, self._memory.tell() - _OUTPUT)

    # The owner's side

    @property
    def started(self) -> int:
        return self._get(_STARTED)

    def cancel(self, count: int) -> None:
        COUNTER.pack_into(self._memory, _CANCELLED, count)

    def stream(self, count: int) -> None:
        """Ask for the output of a message that has not been sent yet."""
        COUNTER.pack_into(self._memory, _PRINTED, 0)
        COUNTER.pack_into(self._memory, _STREAMED, count)
        self._taken = 0
        self._decoder.reset()

    def take_output(self) -> str:
        data = self._memory[_OUTPUT + self._taken : _OUTPUT + min(self._get(_PRINTED), SIZE)]
        self._taken += len(data)
        return self._decoder.decode(data)
