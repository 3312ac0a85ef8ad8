"""What cells may do: as the user says it, and as a kernel is told it and a run file keeps it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from townsim.errors import UsageError
from townsim.kernel.guard.rules import AttributeRule, FunctionRule, ImportRule, Rule

Place = str | os.PathLike[str]

_INTERNALS = (
    *("__builtins__", "__globals__", "__import__", "__loader__", "__spec__", "__subclasses__"),
    *("__closure__", "__code__", "__defaults__", "__kwdefaults__", "cell_contents"),
    *("__func__", "__self__", "__wrapped__", "__reduce__", "__reduce_ex__"),
    *("__getattribute__", "__setattr__", "__delattr__", "__getstate__", "__setstate__"),
    *("f_back", "f_builtins", "f_code", "f_globals", "f_locals", "tb_frame"),
    *("ag_code", "ag_frame", "cr_code", "cr_frame", "gi_code", "gi_frame"),
)
_EVALUATORS = (
    *("eval", "exec", "compile", "__import__"),
    *("typing.get_type_hints", "typing.ForwardRef", "string.Formatter"),
)
DEFAULT_RULES: tuple[Rule, ...] = (
    ImportRule(),
    FunctionRule(_EVALUATORS, "Write the code itself in the cell; json.loads reads data."),
    AttributeRule(_INTERNALS, "Use the object's own fields, methods and actions."),
    AttributeRule("__dict__", "Use vars(x) to see an object's fields."),
)


@dataclass(frozen=True, kw_only=True)
class Guard:
    """How a runtime's code is restricted, and what it is granted."""

    rules: Sequence[Rule] = DEFAULT_RULES
    """Layer 1, for every cell. `[*Guard.rules, mine]` extends it, and `()` switches it off."""
    audit: bool = True
    """Layer 2: Python refuses files, sockets and processes that are not granted."""
    confine: bool = True
    """Layer 3: so does the operating system."""
    read: Sequence[Place] = ()
    """Files and folders that may be read."""
    write: Sequence[Place] = ()
    """Files and folders that may be read and changed."""
    network: bool = False
    processes: bool = False

    def __post_init__(self) -> None:
        rules = _listed("rules", self.rules, Rule, "rules")
        object.__setattr__(self, "rules", self.rules if self.rules is DEFAULT_RULES else rules)
        for name in ("read", "write"):
            places = _listed(name, getattr(self, name), (str, os.PathLike), "paths")
            object.__setattr__(self, name, tuple(absolute(f"Guard.{name}", x) for x in places))
        for name in ("audit", "confine", "network", "processes"):
            if type(value := getattr(self, name)) is not bool:
                raise UsageError(f"Guard.{name} must be True or False, not {value!r:.60}.")


def _listed(name: str, given: Any, kind: Any, plural: str) -> tuple[Any, ...]:
    single = isinstance(given, kind) or not isinstance(given, Iterable)
    items = (given,) if single else tuple(given)
    for item in items:
        if not isinstance(item, kind):
            raise UsageError(f"Guard.{name} must be a list of {plural}, but holds {item!r:.60}.")
    return items


def absolute(what: str, place: object) -> str:
    """An empty path is refused, since it would grant the current folder."""
    text = os.fspath(place) if isinstance(place, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"{what} needs a path, not {place!r:.60}.")
    return os.path.abspath(os.path.expanduser(text))


class Grants(msgspec.Struct, omit_defaults=True, frozen=True):
    """All that opens the machine to a kernel. A run file records this, but cannot give it."""

    workspace: str = ""
    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    network: bool = False
    processes: bool = False
    audit: bool = True
    confine: bool = True


class StoredRule(msgspec.Struct, omit_defaults=True, frozen=True):
    """One of our rules by its class's name and its fields, or the user's own as a pickle."""

    kind: str
    fields: dict[str, str | list[str]] = {}
    pickle: bytes = b""
    python: str = ""


class Policy(msgspec.Struct, omit_defaults=True, frozen=True):
    rules: tuple[StoredRule, ...] | None = None
    """None for the built-in ones."""
    packages: tuple[str, ...] = ()
    grants: Grants = Grants()
