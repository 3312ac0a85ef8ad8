"""`Result`, and the folder that it is saved in, whose model.pkl loads without townsim."""

import inspect
import io
import itertools
import json
import logging
import math
import os
import pickle
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, asdict, dataclass, field, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.pipeline import Pipeline

import townsim
from townsim import PipelineOutputs, Run, Stage, UsageError
from townsim.worlds.automl import portable
from townsim.worlds.automl.portable import formulas, parsers, pickling, predictor, script

log = logging.getLogger("townsim.automl")

FORMAT = 1
MODEL, LEADERBOARD, REPORT, RUN = FILES = ("model.pkl", "leaderboard.csv", "report.json", "run.db")
ROWS, SCRIPT = "rows.parquet", "train.py"

PORTABLE = (parsers, formulas, predictor, script, pickling)
"""The modules whose source goes into model.pkl and train.py."""


@dataclass(frozen=True)
class Step:
    """One thing that an agent or the coordinator did during the search."""

    round: int
    agent: str
    played_by: str
    """`rules`, `host`, or the model's name."""
    did: str
    fell_back: bool = False


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """What `automl` returns: the fitted model, its score, and how it was found."""

    model: Pipeline
    """Predicts from raw rows. Unless `refitted`, it was fitted on all rows but the hold-out."""
    target: str
    task: str
    metric: str
    score: float
    """On the hold-out. Higher is better."""
    baseline: float
    """The same, for always predicting the commonest class or the mean."""
    rows: int
    hold_out: list[int]
    """The positions of the hold-out's rows, in the table that was given, as for `iloc`."""
    dropped: dict[str, str]
    features: dict[str, str]
    """The formula of each feature that the model uses."""
    leaderboard: pd.DataFrame
    steps: list[Step]
    notes: list[str]
    seed: int
    seconds: float
    folder: Path
    goal: str = ""
    meanings: dict[str, str] = field(default_factory=dict)
    """What the user said that each column means."""
    leaks: dict[str, str] = field(default_factory=dict)
    """Why each of these columns is a likely leak. The model uses those that are not `dropped`."""
    importances: dict[str, float] = field(default_factory=dict)
    """How far the hold-out's score falls when each column is shuffled, the largest first."""
    refitted: bool = False
    """Whether the model was fitted again on all rows, after it was scored."""
    scripts: dict[str, str] = field(default_factory=dict)
    """The text of each script in the folder, such as train.py."""
    runs_code: bool = False
    """Whether the model holds code that a language model wrote."""
    attempts: list[dict[str, Any]] = field(default_factory=list)
    """The scripts that a language model wrote, and how each did."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A result that a released version pickled lacks the later fields."""
        later = {
            x.name: x.default_factory() for x in fields(self) if x.default_factory is not MISSING
        }
        vars(self).update(later | state)

    @property
    def winner(self) -> str:
        """The model's name in the leaderboard."""
        names = self.leaderboard["name"][self.leaderboard["weight"] > 0]
        return str(names.iloc[0]) if len(names) == 1 else "blend"

    @property
    def model_file(self) -> Path:
        return self.folder / MODEL

    @property
    def run_file(self) -> Path:
        return self.folder / RUN

    @property
    def fell_back(self) -> list[Step]:
        return [step for step in self.steps if step.fell_back]

    def summary(self) -> dict[str, Any]:
        """All but the model and the hold-out's positions, as plain data."""
        plain = (
            "task target goal meanings metric score baseline winner refitted rows dropped leaks "
            "features importances notes seed seconds runs_code attempts"
        )
        report: dict[str, Any] = _finite(
            {name: getattr(self, name) for name in plain.split()}
            | {
                "hold_out_rows": len(self.hold_out),
                "model_file": str(self.model_file),
                "run_file": str(self.run_file),
                "scripts": list(self.scripts),
                "leaderboard": self.leaderboard.to_dict("records"),
                "steps": list(map(asdict, self.steps)),
                "fell_back": list(map(asdict, self.fell_back)),
            }
        )
        return report

    def __repr__(self) -> str:
        scores = f"{self.metric}={rounded(self.score)}, baseline={rounded(self.baseline)}"
        if leaks := [name for name in self.leaks if name not in self.dropped]:
            scores += f", likely_leaks={leaks}"
        return f"Result({scores}, model_file={str(self.model_file)!r})"


def rounded(score: float) -> str:
    """Four figures, but an error of 73,300 euros is not written with an exponent."""
    return f"{score:,.0f}" if 999.9 < abs(score) < 1e10 else f"{score:#.4g}"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def output_folder(
    out: str | os.PathLike[str] | None, overwrite: bool, digest: str, scripts: Iterable[str]
) -> Iterator[tuple[Path, Path]]:
    """The folder, and a place for the run file. What is there stays until `save` replaces it.

    A search that is cut short leaves its run file, for the next one with the same `digest`.
    `scripts` names those that the search may write.
    """
    is_new = out is None or not Path(out).expanduser().exists()
    try:
        folder = _fresh_folder() if out is None else Path(out).expanduser().absolute()
        for name in scripts:
            if (folder / name).exists() and name not in _saved_scripts(folder):
                raise UsageError(f"{folder / name} is no part of a result. Choose another --out.")
        if not overwrite and (
            taken := [x for x in (*FILES, ROWS, SCRIPT) if (folder / x).exists()]
        ):
            raise UsageError(f"{folder / taken[0]} exists. Choose another --out, or --overwrite.")
        scratch = folder / f".unfinished-{digest}"
        resumes = scratch.exists()
        scratch.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{out or 'runs'} cannot be used as a folder: {error.strerror}.") from None
    try:
        yield folder, scratch / RUN
    except KeyboardInterrupt:
        log.warning("To go on with this search, start it again with --out %s", folder)
        raise
    except UsageError:
        # A model's replies have been paid for.
        if not resumes and not ((scratch / RUN).exists() and Run.open(scratch / RUN).calls()):
            shutil.rmtree(scratch)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
        raise
    shutil.rmtree(scratch)


def _fresh_folder() -> Path:
    name = f"automl-{time.strftime('%Y%m%d-%H%M%S')}"
    for count in itertools.count(1):
        folder = Path("runs", name if count == 1 else f"{name}-{count}").absolute()
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            if not folder.exists():
                raise
        else:
            return folder
    raise AssertionError


def save(result: Result, out: Path | PipelineOutputs, rows: pd.DataFrame) -> None:
    """Write the folder, and end the run `out`. `rows` is the table that train.py learns from."""
    model = standalone(result.model)
    packages = ["scikit-learn", "pandas", "numpy", *["lightgbm"] * (b"lightgbm.sklearn" in model)]
    versions = {name: version(name) for name in packages}
    report = json.dumps({"format": FORMAT, **result.summary(), "versions": versions}, indent=2)
    # The run file is the source of the run's page, and may be copied without its folder.
    last = Stage(_as_given, inputs={"text": str}, outputs={"automl_report": str}, name="report")
    run_file = townsim.Pipeline([last], out=out).run(text=report).path
    # No cell of the leaderboard begins with a user's or a model's text, so none is a formula.
    contents = {
        MODEL: model,
        LEADERBOARD: result.leaderboard.to_csv(index=False).encode(errors="replace"),
        REPORT: report.encode(),
        ROWS: rows.to_parquet(index=False),
        **{name: text.encode() for name, text in result.scripts.items()},
    }
    stale = _saved_scripts(result.folder) - contents.keys()
    for name, data in contents.items():
        run_file.with_name(name).write_bytes(data)
    for name in (*contents, RUN):
        run_file.with_name(name).replace(result.folder / name)
    for name in stale:
        (result.folder / name).unlink()


def _as_given(text: str) -> str:
    return text


def _saved_scripts(folder: Path) -> set[str]:
    """The scripts that an earlier result put in this folder."""
    try:
        listed = json.loads((folder / REPORT).read_bytes())["scripts"]
        return {file.name for file in folder.glob("*.py") if file.name in listed}
    except (OSError, ValueError, LookupError, TypeError):
        return set()


def portable_source() -> str:
    """The source of all the portable modules, as that of one."""
    source = "\n\n".join(map(inspect.getsource, PORTABLE))
    return re.sub(rf"(?m)^from {re.escape(portable.__name__)}\.\w+ import .*\n", "", source)


class _Pickler(pickle.Pickler):
    """A pickler that stores the portable classes as source, not by their modules' names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self._reduce = pickling.reducer(portable_source())

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, script.FittedScript):  # without townsim, nothing can confine it
            obj = script.FittedScript(obj.source, len(obj.classes_), obj.fitted)
        is_portable = inspect.getmodule(type(obj)) in PORTABLE
        return self._reduce(obj) if is_portable else NotImplemented


def standalone(model: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(model)
    return buffer.getvalue()
