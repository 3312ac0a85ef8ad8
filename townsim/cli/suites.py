"""Finds the tasks that `townsim eval` is given: the built-in suite, or those in a file."""

import re
import sys
from contextlib import redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path

from townsim.errors import UsageError
from townsim.orchestrator.evaluation import Task
from townsim.orchestrator.evaluation.runner import checked_tasks
from townsim.orchestrator.simulation.world_loader import _explain, _import
from townsim.util import signature_of


def find_tasks(suite: str | None, seed: int | None, patterns: list[str]) -> list[Task]:
    if suite is None:
        from townsim.worlds.suite import tasks as our_tasks

        tasks = our_tasks(seed or 0)
    else:
        with redirect_stdout(sys.stderr):
            tasks = _from_file(suite, seed)

    def matches(task: Task, pattern: str) -> bool:
        return pattern == task.name or any(fnmatchcase(w, pattern) for w in (task.name, *task.tags))

    for pattern in patterns:
        if not any(matches(task, pattern) for task in tasks):
            raise UsageError(f"no task has a name or a tag like {pattern!r}. --list shows them.")
    return [task for task in tasks if not patterns or any(matches(task, p) for p in patterns)]


def _from_file(suite: str, seed: int | None) -> list[Task]:
    parts = re.fullmatch(r"(.+\.py)(?::(\w+))?", suite, re.DOTALL)
    if parts is None:
        raise UsageError(
            f"a suite is a FILE.py, not {suite!r}. For a part of our own, use --only PATTERN."
        )
    file, name = parts[1], parts[2] or "tasks"
    path = Path(file).expanduser()
    if not path.exists():
        raise UsageError(f"there is no file {file}.")
    names = vars(_import(file))
    loose = [] if parts[2] else [value for value in names.values() if isinstance(value, Task)]
    if name not in names and not loose:
        raise UsageError(f"{file} has no {name}. Add: {name} = [Task(...)]")
    found = names.get(name, list({id(task): task for task in loose}.values()))
    takes_seed = callable(found) and "seed" in signature_of(found).parameters
    if seed is not None and not takes_seed:
        raise UsageError(f"--seed needs a function {name}(seed) in {file}.")
    try:
        if callable(found):
            found = found(seed=seed or 0) if takes_seed else found()
        return checked_tasks(found)
    except Exception as error:
        raise UsageError(_explain(error, file, path.resolve())) from None
