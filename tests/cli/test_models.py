"""The model flags, against a scripted server and, where one is set, a real model."""

import json
import os
import socket

import pytest
from fake_server import FakeServer, completion, error

from townsim import Run

GIVE = "```python\nme.give(world.farmers[0], 1)\n```"
BASE_URL = os.environ.get("TOWNSIM_TEST_BASE_URL")


def village(cli, server, agents=3, ticks=2):
    return [cli.village(), "--agents", agents, "--ticks", ticks, "--base-url", server.url]


def test_a_model_plays_everyone_with_the_settings_given(cli):
    flags = ["--model", "org/m:q=4", "--temperature", 0.5, "--reply-tokens", 77]
    with FakeServer(lambda body: GIVE) as server:
        result = cli.json(*village(cli, server), *flags)
    sent = {(body["model"], body["temperature"], body["max_tokens"]) for body in server.requests}
    assert sent == {("org/m:q=4", 0.5, 77)}
    assert result["model_calls"] == len(server.requests) == 6
    assert (result["metrics"], result["rule_based"]) == ({"richest": 14}, 0)
    assert result["tokens"] > 0


REFEREED = """
    import townsim

    class Refereed(Village):
        def turn(self, round):
            return self.farmers[:1]

        def step(self):
            if townsim.llm_query("Is the last farmer ruined?", bool):
                townsim.retire(self.farmers[-1])
"""


def test_the_world_has_a_model_of_its_own_which_a_resume_keeps(cli):
    world = f"{cli.village(REFEREED)}:Refereed"
    with FakeServer(lambda body: "true" if body["model"] == "ref" else GIVE) as server:
        flags = ["--model", "m", "--model", "world=ref", "--base-url", server.url, "--out", "r.db"]
        said = cli("run", world, "--agents", 3, "--ticks", 1, "--max-rounds", 2, *flags).stdout
        cli("resume", "r.db", "--ticks", 1, "--model", "other", "--backend", "inline")
    assert [body["model"] for body in server.requests] == ["m", "m", "ref", "other", "other", "ref"]
    for words in ("ref is the game master", "a tick may have 2", "after 2 rounds", " retired."):
        assert words in said


def test_models_differ_by_kind_and_character_and_the_mix_is_told(cli):
    with FakeServer(lambda body: GIVE) as server:
        flags = village(cli, server, ticks=1)
        cli.village("""
            class Baker(Farmer):
                pass

            class Mixed(Village):
                def setup(self, agents):
                    self.farmers = [Farmer(name="Al"), Farmer(name="Bo"), Baker(name="Cy")]
        """)
        out = cli("run", *flags, "--model", "Baker=a/b:1", "--model", "Bo=lr=3").stdout
        assert "Did you mean Baker?" in cli.mistake("run", *flags, "--model", "Bakr=m")
    assert sorted(body["model"] for body in server.requests) == ["a/b:1", "lr=3"]
    assert "lr=3 plays Bo. a/b:1 plays Cy. Rule-based: Al." in out


def test_only_a_model_that_was_cut_off_while_reasoning_gets_longer_replies(cli):
    def reply(body):
        if body["model"] == "rambler":
            return completion("and then " * 9, finish_reason="length")
        if body["max_tokens"] < 1000:
            return completion("<think>Let me see", finish_reason="length")
        return GIVE

    flags = ["--model", "farmer0=rambler", "--model", "farmer1=thinker", "--max-steps", 1]
    with FakeServer(reply) as server:
        result = cli("run", *village(cli, server, agents=2), *flags, "--json")
    for name, lengths in {"rambler": [400, 400], "thinker": [400, 8192, 8192]}.items():
        assert [b["max_tokens"] for b in server.requests if b["model"] == name] == lengths
    summary = json.loads(result.stdout)
    assert (summary["cells"], summary["problems"], summary["model_calls"]) == (2, 2, 5)
    assert "2 calls ran out of tokens" in result.stderr


def test_an_unreachable_server_is_a_mistake(cli):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/v1"
        assert "cannot reach" in cli.mistake("run", "town", "--model", "m", "--base-url", url)


def test_a_server_that_refuses_every_call_is_a_mistake(cli):
    with FakeServer(lambda body: error(400, "no chat template")) as server:
        line = cli.mistake("run", *village(cli, server, ticks=48), "--model", "m")
    assert "no chat template" in line
    assert len(server.requests) < 20


def test_a_server_that_is_lost_later_stops_the_run(cli):
    script = [GIVE, error(400, "filtered"), GIVE, error(401, "revoked")]
    with FakeServer(script) as server:
        result = cli.json(*village(cli, server, agents=1, ticks=9), "--model", "m", status=1)
    assert (result["status"], result["ticks"], result["problems"]) == ("stopped", 3, 1)
    assert "revoked" in result["reason"]


def test_show_prompt_prints_what_would_be_sent_and_needs_no_server(cli):
    flags = [cli.village(), "--agents", 1, "--ticks", 1, "--model", "m", "--interface", "choice"]
    shown = cli("run", *flags, "--show-prompt", "farmer0").stdout
    assert not list(cli.folder.rglob("*.db"))
    with FakeServer(lambda body: "{}") as server:
        cli.json(*flags, "--base-url", server.url)
    first = server.requests[0]
    assert all(message["content"] in shown for message in first["messages"])
    schema = json.loads(shown.partition("--- schema ---")[2])
    assert schema == first["response_format"]["json_schema"]["schema"]


@pytest.mark.skipif(not BASE_URL, reason="set TOWNSIM_TEST_BASE_URL and TOWNSIM_TEST_MODEL")
@pytest.mark.parametrize(("interface", "ticks"), [("code", 1), ("choice", 3)])
def test_a_real_model_lives_in_the_town(cli, interface, ticks):
    town = ["town", "--agents", 2, "--ticks", ticks]
    flags = ["--model", os.environ["TOWNSIM_TEST_MODEL"], "--interface", interface]
    if interface == "code":  # a small model on one core writes a few tokens a second
        flags += ["--max-steps", 1, "--reply-tokens", 16]
    result = cli.json(*town, *flags, "--base-url", BASE_URL, "--backend", "ray", timeout=1500)
    print(result)
    assert (result["status"], result["ticks"], result["rule_based"]) == ("finished", ticks, 0)
    assert result["model_calls"] >= 2 * ticks
    assert result["tokens"] > 0
    if interface == "choice":
        with FakeServer(lambda body: "I do nothing.") as server:
            idle = cli.json(*town, *flags, "--base-url", server.url)
        assert {cell["code"] for cell in Run.open(cli.folder / idle["run_file"]).cells()} == {
            "pass"
        }
        assert result["cells"] > result["failed_cells"]
        assert result["state_hash"] != idle["state_hash"]


def test_a_director_steers_a_rule_based_world_also_after_a_resume(cli):
    with FakeServer(lambda body: "```python\nworld.farmers[0].coins += 100\n```") as server:
        flags = [*village(cli, server), "--model", "director=m", "--out", "a.db"]
        assert "needs --direct GOAL" in cli.mistake("run", *flags)
        assert "needs --model" in cli.mistake("run", cli.village(), "--direct", "Riches")
        out = cli("run", *flags, "--direct", "Riches", "--direct-every", 2).stdout
        assert "m is the director." in out
        resumed = json.loads(cli("resume", "a.db", "--ticks", 1, "--json").stdout)
    assert (resumed["model_calls"], len(server.requests)) == (1, 2)
    assert resumed["metrics"]["richest"] > 200
