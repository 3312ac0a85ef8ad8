"""Reads how a recorded simulation was set up, and plans how to carry it on."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from townsim.cli.display.text import short_path
from townsim.cli.models import Models
from townsim.cli.options import Continuing
from townsim.cli.plan import Part, Plan
from townsim.errors import UsageError
from townsim.orchestrator.simulation.simulation import Simulation
from townsim.orchestrator.simulation.spending import kept_budget
from townsim.orchestrator.simulation.world_loader import edited_sources, stored_sources
from townsim.state.objects.table import class_name
from townsim.storage import database
from townsim.storage.journal import read_definitions

_log = logging.getLogger("townsim.cli")


def settings_of(file: Path) -> dict[str, Any]:
    with database.reading(file.expanduser()) as db:
        settings = database.settings_of(db)
    if settings.get("kind") != "simulation":
        raise UsageError(f"{file} holds a runtime, not a simulation. Runtime(path=...) opens it.")
    return settings


def world_file(file: Path) -> tuple[Path | None, bool]:
    """Where the user's world was loaded from, and whether any of its files has been edited."""
    with database.reading(file.expanduser()) as db:
        module = database.settings_of(db)["world"].partition(":")[0]
        sources = stored_sources(read_definitions(database.query_of(db)))
    if module not in sources or module.startswith("townsim."):
        return None, False
    return Path(sources[module].path), bool(edited_sources(sources))


def continuing_plan(file: Path, flags: Continuing, reopen: Callable[..., Simulation]) -> Plan:
    """The plan of `resume` or `fork`. `reopen` is the `Simulation` method that opens the file."""
    part, cost_control = (
        Part.of(flags.play, flags.no_play),
        flags.budget.cost_control(agreed=flags.yes),
    )
    settings = settings_of(file)
    if flags.ticks is None and not settings["planned_ticks"]:
        raise UsageError(f"{file} has no planned end. Give --ticks N.")
    path, edited = world_file(file)
    if path is not None and edited and flags.world is None:
        _log.warning(
            "the world's code has been edited, and the run goes on with the stored code. "
            "--world %s takes the new code.",
            shlex.quote(short_path(path)),
        )
    models = Models(flags.models.flags(), settings, cost_control.budget.calls)
    options = {"model": models.assignment, "budget": cost_control.budget, "world": flags.world}
    options |= flags.runtime.options(settings)
    return Plan(
        title=class_name(settings["world"]),
        start=lambda ready: reopen(file, on_ready=ready, **options),
        ticks=flags.ticks,
        models=models,
        cost_control=cost_control,
        part=part.continuing(settings),
        runtime_flags=flags.runtime.words(),
    )


def resuming_plan(file: Path, flags: Continuing, name: str | None = None) -> Plan:
    plan = continuing_plan(file, flags, partial(Simulation.resume, name=name))
    cost_control = plan.cost_control.under(kept_budget(settings_of(file), file))
    return replace(plan, cost_control=cost_control, resumes=True)
