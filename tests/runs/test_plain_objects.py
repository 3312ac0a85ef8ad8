"""Plain objects, injected or in fields, reach all that reads a run. The agents are rule-based."""

import sqlite3
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pydantic
import pytest

from townsim import Character, Run, Runtime, Simulation, UsageError, World, action, compare, private
from townsim.runs.report.run_data import run_data
from townsim.runs.why import telling_writes


class Order(pydantic.BaseModel):
    status: str = "pending"
    lines: list[str] = []


@dataclass
class Note:
    text: str


@dataclass
class Shop:
    orders: dict = field(default_factory=lambda: {"#W1": Order(), "a]b": Order()})
    _till: int = 10


class Walker(Character):
    diary: deque = private(default_factory=deque)

    @action
    def link(self, end: int, words: str):
        self.world.graph.add_edge(0, end)
        self.world.board.append(Note(words))
        self.diary.append(end)

    def routine(self):
        if self.name == "ada":
            return f"me.link({self.world.tick + 2}, 'I built a road.')"
        return "print(len(world.graph[0]), [note.text for note in world.board])"


class Roads(World):
    graph: nx.Graph = None
    board: deque = None
    shop: Shop = None
    walkers: list[Walker] = []

    def setup(self, agents):
        self.graph, self.board, self.shop = nx.path_graph(3), deque(), Shop()
        self.walkers = [Walker(name="ada"), Walker(name="bo")]


def sql(path, query):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(query).fetchall()


@pytest.fixture(scope="module")
def roads(tmp_path_factory):
    path = tmp_path_factory.mktemp("roads") / "run.db"
    with Simulation(Roads, backend="inline", out=path) as sim:
        sim.run(3)
    return Run(path)


CELLS = {
    "ada": "shop.orders['#W1'].status = 'cancelled'; stock['egg'] = 2; grid[1, 2] = 5; log[0] = 7",
    "bo": "shop.orders['a]b'].lines.append(shop.orders['#W1'].status); table.loc[0, 'a'] = 9",
    "cy": "stock['x'] = 1; grid[0, 0] = 1; log.append(1); table.loc[1, 'b'] = 9; g.add_edge(1, 2)",
    "di": "g.edges[1, 0]['toll'] = 3",
}


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    path = tmp_path_factory.mktemp("kept") / "runtime.db"
    table = pd.DataFrame({"a": range(9), "b": range(9)})
    given = {"shop": Shop(), "stock": {"egg": 1, "tea": 1}, "grid": np.zeros((3, 3))}
    with Runtime("inline", path=path) as rt:
        for name, value in given.items():
            rt.inject(name, value)
        for name, value in {"log": [0] * 99, "table": table, "g": nx.path_graph(2)}.items():
            rt.inject(name, value)
        for name, code in CELLS.items():
            assert rt.session(name).execute(code).ok
    return Run(path)


@pytest.mark.parametrize(
    ("path", "author"),
    [
        ("shop.orders['#W1'].status", "ada"),
        ("shop.orders[#W1]", "ada"),
        ("shop.orders['a]b']", "bo"),
        ("shop.orders['a]b'].status", "orchestrator"),
        ("shop", "bo"),
        ("shop.till", "orchestrator"),
        ("stock['egg']", "ada"),
        ("stock['tea']", "orchestrator"),
        ("stock", "cy"),
        ("grid[1, 2]", "ada"),
        ("grid[0]", "cy"),
        ("grid[2][2]", "orchestrator"),
        ("log[0]", "ada"),
        ("log[-1]", "cy"),
        ("table['a']", "bo"),
        ("table['b'][0]", "orchestrator"),
        ("g.edges[2, 1]", "cy"),
        ("g.edges[0, 1]['toll']", "di"),
        ("g[1][0]", "di"),
        ("g.nodes[0]", "orchestrator"),
        ("g", "di"),
    ],
)
def test_why_follows_a_path_into_objects(kept, path, author):
    write = kept.why(path)
    assert write.author == author
    assert write.changes


def test_why_gives_the_writes_that_were_read_and_the_injection(kept):
    write = kept.why("shop.orders['a]b'].lines")
    assert [str(x) for x in write.changes] == ["shop.orders['a]b'].lines += ['cancelled']"]
    assert {x.author: x.code for x in write.causes} == {
        "ada": CELLS["ada"],
        "orchestrator": "inject()",
    }
    [began] = kept.why("stock['tea']").changes
    assert (began.path, began.new) == ("stock['tea']", 1)
    for path in ("stock['jam']", "g.edges[0, 2]", "g.edges[0]", "shop.tills", "Order#999.status"):
        with pytest.raises(UsageError, match=r"has no|no entity"):
            kept.why(path)
    number = next(x["entity_id"] for x in kept.changes() if x["field"] == "status")
    assert kept.why(f"Order#{-number}.status").author == "ada"


def test_injected_objects_are_records_of_the_state(kept):
    state = {record.pop("entity"): record for record in kept.state()}
    assert state["shop"]["orders"]["#W1"] == {"status": "cancelled", "lines": []}
    assert state["stock"]["items"] == {"egg": 2, "tea": 1, "x": 1}
    assert state["g"]["edges"] == {(0, 1): {"toll": 3}, (1, 2): {}}
    assert state["table"]["items"]["a"][:2] == [9, 1]


def test_the_views_and_the_records_give_the_same_paths(kept, roads):
    for run in (kept, roads):
        assert [(x["entity_id"], x["path"]) for x in run.reads()] == sql(
            run, "SELECT entity_id, path FROM reads"
        )
        assert [(x["entry"], x["entity_id"]) for x in run.changes()] == sql(
            run, "SELECT entry, entity_id FROM changes"
        )
    assert ("g.edges", "gained (2, 1)") in sql(kept, "SELECT path, summary FROM changes")
    assert ("stock['egg']", 1, 2) in sql(kept, "SELECT path, old, new FROM changes")
    assert "shop.orders['#W1'].status" in [x["path"] for x in kept.changes()]


def test_objects_in_fields_read_as_plain_data(roads):
    world, ada, _ = roads.state(1)
    assert world["board"] == [{"text": "I built a road."}]
    assert world["graph"]["edges"] == {(0, 1): {}, (0, 3): {}, (1, 2): {}}
    assert ada["diary"] == [3]
    assert roads.why("world.graph", 2).code.startswith("me.link(4,")
    assert roads.why("world.graph.edges[0, 3]").code.startswith("me.link(3,")
    assert roads.why("world.shop.orders").code == "setup()"


def test_influence_names_the_field_that_holds_a_container_and_finds_talk(roads):
    graph = roads.influence()
    assert set(graph.by_field()) == {"Roads.graph", "Roads.board", "Note.text"}
    assert list(graph.edges) == [("ada", "bo")]
    assert graph.graph["talk_fields"] == "Roads.board"
    assert graph["ada"]["bo"]["environment"] == graph["ada"]["bo"]["Roads.graph"]
    assert [x["agent"] for x in graph.spread("world.graph", 1).reached] == ["bo"]


def test_the_report_and_the_suggestions_name_paths(roads):
    data, _ = run_data(roads.path, None, None)
    slots = {"".join(slot) for slot in data["turns"]["slots"]}
    assert {"roads.graph.edges", "roads.board", "ada.diary"} <= slots
    suggested = {path: tick for path, tick, *_ in telling_writes(roads.path)}
    assert "ada.diary" not in suggested
    assert {roads.why(path, tick).author for path, tick in suggested.items()} == {"ada"}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (("add_edge(0, end)", "add_edge(1, end)"), "roads.graph.edges was gained (3, 0), and is"),
        (("Note(words)", "Note('No.')"), "roads.board was set to [{'text': 'I built a road.'}], a"),
        (("_till: int = 10", "_till: int = 11"), "roads.shop was set to {'orders'"),
    ],
)
def test_a_replay_names_the_path_at_which_it_differs(roads, tmp_path, edit, expected):
    edited = tmp_path / Path(__file__).name
    edited.write_text(Path(__file__).read_text().replace(*edit))
    assert expected in str(Simulation.replay(roads, world=edited, backend="inline").difference)


def test_a_fork_inherits_later_edits_of_objects(tmp_path):
    with Simulation(Roads, backend="inline", out=tmp_path / "run.db") as sim:
        sim.run(1)
        sim.world.graph.add_edge(1, 9)
        sim.world.shop.orders["#W1"].status = "paid"
        ended = sim.run(1)
    with Simulation.fork(
        tmp_path / "run.db", 0, out=tmp_path / "fork.db", backend="inline"
    ) as fork:
        assert fork.run(2).state_hash == ended.state_hash


def test_a_difference_between_runs_is_named_by_its_path(roads, tmp_path):
    edits = [
        "world.shop.orders['#W1'].status = 'paid'; world.graph.add_edge(1, 3)",
        "world.shop.orders['#W2'] = type(world.shop.orders['#W1'])()",
    ]
    with Simulation.fork(roads, 1, do=edits, out=tmp_path / "fork.db", backend="inline") as fork:
        fork.run(2)
    assert [str(x) for x in compare(roads, tmp_path / "fork.db").fields] == [
        "roads.graph.edges: {} → {(1, 3): {}}",
        "roads.shop.orders['#W2']: None → <Order>",
        "roads.shop.orders['#W1'].status: 'pending' → 'paid'",
    ]
