"""What a character remembers, ranked by recency, importance and relevance."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from townsim.errors import UsageError

MAX_MEMORIES = 1_000
"""Past this many memories, the tenth that is least recent and least important is forgotten."""
DECAY = 0.995
"""The factor by which recency falls in each tick. It and the ranking follow Park et al. 2023."""
REFLECTION_IMPORTANCE = 8

Formed = tuple[int, str, float]
"""The tick, text and importance of a memory, as a kernel sends it."""

_HAN = "\u3400-\u9fff\U00020000-\U000323af"
_HANGUL = "\uac00-\ud7a3"
# Thai, Lao, Tibetan, Burmese, Khmer, kana and Yi.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\ua000-\ua48f"
_PAIRED = _HAN + _HANGUL + _UNSPACED
# Accents and the vowel signs of Indic scripts, which `\w` leaves out.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(rf"([{_PAIRED}]+)|((?:[^\W{_PAIRED}]|[{_MARKS}])+)")
_WORD_SIGN = re.compile(rf"[{_HAN}]|^[{_HANGUL}]")
# Hebrew, Arabic, Syriac and Ethiopic, which put particles in front of a word.
_PREFIXING = re.compile("[\u05d0-\u074f\u1200-\u137f]")
# The vowel points of Hebrew and Arabic, and joiners, all of which a writer may leave out.
_OPTIONAL = re.compile("[\u0591-\u05bd\u05bf-\u05c7\u0640\u064b-\u065f\u0670\u200c\u200d]")
_STEM, _MOST_PREFIXED = 6, 3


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
    """One memory."""

    tick: int
    text: str
    importance: float
    reflection: bool = False

    def __str__(self) -> str:
        return f"(tick {self.tick}) {self.text}" if self.tick else self.text


def terms(text: str) -> frozenset[str]:
    """The parts by which words are matched, whatever particles or endings are attached to them.

    They are a word's beginnings or, in Korean and in scripts without spaces, its pairs of signs.
    """
    found: set[str] = set()
    plain = _OPTIONAL.sub("", unicodedata.normalize("NFKC", text).casefold())
    for signs, word in _WORD.findall(plain):
        if signs:
            found.update(signs[i : i + 2] for i in range(max(1, len(signs) - 1)))
            found.update(_WORD_SIGN.findall(signs))
        elif _PREFIXING.match(word):
            for start in range(min(_MOST_PREFIXED, max(0, len(word) - 2)) + 1):
                found.update(_beginnings(word[start:]))
        else:
            found.update(_beginnings(word.removesuffix("s") if len(word) > 3 else word))
    return frozenset(found)


def _beginnings(word: str) -> list[str]:
    shortest = 4 if word.isascii() else 3  # or too many English words would be alike
    return [word[:length] for length in range(shortest, _STEM + 1)]


def _begins_any(start: str, words: Iterable[str]) -> bool:
    return len(start) > 1 and any(word.startswith(start) for word in words)


def _scaled(values: Sequence[float]) -> list[float]:
    low, high = min(values), max(values)
    return [(value - low) / (high - low) if high > low else 0.0 for value in values]


class Memories:
    """One character's memories, with the indexes by which they are recalled."""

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

    def form(self, memories: Iterable[Formed]) -> None:
        """Add those of an observation's memories that an earlier observation did not."""
        latest = {item.text: item.tick for item in self.items}
        for tick, text, importance in memories:
            if tick > latest.get(text, -1):
                latest[text] = tick
                self.add(Remembered(tick, text, importance))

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
        also: Iterable[Formed] = (),
    ) -> list[Remembered]:
        """The best memories for a query, including those in `also`, which are not yet added."""
        return self._best(self._with(also), query, tick, count, only_relevant=False)

    def to_show(
        self, observation: str, tick: int, formed: Sequence[Formed], history: Sequence[str]
    ) -> list[Remembered]:
        """The relevant memories that neither the observation nor the history already tells of."""
        told = "\n".join([observation, *history] if formed or history else [])
        # One that was recalled before keeps its place, or each tick would bring up weaker ones.
        items = [item for item in self._with(formed) if item.text not in told or str(item) in told]
        best = self._best(items, observation, tick, self.settings.recalled, only_relevant=True)
        return [item for item in best if item.text not in told]

    def _with(self, also: Iterable[Formed]) -> list[Remembered]:
        new = {each[1]: Remembered(*each) for each in also if each[1] not in self._terms}
        return [*self.items, *new.values()]

    def _best(
        self, items: list[Remembered], query: str, tick: int, count: int, *, only_relevant: bool
    ) -> list[Remembered]:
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
        """Recency plus importance, each on a fixed scale so that one tick makes little change."""
        return [DECAY ** (tick - item.tick) + item.importance / 10 for item in items]

    def _by_words(self, query: str, items: list[Remembered]) -> list[float]:
        """Shared words count for more, the rarer they are among the memories."""
        wanted = terms(query)
        words = [self._terms.get(item.text) or terms(item.text) for item in items]
        shared = [sorted(wanted & each) for each in words]
        if len(wanted) == 1 and not any(shared):  # such as Turkish "ev", for "evde"
            shared = [sorted(w for w in wanted if _begins_any(w, each)) for each in words]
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
