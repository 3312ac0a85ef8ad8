"""What a real server does that a fake one could only be told to do."""

import asyncio
import os

import pytest

from townsim import Agent, ContextOverflow, Message, OpenAIModel, Request, Runtime, ScriptedModel

BASE_URL = os.environ.get("TOWNSIM_TEST_BASE_URL")
pytestmark = pytest.mark.skipif(
    not BASE_URL, reason="set TOWNSIM_TEST_BASE_URL and TOWNSIM_TEST_MODEL"
)


@pytest.fixture
def model():
    name = os.environ["TOWNSIM_TEST_MODEL"]
    return OpenAIModel(name, base_url=BASE_URL, temperature=0, max_tokens=16)


def ask(model, text, **options):
    return asyncio.run(model.complete(Request(messages=(Message("user", text),), **options)))


def test_a_stream_brings_its_pieces_and_exact_usage_with_cached_tokens(model):
    pieces = []
    first = ask(model, "Count from one to twenty in words.")
    second = ask(model, "Count from one to twenty in words.", on_text=pieces.append)
    assert len(pieces) > 1
    assert "".join(pieces) == second.text
    assert not second.usage.estimated
    assert 0 < second.usage.cached_tokens <= second.usage.prompt_tokens == first.usage.prompt_tokens


def test_the_window_is_learnt(model):
    assert ask(model, "Hello.").window == model.window >= 2_048


def test_a_conversation_goes_through_the_responses_api(model):
    served = OpenAIModel(model.name, base_url=BASE_URL, api="responses", max_tokens=16)
    talk = [("system", "Be brief."), ("user", "Hi."), ("assistant", "Hello."), ("user", "Count.")]
    reply = asyncio.run(served.complete(Request(messages=tuple(Message(*m) for m in talk))))
    assert reply.text and not reply.usage.estimated


def test_an_overflow_is_recognised(model):
    with pytest.raises(ContextOverflow):
        ask(model, "hen " * 20_000)


def test_llm_query_gets_a_typed_value_from_a_real_model(model):
    """The cell is scripted. Only its question goes to the real model."""
    script = ScriptedModel(["```python\nfinish(llm_query('Is the sea wet?', returns=bool))\n```"])

    class Mixed:
        name = "scripted, with real queries"

        async def complete(self, request):
            return await (model if request.purpose == "query" else script).complete(request)

    with Runtime("inline") as rt:
        answer = Agent("asker", model=Mixed(), runtime=rt).run("Ask", returns=bool)
    assert (answer.stop_reason, type(answer.value)) == ("finished", bool)
