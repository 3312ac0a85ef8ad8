"""The naming game (Baronchelli et al. 2006), with a committed minority (Xie et al. 2011).

With `names` set, it is the game that Ashery et al. (2025) gave to language models.
"""

import random
from collections import Counter
from dataclasses import field

from townsim import Character, World, action, law, private

POOL = "QMXYFJRZTK"
NEW, OLD = POOL[0], POOL[1]
MEMORY, MATCH, MISMATCH, STREAK_PER_AGENT = 5, 100, -50, 3


class Speaker(Character):
    """You and many others need one word for the same thing. Say one of your words, or invent one
    if you have none. If your hearer knows it, you both forget all others. If not, they learn it.
    """

    world: "Naming" = field(init=False)
    words: list[str] = private(default=[])
    committed: bool = private(default=False)
    hearer: "Speaker | None" = private(default=None)

    @action(when=lambda self: self.hearer is not None)
    def say(self, word: str) -> None:
        """Say a word to the one you have met."""
        if not self.words:
            self.words = [word]
        elif word not in self.words:
            raise ValueError(f"say one of your words: {', '.join(self.words)}")
        hearer, self.hearer = self.hearer, None
        assert hearer is not None
        if word in hearer.words:
            self.words, hearer.words = [word], [word]
        elif not hearer.committed:
            hearer.words.append(word)

    def observe(self) -> str:
        return f"You meet someone. Your words: {', '.join(self.words) or 'none yet'}."

    def routine(self) -> str:
        word = "random.choice(me.words)" if self.words else "f'{random.getrandbits(40):x}'"
        return f"me.say({word})"


class Player(Character):
    """You play many rounds with a partner. In each, you both pick a name at the same time. The
    same name earns each of you 100 points, and different names cost each 50. Earn all you can.
    """

    forgets = True  # or its conversation would outlast its memory of five rounds
    world: "Naming" = field(init=False)
    words: list[str] = private(default=[])  # its latest pick
    committed: bool = private(default=False)
    picked: bool = private(default=False)
    rounds: list[tuple[str, str]] = private(default=[])

    def offered(self) -> list[str]:
        """In a new order each time, since models favour what comes first."""
        return random.sample(POOL[: self.world.names], self.world.names)

    @action(options={"name": lambda self: self.offered()})
    def pick(self, name: str) -> None:
        """Pick your name for this round."""
        if name not in (offered := self.offered()):
            raise ValueError(f"pick one of: {', '.join(offered)}")
        self.words, self.picked = [name], True

    def observe(self) -> str:
        lines = [
            f"You picked {mine}, your partner {theirs}: {MATCH if mine == theirs else MISMATCH:+}."
            for mine, theirs in self.rounds
        ]
        return "\n".join([*lines, f"Pick one of: {', '.join(self.offered())}."])

    def routine(self) -> str:
        """Pick what your partners have picked most."""
        heard = [theirs for _, theirs in self.rounds]
        return f"me.pick({max(self.offered(), key=heard.count)!r})"


class Naming(World):
    committed: float = 0.0
    names: int = 0
    horizon: int | None = None
    agent_helpers = ()

    people: list[Speaker | Player] = []
    pairs: list[tuple[int, int]] = private(default=[])
    next_pair: tuple[int, int] = private(default=(0, 1))
    interactions: int = 0
    missed: int = 0
    streak: int = 0
    peak_words: int = 0
    peak_distinct: int = 0

    @law
    def is_playable(self) -> bool:
        """There are two agents or more, `committed` is from 0 to 1, and `names` is 0 or 2 to 10."""
        return (
            len(self.people) > 1 and 0 <= self.committed <= 1 and self.names in (0, *range(2, 11))
        )

    def setup(self, agents: int = 24) -> None:
        self.people = [(Player if self.names else Speaker)(name=f"p{i}") for i in range(agents)]
        if self.committed:
            for i, person in enumerate(self.people):
                person.committed = i < round(self.committed * agents)
                person.words = [NEW if person.committed else OLD]
                if isinstance(person, Player):
                    person.rounds = [(OLD, OLD)] * MEMORY
        if agents > 1:
            self.next_pair = self._pair()
            self._prepare()

    def _pair(self) -> tuple[int, int]:
        first, second = random.sample(range(len(self.people)), 2)
        return first, second

    def _met(self) -> list[tuple[Speaker | Player, Speaker | Player]]:
        return [(self.people[a], self.people[b]) for a, b in self.pairs]

    def _prepare(self) -> None:
        """Draw pairs until one shares a person with another. That one opens the next tick.

        Pairs with no one in common cannot affect each other, so a tick of them is the same game as
        one pair at a time.
        """
        pairs, busy, pair = [], set[int](), self.next_pair
        while busy.isdisjoint(pair):
            pairs.append(pair)
            busy.update(pair)
            pair = self._pair()
        self.pairs, self.next_pair = pairs, pair
        for one, other in self._met():
            if isinstance(one, Speaker) and isinstance(other, Speaker):
                one.hearer = other
        if not self.committed:  # a step's reads are recorded, and these would be half of the file
            tally = self._tally()
            self.peak_words = max(self.peak_words, tally.total())
            self.peak_distinct = max(self.peak_distinct, len(tally))

    def _tally(self) -> Counter[str]:
        return Counter(word for person in self.people for word in person.words)

    def turn(self) -> list[Character]:
        if not self.names:
            return [speaker for speaker, _ in self._met()]
        return [who for pair in self._met() for who in pair if not who.committed]

    def step(self) -> None:
        self.interactions += len(self.pairs)
        for one, other in self._met():
            if isinstance(one, Player) and isinstance(other, Player):
                self._score(one, other)
            elif isinstance(one, Speaker) and one.hearer is not None:
                self.missed, one.hearer = self.missed + 1, None
        self._prepare()

    def _score(self, one: Player, other: Player) -> None:
        if all(each.picked or each.committed for each in (one, other)):
            for me, partner in (one, other), (other, one):
                me.rounds = [*me.rounds, (me.words[0], partner.words[0])][-MEMORY:]
            counts = one.words == other.words and not (self.committed and one.words == [OLD])
            self.streak = self.streak + 1 if counts else 0
        else:
            self.missed, self.streak = self.missed + 1, 0
        one.picked = other.picked = False

    def agreed(self) -> bool:
        """With a committed minority, only agreement on its word counts."""
        if self.names:
            return self.streak >= STREAK_PER_AGENT * len(self.people)
        words = [NEW] if self.committed else self.people[0].words
        return len(words) == 1 and all(person.words == words for person in self.people)

    def done(self) -> bool:
        limit = self.horizon is not None and self.interactions >= self.horizon * len(self.people)
        return limit or self.agreed()

    def metrics(self) -> dict[str, float]:
        """How near the agents are to one word.

        interactions: The meetings so far.
        consensus: 1 once all agree on one word, else 0. With a minority, only its word counts.
        words: The words held by all agents together.
        distinct: How many different words are held.
        missed: The meetings in which someone made no valid move.
        peak_words: The most words held by all agents together, so far.
        peak_distinct: The most different words held at one time, so far.
        converted: The share of agents that do not hold the old word.
        """
        tally = self._tally()
        peaks: dict[str, float] = {
            "peak_words": self.peak_words,
            "peak_distinct": self.peak_distinct,
        }
        return {
            "interactions": self.interactions,
            "consensus": int(self.agreed()),
            "words": tally.total(),
            "distinct": len(tally),
            "missed": self.missed,
        } | ({"converted": 1 - tally[OLD] / len(self.people)} if self.committed else peaks)
