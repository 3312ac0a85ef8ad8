"""Schedules, causal forks, interviews and the commands that a run suggests. Models are scripted."""

import asyncio
import json
import shlex
import subprocess

import pytest
from fake_server import FakeServer

from townsim import Run, ScriptedModel, Simulation
from townsim.worlds.commons import Lake

IDLE = "Farmer.routine = lambda self: ''"
ODD_NAMES = """
    def setup(self, agents):
        self.farmers = [Farmer(name=name) for name in ("O'Neil & co.", "Ann Lee")]
    Village.setup = setup
"""


def suggested(text):
    lines = text.partition("Try next")[2].splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith("  townsim ")]


@pytest.mark.parametrize(("more", "ticks"), [(ODD_NAMES, 4), (IDLE, 2), ("", 0)])
def test_the_commands_that_a_finished_run_suggests_work(cli, more, ticks):
    run = ["run", cli.village(more), "--ticks", ticks, "--out", "my run.db"]
    report, why, fork = suggested(cli(*run).stdout)
    assert report == ["report", "my run.db"]
    traced, forked = cli.json_of(*why), cli.json_of(*fork, "--backend", "inline")
    if more == ODD_NAMES:
        assert fork[-2:] == ["--without-cell", str(traced["entry"])]
        assert forked["comparison"]["first_tick"] == traced["tick"]
    else:
        assert forked["comparison"]["first_tick"] is None


def test_a_write_that_the_world_covers_in_every_tick_is_still_suggested(cli):
    reset = "Village.step = lambda w: [setattr(each, 'coins', 10) for each in w.farmers]"
    _, why, fork = suggested(cli("run", cli.village(reset), "--ticks", 2).stdout)
    assert why[2].endswith(".coins") and "--without-cell" in fork


def test_a_suggested_path_with_a_key_is_quoted_as_a_person_would(cli):
    stock = """
    from collections import Counter
    class Barn(Village):
        stock: Counter = Counter(egg=0)
        def step(self):
            self.stock["egg"] += 1
    Farmer.routine = lambda self: "world.stock['egg']"
"""
    said = cli("run", cli.village(stock), "--ticks", 3, "--at", 2, "world.stock['egg'] = 9").stdout
    assert """ "barn.stock['egg']" --tick 2""" in said
    assert cli.json_of(*suggested(said)[1])["tick"] == 2


def test_the_command_that_carries_on_a_scripted_run_names_a_model(cli):
    model = ScriptedModel(lambda request: "pass")
    with Simulation(Lake, model=model, backend="inline", out=cli.folder / "a.db"):
        pass
    said = cli("resume", "a.db", "--ticks", 1, "--backend", "inline", status=1).stderr
    assert "with model= in Python" in said
    assert said.rstrip().endswith("--model NAME --base-url URL")


def test_a_fork_suggests_tracing_its_own_change(cli):
    cli("run", cli.village(), "--ticks", 3, "--out", "a.db")
    do = ["--do", "village.weather = 'rain'", "--backend", "inline"]
    _, why, fork = suggested(cli("fork", "a.db", "--tick", 1, *do).stdout)
    assert cli.json_of(*why)["code"] == "village.weather = 'rain'"
    assert cli.json_of(*fork)["comparison"]["first_tick"] == 2


def test_a_fork_without_an_agent_says_what_changed(cli):
    cli("run", cli.village(), "--agents", 3, "--ticks", 4, "--schedule", "free", "--out", "a.db")
    fork = ["fork", "a.db", "--without-agent", "farmer1", "--tick", 1, "--backend", "inline"]
    told = cli(*fork, "--out", "b.db").stdout.partition("What changed")[2]
    assert "They part in tick 2" in told and "farmer1.coins: " in told
    assert Run.open("b.db").settings["schedule"] == "free"
    first = cli("why", "a.db", "village.weather").stdout
    assert "began village.weather as 'clear'" in first and "None" not in first


def test_an_interview_prints_each_answer_as_text_and_a_tally(cli):
    def answer(body):
        if "farmer2" in body["messages"][0]["content"]:
            return "\x1b[2J no idea"
        return '{"value": "hens"}'

    cli("run", cli.village(), "--agents", 3, "--ticks", 2, "--out", "a.db")
    before = (cli.folder / "a.db").read_bytes()
    with FakeServer(answer) as server:
        ask = ["interview", "a.db", "Best buy?", "--model", "m", "--base-url", server.url]
        ask += ["--backend", "inline"]
        done = cli(*ask, "--choice", "hens", "--choice", "seed", "--tick", 1, status=1)
        plain = cli(*ask, "--agent", "farmer2").stdout
        result = json.loads(cli(*ask, "--agent", "farmer0", "--json").stdout)
    for words in ("After tick 1", "farmer0: hens", "farmer2: (no answer", "hens: 2", "guesses"):
        assert words in done.stdout
    assert "1 of 3 gave no answer" in done.stderr
    assert "farmer2: \\x1b[2J no idea" in plain
    [answer] = result["answers"]
    assert (answer["tick"], answer["stand_in"], result["model_calls"]) == (2, True, 1)
    assert (cli.folder / "a.db").read_bytes() == before


def test_in_a_free_run_a_person_plays_on_while_a_server_is_slow(cli):
    async def slow_for_farmer1(body):
        is_first = "farmer1" in body["messages"][0]["content"] and len(body["messages"]) == 2
        while is_first and len(Run.open("a.db").ticks()) < 3:
            await asyncio.sleep(0.01)
        return "```python\nme.give(world.farmers[0], 1)\n```"

    with FakeServer(slow_for_farmer1) as server:
        run = ["run", cli.village(), "--agents", 3, "--ticks", 3, "--schedule", "free"]
        run += ["--model", "m", "--base-url", server.url, "--play", "farmer0", "--out", "a.db"]
        process = cli.start(*run, stdin=subprocess.PIPE)
        _, err = process.communicate("me.give(world.farmers[2], 1)\n" * 3, timeout=60)
    assert process.returncode == 0, err
    turns = [(cell["author"], cell["tick"]) for cell in Run.open("a.db").cells()]
    assert [tick for who, tick in turns if who == "farmer0"] == [1, 2, 3]
    assert [tick for who, tick in turns if who == "farmer1"] == [3, 3]
    fork = cli.json_of("fork", "a.db", "--tick", 1, "--backend", "inline")
    assert (fork["comparison"]["first_tick"], fork["model_calls"]) == (None, 0)
