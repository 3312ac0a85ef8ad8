"""Numbers entries, journals their outcomes, and brings the kernel back when it is lost."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from townsim import protocol as p
from townsim.errors import RuntimeLost, StorageError, TownsimError
from townsim.kernel.cells.cell import aftermath
from townsim.kernel.executor import explain_cancel, explain_timeout
from townsim.kernel.recovery.redo import Differs
from townsim.protocol.types import HOOK_TIME_FACTOR, Limits
from townsim.runtime.backends.local import Backend, InlineBackend, Job, Lost
from townsim.runtime.findings import Findings
from townsim.storage.journal import (
    Journal,
    JournalRecord,
    RecoveryPlan,
    in_batches,
    leaves_a_mark,
    warn_of_checkpoint,
)

log = logging.getLogger("townsim.runtime")

_ATTEMPTS = 3
_REDO_PER_ENTITY = 2e-5
"""Seconds of redoing that add little to the time which restoring an entity takes anyway."""
_COLLECT_AFTER = 100
_new = tuple.__new__  # a named tuple's own constructor is written in Python
_CELLS = (p.Cell, p.ResumeCell, p.RefCell, p.Reveal, p.Handoff)
_TIMED = (*_CELLS, p.RefQuery, p.Pack)
_HOOKS = (
    p.Setup,
    p.BeginTick,
    p.SelectActors,
    p.Observe,
    p.CallRoutines,
    p.Describe,
    p.ListCharacters,
    p.Step,
    p.EndTick,
    p.PeekMetrics,
)


_NOT_APPLIED = "The cell was not applied, and can be run again."
PARTLY_APPLIED = "The cell's work before its last call out is kept, and the rest was not applied."
_COPIES = " The runtime goes on from its file, with copies of the objects that you injected."

_Listener = Callable[[Sequence[JournalRecord]], None]


class _Unusable(Exception):
    """The error for a recovery plan that did not rebuild the kernel."""


class _Deviates(Exception):
    """The error for a journal that did not bring back what a later checkpoint holds."""


class _LostAgain(Exception):
    """The error for a kernel that was lost while it was being rebuilt."""


def _unloadable(entry: p.Message, failure: p.Failure) -> str:
    assert isinstance(entry, p.Define)
    if entry.classes is None or entry.classes.python in ("", p.PYTHON):
        return f"its code could not be loaded: {failure.message}"
    names = ", ".join(name.rpartition(":")[2] for name in entry.names)
    return (
        f"the code of {names} came from a script or a notebook, so it is stored as bytecode of "
        f"Python {entry.classes.python}. Use that Python, or open the file from a program that "
        "defines them too (for a simulation, with world=)."
    )


def _is_redone(record: JournalRecord) -> bool:
    """The end of a tick is redone to check it. A plan holds an observation only if it matters."""
    is_look = isinstance(record.entry, p.Observe | p.EndTick) and record.outcome.failure is None
    return is_look or leaves_a_mark(record)


def _split(
    records: Iterator[JournalRecord], entry: int
) -> tuple[Iterator[JournalRecord], Iterator[JournalRecord]]:
    """The records up to an entry, and the rest. The first must be used up before the second."""
    first_later: list[JournalRecord] = []

    def earlier() -> Iterator[JournalRecord]:
        for record in records:
            if record.number > entry:
                first_later.append(record)
                return
            yield record

    return earlier(), itertools.chain(first_later, records)


def _nothing() -> None: ...


def _is_lone_cell(entries: Sequence[p.AnyEntry]) -> bool:
    """Whether this is a cell that a caller waits for. A tick's cells are resumed with the tick."""
    return (
        len(entries) == 1
        and isinstance(entries[0], _CELLS)
        and not isinstance(entries[0], p.Reveal)
        and not getattr(entries[0], "scheduled", False)
    )


class Engine:
    """The sequencer of one kernel: it runs entries in order, journals them and recovers."""

    def __init__(self, backend: Backend, limits: Limits, journal: Journal) -> None:
        self.backend = backend
        self.limits = limits
        self.journal = journal
        self.lock = threading.RLock()
        self.closed = False
        self.pinned: set[int] = set()
        """The entities that the host can name."""
        self.waiting: dict[int, JournalRecord] = {}
        """The latest segment of each cell that waits for an answer."""
        self.automatic_checkpoints = True
        self._inline = isinstance(backend, InlineBackend)
        self._journalled = journal.persistent or not self._inline
        self._seconds: dict[type, float] = dict.fromkeys(_TIMED, limits.time)
        self._seconds |= dict.fromkeys(_HOOKS, limits.time * HOOK_TIME_FACTOR)
        self._in_step = False
        """Whether the kernel holds exactly what the journal says."""
        self._suspects: set[int] = set()
        self._unrunnable: set[int] = set()
        """Entries that kill the kernel when they are run again. Only their changes are applied."""
        self._warned: set[str] = set()
        self.checkpointed = 0
        """The entry after which this engine last made a checkpoint."""
        self._work = 0.0
        self._checkpoint_cost = 0.0
        self._saved_entities = 0
        self._created = 0
        """New entities since the kernel was last asked to collect."""

    def submit(
        self,
        entries: Sequence[p.AnyEntry],
        listener: _Listener | None = None,
    ) -> list[JournalRecord]:
        """Run entries in order. Each applies once or not at all, even if the kernel dies.

        `listener` is told of every entry that ran, even if this call is then interrupted.
        """
        with self.lock:
            if self.journal.persistent and _is_lone_cell(entries):
                done = self._submit_or_undo(entries, listener)
            else:
                done = self._submit(entries, listener, self._store)
            if self.automatic_checkpoints:
                if self._created >= _COLLECT_AFTER:
                    self._collect_if_due(done)
                if self._journalled:
                    self.checkpoint_if_due()
            return done

    def run_unrecorded(self, cell: p.Cell) -> JournalRecord:
        """`submit` for one cell where nothing is encoded, stored or recovered: on an inline kernel
        with no run file.
        """
        with self.lock:
            if self.closed or not self._in_step:
                self.start()
            self.journal.last_number = number = self.journal.last_number + 1
            outcomes: list[p.Outcome] = []
            self.backend.run([Job(number, cell, b"", None)], outcomes.append, _nothing)
            [outcome] = outcomes
            record = _new(JournalRecord, (number, cell, b"", outcome))
            if outcome.value is not None or outcome.warnings or outcome.effects.created:
                self._track([record])
                self._warn_once(outcome.warnings)
                self._created += len(outcome.effects.created)
            if self._created >= _COLLECT_AFTER and self.automatic_checkpoints:
                self._collect_if_due([record])
            return record

    def _submit_or_undo(
        self, entries: Sequence[p.AnyEntry], listener: _Listener | None
    ) -> list[JournalRecord]:
        """A cell that cannot be stored is undone: the kernel is rebuilt without it."""
        self.check_open()
        waiting = dict(self.waiting)
        try:
            return self._submit(entries, listener, self._store_now)
        except StorageError as error:
            self.waiting = waiting
            verdict = PARTLY_APPLIED if isinstance(entries[0], p.ResumeCell) else _NOT_APPLIED
            raise StorageError(f"{error} {verdict}{_COPIES * self._inline}") from None

    def _submit(
        self,
        entries: Sequence[p.AnyEntry],
        listener: _Listener | None,
        store: Callable[[list[JournalRecord], _Listener | None], None],
    ) -> list[JournalRecord]:
        if self.closed or not self._in_step:
            self.start()
        number, jobs = self.journal.last_number, []
        for entry in entries:
            jobs.append(job := self._job(number := number + 1, entry))
            if job.encoded:
                self.journal.admit(job.encoded)
        done: list[JournalRecord] = []
        began = time.perf_counter()

        def record(outcomes: list[p.Outcome]) -> None:
            fresh = []
            for outcome in outcomes:
                job = jobs[len(done)]
                fresh.append(_new(JournalRecord, (job.number, job.message, job.encoded, outcome)))
                done.append(fresh[-1])
                self._created += len(outcome.effects.created)
                if self.waiting or outcome.value is not None:
                    self._track(fresh[-1:])
            store(fresh, listener)

        self._run(jobs, record)
        if entries and type(entries[-1]) is not p.Observe:  # those are seldom run again
            self._work += time.perf_counter() - began
        return done

    def _store(self, records: list[JournalRecord], listener: _Listener | None) -> None:
        if listener is not None:
            listener(records)
        if self._journalled:
            self.journal.append(records)
        else:
            self.journal.last_number = records[-1].number

    def _store_now(self, records: list[JournalRecord], listener: _Listener | None) -> None:
        with self.journal.now_or_never():
            self._store(records, listener)

    def _track(self, entries: Sequence[JournalRecord]) -> None:
        for record in entries:
            if isinstance(record.outcome.value, p.CallOut):
                self.waiting[record.outcome.value.cell] = record
            elif isinstance(record.entry, p.ResumeCell):
                self.waiting.pop(record.entry.cell, None)

    def ask(self, query: p.Question | p.Redo) -> p.Outcome:
        with self.lock:
            self.start()
            answers: list[p.Outcome] = []
            self._run([self._job(0, query)], answers.extend)
            return answers[0]

    def _collect_if_due(self, done: Sequence[JournalRecord]) -> None:
        """Within a tick, a character that the world has dropped may still have its turn."""
        if done and not self.waiting:
            entry = done[-1].entry
            if isinstance(entry, p.BeginTick) or not self.journal.simulation:
                self._created = 0
                self.ask(p.Collect(sorted(self.pinned)))

    def checkpoint_if_due(self) -> None:
        """Cheap checkpoints keep a recovery under a second. Slow ones take a tenth of the time."""
        cost = self._checkpoint_cost
        left_to_redo = 0.5 - 2 * cost  # restoring one takes twice as long as making it
        least = max(left_to_redo, self._saved_entities * _REDO_PER_ENTITY)
        if self._journalled and self._work > max(least, cost * min(max(2, 6 * cost), 10)):
            self.checkpoint()

    def checkpoint_at_rest(self) -> None:
        """Checkpoint before closing, so that reopening redoes nothing. Skipped if a cell runs."""
        if self._in_step and self._work and not self.closed and self.lock.acquire(blocking=False):
            try:
                with contextlib.suppress(TownsimError):
                    self.checkpoint()
            finally:
                self.lock.release()

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeLost("this runtime is closed.")

    def checkpoint(self) -> None:
        """Save the kernel, unless a cell is waiting: its stack could not be saved."""
        with self.lock:
            if self.waiting:
                return
            journal, began = self.journal, time.perf_counter()
            entry, since = journal.last_number, journal.saved_as_of
            outcome = self.ask(p.Save(sorted(self.pinned), entry, since))
            if outcome.value is None and outcome.failure is None:
                return  # not at this point of a tick
            self._work, self.checkpointed, journal.saved_as_of = 0.0, entry, None
            self._checkpoint_cost = time.perf_counter() - began
            if isinstance(snapshot := outcome.value, p.Snapshot):
                self._saved_entities = snapshot.count or 0
                try:
                    journal.checkpoint(snapshot, self.pages())
                except StorageError as error:  # the entries before it are safe without it
                    log.warning("No checkpoint could be made: %s", error)
            elif outcome.failure is not None:
                log.warning("No checkpoint could be made: %s", outcome.failure.message)
            # The first has every entity, so the time for its pages says nothing of the next.
            if since is not None or journal.saved_as_of is None:
                self._checkpoint_cost = time.perf_counter() - began

    def pages(self) -> Iterator[p.Page]:
        """The entities of the checkpoint that the latest `Save` began."""
        while isinstance(page := (outcome := self.ask(p.NextPage())).value, p.Page):
            yield page
            if page.is_last:
                return
        raise StorageError(outcome.failure and outcome.failure.message)

    def close(self) -> None:
        self.closed = True
        try:
            self.backend.close()
        finally:
            self.journal.close()

    def _job(self, number: int, message: p.Message) -> Job:
        if self._inline and not (self._journalled and isinstance(message, p.Entry)):
            return Job(number, message, b"", None)  # the kernel keeps the time limit by itself
        subject = message.entry if isinstance(message, p.Redo) else message
        return Job(number, message, p.encode(message), self._seconds.get(type(subject)))

    def _run(self, jobs: list[Job], record: Callable[[list[p.Outcome]], None]) -> None:
        losses = recorded = 0
        outcomes: list[p.Outcome] = []

        def catch_up() -> None:
            nonlocal recorded
            fresh, recorded = outcomes[recorded:], len(outcomes)
            if fresh:
                record(fresh)
                for outcome in fresh:
                    if outcome.warnings:
                        self._warn_once(outcome.warnings)

        while jobs:
            # After a loss that no entry could be blamed for, go one at a time to find out.
            batch = jobs[:1] if losses > 1 else jobs
            # If we are interrupted from here on, only the journal can say what has happened.
            self._in_step = not self._journalled
            try:
                lost = self.backend.run(batch, outcomes.append, catch_up)
                if lost is not None:
                    alone, losses = losses > 0 and len(batch) == 1, losses + 1
                    if len(outcomes) < len(batch):
                        job = batch[len(outcomes)]
                        if failure := self._failure_for(job, lost, losses, alone=alone):
                            outcomes.append(p.Outcome(failure))
                            losses = 0
            finally:
                catch_up()
            self._in_step = lost is None
            if jobs := jobs[len(outcomes) :]:
                outcomes, recorded = [], 0
                self.start()

    def _warn_once(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self._warned:
                self._warned.add(text)
                log.warning("%s", text)

    def _failure_for(self, job: Job, lost: Lost, losses: int, *, alone: bool) -> p.Failure | None:
        """Why the job that was next fails; None if it should be sent again."""
        is_cell = isinstance(job.message, _CELLS)
        began = alone if lost.began is None else lost.began
        if lost.overran:
            failure = explain_cancel() if lost.cancelled else explain_timeout(job.seconds or 0)
        elif began and (is_cell or losses >= _ATTEMPTS):
            message = f"Stopped: the kernel died while this ran ({lost.cause}), and was restored."
            failure = p.Failure("KernelDied", message, stopped=True)
        elif losses > _ATTEMPTS:
            raise RuntimeLost(f"the kernel does not stay up: {lost.cause}")
        else:
            return None
        if isinstance(job.message, p.Cell | p.ResumeCell):
            called_out = isinstance(job.message, p.ResumeCell)
            waiting = self.waiting.get(getattr(job.message, "cell", 0))
            final = getattr(waiting.outcome.value, "final", "") if waiting else ""
            failure.message += f" {aftermath(stopped=True, called_out=called_out, final=final)}"
        return failure

    def start(self) -> None:
        """Make sure that there is a kernel, and that it holds all that has been committed."""
        self.check_open()
        if self._in_step:
            return
        problem = ""
        for _ in range(_ATTEMPTS + 2):
            try:
                passed_over: list[str] = []
                for plan in self.journal.plans():
                    try:
                        findings = self._rebuild(plan)
                    except _Deviates:
                        continue
                    except _Unusable as error:
                        problem = problem or str(error)
                        passed_over.extend([str(error)] * (plan.snapshot is not None))
                    else:
                        for cause in dict.fromkeys(passed_over):
                            warn_of_checkpoint(cause)
                        self._warn_once(findings.warnings)
                        for text in findings.texts():
                            log.warning("%s", text)
                        self._in_step = True
                        return
                break
            except _LostAgain as error:
                problem = str(error)
        raise RuntimeLost(f"the runtime could not be restored: {problem}")

    def _rebuild(self, plan: RecoveryPlan) -> Findings:
        """Returns all that differs from the record."""
        self.backend.restart()
        replacements = (x.number for x in plan.definitions if getattr(x.entry, "replaces", False))
        findings = Findings(max(replacements, default=0), self.journal.rules)
        jobs = [self._job(x.number, p.decode_entry(x.encoded)) for x in plan.definitions]
        for job, outcome in zip(jobs, self._must_run(jobs), strict=True):
            if outcome.failure is not None:
                raise _Unusable(_unloadable(job.message, outcome.failure))
            findings.warnings.extend(outcome.warnings)
        if plan.snapshot is not None:
            self._restore(plan, plan.snapshot, findings)
        tail: Iterator[JournalRecord] = filter(_is_redone, plan.tail)
        if plan.check is not None:
            entry, digests = plan.check
            earlier, later = _split(tail, entry)
            self._redo_all(earlier, findings)
            if findings.entries or self._verify(digests, findings).variables:
                raise _Deviates
            tail = later
        self._redo_all(tail, findings)
        if self.journal.last_number:
            self._verify(p.Digests(), findings, last=True)
        return findings

    def _restore(self, plan: RecoveryPlan, snapshot: p.Snapshot, findings: Findings) -> None:
        findings.note_snapshot(snapshot)
        entry, self._saved_entities = plan.entry, snapshot.count or 0
        restore = p.Restore(snapshot, entry)
        if not findings.has_same_code(entry):  # which may rightly restore an object otherwise
            restore = p.Restore(
                snapshot := msgspec.structs.replace(snapshot, exact=False, digests=None)
            )
        try:
            for rows in plan.rows():
                self._must_run([self._job(0, p.LoadRows(rows))])
        except msgspec.DecodeError as error:
            raise _Unusable(f"it is damaged ({error})") from None
        [outcome] = self._must_run([self._job(0, restore)])
        if outcome.failure is not None:
            raise _Unusable(outcome.failure.message)
        findings.warnings.extend(outcome.warnings)
        if snapshot.digests is not None:
            differing = self._verify(snapshot.digests, findings)
            findings.note_digests(entry, differing, snapshot.doubts)

    def _verify(self, digests: p.Digests, findings: Findings, *, last: bool = False) -> p.Digests:
        [outcome] = self._must_run([self._job(0, p.Verify(digests, last))])
        findings.warnings.extend(outcome.warnings)
        return outcome.digests or p.Digests()

    def _redo_all(self, entries: Iterator[JournalRecord], findings: Findings) -> None:
        for batch in in_batches(entries):
            self._redo(batch, findings)

    def _redo(self, entries: Sequence[JournalRecord], findings: Findings) -> None:
        jobs, ran = [], []
        self._track(entries)
        for record in entries:
            was = record.outcome
            waited = p.CallOut(0, []) if isinstance(was.value, p.CallOut) else None
            recorded = p.Outcome(
                was.failure, effects=was.effects, value=waited, digests=was.digests
            )
            run = record.number not in self._unrunnable and not (
                was.failure and was.failure.stopped
            )
            ran.append(run)
            jobs.append(
                self._job(record.number, p.Redo(p.decode_entry(record.encoded), recorded, run))
            )
        for record, outcome, run in zip(entries, self._must_run(jobs), ran, strict=True):
            if outcome.failure is not None and outcome.failure.kind == Differs.__name__:
                raise _Unusable(outcome.failure.message)
            findings.note_redone(record, outcome, ran=run)

    def _must_run(self, jobs: list[Job]) -> list[p.Outcome]:
        outcomes: list[p.Outcome] = []
        lost = self.backend.run(jobs, outcomes.append, _nothing) if jobs else None
        if lost is not None:
            number = jobs[min(len(outcomes), len(jobs) - 1)].number
            if lost.began and (lost.overran or number in self._suspects):
                self._unrunnable.add(number)
            self._suspects.add(number)
            raise _LostAgain(f"the kernel died again ({lost.cause})")
        return outcomes
