"""Keeps other characters' private values out of the errors that an action raises."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from townsim.state.rights import Rights
from townsim.state.scalars import is_scalar
from townsim.state.storage import Record, Tracked, node_of

MAX_VALUES = 10_000
"""How many values of one private field are looked for."""


def without_secrets(
    error: Exception, secrets: dict[tuple[Record, str], Any], rights: Rights, given: Any
) -> Exception:
    """The error, or a copy in which the values that the action read in private are masked.

    What the caller passed in is left alone: masking a guess would confirm it.
    """
    text = str(error)
    hidden = {
        form
        for (record, _), value in secrets.items()
        if record.entity is not rights.me
        for form in islice(_spellings(value), MAX_VALUES)
        if form and form in text
    } - set(_spellings(given))
    if not hidden:
        return error
    choices = "|".join(map(re.escape, sorted(hidden, key=len, reverse=True)))
    masked = re.sub(rf"(?<![\w.])(?:{choices})(?:\.0+)?(?!\w|\.\d)", "<private>", text)
    if masked == text:
        return error
    kind = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
    return (ValueError if issubclass(kind, UnicodeError | ExceptionGroup) else kind)(masked)  # type: ignore[no-any-return]


def _spellings(value: Any) -> Iterator[str]:
    if issubclass(type(value), Tracked):
        value = node_of(value).data
    if type(value) is dict:
        value = [*value, *value.values()]
    if isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _spellings(item)
    elif type(value) is str:
        yield from (value, repr(value)[1:-1])
    elif type(value) is float:
        yield from (repr(value), f"{value:g}", f"{value:.1f}", f"{value:.2f}")
    elif type(value) is int:
        if value.bit_length() < 1000:
            yield from (str(value), f"{value:,}")
    elif is_scalar(value) and value is not None and type(value) is not bool:
        yield str(value)
