"""Checks what a simulation is asked to set up, before anything starts."""

import inspect
from collections.abc import Mapping
from typing import Any

from townsim.errors import UsageError
from townsim.kernel.compiling import compile_cell
from townsim.state.arguments import TypeCheck
from townsim.state.entity import no_such_field
from townsim.state.fields import Field
from townsim.state.scalars import valid_text
from townsim.state.schema import schema_of
from townsim.state.world import World

DEFAULT_AGENTS = 10


def check_world(world: object) -> None:
    if not (isinstance(world, type) and issubclass(world, World)):
        instead = "Pass the class itself" if isinstance(world, World) else "Subclass townsim.World"
        raise UsageError(f"a simulation needs a World class, not {world!r:.60}. {instead}.")


def usual_size(world: type[World]) -> int:
    parameters = list(inspect.signature(world.setup).parameters.values())
    default = parameters[1].default if len(parameters) > 1 else None
    return default if type(default) is int else DEFAULT_AGENTS


def settable_field(world: type[World], name: str) -> Field:
    field = schema_of(world).fields.get(name)
    if field is None:
        raise UsageError(no_such_field(world, name))
    if name == "tick":
        raise UsageError("tick cannot be set: a run starts at 0.")
    return field


def checked_settings(world: type[World], settings: Mapping[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in settings.items():
        hint = settable_field(world, name).hint
        try:
            checked[name] = value if isinstance(hint, str) else TypeCheck(hint)(value)
        except TypeError as error:
            raise UsageError(f"{world.__name__}.{name} {error}.") from None
    for name, field in schema_of(world).fields.items():
        if field.required and name not in checked:
            raise UsageError(f"{world.__name__}.{name} has no default, so it needs a setting.")
    return checked


def checked_code(code: str, purpose: str) -> str:
    if not isinstance(code, str):
        raise UsageError(f"the code {purpose} must be text, not {type(code).__name__}.")
    try:
        compile_cell(valid_text(code))
    except (SyntaxError, ValueError) as error:
        cause = getattr(error, "msg", error)
        raise UsageError(f"the code {purpose} is not valid Python: {cause}.") from None
    return valid_text(code)
