"""A kernel that a Ray actor owns."""

import contextlib
from collections.abc import Sequence
from functools import cache
from pickle import PickleBuffer
from types import ModuleType
from typing import Any

from townsim.errors import RuntimeLost
from townsim.kernel import protocol as p
from townsim.kernel.frames import LARGE
from townsim.runtime import ray_start
from townsim.runtime.backends import Job, Lost, Sink, batch_of, deliver
from townsim.runtime.kernel_process import KernelProcess, Progress

_REPORT_EVERY = 0.1
_PLACEMENT_SECONDS = 120


def _out_of_band(parts: Sequence[bytes | bytearray]) -> list[Any]:
    """Ray hands a buffer over as a view of its object store, where it would copy bytes twice."""
    return [part if len(part) < LARGE else PickleBuffer(part) for part in parts]


class RuntimeActor:
    """Runs batches in the order of their arrival, and holds the kernel to its limits."""

    def __init__(self) -> None:
        self._kernel: KernelProcess | None = None

    def restart(self, config: bytes) -> None:
        self.stop()
        self._kernel = KernelProcess(config)

    def run(self, batch: list[Any] | None, limits: list[float | None]) -> Progress:
        """Answers early in a long batch, so that the host knows what was running if we die."""
        assert self._kernel is not None
        if batch is not None:
            self._kernel.send([memoryview(part) for part in batch], limits)
        progress = self._kernel.collect(_REPORT_EVERY)
        return progress._replace(outcomes=_out_of_band(progress.outcomes))

    def stop(self) -> None:
        if self._kernel is not None:
            self._kernel.close()


@cache
def _actor_class(ray: ModuleType) -> Any:
    return ray.remote(num_cpus=0, enable_task_events=False)(RuntimeActor)


class RayBackend:
    def __init__(self, config: p.Config, address: str | None) -> None:
        self._config = p.encode(config)
        self._ray = ray_start.connect(address)
        self._session = self._ray.get_runtime_context().get_worker_id()
        self._actor: Any = None

    def _connected(self) -> bool:
        ray = self._ray
        return bool(
            ray.is_initialized() and ray.get_runtime_context().get_worker_id() == self._session
        )

    def restart(self) -> None:
        if not self._connected():
            raise RuntimeLost("the Ray that held this runtime has been shut down.")
        failure: Exception | None = None
        for _ in range(3):
            self._actor = self._actor or _actor_class(self._ray).remote()
            try:
                self._ray.get(self._actor.restart.remote(self._config), timeout=_PLACEMENT_SECONDS)
            except self._ray.exceptions.RayError as error:
                failure, self._actor = error, None
            else:
                return
        said = str(failure).strip().splitlines() or [type(failure).__name__]
        raise RuntimeLost(f"Ray could not start the runtime's actor: {said[-1]}")

    def run(self, jobs: Sequence[Job], sink: Sink) -> Lost | None:
        parts, limits = batch_of(jobs)
        batch: list[Any] | None = _out_of_band(parts)
        waiting, busy = len(jobs), False
        while waiting:
            try:
                progress = self._ray.get(self._actor.run.remote(batch, limits))
            except self._ray.exceptions.RayError:
                self.close()
                return Lost("the loss of its Ray actor", began=busy or None)
            batch, limits, busy = None, [], progress.busy
            waiting -= len(progress.outcomes)
            if lost := deliver(progress, sink):
                return lost
        return None

    def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None and self._connected():
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.get(actor.stop.remote(), timeout=2)
            self._ray.kill(actor)
