"""`Grid`: the geometry of a rectangle of squares. Run files name it by this path."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeVar

Square = tuple[int, int]
T = TypeVar("T")


@dataclass(frozen=True)
class Grid:
    """A rectangle of squares `(x, y)`, from `(0, 0)` at the top left. It is an immutable value.

    Whatever stands on it keeps its own square in a field named `pos`, so a move is a change of
    that one field. Each method takes such a thing wherever it takes a square.
    """

    width: int
    height: int
    wrap: bool = False
    """Whether each edge joins the opposite one, as on a torus."""
    diagonal: bool = True
    """Whether a step may be diagonal, which gives a square eight neighbours in place of four."""

    def __post_init__(self) -> None:
        for side in self.width, self.height:
            if type(side) is not int or not 0 < side < 2**31:
                raise ValueError(f"a grid's sides are whole numbers from 1 up, not {side!r}")

    def __contains__(self, where: object) -> bool:
        square = _square(where)
        return square is not None and 0 <= square[0] < self.width and 0 <= square[1] < self.height

    def __iter__(self) -> Iterator[Square]:
        return ((x, y) for y in range(self.height) for x in range(self.width))

    def __len__(self) -> int:
        return self.width * self.height

    def random_square(self) -> Square:
        return random.randrange(self.width), random.randrange(self.height)

    def distance(self, start: Any, end: Any) -> int:
        """The fewest steps from one square to another."""
        across, down = map(abs, self._offset(start, end))
        return max(across, down) if self.diagonal else across + down

    def neighbours(self, centre: Any, radius: int = 1) -> list[Square]:
        """The other squares within `radius` steps, row by row."""
        x, y = here = self._checked(centre)
        columns, rows = self._span(x, radius, self.width), self._span(y, radius, self.height)
        around = ((column, row) for row in rows for column in columns)
        return [square for square in around if 0 < self.distance(here, square) <= radius]

    def near(self, centre: Any, things: Iterable[T], radius: int = 1) -> list[T]:
        """The things within `radius` steps, nearest first, without `centre` itself.

        A thing whose `pos` is None is nowhere.
        """
        here = self._checked(centre)
        placed = (x for x in things if x is not centre and getattr(x, "pos", x) is not None)
        steps = [(self.distance(here, thing), thing) for thing in placed]
        return [thing for far, thing in sorted(steps, key=lambda pair: pair[0]) if far <= radius]

    def shift(self, start: Any, dx: int, dy: int) -> Square:
        """The square that is `dx` to the right and `dy` down. It raises if that is off the grid."""
        x, y = self._checked(start)
        x, y = x + dx, y + dy
        return self._checked((x % self.width, y % self.height) if self.wrap else (x, y))

    def towards(self, start: Any, end: Any) -> Square:
        """The square after one step of a shortest way, or `end` if it is `start`."""
        across, down = self._offset(start, end)
        if not self.diagonal:
            across, down = (across, 0) if abs(across) >= abs(down) else (0, down)
        return self.shift(start, (across > 0) - (across < 0), (down > 0) - (down < 0))

    def _offset(self, start: Any, end: Any) -> Square:
        (x, y), (to_x, to_y) = self._checked(start), self._checked(end)
        across, down = to_x - x, to_y - y
        if self.wrap:
            across = (across + self.width // 2) % self.width - self.width // 2
            down = (down + self.height // 2) % self.height - self.height // 2
        return across, down

    def _span(self, middle: int, radius: int, side: int) -> Iterable[int]:
        if not self.wrap:
            return range(max(0, middle - radius), min(side, middle + radius + 1))
        return [at % side for at in range(middle - radius, middle + radius + 1)[:side]]

    def _checked(self, where: Any) -> Square:
        square = _square(where)
        if square is None:
            raise TypeError(f"{where!r:.60} is not a square (x, y), and has no pos that is one")
        if not (0 <= square[0] < self.width and 0 <= square[1] < self.height):
            raise ValueError(
                f"{square} is off the grid, where x is from 0 to {self.width - 1} and y from 0 to "
                f"{self.height - 1}"
            )
        return square


def _square(where: Any) -> Square | None:
    pair = getattr(where, "pos", where)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        return None
    x, y = pair
    if type(x) is type(y) is int:
        return x, y
    return (int(x), int(y)) if isinstance(x, Integral) and isinstance(y, Integral) else None
