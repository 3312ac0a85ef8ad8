"""Plays the meeting and the feed in townsim."""

import json
import tempfile

from meeting import Meeting
from scenarios import (
    ABOUT,
    FEED_SIZE,
    NEIGHBOURS,
    ROUNDS,
    TOPIC,
    USERS,
    Call,
    require,
    sentence,
)

from townsim import Reply, ScriptedModel, Simulation, ToolCall
from townsim.worlds.feed import Feed


def play(world, ticks, name, arguments, **options):
    """Each turn takes the action of this name. Gives the calls and the last metrics."""
    calls = []

    def answer(request):
        given = arguments(sentence(len(calls)))
        if request.purpose == "tools":
            reply = Reply("", tool_calls=(ToolCall(name, json.dumps(given)),))
        elif request.purpose == "choice":
            reply = Reply(json.dumps({"action": {"name": name, "arguments": given}}))
        elif request.purpose == "code":
            reply = Reply(f"```python\nme.{name}({', '.join(map(repr, given.values()))})\n```")
        else:
            reply = Reply(sentence(len(calls)))
        tools = [{"type": "function", "function": tool} for tool in request.tools]
        messages = [("tools", json.dumps(tools))] if tools else []
        messages += [(x.role, text_of(x.content, x.tool_calls)) for x in request.messages]
        messages += [("schema", json.dumps(request.schema))] if request.schema else []
        calls.append(Call(True, messages, text_of(reply.text, reply.tool_calls)))
        return reply

    with tempfile.TemporaryDirectory() as folder:
        options |= {"model": ScriptedModel(answer), "backend": "inline", "out": f"{folder}/run.db"}
        with Simulation(world, **options) as sim:
            summary = sim.run(ticks)
    require(not summary.failed_cells and not summary.problems, "a turn failed")
    return calls, summary


def text_of(content, tool_calls):
    return content + "".join(call.name + call.arguments for call in tool_calls)


def meeting():
    setups, steps = {}, ROUNDS * len(NEIGHBOURS)
    for label, interface in ("`code`, the default", "auto"), ("`choice`", "choice"):
        calls, summary = play(
            Meeting, steps, "say", lambda words: {"words": words}, interface=interface
        )
        require(summary.cells == steps, "someone did not speak")
        setups[f"townsim: {label}"] = calls
    return setups


def feed():
    settings = {"topic": TOPIC, "feed_size": FEED_SIZE, "activity": 1.0, "bots": 0.0}
    settings["personas"] = [{"About": ABOUT}] * USERS
    setups = {}
    for label, interface in ("`code`, the default", "auto"), ("`tools`", "tools"):
        calls, summary = play(
            Feed,
            ROUNDS,
            "post",
            lambda words: {"text": words, "opinion": 70},
            agents=USERS,
            settings=settings,
            interface=interface,
        )
        require(summary.metrics["posts"] == USERS * (ROUNDS + 1), "someone did not post")
        shown = {call.messages[-1][1].count("\n#") for call in calls}
        require(shown == {FEED_SIZE}, f"feeds had {shown} posts")
        setups[f"townsim: {label}, 8 actions"] = calls
    return setups
