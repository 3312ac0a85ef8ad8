"""The agent loop: the model decides, its cell runs, and the result goes into its conversation.

Tasks (`task.py`), and a simulation's turns and interviews, are subclasses of `AgentLoop`.
"""

from collections.abc import Awaitable, Callable

from townsim import protocol as p
from townsim.agents import prompts
from townsim.agents.conversation import Conversation
from townsim.agents.interfaces import Decision, Words
from townsim.runtime.results import CellResult


class AgentLoop:
    """The steps of one agent in one task, turn or interview.

    A step gets a decision from the model, turns it into a cell with `cell_for`, and gives the
    cell's result to `add_result`. `run` takes these steps for one agent. A simulation's schedule
    takes them for many agents at once, so that their calls and cells go in batches.
    """

    tick = 0
    scheduled = False
    """Whether a simulation's schedule runs the cells."""
    sealed = False
    """Whether the cells' actions take effect only when every agent has chosen."""

    words: Words = "answer"
    """What a reply in plain words can be."""

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self.name = conversation.name
        self.steps = 0
        """The number of steps that count towards the limit."""
        self.goes_on = True

    def has_next_step(self, max_steps: int) -> bool:
        return self.goes_on and self.steps < max_steps

    async def run(
        self,
        max_steps: int,
        decide: Callable[[], Awaitable[Decision]],
        run_cell: Callable[[p.Cell, Decision], Awaitable[None]] | None = None,
    ) -> None:
        """Take steps to the end. `run_cell` is needed if a decision can hold code."""
        while self.has_next_step(max_steps):
            self.steps += 1
            decision = await decide()
            if (cell := self.cell_for(decision)) is not None:
                assert run_cell is not None
                await run_cell(cell, decision)

    def cell_for(self, decision: Decision) -> p.Cell | None:
        """The cell to run. A decision without code either ends the loop or is rejected."""
        if decision.code is not None:
            return self.conversation.cell(decision, scheduled=self.scheduled, sealed=self.sealed)
        advice = "" if decision.problem or self.words == "answer" else self._advice_on_words()
        if decision.problem or advice:
            self._reject(decision, advice)
        else:
            self._end_with_words(decision)
        return None

    def add_result(self, result: CellResult) -> None:
        self.conversation.add_result(result, self.tick, sealed=self.sealed)

    def _reason_to_step_down(self) -> str:
        """Why the `auto` interface should replace code with a menu. Empty if it should not.

        Errors are how a task is explored, so frequent ones count only against a scheduled agent.
        """
        stats = self.conversation.state.code_stats
        if not self.conversation.may_step_down:
            return ""
        if stats.cannot_write_code:
            return "its replies held no code, or made the same mistake again"
        return "most of its steps failed" if self.scheduled and stats.mostly_fails else ""

    def _advice_on_words(self) -> str:
        """What to tell a model whose plain words cannot end the loop."""
        return prompts.no_action(self.conversation.interface, self.conversation.state.wording)

    def _end_with_words(self, decision: Decision) -> None:
        self.goes_on = False

    def _reject(self, decision: Decision, advice: str) -> None:
        """Count a reply that could not be used, and tell the model what to do."""
        self.conversation.unusable(advice)
