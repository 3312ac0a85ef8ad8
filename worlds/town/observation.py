"""What a resident is told at the start of an hour: only what matters now."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from townsim.worlds.town.clock import time_of
from townsim.worlds.town.needs import EXHAUSTED, HUNGRY, STARVING, TIRED
from townsim.worlds.town.party import coming_party
from townsim.worlds.town.storm import BREAKS, hours_into_storm, hours_to_crest
from townsim.worlds.town.streets import LOW_GROUND, shelters
from townsim.worlds.town.talk import EARSHOT, company, just_heard

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident
    from townsim.worlds.town.town import Town


def observation(me: Resident, town: Town) -> str:
    lines = [
        f"It is {time_of(town.tick)}. Weather: {town.weather}.",
        *_danger(me, town),
        f"You are at {me.place} with {me.coins} coins, feeling {_feeling(me)}.",
        _company(me),
        _market(town),
        *_party(me, town),
        *(f'{each.by} said: "{each.words}"' for each in just_heard(me)),
    ]
    if me.place == "Square":
        lines.extend(f'Notice from {each.by}: "{each.words}"' for each in town.notices)
    return "\n".join(lines)


def _danger(me: Resident, town: Town) -> Iterator[str]:
    flooded = town.flood_hours > 0
    if town.weather == "storm_warning":
        yield f"The storm breaks in {BREAKS - hours_into_storm(town)} h. You will need shelter."
    elif town.weather == "storm":
        safe = me.place in shelters(flooded)
        yield "You are sheltered here." if safe else "The storm is wearing you out. Find shelter."
    if hours := hours_to_crest(town):
        levee = town.levee
        if (missing := levee.layers_needed - levee.layers) <= 0:
            yield "The levee is high enough."
        else:
            yield (
                f"The town floods in {hours} h unless {levee.hands_needed} people stack sandbags "
                f"together for {missing} h more. Last hour {levee.hands} did."
            )
    if flooded:
        yield f"The levee broke. Flooded: {', '.join(LOW_GROUND)}."


def _feeling(me: Resident) -> str:
    hunger = "starving" if me.hunger >= STARVING else "hungry" if me.hunger >= HUNGRY else ""
    energy = "exhausted" if me.energy <= EXHAUSTED else "tired" if me.energy <= TIRED else ""
    return " and ".join(filter(None, [hunger, energy])) or "well"


def _company(me: Resident) -> str:
    near = company(me)
    if not near:
        return "No one is here to talk to."
    names = ", ".join(f"{other.name} ({other.doing})" for other in near)
    return f"{'Nearest to you' if len(near) == EARSHOT else 'Here'}: {names}."


def _market(town: Town) -> str:
    if town.weather == "storm":
        return "The Market is shut."
    stock = town.market.stock
    prices = [f"{food} {price}" for food, price in town.market.prices.items() if stock[food]]
    return f"Meal prices: {', '.join(prices)}." if prices else "The Market is out of food."


def _party(me: Resident, town: Town) -> Iterator[str]:
    if party := coming_party(me):
        whose = "Your" if party.host == me.name else f"{party.host}'s"
        if town.tick >= party.tick and town.weather == "clear":
            yield f"{whose} party is on now at the {party.place}, with free food."
        else:
            when = time_of(party.tick)
            yield f"{whose} party is at the {party.place} on {when}. Only those who are told know."
