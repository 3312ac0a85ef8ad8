"""`Stage`: one step of a pipeline, checked as it is made."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from townsim.agents.agent import Agent
from townsim.errors import UsageError
from townsim.kernel.describe.tools import json_schema
from townsim.protocol.names import check_name
from townsim.runtime.client import check_trust, check_type
from townsim.state.arguments import TypeCheck
from townsim.util import check_count, did_you_mean, signature_of

Worker = Agent | Callable[..., Any]
Types = Mapping[str, Any] | Iterable[str]
Condition = Callable[..., object] | Mapping[str, Any]
VERDICT = "review_verdict"
"""The output of a reviewer."""
FEEDBACK = "feedback"
"""A function with this parameter is called again after a rejection, and told why."""


def name_of(worker: Worker) -> str:
    if isinstance(worker, Agent):
        return worker.name
    return str(getattr(getattr(worker, "func", worker), "__name__", type(worker).__name__))


def _typed(side: str, given: Types) -> dict[str, Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise UsageError(f"{side} is a list of names or a dict of types, not {given!r:.60}.")
    types = dict(given) if isinstance(given, Mapping) else dict.fromkeys(given, Any)
    for name, kind in types.items():
        check_name(name)
        check_type(f"the type of {name}", kind)
    return {name: Any if kind is None else kind for name, kind in types.items()}


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return signature_of(function)
    except (TypeError, ValueError):  # some built-ins have none
        return signature_of(lambda value, /: None)


def takes_feedback(worker: Worker) -> bool:
    return isinstance(worker, Agent) or FEEDBACK in _signature(worker).parameters


def arguments_for(
    function: Callable[..., Any], values: Mapping[str, Any], alone: Any
) -> inspect.BoundArguments:
    """Bind the values that the function names. If it needs one other argument, give it `alone`."""
    signature = _signature(function)
    parameters = signature.parameters.values()
    named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    needed = [x.name for x in named if x.default is x.empty and x.name not in values]
    given = {x.name: values[x.name] for x in named if x.name in values}
    unnamed = values.keys() - {FEEDBACK} and not given.keys() - {FEEDBACK}
    if unnamed and len(needed) == 1 and needed[0] == named[0].name:
        return signature.bind(alone, **given)
    if needed:
        known = ", ".join(name for name in values if name != FEEDBACK) or "nothing"
        raise UsageError(f"{name_of(function)} needs {', '.join(needed)}, and is given {known}.")
    if any(x.kind is x.VAR_KEYWORD for x in parameters):
        given |= {name: value for name, value in values.items() if name != FEEDBACK}
    first = [given.pop(x.name) for x in named if x.kind is x.POSITIONAL_ONLY and x.name in given]
    return signature.bind(*first, **given)


def one_or_all(values: Mapping[str, Any]) -> Any:
    return next(iter(values.values())) if len(values) == 1 else dict(values)


_NO_ADVICE = re.compile(r"\W*(true|false|approved?|accept(ed)?|lgtm|looks good|ok(ay)?|)\W*", re.I)
"""Text that would send the work back with nothing to change, and most often means a yes."""


def _is_verdict(verdict: bool | str) -> bool | str:
    if verdict is True or (verdict and not _NO_ADVICE.fullmatch(verdict)):
        return True
    return "give True itself to accept the work, or else text that says what to change"


def _lists(each: str | Mapping[str, str] | None, inputs: Mapping[str, Any]) -> dict[str, str]:
    lists = {} if each is None else {each: each} if isinstance(each, str) else each
    if not isinstance(lists, Mapping):
        raise UsageError(
            f"each names an input and its list, such as {{'plan': 'plans'}}, not {each!r:.60}."
        )
    for item, name in lists.items():
        check_name(name)
        if item not in inputs:
            advice = did_you_mean(str(item), inputs) or " Add it to inputs."
            raise UsageError(f"each names {item!r}, which is no input of the stage.{advice}")
    return dict(lists)


def _deciders(when: Condition | None) -> list[str]:
    if when is None:
        return []
    if isinstance(when, Mapping):
        names = list(when)
    elif callable(when):
        parameters = _signature(when).parameters.values()
        named = (x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
        names = [x.name for x in named if x.default is x.empty]
    else:
        raise UsageError(f"when is a function or a dict of names and values, not {when!r:.60}.")
    if not names:
        raise UsageError("when names no value to decide by, as `lambda score: score < 0.8` does.")
    for name in names:
        check_name(name)
    return names


class Stage:
    """An agent with a task, or a function, that turns named inputs into named outputs.

    `check` runs in this process. It gets the outputs and inputs that it names, and returns True, or
    else False or some text to send the work back, up to `attempts` times in all. If none is
    accepted, `fallback` does the stage instead. An output that holds an agent's code needs `trust`.

    `reviewer` is an agent that then judges the work by the criteria in `review`, and can send it
    back too. With `each={"plan": "plans"}`, the stage is done for every item of the list `plans`,
    `concurrency` at a time, and each output becomes a list. With `when`, it is done only if the
    values that it names say so. If it is not `required`, its failure does not fail the run.
    """

    def __init__(
        self,
        worker: Worker,
        task: str = "",
        *,
        inputs: Types = (),
        outputs: Types = (),
        check: Callable[..., object] | None = None,
        attempts: int = 3,
        fallback: Worker | None = None,
        name: str | None = None,
        trust: bool = False,
        each: str | Mapping[str, str] | None = None,
        concurrency: int = 8,
        when: Condition | None = None,
        reviewer: Agent | None = None,
        review: str = "",
        required: bool = True,
    ) -> None:
        check_count("attempts", attempts)
        check_count("concurrency", concurrency)
        if not isinstance(required, bool):
            raise UsageError(f"required is True or False, not {required!r:.60}.")
        check_trust(trust)
        if not isinstance(task, str) or not (name is None or (isinstance(name, str) and name)):
            raise UsageError("a stage's task and name are text.")
        self.worker = worker
        self.task = task
        self.inputs = _typed("inputs", inputs)
        self.outputs = _typed("outputs", outputs)
        self.check = check
        self.attempts = attempts
        self.fallback = fallback
        self.name = name
        self.trust = trust
        self.each = _lists(each, self.inputs)
        self.concurrency = concurrency
        self.when = when
        self.reviewer = reviewer
        self.review = review
        self.required = required
        self._deciders = _deciders(when)
        """The names of the values that `when` reads."""
        for doer in (worker,) if fallback is None else (worker, fallback):
            self._check_worker(doer)
        if not self.outputs:
            raise UsageError(f"the stage of {name_of(worker)} needs outputs, such as {{'x': int}}.")
        if check is not None:
            if not callable(check):
                raise UsageError(f"check must be a function of the outputs, not {check!r:.60}.")
            arguments_for(check, self.inputs | self.outputs, None)
        self._review_stage = self._reviewing()

    def _reviewing(self) -> "Stage | None":
        """The reviewer's part, as a stage that takes this one's inputs and outputs."""
        if self.reviewer is None and not self.review:
            return None
        if not isinstance(self.reviewer, Agent) or not isinstance(self.review, str):
            raise UsageError(
                "reviewer is an Agent, and review is the text of what it should look for. "
                "A function that judges the work is a check."
            )
        if not takes_feedback(self.worker) and self.attempts > 1:
            raise UsageError(
                f"{name_of(self.worker)} has no parameter {FEEDBACK}, so a reviewer cannot send "
                "its work back. Add one, or set attempts=1."
            )
        if self.reviewer._agent_state.config.interface in ("tools", "choice"):
            raise UsageError(
                f"{self.reviewer.name} cannot read the work that it would review, as only code "
                "can read variables. Give it the code interface."
            )
        parts = [
            f"Review the work of {name_of(self.worker)}, which is in: {', '.join(self.outputs)}.",
            self.task and f"Its task was: {self.task}",
            self.review and f"Judge it by this: {self.review}",
            "Look at the work before you judge it. Your verdict is True to accept it. Any text "
            "sends it back, and should say what to change.",
        ]
        return Stage(
            self.reviewer,
            "\n\n".join(filter(None, parts)),
            inputs=self.inputs | self.outputs,
            outputs={VERDICT: bool | str},
            check=_is_verdict,
        )

    def _check_worker(self, worker: Worker) -> None:
        if isinstance(worker, Agent):
            if not self.task.strip():
                raise UsageError(f"the stage of {worker.name} needs a task that says what to do.")
            interface, kinds = worker._agent_state.config.interface, list(self.outputs.values())
            is_plain = len(kinds) == 1 and json_schema(TypeCheck(kinds[0])) is not None
            if interface in ("tools", "choice") and not is_plain:
                raise UsageError(
                    f"{worker.name} has the {interface} interface, which can give only one "
                    "output, of plain data."
                )
        elif callable(worker):
            arguments_for(worker, {**self.inputs, FEEDBACK: None}, None)
        else:
            raise UsageError(f"a stage is done by an Agent or a function, not {worker!r:.60}.")

    def __repr__(self) -> str:
        ends = " -> ".join(", ".join(side) for side in (self.inputs, self.outputs)).strip()
        return f"Stage({self.name or name_of(self.worker)}: {ends})"
