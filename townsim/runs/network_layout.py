"""Places the nodes of a network in a plane, the same way each time, for the report and the map."""

from collections.abc import Iterable, Mapping

import networkx as nx
import numpy as np

_PIVOTS = 40
_MOST_SPRUNG = 499
"""networkx needs scipy for springs among more nodes."""


def network_layout(ties: Mapping[str, Iterable[str]]) -> dict[str, tuple[float, float]]:
    """Each node's position, from 0 to 1 on both axes. Nodes that are tied come close together."""
    graph: nx.Graph[str] = nx.Graph()
    graph.add_nodes_from(ties)
    graph.add_edges_from((node, other) for node in ties for other in ties[node] if other != node)
    nodes = list(graph)
    if len(nodes) < 3:
        return {node: ((i + 1) / (len(nodes) + 1), 0.5) for i, node in enumerate(nodes)}
    # Or the parts would fly apart, and each shrink to a dot.
    first, *others = map(min, sorted(nx.connected_components(graph), key=len, reverse=True))
    graph.add_edges_from(((first, other) for other in others), weight=0.3)
    points = _by_distances(graph, nodes)
    if len(nodes) <= _MOST_SPRUNG:
        sprung = nx.spring_layout(graph, pos=dict(zip(nodes, points, strict=True)), seed=0)
        points = np.array([sprung[node] for node in nodes])
    return {
        node: (x, y) for node, (x, y) in zip(nodes, _unit(points).round(4).tolist(), strict=True)
    }


def _by_distances(graph: "nx.Graph[str]", nodes: list[str]) -> np.ndarray:
    """Pivot MDS (Brandes and Pich, 2006), with a little noise to part nodes that coincide."""
    pivots = nodes[:: max(1, len(nodes) // _PIVOTS)]
    steps = (nx.single_source_shortest_path_length(graph, pivot) for pivot in pivots)
    squares = np.array([[to[node] for node in nodes] for to in steps], float).T ** 2
    centred = squares - squares.mean(axis=0) - squares.mean(axis=1, keepdims=True) + squares.mean()
    points = np.linalg.svd(centred, full_matrices=False)[0][:, :2]
    noise: np.ndarray = np.random.RandomState(0).normal(0, 0.01, points.shape)
    return _unit(_unit(points) + noise)


def _unit(points: np.ndarray) -> np.ndarray:
    spread: np.ndarray = (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-12)
    return spread
