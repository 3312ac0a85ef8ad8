"""Simulations: ticks, schedules, turns, forks and replay."""

from townsim.released_names import forwarder

__getattr__ = forwarder(__name__)
