"""The live page in Chromium. All its characters are rule-based or scripted."""

import asyncio
import re
import threading
from contextlib import contextmanager

import pytest
from browser import launched
from fake_server import FakeServer
from playwright.sync_api import expect

from townsim import Run, Simulation
from townsim.worlds.town import Town

expect.set_options(timeout=60_000)
INLINE = ("--backend", "inline", "--pace", 0)
STORM = 'town.weather = "storm_warning"'
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def chromium():
    with launched() as browser:
        yield browser


@contextmanager
def visiting(browser, url, height=1000):
    """The page, once it is drawn. An error in it, or a request to another host, fails the test."""
    page = browser.new_page(viewport={"width": 1400, "height": height})
    page.set_default_timeout(90_000)
    complaints, ours = [], (url.partition("?")[0], "data:", "blob:")
    page.on("pageerror", lambda error: complaints.append(error.stack))
    page.on("request", lambda r: r.url.startswith(ours) or complaints.append(r.url))
    try:
        page.goto(url)
        page.wait_for_selector("body[data-ready]")
        yield page
    finally:
        page.close()
        assert complaints == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_send_the_storm_follow_a_why_to_it_fork_without_it_and_compare(chromium, serve):
    served = serve("serve", "town", "--agents", 6, "--ticks", 4, *INLINE)
    with visiting(chromium, served.url) as page:
        expect(page.locator("#state")).to_have_text("Paused")
        page.locator("#play").click()
        expect(page.locator("#now")).to_have_text("Tick 4 / 4")
        page.get_by_label("Cell").fill(STORM)
        press(page, "Run")
        expect(page.locator("#console")).to_contain_text("town.weather: 'clear' → 'storm_warning'")
        press(page, "Step")
        expect(page.locator("#console")).to_contain_text("reached 6 of 6 agents in the next tick")

        run = Run(served.file)
        moved = next(c for c in run.changes(5) if c["field"] == "doing" and c["author"] != "world")
        page.locator("#console summary").click()
        page.locator("#console").get_by_role("button", name=moved["author"]).click()
        expect(page.locator("#turn")).to_have_attribute("data-agent", moved["author"])
        page.locator("[data-part=changed] .change", has_text=moved["path"]).first.click()
        storm = page.locator("#turn .why details", has_text="from orchestrator").first
        expect(storm.locator("pre")).to_have_text(STORM)
        storm.get_by_role("button", name="Fork without this cell").click()
        press(page, "Fork")

        parent, fork = (page.locator(f"[data-side={side}]") for side in ("parent", "fork"))
        expect(parent.locator(".side")).to_contain_text(re.compile("tick 5 .* storm warning"))
        expect(fork.locator(".side")).to_contain_text(re.compile("tick 5 .* clear"))
        expect(page.locator("#fork h2")).to_contain_text("part in tick 5")
        row = page.locator("#fork tr", has_text="town.weather").first
        expect(row.locator("td")).to_have_text(["town.weather", "'storm_warning'", "'clear'"])
        press(page, "Step")
        [forked] = served.file.parent.glob("*-fork-*.db")
        for side, file in (parent, served.file), (fork, forked):
            expect(side.locator(".side")).to_contain_text("tick 6")
            for each in Run(file).panel("place", ticks=[6]):
                person = side.locator(f'[data-agent="{each["agent"]}"]')
                expect(person).to_have_attribute("aria-label", re.compile(f"· {each['place']}"))
        page.go_back()
        expect(page.locator("#page")).to_have_attribute("data-run", "0")
    served.stop(0)
    with Simulation(Town, agents=6, backend="inline") as calm:
        assert calm.run(6).state_hash == Run(forked).ticks()[6]["state_hash"]


def test_an_open_why_stays_while_the_run_goes_on(cli, serve, chromium):
    world = cli.village('Farmer.routine = lambda me: "me.give(world.farmers[1], 1)"')
    served = serve("serve", world, "--agents", 2, *INLINE)
    served.step()
    with visiting(chromium, served.url) as page:
        for tick, tab, opener in (1, "Turn", "#turn .change"), (2, "About", "[aria-label^='why?']"):
            press(page, "Live")
            press(page, tab)
            panel = page.locator(f"#side [data-tick='{tick}']:visible")
            expect(panel).to_be_visible()
            page.locator(opener).first.click()
            expect(panel.locator(".why").first).to_contain_text("Written by")
            with page.expect_response("**/entity?*farmer0*" if tick == 2 else "**/turns?*"):
                served.step()
            expect(page.locator("header dd").nth(1)).to_have_text(str(tick + 1))
            expect(page.locator("#now")).to_have_text(f"Tick {tick} / {tick + 1}")
            expect(panel.locator(".why").first).to_be_visible()


TALKERS = """
    from townsim import Scene

    class Talker(Farmer):
        said: str = ""

        @action
        def say(self, words: str) -> None:
            self.said = words

    class Hall(Village):
        def setup(self, agents):
            self.farmers = [Talker(name=name, plan="a secret") for name in ("<i>al</i>", "bo")]

        def scene(self):
            people = {each.name: "hall" for each in self.farmers}
            speech = [(each.name, each.said) for each in self.farmers if each.said]
            return Scene(places={"hall": (0, 0)}, people=people, speech=speech)
"""


def test_watch_ask_play_edit_and_reload(cli, serve, chromium):
    may_go_on = threading.Event()

    async def reply(body):
        if len(server.requests) == 2:
            await asyncio.to_thread(may_go_on.wait, 90)
        asked = "interviewer" in body["messages"][-1]["content"]
        return MARKUP if asked else f"```python\nme.say({MARKUP!r})\n```"

    with FakeServer(reply) as server:
        world = [cli.village(TALKERS), "--schedule", "sequential", "--max-calls", 50]
        served = serve("serve", *world, "--model", "m", "--base-url", server.url, *INLINE)
        with visiting(chromium, served.url + "#agent=bo") as page:
            press(page, "Step")
            expect(page.locator(".chatter")).to_contain_text(MARKUP)
            expect(page.locator("#thinking")).to_contain_text("Thinking in tick 1")
            expect(page.locator("#map [data-thinking]")).to_have_count(1)
            expect(page.locator("#spending")).to_contain_text("1 of 50 calls")
            expect(page.locator("#now")).to_have_text("Tick 0 / 0")
            may_go_on.set()
            page.locator("[data-part=calls] summary").first.click()
            page.get_by_text("The whole prompt").click()
            expect(page.locator(".prompt")).to_contain_text("You are bo.")

            press(page, "About")
            expect(page.locator("#tab-about")).to_contain_text("You are bo.")
            press(page, "edit coins")
            expect(page.get_by_label("Value")).to_be_focused()
            page.get_by_label("Value").fill("77")
            page.keyboard.press("Enter")
            expect(page.locator(".field", has_text="coins")).to_contain_text("77")
            press(page, "why? coins")
            expect(page.locator("#tab-about .why pre")).to_have_text("bo.coins = 77")

            press(page, "Interview")
            page.get_by_label("Question").fill("Well?")
            press(page, "Ask")
            expect(page.locator("#tab-interview pre")).to_have_text(MARKUP)

            page.locator("#side").get_by_role("button", name="Play").click()
            press(page, "Take over bo")
            expect(page.locator("#your-turn")).to_contain_text("coins=77")
            page.get_by_label("Your move").fill("me.say('by hand')")
            expect(page).not_to_have_url(re.compile("tick="))
            page.reload()
            expect(page.locator("#console")).to_contain_text("bo.coins = 77")
            press(page, "Act")
            expect(page.locator(".chatter")).to_contain_text("by hand")
            press(page, "Hand back")
            page.locator("#slider").fill("1")
            assert served.step(2)["tick"] == 4
            expect(page.locator("#now")).to_have_text("Tick 1 / 4")
            press(page, "Live")
            expect(page.locator("#now")).to_have_text("Tick 4 / 4")
            assert (page.locator("#page img").count(), page.title()) == (0, "Hall · townsim")

        with visiting(chromium, served.watch_url) as page:
            expect(page.locator(".chatter")).to_contain_text(MARKUP)
            expect(page.get_by_label("Colour by").locator("option")).to_have_text(["said", "coins"])
            assert page.locator("#side, #intervene, #fork-here, #influence").count() == 0
            served.step()
            expect(page.locator("#now")).to_have_text("Tick 5 / 5")
    watched = Run(served.file).ticks()[1]["state_hash"]
    with FakeServer(lambda body: f"```python\nme.say({MARKUP!r})\n```") as server:
        alone = cli.json(*world, "--model", "m", "--base-url", server.url, "--ticks", 1)
    assert alone["state_hash"] == watched


CROWD = """
    Farmer.routine = lambda me: ""

    class Crowd(Village):
        def turn(self):
            return self.farmers[:8]

        def step(self):
            for each in self.farmers[self.tick % 3 :: 3]:
                each.coins = self.tick
"""


def test_a_crowd_s_ticks_are_loaded_on_demand_in_any_order(cli, serve, chromium):
    cli("run", cli.village(CROWD), "--agents", 1000, "--ticks", 20, "--out", "a.db")
    served = serve("serve", "a.db")
    with visiting(chromium, served.url + "#agent=farmer7", height=400) as page:
        ranges = []
        page.on("request", lambda r: ranges.extend(re.findall(r"start=(\d+)&end=(\d+)", r.url)))
        coins = {x["tick"]: x["coins"] for x in Run(served.file).panel("coins")[7::1000]}
        for tick in (2, 15, 9, 8, 14, 20, 0, 13):
            page.locator("#slider").fill(str(tick))
            expect(page.locator("#turn")).to_have_attribute("data-tick", str(tick))
            expect(page.locator(".traits")).to_have_text(f"coins {coins[tick]}")
        assert 2 <= len(ranges) <= 4 and all(int(b) - int(a) <= 10 for a, b in ranges)
        expect(page.get_by_role("button", name="Resume")).to_be_attached()


def test_whom_a_recorded_intervention_reached_is_found_once_it_is_in_sight(serve, chromium):
    with Simulation(Town, agents=3, backend="inline") as sim:
        sim.at(1, STORM)
        sim.run(2)
    with visiting(chromium, serve("serve", sim.path).url, height=400) as page:
        story = page.locator("#story")
        expect(story).to_contain_text("Finding whom it reached")
        asked = page.evaluate("performance.getEntriesByType('resource').map((x) => x.name)")
        assert [url for url in asked if "/reach" in url] == []
        story.scroll_into_view_if_needed()
        expect(story).to_contain_text("reached 3 of 3 agents")
