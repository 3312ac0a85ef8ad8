"""A crowd's first cells run while later replies are awaited. All models here are scripted."""

import asyncio
import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest
from barter import Fair, Trader, reply_to, scripted

from townsim import Budget, BudgetSpent, ScriptedModel, Simulation
from townsim.orchestrator.simulation.ticks import overlap

AGENTS = 12


class Giver(Trader):
    def routine(self):
        return lambda: self.give(self.world.traders[0], 1)


class Mixed(Fair):
    def setup(self, agents):
        self.traders = [Giver(name=f"t{number}") for number in range(agents)]


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(overlap, "GROUP", 2)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("overlap") / "inline.db"
    with Simulation(Fair, agents=AGENTS, model=scripted(), backend="inline", out=out) as sim:
        return sim.run(3)


def fair(model, **options):
    return Simulation(Fair, agents=AGENTS, model=model, backend="process", out="run.db", **options)


def count(table):
    with closing(sqlite3.connect("run.db")) as db:
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


def holding_the_last(hold):
    """A model that awaits `hold` before the last reply of the first step."""

    async def reply(request):
        if len(model.requests) == AGENTS:
            await hold()
        return reply_to([message.content for message in request.messages])

    return (model := ScriptedModel(reply))


def test_cells_run_before_the_last_reply_and_give_the_same_world(unbroken):
    with fair(holding_the_last(lambda: until(lambda: count("cells") == AGENTS - 2))) as sim:
        assert sim.run(3) == unbroken
    assert Simulation.replay("run.db", backend="inline").ok


def test_a_model_that_reads_the_live_world_finds_no_cell_done(caplog):
    async def reply(request):
        found.append(len(sim.world.receipts))
        await asyncio.sleep(0.01 * len(found))
        found.append(len(sim.world.receipts))
        return "```python\nme.give(fair.traders[0], 1)\n```"

    found = []
    with fair(ScriptedModel(reply)) as sim:
        sim.run(1)
        assert (set(found), len(sim.world.receipts), caplog.text) == ({0}, AGENTS, "")


def test_a_model_that_reads_it_only_after_cells_have_run_is_named(caplog):
    async def look():
        await until(lambda: count("cells") > 0)
        assert len(sim.world.receipts) > 0

    with fair(holding_the_last(look)) as sim:
        sim.run(1)
    assert "what it found depends on timing" in caplog.text


def test_a_spent_budget_stops_in_mid_step_and_nothing_is_done_twice(unbroken):
    with fair(model := scripted(), budget=Budget(calls=7)) as sim:
        with pytest.raises(BudgetSpent):
            sim.run(3)
        assert (len(model.requests), count("calls"), count("cells")) == (7, 7, 6)
    with Simulation.resume("run.db", model=model, backend="process") as sim:
        summary = sim.run()
    assert (summary.state_hash, summary.cells) == (unbroken.state_hash, unbroken.cells)
    assert len(model.requests) == unbroken.usage.calls


def test_ctrl_c_in_mid_step_loses_only_the_call_in_flight(unbroken):
    async def interrupt():
        await until(lambda: count("cells") > 0)
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.sleep(30)

    with fair(model := holding_the_last(interrupt)) as sim:
        with pytest.raises(KeyboardInterrupt):
            sim.run(3)
        assert sim.run().state_hash == unbroken.state_hash
    assert len(model.requests) == unbroken.usage.calls + 1


def test_a_reply_is_recorded_while_a_cell_is_running(tmp_path):
    (tmp_path / "work").mkdir()
    began, go = tmp_path / "work" / "began", tmp_path / "work" / "go"
    waits = (
        "open('began', 'w').close()\nwhile True:\n"
        "    try:\n        open('go').close()\n        break\n    except OSError:\n        pass"
    )

    async def reply(request):
        number = len(model.requests)
        if number == AGENTS - 1:
            await until(began.exists)
        elif number == AGENTS:
            await until(lambda: count("calls") == AGENTS - 1)
            go.touch()
        return f"```python\n{waits if number == 1 else 'pass'}\n```"

    with fair(model := ScriptedModel(reply), workspace=tmp_path / "work") as sim:
        summary = sim.run(1)
    assert (summary.cells, summary.failed_cells, summary.problems) == (AGENTS, 0, 0)


def test_a_few_models_among_many_functions_give_the_same_journal(tmp_path):
    def played(backend):
        model, out = scripted(), tmp_path / f"{backend}.db"
        cast = {f"t{number}": model for number in range(0, 20, 3)}
        with Simulation(Mixed, agents=20, model=cast, backend=backend, out=out) as sim:
            state_hash = sim.run(3).state_hash
        with closing(sqlite3.connect(out)) as db:
            select = (
                "SELECT tick, kind, author, text, error FROM entries WHERE tick ORDER BY number"
            )
            return state_hash, db.execute(select).fetchall()

    assert played("process") == played("inline")
