"""Records the objects whose content is one block: arrays, DataFrames, buffers and generators."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable
from typing import Any

from townsim.state.changes import Edit
from townsim.state.codec.encoding import Encoder, to_json
from townsim.state.objects.strategies import Array, Frame, SaveStrategy
from townsim.state.records import Encoded

MAX_ITEMS = 100_000
"""An injected array or frame with more items is recorded by its shape and hash, without values."""
_MAX_STATE = 1 << 16
"""The same for other objects, in bytes of their encoding."""
_SHOWN_COLUMNS = 6

Encode = Callable[[Any], Encoded]


def opaque(text: str) -> Encoded:
    return {"$opaque": text}


def encode_block(
    strategy: SaveStrategy, obj: Any, encoder: Encoder, encode: Encode, *, whole: bool
) -> Encoded:
    """With `whole`, its values are given whatever its size."""
    name = type(obj).__name__
    if isinstance(strategy, Array | Frame) and obj.size > MAX_ITEMS and not whole:
        return opaque(f"{name} of shape {obj.shape}")
    if isinstance(strategy, Frame):
        table = obj.to_frame(obj.name) if obj.ndim == 1 else obj
        columns = [table.iloc[:, at] for at in range(table.shape[1])]
        return {
            "$frame": {
                "columns": list(map(encode, [obj.name] if obj.ndim == 1 else table.columns)),
                "dtypes": [str(column.dtype) for column in columns],
                "index": _values(table.index, encode),
                "data": [_values(column, encode) for column in columns],
            }
        }
    try:
        encoded = encoder.box(strategy.plain(obj) if isinstance(strategy, Array) else obj)
    except Exception:
        return opaque(name)
    if isinstance(strategy, Array):
        return encoded["$box"] if "$array" in encoded["$box"] else encoded
    return encoded if whole or len(to_json(encoded)) <= _MAX_STATE else opaque(name)


def _values(column: Any, encode: Encode) -> list[Encoded]:
    pandas, values = sys.modules["pandas"], column.tolist()
    if column.dtype.kind in "bi" and not column.hasnans:
        return list(values)
    plain = {pandas.Timestamp: "to_pydatetime", pandas.Timedelta: "to_pytimedelta"}
    return [
        None
        if x is pandas.NA or x is pandas.NaT
        else encode(getattr(x, plain[type(x)])() if type(x) in plain else x)
        for x in values
    ]


def digest_block(strategy: SaveStrategy, obj: Any) -> str:
    """A hash of the values of an array or frame that is recorded without them."""
    digest = hashlib.blake2b(digest_size=16)
    if isinstance(strategy, Frame):
        hashed = sys.modules["pandas"].util.hash_pandas_object
        digest.update(repr(list(obj.columns) if obj.ndim == 2 else obj.name).encode())
        try:
            digest.update(hashed(obj).to_numpy().tobytes())
        except TypeError:  # a column of lists
            digest.update(hashed(obj.astype(str)).to_numpy().tobytes())
    elif isinstance(strategy, Array) and not obj.dtype.hasobject:
        digest.update(strategy.plain(obj).tobytes())
    return digest.hexdigest()


def describe_block(strategy: SaveStrategy, old: Any, new: Any) -> str:
    """What has changed between two saved states, in words. Empty if no value has."""
    if isinstance(strategy, Array):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return f"{old.shape} {old.dtype} → {new.shape} {new.dtype}"
        return f"{len(_changed_items(old, new)):,} of {new.size:,} items changed"
    if not isinstance(strategy, Frame):
        return "its state changed"
    parts = []
    if new.ndim == 2:
        parts += _columns("added", [name for name in new.columns if name not in old.columns])
        parts += _columns("removed", [name for name in old.columns if name not in new.columns])
    if len(old) != len(new):
        parts.append(f"{len(old):,} → {len(new):,} rows")
    elif new.ndim == 1:
        parts.append(f"{_changed_rows(old, new):,} of {len(new):,} items changed")
    elif old.columns.is_unique and new.columns.is_unique:
        shared = [name for name in new.columns if name in old.columns]
        counts = {x: count for x in shared if (count := _changed_rows(old[x], new[x]))}
        items = sum(counts.values())
        parts += _columns(f"{items:,} item{'s' * (items != 1)} changed in", list(counts))
    return "; ".join(parts) or "its labels or types changed"


def _columns(verb: str, names: list[Any]) -> list[str]:
    more = f" and {len(names) - _SHOWN_COLUMNS} more" if len(names) > _SHOWN_COLUMNS else ""
    listed = ", ".join(map(repr, names[:_SHOWN_COLUMNS]))
    return [f"{verb} column{'s' * (len(names) != 1)} {listed}{more}"] if names else []


def _changed_rows(old: Any, new: Any) -> int:
    old, new = old.reset_index(drop=True), new.reset_index(drop=True)
    if old.equals(new):
        return 0
    try:
        return int((~((old == new).fillna(False) | (old.isna() & new.isna()))).sum())
    except (TypeError, ValueError):
        return len(new)


def _changed_items(old: Any, new: Any) -> Any:
    numpy = sys.modules["numpy"]
    if new.dtype.hasobject:
        pairs = zip(old.ravel().tolist(), new.ravel().tolist(), strict=True)
        return numpy.flatnonzero([a is not b for a, b in pairs])
    kind = f"u{new.itemsize}" if new.itemsize in (1, 2, 4, 8) else f"V{new.itemsize}"
    return numpy.flatnonzero(old.ravel().view(kind) != new.ravel().view(kind))


def edit_block(
    strategy: SaveStrategy, old: Any, new: Any, encode: Callable[[Any], Encoded]
) -> list[Edit]:
    """The edits that lead from one saved state's encoding to the next's, as few as will do."""
    after = encode(new)
    if "$array" in after and (old.shape, old.dtype) == (new.shape, new.dtype):
        places = _changed_items(old, new)
        if len(places) * 4 < new.size:
            return [Edit("items", [], places.tolist(), encode(new.ravel()[places]))]
    if "$frame" in after and "$frame" in (before := encode(old)):
        was, now = before["$frame"], after["$frame"]
        if all(was[part] == now[part] for part in ("columns", "dtypes", "index")):
            edits = []
            for at, (left, right) in enumerate(zip(was["data"], now["data"], strict=True)):
                rows = [row for row, value in enumerate(right) if value != left[row]]
                if len(rows) * 4 < len(right):
                    edits += [Edit("set", ["$frame", "data", at, x], None, right[x]) for x in rows]
                elif rows:
                    edits.append(Edit("set", ["$frame", "data", at], None, right))
            return edits
    return [Edit("set", [], None, after)]
