"""The steps of the fitted pipeline, from raw rows to predictions."""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, TransformerMixin, clone
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder

from townsim.worlds.automl.portable.formulas import compute
from townsim.worlds.automl.portable.parsers import ColumnParser, name_key, unread

_FEW_LEVELS = 30
_TEXT_DIMENSIONS = 20
_LARGEST = 1e30
"""Trees work in float32."""


class Reader(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """The first step, which picks columns out of raw rows and parses them as in training."""

    def __init__(self, readings: dict[str, ColumnParser], order: tuple[str, ...]) -> None:
        self.readings = readings
        self.order = order

    def fit(self, rows: Any, y: Any = None) -> Self:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def transform(self, rows: Any) -> pd.DataFrame:
        if isinstance(rows, pd.Series):
            rows = [rows.to_dict()]
        elif isinstance(rows, dict) and not all(map(pd.api.types.is_list_like, rows.values())):
            rows = [rows]
        by_place = isinstance(rows, np.ndarray) or (
            isinstance(rows, list) and all(isinstance(row, list | tuple) for row in rows)
        )
        rows = pd.DataFrame(rows, columns=self.order if by_place else None)
        if any(name is not None and name not in rows for name in rows.index.names):
            rows = rows.reset_index()
        rows = rows.reset_index(drop=True)
        alike = {name_key(name): name for name in rows}
        found = {n: n if n in rows else alike.get(name_key(n)) for n in self.readings}
        if absent := [name for name, column in found.items() if column is None]:
            raise ValueError(f"the rows lack these columns: {', '.join(map(repr, absent))}")
        typed = {name: read(rows[found[name]]) for name, read in self.readings.items()}
        for name, values in typed.items():
            if len(odd := unread(rows[found[name]], values)):
                warnings.warn(
                    f"Cells of {name!r} that are no {self.readings[name].kind} count as missing: "
                    f"{len(odd):,}, such as {odd.iloc[0]!r:.40}.",
                    stacklevel=2,
                )
        return pd.DataFrame(typed)


class Encoder(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """The step that adds the features, and encodes numbers, dates, categories and text.

    With `style="native"`, it gives a DataFrame in which gaps and categories stay as they are.
    With "filled" there are neither, and "scaled" also gives each column the same spread.
    """

    def __init__(
        self, features: dict[str, str], omit: tuple[str, ...], style: str, classify: bool
    ) -> None:
        self.features = features
        self.omit = omit
        self.style = style
        self.classify = classify

    def fit(self, frame: pd.DataFrame, y: Any) -> Self:
        self.fit_transform(frame, y)
        return self

    def fit_transform(self, frame: pd.DataFrame, y: Any) -> Any:
        self.kinds_ = {name: column.dtype.kind for name, column in self._columns(frame).items()}
        flat = self._flat(frame)
        numbers: list[int] = []
        few: list[int] = []
        many: list[int] = []
        steps: list[tuple[str, Any, Any]] = []
        for at, column in flat.items():
            assert isinstance(at, int)
            if column.dtype.kind == "f":
                numbers += [at] if column.notna().any() else []
            elif (levels := column.nunique()) <= _FEW_LEVELS:
                few.append(at)
            elif levels > len(flat) / 5 or column.str.count(" ").mean() >= 2:
                steps.append((f"text{at}", self._text(levels), at))
            else:
                (few if self.style == "native" and levels < 255 else many).append(at)
        self.categories_ = len(few) if self.style == "native" else 0
        steps = [
            ("few", self._few(), few),
            ("numbers", self._numbers(), numbers),
            ("many", self._many(), many),
            *steps,
        ]
        self.columns_ = ColumnTransformer(steps, sparse_threshold=0)
        return self._typed(self.columns_.fit_transform(flat, y))

    def transform(self, frame: pd.DataFrame) -> Any:
        return self._typed(self.columns_.transform(self._flat(frame)))

    def _typed(self, matrix: Any) -> Any:
        if self.style != "native":
            return matrix
        frame = pd.DataFrame(matrix, dtype=float)
        for at in range(self.categories_):
            levels = pd.RangeIndex(len(self.columns_["few"].categories_[at]))
            frame[at] = pd.Categorical.from_codes(frame[at].fillna(-1).astype(int), levels)
        return frame

    def _columns(self, frame: pd.DataFrame) -> "dict[str, pd.Series[Any]]":
        kept = {str(name): column for name, column in frame.items() if name not in self.omit}
        return kept | {name: compute(formula, frame) for name, formula in self.features.items()}

    def _flat(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Floats and words, in columns that are numbered."""
        flat: list[pd.Series[Any]] = []
        for name, column in self._columns(frame).items():
            if self.kinds_[name] == "M":
                when = column.dt
                days = (column - pd.Timestamp(0, unit="s")).dt.total_seconds() / 86_400
                parts = (days, when.month, when.day, when.day_of_week, when.hour)
                flat += [part.astype(float) for part in parts]
            elif self.kinds_[name] in "biuf":
                numbers = column.astype(float)
                flat.append(numbers.where(numbers.abs() < _LARGEST))
            else:
                words = column.astype(object).where(column.notna(), "?")
                flat.append(words.map(str).astype(object))
        return pd.DataFrame(dict(enumerate(flat)))

    def _scaled(self, *steps: Any) -> Any:
        return make_pipeline(*steps, *([StandardScaler()] if self.style == "scaled" else []))

    def _numbers(self) -> Any:
        if self.style == "native":
            return "passthrough"
        return self._scaled(SimpleImputer(strategy="median", add_indicator=True))

    def _few(self) -> Any:
        if self.style == "native":
            return OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
        return OneHotEncoder(handle_unknown="ignore", sparse_output=False)

    def _many(self) -> Any:
        kind = "auto" if self.classify else "continuous"
        return self._scaled(
            TargetEncoder(target_type=kind, cv=KFold(5, shuffle=True, random_state=0))
        )

    def _text(self, levels: int) -> Any:
        grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), max_features=20_000)
        return self._scaled(grams, TruncatedSVD(min(_TEXT_DIMENSIONS, levels), random_state=0))


def outputs(model: Any, rows: Any, classes: int) -> Any:
    """A number for each row or, with `classes`, a probability for each, even if unseen in `fit`."""
    if not classes:
        return np.ravel(model.predict(rows)).astype(float)
    chances = np.zeros((len(rows), classes))
    chances[:, model.classes_] = model.predict_proba(rows)
    return chances


class Blend(BaseEstimator):  # type: ignore[misc]
    """The weighted mean of fitted pipelines. Classifiers among them know a label by its place."""

    def __init__(self, members: list[Any], weights: list[float], labels: Any = ()) -> None:
        self.members = members
        self.weights = weights
        self.labels = labels

    def __sklearn_is_fitted__(self) -> bool:
        return all(
            hasattr(member[0], "columns_") if hasattr(member, "steps") else member.fitted
            for member in self.members
        )

    def fit(self, frame: pd.DataFrame, y: Any) -> Self:
        if len(self.labels):
            y = pd.Index(self.labels).get_indexer(y)
            if (y < 0).any():
                raise ValueError(f"this model knows only the labels {list(self.labels)}")
        self.members = [clone(member).fit(frame, y) for member in self.members]
        return self

    def _mean(self, frame: pd.DataFrame) -> Any:
        each = [outputs(member, frame, len(self.labels)) for member in self.members]
        return np.average(each, axis=0, weights=self.weights)


class BlendRegressor(RegressorMixin, Blend):  # type: ignore[misc]
    """A blend that predicts numbers."""

    def predict(self, frame: pd.DataFrame) -> Any:
        return self._mean(frame)


class BlendClassifier(ClassifierMixin, Blend):  # type: ignore[misc]
    """A blend that predicts classes."""

    @property
    def classes_(self) -> Any:
        return self.labels

    def predict_proba(self, frame: pd.DataFrame) -> Any:
        return self._mean(frame)

    def predict(self, frame: pd.DataFrame) -> Any:
        return self.labels[self._mean(frame).argmax(axis=1)]
