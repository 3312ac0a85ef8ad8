"""Tasks that are checked against the world's state, for evaluating and training agents."""

from townsim.orchestrator.evaluation.environment import Checkpoint, Environment, Step
from townsim.orchestrator.evaluation.episode import Episode
from townsim.orchestrator.evaluation.note_learning import learn_notes
from townsim.orchestrator.evaluation.results import Evaluation
from townsim.orchestrator.evaluation.runner import evaluate
from townsim.orchestrator.evaluation.task import Task, UserTurn

__all__ = [
    "Checkpoint",
    "Environment",
    "Episode",
    "Evaluation",
    "Step",
    "Task",
    "UserTurn",
    "evaluate",
    "learn_notes",
]
