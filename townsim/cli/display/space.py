"""Draws a scene's grid or network in a box of characters."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from rich.cells import cell_len
from rich.text import Text

from townsim.cli.display.map import Canvas, Point, line_between, spread
from townsim.cli.display.text import fit, number, printable, row
from townsim.state.world import Scene
from townsim.util import count

_RAMP = ("bold blue", "bold cyan", "bold white", "bold yellow", "bold red")
_KINDS = ("bold green", "bold yellow", "bold magenta", "bold cyan", "bold red", "bold blue")
_MOST_NAMED, _WIDEST_NAME, _WIDEST_SQUARE = 30, 10, 8
_BRAILLE = ((1, 2, 4, 64), (8, 16, 32, 128))
"""The bit of each dot in a character, by column and row."""


def has_space(scene: Scene) -> bool:
    return not scene.places and bool(scene.grid or scene.positions or scene.network)


class SpaceMap:
    """The map of a grid or a network. It keeps its layout and colours from tick to tick."""

    def __init__(self) -> None:
        self._layout: dict[str, tuple[float, float]] = {}
        self._ties_laid_out = 0
        self._kinds: dict[float | str, str] = {}
        self._range: list[float] = []

    def take_in(self, scene: Scene | None) -> None:
        """Lay out the scene's network, unless it is much like the last one.

        Call this on the simulation's thread. The layout imports numpy, and an inline kernel must
        not meet that half imported by the thread that draws.
        """
        if scene is None or not scene.network or scene.places or scene.grid or scene.positions:
            return
        from townsim.runs.network_layout import network_layout

        ties = sum(map(len, scene.network.values()))
        has_changed = abs(ties - self._ties_laid_out) > self._ties_laid_out / 4
        if has_changed or not scene.network.keys() <= self._layout.keys():
            self._layout, self._ties_laid_out = network_layout(scene.network), ties

    def draw(self, scene: Scene, width: int, height: int) -> list[Text]:
        canvas = Canvas(width, max(height - 1, 1))
        network = scene.network or {}
        ties = list({(min(a, b), max(a, b)): 0 for a in network for b in network[a] if a != b})
        if scene.grid:
            points, about = _on_grid(scene, canvas), f"{scene.grid.width}×{scene.grid.height} grid"
        else:
            layout = self._layout
            at = scene.positions or {name: layout.get(name, (0.5, 0.5)) for name in network}
            spare = _WIDEST_NAME if len(at) <= _MOST_NAMED else 0
            xs = spread([x for x, _ in at.values()], width - 1 - spare)
            ys = spread([y for _, y in at.values()], canvas.height - 1)
            points, about = dict(zip(at, zip(xs, ys, strict=True), strict=True)), ""
        drawn = _draw_ties(
            canvas, [(points[a], points[b]) for a, b in ties if {a, b} <= points.keys()]
        )
        if network:
            shown = f"{drawn:,} of " if drawn < len(ties) else ""
            about = f"{about} {shown}{count(len(ties), 'tie')}".strip()
        styles, legend = self._colours(scene.values or {})
        crowds: dict[Point, list[str]] = defaultdict(list)
        for name, point in points.items():
            crowds[point].append(name)
        speakers = {name for name, _ in scene.speech}
        for (x, y), names in crowds.items():
            is_counted = scene.grid is not None and len(names) > 1
            glyph = (str(len(names)) if len(names) < 10 else "+") if is_counted else printable("●")
            plain = "green" if scene.values is None else "dim"
            canvas.write(x, y, glyph, next(filter(None, map(styles.get, names)), plain))
        for (x, y), names in crowds.items() if len(points) <= _MOST_NAMED else ():
            if (room := canvas.room(x + 1, y, _WIDEST_NAME + 1) - 1) > 2:
                style = "bold yellow" if speakers.intersection(names) else ""
                canvas.write(x + 1, y, fit(",".join(names), room), style)
        title = f"· {scene.colour}:" if legend else ""
        return [*canvas.lines(), row(width, (about, "dim"), (title, "dim"), *legend)][:height]

    def _colours(
        self, values: Mapping[str, float | str]
    ) -> tuple[dict[str, str], list[tuple[str, str]]]:
        """Each name's style, and the legend: numbers on a ramp, and all else by its value."""
        dot, tally = printable("●"), Counter(values.values())
        numbers = [value for value in tally if isinstance(value, float)]
        if numbers and tally.keys() - numbers <= {"None"}:
            low, high = self._range = [f([*numbers, *self._range]) for f in (min, max)]
            step = (high - low) / len(_RAMP) or 1
            style_of: Mapping[float | str, str] = {
                value: _RAMP[min(int((value - low) / step), len(_RAMP) - 1)] for value in numbers
            }
            legend = [(number(low), ""), *((dot, style) for style in _RAMP), (number(high), "")]
        else:
            for value, _ in tally.most_common():
                if value not in self._kinds and len(self._kinds) < len(_KINDS):
                    self._kinds[value] = _KINDS[len(self._kinds)]
            style_of = self._kinds
            legend = [
                (f"{dot} {fit(str(value), 16)} {tally[value]:,}", style)
                for value, style in self._kinds.items()
                if tally[value]
            ]
        return {name: style_of.get(value, "dim") for name, value in values.items()}, legend


def _on_grid(scene: Scene, canvas: Canvas) -> dict[str, Point]:
    """Draws the squares, and gives each thing's point. A grid that is too large is scaled down."""
    grid = scene.grid
    assert grid is not None
    across = min(_WIDEST_SQUARE, canvas.width // grid.width) or canvas.width / grid.width
    down = min(2, canvas.height // grid.height) or canvas.height / grid.height
    across = min(across, max(2, _WIDEST_SQUARE * down))
    for x in range(0, int(grid.width * across), max(2, int(across))):
        for y in range(0, int(grid.height * down), max(1, int(down))):
            canvas.paint((x, y), "·", "dim")
    return {
        name: (int(x * across), int(y * down))
        for name, (x, y) in (scene.positions or {}).items()
        if 0 <= x < grid.width and 0 <= y < grid.height
    }


def _draw_ties(canvas: Canvas, ties: list[tuple[Point, Point]]) -> int:
    """Draws as many ties as leave the picture legible, evenly chosen, and says how many."""
    length = sum(max(2 * abs(a[0] - b[0]), 4 * abs(a[1] - b[1])) for a, b in ties)
    chosen = ties[:: 1 + length // (3 * canvas.width * canvas.height)]
    cells: dict[Point, int] = defaultdict(int)
    for (x, y), (to_x, to_y) in chosen:
        for (column, line), _ in line_between((2 * x, 4 * y + 2), (2 * to_x, 4 * to_y + 2)):
            cells[column // 2, line // 4] |= _BRAILLE[column % 2][line % 4]
    has_braille = cell_len(printable("⠁")) == 1
    for point, dots in cells.items():
        canvas.paint(point, chr(0x2800 + dots) if has_braille else ".", "dim")
    return len(chosen)
