"""Starts `townsim mcp`, and connects the official SDK's client to it over stdio or HTTP."""

import json
import signal
import subprocess
from contextlib import contextmanager

import anyio
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client
from mcp.server.stdio import stdio_server


class Connected:
    """The SDK's client, for a test that is not asynchronous."""

    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def result(self, tool, /, **arguments):
        return self.portal.call(self.client.call_tool, tool, arguments)

    def __call__(self, tool, /, **arguments):
        result = self.result(tool, **arguments)
        assert not result.is_error, result.content[0].text
        return result.content[0].text

    def refused(self, tool, /, **arguments):
        result = self.result(tool, **arguments)
        assert result.is_error, result.content[0].text
        return result.content[0].text

    def tools(self):
        return {tool.name: tool for tool in self.portal.call(self.client.list_tools).tools}


class Served:
    def __init__(self, cli, portal, args):
        self.portal = portal
        backend = [] if {"--backend", "--attach"} & {*args} else ["--backend", "inline"]
        self.process = cli.start("mcp", *args, *backend, stdin=subprocess.PIPE)
        self.address = json.loads(self.process.stdout.readline()) if "--json" in args else None
        self.strays = []

    @contextmanager
    def client(self, query="", **options):
        async def note(message):
            self.strays.append(message)

        server = self.address["url"] + query if self.address else self._pipes()
        client = Client(server, read_timeout_seconds=90, message_handler=note, **options)
        connection = self.portal.wrap_async_context_manager(client)
        try:
            yield Connected(self.portal, connection.__enter__())
        finally:
            self.process.stdin.close()
            connection.__exit__(None, None, None)  # it would wrap a failed assertion in a group

    def _pipes(self):
        """Lines of JSON both ways, so the server's framing serves for a process that is running."""
        return stdio_server(*map(anyio.wrap_file, (self.process.stdout, self.process.stdin)))

    def finish(self, status=0):
        """The server's log, once it has ended."""
        if self.address:
            self.process.send_signal(signal.SIGINT)
        log = self.process.stderr.read()
        assert self.process.wait(60) == status, log
        assert "Traceback" not in log, log
        assert not [stray for stray in self.strays if isinstance(stray, Exception)]
        return log


@pytest.fixture
def portal():
    with start_blocking_portal() as portal:
        yield portal


@pytest.fixture
def serve(cli, portal):
    yield lambda *args: Served(cli, portal, list(map(str, args)))
    cli.close()  # or the portal would wait for its reader of a server's output
