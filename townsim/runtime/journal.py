"""The record from which a lost kernel is rebuilt."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from townsim.kernel import protocol as p

_PATIENCE = 30


class Logged(NamedTuple):
    number: int
    entry: p.AnyEntry
    encoded: bytes
    """The entry as it was sent. Its buffers, unlike those of `entry`, cannot change afterwards."""
    outcome: p.Outcome


class Plan(NamedTuple):
    """One way to rebuild a kernel: load the code, restore the snapshot, and redo the rest."""

    definitions: Sequence[Logged]
    snapshot: p.Snapshot | None
    tail: Iterable[Logged]


def leaves_a_mark(logged: Logged) -> bool:
    """Whether a kernel differs for having run this entry."""
    failure = logged.outcome.failure
    if isinstance(logged.entry, p.Observe | p.Survey):
        return False
    if isinstance(logged.entry, p.Answer):
        return True  # even a stopped one ends the cell that was waiting
    if isinstance(logged.entry, p.Cell | p.RefCell | p.Reveal):
        return failure is None or not failure.stopped
    return failure is None


class Journal:
    """Kept in memory, and cut back at each checkpoint."""

    lasting = False

    def __init__(self) -> None:
        self.last_number = 0
        self._definitions: list[Logged] = []
        self._snapshot: p.Snapshot | None = None
        self._tail: list[Logged] = []
        self._passed_over = 0

    def admit(self, encoded: bytes) -> None:
        """Refuse an entry that could not be kept."""

    def append(self, entries: Sequence[Logged]) -> None:
        self._tail.extend(filter(leaves_a_mark, entries))
        self.last_number = entries[-1].number

    def checkpoint(self, snapshot: p.Snapshot) -> None:
        # Running the entries again would bring back what this snapshot lacks, so put it off.
        self._passed_over += 1
        if not snapshot.exact and self._passed_over <= _PATIENCE:
            return
        self._passed_over = 0
        self._definitions.extend(x for x in self._tail if isinstance(x.entry, p.Define))
        self._snapshot, self._tail = snapshot, []

    def plans(self) -> Iterator[Plan]:
        """The ways to rebuild, quickest first."""
        yield Plan(self._definitions, self._snapshot, self._tail)

    def note_session(self, name: str, ttl: float | None, last_used: float) -> None:
        """This and the next five matter only to a journal that outlives the process."""

    def forget_session(self, name: str, *, closed: bool) -> None: ...

    def sessions(self) -> list[tuple[str, float | None, float]]:
        return []

    def note_call(self, entry: int, position: int, text: str, result: p.Result | None) -> None:
        """Called before a call out is made, and again with its result."""

    def calls_begun(self, entry: int) -> dict[int, p.Result | None]:
        return {}

    def flush(self) -> None: ...

    def close(self) -> None:
        self._definitions, self._snapshot, self._tail = [], None, []
