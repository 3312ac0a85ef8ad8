"""Sealed moves: actions that are chosen against the tick's starting state, and made later.

A sealed cell runs for real and is then undone, leaving only the list of actions that it called.
So no code can depend on another agent's move of the same tick.
"""

from typing import Any

from townsim.kernel.runner import Runner
from townsim.kernel.sessions import Session
from townsim.state.decoding import Decoder
from townsim.state.encoding import Encoder
from townsim.state.storage import Encoded, EntityBase
from townsim.state.transaction import Transaction


class Moves:
    """Entities that a move creates get other numbers when it is made again, so they are noted by
    their place among the session's creations: -1, -2, ….
    """

    def __init__(self, runner: Runner, session: Session, txn: Transaction) -> None:
        self.runner = runner
        self.session = session
        self.txn = txn
        self.first_new = txn.store.next_number
        self.chosen: list[Encoded] = []
        self._pending: Encoded = None

    def make_earlier(self) -> None:
        decoder = Decoder(self.txn.store.catalog.resolve, self._entity)
        self.txn.moves = self
        for move in self.session.moves:
            entity, name, args, kwargs = decoder.decode(move)
            getattr(entity, name)(*args, **kwargs)

    def starting(self, move: list[Any]) -> None:
        self._pending = Encoder(self.txn.store.catalog, self._number).encode(move)
        # The same luck when it is made as when it was chosen.
        self.runner.reseed(self.session.name, f"move {len(self.chosen)}")

    def made(self) -> None:
        self.chosen.append(self._pending)

    def _number(self, entity: EntityBase) -> int:
        number = self.txn.store.number_of(entity)
        return number if number < self.first_new else self.first_new - number - 1

    def _entity(self, number: int) -> EntityBase:
        return self.txn.store.entity(number if number > 0 else self.first_new - number - 1)
