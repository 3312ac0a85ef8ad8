"""An entity's fields: how they are declared, read and assigned."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar, overload

from townsim.errors import Refused, WorldError
from townsim.state.access import check_read, check_write
from townsim.state.containers import stored, unboxed
from townsim.state.encoding import Untrackable
from townsim.state.scalars import SCALAR_TYPES
from townsim.state.schema import Declaration, resolve_hint
from townsim.state.storage import Box, EntityBase, Node, Record, record_of
from townsim.state.transaction import Transaction

T = TypeVar("T")


class Required:
    """The default of a field that has none."""


class Options(NamedTuple):
    default: Any = Required
    default_factory: Callable[[], Any] | None = None
    private: bool = False


@overload
def private(*, default: T) -> T: ...
@overload
def private(*, default_factory: Callable[[], T]) -> T: ...
@overload
def private() -> Any: ...
def private(*, default: Any = Required, default_factory: Callable[[], Any] | None = None) -> Any:
    """Declare a field that only its owner, actions, laws and World hooks can read."""
    return Options(default, default_factory, private=True)


class Field(Declaration):
    role = "fields"
    owner: type
    name: str
    annotation: Any
    options: Options
    private: bool

    def __init__(self, owner: type, name: str, annotation: Any, options: Options) -> None:
        self._set(
            owner=owner, name=name, annotation=annotation, options=options, private=options.private
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Field, (self.owner, self.name, self.hint, self.options)

    @property
    def hint(self) -> Any:
        """The annotation evaluated, or as written if it cannot be. Nothing depends on it."""
        try:
            return resolve_hint(self.annotation, self.owner, self.name)
        except WorldError:
            return self.annotation

    @property
    def required(self) -> bool:
        return self.options.default is Required and self.options.default_factory is None

    def default(self) -> Any:
        default, factory, _ = self.options
        if factory is not None:
            return factory()
        return default if type(default) in SCALAR_TYPES else copy.deepcopy(default)

    def __get__(self, entity: EntityBase | None, owner: type | None = None) -> Any:
        if entity is None:
            return self
        record = record_of(entity)
        if record.store is not None:
            check_read(record, self.name, self.private)
        try:
            value = record.values[self.name]
        except KeyError:
            raise AttributeError(f"{record.kind}.{self.name} has not been set") from None
        return unboxed(value) if type(value) is Box else value

    def __set__(self, entity: EntityBase, value: Any) -> None:
        record = record_of(entity)
        if record.store is None:
            record.values[self.name] = value
        else:
            self.write(check_write(record, self.name), record, value)

    def write(self, txn: Transaction, record: Record, value: Any) -> None:
        """Assign without asking for rights."""
        if type(value) not in SCALAR_TYPES:
            if record.values.get(self.name) is value:  # the second half of `self.items += [x]`
                return
            try:
                node = Node(record, self.name, self.private, None, None)
                value = stored(value, node, txn.store.encoder())
            except Untrackable as error:
                raise Untrackable(
                    f"{record.kind}.{self.name} cannot hold this value: {error}."
                ) from None
        txn.assign(record, self.name, value)

    def __delete__(self, entity: EntityBase) -> NoReturn:
        raise Refused(f"the field {type(entity).__name__}.{self.name} cannot be deleted.")
