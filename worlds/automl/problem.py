"""Turns a table into a learning problem: typed columns, a target, a hold-out and folds.

Where the table does not show how a column's numbers or dates are written, it is refused.
"""

import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from townsim import UsageError
from townsim.worlds.automl.portable.parsers import (
    MISSING,
    ColumnParser,
    amount,
    distinct,
    figure,
    is_serial,
    tidy,
    unread,
    word,
)
from townsim.worlds.automl.table import Table, find_column

MIN_ROWS = 30
MIN_PER_CLASS = 5
MIN_GROUPS = 8
MAX_CLASSES = 200
PARTS = 5
"""The hold-out is one part in this many, and so is each fold."""
_NUMBERED_CLASSES = 10

Fold = tuple[Any, Any]
"""The positions of the rows to learn from, and of those to predict."""

DECIMALS = {"point": ".", "comma": ","}
DATE_ORDERS = {"day-first": True, "month-first": False}
NA_LABELS = ("class", "missing")
_LIKE_LABELS = frozenset({"na", "nil", "missing", "inf", "-", "--", "---", ".", "\u2013", "\u2014"})
"""The marks for a missing value that also name classes, as NA does North America."""
_ANSWERS = {"yes", "no", "true", "false", "y", "n", "t", "f"}
_WHOLE = re.compile(r"[-+]?(0|[1-9]\d*)([.,]0*)?")
_CODE = re.compile(r"0\d+|\d{16,}")
"""Digits that are no amount, and that a number would not keep."""
_NESTED = (list, tuple, set, dict, np.ndarray)
_MOST = 0.9
"""The share of a column's cells that must be numbers, or dates, for it to be read as such."""
_SAMPLE = 5_000
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)( .*)?")
_DATE = re.compile(
    rf"{_DAY_AND_MONTH.pattern}|([12]\d\d\d|9999)([-/.]\d\d?[-/.]\d\d?([ T].*)?|-(0\d|1[012]))"
    rf"|(\w+,? )?(\d\d?(\.|st|nd|rd|th)?[- ]?{_MONTH}|{_MONTH}( \d\d?\w*)?)[-, ]*\d{{2,4}}( .*)?",
    re.IGNORECASE,
)
_DATE_NAME = re.compile(
    r"(?i:^day$|(^|[\W_])(?<!to[\W_])(date|datum|fecha|dob|timestamp)($|[\W_]))|[a-z](?<!To)Date$"
)


@dataclass(frozen=True)
class Problem:
    """A table that is ready to be learnt from, with its target and the way to split its rows."""

    target: str
    rows: pd.DataFrame
    """Typed, without the target."""
    raw: pd.DataFrame
    y: Any
    """Numbers or, to classify, each row's place in `labels`."""
    labels: Any
    parsers: dict[str, ColumnParser]
    group: str | None
    order: str | None
    places: Any
    """Each row's position in the table that was given, which may have had rows with no target."""
    target_parser: ColumnParser = field(default=ColumnParser("number"))
    goal: str = ""
    meanings: dict[str, str] = field(default_factory=dict)
    """What the user says that each column means. The target may be among them."""

    def briefing(self, columns: Iterable[str]) -> str:
        """What the user has said of the goal, the target and these columns, for a prompt."""
        described = [name for name in (self.target, *columns) if name in self.meanings]
        lines = [f"The user's goal: {self.goal}"] if self.goal else []
        lines += ["What the columns mean:"] if described else []
        for name in described:
            role = " (the target)" if name == self.target else ""
            lines.append(f"- {name!r}{role}: {self.meanings[name]}")
        return "\n".join(lines)

    @property
    def task(self) -> str:
        return "classification" if len(self.labels) else "regression"

    def truth(self, positions: Any) -> Any:
        return self.labels[self.y[positions]] if len(self.labels) else self.y[positions]

    def absent(self, among: Any) -> list[Any]:
        """The classes that none of these rows has."""
        return np.delete(self.labels, self.y[among]).tolist() if len(self.labels) else []

    def groups(self, among: Any) -> Any:
        """A number for each row's group, if there are groups."""
        return distinct(self.raw[self.group].iloc[among].map(word))[0] if self.group else None

    def hold_out(self, seed: int) -> Fold:
        train, test = self.folds(np.arange(len(self.y)), seed, PARTS - bool(self.order))[-1]
        if len(np.unique(self.y[train])) < 2:
            raise UsageError(
                f"outside the hold-out, {self.target!r} has one value. Give more rows."
            )
        return train, test

    def folds(self, among: Any, seed: int, count: int = PARTS) -> list[Fold]:
        """No group is on both sides of a fold. In time, no fold learns from a later moment."""
        y, classify = self.y[among], bool(len(self.labels))
        if self.order:
            moments = self.rows[self.order].to_numpy()[among]
            ordered = np.sort(moments)
            starts = np.unique(ordered[len(among) * np.arange(1, count + 1) // (count + 1)])
            starts = starts[starts > ordered[0]]
            if len(starts) < 2:
                raise UsageError(f"too many rows share one {self.order!r} to split them in time.")
            period = np.searchsorted(starts, moments, side="right")
            return [(among[period < p], among[period == p]) for p in range(1, len(starts) + 1)]
        groups = self.groups(among)
        if groups is not None:
            count = min(count, len(np.unique(groups)))
        if classify and np.bincount(y).max() >= count:
            kind = StratifiedGroupKFold if self.group else StratifiedKFold
        else:
            kind = GroupKFold if self.group else KFold
        splitter = kind(count, shuffle=True, random_state=seed)
        with warnings.catch_warnings(action="ignore"):  # that a rare class misses some folds
            return [(among[a], among[b]) for a, b in splitter.split(among, y, groups) if len(b)]


def make_problem(
    table: Table,
    target: object,
    *,
    task: str | None = None,
    group: str | None = None,
    order: str | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    na_labels: str | None = None,
) -> Problem:
    names = list(table.cells.columns)
    target = find_column(target, names, "the target")
    group = None if group is None else find_column(group, names, "the group column")
    order = None if order is None else find_column(order, names, "the time column")
    if target in (group, order):
        raise UsageError(f"{target!r} is the target, so it cannot also split the rows.")
    for name in (name for name in names if _is_nested(table.cells[name])):
        if name == target:
            raise UsageError(f"the target {name!r} holds lists. Give each row one value.")
        table.notes.append(
            f"{name!r} holds lists or records, which are read as text. For their numbers to "
            "count as numbers, give each a column."
        )
    parsers = infer_parsers(table, target, decimal, dates)
    frame = read_columns(table, parsers)
    if order and parsers[order].kind == "words":
        raise UsageError(f"the time column {order!r} holds neither dates nor numbers.")
    if parsers[target].kind == "date":
        raise UsageError(f"the target {target!r} holds dates. Predict a number or a label.")
    if task != "regression":
        frame[target] = _with_marks(table, frame[target], parsers, na_labels)
    for name in filter(None, (target, order)):
        if (gaps := frame[name].isna()).any():
            table.notes.append(f"Rows with no {name!r} were left out: {gaps.sum():,}.")
            frame = frame[~gaps]
    if len(frame) < MIN_ROWS:
        raise UsageError(
            f"too few rows: {len(frame)} have a value of {target!r}, and {MIN_ROWS} are needed."
        )
    raw = table.cells.loc[frame.index]
    if group and (groups := raw[group].map(word).nunique()) < MIN_GROUPS:
        raise UsageError(f"too few groups: {group!r} has {groups}, and {MIN_GROUPS} are needed.")
    y, labels = _target(frame[target], raw[target], task, table)
    target_parser = parsers.pop(target)
    rows, raw = (part.drop(columns=target).reset_index(drop=True) for part in (frame, raw))
    places = table.cells.index.get_indexer(frame.index)
    return Problem(target, rows, raw, y, labels, parsers, group, order, places, target_parser)


def _is_nested(column: "pd.Series[Any]") -> bool:
    cells = column.dropna().head(100) if column.dtype.kind == "O" else ()
    return any(isinstance(cell, _NESTED) for cell in cells)


def _with_marks(
    table: Table, values: "pd.Series[Any]", parsers: dict[str, ColumnParser], choice: str | None
) -> "pd.Series[Any]":
    """The target's values, with those marks for a missing value that are classes here."""
    name = str(values.name)
    cells = table.cells[name]
    texts = cells[values.isna() & cells.notna()].astype(object).map(tidy)
    keys = texts.map(str.casefold)
    counts = keys[keys.isin(MISSING - {""})].value_counts()
    if counts.empty or choice == "missing":
        return values
    labels, in_words = set(values.dropna()), parsers[name].kind == "words"
    classes: list[Any] = []
    for mark, count in counts.items():
        written = texts[keys == mark].iloc[0]
        is_common = count >= max(MIN_PER_CLASS, len(values) / 50)
        if (
            choice == "class"
            or (len(labels) + len(classes) < 2 and count >= MIN_PER_CLASS)
            or (in_words and mark == "none")  # as beside Mild and Severe
            or (in_words and "+" in labels and not str(mark).strip("-\u2013\u2014"))
        ):
            classes.append(mark)
            table.notes.append(
                f"In {name!r}, {written!r} is taken for a class. If it marks a missing value, "
                "use --na-labels missing."
            )
        elif in_words and is_common and _may_be_class(str(mark), labels, table, parsers):
            raise UsageError(
                f"{table.place} {keys.index[keys == mark][0]}: {written!r}, which {count:,} rows "
                f"have for {name!r}, can be a class or a missing value. Say which, with "
                "--na-labels class or --na-labels missing."
            )
        elif in_words or len(labels) <= _NUMBERED_CLASSES:
            table.notes.append(
                f"In {name!r}, {written!r} is taken for a missing value. If it is a class, use "
                "--na-labels class."
            )
    if not classes:
        return values
    words = values.astype(object).map(str, na_action="ignore").astype(object)
    return words.fillna(keys[keys.isin(classes)])


def _may_be_class(
    mark: str, labels: set[Any], table: Table, parsers: dict[str, ColumnParser]
) -> bool:
    """Not beside yes and no, nor if the table uses this mark for gaps among numbers or dates."""
    if mark not in _LIKE_LABELS or {str(label).casefold() for label in labels} <= _ANSWERS:
        return False
    others = (table.cells[name] for name, parser in parsers.items() if parser.kind != "words")
    cells = (cell for column in others if column.dtype.kind == "O" for cell in distinct(column)[1])
    return not any(isinstance(cell, str) and cell.strip().casefold() == mark for cell in cells)


def _target(
    values: "pd.Series[Any]", raw: "pd.Series[Any]", task: str | None, table: Table
) -> tuple[Any, Any]:
    name, kinds, notes = values.name, values.nunique(), table.notes
    texts = (
        [tidy(c) for c in distinct(raw)[1] if isinstance(c, str)] if raw.dtype.kind == "O" else []
    )
    most = min(MAX_CLASSES, len(values) / MIN_PER_CLASS)
    if task != "regression" and len(texts) <= most and any(map(_CODE.fullmatch, texts)):
        written = raw.astype(object).map(tidy)
        values = written.where(written.str.fullmatch(_CODE), values.map(str))
        if task is None and kinds > 2:
            notes.append(f"{name!r} is taken for codes of classes. If not, use --task regression.")
        kinds = values.nunique()
    if kinds < 2:
        raise UsageError(
            f"the target {name!r} has a single class or value, {tidy(raw.iloc[0])!r:.40}, "
            "so there is nothing to learn."
        )
    numeric = values.dtype.kind == "f"
    whole = numeric and bool((values % 1 == 0).all() and values.abs().max() < 2**53)
    if task is None:
        coded = whole and kinds <= min(_NUMBERED_CLASSES, len(values) / MIN_PER_CLASS)
        coded = coded or isinstance(raw.dtype, pd.CategoricalDtype)
        task = "regression" if numeric and kinds > 2 and not coded else "classification"
        if coded and numeric and kinds > 2:
            notes.append(f"{name!r} is taken for {kinds} classes. If not, use --task regression.")
    if task == "regression":
        if not numeric:
            raise UsageError(f"regression needs numbers, and the target {name!r} holds words.")
        return values.to_numpy(), np.array([])
    if kinds > min(MAX_CLASSES, len(values) / 2):
        raise UsageError(
            f"the target {name!r} has {kinds:,} different values in {len(values):,} rows, which "
            "is too many classes. If they are amounts, write them as numbers in one unit."
        )
    counts = values.value_counts()
    if counts.iloc[1] < MIN_PER_CLASS:
        raise UsageError(
            f"too few rows: two classes of {name!r} need {MIN_PER_CLASS} each, and the second "
            f"largest, {counts.index[1]!r:.40}, has {counts.iloc[1]}."
        )
    # In a CSV file all is text, so only its spelling can show that a label is no number.
    if whole and (not texts or (table.separator and all(map(_WHOLE.fullmatch, texts)))):
        spelt = values.to_numpy(int)
    elif set(counts.index) == {"true", "false"} and not isinstance(raw.dtype, pd.StringDtype):
        spelt = (values == "true").to_numpy()
    else:
        # scikit-learn takes no fractions for labels, so those stay as they were written.
        usual = {key: Counter(map(tidy, c)).most_common(1)[0][0] for key, c in raw.groupby(values)}
        spelt = values.map(usual).to_numpy(object)
    labels, y = np.unique(spelt, return_inverse=True)
    return y, labels


def infer_parsers(
    table: Table, target: str, decimal: str | None, dates: str | None
) -> dict[str, ColumnParser]:
    """A column that leaves its decimal mark or its order of dates open follows the others."""
    parsers: dict[str, ColumnParser] = {}
    numbers: dict[str, tuple[str, list[str]]] = {}
    days: dict[str, list[str]] = {}
    for name in table.cells:
        name, column = str(name), table.cells[name]
        parsers[name] = ColumnParser("number")
        if column.dtype.kind == "M":
            days[name] = []
        named = name != target and bool(_DATE_NAME.search(name))
        if column.dtype.kind in "mM" or (column.dtype.kind in "iuf" and not named):
            continue
        cells = _counted(column)
        enough = max(1, _MOST * cells.total())
        dated = {c: n for c, n in cells.items() if isinstance(c, date) or _is_date(c)}
        # Only its neighbours or the column's name can tell a day's number from an amount.
        serials = [cell for cell in cells if is_serial(cell)] if dated or named else []
        days_in = sum(dated.values()) + sum(cells[cell] for cell in serials)
        if days_in >= enough and (dated or days_in == cells.total()):
            if serials:
                table.notes.append(
                    f"In {name!r}, numbers such as {serials[0]} are read as a spreadsheet's dates."
                )
            days[name] = [cell for cell in dated if isinstance(cell, str)]
        elif column.dtype.kind in "iuf":
            continue
        elif found := _as_numbers(cells, enough):
            numbers[name] = found
        else:
            parsers[name] = ColumnParser("words")
    return (
        parsers
        | _number_parsers(table, numbers, decimal, {})
        | _date_parsers(table, days, dates, {})
    )


def adapted_parsers(
    table: Table, known: dict[str, ColumnParser], decimal: str | None, dates: str | None
) -> dict[str, ColumnParser]:
    """A model's parsers, with the decimal mark and the order of dates that these new rows show."""
    numbers: dict[str, tuple[str, list[str]]] = {}
    days: dict[str, list[str]] = {}
    for name, parser in known.items():
        if parser.kind == "words" or table.cells[name].dtype.kind != "O":
            continue
        texts = [cell for cell in _counted(table.cells[name]) if isinstance(cell, str)]
        if parser.kind == "date":
            days[name] = texts
            continue
        amounts = list(filter(None, map(amount, texts)))
        # A spreadsheet may show a currency's sign. Any other unit could change the scale.
        signs = {unit for _, unit in amounts if unit}
        sign = signs.pop() if len(signs) == 1 and signs <= set("$€£¥₹") else ""
        numbers[name] = parser.unit or sign, [figures for figures, _ in amounts]
    return (
        known
        | _number_parsers(table, numbers, decimal, known)
        | _date_parsers(table, days, dates, known)
    )


def _number_parsers(
    table: Table,
    numbers: dict[str, tuple[str, list[str]]],
    decimal: str | None,
    known: dict[str, ColumnParser],
) -> dict[str, ColumnParser]:
    """From each column's unit and figures. `known` are a trained model's parsers."""
    parsers = {}
    marks = {name: set(_marks(figures)) for name, (_, figures) in numbers.items()}
    usual_marks = set().union(*marks.values())
    for name, (unit, figures) in numbers.items():
        own = {DECIMALS[decimal]} if decimal else marks[name] or usual_marks
        had_comma = name in known and known[name].decimal == ","
        if not own and table.separator == (";" if had_comma else ","):
            own = {"," if had_comma else "."}
        # Beside semicolons or commas in numbers, 1.234 is as often a thousand as it is one.
        grouping = had_comma or table.separator == ";"
        doubtful = [f for f in figures if "," in f or ("." in f and grouping)]
        if len(own) != 1 and doubtful:
            raise UsageError(
                f"{_where(table, name, doubtful[0])}: {doubtful[0]!r} can be read in two ways. "
                "Say which mark is the decimal one, with --decimal comma or --decimal point."
            )
        parsers[name] = ColumnParser("number", "," if own == {","} else ".", unit)
    return parsers


def _date_parsers(
    table: Table, days: dict[str, list[str]], dates: str | None, known: dict[str, ColumnParser]
) -> dict[str, ColumnParser]:
    parsers = {}
    orders = {name: set(_orders(texts)) for name, texts in days.items()}
    for name, texts in days.items():
        order = {DATE_ORDERS[dates]} if dates else orders[name] or set().union(*orders.values())
        parts = filter(None, map(_DAY_AND_MONTH.fullmatch, texts))
        doubtful = [
            p[0] for p in parts if int(p[1]) != int(p[3]) and max(int(p[1]), int(p[3])) < 13
        ]
        if doubtful and not order and name in known and (had := known[name].day_first) is not None:
            order = {had}
            table.notes.append(
                f"In {name!r}, dates such as {doubtful[0]!r} are read with the "
                f"{'day' if had else 'month'} first, as in training. If that is wrong, use --dates."
            )
        if len(order) != 1 and doubtful:
            raise UsageError(
                f"{_where(table, name, doubtful[0])}: the date {doubtful[0]!r} can be read in two "
                "ways. Say which, with --dates day-first or --dates month-first."
            )
        parsers[name] = ColumnParser("date", day_first=min(order) if len(order) == 1 else None)
    return parsers


def read_columns(table: Table, parsers: dict[str, ColumnParser]) -> pd.DataFrame:
    """The typed table. Cells that do not fit their column are noted."""
    frame = pd.DataFrame(
        {name: read(table.cells[name]) for name, read in parsers.items()}, table.cells.index
    )
    for name, parser in parsers.items():
        if len(odd := unread(table.cells[name], frame[name])):
            table.notes.append(
                f"Cells of {name!r} that are no {parser.kind} count as missing: {len(odd):,}, "
                f"such as {odd.iloc[0]!r:.40} in {table.place} {odd.index[0]}."
            )
    return frame


def _counted(column: "pd.Series[Any]") -> Counter[Any]:
    """How often each cell occurs that is not missing, in a sample from all over the column."""
    filled = column.dropna()
    filled = filled[[not isinstance(cell, str) or cell != "" for cell in filled]]
    codes, cells = distinct(filled.iloc[:: 1 + len(filled) // _SAMPLE])
    counts: Counter[Any] = Counter()
    for cell, count in zip(cells, np.bincount(codes), strict=True):
        if tidy(cell).casefold() not in MISSING:
            counts[tidy(cell) if isinstance(cell, str) else cell] += int(count)
    return counts


def _is_date(cell: object) -> bool:
    return len(text := str(cell)) < 60 and bool(_DATE.fullmatch(text))


def _as_numbers(cells: Counter[Any], enough: float) -> tuple[str, list[str]] | None:
    """The unit, and the figures that are written as text, if this is a column of numbers."""
    units: Counter[str] = Counter()
    written = []
    for cell, count in cells.items():
        figures, unit = amount(str(cell)) or ("", "")
        if any(math.isfinite(figure(figures, mark)) for mark in ".,"):
            units[unit] += count
            written += [figures] if isinstance(cell, str) else []
    unit = max(units.keys() - {""}, key=lambda each: (units[each], each), default="")
    fitting = units[""] + (units[unit] if unit else 0)
    if fitting < enough:
        return None
    # In 0, 1, 2, "3+" or in 1, 2, "other", the odd one is a category like the rest.
    return None if fitting < cells.total() and len(cells) <= 10 else (unit, written)


def _marks(figures: list[str]) -> Iterator[str]:
    """The decimal marks that these figures prove."""
    for text in figures:
        point, comma = figure(text, "."), figure(text, ",")
        if "," in text and math.isnan(point) != math.isnan(comma):
            yield "," if math.isnan(point) else "."
        elif "." in text and point == comma:  # it cannot be a mark between thousands
            yield "."
        elif math.isnan(point) and not math.isnan(comma):
            yield ","


def _orders(texts: list[str]) -> Iterator[bool]:
    """Whether the day comes first, for each date that shows it."""
    for found in filter(None, map(_DAY_AND_MONTH.fullmatch, texts)):
        if int(found[1]) > 12 or int(found[3]) > 12 or found[2] == ".":
            yield int(found[3]) <= 12


def _where(table: Table, name: str, text: str) -> str:
    cells = table.cells[name].items()
    number = next(number for number, cell in cells if text.lstrip("+-") in tidy(cell))
    return f"{table.place} {number}, column {name!r}"
