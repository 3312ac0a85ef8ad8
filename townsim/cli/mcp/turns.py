"""`TurnExchange`: passes a character's turns and moves between a simulation and an MCP server."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from townsim.agents import prompts
from townsim.agents.models.base import Reply
from townsim.agents.parsing import fenced
from townsim.cli.display.play import PlayerLeft
from townsim.cli.mcp.tools import Part
from townsim.protocol import PromptContext
from townsim.runtime.results import CellResult

CLIENT_LEFT = "the client has left."
_MOST_UNREAD = 200


@dataclass
class Move:
    """A reply that a client has made for one turn, and what came of it."""

    turn: int
    reply: Reply
    """One with no text ends the turn."""
    is_taken: bool = False
    is_over: bool = False
    failed: bool = False


class TurnExchange:
    """The `HumanInput` of a character that a client plays. Hold `lock` to use its attributes.

    The simulation's thread waits in `read` for as long as there is no move. All that the character
    is told is kept until a client takes it, so a call that is cancelled loses nothing.
    """

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.context: PromptContext | None = None
        """The character's latest view of its names and actions. None until the world is set up."""
        self.has_model = False
        """Whether a model would play the character otherwise, and so answers its `llm_query`."""
        self.turn = 0
        """How many turns have asked for a move."""
        self.observation = ""
        self.is_asking = False
        """Whether the simulation waits for a move, and has none."""
        self.move: Move | None = None
        self.ending = ""
        """Why there will be no further turn."""
        self.is_closed = False
        """Whether no client can call any more."""
        self._next_observation: str | None = None
        self._unread: list[Part] = []
        self._dropped = 0

    def wait_for(self, condition: Callable[[], object], seconds: float) -> bool:
        with self.lock:
            return bool(self.lock.wait_for(condition, seconds))

    def offer(self, move: Move) -> None:
        with self.lock:
            self.move, self.is_asking = move, False
            self.lock.notify_all()

    def take_unread(self) -> list[Part]:
        with self.lock:
            cut = [f"({self._dropped:,} older messages are left out.)"] if self._dropped else []
            unread, self._unread, self._dropped = self._unread, [], 0
            return [*cut, *unread]

    def open(self, context: PromptContext) -> None:
        with self.lock:
            self.context = context
            self.lock.notify_all()

    def end(self, why: str) -> None:
        with self.lock:
            self.ending, self.is_asking = self.ending or why, False
            self.lock.notify_all()

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
            self.lock.notify_all()

    def check_connected(self) -> None:
        if self.is_closed:
            raise PlayerLeft(CLIENT_LEFT)

    def begin_turn(self, tick: int, prompt_context: PromptContext, recalled: list[str]) -> None:
        self._next_observation = prompts.observation(tick, prompt_context, recalled)

    def read(self, prompt_context: PromptContext) -> Reply:
        with self.lock:
            if self._next_observation is not None:
                self.observation, self._next_observation = self._next_observation, None
                self.turn += 1
            self.context = prompt_context
            if (move := self.move) and (move.is_taken or move.turn != self.turn):
                move.is_over, self.move = True, None
            self.is_asking = self.move is None
            self.lock.notify_all()
            while self.move is None:
                self.check_connected()
                self.lock.wait()
            self.move.is_taken = True
            return self.move.reply

    def repeat(self, prompt_context: PromptContext, code: str) -> None:
        self.tell(f"On record from before the run stopped:\n{fenced(code or 'pass', 'python')}")

    def show(self, result: CellResult, *, sealed: bool = False) -> None:
        with self.lock:
            wording = prompts.wording_of(self.context or PromptContext())
            self._add(prompts.report(result, sealed=sealed, wording=wording), *result.figures)
            if (move := self.move) and move.is_taken and not move.is_over:
                move.is_over, move.failed = True, not result.ok
                self.lock.notify_all()

    def tell(self, text: str) -> None:
        self._add(text)

    def _add(self, *parts: Part) -> None:
        with self.lock:
            self._unread += parts
            self._dropped += max(0, len(self._unread) - _MOST_UNREAD)
            del self._unread[:-_MOST_UNREAD]
