"""`remember`, by which a character's `observe()` gives its agent memories."""

from collections.abc import Callable
from contextvars import ContextVar

from townsim.errors import Refused
from townsim.kernel.cells.helpers import checked_memory

_Formed = list[tuple[int, str, float]]
_observing: ContextVar[tuple[int, _Formed] | None] = ContextVar("observing", default=None)


def forming_memories(tick: int, observe: Callable[[], str]) -> tuple[str, _Formed]:
    """What `observe` returns, and the tick, text and importance of what it gives `remember`."""
    formed: _Formed = []
    token = _observing.set((tick, formed))
    try:
        return observe(), formed
    finally:
        _observing.reset(token)


def remember(text: str, importance: float = 5, *, tick: int | None = None) -> None:
    """In `Character.observe()`: give the character's agent a memory, with no model call.

    `tick` is when it happened, by default now. The same text with the same tick is kept once, so
    each observation may pass on the whole of a short log.
    """
    if (observing := _observing.get()) is None:
        raise Refused(
            "townsim.remember works only in a character's observe(), when a simulation calls it. "
            "Note the event in a field, and pass it to remember there."
        )
    now, formed = observing
    if tick is not None and (type(tick) is not int or not 0 <= tick <= now):
        raise ValueError(f"a memory's tick must be from 0 to {now}, not {tick!r:.40}")
    formed.append((now if tick is None else tick, *checked_memory(text, importance)))
