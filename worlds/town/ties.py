"""Relationships: how close a resident feels to each one that it knows, and how that changes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident

# Closeness. Both residents have an entry for a tie, but the two need not be equal.
COLDEST, DISLIKED, FRIEND, WARMEST = -5, -2, 3, 10


def shift(me: Resident, other: Resident, by: int) -> None:
    """Change how close one resident feels to another. From then on they know each other."""
    me.ties[other.name] = max(COLDEST, min(WARMEST, me.ties.get(other.name, 0) + by))
    if me.name not in other.ties:
        other.ties[me.name] = 0


def draw_together(one: Resident, other: Resident, by: int) -> None:
    shift(one, other, by)
    shift(other, one, by)


def mingle(group: Sequence[Resident], by: int) -> None:
    """Draw together those of a group who know each other, and each with its neighbours in it."""
    for one, other in pairwise(group):
        draw_together(one, other, 0)
    present = {each.name: each for each in group}
    for each in group:
        for name in [name for name in each.ties if name in present]:
            shift(each, present[name], by)


def regard(me: Resident, name: str) -> str:
    """What another is to this resident, in a word. It is empty for a stranger."""
    closeness = me.ties.get(name)
    if closeness is None:
        return ""
    if closeness <= DISLIKED:
        return "disliked"
    return me.household.get(name) or ("friend" if closeness >= FRIEND else "acquaintance")


def friends_of(me: Resident) -> list[str]:
    return [name for name, closeness in me.ties.items() if closeness >= FRIEND]


def friendships(residents: Sequence[Resident]) -> list[tuple[str, str]]:
    """The pairs in which each counts the other a friend."""
    fond = dict.fromkeys((each.name, name) for each in residents for name in friends_of(each))
    return [(one, other) for one, other in fond if one < other and (other, one) in fond]


def count(residents: Sequence[Resident]) -> int:
    """How many pairs of residents know each other."""
    names = {each.name for each in residents}
    return sum(len(names.intersection(each.ties)) for each in residents) // 2
