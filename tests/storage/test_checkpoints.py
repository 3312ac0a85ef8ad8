"""Checkpoints share what has not changed, and old ones are thinned."""

import json
import os
import random
import sqlite3
from contextlib import closing

import numpy
import pytest
from growing_worlds import Egg, Ledger

from townsim import Run, Runtime, Simulation, World
from townsim.errors import StorageError
from townsim.kernel.recovery import checkpoint, saved_entities
from townsim.protocol import PeekMetrics
from townsim.storage import checkpoints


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


class Nest(World):
    eggs: list[Egg] = []
    spare: Egg | None = None

    def setup(self, agents):
        self.eggs = [Egg() for _ in range(agents)]

    def step(self):
        random.choice(self.eggs).yolk = f"laid in {self.tick}"
        self.spare = Egg(yolk="spare")


@pytest.fixture
def small_pages(monkeypatch):
    """A world of 600 then counts as large, on `inline`."""
    monkeypatch.setattr(saved_entities, "_PAGE_ENTITIES", 100)
    monkeypatch.setattr(checkpoints, "_PAGE", 70)
    monkeypatch.setattr(checkpoint, "_ALWAYS_WALKED", 0)


def test_a_checkpoint_encodes_and_writes_only_what_changed(small_pages, monkeypatch, caplog):
    with Simulation(Nest, agents=600, out="a.db", backend="inline") as sim:
        hashes = run(sim, 1)
    encoded, to_json = [], saved_entities.to_json
    monkeypatch.setattr(saved_entities, "to_json", lambda x: encoded.append(x) or to_json(x))
    with Simulation.resume("a.db", backend="inline") as sim:
        sim.runtime._client.engine.automatic_checkpoints = False
        hashes |= run(sim, 3)
    assert [row.kind.rpartition(":")[2] for row in encoded] == ["Nest", "Egg", "Egg"] * 3
    assert sql("a.db", "SELECT count(*) FROM entity_rows WHERE field = 'eggs'") == [(1,)]
    assert len(Run("a.db").state(3)[0]["eggs"]) == 600
    with Simulation.fork("a.db", 3, out="b.db", backend="inline") as fork:
        encoded.clear()
        assert run(fork, 1) == {4: hashes[4]} and len(encoded) == 3
    with Simulation.resume("b.db", backend="inline") as again:
        assert again.runtime._client.ask(PeekMetrics()).value.state_hash == hashes[4]
    assert not caplog.messages


def test_a_checkpoint_that_breaks_off_spoils_no_other(small_pages, monkeypatch, caplog):
    def put_page(file, entry, page, chunks, real=checkpoints._put_page):
        if page.is_last:
            raise StorageError("the disk is full")
        real(file, entry, page, chunks)

    with Simulation(Nest, agents=600, out="a.db", backend="inline") as sim:
        run(sim, 1)
        sim.runtime.execute("for egg in nest.eggs: egg.yolk = 'broken'")
        with monkeypatch.context() as patch:
            patch.setattr(checkpoints, "_put_page", put_page)
            sim.runtime._client.checkpoint()
        sim.runtime.execute("for egg in nest.eggs[:300]: egg.yolk = ''")
        hashes = run(sim, 2)
    assert caplog.messages == ["No checkpoint could be made: the disk is full"]
    for tick in (1, 2):
        with Simulation.fork("a.db", tick, out=f"{tick}.db", backend="inline") as fork:
            assert fork.run(1).state_hash == hashes[tick + 1]
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("lost", "cause"), [("number = 9", "601 of its 602 entities"), ("field != ''", "large field")]
)
def test_a_missing_row_is_named_and_the_journal_is_used(lost, cause, caplog):
    with Simulation(Nest, agents=600, out="a.db", backend="inline") as sim:
        sim.runtime._client.engine.automatic_checkpoints = False
        hashes = run(sim, 1)
    sql("a.db", f"DELETE FROM entity_rows WHERE {lost}")
    with Simulation.resume("a.db", backend="inline") as sim:
        assert sim.runtime._client.ask(PeekMetrics()).value.state_hash == hashes[1]
        run(sim, 1)
    assert cause in caplog.text
    caplog.clear()
    Simulation.resume("a.db", backend="inline").close()
    assert not caplog.messages


def test_without_a_file_an_inexact_checkpoint_leaves_the_exact_ones_rows_alone(caplog):
    with Runtime("process") as rt:
        rt.inject("nest", Nest(eggs=[Egg(yolk="a") for _ in range(600)]))
        for code in (
            "pass",
            "nest.eggs[0].yolk += 'b'",
            "x = (n for n in 'cd')",
            "del nest.eggs[1]",
        ):
            assert rt.execute(f"{code}; nest.eggs[2].yolk += '!'").ok
            rt._client.checkpoint()
        rt._client.engine.backend._kernel.process.kill()
        rt._client.engine.backend._kernel.process.wait()
        shown = rt.execute("len(nest.eggs), [egg.yolk for egg in nest.eggs[:3]], next(x)").output
    assert shown == "(599, ['ab', 'a!!!', 'a!'], 'c')\n"
    assert not caplog.messages


@pytest.mark.parametrize(("agents", "kept"), [(600, [1, 5, 9, 11, 12]), (2, [1, 11, 12])])
def test_busy_ticks_keep_more_checkpoints_only_if_those_hold_little(agents, kept, monkeypatch):
    monkeypatch.setattr(checkpoints, "_BUSY_ENTRIES", 10)
    with Simulation(Nest, agents=agents, out="a.db", backend="inline") as sim:
        sim.runtime._client.engine.automatic_checkpoints = False
        sql("a.db", "DELETE FROM checkpoints")
        run(sim, 12)
    assert [tick for (tick,) in sql("a.db", "SELECT tick FROM checkpoints")] == kept
