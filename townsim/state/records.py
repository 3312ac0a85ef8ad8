"""The records that hold the state of entities and their containers, out of a cell's sight."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from townsim.errors import Refused
from townsim.state.schema import schema_of, shown_class

if TYPE_CHECKING:
    from townsim.state.codec.digests import Chunks, TextDigests
    from townsim.state.objects.heap import Root
    from townsim.state.store import EntityDigest, Store

MAX_DEPTH = 50
"""How deep the lists, dicts and sets of a field may nest."""

Encoded = Any
"""A value in the tagged encoding: what `json.loads` can return."""


class Writer(NamedTuple):
    """The journal entry that wrote a field, and its author."""

    entry: int
    author: str


class Record:
    """An entity's state. Without a store it is an ordinary object that no runtime holds."""

    __slots__ = (
        "belongings",
        "entity",
        "hash",
        "home",
        "number",
        "store",
        "summary",
        "texts",
        "undone",
        "values",
        "writers",
    )
    _unnumbered = itertools.count(1)

    def __init__(self, entity: EntityBase) -> None:
        self.entity = entity
        self.values: dict[str, Any] = {}
        self.writers: dict[str, Writer] = {}
        self.store: Store | None = None
        self.home: EntityBase | None = None
        """For a copy that left a runtime, the copy of its world."""
        self.number = 0
        # Never the address, so that a plain set of entities iterates alike in every process.
        self.hash = next(self._unnumbered)
        self.undone = False
        self.summary: EntityDigest | None = None
        self.texts: TextDigests | None = None
        self.belongings: Any = None
        """What must live as long as it does, while the kernel tries whether it is garbage."""

    @property
    def kind(self) -> str:
        return shown_class(type(self.entity)).__name__

    @property
    def private(self) -> frozenset[str]:
        return schema_of(type(self.entity)).private

    @property
    def label(self) -> str:
        """A short public name: `village`, `ada` or `Notice#7`."""
        if self.store is not None and self.store.world is self.entity:
            return _label_of_world(type(self.entity))  # type: ignore[arg-type]
        name = self.values.get("name")
        if type(name) is str and name and "name" not in schema_of(type(self.entity)).private:
            return name
        return f"{self.kind}#{self.number}"


class Node:
    """A mutable value inside a field: its data, and where in the field it sits.

    A node without a record is a class constant.
    """

    __slots__ = (
        "boxed",
        "chunks",
        "data",
        "depth",
        "field",
        "key",
        "parent",
        "private",
        "rebuilt",
        "record",
        "twins",
    )

    def __init__(
        self, record: Record | None, field: str, private: bool, parent: Node | None, key: Any
    ) -> None:
        self.record = record
        self.field = field
        self.private = private
        self.parent = parent
        self.key = key
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.data: Any = None
        self.chunks: Chunks | None = None
        """The digests of a large container's parts, once it has been hashed."""
        self.rebuilt = 0
        """How often a rollback has rearranged a dict's data."""
        self.boxed = False
        """Whether there is, or has been, a Box anywhere inside it."""
        self.twins: list[Any] | None = None
        """What plain Python would have as this same object, had assignment not copied."""

    def mark_boxed(self) -> None:
        """There is a Box at this node."""
        node = self.parent
        while node is not None and not node.boxed:
            node.boxed, node = True, node.parent

    def child(self, key: Any) -> Node:
        return Node(self.record, self.field, self.private, self, key)


class Box:
    """A field's hold on a plain object.

    Most are tracked, and `node.data` is their reference. One that cannot be, such as an iterator,
    is kept encoded in `node.data`, as all are in a run of format 1. Code then gets a copy of it,
    which the transaction compares with the original afterwards.
    """

    __slots__ = ("node", "root")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.root: Root | None = None


class EntityBase:
    """The base of `Entity`: a slot for the entity's record."""

    __slots__ = ("__weakref__", "_record")


class Tracked:
    """The base of a field's lists, dicts and sets: a slot for the container's node."""

    __slots__ = ("_node",)


def _hide(cls: type, slot: str) -> tuple[Callable[[Any], Any], Callable[[Any, Any], None]]:
    """Take a slot off its class, so that only the holder of the result can reach it."""
    member = vars(cls)[slot]
    delattr(cls, slot)
    return member.__get__, member.__set__


record_of: Callable[[EntityBase], Record]
node_of: Callable[[Tracked], Node]
record_of, set_record = _hide(EntityBase, "_record")
node_of, set_node = _hide(Tracked, "_node")


def is_entity(value: object) -> bool:
    """Unlike `isinstance`, this is not fooled by a `__class__` property."""
    return issubclass(type(value), EntityBase)


def blank(cls: type[EntityBase]) -> Record:
    """A new entity with no field set, in no store."""
    record = Record(object.__new__(cls))
    set_record(record.entity, record)
    return record


@lru_cache(maxsize=64)
def _label_of_world(cls: type) -> str:
    return snake_case(shown_class(cls).__name__)


@lru_cache(maxsize=4096)
def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def refuse_undone(record: Record) -> Refused:
    return Refused(
        f"this {record.kind} does not exist: the code that created it was undone. Create it again."
    )
