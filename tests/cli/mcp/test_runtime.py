"""`townsim mcp` serves a runtime as a stateful code tool."""

import base64
import os
import re

from townsim import Runtime


def test_each_http_client_has_its_own_session_which_outlives_the_server(cli, serve):
    with Runtime("process", path=cli.folder / "lab.db") as runtime:
        runtime.inject("scores", [1], "What has been measured")
        runtime.session("boss", admin=True, password="hers")
    server = serve("lab.db", "--http", "--json", "--backend", "process")
    with (
        server.client() as one,
        server.client() as two,
        server.client(mode="legacy") as old,
        server.client("&session=boss") as named,
    ):
        assert set(one.tools()) == {"observe", "execute", "reset"}
        note = one.result("execute", code="x = 'one'; scores.append(2)").content[-1].text
        [session] = re.findall(r'session="(.+)"', note)
        assert "What has been measured" in one("observe")
        for client in (two, old, named):
            assert "NameError" in client.refused("execute", code="x")
        assert "NameError" in named.refused("execute", code="password")
        old("execute", code="x = 'old'")
        named("execute", code="x = 'named'")
        assert "ZeroDivisionError" in two.refused("execute", code="scores.append(3); 1 / 0")
        assert "[1, 2]" in two("execute", code="scores")
        assert "'one'" in one("execute", code="x") and "'old'" in old("execute", code="x")
        old("reset")
        assert "NameError" in old.refused("execute", code="x")
    server.finish()

    cli.env["TOWNSIM_MCP_TOKEN"] = "a-token-of-my-own-choice"
    server = serve("lab.db", "--http", "--json", "--backend", "process")
    assert server.address["token"] == "a-token-of-my-own-choice"
    with server.client("&session=boss") as call:
        assert "'named'" in call("execute", code="x")
        assert "'one'" in call("execute", code="x", session=session)
    server.finish()
    assert "--ticks is for a simulation" in cli.mistake("mcp", "lab.db", "--ticks", 3)
    cli.env["TOWNSIM_MCP_TOKEN"] = "short"
    assert "at least 16" in cli.mistake("mcp", "lab.db", "--http")


def test_a_new_runtime_gives_figures_as_images_and_keeps_a_returning_clients_variables(serve):
    server = serve("new.db", "--runtime", "--package", "PIL", "--backend", "process")
    with server.client() as call:
        code = "import PIL.Image\nsize = (8, 6)\nPIL.Image.new('RGB', size)"
        _, image = call.result("execute", code=code).content
        assert image.mime_type == "image/png"
        assert base64.b64decode(image.data).startswith(b"\x89PNG")
    server.finish()
    server = serve("new.db", "--backend", "process")
    with server.client() as call:
        assert "(8, 6)" in call("execute", code="size")
    server.finish()


def test_an_attached_runtime_is_served_with_a_sessions_rights_and_bridges(cli, serve):
    name = f"mcp-{os.getpid()}"
    with Runtime("process", name=name) as runtime:
        runtime.inject("limits", [1], read_only=True)
        runtime.session("clerk", desk=7).bridge("double", lambda x: 2 * x)
        server = serve(name, "--attach", "--as", "clerk")
        with server.client() as call:
            assert "14" in call("execute", code="answer = double(desk); answer")
            assert "Refused" in call.refused("execute", code="limits.append(2)")
        server.finish()
        assert runtime.session("clerk").retrieve("answer") == 14
