"""The Ray backend, and the actor that owns its kernel process."""

import contextlib
import itertools
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pickle import PickleBuffer
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from townsim import protocol as p
from townsim.errors import RuntimeLost
from townsim.protocol.framing import LARGE
from townsim.runtime.backends import ray_start
from townsim.runtime.backends.kernel_process import Death, KernelProcess, Progress
from townsim.runtime.backends.local import (
    Job,
    Lost,
    Meanwhile,
    Sink,
    batch_of,
    deliver,
    pass_on,
    watches_of,
)

_REPORT_EVERY = 0.1
_PLACEMENT_SECONDS = 120
_GO_ON, _CANCEL = b"", b"cancel"


def _out_of_band(parts: Sequence[bytes | bytearray]) -> list[Any]:
    """Ray hands a buffer over as a view of its object store, where it would copy bytes twice."""
    return [part if len(part) < LARGE else PickleBuffer(part) for part in parts]


@dataclass
class _Held:
    """A reference to a payload in Ray's object store, in a form that can be weakly held."""

    reference: Any


class _Head(msgspec.Struct):
    """An outcome with its value left encoded."""

    value: msgspec.Raw = msgspec.Raw()


class _Names(msgspec.Struct):
    """A payload of which only the names are decoded."""

    names: list[str] = []


_decode_request = msgspec.msgpack.Decoder(tuple[list[bytes], list[float | None], bool]).decode
_decode_progress = msgspec.msgpack.Decoder(tuple[list[bytes], Death | None, bool, str]).decode
_decode_head = msgspec.msgpack.Decoder(_Head).decode
_decode_names = msgspec.msgpack.Decoder(_Names).decode


def _subject(message: p.Message) -> Any:
    return message.entry if isinstance(message, p.Redo) else message


def _uses_the_store(job: Job) -> bool:
    subject = _subject(job.message)
    return bool(
        subject.ticket if type(subject) is p.Handoff else type(subject) is p.Pack and subject.held
    )


class RuntimeActor:
    """The Ray actor that owns a kernel process, and runs batches in order of arrival."""

    def __init__(self) -> None:
        self._kernel: KernelProcess | None = None

    def restart(self, config: bytes) -> None:
        self.stop()
        self._kernel = KernelProcess(config)

    def run(self, request: bytes, *large: Any) -> bytes | Progress:
        """Answers early in a long batch, so that the host knows what was running if we die.

        Ray passes plain bytes several times as fast as anything that it has to serialise.
        """
        assert self._kernel is not None
        if request == _CANCEL:
            self._kernel.cancel()
        elif request != _GO_ON:
            parts, limits, streams = _decode_request(request)
            self._kernel.send([*parts, *(memoryview(part) for part in large)], limits, streams)
        progress = self._kernel.collect(_REPORT_EVERY)
        if sum(map(len, progress.outcomes)) < LARGE:
            return p.encode(progress)
        return progress._replace(outcomes=_out_of_band(progress.outcomes))

    def pack(self, batch: list[Any], limits: list[float | None]) -> tuple[Progress, Any]:
        """Return a payload as a result of its own, so that it stays in the object store."""
        progress = self._to_the_end(batch, limits)
        if not progress.outcomes or not (body := _decode_head(progress.outcomes[0]).value):
            return progress, None
        head = p.Outcome(value=p.Payload(b"", names=_decode_names(body).names))
        return Progress([p.encode(head)]), PickleBuffer(body)

    def unpack(self, batch: list[Any], limits: list[float | None], body: Any) -> Progress:
        [(number, message)] = p.decode_batch(b"".join(batch))
        _subject(message).values = msgspec.Raw(memoryview(body))
        return self._to_the_end([p.encode([(number, message)])], limits)

    def _to_the_end(self, batch: list[Any], limits: list[float | None]) -> Progress:
        assert self._kernel is not None
        self._kernel.send([memoryview(part) for part in batch], limits)
        return self._kernel.collect(math.inf)

    def stop(self) -> None:
        if self._kernel is not None:
            self._kernel.close()


@cache
def _actor_class(ray: ModuleType) -> Any:
    return ray.remote(num_cpus=0, enable_task_events=False)(RuntimeActor)


def _new_actor(ray: ModuleType) -> Any:
    """Place an actor on a node with CPUs. As it reserves none, Ray might pick the head node."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"]]
    workers = [node["NodeID"] for node in nodes if node["Resources"].get("CPU")]
    if not 0 < len(workers) < len(nodes):
        return _actor_class(ray).remote()
    # Ray ignores a soft wish for such an actor. If the node has just died, `restart` tries again.
    place = NodeAffinitySchedulingStrategy(secrets.choice(workers), soft=False)
    return _actor_class(ray).options(scheduling_strategy=place).remote()


class RayBackend:
    """A backend whose kernel is the child process of a Ray actor."""

    def __init__(self, config: p.Config, address: str | None) -> None:
        self._config = p.encode(config)
        self._ray = ray_start.connect(address)
        self._session = self._ray.get_runtime_context().get_worker_id()
        self._actor: Any = None
        self._held: WeakValueDictionary[int, _Held] = WeakValueDictionary()
        self._tickets = itertools.count(1)

    def expect(self, entry: p.Handoff, held: Any) -> None:
        """The object stays in the store while the journal keeps the entry, for a recovery."""
        entry.ticket = next(self._tickets)
        vars(entry)["held"] = self._held[entry.ticket] = _Held(held)

    def restart(self) -> None:
        if not ray_start.is_connected_as(self._session):
            raise RuntimeLost("the Ray that held this runtime has been shut down.")
        failure: Exception | None = None
        for _ in range(3):
            self._actor = self._actor or _new_actor(self._ray)
            try:
                self._ray.get(self._actor.restart.remote(self._config), timeout=_PLACEMENT_SECONDS)
            except self._ray.exceptions.RayError as error:
                failure, self._actor = error, None
            else:
                return
        lines = str(failure).strip().splitlines() or [type(failure).__name__]
        raise RuntimeLost(f"Ray could not start the runtime's actor: {lines[-1]}")

    def run(self, jobs: Sequence[Job], sink: Sink, meanwhile: Meanwhile) -> Lost | None:
        if not any(map(_uses_the_store, jobs)):
            return self._run(jobs, sink, meanwhile)
        for apart, group in itertools.groupby(jobs, _uses_the_store):
            for some in ([job] for job in group) if apart else [list(group)]:
                if (
                    lost := self._through_the_store(some, sink)
                    if apart
                    else self._run(some, sink, meanwhile)
                ):
                    return lost
        return None

    def _through_the_store(self, jobs: Sequence[Job], sink: Sink) -> Lost | None:
        subject, errors = _subject(jobs[0].message), self._ray.exceptions
        try:
            if isinstance(subject, p.Handoff):
                held = self._held[subject.ticket].reference
                return deliver(
                    self._ray.get(self._actor.unpack.remote(*batch_of(jobs), held)), sink
                )
            head, held = self._actor.pack.options(num_returns=2).remote(*batch_of(jobs))
            progress = self._ray.get(head)
        except (errors.ObjectLostError, errors.RayTaskError):
            if isinstance(subject, p.Handoff):  # with no object, the kernel says that it is lost
                return self._run(jobs, sink, lambda: None)
            raise
        except errors.RayError:
            self.close()
            return Lost("the loss of its Ray actor", began=False)

        def with_body(outcome: p.Outcome) -> None:
            if outcome.value is not None:
                vars(outcome.value)["held"] = held
            sink(outcome)

        return deliver(progress, with_body)

    def _run(self, jobs: Sequence[Job], sink: Sink, meanwhile: Meanwhile) -> Lost | None:
        parts, limits = batch_of(jobs)
        waiting, busy = len(jobs), False
        of_cell, of_tick = watches_of(jobs)
        streams = of_cell is not None and of_cell.streams
        try:
            small, large = (
                (parts, []) if sum(map(len, parts)) < LARGE else ([], _out_of_band(parts))
            )
            coming = self._actor.run.remote(p.encode((small, limits, streams)), *large)
            while waiting:
                answer = self._ray.get(coming)
                progress = Progress(*_decode_progress(answer)) if type(answer) is bytes else answer
                waiting, busy = waiting - len(progress.outcomes), progress.busy
                if waiting and progress.death is None:
                    is_cancelled = of_cell is not None and of_cell.cancelled
                    coming = self._actor.run.remote(_CANCEL if is_cancelled else _GO_ON)
                between = meanwhile if waiting else None
                if lost := pass_on(progress, sink, between, of_cell, of_tick):
                    return lost
        except KeyboardInterrupt:
            self._actor.stop.remote()  # it will be rebuilt, and must not run on until then
            raise
        except self._ray.exceptions.RayError:
            self.close()
            return Lost("the loss of its Ray actor", began=busy or None)
        return None

    def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None and ray_start.is_connected_as(self._session):
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.get(actor.stop.remote(), timeout=2)
            self._ray.kill(actor)
