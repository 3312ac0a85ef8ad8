"""The town: its shared state, its laws, and what happens at the end of each hour."""

from dataclasses import field
from typing import Any

from townsim import Scene, UsageError, World, law, private
from townsim.worlds.town import needs, party, storm
from townsim.worlds.town.clock import time_of
from townsim.worlds.town.market import SPOILAGE, Market, open_market, set_prices, spoil
from townsim.worlds.town.party import FIRST_EVENING, Party
from townsim.worlds.town.people import population
from townsim.worlds.town.personas import checked
from townsim.worlds.town.resident import Resident
from townsim.worlds.town.storm import WEATHERS, Levee
from townsim.worlds.town.streets import PLACES, STREETS, shelters
from townsim.worlds.town.talk import Remark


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

    def step(self) -> None:
        self.news = []
        self.speech = [remark for remark in self.speech if remark.tick == self.tick]
        for resident in self.residents:
            needs.pass_hour(resident)
        self._gather()
        party.pass_hour(self)
        storm.pass_hour(self)
        spoil(self.market, SPOILAGE)
        set_prices(self.market, len(self.residents))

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
        residents, prices = list(self.residents), self.market.prices
        dry = shelters(self.flood_hours > 0)
        return {
            "money": self._coins(),
            "sheltered": sum(each.place in dry for each in residents) / len(residents),
            "informed": sum(each.party is not None for each in residents) / len(residents),
            "starving": sum(each.hunger >= needs.STARVING for each in residents) / len(residents),
            "meal_price": sum(prices.values()) / len(prices),
            "guests": self.guests,
            "flooded": int(self.flood_hours > 0),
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
        )

    def _coins(self) -> int:
        return self.market.till + sum(resident.coins for resident in self.residents)

    def _gather(self) -> None:
        crowds: dict[str, list[Resident]] = {place: [] for place in PLACES}
        for resident in self.residents:
            crowds[resident.place].append(resident)
        self.crowds = crowds
