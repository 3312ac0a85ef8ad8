"""A river town with jobs, a market, gossip, a party and storms."""

from townsim.worlds.town.personas import load_personas
from townsim.worlds.town.resident import Resident
from townsim.worlds.town.town import Town

__all__ = ["Resident", "Town", "load_personas"]
