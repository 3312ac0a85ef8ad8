"""Seeded tasks over three stateful APIs: a shop, a calendar and a market."""

from townsim.worlds.suite.build import tasks

__all__ = ["tasks"]
