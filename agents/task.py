"""The loop of one task: ask, run, report, until there is an answer."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from townsim.agents import prompts
from townsim.agents.events import Answer, CellRan, Event, Replied, Stopped, StopReason, TextArrived
from townsim.agents.interfaces import Move
from townsim.agents.ledger import Ledger
from townsim.agents.mind import Manner, Mind
from townsim.agents.model import Model, Reply, Request, Usage
from townsim.agents.recording import load_mind, save_mind
from townsim.agents.services import Services
from townsim.errors import BudgetSpent, ModelError, UsageError
from townsim.kernel import protocol as p
from townsim.kernel.describe import value_classes
from townsim.kernel.offers import json_schema
from townsim.runs.conversations import ASIDES
from townsim.runtime.link import check_trust, check_type, value_of
from townsim.runtime.ref import Address
from townsim.runtime.session import Session
from townsim.runtime.switchboard import Blocking, directly
from townsim.state.arguments import TypeCheck, type_text

MAX_UNUSABLE = 3
"""Replies in a row that hold nothing to run, before the agent gives up."""


def check_count(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}.")


class Thinker:
    """An agent's mind between tasks. It lasts as long as its session, and in a run file too."""

    def __init__(self, session: Session, manner: Manner, ledger: Ledger) -> None:
        assert session._lease is not None
        self.session = session
        self.ledger = ledger
        self.busy = False
        self.calls = 0
        self._lease, self._resets = session._lease, session._lease.resets
        self._mind = mind = Mind(session.name, manner)
        if (stored := ledger.conversations) is not None:
            load_mind(stored, mind, session._link.engine.journal.last_number)
            self.calls = stored.count_calls(session.name)
            if not (mind.history or mind.state.task):
                mind.state.calls = self.calls

    def mind(self) -> Mind:
        self.session._use()
        if self._resets != self._lease.resets:
            self._resets, self._mind = self._lease.resets, Mind(self._mind.name, self._mind.manner)
            self._mind.state.calls = self.calls
        return self._mind

    def save(self) -> None:
        link, stored = self.session._link, self.ledger.conversations
        is_open = not link.closed and link.roster.leases.get(self.session.name) is self._lease
        if stored is not None and is_open and self._resets == self._lease.resets:
            save_mind(stored, self._mind, link.engine.journal.last_number)
            stored.file.commit()


class Task:
    def __init__(
        self, thinker: Thinker, model: Model, text: str, returns: Any, max_steps: int, trust: bool
    ) -> None:
        if not isinstance(text, str) or not text.strip():
            raise UsageError("a task is some text that says what to do.")
        check_type("returns", returns)
        check_count("max_steps", max_steps)
        check_trust(trust)
        self.thinker = thinker
        self.mind = thinker.mind()
        self.link = thinker.session._link
        self.model = model
        self.returns = returns
        self.max_steps = max_steps
        self.trust = trust
        self.step = 0
        self.usage = Usage()
        wanted = f"of type {type_text(returns)}"
        self.ending = "" if returns is None else f"End with finish(value), where value is {wanted}."
        self.text = prompts.paragraphs(text, self.ending)
        self._blocking: Blocking = directly
        self._emit: Callable[[Event], None] | None = None
        if not self._writes_code and self._schema() is None:
            if not self.mind.state.stepped_down:
                raise UsageError(
                    f"the {self.mind.interface} interface cannot make a value {wanted}."
                )
            self.mind.state.stepped_down = False

    @property
    def _writes_code(self) -> bool:
        return self.mind.interface in ("code", "stateless")

    def _schema(self) -> dict[str, Any] | None:
        return json_schema(TypeCheck(str if self.returns is None else self.returns))

    async def do(self, *, threaded: bool, emit: Callable[[Event], None] | None = None) -> Answer:
        """With `threaded`, a slow cell does not hold up the user's event loop."""
        thinker, state = self.thinker, self.mind.state
        if thinker.busy:
            raise UsageError(f"{self.mind.name} is in the middle of another task.")
        # Always the same thread, because an inline cell can go on only where it began.
        thread = ThreadPoolExecutor(1)
        if threaded:
            self._blocking = partial(asyncio.get_running_loop().run_in_executor, thread)
        thinker.busy, self._emit = True, emit
        try:
            thinker.ledger.begin(None)
            for cls in value_classes(self.returns) if self._writes_code else ():
                await self._blocking(thinker.session.inject, cls.__name__, cls)
            state.task = self.text
            self.mind.tell(self.text)
            reason, value, text = await self._steps()
        except (ModelError, BudgetSpent) as error:
            reason = "budget" if isinstance(error, BudgetSpent) else "model_error"
            value, text = None, str(error)
        finally:
            thinker.busy = False
            thread.shutdown(wait=False)
            # A task that the model never heard must not be done along with the next.
            state.unheard = tuple(news for news in state.unheard if news != self.text)
            thinker.save()
        answer = Answer(
            stop_reason=reason, value=value, text=text, steps=self.step, usage=self.usage
        )
        self._report(Stopped, answer=answer)
        return answer

    async def _steps(self) -> tuple[StopReason, Any, str]:
        unusable = 0
        while self.step < self.max_steps:
            self.step += 1
            move = await self._decide()
            if move.code is not None:
                unusable = 0
                finished, value = await self._run(move)
                if finished:
                    return "finished", value, value if isinstance(value, str) else move.text
                continue
            if not move.problem and self.returns in (None, str):
                return "answered", move.text if self.returns else None, move.text
            self.mind.unusable(
                "" if move.problem else f"Words alone cannot end this task. {self.ending}"
            )
            unusable += 1
            if unusable == MAX_UNUSABLE:
                return "unusable_replies", None, move.problem or move.text
        return "max_steps", None, f"{self.mind.name} did not finish in {self.max_steps} steps."

    async def _briefing(self, interface: str) -> p.Briefing:
        query = p.Describe(self.mind.name, interface)
        return value_of(await self._blocking(self.link.engine.ask, query), p.Briefing)

    async def _decide(self) -> Move:
        mind = self.mind
        self.thinker.session._use()
        self.thinker.save()
        # A menu is no use for a task that only code can do.
        if mind.may_step_down and mind.state.form.cannot_write_code and self._schema() is not None:
            mind.state.stepped_down = bool((await self._briefing("choice")).offers)
        briefing = await self._briefing(mind.interface)
        move = await mind.decide(
            self._call, briefing, 0, None if self._writes_code else self._schema()
        )
        reply = move.reply
        self._report(
            Replied,
            text=reply.text,
            reasoning=move.reasoning,
            usage=reply.usage,
            problem=move.problem,
        )
        return move

    async def _call(self, request: Request) -> Reply:
        if self._emit is not None and request.purpose not in ASIDES:
            request = replace(request, on_text=lambda text: self._report(TextArrived, text=text))
        self.thinker.calls += 1
        reply = await self.thinker.ledger.ask(
            (0, self.mind.name, self.thinker.calls), self.model, request
        )
        self.usage += reply.usage
        return reply

    async def _query(self, request: Request) -> Reply:
        """The cell is told what went wrong, and can end in good order. The next step then stops."""
        try:
            return await self._call(request)
        except (ModelError, BudgetSpent) as error:
            raise ModelError(str(error)) from None

    def _transcript(self) -> list[str]:
        last = (0, self.mind.name, self.thinker.calls)
        return self.thinker.ledger.transcript(last, after=self.mind.state.calls)

    async def _run(self, move: Move) -> tuple[bool, Any]:
        """Run the cell, and take its result if it finished with a good one."""
        mind, link = self.mind, self.link
        segments = await self._blocking(link.engine.submit, [mind.cell(move)])
        services = Services(mind, self._query, self._transcript, 0)
        result = await link.switchboard.finish(segments, self._blocking, services)
        mind.hear(result, 0)
        self._report(CellRan, result=result)
        if not result.finished:
            return False, None
        address = Address(link, ("name", p.ANSWER, mind.name), "the value given to finish()")
        take = partial(
            link.retrieve, address, self.returns, not self._writes_code, trust=self.trust
        )
        try:
            return True, await self._blocking(take)
        except UsageError as error:
            mind.tell(f"Your task is not over: {error}")
            return False, None

    def _report(self, kind: Callable[..., Event], **details: Any) -> None:
        if self._emit is not None:
            self._emit(kind(agent=self.mind.name, step=self.step, **details))
