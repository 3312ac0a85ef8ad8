"""Reads a panel from a run: chosen fields of each character, at the end of each tick."""

import logging
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

import msgspec

from townsim.errors import UsageError
from townsim.runs.history import StateAtTick, advance, state_at
from townsim.state.world import RETIRED
from townsim.storage import database
from townsim.util import did_you_mean

log = logging.getLogger("townsim.runs")

Row = dict[str, Any]
_OWN_COLUMNS = ("condition", "seed", "tick", "agent", "class")


def checked_fields(fields: str | Iterable[str]) -> list[str]:
    names = (
        list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"a panel needs the names of some fields, not {fields!r:.60}.")
    return names


def checked_ticks(ticks: Iterable[int] | None) -> set[int] | None:
    if ticks is None:
        return None
    wanted = list(ticks) if isinstance(ticks, Iterable) else [ticks]
    if not wanted or not all(isinstance(tick, Integral) and tick >= 0 for tick in wanted):
        raise UsageError(f"ticks must be some whole numbers from 0 up, not {ticks!r:.60}.")
    return set(wanted)


def check_found(fields: list[str], known: set[str]) -> None:
    """Refuse a misspelt field, which would give a column of nothing."""
    for name in fields:
        if name not in known:
            choices = sorted(known - {RETIRED})
            hint = did_you_mean(name, choices) or f" They have: {', '.join(choices)}."
            raise UsageError(f"no character has a field {name!r}.{hint}")


def read_panel(
    path: Path, fields: list[str], wanted: set[int] | None, known: set[str]
) -> list[Row]:
    """The rows of one run. The names of all its characters' fields are added to `known`.

    A file does not say which classes are characters, so any entity with a `name` counts as one.
    """
    columns = {name: f"{name}_" if name in _OWN_COLUMNS else name for name in fields}
    rows: list[Row] = []
    met: set[tuple[str, str, bool]] = set()  # a class, a field, and whether it had a value
    last = max(wanted or [0])
    with database.reading(path) as db:
        ends = db.execute("SELECT tick, entry, agents, roots FROM ticks ORDER BY tick").fetchall()
        if not ends:
            raise UsageError(f"{path} holds a runtime, not a simulation, so it has no ticks.")
        at = ends[0][1]
        state, left, census = state_at(db, at), set[int](), None
        present: dict[int, str] = {}
        for tick, entry, agents, roots in ends:
            if wanted is not None and tick > last:
                break
            advance(state, db, at, entry)
            at = entry
            named = [n for n, values in state.fields.items() if n > 0 and "name" in values]
            # Following every reference is slow, and needed only when someone may have come or gone.
            if census != (census := (agents, len(named))):
                present = _present(state, msgspec.json.decode(roots))
            decode = state.decoder()
            for number in (number for number in present if number not in left):
                values = state.fields[number]
                known.update(values)
                if RETIRED in values:
                    left.add(number)
                if wanted is not None and tick not in wanted:
                    continue
                met.update((state.kinds[number], name, name in values) for name in fields)
                if not values.keys().isdisjoint(fields):
                    row = {"tick": tick, "agent": present[number], "class": state.kinds[number]}
                    rows.append(row | {to: decode(values.get(of)) for of, to in columns.items()})
    for kind, name, has_value in sorted(met):
        if not has_value and (kind, name, True) in met and name != RETIRED:
            log.warning(
                "%s gained the field %s in mid-run. A character's value is on record only once it "
                "has changed, so the panel lacks it where the world had the default.",
                kind,
                name,
            )
    return rows


def _present(state: StateAtTick, roots: dict[str, int]) -> dict[int, str]:
    """The named entities in the world. Of two with one name, the later also has its number."""
    present: dict[int, str] = {}
    first: dict[str, int] = {}
    reachable = set(state.reachable(list(roots.values())))
    for number in sorted(state.fields):
        if number > 0 and number != roots["world"] and "name" in state.fields[number]:
            name = state.labels[number]
            is_first = first.setdefault(name, number) == number
            if number in reachable:
                present[number] = name if is_first else f"{name}#{number}"
    return present
