"""What an entity class declares: its fields, actions and laws, and the types that they name."""

from __future__ import annotations

import sys
import typing
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from townsim.errors import Refused, WorldError

if TYPE_CHECKING:
    from townsim.state.actions import Action, Law, View
    from townsim.state.fields import Field

T = TypeVar("T")


class Declaration:
    """A field, action, view or law. Cells can reach these through the class, so they are frozen."""

    role: ClassVar[str]

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise Refused(f"a world's {self.role} cannot be altered.")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    @property
    def __dict__(self) -> Mapping[str, Any]:  # type: ignore[override]
        return MappingProxyType({})


class Disguised(type):
    """The mark on the metaclass of a class that agents take for its base."""

    root: ClassVar[type]
    """`Entity`, which tells such a base from a mixin."""


def shown_class(cls: type) -> type:
    """The class as agents know it."""
    if not isinstance(cls, Disguised):
        return cls
    entities = (base for base in cls.__mro__ if issubclass(base, Disguised.root))
    return next(base for base in entities if not isinstance(base, Disguised))


def true_name(cls: type) -> str:
    """The name under which a class was declared, whoever asks."""
    return cls.__qualname__.rpartition(".")[2] if isinstance(cls, Disguised) else cls.__name__


def settle(declaration: Declaration, **values: Any) -> None:
    """Set attributes of a declaration, which refuses ordinary assignment."""
    for name, value in values.items():
        object.__setattr__(declaration, name, value)


class Once(Generic[T]):
    """A `cached_property` for declarations, which hide the `__dict__` that the usual one needs."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute

    def __get__(self, declaration: Declaration | None, owner: type | None = None) -> T:
        if declaration is None:
            raise AttributeError(self.compute.__name__)
        value = self.compute(declaration)
        settle(declaration, **{self.compute.__name__: value})
        return value


@dataclass(frozen=True, slots=True)
class Schema:
    """The fields, actions and laws of one entity class, with those that it inherits."""

    fields: Mapping[str, Field]
    stored: Mapping[str, Field]
    """The fields, and the marks that townsim itself may put on an entity, which no one is shown."""
    actions: Mapping[str, Action]
    laws: tuple[Law, ...]
    tick_laws: tuple[Law, ...]
    is_character: bool
    private: frozenset[str]
    views: Mapping[str, View]
    opened: Mapping[str, Field]
    """The private fields that have a `visible_to`."""
    hidden: frozenset[str]


class _Schemas(dict[type, Schema]):
    """Each class's schema, which is made when it is first asked for."""

    def __missing__(self, cls: type) -> Schema:
        schema = self[cls] = _make_schema(cls)
        return schema


_schemas = _Schemas()
schema_of: Callable[[type], Schema] = _schemas.__getitem__
_classes: WeakValueDictionary[tuple[str, str], type] = WeakValueDictionary()
# Held strongly: a class that is named only in a quoted annotation has no other reference.
_neighbours: WeakKeyDictionary[type, dict[str, type]] = WeakKeyDictionary()


def defined_among(cls: type, variables: Mapping[str, Any]) -> None:
    """Remember the classes of the function call that defines this one, for its annotations."""
    near = {name: value for name, value in variables.items() if issubclass(type(value), type)}
    _neighbours[cls] = dict(near)
    prefix = cls.__qualname__.rpartition(".")[0]
    for other in near.values():
        if other in _neighbours and other.__qualname__.rpartition(".")[0] == prefix:
            _neighbours[other].setdefault(cls.__name__, cls)


def class_changed(cls: type) -> None:
    _schemas.clear()
    _classes[cls.__module__, cls.__qualname__] = cls


def known_classes() -> list[type]:
    return list(_classes.values())


def _make_schema(cls: type) -> Schema:
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, member in members.items():
        if isinstance(member, Declaration):
            found[member.role][name] = member
    laws = found["laws"].values()
    return Schema(
        fields=MappingProxyType(found["fields"]),
        stored=MappingProxyType(found["fields"] | found["marks"]),
        actions=MappingProxyType(found["actions"]),
        laws=tuple(law for law in laws if law.every == "change"),
        tick_laws=tuple(law for law in laws if law.every == "tick"),
        is_character=members.get("_is_character", False),
        private=frozenset(name for name, field in found["fields"].items() if field.private),
        views=MappingProxyType(found["views"]),
        opened=MappingProxyType({k: f for k, f in found["fields"].items() if f.visible_to}),
        hidden=frozenset(name for name, field in found["fields"].items() if field.hidden),
    )


def resolve_hint(hint: Any, owner: type, where: str, scope: dict[str, Any] | None = None) -> Any:
    """Evaluate the quoted names in an annotation.

    Entity classes are found even when they were defined inside a function, or imported only for
    the type checker.
    """
    if isinstance(hint, type):
        return hint
    if scope is None:
        scope = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    prefix = owner.__qualname__.rpartition(".")[0]
    known = list(_classes.items())
    names = {true_name(cls): cls for _, cls in known if true_name(cls) not in scope}
    names.update(
        (true_name(cls), cls)
        for (module, path), cls in known
        if module == owner.__module__
        and path.rpartition(".")[0] == prefix
        and (prefix or true_name(cls) not in scope)
    )
    names.update(_neighbours.get(owner, {}))
    names[true_name(owner)] = owner

    def holder() -> None: ...

    holder.__annotations__ = {"hint": hint}
    try:
        # A copy, because `typing` caches what a quoted name meant when the two are the same.
        return typing.get_type_hints(holder, dict(scope), names, include_extras=True)["hint"]
    except Exception as error:
        raise WorldError(f"the annotation of {where} cannot be understood: {error}") from None
