"""Plays the feed in OASIS, on its Reddit platform, whose ranking needs no embedding model."""

import asyncio
import json
import os
import random
import sqlite3
import tempfile
from contextlib import closing

import oasis
from camel.models import StubModel
from camel.types import ChatCompletion, ModelType
from oasis import ActionType, LLMAction, ManualAction
from scenarios import ABOUT, FEED_SIZE, ROUNDS, USERS, Call, hand_over, require, sentence

QUICK_START = (
    "like_post dislike_post create_post create_comment like_comment dislike_comment search_posts "
    "search_user trend refresh do_nothing follow mute"
)
LIKE_OURS = "create_post create_comment like_post repost follow unfollow mute do_nothing"


class Scripted(StubModel):
    def __init__(self):
        super().__init__(ModelType.GPT_4O_MINI)  # for its window, as in the quick start
        self.calls = []

    async def _arun(self, messages, response_format=None, tools=None):
        arguments = json.dumps({"content": sentence(USERS + len(self.calls))})
        function = {"name": "create_post", "arguments": arguments}
        call = {"id": f"call{len(self.calls)}", "type": "function", "function": function}
        reply = {"role": "assistant", "content": None, "tool_calls": [call]}
        sent = [("tools", json.dumps(tools)), *((x["role"], text_of(x)) for x in messages)]
        self.calls.append(Call(True, sent, text_of(reply)))
        choice = {"index": 0, "finish_reason": "tool_calls", "message": reply}
        usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        return ChatCompletion(
            id="", model="", object="chat.completion", created=0, choices=[choice], usage=usage
        )


def text_of(message):
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return (message["content"] or "") + "".join(x["name"] + x["arguments"] for x in functions)


async def play(folder, actions, *, remembers=True):
    random.seed(0)
    profile = {"bio": ABOUT, "persona": ABOUT, "age": 40, "gender": "female", "mbti": "ENFJ"}
    with open(f"{folder}/users.json", "w", encoding="utf-8") as file:
        json.dump([profile | {"username": f"user{i}", "country": "UK"} for i in range(USERS)], file)
    model, path = Scripted(), f"{folder}/run.db"
    os.environ["OASIS_DB_PATH"] = path
    graph = await oasis.generate_reddit_agent_graph(
        f"{folder}/users.json", model, list(map(ActionType, actions.split()))
    )
    env = oasis.make(graph, oasis.DefaultPlatformType.REDDIT, path)
    await env.reset()
    agents = [agent for _, agent in graph.get_agents()]
    first = (ManualAction(ActionType.CREATE_POST, {"content": sentence(i)}) for i in range(USERS))
    await env.step(dict(zip(agents, first, strict=True)))
    for _ in range(ROUNDS):
        await env.step({agent: LLMAction() for agent in agents})
        for agent in () if remembers else agents:
            agent.reset()
    await env.close()
    with closing(sqlite3.connect(path)) as db:
        [(posts,)] = db.execute("SELECT count(*) FROM post")
    require(posts == USERS * (ROUNDS + 1), "someone did not post")
    shown = {call.messages[-1][1].count('"post_id"') for call in model.calls}
    require(shown == {FEED_SIZE}, f"feeds had {shown} posts")
    return model.calls


def calls_of(actions, **options):
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(play(folder, actions, **options))


if __name__ == "__main__":
    hand_over(
        {
            "OASIS: the quick start's 13 actions": calls_of(QUICK_START),
            "OASIS: 8 actions like ours": calls_of(LIKE_OURS),
            "OASIS: 1 action, history cleared each step": calls_of("create_post", remembers=False),
        }
    )
