"""Parses a column's raw cells into numbers, dates or words."""

import math
import re
import unicodedata
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "<na>", "\\n"}
    | {"?", "-", "--", "---", ".", "\u2013", "\u2014"}
    | {"#n/a", "#na", "#nv", "#null!", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
    | {"inf", "+inf", "-inf", "infinity", "-infinity"}
)
_UNSEEN = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\ufeff]")
_AMOUNT = re.compile(
    r"(?P<sign>[-+]?)(?P<before>[$€£¥₹]?) ?(?P<digits>[-+]?[.,]?\d(?:[\d.,' ]*\d)?\.?)"
    r"(?P<power>[eE][-+]?\d+)? ?(?P<after>(?:[^\W\d]|[%$€£¥₹°/]){0,8})"
)
_OWED = re.compile(r"([$€£¥₹]?) ?\((.+)\)|(.*\d)-")
_SERIAL = re.compile(r"[1-6]\d{4}([.,]\d+)?")
_EITHER_WAY = r"0?(1[012]|[1-9])[-/](?!0?\1[-/])(1[012]|0?[1-9])[-/]"
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}((,\d\d)*(,\d{3})+|([ ']\d{3})+)(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([. ']\d{3})+(,\d*)?"),
}


def tidy(cell: object) -> str:
    """The cell as text, without the differences that a reader cannot see."""
    text = str(_nested(cell))
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFKC", _UNSEEN.sub("", text)).replace("\u2212", "-")
    return " ".join(text.split())


def _nested(cell: object) -> object:
    """With lists for arrays, which is how a Parquet file's lists are read."""
    if isinstance(cell, np.ndarray):
        return [*map(_nested, cell.tolist())] if cell.ndim else cell.item()
    return {key: _nested(each) for key, each in cell.items()} if isinstance(cell, dict) else cell


def name_key(name: object) -> str:
    """The same for `Body Mass` and `body_mass`."""
    return re.sub(r"[ _-]+", " ", tidy(name).casefold())


def word(cell: object) -> str:
    """The same for `Yes` and `yes.`, and for 1 and `1.0`. Codes such as `Aa` keep their case."""
    text = tidy(cell)
    if _PLAIN.fullmatch(text) and len(text) < 16:
        return f"{float(text):.15g}"
    bare = text.removesuffix(".")
    return bare.casefold() if len(bare) > 2 or bare.casefold() in ("no", "ok") else text


def amount(text: str) -> tuple[str, str] | None:
    """The figures and the unit of a text such as `$1,200`, `3.5 kg` or, for -7, `(7)`."""
    if len(text) >= 60:
        return None
    if text.endswith((")", "-")) and (owed := _OWED.fullmatch(text)):
        text = "-" + "".join(owed.groups(""))
    found = _AMOUNT.fullmatch(text)
    if found is None:
        return None
    unit = found["before"] + found["after"]
    unit = unit.removesuffix("s") if len(unit) > 3 else unit  # 1 day and 2 days, but not m and ms
    return found["sign"] + found["digits"] + (found["power"] or ""), unit


def is_serial(cell: object) -> bool:
    """Whether it could be a spreadsheet's number for a day from 1927 to 2091, such as 45322."""
    return bool(_SERIAL.fullmatch(str(cell)))


def figure(figures: str, decimal: str) -> float:
    """NaN unless these are a number that is written with this decimal mark."""
    if _GROUPED[decimal].fullmatch(figures):
        figures = re.sub(r"[. ']" if decimal == "," else r"[, ']", "", figures)
    figures = figures.replace(decimal, ".")
    return float(figures) if _PLAIN.fullmatch(figures) else math.nan


@dataclass(frozen=True)
class ColumnParser:
    """The parser of one column's cells. A cell that does not fit is a missing value."""

    kind: Literal["number", "date", "words"]
    decimal: str = "."
    unit: str = ""
    day_first: bool | None = None
    """None if the training table did not show it. Then 01/02/2024 is not guessed at."""

    def __call__(self, column: "pd.Series[Any]") -> "pd.Series[Any]":
        if self.kind == "number" and column.dtype.kind in "biuf":
            numbers = column.astype(float)
            return numbers.where(np.isfinite(numbers))
        if self.kind == "number" and column.dtype.kind == "m":
            return pd.Series(column.dt.total_seconds(), dtype=float)
        if self.kind == "date" and column.dtype.kind == "M":
            return pd.to_datetime(column, utc=True).dt.tz_localize(None).dt.as_unit("us")
        codes, cells = distinct(column)
        values: Any
        if self.kind == "number":
            values = np.array([*map(self._number, cells), math.nan])
        elif self.kind == "date":
            values = self._dates([*map(tidy, cells), ""])
        else:
            words = [math.nan if tidy(c).casefold() in MISSING else word(c) for c in cells]
            values = np.array([*words, math.nan], dtype=object)
        return pd.Series(values[codes], index=column.index, dtype=values.dtype)

    def _number(self, cell: object) -> float:
        if isinstance(cell, str):
            figures, unit = amount(tidy(cell)) or ("", "")
            value = figure(figures, self.decimal) if unit in ("", self.unit) else math.nan
        else:
            value = figure(str(cell), ".")
        return value if math.isfinite(value) else math.nan

    def _dates(self, texts: list[str]) -> Any:
        cells = pd.Series(texts, dtype=object)
        # Told that the day comes first, pandas would read 2024-01-02 as the first of February.
        year_first = cells.str.match(r"\d{4}")
        dates = np.full(len(cells), np.datetime64("NaT"), dtype="datetime64[us]")
        if self.day_first is None:
            cells = cells.mask(cells.str.match(_EITHER_WAY), "")
        for rows, day_first in ((year_first, False), (~year_first, self.day_first is not False)):
            with warnings.catch_warnings(action="ignore"):
                read = pd.to_datetime(
                    cells[rows], format="mixed", dayfirst=day_first, errors="coerce", utc=True
                )
            dates[rows.to_numpy()] = read.dt.tz_localize(None).to_numpy()
        for at, text in enumerate(texts):
            if is_serial(text):
                seconds = round(float(text.replace(",", ".")) * 86_400)
                dates[at] = np.datetime64("1899-12-30") + np.timedelta64(seconds, "s")
        return dates


def unread(cells: "pd.Series[Any]", values: "pd.Series[Any]") -> "pd.Series[Any]":
    """The texts of the cells that hold something, and yet were read as missing."""
    lost = cells[values.isna()].dropna().astype(object).map(tidy)
    return lost[[text.casefold() not in MISSING for text in lost]]


def as_labels(column: "pd.Series[Any]", labels: list[Any]) -> "pd.Series[Any]":
    """Each cell's label, or None if it is missing. Any other cell raises a ValueError."""
    known = {word(label): label for label in labels} | {tidy(label): label for label in labels}
    codes, cells = distinct(column)
    found = [known.get(tidy(cell), known.get(word(cell))) for cell in cells]
    for cell, label in zip(cells, found, strict=True):
        if label is None and tidy(cell).casefold() not in MISSING:
            raise ValueError(f"{tidy(cell)!r} is none of the model's labels, {labels}")
    return pd.Series(np.array([*found, None], dtype=object)[codes], column.index, dtype=object)


def distinct(column: "pd.Series[Any]") -> tuple[Any, list[Any]]:
    """Each row's place among the column's distinct cells, or -1 if it is empty; and those cells."""
    try:
        codes, cells = pd.factorize(column)
    except TypeError:  # lists or dicts
        codes, cells = pd.factorize(column.map(tidy, na_action="ignore"))
    return codes, list(cells)
