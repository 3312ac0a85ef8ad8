"""What a resident is told at the start of an hour: only what matters now."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from townsim import remember
from townsim.worlds.town.clock import hour_of, time_of
from townsim.worlds.town.conversations import owes_answer
from townsim.worlds.town.diary import DAWN, DUSK, IMPORTANCE, highlights, may_reflect
from townsim.worlds.town.needs import EXHAUSTED, HUNGRY, STARVING, TIRED
from townsim.worlds.town.party import coming_party
from townsim.worlds.town.storm import BREAKS, hours_into_storm, hours_to_crest
from townsim.worlds.town.story import counted
from townsim.worlds.town.streets import LOW_GROUND, named, shelters
from townsim.worlds.town.talk import EARSHOT, company, just_heard
from townsim.worlds.town.ties import regard

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident
    from townsim.worlds.town.town import Town

PECKISH = 40
"""The hunger from which a resident is told the prices."""
OVERHEARD, ADDRESSED = 2, 5
"""The importance of others' words, as they leave out or hold the resident's name."""


def observation(me: Resident, town: Town) -> str:
    """The text of the observation. What it tells of other people is also remembered."""
    if owes_answer(me) and me.minutes_left < 60:
        return "\n".join([*_party(me, town), *_conversation(me)])
    for event in me.diary:
        remember(event.text, IMPORTANCE[event.kind], tick=event.tick)
    lines = [
        f"It is {time_of(town.tick)}. Weather: {town.weather}.",
        *_danger(me, town),
        f"You are at {named(me.place)} with {counted(me.coins, 'coin')}, feeling {_feeling(me)}.",
        _company(me),
        *([_market(town)] if me.hunger >= PECKISH or town.weather == "storm" else []),
        *_party(me, town),
        *_words(me, town),
        *_day(me, town),
        *_conversation(me),
    ]
    return "\n".join(lines)


def _words(me: Resident, town: Town) -> Iterator[str]:
    said = [(f'{each.by} said: "{each.words}"', each) for each in just_heard(me)]
    if me.place == "Square":
        said += [(f'Notice from {each.by}: "{each.words}"', each) for each in town.notices]
    for line, each in said:
        remember(line, ADDRESSED if me.name in each.words else OVERHEARD, tick=each.tick)
        yield line


def _day(me: Resident, town: Town) -> Iterator[str]:
    """What has just happened, and the plan for the day or the call to look back on it."""
    recent = [e for e in me.diary if e.tick >= town.tick - 1 and e.kind != "thought"]
    yield from (event.text for event in recent)
    if may_reflect(me):
        if earlier := [event.text for event in highlights(me) if event not in recent]:
            yield f"Earlier today: {' '.join(earlier)}"
        yield "The day is ending. Look back on it with me.reflect(...)."
    elif DAWN < hour_of(town.tick) < DUSK and me.agenda:
        yield f"Your plan: {me.agenda}"
    elif DAWN < hour_of(town.tick) < DUSK:
        last_night = town.tick - hour_of(town.tick) - (24 - DUSK)
        yield from (e.text for e in me.diary if e.kind == "thought" and e.tick >= last_night)
        yield "You have no plan for today yet. Make one with me.plan(...), and then act."


def _conversation(me: Resident) -> Iterator[str]:
    if me.conversation and owes_answer(me):
        name, lines = me.conversation.partner, me.conversation.lines
        who = name if len(lines) > 2 else f"{name} ({regard(me, name) or 'a stranger'})"
        yield f'{who} says to you: "{lines[-1].words}"'
        yield "Answer with me.reply(...)."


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
    regards = {other.name: regard(me, other.name) for other in near}
    names = ", ".join(f"{name} ({word})" if word else name for name, word in regards.items())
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
