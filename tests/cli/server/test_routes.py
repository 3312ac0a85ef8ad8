"""The live page's server, through HTTP. All its characters are rule-based or scripted."""

import asyncio
import json
import socket
import threading
from contextlib import closing

import pytest
from fake_server import FakeServer

from townsim import Run, Simulation
from townsim.worlds.town import Town

INLINE = ("--backend", "inline", "--pace", 0)
SECRET = "hidden-treasure"
KEEPS_SECRETS = f"""
    from townsim import Scene

    class Spy(Farmer):
        '''You are a spy.'''
        place: str = private(default="{SECRET} cave")

        def routine(self):
            return "print(me.plan, me.place)\\nme.give(world.farmers[0], 1)"

    class Secrets(Village):
        code: str = private(default="")

        def setup(self, agents):
            self.farmers = [Spy(name=f"spy{{i}}", plan="{SECRET}") for i in range(agents)]
"""
GIVE = "```python\nme.give(world.farmers[0], 1)\n```"


@pytest.fixture(scope="module")
def spies(module_cli, module_serve):
    world = module_cli.village(KEEPS_SECRETS, "spies.py")
    served = module_serve("serve", world, "--agents", 3, "--set", f"code={SECRET}", *INLINE)
    served.post("execute", code=f"world.code = '{SECRET}!'")
    served.post("execute", code="raise ValueError(world.code)")
    served.step(2)
    return served


def test_it_listens_on_loopback_and_each_request_needs_the_token_our_host_and_origin(spies):
    assert spies.url.startswith("http://127.0.0.1:") and len(spies.token) >= 32
    own, step = f"?token={spies.token}", "/runs/0/step"
    for path in ("/", "/?token=", "/?token=%ff", "/events", "/runs/0/totals", "/nothing"):
        assert spies.request(path)[0] == 403
    assert spies.request(step, b"{}")[0] == 403
    for host in (f"town.example:{spies.port}", "127.0.0.1.town.example", "[x"):
        assert spies.request(step + own, b"{}", Host=host)[0] == 403
    for origin in ("http://town.example", "null", f"http://127.0.0.1:{spies.port + 1}"):
        assert spies.request(step + own, b"{}", Origin=origin)[0] == 403
        assert spies.request("/events" + own, Origin=origin)[0] == 403
    assert spies.request(step + own)[0] == 405
    assert spies.until()["tick"] == 2
    tunnel = {"Host": "localhost:9", "Origin": "http://localhost:9"}
    status, page = spies.request("/", Authorization=f"Bearer {spies.token}", **tunnel)
    assert status == 200 and "default-src 'none'" in page and "connect-src 'self'" in page


def test_a_watcher_is_sent_nothing_private_and_can_do_nothing(spies):
    def told(token):
        ticks = spies.get("ticks", token=token, start=0, end=2)
        return ticks, spies.get("totals", token=token), spies.until(token=token)

    ticks, totals, status = told(spies.watch_token)
    assert all(SECRET in json.dumps(part) for part in told(spies.token))
    text = json.dumps([ticks, totals, status])
    assert SECRET not in text and spies.token not in text and totals["settings"]["seed"] != 0
    assert list(ticks["tracks"]["traits"]) == ["coins"] and ticks["map"] is None
    assert totals["metrics"][0]["values"] == [10, 12, 14]
    for read in ("turns", "entity", "reach", "network", "prompt", "persona", "last-write"):
        assert spies.request(f"/runs/0/{read}?token={spies.watch_token}")[0] == 403
    for command in ("play", "pause", "step", "execute", "assign", "fork", "resume", "take-over"):
        assert spies.request(f"/runs/0/{command}?token={spies.watch_token}", b"{}")[0] == 403


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("step", {"ticks": 0}, ">= 1"),
        ("pace", {"secs": 1}, "unknown field `secs`"),
        ("assign", {"entity": 2, "name": "coins", "text": "many"}, "'many' is not a value"),
        ("assign", {"entity": 2, "name": "coins", "text": "'7'"}, "coins holds a number"),
        ("assign", {"entity": 2, "name": "cions", "text": "7"}, "no such field"),
        ("assign", {"entity": 99, "name": "coins", "text": "7"}, "99"),
        ("assign", {"entity": 2, "name": "coins", "text": "-1"}, "no_debt"),
        ("take-over", {"agent": "spy9"}, "no character named 'spy9'"),
        ("act", {"code": "pass"}, "no character has been taken over"),
        ("interview", {"agent": "spy0", "text": "Who?"}, "--stand-in MODEL"),
        ("fork", {"tick": 7}, "there is no tick 7"),
        ("fork", {"tick": 1, "code": "1 +"}, "not valid Python"),
        ("fork", {"tick": 1, "code": "1 / 0"}, "ZeroDivisionError"),
    ],
)
def test_a_bad_request_is_told_its_cause_and_changes_nothing(spies, route, body, cause):
    before = Run(spies.file).state()
    assert cause in spies.post(route, status=400, **body)
    assert Run(spies.file).state() == before
    assert list(spies.file.parent.glob("*.db*")) == list(spies.file.parent.glob("secrets-*.db*"))
    assert not list(spies.file.parent.glob("*fork*"))


def test_a_body_that_is_no_json_or_too_large_is_refused(spies):
    path = f"/runs/0/execute?token={spies.token}"
    assert [spies.request(path, body)[0] for body in (b"{", b'{"code": "\xff"}')] == [400, 400]
    assert spies.request(path, json.dumps({"code": "#" * 1_000_000}).encode())[0] == 413
    assert spies.request(f"/runs/5/totals?token={spies.token}")[0] == 404


def test_edits_and_a_played_turn_are_recorded_and_replay(cli, serve):
    served = serve("serve", cli.village(), "--agents", 3, "--ticks", 3, *INLINE)
    assert served.until()["state"] == "paused"
    farmer = served.get("entity", name="farmer1")
    served.post("assign", entity=farmer["number"], name="coins", text="50")
    served.post("assign", entity=farmer["number"], name="plan", text="'; 1", is_text=True)
    served.post("take-over", agent="farmer1")
    served.post("play")
    turn = served.until(lambda run: run["player"] and run["player"]["turn"])["player"]["turn"]
    assert turn["tick"] == 1 and "coins=50" in turn["observation"]
    served.post("act", step=turn["step"], code="me.coins = 999")
    player = served.until(lambda run: (run["player"]["turn"] or turn) != turn)["player"]
    assert "cannot set" in player["lines"][-1]["error"]
    assert "is over" in served.post("act", status=400, step=turn["step"], code="pass")
    served.post("act", step=player["turn"]["step"], code="me.give(world.farmers[2], 40)")
    served.until(lambda run: (run["player"]["turn"] or turn)["tick"] == 2)
    served.post("take-over", agent=None)
    served.until(lambda run: run["state"] == "ended")
    summary = served.stop(0)

    run = Run(served.file)
    own = {cell["tick"]: cell["code"] for cell in run.cells() if cell["author"] == "farmer1"}
    assert own[1].endswith("40)") and 2 not in own and "random.choice" in own[3]
    assert run.why("farmer1.plan").author == "orchestrator" and run.state()[2]["plan"] == "'; 1"
    assert (summary["status"], run.settings["person"]) == ("finished", None)
    assert Simulation.replay(served.file, backend="inline").ok


def test_taking_over_on_the_free_schedule_loses_no_late_reply(cli, serve):
    may_reply = threading.Event()

    async def reply(body):
        if "farmer2" in body["messages"][0]["content"]:
            await asyncio.to_thread(may_reply.wait, 90)
        return GIVE

    with FakeServer(reply) as server:
        world = [cli.village(), "--agents", 3, "--schedule", "free"]
        served = serve("serve", *world, "--model", "m", "--base-url", server.url, *INLINE)
        assert served.step()["thinking"] == ["farmer2"]
        served.post("take-over", agent="farmer1")
        may_reply.set()
        served.post("step")
        turn = served.until(lambda run: run["player"] and run["player"]["turn"])["player"]["turn"]
        served.post("act", step=turn["step"], code="")
        served.post("take-over", agent=None)
        served.until(lambda run: run["state"] == "paused")
        while len(calls := [x for x in Run(served.file).calls() if x["agent"] == "farmer2"]) < 2:
            served.step()
        served.stop(1)
    assert [each["role"] for each in Run(served.file).prompt(calls[1]["id"])].count(
        "assistant"
    ) == 1
    assert Simulation.replay(served.file, backend="inline").ok


def test_a_character_is_handed_back_when_no_page_is_left(cli, serve):
    hurried = "import townsim.cli.server.branches as b; b.ABSENCE = 0"
    (cli.folder / "hurry.py").write_text(hurried)
    world = cli.village("import sys\nif 'townsim.cli.driver' in sys.modules: import hurry")
    served = serve("run", world, "--serve", "--play", "farmer0", "--ticks", 2, *INLINE)
    served.until(lambda run: run["player"] and run["player"]["turn"])
    while "reached its end" not in served.errors:
        assert served.process.poll() is None
        threading.Event().wait(0.05)
    assert served.until()["notices"] == ["No page was open, so farmer0 was handed back."]


def test_a_page_that_reads_nothing_does_not_hold_the_run_up(cli, serve):
    served = serve("serve", cli.village(), "--agents", 2, "--ticks", 150, *INLINE)
    for _ in range(20):  # each status is now too large for the sockets' buffers
        served.post("execute", code="print('x' * 4000)" + " #" * 2000)
    with closing(socket.socket()) as events, closing(socket.socket()) as page:
        upgrade = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
        upgrade += "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
        for stalled, path, more in (events, "/events", upgrade), (page, "/", ""):
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            stalled.connect(("127.0.0.1", served.port))
            request = f"GET {path}?token={served.token} HTTP/1.1\r\nHost: localhost\r\n{more}\r\n"
            stalled.sendall(request.encode())
        assert events.recv(12) == b"HTTP/1.1 101"
        served.post("play")
        served.until(lambda run: run["state"] == "ended")
        assert served.stop(0)["ticks"] == 150


TELLS_OF_LOADING = "\nprint('the code ran')\n"


def test_a_run_file_runs_no_code_and_is_not_changed_until_it_is_resumed(cli, serve):
    cli("run", cli.village(TELLS_OF_LOADING), "--agents", 2, "--ticks", 2, "--out", "a.db")
    (cli.folder / "village.py").unlink()
    before = (cli.folder / "a.db").read_bytes()
    served = serve("serve", "a.db", *INLINE)
    assert served.until()["state"] == "recorded"
    assert served.get("ticks", start=0, end=2)["agents"] == ["farmer0", "farmer1"]
    assert served.get("totals")["cells"] == 4 and served.get("turns", tick=1)["entries"]
    assert served.get("entity", name="world", tick=1)["class"] == "Village"
    for command in ("play", "step", "execute", "take-over", "interview"):
        assert "Resume or fork it first" in served.post(command, status=400)
    assert served.request(f"/runs/0/persona?name=farmer0&token={served.token}")[0] == 400
    assert (cli.folder / "a.db").read_bytes() == before and "the code ran" not in served.errors

    fork = served.post("fork", tick=1, code="world.farmers[0].coins = 70")
    served.until(lambda run: run["tick"] == 2, fork)
    assert served.get("totals", fork)["fork"]["firstTick"] == 2
    assert (cli.folder / "a.db").read_bytes() == before
    served.post("resume")
    assert "the code ran" not in str(served.until())
    served.step(run=fork)
    served.until(lambda run: run["tick"] == 3)  # the parent keeps up with its fork
    assert not served.stop(0)
    assert len(Run(cli.folder / "a.db").ticks()) == 4


def test_a_run_file_is_followed_while_another_program_writes_it(cli, serve):
    with Simulation(Town, agents=3, backend="inline", out=cli.folder / "a.db") as sim:
        served = serve("serve", "a.db")
        sim.run(2)
        served.until(lambda run: run["tick"] == 2)
        assert "a.db" in served.post("resume", status=400)


def test_thinking_spending_interviews_and_one_budget_for_all_branches(cli, serve):
    may_reply = threading.Event()

    async def reply(body):
        await asyncio.to_thread(may_reply.wait, 90)
        return "Hens." if "interviewer" in body["messages"][-1]["content"] else GIVE

    with FakeServer(reply) as server:
        model = ["--model", "m", "--base-url", server.url, "--max-calls", 8]
        prices = ["--input-price", 1000, "--output-price", 1000]
        served = serve("serve", cli.village(), "--agents", 2, *model, *prices, *INLINE)
        served.post("step")
        assert sorted(served.until(lambda run: run["thinkers"] == 2)["thinking"]) == [
            "farmer0",
            "farmer1",
        ]
        watched = served.until(token=served.watch_token)
        assert (watched["thinkers"], watched["thinking"]) == (2, [])
        may_reply.set()
        served.until(lambda run: run["state"] == "paused")
        spent = served.step()["spending"]
        assert spent["calls"] == [4, 8]
        assert spent["cost"] == [pytest.approx(spent["tokens"][0] / 1000), None]

        [call] = served.get("turns", tick=2, agent="farmer1")["calls"]
        assert served.get("prompt", entry=call["id"]) == Run(served.file).prompt(call["id"])
        assert "keep hens" in served.get("persona", name="farmer1")
        for tick in (1, 2):
            served.post("interview", agent="farmer1", tick=tick, text="What do you keep?")
            assert f"Tick {tick} is over" in server.requests[-1]["messages"][-1]["content"]
        assert [each["text"] for each in served.until()["interviews"]] == ["Hens.", "Hens."]
        assert len(Run(served.file).calls()) == 4

        fork = served.post("fork", tick=1, code="world.weather = 'rain'")
        served.until(lambda run: run["tick"] == 2, fork)
        served.post("play")
        assert "budget" in served.until(lambda run: run["state"] == "stopped")["failure"]
        assert len(server.requests) == 8
        assert "budget" in served.stop(1)["reason"]


def test_a_stand_in_answers_for_a_rule_based_character_and_plays_no_one(cli, serve):
    with FakeServer(["Hens."]) as server:
        served = serve("serve", cli.village(), "--stand-in", "m", "--base-url", server.url, *INLINE)
        served.step()
        served.post("interview", agent="farmer1", text="What do you keep?")
    [answer] = served.until()["interviews"]
    assert (answer["text"], answer["standIn"], len(server.requests)) == ("Hens.", True, 1)


def test_ctrl_c_leaves_a_run_that_resume_serves_to_its_end(cli, serve):
    served = serve("serve", cli.village(), "--ticks", 3, "--out", "a.db", *INLINE)
    served.step()
    assert served.stop(1)["resume"] == "townsim resume a.db"
    served = serve("resume", "a.db", "--serve", *INLINE)
    served.until(lambda run: run["state"] == "ended")
    unbroken = cli.json("village.py", "--ticks", 3)
    assert served.stop(0)["state_hash"] == unbroken["state_hash"]


def test_mistakes_in_the_command_are_named_before_any_file_is_made(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"at port {port}: Address already in use" in cli.mistake(
            "serve", "town", "--port", port
        )
    assert "--port are for --serve" in cli.mistake("run", "town", "--port", 8)
    assert "there is no file a.db" in cli.mistake("serve", "a.db")
    assert "--seed is for a new run" in cli.mistake("serve", "a.db", "--seed", 1)
    assert "no world named 'twon'" in cli.mistake("serve", "twon")
    assert list(cli.folder.iterdir()) == []
