"""A model whose calls go out from Ray workers. The server is a fake, with scripted replies."""

import asyncio
import pickle
import threading
from dataclasses import replace

import pytest
from barter import Fair, reply_to
from fake_server import FakeServer, error
from other_process import eventually

from townsim import Budget, BudgetSpent, ModelUnavailable, OpenAIModel, Simulation
from townsim.agents import parsing
from townsim.agents.models.base import Message, Request
from townsim.runtime.backends.ray_start import connect


class Gauge:
    """A script for the server that counts the calls in flight, and can hold them there."""

    def __init__(self):
        self.now = self.most = 0
        self.open = threading.Event()
        self.open.set()
        self.refusal = None

    async def answer(self, body):
        self.now += 1
        self.most = max(self.most, self.now)
        try:
            await asyncio.sleep(0.01)
            while not self.open.is_set():
                await asyncio.sleep(0.01)
        finally:
            self.now -= 1
        return self.refusal or reply_to([message["content"] for message in body["messages"]])


@pytest.fixture(scope="module")
def gauge():
    return Gauge()


@pytest.fixture(scope="module")
def server(gauge):
    with FakeServer(gauge.answer) as server:
        yield server


@pytest.fixture(scope="module")
def spread(server):
    return OpenAIModel("fake", base_url=server.url, api_key="sk-ours", workers=2, concurrency=4)


def play(model, ticks=3, **options):
    with Simulation(Fair, agents=6, model=model, backend="inline", **options) as sim:
        return sim.run(ticks)


def test_workers_change_no_result_and_share_one_limit_and_one_budget(server, gauge, spread):
    here = play(OpenAIModel("fake", base_url=server.url, concurrency=4))
    asked, gauge.most = len(server.requests), 0
    there = play(spread)
    assert (there.state_hash, there.usage) == (here.state_hash, here.usage)
    assert len(server.requests) == 2 * asked
    assert gauge.most <= 4
    with pytest.raises(BudgetSpent):
        play(spread, budget=Budget(calls=7))
    assert len(server.requests) == 2 * asked + 7


def test_a_lost_worker_costs_only_its_calls_in_flight(server, gauge, spread):
    unbroken = play(spread, ticks=1)
    before = len(server.requests)

    def lose_one():
        eventually(lambda: gauge.now == 4)
        connect().kill(spread._pool.result()._actors[0], no_restart=False)
        eventually(lambda: gauge.now == 2)
        gauge.open.set()

    gauge.open.clear()
    (killer := threading.Thread(target=lose_one)).start()
    broken = play(spread, ticks=1)
    killer.join()
    assert (broken.state_hash, broken.usage) == (unbroken.state_hash, unbroken.usage)
    assert len(server.requests) - before == unbroken.usage.calls + 2


def test_a_server_s_refusal_comes_back_from_a_worker_in_the_same_words(gauge, spread):
    gauge.refusal = error(401, "Incorrect API key: sk-ours")
    with pytest.raises(ModelUnavailable, match=r"denied access .*\*\*\*"):
        play(spread)
    gauge.refusal = None


def test_a_model_that_has_been_used_can_be_pickled(server):
    model = OpenAIModel("fake", base_url=server.url, temperature=0.5)
    expected = play(model, ticks=1).state_hash
    assert play(pickle.loads(pickle.dumps(model)), ticks=1).state_hash == expected
    assert server.requests[-1]["temperature"] == 0.5


@pytest.mark.parametrize("interface", ["code", "choice", "tools"])
def test_replies_are_parsed_on_the_workers(server, spread, monkeypatch, interface):
    here = play(OpenAIModel("fake", base_url=server.url), ticks=1, interface=interface)
    for name in ("parse_code", "parse_json"):
        monkeypatch.setattr(parsing, name, None)
    there = play(spread, ticks=1, interface=interface)
    assert (there.state_hash, there.problems) == (here.state_hash, here.problems)


def test_a_reply_that_a_wrapper_has_changed_is_parsed_again(spread):
    class Silencing:
        async def complete(self, request):
            return replace(await spread.complete(request), text="```python\npass\n```")

    assert play(spread, ticks=1).metrics != {"richest": 10}
    assert play(Silencing(), ticks=1).metrics == {"richest": 10}


def test_a_cancelled_call_is_withdrawn_and_the_rest_of_its_batch_goes_on(gauge, spread):
    async def ask_and_cancel():
        request = Request(messages=(Message("user", "hi"),))
        first, *rest = [asyncio.create_task(spread.complete(request)) for _ in range(4)]
        await asyncio.to_thread(eventually, lambda: gauge.now == 4)
        first.cancel()
        await asyncio.to_thread(eventually, lambda: gauge.now == 3)
        gauge.open.set()
        return await asyncio.gather(*rest)

    gauge.open.clear()
    assert [reply.text for reply in asyncio.run(ask_and_cancel())] == [reply_to(["hi"])] * 3
