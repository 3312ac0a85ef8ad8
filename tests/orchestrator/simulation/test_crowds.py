"""A tick costs what acts in it, and those who wait lose nothing by it."""

import sys

import pytest
from crowd_worlds import Crowd, Hill

from townsim import Run, ScriptedModel, Simulation
from townsim.kernel.simulation import scenes
from townsim.storage.scenes import read_scenes


def calls_in_a_tick(agents, **options):
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += event == "call"

    with Simulation(Crowd, agents=agents, backend="inline", **options) as sim:
        sim.runtime._client.engine.automatic_checkpoints = False
        sim.run(2)
        sys.setprofile(note)
        try:
            sim.run(2)
        finally:
            sys.setprofile(None)
    return count


def test_a_tick_runs_no_more_code_among_four_times_as_many():
    assert calls_in_a_tick(2400) < 1.2 * calls_in_a_tick(600)
    model = ScriptedModel(lambda request: "```python\nme.give(me, 0)\n```")
    assert calls_in_a_tick(2400, model=model) < 1.2 * calls_in_a_tick(600, model=model)


def test_a_session_is_opened_when_it_is_first_needed_even_after_a_resume():
    with Simulation(Crowd, agents=50, backend="inline") as sim:
        sim.run(2)
        assert list(sim.runtime._client.engine.backend._kernel.sessions.all) == ["orchestrator"]
    with Simulation.resume(sim.path, backend="inline") as resumed:
        assert resumed.runtime.session("g41").execute("me.name").output == "'g41'\n"
        assert "You are g42" in resumed.prompt("g42").messages[0].content


def test_a_function_chooses_the_models_of_those_who_have_yet_to_act():
    with Simulation(Crowd, agents=50, model=lambda character: None, backend="inline") as sim:
        sim.run(1)
    with Simulation.resume(sim.path, backend="inline") as resumed:
        resumed.run(3)
    assert len({cell["author"] for cell in Run(sim.path).cells()}) > 10


@pytest.mark.parametrize("names", [10**6, 12])
def test_a_scene_that_is_kept_up_equals_one_that_is_drawn_afresh(names, monkeypatch):
    monkeypatch.setattr(scenes, "LARGE", 3)
    seen, came_as_changes = [], []

    def compare(report):
        kernel = sim.runtime._client.engine.backend._kernel
        builder = scenes.SceneBuilder(kernel.hooks.roster.census)
        assert report.scene == builder.build(kernel.store.world.scene())
        came_as_changes.append(sim._records.status.metrics.positions_changes is not None)
        seen.append({name: list(at) for name, at in report.scene.positions.items()})

    with Simulation(Hill, agents=20, settings={"names": names}, backend="inline") as sim:
        sim.run(30, on_tick=compare)
    with Simulation.fork(sim.path, 29, backend="inline") as sim:
        del seen[-1]
        sim.run(6, on_tick=compare)
        stored = read_scenes(sim._records.file.query("SELECT tick, scene FROM ticks ORDER BY 1"))
    assert [scene["positions"] for tick, scene in stored if tick] == seen
    assert came_as_changes.count(True) > 5
