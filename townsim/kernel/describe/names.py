"""Describes a session's names for its prompt: types, shapes and signatures, never the data."""

import dataclasses
import inspect
import itertools
import sys
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, get_args

from townsim.kernel.sessions import SessionState, SessionTable
from townsim.state.actions import Action, signature_text
from townsim.state.arguments import type_text
from townsim.state.census import Census
from townsim.state.entity import Entity, declared_members
from townsim.state.fields import Field
from townsim.state.objects.strategies import Unchanging
from townsim.state.permissions.sight import offered_views, own_links
from townsim.state.prompt import Prompt
from townsim.state.records import EntityBase, Record, is_entity, record_of
from townsim.state.schema import schema_of, shown_class
from townsim.state.store import Store
from townsim.state.world import SETTINGS, Character, World
from townsim.util import own_annotations, return_hint, signature_of

MAX_DOC = 400
MAX_LINE = 120

MAX_COLUMNS = 20
_SAMPLE = 50
_MAX_DEPTH = 2
_SEQUENCES = (list, tuple, set, frozenset, deque)


_number, _entity = attrgetter("number"), attrgetter("entity")


class Describer:
    """The writer of a session's reference: its names, and the classes that they lead to."""

    def __init__(self, store: Store, sessions: SessionTable) -> None:
        self.store = store
        self.sessions = sessions
        self._census = Census(store, public=True)
        self._changed = self._census.watch()
        self._public: dict[type, list[Record]] = {}
        self._facts: dict[object, ClassFacts] = {}

    def public(self) -> dict[type, list[Record]]:
        """The entities that public fields lead to from the shared names, by class."""
        self._census.update(self.sessions.shared_entities())
        if self._changed:
            for number in sorted(self._changed):
                self._list_or_unlist(number)
            listed = (item for item in self._public.items() if item[1])
            self._public = dict(sorted(listed, key=lambda item: item[1][0].number))
            self._changed.clear()
        return self._public

    def _list_or_unlist(self, number: int) -> None:
        is_member = number in self._census.members
        for records in self._public.values():
            at = bisect_left(records, number, key=_number)
            if at < len(records) and records[at].number == number:
                if not is_member:
                    del records[at]
                return
        if is_member:
            record = self.store.records[number]
            records = self._public.setdefault(shown_class(type(record.entity)), [])
            insort(records, record, key=_number)

    def own(self, session: SessionState) -> list[Record]:
        """The entities that the session was given, and those in its character's own fields."""
        me = session.rights.me
        values: list[Any] = [me, *map(session.namespace.get, session.descriptions)]
        given = map(record_of, filter(is_entity, values))
        records = [record for record in given if record.store and not record.undone]
        if me is not None:
            records += own_links(self.store, me)
        return list(dict.fromkeys(records))

    def of_classes(self, session: SessionState, own: list[Record]) -> "ClassFacts":
        """The facts on the classes that a session meets, as of the latest call of `public`."""
        me, trusted = session.rights.me, session.rights.trusted
        mine = None if me is None else type(me)
        classes = tuple(dict.fromkeys(map(type, map(_entity, own))))
        key = (mine, trusted, tuple(self._public), classes)
        if (facts := self._facts.get(key)) is None:
            met = (*([mine] if mine else []), *self._public, *map(shown_class, classes))
            facts = self._facts[key] = _facts_of(met, classes, mine, sees_all=trusted)
        return facts

    def classes(self, session: SessionState) -> dict[str, type]:
        """The classes that the session's reference shows, by name."""
        self.public()
        shown = self.of_classes(session, self.own(session)).shown
        return {cls.__name__: cls for cls in reversed(shown)}

    def reference(self, session: SessionState, classes: "ClassFacts") -> str:
        shared, me = self.sessions.shared, session.rights.me
        lines = [name_line("me", me, "you")] if me is not None else []
        aliased = "world" in shared and sum(x is self.store.world for x in shared.values()) > 1
        for name, value in shared.items():
            if name not in session.descriptions and not (name == "world" and aliased):
                lines.append(name_line(name, value, self.sessions.descriptions[name]))
        for name, description in session.descriptions.items():
            if name in session.namespace and not (name == "me" and me is not None):
                lines.append(name_line(name, session.namespace[name], description))
        if self.sessions.skill_registry.offers:
            lines += self.sessions.skill_registry.prompt_lines(session.name, session.plays)
        return "\n".join(filter(None, ["\n".join(lines), classes.text]))


class ClassFacts(NamedTuple):
    """What follows from the classes that a session meets, and so is the same for many sessions."""

    shown: list[type]
    text: str
    has_conditions: bool
    """False if none of them has a conditional action, or can reveal an entity that has one."""


def _facts_of(
    met: Sequence[type], own: Sequence[type], mine: type | None, *, sees_all: bool
) -> ClassFacts:
    shown = _with_related(met, mine)
    text = "\n".join(
        _entity_text(cls, mine=cls is mine, sees_all=sees_all)
        if issubclass(cls, EntityBase)
        else _value_type_text(cls)
        for cls in shown
    )
    has_conditions = any(
        schema.opened or schema.views or any(action.when for action in schema.actions.values())
        for schema in map(schema_of, (*met, *own))
    )
    return ClassFacts(shown, text, has_conditions)


# Lines for names and classes


def name_line(name: str, value: Any, description: str) -> str:
    description = " ".join(description.split())
    if is_entity(value) and not callable(value):
        return f"{name}: {type(value).__name__}{description and '  # '}{description}"
    if isinstance(value, Unchanging):
        return "\n".join(commented(*line) for line in value.prompt_lines(name))
    if isinstance(value, type) and issubclass(value, Enum) and name == value.__name__:
        return commented(_value_type_text(value), description)
    if is_function(value) or isinstance(value, type):
        keyword = "class" if isinstance(value, type) else "def"
        keyword = "async def" if inspect.iscoroutinefunction(value) else keyword
        return commented(
            f"{keyword} {callable_text(name, value)}", description or summary_of(value)
        )
    kind = value.__class__
    standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if layout := layout_of(value):
        description = f"{layout}. {description}" if description else layout
    elif not (description or standard) and summary_of(kind):
        description = first_line(kind.__doc__)
    return commented(f"{name}: {type_of(value)}", description)


def action_line(action: Action, prefix: str = "") -> str:
    return commented(prefix + action.typed_usage, summary_of(action.function))


def is_listed(field: Field, *, mine: bool, sees_all: bool = False) -> bool:
    """Whether a session is told that the field exists."""
    if field.hidden:
        return sees_all and field.annotation is not Prompt
    return mine or sees_all or not field.private or field.visible_to is not None


def privacy_of(field: Field) -> str:
    return "visible to some" if field.visible_to else "private" if field.private else ""


def _entity_text(cls: type, *, mine: bool, sees_all: bool) -> str:
    schema = schema_of(cls)
    # A character's docstring is its persona: its own agent has it, and the others must not.
    lines = [commented(f"class {cls.__name__}:", "" if schema.is_character else summary_of(cls))]
    for name, field in schema.fields.items():
        if is_listed(field, mine=mine, sees_all=sees_all) and not (
            name in SETTINGS and issubclass(cls, World)
        ):
            lines.append(commented(f"    {name}: {type_text(field.hint)}", privacy_of(field)))
    for name, member in declared_members(cls).items():
        if isinstance(member, property):
            hint = return_hint(member.fget)
            lines.append(commented(f"    {name}: {type_text(hint)}", summary_of(member)))
        else:
            text = callable_text(name, member, method=True)
            lines.append(commented(f"    def {text}", summary_of(member)))
    if mine or sees_all or not schema.is_character:
        always = (action for action in schema.actions.values() if action.when is None)
        lines.extend(action_line(action, "    @action def ") for action in always)
        lines.extend(action_line(view, "    @view def ") for view in offered_views(cls))
    lines.extend(
        f"    # Law: {summary_of(law.function)}" for law in schema.laws if law.function.__doc__
    )
    return "\n".join(lines)


def _value_type_text(cls: type) -> str:
    if issubclass(cls, Enum):
        return f"class {cls.__name__}(Enum): " + ", ".join(f"{m.name} = {m.value!r}" for m in cls)
    fields = ", ".join(f"{name}: {type_text(hint)}" for name, hint in _hints(cls).items())
    return commented(f"class {cls.__name__}: {fields}", summary_of(cls))


def _hints(cls: type) -> dict[str, Any]:
    if dataclasses.is_dataclass(cls):
        return {field.name: field.type for field in dataclasses.fields(cls)}
    return own_annotations(cls, as_text=True)


def _classes_in(hint: Any) -> Iterator[type]:
    if isinstance(hint, type) and hint not in (Entity, Character, World):
        named_tuple = issubclass(hint, tuple) and hasattr(hint, "_fields")
        has_fields = named_tuple or dataclasses.is_dataclass(hint) or hasattr(hint, "model_fields")
        if issubclass(hint, EntityBase | Enum) or has_fields:
            yield shown_class(hint)
    for argument in get_args(hint):
        yield from _classes_in(argument)


def _with_related(classes: Iterable[type], mine: type | None) -> list[type]:
    """The classes, and those that their visible fields and actions name."""
    found = list(dict.fromkeys(classes))
    for cls in found:
        if issubclass(cls, EntityBase):
            schema = schema_of(cls)
            hints = [f.hint for f in schema.fields.values() if is_listed(f, mine=cls is mine)]
            hints.extend(h for action in schema.actions.values() for h in action.hints.values())
            for view in offered_views(cls):
                hints.extend([*view.hints.values(), view.returns])
        else:
            hints = list(_hints(cls).values())
        related = itertools.chain.from_iterable(map(_classes_in, hints))
        found.extend(kind for kind in dict.fromkeys(related) if kind not in found)
    # A hidden class has its base's name, and its own agent needs no second class of that name.
    return [cls for cls in found if mine is None or cls is mine or cls is not shown_class(mine)]


def value_classes(hint: Any) -> list[type]:
    """The enums and records that code needs in order to make a value of this type."""
    classes = [cls for cls in _classes_in(hint) if not issubclass(cls, EntityBase)]
    return [cls for cls in _with_related(classes, None) if not issubclass(cls, EntityBase)]


def summary_of(thing: Any) -> str:
    """A docstring on one line. An inherited one says nothing about this class."""
    doc = vars(thing).get("__doc__") if isinstance(thing, type) else getattr(thing, "__doc__", "")
    text = " ".join(doc.split()) if isinstance(doc, str) else ""
    if isinstance(thing, type) and text.startswith(f"{thing.__name__}("):
        return ""  # made up by dataclass or namedtuple
    return text if len(text) <= MAX_DOC else text[: MAX_DOC - 1] + "…"


def first_line(doc: str) -> str:
    line = " ".join(doc.strip().partition("\n")[0].split())
    return line if len(line) <= MAX_LINE else line[: MAX_LINE - 1] + "…"


def is_function(value: Any) -> bool:
    """Whether the value is a function, or presents itself as one by having a signature."""
    if isinstance(value, type) or not callable(value):
        return False
    if inspect.isroutine(value) or isinstance(value, partial) or is_a(value, "numpy", "ufunc"):
        return True
    marks = ("__signature__", "__wrapped__")
    return any(inspect.getattr_static(value, mark, None) is not None for mark in marks)


def commented(line: str, *remarks: str) -> str:
    comment = " ".join(filter(None, remarks))
    return f"{line}  # {comment}" if comment else line


def callable_text(name: str, function: Any, *, method: bool = False) -> str:
    try:
        signature = signature_of(function)
    except (TypeError, ValueError):
        return f"{name}(...)"
    parameters = list(signature.parameters.values())[1 if method else 0 :]
    return signature_text(name, signature.replace(parameters=parameters), {})


# Types and shapes of values


def is_a(value: Any, module: str, name: str) -> bool:
    """Whether the value is of a library's class, without importing that library."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _dtype(dtype: Any) -> str:
    text = str(dtype)
    return text if len(text) <= 40 and text.isprintable() else str(dtype.name)[:40]


def columns_of(frame: Any, most: int) -> list[str]:
    pairs = zip(frame.columns[:most].tolist(), frame.dtypes.iloc[:most], strict=True)
    shown = [f"{_label(name)}: {_dtype(dtype)}" for name, dtype in pairs]
    more = frame.shape[1] - most
    return [*shown, f"and {more} more"] if more > 0 else shown


def _label(name: Any) -> str:
    text = repr(name)
    return text if len(text) <= 60 else text[:59] + "…"


def layout_of(value: Any, columns: int = MAX_COLUMNS) -> str:
    """The shape and types of a table or an array. Empty for anything else."""
    if is_a(value, "pandas", "DataFrame"):
        levels = ", ".join(_label(name) for name in value.index.names[:5] if name is not None)
        parts = [
            f"shape {value.shape}",
            levels and f"index {levels}",
            columns and value.shape[1] and f"columns {{{', '.join(columns_of(value, columns))}}}",
        ]
        return ", ".join(str(part) for part in parts if part)
    kinds = [("numpy", "ndarray"), ("pandas", "Series"), ("pandas", "Index")]
    kinds += [("scipy.sparse", "sparray"), ("scipy.sparse", "spmatrix")]
    if any(is_a(value, *kind) for kind in kinds):
        # The width of numpy's text is that of the longest value, which is data.
        text = getattr(value.dtype, "char", "") == "U"
        return f"shape {value.shape}, dtype {'str' if text else _dtype(value.dtype)}"
    return ""


def type_of(value: Any, depth: int = 0) -> str:
    """A value's type, with those of a container's first items. A length would vary by step."""
    kind = value.__class__
    name: str = "None" if value is None else kind.__name__
    if depth == _MAX_DEPTH or kind.__module__ not in ("builtins", "collections"):
        return name
    if issubclass(kind, dict) and value:
        return f"{name}[{_union(value, depth)}, {_union(value.values(), depth)}]"
    if issubclass(kind, _SEQUENCES) and value:
        return f"{name}[{_union(value, depth)}{', ...' if kind is tuple else ''}]"
    return name


def _union(items: Iterable[Any], depth: int) -> str:
    names = {type_of(item, depth + 1) for item in itertools.islice(items, _SAMPLE)}
    # An empty list among lists of numbers says nothing more.
    names -= {name.partition("[")[0] for name in names if "[" in name}
    ordered = sorted(names, key=lambda name: (name == "None", name))
    return " | ".join(ordered) if len(names) <= 3 else "object"
