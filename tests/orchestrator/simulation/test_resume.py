import asyncio
import shutil

import pytest
from barter import Fair, reply_to, scripted

from townsim import (
    Budget,
    BudgetSpent,
    ModelUnavailable,
    Reply,
    Run,
    ScriptedModel,
    Simulation,
    Usage,
    UsageError,
)

TICKS = 8


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    model = scripted()
    out = tmp_path_factory.mktemp("unbroken") / "run.db"
    with Simulation(Fair, model=model, seed=3, backend="inline", out=out) as sim:
        sim.at(5, "fair.note = 'fifth'")
        return sim.run(TICKS), model.requests, out


def start(out, model, backend="inline", **options):
    sim = Simulation(Fair, model=model, seed=3, backend=backend, out=out, **options)
    sim.at(5, "fair.note = 'fifth'")
    return sim


def test_a_finished_run_goes_on_as_if_it_had_never_closed(unbroken, backend, tmp_path):
    first, second = scripted(), scripted()
    with start(tmp_path / "a.db", first, backend) as sim:
        sim.run(3)
    with Simulation.resume(tmp_path / "a.db", model=second, backend=backend) as sim:
        summary = sim.run(TICKS - 3)
    assert summary.state_hash == unbroken[0].state_hash
    assert (summary.cells, summary.failed_cells) == (unbroken[0].cells, unbroken[0].failed_cells)
    assert first.requests + second.requests == unbroken[1]


@pytest.mark.parametrize("calls", [0, 1, 4, 7])
def test_a_run_in_slices_of_budget_pays_for_each_reply_once(unbroken, calls, tmp_path):
    model, out = scripted(), tmp_path / "a.db"
    with start(out, model, budget=Budget(calls=calls)) as sim, pytest.raises(BudgetSpent):
        sim.run(TICKS)
    assert len(model.requests) == calls
    while True:
        with Simulation.resume(out, model=model, budget=Budget(calls=5), backend="inline") as sim:
            try:
                summary = sim.run()
                break
            except BudgetSpent:
                assert sim.summary.usage.calls == 5
    assert summary.state_hash == unbroken[0].state_hash
    assert sorted(map(repr, model.requests)) == sorted(map(repr, unbroken[1]))
    assert Run.open(out).cells() == Run.open(unbroken[2]).cells()


def test_a_new_budget_lets_the_same_object_go_on(unbroken, tmp_path):
    with start(tmp_path / "a.db", scripted(), budget=Budget(calls=10)) as sim:
        with pytest.raises(BudgetSpent, match="10 calls"):
            sim.run(TICKS)
        sim.budget = Budget()
        assert sim.run().state_hash == unbroken[0].state_hash
        assert sim.summary.usage.calls == len(unbroken[1])


@pytest.mark.parametrize(
    "budget", [Budget(tokens=1_050), Budget(cost=0.00105, input_price=1, output_price=1)]
)
def test_calls_in_flight_together_do_not_pass_a_budget(budget, tmp_path):
    async def reply(request):
        await asyncio.sleep(0)
        return Reply(
            "```python\npass\n```", usage=Usage(calls=1, prompt_tokens=90, completion_tokens=10)
        )

    model = ScriptedModel(reply)
    with start(tmp_path / "a.db", model, agents=30, budget=budget) as sim:
        with pytest.raises(BudgetSpent):
            sim.run(1)
        assert sim.summary.usage.tokens == 1_000


def test_a_cost_needs_prices(tmp_path):
    with pytest.raises(UsageError, match="both prices"):
        Budget(cost=5, input_price=1)
    with pytest.raises(UsageError, match="price of scripted is unknown.*both prices"):
        start(tmp_path / "a.db", scripted(), budget=Budget(cost=5))
    assert not (tmp_path / "a.db").exists()


@pytest.mark.parametrize("fault", [ModelUnavailable("the server is gone"), KeyboardInterrupt()])
def test_a_run_that_was_cut_short_in_a_tick_ends_the_same(unbroken, fault, tmp_path):
    answered = []

    def reply(request):
        if len(answered) == 11:
            raise fault
        answered.append(request)
        return reply_to([m.content for m in request.messages])

    with start(tmp_path / "a.db", ScriptedModel(reply)) as sim, pytest.raises(type(fault)):
        sim.run(TICKS)
    rest = scripted()
    with Simulation.resume(tmp_path / "a.db", model=rest, backend="inline") as sim:
        assert sim.run().state_hash == unbroken[0].state_hash
    assert len(answered) + len(rest.requests) == len(unbroken[1])


def test_a_run_of_a_program_s_own_model_asks_for_it_again(unbroken, tmp_path):
    copy = shutil.copy(unbroken[2], tmp_path)
    with Simulation.resume(copy, backend="inline") as sim:
        assert sim.run().ticks == TICKS
        with pytest.raises(ModelUnavailable, match="Give a model"):
            sim.run(1)


def test_the_estimate_is_near_what_is_then_spent(tmp_path):
    model = ScriptedModel(lambda request: "```python\nme.give(fair.traders[0], 0)\n```")
    with Simulation(Fair, model={"t0": model, "t1": model}, backend="inline") as sim:
        expected = sim.estimate(20)
        assert not model.requests
        spent = sim.run(20).usage
    assert expected.calls == spent.calls == 40
    assert 0.5 < expected.tokens / spent.tokens < 2.5


def test_a_plain_set_keeps_its_order_across_a_resume():
    with Simulation(Fair, backend="process", out="a.db") as sim:
        sim.runtime.execute("left = set(range(100)); left -= set(range(100)) - {1, 8, 64}")
        sim.run(1)
        order = sim.runtime.execute("list(left)").output
    with Simulation.resume("a.db", backend="process") as sim:
        assert sim.runtime.execute("list(left)").output == order
