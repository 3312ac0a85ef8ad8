"""The market, which sells meals and pays wages from the same till."""

import random

from townsim import Entity, private

USUAL_PRICES = {"bread": 4, "fish": 6, "apples": 3}
USUAL_STOCK = 1.5
"""Meals of each food, per resident, at which it has its usual price."""
USUAL_TILL = 40
"""Coins per resident at which the till pays the usual wage."""
USUAL_WAGE = 3.0
"""Coins for an hour's work."""
FOOD_OF = {"baker": "bread", "fisher": "fish", "farmer": "apples"}
HARVEST = 1.3
"""Meals from an hour's work at one of those jobs."""
BARTER = 0.6
"""Meals that an hour of any other work is traded for, of the food that is scarcest."""
SPOILAGE = 0.015
"""The share of the stock that goes bad in an hour."""


class Market(Entity):
    stock: dict[str, int] = {}
    prices: dict[str, int] = {}
    till: int = 0
    part_meal: float = private(default=0.0, hidden=True)  # what deliveries have left over


def open_market(market: Market, residents: int) -> None:
    market.stock = dict.fromkeys(USUAL_PRICES, round(USUAL_STOCK * residents))
    market.prices = dict(USUAL_PRICES)
    market.till = USUAL_TILL * residents


def deliver(market: Market, job: str, hours: float) -> None:
    food = FOOD_OF.get(job)
    meals, market.part_meal = divmod(market.part_meal + hours * (HARVEST if food else BARTER), 1)
    if meals:
        market.stock[food or min(market.stock, key=market.stock.__getitem__)] += int(meals)


def draw_wage(market: Market, hours: float, residents: int) -> int:
    """Wages follow the till, so that it neither runs dry nor swallows the town's money."""
    rate = USUAL_WAGE * min(2, market.till / (USUAL_TILL * residents))
    wage = min(market.till, round(hours * rate))
    market.till -= wage
    return wage


def spoil(market: Market, share: float) -> None:
    market.stock = {food: left - _whole(left * share) for food, left in market.stock.items()}


def set_prices(market: Market, residents: int) -> None:
    """A quarter of the usual stock doubles a price, and four times the stock halves it."""
    for food, usual in USUAL_PRICES.items():
        scarcity = USUAL_STOCK * residents / max(market.stock[food], 0.5)
        market.prices[food] = max(1, round(usual * min(3, scarcity**0.5)))


def _whole(amount: float) -> int:
    """Rounds up or down by chance, so that small amounts add up correctly."""
    return int(amount + random.random())
