"""Small worlds for tests, and a way to write a scripted model's replies."""

import json
import random

from townsim import Character, Entity, World, action, caller, law, private


def code(source):
    return f"```python\n{source}\n```"


def choice(name, /, **arguments):
    return json.dumps({"action": {"name": name, "arguments": arguments}})


def everything_in(request):
    return "\n".join(message.content for message in request.messages)


class Farmer(Character):
    """You keep hens and want to end the season rich."""

    coins: int = 10
    plan: str = private(default="")

    @action
    def give(self, to: "Farmer", coins: int) -> None:
        """Hand coins to another farmer."""
        if coins <= 0:
            raise ValueError("give at least one coin")
        to.coins += coins
        self.coins -= coins

    @action
    def say(self, words: str) -> None:
        """Write on the village's board."""
        self.world.board.append(f"{self.name}: {words}")

    @law
    def no_debt(self) -> bool:
        return self.coins >= 0

    def routine(self) -> str:
        return "me.give(random.choice(village.farmers), 1)"


class Village(World):
    farmers: list[Farmer] = []
    weather: str = "clear"
    board: list[str] = []
    prices: dict[str, int] = {"egg": 1}

    def setup(self, agents: int = 3) -> None:
        self.farmers = [Farmer(name=f"farmer{i}") for i in range(agents)]

    def metrics(self) -> dict[str, float]:
        return {"richest": max(f.coins for f in self.farmers)}


class Well(Entity):
    """Anyone may draw from it."""

    water: int = 5
    last_user: str = ""

    @action
    def draw(self, litres: int = 1) -> None:
        """Take water."""
        self.water -= litres
        self.last_user = caller().name


class Bidder(Character):
    """You want the lot, for less than it is worth to you."""

    valuation: int = private(default=0)
    offer: int | None = private(default=None)
    coins: int = 1_000_000

    @action(when=lambda self: self.world.phase == "bidding")
    def bid(self, amount: int) -> None:
        """Make a sealed bid."""
        if amount > self.coins:
            raise ValueError(f"you have only {self.coins} coins")
        self.offer = amount
        self.world.bids[self.name] = amount
        self.world.envelopes += 1

    def routine(self) -> str:
        return "me.bid(me.valuation - 1)"


class Auctioneer(Character):
    """You sell one lot to the highest bidder."""

    @action(when=lambda self: self.world.phase == "announcing")
    def open_bidding(self) -> None:
        """Ask for bids."""
        self.world.phase = "bidding"

    @action(when=lambda self: self.world.phase == "awarding")
    def award(self) -> str:
        """Name the winner."""
        auction = self.world
        auction.winner = max(auction.bids, key=auction.bids.get)
        auction.phase = "over"
        return auction.winner

    def routine(self) -> str:
        return "me.open_bidding()" if self.world.phase == "announcing" else "me.award()"


class Auction(World):
    """A sealed-bid auction. Valuations have six digits, so that a test can search for them."""

    simultaneous: bool = True
    phase: str = "announcing"
    auctioneer: Auctioneer | None = None
    bidders: list[Bidder] = []
    bids: dict[str, int] = private(default={})
    envelopes: int = 0
    winner: str = ""

    def setup(self, agents: int = 4) -> None:
        self.auctioneer = Auctioneer(name="host")
        values = random.sample(range(200_000, 900_000, 1_000), agents - 1)
        self.bidders = [Bidder(name=f"bidder{i}", valuation=v + 789) for i, v in enumerate(values)]

    def turn(self):
        return self.bidders if self.phase == "bidding" else [self.auctioneer]

    def step(self) -> None:
        if self.phase == "bidding" and self.bids:
            self.phase = "awarding"

    def done(self) -> bool:
        return self.phase == "over"
