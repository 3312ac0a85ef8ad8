"""Cells and calls that wait for a person, with scripted agents and scripted people."""

import asyncio
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sample_worlds import code

from townsim import Agent, ApprovalRequest, Runtime, ScriptedModel, UsageError


@pytest.fixture
def local():
    with Runtime("inline") as runtime:
        yield runtime


def agent(runtime, *cells, name="clerk", **options):
    return Agent(name, model=ScriptedModel([code(x) for x in cells]), runtime=runtime, **options)


def told(worker, step):
    return worker.model.requests[step].messages[-1].content


def test_a_call_is_refused_edited_or_made(shared):
    paid, asked = [], []

    def pay(to, amount=1):
        paid.append((to, amount))

    def approver(request):
        asked.append(str(request))
        return {"a": "not a", "b": request.edit(amount=5), "c": True}[request.arguments["to"]]

    cells = ["tools.pay('a')", "tools.pay('b', 50)", "tools.pay(to='c'); finish(tools.size('xy'))"]
    tools = {"pay": pay, "size": lambda text: len(text)}
    clerk = agent(shared, *cells, tools=tools, needs_approval=["pay"], approver=approver)
    assert clerk.run("Pay").value == 2 and paid == [("b", 5), ("c", 1)]
    assert len(asked) == 3 and asked[0] == "clerk wants to call pay(to='a', amount=1)"
    assert "so the call was not made: not a" in told(clerk, 1)
    assert "made as pay(to='b', amount=5)" in told(clerk, 2)


def test_a_cell_is_refused_edited_or_run_and_the_stream_shows_the_wait(local):
    seen = local.inject("seen", [])

    async def approver(request):
        return [False, request.edit(code="seen.append(20)"), True][request.step - 1]

    cells = ["seen.append(1) # \x1b[2K", "seen.append(2)", "finish(sum(seen))"]
    clerk = agent(local, *cells, needs_approval="cells", approver=approver)

    async def main():
        return [event async for event in clerk.stream("Add")]

    events = asyncio.run(main())
    requests = [event for event in events if isinstance(event, ApprovalRequest)]
    assert events[-1].answer.value == 20 and list(seen) == [20] and len(requests) == 3
    assert str(requests[0]) == "clerk wants to run:\nseen.append(1) # \\x1b[2K"
    assert "did not approve your code" in told(clerk, 1) and "seen.append(20)" in told(clerk, 2)


def test_a_leader_cannot_have_another_make_the_call(local):
    paid = []
    local.bridge("pay", lambda: paid.append(1))
    helper = agent(local, "pay()", "finish(0)", name="helper")
    options = {"agents": [helper], "needs_approval": ["pay"], "approver": lambda request: False}
    assert agent(local, "helper.run('Pay'); finish(1)", **options).run("Go").ok
    assert not paid and "did not approve" in told(helper, 1)


def test_an_unclear_answer_approves_nothing_and_the_cell_still_waits(local):
    answers = [None, True, None, True]
    cells = ["finish(1)", "x = 2", "finish('x' in globals())"]
    clerk = agent(local, *cells, needs_approval="cells", approver=lambda _: answers.pop(0))
    for again, value in [("Count", 1), ("Another task", False)]:
        with pytest.raises(UsageError, match="returned None, so nothing was approved"):
            clerk.run("Count")
        assert clerk.run(again).value == value
    assert len(clerk.model.requests) == 3 and "nobody approved it" in told(clerk, 2)


def test_mistakes_are_named(local):
    for options, message in [
        ({"needs_approval": ["pey"], "approver": bool}, "Did you mean pay"),
        ({"needs_approval": "pay", "approver": bool}, "or a list of tools"),
        ({"needs_approval": ["pay"]}, "given together"),
        ({"approver": bool}, "given together"),
    ]:
        with pytest.raises(UsageError, match=message):
            agent(local, tools={"pay": print}, **options)
    with pytest.raises(UsageError, match="a cell has no source to edit"):
        ApprovalRequest(agent="a", step=1, code="").edit(source="")


JOB = """
import os, signal, sys
from townsim import Agent, Pipeline, Runtime, ScriptedModel, Stage

backend, needs, where, *kill = sys.argv[1:]
CELLS = ["total = 1", "total += 1; total += tools.pay(1); total += tools.pay(2)", "finish(total)"]

def say(*words):
    print(*words, flush=True)

def reply(request):
    step = len(request.messages) // 2
    say("model", step, "stopped" in request.messages[-1].content)
    return "```python\\n" + CELLS[step - 1] + "\\n```"

def pay(n):
    say("paid", n)
    return n

def approver(request):
    n = request.arguments["n"] if request.tool else CELLS.index(request.code) + 1
    say("asked", n)
    if n == 2 and kill:
        os.kill(os.getpid(), signal.SIGKILL)
    return request.edit(n=10 * n) if request.tool else True

with Runtime(backend, path=None if where == "stage" else "rt.db") as rt:
    needs = needs if needs == "cells" else [needs]
    clerk = Agent("clerk", model=ScriptedModel(reply), runtime=rt, tools=[pay],
                  needs_approval=needs, approver=approver)
    if where == "agent":
        say(clerk.run("Pay").value)
    else:
        say(Pipeline([Stage(clerk, "Pay", outputs=["total"])], out="p.db").run()["total"])
"""
AFTER_A_CALL = ["asked 2", "paid 20", "model 3 False", "32"]
AFTER_A_CELL = ["asked 2", "paid 1", "paid 2", "model 3 False", "asked 3", "5"]


@pytest.mark.parametrize(
    ("case", "rest"),
    [
        ("process pay agent", AFTER_A_CALL),
        ("inline pay stage", AFTER_A_CALL),
        ("inline pay both", AFTER_A_CALL),
        ("inline cells agent", AFTER_A_CELL),
        ("inline cells stage", AFTER_A_CELL),
    ],
)
def test_the_wait_survives_a_kill(case, rest):
    def run(*kill):
        command = [sys.executable, "job.py", *case.split(), *kill]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode, done.stdout.splitlines(), done.stderr

    Path("job.py").write_text(JOB)
    status, lines, errors = run("kill")
    assert (status, lines[-1]) == (-signal.SIGKILL, "asked 2"), errors
    assert run("kill")[:2] == (-signal.SIGKILL, ["asked 2"])
    status, lines, errors = run()
    assert (status, lines) == (0, rest), errors
