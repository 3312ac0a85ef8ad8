import sqlite3
from contextlib import closing

import pytest
from barter import Fair, scripted

from townsim import Limits, ModelUnavailable, Run, ScriptedModel, Simulation, UsageError


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    out = tmp_path_factory.mktemp("parent") / "parent.db"
    with Simulation(Fair, model=scripted(), seed=5, backend="inline", out=out) as sim:
        sim.at(7, "fair.traders[0].coins += 3")
        sim.run(4)
        sim.world.note = "by hand"
        sim.runtime.inject("table", {"a": 1})
        sim.run(5)
    return out


def hashes(path):
    return [tick["state_hash"] for tick in Run.open(path).ticks()]


@pytest.mark.parametrize("tick", [0, 2, 4, 9])
def test_a_fork_with_no_change_equals_its_parent_and_calls_no_model(parent, tick):
    with Simulation.fork(parent, tick, out="b.db", backend="inline") as sim:
        summary = sim.run()
    assert hashes("b.db") == hashes(parent)
    assert summary.usage.calls == 0
    assert summary.reused_replies == sum(c["tick"] > tick for c in Run.open(parent).calls())
    last = Run.open(parent).calls()[-1]["id"]
    assert Run.open("b.db").prompt(last) == Run.open(parent).prompt(last)


def test_a_fork_runs_on_any_backend_and_needs_nothing_of_its_parent(parent, backend, tmp_path):
    Simulation.fork(parent, 1, out="middle.db", backend="inline").close()
    Simulation.fork("middle.db", 1, out="b.db", backend=backend).close()
    (tmp_path / "middle.db").unlink()
    with Simulation.resume("b.db", backend=backend) as sim:
        sim.run()
    assert hashes("b.db") == hashes(parent)
    assert Simulation.replay("b.db", backend=backend).ok


def test_a_counterfactual_pays_only_for_the_requests_that_changed(parent):
    model, before = scripted(), parent.read_bytes()
    change = "fair.traders[1].secret = 'other'"
    with Simulation.fork(parent, 5, do=change, model=model, out="b.db", backend="inline") as sim:
        summary = sim.run(1)
    assert model.requests[0].agent == "t1"
    assert summary.reused_replies >= 2
    assert hashes("b.db")[:6] == hashes(parent)[:6]
    assert hashes("b.db")[6] != hashes(parent)[6]
    assert parent.read_bytes() == before


def test_other_sampling_settings_reuse_nothing(parent):
    model = scripted()
    model.settings = {"temperature": 1.5}
    with Simulation.fork(parent, 5, model=model, backend="inline") as sim:
        assert sim.run(1).reused_replies == 0


def test_a_changed_request_with_no_model_stops_the_fork(parent):
    fork = Simulation.fork(parent, 5, do="fair.note = 'other'", backend="inline")
    with fork, pytest.raises(ModelUnavailable):
        fork.run()


def test_the_fork_s_change_comes_after_the_parent_s_edit_at_that_tick(parent):
    with Simulation.fork(parent, 4, do="fair.note += '!'", backend="inline") as sim:
        assert sim.world.note == "by hand!"


def test_paired_runs_draw_the_same_random_numbers():
    with Simulation(Fair, seed=1, backend="inline", out="a.db") as sim:
        sim.run(6)
    extra = "fair.sky = type(fair.sky).RAIN; random.random()"
    with Simulation.fork("a.db", 2, do=extra, out="b.db", backend="inline") as sim:
        sim.run()
    a, b = (Run.open(path).state(6) for path in ("a.db", "b.db"))
    assert a[0]["luck"] == b[0]["luck"]
    assert [t["friends"] for t in a[1:4]] == [t["friends"] for t in b[1:4]]
    assert a[0]["sky"] != b[0]["sky"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tick": 10}, "has ticks 0 to 9"),
        ({"tick": 3, "do": "fair.nothing = 1"}, "no field nothing"),
        ({"tick": 3, "do": "fair.note ="}, "not valid Python"),
    ],
)
def test_a_fork_that_fails_leaves_no_file(parent, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        Simulation.fork(parent, out="b.db", backend="inline", **options)
    assert not list(tmp_path.iterdir())


def test_a_fork_never_replaces_its_parent(parent):
    with pytest.raises(UsageError, match="a file of its own"):
        Simulation.fork(parent, 3, out=parent, overwrite=True)


def test_a_fork_repeats_what_a_failed_edit_left_behind(caplog):
    with Simulation(Fair, backend="inline", out="a.db") as sim:
        sim.run(2)
        assert not sim.runtime.execute("gift = 5\nfair.nothing = 1").ok
        sim.runtime.execute("fair.note = str(random.random())")
        sim.runtime.execute("fair.traders[0].coins += gift")
        sim.run(1)
    Simulation.fork("a.db", 1, out="middle.db", backend="inline").close()
    with Simulation.fork("middle.db", 1, out="b.db", backend="inline") as sim:
        sim.run()
    assert hashes("b.db") == hashes("a.db")
    assert not caplog.records


def test_an_edit_after_one_that_timed_out_draws_the_same_numbers_in_a_fork(caplog):
    with Simulation(Fair, backend="inline", out="a.db", limits=Limits(time=0.5)) as sim:
        sim.run(1)
        assert not sim.runtime.execute("while True: pass").ok
        sim.runtime.execute("fair.note = str(random.random())")
        sim.run(1)
    with Simulation.fork("a.db", 0, out="b.db", backend="inline") as sim:
        sim.run()
    assert hashes("b.db") == hashes("a.db")
    assert not caplog.records


def test_a_fork_keeps_the_schema_of_a_call_that_had_no_system_text():
    model = ScriptedModel(
        ["```python\nn = llm_query('How many?', returns=int)\n```", '{"value": 3}']
    )
    with Simulation(Fair, agents=1, model=model, max_steps=1, backend="inline", out="a.db") as sim:
        sim.run(1)
    Simulation.fork("a.db", 1, out="b.db", backend="inline").close()

    def schemas(path):
        with closing(sqlite3.connect(path)) as db:
            return db.execute("SELECT text FROM calls JOIN texts ON schema = texts.id").fetchall()

    assert schemas("b.db") == schemas("a.db") != []


def test_an_inherited_edit_never_lands_on_another_entity(caplog):
    with Simulation(Fair, backend="inline", out="a.db") as sim:
        sim.at(1, "fair.traders.append(Trader(name='new'))")
        sim.run(1)
        sim.world.traders[-1].coins = 5000
        sim.run(1)
    other = "fair.traders.append(Trader(name='other'))"
    with Simulation.fork("a.db", 0, do=other, backend="inline") as fork:
        assert fork.run().metrics["richest"] < 100
    assert "made to new, which is not the same entity here" in caplog.text
