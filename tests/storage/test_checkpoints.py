"""Checkpoints share what has not changed, and old ones are thinned."""

import json
import os
import random
import sqlite3
from contextlib import closing

import numpy
import pytest
from growing_worlds import Egg, Ledger

from townsim import Run, Runtime, Simulation


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def run(sim, ticks):
    hashes = {}
    for _ in range(ticks):
        hashes[sim.tick] = sim.run(1).state_hash
        sim.runtime._client.checkpoint()
    return hashes


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_an_untouched_table_is_stored_once(backend, caplog):
    table = numpy.random.default_rng(0).random(250_000)
    with Simulation(Ledger, settings={"size": 5}, out="a.db", backend=backend) as sim:
        sim.runtime.inject("table", table, read_only=True)
        run(sim, 10)
    assert os.path.getsize("a.db") < 1.25 * table.nbytes
    with Simulation.fork("a.db", 4, out="b.db", backend=backend) as fork:
        assert numpy.array_equal(fork.runtime.retrieve("table"), table)
    assert not caplog.messages


def test_entities_that_have_not_changed_are_stored_once_and_stay_readable():
    rng = random.Random(0)
    eggs = [Egg(yolk=f"é{rng.random()}🥚" * 5) for _ in range(3_000)]
    with Runtime("inline", path="a.db") as rt:
        rt.inject("eggs", eggs)
        for step in range(4):
            rt.execute(f"eggs[{step * 700}].yolk = 'broken'; eggs.insert(0, type(eggs[0])())")
            rt._client.checkpoint()
    older, newer = (text for (text,) in sql("a.db", "SELECT entities FROM checkpoints"))
    in_chunks = "SELECT total(size) FROM chunks WHERE substr(digest, 1, 1) = x'74'"
    in_rows = "SELECT sum(length(CAST(data AS BLOB))) FROM entity_rows"
    [(stored,)] = sql("a.db", f"SELECT ({in_chunks}) + ({in_rows})")
    assert older != newer and stored < 1.25 * len(newer.encode())
    yolks = [row["fields"].get("yolk") for row in json.loads(newer)]
    assert yolks.count("broken") == 4 and eggs[-1].yolk in yolks


def test_old_checkpoints_are_thinned_and_every_tick_can_still_be_reached(caplog):
    with Simulation(Ledger, settings={"size": 9_000}, out="a.db", backend="inline") as sim:
        hashes = run(sim, 50)
    ticks = [tick for (tick,) in sql("a.db", "SELECT tick FROM checkpoints")]
    assert len(ticks) < 35 and ticks[-2:] == [49, 50]
    used = "SELECT count(DISTINCT value) FROM entity_rows, json_each(chunks)"
    assert sql("a.db", used) == sql("a.db", "SELECT count(*) FROM chunks") != [(0,)]
    tick = max(set(range(25)) - set(ticks))
    assert Run("a.db").state(tick)[0]["rows"][9_000:] == list(range(1, tick + 1))
    with Simulation.fork("a.db", tick, out="b.db", backend="inline") as fork:
        assert fork.run(1).state_hash == hashes[tick + 1]
    assert not caplog.messages


@pytest.mark.parametrize("simulation", [True, False])
def test_the_only_exact_checkpoint_is_kept(simulation):
    opened = simulation and Simulation(Ledger, settings={"size": 5}, out="a.db", backend="inline")
    with opened or Runtime("inline", path="a.db") as owner:
        rt = owner.runtime if simulation else owner
        for step in range(40):
            rt.execute("x = (n for n in range(9))" if step == 3 else "y = 1")
            rt._client.checkpoint()
            if step == 2:
                [(exact,)] = sql("a.db", "SELECT max(entry) FROM checkpoints WHERE whole")
    assert sql("a.db", "SELECT max(entry) FROM checkpoints WHERE whole") == [(exact,)]
    assert len(sql("a.db", "SELECT 1 FROM checkpoints")) < 35


def test_a_missing_chunk_is_named_and_the_journal_is_used(caplog):
    data = random.Random(0).randbytes(200_000)
    with Runtime("inline", path="a.db") as rt:
        rt.inject("data", data)
    sql("a.db", "DELETE FROM chunks WHERE id = 3")
    with Runtime("inline", path="a.db") as rt:
        assert rt.retrieve("data") == data
    assert "a chunk is missing" in caplog.text
