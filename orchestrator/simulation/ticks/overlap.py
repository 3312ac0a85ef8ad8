"""One step of a crowd, in which the kernel and the models work at the same time.

The first calls go out while later characters observe, and the first cells run while later replies
are awaited. Every cell still follows every observation, and the cells keep their order, so the
world is the same as if each phase had waited for the one before. Only a model that looks at the
live world could tell, so once one does, its run overlaps no more.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

from townsim import protocol as p
from townsim.orchestrator.simulation.ticks.turn import HumanTurn, Turn
from townsim.runtime.client import KernelClient, on_use
from townsim.runtime.event_loop import to_its_end
from townsim.storage.journal import JournalRecord

log = logging.getLogger("townsim.simulation")

GROUP = 64
"""The calls that are begun, and the fewest cells that are sent, at a time."""

Listener = Callable[[Any], None]
Submit = Callable[[list[Any], Listener], list[JournalRecord]]
"""Runs entries. The listener is given each of their records, as soon as may be."""

_used_by_models: WeakSet[KernelClient] = WeakSet()


def can_overlap(client: KernelClient, turns: Sequence[Turn]) -> bool:
    """A human is asked once the models have replied, since no reply is recorded meanwhile."""
    if client.backend == "inline" or len(turns) <= 2 * GROUP or client in _used_by_models:
        return False
    awake = sum(x.participant.model is not None and not x.conversation.state.rest for x in turns)
    return awake > 2 * GROUP and HumanTurn not in map(type, turns)


class OverlappingStep:
    """One such step. A thread waits for the kernel, so that each reply is recorded as it arrives,
    however long a cell takes.
    """

    _kernel: "asyncio.Task[list[JournalRecord]]"
    _unasked: deque[Turn]

    def __init__(
        self, client: KernelClient, submit: Submit, take: Callable[[JournalRecord], None]
    ) -> None:
        """`take` is given the record of each observation and cell, in the caller's thread."""
        self._client, self._submit, self._take = client, submit, take
        self._groups: SimpleQueue[list[p.Cell] | None] = SimpleQueue()
        self._ran: asyncio.Queue[Sequence[JournalRecord]] = asyncio.Queue()
        self._unseen: set[str] = set()
        self._decisions: dict[Turn, asyncio.Task[None]] = {}
        self._sent = 0

    async def run(
        self, steps: Sequence[Turn | p.Cell], observations: list[p.Observe]
    ) -> tuple[list[p.Cell], list[JournalRecord]]:
        """Make the observations, have the turns decide, and run the first segment of each cell.

        An error is raised only once the calls have ended, as they are paid for.
        """
        loop = asyncio.get_running_loop()
        self._unseen = {entry.session for entry in observations}
        self._unasked = deque(step for step in steps if isinstance(step, Turn))

        def tell(records: Sequence[JournalRecord]) -> None:
            loop.call_soon_threadsafe(self._ran.put_nowait, records)

        with ThreadPoolExecutor(1, "townsim-cells") as thread:
            self._kernel = loop.create_task(to_its_end(thread, self._send, observations, tell))
            self._kernel.add_done_callback(lambda _: self._ran.put_nowait(()))
            tasks: list[asyncio.Task[Any]] = [self._kernel]
            watching = on_use.set(self._note_use)
            try:
                try:
                    await self._observe()
                    tasks.append(loop.create_task(self._ask_the_rest()))
                    cells = await self._queue_cells(steps)
                finally:
                    self._groups.put(None)
                while await self._take_next():
                    pass
                return cells, self._kernel.result()
            except Exception:
                await asyncio.wait(tasks)
                await asyncio.wait([*tasks, *self._decisions.values()])
                raise
            finally:
                on_use.reset(watching)
                # `cancel` also keeps asyncio from logging the error of a task that has ended.
                if left := [x for x in (*tasks, *self._decisions.values()) if x.cancel()]:
                    await asyncio.gather(*left, return_exceptions=True)

    def _note_use(self, client: KernelClient) -> None:
        if client is self._client and client not in _used_by_models:
            _used_by_models.add(client)
            if self._sent:
                log.warning(
                    "A model used the live world after some of its tick's cells had run, so what "
                    "it found depends on timing. From now on, cells wait for all replies, as they "
                    'always do with backend="inline".'
                )

    def _send(self, observations: list[p.Observe], tell: Listener) -> list[JournalRecord]:
        """The thread's work. Groups of cells that have gathered meanwhile go as one batch."""
        self._submit(observations, tell)
        groups, records = self._groups, []
        while True:
            waiting = [groups.get(), *(groups.get() for _ in range(groups.qsize()))]
            if batch := [cell for group in waiting for cell in group or ()]:
                records += self._submit(batch, tell)
            if waiting[-1] is None:
                return records

    async def _take_next(self) -> bool:
        """Take the next records. False if the thread has ended, and its error is then raised."""
        if not (records := await self._ran.get()):
            self._kernel.result()
            return False
        # They are told of before they are journalled, and no reply may be on record before them.
        while self._client.last_number < records[-1].number and not self._kernel.done():
            await asyncio.sleep(0.001)
        for record in records:
            self._unseen.discard(p.author_of(record.entry))
            self._take(record)
        return True

    async def _observe(self) -> None:
        """Take the observations as they come, and begin calls while waiting for more."""
        while self._unseen:
            if self._ran.empty() and self._ask_some():
                await asyncio.sleep(0)
            else:
                await self._take_next()

    def _ask_some(self) -> bool:
        """Begin the calls of the next turns that have observed. False if there were none."""
        unasked, count = self._unasked, 0
        while unasked and count < GROUP and unasked[0].name not in self._unseen:
            if (turn := unasked.popleft()).needs_model:
                self._decisions[turn] = asyncio.create_task(turn.decide_and_accept())
                count += 1
        return count > 0

    async def _ask_the_rest(self) -> None:
        while self._ask_some():
            await asyncio.sleep(0)  # or instant replies would all come before any cell is sent

    async def _queue_cells(self, steps: Sequence[Turn | p.Cell]) -> list[p.Cell]:
        cells: list[p.Cell] = []
        for step in steps:
            if isinstance(step, Turn):
                while (decision := self._decisions.get(step)) is None and step.needs_model:
                    await asyncio.sleep(0)
                if decision is not None:
                    await decision
                if step.goes_on and (cell := step.cell()):
                    cells.append(cell)
            else:
                cells.append(step)
            if len(cells) - self._sent == GROUP and self._client not in _used_by_models:
                self._groups.put(cells[self._sent :])
                self._sent = len(cells)
        self._groups.put(cells[self._sent :])
        return cells
