"""`townsim.retire`. The models are scripted."""

import asyncio

import pytest
from haggling import Haggler, Haggling, Refereed, Stalls, bid

from townsim import Run, ScriptedModel, Simulation, is_retired, retire
from townsim.orchestrator.simulation.events import Retired
from townsim.orchestrator.simulation.simulation import controls_of


def playing(code, others=bid):
    """A scripted model whose agents send the given code, and otherwise bid."""
    return ScriptedModel(
        lambda request: (
            f"```python\n{code[request.agent]}\n```" if request.agent in code else others(request)
        )
    )


def play(world, ticks, **options):
    reports = []
    with Simulation(world, backend="inline", **options) as sim:
        sim.run(ticks, on_tick=reports.append)
    assert Simulation.replay(sim.path, backend="inline").ok
    return sim, reports


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize("schedule", ["lockstep", "sequential", "free"])
def test_a_retired_character_gets_no_later_round_or_tick(schedule, sealed):
    model = playing({"h0": "me.evict('h1')"})
    options = {"schedule": schedule, "settings": {"simultaneous": sealed}}
    sim, reports = play(Haggling, 2, model=model, **options)
    assert [(report.retired, report.agents) for report in reports] == [(["h1"], 3), ([], 3)]
    assert {request.agent for request in model.requests} == {"h0", "h2", "h3"}
    assert Run(sim.path).why("h1._retired_").author == "h0"
    assert "h1 retired" in [str(change) for cell in reports[0].cells for change in cell.changes]


def test_a_round_that_names_only_the_retired_is_not_the_last():
    class InOrder(Stalls):
        def turn(self, round):
            return self.hagglers[round : round + 1]

    _, [report] = play(InOrder, 1, agents=3, model=playing({"h0": "me.evict('h1')"}))
    assert [cell.author for cell in report.cells] == ["h0", "h2"]


def test_a_character_that_leaves_takes_no_further_step_and_asks_nothing():
    model = playing(
        {"h0": "me.evict('h0')\nprint('bye')", "h1": "me.evict('h1')\nllm_query('Hm?')"}
    )
    _, [report] = play(Stalls, 1, agents=2, model=model)
    assert len(model.requests) == 2 and report.agents == 0
    assert {cell.author: cell.error and cell.error.kind for cell in report.cells} == {
        "h0": None,
        "h1": "Retired",
    }


@pytest.mark.parametrize("sealed", [False, True])
def test_a_cell_that_was_already_written_does_not_run(sealed):
    model = playing({"h0": "me.evict('h1')", "h1": "me.evict('h0')"})
    _, [report] = play(Stalls, 1, agents=2, model=model, settings={"simultaneous": sealed})
    first, second = report.cells
    assert first.ok and f"{second.author} had retired" in second.error
    assert (report.retired, len(model.requests)) == ([second.author], 2)


def test_in_sequence_one_who_has_retired_before_its_turn_is_not_asked():
    model = playing({"h0": "me.evict('h1')", "h1": "me.evict('h0')"})
    play(Stalls, 1, agents=2, model=model, schedule="sequential")
    assert len(model.requests) == 1


def test_on_the_free_schedule_its_call_is_cancelled():
    async def never(request):
        await asyncio.Event().wait()

    _, [report] = play(
        Stalls, 1, agents=2, model=playing({"h0": "me.evict('h1')"}, never), schedule="free"
    )
    assert report.problems == [("h1", "It retired before its reply came.")]


def test_retirement_is_undone_with_its_cell():
    _, [report] = play(Stalls, 1, model=playing({"h0": "me.evict('h1')\n1/0"}), max_steps=1)
    assert (report.retired, report.agents) == ([], 4)


def test_an_agent_cannot_retire_another_by_itself():
    code = {"h0": "setattr(world.hagglers[1], '_retired_', True)"}
    _, [report] = play(Stalls, 1, model=playing(code), max_steps=1)
    assert report.agents == 4 and not next(c for c in report.cells if c.author == "h0").ok


def test_retirement_outlasts_a_resume_and_a_copy_and_a_fork_can_come_before_it(backend):
    events = []
    with Simulation(Refereed, backend=backend) as sim:
        with controls_of(sim).events.subscribed(Retired, events.append):
            sim.run(2)
        retire(sim.world.hagglers[0])
    assert events == [Retired(2, "h3")]
    with Simulation.resume(sim.path, backend="inline") as sim:
        assert sim.run(1).agents == 2
        for hagglers in (sim.world.hagglers, sim.runtime.retrieve("world").hagglers):
            assert [is_retired(each) for each in hagglers] == [True, False, False, True]
        assert repr(hagglers[3]) == "Haggler(name='h3', coins=4)"
    with Simulation.fork(sim.path, 1, backend="inline") as fork:
        assert not is_retired(fork.world.hagglers[3])


def test_an_intervention_can_retire():
    with Simulation(Stalls, backend="process") as sim:
        sim.at(1, "retire(world.hagglers[0])")
        assert sim.run(1).cells == 1 + 3


def test_retiring_one_character_leaves_its_namesake_its_turn():
    with Simulation(Stalls, agents=1, backend="inline") as sim:
        sim.world.hagglers.append(Haggler(name="h0"))
        sim.at(2, "retire(world.hagglers[1])")
        sim.run(2)
        assert [each.coins for each in sim.world.hagglers] == [2, 1]


def test_the_retired_are_interviewed_only_by_name():
    with Simulation(Refereed, backend="inline") as sim:
        sim.run(2)
        model = ScriptedModel(lambda request: "Fine.")
        assert list(sim.interview("How was it?", model=model)) == ["h0", "h1", "h2"]
        assert sim.interview("How was it?", agent="h3", model=model)["h3"].value == "Fine."


def test_a_character_s_own_field_named_retired_means_nothing():
    class Pensioner(Haggler):
        retired: bool = True

    class Home(Stalls):
        def setup(self, agents):
            self.hagglers = [Pensioner(name="p")]

    assert len(play(Home, 1)[1][0].cells) == 1


def test_only_a_character_can_retire():
    with pytest.raises(TypeError, match="only a Character can retire, not 'h0'"):
        retire("h0")
