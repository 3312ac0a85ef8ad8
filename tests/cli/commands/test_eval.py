"""`townsim eval` and `townsim notes`."""

import json
import re
import signal
import threading

import pytest
from fake_server import FakeServer
from tills import cell

SUITE = """
from townsim import Entity, Task, action

class Till(Entity):
    refunded: int = 0

    @action
    def refund(self, cents: int) -> None:
        if cents <= 0:
            raise ValueError("refund at least one cent")
        self.refunded += cents

def setup(rt):
    print("setting up")
    rt.inject("till", Till())

def tasks(seed):
    checks = {"refunded": lambda till: till.refunded == 5 + seed}
    return [Task(name="t", setup=setup, turns="Go.", checks=checks, solution="till.refund(5)")]
"""
OWN = ("eval", "tills.py", "--interface", "code", "--backend", "inline")


@pytest.fixture(autouse=True)
def suite_file(cli):
    (cli.folder / "tills.py").write_text(SUITE)


def test_with_no_model_the_table_is_labelled_as_the_cost_of_each_interface(cli):
    output = cli("eval", "--only", "shop-express-tiny", "--out", "t.jsonl").stdout
    assert "the cost of each interface, not a model's skill" in output
    rows = re.findall(r"reference +(\w+) +1 +100% +1.00 +([\d.]+) +([\d,]+)", output)
    assert [row[:2] for row in rows] == [("tools", "5.0"), ("stateless", "4.0"), ("code", "4.0")]
    tools, stateless, code = (int(row[2].replace(",", "")) for row in rows)
    assert re.search(rf"all +{1 - code / tools:.0%} +{1 - code / stateless:.0%}", output)
    assert "CaveAgent 28%" in output
    assert len((cli.folder / "t.jsonl").read_text().splitlines()) == 3


def test_a_reference_solution_that_fails_is_named_and_fails_the_command(cli):
    output = cli(*OWN, "--seed", 1, "--repeats", 2, status=1).stdout
    assert 'not "refunded"; answered (2 times)' in output


def test_a_model_is_scored_and_learns_a_note_that_a_person_rolls_back(cli):
    def model(body):
        system, *talk = (message["content"] for message in body["messages"])
        if "Write a note" in system:
            return "Give \x1b[2Jcents above zero."
        return cell(f"till.refund({5 * ('Note:' in system)})") if len(talk) == 1 else "Done."

    with FakeServer(model) as server:
        flags = ("--model", "fake", "--base-url", server.url, "--notes", "n.yaml", "--learn")
        result = cli.json_of(*OWN, *flags, "--repeats", 2)
    [row], [note] = result["summary"], result["notes"]
    assert (row["model"], row["pass_k"], row["api_errors"]) == ("fake", {"1": 0, "2": 0}, 2)
    assert (note["status"], note["author"], result["model_calls"]) == ("shown", "fake", 9)
    output = cli("notes", "n.yaml", "--roll-back", "Till.refund").stdout
    assert output.startswith("Till.refund@1 rolled back")
    assert "\x1b" not in output


def test_ctrl_c_keeps_the_episodes_that_had_ended(cli):
    asked, release = threading.Event(), threading.Event()

    def model(body):
        if len(server.requests) > 1:
            asked.set()
            release.wait(60)
        return "No."

    with FakeServer(model) as server:
        flags = ("--model", "fake", "--base-url", server.url, "--repeats", 3, "--parallel", 1)
        command = cli.start(*OWN, *flags, "--out", "t.jsonl", "--json")
        assert asked.wait(60)
        command.send_signal(signal.SIGINT)
        output, _ = command.communicate(timeout=60)
        release.set()
    result = json.loads(output)
    assert (command.returncode, result["status"], len(result["episodes"])) == (1, "stopped", 1)
    assert json.loads((cli.folder / "t.jsonl").read_text())["reward"] == 0


def test_an_existing_file_is_kept_unless_there_is_something_to_put_in_its_place(cli):
    (cli.folder / "t.jsonl").write_text("mine")
    assert "--overwrite" in cli.mistake(*OWN, "--out", "t.jsonl")
    assert "json" in cli.mistake(*OWN, "--interface", "json", "--out", "t.jsonl", "--overwrite")
    assert (cli.folder / "t.jsonl").read_text() == "mine"
