"""Entities that travel by value: packed flat, so that no chain of them is too long to send."""

from collections.abc import Callable
from typing import Any, NamedTuple

from townsim.errors import UsageError
from townsim.kernel.protocol import Parcel
from townsim.state.catalog import Catalog
from townsim.state.containers import unboxed
from townsim.state.decoding import Decoder
from townsim.state.encoding import Encoder, Untrackable
from townsim.state.storage import Box, Encoded, EntityBase, Record, blank, record_of
from townsim.state.world import World


class Live(NamedTuple):
    """What an inline kernel and its host hand over by reference, beside a parcel."""

    values: dict[str, Any]
    entities: list[EntityBase]
    rest: Parcel | None


def live_part(parcel: Parcel) -> Live | None:
    part: Live | None = vars(parcel).get("live")
    return part


def with_live(parcel: Parcel, live: Live) -> Parcel:
    vars(parcel)["live"] = live
    return parcel


class _Renumbering(Encoder):
    stand_in: type | None
    met: dict[int, Any]

    def _other(self, value: Any) -> Encoded:
        self.met.setdefault(id(value if callable(value) else type(value)), value)
        return super()._other(value)

    def encode(self, value: Any) -> Encoded:
        kind: type = type(value)
        if kind is self.stand_in:
            return {"$entity": self.number_of(value)}
        # A box holds its store's numbers for entities, which a parcel cannot use.
        return self.box(unboxed(value)) if type(value) is Box else super().encode(value)


class Passengers:
    """Numbers entities as they are met: -1, -2, …, or as `known` says if the kernel has them."""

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
        encoder = _Renumbering(self.catalog, self.number_of)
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


def entity_class(resolve: Callable[[str], Any], name: str) -> type[EntityBase]:
    cls = resolve(name)
    if not (isinstance(cls, type) and issubclass(cls, EntityBase)):
        raise UsageError(f"{name} is not an Entity class.")
    return cls


def copies_of(parcel: Parcel, reader: Callable[[Callable[[int], Any]], Decoder]) -> list[Record]:
    """The parcel's entities as ordinary objects, outside any runtime."""
    records: list[Record] = []
    decoder = reader(lambda number: records[-number - 1].entity)
    records.extend(blank(entity_class(decoder.resolve, kind)) for kind, _ in parcel.entities)
    home = next((record.entity for record in records if isinstance(record.entity, World)), None)
    for record, (_, fields) in zip(records, parcel.entities, strict=True):
        record.home = home
        record.values = {name: decoder.decode(value) for name, value in fields.items()}
    return records
