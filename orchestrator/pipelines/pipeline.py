"""`Pipeline`, and the outputs that a run of it gives."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import networkx

from townsim.agents.events import Event
from townsim.agents.models.base import Usage
from townsim.agents.models.budget import Budget, BudgetTracker
from townsim.errors import StageFailed, UsageError
from townsim.orchestrator.pipelines.cache import StageAttempt, StageStore
from townsim.orchestrator.pipelines.graph import StageGraph
from townsim.orchestrator.pipelines.job import RunContext
from townsim.orchestrator.pipelines.runner import PipelineRun
from townsim.orchestrator.pipelines.stage import Stage
from townsim.runtime import tracing
from townsim.runtime.event_loop import block_on
from townsim.util import PathLike


class PipelineOutputs(dict[str, Any]):
    """The outputs of a pipeline's run: every stage's, by name, as objects of this process."""

    path: Path
    """The run file."""
    attempts: list[StageAttempt]
    fell_back: list[str]
    """The stages whose outputs are their fallback's."""
    usage: Usage
    """The model calls that this run made."""
    failed: dict[str, str]
    """Why each stage or item that failed did so. An item is named like `train[2]`."""
    skipped: dict[str, str]
    """Why each stage or item that was skipped was not done."""
    _makers: Mapping[str, list[str]] = {}
    _pass: int | None = None

    def __missing__(self, name: str) -> NoReturn:
        if name not in self._makers:
            raise KeyError(name)
        reasons = {x: f"was skipped: {why}" for x, why in self.skipped.items()}
        reasons |= {x: f"failed: {why}" for x, why in self.failed.items()}
        told = (f"{x} {reasons.get(x, 'waited for a failed stage.')}" for x in self._makers[name])
        raise KeyError(f"{name} was not made. {' '.join(told)}")


class Pipeline:
    """Stages that run as soon as their inputs exist, and are recorded in the file `out`.

    A stage whose worker, task and inputs are as they were in an earlier run with that file is not
    run again. Reusing a file runs the code in it. `budget` limits the model calls of each run.
    If `out` is the outputs of another pipeline, this one is recorded as more of that same run.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        *,
        out: PathLike | PipelineOutputs | None = None,
        budget: Budget | None = None,
        on_attempt: Callable[[StageAttempt], object] | None = None,
    ) -> None:
        if on_attempt is not None and not callable(on_attempt):
            raise UsageError(f"on_attempt must be a function, not {on_attempt!r:.60}.")
        self._stage_graph = StageGraph(stages)
        self._out = out.path if isinstance(out, PipelineOutputs) else out
        self._pass = out._pass if isinstance(out, PipelineOutputs) else None
        self._on_attempt = on_attempt
        self.budget = BudgetTracker(budget or Budget()).budget

    @property
    def graph(self) -> "networkx.DiGraph[str]":
        """A node for each stage. An edge's `names` are what is handed along it."""
        return self._stage_graph.graph.copy()

    def run(self, /, **inputs: Any) -> PipelineOutputs:
        """Run the stages. If one raises `StageFailed`, a later run reuses those that passed."""
        return block_on(self._run(inputs, threaded=False))

    async def arun(self, /, **inputs: Any) -> PipelineOutputs:
        """`run`, for async code."""
        return await self._run(inputs, threaded=True)

    async def stream(
        self, /, **inputs: Any
    ) -> AsyncIterator[Event | StageAttempt | PipelineOutputs]:
        """Run the stages, and yield what happens. The last item is the outputs.

        Before that come the agents' events, and a `StageAttempt` as each attempt begins and ends.
        """
        events: asyncio.Queue[Event | StageAttempt | None] = asyncio.Queue()
        running = asyncio.ensure_future(self._run(inputs, threaded=True, emit=events.put_nowait))
        running.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            yield running.result()
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    async def _run(
        self,
        inputs: Mapping[str, Any],
        *,
        threaded: bool,
        emit: Callable[[Event | StageAttempt], None] | None = None,
    ) -> PipelineOutputs:
        graph = self._stage_graph
        graph.check_inputs(inputs)
        tracker, store = BudgetTracker(self.budget), StageStore(self._out, self._pass)
        self._out = store.file.path
        run = PipelineRun(RunContext(graph, store, tracker, self._on_attempt, emit, threaded))
        try:
            with tracing.workflow("pipeline", store.file.path):
                await run.run(inputs)
        except StageFailed as error:
            error.outputs = _outputs_of(run)
            raise
        finally:
            store.file.close()
        return _outputs_of(run)

    def __repr__(self) -> str:
        return f"Pipeline({list(self._stage_graph.stages.values())})"


def _outputs_of(run: PipelineRun) -> PipelineOutputs:
    context, made, producers = run.context, run.artifacts, run.graph.producers
    outputs = PipelineOutputs((name, made[name].value) for name in producers if name in made)
    outputs.path, outputs.attempts = context.store.file.path, context.attempts
    outputs.fell_back, outputs.usage = context.fell_back, context.tracker.spent
    outputs.failed, outputs.skipped = run.failed, run.skipped
    outputs._makers, outputs._pass = producers, context.store.number
    return outputs
