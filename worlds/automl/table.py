"""Finds the table in a CSV, xlsx or Parquet file. What its cells mean is left to `problem`."""

import difflib
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from townsim import UsageError
from townsim.worlds.automl import need
from townsim.worlds.automl.portable.parsers import MISSING, amount, name_key, tidy
from townsim.worlds.tables import (
    TOP_ROWS,
    HeaderScore,
    Row,
    find_header,
    is_filled,
    is_summary_label,
    read_text,
    split_csv,
)

MAX_BYTES = 500_000_000
MAX_COLUMNS = 5_000

Expected = str | list[str]
"""What a header is known by: the target's name or, for new rows, the names that a model needs."""


@dataclass
class Table:
    """A table's cells, with notes on what was skipped to find them."""

    cells: pd.DataFrame
    """As they were written. The index is what `place` counts."""
    place: str = "row"
    separator: str = ""
    notes: list[str] = field(default_factory=list)


def find_column(wanted: object, names: Iterable[str], role: str) -> str:
    """The column that the user means, in whatever case they typed it."""
    names, wanted = list(names), str(wanted)
    if wanted in names:
        return wanted
    alike = [name for name in names if name_key(name) == name_key(wanted)]
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise UsageError(f"{role} {wanted!r} could be {' or '.join(map(repr, alike))}. Say which.")
    keys = {name_key(name): name for name in names}
    near = difflib.get_close_matches(name_key(wanted), keys, 1, 0.7)
    near = near or [key for key in keys if name_key(wanted) and name_key(wanted) in key]
    if near:
        hint = f"Did you mean {keys[near[0]]!r}?"
    elif not names:
        hint = "The table is empty."
    elif all(amount(name) for name in names[: len(names) // 2 + 1]):
        hint = "The first row holds numbers: add a row of column names above it."
    else:
        listed = ", ".join(f"{name!r:.40}" for name in names[:12])
        hint = f"The columns are {listed}{', and more' if len(names) > 12 else ''}."
    raise UsageError(f"{role} {wanted!r:.80} is not a column. {hint}")


def from_frame(frame: pd.DataFrame, target: object) -> Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    names = _names(list(frame.columns), target if isinstance(target, list) else str(target))
    return Table(frame.set_axis(names, axis=1).set_axis(range(1, len(frame) + 1)))


def read_table(
    file: Path, target: Expected, sheet: str | None = None, encoding: str | None = None
) -> Table:
    """The file's table. What is expected helps to tell the header from the titles above it."""
    try:
        with file.open("rb") as stream:
            start = stream.peek(4)[:4] if file.is_file() else b""
    except OSError as error:
        raise UsageError(f"it cannot be read: {error.strerror}.") from None
    if start == b"PK\x03\x04":
        return _workbook(file, target, sheet)
    if sheet is not None:
        raise UsageError("--sheet is for xlsx workbooks, and this is not one.")
    if start == b"PAR1":
        return _parquet(file, target)
    if start == b"\xd0\xcf\x11\xe0":
        raise UsageError("it is an old or encrypted Excel workbook. Save it as xlsx or CSV.")
    if start.startswith(b"\x1f\x8b"):
        raise UsageError("it is compressed. Unpack it first.")
    return _text(read_text(file, encoding, MAX_BYTES, "CSV"), target)


def read_rows(file: Path, score: HeaderScore) -> list[Row]:
    """The rows of a small CSV file, or of all of a workbook's sheets, with no header looked for."""
    if not zipfile.is_zipfile(file):
        return list(split_csv(read_text(file, formats="CSV"), score, sparse=True)[1])
    with _sheets(file) as pages:
        return [row for page in pages.values() for row in _sheet_rows(page)]


def _parquet(file: Path, target: Expected) -> Table:
    need("pyarrow")
    import pyarrow

    try:
        frame = pd.read_parquet(file)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UsageError(f"it is a damaged Parquet file: {error}") from None
    return from_frame(frame, target)


def _workbook(file: Path, target: Expected, sheet: str | None) -> Table:
    with _sheets(file) as pages:
        tops = {title: list(islice(_sheet_rows(page), TOP_ROWS)) for title, page in pages.items()}
        rows = list(_sheet_rows(pages[_chosen_sheet(tops, target, sheet)]))
    return _from_rows(rows, target, "row")


@contextmanager
def _sheets(file: Path) -> Iterator[dict[str, Any]]:
    need("openpyxl")
    import openpyxl

    try:
        with zipfile.ZipFile(file) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
                raise UsageError(f"it unpacks to over {MAX_BYTES // 10**6} MB. Save it as Parquet.")
        with file.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            yield {page.title: page for page in book.worksheets}
    except UsageError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML readers raise
        raise UsageError(f"it is not an xlsx workbook that can be read: {error}") from None


def _sheet_rows(page: Any) -> Iterator[Row]:
    page.reset_dimensions()  # some programs write wrong ones
    for number, cells in enumerate(page.iter_rows(values_only=True), 1):
        if any(map(is_filled, cells)):
            yield number, ["" if cell is None else cell for cell in cells]


def _chosen_sheet(tops: dict[str, list[Row]], target: Expected, sheet: str | None) -> str:
    if sheet is not None:
        fitting = [title for title in tops if name_key(title) == name_key(sheet)]
        if not fitting:
            raise UsageError(f"it has no sheet {sheet!r}, only {', '.join(map(repr, tops))}.")
        return fitting[0]
    score = _naming(target)
    scores = {title: score(top[find_header(top, score)][1]) for title, top in tops.items() if top}
    fitting = [title for title in scores if scores[title] == max(1, *scores.values())]
    if len(fitting) > 1:
        listed = " and ".join(map(repr, fitting))
        what = repr(target) if isinstance(target, str) else "the model's columns"
        raise UsageError(f"the sheets {listed} each have {what}. Choose one with --sheet.")
    return fitting[0] if fitting else max(tops, key=lambda title: len(tops[title]))


def _text(text: str, target: Expected) -> Table:
    text = re.sub(r"(?m)^```\w*$", "", text)  # as pasted from a chat
    separator, rows = split_csv(text, _naming(target))
    table = _from_rows(list(rows), target, "line")
    table.separator = separator
    return table


def _naming(target: Expected) -> HeaderScore:
    keys = set(map(name_key, [target] if isinstance(target, str) else target))
    return lambda cells: len(keys.intersection(map(name_key, cells)))


def _from_rows(rows: list[Row], target: Expected, place: str) -> Table:
    if not rows:
        raise UsageError("it is empty.")
    at = find_header(rows[:TOP_ROWS], _naming(target))
    (first, header), body = rows[at], rows[at + 1 :]
    notes = [f"The header is {place} {first}. What is above it was skipped."] if at else []
    if len(header) < 2 and isinstance(target, str):
        raise UsageError("it has one column. Separate columns by commas, semicolons or tabs.")
    if place == "row":  # a sheet leaves out the empty cells at the end of a row
        header = header + [""] * (max(len(cells) for _, cells in rows[at:]) - len(header))
    width = len(header)
    body = [row for row in body if row[1] != header]  # as in files that were joined
    while body and _is_footer(body):
        notes.append(
            f"{place.capitalize()} {body.pop()[0]} is a total or a remark, and was skipped."
        )
    if len(body) > 3 and _holds_units(body):
        notes.append(f"{place.capitalize()} {body.pop(0)[0]} holds units, and was skipped.")
    named = max(at for at, name in enumerate(header, 1) if is_filled(name))
    for number, cells in body:
        if any(map(is_filled, cells[width:])):
            raise UsageError(
                f"{place} {number} has {len(cells)} cells, and the header has {width}. "
                "Put quotation marks around a cell that holds the separator."
            )
    short = [number for number, cells in body if len(cells) < named]
    if short and place == "line":
        notes.append(f"Short lines were filled with missing values: {len(short)}, from {short[0]}.")
    names = _names(header, target)
    frame = pd.DataFrame(
        [cells[:width] + [""] * (width - len(cells)) for _, cells in body],
        index=[number for number, _ in body],
        columns=names,
        dtype=object,
    )
    blank = [n for n, h in zip(names, header, strict=True) if not is_filled(h)]
    unused = [name for name in blank if not any(map(is_filled, frame[name]))]
    return Table(frame.drop(columns=unused), place, notes=notes)


def _is_footer(body: list[Row]) -> bool:
    cells = body[-1][1]
    filled = [at for at, cell in enumerate(cells) if is_filled(cell)]
    first = cells[filled[0]]
    above = [row[filled[0]] for _, row in body[-TOP_ROWS:-3] if len(row) > filled[0]]
    if not isinstance(first, str) or amount(tidy(first)) or first in above or not above:
        return False
    return is_summary_label(tidy(first)) or (len(filled) == 1 and len(body[0][1]) > 2)


def _holds_units(body: list[Row]) -> bool:
    """Whether the first row has no number, and words where the others have numbers."""

    def is_number(cell: object) -> bool:
        return bool(amount(tidy(cell)))

    first = body[0][1]
    columns = zip(first, *(cells for _, cells in body[1:6]), strict=False)
    return not any(map(is_number, first)) and any(
        tidy(cell).casefold() not in MISSING and all(map(is_number, below))
        for cell, *below in columns
    )


def _names(header: list[Any], target: Expected) -> list[str]:
    """Blank and repeated names become what pandas would make of them."""
    if len(header) > MAX_COLUMNS:
        raise UsageError(f"it has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}.")
    seen: Counter[str] = Counter()
    names: dict[str, None] = {}
    for at, cell in enumerate(header):
        name = base = tidy(cell) or f"Unnamed: {at}"
        if name in names and isinstance(target, str) and name_key(name) == name_key(target):
            raise UsageError(f"two columns are named {name!r}. Rename the one that is no target.")
        while name in names:
            seen[base] += 1
            name = f"{base}.{seen[base]}"
        names[name] = None
    return list(names)
