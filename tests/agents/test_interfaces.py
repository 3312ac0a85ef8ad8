import json

import jsonschema
import pytest
from barter import Fair
from fake_server import FakeServer, completion, error
from sample_worlds import Farmer, Village

from townsim import Agent, OpenAIModel, Reply, Run, Runtime, ScriptedModel, Simulation, ToolCall


def code(source):
    return f"```python\n{source}\n```"


def calls(*pairs):
    return Reply("", tool_calls=tuple(ToolCall(name, json.dumps(args)) for name, args in pairs))


@pytest.fixture
def rt():
    with Runtime("inline") as runtime:
        village = runtime.inject(
            "village", Village(farmers=[Farmer(name="ada"), Farmer(name="bo")])
        )
        runtime.session("ada", me=village.farmers[0])
        yield runtime


def coins(rt):
    return [farmer.coins for farmer in rt.ref("village").farmers]


def price(item: str, count: int = 1) -> float:
    """What some items cost."""
    return 2.5 * count


GIVE = {"to": "bo", "coins": 2}
TASK = {
    "code": [code("me.give(village.farmers[1], 2); tools.price('tea', 2)"), code("finish(5.0)")],
    "tools": [
        calls(("give", GIVE), ("price", {"item": "tea", "count": 2})),
        calls(("finish", {"value": 5})),
    ],
    "choice": [
        json.dumps({"action": {"name": name, "arguments": arguments}})
        for name, arguments in [
            ("give", GIVE),
            ("tools.price", {"item": "tea", "count": 2}),
            ("finish", {"value": 5}),
        ]
    ],
}


@pytest.mark.parametrize("interface", ["auto", "code", "stateless", "tools", "choice"])
def test_every_interface_does_the_same_task_through_cells(rt, interface):
    model = ScriptedModel(TASK.get(interface, TASK["code"]))
    agent = Agent("ada", model=model, runtime=rt, tools=[price], interface=interface)
    assert agent.run("Pay bo", returns=float).value == 5.0
    assert coins(rt) == [8, 12]
    assert "5.0" in model.requests[-1].messages[-1].content


def test_stateless_cells_start_with_fresh_variables(rt):
    model = ScriptedModel([code("x = 1; me = None"), code("print(me.name); x"), "No x."])
    Agent("ada", model=model, runtime=rt, interface="stateless").run("Go")
    told = model.requests[-1].messages[-1].content
    assert "ada" in told
    assert "NameError" in told
    assert "variables are kept" not in told


def test_the_calls_of_one_reply_happen_together_or_not_at_all(rt):
    model = ScriptedModel([calls(("give", GIVE), ("give", GIVE | {"coins": 99})), "It failed."])
    Agent("ada", model=model, runtime=rt, interface="tools").run("Go")
    assert coins(rt) == [10, 10]
    assert model.requests[-1].messages[-1].role == "tool"


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (calls(("steal", {})), "no such tool"),
        (calls(("give", {"to": "zed", "coins": 1})), '"ada" | "bo"'),
        (Reply("", tool_calls=(ToolCall("give", '{"to": "b'),)), "not JSON"),
        (Reply(code("me.give(me, 1)")), "Call one of the tools"),
    ],
)
def test_a_bad_tool_call_is_explained_and_left_out_of_the_history(rt, bad, told):
    model = ScriptedModel([bad, "Sorry."])
    Agent("ada", model=model, runtime=rt, interface="tools").run("Go")
    assert told in model.requests[-1].messages[-1].content
    assert not any(message.tool_calls for message in model.requests[-1].messages)


def test_on_the_wire_every_tool_call_has_its_answer():
    give = {"name": "give", "arguments": json.dumps({"to": "t0", "coins": 1})}
    both = [{"id": f"x{i}", "type": "function", "function": give} for i in range(2)]
    with FakeServer(lambda body: completion(None, tool_calls=both)) as server:
        model = {"t1": OpenAIModel("fake", base_url=server.url)}
        with Simulation(Fair, model=model, interface="tools", backend="inline") as sim:
            sim.run(1)
        with Simulation.resume(sim.path, backend="inline") as sim:
            assert sim.run(1).failed_cells == 0
    body = server.requests[-1]
    *_, asked, first, second, news = body["messages"]
    assert [call["id"] for call in asked["tool_calls"]] == [
        first["tool_call_id"],
        second["tool_call_id"],
    ]
    assert "t0.coins" in second["content"]
    assert news["role"] == "user"
    offered = {tool["function"]["name"]: tool["function"] for tool in body["tools"]}
    jsonschema.validate(json.loads(give["arguments"]), offered["give"]["parameters"])


def weak(request):
    if request.schema is None:
        return "I would like to give a coin."
    return json.dumps({"action": {"name": "give", "arguments": {"to": "t0", "coins": 1}}})


def test_auto_steps_down_within_the_turn_and_the_run_records_it():
    strong = ScriptedModel(lambda request: code("me.give(fair.traders[0], 1)"))
    model = {"t1": ScriptedModel(weak), "t2": strong}
    with Simulation(Fair, model=model, backend="inline") as sim:
        sim.run(1)
    with Simulation.resume(sim.path, model=model, backend="inline") as sim:
        sim.run(1)
    steps = [(c["agent"], c["tick"], c["purpose"]) for c in Run.open(sim.path).calls()]
    assert [step[1:] for step in steps if step[0] == "t1"] == [
        (1, "code"),
        (1, "code"),
        (1, "choice"),
        (2, "choice"),
    ]
    assert {step[2] for step in steps if step[0] == "t2"} == {"code"}


def test_auto_keeps_a_model_on_code_after_a_few_slips(rt):
    replies = [code("x = 1"), code("y = 2"), code("oops"), code("oops("), code("finish(1)")]
    model = ScriptedModel(replies)
    assert Agent("ada", model=model, runtime=rt).run("Go").value == 1
    assert {request.purpose for request in model.requests} == {"code"}


@pytest.mark.parametrize("typos", [("me.Coins", "np.mean([1])"), ("print(1", "me.give()", "x")])
def test_typos_do_not_step_a_model_down_even_as_its_first_replies(rt, typos):
    model = ScriptedModel([*map(code, typos), code("finish(1)")])
    answer = Agent("ada", model=model, runtime=rt).run("Go")
    assert (answer.value, answer.stepped_down) == (1, False)
    assert {request.purpose for request in model.requests} == {"code"}


def test_a_step_down_is_logged_and_in_the_answer_and_ends_with_the_task(rt, caplog):
    finish = json.dumps({"action": {"name": "finish", "arguments": {"value": "ok"}}})
    model = ScriptedModel([code("oops"), code("oops"), finish, code("oops"), code("finish(2)")])
    agent = Agent("ada", model=model, runtime=rt)
    assert [agent.run("Go").stepped_down for _ in range(2)] == [True, False]
    assert [r.purpose for r in model.requests] == ["code", "code", "choice", "code", "code"]
    [logged] = caplog.messages
    assert logged.startswith("ada stepped down from code to choice")


def ticks_on_code(sim):
    return [call["tick"] for call in Run.open(sim.path).calls() if call["purpose"] == "code"]


def test_a_character_that_stepped_down_tries_code_again_ever_more_rarely(caplog):
    with Simulation(Fair, agents=1, model=ScriptedModel(weak), backend="inline") as sim:
        sim.run(6)
    with Simulation.resume(sim.path, model=ScriptedModel(weak), backend="inline") as sim:
        assert sim.summary.stepped_down == ("t0",)
        assert sim.run(8).cells == 14
    assert ticks_on_code(sim) == [1, 1, 5, 13]
    assert Run.open(sim.path).stepped_down() == {"t0": 14}
    assert caplog.messages == ["t0 kept failing at code, and stepped down to choice in tick 1."]


@pytest.mark.parametrize(("name", "back_at"), [("scripted", 5), ("better", 2)])
def test_a_step_down_ends_with_its_cause(name, back_at):
    with Simulation(Fair, agents=1, model=ScriptedModel(weak), backend="inline") as sim:
        sim.run(1)
    model = ScriptedModel(lambda r: weak(r) if r.schema else code("me.give(me, 1)"))
    model.name = name
    with Simulation.resume(sim.path, model=model, backend="inline") as sim:
        assert sim.run(6).stepped_down == ("t0",)
    assert ticks_on_code(sim) == [1, 1, *range(back_at, 8)]


@pytest.mark.parametrize("interface", ["auto", "stateless", "tools", "choice"])
def test_a_character_can_pass_in_plain_words(interface):
    model = ScriptedModel(lambda request: "I do nothing this turn.")
    with Simulation(Fair, agents=1, model=model, interface=interface, backend="inline") as sim:
        summary = sim.run(3)
    assert (summary.usage.calls, summary.problems, summary.stepped_down) == (3, 0, ())
    assert Run.open(sim.path).stepped_down() == {}


def test_unfenced_code_after_prose_runs_unless_the_reply_could_be_an_answer(rt):
    reply = "I could pay bo.\nme.give(village.farmers[1], 2)"
    model = ScriptedModel([reply, "I have not.", reply, "Paid.\nfinish(2)"])
    agent = Agent("ada", model=model, runtime=rt)
    assert agent.run("What could you do?").text == "I have not."
    assert "```text" in model.requests[1].messages[-1].content
    assert coins(rt) == [10, 10]
    assert agent.run("Pay", returns=int).value == 2
    assert coins(rt) == [8, 12]


def test_auto_stays_on_code_where_there_is_nothing_to_choose():
    with Runtime("inline") as rt:
        model = ScriptedModel([code("oops")] * 4)
        Agent("analyst", model=model, runtime=rt, max_steps=4).run("Go")
    assert {request.purpose for request in model.requests} == {"code"}


def test_auto_leaves_a_task_on_code_however_many_ordinary_errors_it_meets(rt):
    model = ScriptedModel([*[code("1 / 0")] * 8, "I give up."])
    assert Agent("ada", model=model, runtime=rt).run("Go").stop_reason == "answered"
    assert {request.purpose for request in model.requests} == {"code"}


def test_a_server_that_wants_an_assistant_after_a_tool_gets_one():
    call = {"id": "x", "type": "function", "function": {"name": "wait", "arguments": "{}"}}

    def strict(body):
        if [message["role"] for message in body["messages"][-2:]] == ["tool", "user"]:
            return error(400, "Unexpected role 'user' after role 'tool'")
        return completion(None, tool_calls=[call])

    with FakeServer(strict) as server:
        model = OpenAIModel("fake", base_url=server.url)
        with Simulation(Fair, agents=1, model=model, interface="tools", backend="inline") as sim:
            assert sim.run(3).problems == 0
    assert len(server.requests) == 4
