"""The immutable values that a field can hold, and how each is written in the encoding."""

import base64
import datetime as dt
import sys
from collections.abc import Callable
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from townsim.state.storage import Encoded


class Codec(NamedTuple):
    tag: str
    write: Callable[[Any], Encoded]
    read: Callable[[Encoded], Any]


def _write_moment(moment: dt.datetime | dt.time) -> Encoded:
    zone = moment.tzinfo.key if isinstance(moment.tzinfo, ZoneInfo) else None
    if zone is None and not moment.fold:
        return moment.isoformat()
    return [moment.isoformat(), zone, moment.fold]


def _moment_reader(kind: type[dt.datetime] | type[dt.time]) -> Callable[[Encoded], Any]:
    def read(data: Encoded) -> Any:
        if isinstance(data, str):
            return kind.fromisoformat(data)
        moment = kind.fromisoformat(data[0])
        return moment.replace(tzinfo=ZoneInfo(data[1]) if data[1] else moment.tzinfo, fold=data[2])

    return read


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


CODECS: dict[type, Codec] = {
    # The first three serve only what JSON cannot hold: beyond 64 bits, not finite, not Unicode.
    int: Codec("$int", hex, lambda text: int(text, 16)),
    float: Codec("$float", repr, float),
    str: Codec(
        "$str",
        lambda text: to_base64(text.encode(errors="surrogatepass")),
        lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    ),
    bytes: Codec("$bytes", to_base64, base64.b64decode),
    complex: Codec("$complex", repr, complex),
    range: Codec("$range", lambda r: [r.start, r.stop, r.step], lambda ends: range(*ends)),
    Decimal: Codec("$decimal", str, Decimal),
    Fraction: Codec("$fraction", str, Fraction),
    UUID: Codec("$uuid", str, UUID),
    PosixPath: Codec("$path", str, PosixPath),
    PurePosixPath: Codec("$purepath", str, PurePosixPath),
    dt.date: Codec("$date", dt.date.isoformat, dt.date.fromisoformat),
    dt.time: Codec("$time", _write_moment, _moment_reader(dt.time)),
    dt.datetime: Codec("$datetime", _write_moment, _moment_reader(dt.datetime)),
    dt.timedelta: Codec(
        "$timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: dt.timedelta(*parts),
    ),
}
READERS = {codec.tag: codec.read for codec in CODECS.values()}
SCALAR_TYPES = frozenset({type(None), bool, *CODECS})


def is_numpy_number(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return (
        numpy is not None
        and isinstance(value, numpy.generic)
        and value.dtype.kind in "biufcU"
        and type(value.item()) in SCALAR_TYPES
    )


def is_scalar(value: object) -> bool:
    kind = type(value)
    return kind in SCALAR_TYPES or issubclass(kind, Enum) or is_numpy_number(value)


def valid_text(text: str) -> str:
    """The text with any lone surrogate spelled out, so that it can be written as UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
