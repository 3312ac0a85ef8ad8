"""The functions that run a model's script inside a confined runtime."""

import pickle
import random
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from townsim.worlds.automl.portable.script import CODE_FILE, FittedScript, load_script

MAX_ERROR = 1_500
DEPENDS_ON_OTHERS = (
    "a row's prediction changes when the row is predicted alone. Learn every aggregate, category "
    "and fill value in fit, and keep it in the model"
)
_ALONE = 3
"""How many rows are also predicted one at a time."""


def is_same(one: Any, other: Any, predictions: Any) -> bool:
    """Whether they differ by no more than rounding does, in predictions of this size."""
    near = 1e-4 * np.abs(np.nan_to_num(predictions)).mean()
    return np.allclose(one, other, 1e-4, near, equal_nan=True)


def fit_script(
    script: FittedScript, rows: pd.DataFrame, y: Any, seed: int, threads: int | None
) -> bytes | str:
    """The pickle of the fitted model, or else what went wrong."""

    def work() -> bytes:
        module = load_script(script.source)  # a library's threads can be limited once it is loaded
        random.seed(seed)
        np.random.seed(seed)
        with threadpool_limits(threads):
            script.fit(rows, y)
        del sys.modules[module.__name__]  # what fit left in globals will not be in model.pkl
        return script.fitted

    return _caught(work)


def predict_script(
    script: FittedScript, rows: pd.DataFrame, threads: int | None, check: bool
) -> bytes | str:
    """The predictions as an array's bytes, or else what went wrong."""

    def work() -> bytes:
        load_script(script.source)
        with threadpool_limits(threads):
            places = range(len(rows))[:: 1 + len(rows) // _ALONE] if check else ()
            alone = {at: script.predict(rows.iloc[[at]])[0] for at in places}
            made = script.predict(rows)
        if not all(is_same(x, made[at], made) for at, x in alone.items()):
            raise ValueError(DEPENDS_ON_OTHERS)
        return bytes(made.tobytes())

    return _caught(work)


def dry_run_for(rows: pd.DataFrame, y: Any, classes: int) -> Callable[[str], str]:
    def dry_run(script: str) -> str:
        """Fit a script on most of df, and predict the rest. Says what went wrong, if anything."""
        member, is_new = FittedScript(script, classes), np.arange(len(rows)) % 5 == 0
        made = fit_script(member, rows[~is_new], y[~is_new], 0, 1)
        if isinstance(made, bytes):
            made = predict_script(member, rows[is_new], 1, check=True)
        return made if isinstance(made, str) else "It runs."

    return dry_run


def _caught(work: Callable[[], bytes]) -> bytes | str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return work()
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(f"<{CODE_FILE}")]
        lines = [f"Line {frame.lineno}: {frame.line:.200}" for frame in own[-3:]]
        lines.append(f"{type(error).__name__}: {error}")
        if isinstance(error, pickle.PicklingError) or (not own and "local object" in str(error)):
            lines.append(
                "The model is pickled: use no lambda, and define classes at the top level."
            )
        return "\n".join(lines)[:MAX_ERROR]
