"""The world that townsim runs in the comparison. plain_market.py is the same for the peers."""

import random

from townsim import Character, World, action, law


class Trader(Character):
    """You trade coins."""

    coins: int = 10**9

    @action
    def give(self, to: "Trader", coins: int) -> None:
        """Hand coins to another trader."""
        if coins <= 0:
            raise ValueError("give at least one coin")
        to.coins += coins
        self.coins -= coins

    @law
    def no_debt(self) -> bool:
        return self.coins >= 0

    def routine(self):
        return self.trade if self.coins else None

    def trade(self):
        self.give(random.choice(self.world.traders), 1)


class Bookkeeper(Trader):
    ledger: list[int] = []

    @action
    def give(self, to: Trader, coins: int) -> None:
        """Hand coins to another trader, and write that down."""
        if coins <= 0:
            raise ValueError("give at least one coin")
        to.coins += coins
        self.coins -= coins
        self.ledger.append(coins)


class Market(World):
    traders: list[Trader] = []
    start: int = 10**9

    def setup(self, agents: int) -> None:
        self.traders = [Trader(name=f"trader{i}", coins=self.start) for i in range(agents)]

    def metrics(self) -> dict[str, float]:
        return {"richest": max(trader.coins for trader in self.traders)}
