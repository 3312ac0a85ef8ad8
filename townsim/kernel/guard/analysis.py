"""What `Guard.for_analysis()` lets cells import, and what makes those modules work in a cell."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from townsim.kernel.guard.paths import is_installed
from townsim.kernel.guard.rules import ANALYSIS_MODULES, SAFE_MODULES, ImportRule, within
from townsim.state.permissions.rights import CELL_MODULE

_WORTH_NAMING = (
    *("numpy", "pandas", "polars", "pyarrow", "duckdb", "scipy", "statsmodels", "sympy"),
    *("sklearn", "lightgbm", "xgboost", "catboost", "torch", "matplotlib", "seaborn", "PIL"),
)
_THE_RUNTIMES_OWN = frozenset({"townsim", "ray", "greenlet"})


@dataclass(frozen=True, kw_only=True)
class AnalysisImportRule(ImportRule):
    """An `ImportRule` that also grants every installed package, though not the user's modules."""

    allow: Collection[str] = SAFE_MODULES | ANALYSIS_MODULES

    def permits(self, module: str, packages: Collection[str]) -> bool:
        if super().permits(module, packages):
            return True
        # It then fails as in plain Python, so that `except ImportError` can do without it.
        return _is_missing(module.partition(".")[0]) and not within(module, self.deny)

    def refusal(self, module: str, packages: Collection[str]) -> str:
        top = module.partition(".")[0]
        is_own = not (top in sys.stdlib_module_names or top in _THE_RUNTIMES_OWN or top in packages)
        advice = " To use the code in a file of your own, put that code in a cell."
        return (
            f"{module} cannot be imported, as it is not among this runtime's packages. "
            f"You can import {offer(packages)}.{advice * is_own}"
        )


def _is_missing(name: str) -> bool:
    if not name or name in sys.modules or name in sys.stdlib_module_names:
        return False
    return importlib.util.find_spec(name) is None


def installed_packages() -> set[str]:
    """The top-level names in Python's package folders."""
    names: set[str] = set()
    for folder in sys.path:
        if os.path.basename(folder).endswith("-packages") and is_installed(folder):
            with suppress(OSError):
                names.update(entry.partition(".")[0] for entry in os.listdir(folder))
    public = {name for name in names if name.isidentifier() and not name.startswith("_")}
    return public - _THE_RUNTIMES_OWN - sys.stdlib_module_names


def offer(packages: Collection[str]) -> str:
    """What can be imported, in a few words."""
    named = ", ".join(name for name in _WORTH_NAMING if name in packages)
    installed = f"any installed package ({named}, …)" if named else "any installed package"
    return f"{installed} and standard modules such as os, but not those for processes or networks"


def let_pickle_find_cell_classes() -> None:
    """`pickle` saves a class or function by its module and name, and cells share one module."""
    vars(sys.modules[CELL_MODULE])["__getattr__"] = _from_the_calling_cell


def _from_the_calling_cell(name: str) -> Any:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not name.startswith("__"):
        module = str(frame.f_globals.get("__name__"))
        if module == CELL_MODULE and name in frame.f_globals:
            return frame.f_globals[name]
        # These save a cell's code by value, unless they can find it by name.
        if module == CELL_MODULE or "cloudpickle" in module or module.startswith("townsim."):
            break
        frame = frame.f_back
    raise AttributeError(f"no cell of this session has defined {name!r}")


def copy_files_without_metadata() -> None:
    """A confined process cannot set a file's mode or dates, which would fail `shutil.copy`."""

    def if_allowed(copy: Callable[..., None]) -> Callable[..., None]:
        def attempt(*args: Any, **kwargs: Any) -> None:
            with suppress(PermissionError):
                copy(*args, **kwargs)

        return attempt

    vars(shutil).update(copymode=if_allowed(shutil.copymode), copystat=if_allowed(shutil.copystat))
