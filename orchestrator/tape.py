"""Lets an interrupted tick start again from its beginning, without doing anything twice."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from townsim.kernel import protocol as p
from townsim.kernel.kernel import author_of
from townsim.runtime.engine import Engine
from townsim.runtime.journal import Logged

_Key = tuple[type, str]
_HOOKS = (p.BeginTick, p.Cast, p.Step, p.Survey)


def _key(entry: p.Entry) -> _Key:
    return type(entry), author_of(entry)


class Tape:
    """The entries that the present tick has already run. They are answered from the record."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._done: dict[_Key, list[Logged]] = defaultdict(list)
        self._played: Counter[_Key] = Counter()

    def add(self, entries: Sequence[Logged]) -> None:
        for logged in entries:
            entry = logged.entry
            if isinstance(entry, _HOOKS):
                keep = logged.outcome.failure is None  # a hook that failed is tried again
            else:
                keep = isinstance(entry, p.Observe | p.Reveal) or getattr(entry, "scheduled", False)
            if keep:
                self._done[_key(entry)].append(logged)

    def rewind(self) -> None:
        self._played.clear()

    def clear(self) -> None:
        self._done.clear()
        self._played.clear()

    def has_next(self, entry: p.Entry) -> bool:
        return self._played[_key(entry)] < len(self._done.get(_key(entry), ()))

    def submit(self, entries: Sequence[p.AnyEntry]) -> list[Logged]:
        results: list[Logged | None] = []
        for entry in entries:
            key = _key(entry)
            results.append(self._done[key][self._played[key]] if self.has_next(entry) else None)
            self._played[key] += 1
        fresh = [entry for entry, result in zip(entries, results, strict=True) if result is None]
        ran = iter(self.engine.submit(fresh, self.add) if fresh else ())
        return [result or next(ran) for result in results]
