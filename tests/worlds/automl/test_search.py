"""Parts of the search, on their own: the audit for leaks, and what a large table changes."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from townsim.worlds.automl.problem import make_problem
from townsim.worlds.automl.scoring import Evaluator
from townsim.worlds.automl.search import Search, families, make_study
from townsim.worlds.automl.table import from_frame
from townsim.worlds.automl.tools import MOST_TREES, Recipe, Study, Trial, audit, cross_validate, fit


@pytest.mark.parametrize("classify", [True, False])
def test_gaps_and_zeros_that_follow_the_outcome_are_likely_leaks_and_other_gaps_are_not(classify):
    rng = np.random.default_rng(0)
    gone, luck, size = rng.random(300) < 0.3, rng.random(300), rng.uniform(1, 9, 300)
    rows = pd.DataFrame(
        {
            "cancelled": np.where(gone & (luck < 0.6), size, np.nan),
            "renewed": np.where(gone & (luck < 0.8), np.nan, size),
            "refund": np.where(gone & (luck < 0.5), size, 0.0),
            "kept": np.where(gone & (luck < 0.6), size, np.nan),
            "complained": np.where(luck < np.where(gone, 0.6, 0.1), size, np.nan),
            "rare": np.where(gone & (luck < 0.04), size, np.nan),
        }
    )
    y = gone.astype(int) if classify else gone * rng.uniform(1, 9, 300)
    dropped, leaks = audit(rows, Study(y, 2 * classify, [], 0), ["kept"])
    assert dropped == {}
    assert {name: why.partition(" in ")[0] for name, why in leaks.items()} == {
        "cancelled": "it is filled",
        "renewed": "it is empty",
        "refund": "it differs from 0",
    }


def test_a_strong_column_is_a_likely_leak_unless_another_comes_near_it():
    rng = np.random.default_rng(0)
    y, noise = rng.normal(size=300), rng.normal(size=(3, 300))
    rows, study = pd.DataFrame({"a": y + noise[0] / 4, "b": noise[1]}), Study(y, 0, [], 0)
    assert list(audit(rows, study, [])[1]) == ["a"]
    assert audit(rows.assign(b=y + noise[2] / 3), study, []) == ({}, {})


def large(rare=0.5, count=30_000):
    x, luck = np.random.default_rng(0).random((2, count))
    table = pd.DataFrame({"x": x, "y": (luck < 2 * rare * x).astype(int)})
    return make_problem(from_frame(table, "y"), "y"), np.arange(count)


@pytest.mark.parametrize(
    ("table", "seconds", "with_model", "folds"),
    [
        ({}, 30, False, 1),
        ({}, 30, True, 2),
        ({}, 300, False, 5),
        ({"rare": 0.005}, 30, False, 5),
        ({"count": 5_000}, 30, False, 5),
    ],
)
def test_a_large_table_has_only_the_folds_that_it_needs(table, seconds, with_model, folds):
    problem, train = large(**table)
    study = make_study(problem, train, 0, seconds, 1, [], with_model=with_model)
    assert len(study.folds) == folds


@pytest.mark.parametrize(("each", "members"), [(1, 2), (8, 1)])
def test_a_large_table_s_blend_has_only_the_members_that_there_is_time_to_fit(each, members):
    problem, train = large()
    study = make_study(problem, train, 0, 30, 1, [], with_model=False)
    evaluator = Evaluator(problem, None, train, [])
    search = Search(study, evaluator, train, with_model=False, seconds=30, trainers=1)
    truth = problem.rows.x.to_numpy()[study.tested]
    trials = [
        Trial(recipe.name, each, np.c_[1 - chance, chance])
        for recipe, chance in zip(search.plan(1, [])[1:], (truth**2, truth**0.5), strict=False)
    ]
    search.record(1, "trainer", trials)
    assert len(search.choose().weights) == members


@pytest.mark.parametrize("how", [{}, {"balance": True}, {"log_target": True}])
def test_lightgbm_stops_early_and_its_last_fit_has_as_many_trees(how):
    rng, classify = np.random.default_rng(0), "log_target" not in how
    rows = pd.DataFrame({"x": rng.random(600), "kind": rng.choice(list("abc"), 600)}).astype(
        {"kind": object}
    )
    size = np.exp(3 * rows.x + 2 * (rows.kind == "b") + rng.normal(size=600) / 3).to_numpy()
    y = (size > 30).astype(int) if classify else size
    if classify:
        y[-1] = 2  # a class that the fold does not learn from
    study = Study(y, 3 * classify, [(np.arange(450), np.arange(450, 600))], 0)
    recipe = Recipe("it", "lightgbm", families(classify, 5_000, [])["lightgbm"].estimator, **how)
    [trial] = cross_validate([recipe], rows, study, math.inf)
    assert 10 < trial.trees < MOST_TREES / 2
    model = fit(replace(recipe, trees=trial.trees), rows, study, 600)
    assert getattr(model[-1], "regressor_", model[-1]).n_estimators == trial.trees
    assert model.score(rows[rows.kind == "b"], y[rows.kind == "b"]) > 0.7
