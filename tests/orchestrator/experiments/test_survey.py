"""Surveys, panels, personas and granted files. Every model here is scripted."""

import csv
import shutil
from typing import Literal

import pytest

from townsim import (
    Budget,
    BudgetSpent,
    Character,
    Experiment,
    ModelError,
    Run,
    ScriptedModel,
    Simulation,
    UsageError,
    World,
    private,
    retire,
    survey,
)

ITEMS = {
    "age": {"question": "How old are you?", "scale": [0, 99]},
    "side": ("Which side?", Literal["left", "right"]),
}


class Voter(Character):
    age: int = private(default=0)

    def observe(self):
        return f"Age {self.age}."


class Bot(Voter):
    pass


class Ward(World):
    pace: int = 1
    voters: list[Voter] = []

    def setup(self, agents=3):
        self.voters = [Voter(name="ada"), Voter(name="bo"), Bot(name="bot")]

    def step(self):
        for voter in self.voters:
            voter.age += self.pace
        if self.tick == 1:
            retire(self.voters[1])
            self.voters.append(Voter(name="cy"))
        if self.tick == 2:
            del self.voters[2]


def respondent(asked, side='"left"'):
    def reply(request):
        if request.purpose != "interview":
            return "```python\npass\n```"
        text = "\n".join(message.content for message in request.messages)
        asked.append(request.agent)
        if isinstance(side, Exception) and "Which side" in text:
            raise side
        return side if "Which side" in text else text.rpartition("Age ")[2].partition(".")[0]

    return ScriptedModel(reply)


@pytest.fixture
def run(tmp_path):
    model = {"Voter": respondent([]), "Bot": None}
    with Simulation(Ward, model=model, backend="inline", out=tmp_path / "a.db") as sim:
        sim.run(2)
    return sim.path


def ask(run, model, items=ITEMS, **options):
    return survey(run, items, model=model, backend="inline", **options)


def test_waves_pass_over_the_rule_based_and_the_retired(run):
    answers = ask(run, respondent([]), ticks=[0, -1])
    ages = [(each.tick, each.agent, each.value) for each in answers if each.item == "age"]
    assert ages == [(0, "ada", 0), (0, "bo", 0), (2, "ada", 2), (2, "cy", 1)]
    assert [each.value for each in answers if each.item == "side"] == ["left"] * 4


def test_a_survey_that_its_budget_stopped_pays_only_for_the_rest(run):
    asked = []
    with pytest.raises(BudgetSpent, match="finished 1 of 2 waves"):
        ask(run, respondent(asked), ticks=[0, 2], budget=Budget(calls=5))
    with run.with_suffix(".survey.jsonl").open("a") as kept:
        kept.write('\n{"type":"resp')  # as a kill leaves it
    with pytest.raises(BudgetSpent):
        ask(run, respondent(asked), ticks=[0, 2], budget=Budget(calls=6, whole_run=True))
    assert len(asked) == 6
    answers = ask(run, respondent(asked), ticks=[0, 2])
    assert len(asked) == len(answers) == 8
    assert ask(run, None, ticks=[0, 2]) == answers
    ask(run, respondent(asked), ITEMS | {"age": ("Your age?", int)}, agent="cy")
    assert asked[8:] == ["cy"]
    assert ask(run, respondent(asked), ticks=[0, 2], overwrite=True) == answers
    assert len(asked) == 17


def test_a_failed_call_is_made_again_and_an_unfit_reply_is_final(run):
    def side(reply):
        return ask(run, respondent([], reply), agent="ada")[1]

    assert side(ModelError("HTTP 400")).error == "HTTP 400"
    unfit = side("up")
    assert (unfit.value, unfit.text) == (None, "up")
    assert side('"left"') == unfit


@pytest.mark.parametrize(
    ("items", "options", "words"),
    [
        ({}, {}, "there are no items"),
        ({"a": {"question": "?", "scale": [7, 1]}}, {}, "items.a: scale must be"),
        ({"a": {"question": "?", "choises": []}}, {}, "Did you mean choices"),
        (ITEMS, {"ticks": [3]}, "ends at tick 2, before tick 3"),
        (ITEMS, {"agent": "adda"}, "adda is no character or kind"),
    ],
)
def test_a_mistake_is_named(run, items, options, words):
    with pytest.raises(UsageError, match=words):
        ask(run, None, items, **options)


def test_a_plan_s_survey_shares_its_budget_and_resumes(tmp_path):
    asked = []
    plan = {"seeds": 1, "ticks": 2, "sweep": {"settings": {"pace": [1, 10]}}}
    plan["survey"] = {"items": {"age": ITEMS["age"]}}
    model = {"Voter": respondent(asked), "Bot": None}
    stopped = Experiment(Ward, model=model, budget={"calls": 11}, **plan)
    for _ in range(2):
        results = stopped.run(tmp_path / "e", backend="inline")
        assert (results.complete, len(results.answers()), len(asked)) == (False, 2, 3)
    whole = Experiment(Ward, model=model, **plan)
    assert whole.estimate(tmp_path / "e").calls == 1
    results = whole.run(tmp_path / "e", backend="inline")
    assert results.complete
    with (tmp_path / "e" / "answers.csv").open() as table:
        rows = [(row["condition"], row["agent"], row["value"]) for row in csv.DictReader(table)]
    panel = results.panel("age", ticks=[2])
    assert rows == [(row["condition"], row["agent"], str(row["age"])) for row in panel]
    assert rows[2:] == [("pace=10", "ada", "20"), ("pace=10", "cy", "10")]
    assert survey(results.path, plan["survey"]["items"]) == results.answers()
    assert len(asked) == 4

    by_rules = Experiment(Ward, **plan).run(tmp_path / "rules", backend="inline")
    assert (by_rules.complete, by_rules.answers()) == (True, [])
    with pytest.raises(UsageError, match="no language model played"):
        survey(by_rules, ITEMS)


def test_a_panel_follows_those_who_come_and_go(run):
    rows = [tuple(row.values()) for row in Run(run).panel("age")]
    assert [row for row in rows if row[0]] == [
        (1, "ada", "Voter", 1),
        (1, "bo", "Voter", 1),
        (1, "bot", "Bot", 1),
        (1, "cy", "Voter", 0),
        (2, "ada", "Voter", 2),
        (2, "cy", "Voter", 1),
    ]
    with pytest.raises(UsageError, match="no character has a field 'agee'. Did you mean age"):
        Run(run).panel("agee")


def test_a_plan_gives_a_world_its_personas_and_its_files(tmp_path):
    home = tmp_path / "study"
    home.mkdir()
    (home / "shop.py").write_text(
        "from townsim import World\n"
        "class Shop(World):\n"
        "    personas: list[dict] = []\n"
        "    prices: str = ''\n"
        "    price: int = 0\n"
        "    def setup(self, agents):\n"
        "        with open(self.prices) as file:\n"
        "            self.price = int(file.read()) * agents + int(self.personas[0]['Geld'])\n"
        "    def metrics(self):\n"
        "        return {'price': self.price}\n"
    )
    (home / "people.csv").write_text("Nom;Geld\nAda;100\nBo;7\n")
    (home / "price.txt").write_text("3")
    (home / "plan.toml").write_text(
        'world = "shop.py"\nseeds = 1\nticks = 2\nbranch = 1\npersonas = "people.csv"\n'
        'read = ["price.txt"]\nsettings.prices = "price.txt"\n'
    )
    results = Experiment.load(home / "plan.toml").run(tmp_path / "e", backend="process")
    assert [(trial.error, trial.metrics) for trial in results.trials] == [("", {"price": 106})]
    moved = shutil.copytree(home, tmp_path / "moved")
    (home / "price.txt").write_text("40")
    with pytest.raises(UsageError, match="read has changed"):
        Experiment.load(home / "plan.toml").estimate(tmp_path / "e")
    [condition] = Experiment.load(moved / "plan.toml").conditions
    assert condition.recipe["settings.prices"] == "price.txt"
