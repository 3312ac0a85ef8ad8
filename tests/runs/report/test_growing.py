"""A run that is read piece by piece gives what its report holds. Its agents are rule-based."""

import json

import pytest

from townsim import Character, Scene, Simulation, World, retire
from townsim.runs.report.growing import GrowingRun
from townsim.runs.report.page import as_json
from townsim.runs.report.run_data import run_data
from townsim.worlds.town import Town


class Hen(Character):
    eggs: int = 0


class Fox(Character):
    hunger: int = 3


class Yard(World):
    """Hens come, retire and vanish, and a fox of another class arrives late."""

    animals: list[Character] = []

    def setup(self, agents: int) -> None:
        self.animals = [Hen(name=f"hen{i}") for i in range(agents)]

    def step(self) -> None:
        self.animals[0].eggs += 1
        if self.tick == 1:
            self.animals.append(Hen(name="hen9"))
        elif self.tick == 2:
            retire(self.animals[1])
            self.animals.append(Fox(name="wily"))
        elif self.tick == 4:
            del self.animals[2]


def plain(value):
    return json.loads(as_json(value))


@pytest.mark.parametrize(
    ("world", "edit"),
    [(Town, "town.weather = 'storm_warning'"), (Yard, "yard.animals[0].eggs = 50")],
)
def test_a_growing_run_ends_with_the_data_of_its_report(world, edit):
    with Simulation(world, agents=4, backend="inline") as sim:
        growing = GrowingRun(sim.path)
        for tick in range(6):
            if tick == 3:
                sim.runtime.execute(edit)
            growing.ticks(tick, tick, [], public=False)
            growing.totals(None, public=False)
            sim.run(1)
    report = plain(run_data(sim.path, None, None)[0])
    ticks = plain(growing.ticks(0, 6, [], public=False))
    totals = plain(growing.totals(None, public=False))
    assert ticks["tracks"]["traits"] == report["traits"] != {}
    assert (ticks["tracks"].get("map", {}) or None) == report["map"]
    for name in ("agents", "gone", "story"):
        assert ticks[name] == report[name]
    for name in ("interventions", "metrics", "news", "cells", "failures"):
        assert totals[name] == report[name]
    assert plain(growing.reach()) == report["spreads"] != {}
    if world is Yard:
        assert (report["gone"], report["traits"]["hunger"]) == ({"1": 2, "2": 4}, {"5": [2, 3]})
        assert plain(growing.ticks(3, 4, [], public=False))["tracks"]["traits"]["eggs"]["0"] == [
            *(3, 50),
            *(4, 51),
        ]


class Nest(World):
    spot: tuple[int, int] = (1, 2)
    odds: dict[int, list[float]] = {1: [0.5]}
    hens: tuple[Hen, ...] = ()

    def setup(self, agents: int = 1) -> None:
        self.hens = (Hen(name="a"),)


def test_the_form_offers_the_fields_that_a_literal_brings_back():
    with Simulation(Nest, backend="inline") as sim:
        fields = GrowingRun(sim.path).entity("world", None)["fields"]
    typed = {each["name"]: each.get("typed") for each in fields}
    assert [typed[name] for name in ("spot", "odds", "hens")] == ["(1, 2)", "{1: [0.5]}", None]


class Weasel(Hen, hidden=True):
    stolen: int = 0


class Coop(World):
    hens: list[Hen] = []

    def setup(self, agents: int = 2) -> None:
        self.hens = [Weasel(name="c"), Hen(name="b"), Hen(name="a")]

    def turn(self):
        return self.hens[:2]


def test_watchers_cannot_tell_a_hidden_class_by_its_fields_or_its_order():
    with Simulation(Coop, backend="inline") as sim:
        sim.run(1)
    growing = GrowingRun(sim.path)
    own, watched = (growing.ticks(0, 1, [], public=public) for public in (False, True))
    assert list(own["tracks"]["traits"]) == ["eggs", "stolen"]
    assert watched["tracks"]["traits"] == {"eggs": {i: [0, 0] for i in range(3)}}
    assert watched["agents"] == ["a", "b", "c"] != own["agents"]


def test_a_long_run_opens_from_a_checkpoint_and_reads_earlier_ticks_when_asked(monkeypatch):
    monkeypatch.setattr("townsim.runs.report.growing.LEAST_SKIPPED", 10)
    with Simulation(Town, agents=4, backend="inline") as sim:
        sim.run(3)
    with Simulation.resume(sim.path, backend="inline") as sim:
        sim.run(2)
    growing, whole = GrowingRun(sim.path), GrowingRun(sim.path)
    everything = plain(whole.ticks(0, 5, [], public=False))
    late = plain(growing.ticks(0, 5, [], public=False, needed=4))
    expected = plain(whole.ticks(3, 5, [], public=False))
    assert late["range"] == [3, 5]
    for name in ("agents", "story", "gone"):
        assert late[name] == expected[name]
    assert late["tracks"]["map"] == expected["tracks"]["map"]
    for field in ("coins", "place", "doing", "job"):
        assert late["tracks"]["traits"][field] == expected["tracks"]["traits"][field]
    early = plain(growing.ticks(0, 5, [], public=False, needed=2))
    assert early["tracks"] == everything["tracks"]
    assert early["shape"] != late["shape"]
    assert GrowingRun(sim.path).ticks(0, 5, [], public=True, needed=4)["range"] == [0, 5]


def test_a_run_that_someone_has_left_is_read_from_its_start(monkeypatch):
    monkeypatch.setattr("townsim.runs.report.growing.LEAST_SKIPPED", 10)
    with Simulation(Yard, agents=4, backend="inline") as sim:
        sim.run(6)
    ticks = GrowingRun(sim.path).ticks(0, 6, [], public=False, needed=6)
    assert (ticks["range"], ticks["gone"]) == ([0, 6], {1: 2, 2: 4})


class Flock(World):
    """One hen has a turn in each tick, beginning with the last. Each is tied to the one before."""

    hens: list[Hen] = []

    def setup(self, agents: int) -> None:
        self.hens = [Hen(name=f"hen{i}") for i in range(agents)]

    def turn(self):
        return [self.hens[-self.tick]]

    def step(self) -> None:
        self.hens[-self.tick].eggs += 1
        if self.tick == 1:
            retire(self.hens[10])
            retire(self.hens[1])

    def scene(self):
        return Scene(network={hen: [self.hens[i - 1]] for i, hen in enumerate(self.hens)})


def test_a_crowd_is_shown_by_those_who_had_a_turn_and_the_first_of_the_others(monkeypatch):
    monkeypatch.setattr("townsim.runs.report.ticks.MOST_SHOWN", 5)
    with Simulation(Flock, agents=20, backend="inline") as sim:
        growing = GrowingRun(sim.path)
        sim.run(1)
        assert growing.ticks(0, 1, [], public=False)["unshown"] == 15
        sim.run(1)
    live = plain(growing.ticks(0, 2, [], public=False))
    assert live["tracks"]["traits"]["eggs"][str(live["agents"].index("hen18"))] == [0, 0, 2, 1]
    report = plain(run_data(sim.path, None, None)[0])
    assert report["agents"] == ["hen18", "hen19", "hen0", "hen1", "hen2"]
    assert (report["unshown"], report["gone"]) == (15, {"3": 1})
    assert report["map"]["ties"].keys() == set(report["agents"])
    assert report["map"]["ties"]["hen18"] == [0, []]
