"""One agent's conversation: builds each request, and turns the reply into a decision."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any
from zlib import crc32

import msgspec

from townsim import protocol as p
from townsim.agents import prompts
from townsim.agents.compaction import (
    PROMPT_SHARE,
    History,
    as_text,
    split_for_summary,
    summary_length,
    tokens_in,
    without_old_outputs,
)
from townsim.agents.interfaces import (
    PASS,
    Decision,
    Interface,
    PromptStep,
    Words,
    check_interface,
)
from townsim.agents.memory import REFLECTION_IMPORTANCE, Memories, Memory, Remembered
from townsim.agents.models.base import Message, Reply, Request, guessed_tokens
from townsim.agents.parsing import current_parser, prose_of
from townsim.agents.prompts import with_notes
from townsim.errors import ContextOverflow, ModelError, ModelUnavailable, UsageError
from townsim.protocol.images import Image
from townsim.runtime.results import CellResult
from townsim.state.codec.encoding import valid_text

Call = Callable[[Request], Awaitable[Reply]]

MIN_CONTEXT = 1_000
_MAX_REFLECTED = 40
_TYPOS = frozenset({"SyntaxError", "IndentationError", "NameError", "AttributeError", "TypeError"})
FIRST_RETRY = 4
"""Ticks until a character that stepped down tries code again. Each failed try doubles them."""


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    """The settings that shape an agent's requests."""

    interface: Interface
    context: int
    """Tokens in the model's window."""
    memory: Memory = field(default_factory=Memory)
    instructions: str = ""
    notes: Mapping[str, str] = field(default_factory=dict)
    """The advice to show with each method."""

    def __post_init__(self) -> None:
        check_interface(self.interface)
        if type(self.context) is not int or self.context < MIN_CONTEXT:
            raise UsageError(
                f"context is a number of tokens from {MIN_CONTEXT} up, not {self.context!r}."
            )
        if not isinstance(self.memory, Memory):
            raise UsageError(
                f"memory must be a Memory, such as Memory(recalled=5), not {self.memory!r}."
            )


@dataclass
class CodeFailureStats:
    """Counts of a model's good and bad steps in code, from which `auto` chooses the interface.

    A reply is malformed if it holds no code, or repeats a mistake of which the model was just told.
    """

    good: int = 0
    bad: int = 0
    malformed_in_a_row: int = 0
    bad_in_a_row: int = 0
    last_mistake: int = 0
    """A checksum of the latest cell and its error, if that was of a kind that a typo causes."""

    def note_cell(self, result: CellResult) -> None:
        error = result.error
        if error is None:
            self.good += 1
            self.malformed_in_a_row = self.bad_in_a_row = self.last_mistake = 0
            return
        mistake = crc32(valid_text(result.code + error).encode()) if error.kind in _TYPOS else 0
        if mistake and mistake == self.last_mistake:
            self.malformed_in_a_row = max(2, self.malformed_in_a_row + 1)  # the first counts too
        else:
            self.malformed_in_a_row = 0
        self._note_bad(mistake)

    def note_no_code(self) -> None:
        self.malformed_in_a_row += 1
        self._note_bad(0)

    def _note_bad(self, mistake: int) -> None:
        self.bad += 1
        self.bad_in_a_row += 1
        self.last_mistake = mistake

    @property
    def cannot_write_code(self) -> bool:
        return self.malformed_in_a_row >= (5 if self.good else 2)

    @property
    def mostly_fails(self) -> bool:
        """Whether the last six steps failed, and over two thirds of all."""
        return self.bad_in_a_row >= 6 and self.bad > 2 * self.good


class Retry(msgspec.Struct, frozen=True):
    """When a character that stepped down is given code again."""

    tick: int
    wait: int
    """The ticks from the step down until then."""
    model: str
    """The model that stepped down. Another is given code at once."""


class Rest(msgspec.Struct):
    """A span of ticks in which a character's model is not called."""

    since: int
    until: int
    """The last tick without a model call."""
    has_habit: bool
    looked: int = 0
    """The entry up to which it has been checked whether anyone spoke to the character."""
    printed: str = ""
    """The latest output of the habit."""
    by_human: bool = msgspec.field(default=False, name="by_person")
    """Whether a human began the rest. A human who takes over is not held to a model's rest."""


class State(msgspec.Struct, omit_defaults=True):
    """What a run file keeps of a conversation, besides its messages and memories.

    The encoded field names are the keys of the `minds.state` column, and must not change.
    """

    pending: tuple[str, ...] = msgspec.field(default=(), name="unheard")
    """What to tell the model next."""
    returned: str = ""
    """The result of the latest native tool calls."""
    images: list[tuple[str, str]] = []
    """The keys under which the run file holds `Conversation.pending_images`, as last saved."""
    task: str = ""
    """The present task, which is repeated if compaction drops the message that held it."""
    code_stats: CodeFailureStats = msgspec.field(default_factory=CodeFailureStats, name="form")
    stepped_down: bool = False
    """Whether the `auto` interface has replaced code with a menu of actions."""
    retry: Retry | None = None
    """Set from a character's step down until a cell that it wrote succeeds."""
    system: int | None = None
    """The number under which the run file holds `Conversation.system`, once that is saved."""
    changed_entries: dict[str, str] = {}
    """What the model has been told in place of entries of that system message."""
    context: int | None = None
    """A smaller window than the one that was set, which the server has made known."""
    window: int = 0
    """The window that the model reported with its latest answer, or 0."""
    scale: float = 1.0
    """The server's count of tokens for each one that we estimate."""
    rest: Rest | None = None
    calls: int = 0
    """How many calls an earlier conversation of the same name made."""
    span: int = 0
    """The number of the span of ticks that the history is of, if the character forgets in spans."""
    wording: dict[str, str] = {}
    """The world's own words for results, if it has a `Prompt`."""


class Conversation:
    """An agent's history, memories and the messages that are pending for its model."""

    def __init__(self, name: str, config: AgentConfig) -> None:
        self.name = name
        self.config = config
        self.history: History = ()
        self.system = ""
        """The system message that the history was sent under."""
        self.pending_images: tuple[Image, ...] = ()
        """What to show the model next."""
        self.task_images: tuple[Image, ...] = ()
        """The present task's images, which compaction keeps."""
        self.state = State()
        self.memories = Memories(config.memory)

    @property
    def interface(self) -> str:
        """The interface in use now."""
        if self.config.interface != "auto":
            return self.config.interface
        return "choice" if self.state.stepped_down else "code"

    @property
    def may_step_down(self) -> bool:
        return self.config.interface == "auto" and not self.state.stepped_down

    def step_down(self, tick: int, model: str) -> None:
        """Give a character the menu, until it is time to try code again."""
        earlier = self.state.retry
        wait = 2 * earlier.wait if earlier else FIRST_RETRY
        self.state.stepped_down, self.state.retry = True, Retry(tick + wait, wait, model)

    def retry_code(self, tick: int, model: str) -> None:
        """Give a character code again if that is due, for two steps unless one succeeds."""
        state = self.state
        if self.config.interface != "auto":
            return
        if state.retry is None:
            if state.stepped_down:  # in a run file of townsim 0.1, perhaps in the middle of a tick
                state.retry = Retry(tick + 1, FIRST_RETRY, model)
        elif state.retry.model != model:
            self.step_up()
        elif state.stepped_down and tick >= state.retry.tick:
            state.stepped_down = False
            state.code_stats = CodeFailureStats(bad=4, malformed_in_a_row=1, bad_in_a_row=4)
            self.tell(prompts.BACK_TO_CODE if self.history else "")

    def step_up(self) -> None:
        """Give the agent code, with no failure held against it."""
        state = self.state
        self.tell(prompts.BACK_TO_CODE if state.stepped_down and self.history else "")
        state.stepped_down, state.retry = False, None
        state.code_stats = CodeFailureStats(good=state.code_stats.good)

    @property
    def prompt_limit(self) -> float:
        """The most tokens, as estimated here, that a request may have."""
        state = self.state
        window = state.context or self.config.context
        return min(window, state.window or window) * PROMPT_SHARE / state.scale

    def cell(self, decision: Decision, *, scheduled: bool, sealed: bool) -> p.Cell:
        fresh = self.interface == "stateless"
        return p.Cell(
            self.name,
            decision.code or "",
            decision.targets,
            of_agent=True,
            fresh=fresh,
            scheduled=scheduled,
            sealed=sealed,
        )

    def tell(self, *texts: str) -> None:
        """Add pending messages, which the next request sends."""
        self.state.pending += tuple(filter(None, texts))

    def observe(self, tick: int, prompt_context: p.PromptContext) -> None:
        if prompt_context.forgets:
            self.history, self.state.pending, self.state.returned = (), (), ""
            self.pending_images = ()
        elif prompt_context.span and self.state.span != (span := (tick - 1) // prompt_context.span):
            self.history, self.state.returned, self.state.span = (), "", span
        self.state.wording = prompts.wording_of(prompt_context)
        self.tell(prompts.observation(tick, prompt_context, self.recalled(tick, prompt_context)))

    def recalled(self, tick: int, prompt_context: p.PromptContext) -> list[Remembered]:
        has_any = self.memories.items or prompt_context.memories
        if not has_any or "memory" not in prompt_context.helpers:
            return []
        told = [message.content for message in self.history] if prompt_context.span else []
        return self.memories.to_show(
            prompt_context.observation, tick, prompt_context.memories, told
        )

    def add_result(self, result: CellResult, tick: int, *, sealed: bool = False) -> None:
        """Take in the result of the cell that the model's reply became."""
        report = prompts.report(
            result, sealed=sealed, interface=self.interface, wording=self.state.wording
        )
        if self._awaits_return and not self.state.returned:
            self.state.returned = report
        else:
            self.tell(report)
        self.pending_images += tuple(result.figures)
        if not self.state.stepped_down and result.code != PASS:
            self.state.code_stats.note_cell(result)
            self.state.retry = None if result.ok else self.state.retry
        self.absorb(result, tick)

    def absorb(self, result: CellResult, tick: int) -> None:
        """Take in what a cell asked to remember, and the rest that it asked for."""
        plans = result._plans
        for text, importance in plans.memories:
            self.memories.add(Remembered(tick, text, importance))
        if plans.rest:
            looked = self.state.rest.looked if self.state.rest else 0
            self.state.rest = Rest(tick, tick + plans.rest, plans.has_habit, looked)

    def unusable(self, advice: str = "") -> None:
        """Count a reply that held nothing to run, and pass on the advice."""
        self.state.code_stats.note_no_code()
        self.tell(advice)

    @property
    def _awaits_return(self) -> bool:
        return bool(self.history and self.history[-1].tool_calls)

    def _pending_messages(self, options: str = "") -> History:
        text = valid_text(prompts.with_actions(self.state.pending, options))
        images = self.pending_images
        told = Message("user", text or ("The figures:" if images else ""), images=images)
        if not self._awaits_return:
            return (told,)
        returned = Message("tool", valid_text(self.state.returned or "(no result)"))
        return (returned, told) if told.content else (returned,)

    def request(
        self, prompt_context: p.PromptContext, answer: dict[str, Any] | None = None
    ) -> Request:
        return self._request(self._step(prompt_context, answer))

    def _step(self, prompt_context: p.PromptContext, answer: dict[str, Any] | None) -> PromptStep:
        config = self.config
        noted = with_notes(prompt_context, config.notes)
        return PromptStep(self.interface, noted, config.instructions, answer)

    def _request(self, step: PromptStep) -> Request:
        system, _, news = self._system_for(step)
        pending = self._pending_messages(prompts.paragraphs(news, step.options(self.history)))
        return Request(
            messages=(_system_message(system), *self.history, *pending),
            schema=step.schema(),
            tools=step.tools(),
            agent=self.name,
            purpose=step.interface,
        )

    def _system_for(self, step: PromptStep) -> tuple[str, dict[str, str], str]:
        """The system message, its entries that are out of date, and the news of those.

        A server's cache needs each request to be a prefix of the next. So when names change, the
        system message stays as it was until the history is compacted.
        """
        parts, text, told = step.system, step.system_text, self.state.changed_entries
        if not self.history or (text == self.system and not told):
            return text, {}, ""
        if (earlier := parts.as_in(self.system)) is None:
            return text, {}, ""
        was, now = earlier.entries(), parts.entries()
        entries = {name: now.get(name, "") for name in {**now, **was, **told}}
        changed = {name: entry for name, entry in entries.items() if entry != was.get(name, "")}
        known = was | told
        news = {name: entry for name, entry in entries.items() if entry != known.get(name, "")}
        return self.system, changed, prompts.changed_entries(news)

    async def decide(
        self,
        call: Call,
        prompt_context: p.PromptContext,
        tick: int,
        words: Words,
        answer: dict[str, Any] | None = None,
    ) -> Decision:
        """Ask the model, and add the exchange to the history. `answer` is a result's schema."""
        step, state = self._step(prompt_context, answer), self.state
        if self.config.memory.reflect_after and "memory" in prompt_context.helpers:
            await self._reflect(call, prompt_context, tick)
        request, reply = await self._ask(call, step)
        if reply.usage.prompt_tokens and not reply.usage.estimated:
            guess = guessed_tokens(request)
            # Never below our guess: a server that cuts prompts short counts too few.
            state.scale = round(min(max(reply.usage.prompt_tokens / guess, 1.0), 3.0), 2)
        state.window = reply.window
        decision = step.read(reply, words, or_code=state.stepped_down)
        if reply.provider_data and decision.said.tool_calls == reply.tool_calls:
            said = replace(decision.said, provider_data=reply.provider_data)
            decision = msgspec.structs.replace(decision, said=said)
        system, state.changed_entries, _ = self._system_for(step)
        if system != self.system:
            self.system, state.system = system, None
        self.history = (*request.messages[1:], decision.said)
        state.pending, state.returned, self.pending_images = (), "", ()
        if decision.note or decision.problem:
            self.tell(decision.note, decision.problem)
        return decision

    async def _ask(self, call: Call, step: PromptStep) -> tuple[Request, Reply]:
        state = self.state
        before, untouched = (self.history, state.context), (state.pending, state.returned)
        suspected, images = False, self.pending_images
        while True:
            request = self._request(step)
            if self.history and guessed_tokens(request) > self.prompt_limit:
                request = await self._compacted(call, step, request)
            current_parser.set(step.parser)
            try:
                return request, await call(request)
            except ContextOverflow as overflow:
                suspected, state.window = overflow.suspected, overflow.window
                if not self.history:
                    # The pending messages do not fit. If they stayed, no later request would.
                    (self.history, state.context), state.pending = before, ()
                    state.returned, self.pending_images = "(too long to show)", ()
                    raise
                state.context = int(guessed_tokens(request) * state.scale)
            except ModelError:
                if suspected:  # the request was refused for some other reason than its size
                    self.history, state.context = before
                    state.pending, state.returned = untouched
                    self.pending_images = images
                raise
            finally:
                current_parser.set(None)

    async def _compacted(self, call: Call, step: PromptStep, request: Request) -> Request:
        """In place of a request that is too large for the window, one with a shorter history."""
        room = self.prompt_limit - (guessed_tokens(request) - tokens_in(self.history))
        shorter, enough = without_old_outputs(self.history, room, self.task_images)
        if enough:
            self.history = shorter
        else:
            await self._summarise(call, request.messages[0], room)
        self.system, self.state.system = "", None
        return self._request(step)

    async def _summarise(self, call: Call, system: Message, room: float) -> None:
        old, kept = split_for_summary(self.history, room)
        length, state = summary_length(room), self.state
        summary = ""
        if room * 4 > 2 * length:  # else a summary would fill the room that it had made
            ask = Message("user", prompts.summarise(length))
            summary = await self._aside(call, (system, *as_text(old), ask), "summary")
        told = [*(message.content for message in kept), *state.pending]
        lost_task = state.task and not any(state.task in text for text in told)
        preface = prompts.preface(summary[:length], state.task if lost_task else "")
        lost = tuple(x for message in old for x in message.images if x in self.task_images)
        if kept:
            text = prompts.paragraphs(preface, kept[0].content)
            self.history = (Message("user", text, images=lost + kept[0].images), *kept[1:])
        else:
            self.pending_images = lost + self.pending_images
            returned = state.returned if self._awaits_return else ""
            self.history, state.returned = (), ""
            state.pending = tuple(filter(None, (preface, returned, *state.pending)))

    async def _reflect(self, call: Call, prompt_context: p.PromptContext, tick: int) -> None:
        if fresh := self.memories.unreflected()[-_MAX_REFLECTED:]:
            ask = Message("user", prompts.reflect(prompt_context.instructions, fresh))
            conclusion = await self._aside(call, (ask,), "reflection") or "(I drew no conclusion.)"
            self.memories.add(Remembered(tick, conclusion[:500], REFLECTION_IMPORTANCE, True))

    async def _aside(self, call: Call, messages: History, purpose: str) -> str:
        """The text of a call that the step can do without. Empty if the call fails."""
        try:
            reply = await call(Request(messages=messages, agent=self.name, purpose=purpose))
        except ModelUnavailable:
            raise
        except ModelError:
            return ""
        return valid_text(prose_of(reply))

    def copy(self) -> "Conversation":
        """A copy with its own history and pending messages. The memories are shared."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), state=msgspec.structs.replace(self.state))
        return copy


@lru_cache(maxsize=16_384)
def _system_message(text: str) -> Message:
    """The message for this text. It is reused, since it caches its size and digest."""
    return Message("system", valid_text(text))
