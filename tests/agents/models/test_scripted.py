import asyncio

import pytest

from townsim.agents.models.base import Message, Reply, Request, ScriptedModel, Usage
from townsim.errors import ContextOverflow, ModelError, UsageError


def ask(model, **fields):
    return asyncio.run(model.complete(Request(messages=(Message("user", "hi"),), **fields)))


def test_replies_come_in_order_and_exceptions_are_raised():
    model = ScriptedModel(["a", ContextOverflow("full"), Reply("b", finish_reason="length")])
    assert ask(model).text == "a"
    with pytest.raises(ContextOverflow):
        ask(model)
    assert ask(model).finish_reason == "length"
    with pytest.raises(ModelError, match="ran out of replies at request 4"):
        ask(model)
    assert [request.messages[0].content for request in model.requests] == ["hi"] * 4


def test_each_agent_can_have_its_own_replies():
    model = ScriptedModel({"ada": ["a"], "bo": ["b"]})
    assert [ask(model, agent=name).text for name in ("bo", "ada")] == ["b", "a"]
    with pytest.raises(ModelError, match="ran out of replies for 'bo'"):
        ask(model, agent="bo")
    with pytest.raises(ModelError, match="no replies for 'cy', only for 'ada', 'bo'"):
        ask(model, agent="cy")


def test_a_function_can_reply_sync_or_async():
    async def later(request):
        return Reply(request.agent)

    assert ask(ScriptedModel(lambda request: request.agent), agent="ada").text == "ada"
    assert ask(ScriptedModel(later), agent="ada").text == "ada"
    with pytest.raises(ModelError, match="returned NoneType"):
        ask(ScriptedModel(lambda request: None))


def test_usage_is_estimated_unless_it_is_given():
    given = Usage(calls=1, prompt_tokens=700, completion_tokens=30, cached_tokens=5)
    model = ScriptedModel(["", Reply("b", usage=given)])
    guess, exact = ask(model).usage, ask(model).usage
    assert guess.estimated and guess.tokens > 0
    assert exact == given
    total = guess + exact
    assert (total.calls, total.tokens, total.cached_tokens) == (2, guess.tokens + 730, 5)
    assert total.estimated


def test_a_listener_hears_the_reply():
    pieces = []
    ask(ScriptedModel(["hello"]), on_text=pieces.append)
    assert pieces == ["hello"]


@pytest.mark.parametrize("replies", ["one reply", None, [1], {"ada": "one reply"}])
def test_a_script_of_the_wrong_shape_is_refused(replies):
    with pytest.raises(UsageError):
        ScriptedModel(replies)
