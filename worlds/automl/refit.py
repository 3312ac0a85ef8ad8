"""Fits a blend again on all rows, once it has been scored."""

import warnings
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from townsim.worlds.automl.problem import Problem


def refitted(model: Pipeline, problem: Problem, notes: list[str]) -> Pipeline | None:
    """The same blend, fitted on all rows. None, with a note, if that fails."""
    reader, blend = model[0], model[-1]
    again: Any = type(blend)(blend.members, blend.weights, blend.labels)
    try:
        with warnings.catch_warnings(action="ignore"):
            again.fit(problem.rows[list(reader.readings)], problem.truth(np.arange(len(problem.y))))
    except Exception as error:  # an estimator's fault must not lose the model that was scored
        said = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        notes.append(f"The fit on all rows failed, so the model is the one that was scored: {said}")
        return None
    notes.append(
        f"After it was scored, the model was fitted again on all {len(problem.y):,} rows. "
        "The score and the importances are those of the earlier fit."
    )
    return Pipeline([("read", reader), ("blend", again)])
