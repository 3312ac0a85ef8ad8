"""A class that a cell defined travels as a description if it has no code, and is made anew."""

import collections
import dataclasses
import enum
import keyword
from typing import Any, cast

from townsim.kernel.compiling import FILENAME
from townsim.state.rights import CELL_MODULE

Shape = tuple[str, str, list[tuple[str, dict[str, Any]]], dict[str, Any]]
"""The kind of class, its name, each field's name and options, and the class's options."""

_ENUMS: dict[str, Any] = {
    kind.__name__: kind for kind in (enum.Enum, enum.IntEnum, enum.StrEnum, enum.Flag, enum.IntFlag)
}
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "compare", "kw_only")
_CLASS_OPTIONS = ("eq", "order", "frozen", "unsafe_hash")
_TYPES = {kind.__name__: kind for kind in (bool, bytes, dict, float, int, list, set, str, tuple)}


def shape_of(cls: type[Any]) -> Shape | None:
    """None unless it is a dataclass, named tuple or enum that holds nothing but its fields."""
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
    """The names go into generated source, so they are checked. No annotation stays text."""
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
