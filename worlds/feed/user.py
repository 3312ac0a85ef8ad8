"""The users of the feed and their posts: what a user sees, and what it can do."""

from collections.abc import Callable
from dataclasses import field
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import Field

from townsim import Character, Entity, action, private, view

if TYPE_CHECKING:
    from townsim.worlds.feed.feed import Feed

MAX_TEXT = 280
TIMELINE = 5
"""How many of a user's latest posts and reposts can still reach a feed."""
_NAMED_SHARERS = 8

Opinion = Annotated[float, Field(ge=0, le=100)]
Call = Callable[[], object]


class Post(Entity):
    number: int
    author: "User"
    text: str
    opinion: float
    reply_to: "User | None" = None
    likes: int = 0
    reposts: int = 0
    replies: int = 0
    liked_by: "set[User]" = private(default=set(), hidden=True)
    shared_by: "set[User]" = private(default=set(), hidden=True)


class Share(NamedTuple):
    """A post on a timeline, with the tick in which it was put there."""

    tick: int
    post: Post


class Item(NamedTuple):
    """A post in a feed, with those of the reader's followees who reposted it."""

    post: Post
    via: "tuple[User, ...]" = ()


def _posts(user: "User") -> list[int]:
    return [item.post.number for item in user.feed]


def _authors(user: "User") -> "list[User]":
    return list(dict.fromkeys(item.post.author for item in user.feed))


def _follows(user: "User", viewer: "User") -> bool:
    return user in viewer.follows


def _latest(shares: tuple[Share, ...], share: Share) -> tuple[Share, ...]:
    return (*shares, share)[-TIMELINE:]


def _without(users: "tuple[User, ...]", user: "User") -> "tuple[User, ...]":
    return tuple(other for other in users if other is not user)


class User(Character):
    # Tuples, since most users of a large feed never write to theirs, and an empty one is free.
    world: "Feed" = field(init=False)
    opinion: float = private()
    feed: tuple[Item, ...] = private(default=())
    timeline: tuple[Share, ...] = private(default=(), visible_to=_follows)
    muted: "tuple[User, ...]" = private(default=())
    follows: "tuple[User, ...]" = private(default=(), hidden=True)
    about: str = private(default="", hidden=True)
    activity: float = private(default=1.0, hidden=True)
    last_online: int = private(default=0, hidden=True)
    last_post: Post | None = private(default=None, hidden=True)
    has_shared: bool = private(default=False, hidden=True)
    answers: tuple[Share, ...] = private(default=(), hidden=True)

    @action(answers=True)
    def post(self, text: str, opinion: Opinion) -> str:
        """Write a post for your followers. It shows your opinion, from 0 to 100, as it is now."""
        post = self._write(text, opinion, None)
        self._share(post)
        return f"You posted #{post.number}."

    @action(answers=True, options={"post": _posts})
    def reply(self, post: int, text: str, opinion: Opinion) -> str:
        """Answer the post with this number. Its author and your followers can see the reply."""
        answered = self._in_feed(post)
        reply = self._write(text, opinion, answered.author)
        answered.replies += 1
        answered.author.answers = _latest(answered.author.answers, Share(self.world.tick, reply))
        self._share(reply)
        return f"You replied to {answered.author.name}."

    @action(answers=True, options={"post": _posts})
    def like(self, post: int) -> str:
        """Like the post with this number."""
        liked = self._in_feed(post)
        if self in liked.liked_by:
            return f"You had already liked #{post}."
        liked.liked_by.add(self)
        liked.likes += 1
        self.world._count("likes")
        return f"You liked #{post}."

    @action(answers=True, options={"post": _posts})
    def repost(self, post: int) -> str:
        """Pass the post with this number on to your followers."""
        shared = self._in_feed(post)
        if self in shared.shared_by:
            return f"You had already reposted #{post}."
        shared.reposts += 1
        self._share(shared)
        self.world._count("reposts")
        return f"You reposted #{post}."

    @action(answers=True, options={"user": _authors})
    def follow(self, user: "User") -> str:
        """See this user's posts from now on. It ends any muting."""
        self._check_other(user)
        self.muted = _without(self.muted, user)
        if user not in self.follows:
            self.follows += (user,)
            self.world._count("follows")
        return f"You follow {user.name}."

    @action(answers=True, options={"user": _authors})
    def unfollow(self, user: "User") -> str:
        """Stop following this user."""
        if user in self.follows:
            self.follows = _without(self.follows, user)
            self.world._count("unfollows")
        return f"You do not follow {user.name}."

    @action(answers=True, options={"user": _authors})
    def mute(self, user: "User") -> str:
        """See nothing more that this user writes or reposts."""
        self._check_other(user)
        if user not in self.muted:
            self.muted += (user,)
            self.world._count("mutes")
        return f"You muted {user.name}."

    @action(answers=True)
    def rethink(self, opinion: Opinion) -> str:
        """Change your opinion, and tell no one."""
        self.opinion = round(opinion, 1)
        return f"Your opinion is now {self.opinion:g}."

    @view
    def following(self) -> "list[User]":
        """The users whom you follow."""
        return list(self.follows)

    def _in_feed(self, number: int) -> Post:
        for item in self.feed:
            if item.post.number == number:
                return item.post
        there = ", ".join(map(str, _posts(self))) or "none"
        raise ValueError(f"post {number} is not in your feed, whose posts are: {there}")

    def _check_other(self, user: "User") -> None:
        if user is self:
            raise ValueError("choose someone other than yourself")

    def _write(self, text: str, opinion: float, reply_to: "User | None") -> Post:
        # On one line, so that a post cannot pass for further lines of a reader's feed.
        text = " ".join(text.split())
        if not 0 < len(text) <= MAX_TEXT:
            raise ValueError(f"a post has 1 to {MAX_TEXT} characters, and this has {len(text)}")
        self.opinion = round(opinion, 1)
        number = self.world._count("posts")
        self.last_post = Post(
            number=number, author=self, text=text, opinion=self.opinion, reply_to=reply_to
        )
        return self.last_post

    def _share(self, post: Post, tick: int | None = None) -> None:
        post.shared_by.add(self)
        self.has_shared = True
        self.timeline = _latest(
            self.timeline, Share(self.world.tick if tick is None else tick, post)
        )

    @view
    def instructions(self) -> str:
        return f"You are {self.name}, a user of a social network. {self.world._briefing(self)}"

    @view
    def observe(self) -> str:
        lines = [self._line(item) for item in self.feed]
        feed = ["Your feed:", *lines] if lines else ["Your feed has nothing new."]
        return "\n".join([f"Your opinion: {self.opinion:g}.", *feed])

    def _line(self, item: Item) -> str:
        post, via = item
        notes = [f"opinion {post.opinion:g}"]
        if post.author not in self.follows:
            notes.append("not followed")
        if post.reply_to is not None:
            notes.append(f"replying to {'you' if post.reply_to is self else post.reply_to.name}")
        counts = {"likes": post.likes, "reposts": post.reposts, "replies": post.replies}
        tallies = [f"{name} {count}" for name, count in counts.items() if count]
        if via:
            names = ", ".join(user.name for user in via[:_NAMED_SHARERS])
            tallies.append(f"shared by {len(via)} whom you follow: {names}")
        ending = f" [{'; '.join(tallies)}]" if tallies else ""
        return f'#{post.number} {post.author.name} ({", ".join(notes)}): "{post.text}"{ending}'

    @view
    def routine(self) -> Call | None:
        return self.world._routine(self)


class Bot(User, hidden=True, rule_based=True):
    """An account that only ever repeats its opinion. To the others it is one more user."""
