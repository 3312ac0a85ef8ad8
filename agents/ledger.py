"""Makes model calls within a budget, records each reply as it arrives, and pays for none twice."""

from townsim.agents.budget import Meter
from townsim.agents.mind import complete
from townsim.agents.model import Model, Reply, Request, Usage
from townsim.agents.recording import from_stored, name_of, request_digest, to_stored
from townsim.errors import ModelError, ModelUnavailable, StorageError
from townsim.runs.conversations import Conversations, StoredReply

CallKey = tuple[int, str, int]
"""The tick, the agent, and the call's number among that agent's in the tick."""


class Ledger:
    def __init__(self, meter: Meter, conversations: Conversations) -> None:
        self.meter = meter
        self.conversations = conversations
        self.reused = 0
        self._received: dict[CallKey, StoredReply] = {}
        self._broken: StorageError | None = None

    def begin(self, tick: int) -> None:
        """If the tick was begun before, the replies that it got then are used again."""
        self.conversations.file.commit()
        self._received, self._broken = self.conversations.replies_of(tick), None

    async def ask(self, key: CallKey, model: Model, request: Request) -> Reply:
        if key in self._received:
            return from_stored(self._received[key])
        digest = request_digest(model, request)
        stored = self.conversations.spare_reply(key, digest)
        reused = stored is not None
        if stored is None:
            stored = await self._call(model, request)
        self.reused += reused
        try:
            self.conversations.record_call(
                key, name_of(model), digest, request.messages, request.schema, stored, reused=reused
            )
        except StorageError as error:
            self._broken = error
            raise
        return from_stored(stored)

    async def _call(self, model: Model, request: Request) -> StoredReply:
        async with self.meter.admit(model, request):
            if self._broken is not None:
                raise self._broken
            try:
                reply = await complete(model, request)
            except ModelUnavailable:
                raise
            except ModelError as error:
                self.meter.charge(request, Usage())
                return to_stored(error)
            self.meter.charge(request, reply.usage)
            return to_stored(reply)
