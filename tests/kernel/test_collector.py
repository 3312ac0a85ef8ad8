"""Entities that nothing leads to are freed, and nothing that can still be reached is."""

import weakref

import pytest
from growing_worlds import Diary, Egg, Pond

from townsim import Runtime, ScriptedModel, Simulation, UsageError


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr("townsim.kernel.collector.AT_LEAST", 10)
    monkeypatch.setattr("townsim.runtime.engine._COLLECT_AFTER", 10)


def kernel_of(rt):
    return rt._client.engine.backend._kernel


def test_a_world_that_drops_as_much_as_it_makes_stays_the_same_size(often):
    with Simulation(Pond, backend="inline", model=ScriptedModel(["me.lay()"] * 1000)) as sim:
        sim.run(40)
        kernel, participants = kernel_of(sim.runtime), sim._participants
        assert len(kernel.store.records) < 40 and len(kernel.store.objects.heap.nodes) < 40
        assert len(kernel.sessions.all) < 25
        assert len(participants._by_session) == len(participants.conversations._chains) == 10
        with pytest.raises(UsageError, match="fly3 has left the world"):
            sim.runtime.session("fly3")


def test_freeing_changes_no_hash_and_no_name(often):
    def history(sim):
        sim.run(30)
        sim.runtime.execute("pond.flies.append(type(pond.flies[0])(name='fly2'))")
        return sim.run(1).state_hash, list(kernel_of(sim.runtime).sessions.reserved)[-1]

    with Simulation(Pond, backend="inline") as sim:
        sim.runtime._client.engine.automatic_checkpoints = False
        kept = history(sim)
        assert len(kernel_of(sim.runtime).sessions.all) > 30 and "fly2#" in kept[1]
    with Simulation(Pond, backend="inline", out="a.db") as sim:
        assert history(sim) == kept
    with Simulation.fork("a.db", 31, backend="inline") as fork:
        assert "fly2" in kernel_of(fork.runtime).sessions.departed


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_fork_keeps_what_only_a_ref_kept_in_its_parent(often, caplog, wrapped):
    with Simulation(Pond, backend="inline", out="a.db") as sim:
        fly = sim.world.flies[0]
        sim.run(20)
        if wrapped:
            sim.runtime.inject("egg", Egg(shell=fly))
            sim.runtime.execute("pond.flies.append(egg.shell)")
        else:
            sim.world.flies.append(fly)
        expected = sim.run(1).state_hash
    with Simulation.fork("a.db", 0, backend="inline") as fork:
        assert fork.run(21).state_hash == expected
    assert not caplog.records


def test_a_departed_characters_function_keeps_its_session(often):
    with Simulation(Pond, backend="inline") as sim:
        sim.runtime.inject("will", {})
        sim.run(1)
        assert sim.runtime.session("fly0").execute("secret = 7; will['f'] = lambda: secret").ok
        sim.run(20)
        assert "fly1" in kernel_of(sim.runtime).sessions.departed
        assert sim.runtime.execute("will['f']()").output == "7\n"


RISEN = []


class Phoenix(Egg):
    def __del__(self):
        RISEN.append(self)


def test_an_entity_that_a_finalizer_brings_back_is_kept():
    with Runtime("inline") as rt:
        rt.inject("Phoenix", Phoenix), rt.inject("Egg", Egg)
        assert rt.execute("for kind in [Phoenix] + [Egg] * 600: kind()").ok
        kept = [record.entity for record in kernel_of(rt).store.records.values()]
        assert len(RISEN) == 1 and RISEN.pop() in kept and len(kept) < 5


def test_what_anything_still_holds_is_kept_and_still_tracked(backend):
    with Runtime(backend) as rt:
        rt.inject("Egg", Egg), rt.inject("Diary", Diary)
        nest = rt.inject("nest", Egg())
        rt.execute("nest.shell = [Egg(yolk=x, shell=Diary()) for x in 'abc']")
        by_ref = nest.shell[0]
        rt.execute("hidden = (x for x in [nest.shell[1]]); shell = nest.shell[2].shell")
        rt.inject("ref", weakref.ref)
        assert rt.execute("gone = ref(Egg())").ok
        rt.execute("nest.shell = None\nfor _ in range(600): Egg()")
        assert by_ref.yolk == "a"
        result = rt.execute("egg = next(hidden); egg.shell.text = 'x'; nest.shell = egg; gone()")
        assert result.output == "" and result.ok, result.error
        assert {change.field for change in result.changes} == {"text", "shell"}
        assert [change.field for change in rt.execute("shell.text = 'y'").changes] == ["text"]


def test_an_entity_that_only_the_host_holds_is_kept():
    with Runtime("inline") as rt:
        nest = Egg()
        rt.inject("nest", nest), rt.inject("Egg", Egg)
        rt.execute("nest.shell = Egg(yolk='mine')")
        held = nest.shell
        rt.execute("nest.shell = None\nfor _ in range(600): Egg()")
        rt.inject("back", [held])
        assert rt.execute("back.pop().yolk").output == "'mine'\n"
