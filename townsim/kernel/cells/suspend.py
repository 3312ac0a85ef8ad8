"""Suspends a cell while the host makes its calls. Other entries run in the meantime."""

import builtins
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from greenlet import getcurrent, greenlet

from townsim import protocol as p
from townsim.errors import Refused
from townsim.kernel.cells.proxies import BridgeCall, Bridged, Raised, Rows
from townsim.kernel.serialization.transfer import Transfer
from townsim.state.entity import brief
from townsim.state.transaction import Transaction

_QUIET_TURNS = 4
"""Turns of the event loop with no new call, after which the waiting calls go out together."""


_NOTHING_TO_DO = nullcontext()


def no_running_loop() -> AbstractContextManager[None]:
    """Set the thread's running event loop aside, if it has one.

    A thread has one running loop, but each suspended cell, and the host, may have its own.
    """
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    return _NOTHING_TO_DO if loop is None else _set_aside(asyncio, loop)


@contextmanager
def _set_aside(asyncio: Any, loop: Any) -> Iterator[None]:
    task = asyncio.current_task(loop)
    if task is not None:
        asyncio.tasks._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if task is not None:
            asyncio.tasks._enter_task(loop, task)


_idle = threading.local()


def _serve(body: Callable[[], p.Outcome]) -> None:
    """Run one cell after another, because making a stack takes as long as a small cell."""
    me = getcurrent()
    while True:
        outcome = [body()]
        del body  # an idle stack must keep nothing of its last cell alive
        _idle.stack = me
        body = me.parent.switch(outcome.pop())


class Stack:
    """A cell's own call stack, as a greenlet. `enter` returns when the cell ends or waits."""

    def __init__(self, body: Callable[[], p.Outcome]) -> None:
        self._body = body
        self._greenlet = vars(_idle).pop("stack", None) or greenlet(_serve)

    @property
    def is_current(self) -> bool:
        return getcurrent() is self._greenlet

    def enter(self, answer: p.ResumeCell | p.Step | None = None) -> p.Outcome:
        self._greenlet.parent = getcurrent()
        outcome: p.Outcome = self._greenlet.switch(answer or vars(self).pop("_body"))
        return outcome

    def wait(self, outcome: p.Outcome) -> p.ResumeCell:
        assert self._greenlet.parent is not None
        with no_running_loop():
            answer: p.ResumeCell = self._greenlet.parent.switch(outcome)
        return answer


class CallBatcher:
    """A batch of the calls out that a cell's coroutines make. It is sent once they all wait."""

    def __init__(self, call_out: Callable[[list[BridgeCall]], list[Any]]) -> None:
        self.call_out = call_out
        self._waiting: list[tuple[BridgeCall, Any]] = []

    async def call(self, request: BridgeCall) -> Any:
        import asyncio

        future = asyncio.get_running_loop().create_future()
        batch = self._waiting
        batch.append((request, future))
        if len(batch) > 1:
            return await future
        try:
            quiet, count = 0, 1
            while quiet < _QUIET_TURNS:
                await asyncio.sleep(0)
                quiet, count = quiet + 1 if len(batch) == count else 0, len(batch)
        finally:
            self._waiting = []
            live = [(request, future) for request, future in batch if not future.cancelled()]
            try:
                results = self.call_out([request for request, _ in live])
            except Exception as error:
                results = [Raised(error)] * len(live)
            for (_, waiting), result in zip(live, results, strict=True):
                waiting.set_result(result)
        return await future


def outgoing(request: BridgeCall, transfer: Transfer) -> p.Call:
    bridge, method, args, kwargs = request
    name = ".".join(filter(None, [bridge.name, method]))
    try:
        payload = transfer.pack((args, kwargs), copy=True)
    except Exception as error:
        raise Refused(f"the arguments of {name} cannot be sent to the host: {error}") from None
    shown = [*map(brief, args), *(f"{key}={brief(value)}" for key, value in kwargs.items())]
    return p.Call(bridge.name, bridge.session, method, payload, f"{name}({', '.join(shown)})"[:500])


def incoming(request: BridgeCall, result: p.Result, transfer: Transfer, txn: Transaction) -> Any:
    if result.value is None:
        return Raised(_error(result.error, result.message))
    try:
        values = transfer.unpack(result.value, txn)[0]
    except Exception as error:
        return Raised(_error("BridgeError", f"the call was made, but its result is lost: {error}"))
    if "table" in values:
        return Rows(p.Table(*values["table"]), Bridged(request.bridge))
    return values["value"]


def _error(kind: str, message: str) -> Exception:
    """A built-in error arrives as itself, so that it can be caught; any other, by its name."""
    known = getattr(builtins, kind, None)
    builtin = isinstance(known, type) and issubclass(known, Exception)
    base: Any = (
        known
        if builtin and not kind.startswith(("Unicode", "Stop", "Memory", "Exc"))
        else Exception
    )
    error: Exception = type(kind, (base,), {"__str__": lambda self: message})(message)
    return error
