import importlib
import sys

from townsim import Simulation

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
