"""A model's window is learnt, and the context and the reply cap are fitted to it."""

import pytest
from asking import ask, on
from fake_server import FakeServer, completion, error

from townsim import Agent, ContextOverflow, ModelError, Runtime
from townsim.agents.models.reply_cap import ReplyCapModel

WINDOW = 4_096
VLLM = {
    "/v1/models": {
        "data": [{"id": "other", "max_model_len": 9}, {"id": "fake", "max_model_len": WINDOW}]
    }
}
LLAMA_CPP = {
    "/v1/models": {"data": [{"id": "a.gguf", "owned_by": "llamacpp", "meta": {"n_ctx_train": 9}}]},
    "/props": {"default_generation_settings": {"n_ctx": WINDOW}},
}
OLLAMA = {
    "/v1/models": {"data": [{"id": "fake:latest", "owned_by": "library"}]},
    "/api/ps": {"models": [{"name": "fake:latest", "context_length": WINDOW}]},
}
TASK = "Answer this. " + "lorem ipsum " * 120


def size(body):
    return sum(len(message["content"]) for message in body["messages"]) // 4


def do_tasks(server, count=20):
    with Runtime("inline") as runtime:
        agent = Agent("ada", model=on(server), runtime=runtime, interface="code")
        return [agent.run(f"{n}. {TASK}").stop_reason for n in range(count)]


@pytest.mark.parametrize("pages", [VLLM, LLAMA_CPP, OLLAMA])
def test_a_conversation_stays_within_the_window_that_the_server_reports(pages):
    with FakeServer(lambda body: "Done.", pages=pages) as server:
        assert set(do_tasks(server)) == {"answered"}
    assert WINDOW / 2 < max(map(size, server.requests)) < WINDOW * 0.8


@pytest.mark.parametrize(
    "listed", [[], "x", {"data": 1}, {"data": [1, {"id": "fake", "max_model_len": "x"}]}]
)
def test_a_list_of_models_in_another_form_is_no_fault(listed):
    with FakeServer(["a"], pages={"/v1/models": listed}) as server:
        assert ask(on(server)).window == 0


def test_a_prompt_that_ollama_has_cut_is_an_overflow():
    cut = completion("a", usage={"prompt_tokens": 3_000, "completion_tokens": 1})
    with FakeServer([cut], pages=OLLAMA) as server:
        with pytest.raises(ContextOverflow, match="4,096 tokens.*OLLAMA_CONTEXT_LENGTH") as caught:
            ask(on(server), "word " * 4_000)
        assert caught.value.window == WINDOW


def test_a_silent_cut_is_noticed_and_not_repeated(caplog):
    def cutting(body):
        usage = {"prompt_tokens": min(size(body), WINDOW), "completion_tokens": 1}
        return completion("Done.", usage=usage)

    with FakeServer(cutting) as server:
        do_tasks(server)
    assert "cutting prompts short" in caplog.text
    assert 1 <= sum(size(body) > WINDOW for body in server.requests) <= 3


def test_an_overflow_in_unknown_words_is_compacted_and_retried(caplog):
    with FakeServer(lambda body: error(400, "E1234") if size(body) > 2048 else "Done.") as server:
        assert set(do_tasks(server)) == {"answered"}
    assert sum(size(body) > 2048 for body in server.requests) == 1
    assert "E1234" in caplog.text


def test_a_refusal_that_compaction_does_not_cure_costs_no_history():
    def script(body):
        return (
            error(400, "E1234")
            if refusing and "Answer" in body["messages"][-1]["content"]
            else "Done."
        )

    with FakeServer(script) as server, Runtime("inline") as runtime:
        agent, refusing = Agent("ada", model=on(server), runtime=runtime), False
        for n in range(6):
            agent.run(f"{n}. {TASK}")
        before, refusing = server.requests[-1]["messages"], True
        answer, refusing = agent.run("Answer again."), False
        agent.run("And now?")
    assert (answer.stop_reason, "E1234" in answer.text) == ("model_error", True)
    assert server.requests[-1]["messages"][: len(before)] == before


def test_a_filtered_request_is_not_taken_for_an_overflow():
    with FakeServer(["a", error(400, code="content_filter")]) as server:
        model = on(server)
        ask(model)
        with pytest.raises(ModelError) as caught:
            ask(model, TASK * 5)
    assert type(caught.value) is ModelError


@pytest.mark.parametrize("pages", [VLLM, {}])
def test_the_reply_cap_is_fitted_beside_the_prompt(pages):
    def vllm(body):
        if size(body) + body["max_tokens"] <= WINDOW:
            return "a"
        return error(
            400,
            f"'max_tokens' is too large: {body['max_tokens']}. The maximum context length is 4096",
        )

    with FakeServer(vllm, pages=pages) as server:
        model = on(server, max_tokens=8_192)
        assert [ask(model, TASK).text for _ in "ab"] == ["a", "a"]
    assert server.requests[-1]["max_tokens"] >= WINDOW / 2
    assert not pages or len(server.requests) == 3


def test_a_models_own_limit_on_replies_is_found_once():
    refusal = error(400, "max_tokens must be in [1, 4096]", param="max_tokens")
    with FakeServer([refusal, "a", "b"]) as server:
        model = on(server, max_tokens=8_192)
        ask(model), ask(model)
    assert [body["max_tokens"] for body in server.requests] == [8_192, 4_096, 4_096]


def used(**more):
    return {"prompt_tokens": 9, "completion_tokens": 400, **more}


@pytest.mark.parametrize(
    "short",
    [
        completion("```python\nme.", finish_reason="length", usage=used()),
        completion("word " * 200, finish_reason="length", usage=used(total_tokens=500)),
        completion("", usage=used()),
        error(
            400,
            "Could not finish the message because max_tokens or model output limit was reached.",
        ),
        error(400, "`max_tokens` must be greater than `thinking.budget_tokens`"),
    ],
)
def test_hidden_reasoning_raises_the_default_cap(short):
    spec = {"reasons": False}
    with FakeServer([short, "whole"]) as server:
        assert ask(ReplyCapModel(on(server, max_tokens=400), spec)).text == "whole"
    assert spec["reasons"]
