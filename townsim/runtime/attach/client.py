"""An attached process's side of a named runtime: a `KernelClient` that calls the owner."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple, cast

from townsim import protocol as p
from townsim.errors import RuntimeLost, TownsimError, UsageError
from townsim.runtime.attach import ray_transport, socket_transport
from townsim.runtime.attach.code_sync import CodeSync
from townsim.runtime.attach.rpc import Remote, RpcConnection, Transport
from townsim.runtime.attach.server import (
    ClientHandler,
    Handshake,
    Outcomes,
    pack_call,
    pack_result,
    unpack_call,
    unpack_result,
    versions,
)
from townsim.runtime.backends import ray_start
from townsim.runtime.backends.local import Backend
from townsim.runtime.client import KernelClient
from townsim.runtime.dispatcher import CallDispatcher
from townsim.runtime.engine import Engine
from townsim.runtime.event_loop import Blocking
from townsim.runtime.leases import Lease, SessionRegistry
from townsim.runtime.marshal.marshaller import Marshaller
from townsim.runtime.watch import POLL, Watch, current_watch, is_lone_cell
from townsim.storage.journal import Journal, JournalRecord
from townsim.storage.model_calls import Conversations, MessageRow, RequestRow


def attach(name: str, address: str | None) -> KernelClient:
    """A client for the runtime that another process has opened with this name."""
    lost = f"the connection to the runtime {name!r} is lost. Its owner may have died."
    connection, handler = RpcConnection(_connect(name, address), lost), _BridgeHandler()
    connection.serve(handler)
    try:
        handshake: Handshake = connection.call("handshake", versions())
    except RuntimeLost:
        raise RuntimeLost(connection.gone) from None
    except BaseException:
        connection.close("it could not attach.")
        raise
    marshaller = Marshaller(
        by_reference=False, recorded=handshake.persistent, client_id=handshake.client_id
    )
    engine = RemoteEngine(connection, handshake, marshaller)
    handler.dispatcher = _RemoteDispatcher(engine, marshaller)
    sessions = _RemoteSessionRegistry(engine)
    client = KernelClient(
        engine, marshaller, handshake.backend, handshake.grants, sessions, handler.dispatcher
    )
    if handshake.persistent:
        client.conversations = cast(Conversations, RemoteCallLog(engine.owner))
    return client


def _connect(name: str, address: str | None) -> Transport:
    """Look on this process's cluster before its machine, which for a Ray task is any node."""
    socket_transport.check_runtime_name(name)
    ray = ray_start.connect(address) if address is not None or ray_start.is_shared() else None
    transport = ray_transport.connect(ray, name) if ray else None
    if transport is None and not (address is not None and ray_start.is_shared()):
        transport = socket_transport.connect(name)
    if transport is not None:
        return transport
    known = ray_transport.names_in_use(ray) if ray else []
    if address is None:
        known += socket_transport.names_in_use()
        where = "on this cluster or machine" if ray else "on this machine"
    else:
        where = f"on the cluster at {address}"
    others = ", ".join(sorted(set(known) - {name}))
    advice = f"These are: {others}." if others else "Its owner must be running."
    advice += "" if ray else " For one on a Ray cluster, give the address."
    raise UsageError(f"no runtime named {name!r} is open {where}. {advice}")


class _RemoteJournal(Journal):
    """A proxy for the owner's journal."""

    def __init__(self, owner: ClientHandler, persistent: bool) -> None:
        self._owner = owner
        self.persistent = persistent

    @property
    def last_number(self) -> int:  # type: ignore[override]
        return self._owner.last_number()

    def note_call(self, entry: int, position: int, text: str, result: p.Result | None) -> None:
        if self.persistent:
            packed = None if result is None else pack_result(result)
            self._owner.note_call(entry, position, text, packed)


class RemoteEngine(Engine):
    """A proxy for the owner's engine, which does the numbering, journalling and recovery."""

    def __init__(
        self, connection: RpcConnection, handshake: Handshake, marshaller: Marshaller
    ) -> None:
        self.connection = connection
        self.owner = owner = cast(ClientHandler, Remote(connection))
        super().__init__(
            cast(Backend, None), handshake.limits, _RemoteJournal(owner, handshake.persistent)
        )
        self._process = os.getpid()
        self._bundles = 0
        self._tickets = itertools.count()
        self._learning = threading.RLock()
        self._code_sync = CodeSync(marshaller, owner.add_bundle, self.refresh)
        marshaller.share(self._code_sync)

    @property
    def closed(self) -> bool:
        return bool(self.connection.gone) or os.getpid() != self._process

    @closed.setter
    def closed(self, closed: bool) -> None:
        """Ignored: only the state of the connection counts."""

    def refresh(self) -> None:
        with self._learning:
            for bundle in self.owner.bundles(self._bundles):
                self._code_sync.learn(bundle)
                self._bundles += 1

    def _outcomes(self, reply: Outcomes) -> list[tuple[int, p.Outcome]]:
        if reply.bundles > self._bundles:
            with contextlib.suppress(RuntimeLost):  # the outcomes are good all the same
                self.refresh()
        return [(number, p.decode_outcome(data)) for number, data in reply.outcomes]

    def submit(
        self,
        entries: Sequence[p.AnyEntry],
        listener: Callable[[Sequence[JournalRecord]], None] | None = None,
    ) -> list[JournalRecord]:
        self.check_open()
        encoded = [p.encode(entry) for entry in entries]
        watch, ticket = current_watch() if is_lone_cell(entries) else None, next(self._tickets)
        if watch is None:
            answer = self.connection.begin("submit", encoded)
        else:
            answer = self.connection.begin("submit_watched", encoded, ticket, watch.streams)
        try:
            if watch is not None:
                self._follow(answer, ticket, watch)
            outcomes = self._outcomes(answer.result())
        except BaseException:
            answer.add_done_callback(self._give_up)
            raise
        done = [
            JournalRecord(number, entry, data, outcome)
            for entry, data, (number, outcome) in zip(entries, encoded, outcomes, strict=True)
        ]
        self._track(done)
        if listener is not None:
            listener(done)
        return done

    def _follow(self, answer: Future[Outcomes], ticket: int, watch: Watch) -> None:
        """Until a cell's outcome comes, fetch its output and pass on its cancellation."""
        while not wait([answer], POLL).done:
            if watch.streams or watch.cancelled:
                with contextlib.suppress(RuntimeLost):  # the answer will say so
                    watch.output.append(self.owner.follow(ticket, watch.cancelled))
        watch.output.append(answer.result().output)
        if not answer.result().outcomes:  # it was cancelled before its turn came
            watch.check()

    def _give_up(self, answer: Future[Outcomes]) -> None:
        """Abandon the cells that call out, since after Ctrl-C nobody here would answer them."""
        with contextlib.suppress(TownsimError):
            for _, data in answer.result().outcomes:
                if isinstance(call_out := p.decode_outcome(data).value, p.CallOut):
                    self.connection.begin("abandon", call_out.cell)

    def ask(self, query: Any) -> p.Outcome:
        self.check_open()
        return self._outcomes(self.owner.ask(p.encode([(0, query)])))[0][1]

    def check_open(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeLost("a forked process must attach to the runtime itself.")
        if self.connection.gone:
            raise RuntimeLost(self.connection.gone)

    def start(self) -> None:
        self.check_open()

    def checkpoint(self) -> None:
        """Do nothing: only the owner makes checkpoints."""

    def close(self) -> None:
        if os.getpid() == self._process:
            self.connection.close("this runtime is closed.")


class _RemoteSessionRegistry(SessionRegistry):
    """A proxy for the owner's leases, with one copy of each, as sessions go by identity."""

    def __init__(self, engine: RemoteEngine) -> None:
        self._owner = engine.owner
        self._copies: dict[str, Lease] = {}

    def _copy(self, name: str, lease: Lease) -> Lease:
        copy = self._copies.get(name)
        if copy is None or copy.serial != lease.serial:
            copy = self._copies[name] = lease
        copy.resets = lease.resets
        return copy

    @property
    def leases(self) -> dict[str, Lease]:  # type: ignore[override]
        return {name: self._copy(name, lease) for name, lease in self._owner.leases().items()}

    def expire(self) -> None:
        """Do nothing: the owner expires sessions whenever it is asked about them."""

    def open(self, name: str, ttl: float | None) -> Lease:
        return self._copy(name, self._owner.open_session(name, ttl))

    def use(self, name: str, lease: Lease) -> None:
        self._copy(name, self._owner.use_session(name, lease))

    def close(self, name: str, *, reset: bool = False) -> None:
        self._owner.close_session(name, reset)


class _RemoteDispatcher(CallDispatcher):
    """A dispatcher that offers each call to the owner before it makes the call itself."""

    engine: RemoteEngine

    async def make(
        self, call: p.Call, session: str, blocking: Blocking, *, alone: bool
    ) -> p.Result:
        """Only the owner knows who bridged a name last."""
        made = await asyncio.wrap_future(
            self.engine.connection.begin("make", pack_call(call), session)
        )
        if made is not None:
            return unpack_result(made)
        return await super().make(call, session, blocking, alone=alone)

    def make_for_another(self, call: p.Call, session: str) -> p.Result:
        with self.engine.lock:  # `connect` may not have stored the bridge yet
            self.engine.refresh()
        return super().make_for_another(call, session)


class _BridgeHandler:
    """The RPC handler of an attached client: all that the owner can ask of it."""

    dispatcher: _RemoteDispatcher

    def make(self, data: bytes, session: str) -> bytes:
        return pack_result(self.dispatcher.make_for_another(unpack_call(data), session))


class _PlainRequest(NamedTuple):
    """A request without its callbacks, which cannot leave this process."""

    messages: Sequence[MessageRow]
    schema: object
    tools: Sequence[object]
    purpose: str


class _RemoteFile:
    """A proxy for the owner's `RunFile`."""

    def __init__(self, owner: ClientHandler) -> None:
        self._record = owner.record

    def __getattr__(self, method: str) -> Any:
        return partial(self._record, f"file.{method}")


class RemoteCallLog:
    """A proxy for the owner's `Conversations`, since a run file has one writer."""

    def __init__(self, owner: ClientHandler) -> None:
        self._record = owner.record
        self.file = _RemoteFile(owner)

    def __getattr__(self, method: str) -> Any:
        return partial(self._record, method)

    def record_call(
        self, key: object, model: str, digest: str, request: RequestRow, *args: Any, **kwargs: Any
    ) -> None:
        plain = _PlainRequest(request.messages, request.schema, request.tools, request.purpose)
        self._record("record_call", key, model, digest, plain, *args, **kwargs)
