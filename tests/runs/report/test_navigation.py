"""Finding one's way in a report: its address, links, focus and order. Its agents are rule-based."""

import re

import pytest
from playwright.sync_api import expect

from townsim import Character, Entity, Run, Simulation, World, action


class Clerk(Character):
    mood: str = "calm"
    files: int = 0

    @action
    def work(self) -> None:
        self.files += 1
        for desk in self.world.desks:
            desk.used = self.world.tick

    def routine(self) -> str:
        return "me.work()" if self.name == "ada" else "print(world.weather)"


class Desk(Entity):
    used: int = 0


class Office(World):
    clerks: list[Clerk] = []
    desks: list[Desk] = []
    weather: str = "clear"

    def setup(self, agents: int = 2) -> None:
        self.clerks = [Clerk(name="ada"), Clerk(name="bo")]
        self.desks = [Desk() for _ in range(20)]


@pytest.fixture(scope="module")
def office(tmp_path_factory, visit):
    out = tmp_path_factory.mktemp("office") / "office.db"
    with Simulation(Office, backend="inline", out=out) as sim:
        sim.run(2)
        sim.world.weather = "rain"
        sim.run(58)
    return visit(Run(out).report())


@pytest.fixture
def page(office):
    office.set_viewport_size({"width": 1400, "height": 1000})
    office.evaluate("location.hash = 'tick=1&agent=ada'")
    expect(office.locator("#turn[data-tick='1'][data-agent=ada]")).to_be_attached()
    yield office
    assert office.complaints == []


def test_the_address_follows_play_and_back_undoes_each_choice(page):
    page.get_by_label("Agent", exact=True).select_option("bo")
    page.get_by_label("Colour by").select_option("mood")
    page.locator("#play").click()
    expect(page).to_have_url(re.compile(r"#tick=[2-9]&agent=bo&colour=mood"))
    page.locator("#play").click()
    page.go_back()
    expect(page.get_by_label("Colour by")).to_have_value("files")
    page.go_back()
    expect(page.locator("#turn[data-tick='1'][data-agent=ada]")).to_be_attached()


def test_the_link_to_an_edit_goes_to_the_tick_that_it_names(page):
    page.locator("#story").get_by_role("button", name="tick 3").click()
    expect(page.locator("#now")).to_contain_text("Tick 3 /")
    expect(page.locator("[data-part=wrote]")).to_contain_text("After tick 2 had ended")
    expect(page.locator("[data-part=changed]")).to_contain_text("weather")


def test_a_turn_that_changed_nothing_says_so_and_no_model_calls_are_counted(page):
    page.get_by_label("Agent", exact=True).select_option("bo")
    expect(page.locator("[data-part=changed]")).to_contain_text("Nothing.")
    assert page.locator("header dt").all_inner_texts() == ["agents", "ticks", "cells", "failed"]


def test_the_focus_goes_to_what_show_more_shows(page):
    changed = page.locator("[data-part=changed]")
    changed.get_by_text("Show more").click()
    page.keyboard.press("Tab")
    expect(changed.locator(".change").nth(12)).to_be_focused()


def test_a_narrow_page_is_in_tab_order_and_a_link_brings_the_panel_into_sight(page):
    page.set_viewport_size({"width": 390, "height": 600})
    tops = page.locator("main .card").evaluate_all("all => all.map(card => card.offsetTop)")
    assert len(tops) > 4 and tops == sorted(tops)
    link = page.locator("#story").get_by_role("button", name="tick 3")
    link.evaluate("link => link.scrollIntoView()")
    expect(page.locator("#side .head")).not_to_be_in_viewport()
    link.press("Enter")
    expect(page.locator("#side .head")).to_be_in_viewport()
    expect(page.locator("#turn")).to_be_focused()
