"""The rule-based resident: picks a task and perhaps some words, and writes them as code."""

from __future__ import annotations

import json
import random
from typing import TYPE_CHECKING, NamedTuple

from townsim.worlds.town.clock import hour_of
from townsim.worlds.town.conversations import owes_answer
from townsim.worlds.town.diary import DAWN, DUSK, MIDNIGHT, may_reflect
from townsim.worlds.town.market import USUAL_PRICES
from townsim.worlds.town.needs import EXHAUSTED, HUNGRY, TIRED, affordable
from townsim.worlds.town.party import coming_party
from townsim.worlds.town.people import NATURES, Nature
from townsim.worlds.town.smalltalk import answer, notice, opening, reflection, small_talk
from townsim.worlds.town.storm import hours_to_crest
from townsim.worlds.town.streets import named, place_called
from townsim.worlds.town.talk import called, company
from townsim.worlds.town.ties import friends_of

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident
    from townsim.worlds.town.town import Town

POOR, RICH = 10, 70
TALKS_TO_ONE = 0.5
"""The chance that words open a conversation, if anyone is near."""


class Task(NamedTuple):
    code: str
    sociable: float = 1.0
    """How much more likely than usual it is to come with talk."""


def routine(me: Resident, town: Town) -> str:
    nature = NATURES.get(me.nature, NATURES["steady"])
    lines = []
    if owes_answer(me):
        words, goodbye = answer(me, town, nature)
        lines.append(f"me.reply({_quoted(words)}{', goodbye=True' * goodbye})")
        if me.minutes_left < 60:
            return lines[0]
    task = (_fair_weather if town.weather == "clear" else _foul_weather)(me, town, nature)
    hour, sleeps = hour_of(town.tick), task.code == "me.sleep()"
    if may_reflect(me) and (sleeps or hour == MIDNIGHT):
        lines.append(f"me.reflect({_quoted(reflection(me))})")
    elif not (me.agenda or sleeps) and DAWN < hour < DUSK:
        lines.append(f"me.plan({_quoted(_plan(me, town, nature))})")
    lines.append(task.code)
    party = coming_party(me)
    hosting = party is not None and party.host == me.name
    has_news = party is not None and town.tick < party.tick and town.weather == "clear"
    if random.random() < task.sociable * (1 if hosting else nature.talk + 0.15 * has_news):
        lines.append(_speech(me, town, nature))
    return "\n".join(lines)


def _speech(me: Resident, town: Town, nature: Nature) -> str:
    """A word to all, or to one of those here: the closer they are, the likelier."""
    near = [other.name for other in company(me)] if random.random() < TALKS_TO_ONE else []
    if not near or me.conversation:
        return f"me.say({_quoted(small_talk(me, town, nature))})"
    [name] = random.choices(near, [2 + min(4, max(-1, me.ties.get(name, 0))) for name in near])
    return f"me.talk({_quoted(name)}, {_quoted(opening(me, name, town))})"


def _plan(me: Resident, town: Town, nature: Nature) -> str:
    """Work, and then the evening with a friend who has told of a plan, or else at a haunt."""
    work = f"Work at {named(me.workplace)}"
    for name in friends_of(me):
        friend = called(town, name)
        if friend and me.name in friends_of(friend) and (place := _evening_place(friend)):
            return f"{work}, then join {name} at {named(place)}."
    return f"{work}, then spend the evening at {named(nature.haunt)}."


def _evening_place(me: Resident) -> str | None:
    return place_called(me.agenda.removesuffix(".").rpartition(" ")[2])


def _fair_weather(me: Resident, town: Town, nature: Nature) -> Task:
    hour, party = hour_of(town.tick), coming_party(me)
    if party and town.tick >= party.tick:
        keen = party.host == me.name or me.place == party.place
        if keen or random.random() < 0.1 + nature.talk / 2 + me.ties.get(party.host, 0) / 10:
            return _visit(party.place)
    night = (hour - nature.rises) % 24 >= 16
    if me.hunger >= (HUNGRY + 25 if night else HUNGRY) and (meal := _meal(me, town)):
        return meal
    restless = me.doing != "sleeping" and me.energy > 60 and hour > 20
    if (night and not restless) or me.energy <= EXHAUSTED:
        return Task("me.sleep()", sociable=0)
    on_shift = 1 <= hour - nature.rises <= 10 and hour != 13
    if me.coins < POOR or (on_shift and random.random() < (0.3 if me.coins > RICH else 0.9)):
        return Task("me.work()", sociable=0.5 if len(town.crowds[me.workplace]) > 1 else 0)
    if random.random() < 0.04:
        return Task(f"me.post({_quoted(notice(me, town))})", sociable=0)
    planned = _evening_place(me) or nature.haunt
    return _visit(planned if random.random() < 0.7 else random.choice(["Square", "Tavern"]))


def _foul_weather(me: Resident, town: Town, nature: Nature) -> Task:
    if _volunteers(me, town, nature):
        return Task("me.stack_sandbags()")
    if town.weather == "storm_warning" and me.hunger >= HUNGRY - 20 and (meal := _meal(me, town)):
        return meal
    if not 6 <= hour_of(town.tick) < 22 or me.energy <= TIRED:
        return Task("me.sleep()", sociable=0)
    if town.weather == "storm_warning" and random.random() < nature.courage - 0.5:
        return Task("me.work()", sociable=0)
    return Task("me.shelter()", sociable=0.6)


def _volunteers(me: Resident, town: Town, nature: Nature) -> bool:
    """The brave come first. Others follow when they see that the crew is short."""
    levee = town.levee
    missing = levee.layers_needed - levee.layers
    if not 0 < missing <= hours_to_crest(town) or me.energy <= TIRED:
        return False
    if me.doing == "stacking sandbags":
        return random.random() < (0.8 if town.weather == "storm" else 0.95)
    heart = 1.9 - 0.22 * levee.layers_needed  # a great storm daunts people
    wanted = (heart * levee.hands_needed - levee.hands) / max(1, len(town.residents) - levee.hands)
    at_stake = 1.2 if me.home == "Riverside" else 0.8
    return random.random() < wanted * nature.courage * at_stake


def _meal(me: Resident, town: Town) -> Task | None:
    foods, market = affordable(me), town.market
    if not foods:
        return None
    [food] = random.choices(foods, [market.stock[food] / market.prices[food] for food in foods])
    code = f'me.eat("{food}")'
    # Others may get there first.
    scarce = market.prices[food] > USUAL_PRICES[food] or market.stock[food] < 4
    return Task(f'if town.market.stock["{food}"]: {code}' if scarce else code)


def _visit(place: str) -> Task:
    return Task(f'me.go("{place}")', sociable=1.3)


def _quoted(words: str) -> str:
    return json.dumps(words, ensure_ascii=False)
