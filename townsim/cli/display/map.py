"""Draws a scene's places, streets and people in a box of characters."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby, islice, pairwise

from rich.cells import cell_len
from rich.text import Text

from townsim.cli.display.text import fit, printable
from townsim.state.world import Scene

Point = tuple[int, int]

_MOST_NAMED = 60
"""A larger population is drawn as dots."""
_MOST_WALKERS = 200
_MOST_PLACES_TO_WALK = 200
_NARROWEST_PLOT, _WIDEST_NAME = 12, 14


class Canvas:
    """A grid of styled characters, on which words cover streets and nothing covers words."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self._cells: dict[Point, tuple[str, str]] = {}
        self._taken: set[Point] = set()

    def paint(self, point: Point, glyph: str, style: str) -> None:
        if point not in self._taken:
            self._cells[point] = printable(glyph), style

    def room(self, x: int, y: int, most: int) -> int:
        """How many columns are free from here on."""
        end = min(self.width, x + most) if y < self.height else x
        return next((i for i in range(x, end) if (i, y) in self._taken), max(end, x)) - x

    def write(self, x: int, y: int, text: str, style: str) -> int:
        """Returns the column after the text."""
        width = cell_len(text)
        for i in range(width):
            self._cells[x + i, y] = "" if i else text, style
            self._taken.add((x + i, y))
        return x + width

    def lines(self) -> Iterator[Text]:
        for y in range(self.height):
            row = (self._cells.get((x, y), (" ", "")) for x in range(self.width))
            runs = groupby(row, key=lambda cell: cell[1])
            yield Text.assemble(*(("".join(c for c, _ in run), style) for style, run in runs))


def has_map(scene: Scene | None) -> bool:
    return scene is not None and any(
        (scene.places, scene.people, scene.grid, scene.positions, scene.network)
    )


class StreetMap:
    """The map of one scene at one size. People are drawn walking from their places in `before`."""

    def __init__(self, scene: Scene, before: Mapping[str, str], width: int, height: int) -> None:
        self._scene, self._width, self._height = scene, width, height
        places = {name: at for name, at in scene.places.items() if all(map(math.isfinite, at))}
        places = places or _grid(sorted({*scene.places, *scene.people.values()}), width)
        self._unplaced = sum(place not in places for place in scene.people.values())
        height -= bool(self._unplaced)
        columns, rows = (len({at[axis] for at in places.values()}) for axis in (0, 1))
        self._plot_width = min(width, max(_NARROWEST_PLOT, width // columns, width // 6))
        self._plot_height = max(2, height // rows)
        xs = spread([x for x, _ in places.values()], width - self._plot_width)
        ys = spread([y for _, y in places.values()], height - self._plot_height)
        self._points = dict(zip(places, zip(xs, ys, strict=True), strict=True))
        self._streets = [(a, b) for a, b in scene.streets if a in places and b in places]
        self._walks = self._plan_walks(before)

    def _plan_walks(self, before: Mapping[str, str]) -> dict[str, list[Point]]:
        trips = (
            (name, start, end)
            for name, end in self._scene.people.items()
            if (start := before.get(name, end)) != end and {start, end} <= self._points.keys()
        )
        chosen = list(islice(trips, _MOST_WALKERS))
        if not chosen or len(self._points) > _MOST_PLACES_TO_WALK:
            return {}
        import networkx

        graph: networkx.Graph[str] = networkx.Graph(self._streets)
        walks = {}
        for name, start, end in chosen:
            try:
                stops = networkx.shortest_path(graph, start, end)
            except networkx.NetworkXException:
                stops = [start, end]
            legs = pairwise(self._points[stop] for stop in stops)
            walks[name] = [point for a, b in legs for point, _ in line_between(a, b)]
        return walks

    def draw(self, walked: float) -> list[Text]:
        """`walked` runs from 0, when those who moved set out, to 1, when all have arrived."""
        canvas = Canvas(self._width, self._height)
        for a, b in self._streets:
            for point, glyph in line_between(self._points[a], self._points[b]):
                canvas.paint(point, glyph, "dim")
        on_the_way = set()
        for number, (name, walk) in enumerate(self._walks.items()):
            step = int(walked * (1 + number % 7 / 10) * len(walk))  # at their own speeds
            if step < len(walk):
                on_the_way.add(name)
                canvas.paint(walk[step], "●", "bold green")
        crowds: dict[str, list[str]] = defaultdict(list)
        for name, place in self._scene.people.items():
            crowds[place].append(name)
        if self._unplaced:
            canvas.write(0, self._height - 1, f"{self._unplaced:,} elsewhere", "dim")
        for place, (x, y) in self._points.items():
            canvas.write(x, y, printable("■"), "cyan" if crowds[place] else "dim")
        for place, point in self._points.items():
            self._label(canvas, point, place, len(crowds[place]))
        speakers = {name for name, _ in self._scene.speech}
        for place, (x, y) in self._points.items():
            if len(self._scene.people) > _MOST_NAMED:
                self._dots(canvas, x + 2, y + 1, len(crowds[place]))
            else:
                here = [name for name in crowds[place] if name not in on_the_way]
                here.sort(key=lambda name: name not in speakers)
                self._names(canvas, x + 2, y + 1, here, speakers)
        return list(canvas.lines())

    def _label(self, canvas: Canvas, point: Point, place: str, people: int) -> None:
        x, y = point[0] + 1, point[1]
        tally = f" {people:,} " if people else " "
        room = canvas.room(x, y, self._plot_width - 1) - len(tally) - 1
        if room > 1:
            x = canvas.write(x, y, f" {fit(place, room)}", "bold cyan" if people else "dim")
            canvas.write(x, y, tally, "bold")

    def _rooms(self, canvas: Canvas, x: int, y: int) -> list[int]:
        """The free width of each row under a place's name."""
        rooms: list[int] = []
        for row in range(y, y + self._plot_height - 1):
            if (room := canvas.room(x, row, self._plot_width - 3)) < 4:
                break
            rooms.append(room)
        return rooms

    def _names(self, canvas: Canvas, x: int, y: int, names: list[str], speakers: set[str]) -> None:
        rooms = self._rooms(canvas, x, y)
        for row, room in enumerate(rooms):
            at, last = x, row == len(rooms) - 1
            while names:
                spare = len(f" +{len(names) - 1}") if last and len(names) > 1 else 0
                word = fit(names[0], min(_WIDEST_NAME, room - spare))
                if at + cell_len(word) + spare > x + room:
                    break
                style = "bold yellow" if names[0] in speakers else ""
                at, names = canvas.write(at, y + row, word, style) + 1, names[1:]
            if last and names:
                canvas.write(at, y + row, f"+{len(names)}", "dim")

    def _dots(self, canvas: Canvas, x: int, y: int, people: int) -> None:
        """A plot is full when it holds half of everyone."""
        rooms = self._rooms(canvas, x, y)
        dots = math.ceil(people * min(1, 2 * sum(rooms) / len(self._scene.people)))
        for row, room in enumerate(rooms):
            canvas.write(x, y + row, printable("•" * min(room, dots)), "green")
            dots -= room


def _grid(names: list[str], width: int) -> dict[str, tuple[float, float]]:
    columns = max(1, width // 20)
    return {name: (i % columns, i // columns) for i, name in enumerate(names)}


def spread(values: list[float], extent: int) -> list[int]:
    low = min(values) / 2  # halves, whose differences cannot overflow
    span = max(values) / 2 - low or 1
    return [round((value / 2 - low) / span * max(extent, 0)) for value in values]


def line_between(start: Point, end: Point) -> Iterator[tuple[Point, str]]:
    (x, y), across, down = start, end[0] - start[0], end[1] - start[1]
    glyph = "·" if across and down else "│" if down else "─"
    steps = max(abs(across), abs(down))
    for step in range(steps):
        yield (x + round(across * step / steps), y + round(down * step / steps)), glyph
