"""The detailed events of a scripted agent's stream."""

import asyncio

import pytest
from asking import on
from fake_server import Events, FakeServer, delta
from sample_worlds import code

from townsim import (
    Agent,
    CellRan,
    CellStarted,
    OutputArrived,
    Pipeline,
    ReasoningArrived,
    Replied,
    Reply,
    Runtime,
    ScriptedModel,
    Stage,
    TextArrived,
    ToolCall,
    ToolCalled,
    ToolReturned,
)
from townsim.protocol.status import MAX_STREAMED


@pytest.fixture(scope="module")
def local():
    with Runtime("inline") as runtime:
        yield runtime


def agent(runtime, name, *cells, **options):
    return Agent(name, model=ScriptedModel([code(x) for x in cells]), runtime=runtime, **options)


def events_of(worker, *kinds):
    async def collect():
        return [event async for event in worker.stream("Go", details=True)]

    return [event for event in asyncio.run(collect()) if not kinds or isinstance(event, kinds)]


def test_a_cell_its_output_and_its_calls_come_in_order(shared):
    def fail():
        raise KeyError("no such order")

    cell = "print('é😀')\nprint(tools.add(1, b=2))\ntry: tools.fail()\nexcept KeyError: finish()"
    events = events_of(
        agent(shared, "orderly", cell, tools={"add": lambda a, b: a + b, "fail": fail})
    )
    pieces = [x for x in events if isinstance(x, OutputArrived)]
    kinds = [type(x).__name__ for x in events]
    assert [x for x, y in zip(kinds, ["", *kinds], strict=False) if x != y] == [
        *("TextArrived", "Replied", "CellStarted", "OutputArrived", "ToolCalled", "ToolReturned"),
        *("OutputArrived", "ToolCalled", "ToolReturned", "CellRan", "Stopped"),
    ]
    assert events[2].code == cell
    assert "".join(x.text for x in pieces) == events[-2].result.output == "é😀\n3\n"
    called = [(x.number, x.tool, x.text) for x in events if isinstance(x, ToolCalled)]
    assert called == [(1, "add", "tools.add(1, b=2)"), (2, "fail", "tools.fail()")]
    returned = [(x.number, x.result, x.error) for x in events if isinstance(x, ToolReturned)]
    assert returned == [(1, "3", ""), (2, "", "KeyError: 'no such order'")]


def test_a_flood_of_output_comes_in_few_events_and_is_cut_off(shared):
    cells = ["for i in range(30_000): print('😀' * 50)", "print('next'); finish()"]
    pieces = events_of(agent(shared, "flooder", *cells), OutputArrived)
    first = "".join(x.text for x in pieces if x.step == 1)
    assert first[MAX_STREAMED:] == "\n[… further output is left out …]\n"
    assert set(first[:MAX_STREAMED]) == {"😀", "\n"} and len(pieces) < 3_000
    assert "".join(x.text for x in pieces if x.step == 2) == "next\n"


def test_a_subagents_events_come_within_the_call_to_it(local):
    helper = agent(local, "helper", "print('counting'); finish(3)")
    boss = agent(local, "boss", "finish(helper.run('Count', int).value)", agents=[helper])
    events = events_of(boss, CellStarted, OutputArrived, ToolCalled, ToolReturned)
    assert [(type(x), x.agent) for x in events if not isinstance(x, OutputArrived)] == [
        (CellStarted, "boss"),
        (ToolCalled, "boss"),
        (CellStarted, "helper"),
        (ToolReturned, "boss"),
    ]
    assert events[1].text == "helper.run('Count')"
    assert (type(events[3]), events[3].agent) == (OutputArrived, "helper")


def test_native_tool_calls_are_in_the_reply_and_are_reported_as_they_are_made(local):
    def double(n: int) -> int:
        return 2 * n

    call = ToolCall("double", '{"n": 4}')
    model = ScriptedModel([Reply("", tool_calls=(call,)), "It is 8."])
    worker = Agent("native", model=model, runtime=local, tools=[double], interface="tools")
    replied, called, returned, _ = events_of(worker, Replied, ToolCalled, ToolReturned)
    assert replied.tool_calls == (call,)
    assert (called.tool, returned.result) == ("double", "8")


def test_reasoning_comes_as_it_is_written_and_apart_from_the_text(local):
    pieces = [delta(reasoning_content="Two "), delta(reasoning_content="and two.")]
    with FakeServer([Events([*pieces, delta(content="Four."), delta("stop")])]) as server:
        worker = Agent("thinker", model=on(server), runtime=local)
        events = events_of(worker, ReasoningArrived, TextArrived)
    assert [(type(x), x.text) for x in events] == [
        (ReasoningArrived, "Two "),
        (ReasoningArrived, "and two."),
        (TextArrived, "Four."),
    ]


def test_reasoning_that_is_not_streamed_comes_whole(local):
    worker = Agent("muser", model=ScriptedModel(["<think>Easy.</think>Four."]), runtime=local)
    assert [x.text for x in events_of(worker, ReasoningArrived)] == ["Easy."]


def test_a_pipelines_stream_has_the_details(local):
    worker = agent(local, "counter", "print('one'); finish(tools.size('a'))", tools={"size": len})

    async def collect():
        pipeline = Pipeline([Stage(worker, "Count", outputs={"n": int})])
        return {type(event) async for event in pipeline.stream()}

    assert asyncio.run(collect()) >= {CellStarted, OutputArrived, ToolCalled, ToolReturned, CellRan}
