"""An agent's loop, from a scripted reply to its answer."""

import asyncio
import dataclasses
import threading

import pandas as pd
import pydantic
import pytest
from fake_server import FakeServer, completion, error
from sample_worlds import Farmer, code, everything_in

from townsim import (
    Agent,
    CellRan,
    ContextOverflow,
    ModelUnavailable,
    OpenAIModel,
    Replied,
    Reply,
    ScriptedModel,
    Stopped,
    TextArrived,
    Usage,
    UsageError,
)
from townsim.agents.models.base import ToolCall


@pytest.fixture(scope="module")
def backend():
    return "process"


@pytest.fixture
def agent(shared, ada):
    """Makes an agent that plays ada, from its model's replies."""
    return lambda replies, **options: Agent(
        "ada", model=ScriptedModel(replies), runtime=shared, **options
    )


def told(agent):
    """The last message of each request."""
    return [request.messages[-1].content for request in agent.model.requests]


def test_an_agent_looks_acts_and_finishes_with_an_object(agent, village):
    ada = agent([code("me.coins"), code("me.give(village.farmers[1], 4)\nfinish(me)")])
    answer = ada.run("Give bo four coins", returns=Farmer)
    assert (answer.ok, answer.stop_reason, answer.steps) == (True, "finished", 2)
    assert (answer.value.coins, village.farmers[1].coins) == (6, 14)
    assert "of type Farmer" in told(ada)[0]
    assert "10" in told(ada)[1]


def test_plain_words_answer_a_task_that_wants_no_object(agent):
    answer = agent(["It is clear."]).run("How is the weather?")
    assert (answer.stop_reason, answer.text, answer.value) == ("answered", "It is clear.", None)
    assert agent(["Clear"]).run("Weather?", returns=str).value == "Clear"


def test_plain_words_do_not_end_a_task_that_wants_an_object(agent):
    ada = agent(["It is 3.", code("finish(3)")])
    assert ada.run("Count", returns=int).value == 3
    assert "finish(value)" in told(ada)[1]


@dataclasses.dataclass
class Total:
    coins: int


class Bill(pydantic.BaseModel):
    lines: list[Total]


@pytest.mark.parametrize(
    ("returns", "wrong", "right", "value"),
    [
        (int, "'3'", "3", 3),
        (int, "True", "1", 1),
        (float, "None", "2", 2.0),
        (list[int], "[1, 'a']", "[1]", [1]),
        (dict[str, list[float]], "{'a': 1}", "{'a': [0.5]}", {"a": [0.5]}),
        (tuple[int, str], "(1,)", "(1, 'a')", (1, "a")),
        (int | None, "'x'", "None", None),
        (list[Total], "[{'coins': 1}]", "[Total(1)]", [Total(1)]),
        (dict[str, int], "village.board", "village.prices", {"egg": 1}),
    ],
)
def test_a_value_of_the_wrong_type_goes_back_to_the_model(agent, returns, wrong, right, value):
    ada = agent([code(f"finish({wrong})"), code(f"finish({right})")])
    answer = ada.run("Work it out", returns=returns)
    assert (answer.stop_reason, answer.value, type(answer.value)) == (
        "finished",
        value,
        type(value),
    )
    assert "Your task is not over" in told(ada)[1]


def test_the_classes_that_make_up_a_result_are_shown_and_usable(agent):
    ada = agent([code("finish(Bill(lines=[Total(2)]))")])
    assert ada.run("Write the bill", returns=Bill).value == Bill(lines=[Total(2)])
    assert "class Total(coins: int)" in everything_in(ada.model.requests[0])


def test_a_value_that_cannot_leave_the_runtime_goes_back_to_the_model(agent):
    ada = agent([code("finish(i for i in 'ab')"), code("finish(['a', 'b'])")])
    assert ada.run("List them").value == ["a", "b"]
    assert "generator" in told(ada)[1]


def test_a_data_frame_is_returned_without_passing_through_the_model(agent):
    ada = agent([code("finish(sales.groupby('month').sum())")])
    ada.session.inject("sales", pd.DataFrame({"month": [1, 1], "eggs": [4321, 1]}), "Egg sales")
    assert ada.run("Total them", returns=pd.DataFrame).value["eggs"].tolist() == [4322]
    assert "4321" not in everything_in(ada.model.requests[0])


def test_finishing_in_a_cell_that_breaks_a_law_does_not_finish(agent):
    ada = agent([code("me.give(village.farmers[1], 99)\nfinish(1)"), code("finish(2)")])
    assert ada.run("Be generous").value == 2
    assert "no_debt" in told(ada)[1]


def test_the_step_limit_stops_a_task(agent):
    ada = agent(lambda request: code("print(1)"), max_steps=4)
    answer = ada.run("Go on")
    assert (answer.ok, answer.stop_reason, answer.steps) == (False, "max_steps", 4)
    assert ada.run("Go on", max_steps=2).steps == 2
    assert len(ada.model.requests) == 6


def test_usage_adds_up_by_task_and_by_agent(agent):
    cost = Usage(calls=1, prompt_tokens=10, completion_tokens=2)
    ada = agent([Reply(text, usage=cost) for text in (code("1"), "Done.", "Done again.")])
    assert ada.run("One").usage == cost + cost
    assert ada.run("Two").usage == cost
    assert (ada.usage.calls, ada.usage.tokens) == (3, 36)


def test_a_second_run_continues_the_conversation_and_the_variables(agent):
    ada = agent([code("n = 6\nfinish(n)"), code("finish(n * 7)")])
    ada.run("Pick a number")
    assert ada.run("Multiply it").value == 42
    first, second = (request.messages for request in ada.model.requests)
    assert second[:2] == first
    assert [message.role for message in second] == ["system", "user", "assistant", "user"]


def test_a_stream_gives_typed_events_with_the_agents_name(agent):
    async def collect():
        ada = agent([code("me.say('hi')"), "<think>enough</think>Said it."])
        return [event async for event in ada.stream("Greet")]

    events = asyncio.run(collect())
    assert [(type(event), event.step) for event in events] == [
        (TextArrived, 1),
        (Replied, 1),
        (CellRan, 1),
        (TextArrived, 2),
        (Replied, 2),
        (Stopped, 2),
    ]
    assert {event.agent for event in events} == {"ada"}
    assert [str(change) for change in events[2].result.changes] == ["village.board += ['ada: hi']"]
    assert (events[4].reasoning, events[5].answer.text) == ("enough", "Said it.")


def test_a_stream_that_is_closed_early_leaves_the_agent_free(agent):
    async def main():
        ada = agent(lambda request: "Yes." if "Second" in everything_in(request) else code("1"))
        events = ada.stream("First")
        await anext(events)
        await events.aclose()
        return await ada.arun("Second")

    assert asyncio.run(main()).text == "Yes."


def test_agents_await_their_models_at_the_same_time(shared, village, ada, bo):
    async def main():
        both = asyncio.Barrier(2)

        async def reply(request):
            await asyncio.wait_for(both.wait(), 20)
            return code("finish(me.name)")

        agents = [Agent(name, model=ScriptedModel(reply), runtime=shared) for name in ("ada", "bo")]
        return await asyncio.gather(*(each.arun("Who are you?") for each in agents))

    assert [answer.value for answer in asyncio.run(main())] == ["ada", "bo"]


def test_an_agent_does_one_task_at_a_time(agent):
    async def main():
        ada = agent(["One."])
        return await asyncio.gather(ada.arun("a"), ada.arun("b"), return_exceptions=True)

    first, second = asyncio.run(main())
    assert (first.text, type(second)) == ("One.", UsageError)


def test_run_works_inside_an_event_loop_and_in_a_thread(agent):
    ada, values = agent([code("finish(1)"), code("finish(2)")]), []

    async def main():
        values.append(ada.run("One").value)
        await asyncio.sleep(0)

    asyncio.run(main())
    thread = threading.Thread(target=lambda: values.append(ada.run("Two").value))
    thread.start()
    thread.join()
    assert values == [1, 2]


@pytest.mark.parametrize(
    "reply",
    [
        "``` python \r\nfinish('```')\r\n```",
        "```py\nfinish('```')\n```",
        "```Python\nfinish('```')\n```",
        "1. Like so:\n   ```python\n   finish('```')\n   ```",
        "```\nFirst I think it over.\n```\n```python\nfinish('```')\n```",
        "<think>\n```python\nfinish('draft')\n```\n</think>\n```python\nfinish('```')\n```",
        Reply(code("finish('```')"), reasoning=code("finish('draft')")),
        "```python\nfinish('```')",
    ],
)
def test_code_runs_however_it_is_fenced(agent, reply):
    assert agent([reply]).run("Go").value == "```"


def test_blank_replies_are_retried_a_few_times(agent):
    answer = agent(lambda request: "").run("Go")
    assert (answer.stop_reason, answer.steps) == ("unusable_replies", 3)
    assert "blank" in answer.text


def test_a_tool_call_is_answered_in_words(agent):
    ada = agent([Reply("", tool_calls=(ToolCall("search", "{}"),)), code("finish(1)")])
    assert ada.run("Go").value == 1
    assert "no tools" in told(ada)[1]
    assert all(message.content for message in ada.model.requests[1].messages)


def test_code_that_was_cut_off_never_runs(agent):
    ada = agent([Reply("```python\nprice = 10", finish_reason="length"), code("price"), "Oh."])
    ada.run("Set the price")
    assert "cut off" in told(ada)[1]
    assert "NameError" in told(ada)[2]


def test_an_invented_output_and_a_second_block_are_discarded(agent):
    ada = agent([f"{code('print(5)')}\nOutput: 12\n{code('finish(12)')}", code("finish(5)")])
    assert ada.run("Go").value == 5
    assert "Only your first code block ran" in told(ada)[1]
    assert "12" not in everything_in(ada.model.requests[1])


def test_output_with_a_fence_in_it_stays_inside_its_own(agent):
    ada = agent([code("print('a\\n' + '`' * 3 + '\\nb')"), "Done."])
    ada.run("Go")
    assert told(ada)[1] == "Output:\n````\na\n```\nb\n````"


@pytest.mark.parametrize("failure", [ModelUnavailable("no quota"), RuntimeError("no quota")])
def test_a_failing_model_is_a_stop_reason_and_the_agent_goes_on(agent, failure):
    ada = agent([failure, "Back."])
    answer = ada.run("Go")
    assert (answer.stop_reason, "no quota" in answer.text) == ("model_error", True)
    assert ada.run("Come").text == "Back."
    assert told(ada)[1] == "Come"


def test_a_model_that_gives_no_text_is_a_stop_reason(shared, ada):
    class Careless:
        name = "careless"

        async def complete(self, request):
            return Reply(None)

    assert Agent("ada", model=Careless(), runtime=shared).run("Go").stop_reason == "model_error"


def test_after_an_overflow_old_steps_go_and_the_task_stays(agent):
    steps = [code(f"print('step {i}')") for i in range(4)]
    ada = agent([*steps, ContextOverflow("too long"), code("finish(1)")])
    assert ada.run("Count the hens").value == 1
    retried = everything_in(ada.model.requests[-1])
    assert ("step 0" in retried, "step 3" in retried) == (False, True)
    assert retried.count("Count the hens") == 1


def test_an_overflow_with_nothing_left_to_drop_is_a_stop_reason(agent):
    ada = agent([code("1"), *[ContextOverflow("too long")] * 2, "Short."])
    assert ada.run("A long task").stop_reason == "model_error"


def test_a_task_that_is_too_long_for_the_model_does_not_spoil_the_next(agent):
    def reply(request):
        if len(everything_in(request)) > 10_000:
            raise ContextOverflow("too long")
        return "Yes."

    ada = agent(reply)
    assert ada.run("word " * 5_000).stop_reason == "model_error"
    assert ada.run("Are you there?").text == "Yes."


def test_an_agent_works_over_http(shared, ada):
    script = [
        completion(None),
        completion(code("me.coins"), reasoning_content=code("finish('draft')")),
        error(400, "too long", code="context_length_exceeded"),
        code("finish(me.coins)"),
    ]
    with FakeServer(script) as server:
        model = OpenAIModel("fake", base_url=server.url)
        answer = Agent("ada", model=model, runtime=shared).run("Count", returns=int)
    assert (answer.value, answer.usage.calls, answer.usage.estimated) == (10, 3, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "qwen3"}, "Write OpenAIModel"),
        ({"interface": "json"}, "Choose from: auto, code"),
        ({"max_steps": 0}, "max_steps"),
    ],
)
def test_bad_options_are_refused(shared, options, message):
    with pytest.raises(UsageError, match=message):
        Agent("cy", runtime=shared, **{"model": ScriptedModel([]), **options})


@pytest.mark.parametrize("returns", ["int", 3, [int]])
def test_returns_must_be_a_type_before_anything_is_paid_for(agent, returns):
    ada = agent([code("finish(1)")])
    with pytest.raises(UsageError, match="returns"):
        ada.run("Go", returns=returns)
    assert ada.model.requests == []
