"""A script that a language model wrote, with the model that its `fit` returned."""

import hashlib
import linecache
import pickle
import sys
from functools import cached_property
from types import ModuleType
from typing import Any, Self

import numpy as np
import pandas as pd

CODE_FILE = "script.py"


def load_script(source: str) -> ModuleType:
    """Run the script as a module, under a name by which pickles find its classes."""
    name = f"automl_script_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    filename = f"<{CODE_FILE} {name[-12:]}>"
    if name not in sys.modules:
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        sys.modules[name] = ModuleType(name)
        try:
            exec(compile(source, filename, "exec"), vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def script_outputs(model: Any, rows: pd.DataFrame, classes: int) -> Any:
    """What a script's model predicts: a number for each row, or a probability for each class."""
    rows = rows.reset_index(drop=True).copy()
    count = len(rows)
    if not classes:
        made = np.ravel(np.asarray(model.predict(rows), float))
        if len(made) != count:
            raise ValueError(f"predict gave {len(made):,} numbers for {count:,} rows")
        return made
    given = np.asarray(model.predict_proba(rows), float)
    known = np.asarray(getattr(model, "classes_", range(classes)), int)
    if given.shape != (count, len(known)):
        raise ValueError(f"predict_proba gave the shape {given.shape}, not {(count, len(known))}")
    chances = np.zeros((count, classes))
    chances[:, known] = given
    return chances


class FittedScript:
    """A member of a blend that is made of a script. It knows a label by its place.

    Unpickling it runs nothing of the script's. Fitting it or predicting with it runs the script,
    and unpickles `fitted`, in this process.
    """

    def __init__(self, source: str, classes: int, fitted: bytes = b"") -> None:
        self.source = source
        self.classes_ = np.arange(classes)
        self.fitted = fitted

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "classes_": self.classes_, "fitted": self.fitted}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(<{len(self.source.splitlines())} lines of {CODE_FILE}>)"

    def __sklearn_clone__(self) -> Self:
        return type(self)(self.source, len(self.classes_))

    @cached_property
    def _model(self) -> Any:
        load_script(self.source)
        return pickle.loads(self.fitted)

    def fit(self, rows: pd.DataFrame, y: Any) -> Self:
        rows, y = rows.reset_index(drop=True).copy(), pd.Series(np.array(y))
        self.fitted = pickle.dumps(load_script(self.source).fit(rows, y), protocol=5)
        vars(self).pop("_model", None)
        return self

    def predict(self, rows: pd.DataFrame) -> Any:
        return script_outputs(self._model, rows, len(self.classes_))

    def predict_proba(self, rows: pd.DataFrame) -> Any:
        return self.predict(rows)
