"""The street map, and how long it takes to walk across it."""

import math
from functools import cache
from itertools import pairwise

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
"""Positions in a terminal's columns and rows. The river runs below the last row."""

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


def shelters(flooded: bool) -> tuple[str, ...]:
    return ("Hall", "Hillside") if flooded else ("Hall", *HOMES)


def walk_minutes(start: str, end: str, flooded: bool) -> int:
    """The time that the quickest route takes."""
    return _routes(flooded)[start][end]


@cache
def _routes(flooded: bool) -> dict[str, dict[str, int]]:
    import networkx

    graph: networkx.Graph[str] = networkx.Graph()
    for start, end in STREETS:
        (x1, y1), (x2, y2) = PLACES[start], PLACES[end]
        minutes = math.hypot(x2 - x1, 2 * (y2 - y1)) / 4  # a row is two columns tall
        wet = flooded and (start in LOW_GROUND or end in LOW_GROUND)
        graph.add_edge(start, end, weight=round(minutes * (WADING if wet else 1)))
    return {
        start: {end: int(minutes) for end, minutes in ends.items()}
        for start, ends in networkx.all_pairs_dijkstra_path_length(graph)
    }
