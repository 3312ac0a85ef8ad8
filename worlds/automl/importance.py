"""Permutation importance: how far the score falls when one column's cells are shuffled."""

import math
import time
import warnings
from typing import Any

import numpy as np
import pandas as pd

from townsim.worlds.automl.problem import Problem
from townsim.worlds.automl.scoring import Evaluator

_PREDICTIONS_A_SECOND = 500
"""How many shuffled rows are predicted, in all, for each second of the run's budget."""
_LEAST_PREDICTIONS, _LEAST_ROWS, _EACH_CLASS = 10_000, 200, 10
_MOST_REPEATS = 5
_BATCH_CELLS = 500_000


def importances(
    model: Any,
    problem: Problem,
    evaluator: Evaluator,
    hold_out: Any,
    columns: list[str],
    *,
    seed: int,
    seconds: float,
    notes: list[str],
) -> dict[str, float]:
    """Each column's importance on held-out rows, the largest first. `seconds` is the run's."""
    rng, budget = np.random.default_rng(seed), max(2, seconds / 15)
    deadline, mixed = time.time() + 3 * budget, rng.permutation(hold_out)
    share = int(max(_LEAST_PREDICTIONS, _PREDICTIONS_A_SECOND * seconds) / len(columns))

    def scores(frames: list[pd.DataFrame]) -> Any:
        predict = model.predict_proba if len(problem.labels) else model.predict
        with warnings.catch_warnings(action="ignore"):  # unreadable cells have been noted
            outputs = np.asarray(predict(pd.concat(frames, ignore_index=True)))
        return np.array([_score(evaluator, x, picked) for x in np.split(outputs, len(frames))])

    def shuffled(name: str, order: Any) -> pd.DataFrame:
        copy: pd.DataFrame = rows.copy(deep=False)
        copy[name] = rows[name].take(order).set_axis(rows.index)
        return copy

    while True:  # a slow model gets fewer rows
        count, began = min(max(_LEAST_ROWS, share), len(mixed)), time.time()
        picked = _sample(problem, mixed, count)
        rows = problem.raw[columns].iloc[picked].reset_index(drop=True)
        [whole] = scores([rows])
        excess = (time.time() - began) * len(columns) / budget
        if excess < 1.5 or count <= _LEAST_ROWS:
            break
        share = int(count / excess)
    repeats = min(max(share // len(picked), 1), _MOST_REPEATS)
    orders = [rng.permutation(len(rows)) for _ in range(repeats)]
    falls: dict[str, float] = {}
    step = max(1, _BATCH_CELLS // (repeats * rows.size))
    for at in range(0, len(columns), step):
        if at and time.time() > deadline:
            notes.append(f"For lack of time, only the first {at:,} columns have an importance.")
            break
        batch = columns[at : at + step]
        each = scores([shuffled(name, order) for name in batch for order in orders])
        falls |= zip(batch, (whole - each).reshape(len(batch), -1).mean(axis=1), strict=True)
    known = {name: float(fall) for name, fall in falls.items() if math.isfinite(fall)}
    return dict(sorted(known.items(), key=lambda item: -item[1]))


def _sample(problem: Problem, among: Any, count: int) -> Any:
    """The first rows, and some of each class, without which many a metric has no value."""
    taken = np.arange(len(among)) < count
    if len(problem.labels):
        y = pd.Series(problem.y[among])
        taken |= y.groupby(y).cumcount().to_numpy() < _EACH_CLASS
    return among[taken]


def _score(evaluator: Evaluator, outputs: Any, positions: Any) -> float:
    try:
        return evaluator.of_outputs(outputs, positions)
    except ValueError:  # such as a negative prediction, for a logarithmic error
        return math.nan
