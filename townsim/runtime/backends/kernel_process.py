"""Starts a kernel process, talks to it, and ends it when it overruns."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from townsim.errors import UsageError
from townsim.protocol import status
from townsim.protocol.framing import COUNTER, IN_KERNEL, LARGE, PipePoller, widen, write_frame

GRACE = 1.0
"""Seconds that a cell gets, after its limit or a cancellation, to stop by itself."""

_MANY = 32
_PORTION = 250
"""Outcomes after which the host starts on them, while the kernel goes on."""
_BOOT = "import sys; sys.path.append(sys.argv[1]); from townsim.kernel.process import main; main()"
_INHERITED = ("PATH", "HOME", "LANG", "TZ", "LD_LIBRARY_PATH", "PYTHONHOME")
_INHERITED_PREFIXES = ("LC_", "OPENBLAS_", "OMP_", "MKL_")
_PREFIX = "townsim-kernel-"
_SETTLED = 60
"""Seconds after which a folder's owner has surely locked it."""


class Scratch:
    """A kernel's private temporary folder.

    It is locked while its owner lives, so that a later process can remove it if that owner is
    killed.
    """

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix=_PREFIX)
        self._lock = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for folder in Path(self.path).parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                _remove_if_abandoned(folder)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def _remove_if_abandoned(folder: Path) -> None:
    found = folder.lstat()
    if found.st_uid == os.getuid() and time.time() - found.st_mtime > _SETTLED:
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(lock)


class Death(NamedTuple):
    """The account of how a kernel process ended."""

    cause: str
    began: bool
    """Whether the first entry without an outcome had started to run."""
    overran: bool = False
    cancelled: bool = False
    """Whether what it overran was the time to stop after a cancellation."""


class Progress(NamedTuple):
    """The encoded outcomes that arrived during one wait for a kernel process."""

    outcomes: Sequence[bytes | bytearray]
    death: Death | None = None
    busy: bool = False
    """Whether one entry has been running for all of this wait."""
    output: str = ""
    """What a streamed cell has printed since the previous wait."""


def _environment() -> dict[str, str]:
    """A kernel's environment: no API keys, and the same hashes in every kernel."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _INHERITED or name.startswith(_INHERITED_PREFIXES)
    }
    return {**kept, "PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "MPLBACKEND": "agg", IN_KERNEL: "1"}


class KernelProcess:
    """A child process that runs a kernel, and the pipes to it."""

    def __init__(self, config: bytes) -> None:
        if os.name != "posix":
            raise UsageError("townsim's kernel process needs Linux or macOS. On Windows, use WSL.")
        inbox, self._to_kernel = os.pipe()
        self._from_kernel, outbox = os.pipe()
        lifeline, self._lifeline = os.pipe()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._scratch = Scratch()
        with tempfile.TemporaryFile() as progress:
            progress.truncate(status.SIZE)
            self._status = status.KernelStatus(progress.fileno())
            theirs = (inbox, outbox, lifeline, progress.fileno())
            root = str(Path(__file__).parents[3])
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, root, *map(str, theirs)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=theirs,
                env=_environment() | {"TMPDIR": self._scratch.path},
                start_new_session=True,
            )
        for descriptor in (inbox, outbox, lifeline):
            os.close(descriptor)
        widen(self._to_kernel)
        widen(self._from_kernel)
        self._owner = os.getpid()
        self._poller = PipePoller(self._from_kernel)
        self._buffer = bytearray()
        self._limits: deque[float | None] = deque()
        self._answered = 0
        self._running_since: float | None = None
        self._cancelled_at: float | None = None
        self._streams = False
        self._closed = False
        self.send([config], [])

    def send(
        self, batch: Sequence[bytes | memoryview], limits: list[float | None], streams: bool = False
    ) -> None:
        """Hand over a batch, in parts, with the seconds that each of its messages may take.

        With `streams`, it is one cell, whose output `collect` gives as it comes.
        """
        self._streams, self._cancelled_at = streams, None
        if streams:
            self._status.stream(self._answered + 1)
        self._limits.extend(limits)
        self._batch_size = len(limits)
        try:  # noqa: SIM105, as `suppress` takes as long as the write
            write_frame(self._to_kernel, *batch)
        except BrokenPipeError:  # `collect` will say how it died
            pass

    def cancel(self) -> None:
        """Have the cell that was sent last stop. If it does not, `collect` ends the kernel."""
        self._status.cancel(self._answered + 1)
        if self._began() and self._limits:  # until then, it may have no handler for the signal
            self._cancelled_at = self._cancelled_at or time.monotonic()
            self.process.send_signal(signal.SIGUSR1)

    def collect(self, seconds: float) -> Progress:
        """The outcomes that arrive until the batch is done, the kernel dies or the time is up."""
        progress = self._collect(seconds)
        return progress._replace(output=self._status.take_output()) if self._streams else progress

    def _collect(self, seconds: float) -> Progress:
        outcomes: list[bytes | bytearray] = []
        was_running = self._running_since
        until = time.monotonic() + seconds
        while self._limits:
            if len(self._limits) > _MANY:
                time.sleep(0.001)  # waking a reader for each outcome slows the kernel by a quarter
            if self._poller.has_data(25):
                data = os.read(self._from_kernel, 1 << 18)
                if not data:
                    return Progress(outcomes, self._death(overran=False))
                self._buffer += data
                self._take_frames(outcomes)
            elif self.process.poll() is not None and not self._poller.has_data(0):
                return Progress(outcomes, self._death(overran=False))  # a child holds the pipe
            elif self._overrunning():
                return Progress(outcomes, self._death(overran=True))
            if time.monotonic() > until or len(outcomes) >= self._portion():
                break
        return Progress(outcomes, busy=was_running is not None and not outcomes)

    def _portion(self) -> int:
        """The host is idle until the first portion of a long batch comes, and the kernel is idle
        while the host takes the last of any. So those are small.
        """
        left = len(self._limits)
        is_first = self._batch_size > 2 * _PORTION and self._batch_size - left < 3 * _MANY
        return 2 * _MANY if is_first else min(_PORTION, max(_MANY, left))

    def _take_frames(self, outcomes: list[bytes | bytearray]) -> None:
        while self._limits and len(buffer := self._buffer) >= COUNTER.size:
            end = COUNTER.size + COUNTER.unpack_from(buffer)[0]
            if end > len(buffer):
                break
            if end < LARGE:
                outcomes.append(bytes(buffer[COUNTER.size : end]))
                del buffer[:end]
            else:  # cutting a bytearray's ends off copies nothing
                self._buffer = buffer[end:]
                del buffer[end:], buffer[: COUNTER.size]
                outcomes.append(buffer)
            self._limits.popleft()
            self._answered += 1
            self._running_since = None

    def _began(self) -> bool:
        return self._status.started > self._answered

    def _overrunning(self) -> bool:
        if self._cancelled_at is not None:
            return time.monotonic() - self._cancelled_at > GRACE
        if self._running_since is None:
            self._running_since = time.monotonic() if self._began() else None
            return False
        limit = self._limits[0]
        return limit is not None and time.monotonic() - self._running_since > limit + GRACE

    def _death(self, *, overran: bool) -> Death:
        if not overran:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.5)
        self._kill()
        code = self.process.returncode
        cause = f"exit status {code}" if code >= 0 else f"signal {signal.Signals(-code).name}"
        if not self._answered and not self._began():
            self._stderr.seek(0)
            lines = self._stderr.read().decode(errors="replace").strip().splitlines()
            cause = lines[-1] if lines else cause
        return Death(cause, self._began(), overran, self._cancelled_at is not None)

    def _kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def close(self) -> None:
        if not self._closed and os.getpid() == self._owner:
            self._closed = True
            self._kill()
            for descriptor in (self._to_kernel, self._from_kernel, self._lifeline):
                os.close(descriptor)
            self._stderr.close()
            self._status.close()
            self._scratch.remove()
