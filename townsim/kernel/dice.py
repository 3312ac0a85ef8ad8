"""Decides which stream of random numbers each cell, action and hook draws from.

A stream follows from the run's seed, the author, the tick, and how many streams of its kind that
author has used in the tick. A session's actions have streams apart from its own code, and a failed
cell does not get back those that it used. So a session cannot seed, advance or foresee them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from townsim.kernel.seeding import (
    Kept,
    Stream,
    digest,
    keep_generators,
    position,
    put_back,
    seed_new_generators,
)
from townsim.protocol.types import StreamCounts

_none_used = lru_cache(maxsize=1)(StreamCounts)


@lru_cache(maxsize=256)
def _stream(*key: object) -> Stream:
    return Stream(digest(*key))


class Dice:
    """One kernel's choice of random streams."""

    def __init__(self, seed: int, *, shared: bool) -> None:
        """With `shared`, the rule of format 1 applies: an action draws from its cell's stream."""
        seed_new_generators()
        self.seed = seed
        self.shared = shared
        self.counts: dict[str, StreamCounts] = {}
        self._author, self._used = "", StreamCounts(0)
        self._occasion: object = None
        """The hook or query that is running, whose counts are not kept. None for a cell."""
        self._stream: Stream | None = None
        """The stream of the running code, outside its actions."""
        self._with_numpy = True
        """False while code runs that cannot reach numpy, whose generator is then left alone."""
        self._position = 0
        """Where the generators stood that were then left unseeded."""

    def start(self, author: str, tick: int, occasion: object, with_numpy: bool = True) -> None:
        """Start the stream of a hook or a query. The same occasion gets the same numbers."""
        self._author, self._used, self._occasion = author, _none_used(tick), occasion
        self._stream = _stream(self.seed, author, tick, occasion)
        if self._with_numpy and not with_numpy:  # else a batch of routines goes on
            self._position = position(False)
        self._with_numpy = with_numpy
        self._stream.start(with_numpy)

    def start_segment(self, author: str, tick: int, with_numpy: bool = True) -> None:
        """Start a stream that none of the author's cells has used."""
        used = self._counts_of(author, tick)
        self._author, self._used, self._occasion = author, used, None
        number = f"{used.own} after {used.stops}" if used.stops else used.own + 1
        self._stream = stream = _stream(self.seed, author, tick, number)
        self._with_numpy, self._position = with_numpy, position(False)
        stream.start(with_numpy)

    def start_unseeded(self) -> None:
        """Start a segment that is not expected to draw."""
        self._stream, self._with_numpy, self._position = None, False, position(True)

    def was_used(self) -> bool:
        """Whether the running code has drawn from its stream."""
        return self._stream is not None and self._stream.was_used(self._with_numpy)

    def end_segment(self) -> bool:
        """Returns whether the code has drawn from a generator that was left unseeded."""
        stream, self._stream = self._stream, None
        if stream is not None and self._occasion is None and stream.was_used(self._with_numpy):
            tick, stops, own, actions = self._used
            self.counts[self._author] = StreamCounts(tick, stops, own + 1, actions)
        was_seeded, self._with_numpy = self._with_numpy, True
        return not was_seeded and position(stream is None) != self._position

    @contextmanager
    def aside(self, occasion: str) -> Iterator[None]:
        """Give the start of a hook a stream of its own, which tells it nothing of the hook's."""
        outer = self._occasion
        if not self.shared:
            self.start(self._author, self._used.tick, f"{outer} {occasion}")
        yield
        if not self.shared:
            self.start(self._author, self._used.tick, outer)

    def start_action(self, trial: str) -> tuple[Stream, Kept]:
        """Set the caller's stream aside for an action's. `trial` names a sealed move, if any."""
        tick, stops, _, actions = self._used
        if trial:
            stream = _stream(self.seed, trial)
        else:
            stream = _stream(self.seed, self._author, tick, self._occasion, stops, actions)
        callers = keep_generators()
        stream.start()
        return stream, callers

    def end_action(self, stream: Stream, callers: Kept, trial: str) -> bool:
        """Give the caller its stream back. Returns whether the action drew."""
        drew = stream.was_used()
        put_back(callers)
        if drew and not trial:
            self._used = self._used._replace(actions=self._used.actions + 1)
            if self._occasion is None and self._stream is not None:
                self.counts[self._author] = self._used
        return drew

    def note_stop(self, author: str, tick: int) -> None:
        """Move on to unused streams after a cell that was stopped. No recovery runs such a cell
        again, so how far it got must not matter.
        """
        self.counts[author] = StreamCounts(tick, stops=self._counts_of(author, tick).stops + 1)

    def _counts_of(self, author: str, tick: int) -> StreamCounts:
        counts = self.counts.get(author)
        return counts if counts is not None and counts.tick == tick else _none_used(tick)
