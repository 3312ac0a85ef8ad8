"""The interfaces through which a model acts: code, stateless, tools and choice.

Each interface turns a reply into a `Decision`, whose code runs as one cell.
"""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, get_args

import msgspec
from msgspec.structs import replace

from townsim.agents import prompts
from townsim.agents.menu import LIMITS_HEADING, MENU_HEADING, NO_LIMITS, WAIT, BadChoice, Menu
from townsim.agents.models.base import Message, Reply
from townsim.agents.parsing import Parsed, ReplyParser, is_pass, parse_code, prose_of
from townsim.protocol import PromptContext
from townsim.state.codec.encoding import valid_text
from townsim.state.prompt import filled
from townsim.util import check_choice

Interface = Literal["auto", "code", "stateless", "tools", "choice"]
Words = Literal["answer", "pass", "nothing"]
"""What a reply in plain words can be: a task's answer, a character's pass, or of no use."""

PASS = "pass"


def check_interface(interface: str) -> None:
    check_choice("an interface", interface, get_args(Interface))


class Decision(msgspec.Struct, frozen=True, kw_only=True):
    """What a reply amounts to: code to run, a problem, or with neither an answer in prose."""

    reply: Reply
    said: Message
    """The reply as the conversation keeps it."""
    code: str | None = None
    targets: dict[str, int] = {}
    text: str = ""
    reasoning: str = ""
    note: str = ""
    problem: str = ""


class PromptStep:
    """One step in one interface: the parts of its request, and the reading of its reply."""

    def __init__(
        self,
        interface: str,
        prompt_context: PromptContext,
        instructions: str,
        answer: dict[str, Any] | None,
    ) -> None:
        self.interface = interface
        self.prompt_context = prompt_context
        if interface in ("choice", "tools"):
            self.menu: Menu | None = Menu(prompt_context, answer)
            self.parser = ReplyParser("json" if interface == "choice" else "calls")
        else:
            self.menu, self.parser = None, ReplyParser("code", prompt_context.reference)
        self.system = prompts.system(interface, prompt_context, instructions)
        self.system_text = _text_of(self.system)

    def options(self, history: Sequence[Message]) -> str:
        """The actions available now. A menu is not repeated while it stays the same."""
        if self.menu is None:
            return prompts.available_actions(self.prompt_context)
        heading = LIMITS_HEADING if self.interface == "tools" else MENU_HEADING
        told = (m.content for m in reversed(history) if m.role == "user" and heading in m.content)
        if self.interface == "tools":
            limits = self.menu.limits()
            return "" if next(told, NO_LIMITS).endswith(limits) else limits
        menu = self.menu.text()
        if own := self.prompt_context.prompt:
            menu = filled(own["menu"], actions=menu.partition("\n")[2])
            menus = (
                m.content
                for m in reversed(history)
                if m.role == "user" and f"- {WAIT}(" in m.content
            )
            return (menu in next(menus, "") and own["same_menu"]) or menu
        return prompts.SAME_MENU if next(told, "").endswith(menu) else menu

    def schema(self) -> dict[str, Any] | None:
        return self.menu.schema() if self.menu and self.interface == "choice" else None

    def tools(self) -> tuple[dict[str, Any], ...]:
        return self.menu.tools() if self.menu and self.interface == "tools" else ()

    def read(self, reply: Reply, words: Words, *, or_code: bool) -> Decision:
        """The decision in a reply. With `or_code`, code is accepted in place of a choice."""
        decision = self._read(reply, words, or_code=or_code)
        if decision.code is None and words == "pass" and self._passes(reply):
            return replace(decision, code=PASS, problem="")
        return decision

    def _passes(self, reply: Reply) -> bool:
        context, parsed = self.prompt_context, parse_code(reply)
        listed = "\n".join([context.reference, *context.openings])
        actions = {*re.findall(r"(\w+)\(", listed), *(offer.name for offer in context.offers)}
        return not (parsed.problem or parsed.code) and is_pass(parsed.text, actions)

    def _read(self, reply: Reply, words: Words, *, or_code: bool) -> Decision:
        parsed = self.parser.parse(reply)
        if self.menu is None:
            return _from_text(reply, parsed, words=words)
        if self.interface == "tools":
            return _from_calls(reply, parsed, self.menu)
        decision = _from_text(reply, parsed, self.menu)
        if or_code and decision.code is None and "{" not in decision.said.content[:10]:
            # A server that does not enforce the schema has let it through.
            return _from_text(reply, parse_code(reply), words=words)
        return decision


@lru_cache(maxsize=16_384)
def _text_of(system: prompts.SystemPrompt) -> str:
    """The same string in each step of an agent, so that hashing and comparing it cost nothing."""
    return system.text


def _from_text(
    reply: Reply, parsed: Parsed, menu: Menu | None = None, words: Words = "nothing"
) -> Decision:
    code, problem, kept = parsed.code, parsed.problem, parsed.kept
    # An answer may only be showing its code, and running that could lose data.
    if code and parsed.among_prose and words == "answer" and not code.startswith("finish("):
        code, problem, kept = None, prompts.UNFENCED_CODE, prose_of(reply)
    targets: dict[str, int] = {}
    if menu is not None and parsed.data is not None:
        try:
            code = menu.chosen(parsed.data, targets)
        except BadChoice as error:
            problem = str(error)
    return Decision(
        reply=reply,
        said=Message("assistant", valid_text(kept)),
        code=code and valid_text(code),
        targets=targets,
        text=parsed.text,
        reasoning=parsed.reasoning,
        note=parsed.note,
        problem=problem,
    )


def _from_calls(reply: Reply, words: Parsed, menu: Menu) -> Decision:
    """All the calls of a reply are one cell, so they happen together or not at all."""
    if words.among_prose:
        words = replace(words, code=None, text=prose_of(reply))
    text = words.text if words.code is None else words.kept
    lines, problem = [], ""
    targets: dict[str, int] = {}
    try:
        for call in reply.tool_calls:
            arguments = json.loads(call.arguments or "{}")
            if not isinstance(arguments, dict):
                raise BadChoice(f"The arguments of {call.name:.60} must be a JSON object.")
            lines.append(menu.called(call.name, arguments, targets))
    except (ValueError, RecursionError):
        problem = "The arguments of a call were cut off or are not JSON. Nothing was done."
    except BadChoice as error:
        problem = f"{error} Nothing was done."
    if not reply.tool_calls and (words.problem or words.code is not None):
        problem = "That reply could not be used. Call one of the tools."
    # A call that cannot be read is kept as text: servers refuse a history that holds one.
    calls = () if problem else reply.tool_calls
    kept = text if calls else text or "(a tool call that could not be used)"
    return Decision(
        reply=reply,
        said=Message("assistant", valid_text(kept), calls),
        code=valid_text(_one_cell(lines)) if calls else None,
        targets=targets,
        text=text,
        reasoning=words.reasoning,
        problem=problem,
    )


def _one_cell(lines: list[str]) -> str:
    if len(lines) == 1:
        return lines[0]
    template = prompts.ONE_OF_MANY_CALLS
    return "\n".join(line if line == PASS else template.format(line) for line in lines)
