"""A resident, and all that one can do in an hour."""

from __future__ import annotations

from typing import TYPE_CHECKING

from townsim import Character, Refused, action, law, private, view
from townsim.worlds.town.clock import time_of
from townsim.worlds.town.conversations import Conversation, add_line, owes_answer
from townsim.worlds.town.diary import Event, may_reflect, note
from townsim.worlds.town.market import deliver, draw_wage
from townsim.worlds.town.needs import MEAL, affordable, strength
from townsim.worlds.town.observation import observation
from townsim.worlds.town.party import Party, Told, coming_party, mentions_party, tell
from townsim.worlds.town.routine import routine
from townsim.worlds.town.storm import TOIL, hours_to_crest, lend_a_hand
from townsim.worlds.town.story import counted, listed
from townsim.worlds.town.streets import (
    LOW_GROUND,
    PLACES,
    named,
    place_called,
    shelters,
    walk_minutes,
)
from townsim.worlds.town.talk import Remark, called, company, just_heard, keep, one_line, remark
from townsim.worlds.town.ties import FRIEND, shift

if TYPE_CHECKING:
    from townsim.worlds.town.town import Town

# In minutes. A long task leaves a break at the end of the hour, so that one can still talk.
TALKING, EATING, SHORTEST_TASK, BREAK = 5, 15, 10, 10


def _is_close(me: Resident, viewer: Character) -> bool:
    return me.ties.get(viewer.name, 0) >= FRIEND


def _names_nearby(me: Resident) -> list[str]:
    return [other.name for other in company(me)]


def _acquaintances(me: Resident) -> list[str]:
    return ["", *me.ties]


class Resident(Character):
    forgets = 6  # hours: a morning, an afternoon, an evening or a night. Memories carry the rest.

    job: str = "labourer"
    home: str = "Hillside"
    workplace: str = "Square"
    place: str = "Square"
    doing: str = "idle"
    coins: int = 0
    hunger: int = 30
    energy: int = 90
    minutes_left: int = 60
    nature: str = private(default="steady")
    about: str = private(default="")
    heard: list[Remark] = private(default=[])
    party: Party | None = private(default=None)
    household: dict[str, str] = private(default={})  # each one's name and role
    ties: dict[str, int] = private(default={})  # each acquaintance's name and closeness
    agenda: str = private(default="", visible_to=_is_close)  # the plan for today

    thought: str = private(default="", hidden=True)  # tonight's reflection
    diary: list[Event] = private(default=[], hidden=True)
    conversation: Conversation | None = private(default=None, hidden=True)
    came_from: str = private(default="", hidden=True)  # where it was as the hour began, if it left
    told: Told | None = private(default=None, hidden=True)
    came: bool = private(default=False, hidden=True)  # to the party
    helped: bool = private(default=False, hidden=True)  # at the levee, in this storm

    @action(
        answers=True,
        options={"place": lambda self: [place for place in PLACES if place != self.place]},
    )
    def go(self, place: str) -> str:
        """Walk to a place."""
        found = self.home if place.strip().casefold() == "home" else place_called(place)
        if found is None:
            raise Refused(f"there is no {place[:40]!r}. Go to one of: {', '.join(PLACES)}.")
        verb = "Stayed at" if found == self.place else "Walked to"
        self._walk(found, "strolling")
        return f"{verb} {named(found)}."

    @action(answers=True)
    def work(self) -> str:
        """Go to your job and earn coins for the rest of the hour."""
        town: Town = self.world
        hours = self._spend_hour(self.workplace, "working") / 60 * strength(self)
        if town.flood_hours and self.workplace in LOW_GROUND:
            self.doing = "mopping up"
        else:
            deliver(town.market, self.job, hours)
        wage = draw_wage(town.market, hours, len(town.residents))
        self.coins += wage
        return f"Worked at {named(self.workplace)}, for {counted(wage, 'coin')}."

    @action(answers=True, options={"food": affordable})
    def eat(self, food: str) -> str:
        """Go to the Market, buy a meal and eat it."""
        town: Town = self.world
        market, food = town.market, food.strip().casefold()
        if town.weather == "storm":
            raise Refused("the Market is shut until the storm has passed. Use shelter().")
        if food not in (menu := affordable(self)):
            if food not in market.stock:
                problem = f"the Market has no {food[:40]!r}"
            elif not market.stock[food]:
                problem = f"the Market is out of {food}"
            else:
                problem = f"a meal of {food} costs {market.prices[food]} and you have {self.coins}"
            advice = f"Eat {' or '.join(map(repr, menu))}." if menu else "Use work() first."
            raise Refused(f"{problem}. {advice}")
        self._walk("Market", "eating", minutes=EATING)
        market.stock[food] -= 1
        market.till += market.prices[food]
        self.coins -= market.prices[food]
        self.hunger = max(0, self.hunger - MEAL)
        return f"Ate {food} at the Market, for {counted(market.prices[food], 'coin')}."

    @action(answers=True)
    def sleep(self) -> str:
        """Go home and sleep."""
        flooded_out = self.world.flood_hours and self.home in LOW_GROUND
        self._spend_hour("Hall" if flooded_out else self.home, "sleeping")
        return "Slept in the Hall." if flooded_out else "Slept at home."

    @action(answers=True)
    def say(self, words: str) -> str:
        """Speak to the people where you are."""
        return self._speak(words, inviting=mentions_party(words))

    # `to` is text, since finding a Resident by name would search the whole town for each call.
    @action(answers=True, options={"to": _names_nearby})
    def talk(self, to: str, words: str) -> str:
        """Start a conversation with someone who is here, by name. They can answer at once."""
        other = called(self.world, to)
        if other is None or other is self or not self._meets(other):
            raise Refused(f"you have not met {to[:80]!r} in this hour. Name someone who is here.")
        if owes_answer(self) and self.conversation and self.conversation.partner == other.name:
            return self._address(other, words, last=False)
        self._take(TALKING)
        if other.doing == "sleeping":
            return f"Found {other.name} asleep."
        self._wake()
        if self.conversation is None and other.conversation is None:
            return self._address(other, words, last=False)
        self._be_heard(remark(self, words), [other], inviting=mentions_party(words))
        return f"Had a passing word with {other.name}, as an hour holds one conversation each."

    @action(answers=True, when=owes_answer)
    def reply(self, words: str, goodbye: bool = False) -> str:
        """Answer the one who is talking with you. goodbye=True ends the conversation."""
        assert self.conversation is not None
        other = called(self.world, self.conversation.partner)
        if other is None:
            raise Refused("the one who spoke to you has left the town.")
        return self._address(other, words, last=goodbye)

    @action(answers=True)
    def post(self, words: str) -> str:
        """Go to the Square and pin a notice to its board."""
        town: Town = self.world
        notice = remark(self, words)
        self._walk("Square", "posting a notice", minutes=TALKING)
        keep(town.notices, notice)
        if coming_party(self) and mentions_party(words):
            keep(town.invitations, notice)
        return "Pinned a notice in the Square."

    @action(answers=True)
    def plan(self, words: str) -> str:
        """Set your plan for the day. It takes no time."""
        self.agenda = one_line(words)
        return f'Planned the day: "{self.agenda}"'

    @action(
        answers=True,
        when=may_reflect,
        options={"likes": _acquaintances, "dislikes": _acquaintances},
    )
    def reflect(self, thought: str, likes: str = "", dislikes: str = "") -> str:
        """Sum up your day. You may name someone whom you now like more, or less."""
        self.thought = one_line(thought)
        note(self, "thought", f'At night you thought: "{self.thought}"')
        for name, by in ((likes, 2), (dislikes, -2)):
            other = called(self.world, name)
            if other is not None and other is not self:
                shift(self, other, by)
            elif name.strip():
                raise Refused(f"{name[:80]!r} is no other resident's name. Give one, or none.")
        return f'Reflected: "{self.thought}"'

    @action(answers=True, when=coming_party)
    def invite(self, words: str = "") -> str:
        """Tell the people where you are about the party."""
        assert self.party is not None
        plain = f"Come to the party at the {self.party.place}: {time_of(self.party.tick)}!"
        return self._speak(words.strip() or plain, inviting=True)

    @action(answers=True, when=lambda self: self.world.weather != "clear")
    def shelter(self) -> str:
        """Go to the nearest place that is safe in a storm."""
        flooded = self.world.flood_hours > 0
        safe = [place for place in shelters(flooded) if place in ("Hall", self.home, self.place)]
        nearest = min(safe, key=lambda place: walk_minutes(self.place, place, flooded))
        self._walk(nearest, "sheltering")
        return f"Sheltered at {named(nearest)}."

    @action(answers=True, when=lambda self: hours_to_crest(self.world) > 0)
    def stack_sandbags(self) -> str:
        """Go to the Levee and work on it for the rest of the hour, unpaid."""
        self._spend_hour("Levee", "stacking sandbags")
        self.energy, self.helped = max(0, self.energy - TOIL), True
        lend_a_hand(self.world.levee, self.world.tick)
        return "Stacked sandbags on the Levee."

    @law
    def on_the_map(self) -> bool:
        return self.place in PLACES and self.home in PLACES and self.workplace in PLACES

    def instructions(self) -> str:
        persona = f"You are {self.name}, of a small river town. Your job: {self.job}. {self.about}"
        household = listed([f"your {role} {name}" for name, role in self.household.items()], 9)
        home = f"{self.home}, with {household}" if household else self.home
        return (
            f"{persona.strip()}\nHome: {home}. Workplace: {self.workplace}. "
            f"Places: {', '.join(PLACES)}.\n"
            "Each turn is an hour: time for one task and a few words."
        )

    @view
    def observe(self) -> str:
        return observation(self, self.world)

    @view
    def spoken_to(self) -> bool:
        """Chatter in a crowd wakes no one: only their name, an invitation, or a word in private."""
        if owes_answer(self):
            return True
        heard = [each.words.casefold() for each in just_heard(self) if each.tick < self.world.tick]
        personal = any(self.name.casefold() in words or mentions_party(words) for words in heard)
        return personal or (bool(heard) and len(company(self)) <= 1)

    @view
    def routine(self) -> str:
        return routine(self, self.world)

    def _take(self, minutes: int) -> None:
        if minutes > self.minutes_left:
            raise Refused(
                "the hour is too short for all that. Do one task now, and more next turn."
            )
        self.minutes_left -= minutes

    def _walk(self, place: str, doing: str, *, minutes: int = 0) -> None:
        """Go to a place, and spend some minutes there."""
        town: Town = self.world
        # At least a minute, so that a later round can tell that the hour's task is chosen.
        self._take(max(1, walk_minutes(self.place, place, town.flood_hours > 0) + minutes))
        if place != self.place:
            self.came_from = self.came_from or self.place
            self.place = place
            town.crowds[place].append(self)
        self.doing = doing

    def _spend_hour(self, place: str, doing: str) -> int:
        """Go to a place for the rest of the hour. Gives the minutes spent there."""
        self._walk(place, doing, minutes=SHORTEST_TASK + BREAK)
        minutes, self.minutes_left = self.minutes_left + SHORTEST_TASK + BREAK, BREAK
        return minutes

    def _meets(self, other: Resident) -> bool:
        """Those who began the hour together still meet, whichever of their cells runs first."""
        theirs = (other.place, other.came_from)
        return any(place in theirs for place in (self.place, self.came_from) if place)

    def _wake(self) -> None:
        if self.doing in ("idle", "sleeping", "strolling"):
            self.doing = "talking"

    def _speak(self, words: str, *, inviting: bool) -> str:
        said = remark(self, words)
        self._take(TALKING)
        self._wake()
        listeners = company(self)
        self._be_heard(said, listeners, inviting=inviting)
        return f"Spoke, and {listed([each.name for each in listeners]) or 'no one'} heard."

    def _be_heard(self, said: Remark, listeners: list[Resident], *, inviting: bool) -> None:
        self.world.speech.append(said)
        party = coming_party(self) if inviting else None
        for listener in listeners:
            keep(listener.heard, said)
            if party:
                tell(listener, self.name, party)

    def _address(self, other: Resident, words: str, *, last: bool) -> str:
        is_over = add_line(self, other, remark(self, words), last=last)
        if mentions_party(words) and (party := coming_party(self)):
            tell(other, self.name, party)
        return f"{'Took leave of' if is_over else 'Spoke to'} {other.name}."
