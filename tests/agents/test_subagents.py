"""An agent leads others from its cells. All replies are scripted."""

import asyncio
import json
import time

import pandas as pd
import pytest
from sample_worlds import choice, code, everything_in

from townsim import (
    Agent,
    Budget,
    CellRan,
    Entity,
    Runtime,
    ScriptedModel,
    Stopped,
    UsageError,
    action,
    caller,
)


@pytest.fixture(scope="module")
def other(backend):
    with Runtime(backend) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def local():
    with Runtime("inline") as runtime:
        yield runtime


@pytest.fixture
def hire():
    runtimes = set()

    def make(name, runtime, *cells, model=None, **options):
        runtimes.add(runtime)
        model = model or ScriptedModel([code(cell) for cell in cells])
        return Agent(name, model=model, runtime=runtime, **options)

    yield make
    for runtime in runtimes:
        for name in runtime.sessions:
            if name not in ("ada", "bo"):
                runtime.session(name).close()


@pytest.fixture(params=["the leader's runtime", "its own runtime"])
def theirs(request, shared, other):
    return shared if request.param == "the leader's runtime" else other


def told(agent):
    return agent.model.requests[-1].messages[-1].content


def test_a_leader_injects_runs_and_retrieves(hire, shared, theirs):
    cleaner = hire(
        "cleaner",
        theirs,
        "raw.loc[0, 'n'] = 7; clean = raw[raw.n > 0]; dropped = len(raw) - len(clean)",
        "finish([1])",
        "finish(clean)",
        instructions="You clean tables.",
    )
    boss = hire(
        "boss",
        shared,
        "import pandas\n"
        "cleaner.inject('raw', sales)\n"
        "answer = cleaner.run('Clean raw', returns=pandas.DataFrame)\n"
        "dropped = cleaner.retrieve('dropped', int)\n"
        "finish((answer.ok, list(answer.value.n), dropped, list(sales.n)))",
        agents=[cleaner],
    )
    boss.session.inject("sales", pd.DataFrame({"n": [1, -2, 3]}))
    answer = boss.run("Get the sales cleaned")
    assert answer.value == (True, [7, 3], 1, [1, -2, 3])
    assert "must be DataFrame, not list" in told(cleaner)
    assert "cleaner: Agent  # You clean tables." in everything_in(boss.model.requests[0])
    assert (answer.usage.calls, boss.usage.calls, cleaner.usage.calls) == (4, 4, 3)


@pytest.mark.parametrize(
    "cell",
    [
        "answers = run_all([(a, 'go'), (b, 'go')], returns=str)",
        "import asyncio\nanswers = await asyncio.gather(a.run('go', str), b.run('go', str))",
    ],
)
def test_several_run_at_once(hire, shared, theirs, cell):
    asked = set()

    async def meet(request):
        asked.add(request.agent)
        while len(asked) < 2:
            await asyncio.sleep(0.001)
        return code(f"finish({request.agent!r})")

    team = [hire(name, theirs, model=ScriptedModel(meet)) for name in "ab"]
    boss = hire("boss", shared, f"{cell}\nfinish([x.value for x in answers])", agents=team)
    assert asyncio.run(asyncio.wait_for(boss.arun("Ask both"), 60)).value == ["a", "b"]


def test_a_child_acts_in_the_shared_world_with_its_own_rights(hire, shared, village, ada):
    child = hire("ada", shared, "me.give(village.farmers[1], 3); finish(village.farmers[1])")
    boss = hire(
        "boss",
        shared,
        "got = ada.run('Give three').value\nprint(got is village.farmers[1], got.coins)\n"
        "ada.retrieve('me').plan",
        "finish()",
        agents=[child],
    )
    boss.run("Have ada give")
    assert "True 13" in told(boss) and "Refused" in told(boss) and "buy hens" not in told(boss)


def test_cancelling_the_leader_stops_the_children(hire, shared, theirs):
    stopped = []

    async def main():
        asked = asyncio.Event()

        async def never(request):
            asked.set()
            try:
                await asyncio.Event().wait()
            finally:
                stopped.append(request.agent)

        leaf = hire("leaf", theirs, model=ScriptedModel(never))
        middle = hire("middle", theirs, "leaf.run('wait')", agents=[leaf])
        boss = hire("boss", shared, "middle.run('wait')", "finish(1)", agents=[middle])
        running = asyncio.ensure_future(boss.arun("Wait"))
        await asked.wait()
        running.cancel()
        await asyncio.wait([running])
        assert running.cancelled() and stopped == ["leaf"]
        assert not shared._client.engine.waiting and not theirs._client.engine.waiting
        assert (await boss.arun("Again")).value == 1

    asyncio.run(main())


def test_spawning_has_a_depth_limit_and_gives_no_rights(hire, shared, village):
    model = ScriptedModel(
        {
            "boss": [code("finish(spawn('clerk', 'You count.').run('Count', int).value)")],
            "boss/clerk": [code("finish(spawn('runner').run('Count', int).value + 1)")],
            "boss/clerk/runner": [
                code("spawn('deeper')"),
                code("village.weather = 'rain'"),
                code("finish(tools.count())"),
            ],
        }
    )
    shared.session("boss", admin=True)
    boss = hire("boss", shared, model=model, spawn_depth=2, tools={"count": lambda: 41})
    answer = boss.run("Count")
    assert (answer.value, answer.usage.calls, boss.usage.calls) == (42, 5, 5)
    assert "You count." in everything_in(model.requests[1])
    assert "name 'spawn' is not defined" in everything_in(model.requests[-1])
    assert "Refused" in told(boss) and village.weather == "clear"


def test_a_spawned_agent_calls_as_its_leaders_character(hire, shared, village):
    class Mint(Entity):
        @action
        def who(self) -> str:
            return "the orchestrator" if caller() is None else caller().name

    shared.inject("mint", Mint())
    shared.session("boss", me=village.farmers[0])
    script = {
        "boss": [code("me = village.farmers[1]\nfinish(spawn('a').run('Ask').value)")],
        "boss/a": [code("finish([mint.who(), spawn('b').run('Ask').value])")],
        "boss/a/b": [code("finish(mint.who())")],
    }
    boss = hire("boss", shared, model=ScriptedModel(script), spawn_depth=2)
    assert boss.run("Ask").value == [village.farmers[0].name] * 2


def test_a_spawned_name_is_the_same_agent_and_takes_no_other(hire, local):
    helper = hire("helper", local)
    replies = {
        "boss": [
            code("spawn('a').inject('x', 5); print(spawn('a').retrieve('x')); spawn('helper')"),
            code("for i in range(200): spawn(f'a{i}')"),
            "Done.",
        ]
    }
    boss = hire("boss", local, model=ScriptedModel(replies), agents=[helper], spawn_depth=1)
    boss.run("Spawn")
    said = everything_in(boss.model.requests[-1])
    assert "5" in said and "'helper' is taken" in said and "may spawn 100 agents" in said


def test_spawning_leaves_the_leaders_variables_alone(hire, local):
    cell = "data = [1]\nspawn('data').inject('x', 2)\nspawn('sum')\n"
    boss = hire(
        "boss", local, cell + "finish(sum(data) + spawn('data').retrieve('x'))", spawn_depth=1
    )
    assert boss.run("Spawn").value == 3


def test_a_reset_leader_keeps_its_agents_and_tools(hire, local):
    helper = hire("helper", local, "finish(1)")
    cell = "finish(helper.run('Go').value + tools.two())"
    boss = hire("boss", local, cell, agents=[helper], tools={"two": lambda: 2})
    boss.session.reset()
    assert boss.run("Add").value == 3


def test_the_leaders_budget_binds_its_children(hire, local):
    team = [hire(name, local, *["print(1)"] * 9) for name in "ab"]
    boss = hire(
        "boss",
        local,
        "run_all({a: 'go', b: 'go'})",
        "finish()",
        agents=team,
        budget=Budget(calls=4),
    )
    answer = boss.run("Spend")
    assert (answer.stop_reason, answer.usage.calls) == ("budget", 4)
    assert sum(len(agent.model.requests) for agent in team) == 3


def test_a_childs_failure_is_an_answer_that_is_not_ok(hire, local):
    child = hire("child", local, "print(1)", budget=Budget(calls=1))
    boss = hire(
        "boss",
        local,
        "a = child.run('go', int); finish((a.ok, a.value, a.stop_reason))",
        agents=[child],
    )
    assert boss.run("Try").value == (False, None, "budget")


def test_a_cycle_is_refused(hire, local):
    a = hire("a", local)
    b = hire("b", local, agents=[a])
    with pytest.raises(UsageError, match="cycle: a → b → a"):
        hire("a", local, agents=[b])

    child = hire("child", local, "tools.ask()", "finish()", tools={"ask": lambda: boss.run("Hm")})
    boss = hire("boss", local, "child.run('go'); finish()", agents=[child])
    assert boss.run("Go").ok
    assert "cycle: boss → child → boss" in told(child)


def test_a_child_cannot_use_the_leaders_other_agents(hire, local):
    a, b = hire("a", local, "friend.run('go')", "finish()"), hire("b", local)
    hire("boss", local, "a.inject('friend', b); a.run('go'); finish()", agents=[a, b]).run("Go")
    assert "belongs to another session" in told(a) and not b.model.requests


def test_two_tasks_for_one_child_wait_their_turn(hire, local):
    async def slow(request):
        await asyncio.sleep(0.02)
        return code(f"finish({len(request.messages)})")

    child = hire("child", local, model=ScriptedModel(slow))
    cell = "finish([a.value for a in child.run.map(['one', 'two'])])"
    assert hire("boss", local, cell, agents=[child]).run("Go").value == [2, 4]


def test_a_leaders_own_class_can_be_asked_for_only_in_its_runtime(hire, local):
    cell = (
        "from dataclasses import dataclass\n@dataclass\nclass Bid:\n    price: int\n"
        "print(near.run('Bid', Bid).value)\nfar.run('Bid', Bid)"
    )
    with Runtime("inline") as elsewhere:
        far = Agent("far", model=ScriptedModel([]), runtime=elsewhere)
        near = hire("near", local, "finish(Bid('x'))", "finish(Bid(3))")
        boss = hire("boss", local, cell, "finish()", agents=[near, far])
        boss.run("Get bids")
    assert "Bid(price=3)" in told(boss) and "Ask it for plain data" in told(boss)
    assert "Bid.price that must be int" in told(near)


def test_cells_cannot_copy_entities_into_another_runtime(hire, local):
    from sample_worlds import Farmer

    with Runtime("inline") as elsewhere:
        far = Agent("far", model=ScriptedModel([]), runtime=elsewhere)
        far.session.inject("rich", Farmer(name="rich", coins=99))
        boss = hire("boss", local, "far.retrieve('rich')", "finish()", agents=[far])
        boss.run("Forge")
    assert "holds entities" in told(boss)


@pytest.mark.parametrize("call", ["child.run('go', {})", "llm_query('go', {})"])
def test_a_quoted_type_is_never_evaluated(hire, local, call):
    cell = call.format("""list["print('ran' * 2)"]""")
    boss = hire("boss", local, cell, "finish()", agents=[hire("child", local)])
    boss.run("Go")
    assert "cannot be in quotes" in told(boss) and "ranran" not in told(boss)


def test_models_that_write_no_code_can_lead_and_be_led(hire, local):
    child = hire(
        "child", local, model=ScriptedModel([choice("finish", value="ok")]), interface="choice"
    )
    model = ScriptedModel([choice("child.run", task="Say ok"), choice("finish", value="done")])
    boss = hire("boss", local, model=model, agents=[child], interface="choice")
    assert boss.run("Ask").value == "done"
    assert "value='ok'" in told(boss)
    assert "returns" not in json.dumps(model.requests[0].schema)


def test_the_leaders_stream_has_its_childrens_cells(hire, local):
    boss = hire(
        "boss", local, "child.run('go'); finish()", agents=[hire("child", local, "finish()")]
    )

    async def main():
        return [event async for event in boss.stream("Go")]

    events = asyncio.run(main())
    assert [event.agent for event in events if isinstance(event, CellRan)] == ["child", "boss"]
    assert [event.agent for event in events if isinstance(event, Stopped)] == ["boss"]


def test_a_leaders_waiting_cell_survives_the_loss_of_the_kernel():
    with Runtime("process") as runtime:

        def crash():
            runtime._client.engine.backend._kernel.process.kill()
            time.sleep(0.05)

        replies = [code("tools.crash(); finish(xs + [3])")]
        child = Agent("child", model=ScriptedModel(replies), runtime=runtime, tools=[crash])
        cell = code("child.inject('xs', [1, 2]); finish(child.run('go', list[int]).value)")
        boss = Agent(
            "boss",
            model=ScriptedModel([cell, code("finish(child.retrieve('xs'))")]),
            runtime=runtime,
            agents=[child],
        )
        assert boss.run("Go").value == [1, 2, 3]
        runtime._client.engine.checkpoint()
        crash()
        assert boss.run("Again").value == [1, 2]


def test_mistaken_teams_are_named(hire, local):
    a = hire("a", local)
    for agents, message in [(a, "a list of agents"), (["a"], "Agent objects"), ([a, a], "taken")]:
        with pytest.raises(UsageError, match=message):
            hire("boss", local, agents=agents)
    assert "boss" not in local.sessions
