"""Attaching on a Ray cluster: a name is an actor, which clients call to reach the owner's socket.

A detached runtime's owner is that very actor. Any other owner is a program on the actor's node.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

from townsim.errors import RuntimeLost, TownsimError, UsageError
from townsim.protocol.framing import COUNTER
from townsim.runtime.attach import socket_transport
from townsim.runtime.attach.rpc import Transport
from townsim.runtime.backends import ray_start

log = logging.getLogger("townsim.runtime")

NAMESPACE = "townsim"
SECONDS = 120
"""How long Ray may take to start, restart or remove an actor."""


@dataclass(frozen=True, kw_only=True)
class Status:
    """What the actor of a name says of its runtime."""

    name: str
    host: str
    state: str
    detached: bool = False
    restarted: bool = False
    path: str | None = None
    warnings: tuple[str, ...] = ()


class NameActor:
    """The actor that holds a name, with a connection to the owner for each client."""

    def __init__(self, name: str, socket_path: str, bound_at: int = 0) -> None:
        """`bound_at` tells the owner's socket from that of a later owner of the name."""
        self._name, self._socket_path, self._bound_at = name, socket_path, bound_at
        self._streams: dict[str, tuple[asyncio.StreamReader, asyncio.StreamWriter]] = {}
        self._ends: dict[str, asyncio.Event] = {}
        self._watchers: set[asyncio.Future[Any]] = set()

    async def status(self) -> Status:
        """It raises if the owner has died, as Ray ends this actor only a moment later."""
        await self.disconnect(await self.connect())
        return Status(name=self._name, host=socket.gethostname(), state="open")

    async def connect(self) -> str:
        try:
            if self._bound_at not in (0, os.stat(self._socket_path).st_mtime_ns):
                raise ConnectionRefusedError
            streams = await asyncio.open_unix_connection(self._socket_path)
        except PermissionError:
            raise UsageError(
                f"Ray cannot reach the owner of {self._name!r}, which runs as another user. "
                "Run it as the user who started Ray, or open the runtime with detached=True."
            ) from None
        channel = secrets.token_hex()  # a restarted actor must not know an earlier client's
        self._streams[channel], self._ends[channel] = streams, asyncio.Event()
        return channel

    async def hold(self, channel: str | None = None) -> None:
        """Return when the channel ends. With no channel, this lasts as long as the actor."""
        if channel is None or channel in self._ends:
            await (asyncio.Event() if channel is None else self._ends[channel]).wait()

    async def watch(self, channel: str, holding: list[Any]) -> None:
        """End a channel if its client dies.

        `holding` is the client's own reference to its `hold`, which Ray fails if the client dies.
        Unlike a heartbeat, that is not fooled by a client which is merely busy.
        """

        async def end_with_client() -> None:
            with contextlib.suppress(Exception):
                await holding[0]
            await self.disconnect(channel)

        watcher = asyncio.ensure_future(end_with_client())
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

    async def send(self, channel: str, message: bytes) -> None:
        writer = self._streams[channel][1]
        writer.writelines([COUNTER.pack(len(message)), message])
        await writer.drain()

    async def receive(self, channel: str) -> bytes:
        reader = self._streams[channel][0]
        return await reader.readexactly(COUNTER.unpack(await reader.readexactly(COUNTER.size))[0])

    async def disconnect(self, channel: str) -> None:
        if channel in self._streams:
            self._streams.pop(channel)[1].close()
            self._ends.pop(channel).set()


@cache
def actor_class(ray: ModuleType, cls: type[NameActor]) -> Any:
    # Each client keeps two calls open, and Ray's default would hold back the 1,001st.
    return ray.remote(num_cpus=0, max_concurrency=100_000, enable_task_events=False)(cls)


def ask(method: Any, *args: Any, timeout: float | None = None) -> Any:
    """Call the actor. A thread inside `ray.get` when Ray shuts down can abort the process.

    Our own errors are raised as they were, and any other failure as EOFError.
    """
    try:
        return method.remote(*args).future().result(timeout)
    except Exception as error:
        if isinstance(cause := getattr(error, "cause", None), TownsimError):
            raise cause from None
        raise EOFError(str(error)) from error


def ask_named(ray: ModuleType, name: str, work: Callable[[Any], Any]) -> Any:
    """What `work` makes of the actor of a name, once any restart is over. None if there is none."""
    until = time.monotonic() + SECONDS
    while time.monotonic() < until:
        try:
            actor = ray.get_actor(name, namespace=NAMESPACE)
        except ValueError:
            return None
        with contextlib.suppress(EOFError):
            return work(actor)
        time.sleep(0.1)  # Ray is about to restart it, or to free its name
    raise RuntimeLost(f"the Ray actor of {name!r} has not answered for {SECONDS} seconds.")


class RayTransport:
    """A transport over one channel of a `NameActor`."""

    def __init__(self, actor: Any) -> None:
        self._actor, self._channel = actor, ask(actor.connect)
        self._holding = actor.hold.remote(self._channel)
        ask(actor.watch, self._channel, [self._holding], timeout=SECONDS)
        self._closed = False

    def send(self, message: bytes) -> None:
        ask(self._actor.send, self._channel, message)

    def receive(self) -> bytes:
        message: bytes = ask(self._actor.receive, self._channel)
        return message

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with contextlib.suppress(Exception):  # Ray may have been shut down
                self._actor.disconnect.remote(self._channel)

    def release(self) -> None:
        self.close()


def connect(ray: ModuleType, name: str) -> Transport | None:
    """A transport to the owner of a name, or None if no process holds the name."""
    transport: Transport | None = ask_named(ray, name, RayTransport)
    status = None if transport is None else status_of(ray, name)
    for warning in status.warnings if status else ():
        log.warning("%s: %s", name, warning)
    return transport


def status_of(ray: ModuleType, name: str) -> Status | None:
    status: Status | None = ask_named(ray, name, lambda actor: ask(actor.status, timeout=SECONDS))
    return status


def names_in_use(ray: ModuleType) -> list[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return sorted(actor["name"] for actor in actors if actor["namespace"] == NAMESPACE)


def claim(ray: ModuleType, name: str, start: Callable[[], Any]) -> Any:
    """The named actor that `start` makes, as soon as Ray has freed the name of a dead owner."""
    while status_of(ray, name) is None:
        try:
            return start()
        except ValueError:
            if name not in names_in_use(ray):  # or another program was quicker
                raise
    raise UsageError(
        f"a runtime named {name!r} is already open on this cluster. "
        "Attach to it, or choose another name."
    )


def on_this_node(ray: ModuleType, *, soft: bool) -> Any:
    """A scheduling strategy. A `ray://` client is on no node, and leaves the choice to Ray."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    if ray_start.is_client():
        return "DEFAULT"
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=soft)


class ClusterName:
    """The name on a cluster of a runtime that this process owns. It ends with this process."""

    def __init__(self, ray: ModuleType, name: str) -> None:
        if ray_start.is_client():
            raise UsageError(
                f"the cluster cannot reach a runtime that a ray:// client owns. To name it "
                f"{name!r}, give it a path on the cluster and detached=True."
            )
        self._ray, self._name = ray, name
        self._session = ray.get_runtime_context().get_worker_id()
        self._closed = False
        self._lock = threading.Lock()
        self._actor = self._claim()
        threading.Thread(target=self._keep, name="townsim-attach", daemon=True).start()

    def _claim(self) -> Any:
        ray, name = self._ray, self._name
        options = actor_class(ray, NameActor).options(
            name=name, namespace=NAMESPACE, scheduling_strategy=on_this_node(ray, soft=False)
        )
        path = socket_transport.path_of(name)
        return claim(ray, name, lambda: options.remote(name, str(path), path.stat().st_mtime_ns))

    def _keep(self) -> None:
        """Replace the actor whenever it is lost."""
        while True:
            with contextlib.suppress(EOFError):
                ask(self._actor.hold)
            time.sleep(0.2)
            with self._lock:
                if self._closed or not ray_start.is_connected_as(self._session):
                    return
                try:
                    self._ray.kill(self._actor)
                    self._actor = self._claim()
                except Exception as error:
                    log.warning("No more can attach to %r through Ray: %s", self._name, error)
                    return

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if ray_start.is_connected_as(self._session):
                self._ray.kill(self._actor)
