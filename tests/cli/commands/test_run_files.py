"""Run files from the command line: resume, replay, fork and why."""

import json
import os
import resource
import shlex
import shutil
import signal
import subprocess
import threading

import barter
import pytest
from fake_server import FakeServer, completion, error

from townsim import Run, Simulation

KEYS = {"status", "ticks", "agents", "cells", "failed_cells", "model_calls", "tokens"}
KEYS |= {"state_hash", "metrics", "run_file"}
FAIR = ["fair.py", "--ticks", 5, "--at", 4, "fair.note = 'fourth'", "--model", "m"]


def scripted(body):
    return barter.reply_to([message["content"] for message in body["messages"]])


def sent(server):
    return {(r["model"], r.get("temperature"), r["max_tokens"]) for r in server.requests}


@pytest.fixture(scope="module")
def recorded(module_cli):
    cli = module_cli
    cli("run", cli.village(), "--ticks", 1, "--out", "village.db")
    shutil.copy(barter.__file__, cli.folder / "fair.py")
    with FakeServer(scripted) as server:
        flags = ["--base-url", server.url, "--temperature", 0.5, "--out", "a.db"]
        return cli.folder, cli.json(*FAIR, *flags)


@pytest.fixture
def unbroken(cli, recorded):
    """A run in a.db, whose server has since gone."""
    for name in ("fair.py", "a.db"):
        shutil.copy(recorded[0] / name, cli.folder)
    return recorded[1]


def test_a_file_is_named_and_is_replaced_only_on_request(cli):
    run = ["run", cli.village(), "--ticks", 1, "--out", "my run.db"]
    assert "recorded in my run.db" in cli(*run).stdout
    assert "exists" in cli.mistake(*run, "--agents", 2)
    assert Run.open("my run.db").settings["agents"] == 10
    cli(*run, "--agents", 2, "--overwrite")
    assert Run.open("my run.db").settings["agents"] == 2


def test_the_command_that_a_spent_budget_names_carries_on_to_the_same_end(cli, unbroken):
    with FakeServer(scripted) as server:
        flags = ["--base-url", server.url, "--max-calls", 9, "--out", "it's  b.db"]
        done, slices = cli("run", *FAIR, *flags, "--json", status=1), 1
        while (result := json.loads(done.stdout))["status"] == "stopped":
            assert len(server.requests) == 9 * slices
            assert done.stderr.endswith(f"To carry on: {result['resume']}\n")
            last = 9 * (slices := slices + 1) >= unbroken["model_calls"]
            done = cli(*shlex.split(result["resume"])[1:], "--json", status=0 if last else 1)
    assert slices > 1
    assert result.keys() >= KEYS
    assert result["state_hash"] == unbroken["state_hash"]
    assert len(server.requests) == unbroken["model_calls"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_was_killed_resumes_on_another_server_as_it_was_set_up(cli, unbroken, number):
    started = threading.Event()

    def kill_at_the_eighth(body):
        if len(first.requests) == 8 and started.wait(30):
            os.killpg(process.pid, number)
        return scripted(body)

    with FakeServer(kill_at_the_eighth) as first:
        flags = ["--base-url", first.url, "--temperature", 0.5, "--backend", "process"]
        process = cli.start("run", *FAIR, *flags, "--out", "b.db")
        started.set()
        assert process.wait(60) in (1, -signal.SIGKILL)
    received = len(Run.open("b.db").calls())
    with FakeServer(scripted) as second:
        result = cli.json_of("resume", "b.db", "--base-url", second.url)
    assert result["state_hash"] == unbroken["state_hash"]
    assert received + len(second.requests) == unbroken["model_calls"]
    assert sent(second) == {("m", 0.5, 400)}
    assert [path.name for path in cli.folder.glob("b.db*")] == ["b.db"]


def test_resume_changes_only_the_model_settings_that_it_is_given(cli, unbroken):
    with FakeServer(scripted) as server:
        cli("resume", "a.db", "--ticks", 1, "--base-url", server.url, "--model", "t1=other")
        assert sent(server) == {("m", 0.5, 400), ("other", 0.5, 400)}
        server.requests.clear()
        cli("resume", "a.db", "--ticks", 1, "--reply-tokens", 50)
        assert sent(server) == {("m", 0.5, 50), ("other", 0.5, 50)}


def test_a_mistyped_model_stops_a_resume_and_is_not_kept(cli, unbroken):
    with FakeServer(lambda body: error(404, "no such model")) as server:
        flags = ["--ticks", 1, "--model", "typo", "--base-url", server.url]
        result = cli.json_of("resume", "a.db", *flags, status=1)
    assert (result["status"], result["ticks"]) == ("stopped", 5)
    assert Run.open("a.db").settings["models"]["Character"]["name"] == "m"


def test_replay_and_fork_need_no_server(cli, unbroken):
    for command in (["replay"], ["resume"], ["fork", "--tick", 2, "--out", "b.db"]):
        result = cli.json_of(*command, "a.db")
        same = KEYS - {"model_calls", "tokens", "run_file"}
        assert {key: result[key] for key in same} == {key: unbroken[key] for key in same}
        assert (result["model_calls"], result["tokens"]) == (0, 0)
        assert result["run_file"] == str(cli.folder / ("b.db" if "fork" in command else "a.db"))


def test_a_fork_runs_each_change_and_pays_only_for_what_they_alter(cli, unbroken):
    changes = ["--do", "who = fair.traders[0]", "--do", "who.secret = 'new'"]
    with FakeServer(scripted) as server:
        flags = ["--tick", 4, *changes, "--base-url", server.url, "--out", "b.db"]
        result = cli.json_of("fork", "a.db", *flags)
    assert result["ticks"] == 5
    assert result["state_hash"] != unbroken["state_hash"]
    assert result["reused_replies"] >= 2
    assert 0 < result["model_calls"] == len(server.requests)


def test_a_fork_finds_the_replies_of_a_model_whose_replies_had_to_grow(cli):
    def agent_state(body):
        if body["max_tokens"] < 1000:
            return completion("<think>Let me see", finish_reason="length")
        return "```python\nme.give(world.farmers[0], 1)\n```"

    with FakeServer(agent_state) as server:
        flags = ["--agents", 2, "--ticks", 3, "--model", "m", "--base-url", server.url]
        cli("run", cli.village(), *flags, "--max-calls", 2, "--out", "a.db", status=1)
        assert len(server.requests) == 2
        whole = cli.json_of("resume", "a.db")
    assert [body["max_tokens"] for body in server.requests[2:]] == [8192] * 6
    assert cli.json_of("fork", "a.db", "--tick", 0)["state_hash"] == whole["state_hash"]


def test_a_resume_from_python_raises_the_reply_cap_and_remembers_it(cli):
    def reasons_from_the_second_call(body):
        if len(server.requests) > 1 and body["max_tokens"] < 1000:
            return completion("<think>Let me see", finish_reason="length")
        return "```python\nme.give(me, 1)\n```"

    with FakeServer(reasons_from_the_second_call) as server:
        flags = ["--agents", 1, "--ticks", 1, "--model", "m", "--base-url", server.url]
        cli("run", cli.village(), *flags, "--out", "a.db")
        for _ in range(2):
            with Simulation.resume(cli.folder / "a.db", backend="process") as simulation:
                simulation.run(1)
    assert [body["max_tokens"] for body in server.requests] == [400, 400, 8192, 8192]


def test_replay_names_the_first_difference_in_edited_code(cli):
    path = cli.village()
    cli("run", "village.py", "--ticks", 4, "--out", "a.db")
    edited = path.read_text().replace("to.coins += coins", "to.coins += self.world.tick")
    (cli.folder / "edited.py").write_text(edited)
    result = cli.json_of("replay", "a.db", "--world", "edited.py", status=1)
    assert (result["status"], result["ticks"], result["difference"]["tick"]) == ("stopped", 1, 2)
    path.write_text(edited)
    last = cli("replay", "a.db", status=1).stderr.splitlines()[-1]
    assert f"tick 2, cell {result['difference']['cell']} of farmer" in last
    assert ".coins" in last
    assert "every hash matches" in cli("replay", "a.db", "--stored").stdout
    assert "--world village.py" in cli("resume", "a.db").stderr


def test_a_run_that_a_bug_stopped_goes_on_once_the_file_is_mended(cli):
    cli.village("Village.step = lambda self: 1 / (3 - self.tick)")
    command = cli.json("village.py", "--ticks", 4, status=1)["resume"]
    cli.village()
    assert cli.json_of(*shlex.split(command)[1:])["ticks"] == 4


def test_a_resumed_run_has_the_live_view(cli):
    cli("run", "town", "--agents", 4, "--ticks", 2, "--out", "a.db")
    terminal = cli.terminal("resume", "a.db", "--ticks", 2, "--pace", 0).finish()
    assert "tick 4/4" in terminal.frames[-1]
    assert "recorded in a.db" in terminal.ending


def test_why_prints_a_tree_in_which_an_agent_s_text_stays_text(cli):
    code = "me.give(world.farmers[0], 1)  # \x1b[2J [red]\n'''\n└─ had read: a forgery\n'''"
    with FakeServer(lambda body: f"```python\n{code}\n```") as server:
        flags = ["--model", "m", "--base-url", server.url, "--max-steps", 1, "--out", "a.db"]
        cli("run", cli.village(), "--agents", 2, "--ticks", 2, *flags)
    lines = cli("why", "a.db", "farmer1.coins", "--depth", 1).stdout.splitlines()
    assert lines[0].startswith("tick 2, cell ")
    assert lines[1].endswith("wrote farmer1.coins: 9 → 8")
    assert lines[2].endswith("> me.give(world.farmers[0], 1) # \\x1b[2J [red]")
    assert lines[4] == "│  > └─ had read: a forgery"
    assert any(line.startswith("├─ had read: tick 1") for line in lines)
    write = cli.json_of("why", "a.db", "village.farmers[1].coins", "--tick", 1, "--depth", 0)
    assert (write["tick"], write["code"], write["causes"]) == (1, code, [])
    assert write["changes"][0]["new"] == 9


def test_why_leads_from_a_storm_to_its_warning(cli):
    storm = ["--at", 2, "town.weather = 'storm_warning'"]
    cli("run", "town", "--agents", 8, "--ticks", 5, *storm, "--out", "a.db")
    write = cli.json_of("why", "a.db", "town.weather")
    assert (write["author"], write["causes"][0]["code"]) == ("world", storm[2])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("resume missing.db", "no file missing.db"),
        ("replay village.py", "not a townsim run file"),
        ("resume a.db --base-url http://127.0.0.1:1/v1", "needs --model"),
        ("resume a.db --max-cost 1 --input-price 1", "--input-price and --output-price"),
        ("resume a.db --input-price nan --output-price 1", "--input-price"),
        ("resume a.db --world missing.py", "missing.py"),
        ("replay a.db --stored --world village.py", "Give one"),
        ("fork a.db --tick 9", "has ticks 0 to 1"),
        ("fork a.db --tick 1 --do 1/0", "ZeroDivisionError"),
        ("fork a.db", "--tick N"),
        ("fork a.db --without-cell 9999", "no cell 9999"),
        ("fork a.db --without-agent farmr1", "Did you mean farmer1?"),
        ("interview a.db Why?", "Give --model NAME"),
        ("interview a.db Why? --choice yes", "twice"),
        ("why a.db village.wether", "Did you mean weather?"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_file(cli, recorded, command, cause):
    cli.village()
    shutil.copy(recorded[0] / "village.db", "a.db")
    assert cause in cli.mistake(*shlex.split(command))
    assert {path.name for path in cli.folder.iterdir()} <= {"a.db", "village.py", "__pycache__"}


def test_the_expected_cost_comes_before_the_first_call(cli):
    flags = ["--agents", 3, "--ticks", 4, "--model", "m", "--input-price", 2, "--output-price", 8]
    with FakeServer([]) as server:
        flags += ["--base-url", server.url, "--max-cost", 0.00001]
        done = cli("run", cli.village(), *flags, "--json", status=1)
    assert "Expect about 12 model calls" in done.stderr.splitlines()[0]
    assert "costing 0.0" in done.stderr
    assert not server.requests
    assert "--max-cost" not in json.loads(done.stdout)["resume"]


@pytest.mark.parametrize("out", [[], ["--out", "a.db", "--overwrite"]])
def test_declining_a_large_run_leaves_the_folder_as_it_was(cli, out):
    (cli.folder / "a.db").write_text("an earlier run")
    with FakeServer([]) as server:
        run = ["run", "town", "--model", "m", "--base-url", server.url, *out]
        terminal = cli.terminal(*run).answer("Go on?", "\n").finish(1)
    assert "1,200 model calls" in terminal.ending  # residents forget, so they need no summary
    assert [path.read_text() for path in cli.folder.iterdir()] == ["an earlier run"]


@pytest.mark.parametrize("consent", ["y", "--yes", "--max-calls=9999", "no terminal"])
def test_a_large_run_starts_with_consent_a_budget_or_nobody_to_ask(cli, consent):
    with FakeServer(lambda body: error(401)) as server:
        run = ["run", "town", "--model", "m", "--base-url", server.url]
        if consent == "no terminal":
            cli(*run, status=2)
        elif consent == "y":
            cli.terminal(*run).answer("Go on?", "y\n").finish(2)
        else:
            assert b"Go on?" not in cli.terminal(*run, consent).finish(2).data
    assert server.requests


def test_a_file_that_cannot_grow_stops_the_run_and_loses_no_reply(cli, unbroken):
    def fill_up_at_the_eighth(body):
        if len(server.requests) == 8:
            size = (cli.folder / "b.db-wal").stat().st_size
            resource.prlimit(cli.started[-1].pid, resource.RLIMIT_FSIZE, (size, size))
        return scripted(body)

    with FakeServer(fill_up_at_the_eighth) as server:
        done = cli("run", *FAIR, "--base-url", server.url, "--out", "b.db", status=1)
        [line] = done.stderr.splitlines()
        assert "could not be written" in line
        assert cli.json_of("resume", "b.db")["state_hash"] == unbroken["state_hash"]
    assert len(server.requests) == unbroken["model_calls"]


def test_output_to_a_full_disk_gets_one_line(cli):
    cli.warm = None
    with open("/dev/full", "w") as full:
        process = cli.start("run", cli.village(), "--ticks", 1, stdout=full, stderr=subprocess.PIPE)
    [line] = process.stderr.read().splitlines()
    assert "No space left" in line
    assert process.wait(30) == 1
