"""Formats what every view shows (counts, paths, JSON, cells) as text that is safe to print."""

import json
import math
import re
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from townsim.protocol import ORCHESTRATOR
from townsim.runtime.results import CellResult, Change

_ENCODING = getattr(sys.__stdout__, "encoding", None) or "utf-8"
# Control codes, lone surrogates, and marks that break a line or turn its direction.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LOOKALIKES = {
    **dict(zip("·•●■─━│├└╱╲–—‘’“”✗★▁▂▃▄▅▆▇█", "-oo#-=|+`/\\--''\"\"x*_.,-=+*#", strict=True)),
    "→": "->",
    "…": "...",
}


def _escaped(text: str) -> str:
    return text.encode("unicode_escape").decode()


def _can_print(text: str) -> bool:
    try:
        text.encode(_ENCODING)
    except UnicodeError:
        return False
    return True


def _substitute(character: str) -> str:
    if _can_print(character):
        return character
    bare = "".join(
        c for c in unicodedata.normalize("NFKD", character) if not unicodedata.combining(c)
    )
    return _LOOKALIKES.get(character, bare if bare.isascii() else _escaped(character))


def printable(text: str) -> str:
    """The text without codes that a terminal would obey, or characters that it cannot show."""
    text = _UNSAFE.sub(lambda found: _escaped(found[0]), text.replace("\r\n", "\n"))
    return text if _can_print(text) else "".join(map(_substitute, text))


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def fit(text: str, width: int) -> str:
    """One printable line of at most this many columns."""
    text = one_line(text[: 20 * width + 200])
    if cell_len(text) <= width:
        return text
    dots = printable("…")[: max(width, 0)]
    return set_cell_size(text, max(width - len(dots), 0)).rstrip() + dots


def row(width: int, *parts: tuple[str, str]) -> Text:
    """Pieces of text and their styles, with spaces between, cut to the width."""
    line = Text()
    for text, style in parts:
        if text and (room := width - line.cell_len) > 1:
            line.append(fit(text, room), style).append(" ")
    line.rstrip()
    return line


def number(value: float) -> str:
    if math.isfinite(value) and abs(value) < 1e15 and (value == int(value) or abs(value) >= 100):
        return f"{value:,.0f}"
    return f"{value:.3g}"


def short_path(path: Path) -> str:
    """The path as it would be typed in the current folder."""
    try:
        near = str(path.relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)
    return f"./{near}" if near.startswith(("-", "~")) else near


def to_json(value: Any) -> str:
    """Strict JSON. Numbers that it lacks are null, and other such values are their text."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {k if isinstance(k, str) else repr(k): plain(v) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if isinstance(value, set | frozenset):
            return [plain(each) for each in sorted(value, key=repr)]
        if isinstance(value, int) and value.bit_length() > 10_000:
            return hex(value)
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(plain(value), default=str)


def metrics_line(metrics: Mapping[str, float]) -> str:
    return " · ".join(f"{name}={number(value)}" for name, value in metrics.items())


def is_intervention(cell: CellResult) -> bool:
    return cell.author == ORCHESTRATOR


def notable_cells(cells: Sequence[CellResult], room: int) -> list[CellResult]:
    """Interventions, some failures, then the others, with those that begin alike last."""
    failed = [cell for cell in cells if not cell.ok]
    ordinary = [cell for cell in cells if cell.ok and not is_intervention(cell)]
    first_of_kind = {cell.code.partition("(")[0]: cell for cell in reversed(ordinary)}
    ranked = [
        *filter(is_intervention, cells),
        *failed[: max(1, room // 3)],
        *reversed(first_of_kind.values()),
        *ordinary,
        *failed,
    ]
    return sorted(list(dict.fromkeys(ranked))[:room], key=lambda cell: cell.number)


def code_of(cell: CellResult) -> str:
    lines = (line.strip() for line in cell.code.splitlines())
    statements = [line for line in lines if line and not line.startswith("#")]
    return " ".join(s if s[-1] in ":,([{" else s + ";" for s in statements).removesuffix(";")


def effect_of(cell: CellResult) -> str:
    if cell.error is not None:
        return cell.error
    changes = sorted(cell._unanswered, key=_dullness)
    parts = [_brief(change).removeprefix(f"{cell.author}.") for change in changes]
    if cell.output.strip():
        parts.append(f"printed {cell.output.strip()}")
    return " ".join([*cell.answers, ", ".join(parts)]).strip() or "no visible change"


def account_of(cell: CellResult) -> str:
    """Who did what: in its actions' own words if those tell all, and else as code and changes."""
    if cell.ok and any(cell.answers) and not cell._unanswered:
        return f"{cell.author}: {effect_of(cell)}"
    verb = "ran" if cell.ok else "failed"
    return f"{cell.author} {verb}: {fit(code_of(cell), 100)} => {effect_of(cell)}"


def _brief(change: Change) -> str:
    if _is_short(change.old) and _is_short(change.new):
        return f"{change.path} {change.old}→{change.new}"
    return str(change)


def _is_short(value: object) -> bool:
    return 0 < len(value) < 30 if isinstance(value, str) else isinstance(value, int | float)


def _dullness(change: Change) -> int:
    """A sort key: changed words say more than numbers, and numbers more than containers."""
    return 0 if isinstance(change.new, str) else 1 if isinstance(change.new, int | float) else 2
