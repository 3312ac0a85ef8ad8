"""A scripted director watches a village and steers it."""

import pytest
from sample_worlds import Village, code, everything_in

from townsim import Budget, BudgetSpent, Run, ScriptedModel, Simulation, UsageError

RAIN = code("village.weather = 'rain'; village.farmers[0].coins += 100")


def directed(replies, *, every=1, **options):
    model = ScriptedModel(replies)
    sim = Simulation(Village, backend="inline", out="a.db", **options)
    sim.direct("Make one farmer rich.", model=model, every=every)
    return sim, model


@pytest.mark.parametrize("schedule", ["lockstep", "sequential", "free"])
def test_it_watches_looks_closer_and_steers(schedule):
    replies = ["All is well.", code("village.farmers[1].plan, 5"), RAIN, "Done."]
    sim, model = directed(replies, every=2, schedule=schedule)
    with sim:
        assert sim.estimate(5).calls == 3
        summary = sim.run(5)
    assert (summary.usage.calls, summary.problems, summary.failed_cells) == (4, 0, 0)
    assert summary.metrics["richest"] > 100
    first, second, third, last = (request.messages[-1].content for request in model.requests)
    assert "Your goal: Make one farmer rich." in first and "Tick 3" in second
    assert "coins ×" in second and "6 cells that others ran" in second and "me.give(" in second
    assert "('', 5)" in third and "(was 1" in last
    write = Run.open("a.db").why("village.weather")
    assert (write.author, write.tick) == ("director", 3)
    assert Simulation.replay("a.db", backend="inline").ok


def test_the_laws_hold_for_it_too():
    sim, model = directed([code("village.farmers[0].coins = -1"), "Never mind."])
    with sim:
        assert sim.run(1).failed_cells == 1
    assert "would break the law" in everything_in(model.requests[-1])


def test_it_is_resumed_forked_and_dismissed():
    sim, _ = directed(["Wait.", RAIN], budget=Budget(calls=1))
    with sim, pytest.raises(BudgetSpent):
        sim.run(3)
    model = ScriptedModel([RAIN, "Enough."])
    with Simulation.resume("a.db", model={"director": model}, backend="inline") as sim:
        sim.run()
        sim.direct(None)
        end = sim.run(2)
    assert end.usage.calls == 2 and "Wait." in everything_in(model.requests[0])
    with Simulation.fork("a.db", 0, backend="inline") as fork:
        again = fork.run()
    assert (again.state_hash, again.usage.calls, again.reused_replies) == (end.state_hash, 0, 3)


def test_it_needs_a_goal_and_a_model():
    with Simulation(Village, backend="inline") as sim:
        with pytest.raises(UsageError, match="needs a model"):
            sim.direct("Rain")
        with pytest.raises(UsageError, match="goal is some text"):
            sim.direct(" ", model=ScriptedModel([]))
        assert sim.run(1).usage.calls == 0
