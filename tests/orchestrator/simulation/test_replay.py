import importlib
import sys
from pathlib import Path

import barter
import pytest
from barter import Fair, scripted

from townsim import Limits, Run, Simulation, WorldError
from townsim.orchestrator.simulation.world_loader import find_world


def test_a_run_replays_on_any_backend_without_changing_its_file(backend):
    with Simulation(
        Fair, model={"t0": scripted()}, backend="process", limits=Limits(time=0.3)
    ) as sim:
        sim.run(3)
        sim.world.traders[0].friends.add("x")
        assert sim.runtime.execute("fair.note = 'no'\nwhile True: pass").error.kind == "Timeout"
        summary = sim.run(3)
    before = sim.path.read_bytes()
    replay = Simulation.replay(sim.path, backend=backend)
    assert (replay.ok, replay.notes) == (True, [])
    assert (replay.ticks, replay.cells, replay.state_hash) == (6, summary.cells, summary.state_hash)
    assert sim.path.read_bytes() == before


def test_a_cell_that_was_not_deterministic_is_named():
    with Simulation(Fair, backend="inline") as sim:
        sim.at(3, "fair.luck = random.SystemRandom().random()")
        sim.run(5)
    replay = Simulation.replay(sim.path, backend="inline")
    difference = replay.difference
    assert (difference.tick, difference.author, difference.field) == (
        3,
        "orchestrator",
        "fair.luck",
    )
    assert replay.ticks == 2


@pytest.fixture
def market(tmp_path, monkeypatch):
    """The world in a file of the test's own, and a way to edit that file."""
    path = tmp_path / "market.py"
    path.write_text(Path(barter.__file__).read_text())
    monkeypatch.syspath_prepend(tmp_path)

    def edit(old, new):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    yield edit, lambda: importlib.import_module("market").Fair
    sys.modules.pop("market", None)


@pytest.mark.parametrize("backend", ["inline", "process"])
@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ("to.coins += coins", "to.coins += coins + (self.world.tick > 1)", ".coins"),
        ("else 1})", "else 1 + (self.world.tick > 1)})", "routine"),
    ],
)
def test_edited_code_is_named_where_it_first_matters(market, old, new, field, backend):
    edit, world = market
    with Simulation(world(), backend="inline") as sim:
        sim.run(4)
    edit(old, new)
    replay = Simulation.replay(sim.path, backend=backend)
    assert replay.difference.tick == 2
    assert field in replay.difference.field
    assert "market.py differs" in replay.notes[0]
    assert Simulation.replay(sim.path, backend=backend, stored=True).ok


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_the_stored_code_serves_when_the_file_is_gone(market, backend, tmp_path):
    with Simulation(market[1](), backend="inline") as sim:
        sim.run(2)
    (tmp_path / "market.py").unlink()
    del sys.modules["market"]
    assert Simulation.replay(sim.path, backend=backend).ok
    with Simulation.resume(sim.path, backend=backend) as sim:
        assert sim.run(1).failed_cells == 0
        assert sim.runtime.retrieve("fair").metrics() == sim.summary.metrics


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_run_that_a_bug_stopped_goes_on_with_the_mended_file(market, backend):
    edit, world = market
    edit("= random.random()", "= 1 / (3 - self.tick)")
    with Simulation(world(), backend=backend) as sim, pytest.raises(WorldError):
        sim.run(5)
    edit("1 / (3 - self.tick)", "1 / ((3 - self.tick) or 4)")
    with Simulation.resume(sim.path, backend=backend) as sim, pytest.raises(WorldError):
        sim.run()
    with Simulation.resume(sim.path, world="market.py", backend=backend) as sim:
        assert sim.run(1).cells == 9
        assert sim.world.luck == 0.25
    with Simulation.resume(sim.path, backend=backend) as sim:
        assert sim.run(2).ticks == 5
    assert Simulation.replay(sim.path, backend=backend, stored=True).ok


@pytest.fixture
def revised(market):
    """A run whose code was replaced after tick 2 of 4."""
    edit, world = market
    with Simulation(world(), backend="process") as sim:
        sim.run(2)
    edit("= random.random()", "= 7.0")
    with Simulation.resume(sim.path, world="market.py", backend="process") as sim:
        sim.run(2)
    return sim.path


def test_a_fork_from_before_new_code_keeps_its_code_when_it_is_resumed(revised, caplog):
    with Simulation.fork(revised, 1, backend="process") as sim:
        unbroken = sim.run().state_hash
    assert "new code at tick 2" in caplog.text
    with Simulation.fork(revised, 1, backend="process") as sim:
        sim.run(2)
    with Simulation.resume(sim.path, backend="process") as sim:
        assert sim.run(1).state_hash == unbroken


def test_a_run_that_was_given_new_code_replays_as_it_was_stored(revised):
    replay = Simulation.replay(revised, backend="process", stored=True)
    assert (replay.difference, replay.ticks) == (None, Run.open(revised).ticks()[-1]["tick"])


COUNTER = """
from townsim import Character, World

class Counter(World):
    total: int = 0
    people: list[Character] = []
    {field}

    def setup(self, agents):
        self.people = [Character(name="ada")]

    def step(self):
        self.total += {step}
"""


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_each_tick_is_replayed_with_the_code_that_it_had(backend, caplog):
    def written(name, step, field=""):
        Path(name).write_text(COUNTER.replace("{field}", field).replace("{step}", step))
        return name

    world = find_world(written(f"counter_{backend}.py", "1"))
    with Simulation(world, agents=1, backend=backend, out="a.db") as sim:
        sim.run(2)
    mends = [("10",), ("self.pace", "pace: int = 100")]
    for number, mend in enumerate(mends):
        with Simulation.resume(
            "a.db", world=written(f"m{number}.py", *mend), backend=backend
        ) as sim:
            sim.run(2)
    with Simulation.fork("a.db", 3, world="m1.py", backend=backend, out="fork.db") as fork:
        fork.run(1)
        assert fork.world.total == 112
    caplog.clear()
    for path, ticks in (("a.db", 6), ("fork.db", 4)):
        for stored in (True, False):
            replay = Simulation.replay(path, stored=stored, backend=backend)
            assert (replay.difference, replay.ticks, replay.notes) == (None, ticks, [])
    assert not caplog.records
    edited = Simulation.replay("a.db", world="m0.py", backend=backend)
    assert edited.difference.tick == 1
    assert "new code at tick 4" in edited.notes[-1]
