"""An experiment's folder: writes its records and tables, and reads what it already holds."""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from townsim.agents.models.base import money_spent, total
from townsim.agents.models.recording import usage_of
from townsim.errors import UsageError
from townsim.kernel.serialization.modules import own_sources
from townsim.orchestrator.experiments.conditions import ConditionSpec, Design, source_digest
from townsim.orchestrator.simulation.world_loader import StoredCode, stored_sources
from townsim.runs.answers import answers_as_csv
from townsim.runs.experiment import (
    MANIFEST,
    SURVEY,
    TRIALS,
    Condition,
    Contrast,
    Estimate,
    ExperimentResults,
    Manifest,
    Measurement,
    Status,
    SurveyRecord,
    Trial,
    read_record,
    read_trial,
    run_file,
)
from townsim.runs.run import Run
from townsim.runtime.code_parts import PYTHON_PART, changed_parts, code_parts, edited_modules
from townsim.state.world import World
from townsim.storage import database
from townsim.storage.file import WriterLock, cannot_write
from townsim.storage.journal import read_definitions
from townsim.storage.model_calls import paid_replies
from townsim.util import csv_table, write_atomically

_CONDITION = "condition.json"
_CODE = "code.json"
_ANSWERS = "answers.csv"
_TRIAL_COLUMNS = [name for name in Trial.__struct_fields__ if name != "series"]

log = logging.getLogger("townsim.experiments")


def write_whole(path: Path, data: bytes) -> None:
    """A reader, or a crash, meets the old file or the new one."""
    try:
        write_atomically(path, data, path.with_name(f"{path.name}-part"))
    except OSError as error:
        raise cannot_write(path, error) from None


class _Code(msgspec.Struct):
    """The digest of each part of the code that a condition's trials were made with."""

    parts: dict[str, str]


class Folder:
    """The folder of one design, with a run file and a record for each trial."""

    def __init__(self, path: Path, design: Design) -> None:
        self.path = path.expanduser().absolute()
        self._given = path
        self.design = design
        self._variants = [
            variant for variant in (design.prefix, *design.variants) if variant is not None
        ]

    @cached_property
    def _code(self) -> dict[str, str]:
        """The parts of the user's code as they are when the folder is first looked at."""
        specs = [variant.spec for variant in self._variants]
        settings = {id(value): value for spec in specs for value in spec.settings.values()}
        return code_parts([specs[0].world, *settings.values()])

    def _code_of_trials(self, variant: ConditionSpec) -> dict[str, str]:
        path = self._home(variant) / _CODE
        return read_record(path, _Code).parts if path.exists() else {}

    def check_code_is_unedited(self) -> None:
        """A new trial takes its modules from the disk, so it must not follow an edit."""
        if edited := edited_modules(self._code):
            raise UsageError(f"the world's code ({edited}) was edited while the experiment ran.")

    def with_its_own_code(self) -> "Folder":
        """The folder, set to go on with its trials' code if only a built-in world has changed.

        An upgrade of townsim then neither ends an experiment nor mixes two versions of a world.
        """
        self._check_is_ours()
        for variant in filter(self._has_results, self._variants):
            then = read_record(self._home(variant) / _CONDITION, Condition).recipe["world"]
            if then == variant.condition.recipe["world"]:
                break
            paths = sorted(self._home(variant).glob("seed-*.db"))
            if paths and (code := _earlier_built_in_code(paths[0], variant.spec.world)):
                return Folder(self._given, _with_code(self.design, code, then))
        return self

    def run_file(self, variant: ConditionSpec, seed: int) -> Path:
        return self.path / run_file(variant.condition.folder, seed)

    def run_files(self) -> list[Path]:
        seeds = self.design.manifest.seeds
        return [self.run_file(variant, seed) for variant in self.design.variants for seed in seeds]

    def _home(self, variant: ConditionSpec) -> Path:
        return self.path / TRIALS / variant.condition.folder

    def trials(self, *, overwrite: bool = False) -> dict[tuple[str, int], Trial]:
        """Each planned trial as it stands, by its condition's folder and its seed."""
        self._check_is_ours()
        trials = {}
        for variant in self._variants:
            is_void = overwrite or self._is_outdated(variant)
            for seed in self.design.manifest.seeds:
                trial = Trial(condition=variant.condition.name, seed=seed)
                if not is_void:
                    trial = read_trial(self.path, variant.condition, seed)
                    if trial.status != "finished":  # a killed process leaves no record
                        trial = self.measure(variant, seed, "waiting", "")
                trials[variant.condition.folder, seed] = trial
        return trials

    def _check_is_ours(self) -> None:
        if (self.path / MANIFEST).exists():
            read_record(self.path / MANIFEST, Manifest)
        elif self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self._given} is a file. An experiment needs a folder.")
        elif any(not each.name.startswith((MANIFEST, ".")) for each in self.path.glob("*")):
            raise UsageError(f"{self._given} holds other files. Give the experiment a new folder.")

    def _is_outdated(self, variant: ConditionSpec) -> bool:
        """Whether a condition's trials are of another plan. It raises if they are worth keeping."""
        home = self._home(variant)
        if not (home / _CONDITION).exists():
            return False
        then, now = read_record(home / _CONDITION, Condition).recipe, variant.condition.recipe
        changed = [key for key in then | now if then.get(key) != now.get(key)]
        if edited := changed_parts(self._code_of_trials(variant), self._code):
            changed.insert(0, f"the world's code ({edited})")
        if not changed:
            return False
        if self._has_results(variant):
            what = "the world's code" if changed[0] == "world" else changed[0]
            raise UsageError(
                f"{self._given} holds trials of {variant.condition.name}, and {what} has changed "
                "since. Choose another folder, or ask to overwrite this one."
            )
        return True

    def _has_results(self, variant: ConditionSpec) -> bool:
        """Whether a condition has a finished trial or a model's reply."""
        home = self._home(variant)
        records = (read_record(path, Trial) for path in home.glob("seed-*.json"))
        return (home / _CONDITION).exists() and (
            any(each.status == "finished" for each in records)
            or any(_replies(path, variant)[1] for path in home.glob("seed-*.db"))
        )

    @contextmanager
    def claimed(self, *, overwrite: bool) -> Iterator[None]:
        """Hold the folder, and bring it into line with the plan."""
        self._check_is_ours()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise cannot_write(self._given, error) from None
        try:
            lock = WriterLock(self.path / MANIFEST)
        except UsageError as error:
            if "another run" not in str(error):
                raise
            raise UsageError(f"another experiment is running in {self._given}.") from None
        try:
            if overwrite:
                void = [self.path / TRIALS]
            else:
                void = [
                    self._home(variant) for variant in self._variants if self._is_outdated(variant)
                ]
            for place in filter(Path.exists, void):
                shutil.rmtree(place)
            _write_record(self.path / MANIFEST, self.design.manifest, indent=2)
            # Until it is carried out again, the answers may be those of other trials.
            self.save_survey(self.design.survey and SurveyRecord([], "it has not begun."))
            for variant in self._variants:
                _write_record(self._home(variant) / _CONDITION, variant.condition, indent=2)
                self._record_code(variant)
            if self._variants[0].spec.stored_code is not None:
                log.warning(
                    "%s was begun with another version of a built-in world, so all its trials run "
                    "that version. To use the present one, choose another folder.",
                    self._given,
                )
            yield
        finally:
            lock.release()

    def _record_code(self, variant: ConditionSpec) -> None:
        then = self._code_of_trials(variant)
        if PYTHON_PART in self._code and not then and self._has_results(variant):
            log.warning(
                "An older townsim ran trials of %s, and kept no digest of their script's or "
                "notebook's code. They are taken to be of the present code.",
                variant.condition.name,
            )
        _write_record(self._home(variant) / _CODE, _Code(then | self._code), indent=2)

    def measure(self, variant: ConditionSpec, seed: int, status: Status, error: str) -> Trial:
        """The record of a trial, from its run file."""
        trial = Trial(condition=variant.condition.name, seed=seed, status=status, error=error)
        path = self.run_file(variant, seed)
        if not path.exists():
            return trial
        try:
            run = Run.open(path)
            rows, stepped_down = run.metrics(), run.stepped_down()
            with database.reading(path) as db:
                counts = db.execute(
                    "SELECT max(tick), sum(cells), sum(failed_cells), "
                    "(SELECT count(*) FROM problems) FROM ticks"
                ).fetchone()
                replies = [reply for _, reply in paid_replies(path, db, variant.start or 0)]
                [state_hash] = db.execute(
                    "SELECT state_hash FROM ticks ORDER BY tick DESC"
                ).fetchone()
        except UsageError as damage:
            return msgspec.structs.replace(trial, status="failed", error=str(damage))
        usage = total([usage_of(reply) for reply in replies])
        names = dict.fromkeys(name for row in rows for name in row if name != "tick")
        return msgspec.structs.replace(
            trial,
            **dict(zip(("ticks", "cells", "failed_cells", "problems"), counts, strict=True)),
            calls=usage.calls,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cost=money_spent(usage),
            cut_off=sum(reply.finish_reason == "length" for reply in replies),
            stepped_down=len(stepped_down),
            state_hash=state_hash,
            run_file=run_file(variant.condition.folder, seed),
            series={name: [_finite(row.get(name)) for row in rows] for name in names},
        )

    def refusal(self, variant: ConditionSpec, seed: int) -> str:
        """The error of a trial's model, if it was called and never replied."""
        error, replies = _replies(self.run_file(variant, seed), variant)
        return "" if replies else error

    def hook_failure(self, variant: ConditionSpec, seed: int) -> str:
        """The error of a character's own hook, if one raised in every turn of a trial."""
        with database.reading(self.run_file(variant, seed)) as db:
            kinds = "kind IN ('Observe', 'CallRoutines')"
            turns = f"SELECT error FROM entries WHERE {kinds} AND tick > ?"
            start = (variant.start or 0,)
            if db.execute(f"{turns} AND error IS NULL LIMIT 1", start).fetchone():
                return ""
            return str(next(db.execute(turns, start), ("",))[0])

    def failed_intervention(self, variant: ConditionSpec, seed: int) -> tuple[int, str] | None:
        """The tick and the error of an intervention that failed in a trial, if one did."""
        with database.reading(self.run_file(variant, seed)) as db:
            failed: tuple[int, str] | None = db.execute(
                "SELECT tick, error FROM cells WHERE author = 'orchestrator' AND NOT ok"
            ).fetchone()
        return failed

    def save(self, variant: ConditionSpec, trial: Trial) -> None:
        _write_record(self.run_file(variant, trial.seed).with_suffix(".json"), trial)

    def save_survey(self, record: SurveyRecord | None) -> None:
        if record is None:
            (self.path / SURVEY).unlink(missing_ok=True)
            (self.path / _ANSWERS).unlink(missing_ok=True)
        else:
            _write_record(self.path / SURVEY, record)
            write_whole(self.path / _ANSWERS, answers_as_csv(record.answers))

    def write_tables(self) -> ExperimentResults:
        results = ExperimentResults.open(self.path)
        trials = ([getattr(trial, name) for name in _TRIAL_COLUMNS] for trial in results.trials)
        write_whole(self.path / "trials.csv", csv_table(_TRIAL_COLUMNS, trials))
        for name, kind, rows in (
            ("results", Measurement, results.table()),
            ("summary", Estimate, results.summary()),
            ("differences", Contrast, results.differences()),
        ):
            header = [field.name for field in fields(kind)]
            write_whole(self.path / f"{name}.csv", csv_table(header, map(astuple, rows)))
        over_time = (
            (trial.condition, trial.seed, tick, metric, value)
            for trial in results.trials
            if trial.status == "finished"
            for metric, line in trial.series.items()
            for tick, value in enumerate(line)
        )
        header = ["condition", "seed", "tick", "metric", "value"]
        write_whole(self.path / "series.csv", csv_table(header, over_time))
        return results


def _earlier_built_in_code(path: Path, world: type[World]) -> StoredCode | None:
    """A trial's code, if it is `world` but for the modules of the built-in worlds."""
    with database.reading(path) as db:
        stored = stored_sources(read_definitions(database.query_of(db)))
    name = str(Run.open(path).settings["world"])
    present = own_sources(world.__module__, set())
    own = [source for source in present if not source.name.startswith("townsim.worlds.")]
    own_then = [stored[source.name] for source in own if source.name in stored]
    is_same = (
        name == f"{world.__module__}:{world.__qualname__}"
        and len(own) < len(present)
        and source_digest(own) == source_digest(own_then)
    )
    return StoredCode(name, list(stored.values())) if is_same else None


def _with_code(design: Design, code: StoredCode, digest: str) -> Design:
    """The design with stored code, and that code's digest, in every condition."""

    def changed(variant: ConditionSpec) -> ConditionSpec:
        recipe: dict[str, Any] = variant.condition.recipe | {"world": digest}
        if "branch" in recipe:
            recipe["branch"] = recipe["branch"] | {"world": digest}
        return variant._replace(
            condition=msgspec.structs.replace(variant.condition, recipe=recipe),
            spec=replace(variant.spec, stored_code=code),
        )

    variants = list(map(changed, design.variants))
    conditions = [variant.condition for variant in variants]
    return replace(
        design,
        manifest=msgspec.structs.replace(design.manifest, conditions=conditions),
        variants=variants,
        prefix=design.prefix and changed(design.prefix),
    )


def _replies(path: Path, variant: ConditionSpec) -> tuple[str, int]:
    """One of the errors that came in place of a reply, and how many replies came."""
    with database.reading(path) as db:
        error, count = db.execute(
            "SELECT max(error), count(*) - count(error) FROM replies WHERE tick > ?",
            (variant.start or 0,),
        ).fetchone()
    return error or "", count


def _finite(value: float | None) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _write_record(path: Path, record: msgspec.Struct, indent: int = -1) -> None:
    write_whole(path, msgspec.json.format(msgspec.json.encode(record), indent=indent) + b"\n")
