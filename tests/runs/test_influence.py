"""Influence graphs of small rule-based worlds whose true structure is planted."""

import csv

import networkx as nx
import pytest

from townsim import Character, Influence, Run, Simulation, UsageError, World, action, private
from townsim.worlds.commons import Lake

FOLLOWERS = [f"follower{i}" for i in range(8)]
HERMITS = {"hermit0", "hermit1", "hermit2"}


class Walker(Character):
    heading: float = 0.0
    mood: float = 0.0
    watches: list["Walker"] = []

    @action
    def turn_to(self, heading: float) -> None:
        self.heading, self.mood = heading, heading / 2

    def routine(self) -> str:
        # The hermits read more of each other than anyone reads of the leader.
        seen = "w.heading + w.mood" if "hermit" in self.name else "w.heading"
        return f"me.turn_to(random.random() + sum({seen} for w in me.watches) / 9)"


class Herd(World):
    """No one sends a message. All followers watch Lena, and half of them a neighbour too."""

    walkers: list[Walker] = []

    def setup(self, agents: int = 12) -> None:
        lena, flock = Walker(name="lena"), [Walker(name=name) for name in FOLLOWERS]
        hermits = [Walker(name=name) for name in sorted(HERMITS)]
        for i, each in enumerate(flock):
            each.watches = [lena, flock[i - 1]] if i % 2 else [lena]
        for each in hermits:
            each.watches = [other for other in hermits if other is not each]
        self.walkers = [*hermits, *flock, lena]


class Runner(Character):
    token: int = 0
    mood: str = "calm"
    letters: list[str] = private(default=[])
    clue: int = private(default=0)

    @action
    def take(self, token: int) -> None:
        self.token = token

    @action
    def write(self, to: "Runner", words: str) -> None:
        to.letters.append(words)
        to.clue += 1
        self.mood = "glad to have written"

    @action
    def sign(self) -> None:
        self.world.book.append(self.name)

    def observe(self) -> str:
        return f"{self.mood} {list(self.letters)} {self.clue} {self.world.flag}"

    def routine(self) -> str:
        return self.world.script.get((self.world.tick, self.name), "")


class Relay(World):
    flag: int = 0
    book: list[str] = []
    script: dict[tuple[int, str], str] = {}
    team: dict[str, Runner] = {}

    def setup(self, agents: int = 5) -> None:
        self.team = {name: Runner(name=name) for name in [*"abcd", "=1+1\x07"]}


def played(folder, world, ticks, **settings):
    with Simulation(world, backend="inline", out=folder / "run.db", settings=settings) as sim:
        sim.run(ticks)
    return Run.open(sim.path)


@pytest.fixture(scope="module")
def herd(tmp_path_factory):
    return played(tmp_path_factory.mktemp("herd"), Herd, 12)


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    """After the flag goes up, a token goes from a to b to c. Then two write to d."""
    script = {
        (1, "b"): "me.take(1)",
        (2, "a"): "me.take(7)",
        (3, "b"): "me.take(world.team['a'].token)",
        (4, "=1+1\x07"): "world.team['a'].token",
        (5, "c"): "me.take(world.team['b'].token)",
        (6, "c"): "world.team['b'].token",
        (7, "a"): "me.write(world.team['d'], 'meet me at the mill')",
        (8, "b"): "me.write(world.team['d'], 'do not trust her')",
        (9, "d"): "world.team['a'].mood",
    }
    out = tmp_path_factory.mktemp("relay") / "run.db"
    with Simulation(Relay, backend="inline", out=out, settings={"script": script}) as sim:
        sim.run(1)
        sim.world.flag = 1
        sim.run(8)
    return Run.open(out)


def test_it_finds_the_planted_leader(herd):
    graph = herd.influence()
    first, second = graph.leaders()[:2]
    assert isinstance(graph, nx.DiGraph) and isinstance(graph, Influence)
    assert set(graph.successors("lena")) == set(FOLLOWERS)
    assert (first["agent"], first["followers"], first["taken"]) == ("lena", 8, 0)
    assert first["score"] > 5 * second["score"]


def test_it_finds_the_isolated_group(herd):
    graph = herd.influence()
    assert graph.isolated() == [HERMITS]
    assert HERMITS in graph.communities()


def test_coordination_without_messages_is_all_environment(herd):
    assert herd.influence().channels() == {"talk": 0.0, "environment": 1.0}


def test_ranges_of_ticks_add_up_to_the_whole(herd):
    whole, early, late = herd.influence(), herd.influence(end=4), herd.influence(5)
    assert early.size("weight") + late.size("weight") == whole.size("weight")
    assert max(tick for *_, tick in early.edges(data="last_tick")) == 4
    assert min(tick for *_, tick in late.edges(data="first_tick")) == 5


@pytest.mark.parametrize("fields", ["mood", ["Walker.mood"]])
def test_one_field_gives_its_own_graph(herd, fields):
    graph = herd.influence(fields=fields)
    assert {name for edge in graph.edges for name in edge} == HERMITS
    assert graph.by_field() == {"Walker.mood": herd.influence().by_field()["Walker.mood"]}


def test_a_write_counts_once_however_often_it_is_read(relay):
    assert relay.influence()["b"]["c"]["weight"] == 1


def test_only_those_who_then_act_are_influenced(relay):
    assert "orchestrator" not in relay.influence()
    assert list(relay.influence(end=2, outside=True).edges) == [("orchestrator", "a")]


def test_letters_are_talk_and_each_is_credited_to_its_writer(relay):
    graph = relay.influence(9)
    assert graph.graph["talk_fields"] == "Runner.letters"
    assert {key: graph["a"]["d"][key] for key in ("talk", "environment")} == {
        "talk": 1,
        "environment": 1,  # her mood: a sentence too, but the world's and not her own
    }
    assert graph["b"]["d"]["talk"] == 2  # his letter, and the clue that came with it


def test_to_send_a_letter_is_not_to_read_the_others(relay):
    assert not relay.influence(8, 8).edges


def test_adding_to_a_shared_list_counts_as_reading_it_only_for_one_who_looks(tmp_path):
    script = {(1, "a"): "me.sign()", (2, "b"): "me.sign()", (3, "c"): "len(world.book); me.sign()"}
    assert list(played(tmp_path, Relay, 3, script=script).influence().edges) == [("b", "c")]


def test_what_passes_through_step_goes_by_way_of_the_world(tmp_path):
    run = played(tmp_path, Lake, 3, discussion=False)
    graph = run.influence(outside=True)
    assert not run.influence().edges
    assert nx.shortest_path(graph, "fisher1", "fisher2") == ["fisher1", "world", "fisher2"]
    assert graph.channels()["environment"] == 1
    ask = next(change["entry"] for change in run.changes(1) if change["field"] == "asked")
    assert (run.influence().spread(ask).share, graph.spread(ask).share) == (0, 1)


def test_a_graph_that_is_empty_without_the_orchestrator_says_so(relay, caplog):
    assert relay.influence().edges and not caplog.text
    assert not relay.influence(end=2).edges
    assert "1 of the agents acted on writes of the orchestrator" in caplog.text


def test_talk_can_be_named(relay):
    assert relay.influence(9, talk="mood").channels()["talk"] == pytest.approx(1 / 3)
    assert relay.influence(9, talk=[]).channels()["talk"] == 0


def test_a_write_spreads_from_hand_to_hand(relay):
    spread = relay.influence(end=6).spread("a.token")
    assert [tuple(each.values()) for each in spread.reached] == [
        ("b", 3, 1, "a"),
        ("=1+1\x07", 4, 1, "a"),
        ("c", 5, 2, "b"),
    ]
    assert (spread.author, spread.tick, spread.share, spread.hops) == ("a", 2, 0.75, 2)
    assert spread.by_tick() == {3: 1, 4: 2, 5: 3}
    assert (spread.ticks_to(0.5), spread.ticks_to(1)) == (2, None)
    with pytest.raises(UsageError, match="at most 1"):
        spread.ticks_to(50)
    assert relay.influence(end=6).spread(spread.entry) == spread


def test_spread_keeps_to_the_graph_s_fields(relay):
    assert relay.influence().spread("a.token").share == 1
    assert relay.influence(fields="token").spread("a.token").share == 0.75


def test_nothing_spreads_backwards_in_time(tmp_path):
    script = {
        (1, "b"): "me.take(1)",
        (2, "a"): "me.take(7)",
        (3, "b"): "world.team['a'].token",
        (4, "c"): "world.team['b'].token",
    }
    spread = played(tmp_path, Relay, 4, script=script).influence().spread("a.token")
    assert [each["agent"] for each in spread.reached] == ["b"]


def test_graphml_reads_back_the_same(herd, relay):
    graph = herd.influence()
    again = nx.read_graphml(graph.to_graphml("herd.graphml"))
    assert dict(again.edges) == dict(graph.edges) and set(again) == set(graph)
    assert "=1+1\\x07" in nx.read_graphml(relay.influence().to_graphml("relay.graphml"))


def test_csv_has_a_row_for_each_edge_and_no_formula(relay):
    graph = relay.influence()
    with graph.to_csv("edges.csv").open(newline="") as file:
        rows = {(row["source"], row["target"]): row for row in csv.DictReader(file)}
    assert len(rows) == len(graph.edges)
    assert rows["a", "'=1+1\x07"]["Runner.token"] == "1"
    with pytest.raises(UsageError, match="edges.csv exists"):
        graph.to_csv("edges.csv")
    graph.to_csv("edges.csv", overwrite=True)


def test_the_analyses_work_on_a_subgraph(herd):
    assert herd.influence().subgraph(HERMITS).communities() == [HERMITS]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda run: run.influence(fields="headng"), "Did you mean heading?"),
        (lambda run: run.influence(talk="Walker.mod"), "Did you mean Walker.mood?"),
        (lambda run: run.influence(end=13), "has ticks 0 to 12"),
        (lambda run: run.influence(5, 4), "after its end"),
        (lambda run: run.influence().spread(10**6), "no cell with the number"),
        (lambda run: run.influence().spread("lina.heading"), "Did you mean lena?"),
        (lambda run: run.influence().copy().spread("lena.heading"), "not a copy"),
    ],
)
def test_a_mistake_is_named(herd, mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake(herd)
