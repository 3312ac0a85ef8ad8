"""Plays many episodes at once: their runtimes in threads, and all model calls on one event loop."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from townsim.agents.interfaces import Interface
from townsim.agents.models.base import Model, Reply
from townsim.agents.models.recording import CallRecorder
from townsim.errors import ModelError, ModelUnavailable, TownsimError
from townsim.orchestrator.evaluation.environment import AGENT, Environment
from townsim.orchestrator.evaluation.episode import Episode
from townsim.orchestrator.evaluation.task import Task, solver_of
from townsim.runtime.event_loop import to_its_end

REFERENCE = "reference"


@dataclass(frozen=True)
class Job:
    """One episode that is to be played."""

    task: Task
    label: str
    model: Model | None
    """None for the reference solution."""
    interface: Interface
    repeat: int


@dataclass(frozen=True)
class EvaluationPlan:
    """The jobs of an evaluation, with the options and the recorder that they share."""

    jobs: list[Job]
    notes: Mapping[str, str]
    options: Mapping[str, Any]
    parallel: int
    recorder: CallRecorder

    async def play(
        self, on_episode: Callable[[Episode], object] | None = None
    ) -> tuple[list[Episode], TownsimError | None]:
        """The episodes that ended, in the jobs' order, and why any others did not."""
        waiting = iter(enumerate(self.jobs))
        ended: dict[int, Episode] = {}
        problems: list[TownsimError] = []

        async def work() -> None:
            for number, job in waiting:
                if problems:
                    return
                try:
                    ended[number] = await self._episode(job)
                except TownsimError as error:
                    problems.append(error)
                    return
                if on_episode is not None:
                    on_episode(ended[number])

        workers = [asyncio.create_task(work()) for _ in self.jobs[: self.parallel]]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
        return [ended[number] for number in sorted(ended)], next(iter(problems), None)

    async def _episode(self, job: Job) -> Episode:
        model = solver_of(job.task, job.interface) if job.model is None else job.model
        assert model is not None
        env = Environment(job.task, interface=job.interface, notes=self.notes, **self.options)
        # One thread throughout, as an SQLite connection that the setup has bridged needs.
        thread = ThreadPoolExecutor(1)
        call = partial(to_its_end, thread)
        try:
            step = await call(env.reset)
            while step.request is not None:
                reply: Reply | ModelError
                try:
                    reply = await self.recorder.ask((0, AGENT, 0), model, step.request)
                except ModelUnavailable:
                    raise  # no fault of the agent's, so it must not count as a failure
                except ModelError as error:
                    reply = error
                step = await call(env.step, reply)
        finally:
            closing = asyncio.get_running_loop().run_in_executor(thread, env.close)
            thread.shutdown(wait=False)
            await closing
        assert step.episode is not None
        scripted = job.model is None or bool(getattr(model, "scripted", False))
        return replace(step.episode, model=job.label, scripted=scripted, repeat=job.repeat)
