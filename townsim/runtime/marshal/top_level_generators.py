"""Names the random generators that a world's code made at import, before any run had a seed."""

import logging
import random
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from townsim.kernel.serialization.modules import is_own
from townsim.runtime.marshal.fingerprint import SCRIPTS
from townsim.state.actions import Action
from townsim.state.codec.generators import generator_name
from townsim.state.objects.statics import global_names

log = logging.getLogger("townsim.runtime")


def warn_of_top_level_generators(cls: type, named: set[int]) -> None:
    """Warn of each one that the class's code uses. `named` holds the ids of those already named."""
    for name, value in _reached(cls):
        owner = value.__self__ if type(value) in (MethodType, BuiltinFunctionType) else value
        if _is_generator(owner) and not generator_name(owner) and id(owner) not in named:
            named.add(id(owner))
            log.warning(
                "%s uses %s, a random generator that was made outside the run, so the run's seed "
                "does not decide its draws. Use the functions of random or numpy.random, or make "
                "it in setup().",
                cls.__name__,
                name,
            )


def _is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = [getattr(numpy, name, random.Random) for name in ("Generator", "RandomState")]
    return issubclass(type(value), (random.Random, *kinds))


def _reached(cls: type) -> Iterator[tuple[str, Any]]:
    """The attributes of a class, and the globals that the user's code names from there."""
    pending: list[tuple[str, Any]] = [(cls.__name__, cls)]
    seen: set[int] = set()
    for name, value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield name, value
        if type(value) is Action:
            pending.append((name, value.function))
        elif type(value) is FunctionType and _is_users(value):
            scope = value.__globals__
            pending.extend((x, scope[x]) for x in global_names(value.__code__) if x in scope)
        elif issubclass(type(value), type) and _is_users(value):
            pending.extend([*vars(value).items(), *((name, base) for base in value.__bases__)])


def _is_users(thing: Any) -> bool:
    return thing.__module__ in SCRIPTS or is_own(str(thing.__module__))
