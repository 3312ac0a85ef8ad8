"""Short texts that show what a stage made, which a page can print without loading a pickle."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from townsim.kernel.describe.names import is_a
from townsim.state.codec.encoding import valid_text

MAX_PREVIEW = 600
"""The most characters in a preview."""
_ROWS, _COLUMNS, _CELL = 4, 6, 18


class _Short(reprlib.Repr):
    """A `repr` that reads only the first parts of containers, dataclasses and tables."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxdict, self.maxstring, self.maxother = 3, 6, 80, 160

    def repr_float(self, value: float, level: int) -> str:
        return repr(float(f"{value:.6g}"))

    def repr_instance(self, value: Any, level: int) -> str:
        name = type(value).__name__
        if _is_table(value):
            return f"<{name}, {_size(value)}>"
        if dataclasses.is_dataclass(type(value)) and level > 0:
            shown = (field.name for field in dataclasses.fields(value) if field.repr)
            parts = (f"{x}={self.repr1(getattr(value, x), level - 1)}" for x in shown)
            return f"{name}({', '.join(parts)})"
        return " ".join(super().repr_instance(value, level).split())


def _is_table(value: Any) -> bool:
    return is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series")


def _size(table: Any) -> str:
    counts = zip(table.shape, ("row", "column"), strict=False)
    return ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in counts)


def _preview(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not _is_table(value):
        return _Short().repr(value)
    head = value.head(_ROWS) if value.ndim == 2 else value.head(_ROWS).to_frame(value.name or "")
    rows = "" if head.empty else head.to_string(max_cols=_COLUMNS, max_colwidth=_CELL)
    return f"{_size(value)}\n{rows}".strip()


def previews_of(values: Mapping[str, Any]) -> dict[str, str]:
    previews = {}
    for name, value in values.items():
        try:
            text = _preview(value)
        except Exception:  # a preview is not worth a stage
            text = f"<{type(value).__name__}>"
        previews[name] = valid_text(text[: MAX_PREVIEW - 1] + "…" if text[MAX_PREVIEW:] else text)
    return previews
