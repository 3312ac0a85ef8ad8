import itertools
import json

import pytest
from barter import Fair
from sample_worlds import choice

from townsim import (
    Agent,
    ContextOverflow,
    Memory,
    ModelError,
    Reply,
    Run,
    Runtime,
    ScriptedModel,
    Simulation,
    ToolCall,
)
from townsim.agents.models.base import estimate_usage
from townsim.worlds.town import Town


def code(source):
    return f"```python\n{source}\n```"


def size(request):
    return estimate_usage(request, "").prompt_tokens


def text(request):
    return "\n".join(message.content for message in request.messages)


def test_an_agent_lives_1000_ticks_in_4000_tokens_at_a_steady_cost():
    def reply(request):
        if request.purpose == "summary":
            return "I trade coins. " * 20
        tick = int(request.messages[-1].content.rpartition("Tick ")[2].partition(".")[0])
        if tick == 1000 and "Output" not in request.messages[-1].content:
            return code("found = history.search('day 3 was odd', 1); count = len(history)")
        return code(f"me.give(me, 1)  # day {tick} was {'odd' if tick % 2 else 'even'}")

    model = ScriptedModel(reply)
    with Simulation(Fair, agents=1, model=model, context=4_000, backend="inline") as sim:
        summary = sim.run(1000)
        session = sim.runtime.session("t0")
        assert "tick 3, you" in session.retrieve("found")[0]
        assert session.retrieve("count") == 1999
    assert (summary.failed_cells, summary.problems) == (0, 0)
    assert max(map(size, model.requests)) <= 3_100
    calls = Run.open(sim.path).calls()
    assert summary.usage.calls == len(calls) == len(model.requests) < 1_050

    def cost(first):
        return sum(c["prompt_tokens"] for c in calls if first <= c["tick"] < first + 200)

    assert cost(801) < 1.1 * cost(50)
    turns = [request for request in model.requests if request.purpose == "code"]
    cached = sum(b.messages[: len(a.messages)] == a.messages for a, b in itertools.pairwise(turns))
    assert cached > 950


def assert_each_is_a_prefix_of_the_next(requests):
    assert len(requests) > 2
    for before, after in itertools.pairwise(requests):
        assert after.messages[: len(before.messages)] == before.messages
        assert after.tools == before.tools


@pytest.mark.parametrize("interface", ["code", "stateless", "choice", "tools"])
def test_a_characters_request_is_a_prefix_of_its_next_though_its_options_change(interface):
    def reply(request):
        place = ["Park", "Market", "Hall"][len(request.messages) % 3]
        if request.tools:
            return Reply("", tool_calls=(ToolCall("go", json.dumps({"place": place})),))
        return choice("go", place=place) if request.schema else code(f"me.go({place!r})")

    model = ScriptedModel(reply)
    with Simulation(Town, agents=3, model=model, interface=interface, backend="inline") as sim:
        sim.run(2)
        sim.runtime.inject("almanac", {"tides": 2})
    with Simulation.resume(sim.path, model=model, backend="inline") as sim:
        sim.at(4, "town.weather = 'storm_warning'")
        sim.run(3)
    for name in {request.agent for request in model.requests}:
        requests = [request for request in model.requests if request.agent == name]
        assert_each_is_a_prefix_of_the_next(requests)
        assert text(requests[-1]).count("almanac") == (interface in ("code", "stateless"))


def test_names_that_change_are_told_once_and_reach_the_system_message_with_a_compaction():
    cells = ["rows.append('a')", "x = 1", "rows.pop(); drop('spare')", "x = 2"]
    model = ScriptedModel([*map(code, [*cells, *[f"# {'long ' * 200}\nx"] * 6]), *["Done."] * 2])
    with Runtime("inline") as rt:
        rt.inject("rows", [1])
        agent = Agent("a", model=model, runtime=rt, context=2_000, max_steps=11)
        agent.session.inject("spare", 1)
        agent.run("Go")
    first, grown, same, shrunk, *_, last = model.requests
    assert_each_is_a_prefix_of_the_next(model.requests[:5])
    assert grown.messages[-1].content.endswith("rows: list[int | str]\n```")
    assert "rows: " not in same.messages[-1].content
    assert shrunk.messages[-1].content.endswith("rows: list[int]\n# spare is gone\n```")
    assert ["spare" in request.messages[0].content for request in (first, last)] == [True, False]


def test_a_menu_is_not_repeated_while_it_stays_the_same():
    model = ScriptedModel(lambda request: choice("wait"))
    with Simulation(Fair, agents=1, model=model, interface="choice", backend="inline") as sim:
        sim.run(3)
    assert text(model.requests[-1]).count("- wait()") == 1


def talk(replies, context=2_000):
    model = ScriptedModel(replies)
    with Runtime("inline") as rt:
        answer = Agent("a", model=model, runtime=rt, context=context, max_steps=40).run(
            "Count hens"
        )
    return answer, model.requests


def test_old_outputs_go_before_anything_is_summarised():
    answer, requests = talk([*(code(f"print('{n}' * 1200)") for n in range(6)), "Done."])
    assert answer.ok
    assert {request.purpose for request in requests} == {"code"}
    assert "print('0' * 1200)" in text(requests[-1])
    assert "0" * 1200 not in text(requests[-1])
    assert "5" * 1200 in text(requests[-1])


@pytest.mark.parametrize("summary", ["I have counted 7 hens.", ModelError("no summary")])
def test_the_task_outlives_the_messages_that_are_summarised(summary):
    def reply(request):
        if request.purpose == "summary" and isinstance(summary, Exception):
            raise summary
        return summary if request.purpose == "summary" else code(f"x = 1  # {'long ' * 60}")

    answer, requests = talk(reply)
    assert answer.usage.calls > 40 or isinstance(summary, Exception)
    assert all("Count hens" in text(request) for request in requests)
    assert ("7 hens" in text(requests[-1])) is isinstance(summary, str)
    assert max(map(size, requests)) < 1_600


def test_a_window_smaller_than_was_said_is_learnt_from_one_overflow():
    def reply(request):
        if size(request) > 2_000:
            raise ContextOverflow("too long")
        return "A note." if request.purpose == "summary" else code(f"x = 1  # {'long ' * 60}")

    answer, requests = talk(reply, context=100_000)
    assert answer.stop_reason == "max_steps"
    assert sum(size(r) > 2_000 and r.purpose == "code" for r in requests) == 1


def live(cells, ticks=None, **options):
    """One trader who sends these cells. Gives the model and the closed simulation."""
    script = iter(cells)

    def reply(request):
        return (
            "Hens matter most." if request.purpose == "reflection" else code(next(script, "pass"))
        )

    model = ScriptedModel(reply)
    with Simulation(Fair, agents=1, model=model, backend="inline", max_steps=1, **options) as sim:
        sim.run(ticks or len(cells) + 1)
    return model, sim


FACTS = (
    "remember('Bo owes me three hens', 3); remember('The miller cheats at cards', 9); "
    "remember('Hens lay less in winter', 8); remember('磨坊主喜欢喝茶')"
)


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("hen", "Hens lay less"),
        ("who owes hens?", "Bo owes"),
        ("zebra", "The miller"),
        ("谁喝茶", "磨坊主"),
    ],
)
def test_recall_ranks_by_relevance_and_importance_with_no_model_call(query, first):
    model, _ = live([FACTS, f"print(recall({query!r})[0])"])
    assert f"```\n{first}" in model.requests[-1].messages[-1].content
    assert len(model.requests) == 3


def test_of_two_alike_the_more_recent_is_recalled_first():
    model, _ = live(["remember('Hens cost 3')", "remember('Hens cost 4')", "print(recall('hens'))"])
    assert "['Hens cost 4', 'Hens cost 3']" in text(model.requests[-1])


def test_what_is_relevant_comes_with_the_observation_and_survives_a_fork():
    cells = [
        "remember('When the sky says RAIN, stay in'); remember('Zebras bite')",
        "remember('No luck'); 1 / 0",
    ]
    model, sim = live(cells)
    with Simulation.fork(sim.path, 3, model=model, backend="inline") as fork:
        told = fork.prompt("t0").messages[-1].content
    assert told.endswith("You remember:\n- (tick 1) When the sky says RAIN, stay in")


def test_any_embedder_can_judge_relevance():
    def embed(texts):
        return [[float("miller" in text or "flour" in text), 0.1] for text in texts]

    model, _ = live([FACTS, "print(recall('flour', 1))"], memory=Memory(embedder=embed, recalled=0))
    assert "['The miller cheats at cards']" in model.requests[-1].messages[-1].content


def test_reflection_condenses_memories_once_they_add_up():
    model, _ = live([FACTS, "print(recall('matter', 1))"], 5, memory=Memory(reflect_after=20))
    [reflection] = [request for request in model.requests if request.purpose == "reflection"]
    assert "miller" in text(reflection)
    assert "['Hens matter most.']" in text(model.requests[-1])


@pytest.mark.parametrize("call", ["rest(2)", "remember('x')", "recall('x')", "llm_query('x')"])
def test_a_world_can_switch_a_helper_off(call):
    model, sim = live([call], settings={"agent_helpers": ()})
    assert call.partition("(")[0] + "(" not in model.requests[0].messages[0].content
    assert "not available here" in Run.open(sim.path).cells()[0]["error"]


@pytest.mark.parametrize(
    ("cell", "told"),
    [
        ("history[-2]", "IndexError: history has no message -2"),
        ("history[50]", "IndexError: history has no message 50"),
        ("history[::0]", "ValueError: slice step cannot be zero"),
        ("history[0], history[-1]", "('told: Count hens', 'told: Count hens')"),
    ],
)
def test_a_bad_index_into_history_fails_the_cell_and_not_the_run(cell, told):
    answer, requests = talk([code(cell), "Three."])
    assert answer.text == "Three."
    assert told in requests[-1].messages[-1].content
