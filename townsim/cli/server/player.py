"""`PageInput`: a person who plays a character from the live page."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from townsim.cli.display.play import names_and_actions
from townsim.errors import UsageError
from townsim.protocol import PromptContext
from townsim.runs.report.ticks import clip
from townsim.runtime.results import CellResult

_KEPT_LINES, _MOST_CHANGES, _LONGEST = 12, 20, 4_000


def told(result: CellResult) -> dict[str, Any]:
    """A cell's result as the page shows it."""
    changes = [str(change) for change in (*result.answers, *result._unanswered)]
    if len(changes) > _MOST_CHANGES:
        changes[_MOST_CHANGES:] = [f"and {len(changes) - _MOST_CHANGES:,} more"]
    return {
        "entry": result.number,
        "code": clip(result.code, _LONGEST),
        "output": clip(result.output, _LONGEST),
        "error": result.error and clip(str(result.error), _LONGEST),
        "changes": changes,
    }


class PageInput:
    """The `HumanInput` of the live page. The run's thread reads, and the server's answers.

    `has_left` says whether to stop waiting, and pass. `changed` tells the pages of a change.
    """

    def __init__(self, name: str, has_left: Callable[[], bool], changed: Callable[[], None]):
        self.name = name
        self._has_left, self._changed = has_left, changed
        self._answered = threading.Condition()
        self._code: str | None = None
        self._turn: dict[str, Any] = {}
        self._lines: deque[dict[str, Any]] = deque(maxlen=_KEPT_LINES)
        self._step = 0
        self.is_waiting = False

    def begin_turn(self, tick: int, prompt_context: PromptContext, recalled: list[str]) -> None:
        self._turn = {"tick": tick, "observation": prompt_context.observation, "recalled": recalled}

    def read(self, prompt_context: PromptContext) -> str:
        actions = [*prompt_context.openings, *names_and_actions(prompt_context.reference)[1]]
        self._turn |= {"reference": prompt_context.reference, "actions": actions}
        with self._answered:
            self._code, self._step, self.is_waiting = None, self._step + 1, True
            self._changed()
            try:
                while self._code is None and not self._has_left():
                    self._answered.wait(0.1)
            finally:
                self.is_waiting = False
                self._changed()
            return self._code or ""

    def answer(self, step: int, code: str) -> None:
        """`step` keeps a second click, or a second tab, from using up the next turn."""
        with self._answered:
            if not self.is_waiting or step != self._step or self._code is not None:
                raise UsageError(f"that turn of {self.name}'s is over.")
            self._code = code
            self._answered.notify()

    def repeat(self, prompt_context: PromptContext, code: str) -> None:
        pass

    def show(self, result: CellResult, *, sealed: bool = False) -> None:
        self._lines.append(told(result))
        if sealed:
            self.tell("That takes effect when everyone has chosen.")
        self._changed()

    def tell(self, text: str) -> None:
        self._lines.append({"output": clip(text, _LONGEST)})
        self._changed()

    def status(self) -> dict[str, Any]:
        turn = self._turn | {"step": self._step} if self.is_waiting else None
        return {"name": self.name, "turn": turn, "lines": list(self._lines)}
