"""Captures what a cell prints, capped as it arrives."""

import io
import re
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

from townsim.errors import Refused
from townsim.protocol.names import KEPT_AS
from townsim.protocol.status import MAX_STREAMED
from townsim.state.codec.encoding import valid_text

# As in `<map object at 0x7f…>`. It differs between runs, and output goes into prompts.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}(?=>)")
MAX_KEPT = 1_000_000
"""The most characters that `last_output` holds."""
_SURELY_A_COPY = 200
_NO_MORE = "\n[… further output is left out …]\n"


class Capture:
    """A cell's output. Of one that is too long, it keeps the start and the end."""

    def __init__(
        self, limit: int, keep: bool = False, listener: Callable[[str], object] | None = None
    ) -> None:
        self.length = 0
        """How many characters have been written."""
        self._shown = limit
        self._keep = keep
        self._limit = MAX_KEPT if keep and limit < MAX_KEPT else limit
        self._parts: list[str] = []
        self._dropped = 0
        self._attached: dict[str, str] = {}
        self.listener = listener
        """Is given each piece as it is written."""
        self._streamed = 0

    def attach(self, value: str, text: str) -> None:
        """Show `text` whole at the end. It holds `value`, so printing that too adds nothing."""
        self._attached[text] = value

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        for value in self._attached.values():
            for form in (repr(value), value) if value else ():
                text = (
                    text.replace(form, "") if len(value) > _SURELY_A_COPY or text == form else text
                )
        self._parts.append(text)
        if (listener := self.listener) is not None and self._streamed <= MAX_STREAMED:
            room = MAX_STREAMED - self._streamed
            self._streamed += len(text)
            listener(_clean(text[:room]) + (_NO_MORE if len(text) > room else ""))
        self.length += len(text)
        if self.length - self._dropped > 2 * self._limit:
            self._squeeze()
        return len(text)

    def _squeeze(self) -> tuple[str, str]:
        text, half = "".join(self._parts), self._limit // 2
        head, tail = text[:half], text[max(half, len(text) - (self._limit - half)) :]
        self._dropped += len(text) - len(head) - len(tail)
        self._parts = [head, tail]
        return head, tail

    def overflow(self) -> str | None:
        """As much of the text as was kept, if that is more than is shown."""
        if self.length <= self._shown:
            return None
        head, tail = self._squeeze()
        return _clean(head + (_gap(self._dropped) if self._dropped else "") + tail)

    def text(self) -> str:
        if not self._attached:
            return self._capped() if self._parts else ""
        return (
            "\n".join(filter(None, [self._capped().rstrip(), *map(_clean, self._attached)])) + "\n"
        )

    def _capped(self) -> str:
        if not self._parts:
            return ""
        text, half = "".join(self._squeeze()), self._shown // 2
        left_out = len(text) + self._dropped - self._shown
        if left_out <= 0:
            return _clean(text)
        gap = _gap(left_out, f"; slice {KEPT_AS} to see them" if self._keep else "")
        return _clean(text[:half] + gap + text[half - self._shown :])


class _CellStream(io.TextIOBase):
    """A cell's standard streams."""

    encoding = "utf-8"

    def __init__(self, capture: Capture) -> None:
        self._capture = capture

    def write(self, text: str) -> int:
        return self._capture.write(text)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """A cell cannot close its output."""

    def read(self, size: int | None = -1) -> NoReturn:
        raise Refused("there is nobody to type input. Decide in your code.")

    readline = read


def _gap(count: int, advice: str = "") -> str:
    return f"\n[… {count:,} characters left out{advice} …]\n"


def _clean(text: str) -> str:
    return valid_text(_ADDRESS.sub("", text))


capturing: ContextVar[Capture | None] = ContextVar("townsim_capture", default=None)


_of_threads: tuple[dict[str, Any], Capture] | None = None


def capture_threads(running: tuple[dict[str, Any], Capture] | None) -> None:
    """Give the running cell's namespace and capture, so that what its threads print is captured."""
    global _of_threads
    _of_threads = running


def current_capture() -> Capture | None:
    """The capture of the cell that is running here, or whose session's code this thread is in."""
    capture, running = capturing.get(), _of_threads
    if capture is None and running is not None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        return running[1] if any(frame.f_globals is running[0] for frame in frames) else None
    return capture


class _StreamSwitch:
    """A standard stream that leads to the capture in a cell, and to the real stream elsewhere."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        if (capture := current_capture()) is None:
            return getattr(self.stream, name)
        return capture.write if name == "write" else getattr(_CellStream(capture), name)


_out: Any = _StreamSwitch(None)
_err: Any = _StreamSwitch(None)
_in: Any = _StreamSwitch(None)
_depth = 0


def switch_streams() -> None:
    """Install the switches. Inline kernels may nest, so only the outermost saves the streams."""
    global _depth
    _depth += 1
    if _depth == 1:
        if sys.stdout is not _out:
            _out.stream = sys.stdout
        if sys.stderr is not _err:
            _err.stream = sys.stderr
        if sys.stdin is not _in:
            _in.stream = sys.stdin
    sys.stdout, sys.stderr, sys.stdin = _out, _err, _in


def restore_streams() -> None:
    global _depth
    _depth -= 1
    if _depth == 0:
        sys.stdout, sys.stderr, sys.stdin = _out.stream, _err.stream, _in.stream


def reclaim_streams() -> None:
    """Undo any cell's assignment to `sys.stdout`."""
    sys.stdout, sys.stderr, sys.stdin = _out, _err, _in
