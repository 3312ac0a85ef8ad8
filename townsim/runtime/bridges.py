"""Bridges: the host's objects and functions that cells may call, and how one is called."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

from townsim import protocol as p
from townsim.errors import UsageError
from townsim.runtime.event_loop import in_thread
from townsim.state.arguments import type_text
from townsim.state.codec.encoding import valid_text
from townsim.util import signature_of

MAX_ROWS = 1_000_000
"""Rows of a cursor, or items of an iterator, that one call may return."""
_DATABASE_METHODS = ("execute", "executemany", "commit", "rollback")
_TO_CANCEL = 1.0
"""Seconds that an async function has to clean up, once it is cancelled."""

log = logging.getLogger("townsim.runtime")


@dataclass(frozen=True)
class Bridge:
    """The host's functions behind one bridged name, and their description for the kernel."""

    functions: Mapping[str, Callable[..., Any]]
    """By method name. A bridged function has the one name ``""``."""
    threads: bool
    spec: p.Bridge
    timeout: float | None = None
    """Seconds that one call may take."""


def tool_name(call: p.Call) -> str:
    """A call's tool, or its bridge and method."""
    return ".".join(filter(None, [call.bridge, call.method])).removeprefix("tools.")


def lost_outcome(call: str) -> p.Result:
    """The answer to a call that an earlier process began, and never saw end."""
    message = (
        f"the host died during {call}, so it may or may not have taken effect. It was not repeated"
    )
    log.warning("%s.", message[0].upper() + message[1:])
    return p.Result(error="OutcomeLost", message=message)


class CallRecord(Protocol):
    """A record of outside calls that outlives the runtime, such as a pipeline keeps."""

    def recall(
        self, session: str, call: p.Call, arguments: Any
    ) -> p.Result | dict[str, Any] | None:
        """The error or the values with which to answer a call. None if it is to be made."""

    def begin(self, session: str, call: p.Call, arguments: Any) -> int:
        """Store that a call is about to be made. Returns its number, for `end`."""

    def end(self, number: int, result: p.Result, values: Callable[[], dict[str, Any]]) -> None:
        """Store how a call ended. `values` unpacks a result that is no error."""


Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class EditedCall(NamedTuple):
    """What to call with, in place of the arguments that a cell gave."""

    arguments: Arguments
    text: str


Gate = Callable[
    [p.Call, Callable[..., Any] | None, Callable[[], Arguments]],
    Awaitable[p.Result | EditedCall | None],
]
"""Decides on a call, given its function and a way to unpack its arguments. None lets it be made,
and a result answers it in its stead."""


class Toolbox(ABC):
    """A set of tools that is bridged as the functions it lists, not as its own methods."""

    @abstractmethod
    def functions(self) -> dict[str, Callable[..., Any]]: ...

    @abstractmethod
    def description(self) -> str: ...


Tools = Sequence[Callable[..., Any] | Toolbox] | Mapping[str, Callable[..., Any] | Toolbox]


def tool_functions(tools: Tools) -> Iterator[tuple[str, Any]]:
    """Each function with its name. A toolbox's name in a dict goes before its functions' names."""
    if callable(tools) or isinstance(tools, Toolbox):
        raise UsageError("tools is a list of functions, even of one.")
    named = ((getattr(tool, "__name__", ""), tool) for tool in tools)
    for name, tool in tools.items() if isinstance(tools, Mapping) else named:
        if isinstance(tool, Toolbox):
            for own, function in tool.functions().items():
                yield f"{name}_{own}" if name else own, function
        else:
            yield name, tool


def _method(name: str, function: Callable[..., Any]) -> p.Method:
    def text(hint: Any) -> str:
        return "" if hint is inspect.Parameter.empty else type_text(hint)

    def default(value: Any) -> str:
        simple = type(value) in (str, int, float, bool, type(None))
        return "" if value is inspect.Parameter.empty else repr(value) if simple else "..."

    doc = valid_text(inspect.getdoc(getattr(function, "func", function)) or "")
    try:
        signature = signature_of(function)
    except (TypeError, ValueError):
        return p.Method(name, [("args", inspect.Parameter.VAR_POSITIONAL, "", "")], "", doc)
    parameters = [
        (each.name, int(each.kind), text(each.annotation), default(each.default))
        for each in signature.parameters.values()
    ]
    return p.Method(name, parameters, text(signature.return_annotation), doc)


def _public_methods(obj: Any) -> list[str]:
    """The names of an object's public methods, found without running any property."""
    members = ((name, inspect.getattr_static(obj, name, None)) for name in dir(obj))
    return [name for name, member in members if name[0] != "_" and inspect.isroutine(member)]


def holds_sqlite(value: Any, depth: int = 3) -> bool:
    """Whether a value holds an SQLite connection, which works only in the thread that made it."""
    return any(True for _ in _connections_in(value, depth))


def _connections_in(value: Any, depth: int = 3) -> Iterator[sqlite3.Connection]:
    if isinstance(value, sqlite3.Connection):
        yield value
        return
    if not depth or inspect.ismodule(value) or isinstance(value, type):
        return
    parts: Iterable[Any]
    if inspect.isfunction(value):
        parts = []
        with contextlib.suppress(ValueError):
            found = inspect.getclosurevars(value)
            parts = [
                *found.nonlocals.values(),
                *found.globals.values(),
                *(value.__defaults__ or ()),
            ]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isroutine(value):
        parts = [getattr(value, "__self__", None)]
    else:
        parts = list(getattr(value, "__dict__", {}).values())
    for part in parts:
        yield from _connections_in(part, depth - 1)


def _chosen(box: Toolbox, names: Iterable[str] | None) -> dict[str, Callable[..., Any]]:
    listed = box.functions()
    wanted = list(listed if names is None else [names] if isinstance(names, str) else names)
    for name in wanted:
        if name not in listed:
            raise UsageError(f"{box!r} has no tool {name!r}. It has: {', '.join(listed)}.")
    if not wanted:
        raise UsageError(f"{box!r} has no tools to bridge.")
    return {name: listed[name] for name in wanted}


def bridge_to(
    name: str,
    obj: Any,
    description: str,
    session: str | None,
    methods: Iterable[str] | None,
    threads: bool | None,
    timeout: float | None,
) -> Bridge:
    if isinstance(obj, Toolbox):
        chosen, about = _chosen(obj, methods), description or obj.description()
        return bridge_of(name, chosen, type(obj).__name__, about, session, threads, timeout)
    is_database = all(callable(inspect.getattr_static(obj, n, None)) for n in ("execute", "cursor"))
    if methods is None and callable(obj) and not is_database:
        functions, kind = {"": obj}, ""
    else:
        if isinstance(methods, str):
            methods = [methods]
        elif methods is None:
            usual = [name for name in _DATABASE_METHODS if hasattr(obj, name)]
            methods = usual if is_database else _public_methods(obj)
        functions = {method: getattr(obj, method, None) for method in methods}
        kind = type(obj).__name__
    for method, function in functions.items():
        if not callable(function):
            raise UsageError(f"a {type(obj).__name__} has no method {method!r} to bridge.")
    if not functions:
        raise UsageError(f"{name} has no methods to bridge. For data, use inject.")
    return bridge_of(
        name, functions, kind, description, session, threads, timeout, is_database=is_database
    )


def bridge_of(
    name: str,
    functions: Mapping[str, Callable[..., Any]],
    kind: str,
    description: str,
    session: str | None,
    threads: bool | None = None,
    timeout: float | None = None,
    *,
    is_database: bool = False,
) -> Bridge:
    described = [_method(method, function) for method, function in functions.items()]
    spec = p.Bridge(name, kind, described, session, valid_text(description), is_database)
    check_timeout("timeout", timeout)
    if threads is None:
        threads = not any(map(holds_sqlite, functions.values()))
    elif timeout and not threads:
        for function in functions.values():
            if not (inspect.iscoroutinefunction(function) or holds_sqlite(function)):
                raise UsageError(
                    f"{name} cannot have both a timeout and threads=False: a blocking call can be "
                    "given up only if it has a thread of its own."
                )
    return Bridge(functions, threads, spec, timeout)


def check_timeout(name: str, seconds: object) -> None:
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and 0 < seconds <= 10**9):  # type: ignore[operator]
        raise UsageError(f"{name} must be a positive number of seconds or None, not {seconds!r}.")


def _limited(items: Iterable[Any]) -> list[Any]:
    found = list(islice(items, MAX_ROWS + 1))
    if len(found) > MAX_ROWS:
        raise OverflowError(f"the call gave more than {MAX_ROWS:,} rows. Ask for fewer")
    return found


def sendable(value: Any) -> dict[str, Any]:
    """A call's result for the kernel. A cursor or an iterator is replaced by what it yields."""
    if all(hasattr(type(value), name) for name in ("fetchone", "description", "rowcount")):
        columns = value.description and [tuple(column) for column in value.description]
        rows = _limited(iter(value.fetchone, None)) if columns else []
        rows = [row if isinstance(row, dict) else tuple(row) for row in rows]
        return {"table": (rows, columns, value.rowcount, getattr(value, "lastrowid", None))}
    return {"value": _limited(value) if isinstance(value, Iterator) else value}


async def invoke(
    bridge: Bridge, method: str, args: Any, kwargs: Any, *, alone: bool
) -> dict[str, Any]:
    """Make a call. One that is `alone` holds nobody up, and so runs in the caller's own thread."""
    function, seconds = bridge.functions[method], bridge.timeout
    name = ".".join(filter(None, [bridge.spec.name, method]))

    def call() -> Any:
        value = function(*args, **kwargs)
        return value if inspect.isawaitable(value) else sendable(value)

    async def made() -> dict[str, Any]:
        if inspect.iscoroutinefunction(function):
            result = call()
        elif seconds is None:
            result = call() if alone or not bridge.threads else await in_thread(call)
        else:
            with _queries_limited(function, name, seconds):
                stays = not bridge.threads and holds_sqlite(function)
                result = call() if stays else await in_thread(call)
        return sendable(await result) if inspect.isawaitable(result) else dict(result)

    return await (made() if seconds is None else _within(made(), name, seconds))


async def _within(call: Awaitable[dict[str, Any]], name: str, seconds: float) -> dict[str, Any]:
    """Unlike `asyncio.wait_for`, this does not wait for a function that ignores being cancelled."""
    running, began = asyncio.ensure_future(call), asyncio.get_running_loop().time()
    try:
        in_time, _ = await asyncio.wait([running], timeout=seconds)
    finally:
        if running.cancel():
            await asyncio.wait([running], timeout=_TO_CANCEL)
    if not running.done() or (not in_time and (running.cancelled() or running.exception())):
        raise _overdue(name, seconds)
    result = running.result()
    if asyncio.get_running_loop().time() - began > seconds + _TO_CANCEL:
        log.warning("%s outlasted its timeout, as a call blocked the thread that waited.", name)
    return result


@contextlib.contextmanager
def _queries_limited(function: Any, name: str, seconds: float) -> Iterator[None]:
    """Interrupt the function's SQLite queries in time, since they may run in this very thread."""
    timers = [threading.Timer(seconds, db.interrupt) for db in _connections_in(function)]
    for timer in timers:
        timer.start()
    try:
        yield
    except sqlite3.OperationalError as error:
        if timers and getattr(error, "sqlite_errorname", "") == "SQLITE_INTERRUPT":
            raise _overdue(name, seconds) from None
        raise
    except asyncio.CancelledError:
        for timer in timers:
            timer.function()
        raise
    finally:
        for timer in timers:
            timer.cancel()


def _overdue(name: str, seconds: float) -> TimeoutError:
    return TimeoutError(
        f"{name} gave no answer in {seconds:g} s. It may have taken effect, or may still do so"
    )
