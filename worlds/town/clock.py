"""Turns ticks into the time of day. A tick is an hour, and tick 1 is 06:00 on day 1."""

_HOUR_OF_TICK_0 = 5


def hour_of(tick: int) -> int:
    return (tick + _HOUR_OF_TICK_0) % 24


def day_of(tick: int) -> int:
    return (tick + _HOUR_OF_TICK_0) // 24 + 1


def time_of(tick: int) -> str:
    return f"day {day_of(tick)}, {hour_of(tick):02}:00"
