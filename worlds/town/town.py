"""The town: its shared state, its laws, and what happens at the end of each hour."""

import math
from dataclasses import field
from typing import Any

from townsim import Prompt, Scene, UsageError, World, law, private
from townsim.worlds.town import conversations, diary, needs, party, storm, story, ties
from townsim.worlds.town.clock import hour_of, time_of
from townsim.worlds.town.market import SPOILAGE, Market, open_market, set_prices, spoil
from townsim.worlds.town.party import FIRST_EVENING, Party
from townsim.worlds.town.people import population
from townsim.worlds.town.personas import checked
from townsim.worlds.town.resident import Resident
from townsim.worlds.town.storm import WEATHERS, Levee
from townsim.worlds.town.streets import KINDS, LOW_GROUND, PLACES, RIVER, STREETS, shelters
from townsim.worlds.town.talk import Remark

_PROMPT = Prompt(
    # The rules come last, since a small model that has just read its persona answers in prose.
    system="{helpers}\n\n{access}\n\n{names}\n\n{persona}\n\n{instructions}\n\n{rules}",
    code="""\
You act only by writing Python. Reply with one ```python block, and you are shown what happened.
- Act through the @action methods of `me`. To look, print fields. `x?` shows more of any x.
- If a block fails, nothing in it happens. To do nothing, reply: pass

For example, to go to the Tavern and greet people, you would reply:
```python
me.go("Tavern")
me.say("Good day, all!")
```""",
    rest=(
        "- rest(ticks, until=lambda: ..., doing=my_function) runs my_function() as your next "
        "turns, until that is true or someone speaks to you."
    ),
    memory="- You remember what happens. recall(query) searches that; remember(text) adds to it.",
    turn="Tick {tick}. {observation}\n{memories}\n\n{actions}",
    possible="Also possible now:\n{actions}",
)


class Town(World):
    weather: str = "clear"
    storm_hours: int = 0  # since the warning
    flood_hours: int = 0  # until the water drains
    residents: list[Resident] = []
    crowds: dict[str, list[Resident]] = {}  # who has been at each place in this hour
    notices: list[Remark] = []
    market: Market = field(default_factory=Market)
    levee: Levee = field(default_factory=Levee)

    personas: list[dict[str, Any]] = private(default=[])
    money: int = private(default=0)
    party: Party | None = private(default=None)
    invitations: list[Remark] = private(default=[])  # the notices that tell of the party
    guests: int = private(default=0)
    speech: list[Remark] = private(default=[])
    news: list[str] = private(default=[])

    prompt: Prompt = _PROMPT
    directory: dict[str, Resident] = private(default={}, hidden=True)  # by name, in lower case
    conversations: int = private(default=0, hidden=True)
    ties_before: int = private(default=0, hidden=True)
    friendships_before: tuple[tuple[str, str], ...] = private(default=(), hidden=True)

    def setup(self, agents: int = 25) -> None:
        if agents < 2:
            raise UsageError(f"the town needs at least 2 residents, not {agents}.")
        given = checked((f"persona {n}", each) for n, each in enumerate(self.personas, 1))
        self.residents = [Resident(**fields) for fields in population(given, agents)]
        open_market(self.market, agents)
        self.money = self._coins()
        host = self.residents[0]
        self.party = host.party = Party(host.name, "Park", FIRST_EVENING)
        storm.expect_next_storm(self)
        self._gather()
        story.take_stock(self)

    def turn(self, round: int = 0) -> list[Resident] | None:
        """Everyone, and then those who have been spoken to in a conversation."""
        if round == 0:
            return None
        return [each for each in self.residents if conversations.owes_answer(each, round)]

    def step(self) -> None:
        self.news = []
        self.speech = [remark for remark in self.speech if remark.tick == self.tick]
        for resident in self.residents:
            needs.pass_hour(resident)
        self._gather()
        conversations.pass_hour(self)
        party.pass_hour(self)
        storm.pass_hour(self)
        spoil(self.market, SPOILAGE)
        set_prices(self.market, len(self.residents))
        if hour_of(self.tick) == diary.MIDNIGHT:
            story.end_day(self)
        elif hour_of(self.tick) == diary.DAWN:
            for resident in self.residents:
                resident.agenda = resident.thought = ""

    @law
    def known_weather(self) -> bool:
        """The weather is "clear", "storm_warning" or "storm"."""
        return self.weather in WEATHERS

    @law
    def at_least_two_residents(self) -> bool:
        return len(self.residents) >= 2

    @law(every="tick")
    def money_is_conserved(self) -> bool:
        """The residents' coins and the market's till add up to town.money."""
        return self._coins() == self.money

    def metrics(self) -> dict[str, float]:
        """The state of the town after each hour.

        money: All residents' coins and the till. It is constant.
        sheltered: The share of residents in a shelter that is not flooded, whatever the weather.
        informed: The share of residents who have heard of the party.
        starving: The share of residents with a hunger of 95 or more.
        meal_price: The mean price of a meal, in coins.
        guests: The most guests at the party in one hour, so far.
        flooded: 1 during a flood, else 0.
        came: How many residents have been guests at the party.
        hops: The most tellings between the host and anyone who knows of the party.
        conversations: How many conversations have had an answer, since the start.
        friendships: The pairs of residents in which each counts the other a friend.
        density: The share of all pairs of residents who know each other.
        """
        residents, prices = list(self.residents), self.market.prices
        dry, known = shelters(self.flood_hours > 0), ties.count(residents)
        return {
            "money": self._coins(),
            "sheltered": sum(each.place in dry for each in residents) / len(residents),
            "informed": sum(each.party is not None for each in residents) / len(residents),
            "starving": sum(each.hunger >= needs.STARVING for each in residents) / len(residents),
            "meal_price": sum(prices.values()) / len(prices),
            "guests": self.guests,
            "flooded": int(self.flood_hours > 0),
            "came": sum(each.came for each in residents),
            "hops": max((each.told.hops for each in residents if each.told), default=0),
            "conversations": self.conversations,
            "friendships": len(ties.friendships(residents)),
            "density": known / math.comb(len(residents), 2),
        }

    def scene(self) -> Scene:
        facts = [time_of(self.tick).capitalize(), self.weather.replace("_", " ")]
        if storm.hours_to_crest(self):
            facts.append(f"levee {self.levee.layers}/{self.levee.layers_needed}")
        if self.flood_hours:
            facts.append("flood")
        return Scene(
            headline=" · ".join(facts),
            places=dict(PLACES),
            streets=list(STREETS),
            people={resident.name: resident.place for resident in self.residents},
            speech=[(remark.by, remark.words) for remark in self.speech],
            news=list(self.news),
            kinds=dict(KINDS),
            river=list(RIVER),
            flooded=list(LOW_GROUND) if self.flood_hours else None,
            hour=hour_of(self.tick),
            weather="cloud" if self.weather == "storm_warning" else self.weather,
        )

    def _coins(self) -> int:
        return self.market.till + sum(resident.coins for resident in self.residents)

    def _gather(self) -> None:
        crowds: dict[str, list[Resident]] = {place: [] for place in PLACES}
        for resident in self.residents:
            crowds[resident.place].append(resident)
        self.crowds = crowds
        if (directory := {each.name.casefold(): each for each in self.residents}) != self.directory:
            self.directory = directory
