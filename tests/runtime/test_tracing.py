"""OpenTelemetry spans, as the SDK's in-memory exporter gets them. The agents are scripted."""

import asyncio
import json
import subprocess
import sys

import pytest
from asking import on
from fake_server import FakeServer, completion, error
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode
from sample_worlds import Village, code

from townsim import (
    Agent,
    Pipeline,
    Runtime,
    ScriptedModel,
    Simulation,
    Stage,
    StageFailed,
    UsageError,
    call_async,
    instrument,
)


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("user").start_as_current_span

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def paths(self):
        """Each span's name after those of its ancestors, all of which must have ended."""
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, self.spans))


@pytest.fixture
def traces():
    made = Traces()
    with instrument(made.provider):
        yield made


@pytest.fixture
def local():
    with Runtime("inline") as runtime:
        yield runtime


def agent(runtime, name, *cells, **options):
    return Agent(name, model=ScriptedModel([code(x) for x in cells]), runtime=runtime, **options)


@pytest.mark.parametrize("way", ["run", "arun", "call_async"])
def test_spans_nest_across_threads_and_tasks_and_with_the_users_own(traces, local, way):
    def fetch(n):
        with traces.span("http"):
            return n

    helpers = [agent(local, name, "finish(llm_query('Hi'))", "Hello") for name in "ab"]
    cell = "tools.fetch.map([1, 2]); run_all([(a, 'Go'), (b, 'Go')]); finish()"
    boss = agent(local, "boss", cell, tools=[fetch], agents=helpers)
    with traces.span("request"):
        if way == "run":
            boss.run("Go")
        else:
            asyncio.run(boss.arun("Go") if way == "arun" else call_async(boss.run, "Go"))
    task = "request > invoke_agent boss"
    expected = ["request", task, f"{task} > chat scripted", cell := f"{task} > cell boss"]
    expected += [f"{cell} > execute_tool fetch", f"{cell} > execute_tool fetch > http"] * 2
    for name in "ab":
        tool = f"{cell} > execute_tool {name}.run"
        led = f"{tool} > invoke_agent {name}"
        expected += [tool, led, f"{led} > chat scripted", f"{led} > cell {name}"]
        expected += [f"{led} > cell {name} > chat scripted"]
    assert traces.paths() == sorted(expected)


@pytest.mark.parametrize("content", [False, True])
def test_errors_are_marked_and_content_is_left_out_unless_asked_for(local, content):
    def look(key):
        if key == "SECRET-2":
            raise KeyError(key)
        return "SECRET-3"

    cell = "print(tools.look('SECRET-1')); tools.look('SECRET-2')"
    usage = {"prompt_tokens": 70, "completion_tokens": 9}
    replies = [completion(code(cell), usage=usage, reasoning="SECRET-4"), error(400, "SECRET-5")]
    traces = Traces()
    with instrument(traces.provider, content=content), FakeServer(replies) as server:
        Agent("clerk", model=on(server), runtime=local, tools=[look]).run("SECRET-0")
    failed = [x for x in traces.spans if x.status.status_code is StatusCode.ERROR]
    assert [(x.name.split()[0], x.attributes["error.type"]) for x in failed] == [
        ("execute_tool", "KeyError"),
        ("cell", "KeyError"),
        ("chat", "ModelError"),
        ("invoke_agent", "model_error"),
    ]
    everything = "".join(span.to_json() for span in traces.spans)
    assert [f"SECRET-{n}" in everything for n in range(6)] == [content] * 6
    chat = traces.spans[0]
    assert chat.kind is SpanKind.CLIENT
    assert chat.attributes.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "openai"),
        ("gen_ai.usage.input_tokens", 70),
        ("gen_ai.usage.output_tokens", 9),
        ("gen_ai.response.finish_reasons", ("stop",)),
        ("server.address", "127.0.0.1"),
    }
    used = {name for span in traces.spans for name in span.attributes if "gen_ai" in name}
    assert used <= {x for x in vars(gen_ai_attributes).values() if isinstance(x, str)}
    if content:
        [said] = json.loads(chat.attributes["gen_ai.output.messages"])
        assert [part["type"] for part in said["parts"]] == ["reasoning", "text"]


@pytest.mark.parametrize("schedule", ["lockstep", "free"])
def test_a_simulations_calls_and_cells_are_within_its_ticks(traces, schedule):
    model = ScriptedModel(lambda request: code("me.say(shout('hi'))"))
    options = {"agents": 1, "backend": "inline", "schedule": schedule, "max_steps": 1}
    with Simulation(Village, model=model, **options) as sim:
        sim.runtime.bridge("shout", str.upper)
        sim.run(2)
    tick = "invoke_workflow Village > tick"
    cell = f"{tick} > cell farmer0"
    each = [tick, f"{tick} > chat scripted", cell, f"{cell} > execute_tool shout"]
    assert traces.paths() == sorted(["invoke_workflow Village", *each, *each])
    assert [span.attributes["townsim.tick"] for span in traces.named("tick")] == [1, 2]


def test_a_pipelines_stages_say_whether_they_passed_failed_or_were_reused(traces, local):
    def invert(n):
        with traces.span("own"):
            return 1 / n

    counter = Stage(agent(local, "counter", "finish(0)"), "Count", outputs={"n": int})
    pipeline = Pipeline([counter, Stage(invert, inputs={"n": int}, outputs={"x": float})])
    for _ in range(2):
        with pytest.raises(StageFailed):
            pipeline.run()
    run = "invoke_workflow pipeline"
    assert (
        traces.paths().count(f"{run} > stage counter > invoke_agent counter > chat scripted") == 1
    )
    assert traces.paths().count(f"{run} > stage invert > own") == 2
    statuses = [x.attributes["townsim.stage.status"] for x in traces.named("stage counter")]
    assert statuses == ["passed", "reused"]
    assert traces.named("stage invert")[0].attributes["error.type"] == "ZeroDivisionError"
    assert traces.named(run)[0].attributes["error.type"] == "StageFailed"


def test_a_cancelled_task_leaves_no_span_open(traces, local):
    async def main():
        called = asyncio.Event()

        async def hang():
            called.set()
            await asyncio.Event().wait()

        running = asyncio.ensure_future(agent(local, "w", "tools.hang()", tools=[hang]).arun("Go"))
        await called.wait()
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(main())
    assert "invoke_agent w > cell w > execute_tool hang" in traces.paths()
    assert traces.named("invoke_agent w")[0].attributes["error.type"] == "CancelledError"


def test_tracing_ends_with_its_block_and_refuses_what_is_no_provider(local):
    traces = Traces()
    with instrument(traces.provider):
        local.execute("1")
    local.execute("2")
    assert traces.paths() == ["cell orchestrator"]
    with pytest.raises(UsageError, match="must be a TracerProvider"):
        instrument(traces.exporter)


def test_nothing_is_imported_unless_it_is_used():
    program = (
        "import sys, townsim as t\n"
        "t.Agent('a', model=t.ScriptedModel(['Yes.']), runtime=t.Runtime('inline')).run('Go')\n"
        "assert 'opentelemetry' not in sys.modules\n"
        "sys.modules['opentelemetry'] = None\n"
        "t.instrument()"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stderr.endswith("pip install 'townsim[tracing]'.\n")
