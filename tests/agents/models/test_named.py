"""Models files, and where keys go when a run is carried on. The servers are loopback fakes."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from asking import ask
from fake_server import FakeServer, error

from townsim import (
    Budget,
    Character,
    Experiment,
    ModelUnavailable,
    OpenAIModel,
    Simulation,
    UsageError,
    World,
    interview,
    load_models,
)
from townsim.agents.models.spec import RecordedModel

PASS = "```python\npass\n```"
# Not written out, since a run stores the source of its world, which is this file.
USUAL, OTHER, GATE, TYPED = (f"secret-number-{i}" for i in range(4))


class Room(World):
    people: list[Character] = []

    def setup(self, agents: int) -> None:
        self.people = [Character(name=f"p{i}") for i in range(agents)]


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name in os.environ:
        if name.startswith(("OPENAI_", "ANTHROPIC_", "TOWNSIM_MODELS")):
            monkeypatch.delenv(name)
    for name, value in {"OPENAI_API_KEY": USUAL, "OTHER_KEY": OTHER, "GATE_KEY": GATE}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def one():
    with FakeServer(lambda body: PASS) as server:
        yield server


two = one


def models(text):
    Path("models.toml").write_text(text)
    return load_models("models.toml")


def record(model, agents=1):
    with Simulation(Room, agents=agents, model=model, backend="inline", out="a.db") as sim:
        return sim.run(1)


def resume():
    with Simulation.resume("a.db", backend="inline") as sim:
        return sim.run(1)


def sent(server):
    """The secrets that a server has received since this was last asked."""
    text = repr([list(headers.items()) for headers in server.headers])
    assert server.headers
    server.headers.clear()
    return {secret for secret in (USUAL, OTHER, GATE) if secret in text}


def edit_spec(change, **settings):
    with closing(sqlite3.connect("a.db")) as db, db:
        [(stored,)] = db.execute("SELECT value FROM settings WHERE name = 'models'")
        specs = json.loads(stored)
        change(specs["Character"])
        for name, value in {"models": specs, **settings}.items():
            db.execute("UPDATE settings SET value = ? WHERE name = ?", (json.dumps(value), name))


def test_each_server_gets_its_own_secrets_again_and_the_file_holds_none(one, two, caplog):
    named = models(f"""
        [gated]
        model = "m1"
        base_url = "{one.url}"
        key_variable = "OTHER_KEY"
        header_variables = {{X-Gate = "GATE_KEY"}}
        temperature = 0.25
        reasoning_effort = "low"
        extra_body = {{top_k = 5}}
        prices = "openai/gpt-4.1"

        [local]
        base_url = "{two.url}"
        prices = {{input = 0, output = 0}}

        [unused]
        key_variable = "NO_SUCH_KEY"
    """)

    def fork():
        with Simulation.fork("a.db", 1, backend="inline") as sim:
            assert sim.run(1).cost > 0

    for play in (
        lambda: record({"p0": named["gated"], "p1": named["local"]}, agents=2),
        fork,
        resume,
        lambda: interview("a.db", "Why?", backend="inline"),
    ):
        play()
        assert (sent(one), sent(two)) == ({OTHER, GATE}, set())
    bodies = {
        (b["model"], b["temperature"], b["reasoning_effort"], b["top_k"]) for b in one.requests
    }
    assert bodies == {("m1", 0.25, "low", 5)}
    stored = Path("a.db").read_bytes()
    assert b"OTHER_KEY" in stored
    assert not any(secret.encode() in stored for secret in (USUAL, OTHER, GATE))
    assert not caplog.records
    with pytest.raises(UsageError, match=r"\[unused\]: .* NO_SUCH_KEY is not set"):
        named["unused"]


@pytest.mark.parametrize(
    ("key", "again"), [(None, {USUAL}), ("", set()), (OTHER, {OTHER}), (TYPED, set())]
)
def test_a_program_s_model_resumes_with_the_key_that_it_had_or_none(one, key, again):
    record(OpenAIModel("m", base_url=one.url, api_key=key, headers={"X-Token": TYPED}))
    assert TYPED.encode() not in Path("a.db").read_bytes()
    sent(one)
    resume()
    assert sent(one) == again


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: None,
        lambda spec: spec["key"].update(variable="OTHER_KEY"),
        lambda spec: spec.pop("key"),
        lambda spec: spec.update(headers={"X-Gate": {"variable": "GATE_KEY"}}),
        lambda spec: spec.update(connection={"api_key": None, "headers": {"a": GATE}}),
    ],
)
def test_a_file_that_names_another_server_gets_no_secret(one, two, change, monkeypatch):
    record(OpenAIModel("m", base_url=one.url))
    edit_spec(lambda spec: (spec.update(base_url=two.url), change(spec)))
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"x-ambient: {GATE}")
    monkeypatch.setenv("OPENAI_ORG_ID", OTHER)
    resume()
    assert sent(two) == set()


def test_a_new_key_goes_to_a_server_once_the_user_has_named_it(monkeypatch, caplog):
    with FakeServer([PASS, error(401, "who are you?"), PASS]) as server:
        record(OpenAIModel("m", base_url=server.url, api_key="someone-else's-key"))
        with pytest.raises(ModelUnavailable, match="No key was sent.*--base-url"):
            resume()
        assert sent(server) == set()
        assert f"no key is sent to {server.url}" in caplog.text
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        resume()
        assert sent(server) == {USUAL}


@pytest.mark.parametrize(
    ("provider", "url", "usual"),
    [
        ("openai", "https://api.openai.com/v1", True),
        ("anthropic", "https://api.anthropic.com", True),
        ("bedrock", "https://bedrock-runtime.eu-west-1.amazonaws.com", True),
        ("anthropic", "https://api.openai.com/v1", False),
        ("openai", "http://api.openai.com/v1", False),
        ("openai", "https://api.openai.com.example/v1", False),
        ("openai", "https://api.openai.com@example.invalid/v1", False),
        ("azure", "https://example.openai.azure.com", False),
    ],
)
def test_only_a_provider_s_own_server_gets_its_usual_key_unproven(provider, url, usual):
    """This only decides. Nothing is sent."""
    key = {"variable": "OTHER_KEY", "digest": "0"}
    spec = {"name": "m", "settings": {}, "provider": provider, "base_url": url, "key": key}
    assert RecordedModel(spec).access().key == (None if usual else "")


def test_someone_else_s_prices_do_not_count_where_your_key_pays(monkeypatch):
    spec = models("[own]\nprices = {input = 0, output = 0}")["own"].spec
    assert RecordedModel(spec).prices == {"input": 0, "output": 0}
    monkeypatch.setenv("OPENAI_API_KEY", OTHER)
    assert RecordedModel(spec).prices is None


def test_a_run_of_format_1_names_the_server_before_it_gets_the_key(one, caplog):
    record(OpenAIModel("m", base_url=one.url, api_key=""))
    edit_spec(lambda spec: spec.pop("key"), rules=1)
    resume()
    assert sent(one) == {USUAL}
    assert f"OPENAI_API_KEY will be sent to {one.url}" in caplog.text


def test_one_run_mixes_providers_and_resumes(one, monkeypatch):
    pytest.importorskip("pydantic_ai")
    from fake_providers import Anthropic, Turn

    monkeypatch.setenv("ANTHROPIC_API_KEY", USUAL)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", USUAL)
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", f"x-ambient: {GATE}")
    with Anthropic([Turn(PASS)] * 3) as claude:
        named = models(f"""
            [claude]
            provider = "anthropic"
            model = "{claude.name}"
            base_url = "{claude.root}"
            key_variable = "OTHER_KEY"
            prices = "anthropic/claude-sonnet-4-5"

            [local]
            base_url = "{one.url}"
            prices = {{input = 0, output = 0}}
        """)
        each = (10 * 3 + 60 * 0.3 + 30 * 3.75 + 50 * 15) / 1e6
        first = record({"p0": named["claude"], "p1": named["local"]}, agents=2)
        assert (first.cost, resume().total_usage.cost) == pytest.approx((each, 2 * each))
        assert sent(claude) - {GATE} == {OTHER}
        monkeypatch.delenv("OTHER_KEY")
        resume()
        assert (sent(claude), sent(one)) == (set(), set())


def test_a_plan_takes_named_models_and_goes_on_after_a_key_has_changed(one, two, monkeypatch):
    models(f"""
        [a]
        base_url = "{one.url}"
        key_variable = "OTHER_KEY"
        prices = {{input = 1, output = 1}}
        [b]
        base_url = "{two.url}"
        prices = {{input = 2, output = 2}}
    """)
    plan = {"models": "models.toml", "sweep": {"model": ["a", "b"]}, "agents": 1, "ticks": 2}
    Experiment(Room, seeds=1, **plan).run("out", backend="inline")
    assert (sent(one), sent(two)) == ({OTHER}, set())
    monkeypatch.setenv("OTHER_KEY", GATE)
    more = Experiment(Room, seeds=2, budget=Budget(cost=1), **plan)
    expected = more.estimate("out")
    trials = more.run("out", backend="inline").trials
    assert sent(one) == {GATE}
    prices = [round(trial.cost / trial.tokens * 1e6, 6) for trial in trials]
    assert sorted(prices) == [1, 1, 2, 2]
    assert expected.cost == pytest.approx(sum(t.cost for t in trials if t.seed == 1), rel=0.05)
    spent = Budget(cost=sum(trial.cost for trial in trials))
    results = Experiment(Room, seeds=3, budget=spent, **plan).run("out", backend="inline")
    assert [trial.status for trial in results.trials].count("stopped") == 2


def test_a_file_s_model_ignores_the_server_in_the_environment(one, two, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", two.url)
    named = models(f'[hosted]\nkey_variable = "OTHER_KEY"\n[local]\nbase_url = "{one.url}"')
    assert named["hosted"].base_url == "https://api.openai.com/v1"
    ask(named["local"])
    assert (sent(one), two.requests) == (set(), [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no model"),
        ("[a", "not valid TOML"),
        ('model = "m"', "no table"),
        ('[a]\napi_key = "sk-pasted"', "holds no key"),
        ('[a]\nkey_variable = "sk-pasted"', "name of an environment variable"),
        ('[a]\nkey_variable = "sk_pasted"', "is not set"),
        ('[a]\nheader_variables = {A = "sk-pasted"}', "not their values"),
        ("[a]\ntemprature = 1", "Did you mean temperature"),
        ('[a]\nmax_tokens = "9"', "max_tokens"),
        ("[a]\ntemperature = -1", "temperature must be"),
        ('[gpt-4.1]\nmodel = "m"', r'write \["gpt-4.1"\]'),
        ('[a]\nprovider = "claude"', "anthropic"),
        ('[a]\nbase_url = "localhost"', "not a URL"),
        ("[a]\nprices = {input = 1}", "output"),
        ("[a]\nprices = {input = nan, output = 1}", "prices are numbers"),
        ('[a]\nprices = "openai/none"', "price table has no"),
    ],
)
def test_a_mistake_in_a_models_file_is_named_and_shows_no_key(text, cause):
    with pytest.raises(UsageError, match=f"models.toml.*{cause}") as raised:
        models(text)["a"]
    assert "pasted" not in str(raised.value)
