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
        self.script, self.answer = {}, "pass"

        def reply(ask):
            spoken_to = "says to you" in ask.messages[-1].content
            code = self.answer if spoken_to else self.script.get(ask.agent) or "pass"
            return f"```python\n{code}\n```"

        model = ScriptedModel(reply)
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
    assert stormy[-1].scene.headline.split(" · ")[1] == "storm"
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


def test_two_rule_based_days_tell_how_news_and_ties_spread(two_days):
    text, first, last = story(two_days), two_days[0].metrics, two_days[-1].metrics
    for words in ("spreads: Ada tells", ", who told", "New friends", "looks back"):
        assert words in text
    assert last["guests"] <= last["came"] < 25 * last["informed"]
    assert last["hops"] > 1
    assert last["density"] > 1.5 * first["density"]
    assert last["friendships"] > first["friendships"]
    assert max(report.rounds for report in two_days) > 3


def test_the_town_gives_the_worlds_author_no_warning(caplog, recwarn):
    play(18, {3: WARN}, agents=6)
    assert (caplog.messages, recwarn.list) == ([], [])


def test_households_share_a_home_and_every_tie_is_known_at_both_ends(stage):
    town = stage(40)
    town.set("""
named = {r.name: r for r in town.residents}
other = {"parent": "child", "child": "parent"}
assert {"partner", "parent", "sibling"} <= {x for r in town.residents for x in r.household.values()}
assert min(x for r in town.residents for x in r.ties.values()) < 0
for r in town.residents:
    assert r.name not in r.ties and all(r.name in named[name].ties for name in r.ties)
    for name, role in r.household.items():
        assert (named[name].home, named[name].household[r.name]) == (r.home, other.get(role, role))
""")
    assert "with your partner Chen" in town.sim.prompt("Ada").messages[0].content


def test_given_personas_live_together_only_if_they_say_so(stage):
    personas = [{"name": "Li"}, {"name": "Bo", "Lives_with": "li, a cat", "home": "Riverside"}]
    town = stage(3, settings={"personas": [*personas, {"name": "Cy"}]})
    told = [town.sim.prompt(name).messages[0].content for name in ("Li", "Cy")]
    assert "Home: Riverside, with your housemate Bo." in told[0]
    assert "Home: Hillside. " in told[1]
    personas[0]["home"] = "Hillside"
    with pytest.raises(TownsimError, match="Li and Bo live together"):
        play(0, settings={"personas": personas})


def strangers(stage, **options):
    """Ada, Bo and Cy, who begin at Hillside and do not know each other."""
    personas = [{"name": name, "home": "Hillside"} for name in ("Ada", "Bo", "Cy")]
    return stage(3, settings={"personas": personas}, **options)


@pytest.mark.parametrize("schedule", ["lockstep", "sequential"])
@pytest.mark.parametrize(("goodbye", "lines"), [(False, 6), (True, 2)])
def test_two_who_meet_converse_within_the_hour(stage, schedule, goodbye, lines):
    town = strangers(stage, schedule=schedule)
    town.answer = f'me.reply("Owls, said " + me.name, goodbye={goodbye})'
    report = town.hour(Ada='me.talk("bo", "Come to my party")', Bo="me.work()" * (not goodbye))
    assert [name for name, _ in report.scene.speech] == ["Ada", "Bo"] * (lines // 2)
    assert dict(town.town.residents[0].ties) == {"Bo": 1}
    assert (report.metrics["informed"], report.metrics["density"]) == (2 / 3, 1 / 3)
    assert 'You met Bo, who said: "Owls, said Bo' in town.told("Ada")
    assert "Owls" not in town.told("Cy")


def test_one_who_does_not_answer_is_asked_once_and_is_liked_less(stage):
    town = strangers(stage)
    report = town.hour(Ada='me.talk("Bo", "Hello")')
    assert (report.rounds, report.metrics["conversations"]) == (2, 0)
    assert dict(town.town.residents[0].ties) == {"Bo": -1}
    assert "Bo did not answer you." in town.told("Ada")


def test_a_conversation_wakes_one_who_rests(stage):
    town = strangers(stage)
    town.answer = 'me.reply("Yes?", goodbye=True)'
    town.hour(Bo="rest(9)")
    assert town.hour(Ada='me.talk("Bo", "Psst")').scene.speech == [("Ada", "Psst"), ("Bo", "Yes?")]


@pytest.mark.parametrize("name", ["Bo", "Ada", "Zed"])
def test_one_can_talk_only_with_another_who_is_near(stage, name):
    town = strangers(stage)
    town.hour(Bo="me.work()")
    assert f"not met {name!r} in this hour" in town.error("Ada", f"me.talk({name!r}, 'Hello')")


def test_the_party_shows_who_told_whom_and_who_came(stage):
    town = strangers(stage)
    town.set("town.residents[0].ties['Bo'] = 4; town.residents[1].ties['Ada'] = 4")
    town.hour(Ada='me.talk("Bo", "Come to my party")')
    town.hour(Bo='me.talk("Cy", "Ada has a party")')
    town.set("assert [r.told and r.told.by for r in town.residents] == [None, 'Ada', 'Bo']")
    reports = [town.hour(Ada='me.go("Park")', Cy='me.go("Park")') for _ in range(14)]
    assert "Ada told Bo, who told Cy." in story(reports)
    assert "1 guest: Cy. Bo knew, but stayed away." in story(reports)
    assert (reports[-1].metrics["came"], reports[-1].metrics["hops"]) == (1, 2)
    assert dict(town.town.residents[0].ties) == {"Bo": 1, "Cy": 1}


def test_after_a_flood_the_crew_blames_the_friends_who_stayed_away(stage):
    town = stage(3)
    town.set('town.weather = "storm"')
    before = town.town.residents[0].ties["Chen"]
    for _ in range(4):
        town.hour(Ada="me.stack_sandbags()")
    assert town.town.residents[0].ties["Chen"] == before - 2
    assert "did not help at the levee" in town.told("Ada")


def test_a_day_has_a_plan_and_a_reflection_and_is_remembered_without_being_asked(stage):
    town = strangers(stage)
    town.hour(Ada='me.plan("Bake a plum cake")', Bo='me.say("The heron is back, Ada")')
    assert "Your plan: Bake a plum cake" in town.told("Ada")
    assert town.error("Cy", "town.residents[0].agenda") is not None
    assert "not possible" in town.error("Ada", 'me.reflect("Too early")')
    for _ in range(12):
        town.hour()
    assert "me.reflect(" in town.told("Ada")
    town.hour(Ada='me.reflect("Bo notices things", likes="Bo", dislikes="Cy")')
    assert dict(town.town.residents[0].ties) == {"Bo": 2, "Cy": -2}
    for _ in range(8):
        town.hour()
    [_, morning] = town.sim.prompt("Ada").messages
    assert "Bo notices things" in morning.content and "no plan" in morning.content
    [cell] = [c for c in town.hour(Ada='print(recall("heron", 1))').cells if c.author == "Ada"]
    assert "The heron is back" in cell.output
