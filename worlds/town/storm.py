"""The course of a storm: the warning, the work on the levee, the crest and the flood."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING

from townsim import Entity, private
from townsim.worlds.town.diary import note
from townsim.worlds.town.market import spoil
from townsim.worlds.town.story import listed
from townsim.worlds.town.streets import LOW_GROUND, shelters
from townsim.worlds.town.talk import called
from townsim.worlds.town.ties import friends_of, mingle, shift

if TYPE_CHECKING:
    from townsim.worlds.town.town import Town

WEATHERS = ("clear", "storm_warning", "storm")
# Hours from the start of the warning.
BREAKS, CRESTS, PASSES = 3, 7, 11
FLOOD_HOURS = 24
CREW_SHARE = 0.2
LAYERS = (2, 3, 3, 3, 4)
"""How many layers of sandbags a storm calls for: one of these, by chance."""
# The energy that an hour on the levee costs, and an hour outside in a storm.
TOIL, EXPOSURE = 6, 12


class Levee(Entity):
    """It gains a layer in each hour in which enough hands work on it."""

    hands: int = 0
    hands_needed: int = 2
    layers: int = 0
    layers_needed: int = 3
    shift: int = private(default=0)  # the tick in which `hands` were counted


def lend_a_hand(levee: Levee, tick: int) -> None:
    levee.hands = levee.hands + 1 if levee.shift == tick else 1
    levee.shift = tick
    if levee.hands == levee.hands_needed:
        levee.layers += 1


def expect_next_storm(town: Town) -> None:
    town.storm_hours = town.levee.layers = 0
    for resident in town.residents:
        if resident.helped:
            resident.helped = False
    town.levee.layers_needed = random.choice(LAYERS)
    town.levee.hands_needed = max(2, round(CREW_SHARE * len(town.residents)))


def hours_into_storm(town: Town) -> int:
    """`storm_hours`, made to agree with a weather that was just set from outside."""
    if town.weather == "storm":
        return max(town.storm_hours, BREAKS)
    return town.storm_hours if town.storm_hours < BREAKS else 0


def hours_to_crest(town: Town) -> int:
    """How many hours remain for work on the levee, counting this one."""
    return 0 if town.weather == "clear" else max(0, CRESTS - hours_into_storm(town))


def pass_hour(town: Town) -> None:
    if town.levee.shift != town.tick:
        town.levee.hands = 0
    if town.flood_hours:
        town.flood_hours -= 1
        if not town.flood_hours:
            town.news.append("The flood has drained away.")
    if town.weather != "clear":
        _advance(town)
    elif town.storm_hours:
        early = town.storm_hours < BREAKS
        town.news.append("The storm warning is called off." if early else "The storm dies down.")
        expect_next_storm(town)


def _advance(town: Town) -> None:
    levee, hours = town.levee, hours_into_storm(town)
    if hours == 0:
        town.news.append(
            f"Storm warning. The levee needs {levee.layers_needed} layers of sandbags, "
            f"and each takes {levee.hands_needed:,} people working together."
        )
    elif hours > town.storm_hours:
        town.news.append("A storm breaks over the town.")
    caught = _soak(town) if town.weather == "storm" else 0
    town.storm_hours = hours = hours + 1
    if hours == BREAKS:
        town.weather = "storm"
        town.news.append(
            f"The storm breaks, with {levee.layers} of {levee.layers_needed} layers on the levee."
        )
    elif hours == CRESTS:
        _crest(town)
    elif hours >= PASSES:
        town.weather = "clear"
        outside = f"{caught:,} still outside" if caught else "everyone under a roof"
        town.news.append(f"The storm passes, with {outside}.")
        expect_next_storm(town)


def _soak(town: Town) -> int:
    dry = shelters(town.flood_hours > 0)
    outside = [resident for resident in town.residents if resident.place not in dry]
    for resident in outside:
        resident.energy = max(0, resident.energy - EXPOSURE)
    return len(outside)


def _crest(town: Town) -> None:
    levee = town.levee
    holds = levee.layers >= levee.layers_needed
    crew = _remember_crest(town, holds=holds)
    if holds:
        thanks = f", thanks to {listed(crew, 8)}" if crew else ""
        town.news.append(f"The river crests, and the levee holds{thanks}.")
        return
    town.flood_hours = FLOOD_HOURS
    spoil(town.market, 2 / 3)
    for resident in town.residents:
        if resident.home in LOW_GROUND:
            repairs = resident.coins // 3
            resident.coins -= repairs
            town.market.till += repairs
    town.news.append(
        f"The levee breaks, with {levee.layers} of {levee.layers_needed} layers laid. "
        "Riverside is under water, and the market loses most of its food."
    )


def _remember_crest(town: Town, *, holds: bool) -> list[str]:
    """The crew grow closer and, after a flood, blame the friends who stayed away. Names them."""
    crew = [resident for resident in town.residents if resident.helped]
    mingle(crew, 2)
    outcome = "held" if holds else "broke"
    for me in town.residents:
        if not holds and me.home in LOW_GROUND:
            note(me, "flood", "Your home was flooded.")
        if not me.helped:
            note(me, "storm", f"The levee {outcome} in the storm. You did not work on it.")
            continue
        note(me, "levee", f"You stacked sandbags in the storm, and the levee {outcome}.")
        friends = [] if holds else [called(town, name) for name in friends_of(me)]
        if absent := [friend for friend in friends if friend and not friend.helped]:
            for friend in absent:
                shift(me, friend, -2)
            names = [friend.name for friend in absent]
            note(me, "let down", f"{listed(names)} did not help at the levee.", names[0])
    return [resident.name for resident in crew]
