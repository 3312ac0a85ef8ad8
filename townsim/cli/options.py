"""The flags that several commands share, singly and in groups.

A group is a dataclass whose fields are flags. `grouped` lets a command take one as a parameter.
"""

import functools
import inspect
import math
import shlex
from collections.abc import Callable, Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from townsim.agents.models import REASONING_REPLY_TOKENS as REASONING_REPLY_TOKENS
from townsim.agents.models import REPLY_TOKENS
from townsim.errors import UsageError

if TYPE_CHECKING:
    from townsim.cli.models import CostControl, ModelFlags


PACE = 1.0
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


def _amount(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise typer.BadParameter("give a number from 0 up.")
    return value


def _money(about: str) -> Any:
    return typer.Option(metavar="AMOUNT", callback=_amount, help=about)


Interface = Literal["auto", "code", "stateless", "tools", "choice"]
Schedule = Annotated[
    Literal["lockstep", "sequential", "free"],
    typer.Option(help="All act at once, one after another, or each at its own pace."),
]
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
ModelsFile = Annotated[
    Path | None,
    typer.Option(
        "--models",
        metavar="FILE.toml",
        readable=False,
        help="A file of named models, for --model to choose from. [default: TOWNSIM_MODELS]",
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
Context = Annotated[int, typer.Option(metavar="TOKENS", help="The models' context window.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Set a field before setup. Repeatable."),
]
BackendName = Literal["ray", "process", "inline"]
Backend = Annotated[BackendName, typer.Option(help="Where the world lives.")]
SameBackend = Annotated[
    BackendName | None,
    typer.Option(help="Where the world lives. [default: ray if the run began there, else process]"),
]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Use this Ray cluster, not a private one.")
]
Pace = Annotated[
    float,
    typer.Option(metavar="SECONDS", callback=_not_negative, help="Time per tick in the live view."),
]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="A workbook's sheet.")]
TableEncoding = Annotated[
    str | None, typer.Option(metavar="NAME", help="A CSV file's, if it is guessed wrong.")
]
DecimalMark = Annotated[
    Literal["point", "comma"] | None, typer.Option(help="The decimal mark, if it is unclear.")
]
DateOrder = Annotated[
    Literal["day-first", "month-first"] | None, typer.Option(help="How to read 01/02/2024.")
]
Serve = Annotated[
    bool, typer.Option("--serve", help="Show the run live in a browser, until Ctrl-C.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]

Play = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Play this character yourself.")
]
Packages = Annotated[
    list[str] | None,
    typer.Option("--package", metavar="NAME", help="Let cells import this package. Repeatable."),
]
Workspace = Annotated[
    Path | None, typer.Option(metavar="FOLDER", help="Let cells read and write files here.")
]
Read = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="Let cells read this file or folder. Repeatable."),
]
Write = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="Let cells read and change this file or folder. Repeatable."),
]
Network = Annotated[bool, typer.Option("--network", help="Let cells use the network.")]
Processes = Annotated[bool, typer.Option("--processes", help="Let cells start programs.")]
Analysis = Annotated[
    bool,
    typer.Option(
        "--analysis", help="Let cells import installed packages, and os, pickle and such."
    ),
]
NoPlay = Annotated[
    bool, typer.Option("--no-play", help="Give a played character back to its model or routine.")
]

RunOrExperiment = Annotated[
    Path, typer.Argument(metavar="SOURCE", help="A run file, or an experiment's folder.")
]
RunFile = Annotated[Path, typer.Argument(metavar="FILE", help="A run file.", readable=False)]
Out = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The run file to write. [default: a new one in runs/]"),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")]
MoreTicks = Annotated[
    int | None,
    typer.Option(metavar="N", min=0, help="How many more to run. [default: to the planned end]"),
]
NewCode = Annotated[
    Path | None, typer.Option(metavar="FILE.py", help="Use this file in place of the stored code.")
]
OtherModels = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="[WHO=]NAME",
        help="Another model for everyone, or for one character or kind. Repeatable.",
    ),
]
OtherUrl = Annotated[
    str | None, typer.Option(metavar="URL", help="Another server. [default: as recorded]")
]
OtherTemperature = Annotated[
    float | None,
    typer.Option(metavar="T", min=0, help="The sampling temperature. [default: as recorded]"),
]
OtherReplyTokens = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Most tokens in one reply. [default: as recorded]"),
]

MaxCalls = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="Stop after this many model calls.")
]
MaxTokens = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="Most tokens of all calls together.")
]
MaxCost = Annotated[float | None, _money("Most cost of all calls together, in US dollars.")]
InputPrice = Annotated[
    float | None, _money("The price of a million prompt tokens. [default: as listed]")
]
OutputPrice = Annotated[
    float | None, _money("The price of a million reply tokens. [default: as listed]")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before a large run.")]


class TakesInterventions(TyperCommand):
    """A command with `--at TICK CODE`, whose values are joined as typer cannot repeat a pair."""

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


def grouped(command: Callable[..., int]) -> Callable[..., int]:
    """Decorates a command so that typer sees a flag for each field of its dataclass parameters."""

    @functools.wraps(command)
    def from_flags(**values: Any) -> int:
        return int(_called(command, values))

    flags = list(_flags_of(command))
    from_flags.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    from_flags.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return from_flags


def _is_group(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)


def _flags_of(target: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(target).parameters.values():
        if _is_group(parameter):
            yield from _flags_of(parameter.annotation)
        else:
            yield parameter.replace(kind=parameter.KEYWORD_ONLY)


def _called(target: Callable[..., Any], values: dict[str, Any]) -> Any:
    parameters = inspect.signature(target).parameters.items()
    return target(
        **{n: _called(p.annotation, values) if _is_group(p) else values[n] for n, p in parameters}
    )


@dataclass(frozen=True)
class ModelOptions:
    """The flags that choose the models and their server."""

    model: Models = None
    models_file: ModelsFile = None
    base_url: BaseUrl = None
    temperature: Temperature = None
    reply_tokens: ReplyTokens = None

    def flags(self) -> "ModelFlags":
        from townsim.cli.models import ModelFlags

        return ModelFlags(
            self.model or [], self.base_url, self.temperature, self.reply_tokens, self.models_file
        )


@dataclass(frozen=True)
class OtherModelOptions(ModelOptions):
    """The model flags for a recorded run, which default to what its file holds."""

    model: OtherModels = None
    base_url: OtherUrl = None
    temperature: OtherTemperature = None
    reply_tokens: OtherReplyTokens = None


@dataclass(frozen=True)
class BudgetOptions:
    """The flags that limit what model calls may spend."""

    max_calls: MaxCalls = None
    max_tokens: MaxTokens = None
    max_cost: MaxCost = None
    input_price: InputPrice = None
    output_price: OutputPrice = None

    def cost_control(self, *, agreed: bool) -> "CostControl":
        from townsim.cli.models import CostControl

        limits = (self.max_calls, self.max_tokens, self.max_cost)
        return CostControl.of(*limits, self.input_price, self.output_price, agreed=agreed)


@dataclass(frozen=True)
class RunBudgetOptions(BudgetOptions):
    """The budget's flags for a run, which can keep its budget across resumes."""

    whole_run: Annotated[
        bool,
        typer.Option("--whole-run", help="Keep these limits in the run, for all its resumes."),
    ] = False

    def cost_control(self, *, agreed: bool) -> "CostControl":
        control = super().cost_control(agreed=agreed)
        return replace(control, budget=replace(control.budget, whole_run=self.whole_run))


@dataclass(frozen=True)
class GrantFlags:
    """The flags that widen what cells may reach."""

    packages: Packages = None
    workspace: Workspace = None
    read: Read = None
    write: Write = None
    network: Network = False
    processes: Processes = False
    analysis: Analysis = False

    def options(self) -> dict[str, Any]:
        """The grants as keyword arguments for `Simulation`."""
        from townsim.kernel.guard.policy import Guard

        make = Guard.for_analysis if self.analysis else Guard
        guard = make(
            read=self.read or (),
            write=self.write or (),
            network=self.network,
            processes=self.processes,
        )
        return {"packages": self.packages or (), "workspace": self.workspace, "guard": guard}

    def words(self) -> list[str]:
        """The flags that a later command must repeat. A run keeps its packages and rules."""
        given = [("--workspace", self.workspace)]
        given += [("--read", path) for path in self.read or ()]
        given += [("--write", path) for path in self.write or ()]
        words = [f"{flag} {shlex.quote(str(path))}" for flag, path in given if path is not None]
        return words + ["--network"] * self.network + ["--processes"] * self.processes


def with_flags_named(message: str) -> str:
    """Adds the flags' names to the warning about grants that a reopened run lacks."""
    if "which a run file cannot grant itself" in message:
        return f"{message} The flags are --workspace, --read, --write, --network and --processes."
    return message


@dataclass(frozen=True, kw_only=True)
class RuntimeFlags:
    """The flags that say where a run file's code runs, and what it may reach."""

    backend: SameBackend = None
    address: Address = None
    grants: GrantFlags

    def options(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Keyword arguments to reopen a run. A file cannot choose the unconfined inline backend."""
        usual = "ray" if self.address or settings["backend"] == "ray" else "process"
        return {"backend": self.backend or usual, "address": self.address, **self.grants.options()}

    def words(self) -> list[str]:
        """The flags that a later command needs, to run where this one does."""
        given = {"--backend": self.backend, "--address": self.address}
        words = [f"{flag} {shlex.quote(value)}" for flag, value in given.items() if value]
        return words + self.grants.words()


@dataclass(frozen=True)
class Listening:
    """The flags that say where the live page is served."""

    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address at which the page is served.")
    ] = "127.0.0.1"
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="Its port. 0 takes a free one.")
    ] = 0

    def check_wanted(self, serve: bool) -> None:
        if not serve and self != Listening():
            raise UsageError("--host and --port are for --serve.")


@dataclass(frozen=True, kw_only=True)
class Continuing:
    """The flags that `resume` and `fork` share."""

    ticks: MoreTicks = None
    world: NewCode = None
    play: Play = None
    no_play: NoPlay = False
    models: OtherModelOptions
    budget: RunBudgetOptions
    yes: Yes = False
    runtime: RuntimeFlags
    pace: Pace = PACE
    as_json: Json = False


def refuse_given(group: Any, why: str) -> None:
    """Raise if any flag of the group was given, rather than ignore it."""
    for field in fields(group):
        value = getattr(group, field.name)
        if field.default is MISSING:
            refuse_given(value, why)
        elif value != field.default and value != []:
            flag = {"assignments": "set", "models_file": "models"}.get(field.name, field.name)
            raise UsageError(f"--{flag.replace('_', '-')} {why}.")


def names_a_world(source: str) -> bool:
    """Whether an argument names a world's code, as opposed to a run file."""
    from townsim.orchestrator.simulation.world_loader import BUILT_IN

    return source in BUILT_IN or source.endswith(".py") or ".py:" in source
