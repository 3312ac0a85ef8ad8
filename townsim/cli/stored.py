"""`townsim resume` and `townsim fork`: from their flags and a run file to a simulation."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from townsim.cli.grants import GrantFlags
from townsim.cli.models import ModelFlags, Models
from townsim.cli.plan import Part, Plan, Ready
from townsim.cli.spending import Spending
from townsim.cli.text import short_path
from townsim.errors import UsageError
from townsim.orchestrator.revision import edited_sources, stored_sources
from townsim.orchestrator.simulation import Simulation
from townsim.runs import database
from townsim.runs.entries import read_definitions
from townsim.runs.history import class_name
from townsim.runtime.runtime import BackendName

_log = logging.getLogger("townsim.cli")


def settings_of(file: Path) -> dict[str, Any]:
    with database.reading(file.expanduser()) as db:
        settings = database.settings_of(db)
    if settings.get("kind") != "simulation":
        raise UsageError(f"{file} holds a runtime, not a simulation. Runtime(path=...) opens it.")
    return settings


def backend_for(
    settings: dict[str, Any], given: BackendName | None, address: str | None
) -> BackendName:
    """As the run began, except that a file cannot have itself run inline, and so unconfined."""
    return given or ("ray" if address or settings["backend"] == "ray" else "process")


def place_flags(backend: str | None, address: str | None) -> list[str]:
    given = {"--backend": backend, "--address": address}
    return [f"{flag} {shlex.quote(value)}" for flag, value in given.items() if value]


def world_file(file: Path) -> tuple[Path | None, bool]:
    """Where the user's world was loaded from, and whether any of its files has been edited."""
    with database.reading(file.expanduser()) as db:
        module = database.settings_of(db)["world"].partition(":")[0]
        sources = stored_sources(read_definitions(lambda sql: db.execute(sql).fetchall()))
    if module not in sources or module.startswith("townsim."):
        return None, False
    return Path(sources[module].path), bool(edited_sources(sources))


@dataclass(frozen=True, kw_only=True)
class StoredFlags:
    file: Path
    ticks: int | None
    world: Path | None
    part: Part
    models: ModelFlags
    spending: Spending
    backend: BackendName | None
    address: str | None
    grants: GrantFlags

    def resume(self) -> Plan:
        settings, models, options = self._read()

        def start(ready: Ready) -> Simulation:
            return Simulation.resume(self.file, on_ready=ready, **options)

        return replace(self._plan(settings, models, start), resumes=True)

    def fork(self, tick: int, do: list[str], out: Path | None, overwrite: bool) -> Plan:
        settings, models, options = self._read()

        def start(ready: Ready) -> Simulation:
            return Simulation.fork(
                self.file, tick, do=do, out=out, overwrite=overwrite, on_ready=ready, **options
            )

        return self._plan(settings, models, start)

    def _read(self) -> tuple[dict[str, Any], Models, dict[str, Any]]:
        settings = settings_of(self.file)
        if self.ticks is None and not settings["planned_ticks"]:
            raise UsageError(f"{self.file} has no planned end. Give --ticks N.")
        path, edited = world_file(self.file)
        if path is not None and edited and self.world is None:
            _log.warning(
                "the world's code has been edited, and the run goes on with the stored code. "
                "--world %s takes the new code.",
                shlex.quote(short_path(path)),
            )
        models = Models(self.models, settings, self.spending.budget.calls)
        options = {
            "model": models.cast,
            "budget": self.spending.budget,
            "world": self.world,
            "backend": backend_for(settings, self.backend, self.address),
            "address": self.address,
            **self.grants.options(),
        }
        return settings, models, options

    def _plan(
        self, settings: dict[str, Any], models: Models, start: Callable[[Ready], Simulation]
    ) -> Plan:
        return Plan(
            title=class_name(settings["world"]),
            start=start,
            ticks=self.ticks,
            models=models,
            spending=self.spending,
            part=self.part.continuing(settings),
            place=place_flags(self.backend, self.address) + self.grants.words(),
        )
