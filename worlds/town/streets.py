"""The street map, and how long it takes to walk across it."""

import math
from itertools import pairwise, product

_ROWS = (
    ("Hillside", "School", "Hall", "Park"),
    ("Bakery", "Square", "Market", "Tavern"),
    ("Farm", "Riverside", "Levee", "Docks"),
)
PLACES = {
    name: (6.0 + 19 * column, 1.0 + 7 * row)
    for row, names in enumerate(_ROWS)
    for column, name in enumerate(names)
}
"""Positions in a terminal's columns and rows."""
RIVER = ((-3.0, 18.6), (14.0, 19.6), (32.0, 19.2), (50.0, 19.0), (72.0, 18.7))
KINDS = {
    "Hillside": "houses",
    "School": "school",
    "Hall": "hall",
    "Park": "park",
    "Bakery": "shop",
    "Square": "square",
    "Market": "market",
    "Tavern": "inn",
    "Farm": "farm",
    "Riverside": "houses",
    "Levee": "wall",
    "Docks": "docks",
}
"""What the map draws at each place."""

STREETS = (
    *(street for row in _ROWS for street in pairwise(row)),
    ("Hillside", "Bakery"),
    ("Bakery", "Farm"),
    ("School", "Square"),
    ("Square", "Riverside"),
    ("Hall", "Market"),
    ("Market", "Levee"),
    ("Park", "Tavern"),
    ("Tavern", "Docks"),
)
HOMES = ("Hillside", "Riverside")
LOW_GROUND = ("Farm", "Riverside", "Levee", "Docks", "Market")
WADING = 1.5
"""How much longer a street takes when one of its ends is under water."""

_BY_NAME = {name.casefold(): name for name in PLACES}


def place_called(name: str) -> str | None:
    return _BY_NAME.get(name.strip().casefold().removeprefix("the "))


def named(place: str) -> str:
    """The place as in a sentence: "the Park", but "Hillside"."""
    return place if place in HOMES else f"the {place}"


def shelters(flooded: bool) -> tuple[str, ...]:
    return ("Hall", "Hillside") if flooded else ("Hall", *HOMES)


def walk_minutes(start: str, end: str, flooded: bool) -> int:
    """The time that the quickest route takes."""
    return _MINUTES[flooded][start, end]


def _quickest(flooded: bool) -> dict[tuple[str, str], int]:
    """Floyd and Warshall's method, since importing networkx would slow the start of every run."""
    best = {(start, end): 0 if start == end else 10**6 for start, end in product(PLACES, PLACES)}
    for start, end in STREETS:
        (x1, y1), (x2, y2) = PLACES[start], PLACES[end]
        minutes = math.hypot(x2 - x1, 2 * (y2 - y1)) / 4  # a row is two columns tall
        wet = flooded and (start in LOW_GROUND or end in LOW_GROUND)
        best[start, end] = best[end, start] = round(minutes * (WADING if wet else 1))
    for via, start, end in product(PLACES, repeat=3):
        best[start, end] = min(best[start, end], best[start, via] + best[via, end])
    return best


_MINUTES = {flooded: _quickest(flooded) for flooded in (False, True)}
