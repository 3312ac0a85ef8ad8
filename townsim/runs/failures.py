"""Reads the agents' failed cells from a run file."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from townsim import protocol as p
from townsim.storage import database

_FAILED_CELLS = """
SELECT a.tick, a.author, a.number, a.text, z.outcome FROM entries AS z
JOIN entries AS a ON a.number = coalesce(z.cell, z.number)
WHERE z.error IS NOT NULL AND a.kind IN ('Cell', 'Reveal') AND a.author != ? ORDER BY z.number
"""


class FailureRow(NamedTuple):
    """A cell that failed. `number` is that of the journal entry that began it."""

    tick: int
    author: str
    number: int
    code: str
    failure: p.Failure


def failed_cells(path: Path) -> Iterator[FailureRow]:
    with database.reading(path) as db:
        rows = db.execute(_FAILED_CELLS, (p.ORCHESTRATOR,)).fetchall()
    for tick, author, number, code, outcome in rows:
        if failure := p.decode_outcome(outcome).failure:
            yield FailureRow(tick, author, number, code, failure)
