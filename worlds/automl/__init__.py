"""A team of agents that trains a model on a table. It needs the `automl` extra."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from townsim import UsageError

if TYPE_CHECKING:
    from townsim.worlds.automl.coordinator import automl as automl
    from townsim.worlds.automl.prediction import predict as predict
    from townsim.worlds.automl.result import Result as Result
    from townsim.worlds.automl.result import Step as Step

# Loaded on first use: a trainer's kernel imports this package too, and needs no coordinator.
_MODULES = {"automl": "coordinator", "predict": "prediction", "Result": "result", "Step": "result"}
__all__ = list(_MODULES)


def need(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise UsageError(f"AutoML needs {package}. Install it: pip install 'townsim[automl]'")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        need("pandas", "sklearn")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
