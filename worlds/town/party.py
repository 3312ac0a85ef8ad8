"""The party: how word of it is passed on, and the evening itself."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from townsim.worlds.town.clock import time_of

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident
    from townsim.worlds.town.town import Town

FIRST_EVENING = 14
HOURS = 3

_MENTION = re.compile(
    r"\b(part(y|ies)\b|invit|celebrat|get-together|gathering|fiesta|fête|soirée|fest(a|en)?\b|feier"
    r"|feest|imprez|вечеринк|вечірк|праздник)|派对|派對|聚会|聚會|パーティ|파티|حفل|पार्टी",
    re.IGNORECASE,
)


class Party(NamedTuple):
    host: str
    place: str
    tick: int


def mentions_party(words: str) -> bool:
    return _MENTION.search(words) is not None


def coming_party(me: Resident) -> Party | None:
    """The party, if this resident knows of it and it is not over."""
    party = me.party
    return party if party and me.world.tick < party.tick + HOURS else None


def pass_hour(town: Town) -> None:
    party = town.party
    if party is None or town.tick >= party.tick + HOURS:
        return
    if town.tick == 1:
        town.news.append(f"{party.host} plans a party at the {party.place} for this evening.")
    if any(notice in town.invitations for notice in town.notices):
        for reader in town.crowds["Square"]:
            reader.party = party
    informed = [resident for resident in town.residents if resident.party]
    if town.weather == "clear" and town.tick >= party.tick:
        _celebrate(town, party, informed)
    elif town.tick == party.tick:
        town.party = later = party._replace(tick=party.tick + 24)
        for resident in informed:
            resident.party = later
        town.news.append(f"{party.host}'s party is put off until {time_of(later.tick)}.")


def _celebrate(town: Town, party: Party, informed: list[Resident]) -> None:
    present = [resident for resident in informed if resident.place == party.place]
    for resident in present:
        resident.hunger = 0
    guests = sum(resident.name != party.host for resident in present)
    town.guests = max(town.guests, guests)
    if town.tick == party.tick:
        town.news.append(
            f"{party.host}'s party begins. {len(informed):,} of {len(town.residents):,} "
            f"residents know of it, and it has {_guests(guests)}."
        )
    elif town.tick == party.tick + HOURS - 1:
        town.news.append(f"The party ends, having drawn {_guests(town.guests)}.")


def _guests(count: int) -> str:
    return "1 guest" if count == 1 else f"{count:,} guests"
