"""The owner's side of a named runtime: lets other processes in, and serves each of them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from importlib import metadata
from operator import attrgetter
from typing import Any, NamedTuple

from townsim import protocol as p
from townsim.errors import RuntimeLost, TownsimError, UsageError
from townsim.protocol.types import Grants, Limits
from townsim.runtime.attach import ray_transport, socket_transport
from townsim.runtime.attach.code_sync import CodeBundle, CodeSync, bundle_of
from townsim.runtime.attach.rpc import RpcConnection, Transport
from townsim.runtime.backends import ray_start
from townsim.runtime.client import KernelClient
from townsim.runtime.leases import Lease
from townsim.runtime.results import waits
from townsim.runtime.watch import Interrupted, Watch, holding
from townsim.storage.journal import JournalRecord

_GRACE_SECONDS = 5


def versions() -> str:
    """Bytecode and messages pass between the processes, so these must be the same."""
    try:
        return f"Python {p.PYTHON} and townsim {metadata.version('townsim')}"
    except metadata.PackageNotFoundError:
        return f"Python {p.PYTHON} and townsim"


class Handshake(NamedTuple):
    """What an attached client learns of the runtime when it connects."""

    backend: str
    limits: Limits
    grants: Grants
    persistent: bool
    client_id: str
    """Marks the client's functions, since other processes have others of the same names."""


class Outcomes(NamedTuple):
    """The owner's answer to entries or to a question: each number with its encoded outcome."""

    outcomes: list[tuple[int, bytes]]
    bundles: int
    """How much code there is by now, so that the client knows whether to ask for more."""
    output: str = ""
    """The last of what a streamed cell printed."""


def pack_call(call: p.Call) -> bytes:
    return p.encode(p.Outcome(value=p.CallOut(0, [call])))


def unpack_call(data: bytes) -> p.Call:
    call_out = p.decode_outcome(data).value
    assert isinstance(call_out, p.CallOut)
    return call_out.calls[0]


def pack_result(result: p.Result) -> bytes:
    return p.encode(p.ResumeCell("", 0, [result]))


def unpack_result(data: bytes) -> p.Result:
    answer = p.decode_entry(data)
    assert isinstance(answer, p.ResumeCell)
    return answer.results[0]


class AttachServer:
    """The server through which other processes attach to a named runtime.

    It reserves the name before the runtime starts, so that a name in use is refused at no cost.
    """

    client: KernelClient
    code_sync: CodeSync

    def __init__(self, name: str, backend: str, address: str | None) -> None:
        socket_transport.check_runtime_name(name)
        if backend == "inline":
            raise UsageError(
                "an inline runtime cannot have a name: its objects are this process's own, so no "
                'other can attach to it. Use backend="process" or "ray".'
            )
        self.name = name
        self.bundles: list[CodeBundle] = []
        self._owner = os.getpid()
        self._connections: set[RpcConnection] = set()
        self._client_count = 0
        self._closed = False
        self._lock = threading.Lock()
        self._listener = socket_transport.Listener(name)
        self._cluster_name: ray_transport.ClusterName | None = None
        try:
            # A private Ray is all on this machine, where the socket serves without its token.
            if backend == "ray" and (ray := ray_start.connect(address)) and ray_start.is_shared():
                self._cluster_name = ray_transport.ClusterName(ray, name)
        except BaseException:
            self.close()
            raise

    def open(self, client: KernelClient) -> None:
        self.client = client
        with client.engine.lock:
            self.bundles.extend(map(bundle_of, client.marshaller.sent_definitions))
            self.code_sync = CodeSync(client.marshaller, self.bundles.append)
            client.marshaller.share(self.code_sync)
            client.send_code()
        client.closing.callback(self._close_runtime)
        self._listener.accept(self._admit)

    def _admit(self, transport: Transport) -> None:
        connection = RpcConnection(transport, "the attached process has gone.")
        with self._lock:
            if self._closed:
                transport.release()
                return
            self._connections.add(connection)
            self._client_count += 1
            handler = ClientHandler(
                self, connection, f"{self.client.marshaller.entries_at_open}.{self._client_count}"
            )

        def on_close() -> None:
            self._connections.discard(connection)
            handler.clean_up()

        connection.serve(handler, on_close)

    def _close_runtime(self) -> None:
        """Close once the running cell has ended, so that its client gets the outcome."""
        if os.getpid() == self._owner:
            engine = self.client.engine
            locked = engine.lock.acquire(timeout=engine.limits.time + _GRACE_SECONDS)
            engine.closed = True
            if locked:
                engine.lock.release()
            self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for connection in list(self._connections):
            connection.close(self.closed_message)
        if self._cluster_name is not None:
            self._cluster_name.close()
        self._listener.close()

    @property
    def closed_message(self) -> str:
        return f"the runtime {self.name!r} was closed by its owner."


class ClientHandler:
    """The RPC handler for one attached client: all that it can ask of the owner."""

    def __init__(self, server: AttachServer, connection: RpcConnection, client_id: str) -> None:
        self._server = server
        self._connection = connection
        self._client_id = client_id
        self._client = server.client
        self._engine = server.client.engine
        self._waiting: set[int] = set()
        self._kept: set[int] = set()
        self._watches: dict[int, Watch] = {}
        """The watches of the client's running cells, by the client's own numbers."""

    def handshake(self, theirs: str) -> Handshake:
        if theirs != versions():
            raise UsageError(
                f"the runtime {self._server.name!r} runs on {versions()}, and this process on "
                f"{theirs}. They must be the same."
            )
        client, engine = self._client, self._engine
        persistent = engine.journal.persistent
        return Handshake(client.backend, engine.limits, client.grants, persistent, self._client_id)

    def _check_open(self) -> None:
        if self._engine.closed:
            raise RuntimeLost(self._server.closed_message)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with holding(self._engine.lock):
            self._check_open()
            if self._connection.gone:  # nobody would answer its calls, or clean up after it
                raise RuntimeLost(self._connection.gone)
            yield

    def submit(self, encoded: list[bytes]) -> Outcomes:
        entries = [p.decode_entry(data) for data in encoded]

        def note(fresh: Sequence[JournalRecord]) -> None:
            for record in fresh:
                self._note(record)

        with self._locked():
            done = self._engine.submit(entries, note)
        return Outcomes([(x.number, p.encode(x.outcome)) for x in done], len(self._server.bundles))

    def submit_watched(self, encoded: list[bytes], ticket: int, streams: bool) -> Outcomes:
        """`submit`, for a cell that the client may `follow` meanwhile."""
        watch = self._watches[ticket] = Watch(streams=streams)
        try:
            return watch.run(self.submit, encoded)._replace(output=watch.take_output())
        except Interrupted:  # while it waited for its turn
            return Outcomes([], 0)
        finally:
            del self._watches[ticket]

    def follow(self, ticket: int, cancel: bool) -> str:
        """What a running cell has printed since the client last asked."""
        if (watch := self._watches.get(ticket)) is None:
            return ""
        if cancel:
            watch.cancel()
        return watch.take_output()

    def ask(self, encoded: bytes) -> Outcomes:
        query: Any = p.decode_batch(encoded)[0][1]
        with self._locked():
            outcome = self._engine.ask(query)
            self._hold(outcome.value)
        return Outcomes([(0, p.encode(outcome))], len(self._server.bundles))

    def _note(self, record: JournalRecord) -> None:
        entry, outcome = record.entry, record.outcome
        self._hold(outcome.value)
        if waits(record):
            self._waiting.add(getattr(entry, "cell", record.number))
        elif isinstance(entry, p.ResumeCell):
            self._waiting.discard(entry.cell)
        elif isinstance(entry, p.RefCell):
            self._kept.difference_update(entry.released)
        elif isinstance(entry, p.Bridge) and outcome.failure is None:
            self._client.dispatcher.elsewhere[entry.session, entry.name] = self._forward

    def _hold(self, value: object) -> None:
        """Pin what the client can now name, so that it outlasts a checkpoint."""
        if isinstance(value, p.Injected):
            self._engine.pinned.update(value.numbers)
            self._hold(value.found)
        elif isinstance(value, p.RefValue):
            if value.kind in ("entity", "kept"):
                (self._kept if value.kind == "kept" else self._engine.pinned).add(value.number)
            for item in value.items:
                self._hold(item)

    def clean_up(self) -> None:
        """Free what a departed client held. Its waiting cells would prevent all checkpoints."""
        with self._engine.lock, contextlib.suppress(TownsimError):
            self._client.released.extend(self._kept)
            for cell in sorted(self._waiting):
                self.abandon(cell)

    def abandon(self, cell: int) -> None:
        with self._engine.lock:
            if cell in self._engine.waiting:
                self._client.dispatcher.abandon(self._engine.waiting[cell])

    def add_bundle(self, bundle: CodeBundle) -> None:
        with self._locked():
            self._server.code_sync.learn(bundle)
            self._server.bundles.append(bundle)

    def bundles(self, start: int) -> list[CodeBundle]:
        return self._server.bundles[start:]

    async def _forward(self, call: p.Call, session: str) -> p.Result:
        """Have the client call one of its own bridges."""
        if self._connection.gone:
            message = f"{call.bridge} is not connected: the process that bridged it has gone"
            return p.Result(error="BridgeError", message=message)
        try:
            made = self._connection.begin("make", pack_call(call), session)
            return unpack_result(await asyncio.wrap_future(made))
        except RuntimeLost:
            message = (
                f"the process that bridged {call.bridge} went during {call.text}, so it may or "
                "may not have taken effect. It was not repeated"
            )
            return p.Result(error="OutcomeLost", message=message)

    def make(self, data: bytes, session: str) -> bytes | None:
        """Make a call for the client's cell. None if that is for the client itself to do."""
        call, dispatcher = unpack_call(data), self._client.dispatcher
        key = (call.session, call.bridge)
        forward = dispatcher.elsewhere.get(key)
        if forward == self._forward or (forward is None and key not in dispatcher.bridges):
            return None
        return pack_result(dispatcher.make_for_another(call, session))

    def last_number(self) -> int:
        return self._engine.journal.last_number

    def note_call(self, entry: int, position: int, text: str, result: bytes | None) -> None:
        made = None if result is None else unpack_result(result)
        self._check_open()
        self._engine.journal.note_call(entry, position, text, made)

    def leases(self) -> dict[str, Lease]:
        self._client.sessions.expire()
        return dict(self._client.sessions.leases)

    def open_session(self, name: str, ttl: float | None) -> Lease:
        with self._locked():
            return self._client.sessions.open(name, ttl)

    def use_session(self, name: str, lease: Lease) -> Lease:
        self._check_open()
        ours = self._client.sessions.leases.get(name, lease)
        self._client.sessions.use(name, ours if ours.serial == lease.serial else lease)
        return ours

    def close_session(self, name: str, reset: bool) -> None:
        with self._locked():
            if name in self._client.sessions.leases:  # another process may just have closed it
                self._client.sessions.close(name, reset=reset)

    def record(self, method: str, *args: Any, **kwargs: Any) -> Any:
        self._check_open()
        return attrgetter(method)(self._client.conversations)(*args, **kwargs)
