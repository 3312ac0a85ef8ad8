"""OpenAIModel with the habits of particular servers, each played by a fake on loopback."""

import select
import socket
import threading

import pytest
from asking import ask, on
from fake_providers import Responses, Turn
from fake_server import Endless, Events, FakeServer, Response, completion, delta, error

from townsim import (
    Message,
    ModelError,
    ModelUnavailable,
    OpenAIModel,
    Reply,
    ToolCall,
    Usage,
    UsageError,
)
from townsim.agents.models.http.failures import AttemptError

TOOLS = ({"name": "go", "description": "", "parameters": {"type": "object", "properties": {}}},)
BOTH_APIS = ("/v1/chat/completions", "/v1/responses")


def call(id_, arguments="{}", name="go", **more):
    return {"index": 0, "id": id_, "function": {"name": name, "arguments": arguments}, **more}


def second_step(model, reply):
    said = Message("assistant", reply.text, reply.tool_calls, reply.provider_data)
    return ask(model, messages=(Message("user", "hi"), said, Message("tool", "ok")), tools=TOOLS)


@pytest.mark.parametrize("on_text", [None, [].append])
def test_a_providers_own_fields_are_sent_back_as_they_came(on_text):
    signed = {"extra_content": {"google": {"thought_signature": "s"}}}
    own = {"reasoning_content": "hm", "not_yet_invented": [{"id": "x"}]}
    with FakeServer([completion(None, tool_calls=[call("x", **signed)], **own), "a"]) as server:
        model = on(server)
        second_step(model, ask(model, tools=TOOLS, on_text=on_text))
    _, said, result = server.requests[1]["messages"]
    sent = {"id": "x", "type": "function", "function": {"name": "go", "arguments": "{}"}, **signed}
    assert said == {"role": "assistant", "content": "", "tool_calls": [sent], **own}
    assert result["tool_call_id"] == "x"


def test_fields_that_a_server_will_not_take_back_are_left_out():
    first = completion(None, tool_calls=[call("x")], reasoning="hm")
    with FakeServer([first, error(400, "property 'reasoning' is unsupported"), "a"]) as server:
        model = on(server)
        assert second_step(model, ask(model, tools=TOOLS)).text == "a"
    assert "reasoning" not in server.requests[2]["messages"][1]


@pytest.mark.parametrize(
    "pieces",
    [
        [call("a", '{"n":'), call(None, "1}", None), call("b", '{"n":2}')],
        [call("a", '{"n":'), call("b", '{"n":'), call("a", "1}", None), call("b", "2}", None)],
        [call(None, '{"n":1}'), call(None, '{"n":2}')],
        [call("a", '{"n":'), call("a", "1}"), call("b", '{"n":2}', index=1)],
    ],
)
def test_streamed_calls_are_told_apart_whatever_their_index(pieces):
    stream = Events([*(delta(tool_calls=[piece]) for piece in pieces), delta("tool_calls")])
    with FakeServer([stream]) as server:
        reply = ask(on(server), on_text=[].append)
    assert reply.tool_calls == (ToolCall("go", '{"n":1}'), ToolCall("go", '{"n":2}'))


@pytest.mark.parametrize(
    "usage",
    [
        {"completion_tokens": 18, "total_tokens": 623},
        {"completion_tokens": 423, "completion_tokens_details": {"reasoning_tokens": 405}},
    ],
)
def test_reasoning_tokens_count_wherever_they_are_reported(usage):
    with FakeServer([completion("a", usage={"prompt_tokens": 200, **usage})]) as server:
        expected = Usage(calls=1, prompt_tokens=200, completion_tokens=423, reasoning_tokens=405)
        assert ask(on(server)).usage == expected


def test_headers_and_an_effort_are_sent_and_a_secret_header_is_never_shown():
    with FakeServer([error(400, "bad token hunter2hunter2")]) as server:
        headers = {"authorization": "Token hunter2hunter2"}
        model = on(server, headers=headers, reasoning_effort="low")
        with pytest.raises(ModelError, match=r"bad token \*\*\*"):
            ask(model)
    assert server.headers[0].getall("Authorization") == ["Token hunter2hunter2"]
    assert model.settings == {"reasoning_effort": server.requests[0]["reasoning_effort"]}


@pytest.mark.parametrize(
    "options",
    [{"headers": {"a": "b\nc"}}, {"headers": {"a b": "c"}}, {"api": "x"}, {"reasoning_effort": 3}],
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(UsageError):
        OpenAIModel("m", base_url="http://127.0.0.1:1/v1", **options)


def test_a_base_url_needs_no_path():
    with FakeServer(["a"], paths=["/chat/completions"]) as server:
        assert ask(OpenAIModel("m", base_url=server.root)).text == "a"


NEEDS_NONE = error(
    400,
    "Function tools with reasoning_effort are not supported for m in /v1/chat/completions. "
    "Use /v1/responses or set reasoning_effort to 'none'.",
    param="reasoning_effort",
)


@pytest.mark.parametrize("refusal", [NEEDS_NONE, error(404, "Only supported in v1/responses.")])
def test_the_responses_api_is_used_once_the_server_asks_for_it(refusal):
    class Both(Responses):
        routes = BOTH_APIS

        def check(self, body):
            assert "messages" in body or super().check(body) is None

    with Both([refusal, Turn("a"), Turn("b")]) as server:
        model = server.model(api=None)
        assert [ask(model, tools=TOOLS).text for _ in "ab"] == ["a", "b"]
    assert server.paths == [*BOTH_APIS, "/v1/responses"]


def test_without_the_responses_api_tools_go_without_reasoning():
    def script(body):
        return NEEDS_NONE if "tools" in body and body["reasoning_effort"] != "none" else "a"

    with FakeServer(script) as server:
        model = on(server, reasoning_effort="high")
        assert 'reasoning_effort="none"' in ask(model, tools=TOOLS).notes[-1]
        ask(model)
    assert [body["reasoning_effort"] for body in server.requests[-2:]] == ["none", "high"]


def test_a_403_for_one_prompt_fails_one_call_with_its_reason():
    flagged = error(403, "Provider returned error", metadata={"raw": "flagged: violence"})
    with FakeServer([flagged, error(403), "a", *[error(403, "not this one")] * 6]) as server:
        model, kinds = on(server), []
        with pytest.raises(ModelError, match="violence") as caught:
            ask(model)
        for _ in range(8):
            try:
                kinds.append(type(ask(model)))
            except ModelError as failure:
                kinds.append(type(failure))
    assert type(caught.value) is ModelError
    assert kinds == [ModelUnavailable, Reply, *[ModelError] * 5, ModelUnavailable]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        ({}, {"retry-after-ms": "45000", "retry-after": "1"}),
        ([{"error": {"details": [{"@type": "Help"}, {"retryDelay": "45s"}]}}], {}),
    ],
)
def test_a_wait_is_read_in_each_form(body, headers):
    assert AttemptError.of(429, body, headers).retry_after == 45


def test_a_long_wait_in_the_body_is_reported():
    refusal = Response([{"error": {"message": "slow", "details": [{"retryDelay": "900s"}]}}], 429)
    with FakeServer([refusal]) as server, pytest.raises(ModelUnavailable, match="900 seconds"):
        ask(on(server))


def test_a_server_that_drips_meets_the_deadline():
    dripping = FakeServer([Endless(b" ", pause=0.01)])
    with dripping, pytest.raises(ModelUnavailable, match="deadline of 0.2 seconds"):
        ask(on(dripping, deadline=0.2))


@pytest.mark.parametrize(
    "answer",
    [
        Endless(b" " * 2**20),
        Endless(b":" + b" " * 2**20 + b"\n\n", 0, "text/event-stream"),
        "a" * 4_000_001,
    ],
    ids=["body", "stream", "text"],
)
def test_a_huge_answer_is_refused(answer):
    with FakeServer([answer]) as server, pytest.raises(ModelError, match="over [0-9]") as caught:
        ask(on(server))
    assert type(caught.value) is ModelError


@pytest.fixture
def closed_port(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


def test_a_server_on_this_machine_is_reached_without_the_proxy(monkeypatch, closed_port):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed_port}")
    with FakeServer(["a"]) as server:
        url = server.url.replace("127.0.0.1", "localhost")
        assert ask(OpenAIModel("m", base_url=url)).text == "a"


def test_another_server_is_reached_through_the_proxy(monkeypatch, closed_port):
    with FakeServer(["a"]) as proxy:
        monkeypatch.setenv("http_proxy", proxy.root)
        assert ask(OpenAIModel("m", base_url="http://models.invalid/v1")).text == "a"
    assert proxy.headers[0]["Host"] == "models.invalid"


@pytest.mark.parametrize("scheme", ["http", "socks5h", "socks4"])
def test_a_proxy_that_fails_is_named_without_its_password(monkeypatch, closed_port, scheme):
    monkeypatch.setenv("all_proxy", f"{scheme}://me:hunter2@127.0.0.1:{closed_port}")
    with pytest.raises(ModelUnavailable, match=f"proxy {scheme}://127.0.0.1:{closed_port}"):
        ask(OpenAIModel("m", base_url="http://unproxied.invalid/v1"))


def test_another_server_is_reached_through_a_socks_proxy(monkeypatch, closed_port):
    asked_for = []

    def relay(listener, port):
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            near.recv(99)
            near.sendall(b"\x05\x00")
            asked_for.append(near.recv(99))
            near.sendall(b"\x05\x00\x00\x01" + bytes(6))
            while ready := select.select([near, far], [], [], 30)[0]:
                if not (data := ready[0].recv(2**16)):
                    return
                (far if ready[0] is near else near).sendall(data)

    with FakeServer(["a", "b"]) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        port = int(server.root.rpartition(":")[2])
        threading.Thread(target=relay, args=(listener, port), daemon=True).start()
        monkeypatch.setenv("all_proxy", f"socks5h://127.0.0.1:{listener.getsockname()[1]}")
        model, pieces = OpenAIModel("m", base_url="http://socks.invalid/v1", timeout=20), []
        assert (ask(model, on_text=pieces.append).text, ask(model).text) == ("a", "b")
    assert pieces == ["a"] and b"socks.invalid" in asked_for[0]
