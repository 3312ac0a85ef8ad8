"""Formats tasks, an evaluation's result and the notes learnt from it, as text or for JSON."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from townsim.agents.models.base import Usage, money_spent
from townsim.agents.models.budget import Budget
from townsim.agents.notes import Note
from townsim.cli.display.text import fit, one_line, to_json
from townsim.cli.models import CountedModel, costing
from townsim.orchestrator.evaluation import Evaluation, Task
from townsim.orchestrator.evaluation.episode import Episode
from townsim.orchestrator.evaluation.results import grouped
from townsim.orchestrator.evaluation.task import turns_of
from townsim.util import aligned, count

PUBLISHED = (
    "Published savings, of language models on other tasks: CaveAgent 28% (multi-turn) and 59%\n"
    "(data-heavy) against JSON calls; I-PTC 7 to 54% of raw tokens against stateless code."
)
MAX_FAILURES = 8
MAX_TAGS = 12
_OTHERS = ("tools", "stateless")


def print_tasks(tasks: list[Task], *, as_json: bool) -> None:
    listed = [
        {"name": task.name, "tags": list(task.tags), "turns": [t.text for t in turns_of(task)]}
        for task in tasks
    ]
    if as_json:
        print(to_json({"tasks": listed}))
        return
    for task in tasks:
        print(one_line(task.name + (f" ({', '.join(task.tags)})" if task.tags else "")))
        for turn in turns_of(task):
            print(f"  > {one_line(turn.text)}")


def result_record(
    evaluation: Evaluation, learnt: list[Note], stopped: str, usage: Usage
) -> dict[str, Any]:
    return {
        "status": "stopped" if stopped else "finished",
        "summary": evaluation.summary(),
        "savings": savings(evaluation),
        "episodes": [episode.record() for episode in evaluation.episodes],
        "notes": msgspec.to_builtins(learnt),
        "model_calls": usage.calls,
        "tokens": usage.tokens,
        "cost": money_spent(usage),
    }


def result_text(
    evaluation: Evaluation,
    learnt: list[Note] | None,
    models: dict[str, CountedModel],
    usage: Usage,
    *,
    budget: Budget,
    is_built_in: bool,
    out: Path | None,
) -> str:
    """The result for a person. `learnt` is None unless `--learn` was given."""
    parts = [str(evaluation), "\n".join(failure_lines(evaluation))]
    if saved := savings(evaluation):
        parts.append(savings_table(saved) + (f"\n{PUBLISHED}" if is_built_in else ""))
    if learnt is not None:
        parts.append("\n".join(note_lines(learnt)) or "No new note was written.")
    ending = []
    if models:
        price = costing(budget.cost_of(usage))
        ending.append(f"{count(usage.calls, 'model call')} and {usage.tokens:,} tokens{price}.")
    else:
        ending.append("For a model's own score, add: --model NAME --base-url URL")
    if cut := sum(model.cut_off for model in models.values()):
        ending.append(f"Replies that were cut off at --reply-tokens: {cut:,}.")
    if out is not None and evaluation.episodes:
        ending.append(f"The trajectories are in {out}.")
    return "\n\n".join(filter(None, [*parts, "\n".join(ending)]))


def note_lines(notes: Iterable[Note]) -> list[str]:
    lines = []
    for note in notes:
        reason = f": {note.reason}" if note.reason else ""
        lines.append(one_line(f"{note.method}@{note.version} {note.status}{reason}"))
        lines.append(f"  {one_line(note.text)}")
    return lines


def _per_solved(episodes: list[Episode]) -> float | None:
    solved = sum(episode.passed for episode in episodes)
    return sum(episode.usage.tokens for episode in episodes) / solved if solved else None


def _saving(episodes: list[Episode], other: str) -> float | None:
    """In tokens per solved task, over the tries that both interfaces made."""
    both = [e for e in episodes if e.interface in ("code", other)]
    pairs = [pair for pair in grouped(both, lambda e: (e.task, e.repeat)).values() if pair[1:]]
    code, theirs = (
        _per_solved([e for pair in pairs for e in pair if e.interface == interface])
        for interface in ("code", other)
    )
    return 1 - code / theirs if code and theirs else None


def savings(evaluation: Evaluation) -> list[dict[str, Any]]:
    """For each model: over all tasks, where `tag` is None, and each tag that only some have."""
    found = []
    for model, episodes in grouped(evaluation.episodes, lambda episode: episode.model).items():
        places = {tag: at for episode in episodes for at, tag in enumerate(episode.tags)}
        for tag in (None, *sorted(places, key=places.__getitem__)):
            chosen = [e for e in episodes if tag is None or tag in e.tags]
            shares = {f"against_{other}": _saving(chosen, other) for other in _OTHERS}
            is_news = tag is None or len(chosen) < len(episodes)
            if is_news and any(share is not None for share in shares.values()):
                found.append({"model": model, "tag": tag, **shares})
    return found


def savings_table(found: list[dict[str, Any]]) -> str:
    table = [["model", "tasks", *(f"against {other}" for other in _OTHERS)]]
    for model in dict.fromkeys(row["model"] for row in found):
        for row in [row for row in found if row["model"] == model][: 1 + MAX_TAGS]:
            shares = (row[f"against_{other}"] for other in _OTHERS)
            cells = ("-" if share is None else f"{share:z.0%}" for share in shares)
            table.append([one_line(model), one_line(row["tag"] or "all"), *cells])
    return f"Tokens per solved task that `code` saves:\n{aligned(table, 2)}"


def failure_lines(evaluation: Evaluation) -> list[str]:
    failed: Counter[str] = Counter()
    for episode in (episode for episode in evaluation.episodes if not episode.passed):
        verdict = next(verdict for verdict in episode.verdicts if verdict.score < 1)
        ended = ", ".join(answer.stop_reason for answer in episode.answers)
        why = f'not "{verdict.name}"' + (f" ({verdict.problem})" if verdict.problem else "")
        failed[f"{episode.task}, {episode.model}, {episode.interface}: {why}; {ended}"] += 1
    shown = list(failed.items())[:MAX_FAILURES]
    lines = [f"  {fit(line, 200)}" + (f" ({n:,} times)" if n > 1 else "") for line, n in shown]
    if more := failed.total() - sum(n for _, n in shown):
        lines.append(f"  and {more:,} more, which --json and --out have")
    return ["Failed:", *lines] if lines else []
