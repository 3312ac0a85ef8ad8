"""Keeps the garbage collector from going through a large world again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG = 50_000
"""New objects between two collections. With Python's 700, collecting is a third of a big tick."""
_YOUNG_IN_HOST = 500_000
"""A thousand model calls in flight hold some 150,000 objects, none of which is garbage yet."""


def collect_seldom(after: int = _YOUNG) -> None:
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, after), *older)


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Collect seldom in the host for the length of a block, then restore its settings."""
    before = gc.get_threshold()
    collect_seldom(_YOUNG_IN_HOST)
    changed = before != gc.get_threshold()  # else another thread has, and will restore them
    try:
        yield
    finally:
        if changed:
            gc.set_threshold(*before)
