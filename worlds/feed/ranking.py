"""Chooses the posts of a user's feed: the newest of its followees', or the most engaging."""

from collections.abc import Iterable

from townsim.worlds.feed.user import Item, Post, Share, User

HALF_LIFE = 2
"""Ticks in which a post's score halves."""
AFFINITY = 4
"""The power to which agreement is raised in a score."""


def chronological(reader: User, size: int) -> list[Item]:
    """Replies to the reader, and then its followees' posts and reposts, newest first."""
    found = _candidates(reader, ())
    found.sort(key=lambda x: (x[1].post.reply_to is not reader, -x[0], -x[1].post.number))
    return [item for _, item in found[:size]]


def ranked(reader: User, size: int, trending: Iterable[Share], now: int) -> list[Item]:
    """The same posts and the trending ones, by engagement, agreement with the reader and age."""

    def score(candidate: tuple[int, Item]) -> float:
        tick, (post, _) = candidate
        agreement = 1 - abs(post.opinion - reader.opinion) / 100
        return float(engagement(post) * agreement**AFFINITY * 0.5 ** ((now - tick) / HALF_LIFE))

    found = sorted(_candidates(reader, trending), key=score, reverse=True)
    return [item for _, item in found[:size]]


def engagement(post: Post) -> int:
    return 1 + post.likes + post.replies + 2 * post.reposts


def _candidates(reader: User, others: Iterable[Share]) -> list[tuple[int, Item]]:
    """What was shared since the reader was last online, each with the tick of its latest share."""
    ticks: dict[Post, int] = {}
    via: dict[Post, list[User]] = {}
    muted, since = set(reader.muted), reader.last_online
    followees = [user for user in reader.follows if user not in muted]
    sources = [(None, reader.answers), (None, others), *((u, u.timeline) for u in followees)]
    for sharer, shares in sources:
        for tick, post in shares:
            if tick >= since and post.author is not reader and post.author not in muted:
                ticks[post] = max(tick, ticks.get(post, 0))
                if sharer is not None and sharer is not post.author:
                    via.setdefault(post, []).append(sharer)
    return [(tick, Item(post, tuple(via.get(post, ())))) for post, tick in ticks.items()]
