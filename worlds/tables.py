"""Reads tables as people save them: the encoding, the delimiter, the header and rows of totals."""

import csv
import io
import logging
import os
import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from townsim import UsageError

MAX_BYTES = 20_000_000
TOP_ROWS = 200
"""How many rows are looked at to find the delimiter and the header."""
MAX_TITLE_ROWS = 20

_CODE_PAGES = ("cp874", *(f"cp{number}" for number in range(1250, 1258)))
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp932", "gb18030", "cp949", "cp950", "mac_roman", *_CODE_PAGES),
)
_DELIMITERS = ",;\t|"
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt|average|mean", re.IGNORECASE)
_UNSEEN = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\ufeff]")
_NO_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "-")
_TWO_WAYS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,.'’ ])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d*)?")

Entry = tuple[str, Any]
"""Where a record was found, and the record as it was written."""
Row = tuple[int, list[Any]]
"""The number of the line on which a row starts, and the row's cells."""
HeaderScore = Callable[[list[Any]], int]
"""A function that counts the headings that the caller expects among a row's cells."""

log = logging.getLogger("townsim.tables")


def read_table(
    path: str | os.PathLike[str], row: Any = dict, *, encoding: str | None = None
) -> list[Any]:
    """The rows of a CSV or TOML file, each as a dict under the file's own headings.

    A CSV file's values stay text, unless `row` is a dataclass, a named tuple, a TypedDict or a
    pydantic model. Each row is then made one, from the columns that have its fields' names.
    """
    file, is_typed = Path(path), (get_origin(row) or row) not in (dict, Mapping, Any)
    hints = get_type_hints(row) if is_typed else {}
    names = {_plain(name): name for name in hints or ["name"]}

    def score(cells: list[str]) -> int:
        return len(names.keys() & map(_plain, cells))

    no_header = f"no row has any of the headings {', '.join(hints)}." if is_typed else ""
    try:
        entries = list(read_entries(file, encoding, score, no_header))
        if not entries:
            raise UsageError("it has no rows below its headings.")
        rows = []
        for where, entry in entries:
            if not isinstance(entry, dict):
                raise UsageError(f"{where}: a row is a table, not {type(entry).__name__}.")
            rows.append({tidy(k): tidy(v) if type(v) is str else v for k, v in entry.items()})
        if not is_typed:
            return rows
        if unused := {key for each in rows for key in each if _plain(key) not in names}:
            log.warning("%s has columns that are not used: %s.", file, ", ".join(sorted(unused)))
        given = [{names[_plain(k)]: v for k, v in x.items() if k not in unused} for x in rows]
        return _typed(given, [where for where, _ in entries], row, hints)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None


def _plain(heading: str) -> str:
    return re.sub(r"[\s_-]+", " ", tidy(heading).casefold())


def _typed(
    rows: list[dict[str, Any]], places: list[str], kind: Any, hints: dict[str, Any]
) -> list[Any]:
    from pydantic import TypeAdapter, ValidationError

    for name, hint in hints.items():
        if types := {int, float} & {hint, *get_args(hint)}:
            cells = [
                (at, x) for at, x in zip(places, rows, strict=True) if type(x.get(name)) is str
            ]
            decimal = _decimal_mark([x[name] for _, x in cells]) or (
                "" if float in types else "none"
            )
            for where, each in cells:
                each[name] = _figures(each[name], decimal, f"{where}: {name}")
    adapter, made = TypeAdapter(kind), []
    for where, each in zip(places, rows, strict=True):
        filled = {k: v for k, v in each.items() if v != "" or hints[k] is str}
        empty = {k: None for k in each.keys() - filled.keys() if type(None) in get_args(hints[k])}
        try:
            made.append(adapter.validate_python(filled | empty))
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else "the row"
            if first["type"].startswith("missing"):
                raise UsageError(f"{where}: {name} is missing.") from None
            said = f"{name} cannot be {first['input']!r:.40}. {first['msg']}"
            raise UsageError(f"{where}: {said}.") from None
    return made


def _decimal_mark(texts: list[str]) -> str:
    """The decimal mark of a column, if one of its numbers shows it."""
    for text in texts:
        if not _TWO_WAYS.fullmatch(text) and (found := re.search(r"([.,])\d+$", text)):
            return found[1] if text.count(found[1]) == 1 else ",."[found[1] == ","]
    return ""


def _figures(text: str, decimal: str, what: str) -> str:
    """A number as Python writes it. `decimal` is "none" for whole numbers, and "" if unknown."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    if text.casefold() in _NO_NUMBER:
        return ""
    if _TWO_WAYS.fullmatch(text):
        # A point before three digits is what most programs write for a fraction.
        if (not decimal and "," in text) or (decimal == "none" and "." in text):
            raise UsageError(
                f"{what} {text!r} can be read in two ways. Write it with no mark for thousands, "
                "and with a point for decimals."
            )
        if (decimal or ".") in text:
            return text.replace(",", ".")
    if grouped := _GROUPED.fullmatch(text):
        text = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    return text.replace(",", ".")


def read_entries(
    file: Path, encoding: str | None, score: HeaderScore, no_header: str = ""
) -> Iterator[Entry]:
    """The records of a CSV or TOML file. With `no_header`, a header must have a score."""
    text = re.sub(r"\A\s*?```\w*|```\s*\Z", "", read_text(file, encoding))  # as pasted from a chat
    return _toml(text, score) if file.suffix.lower() == ".toml" else _csv(text, score, no_header)


def tidy(text: str) -> str:
    """Without padding, control codes, or characters that cannot be seen."""
    return unicodedata.normalize("NFC", _UNSEEN.sub("", text)).replace("\xa0", " ").strip()


def _csv(text: str, score: HeaderScore, no_header: str) -> Iterator[Entry]:
    if not text.strip():
        return
    delimiter, rows = split_csv(text, score, top=MAX_TITLE_ROWS, sparse=True)
    top = list(islice(rows, MAX_TITLE_ROWS))
    is_known = any(score(cells) for _, cells in top)
    if not is_known and no_header:
        raise UsageError(f"line 1: {no_header}")
    if not is_known:
        delimiter, rows = split_csv(text, score)
        top = list(islice(rows, TOP_ROWS))
    if not top:
        return
    (_, headings), *below = top[find_header(top, score, sparse=is_known) :]
    for line, cells in chain(below, rows):
        tidied = list(map(tidy, cells))
        if cells == headings or not any(tidied) or is_totals_row(tidied):
            continue
        if any(tidied[len(headings) :]):
            raise UsageError(
                f"line {line}: there are more values than headings. Put quotes around text that "
                f"contains {delimiter!r}."
            )
        entry: dict[str, str] = {}
        for number, (heading, cell) in enumerate(zip_longest(headings, cells, fillvalue=""), 1):
            if heading.strip() or cell.strip():
                unusable = not heading.strip() or heading in entry
                entry[f"{heading} column {number}" if unusable else heading] = cell
        yield f"line {line}", entry


def _toml(text: str, score: HeaderScore) -> Iterator[Entry]:
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise UsageError(f"this is not valid TOML: {error}.") from None
    except RecursionError:
        raise UsageError("its values are nested too deeply.") from None
    lines: dict[str, list[int]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[\[?([^\]]+)\]", line):
            lines.setdefault(re.sub(r"""[\s"']""", "", header[1]), []).append(number)

    def where(table: str, index: int = 0) -> str:
        numbers = lines.get(re.sub(r"""[\s"']""", "", table), [])
        return f"line {numbers[index]}" if index < len(numbers) else f"{table}, entry {index + 1}"

    def named(table: dict[str, Any], name: str) -> dict[str, Any]:
        has_name = score([*table, "name"]) == score(list(table)) > 0
        return table if has_name else {"name": name, **table}

    for key, value in document.items():
        if isinstance(value, list):  # [[residents]]
            for index, entry in enumerate(value):
                yield where(key, index), {"name": entry} if isinstance(entry, str) else entry
        elif isinstance(value, dict):
            if value and all(isinstance(entry, dict) for entry in value.values()):
                for name, entry in value.items():  # [residents.Ada]
                    yield where(f"{key}.{name}"), named(entry, name)
            else:  # [Ada]
                yield where(key), named(value, key)


def read_text(
    file: Path, encoding: str | None = None, limit: int = MAX_BYTES, formats: str = "CSV or TOML"
) -> str:
    """The file's text, with `\\n` for line ends. Without an `encoding`, one is guessed.

    `limit` is in bytes. `formats` names, for error messages, what the file should be saved as.
    """
    try:
        with file.open("rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise UsageError(f"it cannot be read: {error.strerror}.") from None
    if len(data) > limit:
        raise UsageError(f"it is larger than {limit // 10**6} MB. Give it fewer rows.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"it is a workbook or an archive. Save it as {formats} in UTF-8.")
    if encoding is None:
        encoding = _guess_encoding(data)
        if not encoding.lower().startswith(("ascii", "utf")):
            advice = "If its letters look wrong, name its encoding, as in --encoding cp1250"
            log.warning("%s is not UTF-8, and was read as %s. %s.", file, encoding, advice)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UsageError(
            f"line {line}: this is not {encoding} text. Save it as {formats} in UTF-8, or name "
            "its encoding with --encoding."
        ) from None
    except (LookupError, TypeError, ValueError):
        raise UsageError(f"{encoding!r:.60} is not an encoding, such as utf-8 or cp1252.") from None
    return re.sub(r"\r+\n|\r", "\n", text).removeprefix("\ufeff").rstrip("\x1a")


def _guess_encoding(data: bytes) -> str:
    import chardet
    import chardetng_py  # type: ignore[import-untyped]

    guess = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]
    # chardet takes many Western tables for Central European ones. Firefox's detector seldom does,
    # but it knows neither UTF-16 nor Mac Roman, so it only chooses among the code pages.
    if guess not in _CODE_PAGES and not str(guess).startswith(("big5", "gb", "cp9")):
        return guess or "utf-8"
    second: str = chardetng_py.detect(data)
    # An ü and the letter after it also make a Chinese character.
    return second if guess in _CODE_PAGES or second == "windows-1252" else str(guess)


def is_filled(cell: object) -> bool:
    return cell is not None and bool(str(cell).strip())


def split_csv(
    text: str, score: HeaderScore, *, top: int = TOP_ROWS, sparse: bool = False
) -> tuple[str, Iterator[Row]]:
    """The text's delimiter, and its rows that are not blank.

    The delimiter is the one that reveals the expected headings in the first `top` rows and splits
    those rows evenly, unless a line such as `sep=;` names it. `sparse` is as for `find_header`.
    """

    def fit(delimiter: str) -> tuple[int, bool, int]:
        rows = list(islice(_rows(text[:2_000_000], delimiter, strict=False), top))
        if not rows:
            return 0, False, 0
        _, header = rows[find_header(rows, score, sparse=sparse)]
        even = sum(len(cells) == len(header) > 1 for _, cells in rows)
        return score(header), 2 * even > len(rows), even

    if named := re.match(r'"?sep=(.)"?\n', text):
        delimiter, text = named[1], text[named.end() - 1 :]
    else:
        delimiter = max(_DELIMITERS, key=fit)
    # Strict, because an unclosed quote would otherwise swallow the rows below it.
    return delimiter, _rows(text, delimiter, strict=True)


def _rows(text: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UsageError(
                f"line {line}: a quotation mark is not closed, or a cell is too long ({error}). "
                "Check the quotes in this row."
            ) from None


def find_header(rows: Sequence[Row], score: HeaderScore, *, sparse: bool = False) -> int:
    """The header's index: the row with the most expected headings, or else the first full row.

    A row that has far fewer values than the data counts as a title, unless `sparse` allows it.
    """
    counts = [sum(map(is_filled, cells)) for _, cells in rows]
    usual = Counter(counts).most_common(1)[0][0]
    least = 0 if sparse else min(usual, max(2, 0.7 * usual))
    scores = {at: score(rows[at][1]) for at, count in enumerate(counts) if count >= least}
    return max(scores, key=lambda at: (scores[at], counts[at] if scores[at] else 0))


def is_totals_row(cells: Sequence[str]) -> bool:
    """Whether the row is "Total" followed by figures, which is no record wherever it stands."""
    label, *figures = [cell for cell in cells if cell] or [""]
    is_total = label.casefold().rstrip(":") in ("total", "totals")
    return is_total and bool(figures) and not any(map(str.isalpha, "".join(figures)))


def is_summary_label(text: str) -> bool:
    """Whether this word, such as "Mean", marks a last row as a summary of the rows above it."""
    return bool(_SUMMARY.fullmatch(text))
