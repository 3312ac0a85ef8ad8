"""Pickles a model's steps with their source, so that they load where no module defines them."""

import copyreg
import hashlib
from collections.abc import Callable
from typing import Any

# Source, where cloudpickle would store bytecode, which crashes another version of Python.
_NEW = """(
    lambda sys: object.__new__(getattr(
        sys.modules.get(name)
        or exec(source, vars(sys.modules.setdefault(name, type(sys)(name))))
        or sys.modules[name].carry_source(vars(sys.modules[name]), source)
        or sys.modules[name],
        kind,
    ))
)(__import__("sys"))"""


def reducer(source: str) -> Callable[[Any], tuple[Any, ...]]:
    """Reduces an object to its state, and to this source, which defines its class."""
    name = f"automl_model_{hashlib.sha256(source.encode()).hexdigest()[:12]}"

    def reduce(step: Any) -> tuple[Any, ...]:
        known = {"name": name, "source": source, "kind": type(step).__name__}
        return eval, (_NEW, known), step.__getstate__()

    return reduce


def carry_source(module: dict[str, Any], source: str) -> None:
    """Have every pickler, such as that of joblib's workers, store this module's objects so."""
    reduce = reducer(source)
    for kind in module.values():
        if isinstance(kind, type) and kind.__module__ == module["__name__"]:
            copyreg.pickle(kind, reduce)
