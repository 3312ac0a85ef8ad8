"""Ray actors that make a served model's attempts: they build the request's body, send it, read the
answer, and find the code or the JSON in it.

The queue, the retries, the budget and the record stay in the caller's process, so the number of
workers changes no result. A call of an actor costs more than an attempt does, so attempts go in
batches, and their outcomes come back in groups.
"""

import asyncio
import itertools
import pickle
from dataclasses import astuple
from functools import cache, partial
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

from townsim.agents.models.base import Message, Reply, Request
from townsim.agents.models.http.failures import AttemptError, FailureKind
from townsim.agents.parsing import Parsed, ReplyParser, current_parser
from townsim.errors import ModelError, ModelUnavailable, TownsimError
from townsim.runtime.backends import ray_start
from townsim.runtime.event_loop import Network

if TYPE_CHECKING:
    from townsim.agents.models.served import Attempt, ServedModel

_START_SECONDS = 120
_GATHER_SECONDS = 0.01
"""How long an attempt, or its outcome, waits for others to travel with."""
_MESSAGE = attrgetter("role", "content", "tool_calls", "provider_data", "images")

_Outcome = tuple[Reply, Parsed | None] | list[Any] | Exception | None
"""A reply, the fields of an `AttemptError`, another error, or None for a cancelled attempt."""


class _Order(NamedTuple):
    """An attempt as a worker is given it."""

    messages: list[tuple[Any, ...]]
    schema: dict[str, Any] | None
    tools: tuple[dict[str, Any], ...]
    settings: dict[str, Any]
    rejected: frozenset[str]
    parser: ReplyParser | None


class ModelWorker:
    """The actor that holds a copy of a model, and with it a connection to the server.

    Ray passes plain bytes several times as fast as anything that it has to serialise.
    """

    def __init__(self, model: bytes) -> None:
        self._model: ServedModel = pickle.loads(model)
        self._batches: dict[int, dict[int, asyncio.Future[_Outcome]]] = {}

    async def connect(self) -> None:
        await Network.shared().run(self._model._client())

    async def begin(self, batch: int, orders: bytes) -> bytes:
        """Begin attempts, and answer as `collect` does."""
        run, given = Network.shared().run, pickle.loads(orders)
        self._batches[batch] = {at: run(self._outcome(order)) for at, order in enumerate(given)}
        return await self.collect(batch)

    async def collect(self, batch: int) -> bytes:
        """The next outcomes of a batch, by position. Empty if this actor has been restarted."""
        if not (going := self._batches.get(batch)):
            return b""
        await asyncio.wait(going.values(), return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(going.values(), timeout=_GATHER_SECONDS)
        ended = {at: going.pop(at) for at in list(going) if going[at].done()}
        if not going:
            del self._batches[batch]
        return pickle.dumps({at: None if x.cancelled() else x.result() for at, x in ended.items()})

    async def cancel(self, batch: int, position: int) -> None:
        if attempt := self._batches.get(batch, {}).get(position):
            attempt.cancel()

    async def _outcome(self, order: _Order) -> _Outcome:
        from townsim.agents.models.served import Attempt

        messages = tuple(itertools.starmap(Message, order.messages))
        request = Request(messages=messages, schema=order.schema, tools=order.tools)
        attempt = Attempt(request, order.settings, order.rejected, lambda piece: None)
        try:
            reply = await self._model._send(await self._model._client(), attempt)
            return reply, None if order.parser is None else order.parser.parse(reply)
        except AttemptError as failure:
            return list(astuple(failure))
        except TownsimError as error:
            return error
        except Exception as error:  # which must not fail the rest of its batch
            return ModelError(f"the model raised {type(error).__name__}: {error}")


@cache
def _actor_class(ray: ModuleType) -> Any:
    return ray.remote(
        num_cpus=0, max_concurrency=100_000, max_restarts=-1, enable_task_events=False
    )(ModelWorker)


class WorkerPool:
    """A model's workers, on the Ray that this process uses. They end with the pool."""

    def __init__(self, model: "ServedModel", count: int) -> None:
        """This blocks until each worker can send."""
        self._ray = ray = ray_start.connect()
        self._session = ray.get_runtime_context().get_worker_id()
        pickled = cloudpickle.dumps(model)
        self._actors = [_actor_class(ray).remote(pickled) for _ in range(count)]
        self._in_flight = [0] * count
        self._unsent: list[tuple[_Order, asyncio.Future[_Outcome]]] = []
        self._numbers = itertools.count()
        self._following: set[asyncio.Task[None]] = set()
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
        """Have a worker make an attempt. The worker's loss is a failure that may be retried."""
        request, parser, loop = attempt.request, current_parser.get(), asyncio.get_running_loop()
        order = _Order(
            list(map(_MESSAGE, request.messages)),
            *(request.schema, request.tools, attempt.settings, frozenset(attempt.rejected)),
            parser and ReplyParser(parser.form, parser.reference),
        )
        if not self._unsent:
            loop.call_later(_GATHER_SECONDS, self._send_batches)
        self._unsent.append((order, coming := loop.create_future()))
        outcome = await coming
        if not isinstance(outcome, tuple):
            raise outcome if isinstance(outcome, Exception) else AttemptError(*outcome)
        if parser is not None:
            parser.ahead = outcome
        reply: Reply = outcome[0]
        return reply

    def _send_batches(self) -> None:
        """Give each attempt to the worker that is then the least busy."""
        unsent, self._unsent = self._unsent, []
        batches: dict[int, list[tuple[_Order, asyncio.Future[_Outcome]]]] = {}
        for order, coming in unsent:
            worker = self._in_flight.index(min(self._in_flight))
            self._in_flight[worker] += 1
            batches.setdefault(worker, []).append((order, coming))
        for worker, batch in batches.items():
            self._following.add(task := asyncio.ensure_future(self._follow(worker, batch)))
            task.add_done_callback(self._following.discard)

    async def _follow(
        self, worker: int, batch: list[tuple[_Order, asyncio.Future[_Outcome]]]
    ) -> None:
        """Send a batch, and hand on its outcomes until none is left."""
        actor, number = self._actors[worker], next(self._numbers)
        wanted = [each for each in batch if not each[1].cancelled()]
        self._in_flight[worker] -= len(batch) - len(wanted)
        waiting = {at: coming for at, (_, coming) in enumerate(wanted)}
        failure: _Outcome = [FailureKind.TRANSIENT, "its Ray worker was lost"]

        def pass_on_cancel(position: int, coming: asyncio.Future[_Outcome]) -> None:
            if coming.cancelled() and self.is_connected:
                actor.cancel.remote(number, position)

        def settle(outcomes: dict[int, _Outcome]) -> None:
            self._in_flight[worker] -= len(outcomes)
            for position, outcome in outcomes.items():
                if not (coming := waiting.pop(position)).done():
                    coming.set_result(outcome)

        for position, coming in waiting.items():
            coming.add_done_callback(partial(pass_on_cancel, position))
        try:
            asking = partial(actor.begin.remote, number, pickle.dumps([x for x, _ in wanted]))
            while waiting and (answer := await asyncio.wrap_future(asking().future())):
                settle(pickle.loads(answer))
                asking = partial(actor.collect.remote, number)
        except self._ray.exceptions.RayActorError:
            pass
        except Exception as error:
            failure = error
        settle(dict.fromkeys(waiting, failure))
