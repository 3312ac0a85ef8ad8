"""The metaclass of entities: turns annotations into fields, and keeps cells from altering them."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
from abc import ABCMeta
from typing import TYPE_CHECKING, Any, NoReturn

from townsim.errors import Refused, WorldError
from townsim.state.access import require_trust
from townsim.state.containers import stored
from townsim.state.fields import Field, Options, Required, private
from townsim.state.rights import WORLD, current
from townsim.state.schema import Declaration, class_changed, defined_among
from townsim.state.storage import Node

_ABSENT: Any = object()


def _annotations(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(cls)


def _options(value: Any, inherited: Field | None) -> Options:
    if isinstance(value, Options):
        return value
    # A subclass that only gives a new default must not publish a private field by accident.
    hidden = inherited is not None and inherited.private
    if value is Required and inherited is not None:
        return inherited.options
    if not isinstance(value, dataclasses.Field):
        return Options(value, private=hidden)
    if value.default_factory is not dataclasses.MISSING:
        return Options(default_factory=value.default_factory, private=hidden)
    if value.default is not dataclasses.MISSING:
        return Options(value.default, private=hidden)
    return Options(Required if value.init else None, private=hidden)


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
    declared = isinstance(value, dataclasses.Field)
    if name == "world" and annotation is not None and (value is Required or declared):
        _put(cls, name, _ABSENT)  # it only tells the type checker which world this is
    elif annotation is None:
        if declared or isinstance(value, Options):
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
        _put(cls, name, Field(cls, name, annotation, _options(value, inherited)))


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


class EntityType(ABCMeta):
    def __new__(
        mcs, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **kwargs: Any
    ) -> EntityType:
        require_trust("define a kind of entity")
        if "__eq__" in namespace:
            raise WorldError(f"{name} cannot define __eq__: an entity equals only itself.")
        body = {**namespace, "__slots__": (), "__dict__": property(_no_dict)}
        cls = super().__new__(mcs, name, bases, body, **kwargs)
        annotations = _annotations(cls)
        for key in {**annotations, **namespace}:
            if not key.startswith("__"):
                _declare(cls, key, annotations.get(key), namespace.get(key, Required))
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

    def __delattr__(cls, name: str) -> None:
        if name not in vars(cls):
            raise AttributeError(f"{cls.__name__} has no attribute {name} of its own")
        _alter(cls, name, _ABSENT)
