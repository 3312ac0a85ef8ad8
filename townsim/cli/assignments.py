"""Reads `--set FIELD=VALUE` into a world's settings, by each field's annotation."""

import ast
import json
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from townsim.errors import UsageError
from townsim.orchestrator.simulation.config import settable_field
from townsim.state.arguments import TypeCheck
from townsim.state.world import World

_WORDS = {"true": True, "false": False, "none": None}
_SWITCHES = {"yes": True, "on": True, "1": True, "no": False, "off": False, "0": False}
_READERS: tuple[Callable[[str], Any], ...] = (
    json.loads,
    ast.literal_eval,
    int,
    lambda text: _WORDS[text.lower()],
)


def read_settings(world: type[World], assignments: Iterable[str]) -> dict[str, Any]:
    settings = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        name = name.strip()
        if not equals or not name:
            raise UsageError(f"--set takes FIELD=VALUE, not {assignment!r}.")
        try:
            settings[name] = _convert(text, settable_field(world, name).hint)
        except TypeError as error:
            raise UsageError(f"--set {name}: the value {error}.") from None
    return settings


def _convert(text: str, hint: Any) -> Any:
    """The first reading of the text that fits: a literal, else the text itself."""
    readings = [*_read(text, _READERS), text, *_read(text, (float, lambda t: _SWITCHES[t.lower()]))]
    if isinstance(hint, str):  # an annotation that cannot be evaluated
        return readings[0]
    check, misfits = TypeCheck(hint), []
    for value in readings:
        try:
            return check(value)
        except TypeError as error:
            misfits.append(error)
    raise misfits[0]


def _read(text: str, readers: Iterable[Callable[[str], Any]]) -> list[Any]:
    values = []
    unreadable = (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError)
    for reader in readers:
        with suppress(*unreadable), warnings.catch_warnings(action="ignore"):
            values.append(reader(text.strip()))
    return values
