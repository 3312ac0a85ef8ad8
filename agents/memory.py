"""What a character has chosen to remember, ranked by recency, importance and relevance."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from townsim.errors import UsageError

MAX_MEMORIES = 1_000
"""Past this, the tenth that is least recent and least important is forgotten."""
DECAY = 0.995
"""Of recency, for each tick. The ranking and this figure follow Park et al. 2023."""
REFLECTION_IMPORTANCE = 8

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]+|[^\W{_UNSPACED}]+")


@dataclass(frozen=True, kw_only=True)
class Memory:
    """How characters' memories are used."""

    recalled: int = 3
    """How many relevant memories go into each observation."""
    embedder: Callable[[list[str]], Any] | None = None
    """Gives a vector for each text. Without one, relevance goes by shared words."""
    reflect_after: float | None = None
    """Condense the new memories, with one model call, whenever their importance adds up to this."""

    def __post_init__(self) -> None:
        if type(self.recalled) is not int or self.recalled < 0:
            raise UsageError(f"Memory.recalled must be a whole number, not {self.recalled!r}.")
        if self.embedder is not None and not callable(self.embedder):
            raise UsageError("Memory.embedder must be a function from texts to vectors.")
        after = self.reflect_after
        if after is not None and (type(after) not in (int, float) or not after > 0):
            raise UsageError(f"Memory.reflect_after must be a positive number, not {after!r}.")


class Remembered(NamedTuple):
    tick: int
    text: str
    importance: float
    reflection: bool = False

    def __str__(self) -> str:
        return f"(tick {self.tick}) {self.text}" if self.tick else self.text


def terms(text: str) -> frozenset[str]:
    """Words without their endings or, in scripts that have no spaces, pairs of signs."""
    found: set[str] = set()
    for word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
        if re.match(f"[{_UNSPACED}]", word):
            found.update(word[i : i + 2] for i in range(max(1, len(word) - 1)))
        else:
            found.add(word.removesuffix("s")[:6] if len(word) > 3 else word)
    return frozenset(found)


def _scaled(values: Sequence[float]) -> list[float]:
    low, high = min(values), max(values)
    return [(value - low) / (high - low) if high > low else 0.0 for value in values]


class Memories:
    def __init__(self, settings: Memory) -> None:
        self.settings = settings
        self.items: list[Remembered] = []
        self.unsaved: list[Remembered] = []
        self._terms: dict[str, frozenset[str]] = {}
        self._vectors: dict[str, list[float]] = {}

    def add(self, item: Remembered) -> None:
        self.unsaved.append(item)
        if item.text in self._terms:
            self.items = [each for each in self.items if each.text != item.text]
        self.items.append(item)
        self._terms[item.text] = terms(item.text)
        if len(self.items) > MAX_MEMORIES:
            worth = dict(zip(self.items, self._worth(self.items, item.tick), strict=True))
            for weak in sorted(self.items, key=worth.__getitem__)[: MAX_MEMORIES // 10]:
                del self._terms[weak.text]
                self._vectors.pop(weak.text, None)
            self.items = [each for each in self.items if each.text in self._terms]

    def unreflected(self) -> list[Remembered]:
        """The memories since the last reflection, if it is time for another."""
        after = self.settings.reflect_after
        if after is None:
            return []
        last = max((i for i, item in enumerate(self.items) if item.reflection), default=-1)
        fresh = self.items[last + 1 :]
        return fresh if sum(item.importance for item in fresh) >= after else []

    def recall(
        self,
        query: str,
        tick: int,
        count: int,
        *,
        also: Sequence[Remembered] = (),
        only_relevant: bool = False,
    ) -> list[Remembered]:
        items = [*self.items, *(item for item in also if item.text not in self._terms)]
        if not items or not count:
            return []
        relevance = (
            self._by_meaning(query, items)
            if self.settings.embedder
            else self._by_words(query, items)
        )
        scores = [a + b for a, b in zip(self._worth(items, tick), _scaled(relevance), strict=True)]
        ranked = sorted(
            range(len(items)), key=lambda i: (relevance[i] > 0, scores[i], i), reverse=True
        )
        return [items[i] for i in ranked[:count] if relevance[i] > 0 or not only_relevant]

    @staticmethod
    def _worth(items: list[Remembered], tick: int) -> list[float]:
        """Each on its own fixed scale, so that a difference of one tick stays a small one."""
        return [DECAY ** (tick - item.tick) + item.importance / 10 for item in items]

    def _by_words(self, query: str, items: list[Remembered]) -> list[float]:
        """Shared words count for more, the rarer they are among the memories."""
        wanted = terms(query)
        words = [self._terms.get(item.text) or terms(item.text) for item in items]
        shared = [sorted(wanted & each) for each in words]
        counts = Counter(word for found in shared for word in found)
        weight = {word: math.log(1 + len(items) / count) for word, count in counts.items()}
        return [
            sum(weight[word] for word in found) / math.sqrt(len(each) or 1)
            for found, each in zip(shared, words, strict=True)
        ]

    def _by_meaning(self, query: str, items: list[Remembered]) -> list[float]:
        assert self.settings.embedder is not None
        new = [item.text for item in items if item.text not in self._vectors]
        try:
            given = [[float(x) for x in vector] for vector in self.settings.embedder([query, *new])]
            norms = [math.hypot(*vector) or 1 for vector in given]
            asked, *vectors = [[x / n for x in v] for v, n in zip(given, norms, strict=True)]
            self._vectors.update(zip(new, vectors, strict=True))
        except Exception as error:
            raise UsageError(f"the embedder gave no vector for each text: {error!r}") from error
        return [sum(map(float.__mul__, asked, self._vectors[item.text])) for item in items]
