"""Features in seeded combinations: the file holds the live state, and every way to run agrees.

TOWNSIM_TEST_SEEDS=200 tries more of them.
"""

import os
import random

import pytest
from combined_world import Club, recorded_picture
from sample_worlds import code

from townsim import Run, ScriptedModel, Simulation

TICKS = 6


def hashes(path):
    return [tick["state_hash"] for tick in Run.open(path).ticks()]


@pytest.mark.parametrize("seed", range(int(os.environ.get("TOWNSIM_TEST_SEEDS", 6))))
def test_an_unbroken_run_its_file_its_resumes_its_fork_and_its_replay_agree(seed, caplog):
    rng = random.Random(seed)
    switches = ("final", "functions", "referee", "leaving", "simultaneous")
    settings = {name: rng.random() < 0.5 for name in switches} | {"rounds": rng.choice([1, 2])}
    schedule = "lockstep" if settings["simultaneous"] else rng.choice(["lockstep", "sequential"])
    model = ScriptedModel(lambda x: "Fair." if x.purpose == "query" else code("me.play()"))
    opening = {"model": {"world": model, "m1": model}, "backend": "inline"}
    options = {"settings": settings, "schedule": schedule, "seed": seed, "max_steps": 1, **opening}

    with Simulation(Club, out="whole.db", **options) as sim:
        pictures = [sim.run(1) and sim.world.picture() for _ in range(TICKS)]
    run = Run.open("whole.db")
    errors = {cell["error"].split(".")[0] for cell in run.cells() if cell["error"]}
    assert all("change of mind" in error or "solvent" in error for error in errors), errors
    assert [recorded_picture(run.state(tick + 1)) for tick in range(TICKS)] == pictures

    Simulation(Club, out="parts.db", record=rng.choice(["full", "light"]), **options).close()
    for ticks in (1, 2, TICKS - 3):
        with Simulation.resume("parts.db", **opening) as sim:
            sim.run(ticks)
    with Simulation.fork("parts.db", rng.randrange(TICKS), out="fork.db", **opening) as sim:
        sim.run()
    assert hashes("parts.db") == hashes("fork.db") == hashes("whole.db")
    for path in ("parts.db", "fork.db"):
        assert [recorded_picture(Run.open(path).state(n + 1)) for n in range(TICKS)] == pictures
    assert Simulation.replay("fork.db", backend="inline").difference is None
    assert [text for text in caplog.messages if "final=True" not in text] == []
