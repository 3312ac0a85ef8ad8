"""What rule-based residents say, post and think. The town's state picks from fixed lines."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING

from townsim.worlds.town.clock import hour_of
from townsim.worlds.town.diary import highlights
from townsim.worlds.town.market import USUAL_PRICES
from townsim.worlds.town.needs import HUNGRY, TIRED
from townsim.worlds.town.party import Party, coming_party, mentions_party
from townsim.worlds.town.people import Nature
from townsim.worlds.town.storm import hours_to_crest
from townsim.worlds.town.talk import just_heard
from townsim.worlds.town.ties import regard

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
_THOUGHTS = {
    "talk": "It was good to talk with {}.",
    "snub": "Why would {} not answer me?",
    "met": "I would like to know {} better.",
    "invited": "I wonder how {}'s party went.",
    "storm": "I hid while others worked on the levee.",
    "party": "That party brought us all closer.",
    "missed": "I did think that {} would come to my party.",
    "levee": "I ache all over, but I did my part on the levee.",
    "flood": "The river has been through my home.",
    "let down": "Where was {} when the river rose?",
}
_HOW, _PLANS = "How are you, {}?", "What are you doing today, {}?"


def opening(me: Resident, name: str, town: Town) -> str:
    """The first line of a conversation."""
    party, word = coming_party(me), regard(me, name)
    if word == "disliked":
        return f"I have not forgotten, {name}."
    if town.weather != "clear":
        return f"Will the levee hold, {name}?" if hours_to_crest(town) else _HOW.format(name)
    if party and town.tick < party.tick and name not in (party.host, me.told and me.told.by):
        return f"{name}! {random.choice(_of_the_party(me, town, party))}"
    if not word:
        return f"I don't think that we have met. I'm {me.name}, the {me.job}."
    return (_PLANS if hour_of(town.tick) < 12 else _HOW).format(name)


def answer(me: Resident, town: Town, nature: Nature) -> tuple[str, bool]:
    """The next line of a conversation, and whether it is the last."""
    assert me.conversation is not None
    name, lines = me.conversation.partner, me.conversation.lines
    word, first = regard(me, name), lines[0].words
    if word == "disliked":
        return "I have nothing to say to you.", True
    if len(lines) > 2:
        return f"Take care, {name}.", True
    if len(lines) == 2:
        if mentions_party(first):
            return "See you there, I hope.", True
        return ("Likewise!" if not word else nature.saying), random.random() > nature.talk
    if mentions_party(first) and me.party:
        if me.told and (me.told.by, me.told.tick) == (name, town.tick):
            return "That is news to me. I'll try to come.", False
        return f"Yes, {me.told.by} told me." if me.told else "I know, it's mine!", False
    if town.weather != "clear":
        return random.choice(_of_the_storm(town)), False
    if not word:
        return f"I'm {me.name}, the {me.job}. Pleased to meet you.", False
    if first == _PLANS.format(me.name):
        return me.agenda or "I have no idea yet.", False
    return _SHOP_TALK.get(me.job, "Work never ends, does it?"), False


def reflection(me: Resident) -> str:
    thoughts = [_THOUGHTS[event.kind].format(event.who) for event in highlights(me)]
    if me.came or (me.party and me.world.tick < me.party.tick):
        thoughts = [thought for thought in thoughts if not thought.startswith("I wonder how")]
    return " ".join(list(dict.fromkeys(thoughts))[:2]) or "A quiet day. I should get out more."


def small_talk(me: Resident, town: Town, nature: Nature) -> str:
    if town.weather != "clear":
        return random.choice(_of_the_storm(town))
    party = coming_party(me)
    hosting = party is not None and party.host == me.name
    if party and random.random() < (1 if town.tick >= party.tick else 0.7 if hosting else 0.12):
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
