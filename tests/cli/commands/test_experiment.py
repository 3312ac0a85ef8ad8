"""`townsim experiment`, as it is typed."""

import asyncio
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fake_server import FakeServer, completion

GIVE = "```python\nme.give(village.farmers[0], 1)\n```"
KEY = "sk-only-in-the-environment"
CLUSTER = """
import json, os, sys
from townsim.runtime.backends.ray_start import connect
address = connect().get_runtime_context().gcs_address
print(json.dumps([address, os.environ["RAY_AUTH_TOKEN"]]), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cluster(cli):
    """A Ray in another process, which knows nothing of the test's folder or its key."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], cwd="/", env=cli.env, **pipes) as host:
        address, token = json.loads(host.stdout.readline())
        cli.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        yield address


def test_a_shipped_plan_gives_a_table_and_a_page(cli):
    flags = ["--seeds", 2, "--set", "catch=20", "--backend", "inline"]
    done = cli("experiment", "commons", *flags)
    assert "Players: rule-based. Expect no model calls." in done.stdout
    assert "efficiency baseline 2 0.167 [0.167, 0.167]" in " ".join(done.stdout.split())
    assert "With fewer than 10 seeds" in done.stdout
    assert "[8/8] newcomer, seed 1: finished" in done.stderr
    assert "runs/commons/report.html" in done.stdout and Path("runs/commons/report.html").exists()
    assert "one trial's file" in cli.mistake("interview", "runs/commons", "Why?")


def test_a_typo_is_one_line_and_leaves_no_folder(cli):
    Path("plan.toml").write_text('world = "commons"\n[conditions.a]\nmodle = "x"')
    assert "Did you mean model?" in cli.mistake("experiment", "plan.toml")
    assert not Path("runs").exists()


def test_a_users_world_runs_on_a_cluster_and_the_key_is_written_nowhere(cli, cluster):
    cli.village(
        "from helper import START\nVillage.metrics = lambda w: {'x': START}", "s/village.py"
    )
    Path("s/helper.py").write_text("START = 41")
    Path("s/plan.toml").write_text(
        'world = "village.py"\nseeds = 1\nticks = 2\nagents = 2\n'
        '[conditions.rules]\n[conditions.played]\nmodel = "fake"\n'
    )
    with FakeServer(lambda body: GIVE) as server:
        cli.env |= {"OPENAI_API_KEY": KEY}
        url = f"{server.url}?token={KEY}"
        told = cli.json_of("experiment", "s/plan.toml", "--address", cluster, "--base-url", url)
    assert (told["status"], told["expected_calls"], told["model_calls"]) == ("finished", 4, 4)
    assert [row["mean"] for row in told["summary"]] == [41, 41]
    assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
    written = [path for path in Path(told["folder"]).rglob("*") if path.is_file()]
    assert len(written) > 8 and not [path for path in written if KEY.encode() in path.read_bytes()]


def test_ctrl_c_stops_at_once_and_the_same_command_carries_on(cli):
    cli.village()
    Path("plan.toml").write_text('world = "village.py"\nseeds = 1\nticks = 4\nagents = 1')

    async def stalls_once(body):
        if len(server.requests) == 3:
            await asyncio.sleep(600)
        return GIVE

    with FakeServer(stalls_once) as server:
        command = ["experiment", "plan.toml", "--model", "fake", "--base-url", server.url]
        command += ["--backend", "inline"]
        first = cli.start(*command)
        while len(server.requests) < 3 and first.poll() is None:
            time.sleep(0.05)
        first.send_signal(signal.SIGINT)
        out, err = first.communicate(timeout=60)
        assert first.returncode == 1 and "interrupted" in err and "run the command again" in err
        assert "Expect about 4 model calls" in out
        told = cli.json_of(*command)
    assert (told["expected_calls"], told["model_calls"], told["total_calls"]) == (2, 2, 4)


def test_figures_of_a_model_that_was_always_cut_off_come_with_a_warning(cli):
    flags = ["--seeds", 1, "--agents", 1, "--ticks", 1, "--backend", "inline", "--model", "fake"]
    Path("plan.toml").write_text('world = "commons"')
    with FakeServer(lambda body: completion("Well, I", finish_reason="length")) as server:
        said = cli("experiment", "plan.toml", *flags, "--base-url", server.url).stderr
    assert "no agent ever acted" in said and "3 calls ran out of tokens" in said
