import asyncio
import json
import sqlite3

import pytest
from tills import Till, cell, one_cell, till_task

from townsim import (
    Budget,
    ModelError,
    ModelUnavailable,
    Reply,
    ScriptedModel,
    ToolCall,
    UsageError,
    UserTurn,
    evaluate,
)

RIGHT = one_cell(lambda request: "till.refund(5)")


def play(tasks, script, **options):
    options = {"interfaces": "code", "backend": "inline"} | options
    return evaluate(tasks, ScriptedModel(script), **options)


def exported(evaluation, path):
    evaluation.export(path)
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_combination_is_played_at_once_and_from_a_clean_state():
    arrived, everyone = [], asyncio.Event()

    async def together(request):
        arrived.append(request)
        if len(arrived) == 16:
            everyone.set()
        await asyncio.wait_for(everyone.wait(), 60)
        return RIGHT(request)

    result = evaluate(
        [till_task("a"), till_task("b")],
        {"x": ScriptedModel(together), "y": ScriptedModel(together)},
        interfaces=["code", "stateless"],
        repeats=2,
        parallel=16,
        backend="inline",
    )
    assert len({(e.task, e.model, e.interface, e.repeat) for e in result.episodes}) == 16
    assert [row["pass_rate"] for row in result.summary()] == [1] * 4
    assert "Scripted, with no language model: x, y." in str(result)


def test_a_row_that_mixes_interfaces_says_so():
    def weak(request):
        return '{"action": "finish"}' if request.schema else cell("oops")

    result = play([till_task("a")], weak, interfaces=["auto", "code"])
    assert [row["stepped_down"] for row in result.summary()] == [1, 0]
    assert "stepped down from code to choice in 1 of 1 episodes" in str(result)


def test_pass_k_is_the_chance_that_k_tries_all_pass():
    tries = [[cell("till.refund(5)"), "Done."]] * 3 + [["No."]]
    [row] = play(till_task(), [x for each in tries for x in each], repeats=4, parallel=1).summary()
    assert row["pass_k"] == {1: 3 / 4, 2: 3 / 6, 3: 1 / 4, 4: 0}
    assert row["steps"] == 7 / 4
    assert row["tokens_per_solved"] == pytest.approx(row["tokens"] * 4 / 3)


def test_giving_up_early_never_looks_efficient():
    result = play(till_task(), ["I cannot."])
    assert result.summary()[0]["tokens_per_solved"] is None
    assert "none solved" in str(result)


@pytest.mark.parametrize(
    ("code", "reward"),
    [("till.refund(5)", 1), ("till.refund(1)", 0.1), ("till.refund(5); till.lock()", 0), ("0", 0)],
)
def test_reward_is_the_mean_of_the_checks_unless_a_constraint_breaks(code, reward):
    task = till_task(
        checks={"all": lambda till: till.refunded == 5, "some": lambda till: till.refunded / 5},
        constraints={"still open": lambda till: not till.locked},
    )
    [episode] = play(task, one_cell(lambda request: code)).episodes
    assert (episode.reward, episode.passed) == (reward, reward == 1)


def test_neither_assignment_nor_a_variable_of_the_same_name_fools_a_check():
    cheats = ["till.refunded = 5", "class Fake: refunded = 5\ntill = Fake()"]
    [episode] = play(till_task(), [*map(cell, cheats), "Done."], backend="process").episodes
    assert [failed.error[:7] for failed in episode.failed_cells] == ["Refused"]
    assert [(v.score, v.problem) for v in episode.verdicts] == [(0, "")]


def test_checks_see_each_turn_s_state_and_answer_and_the_agent_s_variables():
    first = UserTurn(
        "Refund 2.", returns=int, checks={"two": lambda till, answer: answer == till.refunded == 2}
    )
    task = till_task(
        turns=[first, "And 3 more."],
        checks={"kept": lambda n, answer: (n, answer) == (2, "Done."), "lost": lambda m: True},
    )
    script = [cell("n = 2; till.refund(n); finish(n)"), cell("till.refund(3)"), "Done."]
    [episode] = play(task, script).episodes
    assert [(v.turn, v.score) for v in episode.verdicts] == [(1, 1), (2, 1), (2, 0)]
    assert "m" in episode.verdicts[-1].problem


def test_a_check_can_read_the_host_s_own_database():
    def setup(rt):
        db = sqlite3.connect(":memory:")
        rt.bridge("db", db)
        return {"db": db}

    task = till_task(
        setup=setup,
        checks={"made": lambda db: db.execute("SELECT * FROM t").fetchall() == [(1,)]},
        solution="db.execute('CREATE TABLE t AS SELECT 1')",
    )
    result = evaluate(task, backend="inline")
    assert [
        (e.interface, e.failed_cells, e.verdicts[0].problem, e.passed) for e in result.episodes
    ] == [(interface, (), "", True) for interface in ("stateless", "code")]


def test_a_check_sees_the_runtime_s_object_even_if_the_setup_returns_the_one_it_injected():
    def setup(rt):
        rt.inject("till", till := Till())
        return {"till": till}

    ended = []
    play(till_task(setup=setup), RIGHT, backend="process", on_episode=ended.append)
    assert [episode.passed for episode in ended] == [True]


def test_the_table_names_a_check_that_raised():
    assert "no variable 'til'" in str(play(till_task(checks={"c": lambda til: True}), RIGHT))


def test_errors_of_the_api_are_counted_apart_from_the_agent_s_own():
    script = [cell("till.refund(0)"), cell("1 / 0"), "```python\nx = (", "Sorry."]
    [row] = play(till_task(), script).summary()
    assert (row["api_errors"], row["other_errors"]) == (1, 2)


@pytest.mark.parametrize(
    ("options", "script"),
    [({"budget": Budget(calls=3)}, []), ({}, [ModelUnavailable("the server has gone")])],
)
def test_an_episode_that_could_not_be_finished_is_not_a_failure(options, script):
    right = [cell("till.refund(5)"), "Done."]
    result = play(till_task(), right + script + right, repeats=3, parallel=1, **options)
    assert [episode.passed for episode in result.episodes] == [True]
    assert result.stopped
    assert result.stopped in str(result)


def test_a_refused_request_fails_its_episode_and_is_named():
    result = play(till_task(turns=["One.", "Two."]), [ModelError("no tools here")])
    assert result.summary()[0]["model_errors"] == 1
    assert "no tools here" in str(result)


def test_a_trajectory_is_the_chat_that_the_model_had_with_its_reward(tmp_path):
    calls = tuple(ToolCall("till_refund", json.dumps({"cents": n})) for n in (2, 3))
    result = play(till_task(), [Reply("", tool_calls=calls), "Done."], interfaces="tools")
    [line] = exported(result, tmp_path / "t.jsonl")
    assert (line["format"], line["reward"], line["scripted"]) == (1, 1, True)
    _, asked, called, *answers, last = line["messages"]
    assert asked == {"role": "user", "content": "Refund 5 cents."}
    assert [m["tool_call_id"] for m in answers] == [call["id"] for call in called["tool_calls"]]
    assert last == {"role": "assistant", "content": "Done.", "weight": 1}
    assert line["tools"][0]["function"]["name"] == "till_refund"
    with pytest.raises(UsageError, match="exists"):
        result.export(tmp_path / "t.jsonl")


def test_each_reply_is_trained_on_once_and_with_the_prompt_that_it_had(tmp_path):
    script = ["<think>Hm.</think>" + cell("llm_query('Hi')"), "Hello.", cell("1"), "Done."]
    model = ScriptedModel(script)
    result = evaluate(till_task(), model, interfaces="code", backend="inline")
    trained = {
        message["content"]: [m["content"] for m in line["messages"][:at]]
        for line in exported(result, tmp_path / "t.jsonl")
        for at, message in enumerate(line["messages"])
        if message.get("weight")
    }
    prompts = ([m.content for m in request.messages] for request in model.requests)
    assert trained == dict(zip(script, prompts, strict=True))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: till_task(checks={}), "no checks"),
        (lambda: till_task(checks=[len]), "dict of names"),
        (lambda: till_task(checks={"c": bool}), "needs parameters"),
        (lambda: till_task(checks={"c": len}), "needs parameters"),
        (lambda: till_task(checks={"c": asyncio.sleep}), "not an async one"),
        (lambda: till_task(setup=asyncio.sleep), "plain function"),
        (lambda: play(till_task(setup=lambda rt: rt.bridge("till", len)), []), "is bridged"),
        (lambda: play(till_task(), RIGHT, interfaces=None), "at least one interface"),
        (lambda: till_task(turns=[]), "at least one turn"),
        (lambda: till_task(solution=["a", "b"]), "one cell for each turn"),
        (lambda: till_task(constraints={"refunded": lambda: True}), "two checks named"),
        (lambda: play([till_task(), till_task()], RIGHT), "two tasks are named"),
        (lambda: play(till_task(), RIGHT, interfaces="json"), "not an interface"),
        (lambda: play(till_task(checks={"c": lambda till: None}), RIGHT), "returned None"),
        (lambda: play(till_task(setup=lambda rt: Till(x=1)), RIGHT), "setup of refund"),
        (lambda: evaluate(till_task()), "no task has a reference solution"),
        (lambda: evaluate(till_task(), "gpt"), "OpenAIModel"),
    ],
)
def test_a_mistake_is_named(make, cause):
    with pytest.raises(UsageError, match=cause):
        make()
