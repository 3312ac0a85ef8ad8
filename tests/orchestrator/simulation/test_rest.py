import json

import pytest
from barter import Fair

from townsim import Character, Run, ScriptedModel, Simulation, World, action
from townsim.worlds.town import Town

PLAN = """
def pay():
    me.give(fair.traders[0], 1)
rest(ticks=4, until=lambda: fair.note == "wake", doing=pay)
"""


def sim_with(cell, **options):
    """t1 sends the cell in its first turn, and later ones do nothing. No one else acts."""
    model = ScriptedModel(lambda r: f"```python\n{cell if len(r.messages) == 2 else 'pass'}\n```")
    idle = ScriptedModel(lambda request: "```python\nrest(99)\n```")
    options.setdefault("backend", "inline")
    return Simulation(Fair, model={"t1": model, "Trader": idle}, **options), model


def asked_at(sim, agent="t1"):
    return [call["tick"] for call in Run.open(sim.path).calls() if call["agent"] == agent]


@pytest.mark.parametrize("simultaneous", [False, True])
def test_a_habit_acts_in_each_tick_with_no_model_call(backend, simultaneous):
    sim, model = sim_with(PLAN, backend=backend, settings={"simultaneous": simultaneous})
    with sim:
        sim.run(7)
        assert sim.world.traders[1].coins == 6
    assert asked_at(sim) == [1, 6, 7]
    assert (
        "rested since tick 1, and wake because your time is up"
        in model.requests[1].messages[-1].content
    )


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ("fair.note = 'wake'", "your condition came true"),
        ("fair.traders[1].friends.add('x')", "someone spoke to you"),
        ("fair.traders[1].coins = 0", "no_debt"),
    ],
)
def test_it_wakes_in_the_very_tick(event, reason):
    sim, model = sim_with(PLAN)
    with sim:
        sim.at(3, event)
        sim.run(4)
    assert asked_at(sim) == [1, 3, 4]
    assert reason in model.requests[1].messages[-1].content
    assert "Tick 3." in model.requests[1].messages[-1].content


def test_being_paid_wakes_no_one():
    sim, _ = sim_with(PLAN)
    with sim:
        sim.run(4)
    assert asked_at(sim, "t0") == [1]


@pytest.mark.parametrize("until", ["me.give(me, 1)", "fair.traders[0].secret", "nothing"])
def test_a_condition_only_reads_and_with_the_agent_s_own_rights(until):
    sim, model = sim_with(f"rest(5, until=lambda: {until})")
    with sim:
        sim.run(2)
    assert "your condition failed" in model.requests[1].messages[-1].content


@pytest.mark.parametrize("cell", ["rest(3); 1 / 0", "rest(3, until=True)", "rest(0)"])
def test_a_failed_cell_begins_no_rest(cell):
    sim, _ = sim_with(cell)
    with sim:
        sim.run(2)
    assert asked_at(sim) == [1, 1, 2]


def test_a_rest_survives_resume_and_fork():
    sim, model = sim_with(PLAN, backend="process")
    with sim:
        sim.run(2)
    with Simulation.resume(sim.path, model=model, backend="process") as sim:
        summary = sim.run(4)
        assert sim.world.traders[1].coins == 6
    assert asked_at(sim) == [1, 6]
    with Simulation.fork(sim.path, 3, backend="inline") as fork:
        assert fork.run().state_hash == summary.state_hash
    assert Simulation.replay(sim.path, backend="inline").ok


def test_choice_has_a_simple_form():
    rest = {"action": {"name": "rest", "arguments": {"ticks": 8, "unless_changes": "note"}}}
    model = ScriptedModel(lambda request: json.dumps(rest))
    with Simulation(Fair, agents=1, model=model, interface="choice", backend="inline") as sim:
        sim.at(4, "fair.note = 'news'")
        sim.run(13)
    assert asked_at(sim, "t0") == [1, 4, 13]
    assert (
        'rest(ticks: 1..12, unless_changes: "sky" | "note")'
        in model.requests[0].messages[-1].content
    )


PLANNER = """```python
def day():
    if town.weather != "clear":
        me.shelter()
    elif me.hunger > 50 and me.coins >= (cheapest := min(town.market.prices.values())):
        market = town.market
        food = [f for f, price in market.prices.items() if price == cheapest and market.stock[f]]
        me.eat(food[0]) if food else me.work()
    elif me.energy < 40:
        me.sleep()
    else:
        me.work()
day()
rest(ticks=8, until=lambda was=town.weather: town.weather != was, doing=day)
```"""


def test_scripted_planners_need_few_calls_a_day_and_still_meet_a_storm_at_once():
    model = ScriptedModel(lambda request: PLANNER)
    with Simulation(Town, model=model, backend="inline", seed=1) as sim:
        sim.at(30, 'town.weather = "storm_warning"')
        summary = sim.run(48)
    run = Run.open(sim.path)
    assert summary.usage.calls / 25 / 2 <= 5
    assert len({call["agent"] for call in run.calls(30)}) == 25
    assert run.metrics()[30]["sheltered"] == 1


class Diarist(Character):
    diary: list[str] = []

    @action
    def write(self, to: "Diarist") -> None:
        to.diary.append(self.name)


class Club(World):
    members: list[Diarist] = []

    def setup(self, agents: int) -> None:
        self.members = [Diarist(name="ada"), Diarist(name="bo")]


@pytest.mark.parametrize("seed", range(4))
def test_words_wake_it_even_if_its_habit_then_writes_to_the_same_field(seed):
    cells = {
        "ada": ["rest(9, doing=lambda: me.write(me))", "rest(9, doing=lambda: me.write(me))"],
        "bo": ["pass", "me.write(club.members[0]); rest(9)"],
    }
    model = ScriptedModel({name: [f"```python\n{c}\n```" for c in cells[name]] for name in cells})
    with Simulation(Club, model=model, seed=seed, backend="inline") as sim:
        assert sim.run(5).problems == 0
    told = [request.messages[-1].content for request in model.requests if request.agent == "ada"]
    assert len(told) == 2
    assert "someone spoke to you" in told[1] and "Tick 3." in told[1]


def test_a_stateless_agent_s_habit_keeps_the_names_that_it_was_defined_with():
    sim, _ = sim_with(
        "to = fair.traders[0]; rest(3, doing=lambda: me.give(to, 1))", interface="stateless"
    )
    with sim:
        assert sim.run(4).failed_cells == 0
        assert sim.world.traders[1].coins == 7
