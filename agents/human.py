"""A human in a model's place, who is told what the model would be told and types the cells."""

from dataclasses import replace
from typing import Protocol

from townsim.agents import prompts
from townsim.agents.conversation import AgentConfig, Conversation
from townsim.agents.interfaces import Decision
from townsim.agents.models.base import Message, Model, Reply, Request
from townsim.agents.parsing import fenced
from townsim.errors import ModelError, ModelUnavailable
from townsim.protocol import PromptContext
from townsim.runtime.results import CellResult
from townsim.storage.model_calls import PERSON


class HumanInput(Protocol):
    """The interface to a human player. It is given only what the character may know."""

    def begin_turn(self, tick: int, prompt_context: PromptContext, recalled: list[str]) -> None: ...

    def read(self, prompt_context: PromptContext) -> str | Reply:
        """The next cell. Empty to pass. A program gives a `Reply`: see `HumanTurn`."""

    def repeat(self, prompt_context: PromptContext, code: str) -> None:
        """Show a cell that was typed before and is on record, in place of reading one."""

    def show(self, result: CellResult, *, sealed: bool = False) -> None: ...

    def tell(self, text: str) -> None: ...


class NoHumanInput:
    """The `HumanInput` of a program that has reopened a run which a human played."""

    def begin_turn(self, tick: int, prompt_context: PromptContext, recalled: list[str]) -> None:
        pass

    def read(self, prompt_context: PromptContext) -> str:
        raise ModelUnavailable(
            "a person plays in this run. Carry on with `townsim resume`, or give a model."
        )

    def repeat(self, prompt_context: PromptContext, code: str) -> None:
        pass

    def show(self, result: CellResult, *, sealed: bool = False) -> None:
        pass

    def tell(self, text: str) -> None:
        pass


class HumanModel:
    """The model of a character that a human plays. `model` is the one that it would have had."""

    name = PERSON

    def __init__(self, human_input: HumanInput, model: Model | None) -> None:
        self.human_input = human_input
        self.model = model

    async def complete(self, request: Request) -> Reply:
        raise ModelError("this character has no language model")


class HumanConversation(Conversation):
    """A human's conversation, kept like a model's so that a model can take over.

    It has no window to fit, so it is never summarised.
    """

    def __init__(self, name: str, config: AgentConfig, human_input: HumanInput) -> None:
        super().__init__(name, replace(config, interface="code"))
        self.human_input = human_input

    def tell(self, *texts: str) -> None:
        super().tell(*texts)
        for text in filter(None, texts):
            self.human_input.tell(text)

    def note(self, text: str) -> None:
        """Add a pending message without showing it, as the human sees it in another form."""
        super().tell(text)

    def observe(self, tick: int, prompt_context: PromptContext) -> None:
        recalled = self.recalled(tick, prompt_context)
        self.state.wording = prompts.wording_of(prompt_context)
        self.note(prompts.observation(tick, prompt_context, recalled))
        self.human_input.begin_turn(tick, prompt_context, [str(memory) for memory in recalled])

    def add_result(self, result: CellResult, tick: int, *, sealed: bool = False) -> None:
        self.note(prompts.report(result, sealed=sealed, wording=self.state.wording))
        self.absorb(result, tick)

    def absorb(self, result: CellResult, tick: int) -> None:
        super().absorb(result, tick)
        if self.state.rest is not None:
            self.state.rest.by_human = True

    def take(self, code: str) -> Decision:
        """Add a typed cell to the history, as if a model had replied with it."""
        said = Message("assistant", fenced(code or "pass", "python"))
        self.history += (*self._pending_messages(), said)
        self.state.pending, self.state.returned, self.pending_images = (), "", ()
        return Decision(reply=Reply(code), said=said, code=code)
