"""`townsim eval`: scores models on a suite of tasks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TextIO

import typer

from townsim.cli import options as o
from townsim.cli import process
from townsim.errors import TownsimError, UsageError
from townsim.util import count

if TYPE_CHECKING:
    from townsim.agents.notes import Note
    from townsim.cli.models import CostControl, CountedModel, ModelFlags
    from townsim.orchestrator.evaluation import Evaluation, Task
    from townsim.orchestrator.evaluation.episode import Episode
    from townsim.orchestrator.evaluation.jobs import Job
    from townsim.runtime.options import BackendName


app = typer.Typer()
# A reply may hold a hundred tool calls, so the short replies of a simulation would be unfair.
ReplyTokens = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=1, help=f"Most tokens in one reply. [default: {o.REASONING_REPLY_TOKENS}]"
    ),
]


@app.command("eval")
def score(
    suite: Annotated[
        str | None,
        typer.Argument(metavar="SUITE", help="FILE.py or FILE.py:name. [default: our own]"),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A model to score. Repeatable. [default: the reference solutions]"
        ),
    ] = None,
    models_file: o.ModelsFile = None,
    base_url: o.BaseUrl = None,
    interface: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="How models act. Repeatable. [default: tools, stateless, code]"
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Tasks with this tag or name; * is any. Repeatable."),
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="K", min=1, help="Tries at each task.")] = 1,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The seed of the tasks. [default: 0]")
    ] = None,
    just_list: Annotated[bool, typer.Option("--list", help="Show the tasks; play none.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.jsonl", help="Write the trajectories here.")
    ] = None,
    overwrite: o.Overwrite = False,
    notes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show these notes beside the methods.")
    ] = None,
    learn: Annotated[
        bool, typer.Option("--learn", help="Then write notes, and keep those that do no harm.")
    ] = False,
    parallel: Annotated[int, typer.Option(metavar="N", min=1, help="Episodes at once.")] = 8,
    max_steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Most steps in one turn. [default: the task's own]"),
    ] = None,
    context: o.Context = 128_000,
    temperature: o.Temperature = None,
    reply_tokens: ReplyTokens = None,
    max_calls: o.MaxCalls = None,
    max_tokens: o.MaxTokens = None,
    max_cost: o.MaxCost = None,
    input_price: o.InputPrice = None,
    output_price: o.OutputPrice = None,
    yes: o.Yes = False,
    backend: Annotated[
        Literal["ray", "process", "inline"] | None,
        typer.Option(
            help="Where the world lives. [default: process, or inline for our reference solutions]"
        ),
    ] = None,
    address: o.Address = None,
    as_json: o.Json = False,
) -> int:
    """Score models on tasks. Each is checked on the state that it leaves."""
    from townsim.cli.display.evaluation import print_tasks
    from townsim.cli.models import CostControl, ModelFlags
    from townsim.cli.suites import find_tasks

    if just_list:
        print_tasks(find_tasks(suite, seed, only or []), as_json=as_json)
        return 0
    return EvalFlags(
        suite=suite,
        seed=seed,
        only=only or [],
        models=ModelFlags(model or [], base_url, temperature, reply_tokens, models_file),
        interfaces=interface or [],
        repeats=repeats,
        out=out,
        overwrite=overwrite,
        notes=notes,
        learn=learn,
        parallel=parallel,
        max_steps=max_steps,
        context=context,
        cost_control=CostControl.of(
            max_calls, max_tokens, max_cost, input_price, output_price, agreed=yes
        ),
        backend=backend,
        address=address,
    ).play(as_json=as_json)


@dataclass(frozen=True, kw_only=True)
class EvalFlags:
    """The parsed flags of `townsim eval`, which run its evaluation."""

    suite: str | None
    seed: int | None
    only: list[str]
    models: "ModelFlags"
    interfaces: list[Any]
    repeats: int
    out: Path | None
    overwrite: bool
    notes: Path | None
    learn: bool
    parallel: int
    max_steps: int | None
    context: int
    cost_control: "CostControl"
    backend: "BackendName | None"
    address: str | None

    def play(self, *, as_json: bool) -> int:
        from townsim.agents.models.base import Usage
        from townsim.agents.notes import Notes, shown_notes
        from townsim.cli.display.evaluation import result_record, result_text
        from townsim.cli.display.text import printable, to_json
        from townsim.cli.suites import find_tasks
        from townsim.orchestrator.evaluation.runner import INTERFACES, jobs_of

        screen = process.reserve_stdout()  # a setup or a check may print
        models = self._models()
        if self.learn and not (models and self.notes):
            raise UsageError("--learn needs --notes FILE to write to, and --model NAME.")
        advice = shown_notes(Notes(self.notes) if self.learn and self.notes else self.notes)
        tasks = find_tasks(self.suite, self.seed, self.only)
        jobs = jobs_of(tasks, models or None, self.interfaces or INTERFACES, self.repeats)
        with self._trajectories() as file:
            if models and not self._agreed(jobs):
                return process.STOPPED
            evaluation = self._evaluate(tasks, models, advice, file, len(jobs))
        for model in models.values():
            if model.last_error and not model.usage.calls:
                raise UsageError(f"no call has succeeded: {model.last_error}")
        learnt, stopped = self._learn(evaluation, models)
        usage = sum((model.usage for model in models.values()), Usage())
        if as_json:
            print(to_json(result_record(evaluation, learnt, stopped, usage)), file=screen)
        else:
            text = result_text(
                evaluation,
                learnt if self.learn else None,
                models,
                usage,
                budget=self.cost_control.budget,
                is_built_in=not self.suite,
                out=self.out,
            )
            print(printable(text), file=screen)
        screen.flush()
        if stopped:
            process.complain(f"stopped: {stopped}")
        is_broken = not models and not all(episode.passed for episode in evaluation.episodes)
        return process.STOPPED if stopped or is_broken else 0

    def _models(self) -> "dict[str, CountedModel]":
        from townsim.agents.models.named import chosen_file
        from townsim.cli.models import Models

        if not self.models.models:
            Models(self.models)  # it refuses a server with no model
        file, models = chosen_file(self.models.file), {}
        is_mixed = not all(name in file for name in self.models.models)
        for name in dict.fromkeys(self.models.models):
            flags = replace(self.models, models=[f"={name}"])
            if name in file and is_mixed:  # --base-url is for the others
                flags = replace(flags, base_url=None)
            if flags.reply_tokens is None and not file.has_cap(name):
                flags = replace(flags, reply_tokens=o.REASONING_REPLY_TOKENS)
            models[name] = Models(flags).all[0]
        return models

    def _agreed(self, jobs: "list[Job]") -> bool:
        from townsim.agents.models.base import Usage
        from townsim.cli.models import agrees
        from townsim.orchestrator.evaluation.task import turns_of

        calls = 2 * sum(len(turns_of(job.task)) for job in jobs)
        forecast = f"That is {count(len(jobs), 'episode')}: {calls:,} model calls or more."
        return not self.cost_control.must_ask(Usage(calls=calls)) or agrees(forecast)

    @contextmanager
    def _trajectories(self) -> Iterator[TextIO | None]:
        """Opened first, so that a bad path costs nothing, and emptied by the first episode."""
        if self.out is None:
            yield None
            return
        path = self.out.expanduser()
        is_new = not path.exists()
        if not (is_new or self.overwrite):
            raise UsageError(f"{self.out} exists. Give --overwrite to replace it.")
        try:
            file = path.open("a", encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {self.out}: {error.strerror}.") from None
        try:
            with file:
                yield file
        finally:
            if is_new and not path.stat().st_size:
                path.unlink()

    def _evaluate(
        self,
        tasks: "list[Task]",
        models: "dict[str, CountedModel]",
        advice: dict[str, str],
        file: TextIO | None,
        total: int,
    ) -> "Evaluation":
        from townsim.orchestrator.evaluation import Evaluation, evaluate
        from townsim.orchestrator.evaluation.results import jsonl
        from townsim.orchestrator.evaluation.runner import INTERFACES

        ended: list[Episode] = []
        # Our own solutions need no confinement, and would mostly wait for kernels to start.
        is_ours = self.suite is None and not models
        backend = self.backend or ("ray" if self.address else "inline" if is_ours else "process")
        with process.progress() as show:

            def note(episode: "Episode") -> None:
                if file is not None:
                    if not ended and self.out is not None and self.out.expanduser().is_file():
                        file.truncate(0)
                    file.write(jsonl(episode))
                    file.flush()
                ended.append(episode)
                show(
                    f"{len(ended):,} of {total:,} episodes, {sum(e.passed for e in ended):,} passed"
                )

            try:
                return evaluate(
                    tasks,
                    models or None,
                    interfaces=self.interfaces or INTERFACES,
                    repeats=self.repeats,
                    parallel=self.parallel,
                    notes=advice,
                    context=self.context,
                    max_steps=self.max_steps,
                    budget=self.cost_control.budget,
                    backend=backend,
                    address=self.address,
                    on_episode=note,
                )
            except KeyboardInterrupt:
                return Evaluation(ended, stopped="interrupted.")

    def _learn(
        self, evaluation: "Evaluation", models: "dict[str, CountedModel]"
    ) -> "tuple[list[Note], str]":
        """The versions that are new or changed, and why the command stopped early, if it did."""
        from townsim.agents.notes import Notes
        from townsim.orchestrator.evaluation import learn_notes

        if not (self.learn and self.notes) or evaluation.stopped:
            return [], evaluation.stopped
        notes, stopped = Notes(self.notes), ""
        before = notes.versions()
        with process.progress() as show:
            show("Writing notes, and trying them out")
            try:
                learn_notes(evaluation, notes, next(iter(models.values())))
            except TownsimError as error:
                stopped = str(error)
            except KeyboardInterrupt:
                stopped = "interrupted."
        return [note for note in notes.versions() if note not in before], stopped
