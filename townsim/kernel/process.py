"""A kernel process: reads batches from one pipe and writes outcomes to another."""

import fcntl
import os
import resource
import signal
import sys
import threading

import msgspec

from townsim import protocol
from townsim.kernel.cells.cell import is_importing
from townsim.kernel.gc_tuning import collect_seldom
from townsim.kernel.guard.enforcer import restrict_process
from townsim.kernel.kernel import Kernel
from townsim.protocol.framing import PipePoller, read_frame, write_frame
from townsim.protocol.status import KernelStatus
from townsim.state.codec.catalog import Catalog

_COPYING = (
    protocol.Inject,
    protocol.OpenSession,
    protocol.Pack,
    protocol.Retrieve,
    protocol.Save,
    protocol.NextPage,
    protocol.LoadRows,
    protocol.Restore,
)


_FOR_COPIES = 4
"""Saving or sending objects takes several times their size."""
_PER_THREAD = 512 * 2**20


def main() -> None:
    serve(*map(int, sys.argv[2:]))
    os._exit(0)  # without waiting for threads that cells started


def serve(inbox: int, outbox: int, lifeline: int, progress: int) -> None:
    die_with_owner(lifeline)
    collect_seldom()
    for descriptor in (inbox, outbox, lifeline, progress):
        os.set_inheritable(descriptor, False)
    status = KernelStatus(progress)
    count = 0
    with open(inbox, "rb") as reader:
        config = msgspec.msgpack.decode(read_frame(reader) or b"", type=protocol.Config)
        sys.path.extend(path for path in config.paths if path not in sys.path)
        memory_limit = MemoryLimit(config.limits.memory)
        confinement = restrict_process(config.policy.grants, config.folder)
        if not memory_limit.enforced:
            confinement.gaps.append("the memory limit, which needs Linux")
        kernel = Kernel(config)
        kernel.enforcer.confinement = confinement
        _stand_for_script(kernel.store.catalog)
        deadline, thread = kernel.executor.deadline, threading.get_ident()
        deadline.is_cancelled = lambda: status.is_cancelled() and not is_importing(thread)
        signal.signal(signal.SIGUSR1, lambda *_: deadline.notice_cancel())
        # The first batch may have been read along with the config. Any other is sent only once
        # the one before it is answered.
        poller, is_first = PipePoller(inbox), True
        with kernel:
            while (is_first or poller.has_data(None)) and (frame := read_frame(reader)):
                is_first = False
                kernel.cells.on_output = status.write if status.is_streamed(count + 1) else None
                for number, message in protocol.decode_batch(frame):
                    count += 1
                    status.start(count)
                    memory_limit.enforce(type(getattr(message, "entry", message)) not in _COPYING)
                    outcome = kernel.handle(number, message)
                    try:
                        data = protocol.encode(outcome)
                    except MemoryError:
                        memory_limit.enforce(False)
                        data = protocol.encode(outcome)
                    write_frame(outbox, data)
                memory_limit.enforce(False)


def _stand_for_script(catalog: Catalog) -> None:
    """Let `pickle` find the classes of the host's script, which it looks for in `__main__`."""

    def find(name: str) -> object:
        if (found := catalog.listed.get(f"__main__:{name}")) is None:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return found

    vars(sys.modules["__main__"])["__getattr__"] = find


def die_with_owner(lifeline: int) -> None:
    """Have the system kill this process group when the pipe closes, even inside C code."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os.killpg(0, signal.SIGKILL))
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


class MemoryLimit:
    """`Limits.memory` as a resource limit of this process.

    It limits data and not address space, of which threads and libraries reserve far more.
    """

    def __init__(self, limit: int) -> None:
        self.enforced = sys.platform == "linux"
        if not self.enforced:
            return
        inherited = resource.getrlimit(resource.RLIMIT_DATA)[1]
        most = min(_FOR_COPIES * limit, sys.maxsize if inherited < 0 else inherited)
        self._low, self._high = (min(limit, most), most), (most, most)
        self._strictly = True
        self.enforce(False)
        # OpenBLAS takes a buffer for each of its threads, and ends the process if it cannot.
        threads = max(1, limit // _PER_THREAD)
        if threads < (os.cpu_count() or 1) and "OMP_NUM_THREADS" not in os.environ:
            os.environ.setdefault("OPENBLAS_NUM_THREADS", str(threads))

    def enforce(self, strictly: bool) -> None:
        """Apply the limit itself if `strictly`, and otherwise one with room for copies."""
        if self.enforced and strictly != self._strictly:
            resource.setrlimit(resource.RLIMIT_DATA, self._low if strictly else self._high)
            self._strictly = strictly
