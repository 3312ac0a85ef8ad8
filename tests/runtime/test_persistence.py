import subprocess
import sys
import time

import pytest
from barter import Fair, Trader

from townsim import Agent, Run, Runtime, ScriptedModel, UsageError

SHOP = """
import dataclasses, os, sys
from townsim import Entity, Runtime, action

@dataclasses.dataclass
class Item:
    name: str

class Cart(Entity):
    items: list[str] = []

    @action
    def add(self, item: str) -> None:
        self.items.append(item + {suffix!r})

rt = Runtime(sys.argv[1], path="shop.db")
if "cart" not in rt.names:
    rt.inject("cart", Cart())
    rt.inject("item", Item("tea"))
    rt.session("ada").execute("def buy(): cart.add(item.name)")
assert rt.session("ada").execute("buy()").ok
print(rt.retrieve("cart", Cart).items, rt.retrieve("item", Item), flush=True)
{ending}
"""


@pytest.mark.parametrize("backend", ["inline", "process"])
@pytest.mark.parametrize("ending", ["rt.close()", "os._exit(0)"])
def test_a_later_process_finds_everything_and_brings_its_own_classes(backend, ending):
    def run(suffix):
        code = SHOP.format(suffix=suffix, ending=ending)
        return subprocess.check_output([sys.executable, "-c", code, backend], text=True)

    assert run("") == "['tea'] Item(name='tea')\n"
    assert run("") == "['tea', 'tea'] Item(name='tea')\n"
    assert run("!") == "['tea', 'tea', 'tea!'] Item(name='tea')\n"
    assert Run.open("shop.db").state()[0]["items"] == ["tea", "tea", "tea!"]
    assert Run.open("shop.db").why("cart.items").code == "buy()"


def test_sessions_keep_their_rights_and_refs_are_found_by_name(backend):
    with Runtime(backend, path="a.db") as rt:
        fair = rt.inject("fair", Fair(traders=[Trader(name="ada"), Trader(name="bo")]))
        rt.session("ada", me=fair.traders[0]).execute("friend = fair.traders[1]")
    with Runtime(backend, path="a.db") as rt:
        assert (rt.names, rt.sessions) == (["fair", "world"], ["ada"])
        assert rt.session("ada").execute("me.give(friend, 2)").ok
        assert not rt.session("ada").execute("friend.secret").ok
        assert rt.ref("fair").traders[1].coins == 12


def said_before(rt, name):
    """What the agent's next request holds of earlier tasks."""
    model = ScriptedModel(["Noted."])
    Agent(name, model=model, runtime=rt).run(f"a task for {name}")
    return [message.content for message in model.requests[0].messages[1:-1]]


def test_conversations_are_found_by_name_until_a_reset_or_a_close():
    with Runtime("inline", path="a.db") as rt:
        for name in ("ada", "bo", "cy"):
            assert said_before(rt, name) == []
            rt.session(name).execute("x = 1")
    with Runtime("inline", path="a.db") as rt:
        rt.session("bo").reset()
        rt.session("cy").close()
    with Runtime("inline", path="a.db") as rt:
        assert sorted(rt.sessions) == ["ada", "bo"]
        assert [rt.session(name).execute("x").ok for name in ("ada", "bo", "cy")] == [
            True,
            False,
            False,
        ]
        assert said_before(rt, "ada") == ["a task for ada", "Noted."]
        assert said_before(rt, "bo") == said_before(rt, "cy") == []
    assert len(Run.open("a.db").calls()) == 6


def test_a_reset_ends_the_conversation_of_a_live_agent():
    with Runtime("inline") as rt:
        model = ScriptedModel(["One.", "Two."])
        agent = Agent("ada", model=model, runtime=rt)
        agent.run("first")
        agent.session.reset()
        agent.run("second")
    assert [message.content for message in model.requests[1].messages[1:]] == ["second"]


def test_a_session_expires_when_it_has_not_been_used_for_its_time_to_live(monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    with Runtime("inline", path="a.db") as rt:
        idle, busy = rt.session("idle", ttl=60), rt.session("busy", ttl=60)
        rt.session("persistent")
        said_before(rt, "busy")
        for _ in range(3):
            now[0] += 40
            assert busy.execute("x = 1").ok
        with pytest.raises(UsageError, match="expired"):
            idle.execute("1")
    with Runtime("inline", path="a.db") as rt:
        assert sorted(rt.sessions) == ["busy", "persistent"]
    now[0] += 61
    with Runtime("inline", path="a.db") as rt:
        assert rt.sessions == ["persistent"]
        assert not rt.session("busy").execute("x").ok
        assert said_before(rt, "busy") == []


def test_what_neither_a_checkpoint_nor_the_journal_brings_back_is_named(caplog):
    with Runtime("process", path="a.db") as rt:
        rt.session("ada").execute("import uuid; x = 1; squares = (n for n in range(3))")
        rt.session("ada").execute("token = uuid.uuid4()")
        token = rt.session("ada").retrieve("token")
    with Runtime("process", path="a.db") as rt:
        assert (
            rt.session("ada")
            .execute("x")
            .output.startswith("1\nNote: The runtime was restored without squares")
        )
        assert rt.session("ada").retrieve("token") == token
    assert "squares of session ada" in caplog.text
