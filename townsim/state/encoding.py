"""Writes field values as tagged JSON: the form of changes, state hashes and checkpoints.

Unlike a pickle, the result is the same in every process and can be read without running code.
"""

import copyreg
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from enum import Enum, Flag
from functools import cached_property
from math import isfinite
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import msgspec

from townsim.errors import Refused
from townsim.state.catalog import Catalog
from townsim.state.scalars import CODECS, is_numpy_number, to_base64, valid_text
from townsim.state.storage import Box, Encoded, EntityBase, Tracked, node_of, record_of

to_json = msgspec.json.Encoder().encode


class Untrackable(Refused, TypeError):
    """A value cannot be kept in a field, because it could not be saved and restored."""


def same(left: Encoded, right: Encoded) -> bool:
    """Stricter than `==`, which takes 1 for True and ignores the order of keys."""
    return bool(left == right) and to_json(left) == to_json(right)


def record_fields(value: Any) -> dict[str, Any] | None:
    """The fields of a named tuple or a frozen dataclass; None for anything else."""
    kind = type(value)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return dict(zip(kind._fields, value, strict=True))
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        return (
            fields
            if _own_state(kind, getattr(value, "__dict__", {})).keys() <= fields.keys()
            else None
        )
    return None


def _own_state(kind: type, state: dict[Any, Any]) -> dict[Any, Any]:
    """Without cached properties, which would make reading an object look like changing it."""
    return {
        name: value
        for name, value in state.items()
        if not (type(name) is str and isinstance(getattr(kind, name, None), cached_property))
    }


class Encoder:
    """`number_of` gives each entity its number, and so also learns which entities were met."""

    def __init__(self, catalog: Catalog, number_of: Callable[[EntityBase], int]) -> None:
        self.catalog = catalog
        self.number_of = number_of
        # Inside a box, each mutable value in order of appearance, kept so that ids stay unique.
        self._seen: dict[int, tuple[int, Any]] | None = None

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
        elif issubclass(kind, Tracked):
            if self._seen is not None:
                return self._shared(value, value.copy())
            data = node_of(value).data
            return self._container(value.__class__, data, ordered=True)
        elif kind is list or kind is dict or kind is set:
            if self._seen is not None:
                return self._shared(value, value)
            return self._container(kind, value)
        codec = CODECS.get(kind)
        if codec is not None:
            return {codec.tag: codec.write(value)}
        return self._other(value)

    def box(self, value: Any) -> Encoded:
        """Encode any object, with the references between its parts."""
        outer, self._seen = self._seen, {}
        try:
            return {"$box": self.encode(value)}
        except RecursionError:
            raise Untrackable(f"this {type(value).__name__} is nested too deeply") from None
        finally:
            self._seen = outer

    def in_order(self, members: Set[Any]) -> list[Any]:
        """A plain set's members in an order that does not depend on their hashes."""
        kinds = {type(member) for member in members}
        if kinds <= {int} or kinds == {str}:
            return sorted(members)
        if all(issubclass(kind, EntityBase) for kind in kinds):
            return sorted(members, key=_age)
        keys = Encoder(self.catalog, _age)
        return sorted(members, key=lambda member: to_json(keys.encode(member)))

    def _all(self, values: Iterable[Any]) -> list[Encoded]:
        return [self.encode(value) for value in values]

    def _pairs(self, mapping: Mapping[Any, Any]) -> Encoded:
        if all(type(key) is str and key[:1] != "$" and valid_text(key) == key for key in mapping):
            return {key: self.encode(value) for key, value in mapping.items()}
        return {"$dict": [self._all(pair) for pair in mapping.items()]}

    def _container(self, kind: type, data: Any, *, ordered: bool = False) -> Encoded:
        if kind is list:
            return self._all(data)
        if kind is dict:
            return self._pairs(data)
        return {"$set": self._all(data if ordered else self.in_order(data))}

    def _shared(self, identity: Any, value: Any) -> Encoded:
        assert self._seen is not None
        earlier = self._seen.get(id(identity))
        if earlier is not None:
            return {"$same": earlier[0]}
        self._seen[id(identity)] = (len(self._seen), identity)
        if type(value) in (list, dict, set):
            return self._container(type(value), value)
        return self._object(value)

    def _other(self, value: Any) -> Encoded:
        kind = type(value)
        if kind is tuple:
            return {"$tuple": self._all(value)}
        if kind is frozenset:
            return {"$frozenset": self._all(self.in_order(value))}
        if issubclass(kind, Enum):
            member = value.value if isinstance(value, Flag) else value.name
            return {"$enum": [self._name(kind), member]}
        if is_numpy_number(value):
            return {"$numpy": [value.dtype.str, self.encode(value.item())]}
        if issubclass(kind, type) or kind is FunctionType or _is_module_function(value):
            return {"$named": self._name(value)}
        fields = record_fields(value)
        if fields is not None:
            return {"$record": [self._name(kind), {k: self.encode(v) for k, v in fields.items()}]}
        return self.box(value) if self._seen is None else self._shared(value, value)

    def _object(self, value: Any) -> Encoded:
        kind = type(value)
        numpy = sys.modules.get("numpy")
        if numpy is not None and kind is numpy.ndarray and value.dtype.kind in "biufcmMSU":
            return {"$array": [value.dtype.str, list(value.shape), to_base64(value.tobytes())]}
        try:
            reducer = copyreg.dispatch_table.get(kind)
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise Untrackable(f"a {kind.__name__} cannot be saved ({error})") from None
        if isinstance(recipe, str):
            module = getattr(value, "__module__", None) or kind.__module__
            return {"$object": {"class": kind.__name__, "global": f"{module}:{recipe}"}}
        make, args, state, items, pairs = (*recipe, None, None, None)[:5]
        parts = {"class": kind.__name__, "make": self.encode(make), "args": self._all(args)}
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
        return name


def _age(entity: EntityBase) -> int:
    record = record_of(entity)
    return record.number or record.hash


def _is_module_function(value: Any) -> bool:
    return type(value) is BuiltinFunctionType and isinstance(value.__self__, ModuleType | None)


def entities_in(encoded: Encoded) -> list[int]:
    """The numbers of the entities that an encoded value mentions, in order."""
    found: list[int] = []
    pending = [encoded]
    while pending:
        value = pending.pop()
        if type(value) is list:
            pending.extend(reversed(value))
        elif type(value) is dict:
            if "$entity" in value:
                found.append(value["$entity"])
            else:
                pending.extend(reversed(value.values()))
    return found
