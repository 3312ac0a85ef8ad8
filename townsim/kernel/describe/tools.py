"""Describes what a session can call as tools with JSON schemas, for a model that writes no code."""

import builtins
import inspect
import random
import typing
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import cached_property
from itertools import chain
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from townsim.kernel.cells.proxies import Bridged, Tool
from townsim.kernel.describe.names import Describer, action_line, summary_of
from townsim.kernel.sessions import SessionState, SessionTable
from townsim.protocol import ActionSpec, Parameter, Skill
from townsim.state.actions import Action
from townsim.state.arguments import TypeCheck, type_text
from townsim.state.objects.methods import actions_of
from townsim.state.objects.strategies import Unchanging
from townsim.state.permissions.rights import WORLD, has_author, run_as
from townsim.state.permissions.sight import offered_views, revealed
from townsim.state.records import EntityBase, Record, is_entity, record_of
from townsim.state.schema import schema_of, shown_class
from townsim.state.transaction import Transaction
from townsim.util import signature_of

MAX_LISTED = 50
"""Of more targets than this for one parameter, a seeded sample is offered."""
MAX_OWNERS = 20
"""Of more entities of one class than this, the actions of a seeded sample are offered."""

MAX_METHODS = 30
"""An object with more, such as a DataFrame, is data and not an API."""


_SIMPLE = {int: "integer", float: "number", bool: "boolean", str: "string"}
_TYPES = {
    name: getattr(builtins, name)
    for name in ("str", "int", "float", "bool", "list", "dict", "tuple", "set")
}
_SCOPE = {**_TYPES, "Literal": typing.Literal, "Any": Any, "type": type, "__builtins__": {}}


class AvailableActions:
    """The actions that one session can take now, with the values that they accept."""

    def __init__(self, describer: Describer, session: SessionState, txn: Transaction) -> None:
        self.public = describer.public()
        self.own = describer.own(session)
        self._rights = session.rights
        self.classes = describer.of_classes(session, self.own)
        self._shared = describer.sessions.shared
        self.me = session.rights.me
        self.txn = txn

    @cached_property
    def names(self) -> dict[int, str]:
        return {id(value): name for name, value in reversed(self._shared.items())}

    @cached_property
    def revealed(self) -> list[Record]:
        """The entities that only `visible_to` fields and views lead to."""
        classes = [*self.public, *(type(record.entity) for record in self.own)]
        if not any(schema_of(cls).opened or schema_of(cls).views for cls in classes):
            return []
        return revealed(self.txn, self._rights, chain(self.own, *self.public.values()))

    def _actions(self) -> Iterator[tuple[Record, Action]]:
        owners = [] if self.me is None else [record_of(self.me)]
        for cls, records in self.public.items():
            if _serves_all(cls):
                owners.extend(_sample(records, MAX_OWNERS))
        owners.extend(r for r in self.own if _serves_all(type(r.entity)))
        revealed = [r for r in self.revealed if _serves_all(type(r.entity))]
        for record in dict.fromkeys([*owners, *_sample(revealed, MAX_OWNERS)]):
            cls = type(record.entity)
            cls = cls if record.entity is self.me else shown_class(cls)
            for action in (*schema_of(cls).actions.values(), *offered_views(cls)):
                yield record, action

    def conditional_lines(self) -> list[str]:
        """One line for each conditional action that is possible now."""
        if not self.classes.has_conditions:
            return []
        owners: dict[tuple[Action, str], list[str]] = {}
        for record, action in self._actions():
            if not (action.when and action.is_open(self.txn, record.entity)):
                continue
            name = "me" if record.entity is self.me else self.names.get(id(record.entity))
            labels = owners.setdefault((action, name or record.kind), [])
            labels.extend([] if name else [record.label])
        return [
            action_line(action, f"{owner}.") + (f" (on {', '.join(labels)})" if labels else "")
            for (action, owner), labels in owners.items()
        ]

    def specs(self, *, lasting: bool) -> list[ActionSpec]:
        """The actions that are possible now and, with `lasting`, the others too."""
        specs = []
        every = ((r, action, action.is_open(self.txn, r.entity)) for r, action in self._actions())
        actions = [(r, action, is_open) for r, action, is_open in every if is_open or lasting]
        owners = _labelled((record for record, _, _ in actions), self.names)
        labels = {number: label for label, number in owners.items()}
        for record, action, is_open in actions:
            parameters = self._parameters(record, action, is_open=is_open)
            if parameters is None:
                continue
            possible = is_open and all(p.schema for p in parameters if p.required)
            if possible or lasting:
                kept = [p for p in parameters if p.schema or lasting]
                spec = ActionSpec(
                    action.name,
                    summary_of(action.function),
                    kept,
                    kind=record.kind,
                    possible=possible,
                )
                if record.entity is not self.me:
                    spec.owner, spec.number = labels[record.number], record.number
                specs.append(spec)
        return specs

    def _parameters(
        self, record: Record, action: Action, *, is_open: bool
    ) -> list[Parameter] | None:
        """The action's parameters, or None if a required one cannot be described.

        One that has no allowed value just now has an empty schema.
        """
        result = []
        for name, declared in action.signature.parameters.items():
            if declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
                continue
            parameter = Parameter(name, {}, required=declared.default is declared.empty)
            parameter.positional = declared.kind is declared.POSITIONAL_ONLY
            if self._fill(parameter, record, action, is_open=is_open):
                result.append(parameter)
            elif parameter.required:
                return None
        return result

    def _fill(self, parameter: Parameter, record: Record, action: Action, *, is_open: bool) -> bool:
        item = _item_hint(action.hints[parameter.name])
        many = item is not None
        hint = item if many else action.hints[parameter.name]
        kinds = _entity_kinds(hint)
        if not kinds and parameter.name not in action.options:
            parameter.schema = json_schema(action.checks[parameter.name]) or {}
            return bool(parameter.schema)
        label = {"type": ["string", "null"] if type(None) in get_args(hint) else "string"}
        lasting = label if kinds else json_schema(TypeCheck(hint)) or {}
        parameter.lasting_schema = {"type": "array", "items": lasting} if many else lasting
        if not is_open:  # its `options` may count on its `when`
            return True
        values: Sequence[Any]
        if parameter.name in action.options:
            lister = action.options[parameter.name]
            values = run_as(self.txn, WORLD, lambda: list(lister(record.entity)))
            values = _sample(values, MAX_LISTED)
        else:
            groups = [rs for cls, rs in self.public.items() if issubclass(cls, kinds)]
            pool = [r for group in groups for r in _sample(group, MAX_LISTED)]
            pool.extend(r for r in (*self.own, *self.revealed) if isinstance(r.entity, kinds))
            values = [r.entity for r in _sample(list(dict.fromkeys(pool)), MAX_LISTED)]
        parameter.targets = _labelled((record_of(v) for v in values if is_entity(v)), self.names)
        listed = [v.value if isinstance(v, Enum) else v for v in values if not is_entity(v)]
        if kinds and type(None) in get_args(hint) and None not in listed:
            listed.append(None)
        encoded = [self.txn.store.encoder().encode(value) for value in listed]
        options = [*parameter.targets, *(v for v in encoded if type(v) is not dict)]
        if options:
            schema = {"enum": options}
            parameter.schema = {"type": "array", "items": schema} if many else schema
        return True


def _serves_all(cls: type) -> bool:
    """Whether the class has actions or views that any session may call."""
    schema = schema_of(cls)
    return bool(schema.actions or schema.views) and not schema.is_character


def _sample(items: Sequence[Any], most: int) -> Sequence[Any]:
    if len(items) <= most:
        return items
    return [items[index] for index in sorted(random.sample(range(len(items)), most))]


def _labelled(records: Iterable[Record], names: dict[int, str]) -> dict[str, int]:
    """Entities' numbers by label. An entity with no name of its own goes by its shared name."""
    labels: dict[str, int] = {}
    for record in dict.fromkeys(records):
        label = record.label
        if label == f"{record.kind}#{record.number}":
            label = names.get(id(record.entity), label)
        labels[f"{label}#{record.number}" if label in labels else label] = record.number
    return labels


def _item_hint(hint: Any) -> Any:
    """What a list holds, also if the list is optional. None for any other hint."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _item_hint(parts[0])
    if origin in (Union, UnionType) and len(parts) == 2 and type(None) in parts:
        return _item_hint(parts[parts[0] is type(None)])
    return parts[0] if origin in (list, Sequence, Iterable) and parts else None


def _entity_kinds(hint: Any) -> tuple[type, ...]:
    """The classes of a hint that stands for one entity, or perhaps None."""
    if get_origin(hint) is Annotated:
        return _entity_kinds(get_args(hint)[0])
    parts = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return tuple(part for part in parts if isinstance(part, type) and issubclass(part, EntityBase))


# Functions, methods and skills


def function_specs(sessions: SessionTable, session: SessionState) -> list[ActionSpec]:
    """The session's functions, its plain objects' methods and its skills, as tools."""
    given = {name: session.namespace.get(name) for name in session.descriptions}
    found = (
        x for name, value in (sessions.shared | given).items() for x in _callables(name, value)
    )
    specs = [spec for spec in (_function_spec(*each) for each in found) if spec is not None]
    return [*specs, *_skill_specs(sessions, session)]


def _callables(name: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    if type(value) is Tool or inspect.isroutine(value):
        yield "", name, value
    elif issubclass(type(value), Bridged):
        yield from ((name, method, getattr(value, method)) for method in dir(value))
    elif (actions := actions_of(value)) is not None:
        yield from (
            (name, method, inspect.unwrap(getattr(value, method), stop=inspect.ismethod))
            for method in sorted(actions)
        )
    elif not is_entity(value) and not isinstance(value, type | Unchanging):
        members = inspect.getmembers_static(type(value), inspect.isfunction)
        methods = [method for method, _ in members if not method.startswith("_")]
        if len(methods) <= MAX_METHODS and not hasattr(type(value), "model_fields"):
            yield from ((name, method, getattr(value, method)) for method in methods)


def _function_spec(owner: str, name: str, function: Any) -> ActionSpec | None:
    try:
        signature = signature_of(function)
    except (TypeError, ValueError):
        return None
    parameters = []
    for each in signature.parameters.values():
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            schema, required = _schema(each.annotation, function), each.default is each.empty
            if schema is not None:
                positional = each.kind is each.POSITIONAL_ONLY
                parameters.append(Parameter(each.name, schema, required, positional=positional))
            elif required:
                return None
    kind = type(function.__self__).__name__ if owner and inspect.ismethod(function) else ""
    return ActionSpec(name, summary_of(function), parameters, owner, kind=kind)


def _schema(hint: Any, function: Any) -> dict[str, Any] | None:
    plain = getattr(function, "__func__", function)
    if has_author(plain) or has_author(inspect.unwrap(plain)):
        # No rule has looked inside the quotes of an agent's annotation, so it is never run.
        hint = _TYPES.get(type_text(hint).partition("[")[0], Any)
    elif isinstance(hint, str):  # quoted, or a bridge's, which is known by its text alone
        try:
            hint = eval(hint, dict(getattr(function, "__globals__", _SCOPE)))
        except Exception:
            hint = Any
    return None if hint == type | None else json_schema(TypeCheck(hint))


def _skill_specs(sessions: SessionTable, session: SessionState) -> Iterator[ActionSpec]:
    def one_of(parameter: str, skills: list[Skill]) -> Parameter:
        return Parameter(parameter, {"type": "string", "enum": [s.name for s in skills]}, True)

    offered = list(sessions.skill_registry.offered(session.name, session.plays).values())
    if offered:
        about = " ".join(f"{skill.name!r}: {skill.description}" for skill in offered)
        doc = f"Get the instructions and tools of a skill that suits your task. {about}"
        yield ActionSpec("activate_skill", doc, [one_of("name", offered)], "")
    if active := [skill for skill in offered if session.active(skill) and skill.files]:
        parameters = [one_of("skill", active), Parameter("path", {"type": "string"}, True)]
        yield ActionSpec("read_skill_file", "Read a file of an active skill.", parameters, "")


# JSON schemas


def json_schema(check: TypeCheck) -> dict[str, Any] | None:
    """The JSON schema of a type, with no references in it. None if it has none."""
    if check.hint is inspect.Parameter.empty or check.hint is Any:
        return {"type": ["string", "number", "boolean"]}
    if isinstance(check.hint, type) and check.hint in _SIMPLE:
        return {"type": _SIMPLE[check.hint]}
    try:
        whole = check.adapter.json_schema()
        return dict(_inlined(whole["prefixItems"][0], whole.get("$defs", {})))
    except Exception:
        return None


def _inlined(schema: Any, definitions: dict[str, Any], depth: int = 0) -> Any:
    if depth > 30:
        raise ValueError("a recursive type")
    if isinstance(schema, list):
        return [_inlined(part, definitions, depth + 1) for part in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(definitions[schema["$ref"].rpartition("/")[2]], definitions, depth + 1)
    return {
        key: _inlined(part, definitions, depth + 1)
        for key, part in schema.items()
        if not (key == "title" and isinstance(part, str))
    }
