"""Grids and networks in scenes, in the run file, on the page and in the terminal."""

import sqlite3
from contextlib import closing

import pytest
from space_worlds import Field, Ring

from townsim import Run, Scene, Simulation, WorldError
from townsim.cli.display.space import SpaceMap
from townsim.orchestrator.simulation.simulation import controls_of


def play(world, path, backend="inline"):
    reports = []
    with Simulation(world, backend=backend, out=path) as sim:
        sim.run(3, on_tick=reports.append)
    return [report.scene for report in reports]


def test_a_grid_is_drawn_with_all_that_has_a_position(tmp_path, visit):
    first, _, last = play(Field, tmp_path / "a.db", "process")
    assert first.positions["w0"] == (1, 0)
    assert last.positions == {"w1": (4, 1), "w2": (5, 2), "w3": (6, 3), "<b>well</b>": (7, 4)}
    lines = [line.plain for line in SpaceMap().draw(last, 80, 6)]
    assert [lines[y].index(f"●w{y}") for y in (1, 2, 3)] == [32, 40, 48]
    assert "8×5 grid · steps: 3" in lines[-1]

    page = visit(Run(tmp_path / "a.db").report(), "#tick=3")
    page.wait_for_selector("#map svg:not([data-moving])")
    grid = page.locator("#map rect.grid").bounding_box()
    dot = page.locator("#map [data-agent=w2]").bounding_box()
    assert int((dot["x"] - grid["x"]) / grid["width"] * 8) == 5
    assert int((dot["y"] - grid["y"]) / grid["height"] * 5) == 2
    assert not page.locator("#map [data-agent=w0]").is_visible()
    assert "<b>well</b>" in page.locator("#map svg").text_content()


def test_a_network_is_stored_as_its_changes_and_drawn_as_it_was(tmp_path, visit):
    path = tmp_path / "a.db"
    last = play(Ring, path, "process")[-1]
    assert SpaceMap().draw(last, 70, 12)[-1].plain.startswith("5 ties · knows: ● ")
    with Simulation.resume(path, backend="inline") as sim:
        assert controls_of(sim).scene().network == last.network
        sim.run(2)
    with closing(sqlite3.connect(path)) as db:
        stored = [text for (text,) in db.execute("SELECT scene FROM ticks ORDER BY tick")]
    assert ['"m5"' in text for text in stored[:3]] == [True, False, False]
    report = Run(path).report()
    for tick in 0, 3, 5:
        page = visit(report, f"#tick={tick}")
        assert page.locator("#map .ties").get_attribute("d").count("M") == 8 - tick
    assert Simulation.replay(path, backend="inline").ok


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"network": [("a", "b")]}, "network must be a networkx graph"),
        ({"colour": "knws"}, "colour must name a field"),
        ({"positions": {"a": (float("nan"), 0)}}, "a cannot be drawn"),
    ],
)
def test_a_scene_that_cannot_be_drawn_is_named(tmp_path, monkeypatch, parts, words):
    monkeypatch.setattr(Ring, "scene", lambda self: Scene(**parts))
    with pytest.raises(WorldError, match=words):
        play(Ring, tmp_path / "a.db")
