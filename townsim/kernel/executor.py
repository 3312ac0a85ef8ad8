"""Runs one piece of work as a transaction, under a time limit, with its output captured."""

import contextvars
import ctypes
import dis
import signal
import threading
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from types import FrameType
from typing import Any

import msgspec

from townsim.errors import Refused
from townsim.kernel.action_calls import ActionCalls
from townsim.kernel.cells.output import Capture, capturing, reclaim_streams
from townsim.kernel.dice import Dice
from townsim.kernel.world_code import WorldCode
from townsim.protocol import Failure, Outcome
from townsim.protocol.types import Limits
from townsim.state.changes import FieldChange
from townsim.state.permissions.rights import Rights, current, run_as
from townsim.state.permissions.sight import exceptions
from townsim.state.records import Writer, record_of
from townsim.state.schema import schema_of
from townsim.state.store import Store
from townsim.state.transaction import Transaction

Work = Callable[[Transaction], Any]
Explain = Callable[[BaseException], Failure]


REPEAT = 0.05
"""Seconds between interruptions, for code that catches the first."""
_LONGEST, _NEVER = 1e8, float("inf")
# `signal.signal` spends ten times as long on turning the handlers into members of an enum.
_set_handler, _DEFAULT = import_module("_signal").signal, import_module("_signal").SIG_DFL
_new = tuple.__new__  # a named tuple's own constructor is written in Python


class OutOfTime(BaseException):
    """Raised in code that runs past its time limit.

    It is not an `Exception`, so that ordinary handlers let it pass.
    """


class Segments(msgspec.Struct):
    """The output and the remaining time that one cell's segments share.

    A segment is the part of a cell between two calls out. Each commits on its own.
    """

    capture: Capture
    seconds_left: float


class Executor:
    """The one way in which a kernel runs code: in a transaction, timed, and with a known seed."""

    def __init__(self, store: Store, seed: int, limits: Limits) -> None:
        self.store = store
        self.limits = limits
        self.deadline = Deadline()
        self.entry = 0
        """The number of the journal entry that is running."""
        self.dice = Dice(seed, shared=store.format == 1)
        self.world_code = WorldCode(store)
        self.calls = ActionCalls(self.dice, self.world_code)
        """The supervisor of actions, for work that does not set its own."""
        self.veto: Callable[[Transaction, list[FieldChange]], None] | None = None
        """Sees each transaction just before it commits, and may raise."""

    @property
    def tick(self) -> int:
        world = self.store.world
        return 0 if world is None else int(record_of(world).values.get("tick", 0))

    def reseed(self, author: str, occasion: object) -> None:
        self.dice.start(author, self.tick, occasion)

    def attempt(
        self,
        rights: Rights,
        work: Work,
        explain: Explain,
        seconds: float | None,
        *,
        keep: bool = True,
        segments: Segments | None = None,
    ) -> Outcome:
        """Commit what `work` did, or undo it if it fails or is not to be kept."""
        txn = Transaction(self.store, _new(Writer, (self.entry, rights.name)), rights)
        txn.supervisor = self.calls
        capture = segments.capture if segments else Capture(self.limits.output)
        reclaim_streams()
        try:
            outcome, changes = contextvars.Context().run(
                self._guarded, txn, capture, work, explain, seconds
            )
        except BaseException:
            if not txn.closed:  # or it is a waiting cell, whose stack is being freed
                txn.roll_back()
                txn.reached = self.store.objects.end()
                self.dice.end_segment()  # or the host's next draws would pass for this work's
            raise
        finally:
            txn.closed, txn.supervisor = True, None  # which may refer back to it
        if self.dice.end_segment():
            self.world_code.note_unforeseen_draw(txn)
        outcome.effects = txn.commit(changes) if keep and not outcome.failure else txn.abort()
        txn.reached = self.store.objects.end()
        outcome.output = with_notes(capture.text(), txn.notes) if txn.notes else capture.text()
        outcome.warnings = txn.warnings
        _tell_session(txn, outcome)
        return outcome

    def end_segment(self, txn: Transaction, segments: Segments, *, keep: bool) -> Outcome:
        """Commit in the middle of an attempt, and stop its clock."""
        changes = txn.prepare()
        if self.veto is not None:
            self.veto(txn, changes)
        segments.seconds_left = self.deadline.remaining
        self.deadline.disarm()
        if self.deadline.expired:
            raise OutOfTime
        txn.closed = True
        if self.dice.end_segment():
            self.world_code.note_unforeseen_draw(txn)
        effects = txn.commit(changes) if keep else txn.abort()
        txn.reached = self.store.objects.end(for_now=True)
        warnings, txn.warnings = txn.warnings, []
        outcome = Outcome(effects=effects, warnings=warnings)
        _tell_session(txn, outcome)
        txn.answers, txn.is_answered, txn.seen, txn.in_sight = [], True, set(), {}
        return outcome

    def begin_segment(self, txn: Transaction, segments: Segments) -> None:
        txn.writer, txn.closed = Writer(self.entry, txn.writer.author), False
        self.store.objects.resume(txn, txn.reached)
        reclaim_streams()
        self.deadline.arm(segments.seconds_left)

    def _guarded(
        self,
        txn: Transaction,
        capture: Capture,
        work: Work,
        explain: Explain,
        seconds: float | None,
    ) -> tuple[Outcome, list[FieldChange]]:
        current.set(txn)
        capturing.set(capture)
        deadline = self.deadline
        deadline.expired = False
        try:
            try:
                if seconds is not None:
                    deadline.arm(seconds)
                try:
                    outcome = Outcome(value=run_as(txn, txn.rights, work, txn))
                    changes = txn.prepare()
                    if self.veto is not None:
                        self.veto(txn, changes)
                except OutOfTime:
                    raise
                except BaseException as error:
                    # A closed transaction here is a waiting cell whose stack is being freed.
                    if txn.closed or (self.store.in_host and _is_interrupt(error)):
                        raise
                    # Explaining an error can run the cell's own code, so the clock covers that too.
                    is_memory = issubclass(type(error), MemoryError)
                    outcome, changes = (
                        Outcome(self._no_memory() if is_memory else explain(error)),
                        [],
                    )
            finally:
                deadline.disarm()
        except OutOfTime:
            deadline.disarm()
            deadline.expired = True
        if deadline.expired:
            is_cancelled = deadline.is_cancelled()
            return Outcome(explain_cancel() if is_cancelled else explain_timeout(seconds or 0)), []
        return outcome, changes

    def _no_memory(self) -> Failure:
        limit = f" (the limit is {self.limits.memory // 2**20:,} MiB for all sessions together)"
        message = (
            f"Stopped: it ran out of memory{'' if self.store.in_host else limit}. "
            "Work on less at a time, and `del` large variables."
        )
        return Failure("MemoryError", message, stopped=True)


class Deadline:
    """A timer that raises `OutOfTime` in the running code.

    It uses a signal where it can, since only a signal wakes a sleeping call. Otherwise it uses a
    thread. To save system calls, one setting of the system's timer serves all the work that is due
    within `REPEAT` after it, and it runs on between pieces of work.
    """

    def __init__(self) -> None:
        self.expired = False
        self.is_cancelled: Callable[[], bool] = lambda: False
        """Whether the host has given up on the running work, whose time is then up."""
        self._due: float | None = None
        self._rings = _NEVER
        """When the system's timer goes off."""
        self._by_signal = False
        self._handler: object = None
        self._thread_id = 0
        self._watcher: threading.Thread | None = None
        self._changed = threading.Condition()

    def enter(self) -> None:
        """Get ready for a series of `arm` calls from this thread."""
        self._thread_id = threading.get_ident()
        self._by_signal = False
        if not signal.getitimer(signal.ITIMER_REAL)[0]:
            try:
                self._handler = _set_handler(signal.SIGALRM, self._on_signal)
            except ValueError:  # only the main thread has signals
                return
            self._by_signal = True

    def leave(self) -> None:
        if self._by_signal:
            self._stop_timer()
            self._by_signal = False  # the timer is the host's again
            _set_handler(signal.SIGALRM, self._handler or _DEFAULT)

    def arm(self, seconds: float) -> None:
        self.expired = False
        self._due = due = time.monotonic() + seconds
        if self._by_signal:
            if not 0 <= due - self._rings < REPEAT:
                self._rings = due
                signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST), REPEAT)
            return
        with self._changed:
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._watch, daemon=True)
                self._watcher.start()

    def notice_cancel(self) -> None:
        """For a signal handler. The thread that is used elsewhere notices by itself."""
        if self._by_signal and self._due is not None and self.is_cancelled():
            self._rings = -_NEVER
            signal.setitimer(signal.ITIMER_REAL, 1e-6, REPEAT)

    @property
    def remaining(self) -> float:
        return 0 if self._due is None else max(self._due - time.monotonic(), 1e-3)

    def disarm(self) -> None:
        due, self._due = self._due, None
        if due is not None:
            if not self._by_signal:
                with self._changed:  # waits for an interruption that is on its way, and takes it
                    pass
            if time.monotonic() > due:
                self.expired = True

    def _stop_timer(self) -> None:
        self._rings = _NEVER
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
        if self._due is None:
            self._stop_timer()
        elif self.expired or time.monotonic() >= self._due or self.is_cancelled():
            self.expired = True
            # Not where it is being disarmed, or a slow clean-up would leave it armed.
            if frame is None or frame.f_globals is not globals():
                raise OutOfTime

    def _watch(self) -> None:
        idle = 0
        with self._changed:
            while idle < 20:
                self._changed.wait(REPEAT)
                due = self._due
                idle = idle + 1 if due is None else 0
                if due is None or self._by_signal:
                    continue
                if time.monotonic() > due or self.is_cancelled():
                    self.expired = True
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(self._thread_id), ctypes.py_object(OutOfTime)
                    )
            self._watcher = None


def _tell_session(txn: Transaction, outcome: Outcome) -> None:
    """Add what the session may know of a segment that has ended."""
    outcome.viewer = viewer = viewer_of(txn.opener)
    if viewer and (txn.seen or txn.in_sight or schema_of(type(txn.opener.me)).hidden):
        outcome.other_changes, outcome.other_reads = exceptions(txn, outcome.effects)
    if txn.answers:
        outcome.answers, outcome.is_answered = txn.answers, txn.is_answered


def viewer_of(rights: Rights) -> int | None:
    """The entity whose private fields these rights may read: 0 for none, and None for all."""
    if rights.trusted:
        return None
    return 0 if rights.me is None else record_of(rights.me).number


def explain_timeout(seconds: float) -> Failure:
    return Failure(
        "Timeout", f"Stopped: it ran past the time limit of {seconds:g} s.", stopped=True
    )


def explain_cancel() -> Failure:
    return Failure("Cancelled", "Stopped: it was cancelled.", stopped=True)


def with_notes(output: str, notes: list[str]) -> str:
    if not notes:
        return output
    lines = [output.removesuffix("\n")] if output else []
    return "\n".join([*lines, *(f"Note: {note}" for note in dict.fromkeys(notes))]) + "\n"


def active() -> Transaction:
    """The running transaction."""
    txn = current.get()
    if txn is None:
        raise Refused("this works only in the cell's own thread.")
    return txn


def _is_interrupt(error: BaseException) -> bool:
    """Whether this is the user's Ctrl-C, and not a `raise KeyboardInterrupt`."""
    if not isinstance(error, KeyboardInterrupt):
        return False
    tb = error.__traceback__
    while tb is not None and tb.tb_next is not None:
        tb = tb.tb_next
    if tb is None or not traceback.extract_tb(tb)[0].filename.startswith("<"):
        return True
    return dis.opname[tb.tb_frame.f_code.co_code[tb.tb_lasti]] != "RAISE_VARARGS"
