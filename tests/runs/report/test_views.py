"""A fork's summary, the influence card, the list of actions and saved charts, in a browser."""

from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from townsim import Character, Experiment, Run, Simulation, World, action
from townsim.runs.report import write_report

RAIN = "farm.weather = 'rain'"


class Hand(Character):
    coins: int = 9
    steps: int = 0

    @action
    def give(self, to: "Hand") -> None:
        self.coins, to.coins = self.coins - 1, to.coins + 1

    @action
    def walk(self) -> None:
        self.steps += 1

    def observe(self) -> str:
        return f"{self.world.weather}: {[hand.steps for hand in self.world.hands]}"

    def routine(self) -> str:
        gives = self.name == "h0" and self.world.tick == 2
        return "me.give(farm.hands[1])" if gives else "me.walk()"


class Farm(World):
    """Rain turns to hail in tick 3, and clears in tick 5."""

    weather: str = "fair"
    hands: list[Hand] = []

    def setup(self, agents: int = 6) -> None:
        self.hands = [Hand(name=f"h{i}") for i in range(agents)]

    def step(self) -> None:
        if self.weather != "fair" and self.tick in (3, 5):
            self.weather = "hail" if self.tick == 3 else "fair"

    def metrics(self):
        """wet: The share of the field <under> water."""
        wet = {"fair": 0, "rain": 0.1, "hail": 0.24}[self.weather]
        return {"wet": wet, "age": self.tick, "age!": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A fair run of 6 ticks, a rainy fork of 8, and a fork with no tick of its own."""
    folder = tmp_path_factory.mktemp("farm")
    with Simulation(Farm, backend="inline", out=folder / "fair.db") as sim:
        sim.run(6)
    for name, ticks in ("rainy.db", 7), ("unrun.db", 0):
        with Simulation.fork(sim.path, 1, do=RAIN, backend="inline", out=folder / name) as fork:
            fork.run(ticks)
    return folder


@pytest.fixture(scope="module")
def rainy(folder, visit):
    return visit(write_report(folder / "rainy.db"))


@pytest.fixture
def page(rainy):
    rainy.evaluate("location.hash = 'tick=2'")
    yield rainy
    assert [each for each in rainy.complaints if not each.startswith("blob:")] == []


def saved(page, selector, n=0):
    """The name of a chart's file, and the lines of text in it."""
    with page.expect_download() as download:
        page.locator(f"{selector} .modebar-btn").nth(n).dispatch_event("click")
    root = ElementTree.parse(download.value.path()).getroot()
    texts = root.iter("{http://www.w3.org/2000/svg}text")
    return download.value.suggested_filename, ["".join(text.itertext()) for text in texts]


def test_a_longer_fork_shows_its_outcome_and_each_metrics_widest_gap(page):
    expect(page.locator("#fork")).to_contain_text(f"After tick 1, only the fork ran {RAIN}")
    expect(page.locator("#fork .outcomes th").last).to_have_text("Fork at its end, tick 8")
    expect(page.locator("#fork .outcomes td")).to_have_text(
        [*("wet", "2", "+0.24 in tick 3", "0", "0", "0"), *("age", "–", "–", "6", "6", "8")]
    )
    page.locator("#fork .outcomes").get_by_role("button", name="3").click()
    expect(page.locator("#now")).to_contain_text("Tick 3")


def test_a_fork_with_no_tick_of_its_own_shows_its_edit(folder, visit):
    card = visit(write_report(folder / "unrun.db")).locator("#fork")
    expect(card).to_contain_text("no tick of its own")
    expect(card).to_contain_text(RAIN)


def test_a_light_run_says_why_it_has_no_reads(visit):
    with Simulation(Farm, agents=2, backend="inline", record="light") as sim:
        sim.run(1)
    page = visit(Run(sim.path).report())
    page.locator("#actions .change").first.click()
    for place in ("#influence", "#actions .why"):
        expect(page.locator(place)).to_contain_text("keeps no reads")


class QuietFarm(Farm):
    def turn(self):
        return self.hands[-1:]


def test_a_crowd_s_page_says_what_it_leaves_out(visit, monkeypatch):
    monkeypatch.setattr("townsim.runs.report.ticks.MOST_SHOWN", 3)
    monkeypatch.setattr("townsim.runs.report.ticks.MOST_SET_UP", 5)
    with Simulation(QuietFarm, agents=10, backend="inline") as sim:
        sim.run(1)
    page = visit(Run(sim.path).report(), "#tick=0&agent=world")
    expect(page.locator("#unshown")).to_contain_text("The map shows 3 of 10 agents.")
    expect(page.locator("header .figures")).to_contain_text("agents10")
    rest = len(Run(sim.path).changes(0)) - 5
    expect(page.locator("#turn")).to_contain_text(f"Left out: {rest} more changes of the setup.")


def test_a_saved_chart_stands_alone_under_a_name_of_its_own(page):
    expect(page.locator("#metrics .about").first).to_have_text(
        "The share of the field <under> water."
    )
    name, lines = saved(page, "#metrics")
    assert name == "rainy-wet.svg"
    assert {
        "wet, ticks 0 to 8",
        "The share of the field <under> water.",
        *("tick", "wet", "parent", "fork", f"tick 2: {RAIN}"),
        "Farm · rainy.db · seed 0 · rule-based, with no language model",
    } <= set(lines)
    names = [saved(page, "#metrics", n)[0] for n in (1, 2, 1)]
    assert names == ["rainy-age.svg", "rainy-age-2.svg", "rainy-age.svg"]


def test_a_field_that_no_agent_wrote_brings_in_its_writers(page):
    card, outside = page.locator("#influence"), page.get_by_label("World and orchestrator")
    expect(outside).not_to_be_checked()
    page.get_by_label("Fields").select_option("Farm.weather")
    expect(page.locator("#leaders .link")).to_have_text(["world", "orchestrator"])
    expect(card.locator(".textpoint").last).to_have_text("orchestrator")
    name, lines = saved(page, "#influence")
    assert name == "rainy-influence-Farm-weather-ticks-0-to-8-with-outside.svg"
    assert {"Who read whose writes to Farm.weather, ticks 0 to 8", "not an agent"} <= set(lines)
    outside.uncheck()
    expect(card).to_contain_text("6 agents acted on such writes by the world or the orchestrator")
    card.get_by_text("Show them").click()
    expect(outside).to_be_checked()


def test_the_filters_are_in_the_address_and_a_reversed_range_is_named(page):
    page.evaluate("location.hash = 'from=5&to=3&field=Hand.steps'")
    expect(page.get_by_label("Fields")).to_have_value("Hand.steps")
    expect(page.locator("#influence")).to_contain_text("starts at tick 5, after its end at tick 3")
    page.get_by_text("Swap them").click()
    expect(page.locator("#leaders .link")).to_have_count(6)
    assert page.url.endswith("#from=3&to=5&field=Hand.steps")
    page.go_back()
    expect(page.get_by_label("From tick")).to_have_value("5")


def test_a_ticks_actions_are_listed_by_whom_and_to_whom(page):
    expect(page.locator("#actions .list")).to_have_attribute("data-tick", "2")
    rows = page.locator("#actions .list .act")
    expect(rows).to_have_count(6)
    expect(rows.first.locator("> p")).to_have_text("h0 → h1")
    expect(rows.first.locator(".change")).to_have_text(["h1.coins 9 → 10", "h0.coins 9 → 8"])


def test_why_puts_a_turn_of_the_weather_before_the_neighbours_steps(page, folder):
    write = Run(folder / "rainy.db").why("h2.steps", 5)
    own, hail, *neighbours = write.causes
    assert own.author == "h2"
    assert [change.new for change in hail.changes] == ["hail"]
    assert [each.tick for each in neighbours] == [hail.tick + 1] * 2
    page.evaluate("location.hash = 'tick=5&agent=h2'")
    expect(page.locator("#turn")).to_have_attribute("data-tick", "5")
    page.locator("[data-part=changed] .change").click()
    why = page.locator("#turn .why").first
    expect(why.locator("> details > summary b")).to_have_text([x.author for x in write.causes])
    why.locator("> details > summary", has_text="farm.weather").click()
    why.get_by_role("button", name="world, tick 3").press("Enter")
    expect(page.locator("#turn")).to_have_attribute("data-agent", "world")
    expect(page.locator("#side:focus-within")).to_be_visible()


def test_an_experiments_charts_are_described_and_saved_apart(visit):
    conditions = {"fair": {}, "rainy": {"settings": {"weather": "rain"}}}
    plan = Experiment(Farm, seeds=2, ticks=1, agents=1, conditions=conditions, metrics=["wet"])
    page = visit(plan.run("plan", backend="inline").report())
    files = dict(saved(page, card) for card in ("#conditions", "#differences", "#courses"))
    assert list(files) == [f"plan-wet-{x}.svg" for x in ("by-condition", "difference", "by-tick")]
    assert all("The share of the field <under> water." in lines for lines in files.values())
    assert {"fair", "rainy", "tick", "wet"} <= set(files["plan-wet-by-tick.svg"])
