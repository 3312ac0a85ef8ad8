"""Controls the terminal's modes: watches for a key, and restores the modes after any signal."""

import os
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_INPUT = 0
_ABRUPT = (signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)
_POLL_SECONDS, _NUDGE_SECONDS = 0.05, 0.25


def has_keyboard() -> bool:
    """Whether keys can be read. A background job would be stopped for touching the terminal."""
    if sys.stdin is None or not sys.stdin.isatty():
        return False
    try:
        return os.tcgetpgrp(_INPUT) == os.getpgrp()
    except OSError:  # not our controlling terminal, so there is no job control
        return True


def _set_modes(modes: list[object] | None) -> None:
    if modes is not None and has_keyboard():
        with suppress(termios.error):
            termios.tcsetattr(_INPUT, termios.TCSANOW, modes)  # type: ignore[arg-type]


def _modes() -> list[object] | None:
    try:
        return termios.tcgetattr(_INPUT) if has_keyboard() else None
    except termios.error:
        return None


@contextmanager
def modes_kept(
    leave: Callable[[], None] = lambda: None, come_back: Callable[[], None] = lambda: None
) -> Iterator[None]:
    """Restores the terminal's modes at the end, on Ctrl-\\ or a hang-up, and during Ctrl-Z."""
    original = _modes()

    def give_back(number: int, frame: object) -> None:
        present = _modes()
        with suppress(OSError):
            leave()
        _set_modes(original)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(number, give_back)
        _set_modes(present)
        come_back()

    handled = [number for number in _ABRUPT if signal.getsignal(number) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, give_back)
    try:
        yield
    finally:
        _set_modes(original)
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def heeding_signals() -> Iterator[None]:
    """readline overlooks a signal that comes as it prints its prompt, until another one comes."""
    done, main = threading.Event(), threading.get_ident()

    def nudge() -> None:
        while not done.wait(_NUDGE_SECONDS):
            signal.pthread_kill(main, signal.SIGURG)

    before = signal.signal(signal.SIGURG, lambda *_: None)
    thread = threading.Thread(target=nudge, daemon=True)
    try:
        thread.start()
        yield
    finally:
        done.set()
        signal.signal(signal.SIGURG, before)


class KeyWatch:
    """A thread that waits for one key. What is typed after that key is left for the next reader."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.pressed = threading.Event()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._before: list[object] | None = None

    @property
    def is_on(self) -> bool:
        return self._thread is not None

    def start(self) -> None:
        self.pressed.clear()
        self._stopping.clear()
        self._before = _modes()
        if self._before is not None:
            tty.setcbreak(_INPUT, termios.TCSANOW)
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()

    def stop(self) -> None:
        if self._thread is not None:
            self._stopping.set()
            self._thread.join()
            self._thread = None
            _set_modes(self._before)

    def _watch(self) -> None:
        with suppress(OSError):
            while not self._stopping.wait(0 if has_keyboard() else _POLL_SECONDS):
                if select.select([_INPUT], [], [], _POLL_SECONDS)[0] and has_keyboard():
                    if not (key := os.read(_INPUT, 1)):
                        return
                    if key == self._key:
                        self.pressed.set()
                        return
