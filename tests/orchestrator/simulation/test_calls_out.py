import contextlib
import itertools
import subprocess
import sys
import threading

import psutil
import pytest
from barter import Fair

from townsim import Run, Runtime, ScriptedModel, Simulation

TURN = "```python\nn = ticket(me.name); me.give(fair.traders[0], n % 2); n = ticket(me.name)\n```"


def kernel_of(rt_factory):
    def kernels():
        found = set()
        for process in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                found |= {process} if "kernel.process" in " ".join(process.cmdline()) else set()
        return found

    before = kernels()
    return rt_factory(), lambda: (kernels() - before).pop()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_recovery_repeats_no_call_even_in_the_middle_of_a_cell(checkpointed):
    rt, kernel = kernel_of(lambda: Runtime("process"))
    count = itertools.count(1)
    with rt:
        rt.bridge("ticket", lambda kill=False: (kill and kernel().kill(), next(count))[1])
        rt.execute("first = ticket()")
        if checkpointed:
            rt._client.engine.checkpoint()
        result = rt.execute("a = ticket(); b = ticket(kill=True); print(first, a, b, ticket())")
        assert (result.error, result.output) == (None, "1 2 3 4\n")


def test_a_cell_that_ctrl_c_cut_short_does_not_block_the_runtime():
    def interrupted():
        raise KeyboardInterrupt

    with Runtime("process", path="a.db") as rt:
        rt.bridge("f", interrupted)
        with pytest.raises(KeyboardInterrupt):
            rt.execute("x = 1; f(); x = 2")
        assert "outcome of a call out was lost" in rt.execute("x").output
    with Runtime("process", path="a.db") as rt:
        assert rt.retrieve("x") == 1
        assert "not connected" in rt.execute("f()").error


def test_a_call_that_the_host_died_in_is_reported_when_the_runtime_is_reopened(caplog):
    dies = (
        "import os, townsim; rt = townsim.Runtime('process', path='a.db'); rt.bridge('f', os._exit)"
    )
    subprocess.run([sys.executable, "-c", f"{dies}; rt.execute('x = 1; f(0); x = 2')"], check=True)
    with Runtime("process", path="a.db") as rt:
        assert rt.execute("x").output.startswith("1\nNote: `x = 1; f(0); x = 2` did not reach")
    assert "outcome is lost" in caplog.text


def simulation(ticket, backend="inline", **options):
    sim = Simulation(Fair, model=ScriptedModel(lambda request: TURN), backend=backend, **options)
    sim.runtime.bridge("ticket", ticket)
    return sim


def test_a_tick_s_calls_run_together_and_replay_makes_none(backend):
    barrier, count = threading.Barrier(3, timeout=20), itertools.count()
    with simulation(lambda name: (barrier.wait(), next(count))[1], backend) as sim:
        summary = sim.run(3)
    assert (summary.cells, summary.failed_cells, next(count)) == (9, 0, 18)
    assert Simulation.replay(sim.path, backend=backend).ok
    assert [cell["ok"] for cell in Run.open(sim.path).cells()] == [True] * 9
    assert "ticket(me.name)" in Run.open(sim.path).why("t1.friends").code


def test_resume_uses_the_results_that_arrived_and_reports_the_one_that_did_not():
    made = []

    async def ticket(name):
        made.append(name)
        if len(made) == 8:
            raise KeyboardInterrupt
        return 1

    with simulation(ticket, out="a.db", max_steps=1) as sim, pytest.raises(KeyboardInterrupt):
        sim.run(2)
    with Simulation.resume("a.db", backend="inline") as sim:
        sim.runtime.bridge("ticket", ticket)
        assert sim.run().failed_cells == 1
    [lost] = [cell for cell in Run.open("a.db").cells() if not cell["ok"]]
    assert lost["author"] == made[7]
    assert "may or may not have taken effect" in lost["error"]
    assert len(made) == 11


def test_sealed_moves_survive_a_call_out():
    with simulation(lambda name: 1, settings={"simultaneous": True}) as sim:
        sim.run(2)
        assert [trader.coins for trader in sim.world.traders] == [14, 8, 8]
    assert Simulation.replay(sim.path, backend="inline").ok
