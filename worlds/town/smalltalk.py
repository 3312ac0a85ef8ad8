"""What rule-based residents say and post. The lines are fixed; the state of the town picks one."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING

from townsim.worlds.town.clock import hour_of
from townsim.worlds.town.market import USUAL_PRICES
from townsim.worlds.town.needs import HUNGRY, TIRED
from townsim.worlds.town.party import Party, coming_party
from townsim.worlds.town.people import Nature
from townsim.worlds.town.storm import hours_to_crest
from townsim.worlds.town.talk import just_heard

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident
    from townsim.worlds.town.town import Town

_SHOP_TALK = {
    "baker": "I've had flour in my hair since dawn.",
    "fisher": "You should have seen the one that got away.",
    "teacher": "Someone put a frog in my desk again.",
    "farmer": "The crows are having a better year than I am.",
    "innkeeper": "Half this town owes me for a drink.",
    "grocer": "Everyone squeezes the apples, and no one buys those.",
    "musician": "I have a new tune. It only lacks an ending.",
    "gardener": "The roses are late this year.",
    "boatbuilder": "She'll float. Most of her.",
    "clerk": "There's a form for that, you know.",
    "miller": "That wheel creaks louder every week.",
}
_REPLIES = ("I hear that {} has been talking again.", "{} has a point, you know.")
_NOTICES = (
    "Lost: a grey cat. Answers to nothing.",
    "Found: one boot, near the Docks.",
    "Chess partner wanted. Must lose gracefully.",
    "Whoever borrowed my ladder: I am still on the roof.",
    "Choir practice on Sunday. Tenors needed.",
    "Seedlings to give away. Ask for me.",
)


def small_talk(me: Resident, town: Town, nature: Nature) -> str:
    if town.weather != "clear":
        return random.choice(_of_the_storm(town))
    party = coming_party(me)
    hosting = party is not None and party.host == me.name
    if party and random.random() < (1 if town.tick >= party.tick else 0.6 if hosting else 0.12):
        return random.choice(_of_the_party(me, town, party))
    if town.flood_hours:
        return random.choice(["There's mud in everything.", "Next time, we all go to the levee."])
    lines = [nature.saying, _SHOP_TALK.get(me.job, "Work never ends, does it?")]
    for food, price in town.market.prices.items():
        if price != (usual := USUAL_PRICES[food]) and me.hunger >= HUNGRY:
            lines.append(
                f"{price} coins for {food}? {'Robbery' if price > usual else 'A bargain'}!"
            )
    if heard := just_heard(me):
        lines.append(random.choice(_REPLIES).format(heard[-1].by))
    if me.place == "Square" and town.notices and town.notices[-1].by != me.name:
        lines.append(f"Have you seen {town.notices[-1].by}'s notice?")
    if me.energy <= TIRED:
        lines.append("I could sleep standing up.")
    if me.doing == "sheltering":
        lines = ["Fresh air at last!", "Well, we are all still here."]
    return random.choice(lines)


def notice(me: Resident, town: Town) -> str:
    if town.flood_hours:
        return f"Buckets and dry blankets wanted. Ask for {me.name}."
    return random.choice(_NOTICES)


def _of_the_party(me: Resident, town: Town, party: Party) -> list[str]:
    if town.tick >= party.tick:
        if party.host == me.name:
            return ["Welcome to my party!", "Eat, there's plenty."]
        if me.place == party.place:
            return [f"To {party.host}!", "Who wants to dance?", "I'm so glad that I came."]
        return ["Is that music I hear?", "What an evening!"]
    where = f"at the {party.place} at {hour_of(party.tick)}:00"
    if party.host == me.name:
        return [f"I'm giving a party {where}. Do come!", f"Party {where}! Tell your friends."]
    return [
        f"Have you heard? {party.host} is giving a party {where}.",
        f"Are you going to {party.host}'s party? It's {where}.",
    ]


def _of_the_storm(town: Town) -> list[str]:
    levee = town.levee
    if town.flood_hours:
        return ["The water is in the Market!", "If only more of us had gone.", "Poor Riverside."]
    if hours_to_crest(town) and levee.layers < levee.layers_needed:
        if levee.hands < levee.hands_needed:
            return ["I don't like those clouds.", "Are there enough people on the levee?"]
        return [f"Layer {levee.layers + 1} is going up.", "The river is rising fast."]
    if hours_to_crest(town):
        return ["The sandbags are up. Now we wait.", "That levee had better hold."]
    return ["The levee held!", "Listen to that wind.", "Does anyone have a pack of cards?"]
