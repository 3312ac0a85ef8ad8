"""The flags of every command that drives a simulation."""

from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from townsim.errors import UsageError

PACE = 1.0
REPLY_TOKENS = 400
REASONING_REPLY_TOKENS = 8_192
SMALL_RUN = "--agents 3 --ticks 3 --model NAME --base-url URL"
"""Flags for a first try with any model."""
_MOST_SECONDS = 10**6
_JOINT = "\0"  # no argument can hold it


def positive(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds <= _MOST_SECONDS:
        raise typer.BadParameter(f"give more than 0 and at most {_MOST_SECONDS:,} seconds.")
    return seconds


def _not_negative(seconds: float) -> float:
    if not 0 <= seconds <= _MOST_SECONDS:
        raise typer.BadParameter(f"give from 0 to {_MOST_SECONDS:,} seconds.")
    return seconds


Interface = Literal["auto", "code", "stateless", "tools", "choice"]
At = Annotated[
    list[str] | None,
    typer.Option("--at", metavar="TICK CODE", help="Run code at the start of a tick. Repeatable."),
]
Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="[WHO=]NAME",
        help="The model for everyone, or for one character or kind. Repeatable. "
        "A character with no model is rule-based.",
    ),
]
BaseUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="An OpenAI-compatible server. [default: OPENAI_BASE_URL, else OpenAI]"
    ),
]
Temperature = Annotated[
    float | None,
    typer.Option(metavar="T", min=0, help="The sampling temperature. [default: the server's]"),
]
ReplyTokens = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help=f"Most tokens in one reply. [default: {REPLY_TOKENS}, or {REASONING_REPLY_TOKENS} "
        "for a model that reasons]",
    ),
]
Backend = Annotated[
    Literal["ray", "process", "inline"], typer.Option(help="Where the world lives.")
]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Use this Ray cluster, not a private one.")
]
Pace = Annotated[
    float,
    typer.Option(metavar="SECONDS", callback=_not_negative, help="Time per tick in the live view."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]


class TakesInterventions(TyperCommand):
    """Typer cannot repeat an option of two values, so `--at`'s are joined before it parses."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        rest = iter(args)
        for word in rest:
            flag, equals, tick = word.partition("=")
            if flag == "--at":
                tick = tick if equals else next(rest, "")
                joined += [flag, tick + _JOINT + next(rest, "")]
            else:
                joined += [word, *rest] if word == "--" else [word]
        interventions([word for word in joined if _JOINT in word])  # before typer blames another
        return super().parse_args(ctx, joined)


def interventions(values: list[str] | None) -> list[tuple[int, str]]:
    """The tick and the code of each `--at`."""
    found = []
    for value in values or []:
        tick, _, code = value.partition(_JOINT)
        is_tick = tick.isdecimal() and len(tick) < 20
        if not is_tick or not code.strip() or code.startswith("--"):
            raise UsageError(
                "--at takes a tick's number and then code in quotes, such as: "
                """--at 3 'world.weather = "storm"'"""
            )
        found.append((int(tick), code))
    return found
