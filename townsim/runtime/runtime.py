"""`Runtime`: owns the shared objects, runs cells against them, and can persist in a run file."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from townsim import protocol as p
from townsim.errors import UsageError
from townsim.kernel.guard.policy import Guard, is_for_analysis
from townsim.kernel.kernel import define
from townsim.kernel.serialization.modules import SentModules, read_source
from townsim.protocol.types import Limits
from townsim.runtime import detached as detaching
from townsim.runtime.attach.client import attach
from townsim.runtime.attach.server import AttachServer
from townsim.runtime.backends.local import Backend, InlineBackend, ProcessBackend
from townsim.runtime.backends.ray_actor import RayBackend
from townsim.runtime.bridges import bridge_to
from townsim.runtime.client import KernelClient, value_of
from townsim.runtime.engine import Engine
from townsim.runtime.marshal.allowlist import recall_function
from townsim.runtime.marshal.marshaller import Marshaller
from townsim.runtime.options import BackendName, RuntimeOptions, own_modules
from townsim.runtime.ref import Address, Ref
from townsim.runtime.results import CellResult
from townsim.runtime.session import Law, Session, inject
from townsim.storage.approvals import held_cell
from townsim.storage.file import RunFile
from townsim.storage.journal import FileJournal, Journal, JournalRecord, read_definitions
from townsim.storage.model_calls import Conversations
from townsim.util import PathLike

T = TypeVar("T")

_INLINE_CANNOT = (
    "the time limit inside one long call of C code, or a sleep outside the main thread",
    "recovery: a crash of the kernel is a crash of your program",
    "the order of a plain set of text or of injected entities, which depends on this process",
    "the memory limit",
    "confinement by the operating system, and the audit of threads that a cell starts",
)

log = logging.getLogger("townsim.runs")


class Runtime:
    """One live Python runtime that many sessions share.

    `backend` is where it runs: in a Ray actor's kernel process, in a child `process`, or `inline`
    in this one. With `address`, the actor is placed on that Ray cluster. With `path`, all that is
    committed is kept in that file, and a later process that names it carries on from there.
    Reopening a file runs the code that is stored in it. With `name`, other processes can `attach`.
    A `detached` runtime lives on the cluster until `stop`, and this process only attaches to it.

    Cells can import safe standard modules, `packages` and the packages of injected objects. Their
    files are in the folder `workspace`, if there is one. `guard` holds the rules and other grants.
    """

    name: str | None = None
    """The name by which other processes attach to it."""

    def __init__(
        self,
        backend: BackendName = "ray",
        *,
        name: str | None = None,
        address: str | None = None,
        seed: int | None = None,
        limits: Limits | None = None,
        path: PathLike | None = None,
        packages: Iterable[str] = (),
        workspace: PathLike | None = None,
        guard: Guard | None = None,
        detached: bool = False,
    ) -> None:
        options = RuntimeOptions(
            backend=backend,
            address=address,
            name=name,
            seed=seed,
            limits=limits,
            packages=packages,
            workspace=workspace,
            guard=guard,
        )
        if detached:
            self._start_detached(path, options)
            return
        with serving(options, lambda: self):
            if path is None:
                self._start(new_client(options, Journal()), options)
            else:
                self._open_path(path, options)

    @classmethod
    def attach(cls, name: str, address: str | None = None) -> Self:
        """Use the runtime that another process has opened with this `name`.

        It is looked for on the Ray cluster at `address`. With none: on the cluster that this
        process already uses, as a Ray task does, and then on this machine. Closing it only
        detaches.
        """
        options = RuntimeOptions(address=address)
        runtime = cls.__new__(cls)
        runtime._start(attach(name, options.address), options)
        runtime.name = name
        return runtime

    @staticmethod
    def stop(name: str, address: str | None = None) -> None:
        """Close the detached runtime or simulation of this `name`. Its file stays."""
        detaching.stop(name, address)

    def _start_detached(self, path: PathLike | None, options: RuntimeOptions) -> None:
        if path is None:
            raise UsageError("a detached runtime needs a path: Ray restarts it from that file.")
        file = os.path.abspath(os.path.expanduser(path))
        program = partial(_keep_open, file, options.in_an_actor())
        launch = detaching.prepare(options, file, program)
        launch.start()
        self._start(attach(launch.name, options.address), options)
        self.name = launch.name

    def _start(self, client: KernelClient, options: RuntimeOptions) -> None:
        self._client = client
        self._orchestrator = Session(client, p.ORCHESTRATOR)
        self.backend = client.backend
        self.limits = client.engine.limits
        try:
            client.engine.start()
            if modules := list(own_modules(options.packages)):
                client.marshaller.modules_met.extend(modules)
                client.send_code()
            if is_for_analysis(options.access.policy.rules):
                self._warn_if_unconfined()
        except BaseException:
            client.close()
            raise

    def _warn_if_unconfined(self) -> None:
        """With `os` and `pickle` at hand, only the operating system holds a cell back."""
        if not {"landlock", "seccomp"}.issubset(self.layers):
            inline = 'backend="inline" has none; use "process"'
            log.warning(
                "Guard.for_analysis() relies on the operating system's confinement, which is "
                "missing here (%s). Cells can reach your files, keys and network. For code that "
                "you do not trust, use a container.",
                inline if self.backend == "inline" else "; ".join(self.unenforced) or "it is off",
            )

    def _open_path(self, path: PathLike, options: RuntimeOptions) -> None:
        existing = Path(path).expanduser()
        fresh = not existing.exists() or (existing.is_file() and not existing.stat().st_size)
        file = (
            RunFile.create(path, "", overwrite=existing.exists())
            if fresh
            else RunFile.reopen(path, "runtime")
        )
        try:
            options = options.continuing(file.settings(), path)
            current_code = _in_this_program(read_definitions(file.query))
            self._restore(FileJournal(file, simulation=False), options, current_code)
            if fresh:
                file.publish()
        except BaseException:
            file.close()
            raise

    def _restore(
        self, journal: FileJournal, options: RuntimeOptions, current_code: list[Any]
    ) -> None:
        """Start a kernel with what a run file holds. `current_code` replaces the stored code."""
        client = new_client(options, journal)
        if not journal.simulation:
            journal.file.set(kind="runtime", seed=options.seed, limits=asdict(client.engine.limits))
        journal.file.set(**options.access.settings)
        _adopt_stored_code(client, journal, current_code)
        self._start(client, options)
        client.conversations = Conversations(journal.file)
        try:
            for waiting in client.waiting_cells:
                agent, call_out = p.author_of(waiting.entry), waiting.outcome.value
                held = held_cell(journal.file, agent) if agent in self.sessions else None
                if held and isinstance(call_out, p.CallOut) and held.number == call_out.cell:
                    log.warning("%s waits for an approval. Give it its task again to go on.", agent)
                elif not getattr(waiting.entry, "scheduled", False):  # a tick resumes its own cells
                    log.warning(
                        "Cell %d was waiting for a call, whose outcome is lost.", waiting.number
                    )
                    client.abandon(waiting)
            if journal.replacement is not None:
                accepted, journal.replacement = journal.replacement, None
                journal.append([accepted])
                client.checkpoint()
        except BaseException:
            client.close()
            raise

    @cached_property
    def _protection(self) -> p.Protection:
        return value_of(self._client.ask(p.Protections()), p.Protection)

    @property
    def layers(self) -> tuple[str, ...]:
        """Which of `rules`, `audit`, `landlock` and `seccomp` are active where the kernel runs."""
        return tuple(self._protection.layers)

    @property
    def unenforced(self) -> tuple[str, ...]:
        """The guarantees that this backend, or the kernel's machine, cannot give."""
        return _INLINE_CANNOT if self.backend == "inline" else tuple(self._protection.gaps)

    def inject(
        self,
        name: str,
        value: Any,
        description: str = "",
        *,
        read_only: bool = False,
        actions: bool | Iterable[str] = False,
        laws: Iterable[Law] = (),
    ) -> Any:
        """Share an object with every session, and return a live `Ref` to it.

        With `read_only`, a cell that changes it is refused, unless its session is an admin.
        With `actions`, sessions change it only through its public methods, or the listed ones, and
        each of those is atomic. Each of the `laws` takes the object, and must return True after
        every change to it.
        """
        return inject(self._client, None, name, value, description, read_only, actions, laws)

    def bridge(
        self,
        name: str,
        obj: Any,
        description: str = "",
        *,
        methods: Iterable[str] | None = None,
        threads: bool | None = None,
        timeout: float | None = None,
    ) -> None:
        """Let every session call a function, or an object's methods, which stay in this process.

        `methods` is the allowlist; by default, all public ones. With `threads=False`, calls are
        made in the thread that waits for the cell, which is the default only for SQLite.
        A call that takes over `timeout` seconds raises TimeoutError in the cell.
        """
        self._client.bridge(bridge_to(name, obj, description, None, methods, threads, timeout))

    @overload
    def retrieve(self, name: str | Ref, kind: type[T], *, trust: bool = False) -> T: ...
    @overload
    def retrieve(self, name: str | Ref, kind: Any = None, *, trust: bool = False) -> Any: ...
    def retrieve(self, name: str | Ref, kind: Any = None, *, trust: bool = False) -> Any:
        """A copy of a shared object or of an orchestrator's variable, checked against `kind`.

        Only with `trust` may it hold code that a cell wrote, which then runs in this process.
        """
        return self._orchestrator.retrieve(name, kind, trust=trust)

    def execute(self, code: str) -> CellResult:
        """Run one cell in the orchestrator's own session, which may do anything."""
        return self._orchestrator.execute(code)

    def session(
        self, name: str, /, *, admin: bool = False, ttl: float | None = None, **variables: Any
    ) -> Session:
        """The session of this name, opened if there is none, with these variables set in it.

        An entity given as `me` is the session's own: it may use its actions and read its private
        fields. With `admin`, it has the orchestrator's rights. With `ttl`, it is closed once it has
        not been used for that many seconds.
        """
        if not isinstance(name, str) or not name.isprintable() or name != name.strip() or not name:
            raise UsageError(f"{name!r} cannot be a session's name.")
        if name == p.ORCHESTRATOR:
            raise UsageError(f"{name!r} is the runtime's own session. Choose another name.")
        if ttl is not None and (type(ttl) not in (int, float) or not ttl > 0):
            raise UsageError(f"ttl must be a positive number of seconds, not {ttl!r}.")
        self._client.sessions.expire()
        record = self._client.send(variables, lambda payload: p.OpenSession(name, payload, admin))
        value_of(record.outcome, p.Injected)
        return Session(self._client, name, self._client.sessions.open(name, ttl))

    @property
    def sessions(self) -> list[str]:
        """The names of the sessions that `session` has opened, and that are still open."""
        self._client.sessions.expire()
        return list(self._client.sessions.leases)

    @property
    def names(self) -> list[str]:
        """The shared names."""
        return list(Ref(Address(self._client, ("names", None), "names")))

    def ref(self, name: str) -> Any:
        """A live `Ref` to a shared object, as `inject` returned."""
        address = Address(self._client, ("name", name, ""), name)
        return Ref(address.anchored(self._client.look("value", address)))

    def close(self) -> None:
        """End the kernel, or detach from another's. This also happens when the program ends."""
        try:
            if self._client.conversations is not None:
                self._client.engine.checkpoint_at_rest()
        finally:
            self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def __repr__(self) -> str:
        name = f", name={self.name!r}" if self.name else ""
        return f"Runtime({self.backend!r}{name}{', closed' if self._client.closed else ''})"


def _keep_open(
    path: str, options: RuntimeOptions, report: Callable[[str], None], stopping: threading.Event
) -> None:
    """The program of a detached runtime's actor."""
    runtime = Runtime.__new__(Runtime)
    with serving(options, lambda: runtime):
        runtime._open_path(path, options)
    with runtime:
        report("open")
        stopping.wait()
    report("closed")


def open_runtime(journal: FileJournal, options: RuntimeOptions, current_code: list[Any]) -> Runtime:
    """A `Runtime` over a run file that is already open, with the seed and limits stored in it.

    The classes and modules in `current_code` replace the stored ones of the same names. Closing the
    runtime closes the file. `client_of(runtime).conversations` is the file's log of model calls.
    For `options.name` to take effect, call this inside `serving`.
    """
    runtime = Runtime.__new__(Runtime)
    file = journal.file
    runtime._restore(journal, options.continuing(file.settings(), file.path), current_code)
    return runtime


@contextmanager
def serving(options: RuntimeOptions, opened: Callable[[], Runtime]) -> Iterator[None]:
    """Reserve the runtime's name while the block opens it, and then let other processes attach."""
    if options.name is None:
        yield
        return
    server = AttachServer(options.name, options.backend, options.address)
    try:
        yield
        runtime = opened()
        runtime.name = options.name
        server.open(runtime._client)
    except BaseException:
        server.close()
        raise


def new_client(options: RuntimeOptions, journal: Journal) -> KernelClient:
    """A client for a new kernel, which will start with whatever the journal holds."""
    seed, limits = options.seed or 0, options.limits or Limits()
    backend, policy = options.backend, options.access.policy
    paths = [os.path.abspath(path) for path in sys.path]
    config = p.Config(seed, limits, journal.rules, paths, policy, os.getcwd())
    marshaller = Marshaller(by_reference=backend == "inline", recorded=journal.persistent)
    host: Backend
    if backend == "inline":
        host = InlineBackend(config, marshaller.catalog)
    elif backend == "process":
        host = ProcessBackend(config)
    else:
        host = RayBackend(config, options.address)
    return KernelClient(Engine(host, limits, journal), marshaller, backend, policy.grants)


def _adopt_stored_code(client: KernelClient, journal: FileJournal, current_code: list[Any]) -> None:
    """Tell the client which code the run file holds, so that none of it is sent again."""
    stored = read_definitions(journal.file.query)
    marshaller = client.marshaller
    marshaller.entries_at_open = journal.last_number
    replacement = marshaller.definitions_of(current_code) if stored else None
    if replacement is not None:
        replacement.replaces = True
        number = journal.last_number + 1
        journal.replacement = JournalRecord(number, replacement, p.encode(replacement), p.Outcome())
    definitions = [x.entry for x in stored if isinstance(x.entry, p.Define)]
    modules = [source.name for entry in definitions for source in entry.modules]
    marshaller.sent_definitions.extend([*filter(None, [replacement]), *definitions])
    client.skills_sent.update(skill.digest for entry in definitions for skill in entry.skills)
    marshaller.modules_sent.update(modules)
    marshaller.registry.modules.update(modules)
    marshaller.registry.stored.update(name for entry in definitions for name in entry.names)
    marshaller.registry.recall = partial(recall_function, journal.file.query, marshaller.catalog)

    def load_stored_code() -> None:
        loaded = SentModules()
        for entry in definitions:
            define(entry, marshaller.catalog, loaded, in_host=True)

    marshaller.catalog.fallback = load_stored_code if definitions else None


def _in_this_program(stored: list[JournalRecord]) -> list[Any]:
    """The program's own versions of the stored classes and modules, where they may be newer."""
    found: dict[str, Any] = {}
    texts: dict[str, str] = {}
    for record in stored:
        assert isinstance(record.entry, p.Define)
        for source in record.entry.modules:
            texts.setdefault(source.name, source.text)
        for name in record.entry.names:
            thing = vars(sys.modules["__main__"]).get(name.removeprefix("__main__:"))
            if name.startswith("__main__:") and isinstance(thing, type):
                found[name] = thing
    for name, text in texts.items():
        path = getattr(sys.modules.get(name), "__file__", None)
        if path and read_source(path) not in (None, text):
            found[name] = sys.modules[name]
    return list(found.values())
