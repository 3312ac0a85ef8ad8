"""Fan-outs, branches, reviewers' loops, failed candidates and async runs, with scripted agents."""

import asyncio
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Literal

import pandas as pd
import pytest
from sample_worlds import Farmer, code
from stage_workers import RAW, agent, statuses, told

from townsim import (
    Agent,
    Budget,
    CellRan,
    ModelUnavailable,
    Pipeline,
    PipelineOutputs,
    Runtime,
    ScriptedModel,
    Stage,
    StageAttempt,
    StageFailed,
    UsageError,
)


def always(name, runtime, cell, **options):
    return Agent(name, model=ScriptedModel(lambda _: code(cell)), runtime=runtime, **options)


def by_item(outputs, stage):
    return {x.item: x.status for x in outputs.attempts if x.stage == stage}


def test_an_agent_does_each_item_of_a_list_that_another_made(shared):
    barrier = threading.Barrier(3, timeout=30)

    async def reply(request):
        await asyncio.to_thread(barrier.wait)
        return code("finish(tools.twice(n) + offset + shift(0))")

    def twice(n):
        return 2 * n

    planner = agent("planner", shared, "finish(['a'])", "finish([3, 1, 2])")
    worker = Agent("worker", model=ScriptedModel(reply), runtime=shared, tools=[twice])
    worker.session.inject("offset", 100)
    worker.session.bridge("shift", lambda n: n + 10)
    before = shared.sessions
    pipeline = Pipeline(
        [
            Stage(planner, "Plan", outputs=["numbers"]),
            Stage(worker, "Go", inputs={"n": int}, each={"n": "numbers"}, outputs={"m": int}),
            Stage(agent("adder", shared, "finish(sum(m))"), "Add", inputs=["m"], outputs=["sum"]),
        ]
    )
    outputs = pipeline.run()
    assert outputs == {"numbers": [3, 1, 2], "m": [116, 112, 114], "sum": 342}
    assert "numbers must be list[int]" in outputs.attempts[0].problem
    assert (outputs.usage.calls, worker.usage.calls) == (6, 3)
    assert sum(attempt.usage.calls for attempt in outputs.attempts) == 6
    assert [len(request.messages) for request in worker.model.requests] == [2, 2, 2]
    assert set(shared.sessions) == {*before, "adder"}
    assert {status for _, status in statuses(pipeline.run())} == {"reused"}


def test_a_copy_has_the_rights_and_the_budget_of_its_agent(local):
    ada, bo = (local.inject(name, Farmer(name=name)) for name in ("ada", "bo"))
    local.session("w", me=ada).inject("rules", [1], read_only=True)
    cells = ["bo.coins = 99; finish(0)", "rules.append(2); finish(0)", "finish(me is ada)"]
    worker = agent("w", local, *cells, budget=Budget(calls=3))
    stage = Stage(worker, "Go", inputs=["n"], each="n", outputs=["x"], concurrency=1)
    with pytest.raises(StageFailed, match=r"w\[1\] failed.*budget of 3 calls") as caught:
        Pipeline([stage]).run(n=[1, 2])
    assert caught.value.outputs["x"] == [True, None]
    assert bo.coins != 99 and worker.session.retrieve("rules") == [1]


def test_a_copy_waits_for_approval_as_its_agent_would(local):
    sent = []
    options = {"needs_approval": ["send"], "approver": lambda request: request.arguments["n"] > 1}
    tools = {"send": lambda n: sent.append(n) or n}
    worker = always("w", local, "finish(tools.send(n))", tools=tools, max_steps=1, **options)
    stage = Stage(worker, "Go", inputs=["n"], each="n", outputs=["x"], attempts=1, required=False)
    assert Pipeline([stage]).run(n=[1, 2])["x"] == [None, 2] and sent == [2]


def test_entities_stay_themselves_through_a_fan_out(local):
    for name in ("ada", "bo"):
        local.inject(name, Farmer(name=name))
    judge = agent("judge", local, "finish(same[0] is ada and same[1] is bo)")
    stages = [
        Stage(agent("picker", local, "finish([ada, bo])"), "Pick", outputs=["who"]),
        Stage(
            always("w", local, "finish(who)"), "Go", inputs=["who"], each="who", outputs=["same"]
        ),
        Stage(judge, "Judge", inputs=["same"], outputs={"ok": bool}),
    ]
    assert Pipeline(stages).run()["ok"] is True


def test_only_new_items_are_done_again_and_equal_items_are_separate_samples():
    done = []

    def draw(n):
        done.append(n)
        return len(done)

    stage = Stage(draw, inputs=["n"], each="n", outputs={"x": int}, concurrency=1)
    pipeline = Pipeline([stage])
    assert pipeline.run(n=[5, 5, 6])["x"] == [1, 2, 3]
    assert pipeline.run(n=[7, 6, 5, 5])["x"] == [4, 3, 1, 2]
    assert pipeline.run(n=[])["x"] == [] and done == [5, 5, 6, 7]


def test_concurrency_bounds_the_items_under_way():
    running = []

    async def work(n):
        running.append(n)
        await asyncio.sleep(0.01)
        count = len(running)
        running.remove(n)
        return count

    stage = Stage(work, inputs=["n"], each="n", outputs=["count"], concurrency=2)
    assert max(Pipeline([stage]).run(n=list(range(6)))["count"]) == 2


def test_a_failed_candidate_leaves_the_others_usable(caplog):
    def invert(n):
        return 1 / n

    def label(n, inverse):
        return f"{n}: {inverse}"

    def best(inverse):
        return max(x for x in inverse if x is not None)

    def pipeline(required, scores=list[float | None]):
        both = {"n": "ns", "inverse": "inverse"}
        stages = [
            Stage(
                invert,
                inputs=["n"],
                each={"n": "ns"},
                outputs={"inverse": float},
                required=required,
            ),
            Stage(label, inputs=["n", "inverse"], each=both, outputs={"labels": str}),
            Stage(best, inputs={"inverse": scores}, outputs={"top": float}),
        ]
        return Pipeline(stages, out="p.db")

    with pytest.raises(StageFailed, match=r"stage invert\[1\] failed: ZeroDivision") as caught:
        pipeline(True).run(ns=[4, 0, 2])
    assert caught.value.outputs == {"inverse": [0.25, None, 0.5]}
    outputs = pipeline(False).run(ns=[4, 0, 2])
    assert (outputs["labels"], outputs["top"]) == (["4: 0.25", None, "2: 0.5"], 0.5)
    assert by_item(outputs, "invert") == {0: "reused", 1: "failed", 2: "reused"}
    assert list(outputs.failed) == ["invert[1]"] and list(outputs.skipped) == ["label[1]"]
    assert "invert[1] failed" in caplog.text
    with pytest.raises(UsageError, match=r"Ask for list\[float \| None\]"):
        pipeline(False, list[float])


def test_what_a_failed_stage_did_not_make_is_none_only_where_a_type_says_so():
    outputs = Pipeline(
        [
            Stage(lambda: 1 / 0, outputs={"a": int}, required=False),
            Stage(lambda a: a + 1, inputs=["a"], outputs=["b"]),
            Stage(lambda a: a is None, inputs={"a": int | None}, outputs=["c"]),
        ]
    ).run()
    assert outputs == {"c": True} and outputs.skipped == {"b": "there is no a."}
    with pytest.raises(KeyError, match="a was not made. a failed: ZeroDivisionError"):
        outputs["a"]


def test_a_value_chooses_the_branch(local):
    def route(n):
        return "small" if n < 10 else "large"

    worker = agent("w", local, "finish(n * 2)")
    pipeline = Pipeline(
        [
            Stage(route, inputs=["n"], outputs={"size": Literal["small", "large"]}),
            Stage(worker, "Double", inputs=["n"], outputs={"m": int}, when={"size": "small"}),
            Stage(abs, inputs=["n"], outputs={"m": int}, when=lambda size: size == "large"),
            Stage(str, inputs=["m"], outputs={"text": str}),
        ]
    )
    small, large, again = pipeline.run(n=4), pipeline.run(n=40), pipeline.run(n=4)
    assert [x["text"] for x in (small, large, again)] == ["8", "40", "8"]
    assert large.skipped == {"w": "it was not chosen, as size is large."}
    assert [x.usage.calls for x in (small, large, again)] == [1, 0, 0]


def test_when_can_choose_items():
    stage = Stage(abs, inputs=["n"], each="n", outputs=["m"], when=lambda n, top: n < top)
    assert Pipeline([stage]).run(n=[-1, 5, 2], top=3)["m"] == [1, None, 2]


@pytest.mark.parametrize(
    ("when", "message"),
    [
        (lambda n: True, "a and b were all chosen"),
        (lambda n: n, "gave 3, not True or False"),
        (lambda n: "no", "gave 'no', not True or False"),
        (lambda n: n.size, "`when` failed: AttributeError"),
    ],
)
def test_a_choice_that_is_unclear_fails_before_either_branch_runs(when, message):
    stages = [
        Stage(lambda: 1, outputs=["x"], when=when, name="a", required=False),
        Stage(lambda: 2, outputs=["x"], when={"n": 3}, name="b"),
    ]
    with pytest.raises(StageFailed, match=message) as caught:
        Pipeline(stages).run(n=3)
    assert caught.value.outputs == {}


def test_a_reviewer_sends_work_back_until_it_is_good(shared):
    writer = agent("writer", shared, "finish(raw)", "finish(raw[raw.n > 0])")
    verdict = "finish(bool((clean.n > 0).all()) or f'{len(raw)} rows, and one is negative')"
    critic = always("critic", shared, verdict)
    options = {"inputs": ["raw"], "outputs": {"clean": pd.DataFrame}, "reviewer": critic}
    pipeline = Pipeline([Stage(writer, "Clean", review="No negatives", **options)], out="p.db")
    outputs = pipeline.run(raw=RAW)
    assert list(outputs["clean"].n) == [1, 3] and list(outputs) == ["clean"]
    assert [status for name, status in statuses(outputs) if name == "writer"] == [
        "rejected",
        "passed",
    ]
    assert "the reviewer critic says: 3 rows, and one is negative" in told(writer)
    assert "No negatives" in told(critic)
    assert outputs.usage.calls == sum(x.usage.calls for x in outputs.attempts) == 4
    assert pipeline.run(raw=RAW).usage.calls == 0
    stricter = Pipeline([Stage(writer, "Clean", review="Be strict", **options)], out="p.db")
    assert statuses(stricter.run(raw=RAW)) == [("writer:review", "passed"), ("writer", "reused")]


def test_the_loop_is_bounded_and_is_judged_anew_in_the_next_run(local):
    no_verdicts = ["finish(False)", "finish('Approved.')"]
    critic = agent("critic", local, *no_verdicts, *["finish('no')"] * 2, "finish(True)")
    stage = Stage(always("w", local, "finish(1)"), "Go", outputs=["x"], reviewer=critic, attempts=2)
    pipeline = Pipeline([stage])
    with pytest.raises(
        StageFailed, match="w failed after 2 attempts: the reviewer critic says: no"
    ):
        pipeline.run()
    assert pipeline.run() == {"x": 1}


def test_work_is_neither_accepted_nor_paid_for_again_while_the_reviewer_is_down(local):
    model = ScriptedModel([code("finish(1)")])

    def run(*verdicts):
        for name in ("w", "critic"):
            local.session(name).close()
        writer, critic = Agent("w", model=model, runtime=local), agent("critic", local, *verdicts)
        return Pipeline([Stage(writer, "Go", outputs=["x"], reviewer=critic)], out="p.db").run()

    with pytest.raises(StageFailed, match="critic gave no verdict.*no server"):
        run(ModelUnavailable("no server"))
    assert run("finish(True)") == {"x": 1} and len(model.requests) == 1


KILLED = """
import os, signal, sys
from townsim import Agent, Pipeline, Runtime, ScriptedModel, Stage

def model(role, cell):
    def reply(request):
        step = f"{request.agent} {len(request.messages) // 2}"
        if step in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        print(step, flush=True)
        return "```python\\n" + cell[len(request.messages) // 2 - 1] + "\\n```"
    return ScriptedModel(reply)

def send(n):
    print("sent", n, flush=True)

with Runtime("inline") as rt:
    def agent(name, *cells, **options):
        return Agent(name, model=model(name, cells), runtime=rt, **options)
    planner = agent("planner", "finish([1, 2])")
    writer = agent("writer", "tools.send(n); finish(n)", "finish(10 * n)", tools=[send])
    critic = agent("critic", "finish('more')", "draft", "finish(True)")
    print(Pipeline([
        Stage(planner, "Plan", outputs={"ns": list[int]}),
        Stage(writer, "Write", inputs={"n": int}, each={"n": "ns"}, outputs={"draft": int},
              reviewer=critic, concurrency=1, when=lambda ns: len(ns) > 1),
    ], out="p.db").run()["draft"])
"""


def test_after_a_kill_in_an_items_second_review_nothing_is_done_twice():
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "job.py", *arguments], capture_output=True, text=True
        )
        assert done.stderr == ""
        return done.returncode, done.stdout.splitlines()

    Path("job.py").write_text(KILLED)
    last = "critic/writer:review[1] 3"
    status, lines = run(last)
    assert status == -signal.SIGKILL and "sent 2" in lines and len(lines) == len(set(lines)) == 12
    assert run() == (0, [last, "[10, 20]"])
    assert run() == (0, ["[10, 20]"])


def test_arun_leaves_the_loop_free_even_for_an_inline_cell(local):
    began, seen = threading.Event(), threading.Event()
    local.inject("wait", lambda: began.set() or seen.wait(30))
    pipeline = Pipeline([Stage(agent("w", local, "finish(wait())"), "Go", outputs={"x": bool})])

    async def main():
        running = asyncio.create_task(pipeline.arun())
        await asyncio.to_thread(began.wait, 30)
        seen.set()
        return await running

    assert asyncio.run(main()) == {"x": True}


def test_stream_yields_attempts_and_events_then_the_outputs(local):
    pipeline = Pipeline([Stage(agent("w", local, "finish(1)"), "Go", outputs={"x": int})])

    async def main():
        return [event async for event in pipeline.stream()]

    first, *events, attempt, outputs = asyncio.run(main())
    assert isinstance(first, StageAttempt) and (first.status, attempt.status) == (
        "running",
        "passed",
    )
    assert [x.result.code for x in events if isinstance(x, CellRan)] == ["finish(1)"]
    assert isinstance(outputs, PipelineOutputs) and outputs.attempts == [attempt]


def test_a_cancelled_run_frees_its_file_and_keeps_what_was_done():
    async def second(a, hang):
        await asyncio.sleep(60 * hang)
        return a + 1

    stages = [Stage(lambda: 1, outputs=["a"]), Stage(second, inputs=["a", "hang"], outputs=["b"])]
    pipeline = Pipeline(stages)

    async def main():
        events = pipeline.stream(hang=True)
        async for event in events:
            if event.stage == "second":
                break
        await events.aclose()
        return await pipeline.arun(hang=False)

    assert statuses(asyncio.run(main())) == [("a", "reused"), ("second", "passed")]


def test_mistakes_in_the_flow_are_named(local):
    a, b = agent("a", local), agent("b", local)

    def stage(worker=a, **options):
        return Stage(worker, "Work", **{"outputs": ["x"], **options})

    size = stage(b, outputs={"size": Literal["small", "large"]})
    other = stage(b, when={"y": 1})
    fanned = stage(b, inputs=["n"], each="n", outputs={"m": int})
    pairs = Stage(lambda n, m: 1, inputs=["n", "m"], each={"n": "n", "m": "m"}, outputs=["x"])
    for build, message in [
        (lambda: stage(inputs=["plan"], each="plans"), "no input of the stage. Did you mean plan"),
        (lambda: stage(each=["n"]), "each names an input and its list"),
        (lambda: stage(concurrency=0), "concurrency"),
        (lambda: stage(required="no"), "required is True or False"),
        (lambda: stage(when=True), "when is a function"),
        (lambda: stage(when=lambda: True), "when names no value"),
        (lambda: stage(review="Be kind"), "reviewer is an Agent"),
        (lambda: Stage(lambda: 1, outputs=["x"], reviewer=a), "no parameter feedback"),
        (lambda: Pipeline([stage(reviewer=a)]), "cannot review itself"),
        (lambda: Pipeline([stage(reviewer=b), stage(b, outputs=["y"], reviewer=a)]), "a → b → a"),
        (lambda: Pipeline([size, stage(when={"size": "big"})]), "waits for size to be 'big'"),
        (lambda: Pipeline([size, stage(when={"sise": "small"})]).run(), "Did you mean size"),
        (lambda: Pipeline([fanned, stage(inputs={"m": int})]), r"makes m as list\[int\]"),
        (lambda: Pipeline([fanned, stage(inputs={"m": str}, each="m")]), r"needs list\[str\]"),
        (
            lambda: Pipeline([stage(outputs=["x", "y"], when={"n": 1}), other]),
            "wait for each other",
        ),
        (lambda: Pipeline([fanned]).run(n="abc"), "the input n must be list"),
    ]:
        with pytest.raises(UsageError, match=message):
            build()
    with pytest.raises(StageFailed, match="n has 1 and m has 2"):
        Pipeline([pairs]).run(n=[1], m=[1, 2])


def test_a_stage_that_ran_out_of_steps_says_why_its_last_cell_failed():
    with Runtime("inline") as runtime:
        model = ScriptedModel(["```python\n1 / 0\n```"])
        worker = Agent("divider", model=model, runtime=runtime, max_steps=1)
        with pytest.raises(StageFailed, match="Its last cell failed: .*ZeroDivisionError"):
            Pipeline([Stage(worker, "Divide", outputs=["x"], attempts=1)]).run()
