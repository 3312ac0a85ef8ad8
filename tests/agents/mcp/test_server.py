"""MCP servers' tools as functions, against real server processes."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mcp_odd
import psutil
import pytest
from sample_worlds import code

from townsim import Agent, MCPServer, Runtime, ScriptedModel, ToolError, UsageError

SHOP = [sys.executable, str(Path(__file__).parents[2] / "support" / "mcp_shop.py")]
ODD = [sys.executable, str(Path(__file__).parents[2] / "support" / "mcp_odd.py")]
KEY = {"Authorization": "Bearer open-sesame"}


@contextlib.contextmanager
def shop_over_http():
    with subprocess.Popen([*SHOP, "http"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
        finally:
            process.kill()


def all_end(pids):
    def runs(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while any(map(runs, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(runs, pids))


@pytest.fixture(scope="module")
def url():
    with shop_over_http() as address:
        yield address


@pytest.fixture(scope="module", params=["stdio", "http"])
def shop(request, url):
    where = {"command": SHOP} if request.param == "stdio" else {"url": url, "headers": KEY}
    with MCPServer(**where) as server:
        yield server


@pytest.fixture(scope="module")
def runtime():
    with Runtime("process") as rt:
        yield rt


@pytest.fixture
def run(runtime, shop):
    runtime.bridge("shop", shop)
    return runtime.session("ada").execute


def test_structured_results_are_python_values(run):
    assert run("shop.add(2, b=3) * 2, shop.add(2)").output == "(10, 3)\n"
    receipt = "{'total': 5.0, 'lines': [{'item': 'tea', 'count': 2}]}\n"
    assert run("shop.place_order([{'item': 'tea', 'count': 2}])").output == receipt
    assert run("text, image = shop.label()\ntext, image['data']").output == (
        "('A label', b'\\x89PNG')\n"
    )


def test_text_and_images_beside_a_structured_result_reach_the_cell_unless_they_copy_it(run):
    cell = "got = shop.chart()\ntext, image = got['content']\ngot['sales'], text, image['data']"
    assert run(cell).output == "(3, 'Up a third.', b'\\x89PNG')\n"
    assert run("shop.shelves()[0], shop.variable('UNSET')").output == "(['tea', '7', 2.0], None)\n"


class ForgetfulServer(BaseHTTPRequestHandler):
    """`mcp_odd` over HTTP. It knows only the sessions in `server.live`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        session, method = self.headers["Mcp-Session-Id"], request["method"]
        if method == "initialize":
            self.server.begun += 1
            self.server.live.append(session := str(self.server.begun))
        result = mcp_odd.answer(method, request.get("params") or {})
        body = {"result": result} if result else {"error": {"code": -32601, "message": "What?"}}
        status = 404 if session and session not in self.server.live else 200
        text = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), **body})
        text = text if status == 200 and "id" in request else ""
        self.send_response(status if "id" in request else 202)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        if method == "initialize":
            self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


def test_an_expired_session_is_replaced_once_for_all_the_calls_that_meet_it(runtime, caplog):
    with ThreadingHTTPServer(("127.0.0.1", 0), ForgetfulServer) as http:
        http.live, http.begun = [], 0
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        with MCPServer(url=f"http://127.0.0.1:{http.server_port}/mcp") as server:
            runtime.bridge("odd", server)
            for _ in range(2):
                http.live.clear()
                result = runtime.execute(
                    "[path in text for path, text in zip('xyz', odd.files_read.map('xyz'))]"
                )
                assert result.output == "[True, True, True]\n", result.error
        http.shutdown()
    assert http.begun == 3
    assert caplog.text.count("had ended its session") == 2


def test_a_tool_is_inspected_on_demand(run):
    told = run("shop.place_order?").output
    assert "place_order(lines: list[dict], speed: Literal['slow', 'fast'] = 'slow') -> dict" in told
    assert "Order some goods." in told
    assert "'item' (str): What to buy" in told
    assert "'total' (float)" in told


def test_calls_go_out_together_with_or_without_await(run):
    assert run("await shop.add(1)").output == "2\n"
    assert run("shop.meet.map([20] * 20) == [20] * 20").output == "True\n"
    together = "import asyncio\nawait asyncio.gather(shop.meet(2), shop.meet(party=2))"
    assert run(together).output == "[2, 2]\n"


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("shop.place_order([])", "the order is empty"),
        ("shop.add('x')", "valid integer"),
        ("shop.add(1, c=2)", "TypeError: add(a, b): got an unexpected keyword argument 'c'"),
        ("shop.add(1j, object())", "cannot be sent as JSON"),
    ],
)
def test_a_failed_call_is_an_exception_and_the_server_carries_on(run, call, error):
    assert error in run(call).error
    assert run(f"try: {call}\nexcept Exception: print(shop.add(1))").output == "2\n"


def test_an_agent_takes_servers_and_functions_together(runtime, shop):
    def double(n: int) -> int:
        return 2 * n

    model = ScriptedModel([code("finish(tools.double(tools.add(20)))")])
    agent = Agent("clerk", model=model, runtime=runtime, tools=[shop, double])
    assert agent.run("Count", returns=int).value == 42
    assert "place_order" in model.requests[0].messages[0].content


def test_two_servers_with_the_same_tools_are_told_apart_by_name(runtime, shop):
    with pytest.raises(UsageError, match="dict of names"):
        Agent("two", model=ScriptedModel([]), runtime=runtime, tools=[shop, shop])
    agent = Agent("two", model=ScriptedModel([]), runtime=runtime, tools={"a": shop, "b": shop})
    assert agent.session.execute("tools.a_add(tools.b_add(1))").output == "3\n"


def test_a_bridge_can_allow_some_tools_only(runtime, shop):
    runtime.bridge("till", shop, methods=["add"])
    assert "It has: add" in runtime.execute("till.die()").error
    with pytest.raises(UsageError, match="no tool 'close'"):
        runtime.bridge("till", shop, methods=["close"])


def test_awkward_names_become_python_names_and_go_back_as_they_were(runtime):
    def sent(call):
        return json.loads(runtime.execute(f"print(odd.{call})").output)

    with MCPServer(command=ODD) as server:
        runtime.bridge("odd", server)
        assert sent("import_(None, max_results_=5, max_results=2, top=0)") == [
            "import",
            {"from": None, "max-results": 5, "max_results": 2, "$top": 0},
        ]
        assert sent("import_(**{'from': 'x', 'max-results': None})") == ["import", {"from": "x"}]
        assert sent("files_read('a')") == ["files_read", {"path": "a"}]
        assert sent("files_read_(any={1})") == ["files.read", {"any": [1]}]
        assert sent("n2fa_code({'twigs': []})") == ["2fa code", {"tree": {"twigs": []}}]
        assert sent("prompt_lines_(self=1)") == ["prompt_lines", {"self": 1}]
    assert "it has been closed" in runtime.execute("odd.files_read('a')").error


@pytest.mark.parametrize(
    ("command", "error"),
    [
        (["no-such-program"], "no-such-program cannot be run"),
        ([sys.executable, "-c", "import no_such_sdk"], "No module named 'no_such_sdk'"),
        ([sys.executable, "-c", "import time; time.sleep(120)"], "no answer came in 3 s"),
    ],
)
def test_a_server_that_will_not_start_is_explained_and_leaves_no_process(command, error):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(ToolError, match=f"did not start: .*{error}"):
        MCPServer(command=command, timeout=3).functions()
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_wrong_key_and_a_closed_port_are_named(url):
    with pytest.raises(ToolError, match="HTTP 401"):
        MCPServer(url=url, headers={"Authorization": "Bearer wrong"}).functions()
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(ToolError, match="cannot be reached"):
            MCPServer(url=f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp").functions()


def test_a_server_that_dies_is_quoted_without_its_keys_and_its_children_end(runtime, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for servers")
    with MCPServer(command=SHOP, env={"SHOP_KEY": "a-long-secret"}) as server:
        runtime.bridge("shop", server)
        assert runtime.execute("print(shop.variable('OPENAI_API_KEY'))").output == "None\n"
        pids = json.loads(runtime.execute("shop.spawn()").output)
        assert "out of stock, with <hidden> (exit status 3)" in runtime.execute("shop.die()").error
        assert "its process has ended" in runtime.execute("shop.add(1)").error
        assert all_end(pids)


def test_a_server_that_dies_over_http_is_named(runtime):
    with shop_over_http() as address, MCPServer(url=address, headers=KEY) as server:
        runtime.bridge("shop", server)
        assert "ToolError: the MCP server 127.0.0.1" in runtime.execute("shop.die()").error
        assert "cannot be reached" in runtime.execute("shop.add(1)").error


def test_a_call_that_hangs_runs_out_of_time(runtime):
    with MCPServer(command=ODD, timeout=2) as server:
        before = set(psutil.Process().children(recursive=True))
        runtime.bridge("odd", server)
        [process] = [each for each in before if each.cmdline() == ODD]
        process.suspend()
        assert "no answer came in 2 s" in runtime.execute("odd.files_read('a' * 10**6)").error
    assert all_end([process.pid])


def test_a_frozen_server_does_not_outlive_a_host_that_is_killed():
    script = f"""
import asyncio, townsim
async def main(tools):
    pids = await tools["spawn"]()
    frozen = asyncio.ensure_future(tools["freeze"]())
    await asyncio.sleep(0.3)
    print(pids, flush=True)
    await frozen
asyncio.run(main(townsim.MCPServer(command={SHOP!r}).functions()))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as host:
        pids = json.loads(host.stdout.readline())
        host.kill()
    assert all_end(pids)


def test_without_the_sdk_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "townsim.agents.mcp.connection", raising=False)
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(UsageError, match=r"townsim\[mcp\]"):
        MCPServer(command=ODD).functions()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, "either a command or a url"),
        ({"command": []}, "a program and its arguments"),
        ({"url": "localhost:80"}, "http://"),
        ({"command": "x", "headers": KEY}, "headers with a url"),
        ({"command": "x", "env": {"KEY": None}}, r"env\['KEY'\] must be text"),
        ({"command": "x", "timeout": 0}, "positive"),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(UsageError, match=error):
        MCPServer(**options)
