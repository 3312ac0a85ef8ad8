"""Detached runtimes: a named Ray actor that owns a runtime, and that Ray restarts from its file."""

import asyncio
import contextlib
import logging
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import cloudpickle

from townsim.errors import RuntimeLost, TownsimError, UsageError
from townsim.runtime.attach import socket_transport
from townsim.runtime.attach.ray_transport import (
    NAMESPACE,
    SECONDS,
    NameActor,
    actor_class,
    ask,
    ask_named,
    claim,
    names_in_use,
    on_this_node,
    status_of,
)
from townsim.runtime.attach.ray_transport import Status as Status
from townsim.runtime.backends import ray_start
from townsim.runtime.options import RuntimeOptions

_LARGEST_PROGRAM = 90_000
"""Bytes. Ray keeps a larger argument with its caller, so it could not restart the actor later."""
_QUIET_FAILURES = 4
"""A lost node's actor can hold the file for a moment. Clients wait through this many tries."""
_LONGEST_PAUSE = 60
_STOP_SECONDS = 30
_MOST_WARNINGS = 50


class Program(Protocol):
    """What a detached actor runs, anew after each restart. It is sent there as a pickle."""

    def __call__(self, report: Callable[[str], None], stopping: threading.Event) -> None:
        """Open the named runtime, `report` its state from then on, and close it once `stopping`."""


class DetachedActor(NameActor):
    """The actor that runs a program, and so orders the cells and writes the run file."""

    def __init__(self, name: str, path: str, program: bytes) -> None:
        import ray

        super().__init__(name, "")
        self._path, self._state = path, "opening"
        self._restarted: bool = ray.get_runtime_context().was_current_actor_reconstructed
        self._opening: Future[TownsimError | None] = Future()
        self._stopping = threading.Event()
        self._log = _RecentWarnings()
        logging.getLogger("townsim").addHandler(self._log)
        self._thread = threading.Thread(target=self._run, args=(program,), daemon=True)
        self._thread.start()

    def _run(self, program: bytes) -> None:
        failures = 0
        while not self._stopping.is_set():
            try:
                if self._restarted and not os.path.exists(self._path):
                    raise RuntimeLost(
                        f"Ray restarted {self._name!r} on {socket.gethostname()}, which has no "
                        f"{self._path}. It carries on once the file is there."
                    )
                self._socket_path = str(socket_transport.path_of(self._name))
                cloudpickle.loads(program)(self._report, self._stopping)
                return
            except BaseException as error:
                failure = _as_ours(error)
                self._state = f"failed: {failure}"
                failures += 1
                if not self._restarted or failures >= _QUIET_FAILURES:
                    self._settle(failure)
                if not self._restarted:
                    return
            self._stopping.wait(min(0.5 * 2 ** min(failures, 10), _LONGEST_PAUSE))

    def _report(self, state: str) -> None:
        self._state = state
        self._settle(None)

    def _settle(self, failure: TownsimError | None) -> None:
        if self._opening.done():
            self._opening = Future()
        self._opening.set_result(failure)

    async def opened(self) -> None:
        if failure := await asyncio.shield(asyncio.wrap_future(self._opening)):
            raise failure

    async def connect(self) -> str:
        await self.opened()
        return await super().connect()

    async def status(self) -> Status:
        return Status(
            name=self._name,
            host=socket.gethostname(),
            state=self._state,
            detached=True,
            restarted=self._restarted,
            path=self._path,
            warnings=tuple(self._log.messages),
        )

    async def stop(self) -> None:
        """A tick that takes longer to end is left as a crash would leave it, and so resumes."""
        self._stopping.set()
        await asyncio.to_thread(self._thread.join, _STOP_SECONDS)


class _RecentWarnings(logging.Handler):
    """A handler that keeps the latest warnings, since nobody watches an actor's output."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.messages:
            self.messages = [*self.messages, message][-_MOST_WARNINGS:]


def _as_ours(error: BaseException) -> TownsimError:
    if isinstance(error, TownsimError) and type(error).__module__ == TownsimError.__module__:
        return error
    return TownsimError(f"{type(error).__name__}: {error}")


def cluster(address: str | None) -> ModuleType:
    """The `ray` module, connected to a cluster that outlives this process."""
    if address is not None or ray_start.is_shared():
        ray = ray_start.connect(address)
        if ray_start.is_shared():
            return ray
    raise UsageError(
        "a detached runtime lives on a Ray cluster that outlives this process. "
        "Give that cluster's address."
    )


class Launch(NamedTuple):
    """A detached actor that has been checked, and is ready to start."""

    ray: ModuleType
    name: str
    path: str
    program: bytes

    def start(self) -> None:
        """Start it, on this node while that lives, and wait until its runtime is open."""
        ray, name = self.ray, self.name
        options = actor_class(ray, DetachedActor).options(
            name=name,
            namespace=NAMESPACE,
            lifetime="detached",
            max_restarts=-1,
            memory=2**20,  # Ray ignores the wish for a node if an actor reserves nothing
            scheduling_strategy=on_this_node(ray, soft=True),
        )
        actor = claim(ray, name, lambda: options.remote(name, self.path, self.program))
        try:
            ask(actor.opened)
        except BaseException as error:
            ray.kill(actor)
            if isinstance(error, EOFError):
                cause = str(error).strip().rpartition("\n")[2]
                raise RuntimeLost(f"Ray could not start the actor of {name!r}: {cause}") from None
            raise


def prepare(options: RuntimeOptions, path: str, program: Program) -> Launch:
    """Check that a program can run detached, under the name and at the address in `options`."""
    if (name := options.name) is None:
        raise UsageError("a detached runtime needs a name, by which it is found again.")
    socket_transport.check_runtime_name(name)
    if options.backend != "ray":
        raise UsageError(f"a detached runtime needs the ray backend, not {options.backend}.")
    try:
        pickled: bytes = cloudpickle.dumps(program)
    except Exception as error:
        raise UsageError(f"a model cannot be sent to the cluster: {error}.") from None
    if len(pickled) > _LARGEST_PROGRAM:
        raise UsageError(
            f"the models and settings of {name!r} take {len(pickled):,} bytes, and Ray can restart "
            f"an actor with at most {_LARGEST_PROGRAM:,}. Have the model read its data from a file."
        )
    return Launch(cluster(options.address), name, path, pickled)


def statuses(address: str | None) -> list[Status]:
    ray = cluster(address)
    return [status for name in names_in_use(ray) if (status := status_of(ray, name))]


def stop(name: str, address: str | None) -> Status:
    """Close a detached runtime, and free its name. Returns its last status."""
    socket_transport.check_runtime_name(name)
    ray = cluster(address)
    if (status := status_of(ray, name)) is None:
        others = ", ".join(names_in_use(ray))
        advice = f" These are: {others}." if others else ""
        raise UsageError(f"no runtime named {name!r} is open on this cluster.{advice}")
    if not status.detached:
        raise UsageError(f"{name!r} is not detached. The program that opened it must close it.")

    def end(actor: Any) -> Status:
        last = status
        with contextlib.suppress(EOFError):
            ask(actor.stop, timeout=SECONDS)
            last = ask(actor.status, timeout=SECONDS)
        ray.kill(actor)
        return last

    return ask_named(ray, name, end) or status
