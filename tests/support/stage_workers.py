"""Scripted agents and a table, for the tests of pipelines."""

import pandas as pd
from sample_worlds import code

from townsim import (
    Agent,
    ScriptedModel,
)

RAW = pd.DataFrame({"n": [1, -2, 3]})


def agent(name, runtime, *cells, **options):
    replies = [code(cell) if isinstance(cell, str) else cell for cell in cells]
    return Agent(name, model=ScriptedModel(replies), runtime=runtime, **options)


def statuses(outputs):
    return [(attempt.stage, attempt.status) for attempt in outputs.attempts]


def told(worker):
    return worker.model.requests[-1].messages[-1].content
