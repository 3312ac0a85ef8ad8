"""One step of a crowd, in which the kernel runs the first cells while later replies are awaited.

Every turn has observed by then, and the cells keep their order, so the world is the same as if all
had decided first. A thread waits for the kernel, so that each reply is recorded as it arrives,
however long a cell takes.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from townsim import protocol as p
from townsim.orchestrator.simulation.ticks.turn import HumanTurn, Turn
from townsim.runtime.event_loop import to_its_end
from townsim.storage.journal import JournalRecord

GROUP = 64
"""The calls that are begun, and the fewest cells that are sent, at a time."""

Listener = Callable[[Any], object]
Submit = Callable[[list[p.Cell], Listener], list[JournalRecord]]


def can_overlap(turns: Sequence[Turn]) -> bool:
    """A human is asked once the models have replied, since no reply is recorded meanwhile."""
    if sum(turn.needs_model for turn in turns) <= 2 * GROUP:
        return False
    return not any(isinstance(turn, HumanTurn) for turn in turns)


async def decide_and_run(
    turns: Sequence[Turn], submit: Submit, take: Callable[[JournalRecord], None]
) -> tuple[list[p.Cell], list[JournalRecord]]:
    """Have the turns decide, and run the first segment of each one's cell.

    `take` is given records early, while the kernel goes on. An error is raised only once all calls
    have ended, as they are paid for.
    """
    loop = asyncio.get_running_loop()
    groups: SimpleQueue[list[p.Cell] | None] = SimpleQueue()
    ran: asyncio.Queue[Sequence[JournalRecord]] = asyncio.Queue()
    decisions: dict[Turn, asyncio.Task[None]] = {}
    cells: list[p.Cell] = []

    def tell(records: Sequence[JournalRecord]) -> None:
        loop.call_soon_threadsafe(ran.put_nowait, records)

    async def begin_calls() -> None:
        for turn in turns:
            if turn.needs_model:
                decisions[turn] = loop.create_task(turn.decide_and_accept())
                if not len(decisions) % GROUP:
                    await asyncio.sleep(0)  # or instant replies would all come before any cell

    async def send_cells() -> None:
        sent = 0
        for turn in turns:
            if turn.needs_model:
                while turn not in decisions:
                    await asyncio.sleep(0)
                await decisions[turn]
            if running.done():
                return
            if turn.goes_on and (cell := turn.cell()):
                cells.append(cell)
            if len(cells) - sent == GROUP:
                groups.put(cells[sent:])
                sent = len(cells)
        groups.put(cells[sent:])

    with ThreadPoolExecutor(1, "townsim-cells") as thread:
        running = loop.create_task(to_its_end(thread, _run_groups, groups, submit, tell))
        running.add_done_callback(lambda _: ran.put_nowait(()))
        beginning = loop.create_task(begin_calls())
        try:
            try:
                await send_cells()
            finally:
                groups.put(None)
            while records := await ran.get():
                for record in records:
                    take(record)
            return cells, running.result()
        except Exception:
            await beginning
            await asyncio.wait([running, *decisions.values()])
            raise
        finally:
            # `cancel` also keeps asyncio from logging the error of a task that has ended.
            if left := [x for x in (beginning, running, *decisions.values()) if x.cancel()]:
                await asyncio.gather(*left, return_exceptions=True)


def _run_groups(
    groups: SimpleQueue[list[p.Cell] | None], submit: Submit, tell: Listener
) -> list[JournalRecord]:
    """Submit groups of cells up to a None. Those that have gathered meanwhile go as one batch."""
    records: list[JournalRecord] = []
    while True:
        waiting = [groups.get(), *(groups.get() for _ in range(groups.qsize()))]
        if batch := [cell for group in waiting for cell in group or ()]:
            records += submit(batch, tell)
        if waiting[-1] is None:
            return records
