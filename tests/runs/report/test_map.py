"""The map in a real browser. Its agents are rule-based."""

import gzip
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from townsim import Character, Run, Scene, Simulation, World, WorldError

PLACES = {"Ashgrove": (0, 0), "Old Mill": (2, 0), "<i>Quay</i>": (2, 1), "Brook": (0, 1)}
HOME, MILL, QUAY, BROOK = PLACES
WORDS = "<b>Eggs</b>\x07 are dear, " + "and so is bread, " * 8
SVG = "{http://www.w3.org/2000/svg}"


class Villager(Character):
    site: str = HOME
    mood: str = "calm"
    age: int = 0
    motto: str = ""


class Vale(World):
    """The streets make a U. In tick 1, v0 goes from one end to the other. Then comes a storm."""

    folk: list[Villager] = []

    def setup(self, agents: int = 12) -> None:
        self.folk = [Villager(name=f"v{i}", age=20 + i) for i in range(agents)]

    def step(self) -> None:
        self.folk[0].site, self.folk[0].mood = BROOK, "cross"
        for each in self.folk:  # it changes most, yet is no good to colour by
            each.motto = f"{each.name} in {self.tick}"

    def scene(self) -> Scene:
        late = self.tick == 2
        return Scene(
            headline=f"Day {self.tick}",
            places=PLACES,
            streets=[(HOME, MILL), (MILL, QUAY), (QUAY, BROOK)],
            people={each.name: each.site for each in self.folk},
            speech=[(f"v{i}", WORDS) for i in range(4) if late],
            kinds={QUAY: "docks"},
            river=[(0, 1.6), (2, 1.6)],
            flooded=[QUAY] if late else None,
            hour=23 if late else 12,
            weather="storm" if late else "clear",
        )


# Keeps the layer of people that was last shown, and draws a frame only when a test moves the clock.
SPY = """() => {
  const { show, step } = People.Layer.prototype;
  People.Layer.prototype.step = function () {
    step.call(this);
    cancelAnimationFrame(this.frame);
  };
  People.Layer.prototype.show = function (...given) {
    window.layer = this;
    return show.apply(this, given);
  };
  window.clock = performance.now();
  performance.now = () => window.clock;
  window.wait = (ms) => { window.clock += ms; window.layer?.step(); };
}"""


@pytest.fixture(scope="module")
def vale(tmp_path_factory, visit):
    out = tmp_path_factory.mktemp("vale") / "vale.db"
    with Simulation(Vale, backend="inline", out=out) as sim:
        sim.run(2)
    page = visit(Run.open(out).report())
    page.evaluate(SPY)
    return page


@pytest.fixture
def page(vale):
    yield vale
    vale.emulate_media(reduced_motion="no-preference", color_scheme="light")
    resize(vale, 1440)
    assert [each for each in vale.complaints if not each.startswith("blob:")] == []


def resize(page, width):
    page.set_viewport_size({"width": width, "height": 1000})
    page.wait_for_function(
        "() => { const map = document.querySelector('#map svg');"
        "return map.viewBox.baseVal.width === map.parentNode.clientWidth }"
    )


def go(page, *ticks):
    for tick in ticks:
        page.evaluate("wait(5000)")
        page.locator("#slider").fill(str(tick))


def place(page, name):
    at = page.locator("#map .sign", has_text=name).get_attribute("data-at")
    return [float(each) for each in at.split(",")]


def test_people_walk_along_the_streets(page):
    go(page, 0, 1)
    trail = page.evaluate("Array.from({ length: 100 }, () => (wait(15), layer.at[0]))")
    (left, top), (right, bottom) = place(page, HOME), place(page, QUAY)
    between = [x for x, y in trail if top + 30 < y < bottom - 40]
    assert between and all(abs(x - right) < 12 for x in between)
    assert trail[-1] == pytest.approx([left, bottom], abs=15)
    assert page.locator("#map svg").get_attribute("data-moving") is None


def test_with_reduced_motion_nothing_moves(page):
    page.emulate_media(reduced_motion="reduce")
    go(page, 0, 1)
    assert page.evaluate("layer.at[0]") == pytest.approx(place(page, BROOK), abs=15)
    go(page, 2)
    before, after = (page.evaluate("(wait(100), layer.canvas.toDataURL())") for _ in range(2))
    assert before == after
    page.emulate_media(reduced_motion="no-preference")
    go(page, 1, 2)
    before, after = (page.evaluate("(wait(100), layer.canvas.toDataURL())") for _ in range(2))
    assert before != after  # it rains


def test_night_and_a_flood_come_and_go(page):
    for tick in 2, 1:
        go(page, tick)
        for part in ".shade", ".lights", ".flood g":
            assert page.locator(f"#map {part}").is_visible() == (tick == 2)


def test_the_chosen_name_hides_nobody_and_the_keyboard_chooses(page):
    go(page, 0)
    page.evaluate("wait(5000)")
    page.locator('#map [data-agent="v11"]').click()
    for i in range(12):
        page.keyboard.press("ArrowDown")
        expect(page.locator("#map [role=status]")).to_contain_text(f"v{i} · {HOME}")
        [note], people = page.evaluate("[layer.moment.notes, layer.at]")
        left, top, width, height = note["area"]
        assert note["name"] == f"v{i}"
        assert not any(
            left - 5 < x < left + width + 5 and top - 10 < y < top + height + 10 for x, y in people
        )


def test_on_a_phone_names_can_be_read_and_cut_speech_can_be_opened(page):
    go(page, 2)
    resize(page, 390)
    heights = [each.bounding_box()["height"] for each in page.locator("#map .sign text").all()]
    assert len(heights) == 4 and min(heights) >= 11
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    chatter, last = page.locator("#map .chatter > div"), page.locator("#map .chatter li").last

    def is_cut():
        outer, inner = chatter.bounding_box(), last.bounding_box()
        return inner["y"] + inner["height"] > outer["y"] + outer["height"] + 1

    assert is_cut()
    page.locator("#map").get_by_text("Show all").click()
    assert not is_cut()


def test_the_saved_map_stands_alone_and_the_address_keeps_the_colouring(page):
    def save():
        with page.expect_download() as saved:
            page.locator("#map").get_by_text("Save SVG").click()
        root = ElementTree.parse(saved.value.path()).getroot()
        return saved.value.suggested_filename, [each.text for each in root.iter(f"{SVG}text")]

    go(page, 2)
    name, texts = save()
    assert name == "vale-map-tick-2-by-mood.svg"
    assert {"Vale, tick 2", "Day 2", "calm (11)", "cross (1)", QUAY} < set(texts)
    assert texts[-1] == "Vale · vale.db · seed 0 · rule-based, with no language model"
    assert any(text.startswith("<b>Eggs</b>") for text in texts)
    assert any(text.endswith("…") for text in texts)
    page.get_by_label("Colour by").select_option("age")
    name, texts = save()
    assert (name, texts[-4:-1]) == ("vale-map-tick-2-by-age.svg", ["Coloured by age:", "20", "31"])
    assert "colour=age" in page.url
    page.go_back()
    expect(page.get_by_label("Colour by")).to_have_value("mood")


def test_a_live_map_takes_in_newcomers_thinkers_and_speech(page):
    page.evaluate(
        """async () => {
          const run = await unpack("main").json(), view = new View(run);
          view.tick = 2;
          const card = document.body.appendChild(mapCard(view));
          card.id = "live";
          await null;
          run.agents.push("newcomer");
          [run.map.where[12], run.traits.mood[12]] = [[3, "Old Mill"], [3, "glad"]];
          [run.story[3], run.lastTick] = [run.story[1], 3];
          view.grown.emit();
          view.show(3, "v0");
          view.activity = { tick: 4, thinking: ["v1", "newcomer"], speech: [["v2", "Welcome"]] };
          view.acted.emit();
        }"""
    )
    live = page.locator("#live")
    thinkers = live.locator("[data-thinking]")
    expect(thinkers).to_have_count(2)
    assert [each.get_attribute("aria-label") for each in thinkers.all()] == [
        f"v1 · {HOME} · mood: calm · thinking",
        f"newcomer · {MILL} · mood: glad · thinking",
    ]
    assert ["Welcome"] in page.evaluate("layer.moment.notes.map((note) => note.lines)")
    expect(live.locator(".legend")).to_contain_text("glad 1")
    live.evaluate("card => card.remove()")


def test_the_page_follows_a_dark_screen(page):
    def brightness(name):
        text = page.locator("#map").evaluate(f"card => getComputedStyle(card).{name}")
        return sum(map(int, text[4:-1].split(","))) / 3

    assert brightness("color") < 60 and brightness("backgroundColor") > 200
    page.emulate_media(color_scheme="dark")
    assert brightness("color") > 200 and brightness("backgroundColor") < 60


def test_a_released_run_has_its_time_and_weather_in_the_headline(tmp_path, visit):
    packed = Path(__file__).parents[2] / "fixtures/format-1/town/run.db.gz"
    (tmp_path / "old.db").write_bytes(gzip.decompress(packed.read_bytes()))
    page = visit(Run.open(tmp_path / "old.db").report(), "#tick=0")
    assert page.locator("#map .sign").count() == 12
    assert page.locator("#map .lights").is_visible()  # at 05:00
    headlines = ["Day 2, 13:30 · storm", "No rain · storm warning", "Won 12:10 at home"]
    skies = page.evaluate("all => all.map((headline) => Sky.of({ headline }))", headlines)
    assert [(sky["hour"], sky["weather"]) for sky in skies] == [
        (13.5, "storm"),
        (None, "clear"),
        (None, "clear"),
    ]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"kinds": {HOME: "castle"}}, "one of houses, shop, .*not 'castle'"),
        ({"flooded": ["Atlantis"]}, "must name the scene's places, not 'Atlantis'"),
        ({"weather": "drizzle"}, "one of clear, .*not 'drizzle'"),
        ({"hour": 25}, "from 0 to 24, not 25"),
    ],
)
def test_scenery_that_cannot_be_drawn_is_named(monkeypatch, parts, words):
    monkeypatch.setattr(Vale, "scene", lambda self: Scene(places=PLACES, **parts))
    with pytest.raises(WorldError, match=words), Simulation(Vale, backend="inline") as sim:
        sim.run(1)
