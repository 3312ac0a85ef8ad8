"""Scores predictions in the host, with any scikit-learn metric or scorer."""

import difflib
import inspect
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from townsim import UsageError
from townsim.worlds.automl.problem import Problem

Metric = str | Callable[..., float]

_SHORT = {
    "auc": "roc_auc",
    "mae": "mean_absolute_error",
    "mape": "mean_absolute_percentage_error",
    "mse": "mean_squared_error",
    "rmse": "root_mean_squared_error",
    "logloss": "log_loss",
}
_OF_ONE_CLASS = {
    "f1": "predict",
    "precision": "predict",
    "recall": "predict",
    "jaccard": "predict",
    "average_precision": "predict_proba",
}
_OF_ALL_LABELS = {
    "neg_log_loss": metrics.log_loss,
    "neg_brier_score": metrics.brier_score_loss,
    "d2_log_loss_score": metrics.d2_log_loss_score,
    "d2_brier_score": metrics.d2_brier_score,
}
"""These are told the labels, since a rare class may be absent from a fold."""
_OF_CHANCES = ("roc_auc", "log_loss", "brier", "average_precision", "top_k")
_FOLLOW_SQUARES = ("accuracy", "r2", "neg_mean_squared_error", "neg_root_mean_squared_error")


def metric_name(metric: Metric) -> str:
    """scikit-learn's own name for it, where it has one."""
    if callable(metric):
        function = metric.func if isinstance(metric, partial) else metric
        return str(getattr(function, "__name__", function))
    known = metrics.get_scorer_names()
    typed = str(metric).strip().lower().replace("-", "_").replace("²", "2")
    typed = _SHORT.get(typed, typed)
    for name in (typed, typed.removesuffix("_score"), f"neg_{typed}"):
        if name in known:
            return name
    near = difflib.get_close_matches(typed, known, 1)
    hint = f"Did you mean {near[0]!r}?" if near else "Try accuracy, f1_macro, roc_auc, r2 or rmse."
    raise UsageError(f"{metric!r:.60} is not one of scikit-learn's metrics. {hint}")


def _by_name(metric: Metric) -> Metric:
    """scikit-learn's `f1_score` is "f1", whose task and positive class are then known."""
    if inspect.isfunction(metric) and metric.__module__.startswith("sklearn.metrics"):
        with suppress(UsageError):
            return metric_name(metric.__name__)
    return metric


def task_of(metric: Metric | None) -> str | None:
    """The kind of problem that a metric's name gives away."""
    if metric is None or callable(metric := _by_name(metric)):
        return None
    name = metric_name(metric)
    of_numbers = name in ("r2", "explained_variance") or name.endswith(("_error", "_deviance"))
    return "regression" if of_numbers or "absolute" in name else "classification"


class _Recorded(BaseEstimator):  # type: ignore[misc]
    """A stand-in for a model, which gives a scorer the predictions that a trainer made."""

    def __init__(self, outputs: Any, index: Any, labels: Any) -> None:
        self.outputs, self.index, self.labels = outputs, index, labels

    def _of(self, rows: Any) -> Any:
        return self.outputs[self.index.get_indexer(rows.index)]


class _Regressor(RegressorMixin, _Recorded):  # type: ignore[misc]
    """Recorded predictions of numbers."""

    def predict(self, rows: Any) -> Any:
        return self._of(rows)


class _Classifier(ClassifierMixin, _Recorded):  # type: ignore[misc]
    """Recorded predictions of classes."""

    @property
    def classes_(self) -> Any:
        return self.labels

    def predict_proba(self, rows: Any) -> Any:
        return self._of(rows)

    def predict(self, rows: Any) -> Any:
        return self.labels[self._of(rows).argmax(axis=1)]


class Evaluator:
    """The metric of a search, applied to predictions or to a model. Higher is better."""

    def __init__(
        self, problem: Problem, metric: Metric | None, train: Any, notes: list[str]
    ) -> None:
        self._problem, self.labels = problem, problem.labels
        if metric is None:
            if len(self.labels) and (share := np.bincount(problem.y).max() / len(problem.y)) >= 0.9:
                notes.append(
                    f"One class has {share:.1%} of the rows, so accuracy says little. "
                    "Try --metric balanced_accuracy."
                )
            metric = "accuracy" if len(problem.labels) else "r2"
        metric = _by_name(metric)
        self.name = metric_name(metric)
        self.follows_squares = not callable(metric) and self.name in _FOLLOW_SQUARES
        counts = np.bincount(problem.y[train]) if len(self.labels) else np.ones(1)
        of_labels = not self.follows_squares and not any(p in self.name for p in _OF_CHANCES)
        # A metric such as f1 asks for a rare class to be named, even where it is not the likeliest.
        self.wants_balance = of_labels and bool(counts.min() < counts.max() / 2)
        self.scorer_name: str | None = None
        """The name for which `get_scorer` gives this very metric, if there is one."""
        self._scorer = metric if callable(metric) else self._named(notes)
        if callable(metric) and _takes_two(metric):
            method = "predict_proba" if any(p in self.name for p in _OF_CHANCES) else "predict"
            self._scorer = metrics.make_scorer(metric, response_method=method)
            if self._prefers_wrong(train):
                self.name = f"neg_{self.name}"
                self._scorer = metrics.make_scorer(
                    metric, response_method=method, greater_is_better=False
                )

    def _prefers_wrong(self, positions: Any) -> bool:
        """Whether wrong predictions get a higher number than right ones, as they do of a loss."""
        y, classes = self._problem.y[positions], len(self.labels)
        if classes:
            right = 0.9 * np.eye(classes)[y] + 0.1 / classes
            wrong = np.roll(right, 1, axis=1)
        else:
            right, wrong = y, np.sort(y)[::-1][y.argsort().argsort()]
        return self._proven(wrong, positions) > self._proven(right, positions)

    def _named(self, notes: list[str]) -> Any:
        labels, name = self._problem.labels, self.name
        if len(labels) > 2 and name in ("f1", "precision", "recall", "jaccard", "roc_auc"):
            other = f"{name}_{'ovr' if name == 'roc_auc' else 'macro'}"
            raise UsageError(
                f"{name} is for two classes, and there are {len(labels)}. Try {other}."
            )
        if len(labels) == 2 and name in _OF_ONE_CLASS and list(labels) != [0, 1]:
            rarer = labels.tolist()[np.bincount(self._problem.y).argmin()]
            notes.append(f"For {name}, the positive class is the rarer one, {rarer!r}.")
            function = getattr(metrics, f"{name}_score")
            return metrics.make_scorer(
                function, response_method=_OF_ONE_CLASS[name], pos_label=rarer
            )
        if name in _OF_ALL_LABELS:
            positive = {"pos_label": labels[1]} if "brier" in name and len(labels) == 2 else {}
            return metrics.make_scorer(
                _OF_ALL_LABELS[name],
                response_method="predict_proba",
                greater_is_better=not name.startswith("neg_"),
                labels=labels,
                **positive,
            )
        self.scorer_name = name
        return metrics.get_scorer(name)

    def of_model(self, model: Any, positions: Any) -> float:
        rows = self._problem.raw.iloc[positions]
        with warnings.catch_warnings(action="ignore"):  # such as that a class is never predicted
            return float(self._scorer(model, rows, self._problem.truth(positions)))

    def of_outputs(self, outputs: Any, positions: Any) -> float:
        problem = self._problem
        kind = _Classifier if len(problem.labels) else _Regressor
        return self.of_model(kind(outputs, problem.raw.index[positions], problem.labels), positions)

    def of_baseline(self, train: Any, test: Any) -> float:
        """The score for always saying the commonest class, or the mean. It proves the metric."""
        y, classes = self._problem.y[train], len(self._problem.labels)
        guess = np.bincount(y, minlength=classes) / len(y) if classes else y.mean()
        return self._proven(np.array([guess] * len(test)), test)

    def _proven(self, outputs: Any, positions: Any) -> float:
        if "roc_auc" in self.name and (absent := self._problem.absent(positions)):
            raise UsageError(
                f"{self.name} needs every class, and {absent[0]!r:.40} is missing from one side "
                "of the split. Give more rows of it, or choose another --metric."
            )
        try:
            return self.of_outputs(outputs, positions)
        except (ValueError, TypeError, AttributeError) as error:
            said = str(error).partition("\n")[0]
            raise UsageError(
                f"{self.name} cannot score this {self._problem.task}: {said}"
            ) from None

    def squares(self, outputs: Any, positions: Any) -> Any:
        """Each row's squared error, of probabilities if they are such, relative to the variance."""
        y = self._problem.y[positions]
        truth = np.eye(outputs.shape[1])[y] if outputs.ndim == 2 else y
        return ((outputs - truth) ** 2).reshape(len(y), -1).mean(axis=1) / (np.var(truth) or 1)

    def loss(self, outputs: Any, positions: Any) -> float:
        """What a blend is chosen by. Accuracy moves in steps, so the Brier score stands for it."""
        squares = float(self.squares(outputs, positions).mean())
        if self.follows_squares:
            return squares
        try:
            score = self.of_outputs(outputs, positions)
        except ValueError:  # such as a negative prediction, for a logarithmic error
            return math.inf
        return 1e-9 * squares - score if math.isfinite(score) else math.inf


def _takes_two(metric: Callable[..., float]) -> bool:
    """Whether it is a function of (truth, predictions), and no scorer of (model, rows, truth)."""
    parameters = inspect.signature(metric).parameters.values()
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return 2 in (len(positional), sum(p.default is p.empty for p in positional))


Judge = Evaluator  # the name under which released versions pickled it
