"""Forks that leave something out, and the comparison of two runs."""

import math

import pytest
from barter import Fair, scripted
from sample_worlds import Auction, Farmer, Village

from townsim import Run, Simulation, UsageError, compare


class Rumour(Village):
    """farmer0 speaks once, in tick 2. Whoever finds the board written on pays farmer0."""

    lost: float = math.nan

    def setup(self, agents=3):
        self.farmers = [Gossip(name=f"farmer{i}") for i in range(agents)]


class Gossip(Farmer):
    def routine(self):
        if self.name == "farmer0":
            return "me.say('pay me')" if self.world.tick == 2 else "world.weather"
        return "me.give(world.farmers[0], 1)" if self.world.board else "world.weather"


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    with Simulation(Rumour, backend="inline", out=tmp_path_factory.mktemp("p") / "a.db") as sim:
        sim.at(3, "world.prices['egg'] = 2")
        sim.run(4)
        sim.world.weather = "rain"
        sim.run(1)
    return sim.path


def fork(path, tick=None, **options):
    with Simulation.fork(path, tick, backend="inline", **options) as sim:
        sim.run()
    return sim.path


def test_without_one_cell_what_it_caused_is_gone(parent):
    child = fork(parent, without_cell=Run.open(parent).why("world.board").entry)
    found = compare(parent, child)
    assert (found.first_tick, found.tick, Run.open(child).settings["parent_tick"]) == (2, 5, 1)
    assert list(map(str, found.first_fields)) == ["rumour.board: ['farmer0: pay me'] → []"]
    coins = {f.entity: (f.parent, f.fork) for f in found.fields if f.field == "coins"}
    assert coins == {"farmer0": (16, 10), "farmer1": (7, 10), "farmer2": (7, 10)}
    assert [(m.name, m.first_tick, m.parent, m.fork) for m in found.metrics] == [
        ("richest", 3, 16, 10)
    ]
    assert [(m.widest_gap, m.widest_tick) for m in found.metrics] == [(-6, 5)]
    assert not compare(parent, child, 1).fields and compare(parent, child, 1).first_tick is None
    assert Simulation.replay(child, backend="inline").ok
    assert compare(child, fork(child, 0)).first_tick is None


@pytest.mark.parametrize(("field", "tick"), [("prices", 3), ("weather", 5)])
def test_an_intervention_or_an_edit_can_be_left_out(parent, field, tick):
    found = compare(parent, fork(parent, without_cell=Run.open(parent).why(f"world.{field}").entry))
    assert (found.first_tick, [f.field for f in found.fields], found.metrics) == (tick, [field], [])


def test_an_agent_stays_out_after_a_resume_and_only_from_the_branch_on(parent):
    with Simulation.fork(parent, 3, without_agent="farmer1", backend="inline") as sim:
        sim.run(1)
    with Simulation.resume(sim.path, backend="inline") as sim:
        sim.run(3)
    assert [c["tick"] for c in Run.open(sim.path).cells() if c["author"] == "farmer1"] == [1, 2, 3]
    found = compare(parent, sim.path)
    assert (found.first_tick, found.tick, found.fork_ticks) == (4, 5, 7)


def test_a_later_step_of_a_turn_is_left_out_and_the_earlier_one_stays():
    with Simulation(Fair, model=scripted(), seed=3, backend="inline") as sim:
        sim.run(6)
    seen, cells = set(), Run.open(sim.path).cells()
    second = next(c for c in cells if (k := (c["tick"], c["author"])) in seen or seen.add(k))
    child = Run.open(fork(sim.path, 0, without_cell=second["number"], model=scripted())).cells()
    at = cells.index(second)
    assert child[:at] == cells[:at] and "left out" in child[at]["code"]


def test_without_the_winning_sealed_bid_another_wins():
    with Simulation(Auction, backend="inline") as sim:
        sim.run(5)
        winner = sim.world.winner
    child = fork(sim.path, without_cell=Run.open(sim.path).why(f"{winner}.offer").entry)
    [change] = [f for f in compare(sim.path, child).fields if f.field == "winner"]
    assert change.parent == winner and change.fork not in ("", winner)


def test_entities_are_matched_by_name_though_their_numbers_differ(parent):
    add = "world.farmers.append(type(world.farmers[0])(name={!r}))".format
    one, two = fork(parent, 4, do=add("zoe")), fork(parent, 4, do=[add("yan"), add("zoe")])
    told = list(map(str, compare(one, two, 5).fields))
    assert "yan is only in the fork" in told and not [line for line in told if line[:3] == "zoe"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs a tick"),
        ({"without_cell": 10**30}, "no cell"),
        ({"without_cell": 2}, "only a cell"),
        ({"without_cell": "7"}, "a cell's number"),
        ({"without_agent": "farmr1"}, "Did you mean farmer1"),
        ({"without_agent": "farmer1", "tick": 5}, "no turn after tick 5"),
    ],
)
def test_what_cannot_be_left_out_is_refused(parent, options, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        fork(parent, **options)
    assert not list(tmp_path.iterdir())


def test_a_cell_before_the_branch_is_refused(parent):
    with pytest.raises(UsageError, match="branch from tick 1 or earlier"):
        fork(parent, 2, without_cell=Run.open(parent).why("world.board").entry)


def test_an_open_run_goes_wherever_its_path_does(parent):
    run = Run.open(parent)
    child = Run.open(fork(run, 2))
    assert (compare(run, child).first_tick, child.settings["parent"]) == (None, str(parent))
    assert Simulation.replay(child, backend="inline").ok
    with Simulation.resume(child, backend="inline") as sim:
        assert (sim.path, sim.run(1).ticks) == (child.path, 6)
