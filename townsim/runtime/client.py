"""`KernelClient`: the one interface to a kernel, for `Runtime` and for the layers above."""

import builtins
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import msgspec

from townsim import protocol as p
from townsim.errors import CellFailed, LawBroken, Refused, TownsimError, UsageError, WrongType
from townsim.kernel.simulation.large_setup import parts_after
from townsim.protocol.names import SAVING
from townsim.protocol.types import Grants
from townsim.runtime.bridges import Bridge, CallRecord, Gate
from townsim.runtime.dispatcher import CallDispatcher, Observer, Serve
from townsim.runtime.engine import Engine
from townsim.runtime.event_loop import Blocking
from townsim.runtime.leases import Lease, SessionRegistry
from townsim.runtime.marshal.marshaller import Marshaller
from townsim.runtime.ref import Address
from townsim.runtime.results import CellResult
from townsim.runtime.watch import check_cancelled, holding
from townsim.state.arguments import TypeCheck
from townsim.storage.journal import JournalRecord
from townsim.storage.model_calls import Conversations
from townsim.util import is_type

T = TypeVar("T")

on_use: ContextVar[Callable[["KernelClient"], None] | None] = ContextVar("on_use", default=None)
"""What is told whenever code in this context uses a runtime through a Ref or a session."""

_LOOKUPS = ("AttributeError", "KeyError", "IndexError", "TypeError")


class _ResultHandle:
    """A token that lives as long as some Ref leads to a call's result."""


def raised(failure: p.Failure) -> TownsimError:
    """The error for a failure of the orchestrator's own."""
    for kind in (LawBroken, Refused, UsageError):
        if failure.kind == kind.__name__:
            return kind(failure.message.removeprefix(f"{failure.kind}: "))
    return CellFailed(failure.message)


def value_of(outcome: p.Outcome, kind: type[T]) -> T:
    if outcome.failure is not None:
        raise raised(outcome.failure)
    if not isinstance(outcome.value, kind):
        raise CellFailed(f"the kernel answered with a {type(outcome.value).__name__}.")
    return outcome.value


def check_type(name: str, kind: Any) -> None:
    """Refuse a `kind` that is no type, against which pydantic would let every value pass."""
    if not (kind is None or is_type(kind)):
        raise UsageError(f"{name} must be a type, such as int or list[str], not {kind!r:.60}.")


def check_trust(trust: object) -> None:
    if type(trust) is not bool:
        raise UsageError(f"trust must be True or False, not {trust!r:.60}.")


class KernelClient:
    """The host's handle on one kernel, shared by a `Runtime`, its Sessions and its Refs.

    Agents, orchestrators and the CLI get it from `client_of`, and use its methods and its
    `backend`, `grants`, `skills_sent` and `conversations`. The `engine`, `marshaller`, `dispatcher`
    and `sessions` behind it are for this package alone. The kernel ends when the client is closed
    or collected.
    """

    def __init__(
        self,
        engine: Engine,
        marshaller: Marshaller,
        backend: str,
        grants: Grants,
        sessions: SessionRegistry | None = None,
        dispatcher: CallDispatcher | None = None,
    ) -> None:
        self.backend = backend
        self.grants = grants
        self.skills_sent: set[str] = set()
        """The digests of the skills that the kernel has."""
        self.sessions = sessions or SessionRegistry(engine)
        self.engine = engine
        self.marshaller = marshaller
        self.pinned = engine.pinned
        self.dispatcher = dispatcher or CallDispatcher(engine, marshaller)
        self.released: list[int] = []
        """The call results that no Ref leads to any more, for the kernel to drop."""
        self.conversations: Conversations | None = None
        """Where agents record their model calls and messages. None without a run file."""
        self.closing = ExitStack()
        self.closing.callback(engine.close)
        self._finalizer = weakref.finalize(self, self.closing.close)

    @property
    def closed(self) -> bool:
        return self.engine.closed

    def check_open(self) -> None:
        self.engine.check_open()

    @property
    def last_number(self) -> int:
        """The number of the latest entry."""
        return self.engine.journal.last_number

    @property
    def waiting_cells(self) -> list[JournalRecord]:
        """The latest segment of each cell that waits for a call out."""
        return list(self.engine.waiting.values())

    @property
    def bridged_names(self) -> set[str]:
        return {name for _, name in self.dispatcher.bridges}

    def submit(
        self, entries: Sequence[p.AnyEntry], listener: Callable[[Any], Any] | None = None
    ) -> list[JournalRecord]:
        """Number the entries, run them in order and journal their outcomes."""
        check_cancelled()
        return self.dispatcher.submit(entries, listener)

    def ask(self, query: p.Question) -> p.Outcome:
        """Put a question that changes nothing, and that the journal does not keep."""
        with holding(self.engine.lock):
            return self.engine.ask(query)

    def pin(self, entities: Iterable[int]) -> None:
        """Keep these entities, by number, even when nothing in the world leads to them."""
        self.pinned.update(entities)

    def checkpoint(self, after: int = 0) -> None:
        """Make a checkpoint, unless fewer entries than `after` have followed the last one."""
        if self.last_number - self.engine.checkpointed >= after:
            self.engine.checkpoint()

    def set_up(self, world: str, agents: int, settings: dict[str, Any]) -> JournalRecord:
        """Make a simulation's world. Returns the entry without its changes, which may be many."""
        with self.engine.lock:  # nothing may come between a large setup and its parts
            done = self.send(settings, lambda payload: p.Setup(world, agents, payload))
            parts = parts_after(done.outcome.effects, self.engine.journal.rules)
            done = done._replace(outcome=p.Outcome(done.outcome.failure, done.outcome.output))
            for part in parts:
                if (recorded := self.engine.submit([part])[0]).outcome.failure is not None:
                    return recorded
            return done

    def saved_entities(self) -> bytes:
        """The entities and tracked objects as a checkpoint has them. Empty while a cell waits."""
        with self.engine.lock:
            snapshot = None if self.waiting_cells else self.ask(p.Save()).value
            if not isinstance(snapshot, p.Snapshot):
                return b""
            rows = (row.data for page in self.engine.pages() for row in page.rows)
            return b"".join([*rows, snapshot.entities])

    def bridge(self, bridge: Bridge, *, named: bool = True) -> None:
        """Serve calls to a bridge. Unless it is `named`, only the kernel's helpers can call it."""
        if named:
            self.dispatcher.connect(bridge)
        else:
            self.dispatcher.bridges[bridge.spec.session, bridge.spec.name] = bridge

    def open_like(self, original: str, name: str) -> None:
        """Open a session with another's rights, given objects and bridges."""
        opened = self.send({}, lambda payload: p.OpenSession(name, payload, like=original))
        value_of(opened.outcome, p.Injected)
        for (session, _), bridge in list(self.dispatcher.bridges.items()):
            if session == original and not bridge.spec.role and bridge.spec.name != SAVING:
                spec = msgspec.structs.replace(bridge.spec, session=name)
                self.bridge(dataclasses.replace(bridge, spec=spec))

    def execute(self, cell: p.Cell, listener: Callable[[object], None] | None = None) -> CellResult:
        """Run a cell to its end, answering its calls out."""
        if notify := on_use.get():
            notify(self)
        return self.dispatcher.run(cell, listener)

    def begin(self, segments: list[JournalRecord], cell: p.Cell) -> None:
        """Run a cell's first segment. It is added to `segments` even if this call is cancelled."""
        self.dispatcher.advance(segments, cell)

    async def finish(
        self,
        segments: list[JournalRecord],
        blocking: Blocking,
        serve: Serve | None = None,
        record: CallRecord | None = None,
        gate: Gate | None = None,
        observer: Observer | None = None,
    ) -> CellResult:
        """Answer the calls of a cell that has begun, until it ends."""
        return await self.dispatcher.finish(segments, blocking, serve, record, gate, observer)

    async def answer(
        self, waiting: JournalRecord, blocking: Blocking, serve: Serve | None, *, alone: bool
    ) -> p.ResumeCell:
        """Make the calls that a cell waits for. The result is the entry that resumes it."""
        return await self.dispatcher.answer(waiting, blocking, serve, alone=alone)

    def abandon(self, waiting: JournalRecord) -> None:
        """End a waiting cell without answering it."""
        self.dispatcher.abandon(waiting)

    def is_open(self, session: "_HasLease") -> bool:
        """Whether a session is open. One that was closed stays so, even if its name is reused."""
        return not self.closed and self.sessions.leases.get(session.name) is session._lease

    def resets_of(self, session: "_HasLease") -> int:
        """How often a session has been reset."""
        return session._lease.resets if session._lease else 0

    def name_of(self, cls: type) -> str | None:
        """The name by which the kernel knows a class."""
        return self.marshaller.catalog.name_of(cls)

    def definitions_of(self, code: list[Any]) -> p.Define | None:
        """The entry that would give a kernel these classes and modules."""
        return self.marshaller.definitions_of(code)

    def start_replay(self) -> None:
        """Start a kernel that makes no checkpoints."""
        self.engine.automatic_checkpoints = False
        self.engine.start()

    def replay(self, recorded: Sequence[JournalRecord]) -> list[JournalRecord]:
        """Run consecutive recorded entries again, under the numbers that they had.

        A stopped entry comes alone. It is not run, but the kernel is told of it.
        """
        if (failure := recorded[0].outcome.failure) is not None and failure.stopped:
            self.engine.ask(p.Redo(recorded[0].entry, p.Outcome(failure), run=False))
            return list(recorded)
        self.engine.journal.last_number = recorded[0].number - 1
        return self.engine.submit([record.entry for record in recorded])

    def close(self) -> None:
        self._finalizer()

    def send(
        self, values: dict[str, Any], entry: Callable[[p.Payload], p.AnyEntry]
    ) -> JournalRecord:
        """Submit an entry that carries objects, after the code that they need."""
        if notify := on_use.get():
            notify(self)
        with self.engine.lock:
            payload, entities = self.marshaller.pack(values)
            self.send_code()
            [record] = self.engine.submit([entry(payload)])
            if isinstance(arrived := record.outcome.value, p.Injected):
                self.marshaller.numbers.update(zip(entities, arrived.numbers, strict=True))
                self.pinned.update(arrived.numbers)
            return record

    def send_code(self) -> None:
        """Give the kernel the code that packed objects need, and that it does not have."""
        self.marshaller.send_code(self.engine)

    def _ask(
        self, query: Callable[[p.Payload], p.RefQuery | p.Retrieve], **values: Any
    ) -> p.Outcome:
        if notify := on_use.get():
            notify(self)
        with self.engine.lock:
            payload = self.marshaller.pack(values).payload
            self.send_code()
            return self.engine.ask(query(payload))

    def look(self, question: str, address: Address, other: Any = None) -> p.RefValue:
        """Answer a Ref's question, such as `value` or `len`, about the object at an address."""
        outcome = self._ask(
            lambda payload: p.RefQuery(question, payload), subject=address, other=other
        )
        failure = outcome.failure
        if failure is not None and failure.kind in _LOOKUPS:
            raise getattr(builtins, failure.kind)(failure.message.removeprefix(f"{failure.kind}: "))
        return value_of(outcome, p.RefValue)

    def run(self, source: str, values: dict[str, Any]) -> p.RefValue:
        """Run a Ref's assignment or call as a cell of the orchestrator."""
        released = [self.released.pop() for _ in range(len(self.released))]
        record = self.send(values, lambda payload: p.RefCell(source, payload, released))
        if record.outcome.output:
            print(record.outcome.output, end="")
        return value_of(record.outcome, p.Injected).found or p.RefValue("scalar")

    def keep(self, found: p.RefValue) -> object:
        """A handle that keeps a call's result in the kernel for as long as it lives."""
        handle = _ResultHandle()
        weakref.finalize(handle, self.released.append, found.number)
        return handle

    def retrieve(
        self, address: Address, kind: Any, from_json: bool = False, trust: bool = False
    ) -> Any:
        """A copy of the object at an address, checked against `kind`."""
        check_trust(trust)
        check_type("kind", kind)
        outcome = self._ask(p.Retrieve, subject=address)
        if outcome.failure is not None and outcome.failure.kind != "UsageError":
            raise UsageError(f"{address.label} cannot be retrieved: {outcome.failure.message}")
        payload = value_of(outcome, p.Payload)
        try:
            value = self.marshaller.unpack(payload, trust=trust)
        except UsageError as error:
            raise UsageError(f"{address.label} cannot be retrieved: {error}") from error.__cause__
        if kind is not None:
            try:
                return TypeCheck(kind)(value) if from_json else TypeCheck(kind).exactly(value)
            except TypeError as error:
                raise WrongType(f"{address.label} {error}.") from None
        return value


class _HasClient(Protocol):
    """A `Runtime` or a `Session`."""

    _client: KernelClient


class _HasLease(_HasClient, Protocol):
    """A `Session`."""

    name: str
    _lease: Lease | None


def client_of(owner: _HasClient) -> KernelClient:
    """The client behind a `Runtime` or a `Session`, for the layers above. Users have no need."""
    return owner._client


def renewed_client(session: _HasLease) -> KernelClient:
    """The client behind a session that is about to be used. Raises if the session has ended."""
    client = session._client
    client.engine.check_open()
    if session._lease is not None:
        client.sessions.use(session.name, session._lease)
    return client
