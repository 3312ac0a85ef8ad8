"""`evaluate`: plays every task with every model and interface, each time in a new runtime."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from townsim.agents.interfaces import Interface
from townsim.agents.models.base import Model, check_model, name_of
from townsim.agents.models.budget import Budget, BudgetTracker
from townsim.agents.models.recording import CallRecorder
from townsim.agents.notes import NotesChoice, shown_notes
from townsim.errors import BudgetSpent, UsageError
from townsim.orchestrator.evaluation.environment import CONTEXT, Environment
from townsim.orchestrator.evaluation.episode import Episode
from townsim.orchestrator.evaluation.jobs import REFERENCE, EvaluationPlan, Job
from townsim.orchestrator.evaluation.results import Evaluation
from townsim.orchestrator.evaluation.task import Task, solver_of
from townsim.runtime.event_loop import block_on
from townsim.runtime.options import BackendName
from townsim.util import check_count

INTERFACES: tuple[Interface, ...] = ("tools", "stateless", "code")
Models = Model | Iterable[Model] | Mapping[str, Model] | None


def checked_tasks(tasks: object) -> list[Task]:
    found: list[Any] = [tasks]
    if isinstance(tasks, Iterable) and not isinstance(tasks, str):
        found = list(tasks)
    names: set[str] = set()
    for task in found:
        if not isinstance(task, Task):
            raise UsageError(f"a suite is a list of Tasks, and {task!r:.60} is not one.")
        if task.name in names:
            raise UsageError(f"two tasks are named {task.name}.")
        names.add(task.name)
    if not found:
        raise UsageError("there are no tasks to play.")
    return found


def _labelled(models: Models) -> dict[str, Model | None]:
    if models is None:
        return {REFERENCE: None}
    if isinstance(models, Mapping):
        pairs = [(str(label), model) for label, model in models.items()]
    else:
        many = isinstance(models, Iterable) and not isinstance(models, str)
        given: Any = models if many else [models]
        pairs = [(name_of(model), model) for model in given]
    for _, model in pairs:
        check_model(model)
    if not pairs:
        raise UsageError("give at least one model, or None for the reference solutions.")
    if len(dict(pairs)) < len(pairs):
        raise UsageError("two models have the same name. Give them as a dict of labels.")
    return dict(pairs)


def jobs_of(
    tasks: list[Task], models: Models, interfaces: Iterable[Interface], repeats: int
) -> list[Job]:
    """The jobs, ordered so that an evaluation that stops early gave all models the same tasks."""
    labelled = _labelled(models)
    return [
        Job(task, label, model, interface, repeat)
        for repeat in range(1, repeats + 1)
        for task in tasks
        for label, model in labelled.items()
        for interface in dict.fromkeys(interfaces)
        if model is not None or solver_of(task, interface) is not None
    ]


def evaluate(
    tasks: Task | Iterable[Task],
    models: Models = None,
    *,
    interfaces: Interface | Iterable[Interface] = INTERFACES,
    repeats: int = 1,
    parallel: int = 8,
    notes: NotesChoice = None,
    context: int = CONTEXT,
    max_steps: int | None = None,
    budget: Budget | None = None,
    backend: BackendName = "process",
    address: str | None = None,
    on_episode: Callable[[Episode], object] | None = None,
) -> Evaluation:
    """Play each task with each model through each interface, `repeats` times, and check it.

    With no model, the tasks' reference solutions are played. `on_episode` is given each episode as
    it ends. If the budget runs out or a model becomes unavailable, the episodes that had ended are
    returned, and `stopped` says why.
    """
    suite = checked_tasks(tasks)
    chosen_interfaces: list[Any] = (
        [interfaces] if isinstance(interfaces, str) else [*(interfaces or ())]
    )
    if not chosen_interfaces:
        raise UsageError("give at least one interface.")
    check_count("repeats", repeats)
    check_count("parallel", parallel)
    options: dict[str, Any] = {"context": context, "max_steps": max_steps}
    options |= {"backend": backend, "address": address}
    for interface in chosen_interfaces:
        Environment(suite[0], interface=interface, **options)
    jobs = jobs_of(suite, models, chosen_interfaces, repeats)
    if not jobs:
        raise UsageError(
            f"no task has a reference solution for {', '.join(chosen_interfaces)}. Give a model."
        )
    recorder = CallRecorder(BudgetTracker(budget or Budget()), None)
    recorder.tracker.check_prices(job.model for job in jobs)
    plan = EvaluationPlan(jobs, shown_notes(notes), options, parallel, recorder)
    episodes, problem = block_on(plan.play(on_episode))
    if problem is not None and not episodes and not isinstance(problem, BudgetSpent):
        raise problem
    evaluation = Evaluation(episodes, stopped=str(problem or ""), usage=recorder.tracker.spent)
    evaluation._plan = plan
    return evaluation
