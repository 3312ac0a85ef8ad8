"""`townsim run`: runs a world, or prints the first prompt that a character would get."""

import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from townsim.cli import options as o
from townsim.cli import process
from townsim.cli.options import (
    SMALL_RUN,
    Continuing,
    GrantFlags,
    Listening,
    ModelOptions,
    OtherModelOptions,
    RunBudgetOptions,
    RuntimeFlags,
    grouped,
)
from townsim.cli.process import program
from townsim.errors import UsageError

if TYPE_CHECKING:
    from townsim.agents.interfaces import Interface
    from townsim.cli.models import CostControl, ModelFlags, Models
    from townsim.cli.plan import Part, Plan, Ready
    from townsim.orchestrator.simulation.config import Schedule
    from townsim.orchestrator.simulation.simulation import Simulation
    from townsim.runtime.options import BackendName
    from townsim.state.world import World


TICKS = 48
app = typer.Typer()


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The flags that only a new run takes."""

    agents: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="How many characters. [default: the world's own]"),
    ] = None
    seed: Annotated[int, typer.Option(metavar="N", help="The seed of all randomness.")] = 0
    assignments: o.Assignments = None
    at: o.At = None
    direct: Annotated[
        str | None,
        typer.Option(metavar="GOAL", help="Have a director steer the world towards this goal."),
    ] = None
    direct_every: Annotated[
        int, typer.Option(metavar="N", min=1, help="The director looks every N ticks.")
    ] = 1
    schedule: o.Schedule = "lockstep"
    personas: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of characters, as CSV or TOML.")
    ] = None
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The personas file's, if it is guessed wrong."),
    ] = None
    interface: Annotated[
        o.Interface, typer.Option(help="How models act. auto: code, then choice if that fails.")
    ] = "auto"
    max_steps: Annotated[
        int, typer.Option(metavar="N", min=1, help="Most steps in one character's turn.")
    ] = 3
    max_rounds: Annotated[
        int, typer.Option(metavar="N", min=1, help="Most rounds in a tick, if the world has them.")
    ] = 20
    record: Annotated[
        Literal["full", "light"], typer.Option(help="light keeps no reads, for crowds.")
    ] = "full"
    context: o.Context = 8_000
    skills: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER", help="A skill, or a folder of skills. Repeatable."),
    ] = None
    notes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Show these notes beside the actions.")
    ] = None
    out: o.Out = None
    overwrite: o.Overwrite = False
    time_limit: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", callback=o.positive, help="How long a cell may run. [default: 30]"
        ),
    ] = None

    def flags(self, world: str, ticks: int, shared: Continuing) -> "RunFlags":
        """`shared` holds the flags that a run's resumes and forks take too."""
        from townsim.cli.plan import Part

        own = {name: value for name, value in vars(self).items() if name != "at"}
        own.update(assignments=self.assignments or [], skills=self.skills or [])
        return RunFlags(
            **own,
            world=world,
            ticks=ticks,
            interventions=o.interventions(self.at),
            models=shared.models.flags(),
            part=Part.of(shared.play),
            cost_control=shared.budget.cost_control(agreed=shared.yes),
            backend=shared.runtime.backend or "ray",
            address=shared.runtime.address,
            grants=shared.runtime.grants,
        )


@app.command(cls=o.TakesInterventions)
@grouped
def run(
    world: Annotated[
        str,
        typer.Argument(metavar="WORLD", help="town, feed, commons, naming, or FILE.py[:Class]."),
    ],
    *,
    ticks: Annotated[int, typer.Option(metavar="N", min=0, help="How many ticks to run.")] = TICKS,
    setup: Setup,
    models: ModelOptions,
    play: o.Play = None,
    show_prompt: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print a character's prompt; call nothing.")
    ] = None,
    budget: RunBudgetOptions,
    yes: o.Yes = False,
    backend: o.Backend = "ray",
    address: o.Address = None,
    grants: GrantFlags,
    pace: o.Pace = o.PACE,
    serve: o.Serve = False,
    listening: Listening,
    as_json: o.Json = False,
) -> int:
    """Run a world, with or without a model."""
    from townsim.cli.driver import drive

    listening.check_wanted(serve)
    shared = Continuing(
        play=play,
        models=OtherModelOptions(**vars(models)),
        budget=budget,
        yes=yes,
        runtime=RuntimeFlags(
            backend=None if backend == "ray" else backend, address=address, grants=grants
        ),
        pace=pace,
        as_json=as_json,
    )
    flags = setup.flags(world, ticks, shared)
    if show_prompt is not None:
        return print_prompt(flags, show_prompt, as_json=as_json)
    if not serve:
        return drive(flags.plan, pace=pace, as_json=as_json)
    from townsim.cli.server.server import Server

    with Server(listening, shared, None, playing=True) as server:
        return server.drive(flags.plan)


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    """The parsed flags of `townsim run`, from which its simulation is built."""

    world: str
    agents: int | None
    ticks: int
    seed: int
    assignments: list[str]
    interventions: list[tuple[int, str]]
    direct: str | None
    direct_every: int
    schedule: "Schedule"
    personas: Path | None
    encoding: str | None
    models: "ModelFlags"
    interface: "Interface"
    max_steps: int
    max_rounds: int
    context: int
    skills: list[Path]
    notes: Path | None
    part: "Part"
    out: Path | None
    overwrite: bool
    cost_control: "CostControl"
    backend: "BackendName"
    address: str | None
    grants: GrantFlags
    time_limit: float | None
    record: Literal["full", "light"] = "full"

    def plan(self) -> "Plan":
        from townsim.cli.models import Models
        from townsim.cli.plan import Plan
        from townsim.orchestrator.simulation.ticks.director import DIRECTOR
        from townsim.orchestrator.simulation.world_loader import find_world
        from townsim.state.world import Character

        for tick, _ in self.interventions:
            if not 1 <= tick <= self.ticks:
                raise UsageError(
                    f"--at {tick} is outside the run, which has ticks 1 to {self.ticks} (--ticks)."
                )
        world = find_world(self.world)
        models = Models(self.models, most_calls=self.cost_control.budget.calls)
        start = partial(self.starter(world, models), out=self.out, overwrite=self.overwrite)
        named = self.models.names()
        if self.direct is None and DIRECTOR in named:
            raise UsageError(f"--model {DIRECTOR}=NAME needs --direct GOAL.")
        if self.direct is not None and not named.keys() & {DIRECTOR, Character.__name__}:
            raise UsageError(f"--direct needs --model NAME, or --model {DIRECTOR}=NAME.")

        def begin(ready: "Ready", simulation: "Simulation") -> None:
            if self.direct is not None:
                simulation.direct(self.direct, every=self.direct_every)
            ready(simulation)

        return Plan(
            title=world.__name__,
            start=lambda ready: start(on_ready=partial(begin, ready)),
            ticks=self.ticks,
            models=models,
            cost_control=self.cost_control,
            runtime_flags=RuntimeFlags(address=self.address, grants=self.grants).words(),
            part=self.part,
            interventions=self.interventions,
            try_with_model=with_model(self.world),
        )

    def starter(self, world: "type[World]", models: "Models") -> "Callable[..., Simulation]":
        from townsim.cli.assignments import read_settings
        from townsim.orchestrator.simulation.simulation import Simulation
        from townsim.orchestrator.simulation.world_loader import read_personas
        from townsim.protocol.types import Limits

        settings, agents = read_settings(world, self.assignments), self.agents
        if self.personas is not None:
            settings["personas"] = read_personas(world, self.personas, self.encoding)
            agents = agents or len(settings["personas"])
        elif self.encoding is not None:
            raise UsageError("--encoding is for the file of --personas.")
        return partial(
            Simulation,
            world,
            agents=agents,
            model=models.assignment,
            budget=self.cost_control.budget,
            seed=self.seed,
            settings=settings,
            schedule=self.schedule,
            interface=self.interface,
            max_steps=self.max_steps,
            max_rounds=self.max_rounds,
            record=self.record,
            context=self.context,
            skills=self.skills,
            notes=self.notes,
            backend=self.backend,
            address=self.address,
            limits=None if self.time_limit is None else Limits(time=self.time_limit),
            **self.grants.options(),
        )


def print_prompt(flags: RunFlags, name: str, *, as_json: bool) -> int:
    import json
    from tempfile import TemporaryDirectory

    from townsim.cli.display.text import printable
    from townsim.cli.models import Models
    from townsim.orchestrator.simulation.world_loader import find_world

    out = process.reserve_stdout()
    if flags.backend == "ray" and flags.address is None:
        flags = replace(flags, backend="process")  # the same prompt, seconds sooner
    start = flags.starter(find_world(flags.world), Models())
    with TemporaryDirectory() as folder, start(out=Path(folder, "run.db")) as simulation:
        request = simulation.prompt(name)
    if any(tick == 1 for tick, _ in flags.interventions):
        process.complain("this is the prompt without --at 1. Use --set to change the start.")
    if as_json:
        messages = [asdict(message) for message in request.messages]
        text = json.dumps({"messages": messages, "schema": request.schema})
    else:
        parts: list[tuple[str, str]] = [(each.role, each.content) for each in request.messages]
        if request.schema is not None:
            parts.append(("schema", json.dumps(request.schema, indent=2, ensure_ascii=False)))
        text = printable("\n\n".join(f"--- {title} ---\n{body}" for title, body in parts))
    print(text, file=out, flush=True)
    return 0


def with_model(world: str) -> str:
    return f"{program()} run {shlex.quote(world)} {SMALL_RUN}"
