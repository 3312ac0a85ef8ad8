"""Answers the prompts of `World.step()` with the model named `world`."""

import json
from collections import defaultdict, deque
from collections.abc import Awaitable

from townsim import protocol as p
from townsim.agents.helpers import HostHelpers
from townsim.agents.models.base import Reply, Request
from townsim.agents.models.recording import request_digest
from townsim.errors import ModelError
from townsim.kernel.cells.helpers import SECOND_TRY
from townsim.orchestrator.simulation.ticks.turn import Participant, TickCalls
from townsim.runtime.event_loop import block_on


class WorldQueries:
    """The model calls of one attempt at a tick's `step()`.

    A reply on record is found by its request, not by its position. The world may have changed since
    an earlier attempt or in a fork, and the prompts that are still the same keep their answers.
    """

    def __init__(self, world: Participant, calls: TickCalls) -> None:
        assert world.model is not None and calls.recorder.conversations is not None
        self._world, self._model, self._calls = world, world.model, calls
        self._conversations = calls.recorder.conversations
        self._serve = HostHelpers(world.conversation, self._ask, list, calls.tick)
        self._on_record: dict[str, deque[int]] = defaultdict(deque)
        self._last_number = 0
        for number, digest in self._conversations.digests_of(calls.tick, world.name):
            self._on_record[digest].append(number)
            self._last_number = number
        self._failed: list[int] = []
        """The numbers of the calls that may have given `step()` no usable answer."""

    def answer(self, asked: p.Prompts) -> p.Step:
        """The entry that lets `step()` go on."""
        if not any(SECOND_TRY in prompt for prompt in asked.prompts):
            self._failed = []
        answers = block_on(self._serve("llm_query", asked.prompts, json.loads(asked.schema)))
        return p.Step(answers=json.dumps(answers))

    def discard_failures(self) -> None:
        """Have the next attempt ask anew for what made this one fail, or it would fail alike."""
        self._conversations.withdraw(self._calls.tick, self._world.name, self._failed)

    def _ask(self, request: Request) -> Awaitable[Reply]:
        if known := self._on_record.get(request_digest(self._model, request)):
            return self._call(request, known.popleft())
        self._last_number += 1
        return self._call(request, self._last_number)

    async def _call(self, request: Request, number: int) -> Reply:
        if SECOND_TRY in request.messages[-1].content:
            self._failed.append(number)
        try:
            return await self._calls.ask(self._world, request, number)
        except ModelError:
            self._failed.append(number)
            raise
