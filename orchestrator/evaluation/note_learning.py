"""`learn_notes`: has a model turn each method's errors into advice, and tries that advice out."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from townsim.agents.models.base import Message, Model, Request, check_model, name_of
from townsim.agents.models.budget import Budget, BudgetTracker
from townsim.agents.models.recording import CallRecorder
from townsim.agents.notes import MAX_NOTE, Note, Notes, Source, is_method, tidied
from townsim.agents.parsing import fenced, prose_of
from townsim.agents.prompts import paragraphs
from townsim.errors import UsageError
from townsim.orchestrator.evaluation.episode import Episode
from townsim.orchestrator.evaluation.jobs import EvaluationPlan
from townsim.orchestrator.evaluation.results import Evaluation, grouped
from townsim.runs.failures import failed_cells
from townsim.runs.run import Run
from townsim.runtime.event_loop import block_on
from townsim.util import PathLike

MAX_SOURCES = 5
MAX_CELL = 1_200
_WRITER = (
    "Agents that use an API met the errors below. Write a note that later agents will see beside "
    "the method, so that they avoid such errors or recover from them well. Give one or two plain "
    "sentences and nothing else. Keep to what holds for every task: no particular names or values."
)

_Group = tuple[str, str, str]
Errors = Iterator[tuple[str, Source]]


def _excerpt(cell: str) -> str:
    half = MAX_CELL // 2
    return cell if len(cell) <= MAX_CELL else f"{cell[:half]}\n…\n{cell[-half:]}"


def _errors_in_run(run: Run) -> Errors:
    for tick, author, number, cell, failure in failed_cells(run.path):
        where = f"{run.path.name}, tick {tick}, cell {number} by {author}"
        yield failure.method, Source(where, _excerpt(cell), failure.message)


def _errors_in(episodes: Iterable[Episode]) -> Errors:
    for episode in episodes:
        where = f"task {episode.task}, {episode.model} through {episode.interface}"
        for failed in episode.failed_cells:
            yield failed.method, Source(where, _excerpt(failed.cell), failed.error)


def _by_method(errors: Errors) -> dict[str, list[Source]]:
    """The errors of each method, starting with the method that has the most."""
    found: dict[str, list[Source]] = {}
    for method, source in errors:
        if is_method(method):
            found.setdefault(method, []).append(source)
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


def _samples(sources: Sequence[Source]) -> list[Source]:
    """One of each of the commonest errors. Those that differ only in their numbers are alike."""

    def gist(source: Source) -> str:
        return "".join(c for c in source.error.rpartition("\n")[2] if not c.isdigit())

    first = {gist(source): source for source in reversed(sources)}
    return [first[kind] for kind, _ in Counter(map(gist, sources)).most_common(MAX_SOURCES)]


def _request(method: str, count: int, samples: list[Source], earlier: list[Note]) -> Request:
    parts = [f"The method {method} raised errors in {count} of their cells, such as these."]
    parts += [f"Cell:\n{fenced(s.cell, 'python')}\nError:\n{fenced(s.error)}" for s in samples]
    for note in earlier:
        if note.status == "shown":
            parts.append(f"Your note will replace this one, so keep what is right: {note.text}")
    turned_down = [note for note in earlier if note.status in ("rejected", "rolled back")]
    parts += [f"This one was turned down: {note.text}" for note in turned_down[-3:]]
    messages = (Message("system", _WRITER), Message("user", paragraphs(*parts)))
    return Request(messages=messages, purpose="note")


def _shortened(text: str) -> str:
    """To whole sentences, if the model went on for too long."""
    text = tidied(text)
    if len(text) <= MAX_NOTE:
        return text
    sentences, stop, _ = text[:MAX_NOTE].rpartition(". ")
    return f"{sentences}." if stop else text[: MAX_NOTE - 1] + "…"


def _group(episode: Episode) -> _Group:
    return episode.task, episode.model, episode.interface


def _outcome(episodes: Sequence[Episode]) -> tuple[float, int]:
    return fmean(e.reward for e in episodes), sum(e.passed for e in episodes)


def _unanswered(episodes: Sequence[Episode]) -> int:
    return sum(bool(episode.model_error) for episode in episodes)


def _compare(before: list[Episode], after: list[Episode]) -> tuple[bool, str]:
    """Whether a note did no harm, and the evidence."""
    now = grouped(after, _group)
    for group, episodes in grouped(before, _group).items():
        (was, passed), (reward, passes) = _outcome(episodes), _outcome(now[group])
        if reward < was - 1e-9 or passes < passed:
            return False, (
                f"it harmed {group[0]} through {group[2]}: reward {was:.2f} to {reward:.2f}, "
                f"passes {passed} to {passes}"
            )
    was, reward = _outcome(before)[0], _outcome(after)[0]
    had, has = (sum(e.api_errors + e.other_errors for e in side) for side in (before, after))
    figures = f"reward {was:.2f} to {reward:.2f}, errors {had} to {has}, episodes {len(after)}"
    if has > had and reward <= was + 1e-9:
        return False, f"it caused more errors in a rerun: {figures}"
    return True, f"it did no harm in a rerun: {figures}"


class _Reruns:
    """The reruns that test notes, each against episodes that had the notes kept before it."""

    def __init__(self, evaluation: Evaluation, plan: EvaluationPlan, notes: Notes) -> None:
        self.plan, self.notes = plan, notes
        self.first = evaluation.episodes
        self.latest = grouped(evaluation.episodes, _group)

    def settle(self, note: Note) -> Note:
        met = (e for e in self.first if any(c.method == note.method for c in e.failed_cells))
        before = [episode for group in grouped(met, _group) for episode in self.latest[group]]
        wanted = {(*_group(episode), episode.repeat) for episode in before}
        jobs = [
            j for j in self.plan.jobs if (j.task.name, j.label, j.interface, j.repeat) in wanted
        ]
        advice = self.notes.shown | {note.method: note.text}
        after, problem = block_on(replace(self.plan, jobs=jobs, notes=advice).play())
        if problem is not None:
            raise problem  # the note stays proposed
        if _unanswered(after) > _unanswered(before):
            return note  # episodes without replies have no errors, which would look harmless
        harmless, reason = _compare(before, after)
        if not harmless:
            return self.notes.reject(note.method, note.version, reason=reason)
        self.latest |= grouped(after, _group)
        return self.notes.approve(note.method, note.version, reason=reason)


def learn_notes(
    source: Evaluation | PathLike,
    notes: Notes | PathLike,
    model: Model,
    *,
    rerun: bool = True,
    budget: Budget | None = None,
) -> list[Note]:
    """Have `model` write a note for each method that raised errors, and return the new versions.

    After an evaluation, the tasks in which the method raised are played again with the note, which
    is kept if it did no harm. After a run, or with `rerun=False`, it waits for a person's approval.
    Calls count towards the evaluation's budget, unless another is given.
    """
    check_model(model)
    notes = notes if isinstance(notes, Notes) else Notes(notes)
    recorder, reruns = CallRecorder(BudgetTracker(budget or Budget()), None), None
    if isinstance(source, Evaluation):
        errors, plan = _errors_in(source.episodes), source._plan
        if plan is not None and budget is None:
            recorder = plan.recorder
        if rerun:
            if plan is None or any(job.model is None for job in plan.jobs):
                raise UsageError("only a model's evaluation can be rerun. Give rerun=False.")
            if plan.notes != notes.shown:
                raise UsageError(
                    f"the evaluation did not have the notes that {notes.path.name} has now, so a "
                    "rerun would prove nothing. Evaluate again, with notes=."
                )
            reruns = _Reruns(source, replace(plan, recorder=recorder), notes)
    elif isinstance(source, str | os.PathLike):
        errors = _errors_in_run(Run.open(source))
    else:
        raise UsageError(f"notes are learnt from an Evaluation or a run, not {source!r:.60}.")
    made = []
    for method, sources in _by_method(errors).items():
        samples, earlier = _samples(sources), notes.versions(method)
        request = _request(method, len(sources), samples, earlier)
        text = _shortened(prose_of(block_on(recorder.ask((0, "", 0), model, request))))
        note = next((note for note in reversed(earlier) if note.text == text), None)
        if note is None and text:
            note = notes.propose(method, text, author=name_of(model), sources=samples)
        # One that has been turned down must not come back by itself.
        if note is not None and note.status == "proposed":
            made.append(reruns.settle(note) if reruns else note)
    return made
