"""The ticks of a simulation, with rule-based and scripted agents."""

import asyncio
import random

import pytest
from fake_server import FakeServer
from sample_worlds import Farmer, Village, choice, code, everything_in

from townsim import (
    Character,
    Limits,
    ModelError,
    ModelUnavailable,
    OpenAIModel,
    ScriptedModel,
    Simulation,
    UsageError,
    WorldError,
    law,
)

GIVE = code("me.give(random.choice(village.farmers), random.randint(1, 9)); me.say('gave')")


def simulation(world=Village, **options):
    return Simulation(world, **{"backend": "inline", **options})


def always(reply):
    return ScriptedModel(lambda request: reply)


def reports(sim, ticks):
    seen = []
    sim.run(ticks, on_tick=seen.append)
    return seen


def askers(model):
    return sorted(request.agent for request in model.requests)


def test_without_a_model_characters_send_their_routine():
    with simulation(agents=4) as sim:
        assert sim.world.tick == 0
        cells = reports(sim, 1)[0].cells
        summary = sim.run(2)
    assert {cell.code for cell in cells} == {Farmer(name="any").routine()}
    assert (summary.ticks, summary.agents, summary.cells, summary.usage.calls) == (3, 4, 12, 0)


def test_a_tick_is_interventions_then_observations_then_cells_then_the_step():
    class Watched(Village):
        def step(self):
            self.board.append(f"step {self.tick}")

    model = always(code("me.say(world.weather)"))
    with simulation(Watched, agents=2, model=model) as sim:
        sim.at(1, "world.weather = 'hail'; world.board.append('intervention')")
        [report] = reports(sim, 1)
        first, *said, last = sim.world.board
    assert (first, last) == ("intervention", "step 1")
    assert said == [f"{cell.author}: hail" for cell in report.cells[1:]]
    assert report.cells[0].author == "orchestrator"
    assert all("weather='hail'" in r.messages[-1].content for r in model.requests)


def test_a_change_between_runs_is_seen_without_any_message():
    model = always(code("pass"))
    with simulation(agents=1, model=model) as sim:
        sim.run(1)
        sim.world.weather = "storm"
        sim.run(1)
    assert ["storm" in everything_in(request) for request in model.requests] == [False, True]


def test_a_bad_intervention_is_refused_or_stops_the_run_once():
    with simulation() as sim:
        sim.run(1)
        with pytest.raises(UsageError, match="from 2 up"):
            sim.at(1, "pass")
        with pytest.raises(UsageError, match="not valid Python"):
            sim.at(2, "village.weather =")
        sim.at(2, "village.wether = 'rain'")
        with pytest.raises(UsageError, match="intervention at tick 2 failed.*Did you mean weather"):
            sim.run(1)
        assert sim.run(1).ticks == sim.world.tick == 2


def test_all_models_are_called_at_once():
    everyone = asyncio.Barrier(30)

    async def reply(request):
        await asyncio.wait_for(everyone.wait(), 20)
        return code("pass")

    with simulation(agents=30, model=ScriptedModel(reply)) as sim:
        summary = sim.run(1)
    assert (summary.cells, summary.problems) == (30, 0)


def outcome(backend="inline", seed=1, arrival=0):
    delays = random.Random(arrival)

    async def reply(request):
        for _ in range(delays.randrange(50)):
            await asyncio.sleep(0)
        return GIVE

    model = ScriptedModel(reply)
    with simulation(
        agents=6, model={Farmer: model, "farmer0": None}, seed=seed, backend=backend
    ) as sim:
        summary = sim.run(4)
    assert 0 < summary.failed_cells < summary.cells
    return summary.state_hash, sorted(map(everything_in, model.requests))


def test_the_world_and_the_prompts_depend_on_the_seed_not_on_arrival_or_backend(backend):
    assert outcome(backend, arrival=1) == outcome() != outcome(seed=2)


def test_the_order_of_cells_changes_from_tick_to_tick():
    with simulation(agents=6) as sim:
        orders = {tuple(cell.author for cell in report.cells) for report in reports(sim, 3)}
    assert len(orders) == 3


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        (code("me.say('hi')"), 1),
        (code("print(1); finish()"), 1),
        (code("print(1)"), 4),
        (code("1 / 0"), 4),
        ("No code here.", 4),
    ],
)
def test_further_steps_follow_a_failure_or_a_print_and_are_bounded(reply, calls):
    with simulation(agents=1, model=always(reply), max_steps=4) as sim:
        assert sim.run(1).usage.calls == calls


def test_a_further_step_sees_the_error_and_can_mend_it():
    model = ScriptedModel([code("me.sya('hi')"), code("me.say('hi')")])
    with simulation(agents=1, model=model) as sim:
        summary = sim.run(1)
        assert list(sim.world.board) == ["farmer0: hi"]
    assert (summary.cells, summary.failed_cells) == (2, 1)
    assert "Did you mean say?" in model.requests[1].messages[-1].content


def test_characters_may_come_and_go_mid_run():
    model = always(code("me.say('here')"))
    with simulation(agents=2, model=model) as sim:
        sim.run(1)
        sim.world.farmers.append(Farmer(name="newcomer"))
        sim.at(2, "del village.farmers[0]")
        [report] = reports(sim, 1)
        assert sorted(cell.author for cell in report.cells[1:]) == ["farmer1", "newcomer"]
        sim.world.farmers.append(Farmer(name="farmer0"))
        assert sim.run(1).agents == 3
        assert sum(line == "farmer0: here" for line in sim.world.board) == 2


def test_a_character_born_in_a_step_acts_in_the_next_tick():
    class Growing(Village):
        def step(self):
            self.farmers.append(Farmer(name="twin"))

    with simulation(Growing, agents=1) as sim:
        assert [len(report.cells) for report in reports(sim, 3)] == [1, 2, 3]


def test_no_failure_of_one_agent_ends_the_run():
    class Dazed(Farmer):
        def observe(self):
            raise KeyError("eyes")

    replies = {
        "farmer0": [ModelError("refused")],
        "farmer1": [RuntimeError("bug")],
        "farmer2": [""],
        "farmer3": [code("while True: pass")],
        "farmer4": [code("import os; os._exit(1)")],
        "farmer5": [code("me.say('fine')")],
    }
    options = {"backend": "process", "limits": Limits(time=0.25), "max_steps": 1}
    with simulation(agents=6, model=ScriptedModel(replies), packages=["os"], **options) as sim:
        sim.world.farmers.append(Dazed(name="dazed"))
        [report] = reports(sim, 1)
        assert list(sim.world.board) == ["farmer5: fine"]
    assert {cell.error.kind for cell in report.cells if not cell.ok} == {"Timeout", "KernelDied"}
    problems = dict(report.problems)
    assert problems.keys() == {"farmer0", "farmer1", "farmer2", "dazed"}
    assert "Dazed.observe(): KeyError" in problems["dazed"]


def test_only_those_whose_turn_it_is_cost_a_call_until_the_world_is_done():
    class InTurn(Village):
        def turn(self):
            return [self.farmers[self.tick - 1]]

        def done(self):
            return self.tick == 2

    model = always(code("pass"))
    with simulation(InTurn, model=model) as sim:
        summary = sim.run(9)
    assert (summary.ticks, summary.done, askers(model)) == (2, True, ["farmer0", "farmer1"])


class Buggy(Village):
    bug: str = ""

    def turn(self):
        return ["farmer0"] if self.bug == "turn" else None

    def step(self):
        self.board.append("step")
        self.farmers[0].coins += self.bug == "law"
        if self.bug == "step":
            raise KeyError("oops")

    def metrics(self):
        return {"richest": "many" if self.bug == "metrics" else 1}

    @law(every="tick")
    def money_is_conserved(self):
        return sum(farmer.coins for farmer in self.farmers) == 10 * len(self.farmers)


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("turn", r"Buggy.turn\(\).*characters of the world"),
        ("step", r"Buggy.step\(\): KeyError: 'oops' \(test_simulation.py, line"),
        ("metrics", "'richest' must be a number"),
        ("law", "end of tick 1.*money_is_conserved"),
    ],
)
def test_a_bug_in_the_world_stops_the_run_with_its_cause(bug, message):
    with simulation(Buggy, model=always(code("pass"))) as sim:
        sim.world.bug = bug
        with pytest.raises(WorldError, match=message):
            sim.run(1)
        sim.world.bug, sim.world.farmers[0].coins = "", 10
        assert sim.run(1).usage.calls == 3
        assert (sim.world.tick, list(sim.world.board)) == (1, ["step"])


class Miller(Farmer):
    pass


class Mixed(Village):
    def setup(self, agents=4):
        self.farmers = [Farmer(name="ada"), Farmer(name="bo"), Miller(name="cy"), Miller(name="di")]


@pytest.mark.parametrize(
    ("assignment", "first", "second"),
    [
        (lambda a, b: {"ada": a, Miller: b}, ["ada"], ["cy", "di"]),
        (lambda a, b: {Character: a, "Miller": b, "di": None}, ["ada", "bo"], ["cy"]),
        (lambda a, b: lambda who: a if who.name < "c" else b, ["ada", "bo"], ["cy", "di"]),
        (lambda a, b: lambda who: a if isinstance(who, Miller) else b, ["cy", "di"], ["ada", "bo"]),
    ],
)
def test_models_are_given_by_name_class_or_function(assignment, first, second):
    models = always(code("pass")), always(code("pass"))
    with simulation(Mixed, model=assignment(*models)) as sim:
        assert sim.run(1).cells == 4
    assert [askers(model) for model in models] == [first, second]


def test_settings_are_in_place_before_setup():
    class Sized(Village):
        purse: float

        def setup(self, agents=1):
            self.farmers = [Farmer(name="ada", coins=int(self.purse))]

    with simulation(Sized, settings={"purse": 7, "board": ["hello"]}) as sim:
        assert (sim.summary.metrics, list(sim.world.board)) == ({"richest": 7}, ["hello"])
    with pytest.raises(UsageError, match="purse has no default"):
        simulation(Sized)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world": Village()}, "Pass the class itself"),
        ({"agents": 0}, "agents must be"),
        ({"settings": {"wether": "x"}}, "Did you mean weather"),
        ({"settings": {"weather": 3}}, "weather must be str"),
        ({"model": {"farmer_1": always("")}}, "Did you mean farmer1"),
        ({"model": "qwen3"}, "Write OpenAIModel"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        simulation(**options)


@pytest.mark.parametrize(
    ("interface", "reply"), [("code", GIVE), ("choice", choice("say", words="hi"))]
)
def test_prompt_gives_the_next_request_without_calling_or_changing_anything(interface, reply):
    model = always(reply)
    with simulation(agents=60, model={"farmer1": model}, interface=interface) as sim:
        for _ in range(2):
            asked = len(model.requests)
            foreseen = sim.prompt("farmer1")
            assert (len(model.requests), sim.world.tick) == (asked, sim.tick)
            sim.run(1)
            assert model.requests[asked] == foreseen
        with pytest.raises(UsageError, match="Try: farmer1"):
            sim.prompt("farmr1")


def test_in_choice_a_character_may_act_or_wait():
    model = ScriptedModel(
        {"farmer0": [choice("give", to="farmer1", coins=3)], "farmer1": [choice("wait")]}
    )
    with simulation(agents=2, model=model, interface="choice") as sim:
        summary = sim.run(1)
    assert (summary.metrics, summary.failed_cells, summary.problems) == ({"richest": 13}, 0, 0)


@pytest.mark.parametrize("failure", [ModelUnavailable("no quota"), KeyboardInterrupt()])
@pytest.mark.parametrize("failing_call", [2, 6, 10])
def test_a_run_carries_on_after_an_interruption_without_paying_twice(failure, failing_call):
    def play(interrupted):
        def reply(request):
            if interrupted and len(model.requests) == failing_call:
                raise failure
            return GIVE if "Output" in request.messages[-1].content else code("me.say('a'); 1")

        model = ScriptedModel(reply)
        with simulation(agents=4, model=model, max_steps=2) as sim:
            sim.at(1, "village.board.append('once')")
            if interrupted:
                with pytest.raises(type(failure)):
                    sim.run(2)
            return sim.run(2 - sim.tick), len(model.requests) - interrupted

    assert play(interrupted=True) == play(interrupted=False)


def test_a_simulation_runs_inside_an_event_loop():
    async def main():
        with simulation(model=always(code("pass"))) as sim:
            return sim.run(2).cells

    assert asyncio.run(main()) == 6


def test_a_simulation_runs_over_http():
    with FakeServer(lambda body: code("me.say('hello')")) as server:
        with simulation(model=OpenAIModel("fake", base_url=server.url), backend="process") as sim:
            usage = sum(report.usage.tokens for report in reports(sim, 2))
            assert len(sim.world.board) == 6
        assert (sim.summary.usage.calls, sim.summary.usage.tokens) == (6, usage)
        assert len(server.requests) == 6
