"""The orchestrator's prompt in the live view, on a pseudo-terminal."""

import asyncio
import signal
import threading

import pytest
from fake_server import FakeServer

from townsim import Run

PROMPT = "\n>>> "
TOWN = ["run", "town", "--agents", 2, "--pace", 1000, "--out", "run.db"]


def enter(screen, line):
    """The view is drawn again, with the line and its result."""
    start = len(screen.data)
    screen.type(line + "\n", then=f"{PROMPT}{line}")
    screen.read(lambda: screen.text(start).endswith(PROMPT))
    return screen.text(start)


def test_a_storm_that_is_typed_in_shows_at_once_and_is_observed_replayed_and_explained(cli):
    screen = cli.terminal(*TOWN, "--ticks", 3, "--backend", "process")
    screen.type("", then="tick 1/3")
    assert "space pauses" in screen.text()
    assert "tick 2/3" in screen.type(" ", then=PROMPT)
    assert "\n42" in enter(screen, "6 * 7")
    assert "LawBroken" in enter(screen, "town.weather = 'hail'")
    assert "Levee" in enter(screen, "print('\\x1b]0;x', *range(900)); print('Levee')")
    shown = enter(screen, 'town.weather = "storm_warning"')
    assert "· storm warning" in shown
    assert "tick 2/3" in shown
    screen.type("\n", then="tick 3/3")
    assert "last tick" in screen.type(" ", then=PROMPT)
    screen.type("\n", then="Finished after 3 ticks")
    screen.read()
    assert screen.modes == screen.first_modes
    assert b"\x1b]" not in screen.finish().data
    observations = Run.open(cli.folder / "run.db").observations(3)
    assert observations
    assert all("storm_warning" in each["text"] for each in observations)
    assert "every hash matches" in cli("replay", "run.db").stdout
    why = cli("why", "run.db", "town.weather").stdout
    assert "by orchestrator" in why
    assert 'town.weather = "storm_warning"' in why


def test_the_key_is_acknowledged_while_a_model_thinks(cli):
    answer = threading.Event()

    async def slow(body):
        while not answer.is_set():
            await asyncio.sleep(0.01)
        return "```python\nme.sleep()\n```"

    with FakeServer(slow) as server:
        screen = cli.terminal(*TOWN, "--model", "m", "--base-url", server.url)
        screen.type("", then="2 thinking")
        assert PROMPT not in screen.type(" ", then="pausing after this tick")
        answer.set()
        screen.type("", then=PROMPT)
        screen.process.send_signal(signal.SIGINT)
        assert "Stopped after 1 tick" in screen.finish(status=1).ending


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGHUP, -signal.SIGHUP)]
)
def test_the_terminal_is_given_back_after_a_signal(cli, paused, number, status):
    screen = cli.terminal("run", cli.village(), "--pace", 1000)
    screen.type("", then="tick 1/48")
    if paused:
        screen.type(" ", then=PROMPT)
    assert screen.modes != screen.first_modes
    screen.process.send_signal(number)
    assert_given_back(screen, status)


def test_the_terminal_is_given_back_after_a_bug_in_the_world(cli):
    cli.village("Village.step = lambda self: 1 / (2 - self.tick)")
    assert_given_back(cli.terminal("run", "village.py", "--pace", 0), 1)


def assert_given_back(screen, status):
    screen.read()
    assert screen.modes == screen.first_modes
    data = screen.finish(status).data
    for mode in (b"\x1b[?25", b"\x1b[?7"):  # the cursor, and wrapping
        assert data.rindex(mode + b"h") > data.rindex(mode + b"l")
    assert data.rindex(b"\x1b[?1049l") > data.rindex(b"\x1b[?1049h")
