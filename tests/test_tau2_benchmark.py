"""The paths of benchmarks/tau2.py, with scripted models, on a stand-in of one task.

With TAU2_CHECKOUT set to a checkout of τ²-bench, its own user simulator and judge are run too.
"""

import hashlib
import importlib.util
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from sample_worlds import code

from townsim import ModelError, Reply, Runtime, ScriptedModel, ToolCall


@pytest.fixture
def bench(monkeypatch):
    folder = Path(__file__).parents[1] / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    spec = importlib.util.spec_from_file_location("tau2_benchmark", folder / "tau2.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


class Toolkit:
    tools = ("look", "cancel")

    def __init__(self):
        self.orders = {"A": "pending", "B": "pending"}

    def look(self, order: str) -> str:
        return self.orders[order]

    def cancel(self, order: str) -> str:
        self.orders[order] = "cancelled"
        return "done"

    def get_db_hash(self):
        return hashlib.sha256(repr(self.orders).encode()).hexdigest()


class Domain:
    """One task: to cancel order A, and say so."""

    policy, toolkit = "Cancel what is asked for.", Toolkit

    def __init__(self, played="A"):
        steps = [SimpleNamespace(name=name, arguments={"order": played}) for name in Toolkit.tools]
        self.tasks = [SimpleNamespace(id="0", evaluation_criteria=SimpleNamespace(actions=steps))]

    def expected_hash(self, task):
        (gold := Toolkit()).cancel("A")
        return gold.get_db_hash()

    def customer(self, task, model):
        lines = iter(["Cancel A, please."])
        return lambda words: next(lines, None)

    def judge(self, task, talk, model):
        return "cancelled" in talk[-1].content


def playing(calls, words):
    """An agent that makes the next list of `calls` in each conversation, and then says `words`."""

    def reply(request):
        if any(message.role == "assistant" for message in request.messages):
            return words
        steps = next(calls)
        if not request.tools:
            return code("\n".join(f"shop.{name}(**{arguments!r})" for name, arguments in steps))
        offered = [tool["name"] for tool in request.tools]
        return Reply(
            "",
            tool_calls=tuple(
                ToolCall(next(x for x in offered if x.endswith(name)), json.dumps(arguments))
                for name, arguments in steps
            ),
        )

    return ScriptedModel(reply)


def scores(output):
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line[:3] == "| `"]
    return {name.strip("`"): figures[:-3] for name, *figures in rows}


@pytest.mark.parametrize(("played", "passed"), [("A", 1), ("B", 0)])
def test_reference_actions_pass_only_if_the_database_is_as_expected(bench, capsys, played, passed):
    with Runtime("inline") as rt:
        assert bench.play_all(rt, Domain(played), leave_out=True) == bool(passed)
    output = capsys.readouterr().out
    assert f"pass {passed} of 1 tasks" in output and "1 of the 1 tasks that write fail" in output


def test_each_interface_is_scored_by_pass_k(bench, capsys):
    model = playing(([("cancel", {"order": x})] for x in "AAAB"), "It is cancelled.")
    with Runtime("inline") as rt:
        bench.compare(rt, Domain(), model, model, trials=2)
    output = capsys.readouterr().out
    assert scores(output) == {"code": ["1.000", "1.000"], "tools": ["0.500", "0.000"]}
    assert "(scripted)" in output
    assert all(Domain.policy in request.messages[0].content for request in model.requests)


@pytest.mark.parametrize(
    "replies",
    [[code("shop.cancel('A')"), "No."], [code("shop.orders['A'] = 'cancelled'"), "cancelled"]],
)
def test_a_trial_fails_on_the_judge_s_word_and_the_data_cannot_be_assigned(bench, replies):
    domain, model = Domain(), ScriptedModel(replies)
    with Runtime("inline") as rt:
        passed, usage = bench.converse(rt, domain, domain.tasks[0], "code", model, model)
    assert (passed, usage.calls) == (False, 2)


def test_a_server_s_fault_is_not_scored(bench):
    domain, model = Domain(), ScriptedModel([ModelError("the server is down")])
    with Runtime("inline") as rt, pytest.raises(SystemExit, match="the server is down"):
        bench.converse(rt, domain, domain.tasks[0], "code", model, model)


@pytest.mark.skipif("TAU2_CHECKOUT" not in os.environ, reason="TAU2_CHECKOUT is not set")
@pytest.mark.parametrize("verdict", [True, False])
def test_the_real_user_simulator_and_judge_run_on_our_models(bench, capsys, verdict):
    domain = bench.Retail(Path(os.environ["TAU2_CHECKOUT"]))
    task = next(task for task in domain.tasks if task.evaluation_criteria.nl_assertions)
    domain.tasks = [task]
    steps = [(step.name, step.arguments) for step in task.evaluation_criteria.actions]

    def reply(request):
        if request.agent == "judge":
            result = {"expectedOutcome": "", "reasoning": "", "metExpectation": verdict}
            return f"```json\n{json.dumps({'results': [result]})}\n```"
        assert str(task.user_scenario) in request.messages[0].content
        return "###STOP###" if request.messages[-1].content == "All done." else "Please help."

    # A failed call would end a cell, and some of the reference's lookups are meant to fail.
    writes = [step for step in steps if not step[0].startswith(("get_", "find_"))]
    with Runtime("inline") as rt:
        bench.compare(rt, domain, playing(iter([writes] * 2), "All done."), ScriptedModel(reply), 1)
    assert scores(capsys.readouterr().out) == {x: [f"{verdict:.3f}"] for x in bench.INTERFACES}
