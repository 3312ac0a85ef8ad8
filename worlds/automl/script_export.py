"""What a result says of a model's scripts: the winner's files, leaderboard rows and a note."""

from string import Template
from typing import Any

import pandas as pd

from townsim.worlds.automl.attempts import Attempt, AttemptTree
from townsim.worlds.automl.coder import CODER
from townsim.worlds.automl.export import Source, training_script
from townsim.worlds.automl.portable.script import CODE_FILE
from townsim.worlds.automl.problem import Problem
from townsim.worlds.automl.result import MODEL, SCRIPT, rounded

_HEADER = f"""\
# A language model wrote all that follows this comment, as {{name}} of `townsim automl`.
# {MODEL} holds a copy of it, and a pickle of what its fit() returned. When the loaded {MODEL}
# predicts, it runs this code and loads that pickle, in your process and with your rights.
# {SCRIPT} runs this file likewise. `townsim predict` keeps the code confined.
#
# fit(rows, y) gets parsed rows. {{labels}}

"""
_WARNING = (
    f"# This runs {CODE_FILE}, which a language model wrote, with your rights. Read it first.\n"
)
_FIT = Template('''\
def fit(rows, y):
    """The model of $file, which is beside this file, fitted on parsed rows."""
    source = Path(__file__).with_name("$file").read_text(encoding="utf-8")
    load_script(source)
    random.seed($seed)
    np.random.seed($seed)
    member = FittedScript(source, len(LABELS)).fit(rows, $y)
    return $blend''')


def script_files(
    winner: Attempt, problem: Problem, reader: Any, seed: int, **options: Any
) -> dict[str, str]:
    """The winning code, and a train.py that fits it."""
    y, blend, labels = "y", "BlendRegressor([member], [1.0])", "y holds numbers."
    if len(problem.labels):
        dtype = ", dtype=object" * (problem.labels.dtype == object)
        y = "pd.Index(LABELS).get_indexer(y)"
        blend = f"BlendClassifier([member], [1.0], np.array(LABELS{dtype}))"
        labels = f"y holds each label's place in {problem.labels.tolist()!r}."
    definition = _FIT.substitute(file=CODE_FILE, seed=seed, y=y, blend=blend)
    training = training_script(Source({"import random"}), definition, problem, reader, **options)
    return {
        CODE_FILE: _HEADER.format(name=winner.name, labels=labels) + winner.code,
        SCRIPT: _WARNING + training,
    }


def with_scripts(board: pd.DataFrame, tree: AttemptTree, winner: Attempt | None) -> pd.DataFrame:
    """The leaderboard, with a row for each script that has a score."""
    lines = [
        {
            "name": attempt.name,
            "score": attempt.score,
            "weight": float(attempt is winner),
            "round": attempt.round,
            "trainer": "",
            "ideas_from": CODER,
            "seconds": attempt.seconds,
            "recipe": f"a script: {attempt.plan}".removesuffix(": "),
        }
        for attempt in tree.ranked()
    ]
    if not lines:
        return board
    board = pd.concat([board.assign(weight=0.0) if winner else board, pd.DataFrame(lines)])
    return board.sort_values("score", ascending=False, kind="stable", ignore_index=True)


def code_note(winner: Attempt | None, tree: AttemptTree) -> str:
    if winner is not None:
        return (
            f"A language model wrote the winner, {winner.name}. {MODEL} runs that code, with your "
            f"rights, when you load it and predict, and so does {SCRIPT}. Read {CODE_FILE} first, "
            "or use `townsim predict`, which keeps it confined."
        )
    why = "No script ran to a score"
    for best in tree.ranked()[:1]:
        why = f"No script won (the best, {best.name}, scored {rounded(best.score or 0.0)})"
    return f"{why}, so the model is the rules' own, and {MODEL} holds no language model's code."
