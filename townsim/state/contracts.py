"""Contracts on a value that is handed off: a type that holds throughout, and a predicate."""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CoroutineType
from typing import Annotated, Any, ForwardRef, Literal, cast, get_args, get_origin, get_type_hints

from townsim.errors import WorldError
from townsim.state.arguments import TypeCheck
from townsim.state.codec.encoding import SCALAR_TYPES
from townsim.state.columns import Columns
from townsim.state.permissions.rights import CELL_MODULE

_PYDANTIC = "__pydantic_fields__"


def conforming(kind: Any, value: Any, *, from_json: bool = False) -> Any:
    """The value, if it fits. Else a TypeError.

    A dataclass checks nothing when it is made, and a pydantic model nothing when it is changed, so
    the fields of those that the type names are checked too.
    """
    check = TypeCheck(kind)
    value = check(value) if from_json else check.exactly(value)
    if records := tuple(_records_in(kind, set())):
        _check_fields(value, records, set())
    return value


def complaint_of(verdict: object) -> str | None:
    """What a check's result has against a value. Only True passes: a score, a count of faults,
    `(False, "why")` and a list of problems would all be true.
    """
    if type(verdict).__module__ == "numpy" and getattr(verdict, "shape", None) == ():
        verdict = cast(Any, verdict).item()
    if isinstance(verdict, bool):
        return None if verdict else "it returned False"
    if isinstance(verdict, str):
        return verdict.strip() or "it returned empty text"
    if isinstance(verdict, CoroutineType):
        verdict.close()
    what = "None" if verdict is None else f"a {type(verdict).__name__}"
    what = f"the number {verdict:g}" if isinstance(verdict, int | float) else what
    return f"it returned {what}, and a check passes by returning True"


def refuse_quoted(hint: Any, seen: frozenset[type] = frozenset()) -> None:
    """Refuse a cell's type that has a quoted part. Checking it would run text that no rule saw."""
    if isinstance(hint, str | ForwardRef):
        raise TypeError("a type cannot be in quotes here")
    origin, parts = get_origin(hint), get_args(hint)
    if isinstance(hint, list):
        parts = tuple(hint)
    elif isinstance(hint, type) and hint.__module__ == CELL_MODULE and hint not in seen:
        seen |= {hint}
        own = (base for base in hint.__mro__ if base.__module__ == CELL_MODULE)
        parts = tuple(x for base in own for x in getattr(base, "__annotations__", {}).values())
    for part in () if origin is Literal else parts[:1] if origin is Annotated else parts:
        refuse_quoted(part, seen)
    if origin is not None:
        refuse_quoted(origin, seen)


@lru_cache(maxsize=256)
def _fields_of(cls: type) -> dict[str, TypeCheck]:
    """The checks for a dataclass's or pydantic model's fields. Empty if they cannot be read."""
    hints: dict[str, Any] = {}
    pydantic = sys.modules.get("pydantic")
    with suppress(TypeError, NameError):
        refuse_quoted(cls)
        if pydantic is not None and issubclass(cls, pydantic.BaseModel):
            hints = {name: _constrained(field) for name, field in vars(cls)[_PYDANTIC].items()}
        elif dataclasses.is_dataclass(cls):
            known = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
            hints = {field.name: known[field.name] for field in dataclasses.fields(cls)}
    return {name: TypeCheck(hint) for name, hint in hints.items()}


def _constrained(field: Any) -> Any:
    """A pydantic field's type with its bounds and columns. Validators are left out, since they may
    be meant for raw input.
    """
    bounds = [
        extra
        for extra in field.metadata
        if isinstance(extra, Columns)
        or any(base.__module__ == "annotated_types" for base in type(extra).__mro__)
    ]
    return Annotated[field.annotation, *bounds] if bounds else field.annotation


def _records_in(hint: Any, seen: set[type]) -> Iterator[type]:
    parts = get_args(hint)
    if isinstance(hint, type) and hint not in seen and (fields := _fields_of(hint)):
        seen.add(hint)
        yield hint
        parts = tuple(check.hint for check in fields.values())
    for part in parts:
        yield from _records_in(part, seen)


def _check_fields(value: Any, records: tuple[type, ...], seen: set[int]) -> None:
    if type(value) in SCALAR_TYPES or id(value) in seen:
        return
    seen.add(id(value))
    parts: list[Any] = []
    if isinstance(value, records):
        for name, check in _fields_of(cast(Any, type(value))).items():
            parts.append(getattr(value, name, None))
            try:
                with suppress(WorldError):  # an annotation that nothing can check
                    check.exactly(parts[-1])
            except TypeError as error:
                raise TypeError(f"has a {type(value).__name__}.{name} that {error}") from None
    elif isinstance(value, dict | list | tuple | set | frozenset):
        parts.extend(value.values() if isinstance(value, dict) else value)
    for part in parts:
        _check_fields(part, records, seen)
