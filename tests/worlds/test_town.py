"""The town, played by rule-based residents and by scripted ones."""

import json
import random
from contextlib import ExitStack

import pytest

from townsim import ScriptedModel, Simulation, TownsimError
from townsim.worlds.town import Town

WARN = 'town.weather = "storm_warning"'


def play(ticks, at=None, **options):
    reports = []
    with Simulation(Town, backend="inline", **options) as sim:
        for tick, code in (at or {}).items():
            sim.at(tick, code)
        sim.run(ticks, on_tick=reports.append)
    return reports


def story(reports):
    return "\n".join(line for report in reports for line in report.scene.news)


class Stage:
    """A town whose residents run the code that the test gives them, and otherwise nothing."""

    def __init__(self, stack, agents, **options):
        self.script = {}
        model = ScriptedModel(lambda ask: f"```python\n{self.script.get(ask.agent, 'pass')}\n```")
        self.sim = stack.enter_context(
            Simulation(Town, agents=agents, model=model, max_steps=1, backend="inline", **options)
        )
        self.town = self.sim.world

    def hour(self, **script):
        self.script, reports = script, []
        self.sim.run(1, on_tick=reports.append)
        return reports[0]

    def error(self, name, code):
        return next(c.error for c in self.hour(**{name: code}).cells if c.author == name)

    def set(self, code):
        result = self.sim.runtime.execute(code)
        assert result.ok, result.error

    def told(self, name):
        return self.sim.prompt(name).messages[-1].content


@pytest.fixture
def stage():
    with ExitStack() as stack:
        yield lambda agents=3, **options: Stage(stack, agents, **options)


@pytest.fixture(scope="module")
def two_days():
    return play(48, {30: WARN}, seed=0)


def test_two_rule_based_days_tell_of_a_party_and_then_a_storm(two_days):
    text = story(two_days)
    events = ["plans a party", "party begins", "Storm warning", "storm breaks", "storm passes"]
    assert sorted(events, key=text.index) == events
    assert two_days[-1].metrics["guests"] > 0
    assert "clear" in two_days[-1].scene.headline


def test_news_of_the_party_spreads_gradually(two_days):
    informed = [report.metrics["informed"] for report in two_days]
    assert informed == sorted(informed)
    assert informed[0] < 0.3 < informed[-1] < 1


def test_rule_based_residents_get_by(two_days):
    assert [cell.error for report in two_days for cell in report.cells if not cell.ok] == []
    assert not any(report.problems for report in two_days)
    assert len({report.metrics["money"] for report in two_days}) == 1
    assert two_days[-1].metrics["starving"] < 0.2


def test_the_scene_puts_everyone_on_the_map(two_days):
    scene = two_days[13].scene
    assert scene.headline == "Day 1, 19:00 · clear"
    assert len(scene.people) == 25
    assert {*scene.people.values(), *sum(scene.streets, ())} == set(scene.places)
    assert scene.speech
    assert all(name in scene.people for name, _ in scene.speech)


@pytest.mark.parametrize(("agents", "seed"), [(25, 1), (25, 2), (2, 1), (7, 3)])
def test_a_warning_alone_sends_people_to_shelter(agents, seed):
    calm = play(12, agents=agents, seed=seed)
    stormy = play(12, {3: WARN}, agents=agents, seed=seed)
    assert stormy[-1].scene.headline.endswith("storm")
    assert stormy[-1].metrics["sheltered"] > calm[-1].metrics["sheltered"] + 0.5
    assert "storm" not in story(calm).lower()


def test_a_kernel_in_another_process_reaches_the_same_state():
    with Simulation(Town, agents=6, seed=4, backend="process") as sim:
        sim.at(2, WARN)
        assert sim.run(10).state_hash == play(10, {2: WARN}, agents=6, seed=4)[-1].state_hash


def test_one_resident_is_too_few():
    with pytest.raises(TownsimError, match="at least 2 residents"):
        play(0, agents=1)


def test_a_large_town_has_unique_names_and_short_observations(stage):
    town = stage(1000)
    town.set("assert len({r.name for r in town.residents}) == 1000")
    town.set("assert len({r.about for r in town.residents}) == 1000")
    assert len(town.told("Ada")) < 700


def test_given_personas_come_first_and_keep_their_details(stage):
    personas = [{"name": "李娜", "job": "pilot", "money": 7, "age": 41}, {"name": "Ada"}]
    town = stage(4, settings={"personas": personas})
    assert list(town.hour().scene.people) == ["李娜", "Ada", "Bruno", "Chen"]
    assert town.town.residents[0].coins == 7
    persona = town.sim.prompt("李娜").messages[0].content
    assert "pilot" in persona
    assert "age: 41" in persona
    assert town.error("李娜", "me.work()") is None


def test_personas_given_in_python_are_checked_too():
    with pytest.raises(TownsimError, match="persona 2: the name is missing"):
        play(0, settings={"personas": [{"name": "Ada"}, {"job": "baker"}]})


def test_a_newcomer_joins_in():
    arrive = 'town.residents.append(type(town.residents[0])(name="Zed"))'
    reports = play(4, {2: arrive}, agents=2)
    assert [cell.ok for cell in reports[-1].cells if cell.author == "Zed"] == [True]


def test_only_those_present_and_awake_hear(stage):
    town = stage(4)
    town.hour(Ada='me.go("Hillside")', Bruno='me.go("hillside")', Chen="me.sleep()")
    report = town.hour(Ada='me.say("The owl flies at noon")')
    assert report.scene.speech == [("Ada", "The owl flies at noon")]
    assert report.scene.people["Chen"] == "Hillside"
    assert [name for name in report.scene.people if "owl" in town.told(name)] == ["Bruno"]
    assert "private" in town.error("Dara", "print(town.residents[1].heard)")
    assert "private" in town.error("Dara", "print(town.speech)")


def test_a_throng_does_not_all_hear_one_voice(stage):
    town = stage(60)
    town.set('for r in town.residents: r.place = "Square"')
    town.hour()
    assert town.hour(Ada="me.invite()").metrics["informed"] == 9 / 60


@pytest.mark.parametrize(
    ("code", "informed"),
    [
        ('me.say("Come to my PARTY tonight")', 2),
        ('me.say("今晚来参加派对吧")', 2),
        ('me.invite("Tule illalla puistoon")', 2),
        ('me.say("I am partly to blame")', 1),
    ],
)
def test_news_of_the_party_passes_in_free_text_or_by_invitation(stage, code, informed):
    town = stage()
    town.hour(Ada='me.go("Tavern")', Bruno='me.go("the tavern")')
    assert town.hour(Ada=code).metrics["informed"] == informed / 3
    assert ("Ada's party is at the Park" in town.told("Bruno")) == (informed == 2)


def test_one_who_has_not_heard_of_the_party_cannot_spread_it(stage):
    town = stage()
    town.hour(Bruno='me.go("Tavern")', Chen='me.go("Tavern")')
    assert town.hour(Bruno='me.say("I wish there was a party")').metrics["informed"] == 1 / 3
    assert "not possible" in town.error("Bruno", "me.invite()")


def test_a_notice_reaches_those_who_come_to_the_square(stage):
    town = stage()
    assert town.hour(Ada='me.post("Party tonight!")').metrics["informed"] == 1 / 3
    assert town.hour(Bruno='me.go("Square")').metrics["informed"] == 2 / 3
    assert 'Notice from Ada: "Party tonight!"' in town.told("Bruno")
    assert "Notice" not in town.told("Chen")


def test_bad_weather_puts_the_party_off_by_a_day():
    text = story(play(38, {12: WARN}, agents=4))
    assert text.index("put off until day 2, 19:00") < text.index("party begins")


def test_work_pays_and_a_meal_costs(stage):
    town = stage()
    ada, market = town.town.residents[0], town.town.market
    start = ada.coins
    town.hour(Ada="me.work()")
    assert (ada.place, ada.coins > start) == ("Bakery", True)
    coins, hunger, price = ada.coins, ada.hunger, market.prices["fish"]
    town.hour(Ada='me.eat("Fish")')
    assert (ada.place, ada.coins, ada.hunger < hunger) == ("Market", coins - price, True)


def test_prices_follow_the_stock(stage):
    town = stage(20)
    town.set("town.market.stock.update(bread=7, fish=120)")
    town.hour()
    prices = town.town.market.prices
    assert (prices["bread"] >= 8, prices["fish"], prices["apples"]) == (True, 3, 3)


@pytest.mark.parametrize("code", ["me.work()", 'me.say("hi")', 'me.post("hi")', "me.sleep()"])
def test_an_hour_holds_only_so_much(stage, code):
    assert "hour is too short" in stage().error("Ada", f"for _ in range(20): {code}")


def test_the_longest_walk_leaves_time_for_a_task_and_a_word(stage):
    town = stage(2, settings={"personas": [{"name": "Ada", "workplace": "Park"}]})
    town.set('town.flood_hours = 5; town.residents[0].place = "Farm"')
    assert town.error("Ada", 'me.work(); me.say("Sorry I am late")') is None


@pytest.mark.parametrize(
    ("setup", "code", "advice"),
    [
        ("", 'me.go("Moon")', "Go to one of: Hillside, School"),
        ("", 'me.eat("cake")', "Eat 'bread' or 'fish' or 'apples'"),
        ('town.market.stock["fish"] = 0', 'me.eat("fish")', "out of fish. Eat 'bread' or 'apples'"),
        ("town.market.prices = dict.fromkeys(town.market.stock, 99)", 'me.eat("fish")', "work()"),
        ('town.weather = "storm"', 'me.eat("fish")', "shelter()"),
    ],
)
def test_a_refusal_says_what_to_do_instead(stage, setup, code, advice):
    town = stage()
    town.set(setup)
    assert advice in town.error("Ada", code)


@pytest.mark.parametrize("weather", ["storm_warning", "storm"])
@pytest.mark.parametrize("together", [True, False])
def test_the_levee_holds_only_for_those_who_work_together(stage, weather, together):
    town = stage(2)
    town.set(f"town.weather = {weather!r}; town.levee.layers_needed = 4")
    stack = "me.stack_sandbags()"
    reports = [
        town.hour(**dict.fromkeys(["Ada", "Bruno"] if together else [name], stack))
        for name in ["Ada", "Bruno"] * 2
    ]
    reports += [town.hour() for _ in range(7)]
    assert ("levee holds" if together else "levee breaks") in story(reports)
    assert reports[-1].metrics["flooded"] == (not together)
    assert town.town.weather == "clear"


def test_a_flood_costs_food_money_and_homes_until_it_drains(stage):
    town = stage(10)
    bruno, before = town.town.residents[1], town.hour().metrics
    coins = bruno.coins
    town.set('town.weather = "storm"')
    after = [town.hour(Bruno="me.sleep()") for _ in range(5)][-1]
    assert after.metrics["meal_price"] > 1.5 * before["meal_price"]
    assert (bruno.home, bruno.place, bruno.coins < coins) == ("Riverside", "Hall", True)
    assert "drained" in story([town.hour() for _ in range(23)])


def test_a_storm_wears_out_those_who_stay_outside(stage):
    town = stage(2)
    town.set('town.weather = "storm"\nfor r in town.residents: r.energy = 50')
    assert town.hour(Ada='me.go("Park")', Bruno="me.shelter()").metrics["sheltered"] == 0.5
    assert town.town.residents[0].energy < 40 < town.town.residents[1].energy
    assert "Find shelter" in town.told("Ada")


def test_a_warning_can_be_called_off():
    reports = play(8, {2: WARN, 3: 'town.weather = "clear"'}, agents=3)
    assert "called off" in story(reports)
    assert all("clear" in report.scene.headline for report in reports[2:])


def test_an_unknown_weather_is_refused_with_the_valid_ones(stage):
    town = stage()
    with pytest.raises(TownsimError, match='"clear", "storm_warning" or "storm"'):
        town.town.weather = "hail"
    assert town.town.weather == "clear"


def test_money_from_nowhere_stops_the_run():
    with pytest.raises(TownsimError, match="money_is_conserved"):
        play(1, {1: "town.residents[0].coins += 1"}, agents=2)


def test_random_choices_among_the_offers_are_valid():
    rng = random.Random(0)

    def fill(schema):
        if "anyOf" in schema:
            return fill(rng.choice(schema["anyOf"]))
        if "properties" in schema:
            return {name: fill(part) for name, part in schema["properties"].items()}
        return rng.choice(schema.get("enum", ["Hello"]))

    model = ScriptedModel(lambda request: json.dumps(fill(request.schema)))
    reports = play(48, {20: WARN}, agents=8, model=model, interface="choice", max_steps=1)
    assert len(model.requests) > 200  # some ticks are rested through
    assert sum(cell.ok for report in reports for cell in report.cells) > 0.97 * len(model.requests)
