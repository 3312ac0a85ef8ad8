"""A client plays one character through `townsim mcp`. All the others are rule-based."""

import sys

import httpx2
import pytest
from mcp import Client, StdioServerParameters

from townsim import Run, Simulation

SECRETS = '''
import os

from townsim import Entity, retire

print("printed on import")

class Loud(Village):
    def setup(self, agents: int) -> None:
        self.farmers = [Keen(name=f"farmer{i}", plan=f"secret{i}") for i in range(agents)]

    def step(self) -> None:
        print("printed in a step")

class Keen(Farmer):
    def observe(self) -> str:
        return f"You have {self.coins} coins."

    def routine(self) -> str:
        return "me.give(world.farmers[2], 1)"

    @action
    def end_turn(self) -> None:
        """An action whose name is taken."""
        self.plan = "dozing"

    @action
    def leave(self) -> None:
        retire(self)

os.write(1, b"written to the descriptor")
'''
LOUD = ("village.py:Loud", "--as", "farmer0", "--agents", 3, "--out", "run.db")
HTTP = ("--http", "--json")


def coins(path, tick=None):
    return [entity["coins"] for entity in Run(path).state(tick) if "coins" in entity]


def test_a_client_plays_with_its_characters_rights_and_the_run_is_like_any_other(cli, serve):
    cli.village(SECRETS)
    server, file = serve(*LOUD, "--ticks", 2), cli.folder / "run.db"
    with server.client() as call:
        tools = call.tools()
        assert {"observe", "execute", "end_turn", "give", "end_turn_action"} <= set(tools)
        assert "wait" not in tools
        assert tools["give"].input_schema["required"] == ["to", "coins"]
        seen = call("observe")
        assert "Tick 1. It is your turn.\nYou have 10 coins." in seen
        assert "def give(" in seen and '"farmer1"' in seen
        assert "remember(" in seen and "llm_query" not in seen
        assert "secret0" in call("execute", code="mine = me.plan; mine")
        assert "secret1" not in call.refused("execute", code="world.farmers[1].plan")
        assert "Refused" in call.refused("execute", code="me.coins = 99")
        assert "no_debt" in call.refused("give", to="farmer1", coins=11)
        assert "to must be" in call.refused("give", to="nobody", coins=1)
        assert "takes these arguments" in call.refused("give", to="farmer1")
        assert "needs some code" in call.refused("execute", code=" ")
        assert "as text: code" in call.refused("execute", code=1)
        assert "no tool named 'fly'" in call.refused("fly")
        assert "farmer0.coins: 10 → 7" in call("give", to="farmer1", coins=3)
        assert "dozing" in call("end_turn_action")
        assert "Tick 2. It is your turn.\nYou have 7 coins." in call("end_turn")
        assert "secret0" in call("execute", code="me.give(world.farmers[1], 2); mine")
        assert "The run is over, after 2 ticks" in call("end_turn")
        assert coins(file) == [5, 13, 12]
        assert "The run is over" in call.refused("execute", code="1")
    log = server.finish()
    assert "printed on import" in log and "written to the descriptor" in log
    assert "An MCP client plays farmer0." in log

    run = Run(file)
    assert run.settings["person_client"] == "an MCP client"
    assert run.why("farmer0.coins", 1).author == "farmer0"
    assert cli.json_of("replay", "run.db", "--backend", "inline")["ticks"] == 2
    change = "world.weather = 'rain'"
    cli("fork", "run.db", "--tick", 0, "--do", change, "--out", "fork.db", "--backend", "inline")
    assert coins(cli.folder / "fork.db") == [5, 13, 12]


def test_a_client_that_starts_its_server_again_goes_on_in_the_same_turn(cli, serve):
    cli.village(SECRETS)
    first = serve(*LOUD, "--ticks", 2)
    with first.client(mode="legacy") as call:
        call("end_turn")
        call("execute", code="kept = 41")
        call("give", to="farmer1", coins=4)
    assert "To carry on: townsim mcp run.db" in first.finish()
    assert "seed is 0 and not 1" in cli("mcp", *LOUD, "--seed", 1, status=2).stderr
    assert "--seed sets up a new run" in cli.mistake("mcp", "run.db", "--seed", 1)

    second = serve(*LOUD, "--ticks", 2)
    with second.client() as call:
        seen = call("observe")
        assert "Tick 2." in seen and "me.give(to=farmer1, coins=4)" in seen
        assert "42" in call("execute", code="kept + 1")
        assert "over, after 2 ticks" in call("end_turn")
    second.finish()
    assert coins(cli.folder / "run.db") == [6, 12, 12]

    third = serve("run.db", "--ticks", 3)
    with third.client() as call:
        assert "Tick 3." in call("observe")
        assert "farmer0 retired" in call("leave")
        assert "farmer0 has left the world" in call("end_turn")
    third.finish()
    assert Simulation.replay(cli.folder / "run.db", backend="process").ok


def test_a_call_never_spends_a_turn_that_the_client_has_not_seen(cli, serve):
    cli.village(SECRETS)
    server = serve(*LOUD, "--ticks", 9, "--max-steps", 1)
    with server.client() as call:
        call("give", to="farmer1", coins=1)
        assert "Tick 2." in call("end_turn")
        call("give", to="farmer1", coins=1)
        assert "Your turn is over" in call.refused("give", to="farmer1", coins=1)
        assert "Your turn is over" in call("observe")
        assert "Tick 3. It is your turn.\nYou have 8" in call("end_turn")
        call("execute", code="rest(2)")
        woken = call("end_turn")
        assert "Tick 5: you rest." in woken and "Tick 6. It is your turn." in woken
    server.finish()


SEALED = """
class Rounds(Loud):
    simultaneous = True

    def turn(self, round: int):
        return self.farmers if round < 2 else None
"""


def test_a_sealed_move_is_told_when_its_round_ends(cli, serve):
    cli.village(SECRETS + SEALED)
    server = serve("village.py:Rounds", *LOUD[1:], "--ticks", 1)
    with server.client() as call:
        assert "→" not in call("give", to="farmer1", coins=3)
        assert "10" in call("execute", code="world.farmers[2].coins")
        revealed = call("end_turn")
        assert "farmer0.coins: 10 → 7" in revealed
        assert "Tick 1. It is your turn.\nYou have 7 coins." in revealed
        assert revealed in call("observe")
        call("give", to="farmer1", coins=1)
        last = call("end_turn")
        assert "farmer0.coins: 7 → 6" in last and "The run is over" in last
    server.finish()


SLOW = """
import pathlib, time

class Slow(Loud):
    def step(self) -> None:
        while not pathlib.Path("go").exists():
            time.sleep(0.01)
"""


def test_over_http_a_slow_tick_and_a_client_that_leaves_lose_no_turn(cli, serve):
    cli.village(SECRETS + SLOW)
    server = serve("village.py:Slow", *LOUD[1:], "--ticks", 3, "--wait", 0.2, *HTTP)

    def turn(call):
        return next(seen for _ in range(300) if "still acting" not in (seen := call("observe")))

    with server.client() as call:
        assert "Tick 1." in turn(call)
        assert "still acting" in call("end_turn")
        assert "still acting" in call("end_turn")
        assert "This was not done" in call.refused("give", to="farmer1", coins=1)
    (cli.folder / "go").touch()
    with server.client(mode="legacy") as call:
        assert "Tick 2. It is your turn.\nYou have 10 coins." in turn(call)

    url, token = server.address["url"], server.address["token"]
    bare = url.partition("?")[0]
    assert bare.startswith("http://127.0.0.1:") and len(token) >= 32
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    message = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    with httpx2.Client(trust_env=False, verify=False) as http:

        def status(to, **headers):
            headers["accept"] = "application/json, text/event-stream"
            return http.post(to, json=message, headers=headers).status_code

        assert status(bare, authorization=f"Bearer {token}") == 200
        assert status(url, origin=bare.removesuffix("/mcp")) == 200
        assert status(bare) == status(f"{bare}?token=é") == 401
        assert status(bare, authorization="Bearer wrong") == 401
        assert status(url, host="example.test") == 421
        assert status(url, origin="http://example.test") == 403
        assert status(url, origin="http://127.0.0.1:1") == 403
    port = bare.split(":")[2].removesuffix("/mcp")
    assert "already in use" in cli.mistake("mcp", "town", "--port", port)
    log = server.finish(status=1)
    assert "To carry on: townsim mcp run.db --as farmer0 --http" in log and token not in log


GROWING = """
class Stall(Entity):
    name: str
    sold: int = 0

    @action
    def buy(self) -> None:
        self.sold += 1

class Growing(Loud):
    stalls: list[Stall] = []

    def step(self) -> None:
        self.stalls.append(Stall(name=f"stall{self.tick}"))
"""


def test_a_client_is_told_of_a_new_tool_and_a_fork_finds_its_entity_by_name(cli, serve):
    cli.village(SECRETS + GROWING)
    server = serve("village.py:Growing", *LOUD[1:], "--ticks", 2)
    with server.client(mode="legacy") as call:
        before = set(call.tools())
        call("end_turn")
        [new] = set(call.tools()) - before
        assert "sold: 0 → 1" in call(new)
        assert [type(each).__name__ for each in server.strays] == ["ToolListChangedNotification"]
        call("end_turn")
    server.finish()
    shift = "unseen = type(world.farmers[0])(name='unseen')"
    cli("fork", "run.db", "--tick", 0, "--do", shift, "--out", "fork.db", "--backend", "inline")
    parent, fork = (
        next(each for each in Run(cli.folder / file).state() if each["entity"] == "stall1")
        for file in ("run.db", "fork.db")
    )
    assert parent["entity_id"] != fork["entity_id"]
    assert parent["sold"] == fork["sold"] == 1


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["village.py"], "with --as NAME. Try: farmer0, farmer1"),
        (["village.py", "--as", "farmer"], "no character named 'farmer' to play. Did you mean"),
        (["gone.db"], "there is no file gone.db. With --runtime"),
        (["town", "--json"], "--json needs --http"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(cli, args, said):
    cli.village()
    assert said in cli.mistake("mcp", *args, "--backend", "inline")
    assert not list(cli.folder.rglob("*.db"))


def test_the_sdk_starts_the_server_itself_on_ray(cli, portal):
    words = ["-P", "-c", "from townsim.cli.main import main; main()", "mcp", "town"]
    words += ["--as", "Ada", "--agents", "3", "--ticks", "1", "--out", "run.db"]
    command = StdioServerParameters(command=sys.executable, args=words, cwd=cli.folder, env=cli.env)
    strays = []

    async def note(message):
        strays.append(message)

    async def play():
        async with Client(command, message_handler=note) as client:
            for _ in range(40):
                told = (await client.call_tool("end_turn")).content[0].text
                if "The run is over" in told:
                    return told

    assert "after 1 tick" in portal.call(play)
    assert strays == []
    assert Run(cli.folder / "run.db").settings["backend"] == "ray"
