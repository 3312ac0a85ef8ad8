"""`automl`: keeps the hold-out in the host, runs the search in rounds, and scores the model."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from numbers import Integral, Real
from pathlib import Path
from time import time as now
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from townsim import Limits, Model, PipelineOutputs, Runtime, Stage, UsageError
from townsim.worlds.automl import need
from townsim.worlds.automl.agents import (
    DeadlineModel,
    ModelAgents,
    RuleAgents,
    StageRunner,
    fallback_reason,
)
from townsim.worlds.automl.attempts import AttemptTree
from townsim.worlds.automl.briefing import briefed
from townsim.worlds.automl.coder import Folds, ScriptSearch, instructions_for
from townsim.worlds.automl.confinement import Sandboxes, ScriptFailed, confined
from townsim.worlds.automl.export import Source, blend_source, parsed_table, training_script
from townsim.worlds.automl.importance import importances
from townsim.worlds.automl.portable.predictor import BlendClassifier, BlendRegressor, Reader
from townsim.worlds.automl.portable.script import CODE_FILE
from townsim.worlds.automl.problem import DATE_ORDERS, DECIMALS, NA_LABELS, Problem, make_problem
from townsim.worlds.automl.refit import refitted
from townsim.worlds.automl.result import SCRIPT, Result, Step, output_folder, rounded, save
from townsim.worlds.automl.scoring import Evaluator, Metric, task_of
from townsim.worlds.automl.script_export import code_note, script_files, with_scripts
from townsim.worlds.automl.search import Choice, Ideas, Search, make_study
from townsim.worlds.automl.table import find_column, from_frame, read_table
from townsim.worlds.automl.tools import Finding, Study

SECONDS, SECONDS_WITH_MODEL, SECONDS_WITH_CODE = 30, 120, 600
ATTEMPTS = 12
_SCRIPTS_SHARE, _RULES_SHARE, _FOLD_SHARE = 0.8, 0.1, 0.1
"""If a model writes code: the shares of the time for all scripts, for the rules, and for a fold."""
_LEAST_FOLD_SECONDS = 30.0
_LARGE = 5_000
"""On fewer rows, threads cost more than they give."""
_SHOWN = 2_000
_COPIES = 0.05
"""The share of the hold-out from which repeated rows are worth a note."""

MODEL_ROUNDS = 4
"""A language model is asked in this many rounds, which bounds what a long search costs."""
_GAIN = 0.005
"""A round counts as a gain if it lowers the best candidate's loss by this share."""


def automl(
    data: pd.DataFrame | str | os.PathLike[str],
    target: str,
    *,
    goal: str = "",
    describe: Mapping[str, str] | None = None,
    dictionary: str | os.PathLike[str] | None = None,
    metric: Metric | None = None,
    task: Literal["classification", "regression"] | None = None,
    time: float | None = None,
    rounds: int | None = None,
    seed: int = 0,
    group: str | None = None,
    order_by: str | None = None,
    keep: Iterable[str] = (),
    drop: Iterable[str] = (),
    refit: bool = False,
    model: Model | None = None,
    write_code: bool = False,
    attempts: int | None = None,
    trainers: int | None = None,
    backend: Literal["ray", "process", "inline"] = "ray",
    address: str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
    decimal: Literal["point", "comma"] | None = None,
    dates: Literal["day-first", "month-first"] | None = None,
    na_labels: Literal["class", "missing"] | None = None,
    on_step: Callable[[Step], object] | None = None,
) -> Result:
    """Train a model of the `target` column in about `time` seconds, and save it in `out`.

    With no `model` the agents are rule-based. `group` names a column whose rows must stay together,
    and `order_by` one of dates or numbers, to validate on later rows only. `keep` names columns
    that are neither identifiers nor leaks, whatever they look like. `encoding` is a CSV file's, for
    when the one that is guessed is wrong.

    A `model` is told the `goal`, and what the columns mean: `describe` gives a column's meaning,
    and `dictionary` names a file of them. With `refit`, the scored model is fitted on all rows.

    With `write_code`, the `model` writes up to `attempts` scripts, which run in confined runtimes.
    If one wins, model.pkl holds its code, and runs it unconfined when it predicts.

    A search that was cut short goes on from where it was, if it is given the same `out` again.
    """
    need("pyarrow")
    began = now()
    usual = SECONDS_WITH_CODE if write_code else SECONDS_WITH_MODEL if model else SECONDS
    seconds = usual if time is None else time
    cores = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    trainers = min(max(cores, 2), 4) if trainers is None else trainers
    _check_code(write_code, attempts, model)
    _check(seconds, seed, rounds, attempts, trainers, task, decimal, dates, na_labels)
    seconds, seed, trainers = float(seconds), int(seed), int(trainers)  # they may be numpy's
    if model is not None and not hasattr(model, "complete"):
        raise UsageError(
            f"model is a language model, such as OpenAIModel(NAME), not {model!r:.60}."
        )
    if group is not None and order_by is not None:
        raise UsageError("split by --group or by --order-by, not by both.")
    how: dict[str, Any] = {"group": group, "order": order_by, "decimal": decimal, "dates": dates}
    problem, notes = _load(
        data, target, sheet, encoding, task=task or task_of(metric), na_labels=na_labels, **how
    )
    problem = briefed(problem, goal, describe, dictionary, notes)
    if model is None and (problem.goal or problem.meanings):
        notes.append(
            "The goal and the meanings are only recorded. To have them read, give --model."
        )
    kept, dropped = _chosen_columns(problem, keep, drop)
    train, hold_out = problem.hold_out(seed)
    evaluator = Evaluator(problem, metric, train, notes)
    baseline = evaluator.of_baseline(train, hold_out)
    threads = max(1, cores // trainers)
    for_rules, with_model = seconds * (_RULES_SHARE if write_code else 1), model is not None
    study = make_study(problem, train, seed, for_rules, threads, notes, with_model=with_model)
    # From here to the score, only the rows in `train` leave this function.
    table = problem.rows.take(train).drop(columns=list(dropped)).reset_index(drop=True)
    steps: list[Step] = []

    def report(step: Step) -> None:
        steps.append(step)
        if on_step is not None:
            on_step(step)

    digest, names = (
        _digest(problem, table, kept, study, hold_out),
        [SCRIPT, *[CODE_FILE] * write_code],
    )
    with output_folder(out, overwrite, digest, names) as (folder, run_file):
        said = (
            f"{problem.task} of {problem.target}; held out {len(hold_out):,} of {len(problem.y):,}"
        )
        report(Step(0, "coordinator", "host", f"{said} rows"))
        if run_file.exists():
            report(Step(0, "coordinator", "host", "resumes a search that was cut short"))
        runner, tree, winner = StageRunner(run_file), AttemptTree(int(attempts or ATTEMPTS)), None
        with ExitStack() as stack:
            options: dict[str, Any] = {"backend": backend, "address": address, "seed": seed}
            team = RuleAgents(stack, options, trainers, for_rules, runner)
            prepared = team.prepare(table, study, kept)
            rows, found = prepared["rows"], prepared["dropped"]
            report(Step(0, "data agent", "rules", f"dropped {', '.join(found) or 'no column'}"))
            columns, leaks = list(rows.columns), prepared["leaks"]
            for warning in _leak_warnings(leaks, found):
                notes.append(warning)
                report(Step(0, "data agent", "rules", warning))
            search = Search(
                study, evaluator, train, with_model=with_model, seconds=for_rules, trainers=trainers
            )
            notes += search.notes
            model_agents, scripts, rules_began = None, None, began
            if model is not None and write_code:
                # A script's folds run one at a time, so each may have every core.
                sandboxes = Sandboxes(options, cores if len(train) >= _LARGE else 1)
                scripts = ScriptSearch(
                    model=DeadlineModel(model),
                    folds=Folds(rows, study, stack.enter_context(closing(sandboxes))),
                    tree=tree,
                    seconds=max(_FOLD_SHARE * seconds, _LEAST_FOLD_SECONDS),
                    runner=runner,
                    score=lambda outputs: evaluator.of_outputs(outputs, search.scored),
                    report=report,
                )
                scripts.model.deadline = max(began + _SCRIPTS_SHARE * seconds, now() + seconds / 2)
                scripts.search(instructions_for(problem, columns, evaluator.name, scripts.seconds))
                rules_began = now()
            elif model is not None:
                limits = Limits(time=min(max(10, seconds / 10), 60))
                sandbox = stack.enter_context(
                    Runtime(**options, packages=["sklearn"], limits=limits)
                )
                model_agents = _model_agents(model, sandbox, problem, train, rows, study)
            # A slow start must not leave the search with nothing.
            deadline = max(
                rules_began + search.share * for_rules, now() + search.share * for_rules / 1.7
            )
            loop = SearchLoop(team, model_agents, search, deadline, report)
            loop.among = " among the rules' candidates" * bool(tree.ranked())
            loop.run(rounds, patience=max(2, round(for_rules / 30)))
            if scripts is not None:
                new = problem.rows.take(hold_out)[columns]
                winner = scripts.winner(search.choose().score, new)
            if winner is None:
                choice, members, counts = loop.finish(search.fit_seconds, notes)
            else:
                choice, members, counts = search.choose(), [winner[1]], []
        fitted = _assembled(problem, columns, members, [1.0] if winner else choice.weights.values())
        with confined(fitted) as safe:
            score = _scored(safe, evaluator, hold_out, baseline, notes)
            said = f"scored {rounded(score)} on the hold-out"
            report(Step(loop.number, "coordinator", "host", said))
            budget: dict[str, Any] = {"seed": seed, "seconds": for_rules, "notes": notes}
            try:
                falls = importances(safe, problem, evaluator, hold_out, columns, **budget)
            except ScriptFailed as error:
                falls = {}
                notes.append(f"There are no importances, as the script failed: {error!s:.300}")
        whole = refitted(fitted, problem, notes) if refit else None
        notes += _caveats(problem, columns, train, hold_out)
        exported: dict[str, Any] = {"metric": evaluator.scorer_name, "refit": bool(whole)}
        if winner is None:
            most_rows = [None if whole or count == len(train) else count for count in counts]
            definition = blend_source(source := Source(), fitted[-1], most_rows, seed)
            files = {SCRIPT: training_script(source, definition, problem, fitted[0], **exported)}
        else:
            files = script_files(winner[0], problem, fitted[0], seed, **exported)
        notes += [code_note(winner and winner[0], tree)] * write_code
        formula_members = [] if winner else members
        result = Result(
            model=whole or fitted,
            target=problem.target,
            task=problem.task,
            metric=evaluator.name,
            score=score,
            baseline=baseline,
            rows=len(problem.y),
            hold_out=problem.places[hold_out].tolist(),
            dropped=dropped | found,
            features={k: v for member in formula_members for k, v in member[0].features.items()},
            leaderboard=with_scripts(search.leaderboard(choice), tree, winner and winner[0]),
            steps=steps,
            notes=notes,
            seed=seed,
            seconds=round(now() - began, 1),
            folder=folder,
            goal=problem.goal,
            meanings=problem.meanings,
            leaks=leaks,
            importances=falls,
            refitted=bool(whole),
            scripts=files,
            runs_code=winner is not None,
            attempts=[attempt.summary() for attempt in tree.attempts.values()],
        )
        save(result, runner.out, parsed_table(problem, columns, hold_out))
    return result


def _check_code(write_code: Any, attempts: Any, model: Any) -> None:
    if not isinstance(write_code, bool):
        raise UsageError(f"write_code is True or False, not {write_code!r:.60}.")
    if write_code and model is None:
        raise UsageError("--write-code needs a language model to write it. Give --model.")
    if attempts is not None and not write_code:
        raise UsageError("--attempts counts the scripts of --write-code. Give that too.")


def _digest(
    problem: Problem, table: pd.DataFrame, kept: list[str], study: Study, hold_out: Any
) -> str:
    """The same for two searches only if one can use what the other has trained."""
    rows = problem.rows[table.columns]
    digest = hashlib.sha256(
        repr((list(rows.dtypes.items()), kept, study.classes, study.seed)).encode()
    )
    hashes = pd.util.hash_pandas_object(rows, index=False)
    for part in (hashes, study.y, hold_out, *(side for fold in study.folds for side in fold)):
        digest.update(np.asarray(part).tobytes() + b"|")
    return digest.hexdigest()[:16]


def _check(
    seconds: Any,
    seed: Any,
    rounds: Any,
    attempts: Any,
    trainers: Any,
    task: Any,
    decimal: Any,
    dates: Any,
    na_labels: Any,
) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) <= 1e6:
        raise UsageError(f"time must be above 0 and at most 1,000,000 seconds, not {seconds!r}.")
    for name, value, least, most in (
        ("seed", seed, 0, 2**32 - 1),
        ("rounds", 1 if rounds is None else rounds, 1, 10**6),
        ("attempts", 1 if attempts is None else attempts, 1, 1_000),
        ("trainers", trainers, 1, 64),
    ):
        if (
            isinstance(value, bool)
            or not isinstance(value, Integral)
            or not least <= int(value) <= most
        ):
            raise UsageError(
                f"{name} must be a whole number from {least} to {most}, not {value!r}."
            )
    for name, value, choices in (
        ("task", task, ["classification", "regression"]),
        ("decimal", decimal, list(DECIMALS)),
        ("dates", dates, list(DATE_ORDERS)),
        ("na_labels", na_labels, list(NA_LABELS)),
    ):
        if value is not None and value not in choices:
            raise UsageError(f"{name} must be {' or '.join(choices)}, not {value!r}.")


def _load(
    data: Any, target: str, sheet: str | None, encoding: str | None, **how: Any
) -> tuple[Problem, list[str]]:
    if not isinstance(target, str | int):
        raise UsageError(f"the target is a column's name, not a {type(target).__name__}.")
    if isinstance(data, pd.DataFrame):
        table = from_frame(data, target)
        return make_problem(table, target, **how), table.notes
    if not isinstance(data, str | os.PathLike):
        raise UsageError(f"the data is a DataFrame or a file's path, not a {type(data).__name__}.")
    try:
        table = read_table(Path(data).expanduser(), str(target), sheet, encoding)
        return make_problem(table, target, **how), table.notes
    except UsageError as error:
        raise UsageError(f"{data}: {error}") from None


def _chosen_columns(
    problem: Problem, keep: Iterable[str], drop: Iterable[str]
) -> tuple[list[str], dict[str, str]]:
    def found(names: Iterable[str], role: str) -> list[str]:
        names = [names] if isinstance(names, str) else names
        columns = [find_column(name, [*problem.parsers, problem.target], role) for name in names]
        if problem.target in columns:
            raise UsageError(f"{problem.target!r} is the target, so it cannot be {role}.")
        return columns

    kept = found(keep, "the column to keep")
    dropped = dict.fromkeys(found(drop, "the column to drop"), "you asked for it")
    if both := [name for name in kept if name in dropped]:
        raise UsageError(f"{both[0]!r} cannot be both kept and dropped.")
    if problem.group and problem.group not in kept:
        dropped.setdefault(problem.group, "group: it says which rows belong together")
    if len(dropped) == len(problem.parsers):
        raise UsageError("no column is left to learn from, besides the target.")
    return kept + ([problem.order] if problem.order else []), dropped


def _leak_warnings(leaks: dict[str, str], dropped: dict[str, str]) -> Iterator[str]:
    for name, why in leaks.items():
        if name not in dropped:
            yield (
                f"{name!r} is a likely leak: {why}. If it is not known when you predict, the score "
                "is too high: --drop it. If it is, --keep it."
            )


def _scored(
    model: Pipeline, evaluator: Evaluator, hold_out: Any, baseline: float, notes: list[str]
) -> float:
    try:
        score = evaluator.of_model(model, hold_out)
    except ValueError as error:  # such as a negative prediction, for a logarithmic error
        score = math.nan
        notes.append(f"{evaluator.name} cannot score the hold-out's predictions: {error}")
    if score <= baseline:
        notes.append("On the hold-out, the model is no better than the trivial baseline.")
    return score


def _caveats(problem: Problem, columns: list[str], train: Any, hold_out: Any) -> Iterator[str]:
    """Why the hold-out's score may say less than it seems to."""
    if absent := problem.absent(hold_out):
        listed = ", ".join(f"{label!r:.40}" for label in absent[:5])
        yield f"The score says nothing of classes that the hold-out lacks: {listed}."
    rows = problem.rows[columns]
    keys = pd.util.hash_pandas_object(rows.set_index(problem.y)).to_numpy()
    copies = np.isin(keys[hold_out], keys[train])
    # Rows of a few coarse columns are alike by nature.
    if copies.mean() >= _COPIES and rows.nunique().max() > len(np.unique(keys)) / 10:
        yield (
            f"Held-out rows that repeat a training row: {copies.sum():,} of {len(copies):,}. "
            "If they are copies, the score is too high: remove them, or use --group."
        )


def _model_agents(
    model: Model, sandbox: Runtime, problem: Problem, train: Any, rows: pd.DataFrame, study: Study
) -> ModelAgents:
    shown = study.folds[0][1][:_SHOWN]
    y = pd.Series(problem.truth(train[shown]), name=problem.target)
    sample = Study(study.y[shown], study.classes, [], study.seed)
    seen = rows.iloc[shown].reset_index(drop=True)
    return ModelAgents(model, sandbox, seen, y, sample, problem.briefing(rows.columns))


def _assembled(
    problem: Problem, columns: list[str], members: list[Any], weights: Iterable[float]
) -> Pipeline:
    reader = Reader({name: problem.parsers[name] for name in columns}, tuple(problem.parsers))
    blend = BlendClassifier if len(problem.labels) else BlendRegressor
    return Pipeline([("read", reader), ("blend", blend(members, list(weights), problem.labels))])


class SearchLoop:
    """The rounds of a search: review, gather ideas and train, until time or gains run out."""

    def __init__(
        self,
        team: RuleAgents,
        model_agents: ModelAgents | None,
        search: Search,
        deadline: float,
        report: Callable[[Step], None],
    ) -> None:
        self.team, self.model_agents, self.search = team, model_agents, search
        self.deadline, self.report = deadline, report
        self.number = 0
        self.among = ""
        """What the best score is the best of, if that is not everything."""

    def run(self, most: int | None, patience: int) -> None:
        best: Choice | None = None
        least, idle = math.inf, 0
        while best is None or (idle < patience and self.number != most and self._has_time()):
            ideas = self._review(best) if best else []
            self.team.runner.round = self.number = self.number + 1
            ideas = self._gather(best, ideas)
            self._train(ideas)
            best = self.search.choose()
            loss = self.search.least_loss
            gained = math.isinf(least) or loss < least - _GAIN * abs(least)
            least, idle = (loss, 0) if gained else (least, idle + 1)
            self._say("coordinator", "host", self._status(best))
        self.team.runner.round = 0

    def finish(self, seconds: float, notes: list[str]) -> tuple[Choice, list[Any], list[int]]:
        """Fit the chosen candidates, each in about `seconds`. One that fails is chosen no more."""
        search = self.search
        while True:
            choice = search.choose()
            counts = {name: search.affordable(name, seconds) for name in choice.weights}
            members = self.team.fit([(search.entries[n].recipe, c) for n, c in counts.items()])
            failed = {
                n: why for n, why in zip(counts, members, strict=True) if isinstance(why, str)
            }
            if not failed:
                break
            for name, why in failed.items():
                self._say("trainers", "rules", "", f"{name} could not be fitted: {why}")
                del search.entries[name]
                if not search.entries:
                    raise UsageError(f"no model could be trained on this table: {why}")
        for name, count in counts.items():
            if count < search.rows:
                notes.append(f"For lack of time, {name} learnt from {count:,} rows.")
        self._say("trainers", "rules", f"fitted {', '.join(counts)}")
        return choice, members, list(counts.values())

    def _has_time(self) -> bool:
        return time.time() + 1 < self.deadline

    def _say(self, agent: str, played_by: str, did: str, problem: str = "") -> None:
        did = f"fell back: {problem}" if problem else did
        self.report(Step(self.number, agent, played_by, did, fell_back=bool(problem)))

    def _status(self, best: Choice) -> str:
        made_of = ", ".join(best.weights)
        best_of = f"best {self.search.metric} so far{self.among}"
        return f"{best_of} is {rounded(best.score)}, from {made_of}"

    def _run(
        self, stages: list[Stage], model_stages: list[Stage], **inputs: Any
    ) -> PipelineOutputs:
        """A model's stages run beside the rules', for at most a third of the time that is left."""
        if self.model_agents is None:
            return self.team.runner.run(stages, **inputs)
        model = self.model_agents.model
        model.deadline = time.time() + (self.deadline - time.time()) / 3
        made = self.team.runner.run(stages + model_stages, **inputs)
        if model.unavailable and not model.replies:
            raise UsageError(model.unavailable)
        self.model_agents.count_fallbacks(made)
        return made

    def _proposal(
        self, made: PipelineOutputs, role: str, output: str, words: Callable[[Any], str]
    ) -> Any:
        """What the model gave in this role. None if it was not asked, or fell back."""
        name = f"model's {role}"
        if self.model_agents is None or output not in made:
            return None
        problem = fallback_reason(made, name)
        self._say(
            name, self.model_agents.model.name, "" if problem else words(made[output]), problem
        )
        return None if problem else made[output]

    def _review(self, best: Choice) -> list[Ideas]:
        model_stages = []
        if self.model_agents and self.number < MODEL_ROUNDS:
            predicted = self.search.shown(best.predictions)
            model_stages = self.model_agents.review(
                self.number, f"The {self._status(best)}.", predicted
            )
        made = self._run([self.team.review()], model_stages, best=best.predictions)
        said = " ".join(map(_worded, made["findings"])) or "found no fault"
        self._say("critic", "rules", said, fallback_reason(made, "critic"))
        ideas = [Ideas("critic", findings=made["findings"])]
        if finding := self._proposal(made, "critic", "finding", _worded):
            ideas.insert(0, Ideas("model's critic", findings=[finding]))
        return ideas

    def _gather(self, best: Choice | None, ideas: list[Ideas]) -> list[Ideas]:
        findings = [finding for each in ideas for finding in each.findings]
        stages, model_stages, inputs = [], [], {}
        if best is not None:
            stages = [self.team.invention()]
            inputs = {"best": best.predictions, "findings": findings, "tried": self.search.formulas}
        if self.model_agents and self.number <= MODEL_ROUNDS:
            news = f"The {self._status(best)}." if best else "Nothing has been tried yet."
            news += "".join(f"\nThe critic says: {finding.text}" for finding in findings)
            model_stages = self.model_agents.ideas(self.number, news)
        if not stages and not model_stages:
            return ideas
        made = self._run(stages, model_stages, **inputs)
        theirs = []
        if noise := self._proposal(made, "data agent", "noise", _doubted):
            doubt = Finding("", "omit", tuple(noise))
            theirs.append(Ideas("model's data agent", findings=[doubt]))
        self._proposal(made, "feature agent", "formulas", _proposed)
        if features := made.get("formulas"):  # after a fallback, those that were valid
            theirs.append(Ideas("model's feature agent", features=features))
        estimator = self._proposal(made, "trainer", "estimator", lambda e: f"proposed {e!r}")
        if estimator is not None:
            theirs.append(Ideas("model's trainer", estimators=[estimator]))
        if stages:
            features, problem = made["features"], fallback_reason(made, "feature agent")
            self._say("feature agent", "rules", _proposed(features), problem)
            ideas = [*ideas, Ideas("feature agent", features=features)]
        return theirs + ideas

    def _train(self, ideas: list[Ideas]) -> None:
        search = self.search
        recipes = search.plan(self.number, ideas)
        lost = ""
        for trainer, trials, problem in (
            self.team.cross_validate(recipes, search.tested, self.deadline) if recipes else ()
        ):
            search.record(self.number, trainer, trials)
            done = [search.entries[t.name] for t in trials if t.name in search.entries]
            said = f"cross-validated {len(done)} candidate{'s' * (len(done) != 1)}"
            if done:
                top = max(done, key=lambda entry: entry.score)
                said += f", the best being {top.recipe.name} at {rounded(top.score)}"
            if failed := [trial.name for trial in trials if trial.name in search.failures]:
                said += f"; {', '.join(failed)} failed: {search.failures[failed[0]]}"
            self._say(trainer, "rules", said, problem)
            lost = lost or problem
        if not search.entries:
            why = next(iter(search.failures.values()), lost)
            raise UsageError(f"no model could be trained on this table: {why}")


def _worded(finding: Finding) -> str:
    return f"{finding.text} Advice: {finding.advice}."


def _doubted(noise: list[str]) -> str:
    return f"would leave out {', '.join(noise) or 'nothing'}"


def _proposed(features: dict[str, str]) -> str:
    return f"proposed {', '.join(features.values()) or 'no feature'}"
