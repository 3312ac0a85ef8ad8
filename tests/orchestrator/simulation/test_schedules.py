"""Who waits for whom. Slow replies are held at a gate, so that no test depends on a clock."""

import asyncio
import gc
import random
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
from barter import Fair, reply_to
from sample_worlds import Auction, Farmer, Village, code, everything_in

from townsim import (
    Budget,
    BudgetSpent,
    Memory,
    Run,
    Runtime,
    ScriptedModel,
    Simulation,
    UsageError,
)
from townsim.orchestrator.simulation.ticks import free_schedule

SLOW = "farmer0"


class Gated(ScriptedModel):
    """All speak each tick. The slow one's first reply is held until the gate opens."""

    def __init__(self, first="me.say('late')", *, is_open=False):
        super().__init__(self.reply)
        self.first, self.is_open = first, is_open

    async def reply(self, request):
        if request.agent != SLOW or len(request.messages) > 2:
            return code("me.say('hi')")
        deadline = time.monotonic() + 20
        while not self.is_open:
            assert time.monotonic() < deadline, "the others were held up"
            await asyncio.sleep(0.001)
        return code(self.first)

    def opens_after(self, tick, then=lambda report: None):
        def on_tick(report):
            self.is_open |= report.tick >= tick
            then(report)

        return on_tick


def start(model, world=Village, **options):
    return Simulation(world, **{"backend": "inline", "schedule": "free", "model": model, **options})


def ticks_of(path, author):
    return [cell["tick"] for cell in Run.open(path).cells() if cell["author"] == author]


def hashes(path):
    return [tick["state_hash"] for tick in Run.open(path).ticks()]


class Listener(Farmer):
    def observe(self):
        return f"{len(self.world.board)} have spoken."


class Square(Village):
    def setup(self, agents=3):
        self.farmers = [Listener(name=f"farmer{i}") for i in range(agents)]


@pytest.mark.parametrize(("schedule", "seen"), [("lockstep", "000333"), ("sequential", "012345")])
def test_in_sequence_each_is_told_the_last_one_s_effect(schedule, seen):
    model = ScriptedModel(lambda request: code("me.say('hi')"))
    sim = start(model, Square, schedule=schedule, budget=Budget(calls=4))
    with sim, pytest.raises(BudgetSpent):
        sim.run(2)
    with Simulation.resume(sim.path, model=model, backend="inline") as sim:
        sim.run()
    told = [request.messages[-1].content.partition(" have spoken")[0] for request in model.requests]
    assert "".join(text[-1] for text in told) == seen


@pytest.mark.parametrize("schedule", ["sequential", "free"])
def test_sealed_moves_are_the_same_under_every_schedule(schedule):
    with (
        start(None, Auction, schedule=schedule) as a,
        start(None, Auction, schedule="lockstep") as b,
    ):
        assert a.run(5) == b.run(5) and a.summary.done


def test_an_unknown_schedule_is_refused():
    with pytest.raises(UsageError, match="sequential"):
        start(None, schedule="async")


@pytest.fixture(scope="module")
def held(tmp_path_factory):
    """Six ticks, in the first three of which the slow one is thinking."""
    model, out, reports = Gated(), tmp_path_factory.mktemp("held") / "run.db", []
    with start(model, out=out) as sim:
        sim.run(6, on_tick=model.opens_after(3, reports.append))
    return out, model, reports


def test_one_slow_reply_holds_up_no_one_and_lands_in_a_later_tick(held):
    path, model, reports = held
    assert ticks_of(path, "farmer1") == ticks_of(path, "farmer2") == [1, 2, 3, 4, 5, 6]
    first, *_, last = ticks_of(path, SLOW)
    assert first > 3 and last == 6
    second = [request for request in model.requests if request.agent == SLOW][1]
    assert f"Your reply came in tick {first}" in second.messages[-1].content
    assert sum(report.usage.calls for report in reports) == len(model.requests)
    assert Simulation.replay(path, backend="inline").ok


@pytest.mark.parametrize("tick", [0, 1, 2, 5])
def test_a_fork_keeps_its_parent_s_order_though_every_reply_is_at_hand(held, tick):
    model = Gated(is_open=True)
    with Simulation.fork(held[0], tick, model=model, backend="inline") as sim:
        sim.run()
    assert hashes(sim.path) == hashes(held[0]) and not model.requests


def test_a_changed_fork_has_the_same_agent_late(held):
    model = Gated(is_open=True)
    with Simulation.fork(
        held[0], 0, do="world.weather = 'x'", model=model, backend="inline"
    ) as sim:
        sim.run()
    assert model.requests and ticks_of(sim.path, SLOW) == ticks_of(held[0], SLOW)


def test_a_late_agent_that_is_left_out_never_acts(held):
    with Simulation.fork(held[0], 2, without_agent=SLOW, model=Gated(), backend="inline") as sim:
        sim.run()
    assert ticks_of(sim.path, SLOW) == [] and len(ticks_of(sim.path, "farmer1")) == 6


KILLED = """
import os
from test_schedules import Gated, start
with start(Gated(), out="a.db", backend="inline") as sim:
    sim.run(5, on_tick=lambda report: report.tick == 2 and os.kill(os.getpid(), 9))
"""


def test_after_a_kill_a_late_turn_is_asked_again_as_it_was(held):
    folders = [str(Path(__file__).parent), str(Path(__file__).parents[2] / "support")]
    script = f"import sys; sys.path += {folders}\n{KILLED}"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    model = Gated(is_open=True)
    with Simulation.resume("a.db", model=model, backend="process") as sim:
        sim.run()
    asked = [next(r for r in m.requests if r.agent == SLOW) for m in (model, held[1])]
    assert asked[0] == asked[1] and "Tick 1." in everything_in(asked[0])
    assert ticks_of("a.db", "farmer1") == [1, 2, 3, 4, 5] and ticks_of("a.db", SLOW)[0] == 3


def jittery(seed):
    """Replies follow from the whole conversation, and come in an order that is left to chance."""
    draw = random.Random(seed)

    async def reply(request):
        await asyncio.sleep(draw.choice([0, 0.002, 0.03]))
        said = [message.content for message in request.messages]
        if request.purpose in ("query", "reflection"):
            return "Trade is good."
        extras = ["", "llm_query('Well?')", "remember(str(random.random()), 9)", "rest(ticks=1)"]
        return reply_to(said).replace("\n```", f"\n{extras[len(said) // 2 % 4]}\n```")

    return ScriptedModel(reply)


@pytest.mark.parametrize("seed", range(3))
def test_a_run_in_slices_of_budget_pays_once_and_its_forks_come_to_the_same_end(seed):
    model, options = jittery(seed), {"budget": Budget(calls=7), "backend": "inline"}
    sim = start(model, Fair, agents=4, out="a.db", memory=Memory(reflect_after=9), **options)
    while sim.tick < 10:
        with sim:
            try:
                sim.run(None if sim.planned_ticks else 10)
                break
            except BudgetSpent:
                pass
        sim = Simulation.resume("a.db", model=model, **options)
    calls = Run.open("a.db").calls()
    assert len(calls) == len(model.requests)
    assert {"query", "reflection"} < {call["purpose"] for call in calls}
    assert Simulation.replay("a.db", backend="inline").ok
    for tick in (0, 4 + seed):
        with Simulation.fork("a.db", tick, model=model, backend="inline") as fork:
            assert fork.run().usage.calls == 0
        assert hashes(fork.path) == hashes("a.db")


def test_rule_based_characters_wait_only_so_long(monkeypatch):
    monkeypatch.setattr(free_schedule, "PATIENCE", 0.01)
    model = Gated()
    with start({SLOW: model}) as sim:
        sim.run(4, on_tick=model.opens_after(3))
    assert ticks_of(sim.path, "farmer1") == [1, 2, 3, 4] and ticks_of(sim.path, SLOW) == [4, 4]


def test_a_late_reply_is_sealed_if_the_world_has_become_simultaneous():
    model = Gated("me.say(str(len(world.board)))")
    with start(model) as sim:
        sim.at(3, "world.simultaneous = True; world.board = []")
        sim.run(3, on_tick=model.opens_after(2))
        board = sim.runtime.retrieve("world").board
    assert sorted(board) == ["farmer0: 0", "farmer0: hi", "farmer1: hi", "farmer2: hi"]
    assert [c["code"] for c in Run.open(sim.path).cells(3)][-3].count("me.say") == 2


class Brief(Village):
    def done(self):
        return self.tick == 3


@pytest.mark.parametrize(
    ("edit", "tick", "why"), [("pass", 3, "was done"), ("del world.farmers[0]", 2, "no longer")]
)
def test_a_reply_that_can_no_longer_land_is_named(edit, tick, why):
    with start(Gated(), Brief) as sim:
        sim.at(2, edit)
        sim.run(9)
    [problem] = Run.open(sim.path).problems()
    assert (problem["agent"], problem["tick"]) == (SLOW, tick) and why in problem["message"]


def test_a_cell_that_calls_out_lets_others_act_and_ends_in_its_own_tick():
    async def after_the_others():
        while len(Run.open("a.db").cells(1)) < 3:
            await asyncio.sleep(0.001)

    async def reply(request):
        await asyncio.sleep(0 if request.agent == SLOW else 0.02)
        return code("wait(); me.say('last')" if request.agent == SLOW else "me.say('hi')")

    with start(ScriptedModel(reply), out="a.db") as sim:
        sim.runtime.bridge("wait", after_the_others)
        sim.run(2)
    assert Run.open("a.db").state(1)[0]["board"][2:] == ["farmer0: last"]


def test_a_free_run_works_inside_a_bridged_call():
    def simulate():
        model = Gated()
        with start(model, backend="process") as sim:
            return sim.run(3, on_tick=model.opens_after(2)).ticks

    with Runtime("inline") as rt:
        rt.bridge("simulate", simulate)
        assert rt.execute("simulate()").output.strip() == "3"


@pytest.mark.parametrize("schedule", ["lockstep", "sequential", "free"])
def test_a_tick_s_results_are_freed_without_the_garbage_collector(schedule):
    results = []
    model = ScriptedModel(lambda request: code("me.say('hi')"))
    with Simulation(Village, agents=2, model=model, schedule=schedule, backend="inline") as sim:
        gc.disable()
        try:
            sim.run(2, on_tick=lambda report: results.extend(map(weakref.ref, report.cells)))
            assert [result() for result in results] == [None] * 4
        finally:
            gc.enable()
