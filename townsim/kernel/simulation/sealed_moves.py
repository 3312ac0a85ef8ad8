"""Sealed moves: actions that are chosen against the tick's starting state, and made later.

A sealed cell runs for real and is then undone, leaving only the list of actions that it called.
So no code can depend on another agent's move of the same tick.
"""

from collections.abc import Callable
from typing import Any

from townsim.errors import Refused
from townsim.kernel.action_calls import ActionCalls
from townsim.kernel.executor import Executor
from townsim.kernel.sessions import SessionState
from townsim.state.codec.decoding import Decoder
from townsim.state.codec.encoding import Encoder
from townsim.state.records import Encoded, EntityBase
from townsim.state.transaction import Transaction

_FINAL = "final"
"""Follows the entity, name and arguments of a move that cannot be taken back."""


class SealedMoves:
    """One session's sealed moves in one transaction: the earlier ones, and those it adds.

    Entities that a move creates get other numbers when it is made again, so they are noted by their
    order among the session's creations: -1, -2, ….
    """

    def __init__(
        self, executor: Executor, session: SessionState, txn: Transaction, round: int
    ) -> None:
        self.executor = executor
        self.round = round
        self.session = session
        self.txn = txn
        self.first_new = txn.store.next_number
        self.chosen: list[Encoded] = []
        self._pending: Encoded = None

    @property
    def trial(self) -> str:
        """What the next move's random numbers follow from. They say nothing of its real ones."""
        return f"trial {self.session.name} {self.executor.tick} {self.round} {len(self.chosen)}"

    def make_earlier(self) -> None:
        """Try the session's earlier moves again, with the luck that they had in their trials."""
        self.txn.moves = self
        outer, self.txn.supervisor = self.txn.supervisor, self.executor.calls
        for move in self.session.moves:
            self._make(move)
            self.chosen[-1] = move
        self.txn.supervisor = outer

    def _make(self, move: Encoded) -> None:
        decoder = Decoder(self.txn.store.catalog.resolve, self._entity)
        entity, name, args, kwargs, *_ = decoder.decode(move)
        if type(entity) is int:  # the number of an injected object
            entity = self.txn.store.objects.heap.numbered[entity].obj
        getattr(entity, name)(*args, **kwargs)

    def starting(self, move: list[Any]) -> None:
        if (node := self.txn.store.objects.heap.node_of(move[0])) is not None:
            move = [node.number, *move[1:]]
        self._pending = Encoder(self.txn.store.catalog, self._number).encode(move)
        if self.executor.dice.shared:  # the same luck when it is made as when it was chosen
            of_round = f" of round {self.round}" if self.round else ""
            self.executor.reseed(self.session.name, f"move {len(self.chosen)}{of_round}")

    def made(self) -> None:
        self.chosen.append(self._pending)

    def mark_final(self) -> None:
        """Note that the latest move is to be made even if others fail."""
        self.chosen[-1] = [*self.chosen[-1], _FINAL]

    def _number(self, entity: EntityBase) -> int:
        number = self.txn.store.number_of(entity)
        return number if number < self.first_new else self.first_new - number - 1

    def _entity(self, number: int) -> EntityBase:
        return self.txn.store.entity(number if number > 0 else self.first_new - number - 1)


class RevealedMoves(SealedMoves):
    """One session's sealed moves as they are made for real.

    A move that fails undoes those since the last final one. After it, only final moves are made.
    """

    trial = ""

    def __init__(
        self, executor: Executor, session: SessionState, txn: Transaction, round: int
    ) -> None:
        super().__init__(executor, session, txn, round)
        self.calls = ActionCalls(executor.dice, executor.world_code, self)
        self._kept = txn.savepoint()
        self._finals: list[str] = []
        self._error: Exception | None = None
        self._first_undone: int | None = None

    def make_all(self, explain: Callable[[Exception], str]) -> None:
        txn = self.txn
        txn.moves, txn.supervisor = self, self.calls
        if not self.executor.dice.shared:
            self.executor.dice.start_segment(self.session.name, self.executor.tick)
        for move in self.session.moves:
            is_final, follows_others = move[-1] == _FINAL, txn.savepoint() > self._kept
            failed = (is_final or self._error is None) and not self._try(self._make, move)
            if failed and is_final and follows_others:  # they may have been the cause
                self._try(self._make, move)
        if self._error is None and (self._finals or self.calls.exposed):
            self._try(self.check_final, txn)
        if self._error is not None and not self._finals:
            raise self._error
        if self._error is not None:
            finals = ", ".join(f"{name}()" for name in dict.fromkeys(self._finals))
            txn.notes.append(
                f"When all moves were made, one of yours failed. {explain(self._error)} That "
                f"undid your moves since the last final one. These final moves stand: {finals}."
            )

    def _try(self, work: Callable[[Any], object], subject: Any) -> bool:
        try:
            work(subject)
        except MemoryError:
            raise
        except Exception as error:
            self._error = self._error or error
            self.txn.roll_back(self._kept)
            self.txn.copies.spoil()
            self._first_undone = self._first_undone or self.txn.store.next_number
            if not self.session.rights.trusted:
                for text in self.calls.warnings():
                    self.txn.warn(text)
            return False
        return True

    def check_final(self, txn: Transaction) -> None:
        txn.check_commit()

    def commit_final(self, txn: Transaction, name: str) -> None:
        self._kept = txn.savepoint()
        self._finals.append(name)
        self.calls.exposed.clear()

    def _entity(self, number: int) -> EntityBase:
        undone = self._first_undone
        if number < 0 and undone is not None and self.first_new - number > undone:
            raise Refused("it needs something that an undone move had created.")
        return super()._entity(number)
