"""Scripted models that play the solutions. Like a language model, they see only their requests."""

import json
import re
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from townsim import Model, ModelError, Reply, Request, ScriptedModel
from townsim.worlds.suite.turn_spec import CallFailed, TurnSpec, call

Script = Generator[str | Reply, str, None]
"""Yields each reply, and is sent the message that follows it."""

_OUTPUT = re.compile(r"Output:\n```\n(.*?)\n```", re.DOTALL)
_AS_JSON = str.maketrans("'()", '"[]')


def _printed(message: str) -> list[Any]:
    """Not with `ast`, which on Python 3.11 can fail while another episode's thread parses."""
    found = _OUTPUT.match(message)
    text = found[1].translate(_AS_JSON) if found else ""
    text = re.sub(r"\b(True|False)\b", lambda word: word[0].lower(), text)
    return [json.loads(line) for line in text.splitlines()]


def _failed(message: str) -> bool:
    return bool(re.search(r"^Error:$", message, re.MULTILINE))


def _cell(*parts: str) -> str:
    code = "\n".join(part.strip("\n") for part in parts if part)
    return f"```python\n{code}\n```"


def _in_code(specs: list[TurnSpec], *, forgets: bool) -> Script:
    for spec in specs:
        told = yield _cell(spec.recall if forgets else "", spec.code)
        if _failed(told) and spec.retry:
            told = yield _cell(spec.find if forgets else "", spec.retry)
        printed = _printed(told)
        yield "Done." if spec.answer is None else _cell(f"finish({printed[-1] if printed else 0})")


def _in_calls(specs: list[TurnSpec]) -> Script:
    for spec in specs:
        steps = spec.calls()
        try:
            calls = next(steps)
            while True:
                told = yield Reply("", tool_calls=tuple(calls))
                failed = _failed(told)
                calls = steps.throw(CallFailed(told)) if failed else steps.send(_printed(told))
        except StopIteration as end:
            answer = end.value
        yield "Done." if answer is None else Reply("", tool_calls=(call("finish", value=answer),))


def _model(script: Script) -> Model:
    begun = False

    def reply(request: Request) -> str | Reply:
        nonlocal begun
        if request.purpose == "summary":
            raise ModelError("a reference solution writes no summary")
        told, begun = request.messages[-1].content if begun else None, True
        try:
            return script.send(told)  # type: ignore[arg-type]
        except StopIteration:
            return "I have nothing more to try."

    return ScriptedModel(reply)


def reference(specs: list[TurnSpec], interface: str) -> Model | None:
    """Every interface takes as few replies as it can, but sees its last result before it ends."""
    if interface == "choice":
        return None
    if interface == "tools":
        return _model(_in_calls(specs))
    return _model(_in_code(specs, forgets=interface == "stateless"))


def wrong(specs: list[TurnSpec], interface: str) -> Model | None:
    """The reference, with one plausible mistake."""

    def with_mistake(spec: TurnSpec) -> TurnSpec:
        if spec.mistake is None:
            return spec
        return replace(
            spec, code=spec.code.replace(*spec.mistake), retry=spec.retry.replace(*spec.mistake)
        )

    return None if interface == "tools" else reference([*map(with_mistake, specs)], interface)


def nothing(specs: list[TurnSpec], interface: str) -> Model:
    """It says that the work is done."""
    return ScriptedModel(lambda request: "Done.")


def assigned(specs: list[TurnSpec], interface: str) -> Model | None:
    """It is told the right state and the right answer, and writes them directly."""

    def direct(spec: TurnSpec) -> TurnSpec:
        changes = spec.changes.items()
        lines = [f"world.records[{name!r}].{field} = {v!r}" for (name, field), v in changes]
        lines += (
            [f"{spec.service_spec.name}.completed = {spec.jobs!r}"] if spec.service_spec else []
        )
        code = "\n".join([f"print({spec.answer or 0})", *lines])
        return replace(spec, code=code, recall="", retry="")

    return None if interface == "tools" else reference([*map(direct, specs)], interface)
