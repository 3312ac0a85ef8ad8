"""Tells a model what its code had done when the program was stopped, so that it repeats nothing."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Protocol

from townsim import protocol as p
from townsim.agents.parsing import fenced
from townsim.runtime.bridges import CallRecord
from townsim.storage.journal import JournalRecord
from townsim.storage.model_calls import PastCall, PastCell

_MOST_LISTED = 30
_ADVICE = (
    "Do not repeat what has been done. If a call was under way, find out whether it took effect "
    "before you make it again."
)


class EarlierCalls(CallRecord, Protocol):
    """A record of calls, some of which an earlier run made without this run's model knowing."""

    def has_unreported(self, agent: str) -> bool: ...

    def report(self, agent: str) -> list[PastCall]: ...

    def carry_on(self) -> None:
        """Recall nothing, since the work goes on from where the earlier run stopped."""

    def recall_verdict(self, question: object) -> Any:
        """What a person answered in an earlier run. None if they were not asked."""

    def keep_verdict(self, question: object, verdict: Any) -> None: ...


def _listed(calls: Sequence[PastCall]) -> list[str]:
    def line(call: PastCall) -> str:
        if not call.has_ended:
            return f"- {call.text} was under way, so it may or may not have taken effect."
        return f"- {call.text} {f'failed: {call.error:.200}' if call.error else 'finished.'}"

    ended = [call for call in calls if call.has_ended]
    left_out = len(ended) - _MOST_LISTED
    more = [f"- {left_out:,} earlier calls ended."] if left_out > 0 else []
    shown = [*ended[-_MOST_LISTED:], *(call for call in calls if not call.has_ended)]
    return [*more, *map(line, shown)]


def cell_notice(cell: PastCell) -> str:
    """What to tell a model whose cell's result never reached it."""
    head = "The program was stopped before you saw the result of this code of yours:"
    ending = "It ran to its end." if cell.has_ended else "It did not reach its end."
    return "\n".join([head, fenced(cell.code), ending, *_listed(cell.calls), _ADVICE])


def stage_notice(calls: Sequence[PastCall]) -> str:
    """What to tell a model of the calls that it made in an earlier run of its stage."""
    head = "You began this task before, and the program was stopped. You had made these calls:"
    reuse = "If you need a finished call's result, make the very same call: that only recalls it."
    return "\n".join([head, *_listed(calls), f"{_ADVICE} {reuse}"])


def cut_short(segments: Sequence[JournalRecord]) -> PastCell:
    """A cell whose task was stopped after it had called out, from the entries of its segments."""
    calls = []
    for segment, following in zip_longest(segments, segments[1:]):
        results = getattr(following and following.entry, "results", ())
        made = segment.outcome.value.calls if isinstance(segment.outcome.value, p.CallOut) else ()
        for call, result in zip_longest(made, results):
            error = f"{result.error}: {result.message}" if result and result.error else None
            if call.bridge:
                calls.append(PastCall(call.text, result is not None, error))
    last = segments[-1].outcome
    has_ended = last.failure is None and not isinstance(last.value, p.CallOut)
    return PastCell(getattr(segments[0].entry, "source", ""), calls, has_ended)
