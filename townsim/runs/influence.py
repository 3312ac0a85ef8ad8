"""`Influence`: who acted on whose writes, as a networkx graph with its analyses."""

from __future__ import annotations

import io
import logging
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import networkx as nx

from townsim.errors import UsageError
from townsim.runs.history import point_at, state_at
from townsim.runs.paths import locate
from townsim.runs.read_graph import (
    OUTSIDERS,
    ReadDependencies,
    ReadDependency,
    Spread,
    agents_of,
    follow,
    gc_paused,
    guess_talk,
    span_of,
)
from townsim.runs.why import Tracer
from townsim.storage import database
from townsim.util import PathLike, csv_table, did_you_mean, write_file

if TYPE_CHECKING:
    _Graph = nx.DiGraph[str]
else:
    _Graph = nx.DiGraph

log = logging.getLogger("townsim.runs")

Names = str | Iterable[str] | None
_COLUMNS = ("weight", "talk", "environment", "first_tick", "last_tick")
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(frozen=True)
class _Scope:
    """The options that an influence graph was built with, kept to read its run again."""

    path: Path
    end: int
    fields: tuple[str, ...] | None
    talk: tuple[str, ...]
    guessed: bool
    outside: bool

    def dependencies(self, also: int = 0) -> ReadDependencies:
        return ReadDependencies(_matcher(self.talk), guessed=self.guessed, also=also)


class Influence(_Graph):
    """A directed graph of who acted on whose writes in a run.

    An edge leads from a writer to an agent that read its writes and then ran a cell.

    That shows what was read, not what caused an act. An edge's `weight` counts each write once,
    and is split into `talk` and `environment`, and again by field, under keys such as
    `"Town.weather"`.
    """

    _scope: _Scope | None = None

    def leaders(self) -> list[dict[str, Any]]:
        """Every node, the most followed first.

        `score` is its share of what another agent read, averaged over the other agents, so a few
        who read each other all day do not outrank one whom everybody reads.
        """
        taken = dict(self.in_degree(weight="weight"))
        agents = sum(name not in OUTSIDERS for name in self)
        records = [
            {
                "agent": name,
                "score": sum(
                    edge["weight"] / taken[to]
                    for to, edge in readers.items()
                    if to not in OUTSIDERS
                )
                / max(1, agents - (name not in OUTSIDERS)),
                "followers": len(readers.keys() - OUTSIDERS),
                "given": sum(edge["weight"] for edge in readers.values()),
                "taken": taken[name],
            }
            for name, readers in self.adjacency()
        ]
        return sorted(records, key=lambda record: (-record["score"], record["agent"]))

    def communities(self, *, resolution: float = 1.0, seed: int = 0) -> list[set[str]]:
        """Groups of agents that read each other more than the rest (Louvain), the largest first."""
        ties = self._ties()
        if not ties.number_of_edges():
            return _by_size({name} for name in ties)
        return _by_size(nx.community.louvain_communities(ties, resolution=resolution, seed=seed))

    def isolated(self) -> list[set[str]]:
        """The groups, and lone agents, with no edge to or from the largest group."""
        return _by_size(nx.connected_components(self._ties()))[1:]

    def channels(self) -> dict[str, float]:
        """The shares of the weight that went through `talk` and through the `environment`."""
        total = self.size("weight")
        return {name: self.size(name) / total if total else 0.0 for name in ("talk", "environment")}

    def by_field(self) -> dict[str, int]:
        """The weight that went through each field, the heaviest first."""
        weights: Counter[str] = Counter()
        for _, _, edge in self.edges(data=True):
            weights.update({key: value for key, value in edge.items() if "." in key})
        return dict(weights.most_common())

    def spread(self, write: str | int, tick: int | None = None) -> Spread:
        """Follows one write to its readers, to the readers of what they wrote next, and so on.

        Name a field such as `town.weather`, for its last write as of `tick`, or a cell's number.
        Beyond the first readers, it goes only by this graph's fields. It stops at its last tick.
        """
        if (scope := self._scope) is None:
            raise UsageError("spread() needs the graph that Run.influence() gave, not a copy.")
        with database.reading(scope.path) as db, gc_paused():
            entry, is_source = _source(db, write, tick)
            at, author = db.execute(
                "SELECT tick, author FROM entries WHERE number = ?", (entry,)
            ).fetchone()
            wanted = _matcher(scope.fields)
            dependencies = (
                e
                for e in scope.dependencies(entry).of_run(db)
                if e.tick <= scope.end and (scope.outside or e.reader not in OUTSIDERS)
            )
            reached = follow(dependencies, is_source, author, lambda each: wanted(each.field))
            others = len(set(agents_of(db)) - {author})
        return Spread(entry=entry, tick=at, author=author, agents=others, reached=reached)

    def to_graphml(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Writes the graph as GraphML, for Gephi, Cytoscape or igraph."""
        plain = nx.relabel_nodes(self, lambda name: _NOT_XML.sub(lambda m: repr(m[0])[1:-1], name))
        content = io.BytesIO()
        nx.write_graphml(plain, content, named_key_ids=True)
        return write_file(path, content.getvalue(), overwrite=overwrite)

    def to_csv(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """One row for each edge, with a column for each field."""
        columns = [*_COLUMNS, *self.by_field()]
        rows = (
            [source, target, *(edge.get(column, 0) for column in columns)]
            for source, target, edge in self.edges(data=True)
        )
        content = csv_table(["source", "target", *columns], rows)
        return write_file(path, content, overwrite=overwrite)

    def _ties(self) -> nx.Graph[str]:
        ties: nx.Graph[str] = nx.Graph()
        ties.add_nodes_from(name for name in self if name not in OUTSIDERS)
        ties.add_weighted_edges_from(
            (a, b, edge["weight"] + (self[b][a]["weight"] if self.has_edge(b, a) else 0))
            for a, b, edge in self.edges(data=True)
            if a in ties and b in ties
        )
        return ties


def graph_of(agents: Iterable[str], dependencies: Iterable[ReadDependency]) -> Influence:
    edges: dict[tuple[str, str], dict[str, int]] = {}
    for each in dependencies:
        edge = edges.get((each.writer, each.reader))
        if edge is None:
            edge = {"weight": 0, "talk": 0, "environment": 0, "first_tick": each.tick}
            edges[each.writer, each.reader] = edge
        edge["weight"] += 1
        edge["talk" if each.talk else "environment"] += 1
        edge["last_tick"] = each.tick
        edge[each.field] = edge.get(each.field, 0) + 1
    graph = Influence()
    graph.add_nodes_from(agents)
    graph.add_edges_from((*ends, edge) for ends, edge in edges.items())
    return graph


@gc_paused()
def influence_of(
    path: Path, start: int | None, end: int | None, fields: Names, talk: Names, *, outside: bool
) -> Influence:
    fields, talk = _names(fields), _names(talk)
    with database.reading(path) as db:
        first, last = span_of(db, start, end)
        spoken = tuple(sorted(guess_talk(db))) if talk is None else talk
        scope = _Scope(path, last, fields, spoken, guessed=talk is None, outside=outside)
        dependencies, wanted = scope.dependencies(), _matcher(fields)
        hidden: set[str] = set()

        def shown() -> Iterator[ReadDependency]:
            for each in dependencies.of_run(db):
                if first <= each.tick <= last and wanted(each.field):
                    if outside or each.is_between_agents:
                        yield each
                    elif each.reader not in OUTSIDERS:
                        hidden.add(each.reader)

        graph = graph_of(agents_of(db), shown())
    _check_known([*(fields or ()), *(talk or ())], dependencies.fields.known)
    if hidden and not graph.number_of_edges():
        log.warning(
            "This graph has no edge, though %d of the agents acted on writes of the orchestrator "
            "or of the world's step(). Pass outside=True to see those.",
            len(hidden),
        )
    graph.graph["talk_fields"] = " ".join(spoken)
    graph._scope = scope
    return graph


def _source(
    db: sqlite3.Connection, write: str | int, tick: int | None
) -> tuple[int, Callable[[ReadDependency], bool]]:
    if isinstance(write, str):
        until, names = point_at(db, tick)
        place = locate(state_at(db, until), names, write.strip())
        entry = Tracer(db).last_write(place, until, 0).entry

        def is_source(each: ReadDependency) -> bool:
            if each.written_in != entry or each.entity != place.number:
                return each.written_in == entry and each.entity in place.inside
            return not (place.field or "").isidentifier() or each.field.endswith(f".{place.field}")

        return entry, is_source
    known = type(write) is int and abs(write) < 2**63
    rows = db.execute("SELECT number FROM entries WHERE ? IN (number, cell)", (known and write,))
    if not (segments := {number for (number,) in rows}):
        raise UsageError(f"this run has no cell with the number {write!r}.")
    return write, lambda each: each.written_in in segments


def _names(given: Names) -> tuple[str, ...] | None:
    return None if given is None else (given,) if isinstance(given, str) else tuple(given)


def _matcher(names: tuple[str, ...] | None) -> Callable[[str], bool]:
    """A name is `field`, for that of any class, or `Class.field`."""
    return cache(lambda field: names is None or field in names or field.split(".")[-1] in names)


def _check_known(names: list[str], fields: set[str]) -> None:
    known = sorted(fields | {field.split(".")[-1] for field in fields})
    for name in names:
        if name not in known:
            hint = did_you_mean(str(name), known) or " Name one as field or Class.field."
            raise UsageError(f"this run has no field {name!r}.{hint}")


def _by_size(groups: Iterable[set[str]]) -> list[set[str]]:
    return sorted(groups, key=lambda group: (-len(group), min(group)))
