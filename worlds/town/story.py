"""Words for the town's news, and its account of each day."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from townsim.worlds.town import ties
from townsim.worlds.town.clock import day_of
from townsim.worlds.town.diary import IMPORTANCE, highlights

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident
    from townsim.worlds.town.town import Town


def listed(names: Sequence[str], most: int = 4) -> str:
    """Names as in a sentence: "Ada, Bruno and 3 more"."""
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def counted(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def take_stock(town: Town) -> None:
    """Note the ties as they are, for the next day's account."""
    town.ties_before = ties.count(town.residents)
    town.friendships_before = tuple(ties.friendships(town.residents))


def end_day(town: Town) -> None:
    were, ties_before = town.friendships_before, town.ties_before
    take_stock(town)
    are = town.friendships_before
    town.news.append(
        f"Day {day_of(town.tick)} ends. Pairs who know each other: {town.ties_before:,}, "
        f"from {ties_before:,}. Pairs of friends: {len(are):,}, from {len(were):,}."
    )
    for heading, pairs, others in (("New friends", are, were), ("No longer friends", were, are)):
        known = set(others)
        if changed := [" and ".join(pair) for pair in pairs if pair not in known]:
            more = f"; and {counted(len(changed) - 3, 'more pair')}" if len(changed) > 3 else ""
            town.news.append(f"{heading}: {'; '.join(changed[:3])}{more}.")
    if thinkers := [each for each in town.residents if each.thought]:
        thinker = max(thinkers, key=_weight_of_day)
        town.news.append(f'{thinker.name} looks back on the day: "{thinker.thought}"')


def _weight_of_day(me: Resident) -> int:
    return sum(IMPORTANCE[event.kind] for event in highlights(me))
