"""Ray actors that make a served model's attempts: they encode, send, receive and decode.

The queue, the retries, the budget and the record stay in the caller's process, so the number of
workers changes no result.
"""

import asyncio
import pickle
from dataclasses import astuple, replace
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle

from townsim.agents.models.base import Reply
from townsim.agents.models.http.failures import AttemptError, FailureKind
from townsim.errors import ModelUnavailable, TownsimError
from townsim.runtime.backends import ray_start
from townsim.runtime.event_loop import Network

if TYPE_CHECKING:
    from townsim.agents.models.served import Attempt, ServedModel

_START_SECONDS = 120


class ModelWorker:
    """The actor that holds a copy of a model, and with it a connection to the server."""

    def __init__(self, model: bytes) -> None:
        self._model: ServedModel = pickle.loads(model)

    async def connect(self) -> None:
        await Network.shared().run(self._model._client())

    async def send(self, attempt: bytes) -> bytes:
        """Ray passes plain bytes several times as fast as anything that it has to serialise."""
        return pickle.dumps(await Network.shared().run(self._outcome(pickle.loads(attempt))))

    async def _outcome(self, attempt: "Attempt") -> object:
        try:
            return await self._model._send(await self._model._client(), attempt)
        except AttemptError as failure:
            return astuple(failure)
        except TownsimError as error:
            return error


@cache
def _actor_class(ray: ModuleType) -> Any:
    return ray.remote(
        num_cpus=0, max_concurrency=100_000, max_restarts=-1, enable_task_events=False
    )(ModelWorker)


def _unheard(piece: str) -> None:
    """A worker's reply arrives whole."""


class WorkerPool:
    """A model's workers, on the Ray that this process uses. They end with the pool."""

    def __init__(self, model: "ServedModel", count: int) -> None:
        """This blocks until each worker can send."""
        self._ray = ray = ray_start.connect()
        self._session = ray.get_runtime_context().get_worker_id()
        pickled = cloudpickle.dumps(model)
        self._actors = [_actor_class(ray).remote(pickled) for _ in range(count)]
        self._in_flight = [0] * count
        try:
            for connected in [actor.connect.remote().future() for actor in self._actors]:
                connected.result(_START_SECONDS)
        except (ray.exceptions.RayError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2] or "no node had room for them"
            raise ModelUnavailable(f"the workers of {model.name} did not start: {cause}") from None

    @property
    def is_connected(self) -> bool:
        return ray_start.is_connected_as(self._session)

    async def send(self, attempt: "Attempt") -> Reply:
        """Have the least busy worker make an attempt. Its loss is a failure that may be retried."""
        request = replace(attempt.request, on_text=None, on_reasoning=None)
        data = pickle.dumps(replace(attempt, request=request, on_text=_unheard))
        at = self._in_flight.index(min(self._in_flight))
        sent = self._actors[at].send.remote(data)
        self._in_flight[at] += 1
        try:
            outcome = pickle.loads(await asyncio.wrap_future(sent.future()))
        except self._ray.exceptions.RayActorError:
            raise AttemptError(FailureKind.TRANSIENT, "its Ray worker was lost") from None
        except asyncio.CancelledError:
            self._ray.cancel(sent)
            raise
        finally:
            self._in_flight[at] -= 1
        if isinstance(outcome, Reply):
            return outcome
        raise outcome if isinstance(outcome, Exception) else AttemptError(*outcome)
