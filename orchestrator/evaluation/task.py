"""`Task`: a setup, a user's requests and their checks, and the grader that runs those checks."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from townsim.agents.agent import Agent
from townsim.agents.events import Answer
from townsim.agents.models.base import Model, Request, ScriptedModel
from townsim.agents.parsing import fenced
from townsim.errors import RuntimeLost, StorageError, UsageError
from townsim.kernel.cells.tracebacks import error_text
from townsim.protocol.types import Limits
from townsim.runtime.client import check_type, client_of
from townsim.runtime.runtime import Runtime
from townsim.state.codec.encoding import is_numpy_number
from townsim.util import check_count, signature_of

Check = Callable[..., object]
Checks = Mapping[str, Check]
Solution = str | Sequence[str] | Callable[[str], Model | None] | None

ANSWER = "answer"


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
    """The task's turns, with the task's own checks added to the last one."""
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
    parameters = signature_of(check).parameters.values()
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


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result of one check or constraint."""

    turn: int
    name: str
    score: float
    constraint: bool
    problem: str = ""
    """The error that it raised, or why it could not be run."""


class Grader:
    """The runner of a task's checks, which gives them copies of what the agent left behind."""

    def __init__(self, task: Task, agent: Agent, host_objects: object) -> None:
        """`host_objects` is what the setup returned. It is used only if it is a dict."""
        self._task, self._agent = task, agent
        bridged = client_of(agent.runtime).bridged_names
        self._shared = set(agent.runtime.names) - bridged
        # What was injected stays as it was in the host, so a check needs the runtime's instead.
        pairs = host_objects.items() if type(host_objects) is dict else ()
        self._host_objects: Mapping[str, Any] = {k: v for k, v in pairs if k not in self._shared}
        for turn in turns_of(task):
            for check in (*turn.checks.values(), *turn.constraints.values()):
                for name in bridged.intersection(wanted_by(check)).difference(self._host_objects):
                    raise UsageError(
                        f"a check of {task.name} takes {name}, which is bridged. Have the setup "
                        f'return the object: return {{"{name}": ...}}'
                    )

    def verdicts(self, number: int, turn: UserTurn, answer: Answer | None) -> list[Verdict]:
        """Run a turn's checks. An `answer` of None means that the turn was never reached."""

        @cache
        def find(name: str) -> Any:
            if name in self._host_objects:
                return self._host_objects[name]
            if name == ANSWER and answer is not None:
                is_words = turn.returns is None and answer.value is None and answer.ok
                return answer.text if is_words else answer.value
            # Not through the agent's session, where a variable could stand in for a shared name.
            owner = self._agent.runtime if name in self._shared else self._agent.session
            return owner.retrieve(name)

        found = []
        for constraint, checks in ((False, turn.checks), (True, turn.constraints)):
            for name, check in checks.items():
                if answer is None:
                    score, problem = float(constraint), "the turn was not reached"
                else:
                    score, problem = self._score(name, check, find)
                found.append(
                    Verdict(
                        turn=number, name=name, score=score, constraint=constraint, problem=problem
                    )
                )
        return found

    def _score(self, name: str, check: Check, find: Any) -> tuple[float, str]:
        try:
            result: Any = check(**{wanted: find(wanted) for wanted in wanted_by(check)})
        except (RuntimeLost, StorageError):
            raise
        except Exception as error:
            return 0.0, f"{type(error).__name__}: {error_text(error)}".removesuffix(": ")
        result = result.item() if is_numpy_number(result) else result
        if not isinstance(result, numbers.Real) or not 0 <= float(result) <= 1:
            raise UsageError(
                f"the check {name!r} of {self._task.name} returned {result!r:.60}. "
                "Return True, False or a share from 0 to 1."
            )
        return float(result), ""
