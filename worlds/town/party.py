"""The party: how word of it is passed on, and the evening itself."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from townsim.worlds.town.clock import time_of
from townsim.worlds.town.diary import note
from townsim.worlds.town.story import counted, listed
from townsim.worlds.town.talk import called
from townsim.worlds.town.ties import draw_together, friends_of, mingle, shift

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


class Told(NamedTuple):
    """How a resident came to know of the party."""

    by: str
    tick: int
    hops: int
    """1 for one who heard it from the host, 2 for one who heard it from them, and so on."""


def mentions_party(words: str) -> bool:
    return _MENTION.search(words) is not None


def coming_party(me: Resident) -> Party | None:
    """The party, if this resident knows of it and it is not over."""
    party = me.party
    return party if party and me.world.tick < party.tick + HOURS else None


def tell(listener: Resident, teller: str, party: Party) -> None:
    """Pass on the news, if the listener has not had it."""
    if listener.party is None:
        source = called(listener.world, teller)
        hops = source.told.hops if source and source.told else 0
        listener.party, listener.told = party, Told(teller, listener.world.tick, hops + 1)
        what = (
            "invited you to a party"
            if teller == party.host
            else f"told you of {party.host}'s party"
        )
        note(listener, "invited", f"{teller} {what}.", party.host)


def pass_hour(town: Town) -> None:
    party = town.party
    if party is None or town.tick >= party.tick + HOURS:
        return
    if town.tick == 1:
        town.news.append(f"{party.host} plans a party at the {party.place} for this evening.")
    if notice := next((each for each in town.notices if each in town.invitations), None):
        for reader in town.crowds["Square"]:
            tell(reader, notice.by, party)
    informed = [resident for resident in town.residents if resident.party]
    _report_spread(town, informed)
    if town.weather == "clear" and town.tick >= party.tick:
        _celebrate(town, party, informed)
    elif town.tick == party.tick:
        town.party = later = party._replace(tick=party.tick + 24)
        for resident in informed:
            resident.party = later
        town.news.append(f"{party.host}'s party is put off until {time_of(later.tick)}.")


def _report_spread(town: Town, informed: list[Resident]) -> None:
    listeners: dict[str, list[str]] = {}
    for each in informed:
        if each.told and each.told.tick == town.tick:
            listeners.setdefault(each.told.by, []).append(each.name)
    if listeners:
        told = [f"{teller} tells {listed(names)}" for teller, names in listeners.items()]
        more = f"; and {len(told) - 3:,} more pass it on" if len(told) > 3 else ""
        town.news.append(
            f"Word of the party spreads: {'; '.join(told[:3])}{more}. Now {len(informed):,} know."
        )


def _celebrate(town: Town, party: Party, informed: list[Resident]) -> None:
    present = [resident for resident in informed if resident.place == party.place]
    guests = [resident for resident in present if resident.name != party.host]
    for resident in present:
        resident.hunger = 0
    for guest in guests:
        guest.came = True
    town.guests = max(town.guests, len(guests))
    if town.tick == party.tick:
        town.news.append(
            f"{party.host}'s party begins. {len(informed):,} of {len(town.residents):,} "
            f"residents know of it, and it has {counted(len(guests), 'guest')}."
        )
        if len(chain := _longest_chain(town, informed)) > 2:
            town.news.append(f"{chain[0]} told {', who told '.join(chain[1:])}.")
    elif town.tick == party.tick + HOURS - 1:
        _end(town, party, informed)


def _longest_chain(town: Town, informed: list[Resident]) -> list[str]:
    last = max(informed, key=lambda each: each.told.hops if each.told else 0, default=None)
    chain = [last.name] if last else []
    while last and last.told and last.told.by not in chain:
        chain.append(last.told.by)
        last = called(town, last.told.by)
    return chain[::-1]


def _end(town: Town, party: Party, informed: list[Resident]) -> None:
    """The guests grow closer, and the host minds the friends who knew and stayed away."""
    came = [each for each in informed if each.came]
    absent = [each for each in informed if not each.came and each.name != party.host]
    names = [each.name for each in came]
    town.news.append(
        f"The party ends, having drawn {counted(len(came), 'guest')}"
        + (f": {listed(names, 15)}." if came else ".")
        + (f" {listed([each.name for each in absent])} knew, but stayed away." if absent else "")
    )
    mingle(came, 1)
    for guest in came:
        note(guest, "party", f"You were at {party.host}'s party.", party.host)
    if host := called(town, party.host):
        for guest in came:
            draw_together(host, guest, 1)
        note(host, "party", f"Your party drew {listed(names, 8) or 'no one'}.", host.name)
        friends = set(friends_of(host))
        if missed := [each for each in absent if each.name in friends]:
            for friend in missed:
                shift(host, friend, -2)
            text = f"{listed([each.name for each in missed])} did not come to your party."
            note(host, "missed", text, missed[0].name)
