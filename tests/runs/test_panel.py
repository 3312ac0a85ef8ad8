"""A panel says when it lacks values that the world had."""

from pathlib import Path

from townsim import Run, Simulation
from townsim.orchestrator.simulation.world_loader import find_world

WORLD = """
from townsim import Character, World

class Hen(Character):
    eggs: int = 0
    # more

class Coop(World):
    hens: list[Hen] = []

    def setup(self, agents):
        self.hens = [Hen(name="ada"), Hen(name="bo")]
"""


def test_a_field_that_was_added_in_mid_run_is_named(caplog):
    Path("growing_coop.py").write_text(WORLD)
    with Simulation(find_world("growing_coop.py"), backend="inline") as sim:
        sim.run(1)
    Path("growing_coop.py").write_text(WORLD.replace("# more", "age: int = 1"))
    with Simulation.resume(sim.path, world="growing_coop.py", backend="inline") as sim:
        sim.world.hens[0].age = 2
        sim.run(1)
    assert (len(Run.open(sim.path).panel("eggs")), caplog.text) == (6, "")
    assert [row["age"] for row in Run.open(sim.path).panel("age")] == [2]
    assert "Hen gained the field age in mid-run" in caplog.text
