"""Conversation within a tick: `World.turn(self, round)`. The models are scripted."""

import asyncio

import pytest
from haggling import Haggler, Haggling, Refereed, Stalls, bid, models

from townsim import Budget, BudgetSpent, Run, ScriptedModel, Simulation, UsageError, WorldError
from townsim.orchestrator.simulation.events import RoundStarted
from townsim.orchestrator.simulation.simulation import controls_of

SCHEDULES = ["lockstep", "sequential", "free"]


def simulate(world, **options):
    return Simulation(world, **{"backend": "inline", "model": ScriptedModel(bid), **options})


def prices(sim):
    return [price for _, _, price, _ in sim.runtime.retrieve("world").offers]


def reports_of(sim, ticks):
    reports = []
    sim.run(ticks, on_tick=reports.append)
    return reports


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_round_observes_what_the_one_before_did(schedule):
    rounds = []
    with simulate(Haggling, agents=2, schedule=schedule) as sim:
        with controls_of(sim).events.subscribed(RoundStarted, rounds.append):
            [report] = reports_of(sim, 1)
        assert prices(sim) == [0, 1, 2, 3]
    assert (report.rounds, report.problems) == (4, [])
    assert [(each.round, *each.agents) for each in rounds] == list(enumerate(["h0", "h1"] * 2))
    run = Run(sim.path)
    assert sorted((call["agent"], call["number"]) for call in run.calls()) == [
        (name, number) for name in ("h0", "h1") for number in (1, 2)
    ]
    assert [run.why(f"{name}.coins").round for name in ("h0", "h1")] == [2, 3]
    assert Simulation.replay(sim.path, backend="inline").ok


def test_pairs_haggle_in_parallel():
    thinking, most = set(), []

    async def reply(request):
        thinking.add(request.agent)
        await asyncio.sleep(0)
        most.append(len(thinking))
        thinking.remove(request.agent)
        return bid(request)

    with simulate(Haggling, agents=6, model=ScriptedModel(reply)) as sim:
        sim.run(1)
    assert most == [3, 2, 1] * 4


def test_the_limit_on_rounds_is_told_only_if_it_cuts_a_tick_short():
    with simulate(Haggling, max_rounds=4) as sim:
        assert reports_of(sim, 1)[0].problems == []
        sim.world.length = 5
    with Simulation.resume(sim.path, model=ScriptedModel(bid), backend="inline") as sim:
        [report] = reports_of(sim, 1)
    [(who, message)] = report.problems
    assert (who, report.rounds, len(report.cells)) == ("world", 4, 8)
    assert "h0 and 1 more after 4 rounds" in message and "max_rounds" in message
    with pytest.raises(UsageError, match="max_rounds"):
        simulate(Haggling, max_rounds=0)


def test_max_steps_counts_anew_in_each_round():
    with simulate(
        Haggling,
        agents=2,
        model=ScriptedModel(lambda _: "```python\n1/0\n```"),
        max_steps=2,
        interface="code",
    ) as sim:
        assert sim.run(1).usage.calls == 4 * 2


def test_none_means_everyone_in_round_0_and_no_one_later():
    class Open(Stalls):
        def turn(self, *, round=0):
            return None

    with simulate(Open) as sim:
        [report] = reports_of(sim, 1)
    assert (report.rounds, len(report.cells), report.problems) == (1, 4, [])


def test_a_world_s_own_names_are_left_alone():
    class Old(Stalls):
        round: int = 7
        max_rounds: int = 0
        retired: list[str] = ["h0"]

        def turn(self, rounds=2):
            return self.hagglers[:rounds]

        def llm_query(self):
            return self.round

    with simulate(Old) as sim:
        [report] = reports_of(sim, 1)
    assert (report.rounds, len(report.cells), report.retired) == (1, 2, [])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_sealed_moves_are_made_at_the_end_of_each_round(schedule):
    with simulate(Haggling, settings={"simultaneous": True}, schedule=schedule) as sim:
        [report] = reports_of(sim, 1)
        assert prices(sim) == [0, 0, 2, 2, 4, 4, 6, 6]
        luck = {draw for *_, draw in sim.runtime.retrieve("world").offers}
    assert len(luck) == len(report.cells) == 8
    assert Simulation.replay(sim.path, backend="inline").ok


def test_a_routine_draws_anew_in_each_round():
    with simulate(Haggling, model=None) as sim:
        sim.run(1)
        assert len(set(prices(sim))) == 8


def test_a_character_that_forgets_does_so_between_ticks_only():
    class Goldfish(Haggler):
        forgets = True

    class Bowl(Haggling):
        def setup(self, agents):
            self.hagglers = [Goldfish(name="g"), Goldfish(name="h")]

    model = ScriptedModel(bid)
    with simulate(Bowl, model=model) as sim:
        sim.run(2)
    assert [len(request.messages) for request in model.requests] == [2, 2, 4, 4] * 2


def test_a_turn_that_fails_in_a_later_round_is_tried_again():
    class Brittle(Haggling):
        mended: bool = False

        def turn(self, round):
            assert round < 2 or self.mended
            return super().turn(round)

    with simulate(Brittle, agents=2) as sim:
        with pytest.raises(WorldError, match=r"Brittle.turn\(\)"):
            sim.run(1)
        sim.world.mended = True
        assert sim.run().usage.calls == 4
        assert prices(sim) == [0, 1, 2, 3]


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_run_that_is_stopped_after_every_call_ends_like_an_unbroken_one(schedule, sealed):
    options = {"agents": 2, "schedule": schedule, "settings": {"simultaneous": sealed}}
    with simulate(Refereed, model=models(), **options) as sim:
        unbroken = sim.run(2)
    sim, paid = simulate(Refereed, model=models(), budget=Budget(calls=1), **options), 0
    while True:
        with sim:
            try:
                summary = sim.run(2 - sim.tick)
                break
            except BudgetSpent:
                paid += sim.summary.usage.calls
        sim = Simulation.resume(sim.path, model=models(), budget=Budget(calls=1), backend="inline")
    assert (summary.state_hash, paid + 1) == (unbroken.state_hash, unbroken.usage.calls)
    assert Simulation.replay(sim.path, backend="inline").ok
    with Simulation.fork(sim.path, 0, model=models(), backend="inline") as fork:
        again = fork.run()
    assert (again.state_hash, again.usage.calls) == (unbroken.state_hash, 0)


def test_on_the_free_schedule_a_later_round_waits_for_a_slow_speaker():
    class Chat(Stalls):
        def turn(self, round):
            if round == 0:
                return self.hagglers
            return self.hagglers[1:2] if round == 1 else []

    due = {(1, 1): asyncio.Event(), (2, 0): asyncio.Event()}

    async def reply(request):
        if request.agent != "h0":
            await due[(1, 1) if request.agent == "h1" else (2, 0)].wait()
        return bid(request)

    def release(event):
        due.get((event.tick, event.round), asyncio.Event()).set()

    with (
        simulate(Chat, agents=3, model=ScriptedModel(reply), schedule="free") as sim,
        controls_of(sim).events.subscribed(RoundStarted, release),
    ):
        first, second = reports_of(sim, 2)
    assert [cell.author for cell in first.cells] == ["h0", "h1"]
    assert sorted(cell.author for cell in second.cells) == ["h0", "h1", "h1", "h2", "h2"]
    for tick in (0, 1):
        with Simulation.fork(sim.path, tick, model=ScriptedModel(bid), backend="inline") as fork:
            assert fork.run().state_hash == second.state_hash


def test_the_estimate_learns_the_rounds_and_the_queries_of_step_from_the_ticks_so_far():
    with simulate(Refereed, model=models()) as sim:
        assert sim.estimate(10).calls == 10 * (4 + 1)
        spent = sim.run(1).usage.calls
        assert sim.estimate(10).calls == 10 * spent == 100
