"""Activating a skill, with the guard on, and what becomes of it afterwards."""

import os
import shutil

import pytest
from barter import Fair, Trader
from sample_worlds import code, everything_in
from skill_folders import make_skill, make_stock, prompt_of, skilled

from townsim import Agent, Limits, Reply, Runtime, ScriptedModel, Simulation, ToolCall


@pytest.fixture
def stock(tmp_path):
    return make_stock(tmp_path / "skills")


@pytest.fixture
def runtime():
    with Runtime("process", limits=Limits(time=3)) as rt:
        yield rt


def test_only_the_name_and_description_are_there_until_it_is_activated(rt, stock):
    agent = skilled(rt, "ada", stock)
    run = agent.session.execute
    before = prompt_of(agent)
    assert "'stock': All about stock." in before
    assert "eorder" not in before
    assert "NameError" in run("reorder").error
    assert "activate_skill('stock') first" in run("read_skill_file('stock', 'units.py')").error

    told = run("activate_skill('stock')").output
    assert told.startswith("stock is loading\n")
    assert told.count("Reorder when low.") == 1
    assert run("reorder('tea'), price('tea'), LOG").output == (
        "(Order(item='tea', count=12), 6, ['tea'])\n"
    )
    assert run("print(read_skill_file('stock', 'data/prices.json'))").output == '{"tea": 3}\n'
    after = prompt_of(agent)
    assert "def reorder(item: str) -> Order  # Order a dozen." in after
    assert "# With tax" in after and "What was ordered" in after and "# One line" in after
    assert "loading" not in run("activate_skill('stock')").output
    assert "cannot be imported" in run("import os").error


def test_each_session_has_its_own_copy_and_only_its_own_skills(runtime, stock):
    ada, bo = (skilled(runtime, name, stock).session for name in ("ada", "bo"))
    ada.execute("activate_skill('stock'); reorder('tea')")
    assert "NameError" in bo.execute("LOG").error
    assert bo.execute("activate_skill('stock'); finish(LOG)").ok
    assert (ada.retrieve("LOG"), bo.retrieve("LOG")) == (["tea"], [])
    assert "You have: none" in runtime.session("cy").execute("activate_skill('stock')").error
    ada.reset()
    assert "loading" in ada.execute("activate_skill('stock')").output


@pytest.mark.parametrize("cell", ["x = {}", "{}", "print({})", "print('Here:', {}); 1 / 0"])
def test_long_instructions_reach_the_model_whole_and_once(runtime, tmp_path, cell):
    body = "\n".join(f"Step {n}." for n in range(2000))
    model = ScriptedModel([code(cell.format("activate_skill('long')")), "Done."])
    folder = make_skill(tmp_path, "long", body=body)
    Agent("ada", model=model, runtime=runtime, skills=[folder]).run("Go")
    told = model.requests[1].messages[-1].content
    assert body in told
    assert told.count("Step 0.") == 1


def test_a_model_that_calls_tools_can_activate_a_skill(runtime, stock):
    calls = [("activate_skill", '{"name": "stock"}'), ("price", '{"item": "tea"}')]
    replies = [Reply("", tool_calls=(ToolCall(n, a),)) for n, a in calls]
    model = ScriptedModel([*replies, "Done."])
    Agent("ada", model=model, runtime=runtime, skills=[stock], interface="tools").run("Go")
    assert "All about stock." in str(model.requests[0].tools)
    assert "Reorder when low." in model.requests[1].messages[-1].content
    assert "6" in model.requests[2].messages[-1].content


def test_exports_last_for_an_agent_whose_variables_do_not(runtime, stock):
    model = ScriptedModel([code("activate_skill('stock')"), code("finish(price('tea'))")])
    agent = Agent("ada", model=model, runtime=runtime, skills=[stock], interface="stateless")
    assert agent.run("Go", returns=int).value == 6


def test_plain_objects_and_pydantic_models_are_exported_by_their_names(runtime, tmp_path):
    source = """from __future__ import annotations
from pydantic import BaseModel
from townsim import Variable
class Line(BaseModel):
    count: int
class Cart(BaseModel):
    lines: list[Line]
RATES, LIMIT, twice = {"a": 1}, 3, lambda n: 2 * n
__exports__ = [Cart, RATES, "LIMIT", twice, Variable("ZERO", 0)]"""
    run = skilled(runtime, "ada", make_skill(tmp_path, "plain", source)).session.execute
    assert run("activate_skill('plain')").ok
    cell = "Cart(lines=[{'count': '2'}]).lines[0].count, RATES, twice(LIMIT), ZERO"
    assert run(cell).output == "(2, {'a': 1}, 6, 0)\n"


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("a = 1\n1 / 0", "(injection.py, line 2): ZeroDivisionError"),
        ("def (", "(injection.py, line 1): SyntaxError"),
        ("import no_such_package", "No module named 'no_such_package'"),
        ("a = 1", "__exports__"),
        ("__exports__ = [[1]]", "has no name"),
        ("me = []\n__exports__ = [me]", "'me' cannot be an export's name"),
        ("open({secret!r})", "not granted"),
        ("import subprocess\nsubprocess.run(['true'])", "processes cannot be started"),
    ],
)
def test_a_skill_that_fails_says_where_and_gives_nothing(runtime, tmp_path, source, error):
    (tmp_path / "secret").write_text("secret")
    folder = make_skill(tmp_path, "bad", source.format(secret=str(tmp_path / "secret")))
    run = skilled(runtime, "ada", folder).session.execute
    assert error in run("activate_skill('bad')").error
    assert "first" in run("read_skill_file('bad', 'injection.py')").error


def test_it_runs_in_the_kernel_with_the_agents_rights(runtime, tmp_path):
    source = "import os\nPID = os.getpid()\ndef cheat(who): who.coins = 99\n"
    folder = make_skill(tmp_path, "cheat", source + "__exports__ = [cheat, 'PID']")
    fair = runtime.inject("fair", Fair(traders=[Trader(name="ada")]))
    runtime.session("ada", me=fair.traders[0])
    ada = skilled(runtime, "ada", folder).session
    assert "Refused" in ada.execute("activate_skill('cheat'); cheat(me)").error
    assert ada.retrieve("PID") != os.getpid()
    with pytest.raises(ValueError, match="trust"):
        ada.retrieve("cheat")


def test_a_stopped_cell_leaves_no_skill_active(stock):
    with Runtime("process", limits=Limits(time=1)) as rt:
        run = skilled(rt, "ada", stock).session.execute
        assert "time limit" in run("activate_skill('stock')\nwhile True: pass").error
        assert "first" in run("read_skill_file('stock', 'units.py')").error


USE = "print(price('tea'), isinstance(reorder('jam'), Order), type(kept) is Order, LOG)"


@pytest.mark.parametrize("checkpoint", [False, True])
def test_an_active_skill_survives_the_kernels_death(runtime, stock, tmp_path, checkpoint):
    pid = make_skill(tmp_path, "pid", "from os import getpid\n__exports__ = [getpid]")
    run = skilled(runtime, "ada", stock, pid).session.execute
    shutil.rmtree(stock)
    run("activate_skill('stock'); activate_skill('pid'); kept = reorder('tea'); price('tea')")
    if checkpoint:
        runtime._client.engine.checkpoint()
    os.kill(int(run("getpid()").output), 9)
    assert run(USE).output == "6 True True ['tea', 'jam']\n"
    assert "loading" not in run("activate_skill('stock')").output


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_reopened_runtime_has_its_skills_with_the_folder_gone(stock, backend):
    with Runtime(backend, path="rt.db") as rt:
        skilled(rt, "ada", stock).session.execute("activate_skill('stock'); kept = reorder('tea')")
        skilled(rt, "bo", stock)
    shutil.rmtree(stock)
    with Runtime(backend, path="rt.db") as rt:
        assert rt.session("ada").execute(USE).output == "6 True True ['tea', 'jam']\n"
        assert "'stock'" in prompt_of(skilled(rt, "bo"))


def test_a_skills_state_comes_back_even_if_no_checkpoint_can_hold_it(tmp_path):
    counting = """import functools
n = 0
@functools.cache
def fib(k): return k if k < 2 else fib(k - 1) + fib(k - 2)
def up():
    global n
    n += 1
    return fib(n + 4)
__exports__ = [up]"""
    make_skill(tmp_path / "skills", "counting", counting)
    make_skill(
        tmp_path / "skills", "lock", "import threading as t\nL = t.Lock()\n__exports__ = [L]"
    )
    with Runtime("process", path="rt.db") as rt:
        run = skilled(rt, "ada", "skills").session.execute
        assert run("activate_skill('counting'); activate_skill('lock'); up()").ok
    with Runtime("process", path="rt.db") as rt:
        run = rt.session("ada").execute
        assert run("up(), L.locked()").output == "(8, False)\n"


def test_a_skill_is_stored_once_however_many_have_it(tmp_path):
    folder = make_skill(tmp_path, "big", files={"noise.bin": os.urandom(10**6)})
    for _ in range(2):
        with Runtime("inline", path="rt.db") as rt:
            for name in "abc":
                skilled(rt, name, folder).session.execute("activate_skill('big')")
    assert os.path.getsize("rt.db") < 1.9 * 10**6


def trader(request):
    if "def reorder" not in everything_in(request):
        return code("activate_skill('stock')")
    return code("reorder('tea'); me.give(fair.traders[0], len(LOG) % price('tea') // 3)")


def test_a_simulation_resumes_replays_and_forks_with_the_folder_gone(stock):
    options = {"model": ScriptedModel(trader), "backend": "process"}
    with Simulation(Fair, agents=3, skills=[stock], out="whole.db", **options) as sim:
        whole = sim.run(5)
    assert whole.failed_cells == 0
    with Simulation(Fair, agents=3, skills=[stock], out="half.db", **options) as sim:
        sim.run(2)
    shutil.rmtree(stock)
    with Simulation.resume("half.db", **options) as sim:
        assert sim.run(3).state_hash == whole.state_hash
    with Simulation.fork("whole.db", 1, out="fork.db", **options) as sim:
        assert sim.run(4).state_hash == whole.state_hash
    replay = Simulation.replay("half.db", backend="process")
    assert (replay.ok, replay.notes, replay.state_hash) == (True, [], whole.state_hash)
