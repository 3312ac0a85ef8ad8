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


def has_known_zone(moment: dt.datetime | dt.time) -> bool:
    zone = moment.tzinfo
    return zone is None or type(zone) is dt.timezone or (type(zone) is ZoneInfo and bool(zone.key))


def _write_moment(moment: dt.datetime | dt.time) -> Encoded:
    """ISO text, or that with what it leaves out: a zone's key, the fold, an offset's name."""
    zone = moment.tzinfo
    key = zone.key if isinstance(zone, ZoneInfo) else None
    named = isinstance(zone, dt.timezone) and str(zone) != str(dt.timezone(zone.utcoffset(None)))
    if not (key or moment.fold or named):
        return moment.isoformat()
    return [moment.isoformat(), key, moment.fold, valid_text(str(zone)) if named else None]


def _moment_reader(kind: type[dt.datetime] | type[dt.time]) -> Callable[[Encoded], Any]:
    def read(data: Encoded) -> Any:
        if isinstance(data, str):
            return kind.fromisoformat(data)
        text, key, fold, name = data
        moment = kind.fromisoformat(text)
        zone = ZoneInfo(key) if key else moment.tzinfo
        if name is not None:
            zone = dt.timezone(moment.utcoffset() or dt.timedelta(), name)
        return moment.replace(tzinfo=zone, fold=fold)

    return read


def _write_whole(*numbers: int) -> Encoded:
    """Hexadecimal beyond 64 bits, where JSON readers differ and decimal text has a limit."""
    return [number if -(2**63) <= number < 2**63 else hex(number) for number in numbers]


def _whole_reader(kind: Callable[..., Any]) -> Callable[[Encoded], Any]:
    return lambda numbers: kind(*(int(n, 16) if type(n) is str else n for n in numbers))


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
    range: Codec("$range", lambda r: _write_whole(r.start, r.stop, r.step), _whole_reader(range)),
    Decimal: Codec("$decimal", str, Decimal),
    Fraction: Codec(
        "$fraction", lambda f: _write_whole(*f.as_integer_ratio()), _whole_reader(Fraction)
    ),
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
PRIMITIVE_TYPES = frozenset({type(None), bool, int, float, str})
"""The scalars that can be kept without a closer look."""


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
