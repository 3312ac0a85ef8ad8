"""One agent's conversation: builds each request, and turns the reply into a move."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from townsim.agents import prompts
from townsim.agents.choice import BadChoice, Menu
from townsim.agents.model import Message, Model, Reply, Request
from townsim.agents.replies import parse_code, parse_json
from townsim.errors import ContextOverflow, ModelError, UsageError
from townsim.kernel.protocol import Briefing
from townsim.runtime.runtime import check_choice
from townsim.state.scalars import valid_text

Interface = Literal["code", "choice"]
Call = Callable[[Request], Awaitable[Reply]]

WINDOW = 24_000
"""Characters of history. Past this, the older half goes, so a server's cache is rarely lost."""


@dataclass(frozen=True, kw_only=True)
class Move:
    """What a reply amounts to: code to run, a problem, or with neither an answer in prose."""

    reply: Reply
    code: str | None = None
    targets: dict[str, int] = field(default_factory=dict)
    text: str = ""
    reasoning: str = ""
    problem: str = ""


def check_interface(interface: str) -> None:
    check_choice("an interface", interface, get_args(Interface))


def check_model(model: object) -> None:
    if not callable(getattr(model, "complete", None)):
        hint = f" Write OpenAIModel({model!r})." if isinstance(model, str) else ""
        raise UsageError(f"a {type(model).__name__} is not a model: it has no complete().{hint}")


async def complete(model: Model, request: Request) -> Reply:
    """Ask any model. Whatever goes wrong in it comes out as a ModelError."""
    try:
        reply = await model.complete(request)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"the model raised {type(error).__name__}: {error}") from error
    if not isinstance(reply, Reply):
        raise ModelError(f"the model's complete() must return a Reply, not {type(reply).__name__}")
    if not isinstance(reply.text, str) or not isinstance(reply.reasoning, str):
        raise ModelError("a Reply's text and reasoning must be str. For none, give an empty one.")
    return reply


class Mind:
    def __init__(self, name: str, interface: Interface, instructions: str = "") -> None:
        self.name = name
        self.interface = interface
        self.instructions = instructions
        self.history: tuple[Message, ...] = ()
        """Pairs of what the model was told and what it said."""
        self.unheard: tuple[str, ...] = ()
        """What to tell it next."""
        self.task = ""
        """Repeated if the message that held it has to go."""

    def tell(self, *news: str) -> None:
        self.unheard += tuple(filter(None, news))

    def request(self, briefing: Briefing, answer: dict[str, Any] | None = None) -> Request:
        schema = None
        if self.interface == "choice":
            menu = Menu(briefing.offers, answer)
            system = prompts.choice_system(briefing, self.instructions)
            options, schema = menu.text(), menu.schema()
        else:
            system = prompts.code_system(briefing, self.instructions)
            options = prompts.openings(briefing)
        news = Message("user", valid_text(prompts.paragraphs(*self.unheard, options)))
        messages = (Message("system", valid_text(system)), *self.history, news)
        return Request(messages=messages, schema=schema, agent=self.name)

    async def decide(
        self, call: Call, briefing: Briefing, answer: dict[str, Any] | None = None
    ) -> Move:
        if sum(len(message.content) for message in self.history) > WINDOW:
            self._forget()
        whole = self.history
        while True:
            request = self.request(briefing, answer)
            try:
                reply = await call(request)
                break
            except ContextOverflow:
                if not self.history:
                    # The news is what does not fit. If it stayed, no later request would.
                    self.history, self.unheard = whole, ()
                    raise
                self._forget()
        choosing = self.interface == "choice"
        parsed = parse_json(reply) if choosing else parse_code(reply, briefing.reference)
        # Without the list of options, which holds only for the moment.
        heard = Message("user", valid_text(prompts.paragraphs(*self.unheard)))
        self.history += (heard, Message("assistant", valid_text(parsed.kept)))
        self.unheard = ()
        code, problem = parsed.code, parsed.problem
        targets: dict[str, int] = {}
        if parsed.data is not None:
            try:
                code, targets = Menu(briefing.offers, answer).cell(parsed.data)
            except BadChoice as error:
                problem = str(error)
        self.tell(parsed.note, problem)
        return Move(
            reply=reply,
            code=code and valid_text(code),
            targets=targets,
            text=parsed.text,
            reasoning=parsed.reasoning,
            problem=problem,
        )

    def _forget(self) -> None:
        pairs = len(self.history) // 2
        self.history = self.history[2 * ((pairs + 1) // 2) :]
        told = [*(message.content for message in self.history), *self.unheard]
        if self.task and not any(self.task in text for text in told):
            self.unheard = (f"Your task is still:\n{self.task}", *self.unheard)
