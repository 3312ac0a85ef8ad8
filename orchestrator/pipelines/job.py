"""A job: a stage, or one item of a fan-out, which is reused or attempted until it is accepted."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import GeneratorType
from typing import Any, TypeVar

from townsim.agents.agent import Agent
from townsim.agents.events import Event
from townsim.agents.models.budget import BudgetTracker
from townsim.agents.models.spec import spec_of
from townsim.agents.task import ParentContext
from townsim.errors import UsageError
from townsim.kernel.cells.tracebacks import hook_failure, sentence
from townsim.orchestrator.pipelines.cache import (
    UNKNOWN,
    StageAttempt,
    StageStore,
    Status,
    digest_of,
    fingerprint,
    is_plain,
)
from townsim.orchestrator.pipelines.calls import StageReplyCache
from townsim.orchestrator.pipelines.graph import StageGraph, misfit, needs_of
from townsim.orchestrator.pipelines.previews import previews_of
from townsim.orchestrator.pipelines.stage import (
    VERDICT,
    Stage,
    Worker,
    name_of,
    one_or_all,
    takes_feedback,
)
from townsim.orchestrator.pipelines.workers import (
    AgentWorker,
    Artifact,
    AttemptResult,
    attempt_by_function,
    call_in_host,
    copies_of,
    drop_variables,
)
from townsim.runtime import tracing
from townsim.runtime.event_loop import call_async, in_thread
from townsim.runtime.session import Session
from townsim.state.contracts import complaint_of

T = TypeVar("T")


class _CacheKey:
    """The key of a worker's saved outputs, made of all that decides them.

    Checks and types are no part of it, because they are applied again to outputs that are reused.
    """

    def __init__(self, worker: Worker, stage: Stage, inputs: Mapping[str, Artifact]) -> None:
        self._variables: dict[str, Any] = {}
        if isinstance(worker, Agent):
            config, model = worker._agent_state.config, spec_of(worker.model) or {}
            how = (model["name"], model["settings"], config.instructions, config.interface)
            code: Any = (worker.name, stage.task, how)
        else:
            code = fingerprint(worker, self._variables) or secrets.token_hex(16)
        digests = sorted((name, artifact.digest) for name, artifact in inputs.items())
        self.key = digest_of((code, digests, sorted(stage.outputs)))
        known = [(name, UNKNOWN if x.startswith(UNKNOWN) else x) for name, x in digests]
        self.resume_key = digest_of((code, known, sorted(stage.outputs)))
        """The key of an unfinished stage's calls, the same even if an input has no fingerprint."""
        self.before = self._now()
        self._logs = {name for name, value in self._variables.items() if is_plain(value)}

    def qualify(self, key: object, resume_key: object) -> None:
        """Make the keys differ from those of the same worker and inputs in another place."""
        self.key = digest_of([key, self.key])
        self.resume_key = digest_of([resume_key, self.resume_key])

    def _now(self) -> dict[str, str | None]:
        return {name: fingerprint(value) for name, value in self._variables.items()}

    def depends(self) -> dict[str, list[str | None]]:
        """What each variable may be for the outputs to hold: as it was found, or as it was left.

        Plain data that the function changes, such as a log, is left out. An estimator that it fits
        is not plain, and so counts.
        """
        return {
            name: [self.before[name], after]
            for name, after in self._now().items()
            if after == self.before[name] or name not in self._logs
        }


@dataclass
class RunContext:
    """What the jobs of one run of a pipeline share."""

    graph: StageGraph
    store: StageStore
    tracker: BudgetTracker
    on_attempt: Callable[[StageAttempt], object] | None
    emit: Callable[[Event | StageAttempt], None] | None
    threaded: bool
    """Whether the event loop is the caller's, which slow work must not hold up."""
    attempts: list[StageAttempt] = field(default_factory=list)
    fell_back: list[str] = field(default_factory=list)
    sessions: list[Session] = field(default_factory=list)
    """The sessions to close when the run ends."""
    locks: dict[Agent, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))

    async def blocking(self, function: Callable[..., T], *args: Any) -> T:
        result: T = await in_thread(partial(function, *args)) if self.threaded else function(*args)
        return result

    async def close(self, closers: Sequence[Callable[[], object]]) -> None:
        """Close sessions, even if cancelled. Another stage's cell may hold their kernel."""

        def close_all() -> None:
            for close in closers:
                close()

        if closers:
            await call_async(close_all)


class Job:
    """The attempts at a stage with one set of inputs."""

    def __init__(
        self,
        context: RunContext,
        name: str,
        stage: Stage,
        inputs: Mapping[str, Artifact],
        item: int | None = None,
        reviewed: "Job | None" = None,
    ) -> None:
        self.context = context
        self.name = name
        self.stage = stage
        self.inputs = inputs
        self.item = item
        self.label = name if item is None else f"{name}[{item}]"
        self.reviewed = reviewed
        """The job whose work this one judges."""
        self.repeats = (0, 0)
        """How many earlier items had the same inputs, for the outputs' key and the calls' key."""
        self.wanted = {VERDICT: []} if reviewed else context.graph.wanted(stage)
        self.count = 0
        """The number of attempts that have been recorded."""
        self.outputs: dict[str, Artifact] = {}
        """The accepted outputs."""
        self._span: tracing.Span = reviewed._span if reviewed else tracing.Span()
        self._review: Job | None = None
        self._copies: dict[Agent, Agent] = {}
        self._ended: list[StageReplyCache] = []
        """The records of workers that are done, which last until the job ends."""

    async def run(self) -> AttemptResult:
        """The last attempt's result. If it has no problem, the job has its `outputs`."""
        attributes = {"townsim.stage.name": self.name, "townsim.stage.item": self.item}
        with tracing.span(f"stage {self.name}", attributes) as self._span:
            try:
                result = await self._run()
            finally:
                jobs = filter(None, [self, self._review])
                await self.context.close([x._close for job in jobs for x in job._copies.values()])
            if result.problem:
                kind = "StageFailed" if result.error is None else type(result.error).__name__
                self._span.fail(kind, result.problem)
        return result

    async def _run(self) -> AttemptResult:
        stage = self.stage
        workers = [stage.worker] if stage.fallback is None else [stage.worker, stage.fallback]
        keys = [await self.context.blocking(_CacheKey, x, stage, self.inputs) for x in workers]
        if self.item is not None:
            keys[0].qualify(*self.repeats)
        if len(keys) > 1:  # a fallback's outputs hold only for the worker that it replaced
            keys[1].qualify(keys[0].key, keys[0].resume_key)
        caches = [StageReplyCache(self.context.store, key.resume_key) for key in keys]
        turns = list(zip(workers, keys, caches, strict=True))
        result = AttemptResult({})
        for worker, key, cache in list(turns):
            reused = await self._reuse(worker, key, cache)
            if reused and not reused.problem:
                return reused
            if reused and reused.error:  # new work would be no use without the reviewer
                result = reused
                del turns[0]
        for worker, key, cache in turns:
            async with self._turn_of(worker):
                # A worker that could not run at all is tried again in the next run.
                result = await self._work(worker, key, cache, keep=result.error is None)
            if not result.problem:
                break
        return result

    def _turn_of(self, worker: Worker) -> AbstractAsyncContextManager[None]:
        if isinstance(worker, Agent) and self.item is None:
            return self.context.locks[worker]
        return nullcontext()

    async def _reuse(
        self, worker: Worker, key: _CacheKey, cache: StageReplyCache
    ) -> AttemptResult | None:
        """None if no saved outputs fit. A result with a problem is one that is now rejected."""
        context, started = self.context, time.time()
        kept = await context.blocking(context.store.load_outputs, key.key, self.stage, key.before)
        if kept is None:
            return None
        made = {name: Artifact(value, kept[1][name]) for name, value in kept[0].items()}
        if await self._problem(made):
            return None
        ended = time.time()
        result = await self._reviewed(AttemptResult(kept[0]), worker, made, cache)
        if not result.problem:
            self.outputs = made
            if self._review is not None:
                cache.end()
            await self.record(worker, "reused", result, started, ended)
        return result

    async def _work(
        self, worker: Worker, key: _CacheKey, cache: StageReplyCache, *, keep: bool
    ) -> AttemptResult:
        context, stage, feedback = self.context, self.stage, ""
        if isinstance(worker, Agent):
            agent = await context.blocking(self._agent_worker, worker, cache)
        for left in reversed(range(stage.attempts if takes_feedback(worker) else 1)):
            started = time.time()
            if context.emit is not None:
                context.emit(self._attempt(worker, "running", AttemptResult({}), started, started))
            if isinstance(worker, Agent):
                result = await agent.attempt(self.inputs, feedback)
            else:
                given = await context.blocking(copies_of, self.inputs)
                result = await attempt_by_function(worker, stage, given, feedback)
            made = {} if result.problem else await context.blocking(_artifacts, result)
            result = result._replace(problem=result.problem or await self._problem(made))
            ended = time.time()
            result = await self._reviewed(result, worker, made, cache)
            feedback = result.problem
            last = result.error is not None or not left
            if not feedback:
                self.outputs = made
                # A rejection is not saved, or a stage that failed could never be judged anew.
                if keep and not (self.reviewed and result.values[VERDICT] is not True):
                    await context.blocking(self._save, key)
            if result.error is None and (last or not feedback) and not self.reviewed:
                self._ended.append(cache)
            if not feedback or (last and (stage.fallback is None or worker is not stage.worker)):
                for each in self._ended:
                    each.end()
            accepted: Status = "passed" if worker is stage.worker else "fell back"
            status = ("failed" if last else "rejected") if feedback else accepted
            await self.record(worker, status, result, started, ended)
            if last or not feedback:
                break
        return result

    def _agent_worker(self, agent: Agent, cache: StageReplyCache) -> AgentWorker:
        """In a fan-out, a copy of the agent works, so that no item waits for or sees another."""
        context = self.context
        trackers: tuple[BudgetTracker, ...] = (context.tracker,)
        if self.item is not None:
            trackers = (agent._recorder.tracker, *trackers)
            if agent not in self._copies:
                name = self.label if self.name == agent.name else f"{agent.name}/{self.label}"
                self._copies[agent] = agent._copy(name)
                stages = context.graph.stages.values()
                # What other stages gave the agent depends on which of them have run.
                given = {x for stage in stages for x in (*needs_of(stage), *stage.outputs)}
                drop_variables(self._copies[agent].session, sorted(given))
            agent = self._copies[agent]
        worker = AgentWorker(
            agent,
            self.stage,
            self.wanted,
            ParentContext(trackers, None, cache, cache.calls),
            threaded=context.threaded,
            emit=context.emit,
        )
        context.sessions.append(worker.output_session)
        return worker

    def _save(self, key: _CacheKey) -> None:
        values = {name: artifact.value for name, artifact in self.outputs.items()}
        digests = {name: artifact.digest for name, artifact in self.outputs.items()}
        self.context.store.save_outputs(key.key, self.stage, key.depends(), values, digests)

    def _type_problem(self, made: Mapping[str, Artifact]) -> str:
        for name, artifact in made.items():
            if isinstance(artifact.value, GeneratorType):
                return f"{name} is a generator, which only its first reader would get. Give a list."
            for kind in (self.stage.outputs[name], *self.wanted[name]):
                if why := misfit(kind, artifact.value):
                    return f"{name} {why}."
        return ""

    async def _problem(self, made: Mapping[str, Artifact]) -> str:
        """What the types or the check have against some outputs."""
        check, blocking = self.stage.check, self.context.blocking
        if (problem := await blocking(self._type_problem, made)) or check is None:
            return problem
        outputs = await blocking(copies_of, made)
        given = await blocking(copies_of, self.inputs) | outputs
        try:
            complaint = complaint_of(await call_in_host(check, given, one_or_all(outputs)))
        except Exception as error:
            complaint = hook_failure(error, "it raised an error").message
        if complaint is None or self.reviewed:
            return sentence(complaint) if complaint else ""
        name = name_of(check).replace("<lambda>", "")
        return sentence(f"the check {name}".strip() + f" failed: {complaint}")

    async def _reviewed(
        self,
        result: AttemptResult,
        worker: Worker,
        made: Mapping[str, Artifact],
        cache: StageReplyCache,
    ) -> AttemptResult:
        """The result, with what the reviewer has against it.

        The reviewer's replies go in the worker's `cache`, so a loop that was cut short takes the
        same course again. A fallback is what stands in for a rejected result, and is not reviewed.
        """
        stage = self.stage._review_stage
        if stage is None or result.problem or worker is not self.stage.worker:
            return result
        if self._review is None:
            self._review = Job(self.context, f"{self.name}:review", stage, {}, self.item, self)
        review, reviewer = self._review, name_of(stage.worker)
        review.inputs = {**self.inputs, **made}
        key = _CacheKey(stage.worker, stage, review.inputs)
        if await review._reuse(stage.worker, key, cache):
            return result
        async with review._turn_of(stage.worker):
            judged = await review._work(stage.worker, key, cache, keep=True)
        if judged.problem:
            problem = f"the reviewer {reviewer} gave no verdict: {judged.problem}"
            if judged.error is None:  # its cached replies would only fail again
                self._ended.append(cache)
            return result._replace(problem=problem, error=UsageError(problem))
        if (verdict := judged.values[VERDICT]) is True:
            return result
        return result._replace(problem=sentence(f"the reviewer {reviewer} says: {verdict}"))

    def _attempt(
        self, worker: Worker, status: Status, result: AttemptResult, started: float, ended: float
    ) -> StageAttempt:
        return StageAttempt(
            stage=self.name,
            item=self.item,
            worker=name_of(worker),
            number=self.count + 1,
            status=status,
            problem=result.problem,
            started=started,
            seconds=ended - started,
            usage=result.usage,
        )

    async def record(
        self, worker: Worker, status: Status, result: AttemptResult, started: float, ended: float
    ) -> None:
        """Commit an attempt, with the outputs that were queued, and report it."""
        context = self.context
        attempt = self._attempt(worker, status, result, started, ended)
        self.count += 1
        if status in ("reused", "fell back") and worker is not self.stage.worker:
            context.fell_back.append(self.label)
        context.attempts.append(attempt)
        told = {"townsim.stage.worker": attempt.worker, "townsim.stage.status": status}
        self._span.add_event("review" if self.reviewed else "attempt", told)
        if not self.reviewed:
            self._span.set(told | {"townsim.stage.attempts": self.count})
        details = {
            "previews": await context.blocking(previews_of, result.values),
            "reviews": self.reviewed and self.reviewed.name,
        }
        await context.blocking(
            partial(context.store.record_attempt, self.stage, attempt, **details)
        )
        if context.on_attempt is not None:
            context.on_attempt(attempt)
        if context.emit is not None:
            context.emit(attempt)


def _artifacts(result: AttemptResult) -> dict[str, Artifact]:
    return {
        name: Artifact(value, digest_of(value), result.output_session, name)
        for name, value in result.values.items()
    }
