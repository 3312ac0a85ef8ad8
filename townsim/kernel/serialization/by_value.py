"""The parts of a payload that are not pickled: entities, and simple classes that a cell defined.

Entities are packed flat, so that no chain of them is too long to send. A class with no code is sent
as a description and made anew. An inline kernel also passes objects by reference.
"""

import collections
import dataclasses
import enum
import keyword
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from townsim.errors import UsageError
from townsim.kernel.cells.compile import FILENAME
from townsim.protocol import Payload
from townsim.state.codec.catalog import Catalog
from townsim.state.codec.decoding import Decoder
from townsim.state.codec.encoding import Encoder, Untrackable
from townsim.state.containers.values import unboxed
from townsim.state.permissions.rights import CELL_MODULE
from townsim.state.records import Box, Encoded, EntityBase, Record, blank, record_of
from townsim.state.world import World


class Live(NamedTuple):
    """The objects that an inline kernel and its host pass by reference, beside a payload."""

    values: dict[str, Any]
    entities: list[EntityBase]
    rest: Payload | None


def live_part(payload: Payload) -> Live | None:
    part: Live | None = vars(payload).get("live")
    return part


def with_live(payload: Payload, live: Live) -> Payload:
    vars(payload)["live"] = live
    return payload


# Entities


class EntityTable:
    """The entities of one payload, numbered -1, -2, … or as `known` says if the kernel has them."""

    def __init__(
        self,
        catalog: Catalog,
        known: Callable[[EntityBase], int | None],
        stand_in: type | None = None,
    ) -> None:
        """In a field, an object of the class `stand_in` counts as a known entity."""
        self.stand_in = stand_in
        self.catalog = catalog
        self.known = known
        self.entities: list[EntityBase] = []
        self.met: dict[int, Any] = {}
        """The classes and functions in their fields, and one object of each kind."""
        self._numbers: dict[int, int] = {}

    def number_of(self, entity: EntityBase) -> int:
        number = self._numbers.get(id(entity)) or self.known(entity)
        if number is None:
            self.entities.append(entity)
            number = self._numbers[id(entity)] = -len(self.entities)
        return number

    def packed(self) -> list[tuple[str, dict[str, Encoded]]]:
        encoder = _PayloadEncoder(self.catalog, self.number_of)
        encoder.stand_in, encoder.met = self.stand_in, self.met
        result = []
        for entity in self.entities:  # grows as fields lead to more
            record, fields = record_of(entity), {}
            for name, value in record.values.items():
                try:
                    fields[name] = encoder.encode(value)
                except (Untrackable, RecursionError) as error:
                    why = error if isinstance(error, Untrackable) else "it contains itself"
                    raise UsageError(
                        f"{record.kind}.{name} cannot hold this value: {why}."
                    ) from None
            kind = self.catalog.name_of(type(entity))
            if kind is None:
                raise UsageError(
                    f"the class {record.kind} was defined in a cell, so it has no name."
                )
            result.append((kind, fields))
        return result


class _PayloadEncoder(Encoder):
    """An encoder of entities' fields that refers to entities by their numbers in the payload."""

    stand_in: type | None
    met: dict[int, Any]

    def _other(self, value: Any) -> Encoded:
        self.met.setdefault(id(value if callable(value) else type(value)), value)
        return super()._other(value)

    def encode(self, value: Any) -> Encoded:
        kind: type = type(value)
        if kind is self.stand_in:
            return {"$entity": self.number_of(value)}
        # An opaque value holds its store's numbers for entities, which a payload cannot use.
        return self.box(unboxed(value)) if type(value) is Box else super().encode(value)


def entity_class(resolve: Callable[[str], Any], name: str) -> type[EntityBase]:
    cls = resolve(name)
    if not (isinstance(cls, type) and issubclass(cls, EntityBase)):
        raise UsageError(f"{name} is not an Entity class.")
    return cls


def copies_of(payload: Payload, reader: Callable[[Callable[[int], Any]], Decoder]) -> list[Record]:
    """The payload's entities as ordinary objects, outside any runtime."""
    records: list[Record] = []
    decoder = reader(lambda number: records[-number - 1].entity)
    records.extend(blank(entity_class(decoder.resolve, kind)) for kind, _ in payload.entities)
    home = next((record.entity for record in records if isinstance(record.entity, World)), None)
    for record, (_, fields) in zip(records, payload.entities, strict=True):
        record.home = home
        record.values = {name: decoder.decode(value) for name, value in fields.items()}
    return records


# Classes that a cell defined


Shape = tuple[str, str, list[tuple[str, dict[str, Any]]], dict[str, Any]]
"""The kind of class, its name, each field's name and options, and the class's options."""

_ENUMS: dict[str, Any] = {
    kind.__name__: kind for kind in (enum.Enum, enum.IntEnum, enum.StrEnum, enum.Flag, enum.IntFlag)
}
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "compare", "kw_only")
_CLASS_OPTIONS = ("eq", "order", "frozen", "unsafe_hash")
_TYPES = {kind.__name__: kind for kind in (bool, bytes, dict, float, int, list, set, str, tuple)}


def shape_of(cls: type[Any]) -> Shape | None:
    """The description of a dataclass, named tuple or enum that has only fields. Otherwise None."""
    name, bases = cls.__name__, cls.__bases__
    if bases == (object,) and dataclasses.is_dataclass(cls):
        fields = [(field.name, _options(field)) for field in dataclasses.fields(cls)]
        options = {key: getattr(vars(cls)["__dataclass_params__"], key) for key in _CLASS_OPTIONS}
        shape = ("dataclass", name, fields, {**options, "slots": "__slots__" in vars(cls)})
    elif bases == (tuple,) and hasattr(cls, "_fields"):
        defaults = list(cls._field_defaults.values())
        shape = ("namedtuple", name, [(field, {}) for field in cls._fields], {"defaults": defaults})
    elif len(bases) == 1 and bases[0] in _ENUMS.values():
        members = [(key, {"value": member.value}) for key, member in cls.__members__.items()]
        shape = (bases[0].__name__, name, members, {})
    else:
        return None
    named = {field for field, _ in shape[2]}
    extra = (_is_extra(key, value) for key, value in vars(cls).items() if key not in named)
    return None if any(extra) or not all(map(_is_name, named)) else shape


def _options(field: dataclasses.Field[Any]) -> dict[str, Any]:
    options = {key: getattr(field, key) for key in _FIELD_OPTIONS}
    options["type"] = getattr(field.type, "__name__", "")
    return {key: value for key, value in options.items() if value is not dataclasses.MISSING}


def _is_extra(name: str, member: Any) -> bool:
    """Whether the cell put this in the class, as opposed to the standard library."""
    code = getattr(getattr(member, "__func__", member), "__code__", None)
    if name.startswith("__annotate"):
        return False
    if code is not None and code.co_filename == FILENAME:
        return True
    return not name.startswith("_")


def _is_name(name: Any) -> bool:
    usable = type(name) is str and name.isidentifier() and not keyword.iskeyword(name)
    return usable and not name.startswith("__")


def class_of(kind: str, name: str, fields: list[Any], options: dict[str, Any]) -> type:
    """Make a class from its `Shape`.

    The names go into generated source, so they are checked. No annotation stays text.
    """
    names = [field for field, _ in fields]
    if not all(map(_is_name, [name, *names])):
        raise ValueError("a class's description holds something that is not a name")
    made: type
    if kind == "dataclass":
        described = [
            (field, _TYPES.get(given["type"], Any), _field(given)) for field, given in fields
        ]
        flags: dict[str, Any] = {key: bool(options[key]) for key in (*_CLASS_OPTIONS, "slots")}
        made = dataclasses.make_dataclass(name, described, **flags)
    elif kind == "namedtuple":
        made = cast(Any, collections).namedtuple(name, names, defaults=options["defaults"])
    else:
        made = _ENUMS[kind](name, [(field, given["value"]) for field, given in fields])
    made.__module__ = CELL_MODULE
    return made


def _field(given: dict[str, Any]) -> Any:
    return dataclasses.field(**{key: given[key] for key in _FIELD_OPTIONS if key in given})
