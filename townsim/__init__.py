"""LLM agents that share one live Python runtime, with a database's guarantees."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from townsim.released_names import ReleasedModules

if TYPE_CHECKING:
    __version__: str

    from townsim.agents.agent import Agent as Agent
    from townsim.agents.approval import ApprovalRequest as ApprovalRequest
    from townsim.agents.events import Answer as Answer
    from townsim.agents.events import CellRan as CellRan
    from townsim.agents.events import CellStarted as CellStarted
    from townsim.agents.events import Event as Event
    from townsim.agents.events import OutputArrived as OutputArrived
    from townsim.agents.events import ReasoningArrived as ReasoningArrived
    from townsim.agents.events import Replied as Replied
    from townsim.agents.events import Stopped as Stopped
    from townsim.agents.events import TextArrived as TextArrived
    from townsim.agents.events import ToolCalled as ToolCalled
    from townsim.agents.events import ToolReturned as ToolReturned
    from townsim.agents.mcp.server import MCPServer as MCPServer
    from townsim.agents.memory import Memory as Memory
    from townsim.agents.models.base import Message as Message
    from townsim.agents.models.base import Model as Model
    from townsim.agents.models.base import Reply as Reply
    from townsim.agents.models.base import Request as Request
    from townsim.agents.models.base import ScriptedModel as ScriptedModel
    from townsim.agents.models.base import ToolCall as ToolCall
    from townsim.agents.models.base import Usage as Usage
    from townsim.agents.models.budget import Budget as Budget
    from townsim.agents.models.named import load_models as load_models
    from townsim.agents.models.openai import OpenAIModel as OpenAIModel
    from townsim.agents.models.provider import ProviderModel as ProviderModel
    from townsim.agents.notes import Notes as Notes
    from townsim.errors import BudgetSpent as BudgetSpent
    from townsim.errors import CellFailed as CellFailed
    from townsim.errors import CheckFailed as CheckFailed
    from townsim.errors import ContextOverflow as ContextOverflow
    from townsim.errors import LawBroken as LawBroken
    from townsim.errors import ModelError as ModelError
    from townsim.errors import ModelUnavailable as ModelUnavailable
    from townsim.errors import Refused as Refused
    from townsim.errors import RuntimeLost as RuntimeLost
    from townsim.errors import StageFailed as StageFailed
    from townsim.errors import StorageError as StorageError
    from townsim.errors import ToolError as ToolError
    from townsim.errors import TownsimError as TownsimError
    from townsim.errors import UsageError as UsageError
    from townsim.errors import WorldError as WorldError
    from townsim.errors import WrongType as WrongType
    from townsim.kernel.guard.policy import Guard as Guard
    from townsim.kernel.guard.rules import AttributeRule as AttributeRule
    from townsim.kernel.guard.rules import FunctionRule as FunctionRule
    from townsim.kernel.guard.rules import ImportRule as ImportRule
    from townsim.kernel.guard.rules import RegexRule as RegexRule
    from townsim.kernel.guard.rules import Rule as Rule
    from townsim.kernel.simulation.game_master import llm_available as llm_available
    from townsim.kernel.simulation.game_master import llm_query as llm_query
    from townsim.kernel.simulation.game_master import llm_query_batched as llm_query_batched
    from townsim.kernel.simulation.remembering import remember as remember
    from townsim.kernel.skills.registry import Function as Function
    from townsim.kernel.skills.registry import Type as Type
    from townsim.kernel.skills.registry import Variable as Variable
    from townsim.orchestrator.evaluation import Checkpoint as Checkpoint
    from townsim.orchestrator.evaluation import Environment as Environment
    from townsim.orchestrator.evaluation import Episode as Episode
    from townsim.orchestrator.evaluation import Evaluation as Evaluation
    from townsim.orchestrator.evaluation import Step as Step
    from townsim.orchestrator.evaluation import Task as Task
    from townsim.orchestrator.evaluation import UserTurn as UserTurn
    from townsim.orchestrator.evaluation import evaluate as evaluate
    from townsim.orchestrator.evaluation import learn_notes as learn_notes
    from townsim.orchestrator.experiments import Experiment as Experiment
    from townsim.orchestrator.experiments.survey import survey as survey
    from townsim.orchestrator.handoff import handoff as handoff
    from townsim.orchestrator.pipelines.cache import StageAttempt as StageAttempt
    from townsim.orchestrator.pipelines.pipeline import Pipeline as Pipeline
    from townsim.orchestrator.pipelines.pipeline import PipelineOutputs as PipelineOutputs
    from townsim.orchestrator.pipelines.stage import Stage as Stage
    from townsim.orchestrator.simulation.events import Summary as Summary
    from townsim.orchestrator.simulation.events import TickReport as TickReport
    from townsim.orchestrator.simulation.interview import InterviewAnswer as InterviewAnswer
    from townsim.orchestrator.simulation.interview import interview as interview
    from townsim.orchestrator.simulation.replay import Difference as Difference
    from townsim.orchestrator.simulation.replay import Replay as Replay
    from townsim.orchestrator.simulation.simulation import Simulation as Simulation
    from townsim.protocol.images import Image as Image
    from townsim.protocol.types import Limits as Limits
    from townsim.runs.answers import SurveyAnswer as SurveyAnswer
    from townsim.runs.compare import Comparison as Comparison
    from townsim.runs.compare import compare as compare
    from townsim.runs.experiment import ExperimentResults as ExperimentResults
    from townsim.runs.influence import Influence as Influence
    from townsim.runs.run import Run as Run
    from townsim.runs.why import Write as Write
    from townsim.runtime.event_loop import call_async as call_async
    from townsim.runtime.ref import Ref as Ref
    from townsim.runtime.results import CellResult as CellResult
    from townsim.runtime.results import Change as Change
    from townsim.runtime.results import Read as Read
    from townsim.runtime.runtime import Runtime as Runtime
    from townsim.runtime.session import Session as Session
    from townsim.runtime.tracing import instrument as instrument
    from townsim.state.actions import action as action
    from townsim.state.actions import caller as caller
    from townsim.state.actions import law as law
    from townsim.state.actions import view as view
    from townsim.state.columns import Columns as Columns
    from townsim.state.entity import Entity as Entity
    from townsim.state.fields import private as private
    from townsim.state.grid import Grid as Grid
    from townsim.state.prompt import Prompt as Prompt
    from townsim.state.world import Character as Character
    from townsim.state.world import Scene as Scene
    from townsim.state.world import World as World
    from townsim.state.world import is_retired as is_retired
    from townsim.state.world import retire as retire

# Loaded on first use, so that a kernel starts without the agents, and `--help` without either.
_EXPORTS = {
    "agents.agent": ["Agent"],
    "agents.approval": ["ApprovalRequest"],
    "agents.events": [
        "Answer",
        "CellRan",
        "CellStarted",
        "Event",
        "OutputArrived",
        "ReasoningArrived",
        "Replied",
        "Stopped",
        "TextArrived",
        "ToolCalled",
        "ToolReturned",
    ],
    "agents.mcp.server": ["MCPServer"],
    "agents.memory": ["Memory"],
    "agents.models.base": [
        "Message",
        "Model",
        "Reply",
        "Request",
        "ScriptedModel",
        "ToolCall",
        "Usage",
    ],
    "agents.models.budget": ["Budget"],
    "agents.models.named": ["load_models"],
    "agents.models.openai": ["OpenAIModel"],
    "agents.models.provider": ["ProviderModel"],
    "agents.notes": ["Notes"],
    "errors": [
        "BudgetSpent",
        "CellFailed",
        "CheckFailed",
        "ContextOverflow",
        "LawBroken",
        "ModelError",
        "ModelUnavailable",
        "Refused",
        "RuntimeLost",
        "StageFailed",
        "StorageError",
        "ToolError",
        "TownsimError",
        "UsageError",
        "WorldError",
        "WrongType",
    ],
    "kernel.guard.policy": ["Guard"],
    "protocol.images": ["Image"],
    "kernel.guard.rules": ["AttributeRule", "FunctionRule", "ImportRule", "RegexRule", "Rule"],
    "kernel.simulation.game_master": ["llm_available", "llm_query", "llm_query_batched"],
    "kernel.simulation.remembering": ["remember"],
    "kernel.skills.registry": ["Function", "Type", "Variable"],
    "orchestrator.evaluation": [
        "Checkpoint",
        "Environment",
        "Episode",
        "Evaluation",
        "Step",
        "Task",
        "UserTurn",
        "evaluate",
        "learn_notes",
    ],
    "orchestrator.experiments": ["Experiment"],
    "orchestrator.experiments.survey": ["survey"],
    "orchestrator.handoff": ["handoff"],
    "orchestrator.pipelines.cache": ["StageAttempt"],
    "orchestrator.pipelines.pipeline": ["Pipeline", "PipelineOutputs"],
    "orchestrator.pipelines.stage": ["Stage"],
    "orchestrator.simulation.events": ["Summary", "TickReport"],
    "orchestrator.simulation.interview": ["InterviewAnswer", "interview"],
    "orchestrator.simulation.replay": ["Difference", "Replay"],
    "orchestrator.simulation.simulation": ["Simulation"],
    "protocol.types": ["Limits"],
    "runs.answers": ["SurveyAnswer"],
    "runs.compare": ["Comparison", "compare"],
    "runs.experiment": ["ExperimentResults"],
    "runs.influence": ["Influence"],
    "runs.run": ["Run"],
    "runs.why": ["Write"],
    "runtime.event_loop": ["call_async"],
    "runtime.ref": ["Ref"],
    "runtime.results": ["CellResult", "Change", "Read"],
    "runtime.runtime": ["Runtime"],
    "runtime.session": ["Session"],
    "runtime.tracing": ["instrument"],
    "state.actions": ["action", "caller", "law", "view"],
    "state.prompt": ["Prompt"],
    "state.columns": ["Columns"],
    "state.entity": ["Entity"],
    "state.fields": ["private"],
    "state.grid": ["Grid"],
    "state.world": ["Character", "Scene", "World", "is_retired", "retire"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = list(_MODULES)

# Last, so that it is asked only for modules that do not exist.
sys.meta_path.append(ReleasedModules())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":  # reading it takes longer than the rest of the import
            return import_module("importlib.metadata").version("townsim")
        if name not in _MODULES:
            raise AttributeError(f"module 'townsim' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"townsim.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
