"""Carries out the survey that a plan names once its trials have run, and estimates its calls."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from townsim.agents.models.base import Usage
from townsim.agents.models.budget import Budget
from townsim.agents.models.prices import pricing_of
from townsim.errors import TownsimError
from townsim.orchestrator.experiments.folder import Folder
from townsim.orchestrator.experiments.models import TrialModels
from townsim.orchestrator.experiments.survey import Subject, Survey, has_models
from townsim.orchestrator.simulation.forecast import Forecast
from townsim.orchestrator.simulation.simulation import SimulationOptions
from townsim.runs.answers import AnswerFile
from townsim.runs.experiment import ExperimentResults, SurveyRecord, Trial
from townsim.runtime.options import BackendName, RuntimeOptions

_SHORTEST_PROMPT, _USUAL_PROMPT, _USUAL_ANSWER = 200, 1_500, 30
"""Tokens of one question and its answer, for an estimate."""

log = logging.getLogger("townsim.experiments")


def ask_planned(folder: Folder, models: TrialModels, backend: BackendName) -> None:
    """Survey the finished trials. What stops that is recorded and logged, and is not raised."""
    if (asked := folder.design.survey) is None:
        return
    specs = {each.condition.name: each.spec for each in folder.design.variants}
    results, subjects = ExperimentResults(folder.path), []
    survey, problem = Survey(asked, [], Budget()), ""
    try:
        is_played = any(not spec.is_rule_based for spec in specs.values())
        for trial, run in results.finished_runs() if is_played else ():
            if has_models(run.settings):
                spec = specs[trial.condition]
                options = SimulationOptions(
                    runtime=RuntimeOptions(backend=backend, guard=spec.guard)
                )
                subjects.append(Subject(run, trial.condition, models.wrap(spec.model), options))
        survey = Survey(asked, subjects, Budget())  # the wrapped models hold the plan's budget
        survey.carry_out()
        if survey.failures:
            problem = f"{len(survey.failures):,} of its calls failed: {survey.failures[0]}"
    except TownsimError as error:
        problem = str(error)
    finally:
        models.stop()
    if problem:
        log.warning("the survey is not complete: %s", problem)
    folder.save_survey(SurveyRecord(survey.answers, problem))


def expected_of_survey(
    folder: Folder, trials: dict[tuple[str, int], Trial], *, overwrite: bool
) -> Iterator[Forecast]:
    """The calls that are still to come. Until a wave is opened, everyone is taken to be asked."""
    if (asked := folder.design.survey) is None:
        return
    for variant in folder.design.variants:
        spec, calls = variant.spec, 0
        for seed in () if spec.is_rule_based else folder.design.manifest.seeds:
            is_kept = not overwrite and trials[variant.condition.folder, seed].status == "finished"
            file = AnswerFile(folder.run_file(variant, seed))
            sizes = [len(asked.respondents(wave)) for wave in file.waves.values() if is_kept]
            sizes += [spec.options["agents"]] * (len(set(asked.ticks)) - len(sizes))
            done = sum(each.is_final for each in file.responses.values()) if is_kept else 0
            calls += max(0, sum(sizes) * len(asked.items) - done)
        if calls:
            longest = max(_USUAL_PROMPT, spec.options.get("context", 8_000))
            low, usual, high = (
                Usage(calls=n, prompt_tokens=n * prompt, completion_tokens=n * _USUAL_ANSWER)
                for n, prompt in (
                    (calls, _SHORTEST_PROMPT),
                    (calls, _USUAL_PROMPT),
                    (2 * calls, longest),
                )
            )
            pricing = pricing_of(spec.models[0]) if spec.models else None
            yield Forecast.of(
                *(replace(x, cost=pricing(x)) if pricing else x for x in (low, usual, high))
            )
