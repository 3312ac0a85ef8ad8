"""Makes any text safe to print, and words the small things that every view shows."""

import json
import math
import re
import sys
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.cells import cell_len, set_cell_size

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
    """Without codes that a terminal would obey, or characters that it cannot show."""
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


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def number(value: float) -> str:
    if math.isfinite(value) and abs(value) < 1e15 and (value == int(value) or abs(value) >= 100):
        return f"{value:,.0f}"
    return f"{value:.3g}"


def money(amount: float) -> str:
    """In whatever currency the prices were."""
    return f"{amount:,.2f}" if amount >= 0.1 or not amount else f"{amount:.6f}".rstrip("0")


def short_path(path: Path) -> str:
    """As it would be typed from here."""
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
