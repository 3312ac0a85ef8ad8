"""Lets a caller follow and cancel a blocking call: by Ctrl-C, or from another thread."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, TypeVar

from townsim import protocol as p

T = TypeVar("T")

POLL = 0.05
"""Seconds between looks at a watch."""
_TICK_HOOKS = (p.BeginTick, p.SelectActors, p.Observe, p.Reveal, p.Step, p.EndTick)
# The functions of `signal` spend ten times as long on turning handlers into members of an enum.
_signal = import_module("_signal")


class Interrupted(KeyboardInterrupt):
    """Raised in a call that has been cancelled, which then cleans up as it does after Ctrl-C."""


class Watch:
    """The link between a thread that blocks and whoever waits for it.

    The thread finds it with `current_watch`, and looks at it wherever it waits.
    """

    def __init__(self, *, streams: bool = False) -> None:
        self.streams = streams
        """Whether to collect what a cell prints, as it comes."""
        self.cancelled = False
        self.wake: Callable[[], object] | None = None
        """Set by a wait that would not notice a cancellation by itself."""
        self.output: deque[str] = deque()

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call a function under this watch."""
        outer, _thread.watch = _thread.watch, self
        try:
            return function(*args)
        finally:
            _thread.watch = outer

    def cancel(self) -> None:
        self.cancelled = True
        if (wake := self.wake) is not None:
            wake()

    def check(self) -> None:
        """Raise if the call is cancelled, but only once, so that its clean-up can run."""
        if self.cancelled:
            self.cancelled = False
            raise Interrupted

    def take_output(self) -> str:
        return "".join([self.output.popleft() for _ in range(len(self.output))])


class _Thread(threading.local):
    """What each thread has of its own."""

    watch: Watch | None = None


_thread = _Thread()


def current_watch() -> Watch | None:
    return _thread.watch


def check_cancelled() -> None:
    if _thread.watch is not None:
        _thread.watch.check()


def is_of_a_tick(message: p.Message) -> bool:
    """Whether a cancellation leaves this off the record, so that its tick can be resumed."""
    return isinstance(message, _TICK_HOOKS) or getattr(message, "scheduled", False)


def is_lone_cell(messages: Sequence[p.Message]) -> bool:
    """Whether this is one cell that a caller waits for. If cancelled, it is recorded as stopped."""
    is_cell = len(messages) == 1 and isinstance(messages[0], (p.Cell, p.ResumeCell, p.RefCell))
    return is_cell and not is_of_a_tick(messages[0])


def holding(lock: "threading.RLock") -> AbstractContextManager[object]:
    """Hold a lock. The wait for it can be cancelled."""
    return lock if _thread.watch is None else _Held(lock, _thread.watch)


class _Held:
    """A context that holds a lock, and looks at a watch while it waits for it."""

    def __init__(self, lock: "threading.RLock", watch: Watch) -> None:
        self.lock, self.watch = lock, watch

    def __enter__(self) -> None:
        self.watch.check()
        while not self.lock.acquire(True, POLL):
            self.watch.check()

    def __exit__(self, *exc: object) -> None:
        self.lock.release()


def deferring_ctrl_c(function: Callable[..., None], *args: Any) -> None:
    """Call a function so that Ctrl-C cancels its cell, and is raised once that is on record.

    A second Ctrl-C is raised at once. A program's own handler is left alone.
    """
    if (
        threading.get_ident() != threading.main_thread().ident
        or _signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        return function(*args)
    watch, pressed = Watch(), False

    def on_ctrl_c(*_: object) -> None:
        nonlocal pressed
        pressed = True
        _signal.signal(signal.SIGINT, signal.default_int_handler)
        watch.cancel()

    _signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        watch.run(function, *args)
    except Interrupted:
        pass
    finally:
        _signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt
