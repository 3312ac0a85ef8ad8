"""`Task`: a setup, what a user asks, and the checks that say whether it was done."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from townsim.agents.fences import fenced
from townsim.agents.model import Model, Request
from townsim.agents.scripted import ScriptedModel
from townsim.agents.task import check_count
from townsim.errors import UsageError
from townsim.kernel.limits import Limits
from townsim.runs.lasting import Runtime
from townsim.runtime.link import check_type

Check = Callable[..., object]
Checks = Mapping[str, Check]
Solution = str | Sequence[str] | Callable[[str], Model | None] | None


def _check_checks(what: str, checks: object) -> None:
    if not isinstance(checks, Mapping) or not all(
        isinstance(name, str) and callable(check) for name, check in checks.items()
    ):
        raise UsageError(
            f'{what} are a dict of names and functions, such as {{"paid": lambda shop: shop.paid}}.'
        )
    for name, check in checks.items():
        if inspect.iscoroutinefunction(check):
            raise UsageError(f"the check {name!r} must be a plain function, not an async one.")
        try:
            wanted_by(check)
        except ValueError:
            raise UsageError(
                f"the check {name!r} needs parameters that say what it takes."
            ) from None


def _is_texts(value: object) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, str) for item in value)


@dataclass(frozen=True)
class UserTurn:
    """One request, with what must hold when the agent has answered it.

    With `returns`, the agent must give a value of that type, which checks take as `answer`.
    """

    text: str
    returns: Any = field(default=None, kw_only=True)
    checks: Checks = field(default_factory=dict, kw_only=True)
    constraints: Checks = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise UsageError(f"a turn is some text that says what to do, not {self.text!r:.60}.")
        check_type("returns", self.returns)
        _check_checks("checks", self.checks)
        _check_checks("constraints", self.constraints)


@dataclass(frozen=True, kw_only=True)
class Task:
    """Work for an agent, whose result is checked in the host.

    `setup(runtime)` fills a new runtime. A check's parameters name what it is given: a copy of a
    shared object or of a variable of the agent's, `answer`, or one of the host's own objects in a
    dict that `setup` returned. It returns True, False, or the share that was achieved.

    The reward is the mean of the checks, or 0 if a constraint is broken. `checks` and `constraints`
    are run after the last turn. `solution` is one cell for each turn, or a function that is given
    an interface and returns a new scripted model, or None if it has no solution there.
    """

    name: str
    setup: Callable[[Runtime], object]
    turns: str | UserTurn | Sequence[str | UserTurn]
    checks: Checks = field(default_factory=dict)
    constraints: Checks = field(default_factory=dict)
    solution: Solution = None
    tags: Sequence[str] = ()
    instructions: str = ""
    max_steps: int = 10
    """In each turn."""
    limits: Limits | None = None
    packages: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise UsageError(f"a task needs a name, not {self.name!r:.60}.")
        if not callable(self.setup) or inspect.iscoroutinefunction(self.setup):
            raise UsageError(f"the setup of {self.name} must be a plain function of a Runtime.")
        for what in ("tags", "packages"):
            if isinstance(value := getattr(self, what), str) or not _is_texts(value):
                raise UsageError(f"the {what} of {self.name} must be a list of names.")
        check_count("max_steps", self.max_steps)
        _check_checks("checks", self.checks)
        _check_checks("constraints", self.constraints)
        turns = turns_of(self)
        if not any(turn.checks for turn in turns):
            raise UsageError(f"{self.name} has no checks, so nothing could fail it.")
        cells = _cells(self.solution)
        if cells is not None and not (_is_texts(cells) and len(cells) == len(turns)):
            raise UsageError(f"the solution of {self.name} must be one cell for each turn.")


def turns_of(task: Task) -> list[UserTurn]:
    """With the task's own checks in the last."""
    many = isinstance(task.turns, Sequence) and not isinstance(task.turns, str)
    given: Any = task.turns if many else [task.turns]
    turns = [turn if isinstance(turn, UserTurn) else UserTurn(turn) for turn in given]
    if not turns:
        raise UsageError(f"{task.name} needs at least one turn.")
    last = turns[-1]
    names = [*last.checks, *last.constraints, *task.checks, *task.constraints]
    for each in (names, *([*turn.checks, *turn.constraints] for turn in turns)):
        if twice := [name for name in each if each.count(name) > 1]:
            raise UsageError(f"{task.name} has two checks named {twice[0]!r} in one turn.")
    turns[-1] = replace(
        last,
        checks={**last.checks, **task.checks},
        constraints={**last.constraints, **task.constraints},
    )
    return turns


def wanted_by(check: Check) -> list[str]:
    """The parameters that have no default. ValueError if they cannot be given by name."""
    parameters = inspect.signature(check).parameters.values()
    if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
        raise ValueError("a parameter is positional only")
    plain = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    return [parameter.name for parameter in plain if parameter.default is parameter.empty]


def _cells(solution: Solution) -> Sequence[str] | None:
    if solution is None or callable(solution):
        return None
    return [solution] if isinstance(solution, str) else solution


def solver_of(task: Task, interface: str) -> Model | None:
    """A new model that plays the reference solution, if there is one for this interface."""
    if callable(task.solution):
        return task.solution(interface)
    cells = _cells(task.solution)
    if cells is None or interface not in ("auto", "code", "stateless"):
        return None
    waiting = list(zip(turns_of(task), cells, strict=True))

    def reply(request: Request) -> str:
        if waiting and waiting[0][0].text in request.messages[-1].content:
            return fenced(waiting.pop(0)[1], "python")
        return "Done."

    return ScriptedModel(reply)
