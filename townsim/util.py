"""Small helpers that several layers share: argument checks, suggestions, tables and files."""

import csv
import inspect
import io
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_origin

from townsim.errors import UsageError

PathLike = str | os.PathLike[str]
_UNWRAPPED = 100_000
"""A console width at which no table wraps."""


def own_annotations(owner: Callable[..., Any], *, as_text: bool = False) -> dict[str, Any]:
    """The annotations of a function, or of a class's own body. Python 3.14 computes them late.

    A name that is not yet defined is then a `ForwardRef`. That cannot be pickled, so `as_text`
    gives the annotations of such an owner as text instead.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        try:
            return get_annotations(owner)
        except NameError:
            return get_annotations(owner, format=Format.STRING if as_text else Format.FORWARDREF)
    return inspect.get_annotations(owner)


def return_hint(getter: object) -> Any:
    hints = own_annotations(getter, as_text=True) if callable(getter) else {}
    return hints.get("return", "object")


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Its annotations are text if one has a name that is not defined, as Python 3.14 allows."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        with suppress(NameError):
            return inspect.signature(function)
        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}.")


def check_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"{value!r} is not {what}. Choose from: {', '.join(choices)}.")


def is_type(kind: Any) -> bool:
    """Whether it is a class or an annotation. Pydantic accepts any value for what is neither."""
    from_typing = type(kind).__module__ in ("typing", "typing_extensions", "types")
    return bool(isinstance(kind, type) or from_typing or get_origin(kind))


def close_matches(wrong: str, known: Iterable[str], n: int = 1, cutoff: float = 0.6) -> list[str]:
    """The known names that are most like a wrong one, best first."""
    from difflib import get_close_matches  # only errors need it, so a kernel starts without it

    return get_close_matches(wrong, list(known), n, cutoff)


def did_you_mean(wrong: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A suggestion with a space before it, or empty text if no known name is close."""
    near = close_matches(wrong, known, cutoff=cutoff)
    return f" Did you mean {near[0]}?" if near else ""


def write_atomically(path: Path, content: bytes, draft: Path | None = None) -> None:
    """Write so that a reader, or a crash, meets the old file or the new one. Raises OSError.

    A file that is replaced keeps its permissions. A sole writer can name the `draft`, so that the
    next write takes away one that a crash has left.
    """
    draft = draft or path.with_name(f".townsim-{os.urandom(6).hex()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as stream:
            with suppress(OSError):  # no old file, or a file system without permissions
                draft.chmod(path.stat().st_mode & 0o777)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_target(path: Path, *, overwrite: bool) -> None:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder. Name a file.")
    if os.path.lexists(path) and not overwrite:
        raise UsageError(f"{path} exists. Name another file, or allow it to be overwritten.")


def write_file(given: PathLike, content: bytes, *, overwrite: bool) -> Path:
    """Write an export that the user asked for, whole or not at all."""
    path = Path(given).expanduser()
    check_target(path, overwrite=overwrite)
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # a pipe or a device must not be replaced
        else:
            write_atomically(path.resolve(), content)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
    return path


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def money(amount: float | None) -> str:
    """An amount in the currency of the prices, with no sign for that currency."""
    if amount is None:
        return "unknown"
    if not 0 < amount < 0.1:
        return f"{amount:,.2f}"
    return f"{amount:.{1 - math.floor(math.log10(amount))}f}"


def aligned(rows: Sequence[Sequence[str]], names: int) -> str:
    """A table whose first `names` columns are text, and whose others are numbers."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for at in range(len(rows[0])):
        table.add_column(justify="left" if at < names else "right")
    for row in rows:
        table.add_row(*map(Text, row))  # as Text, so that a model's name is never read as markup
    lines = Console(width=_UNWRAPPED).render_lines(table, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


def csv_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    """A CSV file in which text stays text when a spreadsheet opens it."""
    text = io.StringIO()
    table = csv.writer(text)
    table.writerow(map(_inert, header))
    table.writerows(map(_inert, row) for row in rows)
    return text.getvalue().encode()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
