"""Gathers all that the report shows of one run file, in one pass over its entries."""

import re
import sqlite3
import sys
from bisect import bisect_right
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from townsim.protocol import ORCHESTRATOR
from townsim.runs.read_graph import (
    OUTSIDERS,
    ReadDependencies,
    ReadDependency,
    agents_of,
    entries_of,
    follow,
    gc_paused,
    guess_talk,
    span_of,
)
from townsim.runs.report.page import pack
from townsim.runs.report.ticks import Population, Turns, clip
from townsim.state.objects.table import class_name
from townsim.storage import database
from townsim.storage.activity import steps_after_step_down
from townsim.storage.model_calls import PERSON, decode_reply, uncommitted_calls

Data = dict[str, Any]
_MOST_FOLLOWED, _LAST_FOLLOWED, _MOST_REACHED = 20, 5, 200
_SHOWN_SETTINGS = (
    *("seed", "schedule", "record", "created", "planned_ticks"),
    *("person", "person_client"),
)
_MOST_KINDS, _MOST_AGENTS = 12, 8
_QUOTED_CODE = re.compile(r"\A(?:(?:Line|In \S+, line) \d+: .*\n)+")
"""The lines of a cell that its error begins with."""


@gc_paused()
def run_data(path: Path, start: int | None, end: int | None) -> tuple[Data, dict[str, str]]:
    """What the page needs at once, and the packed parts that it opens later."""
    from townsim.runs.report.network import network  # networkx is slow to import

    with database.reading(path) as db:
        talk = guess_talk(db)
        first, last = span_of(db, start, end)
        finder = ReadDependencies(talk.__contains__, guessed=True)
        people = Population(names_of(db))
        turns = Turns(db, first, last, finder.setups)
        dependencies: list[ReadDependency] = []
        for entry in entries_of(db):
            found = finder.of_entry(entry)
            if first <= entry.tick <= last:
                dependencies += found
            people.note(entry.tick, entry.effects)
            turns.note(entry)
        turns.close_part(last=True)
        people.note_ticks(db)
        data = totals(path, db) | timeline(people)
        edits = [each for each in data["interventions"] if first <= each["ranIn"] <= last]
        data |= {
            "lastTick": span_of(db, None, None)[1],
            "spreads": spreads(edits, dependencies),
            "talk": sorted(talk),
            "span": [first, last],
            "turns": {"index": turns.index, "end": turns.end, "slots": turns.slot_names}
            | {"names": list(turns.names), "authors": turns.authors},
        }
        agents = names_of(db) if people.left_out else data["agents"]
    return data, {**turns.parts, "network": pack(network(agents, dependencies))}


def names_of(db: sqlite3.Connection) -> list[str]:
    """A run's agents. A pipeline's have their cells elsewhere, and only their calls here."""
    rows = db.execute("SELECT DISTINCT agent FROM calls")
    return list(dict.fromkeys([*agents_of(db), *(x for (x,) in rows if x not in OUTSIDERS)]))


def timeline(people: Population) -> Data:
    """What the map and the agents' fields show, tick by tick."""
    return {
        "agents": list(people.names),
        "traits": people.traits(),
        "gone": people.departures(),
        "map": people.map(),
        "colour": people.colour,
        "story": people.story,
        "unshown": len(people.left_out),
    }


def news(db: sqlite3.Connection) -> list[tuple[int, str]]:
    select = "SELECT tick, json_extract(scene, '$.news') FROM ticks WHERE scene NOT NULL ORDER BY 1"
    return [(tick, line) for tick, told in db.execute(select) for line in msgspec.json.decode(told)]


def totals(path: Path, db: sqlite3.Connection, until: int = sys.maxsize) -> Data:
    """What a run is, its sums and series, and its interventions up to an entry."""
    settings = database.settings_of(db)
    models = [each for each in settings.get("models", {}).values() if each]
    [(cells,)] = db.execute("SELECT count(*) FROM entries WHERE kind IN ('Cell', 'RefCell')")
    return {
        "kind": settings.get("kind", "runtime"),
        "title": class_name(settings["world"]) if "world" in settings else path.stem,
        "file": path.name,
        "settings": {name: settings.get(name) for name in _SHOWN_SETTINGS},
        "version": settings.get("versions", {}).get("townsim"),
        "fields": {k: clip(str(v), 60) for k, v in (settings.get("fields") or {}).items()},
        "hasModels": bool(models),
        "scripted": ["scripted", *(each["name"] for each in models if each.get("scripted"))],
        "ending": _ending(db),
        "cells": cells,
        "metrics": metrics(db),
        "metricDescriptions": settings.get("metric_descriptions", {}),
        "whyNoReads": database.LIGHT if database.is_light(db) else None,
        "news": news(db),
        "interventions": interventions(db, until),
        "failures": failures(db),
        "usage": usage(path, db),
        "steppedDown": list(steps_after_step_down(database.query_of(db))),
    }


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


def interventions(db: sqlite3.Connection, until: int = sys.maxsize) -> list[Data]:
    """The orchestrator's cells that changed something or failed, up to an entry.

    One that ran after a tick's end is marked at the next tick, or `isLast` if there is none.
    """
    rows = db.execute(
        "SELECT number, tick, number > ticks.entry, tick = (SELECT max(tick) FROM ticks), text, "
        "error NOT NULL FROM entries LEFT JOIN ticks USING (tick) WHERE author = ? AND number <= ? "
        "AND kind IN ('Cell', 'RefCell') AND (error NOT NULL OR effects NOT LIKE '[[],%') "
        "ORDER BY number",
        (ORCHESTRATOR, until),
    )
    return [
        {"entry": entry, "tick": tick + bool(after and not last), "ranIn": tick}
        | {"isLast": bool(after and last), "code": clip(code, 500), "failed": bool(failed)}
        for entry, tick, after, last, code, failed in rows
    ]


def spreads(edits: list[Data], dependencies: list[ReadDependency]) -> dict[int, Data]:
    """Whom the first and the last few interventions reached, by their entries."""
    numbers = {each["entry"] for each in edits[:_MOST_FOLLOWED] + edits[-_LAST_FOLLOWED:]}
    return {number: _spread(dependencies, number) for number in numbers}


def _spread(dependencies: list[ReadDependency], entry: int) -> Data:
    since = dependencies[bisect_right(dependencies, entry, key=lambda each: each.entry) :]
    later = (each for each in since if each.written_in >= entry and each.reader not in OUTSIDERS)
    reached = follow(later, lambda each: each.written_in == entry, ORCHESTRATOR)
    return {
        "reached": len(reached),
        "direct": sum(each["hops"] == 1 for each in reached),
        "by": reached[-1]["tick"] if reached else None,
        "first": reached[:_MOST_REACHED],
    }


def failures(db: sqlite3.Connection) -> dict[str, Any]:
    """Failed cells and steps that gave no cell, by tick and by message."""
    kinds: dict[tuple[str, str], dict[str, Any]] = {}
    by_tick: dict[str, Counter[int]] = {"cell": Counter(), "problem": Counter()}
    for what, tick, agent, message in db.execute(
        "SELECT 'cell', tick, author, error FROM entries WHERE error IS NOT NULL "
        "AND kind IN ('Cell', 'RefCell', 'Reveal', 'Answer') "
        "UNION ALL SELECT 'problem', tick, agent, message FROM problems"
    ):
        by_tick[what][tick] += 1
        line = clip(_QUOTED_CODE.sub("", message.strip()).partition("\n")[0], 240)
        first = {"what": what, "message": line, "tick": tick, "agent": agent, "count": 0}
        kinds.setdefault((what, re.sub(r"\d+", "0", line)), first)["count"] += 1
    common = sorted(kinds.values(), key=lambda kind: -kind["count"])
    return {
        "cells": by_tick["cell"],
        "problems": by_tick["problem"],
        "kinds": common[:_MOST_KINDS],
        "moreKinds": max(0, len(common) - _MOST_KINDS),
    }


def usage(path: Path, db: sqlite3.Connection) -> dict[str, Any]:
    """Each model's calls, tokens and cost. Reused replies are free; a person is no model."""
    prompt: Counter[int] = Counter()
    completion: Counter[int] = Counter()
    agents: Counter[str] = Counter()
    models: dict[str, Counter[str]] = {}
    costs: dict[str, float | None] = {}
    played, estimated = set(), False
    committed = db.execute(
        "SELECT tick, agent, model, reused, reply FROM calls WHERE purpose != ?", (PERSON,)
    )
    others = [(c.tick, c.agent, c.model, c.reused, c.reply) for c in uncommitted_calls(path, db)]
    for tick, agent, model, reused, stored in chain(committed, others):
        played.add(agent)
        totals = models.setdefault(model, Counter(calls=0, reused=0, prompt=0, completion=0))
        totals["reused" if reused else "calls"] += 1
        costs.setdefault(model, 0.0)
        if not reused:
            reply = decode_reply(stored)
            if reply.prompt_tokens or reply.completion_tokens:
                so_far = costs[model]
                costs[model] = None if so_far is None or reply.cost is None else so_far + reply.cost
            totals.update(prompt=reply.prompt_tokens, completion=reply.completion_tokens)
            prompt[tick] += reply.prompt_tokens
            completion[tick] += reply.completion_tokens
            agents[agent] += reply.prompt_tokens + reply.completion_tokens
            estimated |= reply.estimated
    return {
        "prompt": prompt,
        "completion": completion,
        "models": [
            {"name": name, "cost": costs[name], **totals} for name, totals in models.items()
        ],
        "agents": agents.most_common(_MOST_AGENTS),
        "played": sorted(played),
        "estimated": estimated,
    }
