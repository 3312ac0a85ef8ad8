"""What a backend is, and the two that need no Ray: inline, and a child process."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import msgspec

from townsim import protocol as p
from townsim.kernel.cells.cell import is_importing
from townsim.kernel.kernel import Kernel
from townsim.kernel.seeding import keep_generators, put_back
from townsim.protocol.framing import LARGE
from townsim.runtime.backends.kernel_process import Death, KernelProcess, Progress
from townsim.runtime.watch import Watch, current_watch, is_lone_cell, is_of_a_tick
from townsim.state.codec.catalog import Catalog


class Job(msgspec.Struct, frozen=True):
    """One message for a kernel, with its number and its time limit."""

    number: int
    message: p.Message
    encoded: bytes
    seconds: float | None


class Lost(NamedTuple):
    """The account of how a kernel was lost. `began` is None if nobody can tell."""

    cause: str
    began: bool | None
    overran: bool = False
    cancelled: bool = False


Sink = Callable[[p.Outcome], None]
Meanwhile = Callable[[], None]
"""Work for the host while a kernel elsewhere goes on with a batch."""
_STEP = -1
_ONE_AT_A_TIME = threading.RLock()
"""Inline kernels share this process's random generators, streams and working folder."""


def watches_of(jobs: Sequence[Job]) -> tuple[Watch | None, Watch | None]:
    """This thread's watch: in first place if the jobs are a lone cell, in second if a tick's.

    Other jobs are never interrupted.
    """
    watch = current_watch()
    if watch is None or not jobs:
        return None, None
    if is_of_a_tick(jobs[0].message):
        return None, watch
    return watch if len(jobs) == 1 and is_lone_cell([jobs[0].message]) else None, None


class Backend(Protocol):
    """A place where a kernel runs."""

    def restart(self) -> None:
        """Replace the kernel, if there is one, with an empty one."""

    def run(self, jobs: Sequence[Job], sink: Sink, meanwhile: Meanwhile) -> Lost | None:
        """Run the jobs in order, giving each outcome to `sink`."""

    def close(self) -> None: ...


class InlineBackend:
    """A backend whose kernel is in this process."""

    def __init__(self, config: p.Config, catalog: Catalog) -> None:
        self._config = config
        self._catalog = catalog
        self._kernel: Kernel | None = None
        self._threads: dict[int, threading.Thread] = {}
        """The thread of each waiting cell, by its number, and of a waiting `World.step()`."""

    def restart(self) -> None:
        self.close()
        self._kernel, self._threads = Kernel(self._config, self._catalog), {}

    def run(self, jobs: Sequence[Job], sink: Sink, meanwhile: Meanwhile) -> Lost | None:
        kernel = self._kernel
        assert kernel is not None
        if self._threads and self._needs_another_thread(jobs):
            return Lost("a waiting cell cannot go on in another thread", began=False)
        with _ONE_AT_A_TIME:
            hosts = keep_generators()
            try:
                with kernel:
                    if current_watch() is None:
                        for job in jobs:
                            sink(kernel.handle(job.number, job.message))
                    else:
                        _run_watched(kernel, jobs, sink)
            finally:
                put_back(hosts)
        if self._threads or kernel.cells.waiting or kernel.hooks.game_master.is_waiting:
            waiting = [*kernel.cells.waiting, *[_STEP] * kernel.hooks.game_master.is_waiting]
            here = threading.current_thread()
            self._threads = {number: self._threads.get(number, here) for number in waiting}
        return None

    def _needs_another_thread(self, jobs: Sequence[Job]) -> bool:
        """A stack can be entered only by the thread that began it. A rebuilt one begins here."""
        here, messages = threading.current_thread(), (job.message for job in jobs)
        resumed = [x.cell for x in messages if isinstance(x, p.ResumeCell) and x.results]
        return any(self._threads.get(number, here) is not here for number in (_STEP, *resumed))

    def close(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel is not None:
            kernel.close()


def _run_watched(kernel: Kernel, jobs: Sequence[Job], sink: Sink) -> None:
    of_cell, of_tick = watches_of(jobs)
    watch = of_cell or of_tick or Watch()
    deadline, thread = kernel.executor.deadline, threading.get_ident()
    before = deadline.is_cancelled, watch.wake
    if threading.current_thread() is threading.main_thread():  # where only Ctrl-C cancels
        deadline.is_cancelled, watch.wake = lambda: watch.cancelled, deadline.notice_cancel
    else:
        deadline.is_cancelled = lambda: watch.cancelled and not is_importing(thread)
    kernel.cells.on_output = watch.output.append if watch.streams else None
    try:
        for job in jobs:
            outcome = kernel.handle(job.number, job.message)
            if of_tick is not None:
                of_tick.check()
            sink(outcome)
    finally:
        (deadline.is_cancelled, watch.wake), kernel.cells.on_output = before, None


def batch_of(jobs: Sequence[Job]) -> tuple[list[bytes], list[float | None]]:
    """Encoded jobs and their time limits. A large last message is kept apart, to save a copy."""
    pairs = [(job.number, msgspec.Raw(job.encoded)) for job in jobs]
    limits = [job.seconds for job in jobs]
    if not jobs or len(jobs[-1].encoded) < LARGE:
        return [p.encode(pairs)], limits
    pairs[-1] = jobs[-1].number, msgspec.Raw(b"")
    return [p.encode(pairs), jobs[-1].encoded], limits


def deliver(progress: Progress, sink: Sink) -> Lost | None:
    for data in progress.outcomes:
        try:
            outcome = p.decode_outcome(data)
        except msgspec.DecodeError:
            return Lost("an answer that made no sense", began=True)
        sink(outcome)
    return None if progress.death is None else Lost(*Death(*progress.death))


def pass_on(
    progress: Progress,
    sink: Sink,
    meanwhile: Meanwhile | None,
    of_cell: Watch | None,
    of_tick: Watch | None,
) -> Lost | None:
    """Hand over a wait's output and outcomes. `meanwhile` is given if more are to come."""
    if of_cell is not None and progress.output:
        of_cell.output.append(progress.output)
    lost = deliver(progress, sink)
    if lost is None and meanwhile is not None:
        meanwhile()
        if of_tick is not None:
            of_tick.check()
    return lost


class ProcessBackend:
    """A backend whose kernel is in a child process."""

    def __init__(self, config: p.Config) -> None:
        self._config = p.encode(config)
        self._kernel: KernelProcess | None = None

    def restart(self) -> None:
        self.close()
        self._kernel = KernelProcess(self._config)

    def run(self, jobs: Sequence[Job], sink: Sink, meanwhile: Meanwhile) -> Lost | None:
        kernel, waiting = self._kernel, len(jobs)
        assert kernel is not None
        of_cell, of_tick = watches_of(jobs)
        try:
            kernel.send(*batch_of(jobs), of_cell is not None and of_cell.streams)
            while waiting:
                if of_cell is not None and of_cell.cancelled:
                    kernel.cancel()
                progress = kernel.collect(0.1)
                waiting -= len(progress.outcomes)
                between = meanwhile if waiting else None
                if lost := pass_on(progress, sink, between, of_cell, of_tick):
                    return lost
        except KeyboardInterrupt:
            self.close()  # it will be rebuilt from the journal, and must not run on until then
            raise
        return None

    def close(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel is not None:
            kernel.close()
