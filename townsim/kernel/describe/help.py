"""Answers `x?` and `x??`: fields, methods, signatures and docs, but no values."""

import dataclasses
import inspect
import textwrap
from contextlib import suppress
from enum import Enum
from types import GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from townsim.kernel.cells.proxies import Bridged, Tool
from townsim.kernel.describe.names import (
    callable_text,
    columns_of,
    commented,
    first_line,
    is_a,
    is_function,
    is_listed,
    layout_of,
    privacy_of,
    type_of,
)
from townsim.kernel.guard.runtime_checks import original
from townsim.state.actions import Action
from townsim.state.arguments import type_text
from townsim.state.entity import EntityType, declared_members
from townsim.state.fields import Field
from townsim.state.permissions.rights import Rights
from townsim.state.permissions.sight import offered_views
from townsim.state.records import EntityBase, is_entity
from townsim.state.schema import schema_of, shown_class
from townsim.state.world import World
from townsim.util import own_annotations, return_hint

MAX_BRIEF = 15
"""With more methods than this, `x?` gives only their names."""
MAX_DOCUMENTED = 40
"""With more methods than this, `x??` gives only the first line of each one's doc."""
MAX_NAMES = 60
MAX_FULL = 500
_ABSENT: Any = object()


class _Member(NamedTuple):
    """One field or method in a listing."""

    name: str
    line: str
    doc: str = ""
    is_field: bool = False


def help_text(rights: Rights, text: str, full: bool, value: Any, attribute: str = "") -> str:
    """The answer to `text?`, or to `text??` if `full`, as far as these rights may see it."""
    if attribute:
        static = inspect.getattr_static(value, attribute, _ABSENT)
        if is_entity(value) and not rights.trusted and attribute not in dir(value):
            static = _ABSENT
        if isinstance(value, EntityType) and not rights.trusted and attribute not in dir(value):
            raise AttributeError(f"type object {value.__name__!r} has no attribute {attribute!r}")
        if _is_computed(static):
            member = _computed(text, static)
            return _with_doc(f"{member.line}  # property", member.doc, full)
        value = getattr(value, attribute)
    value = original(value)
    action = value.__func__ if type(value) is MethodType else value
    if isinstance(action, Action):
        usage = text + action.typed_usage.removeprefix(action.name)
        return _with_doc(f"@{action.role[:-1]} def {usage}", action.doc, full)
    if is_function(value):
        # A tool has no source or manual besides this text.
        return _with_doc(_definition(text, value), _doc(value), full or type(value) is Tool)
    cls = value if isinstance(value, type) else value.__class__
    if issubclass(cls, EntityBase):
        head = f"class {cls.__name__}" if value is cls else f"{text}: {cls.__name__}"
        mine = rights.trusted or value is rights.me or (value is cls and cls is type(rights.me))
        cls = cls if mine else shown_class(cls)
        # A character's docstring is its persona, which is its own business.
        doc = _doc(cls) if mine or not schema_of(cls).is_character else ""
        members = _of_entity(cls, mine=mine, sees_all=rights.trusted)
    else:
        head, members = _head(text, value), _of_object(value, cls)
        doc = _doc(value if isinstance(value, ModuleType) else cls)
        if cls.__module__ == "builtins" and not isinstance(value, type | ModuleType):
            doc = ""
        if issubclass(cls, Bridged):  # the proxy's docstring says nothing about the host's object
            doc = ""
        if is_a(value, "pandas", "DataFrame"):
            columns = columns_of(value, MAX_FULL if full else MAX_NAMES)
            members = [*(_Member(line, line, is_field=True) for line in columns), *members]
            doc = doc.partition("\n\n")[0]
    return "\n".join([_with_doc(head, doc, full), *_listing(text, members, full)])


def _head(text: str, value: Any) -> str:
    if isinstance(value, ModuleType):
        return f"module {value.__name__}"
    if isinstance(value, type):
        plain = issubclass(value, Enum)
        return f"class {value.__name__ if plain else callable_text(value.__name__, value)}"
    return commented(f"{text}: {type_of(value)}", layout_of(value, columns=0))


def _doc(thing: Any) -> str:
    if not isinstance(thing, type):
        return inspect.getdoc(thing) or ""
    doc = vars(thing).get("__doc__")
    made_up = not isinstance(doc, str) or doc.startswith(f"{thing.__name__}(")
    return "" if made_up else inspect.cleandoc(doc or "")


def _with_doc(line: str, doc: str, full: bool) -> str:
    shown = doc if full else doc.partition("\n\n")[0][:400]
    return "\n".join(filter(None, [line, textwrap.indent(shown.strip(), "    ")]))


def _definition(name: str, function: Any, *, method: bool = False) -> str:
    keyword = "async def" if inspect.iscoroutinefunction(function) else "def"
    return f"{keyword} {callable_text(name, function, method=method)}"


def _is_computed(static: Any) -> bool:
    """A property of any make. Slots and entities' fields only hold values."""
    holds = (MemberDescriptorType, Field, staticmethod, classmethod)
    is_tuple_field = type(static).__name__ == "_tuplegetter"
    if isinstance(static, holds) or is_tuple_field or callable(static):
        return False
    return hasattr(type(static), "__get__")


def _computed(name: str, static: Any) -> _Member:
    getter = getattr(static, "fget", None) or getattr(static, "func", None)
    hint = return_hint(getter)
    documented = getter is not None or isinstance(static, GetSetDescriptorType)
    return _Member(name, f"{name}: {type_text(hint)}", _doc(static) if documented else "")


def _of_entity(cls: type, *, mine: bool, sees_all: bool) -> list[_Member]:
    schema = schema_of(cls)
    members = [
        _Member(name, f"{name}: {type_text(field.hint)}", privacy_of(field), True)
        for name, field in schema.fields.items()
        if is_listed(field, mine=mine, sees_all=sees_all)
        and not (name == "simultaneous" and issubclass(cls, World))
    ]
    for name, member in declared_members(cls).items():
        members.append(_described(name, member, on_class=True))
    if mine or not schema.is_character:
        members.extend(
            _Member(name, f"@action def {action.typed_usage}", action.doc)
            for name, action in schema.actions.items()
        )
        members.extend(
            _Member(view.name, f"@view def {view.typed_usage}", view.doc)
            for view in offered_views(cls)
        )
    laws = (law for law in schema.laws if law.doc)
    return [*members, *(_Member("", f"# Law: {first_line(law.doc)}", "", True) for law in laws)]


def _declared_fields(cls: type) -> dict[str, _Member]:
    hints: dict[str, tuple[Any, str]] = {}
    if isinstance(model := getattr(cls, "__pydantic_fields__", None), dict):
        hints = {name: (field.annotation, field.description or "") for name, field in model.items()}
    elif dataclasses.is_dataclass(cls):
        hints = {field.name: (field.type, "") for field in dataclasses.fields(cls)}
    elif issubclass(cls, tuple):
        annotated = own_annotations(cls, as_text=True)
        hints = {name: (annotated.get(name, object), "") for name in getattr(cls, "_fields", ())}
    elif issubclass(cls, Enum):
        return {x.name: _Member(x.name, f"{x.name} = {x.value!r:.60}", "", True) for x in cls}
    return {
        name: _Member(name, f"{name}: {type_text(hint)}", doc, True)
        for name, (hint, doc) in hints.items()
    }


def _of_object(value: Any, cls: type) -> list[_Member]:
    declared = _declared_fields(cls)
    names = [name for name in dir(value) if isinstance(name, str) and not name.startswith("_")]
    if isinstance(value, ModuleType):
        held = vars(value)
        public = [name for name in held.get("__all__", names) if name in held]
        return [
            _described(name, held[name], on_class=False)
            for name in public
            if not isinstance(held[name], ModuleType)
        ]
    listed = set(names) if value is not cls else declared.keys()
    members = [member for name, member in declared.items() if name in listed and name[0] != "_"]
    # Every model has the same two dozen methods, and pandas lists columns and labels as attributes.
    common = next((dir(base) for base in cls.__mro__ if base.__name__ == "BaseModel"), [])
    is_table = cls.__module__.partition(".")[0] == "pandas"
    for name in names:
        if name in declared or name in common:
            continue
        static = inspect.getattr_static(value, name, _ABSENT)
        on_class = value is cls or static is inspect.getattr_static(type(value), name, None)
        if static is _ABSENT or (isinstance(static, MemberDescriptorType) and value is not cls):
            static, on_class = _ABSENT, False
            with suppress(Exception):  # an empty slot, or a name that `__dir__` only claims
                static = _ABSENT if is_table else getattr(value, name)
        if static is not _ABSENT:
            members.append(_described(name, static, on_class=on_class))
    return members


def _described(name: str, member: Any, *, on_class: bool) -> _Member:
    if on_class and _is_computed(member):
        return _computed(name, member)
    if isinstance(member, staticmethod | classmethod):
        on_class, member = isinstance(member, classmethod), member.__func__
    if isinstance(member, type):
        return _Member(name, f"class {name}", _doc(member))
    if is_function(member):
        return _Member(name, _definition(name, member, method=on_class), _doc(member))
    return _Member(name, f"{name}: {type_of(member)}", layout_of(member), True)


def _listing(text: str, members: list[_Member], full: bool) -> list[str]:
    fields = [member for member in members if member.is_field]
    others = [member for member in members if not member.is_field]
    most = MAX_FULL if full else MAX_NAMES
    # One over, since a table's own last line may be the count of its other columns.
    lines = [commented(field.line, first_line(field.doc)) for field in fields[: most + 1]]
    left_out = len(fields[most + 1 :]) + len(others[most:])
    if not full and len(others) > MAX_BRIEF:
        lines.append(", ".join(member.name for member in others[:most]))
        lines.append(f"# {text}.NAME? shows one, and {text}?? all.")
    elif full and len(others) <= MAX_DOCUMENTED:
        lines.extend(_with_doc(member.line, member.doc, full) for member in others)
    else:
        lines.extend(commented(member.line, first_line(member.doc)) for member in others[:most])
    if left_out:
        lines.append(f"# {left_out} more are left out.")
    return [textwrap.indent(line, "    ") for line in lines]
