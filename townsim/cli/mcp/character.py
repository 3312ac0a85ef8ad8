"""Serves one character of a simulation: its tools, and the display that its driver is given."""

import asyncio
import json
import sys
import time
from collections.abc import Callable
from typing import Any

from mcp.types import CallToolResult, Tool
from msgspec.structs import replace

from townsim.agents import prompts
from townsim.agents.human import HumanInput
from townsim.agents.menu import NO_LIMITS, WAIT, BadChoice, Menu
from townsim.agents.models.base import Reply, ToolCall
from townsim.cli import process
from townsim.cli.display.plain import Opening
from townsim.cli.display.play import PlayDisplay
from townsim.cli.display.summary import Outcome
from townsim.cli.mcp import tools
from townsim.cli.mcp.tools import Caller, Part
from townsim.cli.mcp.turns import Move, TurnExchange
from townsim.cli.plan import Plan
from townsim.errors import UsageError
from townsim.orchestrator.simulation.events import TickReport
from townsim.orchestrator.simulation.simulation import Simulation, controls_of
from townsim.orchestrator.simulation.ticks.turn import KEEPS_TURN
from townsim.protocol import Describe, PromptContext
from townsim.runtime.client import client_of
from townsim.storage.model_calls import PERSON
from townsim.util import count

_OBSERVE = tools.tool(
    "observe",
    "Who you are, what you see in this turn and what you can use. Waits for your turn.",
    read_only=True,
)
_EXECUTE = tools.tool(
    "execute",
    "Run Python in your turn, on the world's live objects. `me` is your character. Change the "
    f"world only through methods marked @action. {tools.HOW_TO_WRITE}",
    tools.CODE,
)
_END_TURN = tools.tool(
    "end_turn", "End your turn, let the world move on, and get what you see in your next turn."
)
_FIXED = {each.name: each for each in (_OBSERVE, _EXECUTE, _END_TURN)}
_OVER = "Your turn is over. Call end_turn to go on to your next."
_LEFT = "{} has left the world, and has no more turns."
_WAITING = "The others are still acting. Call observe to wait for your turn."


class CharacterTools:
    """The tools with which a client plays a character. Calls are served one at a time.

    Each turn takes one `end_turn`, even if an action has ended it. So no call that was meant for
    one turn spends the next.
    """

    instructions = (
        "You play one character in a world that others act in too. Call observe first. In each "
        "turn, act with execute or with the tool of an action, and then call end_turn. The world "
        "waits for you. Looking around and mistakes cost nothing."
    )

    def __init__(self, exchange: TurnExchange, seconds: float) -> None:
        """A call that has waited so many `seconds` says so, before its client gives up."""
        self._exchange, self._seconds = exchange, seconds
        self._queue = asyncio.Lock()
        self._turn: int | None = 1
        """The turn in which the client acts. None once it has ended that turn."""
        self._introduction = ""
        self._before_turn: list[Part] = []
        """What came with the start of this turn. A client that returns may have missed it."""

    async def tools(self) -> list[Tool]:
        exchange = self._exchange
        await self._until(lambda: exchange.context or exchange.ending, float("inf"))
        return [*_FIXED.values(), *(each for each, _ in self._actions().values())]

    async def call(self, name: str, arguments: dict[str, Any], caller: Caller) -> CallToolResult:
        deadline = time.monotonic() + self._seconds
        if name in _FIXED:
            arguments = tools.checked(_FIXED[name], arguments)
        # A client that has given up on an end_turn, which still waits, may send another.
        ends = name == _END_TURN.name and self._turn is not None
        async with self._queue:
            if ends:
                self._end_turn()
            is_my_turn = await self._until(lambda: self._exchange.is_asking, deadline)
            if name in (_OBSERVE.name, _END_TURN.name):
                return tools.result(self._news(in_full=name == _OBSERVE.name))
            if is_my_turn and not self._is_behind:
                return await self._act(self._reply(name, arguments), deadline)
            return tools.result(["This was not done.", *self._news()], failed=True)

    @property
    def _is_behind(self) -> bool:
        """Whether the client's turn has ended without `end_turn`, and another has begun."""
        return self._turn is not None and self._turn < self._exchange.turn

    async def _until(self, condition: Callable[[], object], deadline: float) -> bool:
        """Wait until the condition holds, the deadline passes or the character's part ends."""
        exchange = self._exchange
        while not (condition() or exchange.ending) and (left := deadline - time.monotonic()) > 0:
            await asyncio.to_thread(
                exchange.wait_for, lambda: condition() or exchange.ending, min(left, 0.5)
            )
        return bool(condition())

    def _end_turn(self) -> None:
        exchange, turn, self._turn = self._exchange, self._turn, None
        with exchange.lock:
            if turn is not None and turn >= exchange.turn:
                exchange.offer(Move(turn, Reply("")))

    def _actions(self) -> dict[str, tuple[Tool, str]]:
        """The tool of each action by its name, with the name that the menu has for it."""
        context, actions = self._exchange.context or PromptContext(), {}
        has_wait = any(each.name == WAIT and each.owner in ("me", "") for each in context.offers)
        for each in Menu(context).tools():
            name = f"{each['name']}_action" if each["name"] in _FIXED else each["name"]
            if name != WAIT or has_wait:  # the menu's own is end_turn here
                made = Tool(
                    name=name, description=each["description"], input_schema=each["parameters"]
                )
                actions[name] = made, each["name"]
        return actions

    def _reply(self, name: str, arguments: dict[str, Any]) -> Reply:
        if name == _EXECUTE.name:
            return Reply(arguments["code"], finish_reason=KEEPS_TURN)
        if name not in (actions := self._actions()):
            raise tools.no_such_tool(name, [*_FIXED.values(), *(x for x, _ in actions.values())])
        call = ToolCall(actions[name][1], json.dumps(arguments))
        try:
            code = Menu(self._exchange.context or PromptContext()).called(call.name, arguments, {})
        except BadChoice as error:
            raise UsageError(f"{error} Nothing was done.") from None
        return Reply(code, finish_reason=KEEPS_TURN, tool_calls=(call,))

    async def _act(self, reply: Reply, deadline: float) -> CallToolResult:
        exchange = self._exchange
        unseen = self._news() if self._turn is None else []
        move = Move(exchange.turn, reply)
        exchange.offer(move)
        if await self._until(lambda: move.is_over, deadline):
            return tools.result([*unseen, *exchange.take_unread()], failed=move.failed)
        later = "It is still running, so do not send it again. Call observe for its result."
        parts = [*unseen, *exchange.take_unread(), exchange.ending or later]
        return tools.result(parts, failed=bool(exchange.ending))

    def _news(self, *, in_full: bool = False) -> list[Part]:
        """What the client has not been told, and then its turn, which it may now act in."""
        exchange = self._exchange
        with exchange.lock:
            unread, context = exchange.take_unread(), exchange.context
            if context is None or not exchange.is_asking:
                return [*unread, exchange.ending or _WAITING]
            if self._is_behind:
                return [*unread, _OVER]
            if self._turn is None:
                self._before_turn = unread
            elif in_full:
                unread = [*self._before_turn, *unread]
            self._turn, observation = exchange.turn, exchange.observation
        if not exchange.has_model:
            context = replace(context, helpers=[x for x in context.helpers if x != "llm_query"])
        known = prompts.system("code", context, "")._replace(rules="", template=None).text
        is_new, self._introduction = known != self._introduction, known
        limits = Menu(context).limits()
        possible = "" if limits == NO_LIMITS else limits.partition("\n")[2]
        actions = possible and f"Your action tools just now:\n{possible}"
        return [
            known if in_full or is_new else "",
            *unread,
            prompts.with_actions([observation], prompts.available_actions(context)),
            actions,
        ]


class ClientDisplay(PlayDisplay):
    """The display of a run that a client plays in. It prints to standard error: the log."""

    client = "an MCP client"

    def __init__(self, exchange: TurnExchange, announce: Callable[[], None], flags: str) -> None:
        """`flags` are added to the command that carries the run on."""
        super().__init__(sys.stderr, None)
        self._exchange, self._announce, self._flags = exchange, announce, flags
        self.outcome: Outcome | None = None

    def open(self, plan: Plan) -> None:
        super().open(plan)
        self._session = plan.part.name or ""

    def watch(self, simulation: Simulation) -> None:
        """Take note of the simulation, once it is set up."""
        self._simulation = simulation

    def human_input(self, session: str) -> HumanInput:
        return self._exchange

    def lose(self, session: str) -> None:
        self._exchange.end(_LEFT.format(session))
        self.say(f"{session} has left the world. The run goes on without the client.")

    def begin(self, opening: Opening) -> None:
        # If this fails, so does the first turn, which tells the client why.
        known = client_of(self._simulation.runtime).ask(Describe(self._session, PERSON)).value
        controls = controls_of(self._simulation)
        played = controls.participants.find([self._session]).everyone
        self._exchange.has_model = any(controls.model_of(x) is not None for x in played)
        self._exchange.open(known if isinstance(known, PromptContext) else PromptContext())
        super().begin(opening)
        self._announce()

    def tick(self, report: TickReport) -> None:
        super().tick(report)
        if self._session in report.retired:
            self._exchange.end(_LEFT.format(self._session))
        if report.tick < self._last_tick and not self._simulation.summary.done:
            self._exchange.check_connected()

    def end(self, outcome: Outcome) -> None:
        """The reason for a stop stays in the log, as it may name what the character cannot know."""
        ticks = count(outcome.summary.ticks if outcome.summary else 0, "tick")
        self._exchange.end(
            f"The run is over, after {ticks}. There are no more turns."
            if outcome.reason is None
            else f"The run has stopped, after {ticks}. The server's log says why, and how to go on."
        )
        if rest := outcome.carry_on.removeprefix(f"{process.program()} resume "):
            rest = rest.replace(" --play ", " --as ", 1)
            outcome.carry_on = f"{process.program()} mcp {rest}{self._flags}"
        super().end(outcome)
        self.outcome = outcome
