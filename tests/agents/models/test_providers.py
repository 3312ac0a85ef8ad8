"""Each provider's own API, against a fake that checks requests with that provider's SDK types."""

import json
import os
import socket

import pytest
from asking import ask
from fake_providers import (
    CACHED,
    KEY,
    OUTPUT,
    PROMPT,
    REASONING,
    SIGNATURE,
    WRITTEN,
    Anthropic,
    Azure,
    Bedrock,
    Gemini,
    Responses,
    Turn,
    conforms,
)
from fake_server import Endless, FakeServer, Response, error

from townsim import (
    Agent,
    Character,
    ContextOverflow,
    Message,
    ModelError,
    ModelUnavailable,
    ProviderModel,
    Runtime,
    Simulation,
    UsageError,
    World,
    action,
)

pytest.importorskip("pydantic_ai")
every_api = pytest.mark.parametrize("fake", [Anthropic, Gemini, Bedrock, Azure, Responses])
TALK = (Message("system", "Be brief."), Message("user", "hi"))
SCHEMA = {
    "type": "object",
    "properties": {"go": {"type": "string", "enum": ["home"]}},
    "required": ["go"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch, tmp_path):
    for name in os.environ:
        if name.startswith(("AWS_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "AZURE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


class Miner(Character):
    gold: int = 0

    @action
    def dig(self, depth: int):
        """Dig."""
        self.gold += depth


class Mine(World):
    miner: Miner | None = None

    def setup(self, agents):
        self.miner = Miner(name="Mo")


def test_the_type_check_of_the_fakes_can_fail():
    from anthropic.types import MessageParam

    block = {"type": "thinking", "thinking": "hm", "signature": "s"}
    assert conforms({"role": "assistant", "content": [block]}, MessageParam)
    for wrong in [block | {"extra": 1}, block | {"signature": 1}, {"type": "thinking"}]:
        assert not conforms({"role": "assistant", "content": [wrong]}, MessageParam)


@every_api
@pytest.mark.parametrize("streams", [False, True])
def test_a_reply_comes_with_exact_usage(fake, streams):
    pieces = []
    with fake([Turn("hello"), Turn("hel", cut_off=True)]) as server:
        model = server.model(max_tokens=500, headers={"x-team": "red"})
        reply = ask(model, messages=TALK, on_text=pieces.append if streams else None)
        assert ask(model, on_text=[].append if streams else None).finish_reason == "length"
    assert (reply.text, reply.finish_reason, reply.notes) == ("hello", "stop", ())
    assert pieces == list("hello") * streams
    usage = reply.usage
    assert (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) == (
        PROMPT,
        CACHED,
        OUTPUT,
    )
    # Gemini charges nothing for writing to its cache, and Bedrock does not count reasoning apart.
    assert usage.cache_write_tokens == (0 if fake is Gemini else WRITTEN)
    assert usage.reasoning_tokens == (0 if fake is Bedrock else REASONING)
    assert server.headers[0]["X-Team"] == "red"
    assert any(KEY in value for value in server.headers[0].values())


@pytest.mark.parametrize(
    ("fake", "reasoning", "caching"),
    [
        (Anthropic, '"effort": "low"', "cache_control"),
        (Bedrock, '"budget_tokens"', "cachePoint"),
        (Gemini, '"LOW"', None),
        (Azure, '"effort": "low"', None),
        (Responses, '"effort": "low"', None),
    ],
)
def test_reasoning_caching_and_schemas_are_asked_for_natively(fake, reasoning, caching):
    with fake([Turn('{"go": "home"}', "hm"), Turn("a")]) as server:
        model = server.model(reasoning_effort="low", max_tokens=8192)
        reply = ask(model, messages=TALK, schema=SCHEMA)
        ask(model)
    conversation, lone_question = map(json.dumps, server.requests)
    assert (reply.text, reply.reasoning) == ('{"go": "home"}', "hm")
    assert reasoning in conversation
    assert "home" in conversation and "Reply with one JSON" not in conversation
    assert not caching or (caching in conversation and caching not in lone_question)


@every_api
def test_signed_reasoning_is_sent_back_with_tool_calls_after_a_resume_too(fake, tmp_path):
    path = tmp_path / "mine.db"
    with fake([Turn("", "hm", ("dig", {"depth": n})) for n in (1, 2, 4)]) as server:
        options = {"interface": "tools", "max_steps": 1, "backend": "inline"}
        with Simulation(Mine, model=server.model(), out=path, **options) as simulation:
            simulation.run(2)
        with Simulation.resume(path, model=server.model(), backend="inline") as simulation:
            simulation.run(1)
            assert simulation.world.miner.gold == 7
    assert [json.dumps(body).count(SIGNATURE) for body in server.requests] == [0, 1, 2]


@every_api
def test_signed_reasoning_goes_back_with_code_and_to_no_other_model(fake):
    first = Turn("```python\nx = 1\n```\nOutput: invented", "hm")
    with fake([first, Turn("Done."), Turn("Yes.")]) as server, Runtime("inline") as runtime:
        agent = Agent("ada", model=server.model(), runtime=runtime)
        assert agent.run("Set x").text == "Done."
        agent.model = server.model(name=fake.name + "-other")
        agent.run("Sure?")
    _, same, other = map(json.dumps, server.requests)
    assert SIGNATURE in same and "x = 1" in same and "invented" not in same
    assert SIGNATURE not in other and "x = 1" in other


@every_api
def test_failures_are_sorted_as_for_any_server(fake):
    def failed(status, message, **headers):
        body = (
            {"message": message}
            if fake is Bedrock
            else {"error": {"message": message, "code": status}}
        )
        return Response(body, status, headers)

    script = [
        failed(429, "slow down", **{"retry-after-ms": "1"}),
        failed(400, "reasoning.effort is not supported"),
        Turn("a"),
        failed(400, "prompt is too long"),
        failed(400, "no such luck"),
        failed(401, f"{KEY} is wrong"),
    ]
    with fake(script) as server:
        model = server.model(reasoning_effort="low")
        assert ask(model).notes == ("the server rejects reasoning_effort, so it is left out",)
        for kind in (ContextOverflow, ModelError, ModelUnavailable):
            with pytest.raises(kind) as caught:
                ask(model)
            assert type(caught.value) is kind
    assert f"*** is wrong): set {model.key_variable}" in str(caught.value)
    assert len(server.requests) == len(script)


@every_api
def test_a_server_that_is_down_is_named_at_once(fake):
    with socket.socket() as closed, fake([]) as server:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ModelUnavailable, match="cannot reach"):
            ask(server.model(base_url=f"http://127.0.0.1:{closed.getsockname()[1]}"))


@pytest.mark.parametrize("fake", [Anthropic, Gemini, Azure])
def test_an_endless_answer_is_refused(fake):
    with fake([Endless(b" " * 2**20)]) as server, pytest.raises(ModelError, match="over 16 MB"):
        ask(server.model(max_tokens=50))


def test_a_response_that_used_its_whole_cap_was_cut_off_whatever_its_status():
    with Responses([Turn("me.go(")]) as server:
        assert ask(server.model(max_tokens=OUTPUT)).finish_reason == "length"


@pytest.mark.parametrize("fake", [Anthropic, Azure, Responses])
def test_an_empty_key_withholds_the_secrets_that_an_sdk_finds_by_itself(fake, monkeypatch):
    for sdk in ("ANTHROPIC", "OPENAI"):
        monkeypatch.setenv(f"{sdk}_CUSTOM_HEADERS", "X-Gateway: hunter2\nauthorization: hunter2")
        monkeypatch.setenv(f"{sdk}_API_KEY", "hunter2")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "hunter2")
    with fake([Turn("a")]) as server:
        ask(server.model(api_key=""))
    assert "hunter2" not in str(server.headers[0])


def test_azure_falls_back_to_chat_for_a_model_without_the_responses_api():
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "a"}}
    chat = {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}
    script = [error(400, "The requested operation is unsupported."), Response(chat)]
    with FakeServer(script, paths=["/openai/v1/{api:.*}"]) as server:
        url = f"{server.root}/openai/deployments/m/chat/completions?api-version=2024-10-21"
        assert ask(ProviderModel("m", provider="azure", base_url=url, api_key=KEY)).text == "a"
    assert server.paths == ["/openai/v1/responses", "/openai/v1/chat/completions"]


def test_bedrock_signs_with_aws_credentials_unless_they_are_withheld(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    with Bedrock([Turn("a")] * 2) as server:
        ask(server.model(api_key=None))
        ask(server.model(api_key=""))
    assert "AKIDEXAMPLE" in server.headers[0]["Authorization"]
    assert "/eu-west-1/bedrock/" in server.headers[0]["Authorization"]
    assert "Authorization" not in server.headers[1]


def test_bedrock_asks_the_instance_metadata_service_only_if_told_to(monkeypatch):
    asked = []
    fetch = "botocore.utils.InstanceMetadataFetcher.retrieve_iam_role_credentials"
    monkeypatch.setattr(fetch, lambda self: asked.append(self))
    with Bedrock([]) as server:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.root)
        with pytest.raises(ModelUnavailable, match="AWS_EC2_METADATA_DISABLED=false"):
            ask(server.model(api_key=None))
        assert not asked
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        with pytest.raises(ModelUnavailable, match="no AWS credentials"):
            ask(server.model(api_key=None))
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("provider", "advice"),
    [
        ("anthropic", "ANTHROPIC_API_KEY"),
        ("gemini", "GEMINI_API_KEY"),
        ("bedrock", "AWS_REGION"),
        ("azure", "AZURE_OPENAI_ENDPOINT"),
        ("antropic", "anthropic"),
    ],
)
def test_what_is_missing_is_named(provider, advice):
    with pytest.raises(UsageError, match=advice):
        ProviderModel("m", provider=provider)


@every_api
def test_reasoning_is_streamed_apart_from_the_text(fake):
    text, thoughts = [], []
    with fake([Turn("hello", thought="hm")]) as server:
        ask(server.model(), on_text=text.append, on_reasoning=thoughts.append)
    assert ("".join(text), "".join(thoughts)) == ("hello", "hm")
