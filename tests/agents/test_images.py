"""Figures and a task's images on their way to a model and a run file. All replies are scripted."""

import asyncio
import base64
import io
import json
import sqlite3
from contextlib import closing

import PIL.Image
import pytest
from asking import ask, on
from fake_providers import Anthropic, Azure, Bedrock, Gemini, Responses, Turn
from fake_server import FakeServer, error

from townsim import (
    Agent,
    CellRan,
    Character,
    Image,
    Message,
    Reply,
    Run,
    Runtime,
    ScriptedModel,
    Simulation,
    ToolCall,
    UsageError,
    World,
    action,
)


def png(width, kind="png"):
    PIL.Image.new("RGB", (width, 1)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def showing(width, more=""):
    return f"```python\nimport PIL.Image\ndisplay(PIL.Image.new('RGB', ({width}, 1)))\n{more}```"


def seen(request):
    return [image.description for message in request.messages for image in message.images]


def count(path, table):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


CHART = Image(png(2), "Sales by month")
LOOK = (Message("user", "Look.", images=(CHART,)), Message("user", "Well?"))


def test_a_figure_reaches_the_events_the_model_and_the_file_once():
    async def events(agent):
        return [event async for event in agent.stream("Draw.")]

    model = ScriptedModel([showing(3), showing(3, "finish()"), "Yes."])
    with Runtime("inline", packages=["PIL"], path="run.db") as rt:
        happened = asyncio.run(events(Agent("ada", model=model, runtime=rt)))
    [figure], [again] = (x.result.figures for x in happened if isinstance(x, CellRan))
    assert figure == again and model.requests[1].messages[-1].images == (figure,)
    with Runtime("inline", path="run.db") as rt:  # the second figure has yet to be shown
        Agent("ada", model=model, runtime=rt).run("Are they the same?")
    assert seen(model.requests[2]) == ["3x1 image"] * 2
    run = Run("run.db")
    assert [(row["author"], row["image"]) for row in run.figures()] == [("ada", figure)] * 2
    assert run.prompt(2)[-1]["images"] == [figure.digest]
    assert count("run.db", "images") == 1


class Painter(Character):
    @action
    def paint(self) -> None:
        """Paint."""
        PIL.Image.new("RGB", (self.world.tick, 1)).show()


class Studio(World):
    painter: Painter | None = None

    def setup(self, agents):
        self.painter = Painter(name="pia")


def test_a_fork_has_the_figures_so_far_and_reuses_the_parents_replies():
    model = ScriptedModel(lambda request: "```python\nme.paint()\n```")
    options = {"model": model, "backend": "inline"}
    with Simulation(
        Studio, agents=1, packages=["PIL"], out="run.db", max_steps=1, **options
    ) as sim:
        sim.run(3)
    assert seen(model.requests[-1]) == ["1x1 image", "2x1 image"]
    with Simulation.fork("run.db", tick=1, out="fork.db", **options) as fork:
        assert count("fork.db", "images") == 1
        fork.run(2)
    assert len(model.requests) == 3 and Run("fork.db").figures() == Run("run.db").figures()


def test_the_figure_of_a_tool_call_follows_its_result():
    model = ScriptedModel([Reply("", tool_calls=(ToolCall("paint", "{}"),))] * 2)
    options = {"model": model, "backend": "inline", "interface": "tools"}
    with Simulation(Studio, agents=1, packages=["PIL"], max_steps=1, **options) as sim:
        sim.run(2)
    returned, told = model.requests[1].messages[-2:]
    assert (returned.role, returned.images, told.role, len(told.images)) == ("tool", (), "user", 1)


def test_a_tasks_images_outlast_compaction_and_old_figures_do_not(tmp_path):
    (tmp_path / "Résumé 1.PNG").write_bytes(png(1, "jpeg"))
    widths = iter(range(3, 15))
    model = ScriptedModel(lambda r: "So far." if r.purpose == "summary" else showing(next(widths)))
    with Runtime("inline", packages=["PIL"]) as rt:
        agent = Agent("ada", model=model, runtime=rt, context=8_000)
        agent.run("Compare.", images=["Résumé 1.PNG", PIL.Image.new("L", (9, 9))], max_steps=12)
    steps = [request for request in model.requests if request.purpose != "summary"]
    assert steps[0].messages[-1].images[0].media_type == "image/jpeg"
    assert all(seen(request)[:2] == ["", "9x9 image"] for request in steps)
    assert "13x1 image" in seen(steps[-1]) and "3x1 image" not in seen(steps[-1])


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ("nope.png", "'nope.png' cannot be used as an image: No such file"),
        (b"a,b\n", "not a PNG"),
        (b"", "not a PNG"),
        (png(1) + bytes(4_000_000), "over 3,750,000 bytes"),
        (3, "give a path"),
    ],
    ids=["missing", "text", "empty", "large", "number"],
)
def test_what_is_no_image_is_refused(given, why):
    with Runtime("inline") as rt, pytest.raises(UsageError, match=why):
        Agent("ada", model=ScriptedModel([]), runtime=rt).run("Look.", images=given)


def test_chat_completions_get_the_latest_twenty_images():
    many = tuple(Image(png(n), f"number {n}") for n in range(1, 23))
    with FakeServer(["a", "b"]) as server:
        ask(on(server), messages=LOOK)
        ask(on(server), messages=(Message("user", "Look.", images=many),))
    one, (text, *images) = (request["messages"][0]["content"] for request in server.requests)
    assert one == [
        {"type": "text", "text": "Look.\n\nWell?"},
        {"type": "image_url", "image_url": {"url": CHART.url}},
    ]
    assert [x["image_url"]["url"] for x in images] == [image.url for image in many[2:]]
    assert "too many: number 1; number 2." in text["text"]


@pytest.mark.parametrize("fake", [Anthropic, Gemini, Bedrock, Azure, Responses])
def test_each_provider_gets_the_image(fake):
    pytest.importorskip("pydantic_ai")
    with fake([Turn("a")]) as server:
        assert ask(server.model(), messages=LOOK).notes == ()
    sent = json.dumps(server.requests[0]).replace("-", "+").replace("_", "/")  # Gemini's base64
    assert base64.b64encode(CHART.data).decode() in sent


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "Invalid content type. image_url is only supported by certain models."),
        (400, "messages[1].content must be a string"),
        (500, 'Failed to parse messages: Unsupported content part type: "image_url"'),
        (404, "No endpoints found that support image input"),
    ],
)
def test_a_model_that_refuses_images_is_told_of_them(status, words):
    def serve(body):
        return "ok" if isinstance(body["messages"][0]["content"], str) else error(status, words)

    with FakeServer(serve) as server:
        model = on(server)
        assert "rejects images" in ask(model, messages=LOOK).notes[0]
        ask(model, messages=LOOK)
    assert len(server.requests) == 3
    assert "cannot see images: Sales by month" in server.requests[2]["messages"][0]["content"]
