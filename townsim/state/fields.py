"""An entity's fields: how they are declared, read and assigned."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar, overload

from townsim.errors import Refused, WorldError
from townsim.state.codec.encoding import PRIMITIVE_TYPES, SCALAR_TYPES
from townsim.state.codec.generators import copy_memo
from townsim.state.containers.values import stored, unboxed
from townsim.state.permissions.access import check_read, check_write
from townsim.state.permissions.disguise import is_asked_by_agent
from townsim.state.permissions.rights import current
from townsim.state.records import Box, EntityBase, Node, Record, record_of
from townsim.state.schema import Declaration, resolve_hint, settle
from townsim.state.transaction import Transaction
from townsim.util import signature_of

T = TypeVar("T")


class Required:
    """The marker for a field that has no default."""


class Options(NamedTuple):
    """How a field was declared: its default, and whether it is private."""

    default: Any = Required
    default_factory: Callable[[], Any] | None = None
    private: bool = False


Rule = Callable[[Any, Any], object]


class Audience(NamedTuple):
    """How the readers of a private field differ from its owner alone.

    It is apart from `Options`, so that other fields keep the form in which runs have stored them.
    """

    visible_to: Rule | None = None
    hidden: bool = False


OWNER = Audience()


class Declared(NamedTuple):
    """What `private()` gives the class."""

    options: Options
    audience: Audience = OWNER


@overload
def private(*, default: T, visible_to: Rule | None = None, hidden: bool = False) -> T: ...
@overload
def private(
    *, default_factory: Callable[[], T], visible_to: Rule | None = None, hidden: bool = False
) -> T: ...
@overload
def private(*, visible_to: Rule | None = None, hidden: bool = False) -> Any: ...
def private(
    *,
    default: Any = Required,
    default_factory: Callable[[], Any] | None = None,
    visible_to: Rule | None = None,
    hidden: bool = False,
) -> Any:
    """Declare a field that only its owner, actions, views, laws and World hooks can read.

    `visible_to(self, viewer)` opens it to each other character for whom that is true at the time of
    reading. The rule has the world's rights, and may only read.

    A `hidden` field, such as a treatment, is unknown to all agents, even its owner's. It is in no
    prompt, and a cell is told that there is no such attribute. `observe()` or `instructions()` can
    read it if it is marked `@view`.
    """
    if visible_to is not None:
        if hidden:
            raise WorldError("private() takes visible_to or hidden, not both.")
        try:
            signature_of(visible_to).bind(None, None)
        except (TypeError, ValueError):
            raise WorldError("visible_to= must be a function of (self, viewer).") from None
    if default is not Required and default_factory is not None:
        raise WorldError("private() takes a default or a default_factory, not both.")
    options = Options(default, default_factory, private=True)
    return Declared(options, Audience(visible_to, bool(hidden)))


def _copier(default: Any) -> Callable[[], Any]:
    if type(default) in (tuple, list, dict, set) and not default:
        return type(default)
    return lambda: copy.deepcopy(default, copy_memo())


class Field(Declaration):
    """The descriptor of one field. Every read and assignment goes through it."""

    role = "fields"
    owner: type
    name: str
    annotation: Any
    options: Options
    private: bool
    visible_to: Rule | None
    hidden: bool

    def __init__(
        self, owner: type, name: str, annotation: Any, options: Options, audience: Audience = OWNER
    ) -> None:
        if options.default is not Required and type(options.default) not in SCALAR_TYPES:
            # Cells can reach the options through the class, and must not reach the original.
            options = Options(default_factory=_copier(options.default), private=options.private)
        settle(self, owner=owner, name=name, annotation=annotation)
        settle(self, options=options, private=options.private, **audience._asdict())

    def __reduce__(self) -> tuple[Any, ...]:
        unusual = () if self.audience == OWNER else (self.audience,)
        return Field, (self.owner, self.name, self.hint, self.options, *unusual)

    @property
    def audience(self) -> Audience:
        return Audience(self.visible_to, self.hidden)

    @property
    def hint(self) -> Any:
        """The annotation evaluated, or as written if it cannot be. It is never enforced."""
        try:
            return resolve_hint(self.annotation, self.owner, self.name)
        except WorldError:
            return self.annotation

    @property
    def required(self) -> bool:
        return self.options.default is Required and self.options.default_factory is None

    def default(self) -> Any:
        default, factory, _ = self.options
        return default if factory is None else factory()

    def __get__(self, entity: EntityBase | None, owner: type | None = None) -> Any:
        if entity is None:
            if self.hidden and is_asked_by_agent():
                kind = (owner or self.owner).__name__
                raise AttributeError(f"type object {kind!r} has no attribute {self.name!r}")
            return self
        record, name, txn = record_of(entity), self.name, current.get()
        if txn is None or txn.store is not record.store or self.private or record.undone:
            if record.store is not None:
                check_read(record, name, self.private)
        elif txn.recording and (record, name) not in txn.reads:
            txn.note_read(record, name, False)
        try:
            value = record.values[name]
        except KeyError:
            raise AttributeError(
                f"{record.kind}.{self.name} has not been set. An __init__ of your own must call "
                "super().__init__(**fields) first."
            ) from None
        return unboxed(value) if type(value) is Box else value

    def __set__(self, entity: EntityBase, value: Any) -> None:
        record = record_of(entity)
        if record.store is None:
            record.values[self.name] = value
        elif type(value) in PRIMITIVE_TYPES:
            check_write(record, self.name).assign(record, self.name, value)
        else:
            self.write(check_write(record, self.name), record, value)

    def write(self, txn: Transaction, record: Record, value: Any) -> None:
        """Assign without checking the running code's rights."""
        if type(value) not in PRIMITIVE_TYPES:
            if txn.copies.stands_for(value, record.values.get(self.name)):
                return
            value = stored(value, Node(record, self.name, self.private, None, None))
        txn.assign(record, self.name, value)

    def __delete__(self, entity: EntityBase) -> NoReturn:
        raise Refused(f"the field {type(entity).__name__}.{self.name} cannot be deleted.")
