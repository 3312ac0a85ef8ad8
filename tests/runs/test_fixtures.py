"""Files of every format still work. Nothing here depends on how prompts are worded."""

import json
import shutil
from pathlib import Path

import pytest

from townsim import Run, ScriptedModel, Simulation
from townsim.runs.database import FORMAT

FOLDER = Path(__file__).parent / "fixtures"


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def expected(request):
    """What is known of the file, which is now old.db."""
    shutil.copy(FOLDER / f"format-{request.param}.db", "old.db")
    return json.loads((FOLDER / f"format-{request.param}.json").read_text())


def players(expected):
    model = ScriptedModel(lambda request: expected["reply"])
    return model, {"ada": model, "bo": model}


def test_an_old_file_opens(expected):
    run, tick = Run.open("old.db"), expected["ticks"]
    assert run.ticks()[-1]["state_hash"] == expected["hash"]
    coins = {e["name"]: e["coins"] for e in run.state(tick) if e["class"] == "Trader"}
    assert coins == expected["coins"]
    assert run.metrics()[tick]["richest"] == max(coins.values())
    assert [cell["author"] for cell in run.cells() if not cell["ok"]] == ["cy"]
    assert len(run.calls()) == expected["calls"]
    assert any("def pick" in message["content"] for message in run.prompt(expected["calls"]))
    assert run.why("ada.friends").code == "me.give(pick(), 1)"


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_an_old_file_replays(expected, backend):
    replay = Simulation.replay("old.db", backend=backend)
    assert (replay.difference, replay.state_hash) == (None, expected["hash"])


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_an_old_file_resumes_in_the_tick_that_was_cut_short(expected, backend, caplog):
    model, cast = players(expected)
    with Simulation.resume("old.db", model=cast, backend=backend) as sim:
        assert sim.run().state_hash == expected["final_hash"]
    assert len(model.requests) == expected["calls_left"]
    assert not caplog.records
    assert Simulation.replay("old.db", backend=backend).ok


def test_an_old_file_forks(expected):
    with Simulation.fork("old.db", 1, model=players(expected)[1], backend="process") as sim:
        assert sim.run().state_hash == expected["final_hash"]
