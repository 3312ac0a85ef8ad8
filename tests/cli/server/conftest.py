"""Starts the real `townsim serve`, and talks to it as its page does."""

import asyncio
import json
import signal
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

import aiohttp
import pytest


class Served:
    """A running command. Its output goes to a file, which cannot fill up as a pipe would."""

    def __init__(self, cli, *args):
        self._errors = cli.folder / f"errors-{len(cli.started)}.txt"
        with self._errors.open("w") as errors:
            self.process = cli.start(*args, "--json", stderr=errors)
        line = self.process.stdout.readline()
        assert line, self.errors
        links = json.loads(line)
        self.url, self.watch_url = links["url"], links["watch_url"]
        self.file = Path(links["run_file"])
        self.root, self.port = self.url.partition("/?")[0], urlsplit(self.url).port
        self.token, self.watch_token = (
            parse_qs(urlsplit(url).query)["token"][0] for url in (self.url, self.watch_url)
        )

    @property
    def errors(self):
        return self._errors.read_text()

    def request(self, path, body=None, **headers):
        """The status and the text of the answer."""
        request = urllib.request.Request(self.root + path, body, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=120) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def get(self, route, /, run=0, token=None, **query):
        query = urlencode(query | {"token": token or self.token})
        status, text = self.request(f"/runs/{run}/{route}?{query}")
        assert status == 200, text
        return json.loads(text)

    def post(self, route, /, run=0, status=200, **body):
        path = f"/runs/{run}/{route}?token={self.token}"
        answer = self.request(path, json.dumps(body).encode())
        assert answer[0] == status, answer
        return json.loads(answer[1]) if status == 200 else answer[1]

    def until(self, condition=lambda run: True, run=0, token=None):
        """The first status of a run that meets the condition."""

        async def listen():
            url, deadline = f"{self.root}/events?token={token or self.token}", time.monotonic() + 90
            async with aiohttp.ClientSession() as session, session.ws_connect(url) as socket:
                status = None
                while status is None or not condition(status):
                    try:
                        told = await socket.receive_json(timeout=deadline - time.monotonic())
                    except TimeoutError:
                        raise AssertionError(f"it stays at {status}. {self.errors}") from None
                    status = told["runs"][run]
                return status

        with ThreadPoolExecutor(1) as thread:  # Playwright has a loop running in this one
            return thread.submit(asyncio.run, listen()).result()

    def step(self, ticks=1, run=0):
        tick = self.until(run=run)["tick"] + ticks
        self.post("step", run, ticks=ticks)
        return self.until(lambda now: now["tick"] == tick and now["state"] != "playing", run)

    def stop(self, status):
        """Ctrl-C. Gives the summary, if there is one."""
        self.process.send_signal(signal.SIGINT)
        rest = self.process.stdout.read()
        assert self.process.wait(60) == status, self.errors
        assert "Traceback" not in self.errors
        return rest and json.loads(rest)


@pytest.fixture
def serve(cli):
    return lambda *args: Served(cli, *args)


@pytest.fixture(scope="module")
def module_serve(module_cli):
    return lambda *args: Served(module_cli, *args)
