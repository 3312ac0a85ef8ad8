"""`--models`, costs in the terminal, and the question before a key is sent. Servers are fakes."""

import json
import sqlite3
from contextlib import closing

import pytest
from fake_server import FakeServer, completion

PASS = "```python\npass\n```"
KEY = "secret-of-the-test"


@pytest.fixture
def server():
    usage = {"prompt_tokens": 900, "completion_tokens": 100}
    with FakeServer(lambda body: completion(PASS, usage=usage)) as server:
        yield server


def write_models(cli, server):
    (cli.folder / "m.toml").write_text(f"""
        [dear]
        model = "m1"
        base_url = "{server.url}"
        headers = {{X-Title = "village"}}
        max_tokens = 77
        prices = {{input = 100, output = 100}}
        [unpriced]
        base_url = "{server.url}"
    """)
    return ["--models", "m.toml"]


def test_named_models_play_and_a_budget_covers_the_resumes(cli, server):
    flags = [cli.village(), "--agents", 2, "--ticks", 9, *write_models(cli, server)]
    assert "Did you mean dear?" in cli.mistake("run", *flags, "--model", "deer")
    mixed = [*flags, "--model", "dear", "--model", "farmer1=unpriced"]
    assert "price of unpriced is unknown" in cli.mistake("run", *mixed, "--max-cost", 1)
    out = cli("run", *mixed, "--ticks", 1).stdout
    assert all(part in out for part in ("unknown price", "cost unknown", "dear plays farmer0"))
    assert {(b["model"], b["max_tokens"]) for b in server.requests} == {
        ("m1", 77),
        ("unpriced", 400),
    }

    limit = ["--max-cost", 0.85, "--whole-run", "--out", "a.db"]
    stopped = cli("run", *flags, "--model", "dear", *limit, status=1)
    assert "12 more model calls" in stopped.stdout
    assert "cost 0.80" in stopped.stdout
    again = cli.json_of("resume", "a.db", status=1)
    assert (again["cost"], again["total_cost"]) == (0, pytest.approx(0.8))
    done = cli.json_of("resume", "a.db", "--models", "m.toml", "--max-cost", 9, "--whole-run")
    assert (done["cost"], done["total_cost"]) == pytest.approx((1, 1.8))
    assert server.headers[-1]["X-Title"] == "village"
    asked = cli.json_of("interview", "a.db", "Why?", "--agent", "farmer0", "--models", "m.toml")
    assert asked["cost"] == pytest.approx(0.1 * asked["model_calls"])


def test_an_evaluation_shows_each_model_s_cost(cli, server):
    flags = ["--model", "dear", "--model", "unpriced", "--interface", "code", "--max-steps", 1]
    task = json.loads(cli("eval", "--list", "--json").stdout)["tasks"][0]["name"]
    result = cli.json_of("eval", "--only", task, *flags, *write_models(cli, server))
    dear, unpriced = result["summary"]
    assert (dear["cost"], unpriced["cost"]) == (pytest.approx(dear["tokens"] / 1e4), None)
    assert {body["max_tokens"] for body in server.requests} == {77, 8_192}


def test_a_terminal_asks_before_a_key_goes_to_the_server_of_a_format_1_run(cli, server):
    flags = ["--agents", 1, "--ticks", 1, "--model", "m", "--base-url", server.url]
    cli("run", cli.village(), *flags, "--out", "a.db")
    with closing(sqlite3.connect(cli.folder / "a.db")) as db, db:
        db.execute("UPDATE settings SET value = '1' WHERE name = 'rules'")
        db.execute(
            "UPDATE settings SET value = json_remove(value, '$.Character.key') "
            "WHERE name = 'models'"
        )
    cli.env["OPENAI_API_KEY"] = KEY
    resume = ["resume", "a.db", "--ticks", 1, "--backend", "inline", "--pace", 0]
    for answer in "ny":
        terminal = cli.terminal(*resume).answer("Send OPENAI_API_KEY there?", f"{answer}\n")
        assert server.url in terminal.finish().text()
        assert (KEY in server.headers[-1]["Authorization"]) == (answer == "y")
    assert "OPENAI_API_KEY" not in cli(*resume).stderr
    assert KEY in server.headers[-1]["Authorization"]
