"""The feed and its two studies, played by rule-based and scripted users."""

import re
from collections import Counter

import pytest

from townsim import Experiment, Run, ScriptedModel, Simulation, TownsimError
from townsim.worlds.feed import Confidence, Contagion, Feed

OPINIONS = {"ann": 10, "ben": 20, "cat": 90, "dan": 50}
FOUR = [{"Name": name, "Opinion": str(x), "Job": "baker"} for name, x in OPINIONS.items()]


def simulation(world=Feed, agents=12, model=None, **settings):
    options = {"settings": settings, "model": model, "interface": "code", "max_steps": 1}
    return Simulation(world, agents=agents, backend="inline", **options)


def play(script, ticks, **settings):
    """`script` has the code of some (tick, user). Gives the last message of each request."""
    told = {}

    def reply(request):
        tick = 1 + sum(agent == request.agent for _, agent in told)
        told[tick, request.agent] = request.messages[-1].content
        return f"```python\n{script.get((tick, request.agent), 'pass')}\n```"

    settings = {"personas": FOUR, "activity": 1.0, "bots": 0.0, "feed_size": 9} | settings
    with simulation(agents=4, model=ScriptedModel(reply), **settings) as sim:
        sim.run(ticks)
        assert "Job: baker." in sim.prompt("ann").messages[0].content
    return told, Run(sim.path)


def test_posts_travel_by_follows_reposts_and_replies_but_not_past_a_muting():
    told, run = play(
        {
            (1, "ann"): "me.unfollow('cat'); me.like(2); me.like(2)",
            (1, "cat"): "me.post('Ban\\nthem', 95); me.unfollow('ann')",
            (1, "dan"): "me.mute('cat')",
            (2, "ben"): "me.repost(5)",
            (3, "ann"): "me.reply(5, 'Never', 5)",
        },
        4,
    )
    assert 'cat (opinion 95): "Ban them"' in told[2, "ben"]
    assert "You had already liked #2." in told[2, "ann"]
    assert "Ban them" not in told[2, "ann"]
    assert "not followed" in told[3, "ann"]
    assert "[reposts 1; shared by 1 whom you follow: ben]" in told[3, "ann"]
    assert 'ann (opinion 5, not followed, replying to you): "Never"' in told[4, "cat"]
    assert not any("Ban them" in told[tick, "dan"] for tick in range(1, 5))
    acts = {"posts": 6, "likes": 1, "reposts": 1, "unfollows": 2, "mutes": 1}
    assert acts.items() <= run.metrics()[-1].items()


@pytest.mark.parametrize(
    ("ranking", "order"), [("chronological", "dan cat ben"), ("ranked", "ben dan cat")]
)
def test_a_feed_is_ordered_by_time_or_by_agreement(ranking, order):
    told, _ = play({}, 1, ranking=ranking)
    assert re.findall(r"#\d (\w+)", told[1, "ann"]) == order.split()


def test_a_post_is_refused_if_it_is_too_long_or_answers_what_was_not_shown():
    script = {(1, "ann"): "me.post('a' * 281, 1)", (1, "ben"): "me.like(2)"}
    _, run = play(script | {(1, "cat"): "me.rethink(101)"}, 1)
    errors = {cell["author"]: cell["error"] for cell in run.cells()}
    assert "1 to 280 characters" in errors["ann"]
    assert "post 2 is not in your feed" in errors["ben"]
    assert "100" in errors["cat"]


def test_bots_take_no_model_and_no_prompt_tells_of_them_or_of_the_settings():
    asked = []
    model = ScriptedModel(lambda request: asked.append(request) or "pass")
    with simulation(model=model, bots=0.25, activity=1.0, ranking="ranked") as sim:
        sim.run(2)
    run = Run(sim.path)
    kinds = {row["agent"]: row["class"] for row in run.panel("opinion")}
    assert Counter(kinds.values()) == {"User": 9, "Bot": 3}
    assert {kinds[request.agent] for request in asked} == {"User"}
    posts = [x for x in run.changes() if x["tick"] and x["field"] == "last_post"]
    assert {kinds[change["author"]] for change in posts} == {"Bot"}
    text = " ".join(message.content for request in asked for message in request.messages)
    assert not re.search(r"(?i)\bbots?\b|rank|confidence|activity|rewiring", text)


def test_bots_replace_no_persona():
    with simulation(agents=4, personas=FOUR, bots=0.5) as sim:
        rows = Run(sim.path).panel("opinion")
    assert {row["agent"]: row["opinion"] for row in rows if row["class"] == "User"} == OPINIONS
    assert [row["opinion"] for row in rows if row["class"] == "Bot"] == [0, 100]


def test_only_those_online_take_a_turn_and_a_run_replays():
    with simulation(ranking="ranked", personas=[{"name": "shy", "activity": "0"}]) as sim:
        summary = sim.run(8)
    run = Run(sim.path)
    assert (summary.failed_cells, summary.problems) == (0, 0)
    assert 0 < len(run.observations()) < 12 * 8 / 2
    assert "shy" not in {each["author"] for each in run.observations()}
    assert Simulation.replay(sim.path, backend="inline").ok


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bots": 2.0}, "bots must be from 0 to 1"),
        ({"personas": [{"opinion": "hi"}]}, "opinion of"),
    ],
)
def test_a_bad_setting_is_named(settings, words):
    with pytest.raises(TownsimError, match=words):
        simulation(**settings)


@pytest.mark.parametrize(
    ("threshold", "rewiring", "reach", "steps"), [(1, 0.0, 1, 4), (3, 0.0, 1, 8), (9, 1.0, None, 0)]
)
def test_contagion_moves_round_a_ring_at_the_speed_of_its_threshold(
    threshold, rewiring, reach, steps
):
    """31 users remain, and each front gains five minus the threshold in a step."""
    with simulation(Contagion, 40, threshold=threshold, rewiring=rewiring) as sim:
        summary = sim.run(50)
    assert summary.done
    assert summary.metrics["steps"] == steps
    assert summary.metrics["reach"] == (reach or Run(sim.path).metrics()[0]["reach"])


def test_those_who_meet_within_their_confidence_move_to_their_mean():
    with simulation(Confidence, 4, personas=FOUR, confidence=20.0) as sim:
        summary = sim.run(100)
    ends = Run(sim.path).panel("opinion", ticks=[summary.ticks])
    assert [row["opinion"] for row in ends] == [15, 15, 90, 50]
    assert (summary.done, summary.cells, summary.metrics["camps"]) == (True, 2, 3)


@pytest.mark.parametrize("plan", ["feed", "feed-contagion", "feed-confidence"])
def test_a_plan_runs_unchanged_with_a_model(plan, tmp_path):
    def reply(request):
        if request.purpose == "interview":
            return "5"
        return "```python\nfor item in me.feed:\n    me.repost(item.post.number)\n```"

    small = {"seeds": 1, "agents": 12, "ticks": 2, "settings": {"confidence": 35, "rewiring": 0}}
    experiment = Experiment.load(plan, model=ScriptedModel(reply), **small)
    results = experiment.run(tmp_path / "e", backend="inline")
    assert results.complete
    assert all(trial.calls and not trial.failed_cells for trial in results.trials)
    assert len(results.answers()) == (2 * 2 * 2 * 11 if plan == "feed" else 0)


def test_a_misspelt_ranking_in_mid_run_is_refused():
    with simulation(agents=3) as sim:
        sim.at(1, "feed.ranking = 'rankd'")
        with pytest.raises(TownsimError, match="ranking must be chronological or ranked"):
            sim.run(1)


def test_a_large_feed_visits_and_draws_a_sample_and_each_user_keeps_its_own_rate(monkeypatch):
    monkeypatch.setattr("townsim.worlds.feed.feed.SAMPLE", 20)
    monkeypatch.setattr("townsim.kernel.simulation.scenes.LARGE", 20)
    personas = [{"activity": 0.1 * (index % 2)} for index in range(400)]
    reports = []
    with simulation(agents=400, personas=personas, bots=0.0) as sim:
        unopened = sum(row["last_post"] is None for row in Run(sim.path).panel("last_post"))
        sim.run(10, on_tick=reports.append)
    run = Run(sim.path)
    rates = {row["agent"]: row["activity"] for row in run.panel("activity", ticks=[0])}
    online = [each["author"] for each in run.observations()]
    assert 160 < len(online) < 240 and {rates[name] for name in online} == {0.1}
    assert unopened > 150
    assert sum(x["field"] == "activity" and x["entity"] != "feed" for x in run.reads(5)) == 40
    scene = reports[-1].scene
    assert len(scene.network) == 20 and scene.values.keys() == scene.network.keys()
