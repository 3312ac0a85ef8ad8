import asyncio
import json

import pytest
from barter import Fair

from townsim import Agent, Budget, BudgetSpent, Limits, Run, Runtime, ScriptedModel, Simulation


def model_for(cell, answer):
    def reply(request):
        if request.purpose == "query":
            return answer(request.messages[0].content)
        return f"```python\n{cell}\n```"

    return ScriptedModel(reply)


def run(rt, cell, answer, **options):
    model = model_for(cell, answer)
    agent = Agent("asker", model=model, runtime=rt, max_steps=2, **options)
    return agent.run("Go"), model


@pytest.mark.parametrize(
    ("returns", "reply", "value"),
    [
        ("str", "<think>hm</think>Paris", "Paris"),
        ("bool", '{"value": true}', True),
        ("bool", "false", False),
        ("list[int]", 'Sure: {"value": [1, 2]}', [1, 2]),
        ("tuple[str, float]", '{"value": ["a", 1]}', ("a", 1.0)),
    ],
)
def test_a_cell_gets_a_typed_value(shared, returns, reply, value):
    answer, model = run(shared, f"finish(llm_query('Well?', returns={returns}))", lambda _: reply)
    assert (answer.value, answer.usage.calls) == (value, 2)
    assert len(model.requests[1].messages) == 1
    assert (model.requests[1].schema is None) == (returns == "str")


def test_a_value_can_be_of_the_cell_s_own_dataclass(shared):
    cell = "import dataclasses\n@dataclasses.dataclass\nclass P:\n age: int\n"
    cell += "finish(llm_query('?', P).age)"
    assert run(shared, cell, lambda _: '{"value": {"age": 3}}')[0].value == 3


def test_a_batch_runs_at_once_and_keeps_its_order(shared):
    arrived = []

    async def answer(prompt):
        arrived.append(prompt)
        while len(arrived) < 4:
            await asyncio.sleep(0)
        for _ in range(10 * (4 - int(prompt[0]))):
            await asyncio.sleep(0)
        return json.dumps({"value": int(prompt[0])})

    assert run(shared, "finish(llm_query_batched(map(str, range(4)), int))", answer)[0].value == [
        0,
        1,
        2,
        3,
    ]


def test_a_wrong_answer_is_asked_for_once_more_and_then_raises(shared):
    def mended(prompt):
        return json.dumps({"value": 2 if prompt[0] == "a" or "must be int" in prompt else "two"})

    answer, _ = run(shared, "finish(llm_query_batched(['a', 'b'], int))", mended)
    assert (answer.value, answer.usage.calls) == ([2, 2], 4)
    _, model = run(shared, "llm_query('a', int)", lambda _: "no idea")
    assert "prompt 0 got no usable answer" in model.requests[3].messages[-1].content


def test_queries_count_against_the_budget_and_the_cell_s_limit():
    cell = "llm_query_batched(['a'] * 9)"
    with Runtime("inline") as rt:
        answer, model = run(rt, cell, str, budget=Budget(calls=5))
        assert (answer.stop_reason, len(model.requests)) == ("budget", 5)
        assert "an agent that has a model" in rt.execute(cell).error
    with Runtime("inline", limits=Limits(calls=8)) as rt:
        assert "8 calls out" in run(rt, cell, str)[1].requests[-1].messages[-1].content


def test_a_run_stopped_among_its_queries_resumes_replays_and_forks():
    cell = "a = llm_query(me.name); b = llm_query_batched([a, 'xx']); "
    cell += "me.give(fair.traders[0], len(b[0]) % 2)"
    with Simulation(Fair, model=model_for(cell, str.upper), backend="inline") as sim:
        unbroken = sim.run(2)
    model = model_for(cell, str.upper)
    sim = Simulation(Fair, model=model, budget=Budget(calls=8), backend="process", out="a.db")
    with sim, pytest.raises(BudgetSpent):
        sim.run(2)
    with Simulation.resume("a.db", model=model, backend="process") as sim:
        resumed = sim.run()
    assert (resumed.state_hash, resumed.failed_cells) == (unbroken.state_hash, 0)
    assert len(model.requests) == unbroken.usage.calls == len(Run.open("a.db").calls()) == 24
    assert Simulation.replay("a.db", backend="inline").ok
    with Simulation.fork("a.db", 0, backend="inline") as fork:
        assert fork.run().reused_replies == 24
