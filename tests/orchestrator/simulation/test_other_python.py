"""A run outlives its Python. Bytecode does not, and what is lost with it is named."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from barter import Fair, scripted

import townsim
from townsim import Budget, BudgetSpent, Run, Runtime, Simulation
from townsim.runtime.client import client_of

OTHER = os.environ.get("TOWNSIM_TEST_OTHER_PYTHON")
pytestmark = pytest.mark.skipif(
    not OTHER, reason="set TOWNSIM_TEST_OTHER_PYTHON to another Python with townsim's dependencies"
)


def python(which, code):
    folders = [Path(townsim.__file__).parents[1], Path(__file__).parents[2] / "support"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    if which == OTHER:
        code = f"import sys; assert sys.version_info[:2] != {sys.version_info[:2]}\n{code}"
    return subprocess.run([which, "-c", code], env=env, capture_output=True, text=True)


def test_a_run_with_an_agent_s_function_ends_the_same_on_another_python():
    with Simulation(Fair, model=scripted(), backend="process") as sim:
        unbroken = sim.run(8)
    options = {"budget": Budget(calls=14), "backend": "process", "out": "a.db"}
    with Simulation(Fair, model=scripted(), **options) as sim:
        with pytest.raises(BudgetSpent):
            sim.run(8)
        client_of(sim.runtime).checkpoint()  # which otherwise depends on the machine's speed
    assert "def pick" in Run.open("a.db").cells(1)[0]["code"]
    done = python(
        OTHER,
        "from barter import scripted\n"
        "from townsim import Simulation\n"
        "with Simulation.resume('a.db', model=scripted(), backend='process') as sim:\n"
        "    print(sim.run().state_hash, sim.summary.failed_cells)",
    )
    assert done.stdout == f"{unbroken.state_hash} {unbroken.failed_cells}\n"
    [told] = set(done.stderr.splitlines())
    assert told.startswith("A checkpoint could not be used, so the journal is run again")
    assert "it holds bytecode of Python" in told
    assert Simulation.replay("a.db", backend="process").ok


def test_an_injected_lambda_that_is_lost_is_named():
    with Runtime("process", path="a.db") as rt:
        rt.inject("double", lambda x: 2 * x)
        rt.inject("prices", [1, 2])
    done = python(OTHER, "import townsim; print(townsim.Runtime('process', path='a.db').names)")
    assert done.stdout == "['prices']\n"
    assert "restored without double: it holds functions that were saved by Python" in done.stderr


def test_a_script_s_world_is_named_and_serves_once_it_is_given_again():
    script = (
        "from townsim import Simulation, World\n"
        "class Meadow(World):\n"
        "    def step(self): pass\n"
        "print(Simulation{}, backend='process').run(1).ticks)"
    )
    assert python(sys.executable, script.format("(Meadow, out='a.db'")).stdout == "1\n"
    assert "Meadow came from a script" in python(OTHER, script.format(".resume('a.db'")).stderr
    assert python(OTHER, script.format(".resume('a.db', world=Meadow")).stdout == "2\n"
