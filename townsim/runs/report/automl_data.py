"""Reads the result of an AutoML run for its page, as plain data. Nothing is unpickled."""

import json
import logging
import os
import pickletools
from pathlib import Path
from typing import Any

import msgspec

from townsim.runs.run import Run
from townsim.storage import database

log = logging.getLogger("townsim.runs")

_RUN, _REPORT, _OUTPUT = "run.db", "report.json", "automl_report"
_FIRST_STAGE = "data agent"


class _Candidate(msgspec.Struct):
    """A row of the leaderboard."""

    name: str
    score: float | None = None
    weight: float = 0.0
    round: int = 0
    seconds: float = 0.0
    ideas_from: str = ""
    recipe: str = ""


class _Step(msgspec.Struct):
    """One thing that an agent did during the search."""

    round: int
    agent: str
    played_by: str
    did: str
    fell_back: bool = False


class _Attempt(msgspec.Struct):
    """A script that a model wrote, from nothing or from an earlier attempt."""

    name: str
    parent: str | None = None
    kind: str = ""
    score: float | None = None
    error: str = ""
    plan: str = ""
    code: str = ""


class _Result(msgspec.Struct, kw_only=True):
    """What the page shows of `report.json`. A report of format 1 lacks the fields with defaults."""

    task: str
    target: str
    metric: str
    score: float | None
    baseline: float | None
    rows: int
    hold_out_rows: int
    seed: int
    seconds: float
    leaderboard: list[_Candidate]
    dropped: dict[str, str]
    features: dict[str, str]
    notes: list[str]
    steps: list[_Step]
    goal: str = ""
    meanings: dict[str, str] = {}
    winner: str = ""
    leaks: dict[str, str] = {}
    importances: dict[str, float | None] = {}
    attempts: list[_Attempt] = []
    refitted: bool = False


def automl_run_file(path: Path) -> Path:
    """The run file of an AutoML folder. Any other path is given back as it is."""
    is_result = all(os.path.isfile(path / name) for name in (_RUN, _REPORT))
    return path / _RUN if is_result else path


def automl_data(run: Run) -> dict[str, Any] | None:
    """The result, with the `speakers` that called a language model. None if there is no result."""
    with database.reading(run.path) as db:
        first = db.execute("SELECT name FROM stages ORDER BY id").fetchone()
        stored = db.execute(
            "SELECT value FROM stage_outputs WHERE name = ? ORDER BY rowid DESC", (_OUTPUT,)
        ).fetchone()
        rows = db.execute("SELECT DISTINCT agent FROM calls WHERE model != 'scripted'")
        speakers = [agent for (agent,) in rows]
    # Format 1 has the result only in the folder.
    if not stored and (first != (_FIRST_STAGE,) or run.path.name != _RUN):
        return None
    try:
        text = _text_of(stored[0]) if stored else run.path.with_name(_REPORT).read_text("utf-8-sig")
        result = msgspec.convert(json.loads(text), _Result)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        log.warning("The AutoML result of %s cannot be read, so is not shown: %s", run.path, error)
        return None
    if not result.winner and result.leaderboard:
        members = [each.name for each in result.leaderboard if each.weight and each.name != "blend"]
        result.winner = members[0] if len(members) == 1 else "blend"
    data: dict[str, Any] = msgspec.to_builtins(result)
    return data | {"speakers": speakers}


def _text_of(pickled: bytes) -> str:
    """The text in the pickle of a `str`, found by reading its instructions without running them."""
    return next((arg for _, arg, _ in pickletools.genops(pickled) if isinstance(arg, str)), "")
