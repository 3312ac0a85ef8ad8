"""What a run costs, across resumes, forks and kills. The models are scripted."""

import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest

from townsim import (
    Budget,
    BudgetSpent,
    Character,
    Reply,
    Run,
    ScriptedModel,
    Simulation,
    Usage,
    UsageError,
    World,
)
from townsim.runs.report.run_data import usage as reported
from townsim.storage import database

PASS = "```python\npass\n```"


class Room(World):
    people: list[Character] = []

    def setup(self, agents: int) -> None:
        self.people = [Character(name=f"p{i}") for i in range(agents)]


def model(prices=None):
    """Each call costs 1."""
    usage = Usage(calls=1, prompt_tokens=900, completion_tokens=100)
    scripted = ScriptedModel(lambda request: Reply(PASS, usage=usage))
    scripted.prices = {"input": 1_000, "output": 1_000} if prices is None else prices or None
    return scripted


def start(**options):
    options = {"model": model(), "agents": 2, **options}
    return Simulation(Room, backend="inline", out="a.db", **options)


def resume(path="a.db", **options):
    return Simulation.resume(path, **{"model": model(), "backend": "inline", **options})


def test_a_whole_run_budget_holds_across_resumes_until_it_is_raised():
    with start(budget=Budget(cost=5.5, whole_run=True)) as sim:
        assert sim.run(2).cost == 4
    for budget, cost in ((None, 1), (Budget(cost=99), 0)):
        with resume(budget=budget) as sim:
            with pytest.raises(BudgetSpent, match="whole run's budget of 5.5"):
                sim.run(3)
            assert (sim.summary.cost, sim.summary.total_usage.cost) == (cost, 5)
    with Simulation.fork("a.db", 1, model=model(), backend="inline") as fork:
        assert fork.run(5).total_usage.cost == 10 - fork.summary.reused_replies == 7
    with resume(fork.path) as fork:
        assert fork.summary.total_usage.cost == 7
    with resume(budget=Budget(cost=10.5, whole_run=True)) as sim:
        assert sim.run().total_usage.cost == 10
    with resume(budget=Budget(whole_run=True)) as sim:
        assert sim.run(2).total_usage.cost == 14


def test_calls_of_an_unknown_price_are_priced_once_it_is_known():
    with start(model=model(prices={})) as sim:
        assert sim.run(1).cost is None
    other = model()
    other.name = "other"
    with pytest.raises(UsageError, match="earlier calls is unknown"):
        resume(model=other, budget=Budget(cost=9, whole_run=True))
    with resume() as sim:
        assert sim.summary.total_usage.cost == 2


@pytest.mark.parametrize(("name", "calls"), [("scripted", 4), ("other", 6)])
def test_a_reply_that_came_just_before_a_kill_is_paid_for_once(name, calls, tmp_path):
    with start() as sim:
        sim.run(1)
    shutil.copy("a.db", "killed.db")
    with resume() as sim:
        sim.run(1)
    # What a kill leaves: the second tick's replies are in the lock file, and in no table.
    with closing(sqlite3.connect("a.db")) as db:
        columns = "tick, agent, number, digest, reply, purpose, model"
        rows = db.execute(f"SELECT {columns} FROM calls WHERE tick = 2").fetchall()
    lines = [msgspec.json.encode([*row, False]) + b"\n" for row in rows]
    (tmp_path / "killed.db-lock").write_bytes(b"".join(lines))
    again = model()
    again.name = name
    with resume("killed.db", model=again) as sim:
        summary = sim.run(1)
    assert (len(again.requests), summary.reused_replies) == (calls - 4, 0)
    with resume("killed.db") as sim:
        assert sim.summary.total_usage.cost == summary.total_usage.cost == calls
    assert sum(not call["reused"] for call in Run(sim.path).calls()) == calls
    with database.reading(sim.path) as db:
        assert sum(each["cost"] for each in reported(sim.path, db)["models"]) == calls


def test_an_estimate_has_a_range_and_is_corrected_from_the_first_ticks():
    def reply(request):
        looked = "Output" in request.messages[-1].content
        return "Let me think. " * 30 + (PASS if looked else "```python\nprint(me.name)\n```")

    talkative = ScriptedModel(reply)
    talkative.prices = {"input": 1, "output": 4}
    with start(model=talkative) as sim:
        guess, early = sim.estimate(12), sim.run(3)
        corrected, whole = sim.estimate(9), sim.run(9)
    rest = whole.cost - early.cost
    assert guess.low.cost < guess.cost < whole.cost / 2 < whole.cost < guess.high.cost
    assert corrected.low.cost < rest < corrected.high.cost
    assert corrected.cost == pytest.approx(rest, rel=0.15)
    assert (guess.measured, corrected.measured) == (False, True)
