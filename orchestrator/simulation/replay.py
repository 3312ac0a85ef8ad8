"""Runs a recorded run again, with no model, and finds where it first differs."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from townsim import protocol as p
from townsim.errors import UsageError
from townsim.orchestrator.simulation.config import RunSettings
from townsim.orchestrator.simulation.records import RunReader, reading
from townsim.orchestrator.simulation.ticks.routine_turn import routine_labels
from townsim.orchestrator.simulation.world_loader import (
    ReplacementCode,
    edited_sources,
    replacement_code,
    stored_sources,
)
from townsim.runs.run import Run
from townsim.runtime.client import KernelClient
from townsim.runtime.options import RuntimeOptions
from townsim.runtime.results import describe_change, is_shown, subject_of
from townsim.runtime.runtime import new_client
from townsim.state.changes import ChangeSet, FieldChange
from townsim.state.codec.encoding import to_json
from townsim.storage.database import Query
from townsim.storage.journal import (
    Journal,
    JournalRecord,
    RecoveryPlan,
    in_batches,
    read_definitions,
    read_entries,
    recovery_plans,
)
from townsim.util import PathLike

_BATCH = 2_000
_HOOKS = {
    p.Setup: "setup()",
    p.SelectActors: "turn()",
    p.Step: "step()",
    p.Observe: "observe() and routine()",
    p.CallRoutines: "routine()",
    p.EndTick: "the laws and metrics of the tick",
}


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first place where a replay left the record."""

    tick: int
    cell: int
    """The number of the cell, hook or injection."""
    author: str
    code: str
    field: str
    """Such as `ada.coins`. Empty if the difference is not in a field."""
    recorded: str
    replayed: str

    def __str__(self) -> str:
        code = " ".join(self.code.split())[:80]
        return (
            f"tick {self.tick}, cell {self.cell} of {self.author} ({code}): "
            f"{self.field or 'the result'} was {self.recorded}, and is now {self.replayed}"
        )


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What a replay found. The figures are those of the ticks that matched."""

    difference: Difference | None
    ticks: int
    agents: int
    cells: int
    failed_cells: int
    state_hash: str
    metrics: dict[str, float]
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.difference is None


class _ReplayJournal(Journal):
    """The journal of a replay: the run file's own entries, as far as the replay has got."""

    def __init__(self, query: Query, rules: int, start: int) -> None:
        """`start` is the entry at which the run was given its present code, or 0."""
        super().__init__()
        self.rules = rules
        self.query = query
        self.last_number = self._start = start
        self.definitions: list[JournalRecord] = []

    def append(self, entries: Sequence[JournalRecord]) -> None:
        self.last_number = entries[-1].number

    def plans(self) -> Iterator[RecoveryPlan]:
        return recovery_plans(
            self.query, self.definitions, self.last_number, self._start, exact=True
        )


class _Replayer:
    """Runs a run's entries again, each in a kernel that has the code which the entry had.

    Where the run was given new code, its kernel was rebuilt from the file. So is the replay's.
    """

    def __init__(self, reader: RunReader, options: RuntimeOptions, code: list[Any]) -> None:
        """`code` replaces the stored code from the first entry on."""
        self._reader, self._options, self._code = reader, options, code
        self._definitions = read_definitions(reader.query)
        self.changes = sorted(
            x.number for x in self._definitions if getattr(x.entry, "replaces", 0)
        )
        """The entries at which the run was given new code."""
        self._client: KernelClient | None = None
        self._start = 0

    def run(self, batch: list[JournalRecord]) -> list[JournalRecord]:
        start = max((number for number in self.changes if number < batch[0].number), default=0)
        if self._client is None or start != self._start:
            self.close()
            self._client, self._start = self._open(start), start
            self._client.start_replay()
        return self._client.replay(batch)

    def _open(self, start: int) -> KernelClient:
        journal = _ReplayJournal(self._reader.query, self._reader.settings()["rules"], start)
        client = new_client(self._options, journal)
        end = min((number for number in self.changes if number > start), default=math.inf)
        journal.definitions = [record for record in self._definitions if record.number < end]
        if replacement := client.definitions_of(self._code):
            first = JournalRecord(0, replacement, p.encode(replacement), p.Outcome())
            journal.definitions.insert(0, first)
        return client

    def close(self) -> None:
        if self._client is not None:
            self._client.close()


def replay(
    path: PathLike,
    options: RuntimeOptions,
    *,
    world: ReplacementCode,
    stored: bool,
    on_match: Callable[[int], object] | None,
) -> Replay:
    """The work of `Simulation.replay`."""
    with reading(path, thorough=True) as reader:
        rows = reader.settings()
        if rows.get("kind") != "simulation":
            raise UsageError(f"{path} holds a runtime, not a simulation, so it has no ticks.")
        settings = RunSettings.read(rows, path)
        definitions = read_definitions(reader.query)
        code = replacement_code(world, settings.world, definitions)
        if world is None and not stored:
            code = edited_sources(stored_sources(definitions))
        notes = [
            f"{source.path} differs from the code in the run file, and was replayed as it is now."
            for source in code
            if isinstance(source, p.Source)
        ]
        options = options.continuing(rows, path)
        notes.extend(filter(None, [options.access.warning]))
        with closing(_Replayer(reader, options, code)) as replayer:
            tick, difference = _compare_all(replayer, reader, notes, on_match)
        replaced = max(replayer.changes, default=0)
        if code and difference is not None and difference.cell < replaced:
            at, _ = reader.tick_and_text(replaced)
            notes.append(
                f"The run was given new code at tick {at}. Replay the stored code to give each "
                "tick the code that it had."
            )
        cells, failed = reader.cell_counts(tick)
        agents, state_hash = reader.agents_and_hash(tick)
    metrics = Run(path).metrics()[tick] if tick >= 0 else {}
    return Replay(
        difference=difference,
        ticks=max(tick, 0),
        agents=agents,
        cells=cells,
        failed_cells=failed,
        state_hash=state_hash,
        metrics={name: value for name, value in metrics.items() if name != "tick"},
        notes=notes,
    )


def _compare_all(
    replayer: _Replayer,
    reader: RunReader,
    notes: list[str],
    on_match: Callable[[int], object] | None,
) -> tuple[int, Difference | None]:
    """The last tick that matched, and the first difference."""
    done = 0
    for tick, last, state_hash in reader.ticks():
        for batch in _batches(read_entries(reader.query, done, last, observations=True)):
            for old, new in zip(batch, replayer.run(batch), strict=True):
                found = _compare(old, new.outcome, state_hash, notes, reader)
                if found is not None:
                    cell = old.entry.cell if isinstance(old.entry, p.ResumeCell) else old.number
                    at, text = reader.tick_and_text(cell)
                    code = _HOOKS.get(type(old.entry), text)
                    return tick - 1, Difference(
                        tick=at,
                        cell=cell,
                        author=p.author_of(old.entry),
                        code=code or p.tag_of(old.entry),
                        field=found[0],
                        recorded=found[1],
                        replayed=found[2],
                    )
        done = last
        if on_match is not None:
            on_match(tick)
    return tick, None


def _batches(entries: Iterator[JournalRecord]) -> Iterator[list[JournalRecord]]:
    """Batches of consecutive entries, with each stopped cell in one of its own. A hook that failed
    and was later tried again left no trace, and is not run.
    """

    def batch_size(record: JournalRecord) -> int:
        failure = record.outcome.failure
        is_cell = isinstance(record.entry, p.Cell | p.ResumeCell | p.RefCell | p.Reveal)
        if isinstance(record.entry, p.Define) or (failure and not is_cell):
            return 0
        return 1 if failure and failure.stopped else _BATCH

    for size, group in itertools.groupby(entries, batch_size):
        yield from in_batches(group, size) if size else ()


def _compare(
    old: JournalRecord, new: p.Outcome, state_hash: str, notes: list[str], reader: RunReader
) -> tuple[str, str, str] | None:
    """What differs, what it was, and what it is now."""
    was = old.outcome
    if (was.failure is None) != (new.failure is None):
        name, *_ = _first_field(was.effects, new.effects) or ("",)
        return name, _verdict(was), _verdict(new)
    if found := _first_field(was.effects, new.effects):
        return found
    if isinstance(was.value, p.Prompts) or isinstance(new.value, p.Prompts):
        before, now = (getattr(each.value, "prompts", []) for each in (was, new))
        if len(before) != len(now):
            return "the number of prompts", str(len(before)), str(len(now))
        if was.value != new.value:
            _note(notes, "The prompts of step() differ", f"first in cell {old.number}")
    elif isinstance(was.value, p.PromptContext) and isinstance(new.value, p.PromptContext):
        if was.value.routine != new.value.routine:
            return "the routine's code", repr(was.value.routine), repr(new.value.routine)
        _, told = reader.tick_and_text(old.number)
        if told != new.value.observation and (told or not reader.is_light):
            _note(notes, "Observations differ", f"first in cell {old.number}")
    elif isinstance(old.entry, p.CallRoutines):
        then, at_present = (routine_labels(old.entry, each) for each in (was, new))
        for name, label in then.items():
            if at_present.get(name) != label:
                other = at_present.get(name, "text or an error")
                return f"the routine of {name}", label or "nothing", other or "nothing"
    elif isinstance(was.value, p.TickMetrics) and isinstance(new.value, p.TickMetrics):
        if new.value.state_hash != state_hash:
            return "the state hash", state_hash, new.value.state_hash
        if to_json(was.value.metrics) != to_json(new.value.metrics):
            _note(notes, "Metrics differ", f"first in tick {new.value.tick}")
    elif was.output != new.output:
        _note(notes, "Printed output differs", f"first in cell {old.number}")
    return None


def _note(notes: list[str], what: str, where: str) -> None:
    if not any(note.startswith(what) for note in notes):
        notes.append(f"{what} from the record, {where}.")


def _verdict(outcome: p.Outcome) -> str:
    failure = outcome.failure
    cause = "" if failure is None else failure.message.partition(" The world is unchanged")[0]
    return "done" if failure is None else f"failed ({' '.join(cause.split())})"


def _first_field(old: ChangeSet, new: ChangeSet) -> tuple[str, str, str] | None:
    if to_json(old.changes) == to_json(new.changes) and _made(old) == _made(new):
        return None
    sides = [_changes_by_place(effects) for effects in (old, new)]
    for key in {**sides[0], **sides[1]}:
        pair = [side.get(key, []) for side in sides]
        told = [
            [describe_change(change, "", effects.labels, effects.objects) for change in changes]
            for changes, effects in zip(pair, (old, new), strict=True)
        ]
        # Equal changes can refer to new objects that differ.
        values = [repr([(each.new, each.edits) for each in side]) for side in told]
        if to_json(pair[0]) != to_json(pair[1]) or values[0] != values[1]:
            was, now = (
                "; ".join("; ".join(x.edits).lstrip(": ") or f"set to {x.new!r}" for x in side)
                for side in told
            )
            path = (told[0] or told[1])[0].path
            return path, was[:200] or "unchanged", now[:200] or "unchanged"
    return None


def _made(effects: ChangeSet) -> bytes:
    return to_json(effects.objects and effects.objects.defined)


def _changes_by_place(effects: ChangeSet) -> dict[tuple[int, str], list[FieldChange]]:
    places: dict[tuple[int, str], list[FieldChange]] = {}
    for change in filter(is_shown, effects.changes):
        places.setdefault(subject_of(change), []).append(change)
    return places
