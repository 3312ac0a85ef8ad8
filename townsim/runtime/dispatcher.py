"""Answers the cells that call out, and records each call so that none is made twice."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from townsim import protocol as p
from townsim.errors import RuntimeLost, StorageError, UsageError
from townsim.kernel.cells.tracebacks import error_text
from townsim.protocol.names import SAVING, check_name
from townsim.runtime import tracing
from townsim.runtime.backends.local import InlineBackend
from townsim.runtime.bridges import (
    Arguments,
    Bridge,
    CallRecord,
    EditedCall,
    Gate,
    invoke,
    lost_outcome,
    tool_name,
)
from townsim.runtime.engine import PARTLY_APPLIED, Engine
from townsim.runtime.event_loop import Blocking, all_of, block_on, directly
from townsim.runtime.marshal.marshaller import Marshaller
from townsim.runtime.results import CellResult, asks_helper, result_of, short_repr, waits
from townsim.runtime.watch import check_cancelled, current_watch, deferring_ctrl_c, holding
from townsim.storage.journal import JournalRecord

Serve = Callable[..., Awaitable[Any]]
"""Answers a helper, given its name and arguments."""
Forward = Callable[[p.Call, str], Awaitable[p.Result]]
"""Has another process make a call for a session."""
Observer = Callable[[str, str], Callable[[str, str], None]]
"""Is given a call's tool and text as it begins. Returns what to give its result and error to."""


class CallDispatcher:
    """The table of a runtime's bridges, which routes each call of a waiting cell to one."""

    def __init__(self, engine: Engine, marshaller: Marshaller) -> None:
        self.engine = engine
        self.marshaller = marshaller
        self.bridges: dict[tuple[str | None, str], Bridge] = {}
        self.elsewhere: dict[tuple[str | None, str], Forward] = {}
        """The bridges of attached processes."""
        self._unended: list[JournalRecord] = []
        """The cells that were given up while the disk was too full to record that."""
        self._spans = tracing.CellSpans()
        self._is_unrecorded = isinstance(engine.backend, InlineBackend)
        self._is_unrecorded &= not engine.journal.persistent

    def connect(self, bridge: Bridge) -> None:
        spec = bridge.spec
        check_name(spec.name)
        with self.engine.lock:  # or another's cell could call it before it is here
            failure = self.engine.submit([spec])[0].outcome.failure
            if failure is not None:
                raise UsageError(failure.message)
            self.bridges[spec.session, spec.name] = bridge
            self.elsewhere.pop((spec.session, spec.name), None)

    def run(self, cell: p.Cell, listener: Callable[[object], None] | None = None) -> CellResult:
        if self._is_unrecorded and not (listener or current_watch() or tracing.is_tracing()):
            segments = [self.engine.run_unrecorded(cell)]
        else:
            if self._unended:
                self._end_abandoned()
            segments = []
            try:
                self.advance(segments, cell, listener)
            except KeyboardInterrupt:
                if segments:
                    self.abandon(segments[0])
                raise
        number, _, _, outcome = segments[0]
        if type(outcome.value) is p.CallOut:
            return block_on(self.finish(segments, directly))
        return CellResult(number, cell.session, cell.source, outcome)

    def submit(
        self, entries: Sequence[p.AnyEntry], listener: Callable[[Any], Any] | None = None
    ) -> list[JournalRecord]:
        began = time.time_ns()
        records = self.engine.submit(entries, listener)
        self._spans.note(records, began)
        return records

    def advance(
        self,
        segments: list[JournalRecord],
        entry: p.Cell | p.ResumeCell,
        listener: Callable[[object], None] | None = None,
    ) -> None:
        """Run a cell's next segment. It is added to `segments` even if this call is cancelled."""
        if self._is_unrecorded:  # Ctrl-C is raised in the cell itself, and no record is to be kept
            self._advance(segments, entry, listener)
        else:
            deferring_ctrl_c(self._advance, segments, entry, listener)

    def _advance(
        self,
        segments: list[JournalRecord],
        entry: p.Cell | p.ResumeCell,
        listener: Callable[[object], None] | None,
    ) -> None:
        with holding(self.engine.lock):
            segments += self.submit([entry], listener)
        check_cancelled()

    async def finish(
        self,
        segments: list[JournalRecord],
        blocking: Blocking,
        serve: Serve | None = None,
        record: CallRecord | None = None,
        gate: Gate | None = None,
        observer: Observer | None = None,
    ) -> CellResult:
        """Answer a cell until it ends. `blocking` runs whatever waits for the kernel."""
        try:
            if self._unended:
                await blocking(self._end_abandoned)
            while waits(segments[-1]):
                answer = await self.answer(
                    segments[-1],
                    blocking,
                    serve,
                    alone=blocking is directly,
                    record=record,
                    gate=gate,
                    observer=observer,
                )
                await blocking(self.advance, segments, answer)
        except BaseException:
            if waits(segments[-1]) and not self.engine.closed:
                await blocking(self.abandon, segments[-1])
            raise
        return result_of(segments)

    def abandon(self, waiting: JournalRecord) -> None:
        """Give up on a cell, or no checkpoint could ever be made again."""
        call_out = waiting.outcome.value
        if isinstance(call_out, p.CallOut) and call_out.cell in self.engine.waiting:
            session = getattr(waiting.entry, "session", "")
            try:
                self.submit([p.ResumeCell(session, call_out.cell)])
            except StorageError:
                self._unended.append(waiting)

    def _end_abandoned(self) -> None:
        unended, self._unended = self._unended, []
        for waiting in unended:
            self.abandon(waiting)

    async def answer(
        self,
        waiting: JournalRecord,
        blocking: Blocking,
        serve: Serve | None,
        *,
        alone: bool,
        record: CallRecord | None = None,
        gate: Gate | None = None,
        observer: Observer | None = None,
    ) -> p.ResumeCell:
        call_out, entry = waiting.outcome.value, waiting.entry
        assert isinstance(call_out, p.CallOut) and isinstance(entry, p.Cell | p.ResumeCell)
        journal, calls = self.engine.journal, call_out.calls
        if call_out.final:  # it waited only for its segment to be journalled
            return p.ResumeCell(entry.session, call_out.cell, [p.Result()], entry.scheduled)
        if asks_helper(waiting) and serve is not None:
            with self._spans.as_parent(call_out.cell):
                value = await serve(calls[0].method, *self.marshaller.unpack(calls[0].arguments)[0])
            served = p.Result(await blocking(self._pack, {"value": value}))
            return p.ResumeCell(entry.session, call_out.cell, [served], entry.scheduled)
        earlier = journal.calls_begun(waiting.number)

        async def result(position: int, call: p.Call) -> p.Result:
            if position in earlier:
                return earlier[position] or lost_outcome(call.text)
            verdict = None if gate is None else await self._ask(gate, call)
            if isinstance(verdict, p.Result):
                note(position, call, verdict)
                return verdict
            maker: Callable[..., Awaitable[p.Result]] = self.make
            if verdict is not None:
                call = msgspec.structs.replace(call, text=verdict.text)
                maker = partial(self._make_here, arguments=verdict.arguments)
            note(position, call, None)
            make: Callable[[], Awaitable[p.Result]]
            make = partial(maker, call, entry.session, blocking, alone=alone and len(calls) == 1)
            if record is not None and self._is_outside(call):
                make = partial(self._once, record, call, entry.session, make, blocking)
            if observer is not None or tracing.is_tracing():
                make = partial(self._observed, make, call, blocking, observer)
            made = await make()
            note(position, call, made)
            return made

        def note(position: int, call: p.Call, made: p.Result | None) -> None:
            try:
                journal.note_call(waiting.number, position, call.text, made)
            except StorageError as error:
                if entry.scheduled:
                    raise
                verdict = f"The call {call.text} was {'made' if made else 'not made'}."
                raise StorageError(f"{error} {verdict} {PARTLY_APPLIED}") from None

        with self._spans.as_parent(call_out.cell):
            if len(calls) == 1:
                results = [await result(0, calls[0])]
            else:
                results = await all_of([result(*numbered) for numbered in enumerate(calls)])
        return p.ResumeCell(entry.session, call_out.cell, results, entry.scheduled)

    async def _observed(
        self,
        make: Callable[[], Awaitable[p.Result]],
        call: p.Call,
        blocking: Blocking,
        observer: Observer | None,
    ) -> p.Result:
        """Make a call within a span, and tell the observer of its start and its end."""
        name, text = tool_name(call), call.text
        bridge = self.bridges.get((call.session, call.bridge))
        leads = bridge is not None and bool(bridge.spec.role)
        if leads:  # its other arguments are places in the waiting cell
            text = f"{name}({self.marshaller.unpack(call.arguments)[0][0]!r:.450})"
        attributes = {"gen_ai.tool.name": name, "gen_ai.tool.type": "function"}
        with tracing.operation("execute_tool", name, attributes) as span:
            ended = observer(name, text) if observer else None
            span.set_content({"gen_ai.tool.call.arguments": text})
            made, shown, error = await make(), "", ""
            if made.value is None:
                error = f"{made.error}: {made.message}"
                span.fail(made.error, made.message)
            elif not leads and (ended or span.wants_content):
                shown = await blocking(self._preview, made.value)
                span.set_content({"gen_ai.tool.call.result": shown})
        if ended is not None:
            ended(shown, error)
        return made

    def _preview(self, result: p.Payload) -> str:
        """The host packed this itself, so it holds no code of a cell's."""
        try:
            values = self.marshaller.unpack(result, trust=True)
            return short_repr(values["table"][0] if "table" in values else values["value"])
        except Exception as error:
            return f"<a result that cannot be shown: {type(error).__name__}>"

    async def _ask(self, gate: Gate, call: p.Call) -> p.Result | EditedCall | None:
        key = call.session, call.bridge
        bridge = None if key in self.elsewhere else self.bridges.get(key)
        function = bridge.functions.get(call.method) if bridge else None
        verdict = await gate(call, function, partial(self.marshaller.unpack, call.arguments))
        if isinstance(verdict, EditedCall) and function is None:
            raise UsageError(f"{call.bridge} is another process's, so its calls cannot be edited.")
        return verdict

    def _is_outside(self, call: p.Call) -> bool:
        """Whether a call has its effect outside the runtime, unlike leading a sub-agent."""
        bridge = self.bridges.get((call.session, call.bridge))
        return bridge is None or not (bridge.spec.role or call.bridge == SAVING)

    async def _once(
        self,
        record: CallRecord,
        call: p.Call,
        session: str,
        make: Callable[[], Awaitable[p.Result]],
        blocking: Blocking,
    ) -> p.Result:
        arguments = call.text
        with suppress(UsageError):  # `make` will refuse them
            arguments = self.marshaller.unpack(call.arguments)
        known = record.recall(session, call, arguments)
        if known is not None:
            return known if isinstance(known, p.Result) else await self._packed(known, blocking)
        number = record.begin(session, call, arguments)
        made = await make()
        unpack: Callable[..., dict[str, Any]] = self.marshaller.unpack
        record.end(number, made, partial(unpack, made.value, trust=True))
        return made

    async def make(
        self, call: p.Call, session: str, blocking: Blocking, *, alone: bool
    ) -> p.Result:
        if forward := self.elsewhere.get((call.session, call.bridge)):
            return await forward(call, session)
        return await self._make_here(call, session, blocking, alone=alone)

    async def _make_here(
        self,
        call: p.Call,
        session: str,
        blocking: Blocking,
        *,
        alone: bool,
        arguments: Arguments | None = None,
    ) -> p.Result:
        bridge = self.bridges.get((call.session, call.bridge))
        if (
            bridge is None
            or call.method not in bridge.functions
            or call.session not in (None, session)
        ):
            message = f"{call.bridge} is not connected. The host must bridge it again"
            return p.Result(error="BridgeError", message=message)
        try:
            args, kwargs = arguments or self.marshaller.unpack(call.arguments)
            values = await invoke(bridge, call.method, args, kwargs, alone=alone)
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise  # the caller gave up, which is not the function's own error
            return p.Result(error=type(error).__name__, message=error_text(error))
        return await self._packed(values, blocking)

    async def _packed(self, values: dict[str, Any], blocking: Blocking) -> p.Result:
        try:
            return p.Result(await blocking(self._pack, values))
        except (RuntimeLost, StorageError):
            raise
        except Exception as error:
            why = error_text(error).partition(": ")[2].partition(". ")[0]
            message = f"the call was made, but its result cannot leave the host: {why}"
            return p.Result(error="BridgeError", message=message)

    def make_for_another(self, call: p.Call, session: str) -> p.Result:
        """Make a call for another process's cell, for which no thread of the user's waits here."""
        result = block_on(CallDispatcher.make(self, call, session, directly, alone=True))
        if "SQLite objects created in a thread" in result.message:
            result.message = (
                f"{call.bridge} was bridged by another process, which must open its SQLite "
                "connection with check_same_thread=False"
            )
        return result

    def _pack(self, values: dict[str, Any]) -> p.Payload:
        """Pack a copy of a result, so that the cell cannot change the host's own data."""
        with self.engine.lock:
            payload = self.marshaller.pack(values, copy=True).payload
            payload.buffers = [bytearray(buffer) for buffer in payload.buffers]
            self.marshaller.send_code(self.engine)
            return payload
