"""What a skill's `injection.py` lists in `__exports__`."""

import keyword
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from townsim.errors import UsageError
from townsim.state.scalars import valid_text


@dataclass(eq=False)
class Variable:
    """An object for the agent, under this name."""

    name: str
    value: Any = None
    description: str | None = None


class Function(Variable):
    """A function for the agent. Without a description, its docstring describes it."""

    # CaveAgent's skills may pass options for the layout of its prompt, which ours does not have.
    def __init__(
        self, func: Callable[..., Any], description: str | None = None, include_doc: bool = True
    ) -> None:
        if not callable(func) or not hasattr(func, "__name__"):
            raise UsageError(f"Function takes a named function. For {func!r:.60}, use Variable.")
        super().__init__(func.__name__, func, description)


class Type(Variable):
    """A class for the agent. Without a description, its docstring describes it."""

    def __init__(
        self,
        value: type,
        description: str | None = None,
        include_schema: bool = True,
        include_doc: bool = True,
    ) -> None:
        if not isinstance(value, type):
            raise UsageError(f"Type takes a class. For {value!r:.60}, use Variable.")
        super().__init__(value.__name__, value, description)


def exports_of(scope: dict[str, Any]) -> list[Variable]:
    listed = scope.get("__exports__")
    if not isinstance(listed, list | tuple):
        raise UsageError("it must list what it gives, as in __exports__ = [a_function, A_VALUE].")
    return [_checked(x if isinstance(x, Variable) else _named(x, scope)) for x in listed]


def _named(value: Any, scope: dict[str, Any]) -> Variable:
    """A plain object goes by the name that the module has for it."""
    if type(value) is str and value in scope:
        return Variable(value, scope[value])
    own = getattr(value, "__name__", None) if callable(value) else None
    names = [name for name, held in scope.items() if held is value and not name.startswith("__")]
    if isinstance(own, str) and (own in names or not names):
        return Variable(own, value)
    names = [name for name in names if not name.startswith("_")] or names
    if len(names) != 1:
        has = f"the names {' and '.join(names)}" if names else "no name"
        raise UsageError(f"the export {value!r:.40} has {has}. Use Variable(name, value).")
    return Variable(names[0], value)


def _checked(export: Variable) -> Variable:
    name = export.name
    usable = type(name) is str and name.isidentifier() and not keyword.iskeyword(name)
    if not usable or name.startswith("__") or name == "me":
        raise UsageError(f"{name!r} cannot be an export's name. Use Variable(name, value).")
    return Variable(name, export.value, valid_text(str(export.description or "")))
