"""The tree of attempts at a script: which to build on next, and the task that says so."""

import ast
import math
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from townsim.worlds.automl.result import rounded

MAX_SCRIPT = 20_000
_DRAFTS = 3
_DEBUGS = 2
"""A failed script is debugged this often in a row, and then given up."""
_IMPROVEMENTS = 3
"""After this many tries to improve a script, the next best has its turn."""
_RECALLED = 20

Kind = Literal["draft", "debug", "improve"]

_ASKED: dict[Kind, str] = {
    "draft": "Write a new script. Keep it simple, and take another approach than any so far.",
    "debug": "{name} failed. Mend it, and keep its approach. Its text is in `earlier`:",
    "improve": "Make one change to {name} that should raise its score, and that has not been "
    "tried. Its text is in `earlier`:",
}
_ENDING = """End like this. The first line is a comment that says what is new in the script.
```python
script = r'''# The plan, in a sentence.
import ...

def fit(rows, y):
    ...
    return model
'''
finish(script)
```"""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One script, and what came of it."""

    name: str
    kind: Kind
    parent: str | None
    round: int
    code: str
    score: float | None = None
    """Cross-validated. None if it failed."""
    seconds: float = 0.0
    error: str = ""
    """For the user. It may quote labels, so no prompt may hold it."""
    feedback: str = field(default="", repr=False)
    """What the script's writer may be told of the failure."""

    @property
    def plan(self) -> str:
        """The script's docstring, or its opening comment."""
        first = self.code.lstrip().partition("\n")[0]
        said = first.lstrip("# ") if first.startswith("#") else ""
        return " ".join((said or ast.get_docstring(_parsed(self.code)) or "").split())[:300]

    def summary(self) -> dict[str, Any]:
        shown = ("name", "parent", "kind", "round", "plan", "code", "score", "error", "seconds")
        return {name: getattr(self, name) for name in shown}


class AttemptTree:
    """The attempts so far. Each is a draft, or the mended or improved child of an earlier one."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.attempts: dict[str, Attempt] = {}

    def ranked(self) -> list[Attempt]:
        """Those that have a score, the best first. Of two equals, the earlier is first."""
        scored = (each for each in self.attempts.values() if each.score is not None)
        return sorted(scored, key=lambda each: -(each.score or 0.0))

    def next_step(self) -> tuple[Kind, Attempt | None]:
        """It depends on nothing but the attempts, so a resumed search takes the same course."""
        written = [each for each in self.attempts.values() if each.code]
        if written and written[-1].score is None and self._debugs(written[-1]) < _DEBUGS:
            return "debug", written[-1]
        if sum(each.kind == "draft" for each in written) >= min(_DRAFTS, math.ceil(self.most / 4)):
            tries = Counter(each.parent for each in written if each.kind == "improve")
            for each in self.ranked():
                if tries[each.name] < _IMPROVEMENTS:
                    return "improve", each
        return "draft", None

    def _debugs(self, attempt: Attempt) -> int:
        if attempt.kind != "debug" or attempt.parent is None:
            return 0
        return 1 + self._debugs(self.attempts[attempt.parent])

    def task(self, kind: Kind, parent: Attempt | None) -> str:
        lines = [_recalled(each) for each in self.attempts.values() if each.code][-_RECALLED:]
        parts = ["\n".join(["The attempts so far:", *lines])] if lines else []
        parts.append(_ASKED[kind].format(name=parent and parent.name))
        if parent is not None:
            parts.append(f"````text\n{parent.code.strip()}\n````")
            parts.append(parent.feedback)
        return "\n\n".join(filter(None, [*parts, _ENDING]))

    def check(self, script: str) -> bool | str:
        """What can be said against a script without running it."""
        if len(script) > MAX_SCRIPT:
            return f"a script may have {MAX_SCRIPT:,} characters, and this has {len(script):,}."
        try:
            body = _parsed(script).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            return f"it must be the text of a Python script, and is not: {error}"
        if not any(isinstance(node, ast.FunctionDef) and node.name == "fit" for node in body):
            return "it must define fit(rows, y) at its top level."
        # The user must be able to read all that will run.
        if hidden := [x for x in script if not x.isprintable() and x not in "\n\t"]:
            return f"it holds the invisible character {hidden[0]!r}. Write that as an escape."
        same = [each.name for each in self.attempts.values() if each.code == script]
        return f"it is the same as {same[0]}. Change it." if same else True


def _parsed(script: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # such as of an invalid escape
        return ast.parse(script)


def _recalled(attempt: Attempt) -> str:
    origin = f"from {attempt.parent}" if attempt.parent else "a draft"
    outcome = "failed" if attempt.score is None else f"scored {rounded(attempt.score)}"
    return f"- {attempt.name}, {origin}, {outcome}. {attempt.plan}".strip()
