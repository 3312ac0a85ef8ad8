"""The live view, on a pseudo-terminal."""

import asyncio
import signal
import threading

import pytest
from fake_server import FakeServer, error
from rich.cells import cell_len

STORM = ["--at", 2, 'town.weather = "storm_warning"']


@pytest.mark.parametrize(("size", "agents"), [((80, 24), 25), ((160, 50), 2), ((80, 24), 1000)])
def test_the_town_fills_the_screen_and_ends_with_what_happened(cli, size, agents):
    flags = ["--agents", agents, "--ticks", 2, "--pace", 0, *STORM]
    screen = cli.terminal("run", "town", *flags, size=size).finish()
    last = screen.frames[-1]
    assert len(last.splitlines()) == size[1]
    for words in ("storm warning", "■ Levee", "───", "me.", "→", "sheltered", "tick 2/2", "tokens"):
        assert words in last
    assert "rule-based" in last.lower()
    assert "--model" in last
    assert screen.ending.index("Storm warning") < screen.ending.index("Finished after 2 ticks")


def test_wide_names_keep_the_streets_straight(cli):
    names = [f"山田花子{letter}" for letter in "一二三四五六七八九十"]
    (cli.folder / "people.csv").write_text("\n".join(["name", *names]), "utf-8")
    flags = ["--personas", "people.csv", "--ticks", 2, "--pace", 0]
    lines = cli.terminal("run", "town", *flags).finish().frames[-1].splitlines()[1:11]

    def columns(glyph):
        return {cell_len(line[:i]) for line in lines for i, c in enumerate(line) if c == glyph}

    assert any("山田花子" in line and "│" in line for line in lines)
    assert columns("│") == columns("■")


def test_an_ascii_terminal_gets_lookalikes(cli):
    cli.env["PYTHONIOENCODING"] = "ascii"
    (cli.folder / "people.csv").write_text("name\nZoë\n田中", "utf-8")
    screen = cli.terminal("run", "town", "--personas", "people.csv", "--ticks", 2, "--pace", 0)
    assert screen.finish().data.isascii()
    for words in ("# Levee", "Zoe", "->"):
        assert words in screen.frames[-1]


def test_a_world_with_no_scene_shows_cells_metrics_and_problems(cli):
    cli.village("Farmer.routine = lambda f: 'me.give(me, 0)' if f.name < 'farmer2' else 1 / 0")
    screen = cli.terminal("run", "village.py", "--ticks", 2, "--pace", 0).finish()
    for words in ("richest", "give at least one coin", "ZeroDivisionError", "16 problems"):
        assert words in screen.frames[-1]
        assert words in screen.ending


@pytest.mark.parametrize("size", [(80, 24), (130, 12), (20, 5)])
def test_odd_scenes_are_drawn_and_their_text_stays_text(cli, size):
    cli.village("""
        from townsim import Scene

        EVIL = "[/red]\\x1b]0;x\\x07"

        class Odd(Village):
            def scene(self):
                far = {"a": (float("nan"), 1), "b": (1e308, 3)}
                places = [{}, {"a": (0, 0), EVIL: (0, 0)}, far]
                people = {EVIL: "a" if self.tick % 2 else EVIL, "": "nowhere"}
                return Scene(headline=EVIL, places=places[self.tick % 3], people=people,
                             streets=[("a", "z")], speech=[(EVIL, EVIL)], news=[EVIL, ""])
    """)
    screen = cli.terminal("run", "village.py", "--ticks", 3, "--pace", 0.15, size=size).finish()
    assert b"\x1b]" not in screen.data
    assert "[/red]" in screen.frames[-1]
    assert "[/red]" in screen.ending


def test_the_view_moves_while_a_model_thinks_and_takes_warnings_in(cli):
    answer = threading.Event()

    async def slow(body):
        if "temperature" in body:
            return error(400, "temperature is not supported", param="temperature")
        while not answer.is_set():
            await asyncio.sleep(0.01)
        return "```python\nme.sleep()\n```"

    with FakeServer(slow) as server:
        flags = ["--model", "m", "--base-url", server.url, "--temperature", 1, "--pace", 0]
        screen = cli.terminal("run", "town", "--agents", 2, "--ticks", 1, *flags, size=(160, 50))
        screen.read(until=lambda: len({f for f in screen.frames if "2 thinking" in f}) > 3)
        assert "■ Levee" in screen.frames[-2]
        answer.set()
        screen.finish()
    assert "temperature" in screen.frames[-1]
    assert all(len(frame.splitlines()) == 50 for frame in screen.frames)
    assert "temperature" in screen.ending


def test_the_pace_holds_a_tick_and_ctrl_c_gives_the_terminal_back(cli):
    screen = cli.terminal("run", cli.village(), "--pace", 1000)
    screen.read(until=lambda: sum("tick 1/48" in frame for frame in screen.frames) > 3)
    screen.process.send_signal(signal.SIGINT)
    screen.finish(status=1)
    assert "tick 1/48" in screen.frames[-1]
    assert "Stopped after" in screen.ending
    for mode in (b"\x1b[?25", b"\x1b[?7"):  # the cursor, and wrapping
        assert screen.data.rindex(mode + b"h") > screen.data.rindex(mode + b"l")


def test_a_mistake_leaves_one_line_on_the_terminal(cli):
    screen = cli.terminal("run", "town", "--at", 1, "oops").finish(status=2)
    [line] = screen.ending.strip().splitlines()
    assert "intervention at tick 1 failed" in line


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_network_is_drawn_with_its_ties_and_its_colours(cli, encoding):
    cli.env["PYTHONIOENCODING"] = encoding
    screen = cli.terminal("run", "feed", "--agents", 6, "--ticks", 2, "--pace", 0).finish()
    assert "15 ties" in screen.frames[-1]
    assert "opinion:" in screen.frames[-1]
    assert screen.data.isascii() == (encoding == "ascii")
