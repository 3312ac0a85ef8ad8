"""Gathers all that the report shows of one run file, in one pass over its entries."""

import math
import re
import sqlite3
from bisect import bisect_right
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import networkx as nx

from townsim.protocol import ORCHESTRATOR
from townsim.runs.influence import Influence
from townsim.runs.read_graph import (
    OUTSIDERS,
    Entry,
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
from townsim.state.changes import NO_CHANGES
from townsim.state.objects.table import class_name
from townsim.storage import database
from townsim.storage.activity import steps_after_step_down
from townsim.storage.model_calls import PERSON, decode_reply, uncommitted_calls

Data = dict[str, Any]
Point = tuple[float, float]
_MOST_FOLLOWED, _LAST_FOLLOWED, _MOST_REACHED = 20, 5, 200
_SHOWN_SETTINGS = (
    *("seed", "schedule", "record", "created", "planned_ticks"),
    *("person", "person_client"),
)
_MOST_KINDS, _MOST_AGENTS = 12, 8
_QUOTED_CODE = re.compile(r"\A(?:(?:Line|In \S+, line) \d+: .*\n)+")
"""The lines of a cell that its error begins with."""
_MOST_EDGES = 20_000
"""Communities are found on the heaviest edges of each agent, if there are more than these."""
_MOST_RINGED, _MOST_SPRUNG = 6, 150
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@gc_paused()
def run_data(path: Path, start: int | None, end: int | None) -> tuple[Data, dict[str, str]]:
    """What the page needs at once, and the packed parts that it opens later."""
    with database.reading(path) as db:
        talk = guess_talk(db)
        first, last = span_of(db, start, end)
        finder = ReadDependencies(talk.__contains__, guessed=True)
        people = Population(names_of(db))
        turns = Turns(db, first, last, finder.setups)
        dependencies: list[ReadDependency] = []
        edits = []
        for entry in entries_of(db):
            found = finder.of_entry(entry)
            if first <= entry.tick <= last:
                dependencies += found
            people.note(entry.tick, entry.effects)
            turns.note(entry)
            if is_intervention(entry):
                edits.append(entry._replace(effects=NO_CHANGES))
        turns.close_part(last=True)
        people.note_ticks(db)
        data = totals(path, db) | timeline(people)
        data |= {
            "lastTick": span_of(db, None, None)[1],
            "interventions": [intervention(db, entry) for entry in edits],
            "spreads": spreads([x for x in edits if first <= x.tick <= last], dependencies),
            "news": news(people),
            "talk": sorted(talk),
            "span": [first, last],
            "turns": {"index": turns.index, "end": turns.end, "slots": turns.slot_names}
            | {"names": list(turns.names), "authors": turns.authors},
        }
    return data, {**turns.parts, "network": pack(network(data["agents"], dependencies))}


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
    }


def news(people: Population) -> list[tuple[int, str]]:
    return [(tick, line) for tick, told in people.story.items() for line in told["news"]]


def totals(path: Path, db: sqlite3.Connection) -> Data:
    """What a run is, and its sums and series."""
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
        "failures": failures(db),
        "usage": usage(path, db),
        "steppedDown": list(steps_after_step_down(lambda sql, *v: db.execute(sql, v).fetchall())),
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


def is_intervention(entry: Entry) -> bool:
    by_hand = entry.author == ORCHESTRATOR and entry.kind in ("Cell", "RefCell")
    return by_hand and bool(entry.effects.changes or entry.error)


def spreads(edits: list[Entry], dependencies: list[ReadDependency]) -> dict[int, Data]:
    """Whom the first and the last few interventions reached, by their entries."""
    numbers = {each.number for each in edits[:_MOST_FOLLOWED] + edits[-_LAST_FOLLOWED:]}
    return {number: _spread(dependencies, number) for number in numbers}


def intervention(db: sqlite3.Connection, entry: Entry) -> Data:
    """An intervention's data. One made between two ticks is marked at the later tick."""
    select = "SELECT entry FROM ticks WHERE tick IN (?, ?) ORDER BY tick"
    ends = [end for (end,) in db.execute(select, (entry.tick, entry.tick + 1))]
    is_after = bool(ends) and ends[0] < entry.number
    return {
        "entry": entry.number,
        "tick": entry.tick + (is_after and len(ends) == 2),
        "ranIn": entry.tick,
        "isLast": is_after and len(ends) == 1,
        "code": clip(entry.text, 500),
        "failed": entry.error is not None,
    }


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


def network(agents: list[str], dependencies: list[ReadDependency]) -> dict[str, Any]:
    """The influence graph as the page needs it: its reads by tick, communities and layout."""
    index = {name: i for i, name in enumerate([*agents, *OUTSIDERS])}
    fields: dict[str, int] = {}
    reads: list[int] = []
    for each in dependencies:
        field = fields.setdefault(each.field, len(fields))
        reads += each.tick, index[each.writer], index[each.reader], 2 * field + each.talk
    graph = _heaviest(agents, dependencies)
    groups = [group for group in graph.communities() if len(group) > 1]
    loners = set(agents).difference(*groups)
    positions = _layout(graph, [*groups, loners] if loners else groups)
    community = {name: number for number, group in enumerate(groups) for name in group}
    return {
        "fields": list(fields),
        "reads": [reads[column::4] for column in range(4)],
        "community": [community.get(name, -1) for name in agents],
        "positions": [[round(float(value), 4) for value in positions[name]] for name in agents],
    }


def _heaviest(agents: list[str], dependencies: list[ReadDependency]) -> Influence:
    weights = Counter((e.writer, e.reader) for e in dependencies if e.is_between_agents)
    edges = list(weights.items())
    if len(edges) > _MOST_EDGES:
        room = dict.fromkeys(agents, max(3, _MOST_EDGES // len(agents)))
        edges = []
        for ends, weight in weights.most_common():
            if room[ends[1]]:
                room[ends[1]] -= 1
                edges.append((ends, weight))
    graph = Influence()
    graph.add_nodes_from(agents)
    graph.add_weighted_edges_from((*ends, weight) for ends, weight in edges)
    return graph


def _layout(graph: Influence, groups: list[set[str]]) -> dict[str, Point]:
    """Each community is a disc, as large as its numbers. The discs stand in a ring."""
    radii = [math.sqrt(len(group)) for group in groups]
    around = 2 * sum(radii)
    ring = max(1.3 * around / math.tau, 1.3 * max(radii)) if len(groups) > 1 else 0
    scores = {each["agent"]: each["score"] for each in graph.leaders()}
    positions, done = {}, -radii[0] if radii else 0.0
    for group, radius in zip(groups, radii, strict=True):
        angle = math.pi + math.tau * (done + radius) / around
        done += 2 * radius
        members = sorted(group, key=lambda name: (-scores[name], name))
        for name, (x, y) in _disc(graph, members).items():
            positions[name] = (
                ring * math.cos(angle) + radius * x,
                ring * math.sin(angle) + radius * y,
            )
    return positions


def _disc(graph: Influence, members: list[str]) -> dict[str, Point]:
    """A few sit in a ring. Of more, the most followed is in the middle, the rest by their ties."""
    if 1 < len(members) <= _MOST_RINGED:
        angles = (
            math.tau * (i / len(members) + (0.25 if len(members) > 2 else 0.5))
            for i in range(len(members))
        )
        return {
            name: (0.8 * math.cos(a), 0.8 * math.sin(a))
            for name, a in zip(members, angles, strict=True)
        }
    points = [
        (r * math.cos(i * _GOLDEN_ANGLE), r * math.sin(i * _GOLDEN_ANGLE))
        for i in range(len(members))
        for r in [math.sqrt((i + 0.5 * bool(i)) / len(members))]
    ]
    if not 1 < len(members) <= _MOST_SPRUNG:
        return dict(zip(members, points, strict=True))
    ties: nx.Graph[str] = nx.Graph()
    ties.add_nodes_from(members)
    ties.add_edges_from((a, b, graph[a][b]) for a in members for b in graph[a] if b in ties)
    wished = nx.spring_layout(ties, seed=0)
    taken = {members[0]: points.pop(0)}
    for name in members[1:]:
        taken[name] = min(points, key=lambda point: math.dist(point, wished[name]))
        points.remove(taken[name])
    return taken
