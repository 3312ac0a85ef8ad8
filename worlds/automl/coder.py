"""The agent that writes scripts, and the cross-validation that keeps its scoring labels from it.

The agent's own runtime holds one fold, which counts towards no score. A script is fitted in a new
runtime for each other fold, and that fold's labels stay in this process. All that such a runtime
says may quote other folds' labels, so the agent is told none of it. No two of these runtimes are
open at once, since two live processes can signal to each other, as by locking a library's file.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from townsim import Agent, Stage, UsageError
from townsim.worlds.automl.agents import DeadlineModel, StageRunner, fallback_reason
from townsim.worlds.automl.attempts import Attempt, AttemptTree
from townsim.worlds.automl.confinement import (
    ConfinedScript,
    Sandboxes,
    ScriptFailed,
    ScriptTimedOut,
    blind_order,
)
from townsim.worlds.automl.portable.script import FittedScript
from townsim.worlds.automl.problem import Problem
from townsim.worlds.automl.result import Step, rounded
from townsim.worlds.automl.script_tools import DEPENDS_ON_OTHERS, dry_run_for, is_same
from townsim.worlds.automl.tools import Study

CODER = "model's coder"
_SHOWN = 2_000
_STEPS = 6
_ALONE = 10
"""How many held-out rows the winner also predicts one at a time, in another runtime."""
_MOST_MISSES = 3
"""Tasks in a row that may end with no script, before the model is asked no more."""

_INSTRUCTIONS = """\
You write a Python script that trains a model of {target!r} from a table. {labels} It is scored \
by {metric}, and higher is better.{split}

- The script defines fit(rows, y), which returns a fitted object with {methods}. A scikit-learn \
Pipeline will do, and so will a class of your own. Use any installed package.
- `rows` is a DataFrame like `df`. Numbers are floats, dates are datetime64 and words are \
lower-case objects. Any of them may be missing, and new rows may hold new categories.
- fit is called anew for each fold, each time in a new process with no files, and has \
{seconds:.0f} seconds. The script is alone there: it imports what it needs, and has no `df`.
- Learn aggregates over rows, encodings and fill values in fit, and keep them in the object. A \
row's prediction must not depend on the rows that are predicted with it.
- The object is pickled, so use no lambda, and define classes at the top level.

`df` and `y` are a sample that counts towards no score. Look at them if that helps. \
dry_run(script) tries a script on them.

{briefing}"""
_UNEXPLAINED = (
    "It failed in a fold, and did not fail there when other labels took the place of the real "
    "ones. The error could hold labels, so it is not shown. Look for what depends on y's values."
)


@dataclass(frozen=True)
class Validation:
    """The result of cross-validating one script."""

    seconds: float
    predictions: Any = None
    error: str = ""
    feedback: str = ""


class Folds:
    """The training rows and their folds, of which the first is the one that the agent may see."""

    def __init__(self, rows: pd.DataFrame, study: Study, sandboxes: Sandboxes) -> None:
        self.rows, self.study, self.sandboxes = rows, study, sandboxes
        self.shown = study.folds[0][1][:_SHOWN]
        self.scored = study.folds[1:]

    def validate(self, source: str, seconds: float) -> Validation:
        began, made = time.time(), []
        for train, test in self.scored:
            try:
                made.append(self._predict(source, seconds, train, test, self.study.y[train]))
            except ScriptFailed as error:
                feedback = self._feedback(error, source, seconds, train, test)
                return Validation(time.time() - began, None, str(error), feedback)
        return Validation(time.time() - began, np.concatenate(made))

    def fit(self, source: str, seconds: float, new: pd.DataFrame) -> bytes:
        """The pickle of a model of all the rows, which this process never loads."""
        script = FittedScript(source, self.study.classes)
        seconds *= 2 * len(self.rows) / len(self.scored[-1][0])
        picked = np.random.default_rng(self.study.seed).permutation(len(new))[:_ALONE]
        with self.sandboxes.holding(script, seconds) as run:
            script.fitted = run.fit(self.rows, self.study.y)
            alone = np.concatenate([run.predict(new.iloc[[at]]) for at in picked])
        # Here the script cannot remember what it said, and one row may hold another's label.
        with self.sandboxes.holding(script, seconds) as run:
            together = run.predict(new)
        if not is_same(alone, together[picked], together):
            raise ScriptFailed(DEPENDS_ON_OTHERS)
        return script.fitted

    def _predict(self, source: str, seconds: float, train: Any, test: Any, y: Any) -> Any:
        with self.sandboxes.holding(FittedScript(source, self.study.classes), seconds) as run:
            run.fit(self.rows.iloc[train], y)
            return run.predict(self.rows.iloc[test], check=True)

    def _feedback(
        self, error: ScriptFailed, source: str, seconds: float, train: Any, test: Any
    ) -> str:
        """The error of the same fold, with labels drawn from those that the agent has seen."""
        if isinstance(error, ScriptTimedOut):
            return f"It took over {seconds:.0f} seconds for one fold."
        y = np.random.default_rng(self.study.seed).choice(self.study.y[self.shown], len(train))
        train = train[blind_order(self.rows.iloc[train])]
        try:
            self._predict(source, seconds, train, test, y)
        except ScriptFailed as harmless:
            return f"Its error, with made-up labels in place of the real ones:\n{harmless}"
        return _UNEXPLAINED


def instructions_for(problem: Problem, columns: list[str], metric: str, seconds: float) -> str:
    codes = ", ".join(f"{at} for {label!r:.60}" for at, label in enumerate(problem.labels.tolist()))
    split = ""
    if problem.order:
        split = f" It predicts rows that are later in {problem.order!r} than those it learns from."
    elif problem.group:
        split = f" It predicts rows whose {problem.group!r} it has not learnt from."
    return _INSTRUCTIONS.format(
        target=problem.target,
        labels=f"y holds {codes}." if codes else "y holds numbers.",
        metric=metric,
        split=split,
        methods="predict_proba(rows) and classes_" if codes else "predict(rows)",
        seconds=seconds,
        briefing=problem.briefing(columns),
    ).strip()


@dataclass(frozen=True, kw_only=True)
class ScriptSearch:
    """The rounds in which the agent drafts, debugs and improves scripts."""

    model: DeadlineModel
    folds: Folds
    tree: AttemptTree
    seconds: float
    """What a script may take for one fold."""
    runner: StageRunner
    score: Callable[[Any], float]
    """Scores the predictions of the folds that count."""
    report: Callable[[Step], None]

    def search(self, instructions: str) -> None:
        """Make attempts until the tree is full, the model's deadline passes or it is no use."""
        misses = 0
        while len(self.tree.attempts) < self.tree.most and time.time() < self.model.deadline:
            attempt = self._write(instructions)
            if self.model.unavailable and not self.tree.attempts:
                raise UsageError(self.model.unavailable)
            attempt = self._validated(attempt) if attempt.code else attempt
            self.tree.attempts[attempt.name] = attempt
            self.report(
                Step(attempt.round, CODER, self.model.name, _told(attempt), not attempt.code)
            )
            misses = 0 if attempt.code else misses + 1
            if misses == _MOST_MISSES or self.model.unavailable:
                break

    def _write(self, instructions: str) -> Attempt:
        """Each attempt has a new conversation, so a prompt does not grow with the search."""
        folds, number = self.folds, len(self.tree.attempts) + 1
        (kind, parent), name = self.tree.next_step(), f"script {number}"
        rows, y = folds.rows.iloc[folds.shown].reset_index(drop=True), folds.study.y[folds.shown]
        inputs = {"earlier": parent.code} if parent else {}
        with folds.sandboxes.runtime(self.seconds) as runtime:
            runtime.inject("df", rows, "A sample of the training rows")
            runtime.inject("y", pd.Series(y), "Their labels")
            runtime.inject("dry_run", dry_run_for(rows, y, folds.study.classes))
            agent = Agent(
                CODER,
                model=self.model,
                runtime=runtime,
                instructions=instructions,
                interface="code",
                max_steps=_STEPS,
            )
            stage = Stage(
                agent,
                f"This is {name}. {self.tree.task(kind, parent)}",
                inputs=dict.fromkeys(inputs, str),
                outputs={"script": str},
                check=lambda script: not script or self.tree.check(script),
                attempts=2,
                fallback=lambda: "",
                name=f"write {name}",
            )
            made = self.runner.run([stage], **inputs)
        why = fallback_reason(made, f"write {name}") or "it gave nothing"
        return Attempt(
            name=name,
            kind=kind,
            parent=parent.name if parent else None,
            round=number,
            code=made["script"],
            error="" if made["script"] else f"No script was written: {why}",
        )

    def _validated(self, attempt: Attempt) -> Attempt:
        folds = self.folds

        def trainers(script: str, seconds: float) -> Validation:
            return folds.validate(script, seconds)

        stage = Stage(
            trainers,
            inputs={"script": str, "seconds": float},
            outputs={"validation": Validation},
            name=f"score {attempt.name}",
        )
        made = self.runner.run([stage], script=attempt.code, seconds=self.seconds)["validation"]
        attempt = replace(
            attempt, seconds=round(made.seconds, 2), error=made.error, feedback=made.feedback
        )
        if made.predictions is None:
            return attempt
        try:
            score = self.score(made.predictions)
        except ValueError:  # such as a negative prediction, for a logarithmic error
            score = math.nan
        if not math.isfinite(score):
            refused = "The metric cannot score its predictions."
            return replace(attempt, error=refused, feedback=refused)
        return replace(attempt, score=score)

    def winner(self, to_beat: float, new: pd.DataFrame) -> tuple[Attempt, ConfinedScript] | None:
        """The best script that scores higher, and can predict the `new` rows once it is fitted."""
        for attempt in self.tree.ranked():
            if attempt.score is None or attempt.score <= to_beat:
                break
            fitted = self._fitted(attempt, new)
            if isinstance(fitted, bytes):
                self.report(Step(attempt.round, "trainers", "rules", f"fitted {attempt.name}"))
                study = self.folds.study
                return attempt, ConfinedScript(attempt.code, study.classes, fitted, study.seed)
            said = f"fell back: {attempt.name} failed in its last fit: {_cause(fitted)}"
            self.report(Step(attempt.round, "trainers", "rules", said, fell_back=True))
        return None

    def _fitted(self, attempt: Attempt, new: pd.DataFrame) -> bytes | str:
        folds, seconds = self.folds, self.seconds

        def trainers(script: str) -> bytes | str:
            try:
                return folds.fit(script, seconds, new)
            except ScriptFailed as error:
                return str(error)

        outputs = {"fitted": bytes | str}
        stage = Stage(trainers, inputs={"script": str}, outputs=outputs, name=f"fit {attempt.name}")
        fitted: bytes | str = self.runner.run([stage], script=attempt.code)["fitted"]
        return fitted


def _cause(error: object) -> str:
    said = (line for line in str(error).splitlines() if line and not line.startswith("Line "))
    return next(said, "")[:300]


def _told(attempt: Attempt) -> str:
    if not attempt.code:
        return f"fell back: {attempt.error}"
    made = {
        "draft": f"drafted {attempt.name}",
        "debug": f"debugged {attempt.parent} as {attempt.name}",
        "improve": f"varied {attempt.parent} as {attempt.name}",
    }[attempt.kind]
    if attempt.score is None:
        return f"{made}, which failed: {_cause(attempt.error)}"
    return f"{made}, which scored {rounded(attempt.score)}. {attempt.plan}".strip()
