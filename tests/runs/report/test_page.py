"""The page in a real browser. All its agents are rule-based or scripted."""

import math
import random
import re
from xml.etree import ElementTree

import pytest
from haggling import Refereed, models
from playwright.sync_api import expect

from townsim import (
    Agent,
    Character,
    Experiment,
    ExperimentResults,
    Pipeline,
    Run,
    Runtime,
    ScriptedModel,
    Simulation,
    Stage,
    World,
    action,
)
from townsim.runs.report import write_report
from townsim.worlds.town import Town

STORM = 'town.weather = "storm_warning"'
MARKUP = '</script><img src=x onerror="document.title=1"><b>bold</b><!-- $& %{x}'
NAME, PLACE = '<a href="#x">Eve</a>', "<i>attic</i>"


class Guest(Character):
    room: str = "hall"
    said: str = ""

    @action
    def say(self, words: str) -> None:
        self.said, self.room = words, PLACE

    def observe(self) -> str:
        return " ".join(guest.said for guest in self.world.guests) or "Silence."


class House(World):
    """It has no scene(), and markup wherever a world can put text."""

    guests: list[Guest] = []

    def setup(self, agents: int = 2) -> None:
        self.guests = [Guest(name=NAME), Guest(name="__proto__")]

    def metrics(self):
        return {MARKUP: self.tick, "nothing": math.nan}


class Ant(Character):
    x: int = 0
    y: int = 0

    @action
    def east(self) -> None:
        self.x += 1

    def routine(self) -> str:
        return "me.east()"


class Field(World):
    ants: list[Ant] = []
    speed: int = 1

    def setup(self, agents: int = 3) -> None:
        self.ants = [Ant(name=f"ant{i}", y=i) for i in range(agents)]

    def metrics(self):
        if self.speed < 0:
            raise ValueError(MARKUP)
        return {"distance": self.speed * self.tick + random.random()}


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    out = tmp_path_factory.mktemp("town") / "town.db"
    with Simulation(Town, agents=8, backend="inline", out=out) as sim:
        sim.at(5, STORM)
        sim.run(9)
    return Run.open(out)


@pytest.fixture(scope="module")
def town_page(town, visit):
    return visit(town.report())


@pytest.fixture
def page(town_page):
    yield town_page
    assert town_page.complaints == []


def go(page, tick, agent):
    page.get_by_label("Agent", exact=True).select_option(agent)
    page.locator("#slider").fill(str(tick))
    expect(page.locator("#turn")).to_have_attribute("data-tick", str(tick))
    expect(page.locator("#turn")).to_have_attribute("data-agent", agent)


def seat(page, agent):
    page.wait_for_selector("#map svg:not([data-moving])")
    dot = page.locator(f'#map [data-agent="{agent}"]')
    return float(dot.get_attribute("cx")), float(dot.get_attribute("cy"))


def test_the_slider_moves_the_map_and_the_metrics(page, town):
    for tick in (1, 8):
        go(page, tick, "Ada")
        places = page.locator("#map .sign").evaluate_all(
            "all => all.map(sign => [sign.textContent, sign.dataset.at.split(',').map(Number)])"
        )
        for each in town.state(tick):
            if each["class"] == "Resident":
                at = seat(page, each["entity"])
                nearest = min(places, key=lambda place: math.dist(at, place[1]))
                assert nearest[0] == each["place"]
        shown = page.locator("#metrics figure", has_text="sheltered").locator("output")
        assert float(shown.inner_text()) == town.metrics()[tick]["sheltered"]


def test_play_runs_to_the_end_and_stops(page):
    go(page, 6, "Ada")
    page.get_by_label("Speed").select_option("20")
    page.locator("#play").click()
    expect(page.locator("#now")).to_have_text("Tick 9 / 9")
    expect(page.locator("#play")).to_have_attribute("aria-pressed", "false")


def test_a_click_on_an_agent_shows_what_it_saw_wrote_and_changed(page, town):
    go(page, 3, "Ada")
    page.locator('#map [data-agent="Chen"]').click()
    expect(page.locator("#turn")).to_have_attribute("data-agent", "Chen")
    [saw], [cell], changes = (
        [each for each in records(3) if each["author"] == "Chen"]
        for records in (town.observations, town.cells, town.changes)
    )
    assert page.locator("[data-part=saw] pre").text_content() == saw["text"]
    assert page.locator("[data-part=wrote] pre").text_content() == cell["code"]
    assert changes and page.locator("[data-part=changed] .change b").all_text_contents() == [
        f"{change['entity']}.{change['field']}" for change in changes
    ]


def test_a_click_on_a_change_traces_it_as_townsim_why_does(page, town):
    change = next(c for c in town.changes(5) if c["field"] == "doing" and c["author"] != "world")
    path = f"{change['entity']}.doing"
    go(page, 5, change["author"])
    page.locator("[data-part=changed] .change", has_text=path).click()
    why, causes = page.locator("#turn .why").first, town.why(path, 5).causes
    expect(why.locator("> details > summary b")).to_have_text([each.author for each in causes])
    storm = why.locator("> details", has=page.locator("> summary", has_text="orchestrator"))
    storm.evaluate("details => details.open = true")
    expect(storm.locator("pre")).to_have_text(STORM)


def test_an_intervention_is_marked_and_followed(page):
    rules = page.locator("#metrics .js-plotly-plot").evaluate_all(
        "all => all.map(chart => chart.layout.shapes.map(shape => shape.x0))"
    )
    assert rules == [[5]] * 12
    go(page, 0, "Ada")
    page.locator(".marks button").click()
    expect(page.locator("#now")).to_contain_text("Tick 5")
    expect(page.locator("#story")).to_contain_text("reached 8 of 8 agents in the same tick")


def test_the_graph_agrees_with_python_for_a_range_and_a_field(page, town):
    def agrees(graph):
        shown = page.locator("#leaders .link").all_text_contents()
        scores = {each["agent"]: each["score"] for each in graph.leaders()}
        assert shown and [scores[name] for name in shown] == pytest.approx(
            [score for score in scores.values() if score][:6]
        )
        talk = page.locator("#channels b").last.inner_text()
        assert float(talk[:-1]) == pytest.approx(100 * graph.channels()["talk"], abs=0.5)

    agrees(town.influence())
    page.get_by_label("From tick").fill("5")
    page.get_by_label("World and orchestrator").check()
    agrees(town.influence(5, outside=True))
    page.get_by_label("Fields").select_option(label="Resident.place")
    agrees(town.influence(5, fields="place"))


def test_the_map_and_a_chart_save_as_svg(page):
    chart = page.locator("#metrics figure").first
    for button in page.get_by_text("Save SVG"), chart.locator(".modebar-btn"):
        with page.expect_download() as saved:
            button.dispatch_event("click")
        assert ElementTree.parse(saved.value.path()).getroot().tag.endswith("svg")
    page.complaints[:] = [each for each in page.complaints if not each.startswith("blob:")]


@pytest.fixture(scope="module")
def house(tmp_path_factory, visit):
    def reply(request):
        tick = next(ticks[request.agent])
        failing = f"def check():\n    raise ValueError({MARKUP!r})\ncheck()"
        code = failing if tick == 3 else f"me.say({MARKUP!r} + '{tick}')"
        return f"{MARKUP}\n```python\n{code}\n```"

    ticks = {name: iter(range(1, 9)) for name in (NAME, "__proto__")}
    out = tmp_path_factory.mktemp("house") / "house.db"
    options = {"backend": "inline", "interface": "code", "max_steps": 1}
    with Simulation(House, model=ScriptedModel(reply), out=out, **options) as sim:
        sim.run(3)
    run = Run.open(out)
    return run, visit(run.report(), "#tick=2")


def test_markup_stays_text_everywhere(house):
    _, page = house
    go(page, 2, NAME)
    page.locator("[data-part=changed] .change").first.click()
    for part in ("[data-part=saw]", "[data-part=wrote]", "[data-part=calls]", "#turn .why .why"):
        expect(page.locator(part).first).to_contain_text(MARKUP)
    for part, text in [("#metrics", MARKUP), ("#failures", MARKUP), ("#map svg", PLACE)]:
        expect(page.locator(part)).to_contain_text(text)
    expect(page.locator("#influence .textpoint")).to_have_text([NAME, "__proto__"])
    assert page.locator("#page img, #page a[href], #influence svg a").count() == 0
    assert (page.title(), page.complaints) == ("House · townsim", [])


def test_failures_and_tokens_are_counted(house):
    run, page = house
    tokens = sum(call["prompt_tokens"] + call["completion_tokens"] for call in run.calls())
    figures = dict(zip(*(page.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert (figures["failed"], figures["scripted replies"], figures["tokens"]) == (
        "2",
        "6",
        f"{tokens:,}",
    )
    assert "model calls" not in figures
    expect(page.locator("header")).to_contain_text("scripted, with no language model")
    expect(page.locator("#failures td").nth(1)).to_contain_text("ValueError: ")
    page.locator("#failures td .link").click()
    expect(page.locator("#turn .error")).to_contain_text("ValueError")


def test_coordinates_make_a_map_and_a_range_limits_the_turns(visit):
    with Simulation(Field, backend="inline") as sim:
        sim.at(3, "world.ants.pop(0)")
        sim.run(4)
    page = visit(Run.open(sim.path).report(start=2, end=3), "#tick=2&agent=ant1")
    expect(page.locator("[data-part=changed]")).to_contain_text("ant1.x 1 → 2")
    expect(page.locator("header")).to_contain_text("rule-based, with no language model")
    expect(page.locator("#map .person[data-agent]:visible")).to_have_count(3)
    (x, y), below = seat(page, "ant1"), seat(page, "ant2")
    go(page, 4, "ant1")
    assert seat(page, "ant1")[0] > x == below[0] and seat(page, "ant1")[1] == y < below[1]
    expect(page.locator('#map [data-agent="ant0"]')).to_be_hidden()
    expect(page.locator("#turn")).to_contain_text("holds the turns of ticks 2 to 3")


def test_rounds_retirement_and_the_game_master_are_shown(visit):
    with Simulation(Refereed, model=models(), backend="inline") as sim:
        sim.run(2)
    page = visit(Run.open(sim.path).report(), "#tick=2&agent=h3")
    expect(page.locator("[data-part=wrote] .note")).to_have_text(["Round 1:", "Round 3:"])
    expect(page.locator("#side")).to_contain_text("left in tick 2")
    expect(page.locator('#map [data-agent="h3"]')).to_be_hidden()
    expect(page.locator("#side option")).to_have_text(
        ["h0", "h1", "h2", "h3", "world", "orchestrator"]
    )
    go(page, 2, "world")
    expect(page.locator("[data-part=calls]")).to_contain_text("Price of salt in 2?")


def test_a_fork_shows_where_it_parts_from_its_parent(town, visit):
    with Simulation.fork(town.path, 2, do=STORM, backend="inline", out="fork.db") as fork:
        fork.run(4)
    page = visit(write_report("fork.db"))
    expect(page.locator("#fork h2")).to_have_text("The fork and its parent part in tick 3")
    row = page.locator("#fork tr", has_text="town.weather").first
    expect(row.locator("td")).to_have_text(["town.weather", "'clear'", "'storm_warning'"])
    lines = page.locator("#metrics .js-plotly-plot").nth(1).evaluate("c => c.data.map(t => t.y)")
    runs = town, Run.open("fork.db")
    assert lines == [[each["sheltered"] for each in run.metrics()] for run in runs]


def test_an_experiment_shows_its_intervals_and_failed_trials(visit):
    speeds = {"slow": 1, NAME: 3, "broken": -1}
    conditions = {name: {"settings": {"speed": speed}} for name, speed in speeds.items()}
    results = Experiment(Field, seeds=3, ticks=2, conditions=conditions).run(
        "trials", backend="inline"
    )
    page = visit(ExperimentResults.open("trials").report())
    drawn = page.locator("#conditions .js-plotly-plot").evaluate(
        "c => c.data.filter(t => t.error_x).map(({x: [x], error_x: e}) =>"
        " [x - e.arrayminus[0], x, x + e.array[0]])"
    )
    assert drawn == [pytest.approx([e.low, e.mean, e.high]) for e in results.summary() if e.n]
    expect(page.locator("#conditions .ytick text")).to_have_text(list(speeds))
    expect(page.locator("#differences tr", has_text=NAME)).to_contain_text("+4")
    expect(page.locator("#trials")).to_contain_text(MARKUP)
    expect(page.locator("header")).to_contain_text("3 trials not finished")
    expect(page.locator("#conditions")).to_contain_text("With fewer than 10 seeds")


def test_an_experiment_counts_its_shared_prefix_and_shows_unusable_replies(visit):
    model = ScriptedModel(lambda request: "No.")
    plan = {"seeds": 1, "agents": 1, "ticks": 2, "branch": 1, "max_steps": 1, "model": model}
    Experiment("commons", **plan).run("branched", backend="inline")
    header = visit(write_report("branched")).locator("header")
    expect(header).to_contain_text(re.compile(r"2 steps gave no cell.*model calls2tokens"))


def test_a_step_down_is_named_at_the_head_of_an_experiment_and_of_its_run(visit):
    model = ScriptedModel(lambda request: '{"action": "wait"}' if request.schema else "Hmm.")
    plan = Experiment("commons", seeds=1, agents=2, ticks=1, model=model)
    [trial] = plan.run("weak", backend="inline").trials
    header = visit(write_report("weak")).locator("header")
    expect(header).to_contain_text("stepped down from code to choice in 1 trial")
    header = visit(write_report(f"weak/{trial.run_file}")).locator("header")
    expect(header).to_contain_text("2 agents stepped down from code to choice")


def test_a_pipeline_shows_its_stages_and_attempts(visit):
    def halve(raw, feedback=None):
        return raw // 2 if feedback else raw

    with Runtime("inline") as rt:
        model = ScriptedModel(["```python\ntext = str(half)\nfinish()\n```"])
        writer = Agent("writer", model=model, runtime=rt)
        stages = [
            Stage(
                halve, inputs=["raw"], outputs={"half": int}, check=lambda half: half < 9 or MARKUP
            ),
            Stage(writer, "Write it out", inputs=["half"], outputs={"text": str}),
        ]
        Pipeline(stages, out="stages.db").run(raw=10)
    page = visit(write_report("stages.db"))
    expect(page.locator(".stage h2")).to_have_text(["halve", "writer"])
    expect(page.locator(".stage").last).to_contain_text("from halve")
    expect(page.locator("#stages td .tag")).to_have_text(["rejected", "passed", "passed"])
    expect(page.locator("#stages table")).to_contain_text(MARKUP)
    expect(page.locator("[data-part=calls]")).to_contain_text("text = str(half)")


def test_a_pipelines_page_previews_outputs_and_has_one_time_line_for_all_passes(visit):
    import pandas as pd

    first = Stage(lambda: pd.DataFrame({"word": [MARKUP[:9]] * 50}), outputs=["table"])
    second = Stage(lambda n: 6 // n, inputs=["n"], each="n", outputs=["part"], required=False)
    Pipeline([first], out="stages.db").run()
    Pipeline([second], out="stages.db").run(n=[2, 0])
    page = visit(write_report("stages.db"))
    expect(page.locator(".stage pre")).to_contain_text("50 rows, 1 column")
    expect(page.locator(".stage pre")).to_contain_text(MARKUP[:9])
    expect(page.locator(".stage .item")).to_have_text(["[0]3", "[1]failed"])
    expect(page.locator("#stages .ytick text")).to_have_count(3)
    page.locator("#stages select").select_option(label="Pass 1 of 2")
    expect(page.locator(".stage h2")).to_have_text(["table"])


def test_a_plain_runtime_shows_its_sessions(visit):
    with Runtime("inline", path="notes.db") as rt:
        house = rt.inject("house", House(guests=[Guest(name="ada")]))
        rt.session("ada", me=house.guests[0]).execute("me.say('hello')")
        rt.session("bo").execute("print(house.guests[0].said.upper())")
    page = visit(write_report("notes.db"), "#agent=bo")
    expect(page.locator("[data-part=wrote]")).to_contain_text("HELLO")
    expect(page.locator("#leaders .link")).to_have_text(["ada"])
    assert page.locator("#slider").count() == 0
