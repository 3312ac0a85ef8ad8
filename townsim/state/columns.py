"""`Columns`: what a DataFrame must hold, as part of its type. Run files name it by this path."""

import datetime
from collections.abc import Mapping
from typing import Any

from townsim.errors import UsageError

_KINDS: dict[Any, tuple[str, ...]] = {
    object: (),
    bool: ("boolean",),
    int: ("integer",),
    float: ("floating", "integer", "mixed-integer-float", "decimal"),
    str: ("string",),
    datetime.datetime: ("datetime64", "datetime"),
    datetime.timedelta: ("timedelta64", "timedelta"),
}
"""What pandas may infer of a column that fits each type."""


class Columns:
    """The columns that a DataFrame must have.

    Write `Annotated[pd.DataFrame, Columns("id", price=float)]`. Other columns are allowed.

    A name alone asks only that the column be there. A mapping serves names that hold spaces. A type
    is bool, int, float (any number), str, datetime, timedelta, or a dtype's name.
    """

    def __init__(self, *names: str | Mapping[str, type | str], **typed: type | str) -> None:
        self.wanted: dict[str, Any] = {}
        for part in (*names, typed):
            if not isinstance(part, str | Mapping):
                raise UsageError(f"Columns takes names and mappings, not {part!r:.60}.")
            self.wanted.update({part: object} if isinstance(part, str) else part)
        for name, kind in self.wanted.items():
            if not isinstance(kind, str) and not (isinstance(kind, type) and kind in _KINDS):
                raise UsageError(
                    f"the column {name!r} cannot be a {kind!r:.40}. Use bool, int, float, str, "
                    "datetime, timedelta or a dtype's name."
                )

    def _check(self, frame: Any) -> Any:
        present = list(getattr(frame, "columns", ()))
        if missing := [name for name in self.wanted if name not in present]:
            raise ValueError(
                f"it has no column {', '.join(map(repr, missing))}; it has {present!r:.200}"
            )
        for name, kind in self.wanted.items():
            if present.count(name) > 1:
                raise ValueError(f"it has {present.count(name)} columns named {name!r}")
            if not _fits(frame[name], kind):
                raise ValueError(f"its column {name!r} is {frame[name].dtype}, not {_text(kind)}")
        return frame

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __repr__(self) -> str:
        parts = (
            repr(name) + ("" if kind is object else f": {_text(kind)}")
            for name, kind in self.wanted.items()
        )
        return f"Columns({', '.join(parts)})"


def _text(kind: Any) -> str:
    return str(getattr(kind, "__name__", kind))


def _fits(column: Any, kind: Any) -> bool:
    from pandas.api.types import infer_dtype

    if isinstance(kind, str):
        return bool(str(column.dtype) == kind)
    values = column.cat.categories if str(column.dtype) == "category" else column
    return kind is object or infer_dtype(values) in (*_KINDS[kind], "empty")
