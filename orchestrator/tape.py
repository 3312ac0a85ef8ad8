"""Lets an interrupted tick start again from its beginning, without doing anything twice."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from townsim.kernel import protocol as p
from townsim.kernel.kernel import author_of
from townsim.runtime.engine import Engine
from townsim.runtime.journal import Logged


def _key(entry: p.Entry) -> tuple[type, str]:
    return type(entry), author_of(entry)


def _belongs_to_the_tick(logged: Logged) -> bool:
    if isinstance(logged.entry, p.BeginTick | p.Cast | p.Step | p.Survey):
        return logged.outcome.failure is None  # a hook that failed is tried again
    return isinstance(logged.entry, p.Observe | p.Reveal) or getattr(
        logged.entry, "scheduled", False
    )


class Tape:
    """The entries that the present tick has already run are answered from the record."""

    def __init__(self, engine: Engine, already_run: Iterable[Logged] = ()) -> None:
        self.engine = engine
        self._waiting: dict[tuple[type, str], deque[Logged]] = defaultdict(deque)
        for logged in filter(_belongs_to_the_tick, already_run):
            self._waiting[_key(logged.entry)].append(logged)

    @property
    def is_empty(self) -> bool:
        return not any(self._waiting.values())

    def has_next(self, entry: p.Entry) -> bool:
        return bool(self._waiting and self._waiting.get(_key(entry)))

    def submit(self, entries: Sequence[p.AnyEntry]) -> list[Logged]:
        known = [self._waiting[_key(e)].popleft() if self.has_next(e) else None for e in entries]
        fresh = [entry for entry, logged in zip(entries, known, strict=True) if logged is None]
        ran = iter(self.engine.submit(fresh) if fresh else ())
        return [logged or next(ran) for logged in known]
