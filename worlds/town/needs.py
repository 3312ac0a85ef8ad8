"""Hunger and energy, each from 0 to 100, and what they do to a resident."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from townsim.worlds.town.resident import Resident

HUNGRY, STARVING = 60, 95
TIRED, EXHAUSTED = 30, 10
MEAL = 45
"""The hunger that a meal takes away."""

# What an hour adds to hunger and to energy.
_AWAKE = (6, -4)
_HOURLY = {"sleeping": (3, 10), "sheltering": (4, 2)}


def pass_hour(me: Resident) -> None:
    if me.minutes_left == 60 and me.doing not in ("sleeping", "sheltering"):
        me.doing = "idle"
    hunger, energy = _HOURLY.get(me.doing, _AWAKE)
    me.hunger = min(100, me.hunger + hunger)
    me.energy = max(0, min(100, me.energy + energy))
    me.minutes_left = 60
    if me.came_from:
        me.came_from = ""


def strength(me: Resident) -> float:
    """The share of a full hour's work that this resident gets done."""
    return 0.5 if me.hunger >= STARVING or me.energy <= EXHAUSTED else 1.0


def affordable(me: Resident) -> list[str]:
    """The foods that this resident can buy now."""
    town, coins = me.world, me.coins
    if town.weather == "storm":
        return []
    stock = town.market.stock
    return [food for food, price in town.market.prices.items() if price <= coins and stock[food]]
