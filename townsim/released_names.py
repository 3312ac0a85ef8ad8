"""The names under which released versions stored our classes and functions.

Pickles, state hashes and the keys of pipeline stages spell a class as `module:qualname`. When one
moves or is renamed, a row here keeps old data readable and keeps hashes the same.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Released module: (today's module, the names that stored data can hold).
# A name is written `Same`, `Old=New` or `Old=other.module:New`.
# A name that is not listed can still be read, if today's module has it.
_MOVED = {
    "agents.budget": ("agents.models.budget", "Budget"),
    "agents.model": ("agents.models.base", "Message Model Reply Request ToolCall Usage"),
    "agents.openai_model": ("agents.models.openai", "OpenAIModel"),
    "agents.scripted": ("agents.models.base", "ScriptedModel"),
    "kernel.alarm": ("kernel.executor", "OutOfTime"),
    "kernel.awaiting": ("kernel.cells.awaiting", "awaitable defer"),
    "kernel.colleagues": (
        "kernel.cells.subagents",
        "Answer Colleague=SubagentProxy _Errand=_SubagentMethod _RunAll _Spawn",
    ),
    "kernel.guard.gate": ("kernel.guard.runtime_checks", ""),
    "kernel.guard.views": (
        "kernel.guard.runtime_checks",
        "ModuleView StandIn _Sealed=_ImmutableClass",
    ),
    "kernel.helpers": ("kernel.cells.helpers", "Helpers=AgentHelpers History"),
    "kernel.limits": ("protocol.types", "Limits"),
    "kernel.protocol": ("protocol", ""),
    "kernel.protocol.outcomes": ("protocol.outcomes", "Plans"),
    "kernel.proxies": (
        "kernel.cells.proxies",
        "Bridged Request=BridgeCall Rows Tool _Proxy current_cell",
    ),
    "kernel.skills.exports": ("kernel.skills.registry", "Function Type Variable"),
    "kernel.skills.helpers": ("kernel.skills.activate", "SkillFailed SkillHelpers"),
    "kernel.skills.loader": ("kernel.skills.activate", "Loader Module"),
    "kernel.skills.shelf": ("kernel.skills.registry", "Activation"),
    "orchestrator.evaluation.batch": ("orchestrator.evaluation.runner", "evaluate"),
    "orchestrator.evaluation.episodes": ("orchestrator.evaluation.episode", "Episode FailedCell"),
    "orchestrator.evaluation.learning": ("orchestrator.evaluation.note_learning", "learn_notes"),
    "orchestrator.evaluation.tasks": ("orchestrator.evaluation.task", "Task UserTurn"),
    "orchestrator.interviews": ("orchestrator.simulation.interview", "interview"),
    "orchestrator.pipelines.store": ("orchestrator.pipelines.cache", "StageAttempt"),
    "orchestrator.questioning": ("orchestrator.simulation.questions", "InterviewAnswer"),
    "orchestrator.replay": ("orchestrator.simulation.replay", "Difference Replay"),
    "orchestrator.reports": ("orchestrator.simulation.events", "Summary TickReport"),
    "orchestrator.simulation": ("orchestrator.simulation.simulation", "Simulation"),
    "runs.lasting": ("runtime.runtime", "Runtime"),
    "runs.trials": ("runs.experiment", "ExperimentResults"),
    "runtime.intake": ("runtime.marshal.safe_unpickle", "Untrusted"),
    "state.adapters": ("state.containers.adapters", ""),
    "state.classes": ("state.entity", "EntityType _no_dict"),
    "state.containers": ("state.containers.types", "plain"),
    "state.dicts": ("state.containers.types", "TrackedDict _Items _Keys _Values _View"),
    "state.edits": ("state.containers.base", ""),
    "state.encoding": ("state.codec.encoding", "Untrackable"),
    "state.keeping": ("state.containers.values", "unboxed"),
    "state.lists": ("state.containers.types", "TrackedList"),
    "state.ordering": ("state.ordered_set", "OrderedSet SetAlgebra _combined"),
    "state.scene": ("state.world", "Scene"),
    "state.sets": ("state.containers.types", "TrackedSet"),
    "state.storage": ("state.records", "EntityBase Tracked"),
    "state.tracked": ("state.containers.base", "Container"),
    "worlds.automl.advisers": (
        "worlds.automl.agents",
        "Advisers=ModelAgents Hurried=DeadlineModel",
    ),
    "worlds.automl.critique": ("worlds.automl.tools", "Finding"),
    "worlds.automl.families": ("worlds.automl.search", "Family"),
    "worlds.automl.formulas": ("worlds.automl.portable.formulas", ""),
    "worlds.automl.predictor": (
        "worlds.automl.portable.predictor",
        "Blend BlendClassifier BlendRegressor Encoder Reader",
    ),
    "worlds.automl.readings": ("worlds.automl.portable.parsers", "Reading=ColumnParser"),
    "worlds.automl.rounds": ("worlds.automl.coordinator", "Rounds=SearchLoop"),
    "worlds.automl.scoring": ("worlds.automl.scoring", "Judge=Evaluator"),
    "worlds.automl.team": ("worlds.automl.agents", "Team=RuleAgents"),
    "worlds.automl.training": ("worlds.automl.tools", "Recipe Study Trial"),
    "worlds.suite.apis": ("worlds.suite.api", "Api Record Service"),
    "worlds.suite.asks": (
        "worlds.suite.turn_spec",
        "Ask=TurnSpec CallFailed Outside=ServiceSpec Redraw=AmbiguousDraw",
    ),
    "worlds.suite.building": ("worlds.suite.build", "tasks"),
}

_Name = tuple[str, str]


def _table() -> dict[_Name, _Name]:
    table = {}
    for released, (module, names) in _MOVED.items():
        for entry in names.split():
            old, _, new = entry.partition("=")
            elsewhere, _, name = (new or old).rpartition(":")
            today = sys.intern(f"townsim.{elsewhere or module}"), name
            table[sys.intern(f"townsim.{released}"), old] = today
    return table


_MODULES = {f"townsim.{old}": f"townsim.{new}" for old, (new, _) in _MOVED.items()}
_CURRENT = _table()
_RELEASED = {new: old for old, new in _CURRENT.items()}


def _translated(table: dict[_Name, _Name], module: str, qualname: str) -> _Name | None:
    name, dot, member = qualname.partition(".")
    found = table.get((module, name))
    return found and (found[0], found[1] + dot + member)


def current_name(module: str, qualname: str) -> _Name:
    """Where a stored name is defined today. Nothing is imported to find out."""
    return _translated(_CURRENT, module, qualname) or (_MODULES.get(module, module), qualname)


def released_name(module: str, qualname: str) -> _Name:
    """The spelling of today's name that goes into a hash."""
    return _translated(_RELEASED, module, qualname) or (module, qualname)


def forwarder(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a released module. A module that still exists sets this itself."""

    def find(name: str) -> Any:
        home, current = current_name(module, name)
        if name.startswith("__") or (home, current) == (module, name):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(home), current)

    return find


class ReleasedModules:
    """An import hook that serves each released module that is gone, as one that only forwards."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        is_package = any(other.startswith(f"{name}.") for other in _MODULES)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarder(module.__name__)
