"""The rows of the cells that wait for a person's approval, so that a restart can ask again."""

from typing import NamedTuple

import msgspec

from townsim import protocol as p
from townsim.storage.file import RunFile
from townsim.storage.journal import JournalRecord, read_entries


class HeldCell(NamedTuple):
    """An agent's cell that waits for an approval, to begin or to make a call."""

    task: str
    cell: p.Cell
    number: int = 0
    """The entry that began it, or 0 if it has not begun."""


def hold(file: RunFile, agent: str, held: HeldCell | None) -> None:
    """Commit what an agent waits with, or that it no longer waits."""
    if held is None:
        file.run("DELETE FROM approvals WHERE agent = ?", agent)
    else:
        file.put("approvals", (agent, held.task, msgspec.msgpack.encode(held.cell), held.number))
    file.commit()


def held_cell(file: RunFile, agent: str) -> HeldCell | None:
    select = "SELECT task, cell, entry FROM approvals WHERE agent = ?"
    for task, cell, number in file.query(select, agent):
        return HeldCell(task, msgspec.msgpack.decode(cell, type=p.Cell), number)
    return None


def segments_of(file: RunFile, number: int) -> list[JournalRecord]:
    """The entries of the cell that began with this one."""
    select = "SELECT number FROM entries WHERE number = ? OR cell = ? ORDER BY number"
    return [
        record
        for (each,) in file.query(select, number, number)
        for record in read_entries(file.query, each - 1, each, observations=False)
    ]
