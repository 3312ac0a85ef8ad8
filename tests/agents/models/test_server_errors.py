"""OpenAIModel when a real HTTP server on loopback refuses, fails or is overloaded."""

import asyncio
import resource
import socket
import subprocess
import sys

import pytest
from asking import ask, ask_all, on, request
from fake_server import DROP, Events, FakeServer, Response, error

from townsim.agents.models.openai import OpenAIModel
from townsim.errors import ContextOverflow, ModelError, ModelUnavailable

NOW = {"Retry-After": "0"}


@pytest.mark.parametrize(
    ("response", "kind", "cause"),
    [
        (error(400, code="context_length_exceeded"), ContextOverflow, "too long"),
        (error(400, "max_tokens: maximum context length is 8"), ContextOverflow, "length is 8"),
        (error(500, type="exceed_context_size_error"), ContextOverflow, "too long"),
        (Events([{"error": {"type": "exceed_context_size_error"}}]), ContextOverflow, "too long"),
        (error(401), ModelUnavailable, "OPENAI_API_KEY"),
        (error(429, code="insufficient_quota"), ModelUnavailable, "no quota"),
        (error(404, code="model_not_found"), ModelUnavailable, "no model fake"),
        (Response({"error": "model 'fake' not found"}, 400), ModelUnavailable, "no model fake"),
        (error(429, headers={"Retry-After": "3600"}), ModelUnavailable, "3600 seconds"),
        (error(200, "no key", code=401), ModelUnavailable, "no key"),
        (Response("<p>", headers={"Content-Type": "text/html"}), ModelUnavailable, "web page"),
        (error(400, "flagged " * 1000), ModelError, "flagged"),
        (Response("not json"), ModelError, "not a chat completion"),
        (Response({"choices": "many"}), ModelError, "not a chat completion"),
    ],
)
def test_a_fault_that_waiting_cannot_cure_raises_at_once(response, kind, cause):
    with FakeServer([response]) as server, pytest.raises(ModelError, match=cause) as caught:
        ask(on(server, max_tokens=5))
    assert type(caught.value) is kind
    assert len(str(caught.value)) < 500
    assert len(server.requests) == 1


def test_a_refusal_also_stops_queued_calls_but_not_later_ones():
    async def refuse_once(body):
        await asyncio.sleep(0.2)
        return error(401) if len(server.requests) == 1 else "a"

    with FakeServer(refuse_once) as server:
        model = on(server, concurrency=1)
        assert {type(result) for result in ask_all([model] * 5)} == {ModelUnavailable}
        assert ask(model).text == "a"
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    "failure",
    [
        error(429, headers={"Retry-After": "0.05"}),
        error(429, headers={"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
        Response("<h1>Bad gateway</h1>", 502, {"Retry-After": "soon"}),
        Response({"choices": []}),
        DROP,
    ],
)
def test_a_transient_failure_is_retried(failure):
    with FakeServer([failure, "a"]) as server:
        assert ask(on(server)).text == "a"


def test_retries_run_out():
    with FakeServer([error(503, "busy", headers=NOW)] * 3) as server:
        with pytest.raises(ModelUnavailable, match="after 2 retries.*busy"):
            ask(on(server, retries=2))
        assert len(server.requests) == 3


def test_a_silent_server_times_out():
    silent = FakeServer(lambda body: asyncio.Event().wait())
    with silent, pytest.raises(ModelUnavailable, match="timeout"):
        ask(on(silent, timeout=0.05, retries=0))


def test_a_server_that_was_never_reached_gets_no_retries():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        model = OpenAIModel("fake", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        with pytest.raises(ModelUnavailable, match="cannot reach"):
            ask(model)


def test_a_server_that_has_answered_gets_retries():
    with FakeServer(["a"]) as server:
        model = on(server, retries=1)
        ask(model)
    with pytest.raises(ModelUnavailable, match="after 1 retries"):
        ask(model)


def barrier(count, response):
    """A script that holds its first requests until `count` have come, then gives `response`."""
    arrived, full = [], asyncio.Event()

    async def script(body):
        arrived.append(body)
        if len(arrived) > count:
            return await asyncio.sleep(0.01, "a")
        if len(arrived) == count:
            full.set()
        await asyncio.wait_for(full.wait(), 60)
        return response

    return script


def test_models_on_one_server_share_the_limit():
    with FakeServer(barrier(3, "a")) as server:
        models = [OpenAIModel(name, base_url=server.url, concurrency=3) for name in "ab"]
        assert [reply.text for reply in ask_all(models * 10)] == ["a"] * 20
    assert max(server.in_flight) == 3


def test_a_rate_limit_leads_to_fewer_calls_at_once():
    with FakeServer(barrier(16, error(429, headers=NOW))) as server:
        assert [reply.text for reply in ask_all([on(server)] * 16)] == ["a"] * 16
    assert max(server.in_flight[16:]) <= 10


def test_a_thousand_calls_can_be_in_flight():
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2500:
        pytest.skip("needs 2,500 open files: raise ulimit -n")
    with FakeServer(barrier(1000, "a")) as server:
        replies = ask_all([on(server, concurrency=1000)] * 1000)
    assert [reply.text for reply in replies] == ["a"] * 1000
    assert max(server.in_flight) == 1000


def test_cancelled_calls_give_up_their_places():
    async def cancel_then_ask(model):
        calls = [asyncio.create_task(model.complete(request("wait"))) for _ in range(3)]
        while not server.requests:
            await asyncio.sleep(0.01)
        for call in calls:
            call.cancel()
        return await asyncio.wait_for(model.complete(request()), 60)

    def script(body):
        return asyncio.Event().wait() if body["messages"][0]["content"] == "wait" else "a"

    with FakeServer(script) as server:
        assert asyncio.run(cancel_then_ask(on(server, concurrency=1))).text == "a"


PROGRAM = """
import asyncio, sys, threading
from townsim.agents.model import Message, Request
from townsim.agents.openai_model import OpenAIModel

model = OpenAIModel("fake", base_url=sys.argv[1])
assert "openai" not in sys.modules
def ask():
    print(asyncio.run(model.complete(Request(messages=(Message("user", "hi"),)))).text)
ask()
ask()
threading.Thread(target=ask).start()
"""


def test_a_model_serves_several_event_loops_and_exits_quietly():
    with FakeServer(["a", "b", "c"]) as server:
        command = [sys.executable, "-W", "always::ResourceWarning", "-c", PROGRAM, server.url]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.stderr) == (["a", "b", "c"], "")
