"""A real model's run needs the model only once."""

import json
import os
import socket
from urllib.parse import urlsplit

import aiohttp
import pytest
from fake_server import Events, FakeServer, Response

from townsim import ModelUnavailable, OpenAIModel, Run, Simulation
from townsim.worlds.town import Town

BASE_URL = os.environ.get("TOWNSIM_TEST_BASE_URL")


async def pass_on(body):
    key = os.environ.get("OPENAI_API_KEY")
    async with (
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"} if key else {}) as http,
        http.post(f"{BASE_URL}/chat/completions", json=body) as reply,
    ):
        if reply.content_type != "text/event-stream":
            return Response(await reply.json(), reply.status)
        lines = (await reply.text()).splitlines()
        return Events([json.loads(line[5:]) for line in lines if line.startswith("data: {")])


@pytest.mark.skipif(not BASE_URL, reason="set TOWNSIM_TEST_BASE_URL and TOWNSIM_TEST_MODEL")
def test_a_real_model_s_run_replays_and_forks_with_the_server_off():
    with FakeServer(pass_on) as proxy:
        name = os.environ["TOWNSIM_TEST_MODEL"]
        model = OpenAIModel(name, base_url=proxy.url, temperature=1, max_tokens=100)
        options = {"interface": "choice", "max_steps": 1, "backend": "process"}
        with Simulation(Town, agents=2, model=model, out="a.db", **options) as sim:
            made = sim.run(2)
    assert made.cells > made.failed_cells
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(proxy.url).port))

    replay = Simulation.replay("a.db", backend="process")
    assert (replay.difference, replay.state_hash) == (None, made.state_hash)
    for tick in (0, 1):
        with Simulation.fork("a.db", tick, backend="process") as sim:
            fork = sim.run()
        assert (fork.state_hash, fork.usage.calls) == (made.state_hash, 0)
        assert fork.reused_replies == sum(c["tick"] > tick for c in Run.open("a.db").calls()) > 0

    offline = OpenAIModel(name, base_url=proxy.url, temperature=1, max_tokens=100, retries=0)
    storm = "town.weather = 'storm_warning'"
    with (
        Simulation.fork("a.db", 1, do=storm, model=offline, backend="process") as sim,
        pytest.raises(ModelUnavailable),
    ):
        sim.run()
