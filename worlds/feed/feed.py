"""`Feed`: the social network, which decides who comes online and what each is shown."""

import math
import random
import statistics
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Literal

import networkx as nx

from townsim import Character, Prompt, Scene, UsageError, World, private
from townsim.worlds.feed import ranking, rules
from townsim.worlds.feed.user import Bot, Call, Item, Post, Share, User

TRENDING = 20
SAMPLE = 1000
"""A feed with more users is measured and drawn from this many, and a tick visits few others."""
CAMP_GAP, CAMP_SHARE = 2.0, 0.05
"""A camp has a twentieth of the users or more, with no wider gap than this between opinions."""
_ACTS = ("posts", "likes", "reposts", "follows", "unfollows", "mutes")
_NAMES = (
    "ada bo cai dara eli femi gus hana ines jun kofi lena mira nils omar pia quin rosa sami tova "
    "uma vik wen xan yara zed"
)


def setting(default: Any) -> Any:
    """A field that the users neither see nor know of."""
    return private(default=default, hidden=True)


class Feed(World):
    topic: str = setting("The city should ban cars from its centre.")
    ranking: Literal["chronological", "ranked"] = setting("chronological")
    feed_size: int = setting(5)
    activity: float = setting(0.3)
    bots: float = setting(0.1)
    neighbours: int = setting(8)
    rewiring: float = setting(0.1)
    confidence: float = setting(25.0)
    personas: list[dict[str, Any]] = setting([])
    # The persona comes last, so that a server can reuse all before it from user to user.
    prompt: Prompt = Prompt(
        system="{rules}\n\n{names}\n\n{persona}",
        # With no question at its end, a small model goes on with the feed in place of acting.
        turn="{observation}\n\nWhat do you do? Reply with your action, in the required form.",
    )
    agent_helpers = ()

    users: list[User] = setting([])
    top_activity: float = setting(0.0)
    online: list[User] = setting([])
    trending: list[Share] = setting([])
    latest: list[Post] = setting([])
    counts: dict[str, int] = setting(dict.fromkeys(_ACTS, 0))
    shown: tuple[int, float] = setting((0, 0.0))

    def _check_settings(self) -> None:
        """Not a law, as the users would be told of one."""
        for name, most in {"activity": 1, "bots": 1, "rewiring": 1, "confidence": 100}.items():
            if not 0 <= (value := getattr(self, name)) <= most:
                raise UsageError(f"{name} must be from 0 to {most}, not {value}.")
        if self.ranking not in ("chronological", "ranked"):
            raise UsageError(f"ranking must be chronological or ranked, not {self.ranking!r:.40}.")
        if self.feed_size < 1:
            raise UsageError(f"feed_size must be 1 or more, not {self.feed_size}.")
        if self.neighbours < 0 or self.neighbours % 2:
            raise UsageError(f"neighbours must be an even number, not {self.neighbours}.")

    def setup(self, agents: int = 40) -> None:
        self._check_settings()
        self._make_users(agents)
        agents = len(self.users)
        if agents > self.neighbours:
            ring = nx.watts_strogatz_graph(
                agents, self.neighbours, self.rewiring, seed=random.getrandbits(32)
            )
        else:
            ring = nx.complete_graph(agents)
        users = list(self.users)
        for index, others in ring.adjacency():
            users[index].follows = tuple(users[other] for other in others)
        self.top_activity = max((user.activity for user in users), default=0.0)
        self._begin()
        self._prepare()

    def _make_users(self, agents: int) -> None:
        """Bots take places at random among the others, and their names from the same pool.

        They never replace a persona, so a table that fills all places makes the population larger.
        """
        rows = [{key.casefold(): (key, value) for key, value in x.items()} for x in self.personas]
        count = round(self.bots * agents)
        rows = rows[:agents] + [{}] * (agents - count - len(rows))
        agents = len(rows) + count
        bots = sorted(random.sample(range(agents), count))
        ranks, others = {index: rank for rank, index in enumerate(bots)}, iter(rows)
        rows = [{} if index in ranks else next(others) for index in range(agents)]
        pool = _NAMES.split()
        names = [f"{name}{n or ''}" for n in range(agents // len(pool) + 1) for name in pool]
        taken = {str(row["name"][1]).casefold() for row in rows if "name" in row}
        names = [name for name in names if name not in taken]
        random.shuffle(names)
        users = []
        for index, row in enumerate(rows):
            name = str(row.get("name", ("", ""))[1]) or names.pop()
            told = (cell for key, cell in row.items() if key not in ("name", "opinion", "activity"))
            rate = min(1.0, self.activity * random.expovariate(1)) if self.activity < 1 else 1.0
            user = (Bot if index in ranks else User)(
                name=name,
                opinion=_number(row, "opinion", 100, name, round(random.uniform(0, 100), 1)),
                activity=_number(row, "activity", 1, name, rate),
                about=" ".join(f"{heading}: {value}." for heading, value in told if value != ""),
            )
            if index in ranks:
                user.opinion, user.activity = 100.0 * (ranks[index] % 2), self.activity
            users.append(user)
        self.users = users

    def _begin(self) -> None:
        """What happens before the first tick. The feed's opening posts wait until they matter."""

    def _open(self, users: Iterable[User]) -> None:
        """Everyone has said what they think at the start, so that the first feeds are not empty."""
        for user in users:
            if user.last_post is None:
                user._share(user._write(rules.words_for(user.opinion), user.opinion, None), tick=0)

    def _count(self, act: str) -> int:
        self.counts[act] += 1
        return self.counts[act]

    def _briefing(self, user: User) -> str:
        return (
            f'People there are discussing this proposal: "{self.topic}" An opinion is a number '
            f"from 0 (wholly against) to 100 (wholly for). {user.about}"
        ).rstrip()

    def _routine(self, user: User) -> Call | None:
        rule = rules.campaigning if isinstance(user, Bot) else rules.browsing
        return rules.in_order(rule(user, self.confidence))

    def turn(self) -> list[Character]:
        return list(self.online)

    def step(self) -> None:
        self._check_settings()  # an intervention may have changed them
        fresh = [x for user in self.online for x in user.timeline if x.tick == self.tick]
        self.latest = list(dict.fromkeys(share.post for share in fresh))[:TRENDING]
        if self.ranking == "ranked":
            recent = [x for x in self.trending if self.tick - x.tick < 3 * ranking.HALF_LIFE]
            known = {share.post: share for share in [*recent, *fresh]}
            best = sorted(known.values(), key=lambda share: -ranking.engagement(share.post))
            self.trending = best[:TRENDING]
        self._prepare()

    def _prepare(self) -> None:
        """Fill the feeds of those who come online in the next tick. The others cost nothing."""
        feeds = self._feeds()
        count, total = self.shown
        for user, items in feeds.items():
            user.feed, user.last_online = tuple(items), self.tick + 1
            if not isinstance(user, Bot):
                count += len(items)
                # `sum` rounds otherwise from Python 3.12 on, and a replay there would differ.
                total += math.fsum(abs(item.post.opinion - user.opinion) for item in items)
        self.online, self.shown = list(feeds), (count, total)

    def _feeds(self) -> dict[User, list[Item]]:
        online = self._come_online()
        self._open(online)
        self._open(other for user in online if not user.last_online for other in user.follows)
        if self.ranking == "chronological":
            return {user: ranking.chronological(user, self.feed_size) for user in online}
        trending = list(self.trending)
        return {user: ranking.ranked(user, self.feed_size, trending, self.tick) for user in online}

    def _come_online(self) -> list[User]:
        """Each user comes with the chance that is its activity.

        Only a random share is asked, in which the chances are as much higher as the share is small.
        """
        users, count = self.users, len(self.users)
        size = min(count, max(SAMPLE, math.ceil(self.top_activity * count)))
        asked = [users[at] for at in sorted(random.sample(range(count), size))]
        self.top_activity = max([self.top_activity, *(user.activity for user in asked)])
        return [user for user in asked if random.random() * size / count < user.activity]

    def _opinions(self) -> dict[User, float]:
        sample = self.users[:: math.ceil(len(self.users) / SAMPLE) or 1]
        return {user: user.opinion for user in sample if not isinstance(user, Bot)}

    def _network(self) -> dict[User, list[User]]:
        """The first users, who are neighbours, and the follows among them."""
        drawn = dict.fromkeys(self.users[:SAMPLE])
        return {user: [other for other in user.follows if other in drawn] for user in drawn}

    def metrics(self) -> dict[str, float]:
        """The spread of opinions, and what the users have done.

        Of over 1,000 users, `polarisation`, `camps` and `follow_gap` are those of an even sample.

        polarisation: The standard deviation of the opinions of the users who are not bots.
        camps: The groups of at least a twentieth of the users, with no gap over 2 between opinions.
        feed_gap: The mean gap between a reader's opinion and the posts that it has been shown.
        follow_gap: The mean gap between a user's opinion and those of the users whom it follows.
        posts: The posts so far.
        likes: The likes so far.
        reposts: The reposts so far.
        follows: How often a user has followed another, so far.
        unfollows: How often a user has stopped following another, so far.
        mutes: How often a user has muted another, so far.
        """
        opinions, (count, total) = self._opinions(), self.shown
        gaps = [
            abs(own - other.opinion) for user, own in opinions.items() for other in user.follows
        ]
        return {
            "polarisation": statistics.pstdev(opinions.values()) if opinions else 0.0,
            "camps": camps(list(opinions.values())),
            "feed_gap": total / count if count else float("nan"),
            "follow_gap": statistics.fmean(gaps) if gaps else float("nan"),
            **self.counts,
        }

    def scene(self) -> Scene:
        return Scene(
            headline=f"{self.topic} · {self.ranking} feed",
            network=self._network(),
            colour="opinion",
            speech=[(post.author.name, post.text) for post in self.latest],
        )


def camps(opinions: list[float]) -> int:
    ordered, sizes = sorted(opinions), [1]
    for lower, higher in pairwise(ordered):
        if higher - lower > CAMP_GAP:
            sizes.append(0)
        sizes[-1] += 1
    return sum(size >= CAMP_SHARE * len(ordered) for size in sizes) if ordered else 0


def _number(
    row: dict[str, tuple[str, Any]], column: str, most: float, name: str, default: float
) -> float:
    """A persona's own value, if its table has such a column."""
    if (text := str(row.get(column, ("", ""))[1])) == "":
        return default
    try:
        if 0 <= (value := float(text.replace(",", "."))) <= most:
            return value
    except ValueError:
        pass
    raise UsageError(f"the {column} of {name} must be a number from 0 to {most}, not {text!r:.40}.")
