"""Adds what the user says of a problem: the goal, and what the columns mean."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from townsim import UsageError
from townsim.worlds.automl.portable.parsers import name_key, tidy
from townsim.worlds.automl.problem import Problem
from townsim.worlds.automl.table import find_column, read_rows

MAX_BRIEFING = 50_000
"""The most characters in the goal and the meanings together."""
_HEADINGS = {"description", "meaning", "definition", "explanation", "label", "comment", "notes"}


def briefed(
    problem: Problem,
    goal: str,
    describe: Mapping[str, str] | None,
    dictionary: str | os.PathLike[str] | None,
    notes: list[str],
) -> Problem:
    """The problem with its goal and meanings. `describe` overrules the `dictionary` file."""
    if not isinstance(goal, str):
        raise UsageError(f"goal is a text, not {goal!r:.60}.")
    describe = {} if describe is None else describe
    if not isinstance(describe, Mapping) or not all(isinstance(x, str) for x in describe.values()):
        raise UsageError(
            f"describe is a dict from each column to a text, not {describe!r:.60}. "
            "A file of meanings is given as dictionary."
        )
    if not isinstance(dictionary, str | os.PathLike | None):
        raise UsageError(f"dictionary is a file's path, not {dictionary!r:.60}.")
    names = [*problem.parsers, problem.target]
    try:
        meanings = {} if dictionary is None else _read(Path(dictionary).expanduser(), names, notes)
    except UsageError as error:
        raise UsageError(f"{dictionary}: {error}") from None
    for name, text in describe.items():
        meanings[find_column(name, names, "the column to describe")] = tidy(text)
    if (size := len(goal) + sum(map(len, meanings.values()))) > MAX_BRIEFING:
        raise UsageError(
            f"the goal and the meanings have {size:,} characters, and may have {MAX_BRIEFING:,}."
        )
    return replace(problem, goal=goal.strip(), meanings={n: t for n, t in meanings.items() if t})


def _read(file: Path, names: list[str], notes: list[str]) -> dict[str, str]:
    """A data dictionary: each row names a column, and its later cells say what that means."""
    known = {name_key(name): name for name in names}

    def column(cell: object) -> str | None:
        return tidy(cell) if tidy(cell) in names else known.get(name_key(cell))

    rows = [cells for _, cells in read_rows(file, lambda cells: any(map(column, cells)))]
    places = Counter(at for cells in rows for at, cell in enumerate(cells[:-1]) if column(cell))
    at = max(places, key=places.__getitem__, default=0)
    entries = [(cells[at], [tidy(c) for c in cells[at + 1 :]]) for cells in rows if cells[at + 1 :]]
    if entries and _HEADINGS & set(map(name_key, entries[0][1])):
        del entries[0]
    meanings: dict[str, str] = {}
    strangers = []
    for cell, texts in entries:
        text = "; ".join(filter(None, texts))
        if name := column(cell):
            meanings[name] = text
        elif text and meanings:  # what is above the first entry is a title or a header
            strangers.append(tidy(cell))
    if not meanings:
        raise UsageError(
            "no row names a column of the table and then says what it means, "
            f"as in: {names[0]:.40},What it holds"
        )
    if strangers:
        notes.append(
            f"Rows of {file.name} that name no column were skipped: {len(strangers):,}, "
            f"such as {strangers[0]!r:.40}."
        )
    return meanings
