"""Stores the parts that a simulation's entries repeat only once: dictionary encoding.

A long text is cut into pieces, and stored as a blob of their numbers. Its first byte says how many
bytes each number has, and the lowest byte comes first. A short blob is one piece, and is stored as
its number.
"""

import sqlite3
import struct
from collections.abc import Callable
from typing import Any

_CUTS = {
    "effects": [",true,|", ",false,|", "],|[", '",|"', "},|", "]]|,"],
    "text": ["\n|", ". |", ", |"],
}
"""Where each column is cut. Any places would be correct, and these repeat most."""
_SPLITS = {
    column: [(cut.replace("|", ""), cut.replace("|", "\0")) for cut in cuts]
    for column, cuts in _CUTS.items()
}
_LEAST = {"effects": 100, "text": 100}
_LONGEST_TEXT, _LONGEST_BLOB = 50_000_000, 300
_REMEMBERED = 400_000
"""Pieces that a writer knows. It then starts afresh, and stores those that come up again."""
_BLOCK = 512
_WIDEST = 4


class _Cache(dict[Any, Any]):
    """A dict that asks a function for the values that it lacks."""

    def __init__(self, make: Callable[[Any], Any]) -> None:
        self.make = make

    def __missing__(self, key: Any) -> Any:
        value = self[key] = self.make(key)
        return value


class PieceWriter:
    """The pieces that one run file is known to have, and those that it is about to get."""

    def __init__(self, latest: list[tuple[int, str | bytes]]) -> None:
        """`latest` has the number and the content of the file's last pieces."""
        self.rows: list[tuple[int, int, str | bytes]] = []
        """The new rows of `pieces`. The caller takes them out once it has queued them."""
        self._last = max((number for number, _ in latest), default=0)
        self._entry, self._width = 0, 2
        self._numbers = _Cache(self._add)
        self._numbers.update((data, number) for number, data in latest)
        self._codes = _Cache(lambda piece: self._numbers[piece].to_bytes(self._width, "little"))

    def _add(self, piece: str | bytes) -> int:
        self._last += 1
        self.rows.append((self._last, self._entry, piece))
        return self._last

    def forget(self) -> None:
        """Count on no earlier piece, as after a write that was given up."""
        self._numbers.clear()
        self._codes.clear()

    def compact(self, row: tuple[Any, ...]) -> tuple[Any, ...]:
        """A row of `entries` as `entry_rows` holds it."""
        number, tick, kind, author, cell, text, output, error, effects, outcome, message = row
        if not tick:  # a setup repeats little
            return row
        self._entry = number
        if len(self._numbers) > _REMEMBERED:
            self.forget()
        return (
            *(number, tick, kind, author, cell),
            self._text("text", text) if kind == "Observe" else text,
            *(output, error, effects and self._text("effects", effects)),
            self._numbers[outcome] if len(outcome) <= _LONGEST_BLOB else outcome,
            self._numbers[message] if len(message) <= _LONGEST_BLOB else message,
        )

    def _text(self, column: str, text: str) -> str | bytes:
        if not _LEAST[column] <= len(text) <= _LONGEST_TEXT or "\0" in text:
            return text
        marked = text
        for whole, cut in _SPLITS[column]:
            marked = marked.replace(whole, cut)
        pieces = marked.split("\0")
        while self._last + len(pieces) >= 256**self._width:
            if self._width == _WIDEST:
                return text
            self._codes.clear()
            self._width += 1
        return bytes([self._width]) + b"".join(map(self._codes.__getitem__, pieces))


def _joined(column: str) -> str:
    """The SQL for the text in a column of `entry_rows`. It needs nothing but SQLite."""
    width = f"unicode(substr({column}, 1, 1))"
    values = f"x'{bytes(range(1, 256)).hex()}'"  # a byte's position in this is its value
    number = " + ".join(
        f"iif({width} > {at}, instr({values}, substr({column}, key * {width} + {at + 2}, 1)), 0)"
        f" * {256**at}"
        for at in range(_WIDEST)
    )
    count = f"(length({column}) - 1) / {width}"
    return (
        f"SELECT group_concat((SELECT data FROM pieces WHERE pieces.id = {number}), '') "
        f"FROM json_each('[' || replace(hex(zeroblob({count} - 1)), '00', '0,') || '0]')"
    )


def read_quickly(db: sqlite3.Connection) -> None:
    """Have this connection join the pieces of `entries` in Python, which is far faster."""

    pieces: dict[int, str] = {}

    def join(packed: bytes) -> str:
        width, count = packed[0], (len(packed) - 1) // packed[0]
        padded = bytearray(_WIDEST * count)
        for place in range(width):
            padded[place::_WIDEST] = packed[1 + place :: width]
        numbers = struct.unpack(f"<{count}I", padded)
        try:
            return "".join(map(pieces.__getitem__, numbers))
        except KeyError:
            if len(pieces) > _REMEMBERED:
                pieces.clear()
            select = "SELECT id, data FROM pieces WHERE id >= ? AND id < ?"
            for first in {x - x % _BLOCK for x in numbers if x not in pieces}:
                pieces.update(db.execute(select, (first, first + _BLOCK)))
            return "".join(map(pieces.__getitem__, numbers))

    db.create_function("join_pieces", 1, join, deterministic=True)
    db.execute(f"CREATE TEMP VIEW entries AS {entries_view(lambda name: f'join_pieces({name})')}")


def entries_view(join: Callable[[str], str] = _joined) -> str:
    """The query of the view `entries`."""
    text, effects = (
        f"CASE typeof({x}) WHEN 'blob' THEN ({join(x)}) ELSE {x} END AS {x}"
        for x in ("text", "effects")
    )
    outcome, message = (
        f"CASE typeof({x}) WHEN 'integer' THEN (SELECT data FROM pieces WHERE id = {x}) "
        f"ELSE {x} END AS {x}"
        for x in ("outcome", "message")
    )
    columns = f"number, tick, kind, author, cell, {text}, output, error, {effects}"
    return f"SELECT {columns}, {outcome}, {message} FROM entry_rows"
