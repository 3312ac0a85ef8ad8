"""A run in which nobody could play fails with the cause, and goes on once that is mended."""

import pytest
from barter import Fair, scripted

from townsim import Character, ModelError, Run, ScriptedModel, Simulation, World, WorldError


def refuse(request):
    raise ModelError("HTTP 400: no such parameter")


@pytest.mark.parametrize("schedule", ["lockstep", "sequential", "free"])
def test_a_run_whose_calls_all_fail_raises_and_resumes_with_its_tick_still_to_play(schedule):
    options = {"backend": "inline", "schedule": schedule}
    with Simulation(Fair, model=scripted(), **options) as sim:
        unbroken = sim.run(1)
    with (
        Simulation(Fair, model=ScriptedModel(refuse), out="a.db", **options) as sim,
        pytest.raises(ModelError, match="no call has succeeded: HTTP 400"),
    ):
        sim.run(1)
    with Simulation.resume("a.db", model=scripted(), backend="inline") as sim:
        summary = sim.run()
    assert (summary.ticks, summary.problems, summary.cells) == (1, 0, unbroken.cells)
    assert schedule == "free" or summary.state_hash == unbroken.state_hash
    assert sum(call["error"] is not None for call in Run.open("a.db").calls()) == 3
    assert Simulation.replay("a.db", backend="inline").ok


def test_a_long_run_stops_early_and_one_model_that_replies_keeps_it_going():
    with Simulation(Fair, model=ScriptedModel(refuse), backend="inline") as sim:
        with pytest.raises(ModelError):
            sim.run(1000)
        assert sim.tick == 3
    cast = {"t0": scripted(), "t1": ScriptedModel(refuse)}
    with Simulation(Fair, model=cast, backend="inline") as sim:
        assert sim.run(12).problems == 12


class Sleeper(Character):
    def observe(self):
        return str(1 / self.world.light)

    def routine(self):
        return f"x = {1 / self.world.light}"


class Cellar(World):
    light: int = 0
    people: list[Sleeper] = []

    def setup(self, agents):
        self.people = [Sleeper(name="ada"), Sleeper(name="bo")]


@pytest.mark.parametrize("has_model", [False, True])
def test_a_run_in_which_every_hook_raises_fails_and_then_tries_them_again(has_model):
    model = ScriptedModel(lambda request: "```python\nx = 1\n```") if has_model else None
    with Simulation(Cellar, model=model, backend="inline") as sim:
        with pytest.raises(WorldError, match="no agent could act: .*ZeroDivisionError"):
            sim.run(1)
        sim.world.light = 1
        summary = sim.run()
    assert (summary.ticks, summary.cells, summary.problems) == (1, 2, 0)
    assert Simulation.replay(sim.path, backend="inline").ok


def test_a_world_that_is_done_early_does_not_hide_the_failure():
    class Brief(Cellar):
        def done(self):
            return self.tick == 1

    with Simulation(Brief, backend="inline") as sim, pytest.raises(WorldError, match="no agent"):
        sim.run(50)
