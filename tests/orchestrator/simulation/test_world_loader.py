import importlib
import sys

import pytest

from townsim import Simulation, World, WorldError, action

SOURCE = """
import random
from townsim import World

SALT = random.random()

class Late(World):
    luck: float = 0.0
    def setup(self, agents):
        self.luck = random.random()

Late.metrics = lambda self: {"luck": self.luck}
"""


def test_what_a_world_s_file_does_on_import_is_no_part_of_its_setup(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    world = importlib.import_module("late").Late
    metrics = []
    for backend in ("inline", "process"):
        with Simulation(world, backend=backend) as sim:
            metrics.append(sim.summary.metrics)
    del sys.modules["late"]
    assert metrics[0] == metrics[1] != {}


COUNTING = """
import itertools
from townsim import World

IDS = itertools.count()

class Counting(World):
    last: int = 0
    def step(self):
        self.last = next(IDS)
"""


def test_a_module_s_own_state_survives_a_resume(tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text(COUNTING)
    monkeypatch.syspath_prepend(tmp_path)
    with Simulation(importlib.import_module("counting").Counting, backend="process") as sim:
        sim.run(3)
    del sys.modules["counting"]
    with Simulation.resume(sim.path, backend="process") as sim:
        sim.run(1)
        assert sim.world.last == 3


def test_a_misspelt_annotation_stops_the_setup():
    class Library(World):
        @action
        def lend(self, book: "Bok") -> None: ...  # noqa: F821

    with pytest.raises(WorldError, match="book in lend.*Bok"):
        Simulation(Library, backend="inline")
