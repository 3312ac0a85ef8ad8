"""`Entity`, the base of everything in a world, and the metaclass that gives it its fields."""

from __future__ import annotations

import dataclasses
import inspect
import re
import reprlib
import sys
from abc import ABCMeta
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, SupportsIndex, dataclass_transform

from townsim.errors import Refused, UsageError, WorldError
from townsim.state.codec.encoding import PRIMITIVE_TYPES, is_scalar
from townsim.state.containers.values import stored
from townsim.state.fields import Audience, Declared, Field, Options, Required, private
from townsim.state.permissions import disguise
from townsim.state.permissions.access import require_trust
from townsim.state.permissions.rights import WORLD, authority, current
from townsim.state.prompt import Prompt
from townsim.state.records import EntityBase, Node, Record, blank, is_entity, record_of
from townsim.state.schema import (
    Declaration,
    Disguised,
    class_changed,
    defined_among,
    schema_of,
    shown_class,
)
from townsim.util import did_you_mean, own_annotations

_ABSENT: Any = object()

_members_of = vars(type)["__dict__"].__get__

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60


def _declared(cls: type, annotation: Any, value: Any, inherited: Field | None) -> Declared:
    if isinstance(value, Declared):
        return value
    if value is Required and inherited is not None:
        return Declared(inherited.options, inherited.audience)
    options = _defaults(value)
    if (
        annotation is Prompt
        or isinstance(options.default, Prompt)
        or options.default_factory is Prompt
    ):
        return Declared(options._replace(private=True), Audience(hidden=True))
    if inherited is None:
        return Declared(options._replace(private=isinstance(cls, Disguised)))
    # A subclass that only gives a new default must not publish a private field by accident.
    return Declared(options._replace(private=inherited.private), inherited.audience)


def _defaults(value: Any) -> Options:
    if not isinstance(value, dataclasses.Field):
        return Options(value)
    if value.default_factory is not dataclasses.MISSING:
        return Options(default_factory=value.default_factory)
    if value.default is not dataclasses.MISSING:
        return Options(value.default)
    return Options(Required if value.init else None)


def _is_method(value: Any, name: str) -> bool:
    if isinstance(value, Declaration):
        return not isinstance(value, Field)
    defined_here = inspect.isfunction(value) and value.__qualname__.endswith(f".{name}")
    return defined_here or isinstance(value, property)


def _declare(cls: type, name: str, annotation: Any, value: Any) -> None:
    where = f"{cls.__name__}.{name}"
    above = next((vars(base)[name] for base in cls.__mro__[1:] if name in vars(base)), None)
    inherited = above if isinstance(above, Field) else None
    if re.match(r"(\w+\.)?ClassVar\b", str(annotation)):
        annotation = None
    elif annotation is None and inherited:
        annotation = inherited.annotation
    elif annotation is None and isinstance(value, Prompt):
        annotation = Prompt
    declared = isinstance(value, dataclasses.Field)
    if name == "world" and annotation is not None and (value is Required or declared):
        _put(cls, name, _ABSENT)  # it only tells the type checker which world this is
    elif annotation is None:
        if declared or isinstance(value, Declared):
            raise WorldError(f"{where} needs a type annotation to be a field.")
        if value is not Required:
            _put(cls, name, value)
    elif getattr(above, "reserved", False) or name == "world":
        raise WorldError(f"{where} is kept by townsim. Give your field another name.")
    elif _is_method(value, name) or (_is_method(above, name) and not isinstance(above, property)):
        raise WorldError(f"{where} is both a field and a method. Give one another name.")
    elif value is private:
        raise WorldError(f"{where} must call private: write private() or private(default=...).")
    else:
        _put(cls, name, Field(cls, name, annotation, *_declared(cls, annotation, value, inherited)))


def _put(cls: type, name: str, value: Any) -> None:
    if type(value) in (list, dict, set) and not name.startswith("__"):
        # Shared by all instances and outside every transaction, so it must not change.
        value = stored(value, Node(None, f"{cls.__name__}.{name}", False, None, None))
    if value is not _ABSENT:
        type.__setattr__(cls, name, value)
    elif name in vars(cls):
        type.__delattr__(cls, name)
    class_changed(cls)


def _alter(cls: type, name: str, value: Any) -> None:
    rights, txn = require_trust(f"alter the class {cls.__name__}"), current.get()
    if name == "__dataclass_params__":
        raise WorldError(f"{cls.__name__} is an entity, which needs no @dataclass. Remove it.")
    if not name.startswith(("__", "_abc_")):
        where = f"{cls.__name__}.{name}"
        if isinstance(getattr(cls, name, None), Field) and not isinstance(value, Field):
            raise Refused(f"{where} is a field. Set it on an entity, not on the class.")
        if rights is WORLD:
            raise Refused(f"{where} is not saved with the world. Keep what changes in a field.")
        if txn is not None:
            txn.undo.append((_put, cls, name, vars(cls).get(name, _ABSENT)))
    _put(cls, name, value)


def _no_dict(entity: object) -> NoReturn:
    """A plain mixin would bring a `__dict__`, in which state would escape the transactions."""
    raise AttributeError(f"a {type(entity).__name__} has no __dict__. Print it to see its fields")


RULE_BASED = "_rule_based_"
"""Marks a class with `rule_based=True`. As an attribute, it goes with a class that is pickled."""


class EntityType(ABCMeta):
    """The metaclass of entities. It turns annotations into fields, and keeps cells from altering an
    entity class.
    """

    def __new__(
        mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **kwargs: Any
    ) -> EntityType:
        require_trust("define a kind of entity")
        if "__eq__" in namespace:
            raise WorldError(f"{name} cannot define __eq__: an entity equals only itself.")
        body = {**namespace, "__slots__": (), "__dict__": property(_no_dict)}
        # A world's own `__init_subclass__` may take a keyword of the same name.
        is_ours = not any(
            "__init_subclass__" in vars(x)
            for b in bases
            for x in b.__mro__[:-1]
            if x is not Generic
        )
        if is_ours and kwargs.pop("hidden", False):
            mcs = HiddenType
        if is_ours and kwargs.pop("rule_based", False):
            body[RULE_BASED] = True
        if issubclass(mcs, Disguised):
            body["__getattribute__"] = disguise.instance_attribute
        cls = super().__new__(mcs, name, bases, body, **kwargs)
        annotations = own_annotations(cls)
        for key in {**annotations, **namespace}:
            if not key.startswith("__"):
                _declare(cls, key, annotations.get(key), namespace.get(key, Required))
        if hidden := {k for k, x in vars(cls).items() if isinstance(x, Field) and x.hidden}:
            hints = own_annotations(cls, as_text=True).items()  # which any cell may read
            type.__setattr__(cls, "__annotations__", {k: x for k, x in hints if k not in hidden})
        if isinstance(cls, Disguised):
            disguise.disguise(cls)
        class_changed(cls)
        if "<locals>" in cls.__qualname__:
            defined_among(cls, sys._getframe(1).f_locals)
        return cls

    if not TYPE_CHECKING:  # type checkers must go on using the fields as the signature

        def __call__(cls, /, *args, **fields):
            """A constructor that fails leaves no half-made entity, even if its error is caught."""
            txn = current.get()
            if txn is None:
                return super().__call__(*args, **fields)
            savepoint = txn.savepoint()
            try:
                return super().__call__(*args, **fields)
            except BaseException:
                txn.roll_back(savepoint)
                raise

    def __setattr__(cls, name: str, value: Any) -> None:
        _alter(cls, name, value)

    @property  # type: ignore[misc]
    def __dict__(cls) -> Mapping[str, Any]:  # type: ignore[override]
        members: Mapping[str, Any] = _members_of(cls)
        if disguise.is_asked_by_agent():
            hidden = schema_of(cls).hidden
            return {name: member for name, member in members.items() if name not in hidden}
        return members

    def __dir__(cls) -> Iterable[str]:
        return _names(cls) if disguise.is_stranger(cls) else super().__dir__()

    def __delattr__(cls, name: str) -> None:
        if name not in vars(cls):
            raise AttributeError(f"{cls.__name__} has no attribute {name} of its own")
        _alter(cls, name, _ABSENT)


class HiddenType(EntityType, Disguised):
    """The metaclass of a class that is declared with `hidden=True`, and of its subclasses."""

    __getattribute__ = disguise.class_attribute

    def __repr__(cls) -> str:
        return type.__repr__(shown_class(cls) if disguise.is_stranger(cls) else cls)

    def __dir__(cls) -> Iterable[str]:
        return _names(shown_class(cls)) if disguise.is_stranger(cls) else type.__dir__(cls)


def _names(cls: type) -> list[str]:
    """`dir` of a class, as an agent gets it."""
    return [name for name in type.__dir__(cls) if name not in schema_of(cls).hidden]


@dataclass_transform(
    kw_only_default=True, eq_default=False, field_specifiers=(private, dataclasses.field)
)
class Entity(EntityBase, metaclass=EntityType):
    """An object of the world. Its annotated attributes are fields, given as keyword arguments.

    Inside a runtime every change to a field is checked, attributed and can be undone. Outside one
    an entity is an ordinary object.

    Agents take a subclass that is declared as `class Bot(User, hidden=True)` for its base. Its name
    and docstring, and the fields and methods that it adds, show only to an agent that plays it.
    """

    def __new__(cls, /, *args: Any, **fields: Any) -> Self:
        txn = current.get()
        record = blank(cls)
        require_trust(f"create a {cls.__name__}")
        if txn is not None:
            if txn.read_only:
                raise Refused(
                    f"a {cls.__name__} cannot be created here: {txn.read_only} may only read."
                )
            txn.create(record)
            record.hash = record.number
        return record.entity  # type: ignore[return-value]

    def __init__(self, /, *args: Any, **values: Any) -> None:
        kind = type(self).__name__
        fields = schema_of(type(self)).fields
        if args:
            raise TypeError(f"{kind} takes keyword arguments only: {', '.join(fields)}")
        for name in values:
            if name not in fields:
                raise TypeError(no_such_field(type(self), name))
        record = record_of(self)
        first = None if record.store is None else record.store.unlogged_from
        is_unlogged = first is not None and record.number >= first and not record.values
        for name, field in fields.items():
            if name not in values and field.required:
                raise TypeError(f"{kind} needs a value for {name}")
            value = values[name] if name in values else field.default()
            if is_unlogged:
                set_unlogged(record, field, value, is_default=name not in values)
            else:
                field.__set__(self, value)
        if hasattr(self, "__post_init__"):
            self.__post_init__()

    @property
    def world(self) -> Any:
        """The `World` of the runtime that holds this entity."""
        record = record_of(self)
        world = record.home if record.store is None else record.store.world
        if world is None:
            raise UsageError(f"this {record.kind} is not in a runtime that has a World.")
        return world

    def __setattr__(self, name: str, value: Any) -> None:
        member: Any = schema_of(type(self)).fields.get(name)
        if member is not None and not member.private:
            return member.__set__(self, value)  # type: ignore[no-any-return]
        member = member or getattr(type(self), name, None)
        if isinstance(member, Field):
            if member.private and not _knows(self, name):
                require_trust(f"set {type(self).__name__}.{name}")
            member.__set__(self, value)
        elif isinstance(member, property):
            object.__setattr__(self, name, value)
        else:
            require_trust(f"set {type(self).__name__}.{name}")
            raise AttributeError(
                f"{no_such_field(type(self), name)} A field is declared in the class, with a type."
            )

    def __dir__(self) -> Iterable[str]:
        return [name for name in object.__dir__(self) if _knows(self, name)]

    def __hash__(self) -> int:
        return record_of(self).hash

    def __repr__(self) -> str:
        """Public fields only, whoever asks, since the text may be shown to anyone."""
        record = record_of(self)
        if record.undone:
            return f"<{record.kind} whose creation was undone>"
        fields = schema_of(shown_class(type(self))).fields
        public = [name for name in record.values if name in fields and not fields[name].private]
        shown = ", ".join(f"{name}={brief(getattr(self, name))}" for name in public)
        return f"{record.kind}({shown})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        require_trust(f"copy a {type(self).__name__}")
        state = {name: getattr(self, name) for name in record_of(self).values}
        return Entity.__new__, (type(self),), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)


Disguised.root = Entity


def set_unlogged(record: Record, field: Field, value: Any, *, is_default: bool = False) -> None:
    """Give a field its first value, with no undo step and no change on record."""
    if type(value) not in PRIMITIVE_TYPES and not _is_flat_tuple(value, record):
        node, txn = Node(record, field.name, field.private, None, None), current.get()
        assert txn is not None
        # An empty default has no other name that is worth the room to remember it.
        is_empty = is_default and type(value) in (list, dict, set) and not value
        with txn.aliases.off() if is_empty else nullcontext():
            value = stored(value, node)
    record.values[field.name] = value


def _is_flat_tuple(value: Any, holder: Record) -> bool:
    """Whether it is a tuple of nothing but entities that the holder may refer to."""
    if type(value) is not tuple:
        return False
    for item in value:
        if not is_entity(item) or (other := record_of(item)).store is not holder.store:
            return False
        if other.undone:
            return False
    return True


def _knows(entity: Entity, name: str) -> bool:
    """Whether the running code may learn that the entity has an attribute, which it has."""
    cls = type(entity)
    if name in schema_of(cls).hidden:
        return authority(current.get()).trusted
    shown = shown_class(cls)
    return shown is cls or hasattr(shown, name) or not disguise.is_stranger(entity)


def brief(value: Any, depth: int = 0) -> str:
    """A value in a few words, with entities by their labels."""
    if is_entity(value):
        record = record_of(value)
        return f"<{record.label if record.store else record.values.get('name', record.kind)}>"
    if isinstance(value, dict | list | set | frozenset) or type(value) is tuple:
        if len(value) > 8 or (depth > 1 and value):
            return f"<{value.__class__.__name__} of {len(value)}>"
        if isinstance(value, dict):
            pairs = (f"{brief(k, depth + 1)}: {brief(v, depth + 1)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        ends = "[]" if isinstance(value, list) else "()" if type(value) is tuple else "{}"
        items = ", ".join(brief(item, depth + 1) for item in value)
        return f"{ends[0]}{items}{ends[1]}" if value else repr(value)
    if is_scalar(value):
        return _brief.repr(value)
    return f"<{type(value).__name__}>"


def no_such_field(cls: type, name: str) -> str:
    fields = schema_of(cls).fields
    hint = did_you_mean(name, fields) or f" It has: {', '.join(fields) or 'none'}."
    return f"{cls.__name__} has no field {name}.{hint}"


def declared_members(cls: type) -> dict[str, Any]:
    """The public methods and properties that a world's author added to a class."""
    members: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        members.update(vars(base))
    ours = {
        name
        for base in cls.__mro__
        if base.__module__.startswith("townsim.state")
        for name in vars(base)
    }
    return {
        name: member
        for name, member in members.items()
        if not name.startswith("_")
        and name not in ours
        and not isinstance(member, Declaration)
        and (inspect.isfunction(member) or isinstance(member, property))
    }
