"""OpenAIModel against a real HTTP server on loopback."""

import asyncio
import json
import threading
import traceback

import pytest
from asking import ask, ask_all, on
from fake_server import DROP, Events, FakeServer, Response, completion, delta, error

from townsim.agents.models.base import Message, ToolCall, Usage
from townsim.agents.models.http.connections import SizeLimit
from townsim.agents.models.http.transport import _read_events
from townsim.agents.models.openai import OpenAIModel
from townsim.errors import ModelError, ModelUnavailable, UsageError

SCHEMA = {"type": "object", "properties": {"go": {"enum": ["home"]}}}
UNUSED = "http://127.0.0.1:1/v1"  # for models that are never called


def test_a_request_holds_only_what_was_set():
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 4},
    }
    with FakeServer([completion("hello", usage=usage)]) as server:
        model = on(server, temperature=0, extra_body={"top_k": 5, "min_p": None})
        reply = ask(model, "雨\ud83d", agent="ada")
    assert model.settings == {"temperature": 0, "top_k": 5}
    messages = [{"role": "user", "content": "雨?"}]
    assert server.requests == [{"model": "fake", "messages": messages, **model.settings}]
    assert (reply.text, reply.notes) == ("hello", ())
    assert reply.usage == Usage(calls=1, prompt_tokens=9, completion_tokens=2, cached_tokens=4)


def test_the_environment_gives_the_key_and_the_address(monkeypatch):
    with FakeServer(["a"]) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")
        monkeypatch.setenv("OPENAI_API_KEY", "from-env\n")
        model = OpenAIModel("fake")
        ask(model)
    assert model.base_url == server.url
    assert server.headers[0]["Authorization"] == "Bearer from-env"


def test_with_no_key_and_no_address_the_error_says_what_to_set():
    with pytest.raises(UsageError, match=r"OPENAI_API_KEY.*OPENAI_BASE_URL"):
        OpenAIModel("fake")


@pytest.mark.parametrize(
    "url", ["", "localhost:80", "ftp://a", "http://", "http://a:x", "http://[", "http://a b", 5]
)
def test_a_malformed_address_is_refused(url):
    with pytest.raises(UsageError, match="not a URL"):
        OpenAIModel("fake", base_url=url)


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"retries": -1},
        {"timeout": float("nan")},
        {"max_tokens": 1.5},
        {"temperature": "hot"},
        {"api_key": "a\nb"},
        {"extra_body": {"stream": True}},
        {"extra_body": {"a": object()}},
    ],
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(UsageError):
        OpenAIModel("fake", base_url=UNUSED, **options)


def test_secrets_are_sent_but_never_shown():
    key, password, token = "key-123456", "pass-123456", "token-123456"
    with FakeServer([error(401, f"bad {key}\n{password} \x1b[31m{token}")]) as server:
        url = server.url.replace("//", f"//ada:{password}@") + f"?token={token}"
        model = OpenAIModel("fake", base_url=url, api_key=key)
        with pytest.raises(ModelUnavailable) as caught:
            ask(model)
    assert server.headers[0].getall("Authorization") == ["Basic YWRhOnBhc3MtMTIzNDU2"]
    assert server.queries == [{"token": token}]
    shown = [model, model.base_url, model.settings, traceback.format_exception(caught.value)]
    assert "123456" not in repr(shown)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("on_text", [None, len], ids=["whole", "streamed"])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_tool_calls_and_null_content_are_read(field, on_text):
    call = {"function": {"name": "search", "arguments": "{}"}}
    answer = completion(None, finish_reason="length", tool_calls=[call], **{field: "hmm"})
    with FakeServer([answer]) as server:
        reply = ask(on(server), on_text=on_text)
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("", "hmm", "length")
    assert reply.tool_calls == (ToolCall("search", "{}"),)


@pytest.mark.parametrize("on_text", [None, len], ids=["whole", "streamed"])
@pytest.mark.parametrize("usage", [None, {"prompt_tokens": 0, "completion_tokens": 0}])
def test_missing_usage_is_estimated_and_marked(usage, on_text):
    with FakeServer([completion("hello", usage=usage)]) as server:
        usage = ask(on(server), on_text=on_text).usage
    assert usage.estimated and usage.prompt_tokens > 0 and usage.completion_tokens > 0


def test_a_stream_gives_pieces_on_the_callers_thread_and_usage_from_its_last_chunk():
    pieces = []
    answer = completion("one two", usage={"prompt_tokens": 7, "completion_tokens": 3})
    with FakeServer([answer]) as server:
        reply = ask(on(server), on_text=lambda p: pieces.append((p, threading.get_ident())))
    assert pieces == [("one ", threading.get_ident()), ("two", threading.get_ident())]
    assert reply.text == "one two"
    assert reply.usage == Usage(calls=1, prompt_tokens=7, completion_tokens=3)


@pytest.mark.parametrize("ending", [[DROP], [], [{"error": {"message": "overloaded"}}]])
def test_a_broken_stream_is_retried_and_no_piece_comes_twice(ending):
    pieces = []
    # The break waits for the client, which may otherwise lose the first piece with the connection.
    broken = Events([delta(content="pay(10"), lambda: pieces, *ending])
    with FakeServer([broken, "pay(1000)"]) as server:
        reply = ask(on(server), on_text=pieces.append)
    assert (reply.text, pieces) == ("pay(1000)", ["pay(10", "00)"])


def test_a_server_that_will_not_stream_still_gives_its_text():
    pieces = []
    with FakeServer([error(400, "not verified", param="stream"), "one two"]) as server:
        ask(on(server), on_text=pieces.append)
    assert pieces == ["one two"]
    assert set(server.requests[1]) == {"model", "messages"}


def test_max_tokens_is_renamed_on_rejection_and_that_is_remembered():
    refusal = error(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    with FakeServer([refusal, "a", "b"]) as server:
        model = on(server, max_tokens=50, retries=0)
        assert [ask(model).text, ask(model).text] == ["a", "b"]
    sent = [(r.get("max_tokens"), r.get("max_completion_tokens")) for r in server.requests]
    assert sent == [(50, None), (None, 50), (None, 50)]


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("temperature", error(400, "Only the default is supported", param="temperature")),
        ("stop", error(400, "Unsupported parameter: 'stop'")),
        ("seed", Response({"detail": [{"loc": ["seed"], "msg": "extra", "input": "stop"}]}, 422)),
    ],
)
def test_a_rejected_parameter_is_dropped_with_one_warning(name, refusal, caplog):
    with FakeServer(lambda body: refusal if name in body else "a") as server:
        model = on(server, temperature=0.5, stop=["x"], seed=1)
        replies = [*ask_all([model] * 5), ask(model)]
    assert all(len(reply.notes) == 1 and name in reply.notes[0] for reply in replies)
    assert {"temperature", "stop", "seed"} - set(server.requests[-1]) == {name}
    assert [name in record.message for record in caplog.records] == [True]


def test_a_change_that_did_not_help_is_forgotten():
    refusal = error(400, "please stop that")
    with FakeServer([refusal, refusal, "a"]) as server:
        model = on(server, stop="x")
        with pytest.raises(ModelError, match="please stop that"):
            ask(model)
        assert ask(model).notes == ()
    assert server.requests[-1]["stop"] == "x"


def test_a_rejected_schema_steps_down_and_moves_into_the_prompt():
    refusal = error(400, "response_format is unavailable")
    with FakeServer([refusal, refusal, "{}", "{}"]) as server:
        model = on(server)
        ask(model, schema=SCHEMA)
        reply = ask(model, schema=SCHEMA)
    formats = [body.get("response_format", {}) for body in server.requests]
    assert [f.get("type") for f in formats] == ["json_schema", "json_object", None, None]
    assert formats[0]["json_schema"]["schema"] == SCHEMA
    assert ["home" in json.dumps(b["messages"]) for b in server.requests] == [0, 1, 1, 1]
    assert "not enforced" in reply.notes[0]


def test_a_schema_that_strict_mode_refuses_is_sent_without_it():
    with FakeServer([error(400, "Invalid schema for response_format 'reply'"), "{}"]) as server:
        ask(on(server), schema=SCHEMA)
    sent = [body["response_format"]["json_schema"].get("strict") for body in server.requests]
    assert sent == [True, None]


@pytest.mark.parametrize(
    "refusal",
    [
        error(500, "System role not supported"),
        error(400, "Conversation roles must alternate user/assistant/user/assistant/..."),
        error(400, "'messages[0].role' does not support 'system' with this model."),
    ],
)
def test_neighbours_are_merged_and_a_refused_system_text_is_folded_in(refusal):
    messages = (Message("system", "s"), Message("user", "a"), Message("user", "b"))
    with FakeServer([refusal, "ok"]) as server:
        ask(on(server, retries=0), messages=messages)
    assert [m["content"] for m in server.requests[0]["messages"]] == ["s", "a\n\nb"]
    assert server.requests[1]["messages"] == [{"role": "user", "content": "s\n\na\n\nb"}]


def test_a_prompt_that_was_cut_in_silence_is_noted():
    cut = completion("a", usage={"prompt_tokens": 2048, "completion_tokens": 1})
    with FakeServer([cut, "a"]) as server:
        assert "OLLAMA_CONTEXT_LENGTH" in ask(on(server), "word " * 8000).notes[0]
        assert ask(on(server), "word " * 8000).notes == ()


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_events_are_read_however_they_are_cut_and_their_lines_end(end, size):
    lines = [b": a comment", b"", b"event: x", b'data: {"a":', 'data:"雨"}'.encode(), b""]
    text = end.join([*lines, b"data: [NaN]", b"", b"data: [DONE]", b"", b"data: 1", b"", b""])
    events = []

    async def pieces():
        for start in range(0, len(text), size):
            yield text[start : start + size]

    asyncio.run(_read_events(pieces(), SizeLimit("text/event-stream"), events.append))
    assert json.dumps(events) == json.dumps([{"a": "雨"}, [float("nan")]])


def test_a_redirect_is_followed_and_the_key_stays_with_its_own_server():
    with FakeServer(["moved"]) as other:
        away = Response("", 307, {"Location": f"{other.url}/chat/completions"})
        with FakeServer([away]) as first:
            assert ask(OpenAIModel("fake", base_url=first.url, api_key="sk-ours")).text == "moved"
    assert other.requests == first.requests
    assert first.headers[0]["Authorization"] == "Bearer sk-ours"
    assert "Authorization" not in other.headers[0]
