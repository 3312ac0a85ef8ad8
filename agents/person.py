"""A person in a model's place: told what the model would be told, and typing its cells."""

from dataclasses import replace
from typing import Protocol

from townsim.agents import prompts
from townsim.agents.fences import fenced
from townsim.agents.interfaces import Move
from townsim.agents.mind import Manner, Mind
from townsim.agents.model import Message, Model, Reply, Request
from townsim.errors import ModelError, ModelUnavailable
from townsim.kernel.protocol import Briefing
from townsim.runs.conversations import PERSON
from townsim.runtime.results import CellResult


class Desk(Protocol):
    """Where a person sits. It is given only what the character may know."""

    def begin_turn(self, tick: int, briefing: Briefing, recalled: list[str]) -> None: ...

    def read(self, briefing: Briefing) -> str:
        """The next cell. Empty to pass."""

    def repeat(self, briefing: Briefing, code: str) -> None:
        """In place of `read`, for what was typed before and is on record."""

    def show(self, result: CellResult, *, sealed: bool = False) -> None: ...

    def tell(self, text: str) -> None: ...


class EmptyDesk:
    """For a program that has reopened a run which a person played."""

    def begin_turn(self, tick: int, briefing: Briefing, recalled: list[str]) -> None:
        pass

    def read(self, briefing: Briefing) -> str:
        raise ModelUnavailable(
            "a person plays in this run. Carry on with `townsim resume`, or give a model."
        )

    def repeat(self, briefing: Briefing, code: str) -> None:
        pass

    def show(self, result: CellResult, *, sealed: bool = False) -> None:
        pass

    def tell(self, text: str) -> None:
        pass


class Person:
    """What a seat holds as its model. `model` is the one that the character would have had."""

    name = PERSON

    def __init__(self, desk: Desk, model: Model | None) -> None:
        self.desk = desk
        self.model = model

    async def complete(self, request: Request) -> Reply:
        raise ModelError("this character has no language model")


class PersonMind(Mind):
    """Keeps the conversation as a model's is kept, so that a model can take over.

    It has no window to fit, so it is never summarised.
    """

    def __init__(self, name: str, manner: Manner, desk: Desk) -> None:
        super().__init__(name, replace(manner, interface="code"))
        self.desk = desk

    def tell(self, *news: str) -> None:
        super().tell(*news)
        for text in filter(None, news):
            self.desk.tell(text)

    def note(self, text: str) -> None:
        """For the record only. The desk shows it in a form of its own."""
        super().tell(text)

    def observe(self, tick: int, briefing: Briefing) -> None:
        recalled = self.recalled(tick, briefing)
        self.note(prompts.observation(tick, briefing, recalled))
        self.desk.begin_turn(tick, briefing, [str(memory) for memory in recalled])

    def hear(self, result: CellResult, tick: int, *, sealed: bool = False) -> None:
        self.note(prompts.report(result, sealed=sealed))
        self.absorb(result, tick)

    def absorb(self, result: CellResult, tick: int) -> None:
        super().absorb(result, tick)
        if self.state.rest is not None:
            self.state.rest.by_person = True

    def take(self, code: str) -> Move:
        said = Message("assistant", fenced(code or "pass", "python"))
        self.history += (*self._news(), said)
        self.state.unheard, self.state.returned = (), ""
        return Move(reply=Reply(code), said=said, code=code)
