"""Compares a rebuilt kernel with the record, and words the differences for the user."""

import re
from collections.abc import Container, Iterator

from townsim import protocol as p
from townsim.kernel.recovery.variable_digests import label_of
from townsim.storage.journal import JournalRecord

_MOST_NAMED = 10
_ALWAYS_DIFFERS = re.compile(r" at 0x[0-9a-f]+|^Note: The runtime was restored.*\n", re.MULTILINE)
_CAUSES = "It may depend on a clock, an unseeded generator, a file or the order of a set."


class Findings:
    """The ways in which one recovery left the record."""

    def __init__(self, new_code_at: int, rules: int) -> None:
        """`new_code_at` is the entry at which the run was last given new code, or 0."""
        self._new_code_at, self._rules = new_code_at, rules
        self.warnings: list[str] = []
        """The kernel's own warnings."""
        self.entries: list[str] = []
        """A sentence on each entry that gave another result."""
        self._outputs: list[str] = []
        self._missing: list[str] = []
        self._variables: dict[str, None] = {}
        self._tick: int | None = None

    def has_same_code(self, entry: int) -> bool:
        return entry >= self._new_code_at

    def note_snapshot(self, snapshot: p.Snapshot) -> None:
        lost = [label_of(session, name) for session, name in snapshot.lost]
        self._missing.extend(
            f"The runtime was restored without {label}, which could not be saved." for label in lost
        )
        self._missing.extend(
            f"The runtime was restored from a checkpoint, and {label} may not be as it was: {why}."
            for label, why in snapshot.doubts.items()
            if label not in lost
        )

    def note_digests(self, entry: int, differing: p.Digests, named: Container[str] = ()) -> None:
        labels = [*differing.variables, *(differing.statics if self.has_same_code(entry) else ())]
        self._variables.update((label, None) for label in labels if label not in named)

    def note_redone(self, record: JournalRecord, outcome: p.Outcome, *, ran: bool) -> None:
        entry, was, failure = record.entry, record.outcome, outcome.failure
        self.warnings.extend(outcome.warnings)
        if outcome.digests is not None:
            self.note_digests(record.number, outcome.digests)
        is_comparable = ran and self.has_same_code(record.number)
        has_failed = failure and not outcome.finished and failure.kind != p.OVERRULED
        if failure and has_failed and isinstance(entry, p.Inject | p.Handoff):
            name = (entry.to if isinstance(entry, p.Handoff) else entry).name
            self._missing.append(f"The runtime was restored without {name}: {failure.message}")
        elif isinstance(entry, p.EndTick | p.Observe) and not is_comparable:
            return
        elif not outcome.finished:
            self.entries.append(
                f"{_title(record)} gave another result while the runtime was restored"
                f"{f' ({failure.message})' if failure else ''}. "
                "The world has the first result; variables may not."
            )
        elif isinstance(was.value, p.TickMetrics) and isinstance(outcome.value, p.TickMetrics):
            if was.value.state_hash != outcome.value.state_hash and self._tick is None:
                self._tick = was.value.tick
        elif is_comparable and self._rules > 1 and was.output != outcome.output:
            before, now = (_ALWAYS_DIFFERS.sub("", x.output).rstrip() for x in (was, outcome))
            if before != now:
                self._outputs.append(_title(record))

    def texts(self) -> Iterator[str]:
        yield from self._missing
        yield from self.entries[:_MOST_NAMED]
        if len(self.entries) > _MOST_NAMED:
            yield f"So did {len(self.entries) - _MOST_NAMED:,} later entries."
        if self._outputs:
            more = f", as did {len(self._outputs) - 1:,} later ones" * (len(self._outputs) > 1)
            yield f"{self._outputs[0]} printed something else this time{more}. {_CAUSES}"
        if labels := list(self._variables):
            more = f" and {len(labels) - _MOST_NAMED:,} more" * (len(labels) > _MOST_NAMED)
            yield (
                f"The runtime was restored with another value in {', '.join(labels[:_MOST_NAMED])}"
                f"{more}, so the run may not go on as an unbroken one would. {_CAUSES}"
            )
        if self._tick is not None:
            yield (
                f"The restored world does not have the state hash that was recorded for tick "
                f"{self._tick}. Replay the run to find the first field that differs."
            )


def _title(record: JournalRecord) -> str:
    code = " ".join(getattr(record.entry, "source", "").split())[:60]
    what = f"`{code}`" if code else p.tag_of(record.entry)
    return f"Entry {record.number} ({p.author_of(record.entry)}: {what})"
