"""The report's influence graph: who read whose writes, the communities, and a layout."""

import math
from collections import Counter
from operator import attrgetter
from typing import Any

import networkx as nx

from townsim.runs.influence import Influence
from townsim.runs.read_graph import OUTSIDERS, ReadDependency

Point = tuple[float, float]
_FIELD, _ENDS = attrgetter("field"), attrgetter("writer", "reader")
_MOST_EDGES = 20_000
"""Communities are found on the heaviest edges of each agent, if there are more than these."""
_MOST_RINGED, _MOST_SPRUNG = 6, 150
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def network(agents: list[str], dependencies: list[ReadDependency]) -> dict[str, Any]:
    """The influence graph as the page needs it: its reads by tick, communities and layout."""
    index = {name: i for i, name in enumerate([*agents, *OUTSIDERS])}
    fields = {name: i for i, name in enumerate(dict.fromkeys(map(_FIELD, dependencies)))}
    reads = [
        [each.tick for each in dependencies],
        [index[each.writer] for each in dependencies],
        [index[each.reader] for each in dependencies],
        [2 * fields[each.field] + each.talk for each in dependencies],
    ]
    graph = _heaviest(agents, dependencies)
    groups = [group for group in graph.communities() if len(group) > 1]
    loners = set(agents).difference(*groups)
    positions = _layout(graph, [*groups, loners] if loners else groups)
    community = {name: number for number, group in enumerate(groups) for name in group}
    return {
        "agents": agents,
        "fields": list(fields),
        "reads": reads,
        "community": [community.get(name, -1) for name in agents],
        "positions": [[round(float(value), 4) for value in positions[name]] for name in agents],
    }


def _heaviest(agents: list[str], dependencies: list[ReadDependency]) -> Influence:
    weights = Counter(map(_ENDS, dependencies))
    for ends in [x for x in weights if x[0] in OUTSIDERS or x[1] in OUTSIDERS]:
        del weights[ends]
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
