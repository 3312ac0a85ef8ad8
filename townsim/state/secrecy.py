"""Keeps other characters' private values out of the errors that an action raises."""

import re
from collections.abc import Iterator
from enum import Enum
from itertools import islice
from typing import Any

from townsim.state.decoding import PlainDecoder
from townsim.state.encoding import record_fields
from townsim.state.rights import Rights
from townsim.state.scalars import is_numpy_number, is_scalar
from townsim.state.storage import Box, Record, Tracked, is_entity, node_of, record_of

MAX_VALUES = 10_000
"""How many values of one private field are looked for."""


def without_secrets(
    error: Exception, secrets: dict[tuple[Record, int], Any], rights: Rights, given: Any
) -> Exception:
    """The error, or a copy in which the values that the action read in private are masked.

    The caller's name and what it passed in are left alone: masking a guess would confirm it.
    """
    text = str(error)
    hidden = {
        form
        for (record, _), value in secrets.items()
        if record.entity is not rights.me
        for form in islice(_spellings(value), MAX_VALUES)
        if form and form in text
    } - set(_spellings([rights.me, given]))
    if not hidden:
        return error
    choices = "|".join(map(re.escape, sorted(hidden, key=len, reverse=True)))
    masked = re.sub(rf"(?<![\w.])(?:{choices})(?:\.0+)?(?!\w|\.\d)", "<private>", text)
    if masked == text:
        return error
    kind: type[Exception] = next(
        base
        for base in type(error).__mro__
        if issubclass(base, Exception) and base.__module__ in ("builtins", "townsim.errors")
    )
    return (ValueError if issubclass(kind, UnicodeError | ExceptionGroup) else kind)(masked)


def _spellings(value: Any) -> Iterator[str]:
    """The ways in which the scalars inside a value are likely to be written."""
    pending, seen = [value], {}
    while pending:
        value = pending.pop()
        if is_scalar(value):
            yield from _forms(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            pending.extend(_parts(value))


def _parts(value: Any) -> list[Any]:
    if is_entity(value):
        return [record_of(value).label]
    if type(value) is Box:
        return [PlainDecoder(value.node.record.store.entity).decode(value.node.data)]  # type: ignore[union-attr]
    if issubclass(type(value), Tracked):
        value = node_of(value).data
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    return list((record_fields(value) or {}).values())


def _forms(value: Any) -> Iterator[str]:
    if is_numpy_number(value):
        value = value.item()
    if isinstance(value, Enum):
        yield from (str(value), value.name, *_spellings(value.value))
    elif type(value) is str:
        yield from (value, repr(value)[1:-1])
    elif type(value) is float:
        yield from (repr(value), f"{value:g}", f"{value:.1f}", f"{value:.2f}")
    elif type(value) is int:
        if value.bit_length() < 1000:
            yield from (str(value), f"{value:,}")
    elif value is not None and type(value) is not bool:
        yield str(value)
