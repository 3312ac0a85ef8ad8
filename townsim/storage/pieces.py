"""Stores the parts that a simulation's entries repeat only once: dictionary encoding.

A long text is cut into pieces, and stored as a blob of their numbers. Its first byte says how many
bytes each number has, and the lowest byte comes first. A short blob is one piece, and is stored as
its number.
"""

import sqlite3
import struct
from collections.abc import Callable
from functools import lru_cache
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


class _Numbers(dict[str | bytes, int]):
    """The number of each known piece. One that is not known is given the next."""

    def __init__(self, latest: list[tuple[int, str | bytes]]) -> None:
        super().__init__((data, number) for number, data in latest)
        self.last, self.entry = max(latest, default=(0,))[0], 0
        self.rows: list[tuple[int, int, str | bytes]] = []

    def __missing__(self, piece: str | bytes) -> int:
        self[piece] = self.last = number = self.last + 1
        self.rows.append((number, self.entry, piece))
        return number


class PieceWriter:
    """The pieces that one run file is known to have, and those that it is about to get."""

    def __init__(self, latest: list[tuple[int, str | bytes]]) -> None:
        """`latest` has the number and the content of the file's last pieces."""
        self._numbers = _Numbers(latest)

    def take_rows(self) -> list[tuple[int, int, str | bytes]]:
        """The rows of `pieces` that are new since this was last asked."""
        rows, self._numbers.rows = self._numbers.rows, []
        return rows

    def forget(self) -> None:
        """Count on no earlier piece, as after a write that was given up."""
        self._numbers.clear()

    def compact(self, row: tuple[Any, ...]) -> tuple[Any, ...]:
        """A row of `entries` as `entry_rows` holds it."""
        number, tick, kind, author, cell, text, output, error, effects, outcome, message = row
        if not tick:  # a setup repeats little
            return row
        numbers = self._numbers
        numbers.entry = number
        if len(numbers) > _REMEMBERED:
            self.forget()
        if kind == "Observe":
            text = self._text("text", text)
        effects = effects and self._text("effects", effects)
        outcome = numbers[outcome] if len(outcome) <= _LONGEST_BLOB else outcome
        message = numbers[message] if len(message) <= _LONGEST_BLOB else message
        return number, tick, kind, author, cell, text, output, error, effects, outcome, message

    def _text(self, column: str, text: str) -> str | bytes:
        if not _LEAST[column] <= len(text) <= _LONGEST_TEXT or "\0" in text:
            return text
        marked = text
        for whole, cut in _SPLITS[column]:
            marked = marked.replace(whole, cut)
        pieces = marked.split("\0")
        width = max(2, ((self._numbers.last + len(pieces)).bit_length() + 7) // 8)
        if width > _WIDEST:
            return text
        numbers = map(self._numbers.__getitem__, pieces)
        packed = bytearray(struct.pack(f"<B{len(pieces)}{'HII'[width - 2]}", width, *numbers))
        if width == 3:
            del packed[4::4]
        return bytes(packed)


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

    @lru_cache(1)  # a query that tests a column and selects it asks twice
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
