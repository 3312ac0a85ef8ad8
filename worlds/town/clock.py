"""Turns ticks into the time of day. A tick is an hour, and tick 1 is 06:00 on day 1."""

_HOUR_OF_TICK_0 = 5


def hour_of(tick: int) -> int:
    return (tick + _HOUR_OF_TICK_0) % 24


def time_of(tick: int) -> str:
    day, hour = divmod(tick + _HOUR_OF_TICK_0, 24)
    return f"day {day + 1}, {hour:02}:00"
