"""Numbers the model calls of one tick, so that each is found again when the tick is resumed."""

from collections import Counter
from collections.abc import Callable

from townsim.agents.ledger import Ledger
from townsim.agents.model import Reply, Request, Usage
from townsim.orchestrator.turns import Seat


class TickCalls:
    def __init__(self, ledger: Ledger, tick: int) -> None:
        self.ledger = ledger
        self.tick = tick
        self.usage = Usage()
        self._made: Counter[str] = Counter()
        ledger.begin(tick)

    async def ask(self, seat: Seat, request: Request) -> Reply:
        assert seat.model is not None
        self._made[seat.name] += 1
        key = (self.tick, seat.name, self._made[seat.name])
        reply = await self.ledger.ask(key, seat.model, request)
        self.usage += reply.usage
        return reply

    def typed(self, seat: Seat, request: Request, read: Callable[[], str]) -> tuple[str, bool]:
        assert seat.model is not None
        self._made[seat.name] += 1
        key = (self.tick, seat.name, self._made[seat.name])
        return self.ledger.typed(key, seat.model, request, read)

    def transcript(self, seat: Seat) -> list[str]:
        return self.ledger.transcript((self.tick, seat.name, self._made[seat.name]))
