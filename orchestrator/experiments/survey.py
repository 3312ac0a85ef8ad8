"""`survey`: puts a questionnaire to the characters of a run or an experiment, wave by wave."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from townsim.agents.memory import Memory
from townsim.agents.models.base import Usage, total
from townsim.agents.models.budget import Budget, BudgetTracker, checked_budget
from townsim.agents.models.recording import CallRecorder
from townsim.agents.models.spec import identity_of
from townsim.errors import BudgetSpent, ModelUnavailable, UsageError
from townsim.kernel.guard.policy import Guard
from townsim.orchestrator.experiments.questionnaire import LAST, Questionnaire, questionnaire
from townsim.orchestrator.simulation.config import ModelAssignment, ModelChoice
from townsim.orchestrator.simulation.interview import as_it_was, recorded_simulation
from townsim.orchestrator.simulation.questions import (
    Outcome,
    Question,
    played_by_models,
    put_questions,
)
from townsim.orchestrator.simulation.simulation import SimulationOptions, controls_of
from townsim.orchestrator.simulation.ticks.participants import Participants
from townsim.runs.answers import AnswerFile, Response, SurveyAnswer, Wave
from townsim.runs.experiment import ExperimentResults, is_experiment
from townsim.runs.run import Run
from townsim.runtime.options import BackendName, RuntimeOptions
from townsim.util import PathLike, did_you_mean

log = logging.getLogger("townsim.experiments")


def survey(
    source: PathLike | ExperimentResults,
    items: Mapping[str, Any] | PathLike,
    *,
    ticks: int | Sequence[int] | None = None,
    agent: str | type | Sequence[str | type] | None = None,
    model: ModelChoice = None,
    budget: Budget | None = None,
    overwrite: bool = False,
    memory: Memory | None = None,
    backend: BackendName = "process",
    address: str | None = None,
    packages: Iterable[str] = (),
    workspace: PathLike | None = None,
    guard: Guard | None = None,
) -> list[SurveyAnswer]:
    """Ask typed items of every character that a model plays, in a run or in each finished trial.

    `items` maps a name to a question, or to a question and its answer's type; or it is a TOML
    file. There is a wave at the end of each of `ticks`, by default the last. Answers are kept
    beside the run file as they arrive, and a second call asks only for those that are missing.
    This runs the code in the files, and does not change them.
    """
    given = {"items": items} if isinstance(items, Mapping) else items
    asked = questionnaire(given, Path(), ticks=ticks, agent=agent)
    runtime = RuntimeOptions(
        backend=backend, address=address, packages=packages, workspace=workspace, guard=guard
    )
    options = SimulationOptions(runtime=runtime, memory=memory)
    subjects = [Subject(run, name, model, options) for name, run in runs_in(source)]
    return Survey(asked, subjects, budget or Budget(), overwrite=overwrite).carry_out()


def runs_in(source: PathLike | ExperimentResults) -> list[tuple[str | None, Run]]:
    """A run alone, or an experiment's finished trials with their conditions."""
    if not isinstance(source, ExperimentResults):
        if not isinstance(source, str | os.PathLike) or not is_experiment(source):
            return [(None, recorded_simulation(source))]
        source = ExperimentResults(source)
    return [(trial.condition, run) for trial, run in source.finished_runs()]


class Subject(NamedTuple):
    """A run that is surveyed, with the models that replace its own and the way to reopen it."""

    run: Run
    condition: str | None
    model: ModelChoice
    options: SimulationOptions


def spent_on_surveys(runs: Iterable[Path]) -> Usage:
    return total(
        [
            Usage(
                calls=each.calls,
                prompt_tokens=each.prompt_tokens,
                completion_tokens=each.completion_tokens,
                cost=each.cost,
            )
            for run in runs
            for each in AnswerFile(run).paid
            if each.calls
        ]
    )


def has_models(settings: Mapping[str, Any]) -> bool:
    """Whether a model played any character of the run that has these settings."""
    return any(spec for who, spec in settings["models"].items() if who not in ("world", "director"))


class Survey:
    """One questionnaire as it is put to some runs, under one budget."""

    def __init__(
        self,
        asked: Questionnaire,
        subjects: list[Subject],
        budget: Budget,
        *,
        overwrite: bool = False,
    ) -> None:
        self.answers: list[SurveyAnswer] = []
        """The answers of the waves that are complete."""
        self.failures: list[str] = []
        """The errors of those answers that the next survey will ask for again."""
        self._asked, self._subjects = asked, [s for s in subjects if has_models(s.run.settings)]
        if subjects and not self._subjects:
            raise UsageError(
                "no language model played any character, and rules cannot answer a question. "
                "An interview can have a model speak for them."
            )
        paths = [subject.run.path for subject in self._subjects]
        for path in paths if overwrite else ():
            AnswerFile(path).path.unlink(missing_ok=True)
        self.tracker = BudgetTracker(checked_budget(budget), earlier=spent_on_surveys(paths))
        self._known: set[str] = set()

    def carry_out(self, on_wave: Callable[[int, int], object] | None = None) -> list[SurveyAnswer]:
        """`on_wave` is given how many waves are done, and how many there are."""
        waves = [(subject, self._ticks_of(subject)) for subject in self._subjects]
        planned, done = sum(len(ticks) for _, ticks in waves), 0
        if missed := sum(bool(set(self._asked.ticks) - {LAST, *ticks}) for _, ticks in waves):
            log.warning("%d of the trials ended before a wave, and have no answers for it.", missed)
        for subject, ticks in waves:
            file = AnswerFile(subject.run.path)
            for tick, state_hash in ticks.items():
                if on_wave is not None:
                    on_wave(done, planned)
                try:
                    self._wave(subject, file, tick, state_hash)
                except (BudgetSpent, ModelUnavailable) as error:
                    kind = BudgetSpent if isinstance(error, BudgetSpent) else ModelUnavailable
                    raise kind(
                        f"{error} The survey has finished {done:,} of {planned:,} waves. Its "
                        "answers are kept, and it goes on when it is run again."
                    ) from None
                done += 1
        for name in self._asked.agents if planned else ():
            if name not in self._known:
                hint = did_you_mean(name, sorted(self._known))
                raise UsageError(f"{name} is no character or kind in any wave.{hint}")
        return self.answers

    def _ticks_of(self, subject: Subject) -> dict[int, str]:
        """The waves that a run has reached, each with the hash of its state."""
        hashes = {row["tick"]: row["state_hash"] for row in subject.run.ticks()}
        last = max(hashes)
        ticks = sorted({last if tick == LAST else tick for tick in self._asked.ticks})
        if subject.condition is None and ticks[-1] > last:
            raise UsageError(f"{subject.run.path} ends at tick {last}, before tick {ticks[-1]}.")
        return {tick: hashes[tick] for tick in ticks if tick <= last}

    def _wave(self, subject: Subject, file: AnswerFile, tick: int, state_hash: str) -> None:
        settings = subject.run.settings
        given = ModelAssignment(subject.model).record()
        wave = _digest(settings.get("created"), settings["seed"], tick, state_hash)

        @cache
        def model_of(agent: str) -> object:
            """What is known of the model that answers, without opening the run."""
            if given["models_by_function"]:
                return "function"
            names = [agent, *file.waves[wave].respondents[agent]]
            specs = (
                next((models[name] for name in names if name in models), None)
                for models in (given["models"], settings["models"])
            )
            return next(map(identity_of, filter(None, specs)), None)

        def key(agent: str, question: Question) -> str:
            return _digest(wave, agent, model_of(agent), question.text, question.ending)

        def keep(outcome: Outcome) -> None:
            question, answer, failure = outcome
            usage, is_final = answer.usage, failure is None
            if isinstance(failure, ModelUnavailable | BudgetSpent) and not usage.calls:
                return
            value = to_jsonable_python(answer.value, fallback=str)
            response = Response(
                key=key(answer.agent, question),
                value=value,
                error=answer.error,
                text=answer.text,
                is_final=is_final,
                calls=usage.calls,
                prompt_tokens=usage.prompt_tokens,
                completion_tokens=usage.completion_tokens,
                cost=usage.cost,
            )
            file.add(response)

        with ExitStack() as stack:

            @cache
            def reopened() -> Participants:
                then = stack.enter_context(as_it_was(subject.run, tick, subject.options))
                return controls_of(then).participants

            if wave not in file.waves:
                participants = reopened()
                everyone = participants.players(retired_too=True)
                known = {name for one in everyone for name in (one.session, one.name, *one.kinds)}
                played = {x.session: [x.name, *x.kinds] for x in played_by_models(participants)}
                file.add(Wave(wave, played, sorted(known)))
            self._known.update(file.waves[wave].known)
            pairs = [
                (agent, name, question, key(agent, question))
                for agent in self._asked.respondents(file.waves[wave])
                for name, question in self._asked.items.items()
            ]
            due = {
                key: (agent, question)
                for agent, _, question, key in pairs
                if key not in file.responses or not file.responses[key].is_final
            }
            if due:
                asked, recorder = list(due.values()), CallRecorder(self.tracker, None)
                for outcome in put_questions(
                    reopened(), tick, asked, subject.model, recorder, keep
                ):
                    if isinstance(outcome.failure, ModelUnavailable | BudgetSpent):
                        raise outcome.failure
        for agent, name, _, found in pairs:
            response = file.responses[found]
            if not response.is_final:
                self.failures.append(response.error or "")
            self.answers.append(
                SurveyAnswer(
                    condition=subject.condition,
                    seed=settings["seed"],
                    tick=tick,
                    agent=agent,
                    item=name,
                    value=response.value,
                    error=response.error,
                    text=response.text,
                )
            )


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]
