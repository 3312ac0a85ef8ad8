"""What rule-based users and bots do. These rules are ours, and fit no data."""

import random
from collections.abc import Sequence
from functools import partial

from townsim.worlds.feed.user import Call, Post, User

PULL = 0.2
"""How far a user moves towards each post that is within its confidence."""
LIKE, REPOST, REPLY, FOLLOW, UNFOLLOW, MUTE, POST = 0.5, 0.1, 0.05, 0.1, 0.05, 0.02, 0.5
"""The chance of each action, where it applies."""
_WORDS = (
    ("This would be a disaster.", "No, and never.", "Who asked for this?"),
    ("I doubt that this would work.", "The costs worry me.", "Not convinced."),
    ("I can see both sides.", "It depends on the details.", "Still undecided."),
    ("On balance it is worth a try.", "The benefits look real.", "I lean towards yes."),
    ("This cannot come soon enough.", "Yes, all the way.", "The best idea in years."),
)


def words_for(opinion: float) -> str:
    return random.choice(_WORDS[min(int(opinion) * len(_WORDS) // 100, len(_WORDS) - 1)])


def in_order(calls: Sequence[Call]) -> Call | None:
    """A routine's function that makes these calls, or None if there are none."""
    return partial(take_turn, tuple(calls)) if calls else None


def take_turn(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def posting(user: User, opinion: float) -> Call:
    return partial(user.post, words_for(opinion), round(opinion, 1))


def browsing(user: User, confidence: float) -> list[Call]:
    """Move towards the posts that are near, and reward them. Argue with the rest, or shun them."""
    opinion, calls = user.opinion, []
    for post, _ in user.feed:
        is_near = abs(post.opinion - opinion) < confidence
        opinion += PULL * (post.opinion - opinion) * is_near
        choices = _if_near(user, post) if is_near else _if_far(user, post, opinion)
        calls += [call for chance, call in choices if random.random() < chance]
    if random.random() < POST:
        return [*calls, posting(user, opinion)]
    if round(opinion, 1) != user.opinion or any(call.func == user.reply for call in calls):
        return [*calls, partial(user.rethink, round(opinion, 1))]
    return [*calls]


def _if_near(user: User, post: Post) -> list[tuple[float, partial[str]]]:
    is_new = post.author not in user.follows
    return [
        (LIKE, partial(user.like, post.number)),
        (REPOST, partial(user.repost, post.number)),
        (FOLLOW * is_new, partial(user.follow, post.author)),
    ]


def _if_far(user: User, post: Post, opinion: float) -> list[tuple[float, partial[str]]]:
    is_followed = post.author in user.follows
    return [
        (REPLY, partial(user.reply, post.number, words_for(opinion), round(opinion, 1))),
        (UNFOLLOW * is_followed, partial(user.unfollow, post.author)),
        (MUTE, partial(user.mute, post.author)),
    ]


def campaigning(bot: User, confidence: float) -> list[Call]:
    allies = [post for post, _ in bot.feed if abs(post.opinion - bot.opinion) < confidence]
    return [*(partial(bot.like, post.number) for post in allies), posting(bot, bot.opinion)]
