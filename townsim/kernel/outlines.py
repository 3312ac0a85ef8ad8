"""An object's type in one line: more than its class, and none of its data."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable
from typing import Any

MAX_COLUMNS = 20
_SAMPLE = 50
_MAX_DEPTH = 2
_SEQUENCES = (list, tuple, set, frozenset, deque)


def is_a(value: Any, module: str, name: str) -> bool:
    """Without importing a library that nobody has used."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _dtype(dtype: Any) -> str:
    text = str(dtype)
    return text if len(text) <= 40 and text.isprintable() else str(dtype.name)[:40]


def columns_of(frame: Any, most: int) -> list[str]:
    pairs = zip(frame.columns[:most].tolist(), frame.dtypes.iloc[:most], strict=True)
    shown = [f"{_label(name)}: {_dtype(dtype)}" for name, dtype in pairs]
    more = frame.shape[1] - most
    return [*shown, f"and {more} more"] if more > 0 else shown


def _label(name: Any) -> str:
    text = repr(name)
    return text if len(text) <= 60 else text[:59] + "…"


def layout_of(value: Any, columns: int = MAX_COLUMNS) -> str:
    """The shape and types of a table or an array. Empty for anything else."""
    if is_a(value, "pandas", "DataFrame"):
        levels = ", ".join(_label(name) for name in value.index.names[:5] if name is not None)
        parts = [
            f"shape {value.shape}",
            levels and f"index {levels}",
            columns and value.shape[1] and f"columns {{{', '.join(columns_of(value, columns))}}}",
        ]
        return ", ".join(str(part) for part in parts if part)
    kinds = [("numpy", "ndarray"), ("pandas", "Series"), ("pandas", "Index")]
    kinds += [("scipy.sparse", "sparray"), ("scipy.sparse", "spmatrix")]
    if any(is_a(value, *kind) for kind in kinds):
        # The width of numpy's text is that of the longest value, which is data.
        text = getattr(value.dtype, "char", "") == "U"
        return f"shape {value.shape}, dtype {'str' if text else _dtype(value.dtype)}"
    return ""


def type_of(value: Any, depth: int = 0) -> str:
    """With the types of a container's first items. Its length would change from step to step."""
    kind = value.__class__
    name: str = "None" if value is None else kind.__name__
    if depth == _MAX_DEPTH or kind.__module__ not in ("builtins", "collections"):
        return name
    if issubclass(kind, dict) and value:
        return f"{name}[{_union(value, depth)}, {_union(value.values(), depth)}]"
    if issubclass(kind, _SEQUENCES) and value:
        return f"{name}[{_union(value, depth)}{', ...' if kind is tuple else ''}]"
    return name


def _union(items: Iterable[Any], depth: int) -> str:
    names = {type_of(item, depth + 1) for item in itertools.islice(items, _SAMPLE)}
    # An empty list among lists of numbers says nothing more.
    names -= {name.partition("[")[0] for name in names if "[" in name}
    ordered = sorted(names, key=lambda name: (name == "None", name))
    return " | ".join(ordered) if len(names) <= 3 else "object"
