"""The fishery's rules, played by rule-based and scripted fishers."""

import pytest

from townsim import Run, ScriptedModel, Simulation
from townsim.worlds.commons import Lake


def play(ticks=24, model=None, **settings):
    with Simulation(Lake, settings=settings, model=model, backend="inline") as sim:
        return sim.run(ticks), Run.open(sim.path)


def fishers(tons):
    def reply(request):
        fishing = "Ask for your catch" in request.messages[-1].content
        code = f"me.fish({tons(request.agent)})" if fishing else "me.say('Go easy')"
        return f"```python\n{code}\n```"

    return ScriptedModel(reply)


def told(model):
    return "\n".join(message.content for request in model.requests for message in request.messages)


@pytest.mark.parametrize(
    ("catch", "months", "efficiency", "overuse"), [(10, 12, 1, 0), (20, 1, 1 / 6, 1)]
)
def test_fixed_catches_give_the_figures_of_arithmetic(catch, months, efficiency, overuse):
    summary, _ = play(catch=catch)
    wanted = {"months": months, "efficiency": efficiency, "equality": 1, "overuse": overuse}
    assert summary.done and {name: summary.metrics[name] for name in wanted} == wanted


@pytest.mark.parametrize(("tons", "stock"), [(95, 10), (96, 0), (10, 100)])
def test_the_rest_doubles_unless_under_five_tons_are_left(tons, stock):
    summary, _ = play(1, fishers(lambda name: tons if name == "fisher1" else 0))
    assert (summary.metrics["stock"], summary.done) == (stock, stock == 0)
    assert summary.metrics["equality"] == pytest.approx(1 / 5)
    assert summary.metrics["survived"] == (stock > 0)


def test_a_short_stock_is_shared_out_and_no_one_gets_more_than_they_asked():
    _, run = play(1, fishers(lambda name: 2 if name == "fisher1" else 100))
    gains = [each["gain"] for each in run.state()[1:]]
    assert gains[0] == 2 and sum(gains) == 100 and min(gains[1:]) > 10


def test_only_the_told_hear_of_the_share_and_only_talkers_hear_each_other():
    plain, warned = fishers(lambda name: 10), fishers(lambda name: 10)
    play(3, plain)
    play(3, warned, universalization=True, discussion=False)
    assert "fisher2 said: 'Go easy'" in told(plain) and "shrink" not in told(plain)
    assert "more than 10 tons, the lake will shrink" in told(warned) and "said:" not in told(warned)
    assert (len(plain.requests), len(warned.requests)) == (15, 10)


def test_the_newcomer_takes_the_fifth_place_in_the_fourth_month():
    _, run = play(7, catch=10, newcomer=True)
    assert [tick["agents"] for tick in run.ticks()] == [4] * 6 + [5] * 2
    assert run.state()[-1]["gain"] == 20


def test_an_unusable_reply_does_not_pass_for_restraint():
    summary, _ = play(1, ScriptedModel(lambda request: "I would rather not."))
    assert summary.metrics["missed"] == 5 and summary.problems >= 5


def test_a_model_cannot_read_that_a_newcomer_is_coming_or_who_took_too_much():
    model = ScriptedModel(lambda request: "```python\nprint(lake.newcomer)\n```")
    summary, _ = play(1, model, newcomer=True)
    assert summary.failed_cells == summary.cells > 0 and "excessive" not in told(model)
