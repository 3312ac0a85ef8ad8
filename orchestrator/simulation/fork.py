"""Forking a run: where the fork begins, what it leaves out, and which edits it repeats.

`Simulation.fork` is the entry point, and `storage/fork.py` copies the parent's rows.
"""

import logging
import pickletools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from townsim import protocol as p
from townsim.errors import TownsimError, UsageError
from townsim.orchestrator.simulation.config import Exclusion
from townsim.orchestrator.simulation.records import RunReader, RunRecorder, reading
from townsim.runtime.client import KernelClient
from townsim.runtime.ref import Address
from townsim.storage.database import to_json
from townsim.storage.file import RunFile
from townsim.storage.fork import branch, left_out
from townsim.util import PathLike, did_you_mean

_CELLS = ("Cell", "Reveal", "RefCell")

log = logging.getLogger("townsim.simulation")


class ForkPoint(NamedTuple):
    """The run and the tick from which a fork begins, and what the fork is to leave out."""

    parent: PathLike
    tick: int
    exclusions: list[Exclusion]

    def create_file(self, out: PathLike | None, *, overwrite: bool) -> RunFile:
        """The fork's run file, not yet published."""
        edits = {each.cell for each in self.exclusions if each.cell is not None and not each.kind}
        file = branch(self.parent, self.tick, out, overwrite=overwrite, without_edits=edits)
        try:
            if self.exclusions:
                file.set(left_out=[*file.settings().get("left_out", ()), *self.exclusions])
                file.commit()
        except BaseException:
            file.close()
            raise
        return file


def plan_fork(
    path: PathLike, tick: int | None, cells: int | Sequence[int], agents: str | Sequence[str]
) -> ForkPoint:
    """Check the cells and agents that a fork is to leave out, and choose its tick if need be."""
    numbers, names = _listed("without_cell", cells, int), _listed("without_agent", agents, str)
    if tick is None and not (numbers or names):
        raise UsageError("a fork needs a tick to branch from, or a cell or an agent to leave out.")
    with reading(path) as parent:
        found = [_find_cell(parent, number) for number in numbers]
        if tick is None:
            tick = 0 if names else min(latest for _, latest in found)
        end = parent.end_of(tick)
        for cell, latest in found:
            if latest < tick:
                raise UsageError(
                    f"cell {cell.cell} ran before the end of tick {tick}. "
                    f"To leave it out, branch from tick {latest} or earlier."
                )
        for name in names:
            _check_agent(parent, name, tick, end)
    absent = [Exclusion(name, tick + 1) for name in names]
    return ForkPoint(path, tick, [cell for cell, _ in found] + absent)


def _listed(name: str, given: Any, kind: type) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple | set | range) else [given]
    for item in items:
        if not isinstance(item, kind) or isinstance(item, bool):
            what = "a cell's number" if kind is int else "a character's name"
            raise UsageError(f"{name} takes {what}, or a list of them, not {item!r:.60}.")
    return list(dict.fromkeys(items))


def _find_cell(parent: RunReader, number: int) -> tuple[Exclusion, int]:
    """The exclusion of a cell, and the last tick that ended before that cell."""
    row = parent.first_segment(number)
    if row is None or row.kind not in _CELLS:
        what = "there is no cell" if row is None else "only a cell can be left out, and not entry"
        kind = "" if row is None else f" ({row.kind})"
        raise UsageError(f"{what} {number}{kind}. `townsim why` and Run.cells() give the numbers.")
    if (before := parent.tick_before(row.number)) is None:
        raise UsageError(f"cell {row.number} is in no tick, so a fork cannot leave it out.")
    latest, start = before
    if not _is_of_a_tick(p.decode_entry(row.message)):
        return Exclusion(row.author, row.tick, row.number), latest
    index = sum(map(_is_of_a_tick, parent.earlier_alike(row, start)))
    return Exclusion(row.author, row.tick, row.number, row.kind, index), latest


def _is_of_a_tick(entry: p.Entry) -> bool:
    return isinstance(entry, p.Reveal) or (isinstance(entry, p.Cell) and entry.scheduled)


def _check_agent(parent: RunReader, name: str, tick: int, end: int) -> None:
    """A misspelt name would leave nothing out, and so pass for an agent that does not matter."""
    characters = parent.characters()
    if name not in characters:
        hint = did_you_mean(name, characters, cutoff=0.5)
        raise UsageError(f"no character named {name!r} takes a turn in this run.{hint}")
    if not parent.has_entries_by(name, after=end):
        raise UsageError(f"{name} takes no turn after tick {tick}, so there is none to leave out.")


class Exclusions:
    """The cells and the agents that a fork leaves out in one tick."""

    def __init__(self, left_out: Sequence[Exclusion], tick: int) -> None:
        self.agents = {each.agent for each in left_out if each.cell is None and each.tick <= tick}
        self._cells = {(e.agent, e.kind, e.index): e.cell for e in left_out if e.tick == tick}
        self.has_cells = bool(self._cells)
        self._sent: Counter[tuple[str, str]] = Counter()

    def applied_to(
        self, entry: p.Cell | p.Reveal | p.ResumeCell
    ) -> p.Cell | p.Reveal | p.ResumeCell:
        """The entry, or a no-op if it is left out. Give this each cell of the tick, in order."""
        key = (entry.session, p.tag_of(entry))
        number = self._cells.get((*key, self._sent[key]))
        self._sent[key] += 1
        if number is None:
            return entry
        sealed = getattr(entry, "sealed", False)
        return p.Cell(entry.session, left_out(number), scheduled=True, sealed=sealed)


def pin_parent_refs(client: KernelClient, records: RunRecorder) -> None:
    """Keep the entities that the parent's later edits refer to, even if the world drops them.

    In the parent, the user's Refs kept them. The fork has no such Refs.
    """
    for edit in records.parent_edits(later_too=True):
        if isinstance(payload := getattr(edit.entry, "values", None), p.Payload):
            client.pin(_possible_entities(payload))


def _possible_entities(payload: p.Payload) -> Iterator[int]:
    """The number of each Ref in a payload, among other numbers, found without unpickling it."""
    if payload.data:
        for (_, number, _), (following, _, _) in pairwise(pickletools.genops(payload.data)):
            if type(number) is int and following.name == "TUPLE2":  # as in ("entity", 7)
                yield number
    yield from map(int, re.findall(r'"\$entity":(\d+)', to_json(payload.entities)))


def repeat_parent_edits(client: KernelClient, records: RunRecorder) -> None:
    """Make the edits that the parent's orchestrator made by hand after the tick just ended."""

    def settle(position: int, done: object = None) -> None:
        """Queued just before the edit's own entry, so that both are committed together."""
        records.remove_parent_edit(position)

    for position, failed, labels, entry in records.parent_edits():
        if isinstance(entry, p.Define) and entry.replaces:
            # The running kernel would ignore it, and a restored one would not.
            entry.replaces = False
            log.warning(
                "The parent run was given new code at tick %d. This fork keeps the code that "
                "it began with, so it may differ from here on.",
                records.tick,
            )
        error: str | None
        if missing := [
            label for number, label in labels.items() if _label(client, number) != label
        ]:
            error = f"it was made to {missing[0]}, which is not the same entity here."
            settle(position)
            records.file.commit()
        elif isinstance(entry, p.Cell):
            error = client.execute(entry, partial(settle, position)).error
        else:
            failure = client.submit([entry], partial(settle, position))[0].outcome.failure
            error = None if failure is None else failure.message
        if error is not None and not failed:
            log.warning("An edit of the parent run failed in this fork: %s", error)


def _label(client: KernelClient, number: int) -> str | None:
    try:
        return client.look("value", Address(client, ("entity", number), "")).label
    except (KeyError, TownsimError):
        return None
