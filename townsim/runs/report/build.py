"""Builds the report of a run, a fork or an experiment, and writes it to its file."""

import json
import os
import sqlite3
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from operator import itemgetter
from pathlib import Path
from typing import Any

from townsim.errors import UsageError
from townsim.runs.compare import FieldDifference, compare, narrowed
from townsim.runs.experiment import (
    CONFIDENCE,
    FEW_SEEDS,
    Condition,
    ExperimentResults,
    cost_of,
    is_experiment,
)
from townsim.runs.report.automl_data import automl_data, automl_run_file
from townsim.runs.report.page import MARK, pack, render
from townsim.runs.report.run_data import interventions, metrics, run_data
from townsim.runs.report.ticks import clip
from townsim.runs.run import Run
from townsim.runtime.results import short_repr
from townsim.storage import database
from townsim.util import PathLike, check_target, write_file

_COUNTS = (
    "condition",
    "seed",
    "status",
    "failed_cells",
    "problems",
    "calls",
    "tokens",
    "cost",
    "stepped_down",
)
_LEAST_SWEPT = 4
_MOST_ROWS = 200


def write_report(
    source: PathLike,
    out: PathLike | None = None,
    *,
    parent: PathLike | None = None,
    start: int | None = None,
    end: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes the page of a run file, or of an experiment's or AutoML's folder, and gives its path.

    An earlier report is replaced; any other file only with `overwrite`. A fork is compared with
    `parent`, or with the file that it came from. Turns and influence go from `start` to `end`.
    """
    path = automl_run_file(Path(source).expanduser())
    other = None if parent is None else Path(parent).expanduser()
    if is_experiment(path) or os.path.isdir(path):
        if (other, start, end) != (None, None, None):
            raise UsageError("a parent and a range of ticks are for a run, not for an experiment.")
        results = ExperimentResults.open(path)
        target = _target(out, results.path / "report.html", overwrite=overwrite)
        data, parts = experiment_data(results), dict[str, str]()
    else:
        run = Run.open(path)
        if other is not None and descends(Run.open(other), path):
            run, path, other = Run.open(other), other, path
        target = _target(out, path.with_suffix(".html"), overwrite=overwrite)
        if any(each and target.exists() and target.samefile(each) for each in (path, other)):
            raise UsageError(f"{target} is being reported on. Name another file for the page.")
        added = additions(run, other)
        data, parts = run_data(path, start, end)
        data |= added
        if "automl" in data:
            data["kind"] = "automl"
    page = render(f"{data['title']} · townsim", {"main": pack(data), **parts})
    return write_file(target, page, overwrite=True)


def additions(run: Run, parent: Path | None) -> dict[str, Any]:
    """What a run's page shows besides `run_data`."""
    added: dict[str, Any] = {"fork": fork_data(run, parent), "stages": run.stages()}
    if result := automl_data(run):
        added |= {"title": f"AutoML: predict {result['target']}", "automl": result}
    return added


def _target(out: PathLike | None, usual: Path, *, overwrite: bool) -> Path:
    path = usual if out is None else Path(out).expanduser()
    # Only a page is opened: closing a run file here would drop the locks of its writer.
    is_page = path.suffix.lower() in (".html", ".htm")
    if path.suffix.lower() == ".db":
        raise UsageError(
            f"{path} is named like a run file. Give the page a name such as {usual.name}."
        )
    check_target(path, overwrite=overwrite or (is_page and _is_report(path)))
    return path


def _is_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return MARK in file.read(500)
    except OSError:
        return False


def experiment_data(results: ExperimentResults) -> dict[str, Any]:
    """What the page shows of an experiment's folder."""
    metrics = results.metrics
    return {
        "kind": "experiment",
        "title": results.name,
        "question": results.question,
        "world": results.world,
        "seeds": len(results.seeds),
        "baseline": results.baseline,
        "branchTick": results.branch_tick,
        "confidence": CONFIDENCE,
        "fewSeeds": FEW_SEEDS,
        "calls": sum(trial.calls for trial in results.trials + results.prefixes),
        "tokens": sum(trial.tokens for trial in results.trials + results.prefixes),
        "cost": cost_of(results.trials + results.prefixes),
        "metrics": metrics,
        "metricDescriptions": _metric_descriptions(results),
        "file": results.path.absolute().name,
        "conditions": [
            {"name": each.name, "players": each.players, "varies": _worded(each.varies)}
            for each in results.conditions
        ],
        "sweep": _sweep(results.conditions),
        "summary": results.summary(),
        "differences": results.differences(),
        "series": [(metric, results.series(metric, points=100)) for metric in metrics],
        "trials": [
            {name: getattr(trial, name) for name in _COUNTS}
            | {"error": clip(trial.error, 500), "ends": list(map(trial.metrics.get, metrics))}
            for trial in results.trials
        ],
    }


def _worded(varies: dict[str, Any]) -> str:
    return ", ".join(
        f"{name.removeprefix('settings.')} = {clip(json.dumps(value, ensure_ascii=False), 120)}"
        for name, value in varies.items()
    )


def _sweep(conditions: list[Condition]) -> dict[str, Any] | None:
    """If all conditions set one number, to several values: a line of them for each other setup."""
    for name in conditions[0].varies if conditions else ():
        values = [each.varies.get(name) for each in conditions]
        if all(type(value) in (int, float) for value in values):
            lines: dict[str, list[tuple[Any, str]]] = {}
            for each, value in zip(conditions, values, strict=True):
                rest = _worded({key: v for key, v in each.varies.items() if key != name})
                lines.setdefault(rest, []).append((value, each.name))
            if all(len(dict(points)) == len(points) >= _LEAST_SWEPT for points in lines.values()):
                return {
                    "name": name.removeprefix("settings."),
                    "lines": [{"name": k, "points": sorted(points)} for k, points in lines.items()],
                }
    return None


def _metric_descriptions(results: ExperimentResults) -> dict[str, str]:
    """From the run file of one trial of each condition, as their worlds may differ."""
    found: dict[str, str] = {}
    files = {each.condition: each.run_file for each in results.trials if each.status == "finished"}
    for name in files.values():
        with suppress(UsageError):  # the page needs only the trials' records
            found |= Run.open(results.path / name).settings.get("metric_descriptions", {})
    return found


def descends(fork: Run, parent: Path) -> bool:
    """Whether the file is the fork's parent, under any name."""
    settings = fork.settings
    if "parent" not in settings or not os.path.isfile(parent) or parent.samefile(fork.path):
        return False
    try:
        other = Run.open(parent)
        shared = [run.ticks()[settings["parent_tick"]] for run in (fork, other)]
    except (UsageError, IndexError):
        return False
    if shared[0] != shared[1]:
        return False
    name, theirs = Path(settings["parent"]).name, other.settings
    if parent.name == name or "parent" not in theirs:
        return True
    # Up to its own branch, a fork has the same state as its siblings and its own forks.
    is_earlier: bool = theirs["parent_tick"] < settings["parent_tick"]
    return is_earlier and Path(theirs["parent"]).name != name


def fork_data(fork: Run, parent: Path | None) -> dict[str, Any] | None:
    """What the page shows of a fork's differences from its parent. None if it is no fork."""
    settings = fork.settings
    if parent is None and "parent" not in settings:
        return None
    named, folder = Path(settings.get("parent", "")).expanduser(), fork.path.parent
    tick, left_out = settings.get("parent_tick"), settings.get("left_out", [])
    if parent is None:
        places = (folder / named.name, folder / named, named, folder.parent / named)
        parent = next((path for path in places if descends(fork, path)), None)
    with database.reading(fork.path) as db:
        edits = _edits(db)
    if parent is None:
        return {
            "parent": named.name,
            "tick": tick,
            "missing": "That file has moved or changed.",
            "leftOut": left_out,
            "edits": [each for each in edits if each["isAfter"] and each["tick"] == tick],
            "metrics": [],
        }
    found, is_parent = compare(parent, fork.path), descends(fork, parent)
    with database.reading(parent) as db:
        parents_metrics, parents_edits = metrics(db), _edits(db)
        inherited = database.settings_of(db).get("left_out", [])
        left_out = [
            each | {"code": _code_of(db, each.get("cell")) if is_parent else None}
            for each in left_out
            if each not in inherited
        ]
    numbers = {each.get("cell") for each in left_out}
    return {
        "parent": parent.name,
        "tick": tick if is_parent else None,
        "leftOut": left_out,
        "edits": _only_in(edits, parents_edits),
        "parentEdits": [
            each
            for each in _only_in(parents_edits, edits)
            if each["entry"] not in numbers and each["tick"] + each["isAfter"] <= found.tick
        ],
        "firstTick": found.first_tick,
        "lastTick": found.tick,
        "parentTicks": found.parent_ticks,
        "forkTicks": found.fork_ticks,
        "first": _rows(found.first_fields),
        "last": _rows(found.fields),
        "changed": [asdict(metric) for metric in found.metrics],
        "metrics": parents_metrics,
    }


def _edits(db: sqlite3.Connection) -> list[dict[str, Any]]:
    """The interventions, each with the tick in which it ran or after whose end."""
    return [
        each | {"tick": each["ranIn"], "isAfter": each["isLast"] or each["tick"] > each["ranIn"]}
        for each in interventions(db)
    ]


def _only_in(edits: list[dict[str, Any]], others: list[dict[str, Any]]) -> list[dict[str, Any]]:
    key = itemgetter("tick", "isAfter", "code")
    unmatched, only = Counter(map(key, others)), []
    for each in edits:
        unmatched[key(each)] -= 1
        if unmatched[key(each)] < 0:
            only.append(each)
    return only


def _code_of(db: sqlite3.Connection, cell: int | None) -> str | None:
    row = db.execute("SELECT text FROM entries WHERE number = ?", (cell,)).fetchone()
    return row and clip(row[0], 500)


def _rows(differences: list[FieldDifference]) -> dict[str, Any]:
    rows = []
    plain_first = sorted(differences, key=lambda each: isinstance(each.fork, list | dict))
    for each in plain_first[:_MOST_ROWS]:
        if each.field:
            inside, old, new = narrowed(each.parent, each.fork)
            rows.append((each.path + inside, *_texts(old, new)))
        else:
            rows.append((each.entity, each.parent or "absent", each.fork or "absent"))
    return {"rows": rows, "total": len(differences)}


def _texts(old: Any, new: Any) -> tuple[str, str]:
    """Two fractions are rounded, unless that would hide their difference."""
    if type(old) is type(new) is float and f"{old:.6g}" != f"{new:.6g}":
        return f"{old:.6g}", f"{new:.6g}"
    return short_repr(old), short_repr(new)
