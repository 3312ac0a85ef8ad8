"""Two published models as variants of the feed. Each replaces who is shown what, and the rules."""

import random
from functools import partial

from townsim import Scene
from townsim.worlds.feed import rules
from townsim.worlds.feed.feed import Feed, camps, setting
from townsim.worlds.feed.user import Call, Item, Post, User

SAME = 0.5
"""Opinions that are this close count as the same, so that a meeting of them is no news."""


class Contagion(Feed):
    """Complex contagion (Centola and Macy 2007): a pledge spreads by reposts.

    One user and its neighbours have shared it. A user comes online when another followee has.
    """

    threshold: int = setting(3)
    pledge: str = setting("I pledge to leave my car at home for a month. Repost to join me.")
    bots = 0.0
    rewiring = 0.0

    appeal: Post | None = setting(None)
    last_spread: int = setting(0)

    def _begin(self) -> None:
        first = random.choice(self.users)
        self.appeal = appeal = first._write(self.pledge, first.opinion, None)
        self.online = [first, *first.follows]
        for user in self.online:
            user._share(appeal)
        appeal.reposts = len(self.online) - 1

    def _feeds(self) -> dict[User, list[Item]]:
        assert self.appeal is not None
        joined = set(self.appeal.shared_by)
        newly = joined.intersection(self.online)
        if newly:
            self.last_spread = self.tick
        feeds = {}
        for user in self.users:
            if user not in joined and self.appeal.author not in user.muted:
                via = tuple(x for x in user.follows if x in joined and x not in user.muted)
                if any(x in newly for x in via):
                    feeds[user] = [Item(self.appeal, via)]
        return feeds

    def _briefing(self, user: User) -> str:
        wary = f" You join a pledge once {self.threshold} or more of those whom you follow have."
        return super()._briefing(user) + wary * bool(self.threshold)

    def _routine(self, user: User) -> Call | None:
        convincing = (post for post, via in user.feed if len(via) >= self.threshold)
        return rules.in_order([partial(user.repost, post.number) for post in convincing])

    def done(self) -> bool:
        return not self.online

    def metrics(self) -> dict[str, float]:
        """How far the pledge has spread.

        reach: The share of users who have joined the pledge.
        steps: The last tick in which a user joined.
        """
        assert self.appeal is not None
        return {"reach": (self.appeal.reposts + 1) / len(self.users), "steps": self.last_spread}

    def scene(self) -> Scene:
        return Scene(headline=self.pledge, network=self._network(), colour="has_shared")


class Confidence(Feed):
    """Bounded confidence (Deffuant et al. 2000): in each tick, everyone meets one other at random.

    Two who meet are shown each other's latest post, if their opinions are within `confidence`.
    """

    confidence = 20.0
    bots = 0.0
    neighbours = 0

    def _begin(self) -> None:
        self._open(self.users)

    def _feeds(self) -> dict[User, list[Item]]:
        latest = {user: self._own_latest(user) for user in self.users}
        order, feeds = random.sample(list(latest), len(latest)), {}
        for one, other in zip(order[::2], order[1::2], strict=False):
            if self._is_news(abs(latest[one].opinion - latest[other].opinion)):
                for reader, author in (one, other), (other, one):
                    if author not in reader.muted:
                        feeds[reader] = [Item(latest[author])]
        return feeds

    def _own_latest(self, user: User) -> Post:
        assert user.last_post is not None
        return user.last_post

    def _is_news(self, gap: float) -> bool:
        return SAME < gap < self.confidence

    def _routine(self, user: User) -> Call | None:
        halfway = [(user.opinion + post.opinion) / 2 for post, _ in user.feed]
        return rules.in_order([rules.posting(user, opinion) for opinion in halfway])

    def done(self) -> bool:
        """Whether no meeting could be news any more."""
        stated = sorted({self._own_latest(user).opinion for user in self.users})
        return not self.online and not any(
            self._is_news(b - a) for i, a in enumerate(stated) for b in stated[i:]
        )

    def metrics(self) -> dict[str, float]:
        return {"camps": camps(list(self._opinions().values())), "posts": self.counts["posts"]}

    def scene(self) -> Scene:
        """Each user stands at its opinion, in a row of its own."""
        rows = enumerate(self.users)
        at = {user: (user.opinion, 40 * row / len(self.users)) for row, user in rows}
        return Scene(headline=self.topic, positions=at, colour="opinion")
