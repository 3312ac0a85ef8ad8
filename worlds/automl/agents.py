"""AutoML's agents, their runtimes and their stages: rule-based ones, and a language model's.

The language model's agents only propose, and the host checks each proposal. Their code runs in a
runtime of its own, which is given one fold of the training rows. That fold counts towards no
score, so memorising it gains them nothing.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import sklearn.pipeline
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator

from townsim import (
    Agent,
    Columns,
    Limits,
    Model,
    ModelError,
    ModelUnavailable,
    Pipeline,
    PipelineOutputs,
    Reply,
    Request,
    Runtime,
    Session,
    Stage,
    UsageError,
    handoff,
)
from townsim.worlds.automl.portable.formulas import (
    DATE_PARTS,
    FUNCTIONS,
    METHODS,
    TEXT_METHODS,
    compute,
)
from townsim.worlds.automl.search import default_boosting
from townsim.worlds.automl.tools import (
    Finding,
    Recipe,
    Study,
    Trial,
    audit,
    criticise,
    cross_validate,
    fit,
    invent,
)

MAX_FEATURES = 8
_MAX_FALLBACKS = 2
"""A model's agent that has fallen back this often is not asked again."""

_DATA = """Which columns of df look like noise, and should be left out? Give a list of their
names, which may be empty, such as finish(["shoe_size"])."""
_FEATURES = f"""Propose up to {MAX_FEATURES} features that help to predict y. Give a dict from
each name to a formula as text, such as:
finish({{"ratio": "df['a'] / df['b']", "initial": "df['c'].str[0]"}})
A formula uses one row's own cells: arithmetic, comparisons, & | ~, and only these.
Of np: {FUNCTIONS}
Of a column: astype {METHODS}
Of .str: {TEXT_METHODS}
Of .dt: {DATE_PARTS}"""
_TRAINER = """Propose one scikit-learn {kind} with good settings, not fitted. It will be given a
matrix of numbers with no gaps. Import it, make it, and pass it to finish()."""
_CRITIC = """`predicted` holds the best model's predictions of y. Say what is wrong with it, as in
finish(Finding("Errors grow with age.", "combine", ("age",))). The second part is what to try next:
balance (the classes), log_target, omit (those columns), combine (them), simplify or deepen."""


class StageRunner:
    """Runs one small pipeline after another, all of which are recorded as one run."""

    def __init__(self, file: Path) -> None:
        self.out: Path | PipelineOutputs = file
        self.round = 0
        """If not 0, it goes in front of the stages' names."""

    def run(self, stages: list[Stage], **inputs: Any) -> PipelineOutputs:
        for stage in stages if self.round else ():
            stage.name = f"round {self.round}: {stage.name}"
        self.out = made = Pipeline(stages, out=self.out).run(**inputs)
        return made


def _role(stage: str) -> str:
    return stage.rpartition(": ")[2]


def _rule(is_inline: bool, session: Session, task: str, cell: str, **options: Any) -> Stage:
    """A rule-based agent's stage. It runs the cell, which sets the outputs, and asks no model."""
    outputs, trust = list(options["outputs"]), options.get("trust", False)

    def work(**inputs: Any) -> dict[str, Any]:
        for name, value in inputs.items():
            session.inject(name, value)
        if error := session.execute(cell).error:
            raise RuntimeError(error)
        return {name: session.retrieve(name, trust=trust) for name in outputs}

    async def work_in_this_thread(**inputs: Any) -> dict[str, Any]:
        """Elsewhere, Ctrl-C could not stop an inline cell."""
        return work(**inputs)

    worker: Any = work_in_this_thread if is_inline else work
    worker.__name__ = session.name
    return Stage(worker, task, **{"name": session.name, **options})


class RuleAgents:
    """The rule-based agents, whose runtimes hold the training rows and run no model's code.

    A stage's saved outputs are reused whatever rows the sessions hold, so the run file must be one
    of this very table.
    """

    def __init__(
        self,
        stack: ExitStack,
        options: dict[str, Any],
        trainers: int,
        seconds: float,
        runner: StageRunner,
    ) -> None:
        def runtime() -> Runtime:
            limits = Limits(time=max(120, 3 * seconds), memory=2**40)
            return stack.enter_context(Runtime(**options, limits=limits))

        shared = runtime()
        self.data = shared.session("data agent", audit=audit)
        self.inventor = shared.session("feature agent", invent=invent)
        self.critic = shared.session("critic", criticise=criticise)
        self.trainers = [runtime().session(f"trainer {n + 1}") for n in range(trainers)]
        self.runner = runner
        self._stage = partial(_rule, shared.backend == "inline")

    def prepare(self, table: pd.DataFrame, study: Study, keep: list[str]) -> PipelineOutputs:
        """The data agent drops what must not be learnt from, and hands the rest to the others."""
        stage = self._stage(
            self.data,
            "Drop the identifiers, and the columns that leak the target.",
            "dropped, leaks = audit(table, study, keep)\nrows = table.drop(columns=list(dropped))",
            inputs={"table": pd.DataFrame, "study": Study, "keep": list[str]},
            outputs={"dropped": dict[str, str], "leaks": dict[str, str], "rows": pd.DataFrame},
            check=lambda rows, table: rows.index.equals(table.index),
        )

        def equip(trainer: Session) -> None:
            trainer.inject("cross_validate", cross_validate)
            trainer.inject("fit", fit)

        with ThreadPoolExecutor(len(self.trainers)) as pool:  # each takes a while to import sklearn
            loading = [pool.submit(equip, trainer) for trainer in self.trainers]
            made = self.runner.run([stage], table=table, study=study, keep=keep)
            for each in loading:
                each.result()
        if made.attempts[-1].status == "reused":
            self.data.inject("rows", made["rows"].copy())
            self.data.inject("study", study)
        if not (columns := list(made["rows"].columns)):
            why = "; ".join(f"{n} ({r.partition(':')[0]})" for n, r in made["dropped"].items())
            raise UsageError(
                f"no column is left to learn from. Dropped: {why:.300}. Use --keep COLUMN if one "
                "of them will be known when you predict."
            )
        for agent in (self.inventor, self.critic, *self.trainers):
            handoff(self.data, agent, "rows", Annotated[pd.DataFrame, Columns(*columns)])
            handoff(self.data, agent, "study", Study)
        return made

    def review(self) -> Stage:
        return self._stage(
            self.critic,
            "Find fault with these predictions.",
            "findings = criticise(rows, study, best)",
            inputs=["best"],
            outputs={"findings": list[Finding]},
            fallback=list,
        )

    def invention(self) -> Stage:
        return self._stage(
            self.inventor,
            "Propose features.",
            "features = invent(rows, study, best, findings, tried)",
            inputs=["best", "findings", "tried"],
            outputs={"features": dict[str, str]},
            fallback=dict,
        )

    def cross_validate(
        self, recipes: list[Recipe], tested: int, deadline: float
    ) -> list[tuple[str, list[Trial], str]]:
        """For each batch: its trainer, its trials, and what went wrong if it was lost."""
        # A model's estimator may never end, and must then take no other trial with it.
        known = [recipe for recipe in recipes if not recipe.foreign]
        batches = [(t, known[n :: len(self.trainers)]) for n, t in enumerate(self.trainers)]
        batches.append((self.trainers[-1], [r for r in recipes if r.foreign]))
        batches = [(trainer, batch) for trainer, batch in batches if batch]

        def complete(trials: list[Trial]) -> bool:
            return all(trial.error or len(trial.predictions) == tested for trial in trials)

        stages = []
        for n, (trainer, _) in enumerate(batches):
            # As an input, the deadline would keep a resumed run from reusing the trials.
            trainer.inject("deadline", deadline)
            earlier = [f"trials_{k}" for k in range(n) if batches[k][0] is trainer]
            stages.append(
                self._stage(
                    trainer,
                    "Cross-validate these recipes.",
                    f"trials_{n} = cross_validate(recipes_{n}, rows, study, deadline)",
                    inputs={f"recipes_{n}": list[Recipe], **dict.fromkeys(earlier, list[Trial])},
                    outputs={f"trials_{n}": list[Trial]},
                    check=complete,
                    fallback=list,
                    name=f"batch {n + 1}",
                )
            )
        inputs = {f"recipes_{n}": batch for n, (_, batch) in enumerate(batches)}
        made = self.runner.run(stages, **inputs)
        return [
            (trainer.name, made[f"trials_{n}"], fallback_reason(made, f"batch {n + 1}"))
            for n, (trainer, _) in enumerate(batches)
        ]

    def fit(self, jobs: list[tuple[Recipe, int]]) -> list[sklearn.pipeline.Pipeline | str]:
        """Each recipe, fitted on the given number of rows, or else what went wrong."""
        stages = [
            self._stage(
                self.trainers[n % len(self.trainers)],
                "Fit this recipe.",
                f"fitted_{n} = [fit(recipe_{n}, rows, study, {count})]",
                inputs={f"recipe_{n}": Recipe},
                outputs={f"fitted_{n}": list[sklearn.pipeline.Pipeline]},
                fallback=list,
                name=f"fit {recipe.name}",
                # A fitted estimator may hold any of scikit-learn's functions, and no model's code
                # has run in a trainer's runtime.
                trust=True,
            )
            for n, (recipe, count) in enumerate(jobs)
        ]
        inputs = {f"recipe_{n}": recipe for n, (recipe, _) in enumerate(jobs)}
        made = self.runner.run(stages, **inputs)
        return [
            fallback_reason(made, f"fit {recipe.name}") or made[f"fitted_{n}"][0]
            for n, (recipe, _) in enumerate(jobs)
        ]


def fallback_reason(made: PipelineOutputs, stage: str) -> str:
    """Why a stage fell back, if it did."""
    problems = [x.problem for x in made.attempts if _role(x.stage) == stage and x.problem]
    return " ".join(problems[-1].split())[:300] if stage in map(_role, made.fell_back) else ""


class DeadlineModel:
    """A model that is cut off at a deadline, so that a slow one cannot spend the search's time."""

    def __init__(self, model: Model) -> None:
        self.name = model.name
        self.settings = getattr(model, "settings", {})
        self.scripted = getattr(model, "scripted", False)
        self.deadline = 0.0
        self.replies = 0
        self.unavailable = ""
        self._model = model

    async def complete(self, request: Request) -> Reply:
        try:
            async with asyncio.timeout(self.deadline - time.time()):
                reply = await self._model.complete(request)
        except TimeoutError:
            raise ModelError("the model did not reply within its share of the time.") from None
        except ModelUnavailable as error:
            self.unavailable = str(error)
            raise
        self.replies += 1
        return reply


class ModelAgents:
    """The agents that a language model plays, and the checks of what they propose."""

    def __init__(
        self,
        model: Model,
        sandbox: Runtime,
        rows: pd.DataFrame,
        y: "pd.Series[Any]",
        study: Study,
        briefing: str = "",
    ) -> None:
        """`rows`, `y` and `study` are of the one fold that the model may see."""
        self.model = DeadlineModel(model)
        self.fallbacks: Counter[str] = Counter()
        self._sandbox, self._rows, self._study = sandbox, rows, study
        self._fit_session = sandbox.session("bench", fit=fit, study=study)
        self._agents: dict[str, Agent] = {}
        task = "classification" if study.classes else "regression"
        self._instructions = (
            f"You are on a team that builds a {task} model. df has the rows, y the target."
            f"\n\n{briefing}"
        ).strip()
        self._sound: dict[str, str] = {}
        """The valid formulas of a proposal that was sent back, which are its stage's fallback."""
        sandbox.inject("df", rows, "A sample of the training rows", read_only=True)
        sandbox.inject("y", y, f"The target, {y.name!r}", read_only=True)

    def _stage(
        self, role: str, task: str, output: str, kind: Any, check: Callable[..., object], none: Any
    ) -> list[Stage]:
        name = f"model's {role}"
        if self.fallbacks[name] >= _MAX_FALLBACKS:
            return []
        if name not in self._agents:
            self._agents[name] = Agent(
                name,
                model=self.model,
                runtime=self._sandbox,
                instructions=self._instructions,
                interface="code",
                max_steps=4,
            )
        agent = self._agents[name]
        outputs = {output: kind}
        options: dict[str, Any] = {"check": check, "attempts": 2, "fallback": lambda: none}
        return [Stage(agent, task, outputs=outputs, name=name, **options)]

    def count_fallbacks(self, made: PipelineOutputs) -> None:
        self.fallbacks.update(map(_role, made.fell_back))

    def ideas(self, number: int, news: str) -> list[Stage]:
        kind = "classifier" if self._study.classes else "regressor"
        head = f"Round {number}. {news}\n\n"
        self._sound = {}
        first = self._stage("data agent", _DATA, "noise", list[str], self._check_noise, [])
        return [
            *(first if number == 1 else []),
            *self._stage(
                "feature agent",
                head + _FEATURES,
                "formulas",
                dict[str, str],
                self._check_features,
                self._sound,
            ),
            *self._stage(
                "trainer",
                head + _TRAINER.format(kind=kind),
                "estimator",
                BaseEstimator,
                self._check_estimator,
                default_boosting(bool(self._study.classes)),
            ),
        ]

    def review(self, number: int, news: str, predicted: Any) -> list[Stage]:
        self._sandbox.inject("predicted", pd.Series(predicted[: len(self._rows)]), read_only=True)
        task, none = f"Round {number}. {news}\n\n{_CRITIC}", Finding("None.", "combine")
        return self._stage("critic", task, "finding", Finding, self._check_finding, none)

    def _check_noise(self, noise: list[str]) -> bool | str:
        if unknown := [name for name in noise if name not in self._rows]:
            return f"df has no column {unknown[0]!r:.60}."
        return len(set(noise)) < self._rows.shape[1] or "that would leave no column."

    def _check_finding(self, finding: Finding) -> bool | str:
        if finding.advice == ("log_target" if self._study.classes else "balance"):
            return f"{finding.advice} is not for this kind of target."
        if unknown := [name for name in finding.columns if name not in self._rows]:
            return f"df has no column {unknown[0]!r:.60}."
        return 0 < len(finding.text) <= 500 or "the text must have 1 to 500 characters."

    def _check_features(self, formulas: dict[str, str]) -> bool | str:
        if len(formulas) > MAX_FEATURES:
            return f"give at most {MAX_FEATURES} features."
        faults = {}
        for name, formula in formulas.items():
            if name in self._rows or not 0 < len(name) <= 60:
                faults[name] = f"{name!r:.70} must be a new name of at most 60 characters."
                continue
            try:
                compute(formula, self._rows)
            except ValueError as error:
                faults[name] = f"{name}: {error}"
        self._sound.update({name: formulas[name] for name in formulas if name not in faults})
        return "\n".join(faults.values()) or True

    def _check_estimator(self, estimator: BaseEstimator) -> bool | str:
        if not (is_classifier if self._study.classes else is_regressor)(estimator):
            return f"it must be a {'classifier' if self._study.classes else 'regressor'}."
        for name, value in {"": estimator, **estimator.get_params()}.items():
            if isinstance(value, FrozenEstimator) or (name.endswith("memory") and value):
                return "it must learn anew in each fold, with no FrozenEstimator and no cache."
        self._fit_session.inject("recipe", Recipe("", "", estimator))
        result = self._fit_session.execute("fit(recipe, df, study, len(df)).predict(df)")
        return result.ok or f"it cannot be fitted: {result.error}"
