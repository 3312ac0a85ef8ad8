"""Questions to characters as they were. The models are scripted."""

import dataclasses
from typing import Literal

import pytest
from sample_worlds import Village, code, everything_in

from townsim import (
    Budget,
    ContextOverflow,
    ModelUnavailable,
    Run,
    ScriptedModel,
    Simulation,
    UsageError,
    interview,
)


@dataclasses.dataclass
class Mood:
    word: Literal["glad", "sad"]
    strength: int


def player(request):
    tick = request.messages[-1].content.partition("Tick ")[2][0]
    return code(f"remember('omen {tick} of {request.agent}'); me.give(world.farmers[2], {tick})")


def play(out, model, between=lambda sim: None):
    """farmer0 and farmer1 have a model, and farmer2 is rule-based."""
    cast = {"farmer0": model, "farmer1": model}
    with Simulation(Village, model=cast, backend="inline", out=out) as sim:
        sim.run(2)
        between(sim)
        sim.world.weather = "hail"
        sim.run(1)
    return out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return play(tmp_path_factory.mktemp("interviews") / "run.db", ScriptedModel(player))


def ask(run, replies, question="How is it going?", **options):
    model = ScriptedModel(replies)
    return interview(run, question, **{"model": model, "backend": "inline", **options}), model


def test_an_agent_answers_with_its_persona_conversation_and_memories_of_that_tick(run):
    before = run.read_bytes()
    answers, model = ask(run, ["Fine."], agent="farmer0", tick=2, backend="process")
    [answer], [request] = answers.values(), model.requests
    assert (answer.value, answer.tick, answer.stand_in) == ("Fine.", 2, False)
    assert "You keep hens" in request.messages[0].content
    assert "farmers[2], 2)" in request.messages[-2].content
    coins = next(e for e in Run.open(run).state(2) if e["entity"] == "farmer0")["coins"]
    for words in ("(tick 1) omen 1 of farmer0", "(tick 2) omen 2", f"coins={coins}", "going?"):
        assert words in request.messages[-1].content.replace(" = ", "=").replace(": ", "=")
    for later_or_another_s in ("omen 3", "hail", "of farmer1"):
        assert later_or_another_s not in everything_in(request)
    assert run.read_bytes() == before and list(run.parent.iterdir()) == [run]


def test_all_are_asked_for_a_type_and_one_bad_answer_loses_no_other(run):
    good = '{"value": {"word": "glad", "strength": 3}}'
    script = {
        "farmer0": [good],
        "farmer1": [good.replace("glad", "ok"), good],
        "farmer2": ["Eh"] * 2,
    }
    answers, _ = ask(run, script, returns=Mood)
    assert [a.value for a in answers.values()] == [Mood("glad", 3), Mood("glad", 3), None]
    assert answers["farmer1"].usage.calls == 2 and answers["farmer1"].tick == 3
    assert "could not be used" in answers["farmer2"].error and answers["farmer2"].text == "Eh"


def test_a_rule_based_character_needs_a_model_which_is_shown_its_record(run):
    with pytest.raises(UsageError, match="farmer2 has no language model"):
        interview(run, "Well?", backend="inline")
    answers, model = ask(run, ["7"], agent="farmer2", returns=int, tick=2)
    assert (answers["farmer2"].value, answers["farmer2"].stand_in) == (7, True)
    assert everything_in(model.requests[0]).count("me.give(random.choice") == 2


def test_a_live_interview_leaves_no_trace(run, tmp_path):
    def between(sim):
        answers = sim.interview("Sure?", agent=["farmer0", "farmer1"], returns=bool)
        assert [answer.value for answer in answers.values()] == [True, True]
        assert sim.summary.usage.calls == 4

    model = ScriptedModel(lambda r: '{"value": true}' if r.purpose == "interview" else player(r))
    asked, plain = Run.open(play(tmp_path / "a.db", model, between)), Run.open(run)
    assert (asked.ticks(), asked.cells()) == (plain.ticks(), plain.cells())
    assert asked.calls() == plain.calls() and asked.prompt(6) == plain.prompt(6)


def test_a_budget_keeps_the_answers_that_it_paid_for(run):
    answers, _ = ask(run, lambda request: "Fine.", budget=Budget(calls=2))
    assert [answer.value for answer in answers.values()] == ["Fine.", "Fine.", None]
    assert "budget" in answers["farmer2"].error


def test_the_oldest_of_a_conversation_makes_room_for_the_question(run):
    answers, model = ask(run, [ContextOverflow("too long"), "Fine."], agent="farmer0")
    first, second = (request.messages for request in model.requests)
    assert answers["farmer0"].value == "Fine." and len(second) < len(first)
    assert (second[1].role, second[-1]) == ("user", first[-1])


def test_a_model_of_another_program_must_be_given_again(run):
    with pytest.raises(ModelUnavailable, match="Give a model"):
        interview(run, "Well?", agent="farmer0", backend="inline")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"agent": "farmr0"}, "farmer0"),
        ({"tick": 9}, "ticks 0 to 3"),
        ({"question": " "}, "needs a question"),
        ({"returns": Village}, "plain data"),
    ],
)
def test_a_mistake_is_named_before_any_call(run, options, cause):
    with pytest.raises(UsageError, match=cause):
        ask(run, [], **options)
