"""One run of a pipeline: which stages are done, when, and for which items."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from townsim.agents.agent import Agent
from townsim.errors import StageFailed
from townsim.kernel.cells.tracebacks import hook_failure, sentence
from townsim.orchestrator.pipelines.cache import UNKNOWN, Status, digest_of
from townsim.orchestrator.pipelines.graph import decides_by_item, misfit, names_none, needs_of
from townsim.orchestrator.pipelines.job import Job, RunContext
from townsim.orchestrator.pipelines.previews import previews_of
from townsim.orchestrator.pipelines.workers import Artifact, AttemptResult, call_in_host, copies_of
from townsim.state.contracts import complaint_of

log = logging.getLogger("townsim.pipeline")

_MOST_NAMED = 5
"""The most failures that one error spells out."""
_NONE = Artifact(None, digest_of(None))


class _Stopped(Exception):
    """A stage cannot go on, because of a failure that has been noted and will fail the run."""


class PipelineRun:
    """One run of a pipeline's stages, each in a task that waits for its inputs."""

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.graph = context.graph
        self.artifacts: dict[str, Artifact] = {}
        self.failed: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self._errors: list[StageFailed] = []
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._choices: dict[str, asyncio.Task[bool]] = {}

    async def run(self, inputs: Mapping[str, Any]) -> None:
        """A failure stops only the stages that wait for it. What the others make is saved."""
        for name, value in inputs.items():
            self.artifacts[name] = Artifact(value, await self.context.blocking(digest_of, value))
        for name in self.graph.stages:
            self._choices[name] = asyncio.create_task(self._is_chosen(name))
            self._tasks[name] = asyncio.create_task(self._stage(name))
        try:
            await _all_of([*self._choices.values(), *self._tasks.values()])
        except _Stopped:
            texts = [str(error) for error in self._errors[:_MOST_NAMED]]
            if more := len(self._errors) - len(texts):
                texts.append(f"{more:,} more failed.")
            raise StageFailed(" ".join(texts)) from self._errors[0].__cause__
        finally:
            await self.context.close([session.close for session in self.context.sessions])

    async def _wait_for(self, names: Sequence[str]) -> None:
        """Wait until these values are made, or are known to be absent."""
        makers = {maker for name in names for maker in self.graph.producers.get(name, ())}
        if makers:
            await asyncio.wait([self._tasks[maker] for maker in makers])
        if any(self._tasks[x].cancelled() or self._tasks[x].exception() for x in makers):
            raise _Stopped

    async def _is_chosen(self, name: str) -> bool:
        """Whether a stage's `when` holds. One that reads an item is left for each item."""
        stage = self.graph.stages[name]
        if stage.when is None or decides_by_item(stage):
            return True
        await self._wait_for(stage._deciders)
        return await self._holds(Job(self.context, name, stage, {}), self.artifacts)

    async def _holds(self, job: Job, known: Mapping[str, Artifact]) -> bool:
        """Whether a job's `when` holds. If it does not, the job is recorded as skipped."""
        when, names = job.stage.when, job.stage._deciders
        if absent := [
            x for x in names if x not in known and not names_none(job.stage.inputs.get(x))
        ]:
            await self._skip(job, f"there is no {', '.join(absent)}.")
            return False
        values = await self.context.blocking(copies_of, {x: known.get(x, _NONE) for x in names})
        verdict: object
        try:
            if isinstance(when, Mapping):
                verdict = all(values[name] == value for name, value in when.items())
            else:
                verdict = when and await call_in_host(when, values, None)
        except Exception as error:
            problem = f"its `when` failed: {hook_failure(error, '').message}"
            raise await self._stop(job, problem, error) from None
        complaint = complaint_of(verdict)
        if complaint is not None and (isinstance(verdict, str) or complaint != complaint_of(False)):
            raise await self._stop(job, f"its `when` gave {verdict!r:.60}, not True or False.")
        if complaint is not None:
            shown = (
                f"{x} is {' '.join(text.split()) or 'blank':.60}"
                for x, text in previews_of(values).items()
            )
            await self._skip(job, f"it was not chosen, as {' and '.join(shown)}.")
        return complaint is None

    async def _stage(self, name: str) -> None:
        stage = self.graph.stages[name]
        whole = Job(self.context, name, stage, {})
        if not await self._choices[name]:
            return
        for output in stage.outputs:
            chosen = [x for x in self.graph.producers[output] if await self._choices[x]]
            if len(chosen) > 1:
                problem = f"{' and '.join(chosen)} were all chosen, and only one may make {output}."
                raise await self._stop(whole, problem) if name == chosen[0] else _Stopped
        await self._wait_for(needs_of(stage))
        for own, kind in stage.inputs.items():
            source = stage.each.get(own, own)
            if source not in self.artifacts and (own in stage.each or not names_none(kind)):
                return await self._skip(whole, f"there is no {source}.")
        whole.inputs = {x: self.artifacts.get(stage.each.get(x, x), _NONE) for x in stage.inputs}
        for own, artifact in whole.inputs.items():
            # Each item was checked as it was made, but a type can say more of the whole list.
            is_gathered = artifact.items is not None and own not in stage.each
            if is_gathered and (why := misfit(stage.inputs[own], artifact.value)):
                raise await self._stop(whole, f"{own} {why}.")
        if stage.each:
            return await self._fan_out(whole)
        await self._do(whole)
        self.artifacts |= whole.outputs

    async def _fan_out(self, whole: Job) -> None:
        stage = whole.stage
        lists = {x: await self.context.blocking(self._items, whole.inputs[x]) for x in stage.each}
        if len({len(items) for items in lists.values()}) > 1:
            sizes = " and ".join(
                f"{stage.each[x]} has {len(items):,}" for x, items in lists.items()
            )
            raise await self._stop(whole, f"its lists must have as many items each, but {sizes}.")
        room, jobs, work = asyncio.Semaphore(stage.concurrency), [], []

        async def do(job: Job, gaps: list[str]) -> None:
            async with room:
                if gaps:
                    await self._skip(job, f"there is no {', '.join(gaps)}.")
                elif not decides_by_item(stage) or await self._holds(
                    job, {**self.artifacts, **{x: job.inputs[x] for x in lists}}
                ):
                    await self._do(job)

        seen: Counter[tuple[str, ...]] = Counter()
        for place, row in enumerate(zip(*lists.values(), strict=True)):
            items = {name: item or _NONE for name, item in zip(lists, row, strict=True)}
            job = Job(self.context, whole.name, stage, {**whole.inputs, **items}, place)
            digests = [item.digest for item in items.values()]
            # Equal items are separate samples, each with outputs and calls of its own.
            same = ("outputs", *digests)
            alike = ("calls", *(UNKNOWN if x.startswith(UNKNOWN) else x for x in digests))
            job.repeats = (seen[same], seen[alike])
            seen.update([same, alike])
            gaps = [x for x, item in zip(lists, row, strict=True) if item is None]
            jobs.append(job)
            work.append(do(job, [x for x in gaps if not names_none(stage.inputs[x])]))
        try:
            await _all_of(work)
        finally:
            for output in stage.outputs:
                self.artifacts[output] = _gathered([job.outputs.get(output) for job in jobs])
        if not jobs:
            await self._record(whole, "passed", AttemptResult({x: [] for x in stage.outputs}))

    def _items(self, artifact: Artifact) -> Sequence[Artifact | None]:
        if artifact.items is not None:
            return artifact.items
        digests = self.context.store.item_digests(artifact.digest, artifact.value)
        return [
            Artifact(value, digest, artifact.output_session, f"{artifact.place}[{place}]")
            for place, (value, digest) in enumerate(zip(artifact.value, digests, strict=True))
        ]

    async def _do(self, job: Job) -> None:
        result = await job.run()
        if not result.problem:
            return
        by_agent = isinstance(job.stage.fallback or job.stage.worker, Agent)
        error = self._failure(job, result.problem, None if by_agent else result.error)
        if job.stage.required:
            self._errors.append(error)
            raise _Stopped
        log.warning("The run goes on, though %s", error)

    def _failure(self, job: Job, problem: str, cause: BaseException | None) -> StageFailed:
        self.failed[job.label] = problem
        after = f" after {job.count} attempts" if job.count > 1 else ""
        error = StageFailed(f"the stage {job.label} failed{after}: {sentence(problem)}")
        error.__cause__ = cause
        return error

    async def _stop(self, job: Job, problem: str, cause: Exception | None = None) -> _Stopped:
        """Note a mistake in the pipeline itself, which fails the run whatever `required` says."""
        await self._record(job, "failed", AttemptResult({}, problem))
        self._errors.append(self._failure(job, problem, cause))
        return _Stopped()

    async def _skip(self, job: Job, reason: str) -> None:
        self.skipped[job.label] = reason
        await self._record(job, "skipped", AttemptResult({}, reason))

    async def _record(self, job: Job, status: Status, result: AttemptResult) -> None:
        now = time.time()
        await job.record(job.stage.worker, status, result, now, now)


def _gathered(items: Sequence[Artifact | None]) -> Artifact:
    """The list of one output of a fan-out."""
    digests = [item and item.digest for item in items]
    is_known = not any(digest and digest.startswith(UNKNOWN) for digest in digests)
    digest = ("" if is_known else UNKNOWN) + digest_of(("items", digests))
    return Artifact([item and item.value for item in items], digest, items=tuple(items))


async def _all_of(work: Sequence[Any]) -> None:
    """Wait for all the work to end. Then raise an unexpected error before a stage's failure."""
    ends = await asyncio.gather(*work, return_exceptions=True)
    errors = [end for end in ends if isinstance(end, BaseException)]
    for error in sorted(errors, key=lambda error: isinstance(error, _Stopped)):
        raise error
