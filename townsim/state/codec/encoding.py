"""Writes field values as tagged JSON: the form of changes, state hashes and checkpoints.

Unlike a pickle, the result is the same in every process and can be read without running code. The
encoding is part of the run file's format.
"""

import base64
import copyreg
import dataclasses
import datetime as dt
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from enum import Enum, Flag
from fractions import Fraction
from functools import cached_property, lru_cache
from math import isfinite
from pathlib import PosixPath, PurePosixPath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from townsim.errors import Refused
from townsim.released_names import released_name
from townsim.state.codec.catalog import Catalog
from townsim.state.codec.generators import generator_name
from townsim.state.ordered_set import OrderedSet, age, in_order
from townsim.state.permissions.rights import current
from townsim.state.records import Box, Encoded, EntityBase, Tracked, node_of

MAX_BOX_DEPTH = 100
"""How deep the parts of a boxed object may nest. An object and its attributes are two levels."""

to_json = msgspec.json.Encoder().encode


REFERENCE = re.compile(rb'\{"\$ref":(-\d+)')
_MENTION = re.compile(rb'\{"\$entity":(-?\d+)')
_CONTAINERS = (list, dict, set, OrderedSet)


class Codec(NamedTuple):
    """The tag, writer and reader of one scalar type."""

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
"""The scalars that a field can store without a closer look."""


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


class Untrackable(Refused, TypeError):
    """The refusal of a value that a field could not save and restore."""


def same(left: Encoded, right: Encoded) -> bool:
    """Whether two encoded values are identical. `==` would take 1 for True and ignore key order."""
    return bool(left == right) and to_json(left) == to_json(right)


def record_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a named tuple or a frozen dataclass; None for anything else."""
    kind: Any = type(value)
    names, is_tuple = _record_shape(kind)
    if names is None:
        return None
    try:
        values = value if is_tuple else [getattr(value, name) for name in names]
    except AttributeError:  # it was pickled before its class gained a field
        return None
    fields = dict(zip(names, values, strict=True))
    state = getattr(value, "__dict__", None)
    if state and (is_tuple or state.keys() != fields.keys()):
        extra = _own_state(kind, state).keys()
        if extra and (is_tuple or not extra <= fields.keys()):
            return None
    for name, default in _added_fields(kind):
        if fields[name] == default:
            del fields[name]
    return fields


def added_field(default: Any, *, repr: bool = True) -> Any:
    """A field that a released dataclass has gained. It is not encoded while it has its default, so
    a stored run that holds such a value keeps its hashes."""
    return dataclasses.field(default=default, repr=repr, metadata={added_field: True})


@lru_cache(maxsize=1024)
def _added_fields(kind: Any) -> tuple[tuple[str, Any], ...]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return tuple((each.name, each.default) for each in fields if added_field in each.metadata)


@lru_cache(maxsize=1024)
def _record_shape(kind: Any) -> tuple[tuple[str, ...] | None, bool]:
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind._fields, True
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return tuple(field.name for field in dataclasses.fields(kind)), False
    return None, False


def _own_state(kind: type, state: dict[Any, Any]) -> dict[Any, Any]:
    """Without cached properties, which would make reading an object look like changing it."""
    return {
        name: value
        for name, value in state.items()
        if not (type(name) is str and isinstance(getattr(kind, name, None), cached_property))
    }


class Encoder:
    """A writer of values in the tagged encoding.

    `number_of` gives each entity its number, and so also learns which entities were met.
    """

    def __init__(self, catalog: Catalog, number_of: Callable[[EntityBase], int]) -> None:
        self.catalog = catalog
        self.number_of = number_of
        # Inside a box, each mutable value in order of appearance, kept so that ids stay unique.
        self._seen: dict[int, tuple[int, Any]] | None = None
        self._depth = 0

    def encode(self, value: Any) -> Encoded:
        kind = type(value)
        if kind is str:
            if value.isascii() or valid_text(value) == value:
                return value
        elif kind is int:
            if -(2**63) <= value < 2**63:
                return value
        elif value is None or kind is bool or (kind is float and isfinite(value)):
            return value
        elif issubclass(kind, EntityBase):
            return {"$entity": self.number_of(value)}
        elif kind is Box:
            return value.node.data
        elif self._seen is None and kind is tuple:
            return {"$tuple": self._all(value) if value else []}
        elif self._seen is None and issubclass(kind, Tracked):
            return self._container(value.__class__, node_of(value).data)
        codec = CODECS.get(kind)
        if codec is not None:
            if kind in (dt.datetime, dt.time) and not has_known_zone(value):
                raise Untrackable("its time zone cannot be saved; use one from zoneinfo")
            return {codec.tag: codec.write(value)}
        if self._seen is None:
            return self._other(value)
        if self._depth >= MAX_BOX_DEPTH:
            raise Untrackable(f"its parts are nested more than {MAX_BOX_DEPTH} deep")
        self._depth += 1
        try:
            return self._other(value)
        finally:
            self._depth -= 1

    def box(self, value: Any) -> Encoded:
        """Encode any object, with the references between its parts."""
        outer, self._seen = self._seen, {}
        try:
            return {"$box": self.encode(value)}
        finally:
            self._seen = outer

    def in_order(self, members: Iterable[Any]) -> list[Any]:
        """A plain set's members in an order that does not depend on their hashes."""
        # The offset gives all ages as many digits, so that they sort as numbers.
        keys = Encoder(self.catalog, lambda entity: 10**15 + age(entity))
        keys._depth = self._depth
        return in_order(members, lambda member: to_json(keys.encode(member)))

    def _all(self, values: Iterable[Any]) -> list[Encoded]:
        return [self.encode(value) for value in values]

    def _pairs(self, mapping: Mapping[Any, Any]) -> Encoded:
        if all(type(key) is str and key[:1] != "$" and valid_text(key) == key for key in mapping):
            return {key: self.encode(value) for key, value in mapping.items()}
        return {"$dict": [self._all(pair) for pair in mapping.items()]}

    def _container(self, kind: type, data: Any) -> Encoded:
        if kind is list:
            return self._all(data)
        if kind is dict:
            return self._pairs(data)
        # A set in a box comes back as a plain one, so it has no order of its own.
        return {"$set": self._all(self.in_order(data if self._seen is None else set(data)))}

    def _shared(self, value: Any) -> Encoded:
        assert self._seen is not None
        earlier = self._seen.get(id(value))
        if earlier is not None:
            return {"$same": earlier[0]}
        self._seen[id(value)] = (len(self._seen), value)
        if issubclass(type(value), Tracked):
            value = value.copy()
        if type(value) in _CONTAINERS:
            return self._container(value.__class__, value)
        return self._object(value)

    def _other(self, value: Any) -> Encoded:
        kind = type(value)
        if kind in _CONTAINERS:
            return (
                self._container(value.__class__, value)
                if self._seen is None
                else self._shared(value)
            )
        if kind is tuple:
            return {"$tuple": self._all(value)}
        if kind is frozenset:
            return {"$frozenset": self._all(self.in_order(value))}
        if issubclass(kind, Enum):
            member = value.value if isinstance(value, Flag) else value.name
            return {"$enum": [self._name(kind), self.encode(member)]}
        if is_numpy_number(value):
            return {"$numpy": [value.dtype.str, self.encode(value.item())]}
        if issubclass(kind, type) or kind is FunctionType or _is_module_function(value):
            return {"$named": self._name(value)}
        fields = record_fields(value)
        if fields is not None:
            return {"$record": [self._name(kind), {k: self.encode(v) for k, v in fields.items()}]}
        return self.box(value) if self._seen is None else self._shared(value)

    def _object(self, value: Any) -> Encoded:
        kind = type(value)
        numpy = sys.modules.get("numpy")
        if numpy is not None and kind is numpy.ndarray and value.dtype.kind in "biufcmMSU":
            return {"$array": [value.dtype.str, list(value.shape), to_base64(value.tobytes())]}
        if name := generator_name(value):
            txn = current.get()
            if txn is None or txn.store.format > 1:  # the hashes of format 1 are those of a copy
                return {"$object": {"class": kind.__name__, "global": name}}
        try:
            reducer = copyreg.dispatch_table.get(kind)
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise Untrackable(f"a {kind.__name__} cannot be saved ({error})") from None
        label = released_name(kind.__module__, kind.__name__)[1]
        if isinstance(recipe, str):
            module = getattr(value, "__module__", None) or kind.__module__
            return {"$object": {"class": label, "global": _as_released(f"{module}:{recipe}")}}
        make, args, *rest = recipe
        state, items, pairs, setter = (*rest, None, None, None, None)[:4]
        if setter is not None:
            raise Untrackable(f"a {kind.__name__} cannot be saved (it has a state setter)")
        parts = {"class": label, "make": self.encode(make), "args": self._all(args)}
        if state is not None:
            parts["state"] = self.encode(_own_state(kind, state) if type(state) is dict else state)
        if items is not None:
            parts["items"] = self._all(items)
        if pairs is not None:
            parts["pairs"] = [self._all(pair) for pair in pairs]
        return {"$object": parts}

    def _name(self, thing: Any) -> str:
        unnamed = type(thing) is FunctionType and "<" in thing.__qualname__
        name = None if unnamed else self.catalog.name_of(thing)
        if name is None:
            raise Untrackable(
                f"{thing.__name__} cannot be saved by name: it is a lambda or an inner function, "
                "or a cell defined it"
            )
        return _as_released(name)


@lru_cache(maxsize=1024)
def _as_released(name: str) -> str:
    module, _, qualname = name.partition(":")
    return ":".join(released_name(module, qualname))


def _is_module_function(value: Any) -> bool:
    return type(value) is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None)


def entities_in(encoded: Encoded) -> list[int]:
    """The numbers of the entities that an encoded value mentions, in order."""
    # JSON escapes the quotes inside text, and a key that starts with $ is always a tag.
    return list(map(int, _MENTION.findall(to_json(encoded))))


def objects_in(encoded: Encoded) -> list[int]:
    """The numbers of the tracked objects that an encoded value refers to, in order."""
    return list(map(int, REFERENCE.findall(to_json(encoded))))
