"""`townsim mcp`: serves one character of a world, or a lasting runtime, to MCP clients."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from townsim.cli import options as o
from townsim.cli import process
from townsim.cli.commands.run import TICKS, Setup
from townsim.cli.options import ModelOptions, RunBudgetOptions, RuntimeFlags, grouped
from townsim.errors import UsageError

if TYPE_CHECKING:
    from townsim.cli.mcp.tools import Toolset
    from townsim.cli.mcp.transport import Transport
    from townsim.cli.plan import Plan, Ready
    from townsim.orchestrator.simulation.simulation import Simulation
    from townsim.runtime.runtime import Runtime

app = typer.Typer()


@dataclass(frozen=True)
class Listening:
    """The flags that say how clients connect."""

    http: Annotated[bool, typer.Option("--http", help="Serve over HTTP, not stdio.")] = False
    port: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=65535, help="Implies --http. [default: a free one]"),
    ] = None
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Implies --http. [default: 127.0.0.1]")
    ] = None
    as_json: Annotated[
        bool, typer.Option("--json", help="With --http, print the url and the token as JSON.")
    ] = False

    @property
    def is_http(self) -> bool:
        return self.http or self.port is not None or self.host is not None

    def flags(self) -> str:
        """The end of a later command that is to listen as this one does."""
        given = {"--host": self.host, "--port": self.port}
        where = "".join(f" {flag} {shlex.quote(str(x))}" for flag, x in given.items() if x)
        return where or " --http" * self.is_http

    def transport(self, toolset: "Toolset", on_close: Callable[[], None]) -> "Transport":
        from townsim.cli.mcp.transport import Http, Stdio

        if not self.is_http:
            return Stdio(toolset, on_close)
        host = self.host or "127.0.0.1"
        return Http(toolset, on_close, host, self.port or 0, as_json=self.as_json)


@dataclass(frozen=True, kw_only=True)
class Playing:
    """The flags for a simulation, new or recorded."""

    ticks: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, help=f"[default: {TICKS}, or to a run file's planned end]"
        ),
    ] = None
    new: Setup
    models: ModelOptions
    budget: RunBudgetOptions
    yes: o.Yes = False
    wait: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", callback=o.positive, help="How long a call waits for the others."
        ),
    ] = 45

    def continuing(self, name: str | None, runtime: RuntimeFlags) -> o.Continuing:
        return o.Continuing(
            play=None if name is None else [name],
            models=o.OtherModelOptions(**vars(self.models)),
            budget=self.budget,
            yes=self.yes,
            runtime=runtime,
        )


@app.command(cls=o.TakesInterventions)
@grouped
def mcp(
    world: Annotated[
        str,
        typer.Argument(
            metavar="WORLD",
            help="A built-in one, FILE.py[:Class], a run file to go on with, or a runtime's file.",
        ),
    ],
    *,
    name: Annotated[
        str | None,
        typer.Option(
            "--as", metavar="NAME", help="The character, or a runtime's session, to serve."
        ),
    ] = None,
    is_runtime: Annotated[
        bool, typer.Option("--runtime", help="WORLD is a runtime's file. Make it if there is none.")
    ] = False,
    attach: Annotated[
        bool, typer.Option("--attach", help="WORLD is the name of another process's runtime.")
    ] = False,
    listening: Listening,
    playing: Playing,
    runtime: RuntimeFlags,
) -> int:
    """Serve a character, or a lasting runtime, to MCP clients."""
    from townsim.runs.run import Run

    if find_spec("mcp") is None:
        raise UsageError("serving over MCP needs the extra: pip install 'townsim[mcp]'")
    if listening.as_json and not listening.is_http:
        raise UsageError("--json needs --http. On stdio, the output is the protocol.")
    settings = Run(world).settings if not (attach or is_runtime) and _is_file(world) else None
    if attach or is_runtime or (settings and settings.get("kind") != "simulation"):
        o.refuse_given(playing, "is for a simulation, and this is a runtime")
        return _serve_runtime(lambda: _runtime(world, runtime, attach=attach), name, listening)

    def plan() -> "Plan":
        if settings is None:
            return _world_plan(world, name, playing, runtime)
        o.refuse_given(playing.new, f"sets up a new run, and {world} has begun")
        return _file_plan(Path(world), name, playing, runtime)

    return _serve_character(plan, playing.wait, listening)


def _is_file(world: str) -> bool:
    """Whether WORLD names a run file, as opposed to a world's code."""
    if o.names_a_world(world):
        return False
    if world.endswith(".db") and not Path(world).expanduser().exists():
        raise UsageError(f"there is no file {world}. With --runtime, a new runtime is kept in it.")
    return Path(world).expanduser().is_file()


def _world_plan(world: str, name: str | None, playing: Playing, runtime: RuntimeFlags) -> "Plan":
    new = playing.new
    if new.out is not None and new.out.expanduser().exists() and not new.overwrite:
        # A client starts its server again with the same command.
        _check_same_run(world, new, new.out)
        return _file_plan(new.out, name, replace(playing, ticks=None), runtime, playing.ticks)
    ticks = TICKS if playing.ticks is None else playing.ticks
    return new.flags(world, ticks, playing.continuing(name, runtime)).plan()


def _check_same_run(world: str, new: Setup, file: Path) -> None:
    from townsim.cli.assignments import read_settings
    from townsim.cli.reopening import settings_of
    from townsim.orchestrator.simulation.config import checked_settings, plain_settings
    from townsim.orchestrator.simulation.world_loader import find_world
    from townsim.state.objects.table import class_name

    settings, cls = settings_of(file), find_world(world)
    recorded = settings | {"world": class_name(settings["world"])}
    asked = {"world": cls.__name__, "agents": new.agents or settings["agents"]}
    for key in ("seed", "schedule", "interface", "max_steps", "max_rounds", "context"):
        asked[key] = getattr(new, key)
    for key, value in plain_settings(
        checked_settings(cls, read_settings(cls, new.assignments or []))
    ).items():
        asked[f"the field {key}"], recorded[f"the field {key}"] = value, settings["fields"].get(key)
    for key, value in asked.items():
        if recorded.get(key, value) != value:
            raise UsageError(
                f"{file} holds another run, in which {key} is {recorded[key]!r:.60} and not "
                f"{value!r:.60}. Give another --out, or --overwrite."
            )
    process.complain(f"{file} exists, so its run goes on as it was set up.")


def _file_plan(
    file: Path, name: str | None, playing: Playing, runtime: RuntimeFlags, until: int | None = None
) -> "Plan":
    """The plan of `townsim resume`. `until` is the tick to end at, in place of so many more."""
    from townsim.cli.reopening import resuming_plan
    from townsim.runs.run import Run

    ticks = playing.ticks if until is None else max(0, until - Run(file).ticks()[-1]["tick"])
    flags = replace(playing.continuing(name, runtime), ticks=ticks)
    return resuming_plan(file, flags)


def _serve_character(make_plan: Callable[[], "Plan"], wait: float, listening: Listening) -> int:
    from townsim.cli.driver import drive
    from townsim.cli.mcp.character import CharacterTools, ClientDisplay
    from townsim.cli.mcp.turns import CLIENT_LEFT, TurnExchange
    from townsim.orchestrator.simulation.simulation import controls_of

    def prepare() -> "Plan":
        plan = make_plan()

        def start(ready: "Ready") -> "Simulation":
            def watch(simulation: "Simulation") -> None:
                if plan.part.name is None:
                    names = [player.session for player in controls_of(simulation).players()[:5]]
                    raise UsageError(f"say whom to play, with --as NAME. Try: {', '.join(names)}.")
                display.watch(simulation)
                ready(simulation)

            return plan.start(watch)

        return replace(plan, start=start)

    exchange = TurnExchange()
    with listening.transport(CharacterTools(exchange, wait), exchange.close) as transport:
        display = ClientDisplay(exchange, transport.announce, listening.flags())
        try:
            status = drive(prepare, pace=0, as_json=False, display=display)
        finally:
            exchange.end("The server has stopped. Its log says why.")
        outcome = display.outcome
        if outcome is None or outcome.summary is None or outcome.reason == "interrupted.":
            return status
        transport.wait()  # the client has yet to learn how the run ended
    return 0 if outcome.reason == CLIENT_LEFT else status


def _runtime(where: str, flags: RuntimeFlags, *, attach: bool) -> "Runtime":
    from townsim.runtime.runtime import Runtime

    if attach:
        o.refuse_given(replace(flags, address=None), "is for the process that owns the runtime")
        return Runtime.attach(where, flags.address)
    return Runtime(path=where, **flags.options({"backend": "process"}))


def _serve_runtime(opened: Callable[[], "Runtime"], name: str | None, listening: Listening) -> int:
    from townsim.cli.driver import logging_to
    from townsim.cli.mcp.runtime import RuntimeTools

    toolset = RuntimeTools(name, is_shared=listening.is_http)
    with (
        logging_to(lambda message: process.complain(f"warning: {message}")),
        listening.transport(toolset, lambda: None) as transport,
        opened() as runtime,
    ):
        toolset.open(runtime)
        transport.announce()
        transport.wait()
    return 0
