"""What a world's docstring says of its metrics."""

import pytest

from townsim import Run, Simulation, World
from townsim.orchestrator.simulation.metric_descriptions import metric_descriptions
from townsim.worlds.commons import Lake
from townsim.worlds.feed import Feed
from townsim.worlds.naming import Naming
from townsim.worlds.town import Town


class Pond(World):
    def metrics(self):
        """The state of the pond.

        Returns:
            stock: The fish in it, in this ratio:
                caught: left.
            - `mean depth`: In metres.

            Nothing else.
        """
        return {"stock": 1, "mean depth": 2}


class Tarn(Pond):
    def metrics(self):
        """mean depth: In feet."""
        return super().metrics()


def test_descriptions_are_inherited_and_reach_a_fork():
    with Simulation(Tarn, backend="inline") as sim:
        sim.run(1)
    with Simulation.fork(sim.path, 0, backend="inline") as fork:
        pass
    assert Run.open(fork.path).settings["metric_descriptions"] == {
        "stock": "The fish in it, in this ratio: caught: left.",
        "mean depth": "In feet.",
    }
    assert metric_descriptions(Pond)["mean depth"] == "In metres."


@pytest.mark.parametrize("world", [Town, Lake, Naming, Feed])
def test_a_bundled_world_describes_every_metric(world):
    with Simulation(world, agents=6, backend="inline") as sim:
        metrics = sim.run(0).metrics
    assert metrics and metrics.keys() <= metric_descriptions(world).keys()
