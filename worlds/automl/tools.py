"""The functions that the rule-based agents' cells call.

Trainers call `cross_validate` and `fit`, the data agent `audit`, the critic `criticise`, and the
feature agent `invent`.
"""

import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import combinations
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier
from sklearn.metrics import balanced_accuracy_score, r2_score
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.class_weight import compute_sample_weight
from threadpoolctl import threadpool_limits

from townsim.worlds.automl.portable.formulas import MAX_FORMULA, compute
from townsim.worlds.automl.portable.predictor import Encoder, outputs

LEAK = 0.99
"""A column that alone reaches this balanced accuracy, or this R², is the target in disguise."""
_LIKELY_LEAK, _STRONG = 0.97, 0.9
"""A column is a likely leak from the first, or from the second if no other comes near it."""
MOST_TREES = 3_000
"""A LightGBM estimator with this many trees is stopped early, when its fold gains no more."""
_IDLE_TREES = 30
_SAMPLE = 5_000
_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key)$|^id[\W_]|^(index|row|no\.?|nr|#|unnamed: \d+)$)|[a-z]I[dD]$"
)


Advice = Literal["balance", "log_target", "omit", "combine", "simplify", "deepen"]
_COMBINED = 8
"""The most columns whose pairs are tried as features."""


@dataclass(frozen=True)
class Study:
    """What the rule-based agents know besides the rows. None of it is from the hold-out."""

    y: Any
    classes: int
    """0 for regression."""
    folds: list[tuple[Any, Any]]
    seed: int
    threads: int = 1
    groups: Any = None

    @property
    def tested(self) -> Any:
        """The rows that a trial's predictions are of, in their order."""
        return np.concatenate([test for _, test in self.folds])


@dataclass(frozen=True)
class Recipe:
    """One candidate: an estimator that is not fitted, and how the data is prepared for it."""

    name: str
    family: str
    estimator: BaseEstimator
    features: dict[str, str] = field(default_factory=dict)
    omit: tuple[str, ...] = ()
    balance: bool = False
    log_target: bool = False
    ideas: tuple[str, ...] = ()
    """The agents whose ideas it holds."""
    foreign: bool = False
    """Whether a model chose the estimator."""
    required: bool = False
    """Whether it is tried even when the time is up."""
    trees: int | None = None
    """How many the last fit has, if the trial was stopped early."""


@dataclass(frozen=True)
class Trial:
    """The result of cross-validating one recipe."""

    name: str
    seconds: float
    predictions: Any = None
    """Each made by a model that had not seen the row. None if it failed."""
    error: str = ""
    trees: int | None = None
    """The mean over the folds, if they were stopped early."""


class _OutOfTimeError(Exception):
    """Raised when a recipe's remaining folds would pass the deadline."""


def cross_validate(
    recipes: list[Recipe], rows: pd.DataFrame, study: Study, deadline: float
) -> list[Trial]:
    """A recipe is given up as soon as its folds so far show that it would pass the deadline."""
    trials = []
    encoded: dict[Any, Any] = {}
    for recipe in recipes:
        began = time.time()
        try:
            with _quietly(study):
                parts, trees = zip(*_folds(recipe, rows, study, deadline, encoded), strict=True)
            made = np.concatenate(parts)
            if not np.isfinite(made).all():
                raise ValueError("some of its predictions are not numbers")
        except _OutOfTimeError:
            continue
        except Exception as error:  # one estimator's fault must not end the search
            said = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            trials.append(Trial(recipe.name, time.time() - began, error=said))
        else:
            mean = round(np.mean([count for count in trees if count])) if any(trees) else None
            trials.append(Trial(recipe.name, time.time() - began, made, trees=mean))
    return trials


def fit(recipe: Recipe, rows: pd.DataFrame, study: Study, count: int) -> Pipeline:
    """On `count` of the rows."""
    picked = np.sort(np.random.default_rng(study.seed).permutation(len(rows))[:count])
    if recipe.trees:
        # More rows bear a closer fit. Longer steps give one in no more time, as more trees do not.
        growth = count / np.mean([len(train) for train, _ in study.folds])
        rate = round(min(float(recipe.estimator.learning_rate * growth**0.4), 0.3), 4)
        settled = clone(recipe.estimator).set_params(n_estimators=recipe.trees, learning_rate=rate)
        recipe = replace(recipe, estimator=settled)
    with _quietly(study):
        encoder = _encoder(recipe, study)
        matrix = encoder.fit_transform(rows.iloc[picked], study.y[picked])
        learner = _learner(recipe, encoder, study).fit(matrix, study.y[picked])
    return Pipeline([("encode", encoder), ("learn", learner)])


@contextmanager
def _quietly(study: Study) -> Iterator[None]:
    # Trainers that each took every core would be many times slower than with a share each.
    with threadpool_limits(study.threads), warnings.catch_warnings(action="ignore"):
        yield


def _folds(
    recipe: Recipe, rows: pd.DataFrame, study: Study, deadline: float, encoded: dict[Any, Any]
) -> Iterator[tuple[Any, int]]:
    """Each fold's predictions, and the trees that it had if it was stopped early."""
    began = time.time()
    for done, (train, test) in enumerate(study.folds):
        to_come = (time.time() - began) / max(done, 1) * (len(study.folds) - done)
        if time.time() + to_come > deadline and not recipe.required:
            raise _OutOfTimeError
        encoder = _encoder(recipe, study)
        key = (done, encoder.style, recipe.omit, *recipe.features.items())
        if key not in encoded:
            known = encoder.fit_transform(rows.iloc[train], study.y[train])
            encoded[key] = encoder, known, encoder.transform(rows.iloc[test])
        encoder, known, unknown = encoded[key]
        # The earliest rows may all be of one class, which no classifier can be fitted on.
        alone = study.classes and np.ptp(study.y[train]) == 0
        learner = DummyClassifier() if alone else _learner(recipe, encoder, study)
        trees = 0
        if not alone and _is_lightgbm(recipe) and recipe.estimator.n_estimators == MOST_TREES:
            until = time.time() + (deadline - time.time()) / 2 / (len(study.folds) - done)
            watch = _early_stopping(recipe, study, unknown, train, test, until)
            learner.fit(known, study.y[train], **watch)
            trees = getattr(learner, "regressor_", learner).best_iteration_ or MOST_TREES
        else:
            learner.fit(known, study.y[train])
        yield outputs(learner, unknown, study.classes), trees


def _is_lightgbm(recipe: Recipe) -> bool:
    return type(recipe.estimator).__module__.startswith("lightgbm.")


def _early_stopping(
    recipe: Recipe, study: Study, unknown: Any, train: Any, test: Any, until: float
) -> dict[str, Any]:
    """LightGBM's arguments to stop when the fold's own rows gain no more, or at `until`."""
    callback, y = import_module("lightgbm.callback"), study.y[test]

    def in_time(now: Any) -> None:
        if time.time() > until and now.iteration >= _IDLE_TREES:
            raise callback.EarlyStopException(now.iteration, now.evaluation_result_list)

    if study.classes:
        learnt = np.isin(y, study.y[train])
        unknown, y = unknown[learnt], y[learnt]
    return {
        "eval_set": [(unknown, np.log1p(y) if recipe.log_target else y)],
        "eval_sample_weight": [compute_sample_weight("balanced", y)] if recipe.balance else None,
        "callbacks": [callback.early_stopping(_IDLE_TREES, verbose=False), in_time],
    }


def _encoder(recipe: Recipe, study: Study) -> Encoder:
    kind = type(recipe.estimator)
    style = (
        "filled" if kind.__module__.startswith(("sklearn.ensemble", "sklearn.tree")) else "scaled"
    )
    if kind.__name__.startswith("HistGradientBoosting") or _is_lightgbm(recipe):
        style = "native"
    return Encoder(recipe.features, recipe.omit, style, bool(study.classes))


def _learner(recipe: Recipe, encoder: Encoder, study: Study) -> Any:
    learner = clone(recipe.estimator)
    settings: dict[str, Any] = {"random_state": study.seed}
    if _is_lightgbm(recipe):  # which would take every core, whatever the thread pools' limit
        settings["n_jobs"] = study.threads
    if recipe.balance:
        settings["class_weight"] = "balanced"
    for name in learner.get_params():
        if (last := name.rpartition("__")[2]) in settings:
            learner.set_params(**{name: settings[last]})
    if study.classes:
        if hasattr(learner, "predict_proba"):
            return learner
        return CalibratedClassifierCV(learner, cv=3, ensemble=False, method="temperature")
    if encoder.style == "scaled":
        learner = TransformedTargetRegressor(learner, transformer=StandardScaler())
    if recipe.log_target:
        learner = TransformedTargetRegressor(learner, func=np.log1p, inverse_func=np.expm1)
    return learner


def audit(
    rows: pd.DataFrame, study: Study, keep: list[str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The reason to drop each column that has one, and why each likely leak is one."""
    dropped, leaks, strengths = {}, {}, {}
    measure = "a balanced accuracy" if study.classes else "an R²"
    for name in map(str, rows):
        if name not in keep and (reason := _useless(name, rows[name])):
            dropped[name] = reason
        # Two folds are enough to clear most columns, and a table may have thousands.
        elif (rough := strength(rows[name], study, 2)) > 0.7:
            strengths[name] = strength(rows[name], study, 10, study.groups)
        else:
            strengths[name] = rough
    ranked = sorted((each for each in strengths.values() if each < LEAK), reverse=True)
    for name, alone in strengths.items():
        if name in keep:
            continue
        said = f"alone it predicts the target with {measure} of {alone:.3f}"
        stands_out = alone >= _STRONG and len(ranked) > 1 and 4 * (1 - alone) < 1 - ranked[1]
        if alone >= LEAK:
            dropped[name] = f"leaks the target: alone it predicts it with {measure} of {alone:.3f}"
            leaks[name] = said
        elif why := _telling_gaps(rows[name], study):
            leaks[name] = why
        elif alone >= _LIKELY_LEAK or stands_out:
            leaks[name] = said
    return dropped, leaks


def _useless(name: str, column: "pd.Series[Any]") -> str | None:
    if column.isna().all():
        return "empty: it has no values"
    if column.nunique(dropna=False) == 1:
        return "constant: it is the same in every row"
    if _identifies(name, column.dropna()) and column.notna().mean() > 0.5:
        return "identifier: it names rows and does not describe them"
    return None


def _telling_gaps(column: "pd.Series[Any]", study: Study) -> str | None:
    """Whether the column is filled, or empty, for one outcome only, as a date of cancelling is.

    A value that most rows have, such as 0, may stand for empty. In a regression, the two outcomes
    are the commonest value, such as a claim of 0, and any other.
    """
    y = study.y if study.classes else (study.y != stats.mode(study.y).mode).astype(int)
    sizes, gaps = np.bincount(y), column.isna().to_numpy()
    if not study.classes and sizes[0] < len(y) / 20:
        return None
    sides = {"is filled": ~gaps, "is empty": gaps}
    if len(counts := column.value_counts()) > 2 and counts.iloc[0] > len(column) / 2:
        usual = counts.index[0]
        shown = f"{usual:g}" if isinstance(usual, float) else f"{str(usual)!r:.40}"
        sides[f"differs from {shown}"] = ~gaps & (column != usual).to_numpy()
    for words, side in sides.items():
        among = np.bincount(y[side], minlength=len(sizes))
        outcome = among.argmax()
        hits, others = among[outcome], side.sum() - among[outcome]
        if not hits or sizes[outcome] == len(y):
            continue
        reach, elsewhere = hits / sizes[outcome], others / (len(y) - sizes[outcome])
        # Rows of one group are one piece of evidence.
        cases = hits if study.groups is None else len(np.unique(study.groups[side]))
        by_chance = stats.binom.sf(cases - 1, cases + others, sizes[outcome] / len(y))
        if reach >= 0.25 and others <= hits / 20 and elsewhere <= reach / 50 and by_chance < 1e-6:
            whose = "one class" if study.classes else "the target's commonest value"
            whose = f"with {whose}" if study.classes or not outcome else f"without {whose}"
            return (
                f"it {words} in {reach:.0%} of the rows {whose}, and in {elsewhere:.1%} of the rest"
            )
    return None


def _identifies(name: str, values: "pd.Series[Any]") -> bool:
    share = values.nunique() / len(values)
    if values.dtype.kind == "M" or (values.dtype.kind == "f" and (values % 1 != 0).any()):
        return False
    if _ID_NAME.search(name) and share > 0.5:
        return True
    if share < 0.98:
        return False
    if values.dtype.kind != "f":
        return bool(values.str.contains(" ").mean() < 0.1)  # free text is worth learning from
    # Prices and areas can be whole and distinct too, but they are not a run of numbers.
    return bool(values.max() - values.min() < 1.5 * len(values))


def strength(column: "pd.Series[Any]", study: Study, folds: int, groups: Any = None) -> float:
    """How well this column alone predicts rows, or groups, that were not used to learn from it."""
    picked = np.random.default_rng(study.seed).permutation(len(column))[:_SAMPLE]
    x, y = as_numbers(column.iloc[picked]), study.y[picked]
    splits = KFold(folds).split(x)
    if groups is not None and (count := len(np.unique(groups[picked]))) > 1:
        # Else a patient's age would find the patient's other rows, and pass for the diagnosis.
        splits = GroupKFold(min(folds, count)).split(x, groups=groups[picked])
    with warnings.catch_warnings(action="ignore"):
        if study.classes:
            # A class of a few rows cannot be predicted even from a copy of the target.
            common = np.bincount(y)[y] >= min(5, np.bincount(y).max())
            tree = DecisionTreeClassifier(random_state=0)
            guesses = cross_val_predict(tree, x[:, None], y, cv=splits)
            return float(balanced_accuracy_score(y[common], guesses[common]))
        # In ranks, where a logarithm of the target is as plain as a copy.
        ranks = pd.Series(y).rank()
        tree = DecisionTreeRegressor(random_state=0)
        stepped = r2_score(ranks, cross_val_predict(tree, x[:, None], ranks, cv=splits))
        if column.dtype.kind != "f" or np.isnan(x).mean() > 0.2:
            return float(stepped)
        return float(np.nanmax([stepped, pd.Series(x).corr(ranks, "spearman") ** 2]))


def as_numbers(column: "pd.Series[Any]") -> Any:
    """Words become codes, and dates seconds."""
    if column.dtype.kind == "M":
        return (column - column.min()).dt.total_seconds().to_numpy()
    if column.dtype.kind == "f":
        return column.clip(-1e30, 1e30).to_numpy()
    return pd.factorize(column)[0].astype(float)


@dataclass(frozen=True)
class Finding:
    """What is wrong with the best model so far, and what the next round should try."""

    text: str
    advice: Advice
    columns: tuple[str, ...] = ()


def criticise(rows: pd.DataFrame, study: Study, predictions: Any) -> list[Finding]:
    y, rows = study.y[study.tested], rows.iloc[study.tested]
    findings = []
    if study.classes:
        errors = 1 - predictions[np.arange(len(y)), y]
        shares = pd.Series(y).value_counts(normalize=True)
        recall = float((predictions.argmax(axis=1) == y)[y == shares.index[-1]].mean())
        if shares.iloc[-1] < shares.iloc[0] / 2 and recall < 0.7:
            said = f"The rarest class is found in only {recall:.0%} of its rows."
            findings.append(Finding(said, "balance"))
    else:
        errors = np.abs(y - predictions)
        if study.y.min() >= 0 and stats.skew(y) > 1 and _link(predictions, errors) < 0.01:
            findings.append(Finding("The target is skewed, and errors grow with it.", "log_target"))
    rows, y, errors = rows[:_SAMPLE], y[:_SAMPLE], errors[:_SAMPLE]
    idle = tuple(str(name) for name, column in rows.items() if _differs(column, y, study) > 0.2)
    if 0 < len(idle) < rows.shape[1]:
        findings.append(Finding(f"No link to the target shows in {_listed(idle)}.", "omit", idle))
    links = {name: _link(rows[name].to_numpy(), errors) for name in _numeric(rows)}
    uneven = tuple(sorted((n for n in links if links[n] < 0.01), key=links.__getitem__)[:3])
    if uneven:
        findings.append(Finding(f"Errors vary with {_listed(uneven)}.", "combine", uneven))
    return findings


def invent(
    rows: pd.DataFrame, study: Study, predictions: Any, findings: list[Finding], tried: list[str]
) -> dict[str, str]:
    """The few sums, products and ratios of two columns that best explain the errors."""
    rows, y = rows.iloc[study.tested[:_SAMPLE]], study.y[study.tested[:_SAMPLE]]
    truth = np.eye(study.classes)[y] if study.classes else y[:, None]
    errors = truth - predictions[:_SAMPLE].reshape(truth.shape)
    numeric = sorted(_numeric(rows), key=lambda name: _differs(rows[name], y, study))
    named = [
        name for finding in findings if finding.advice == "combine" for name in finding.columns
    ]
    chosen = list(dict.fromkeys(name for name in named + numeric if name in numeric))[:_COMBINED]
    dates = [str(name) for name, column in rows.items() if column.dtype.kind == "M"][:_COMBINED]
    pairs = [(a, sign, b) for a, b in combinations(chosen, 2) for sign in "*/-+"]
    pairs += [(b, "/", a) for a, b in combinations(chosen, 2)]
    pairs += [(a, "-", b) for a, b in combinations(dates, 2)]
    ideas = {f"{a} {sign} {b}": f"df[{a!r}] {sign} df[{b!r}]" for a, sign, b in pairs}
    worth = {
        name: _explains(compute(formula, rows), errors)
        for name, formula in ideas.items()
        if formula not in tried and name not in rows and len(formula) <= MAX_FORMULA
    }
    return {name: ideas[name] for name in sorted(worth, key=worth.__getitem__, reverse=True)[:3]}


def _explains(feature: "pd.Series[Any]", errors: Any) -> float:
    ranks = feature.rank(pct=True).fillna(0.5).to_numpy() - 0.5
    return float(np.abs(ranks @ (errors - errors.mean(axis=0))).max())


def _numeric(rows: pd.DataFrame) -> list[str]:
    return [
        str(n) for n, column in rows.items() if column.dtype.kind == "f" and column.nunique() > 2
    ]


def _link(x: Any, y: Any) -> float:
    """The p-value of a rank correlation."""
    known = ~np.isnan(x)
    if known.sum() < 10 or np.ptp(x[known]) == 0 or np.ptp(y[known]) == 0:
        return 1.0
    return float(stats.spearmanr(x[known], y[known]).pvalue)


def _differs(column: "pd.Series[Any]", y: Any, study: Study) -> float:
    """The p-value for the target's being the same whatever the column holds."""
    x = as_numbers(column)
    if column.dtype.kind == "O" and x.max() > len(x) / 5:
        return 0.0  # free text, of which this test can say nothing
    kinds = x if column.dtype.kind == "O" else _bins(x)
    table = stats.contingency.crosstab(kinds, y if study.classes else _bins(y)).count
    return float(stats.chi2_contingency(table).pvalue)


def _bins(x: Any) -> Any:
    return np.ceil(pd.Series(x).rank(pct=True).fillna(0).to_numpy() * 4)


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
