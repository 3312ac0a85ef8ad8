"""A social network with posts, follows and feeds, and two published studies that run on it."""

from townsim.worlds.feed.feed import Feed
from townsim.worlds.feed.studies import Confidence, Contagion
from townsim.worlds.feed.user import Bot, Post, User

__all__ = ["Bot", "Confidence", "Contagion", "Feed", "Post", "User"]
