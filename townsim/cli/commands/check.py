"""`townsim check`: tries a model with a few small calls, and says which flags to use."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from townsim.cli import options as o
from townsim.cli import process
from townsim.cli.options import ModelOptions, grouped
from townsim.errors import UsageError
from townsim.util import count

if TYPE_CHECKING:
    from townsim.agents.model_check import Findings

app = typer.Typer()

_LABELS = {
    "answers": "Answers",
    "window": "Window",
    "reasons": "Reasons",
    "reports_usage": "Counts tokens",
    "schemas": "JSON schemas",
    "tools": "Tool calls",
    "writes_cells": "Writes a cell",
}


@app.command("check")
@grouped
def check_models(*, models: ModelOptions, as_json: o.Json = False) -> int:
    """Try a model with a few small calls, and say what it can do."""
    from townsim.agents.model_check import check
    from townsim.agents.models.named import chosen_file
    from townsim.cli.display.text import to_json
    from townsim.cli.driver import logging_to
    from townsim.cli.models import Models

    flags = models.flags()
    if not flags.models and (listed := chosen_file(flags.file)):
        raise UsageError(f"which model? Give --model NAME, one of: {', '.join(listed)}.")
    if not flags.models:
        raise UsageError("which model? Give --model NAME, and --base-url URL for your own server.")
    chosen, out, results = Models(flags), process.reserve_stdout(), []
    for model in chosen.all:
        warnings: list[str] = []
        with process.progress() as show, logging_to(warnings.append):
            show(f"Checking {model.name}")
            found = check(model)
        said = (text.removeprefix(f"{model.name}: ") for text in warnings)
        found.notes = list(dict.fromkeys([*found.notes, *said]))
        results.append((model, found))
    needed = {found.interface for _, found in results}
    interface = next(name for name in (None, "tools", "choice", "code") if name in needed)
    advice = interface and " ".join([*flags.words(), f"--interface {interface}"])
    if as_json:
        fields = {
            "models": [{"name": model.name, **asdict(found)} for model, found in results],
            "flags": advice,
            "model_calls": chosen.calls,
            "tokens": chosen.usage.tokens,
        }
        print(to_json(fields), file=out, flush=True)
    else:
        lines = [line for model, found in results for line in _lines(model.name, found)]
        lines.append(f"{count(chosen.calls, 'model call')} · {count(chosen.usage.tokens, 'token')}")
        lines += [f"Use: townsim run town {advice}"] if advice else []
        print(*lines, sep="\n", file=out, flush=True)
    if advice is None:
        name = next(model.name for model, found in results if found.interface is None)
        process.complain(f"{name} could not act through code, a schema or tools.")
    return 0 if advice else process.STOPPED


def _lines(name: str, found: "Findings") -> Iterator[str]:
    from townsim.cli.display.text import one_line

    yield one_line(name)
    for key, label in _LABELS.items():
        value, problem = getattr(found, key), found.problems.get(key)
        if key == "window" and found.answers:
            value = f"{value:,} tokens" if value else "not reported: give it with --context"
        elif isinstance(value, bool):
            value = "yes" if value else "no"
        elif value == "followed":
            value = "followed from the prompt, but not enforced"
        if value or problem:
            yield f"  {label:<14} {one_line(': '.join(filter(None, [value, problem])))}"
    for note in found.notes:
        yield f"  {'Note':<14} {one_line(note)}"
