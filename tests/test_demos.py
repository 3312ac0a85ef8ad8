"""Every demo runs from any folder, with no key and with a model's server."""

import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from fake_server import FakeServer
from sample_worlds import code

from townsim import ScriptedModel

FOLDER = Path(__file__).parents[1] / "demos"
DEMOS = sorted(path.name for path in FOLDER.glob("*.py") if path.name != "common.py")


@functools.cache
def output_of(demo, *options):
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI_", "RAY_"))}
    with tempfile.TemporaryDirectory() as elsewhere:
        command = [sys.executable, FOLDER / demo, *options]
        done = subprocess.run(
            command, cwd=elsewhere, env=env, input="", capture_output=True, text=True
        )
        left = [path.name for path in Path(elsewhere).rglob("*") if path.is_file()]
    assert [name for name in left if name not in done.stdout] == []
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("demo", DEMOS)
def test_with_no_model_a_demo_says_what_its_agents_are(demo):
    assert re.match("The agents are (scripted|rule-based)", output_of(demo))


@pytest.mark.parametrize("demo", DEMOS)
def test_a_demo_takes_a_model(demo):
    with FakeServer(lambda body: code("finish()")) as server:
        output = output_of(demo, "--model", "fake", "--base-url", server.url)
    assert {request["model"] for request in server.requests} == {"fake"}
    assert "scripted" not in output
    if demo == "data_team.py":
        assert "Plain functions did these in the agents' place: analyst, " in output


def test_the_editor_gets_a_headline_and_the_table_is_handed_over_once_it_is_clean():
    assert "editor (finished): 'Town divided over bread'" in output_of("meta_agent.py")
    refused, _, rest = output_of("handoff.py").partition("handed over")
    assert "'price' is str" in refused and "still has: [2.5, 4.0, 3.5]" in rest


def test_the_storm_sends_people_to_shelter_and_the_new_kitchen_is_used_at_once():
    output = output_of("storm.py")
    before, during, _ = map(int, re.findall(r"(\d+)% sheltered", output))
    assert before < during == 100
    assert "The kitchen served 4" in output
    assert "failed" not in output


def test_mesa_s_model_resumes_replays_explains_a_move_and_forks():
    output = output_of("schelling.py")
    assert "Its replay matches." in output
    assert re.search(r"Why SchellingAgent#\d+\.cell\? In tick \d, (ada|bo|cy) ran me.move", output)
    assert re.search(r"tick 2: \d\d% → 100% happy", output)
    assert re.search(r"_mesa_cell: <city.model.grid._cells\[.*?> → <city.model.grid", output)
    assert max(map(len, output.splitlines())) < 150


def test_only_the_branch_that_was_warned_takes_shelter():
    output = output_of("what_if.py")
    assert "with no change, it ends in the same state" in output
    rows = re.findall(r"(\d+)% +(\d+)% .* (same|differs)", output)
    assert [state for *_, state in rows] == ["same"] * 3 + ["differs"] * 7
    assert int(rows[-1][0]) < int(rows[-1][1])


def test_each_shopper_s_cart_and_conversation_outlive_the_process():
    before, after = output_of("shoppers.py").split("killed")
    assert re.findall(r"Process \d+", before) != re.findall(r"Process \d+", after)
    assert re.findall(r"Cart: (.*)", after) == ["['tea', 'tea']", "['bread', 'bread']"]
    assert "private" in after


def test_the_analysis_gives_native_objects_from_a_prompt_that_does_not_grow(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    from data_analysis import SCRIPT, analyse

    prompts = []
    for rows in (1_000, 1_000_000):
        model = ScriptedModel(SCRIPT)
        _, (table, chart) = analyse(model, rows)
        assert list(table.value.good) == ["bread", "fish", "tea"]
        assert [bar.get_height() for bar in chart.value.axes[0].patches] == list(
            table.value.revenue
        )
        prompts.append(re.sub(r"[\d,]+", "0", str(model.requests[0].messages)))
    assert prompts[0] == prompts[1]


def test_the_long_document_is_searched_from_code():
    assert "Found: [1871, 1902, 1958]" in output_of("long_document.py")


def test_a_skill_is_used_and_a_saved_one_serves_a_later_run():
    output = output_of("skill.py")
    assert "packer (finished): 9.5" in output
    assert "editor (finished): 'storm-over-brindle'" in output


def test_an_mcp_servers_rows_are_counted_in_code():
    output = output_of("mcp_tools.py")
    assert "2000 loans" in output
    assert "clerk (finished): 'Harbour'" in output


def test_the_data_team_is_killed_and_resumes_to_predictions_with_no_call_made_twice():
    before, after = output_of("data_team.py").split("The process is killed")
    assert "analyst: rejected, as the reviewer critic says: Leave out in_lifeboat" in before
    assert "Approval" not in before and "predict" not in before
    reused = re.findall(r"(\S+): reused", after)
    assert {"analyst", "analyst:review"} <= set(reused)
    assert set(re.findall(r"(\S+): passed", before)) == set(reused)
    assert after.index("Approval: may") < after.index("lead: passed") < after.index("predict:")
    assert "Of 8 calls for a reply, this process made 1." in after
    assert int(re.search(r"right about (\d+)% of 200 new", after)[1]) >= 75  # 62% died
    assert "predictions.csv" in after and "figure-1.png" in after
    assert "Plain functions" not in after
