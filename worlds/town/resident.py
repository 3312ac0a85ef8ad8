"""A resident, and all that one can do in an hour."""

from __future__ import annotations

from typing import TYPE_CHECKING

from townsim import Character, Refused, action, law, private
from townsim.worlds.town.clock import time_of
from townsim.worlds.town.market import deliver, draw_wage
from townsim.worlds.town.needs import MEAL, affordable, strength
from townsim.worlds.town.observation import observation
from townsim.worlds.town.party import Party, coming_party, mentions_party
from townsim.worlds.town.routine import routine
from townsim.worlds.town.storm import TOIL, hours_to_crest, lend_a_hand
from townsim.worlds.town.streets import LOW_GROUND, PLACES, place_called, shelters, walk_minutes
from townsim.worlds.town.talk import Remark, company, just_heard, keep, remark

if TYPE_CHECKING:
    from townsim.worlds.town.town import Town

# In minutes. A long task leaves a break at the end of the hour, so that one can still talk.
TALKING, EATING, SHORTEST_TASK, BREAK = 5, 15, 10, 10


class Resident(Character):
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

    @action(options={"place": lambda self: [place for place in PLACES if place != self.place]})
    def go(self, place: str) -> None:
        """Walk to a place."""
        found = self.home if place.strip().casefold() == "home" else place_called(place)
        if found is None:
            raise Refused(f"there is no {place[:40]!r}. Go to one of: {', '.join(PLACES)}.")
        self._walk(found, "strolling")

    @action
    def work(self) -> None:
        """Go to your job and earn coins for the rest of the hour."""
        town: Town = self.world
        hours = self._spend_hour(self.workplace, "working") / 60 * strength(self)
        if town.flood_hours and self.workplace in LOW_GROUND:
            self.doing = "mopping up"
        else:
            deliver(town.market, self.job, hours)
        self.coins += draw_wage(town.market, hours, len(town.residents))

    @action(options={"food": affordable})
    def eat(self, food: str) -> None:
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

    @action
    def sleep(self) -> None:
        """Go home and sleep."""
        flooded_out = self.world.flood_hours and self.home in LOW_GROUND
        self._spend_hour("Hall" if flooded_out else self.home, "sleeping")

    @action
    def say(self, words: str) -> None:
        """Speak to the people where you are."""
        self._speak(words, inviting=mentions_party(words))

    @action
    def post(self, words: str) -> None:
        """Go to the Square and pin a notice to its board."""
        town: Town = self.world
        notice = remark(self, words)
        self._walk("Square", "posting a notice", minutes=TALKING)
        keep(town.notices, notice)
        if coming_party(self) and mentions_party(words):
            keep(town.invitations, notice)

    @action(when=coming_party)
    def invite(self, words: str = "") -> None:
        """Tell the people where you are about the party."""
        assert self.party is not None
        plain = f"Come to the party at the {self.party.place}: {time_of(self.party.tick)}!"
        self._speak(words.strip() or plain, inviting=True)

    @action(when=lambda self: self.world.weather != "clear")
    def shelter(self) -> None:
        """Go to the nearest place that is safe in a storm."""
        flooded = self.world.flood_hours > 0
        safe = [place for place in shelters(flooded) if place in ("Hall", self.home, self.place)]
        nearest = min(safe, key=lambda place: walk_minutes(self.place, place, flooded))
        self._walk(nearest, "sheltering")

    @action(when=lambda self: hours_to_crest(self.world) > 0)
    def stack_sandbags(self) -> None:
        """Go to the Levee and work on it for the rest of the hour, unpaid."""
        self._spend_hour("Levee", "stacking sandbags")
        self.energy = max(0, self.energy - TOIL)
        lend_a_hand(self.world.levee, self.world.tick)

    @law
    def on_the_map(self) -> bool:
        return self.place in PLACES and self.home in PLACES and self.workplace in PLACES

    def instructions(self) -> str:
        persona = f"You are {self.name}, of a small river town. Your job: {self.job}. {self.about}"
        return (
            f"{persona.strip()}\nHome: {self.home}. Workplace: {self.workplace}. "
            f"Places: {', '.join(PLACES)}.\n"
            "Each turn is an hour: time for one task and a few words."
        )

    def observe(self) -> str:
        return observation(self, self.world)

    def spoken_to(self) -> bool:
        """Chatter in a crowd wakes no one: only their name, an invitation, or a word in private."""
        heard = [each.words.casefold() for each in just_heard(self) if each.tick < self.world.tick]
        personal = any(self.name.casefold() in words or mentions_party(words) for words in heard)
        return personal or (bool(heard) and len(company(self)) <= 1)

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
        self._take(walk_minutes(self.place, place, town.flood_hours > 0) + minutes)
        if place != self.place:
            self.place = place
            town.crowds[place].append(self)
        self.doing = doing

    def _spend_hour(self, place: str, doing: str) -> int:
        """Go to a place for the rest of the hour. Gives the minutes spent there."""
        self._walk(place, doing, minutes=SHORTEST_TASK + BREAK)
        minutes, self.minutes_left = self.minutes_left + SHORTEST_TASK + BREAK, BREAK
        return minutes

    def _speak(self, words: str, *, inviting: bool) -> None:
        said = remark(self, words)
        self._take(TALKING)
        if self.doing in ("idle", "sleeping", "strolling"):
            self.doing = "talking"
        self.world.speech.append(said)
        party = coming_party(self) if inviting else None
        for listener in company(self):
            keep(listener.heard, said)
            if party and not listener.party:
                listener.party = party
