"""`townsim check`, against scripted replies from a server on loopback."""

import json
from pathlib import Path

from fake_server import FakeServer, completion, error

PAGES = {"/v1/models": {"data": [{"id": "m", "max_model_len": 16_384}]}}
COLOUR = '{"colour": "ultramarine-7"}'
CALL = {"id": "a", "function": {"name": "open_door", "arguments": '{"number": 7}'}}


def test_a_capable_model_is_described(cli):
    script = [
        completion("ready", reasoning_content="hm"),
        COLOUR,
        completion(None, tool_calls=[CALL], reasoning_content="door"),
        "A goat.",
        "```python\nfinish(sum(prices))\n```",
    ]
    with FakeServer(script, pages=PAGES) as server:
        out = cli("check", "--model", "m", "--base-url", server.url).stdout
    assert [" ".join(line.split()) for line in out.splitlines()[1:8]] == [
        "Answers yes",
        "Window 16,384 tokens",
        "Reasons yes",
        "Counts tokens yes",
        "JSON schemas enforced",
        "Tool calls yes",
        "Writes a cell yes",
    ]
    assert out.endswith(f"--model m --base-url {server.url} --interface code\n")
    assert server.requests[3]["messages"][1]["reasoning_content"] == "door"


def test_a_weak_model_is_sent_to_the_menu(cli):
    no_schema = error(400, "response_format json_schema is unavailable")
    script = ["ready", no_schema, COLOUR, error(400, "no tools here"), "It is 3.", "It is 3!"]
    with FakeServer(script) as server:
        result = cli.json_of("check", "--model", "m", "--base-url", server.url)
    [found] = result["models"]
    assert (found["window"], found["reasons"], found["schemas"]) == (None, False, "followed")
    assert (found["tools"], found["writes_cells"]) == (False, False)
    assert "no tools here" in found["problems"]["tools"]
    assert result["flags"].endswith("--interface choice")


def test_a_refused_key_ends_the_check(cli):
    with FakeServer([error(401, "no such key")]) as server:
        done = cli("check", "--model", "m", "--base-url", server.url, "--json", status=1)
    [found] = json.loads(done.stdout)["models"]
    assert (found["answers"], found["tools"]) == (False, None)
    assert "no such key" in found["problems"]["answers"]
    assert "--model" in cli.mistake("check")


def test_a_models_file_with_no_choice_has_its_names_listed(cli):
    Path("models.toml").write_text("[fast]\n[careful]\n")
    assert "one of: fast, careful" in cli.mistake("check", "--models", "models.toml")
