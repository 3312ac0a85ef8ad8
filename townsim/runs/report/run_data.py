"""Gathers all that the page shows of one run file, in one pass over its entries."""

import sqlite3
from pathlib import Path
from typing import Any

from townsim.kernel.protocol import ORCHESTRATOR
from townsim.runs import database
from townsim.runs.exposure import (
    OUTSIDERS,
    Entry,
    Exposure,
    Exposures,
    agents_of,
    entries_of,
    follow,
    span_of,
    without_collector,
)
from townsim.runs.history import class_name
from townsim.runs.report import costs
from townsim.runs.report.network import network
from townsim.runs.report.page import pack
from townsim.runs.report.population import Population
from townsim.runs.report.turns import Turns
from townsim.runs.report.wording import clip
from townsim.runs.talk import guess_talk

_MOST_FOLLOWED = 20
_SHOWN_SETTINGS = ("seed", "schedule", "interface", "person", "created", "planned_ticks")

Data = dict[str, Any]


@without_collector()
def run_data(path: Path, start: int | None, end: int | None) -> tuple[Data, dict[str, str]]:
    """What the page needs at once, and the packed parts that it opens later."""
    with database.reading(path) as db:
        settings, talk = database.settings_of(db), guess_talk(db)
        first, last = span_of(db, start, end)
        finder = Exposures(talk.__contains__, guessed=True)
        # A pipeline's agents have their cells in runtimes of their own, and only their calls here.
        callers = (name for (name,) in db.execute("SELECT DISTINCT agent FROM calls"))
        people = Population(list(dict.fromkeys([*agents_of(db), *callers])))
        turns = Turns(db, first, last, finder.setups)
        exposures: list[Exposure] = []
        interventions = []
        for entry in entries_of(db):
            found = finder.of_entry(entry)
            if first <= entry.tick <= last:
                exposures += found
            people.note(entry.tick, entry.effects)
            turns.note(entry)
            by_hand = entry.author == ORCHESTRATOR and entry.kind in ("Cell", "RefCell")
            if by_hand and (entry.effects.changes or entry.error):
                interventions.append(_intervention(db, entry))
        turns.close_part(last=True)
        for each in interventions[:_MOST_FOLLOWED]:
            if first <= each["ranIn"] <= last:
                each["spread"] = _spread(exposures, each["entry"])
        places, story = people.map(db)
        agents = list(people.names)
        models = [each for each in settings.get("models", {}).values() if each]
        data = {
            "kind": settings.get("kind", "runtime"),
            "title": class_name(settings["world"]) if "world" in settings else path.stem,
            "file": path.name,
            "settings": {name: settings.get(name) for name in _SHOWN_SETTINGS},
            "version": settings.get("versions", {}).get("townsim"),
            "fields": {k: clip(str(v), 60) for k, v in (settings.get("fields") or {}).items()},
            "hasModels": bool(models),
            "scripted": ["scripted", *(each["name"] for each in models if each.get("scripted"))],
            "lastTick": span_of(db, None, None)[1],
            "ending": _ending(db),
            "cells": db.execute(
                "SELECT count(*) FROM entries WHERE kind IN ('Cell', 'RefCell')"
            ).fetchone()[0],
            "agents": agents,
            "traits": people.traits(),
            "gone": people.departures(db),
            "map": places,
            "story": story,
            "metrics": metrics(db),
            "interventions": interventions,
            "failures": costs.failures(db),
            "usage": costs.usage(db),
            "talk": sorted(talk),
            "span": [first, last],
            "turns": {"index": turns.index, "end": turns.end, "slots": turns.slot_names}
            | {"names": list(turns.names), "authors": turns.authors},
        }
    return data, {**turns.parts, "network": pack(network(agents, exposures))}


def metrics(db: sqlite3.Connection) -> list[Data]:
    series: dict[str, Data] = {}
    for tick, name, value in db.execute("SELECT tick, name, value FROM metrics ORDER BY rowid"):
        each = series.setdefault(name, {"name": name, "ticks": [], "values": []})
        each["ticks"].append(tick)
        each["values"].append(value if type(value) in (int, float) else None)
    return list(series.values())


def _ending(db: sqlite3.Connection) -> Data | None:
    row = db.execute(
        "SELECT tick, state_hash, done, agents FROM ticks ORDER BY tick DESC"
    ).fetchone()
    return row and dict(zip(("tick", "hash", "done", "agents"), row, strict=True))


def _intervention(db: sqlite3.Connection, entry: Entry) -> Data:
    """One made between two ticks is marked at the second, where it begins to tell."""
    [(ended,)] = db.execute(
        "SELECT count(*) = 2 AND min(entry) < ? FROM ticks WHERE tick IN (?, ?)",
        (entry.number, entry.tick, entry.tick + 1),
    )
    return {
        "entry": entry.number,
        "tick": entry.tick + ended,
        "ranIn": entry.tick,
        "code": clip(entry.text, 500),
        "failed": entry.error is not None,
    }


def _spread(exposures: list[Exposure], entry: int) -> Data:
    later = (
        each for each in exposures if each.written_in >= entry and each.reader not in OUTSIDERS
    )
    reached = follow(later, lambda each: each.written_in == entry, ORCHESTRATOR)
    return {
        "reached": len(reached),
        "direct": sum(each["hops"] == 1 for each in reached),
        "by": reached[-1]["tick"] if reached else None,
    }
