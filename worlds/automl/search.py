"""The search over estimators: the families that it knows, what it tried, and what to try next."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from random import Random
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble, linear_model, neighbors, neural_network, svm
from sklearn.base import clone

from townsim.worlds.automl.problem import Problem
from townsim.worlds.automl.scoring import Evaluator
from townsim.worlds.automl.tools import MOST_TREES, Finding, Recipe, Study, Trial

REFERENCE = "default boosting"
_BLEND_AMONG = 12
_BLEND_STEPS = 10
_EVEN_AMONG = 5
_TUNED = 6
"""Variations of the best recipes in each round."""
_BOOSTED = ("lightgbm", "boosting")
_ROWS_A_SECOND = 2_000
"""A large table is searched on a sample, of this many rows for each second of the budget."""
_SCORED_A_SECOND = 150
"""Folds beyond those that score this many rows, for each second of the budget, are left out."""
_LEAST_SAMPLE, _LEAST_SCORED = 5_000, 4_500
_LEAST_RARE = 200
"""Nor are folds left out until this many groups, and rows outside the largest class, are scored."""
_SMALL, _LARGE = 2_000, 10_000


def make_study(
    problem: Problem,
    train: Any,
    seed: int,
    seconds: float,
    threads: int,
    notes: list[str],
    *,
    with_model: bool,
) -> Study:
    """The rows and the folds that a search of this length can afford."""
    most = max(_LEAST_SAMPLE, int(_ROWS_A_SECOND * seconds))
    sample = np.sort(np.random.default_rng(seed).permutation(train)[:most])
    if len(sample) < len(train):
        notes.append(f"Candidates were compared on {most:,} rows. More --time would use more.")
    folds = problem.folds(sample, seed)
    # The last folds are kept: in time, they are the ones that learn from the most rows.
    for count in range(1, len(folds) - with_model):
        if _suffices(problem, sample, [test for _, test in folds[-count:]], seconds):
            folds = folds[-count - with_model :]
            break
    folds = [(train.searchsorted(a), train.searchsorted(b)) for a, b in folds]
    # On a small table, threads cost more than they give.
    threads = threads if len(sample) >= _LEAST_SAMPLE else 1
    return Study(problem.y[train], len(problem.labels), folds, seed, threads, problem.groups(train))


def _suffices(problem: Problem, sample: Any, tests: list[Any], seconds: float) -> bool:
    """Whether these folds' rows are enough to tell candidates apart."""
    scored = np.concatenate(tests)
    if len(scored) < max(_LEAST_SCORED, _SCORED_A_SECOND * seconds):
        return False
    if (groups := problem.groups(scored)) is not None and len(np.unique(groups)) < _LEAST_RARE:
        return False
    if not len(problem.labels):
        return True
    rare = len(scored) - np.bincount(problem.y[scored]).max()
    return bool(rare >= _LEAST_RARE and problem.absent(scored) == problem.absent(sample))


@dataclass(frozen=True)
class Family:
    """A kind of estimator, and the settings that the search tries for it."""

    estimator: Any
    space: dict[str, list[Any]]
    """Each setting's values, from the simplest model to the most flexible."""
    most_rows: float = math.inf
    others: tuple[dict[str, Any], ...] = ()
    """More settings to start from, besides the estimator's own."""

    def starts(self) -> list[Any]:
        return [self.estimator, *(clone(self.estimator).set_params(**x) for x in self.others)]

    def varied(self, estimator: Any, random: Random, way: int = 0) -> Any:
        """A neighbour of the estimator: a simpler one, a more flexible one, or for 0 any."""
        settings, now = {}, estimator.get_params()
        names = (
            list(self.space) if way else random.sample(list(self.space), min(2, len(self.space)))
        )
        for name in names:
            values = self.space[name]
            at = values.index(now[name]) if now[name] in values else len(values) // 2
            step = way or random.choice([-2, -1, 1, 2])
            settings[name] = values[min(max(at + step, 0), len(values) - 1)]
        return clone(estimator).set_params(**settings)


def default_boosting(classify: bool) -> Any:
    if classify:
        return ensemble.HistGradientBoostingClassifier()
    return ensemble.HistGradientBoostingRegressor()


def _lightgbm(classify: bool, rows: int, notes: list[str]) -> dict[str, Family]:
    """LightGBM's family, if it is installed."""
    if find_spec("lightgbm") is None:
        return {}
    try:
        kind = getattr(import_module("lightgbm"), "LGBMClassifier" if classify else "LGBMRegressor")
    except (ImportError, OSError) as error:  # as on a Mac that lacks OpenMP
        notes.append(
            f"LightGBM is installed, but cannot be loaded: {' '.join(str(error).split()):.200}"
        )
        return {}
    space: dict[str, list[Any]] = {
        "num_leaves": [4, 8, 16, 31, 64, 128, 256],
        "min_child_samples": [200, 100, 50, 20, 10, 5, 2],
        "learning_rate": [0.02, 0.03, 0.05, 0.1, 0.15],
        "colsample_bytree": [0.2, 0.35, 0.5, 0.75, 1.0],
        "reg_lambda": [100.0, 30.0, 10.0, 1.0, 0.0],
    }
    plain = kind(colsample_bytree=0.75, reg_lambda=1.0, force_col_wise=True, verbose=-1)
    if rows < _SMALL:  # its folds are too small to say when to stop
        return {"lightgbm": Family(plain.set_params(num_leaves=8, min_child_samples=10), space)}
    others = (
        {"num_leaves": 128, "min_child_samples": 50, "reg_lambda": 10.0},
        {"num_leaves": 8, "min_child_samples": 10, "colsample_bytree": 0.5},
        {"num_leaves": 128, "extra_trees": True, "reg_lambda": 10.0},
    )
    return {"lightgbm": Family(plain.set_params(n_estimators=MOST_TREES), space, others=others)}


def families(classify: bool, rows: int, notes: list[str]) -> dict[str, Family]:
    """In the order in which they are first tried."""

    def either(module: Any, name: str, **settings: Any) -> Any:
        return getattr(module, name + ("Classifier" if classify else "Regressor"))(**settings)

    strengths = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0]
    if classify:
        linear = Family(linear_model.LogisticRegression(max_iter=300), {"C": strengths})
    else:
        linear = Family(linear_model.Ridge(), {"alpha": [1000.0, 300.0, *strengths[::-1]]})
    kernel = svm.SVC(C=3.0) if classify else svm.SVR()
    forest: dict[str, list[Any]] = {
        "min_samples_leaf": [20, 10, 5, 3, 2, 1],
        "max_features": ["sqrt", 0.33, 0.5, 0.75, 1.0],
    }
    boosting: dict[str, list[Any]] = {
        "max_leaf_nodes": [3, 4, 8, 16, 31, 64, 128],
        "min_samples_leaf": [50, 20, 10, 5, 2],
        "learning_rate": [0.02, 0.03, 0.05, 0.1, 0.2],
        "max_iter": [50, 100, 200, 400, 800],
        "max_features": [0.2, 0.35, 0.5, 0.75, 1.0],
        "l2_regularization": [30.0, 10.0, 1.0, 0.0],
    }
    size = {"max_leaf_nodes": 4, "min_samples_leaf": 10} if rows < _SMALL else {"max_iter": 400}
    network = either(neural_network, "MLP", alpha=0.1, learning_rate_init=0.01, max_iter=100)
    every = {
        "linear": linear,
        "svm": Family(kernel, {"C": strengths, "gamma": [0.003, 0.01, 0.03, "scale", 0.3]}, 5_000),
        "extra trees": Family(either(ensemble, "ExtraTrees"), forest),
        "boosting": Family(
            default_boosting(classify).set_params(max_features=0.5, **size), boosting
        ),
        "forest": Family(either(ensemble, "RandomForest", max_features=0.33), forest),
        "network": Family(
            network.set_params(early_stopping=rows > _SMALL),
            {
                "alpha": [10.0, 3.0, 1.0, 0.1, 0.01],
                "hidden_layer_sizes": [(30,), (100,), (100, 50)],
            },
        ),
        "neighbours": Family(
            either(neighbors, "KNeighbors", n_neighbors=10, weights="distance"),
            {"n_neighbors": [40, 20, 10, 5, 3], "p": [1, 2]},
            20_000,
        ),
    }
    every |= _lightgbm(classify, rows, notes)
    if rows > _LARGE:
        every = _for_large(every)
    return {name: family for name, family in every.items() if rows <= family.most_rows}


def _for_large(every: dict[str, Family]) -> dict[str, Family]:
    """Boosted trees come first, and the slow families get settings that make them quicker."""
    for name in ("extra trees", "forest"):
        every[name].estimator.set_params(n_estimators=40, min_samples_leaf=10, max_features=0.5)
    every["network"].estimator.set_params(
        alpha=0.01, learning_rate_init=0.003, max_iter=25, n_iter_no_change=4
    )
    if "lightgbm" in every:
        del every["boosting"]
    else:
        others = ({"max_leaf_nodes": 8}, {"max_leaf_nodes": 128, "l2_regularization": 10.0})
        every["boosting"] = replace(every["boosting"], others=others)
    first = [name for name in ("linear", *_BOOSTED, "network") if name in every]
    return {name: every[name] for name in first} | every


@dataclass(frozen=True)
class Ideas:
    """What one agent would like to have tried."""

    agent: str
    features: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    estimators: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    """A row of the leaderboard: a recipe that was cross-validated, and its score."""

    recipe: Recipe
    trial: Trial
    round: int
    trainer: str
    score: float
    loss: float


@dataclass(frozen=True)
class Choice:
    """The best blend of candidates so far, as a weight for each candidate's name."""

    weights: dict[str, float]
    predictions: Any
    score: float


class Search:
    """The record of a search, which also plans each round and chooses the best blend.

    `train` holds the training rows' positions in the table. If `with_model`, a language model sees
    the first fold, so that fold counts towards no score.
    """

    def __init__(
        self,
        study: Study,
        evaluator: Evaluator,
        train: Any,
        *,
        with_model: bool,
        seconds: float,
        trainers: int,
    ) -> None:
        self._growth = len(train) / sum(len(learnt) for learnt, _ in study.folds)
        """How long a last fit takes, relative to the candidate's cross-validation."""
        self._is_large = len(train) > _LARGE and self._growth > 0.5
        self.share = max(0.35, 0.92 / (1 + self._growth / 2)) if self._is_large else 0.85
        """The share of the run's `seconds` that the search has."""
        self.fit_seconds = seconds * (0.92 - self.share if self._is_large else 0.25)
        """The time for a last fit."""
        self._blend_seconds = self.fit_seconds * trainers if self._is_large else math.inf
        self.notes: list[str] = []
        unscored = len(study.folds[0][1]) if with_model else 0
        self.metric, self.tested, self._train = evaluator.name, len(study.tested), train
        self.rows = len(train)
        self.entries: dict[str, Entry] = {}
        self.failures: dict[str, str] = {}
        self.scored = train[study.tested[unscored:]]
        self._study, self._evaluator, self._unscored = study, evaluator, unscored
        self._families = families(bool(study.classes), len(train), self.notes)
        self._planned: dict[str, Recipe] = {}

    @property
    def formulas(self) -> list[str]:
        return sorted({f for recipe in self._planned.values() for f in recipe.features.values()})

    def plan(self, number: int, ideas: list[Ideas]) -> list[Recipe]:
        """The round's recipes, the most promising first, since the time may not do for all."""
        recipes: list[Recipe] = []
        seen = set(map(_key, self._planned.values()))
        for recipe in self._candidates(ideas, Random(f"{self._study.seed} {number}")):
            if _key(recipe) not in seen:
                seen.add(_key(recipe))
                name = recipe.name or f"{recipe.family} {number}.{len(recipes) + 1}"
                recipes.append(replace(recipe, name=name))
        self._planned |= {recipe.name: recipe for recipe in recipes}
        return recipes

    def _candidates(self, ideas: list[Ideas], random: Random) -> Iterator[Recipe]:
        reference = Recipe("", "boosting", default_boosting(bool(self._study.classes)))
        first = [
            Recipe("", name, start)
            for name, family in self._families.items()
            for start in family.starts()
        ]
        if not self.entries:
            # The linear model is quick, and is there even if boosting fails.
            yield replace(reference, name=REFERENCE, required=True)
            yield replace(first[0], required=True)
            if self._evaluator.wants_balance:
                yield replace(first[0], balance=True, required=True)
                yield from [replace(r, balance=True) for r in first if r.family in _BOOSTED][:2]
        leaders = self._leaders() or [reference, first[0]]
        for each in ideas:
            for recipe in self._applied(each, leaders, random):
                yield replace(recipe, ideas=tuple(dict.fromkeys((*recipe.ideas, each.agent))))
        yield from first
        known = [recipe for recipe in self._leaders() if recipe.family in self._families][:3]
        for base in (known[:1] + known * _TUNED)[:_TUNED]:
            yield replace(
                base, estimator=self._families[base.family].varied(base.estimator, random)
            )
        for base in known[1:]:
            if best := leaders[0].features:
                ideas_in = tuple(dict.fromkeys(base.ideas + leaders[0].ideas))
                yield replace(base, features=best, ideas=ideas_in)

    def _applied(self, ideas: Ideas, leaders: list[Recipe], random: Random) -> Iterator[Recipe]:
        for estimator in ideas.estimators:
            family = type(estimator).__name__
            yield replace(leaders[0], family=family, estimator=estimator, foreign=True)
        # A tree and a smooth model are helped by different features.
        trees = [recipe for recipe in leaders if recipe.family in _BOOSTED][:1]
        for base in (leaders[:2] + trees) if ideas.features else []:
            yield replace(base, features=base.features | ideas.features)
        for finding in ideas.findings:
            yield from list(self._from_finding(finding, leaders, random))[:2]

    def _from_finding(
        self, finding: Finding, leaders: list[Recipe], random: Random
    ) -> Iterator[Recipe]:
        for base in leaders:
            if finding.advice == "omit":
                yield replace(base, omit=tuple(sorted({*base.omit, *finding.columns})))
            elif finding.advice == "log_target":
                yield replace(base, log_target=True)
            elif finding.advice == "balance" and "class_weight" in base.estimator.get_params():
                yield replace(base, balance=True)
            elif finding.advice in ("simplify", "deepen") and base.family in self._families:
                way = 1 if finding.advice == "deepen" else -1
                varied = self._families[base.family].varied(base.estimator, random, way)
                yield replace(base, estimator=varied)

    def _ranked(self) -> list[Entry]:
        return sorted(self.entries.values(), key=lambda entry: (entry.loss, entry.recipe.name))

    def _leaders(self) -> list[Recipe]:
        """The best of each family, the best first."""
        best: dict[str, Recipe] = {}
        for entry in self._ranked():
            recipe = replace(entry.recipe, name="", required=False, trees=None)
            best.setdefault(recipe.family, recipe)
        return list(best.values())

    def record(self, number: int, trainer: str, trials: list[Trial]) -> None:
        for trial in trials:
            if trial.error:
                self.failures[trial.name] = trial.error
            elif math.isinf(loss := self._loss(trial.predictions)):
                self.failures[trial.name] = f"{self._evaluator.name} cannot score its predictions"
            else:
                recipe = replace(self._planned[trial.name], trees=trial.trees)
                score = self._score(trial.predictions)
                self.entries[trial.name] = Entry(recipe, trial, number, trainer, score, loss)

    def _loss(self, predictions: Any) -> float:
        return self._evaluator.loss(predictions[self._unscored :], self.scored)

    def _score(self, predictions: Any) -> float:
        return self._evaluator.of_outputs(predictions[self._unscored :], self.scored)

    def choose(self) -> Choice:
        """One winner of a noisy contest is too often just the luckiest, so this is a blend."""
        choice = self._greedy()
        if self._evaluator.follows_squares and not self._is_large:
            # On a small table, weights that were fitted to the folds are mostly luck too.
            firsts = {entry.recipe.family: entry for entry in reversed(self._ranked())}
            best = sorted(firsts.values(), key=lambda entry: entry.loss)[:_EVEN_AMONG]
            top = best[0].trial.predictions
            even = self._blend(
                [e.recipe.name for e in best if self._ties(e.trial.predictions, top)]
            )
            choice = even if self._ties(even.predictions, choice.predictions) else choice
        plain = self.entries.get(REFERENCE)
        return self._blend([REFERENCE]) if plain and plain.score > choice.score else choice

    def _greedy(self) -> Choice:
        """Forward selection with replacement, among those that there is time to fit."""
        among = {e.recipe.name: e.trial.predictions for e in self._ranked()[:_BLEND_AMONG]}
        picks: list[str] = []
        total: Any = 0
        best, least = picks, math.inf
        for count in range(1, _BLEND_STEPS + 1):
            among = {n: p for n, p in among.items() if self._has_time(picks, n)}
            loss, name = min((self._loss((total + p) / count), n) for n, p in among.items())
            picks, total = [*picks, name], total + among[name]
            if loss < least - 1e-12:
                best, least = picks, loss
        return self._blend(best)

    def _has_time(self, picks: list[str], name: str) -> bool:
        spent = sum(self.entries[each].trial.seconds for each in {*picks, name})
        return not picks or name in picks or spent * self._growth <= self._blend_seconds

    def _blend(self, picks: list[str]) -> Choice:
        weights = {name: times / len(picks) for name, times in Counter(picks).most_common()}
        mean = np.mean([self.entries[name].trial.predictions for name in picks], axis=0)
        return Choice(weights, mean, self._score(mean))

    def _ties(self, predictions: Any, better: Any) -> bool:
        """Whether they are within two standard errors of the better ones, row by row."""
        mine, theirs = (
            self._evaluator.squares(each[self._unscored :], self.scored)
            for each in (predictions, better)
        )
        return bool((mine - theirs).mean() <= 2 * (mine - theirs).std() / math.sqrt(len(mine)))

    @property
    def least_loss(self) -> float:
        return min(entry.loss for entry in self.entries.values())

    def affordable(self, name: str, seconds: float) -> int:
        """How many rows it can be fitted on in this time. Never fewer than the search used."""
        folds, spent = self._study.folds, max(self.entries[name].trial.seconds, 1e-3)
        in_time = math.ceil(sum(len(train) for train, _ in folds) * seconds / spent)
        return min(self.rows, max(in_time, sum(map(len, folds[-1]))))

    def shown(self, predictions: Any) -> Any:
        """Those of the fold that a model may see, as labels or numbers."""
        first, labels = predictions[: self._unscored], self._evaluator.labels
        return labels[first.argmax(axis=1)] if len(labels) else first

    def leaderboard(self, choice: Choice) -> pd.DataFrame:
        """By the cross-validation score. `weight` is a candidate's share in the final model."""
        lines: list[dict[str, Any]] = [
            {
                "name": entry.recipe.name,
                "score": entry.score,
                "weight": choice.weights.get(entry.recipe.name, 0.0),
                "round": entry.round,
                "trainer": entry.trainer,
                "ideas_from": ", ".join(entry.recipe.ideas),
                "seconds": round(entry.trial.seconds, 2),
                "recipe": _described(entry.recipe),
            }
            for entry in self._ranked()
        ]
        blank = {"weight": 0.0, "round": 0, "trainer": "", "ideas_from": "", "seconds": 0.0}
        if len(choice.weights) > 1:
            parts = " + ".join(f"{weight:.2f} {name}" for name, weight in choice.weights.items())
            lines.insert(0, {"name": "blend", "score": choice.score, **blank, "recipe": parts})
        guess = "the commonest class" if self._study.classes else "the mean"
        trivial = self._evaluator.of_baseline(self._train, self.scored)
        lines.append({"name": "baseline", "score": trivial, **blank, "recipe": f"always {guess}"})
        board = pd.DataFrame(lines)
        return board.sort_values("score", ascending=False, kind="stable", ignore_index=True)


def _described(recipe: Recipe) -> str:
    parts = [" ".join(repr(recipe.estimator).split())]
    parts += [f"stopped at {recipe.trees} trees"] if recipe.trees else []
    parts += [f"with {formula}" for formula in recipe.features.values()]
    parts += [f"without {', '.join(recipe.omit)}"] if recipe.omit else []
    parts += ["with balanced classes"] * recipe.balance + ["on log(1 + y)"] * recipe.log_target
    return "; ".join(parts)


def _key(recipe: Recipe) -> str:
    return repr((recipe.estimator, recipe.features, recipe.omit, recipe.balance, recipe.log_target))
