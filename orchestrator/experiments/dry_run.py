"""Tries each condition's hooks for a few ticks, with no model, and raises what they raise."""

import tempfile
from pathlib import Path

from townsim.errors import TownsimError, WorldError
from townsim.orchestrator.experiments.conditions import ConditionSpec, Design
from townsim.orchestrator.simulation.events import TickReport
from townsim.orchestrator.simulation.simulation import Simulation, controls_of, new_simulation
from townsim.orchestrator.simulation.ticks.lost_turns import NobodyActed

_TICKS = 12
_PROMPTS = 20
"""Characters whose prompts are built, besides one of each class."""


def check_hooks(design: Design) -> None:
    for variant in design.variants:
        try:
            _try_out(variant, design.prefix, design.manifest.seeds[0])
        except TownsimError as error:
            raise type(error)(f"condition {variant.condition.name}: {error}") from None


def _try_out(variant: ConditionSpec, prefix: ConditionSpec | None, seed: int) -> None:
    spec, by_rules = variant.spec, set()
    options = {"seed": seed, "backend": "process", **spec.options}
    options["settings"] = (prefix.spec.settings if prefix else {}) | spec.settings

    def raise_problems(report: TickReport) -> None:
        for name, message in report.problems:
            if spec.is_rule_based or name in by_rules:
                raise WorldError(f"in tick {report.tick}, {message}")

    with tempfile.TemporaryDirectory() as folder:
        if not spec.is_rule_based:
            out = Path(folder, "prompts.db")
            with new_simulation(
                spec.world, spec.stored_code, None, model=spec.model, out=out, **options
            ) as sim:
                by_rules = _build_prompts(sim)
        out = Path(folder, "rules.db")
        with new_simulation(spec.world, spec.stored_code, None, out=out, **options) as sim:
            for tick, code in [*(prefix.spec.at if prefix else ()), *spec.at]:
                sim.at(tick, code)
            try:
                sim.run(min(spec.ticks, _TICKS), on_tick=raise_problems)
            except TownsimError as error:
                # The trials will use neither these characters' routines nor a step() with no model.
                is_unused = isinstance(error, NobodyActed) or "llm_query needs" in str(error)
                if spec.is_rule_based or not is_unused:
                    raise


def _build_prompts(sim: Simulation) -> set[str]:
    """Build some of the first prompts. Returns the characters that no model plays."""
    controls = controls_of(sim)
    players = controls.players()
    played = [player for player in players if controls.model_of(player) is not None]
    for player in [*played[:_PROMPTS], *{each.kinds[0]: each for each in played}.values()]:
        sim.prompt(player.session)
    return {each.session for each in players} - {each.session for each in played}
