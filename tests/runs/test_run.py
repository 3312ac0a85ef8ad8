import fcntl
import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import barter
import pandas as pd
import pytest
from barter import Fair, scripted

from townsim import Run, ScriptedModel, Simulation, UsageError
from townsim.runs.report.run_data import run_data


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    out = tmp_path_factory.mktemp("recorded") / "run.db"
    model, states = scripted(), {}
    with Simulation(
        Fair, model={"t0": model}, seed=2, context=100_000, backend="inline", out=out
    ) as sim:
        sim.at(3, "fair.sky = type(fair.sky).RAIN")
        for tick in range(1, 31):
            sim.run(1)
            states[tick] = sim.runtime.retrieve("fair")
    return Run.open(out), model.requests, states


@pytest.mark.parametrize("tick", [1, 3, 24, 25, 26, 30])
def test_the_state_at_a_tick_is_what_the_world_was(recorded, tick):
    run, _, states = recorded
    world, *others = run.state(tick)
    fair = states[tick]
    assert (world["tick"], world["luck"], world["sky"]) == (tick, fair.luck, fair.sky.name)
    by_name = {record["entity"]: record for record in others}
    assert len(by_name) == len(fair.traders) + len(fair.receipts)
    assert [by_name[name]["coins"] for name in world["receipts"]] == [
        r.coins for r in fair.receipts
    ]
    for trader in fair.traders:
        record = by_name[trader.name]
        assert (record["coins"], record["friends"]) == (trader.coins, trader.friends)


def test_reading_unpickles_and_imports_nothing(recorded, monkeypatch):
    monkeypatch.setitem(sys.modules, "barter", None)
    monkeypatch.setattr("townsim.kernel.serialization.pickling.Unpickler.__init__", None)
    run = recorded[0]
    for records in (
        run.cells(),
        run.changes(),
        run.reads(),
        run.metrics(),
        run.state(),
        run.calls(),
    ):
        assert len(pd.DataFrame(records)) == len(records) > 0
    assert list(pd.DataFrame(run.metrics())) == ["tick", "richest"]
    assert "class Fair(World)" in run.sources()["barter"]
    assert run.settings["seed"] == 2


def test_each_prompt_comes_back_whole_though_history_is_stored_once(recorded):
    run, requests, _ = recorded
    calls = run.calls()
    prompts = [[(m["role"], m["content"]) for m in run.prompt(call["id"])] for call in calls]
    assert prompts == [[(m.role, m.content) for m in request.messages] for request in requests]
    with closing(sqlite3.connect(run.path)) as db:
        assert db.execute("SELECT count(*) FROM messages").fetchone()[0] == 2 * len(calls)


def test_plain_sql_reads_a_run_that_is_going():
    with Simulation(Fair, model=scripted(), backend="inline") as sim:
        sim.at(2, 'fair.note = "it\'s 2"')
        sim.run(2)
        with closing(sqlite3.connect(sim.path)) as db:
            change = db.execute(
                "SELECT tick, author, entity, old, new FROM changes WHERE field = 'note' AND tick"
            ).fetchall()
            assert change == [(2, "orchestrator", "fair", "", "it's 2")]
            assert db.execute("SELECT count(*) FROM cells").fetchone()[0] == sim.summary.cells
            assert db.execute("SELECT 1 FROM reads WHERE writer = 'orchestrator'").fetchone()
            tokens = "SELECT sum(prompt_tokens + completion_tokens) FROM replies"
            assert db.execute(tokens).fetchone()[0] == sim.summary.usage.tokens


def test_why_leads_from_a_cell_to_the_write_that_its_author_had_observed(recorded):
    write = recorded[0].why("t1.friends", 30, depth=0)
    assert (write.author, write.causes) == ("t1", [])
    with Simulation(Fair, agents=1, backend="inline") as sim:
        sim.at(2, "fair.sky = type(fair.sky).RAIN")
        sim.run(3)
    write = Run.open(sim.path).why("fair.receipts[2].coins")
    assert (write.tick, write.author, write.changes[0].new) == (3, "t0", 2)
    cause = write.causes[0]
    assert (cause.tick, cause.author, cause.code) == (
        2,
        "orchestrator",
        "fair.sky = type(fair.sky).RAIN",
    )
    assert str(cause.changes[0]) == "fair.sky: 'CLEAR' → 'RAIN'"


def test_why_at_an_earlier_tick_gives_the_write_of_that_time(recorded):
    assert recorded[0].why("world.sky", 2).code == "setup()"
    assert recorded[0].why("fair.sky").tick == 3


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("fiar.sky", "Did you mean fair"),
        ("fair.skyy", "Did you mean sky"),
        ("fair.traders[9].coins", r"has no \[9\]"),
        ("fair", "name a field"),
        ("fair.sky + 1", "not a path"),
    ],
)
def test_why_names_what_is_wrong_with_a_path(recorded, path, message):
    with pytest.raises(UsageError, match=message):
        recorded[0].why(path)


KILLED_BEFORE_A_COMMIT = """
import os, barter
from townsim import ScriptedModel, Simulation

def answer(request):
    if len(model.requests) == 3:  # no turn of the event loop, and so no commit, since the first
        os.kill(os.getpid(), 9)
    return "pass"

model = ScriptedModel(answer)
Simulation(barter.Fair, model=model, backend="inline", out="killed.db").run(1)
"""


def test_a_killed_run_shows_the_replies_that_arrived_after_its_last_commit(tmp_path):
    support = {"PYTHONPATH": os.path.dirname(barter.__file__)}
    command = [sys.executable, "-c", KILLED_BEFORE_A_COMMIT]
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | support).returncode == -9
    run = Run.open(tmp_path / "killed.db")
    paid = run.calls()
    assert [(c["id"], c["tick"], c["text"], c["reused"]) for c in paid] == [
        (None, 1, "pass", False)
    ] * 2
    assert (run.calls(1), run.calls(2)) == (paid, [])
    [totals] = run_data(run.path, None, None)[0]["usage"]["models"]
    assert (totals["name"], totals["calls"]) == (paid[0]["model"], 2)
    with pytest.raises(UsageError, match="Resume the run"):
        run.prompt(paid[0]["id"])

    lock = tmp_path / "killed.db-lock"
    lines = lock.read_bytes()
    model = ScriptedModel(lambda request: "pass")
    with Simulation.resume(run, model=model, backend="inline") as sim:
        sim.run(1)
    resumed = run.calls()
    assert len(resumed) == len(paid) + len(model.requests)
    assert [c | {"id": None, "reused": False} for c in resumed[:2]] == paid
    lock.write_bytes(lines)  # as a kill leaves it between a commit and the clearing of the lock
    assert run.calls() == resumed


def test_a_reader_of_the_lock_file_only_delays_a_writer(tmp_path, monkeypatch):
    with (tmp_path / "a.db-lock").open("wb") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        monkeypatch.setattr(time, "sleep", lambda seconds: reader.close())
        Simulation(Fair, backend="inline", out=tmp_path / "a.db").close()
        assert reader.closed
