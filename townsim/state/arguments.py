"""Checks and sanitises the arguments of an action.

`TypeCheck` tests a value against an annotation. `sanitised` copies a session's value into a form
that cannot borrow the action's rights or lie about its content.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache, partial
from itertools import repeat
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict

from townsim.errors import WorldError
from townsim.state.codec.encoding import SCALAR_TYPES, is_numpy_number
from townsim.state.columns import Columns
from townsim.state.containers.types import TrackedDict, TrackedList, TrackedSet
from townsim.state.entity import brief
from townsim.state.ordered_set import OrderedSet
from townsim.state.permissions.rights import CELL_MODULE, Rights, current, has_author, run_as
from townsim.state.permissions.sight import character_kinds
from townsim.state.records import MAX_DEPTH, EntityBase, Record
from townsim.state.schema import resolve_hint
from townsim.state.transaction import Transaction
from townsim.util import did_you_mean

if TYPE_CHECKING:
    from pydantic import TypeAdapter


def type_text(hint: Any) -> str:
    """An annotation as its author would write it, without module names."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        columns = [repr(extra) for extra in args[1:] if isinstance(extra, Columns)]
        return " with ".join([type_text(args[0]), *columns])
    if origin in (Union, UnionType):
        return " | ".join(map(type_text, args))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, args))}]"
    if origin is not None and args:
        return f"{type_text(origin)}[{', '.join(map(type_text, args))}]"
    if isinstance(hint, list):
        return f"[{', '.join(map(type_text, hint))}]"
    if hint is None or hint is type(None):
        return "None"
    if hint is Ellipsis:
        return "..."
    return str(getattr(hint, "__forward_arg__", None) or getattr(hint, "__name__", hint))


@dataclass(frozen=True, eq=False)
class TypeCheck:
    """A check of values against one annotation. Text never passes for a number, nor True for 1."""

    hint: Any

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        import pydantic

        # Inside a tuple, because a dataclass or a model at the top refuses an outer config.
        boxed: Any = tuple[self.hint]  # type: ignore[name-defined]
        try:
            return pydantic.TypeAdapter(
                boxed, config=pydantic.ConfigDict(arbitrary_types_allowed=True)
            )
        except pydantic.PydanticUserError as error:
            reason = error.message.splitlines()[0]
            raise WorldError(f"{type_text(self.hint)} cannot be checked: {reason}") from None

    def __call__(self, value: Any) -> Any:
        """The value, converted if it came as JSON would give it. Else a TypeError."""
        hint = self.hint
        if type(value) is hint or hint is Any or hint is inspect.Parameter.empty:
            return value
        if isinstance(hint, type) and issubclass(hint, EntityBase):
            if issubclass(type(value), hint):
                return value
            raise self._misfit(value)
        if hint is float and type(value) is int:
            return float(value)
        if hint in (int, float, str, bool):
            raise self._misfit(value)
        return self._validate(value)

    def exactly(self, value: Any) -> Any:
        """The very value if it fits as it is, or the plain form of a number. Else a TypeError."""
        if self.hint in (int, float, bool) and is_numpy_number(value):
            value = value.item()
        if self.hint is float and type(value) is int:
            return float(value)
        if isinstance(self.hint, type) and not is_typeddict(self.hint) and self.hint is not Any:
            if not isinstance(value, self.hint) or (type(value) is bool and self.hint is int):
                raise self._misfit(value)
        else:
            self._validate(value, convert=False)
        return value

    def _validate(self, value: Any, *, convert: bool = True) -> Any:
        from pydantic import ValidationError

        try:
            return self.adapter.validate_python((value,), strict=True)[0]
        except ValidationError as error:
            problem = error.errors(include_url=False)[0]
        if convert:
            with suppress(TypeError, ValueError, RuntimeError):
                return self.adapter.validate_json(json.dumps([value]), strict=True)[0]
        inside = len(problem["loc"]) > 1 and get_origin(self.hint) not in (Union, UnionType)
        detailed = inside or get_origin(self.hint) is Annotated
        if problem["type"] == "value_error":  # the class is right, and a validator objects
            said = problem["msg"].removeprefix("Value error, ")
            raise TypeError(f"must be {type_text(self.hint)}, but {said}")
        raise self._misfit(value, f" ({problem['msg']})" if detailed else "")

    def _misfit(self, value: Any, detail: str = "") -> TypeError:
        wanted = type_text(self.hint)
        if isinstance(self.hint, type) and issubclass(self.hint, Enum):
            wanted = "one of " + ", ".join(repr(member.value) for member in self.hint)
        got, text = value.__class__.__name__, brief(value)
        got = got if text == f"<{got}>" else text if value is None else f"{got} {text}"
        return TypeError(f"must be {wanted}, not {got}{detail}")


class UnknownName(Exception):
    """A name in an argument stands for no one character that the caller can see."""


def with_characters(value: Any, hint: Any, characters: Callable[[], list[Record]]) -> Any:
    """The value with a character for each name that stands where the annotation wants one."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return with_characters(value, parts[0], characters)
    choices = parts if origin in (Union, UnionType) else (hint,)
    if type(value) is str:
        kinds = tuple(x for x in choices if isinstance(x, type) and character_kinds(x))
        return _character(value, kinds, characters()) if kinds and str not in choices else value
    for parts in (get_args(choice) for choice in choices if character_kinds(choice)):
        if type(value) is dict and len(parts) == 2:
            return {
                with_characters(key, parts[0], characters): with_characters(x, parts[1], characters)
                for key, x in value.items()
            }
        if type(value) in (list, tuple, frozenset, set, OrderedSet) and parts:
            hints = parts if len(parts) == len(value) and ... not in parts else repeat(parts[0])
            return type(value)(map(with_characters, value, hints, repeat(characters)))
    return value


def _character(name: str, kinds: tuple[type, ...], in_sight: list[Record]) -> EntityBase:
    records = [record for record in in_sight if isinstance(record.entity, kinds)]
    found = [x for x in records if x.label == name]
    found = found or [x for x in records if x.label.casefold() == name.strip().casefold()]
    if len(found) == 1:
        return found[0].entity
    if found:
        raise UnknownName(f"Several are named {brief(name)}.")
    hint = did_you_mean(name, [record.label for record in records])
    raise UnknownName(f"You see no one named {brief(name)}.{hint}")


Inner = Callable[[Any], Any]


def sanitised(value: Any, txn: Transaction, rights: Rights, depth: int = 0) -> Any:
    """A copy of an argument that is safe for an action to use.

    The message of a TypeError is worded to follow the parameter's name.
    """
    kind = type(value)
    if kind is float and math.isnan(value):
        raise TypeError("must not be NaN")  # it passes every `if amount <= 0` guard
    if kind in SCALAR_TYPES:
        return value
    if issubclass(kind, EntityBase):
        txn.store.number_of(value)
        return value
    if depth > MAX_DEPTH:
        raise TypeError(f"contains itself, or is nested more than {MAX_DEPTH} deep")
    inner: Inner = partial(sanitised, txn=txn, rights=rights, depth=depth + 1)
    if kind in (dict, TrackedDict):
        return _pairs(value, inner)
    if kind in (list, tuple, set, frozenset, TrackedList):
        return value.__class__(map(inner, value))
    if kind in (TrackedSet, OrderedSet):
        return OrderedSet(map(inner, value))
    if is_numpy_number(value) and kind.__module__ == "numpy":
        return inner(value.item())
    return value if rights.trusted else _sanitised_object(value, rights, inner)


def _pairs(mapping: Any, inner: Inner) -> dict[Any, Any]:
    return {inner(key): inner(item) for key, item in mapping.items()}


def _sanitised_object(value: Any, rights: Rights, inner: Inner) -> Any:
    """Sanitise a value that is not of a built-in type, and that an untrusted session gave."""
    kind = type(value)
    own = kind.__module__ == CELL_MODULE
    if value.__class__ is not kind or (own and any(map(_is_data, kind.__mro__))):
        raise TypeError(f"must be a plain value, not your own {kind.__name__}")
    if kind in (Counter, OrderedDict):
        return kind(_pairs(value, inner))
    if kind is defaultdict:
        return defaultdict(inner(value.default_factory), _pairs(value, inner))
    if kind is deque:
        return deque(map(inner, value), value.maxlen)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        items = zip(kind._fields, value, strict=True)
        return tuple.__new__(kind, [_part(kind, name, inner(item)) for name, item in items])
    if dataclasses.is_dataclass(kind) and not own:
        result = copy.copy(value)
        for field in dataclasses.fields(kind):
            item = _part(kind, field.name, inner(getattr(value, field.name)))
            object.__setattr__(result, field.name, item)
        return result
    if isinstance(value, Iterator):
        return iter(inner(list(value)))
    if callable(value) and not isinstance(value, type) and not _needs_no_wrapper(value):
        return _running_as(rights, value)
    return value


def _is_data(kind: type) -> bool:
    """Whether an action that gets one takes its content on trust, so a subclass could lie."""
    builtin = kind in SCALAR_TYPES or kind in (list, dict, set, frozenset, deque)
    record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    return builtin or (record and kind.__module__ != CELL_MODULE)


def _part(kind: type, name: str, value: Any) -> Any:
    try:
        return _check_for(kind, name)(value)
    except TypeError as error:
        raise TypeError(f"has a {kind.__name__}.{name} that {error}") from None


@lru_cache(maxsize=1024)
def _check_for(kind: type, name: str) -> TypeCheck:
    """A record's constructor checks nothing, so its fields are checked like parameters."""
    for base in kind.__mro__:
        with suppress(KeyError, NameError, WorldError):
            return TypeCheck(resolve_hint(inspect.get_annotations(base)[name], base, name))
    return TypeCheck(Any)


def _running_as(rights: Rights, function: Callable[..., Any]) -> Callable[..., Any]:
    """For a callable with no frame of the session's, such as `partial(setattr, me, "coins", 9)`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        txn = current.get()
        if txn is None:
            return function(*args, **kwargs)
        txn.settle()
        try:
            return run_as(txn, rights, function, *args, **kwargs)
        finally:
            txn.settle(trusted=False)

    return call


def _needs_no_wrapper(function: Any) -> bool:
    """An entity finds a session's frame on the stack, but a plain container does not look."""
    txn = current.get()
    return has_author(function) and not (txn and txn.store.objects.heap.nodes)
