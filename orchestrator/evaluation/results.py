"""`Evaluation`: the episodes, their statistics, and their export for training."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from townsim.agents.models.base import Usage, money_spent
from townsim.errors import UsageError
from townsim.orchestrator.evaluation.episode import Episode
from townsim.orchestrator.evaluation.jobs import REFERENCE, EvaluationPlan
from townsim.util import PathLike, aligned, money

K = TypeVar("K")
Row = dict[str, Any]

_REFERENCE_LABEL = (
    "Scripted reference solutions, with no language model: "
    "this is the cost of each interface, not a model's skill."
)


def grouped(episodes: Iterable[Episode], key: Callable[[Episode], K]) -> dict[K, list[Episode]]:
    groups: dict[K, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(key(episode), []).append(episode)
    return groups


def _row(episodes: Sequence[Episode]) -> Row:
    tries = grouped(episodes, lambda episode: episode.task).values()
    counts = [(len(each), sum(episode.passed for episode in each)) for each in tries]
    solved = sum(passed for _, passed in counts)
    usage = sum((episode.usage for episode in episodes), Usage())
    return {
        "model": episodes[0].model,
        "interface": episodes[0].interface,
        "scripted": episodes[0].scripted,
        "tasks": len(counts),
        "episodes": len(episodes),
        "pass_rate": solved / len(episodes),
        # The chance that k tries, drawn from those that were made, all passed.
        "pass_k": {
            k: fmean(math.comb(passed, k) / math.comb(made, k) for made, passed in counts)
            for k in range(1, min(made for made, _ in counts) + 1)
        },
        "reward": fmean(episode.reward for episode in episodes),
        "steps": fmean(episode.steps for episode in episodes),
        "tokens": usage.tokens / len(episodes),
        "prompt_tokens": usage.prompt_tokens / len(episodes),
        "completion_tokens": usage.completion_tokens / len(episodes),
        "tokens_per_solved": usage.tokens / solved if solved else None,
        "tokens_estimated": usage.estimated,
        "cost": money_spent(usage),
        "api_errors": sum(episode.api_errors for episode in episodes),
        "other_errors": sum(episode.other_errors for episode in episodes),
        "stepped_down": sum(episode.stepped_down for episode in episodes),
        "model_errors": sum(bool(episode.model_error) for episode in episodes),
    }


def jsonl(episode: Episode) -> str:
    return "".join(json.dumps(part) + "\n" for part in episode.trajectory())


class Evaluation:
    """What `evaluate` found. Printing it gives the table.

    `stopped` says why some episodes were not played to their end, and so are not among `episodes`.
    `usage` includes theirs.
    """

    _plan: EvaluationPlan | None = None

    def __init__(
        self, episodes: Iterable[Episode], *, stopped: str = "", usage: Usage | None = None
    ) -> None:
        self.episodes = list(episodes)
        self.stopped = stopped
        self.usage = usage or sum((episode.usage for episode in self.episodes), Usage())

    def summary(self, tag: str | None = None) -> list[Row]:
        """A record for each model and interface, over all tasks or those with a tag.

        Steps and tokens are means of an episode. `tokens_per_solved` divides all tokens, those of
        failures too, by the episodes that passed, and is None if none did. `cost` is that of all
        the episodes, and None if the price is unknown.
        """
        chosen = [episode for episode in self.episodes if tag is None or tag in episode.tags]
        if tag is not None and not chosen:
            raise UsageError(f"no episode has the tag {tag!r}.")
        return [_row(each) for each in grouped(chosen, lambda e: (e.model, e.interface)).values()]

    def export(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the trajectories as JSON lines of chat messages, each with its reward."""
        try:
            with Path(path).expanduser().open("w" if overwrite else "x", encoding="utf-8") as file:
                file.writelines(map(jsonl, self.episodes))
        except FileExistsError:
            raise UsageError(f"{path} exists. Give overwrite=True to replace it.") from None
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}.") from None

    def __str__(self) -> str:
        rows = self.summary()
        if not rows:
            return f"No episode was played to its end: {self.stopped}".removesuffix(": ")
        k = min(max(row["pass_k"]) for row in rows)
        head = ["model", "interface", "tasks", "pass", f"pass^{k}", "reward", "steps", "tokens"]
        table = [[*head, "per solved", "API errors", "other errors"]]
        for row in rows:
            per_solved = row["tokens_per_solved"]
            table.append(
                [
                    *(row["model"], row["interface"], f"{row['tasks']:,}"),
                    *(f"{row['pass_rate']:.0%}", f"{row['pass_k'][k]:.0%}", f"{row['reward']:.2f}"),
                    *(f"{row['steps']:.1f}", f"{row['tokens']:,.0f}"),
                    "none solved" if per_solved is None else f"{per_solved:,.0f}",
                    *(f"{row['api_errors']:,}", f"{row['other_errors']:,}"),
                ]
            )
        if not all(row["scripted"] and row["cost"] is None for row in rows):
            costs = ["cost", *(money(row["cost"]) for row in rows)]
            table = [[*cells, cost] for cells, cost in zip(table, costs, strict=True)]
        if k == 1:
            table = [[*cells[:4], *cells[5:]] for cells in table]
        scripted = list(dict.fromkeys(row["model"] for row in rows if row["scripted"]))
        label = scripted and f"Scripted, with no language model: {', '.join(scripted)}."
        lines = [_REFERENCE_LABEL if scripted == [REFERENCE] else label, aligned(table, 2)]
        lines.append("Steps and tokens are means of an episode; errors are totals.")
        if any(row["tokens_estimated"] for row in rows):
            lines.append("Tokens that no server counted are estimated, at 4 bytes each.")
        if refused := [episode.model_error for episode in self.episodes if episode.model_error]:
            lines.append(f"The model gave no reply in {len(refused):,} of them: {refused[0]}")
        lines += [
            f"{row['model']} stepped down from code to choice in {row['stepped_down']:,} of "
            f"{row['episodes']:,} episodes, so its row mixes two interfaces."
            for row in rows
            if row["stepped_down"]
        ]
        # A misspelt parameter would otherwise pass for a model that cannot do the task.
        raised = [
            f'"{verdict.name}" of {episode.task}: {verdict.problem}'
            for episode in self.episodes
            for verdict in episode.verdicts
            if verdict.problem and not episode.model_error
        ]
        if raised:
            lines.append(f"Checks that raised, and so failed: {len(raised):,}, such as {raised[0]}")
        if self.stopped:
            lines.append(f"Stopped early, so some episodes are missing: {self.stopped}")
        return "\n".join(line for line in lines if line)

    def __repr__(self) -> str:
        passed = sum(episode.passed for episode in self.episodes)
        return f"<Evaluation: {passed} of {len(self.episodes)} episodes passed>"
