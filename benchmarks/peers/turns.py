"""Whole ticks of many agents. Every model here is scripted."""

import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from cave import cave
from market import Market
from measuring import Row, in_turn, seconds, shown, small_cell
from slow_server import LATENCY

from townsim import OpenAIModel, ScriptedModel, Simulation

AGENTS = 1000


def tick_of(simulation):
    def measure():
        before = simulation.summary
        elapsed = seconds(simulation.run, 1)
        after = simulation.summary
        if after.failed_cells or after.cells == before.cells:
            raise RuntimeError("the agents did not act")
        return elapsed

    return measure


def turns():
    model = ScriptedModel(lambda request: f"```python\n{small_cell()}\n```")
    with (
        Simulation(Market, agents=AGENTS, model=model) as simulation,
        cave(kernel=False) as in_process,
        cave(kernel=True) as in_kernel,
    ):
        contenders = {
            "ours": tick_of(simulation),
            "cave-agent's kernel": in_kernel.per_turn(100),
            "cave-agent in process": in_process.per_turn(AGENTS),
        }
        took = in_turn(contenders, rounds=9)
    ours = AGENTS / took.pop("ours")
    for (name, time_taken), target in zip(took.items(), (25, 4), strict=True):
        figures = f"{ours:,.0f}; {name} {1 / time_taken:,.0f}"
        yield Row(
            "Turns a second, 1,000 agents on `ray`", figures, ours * time_taken, at_least=target
        )


@contextmanager
def slow_model():
    """Gives a function that makes a model of the slow server."""
    command = [sys.executable, Path(__file__).with_name("slow_server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            yield partial(OpenAIModel, "scripted", base_url=url, api_key="", concurrency=AGENTS)
        finally:
            server.kill()


def over_http():
    with slow_model() as model, Simulation(Market, agents=AGENTS, model=model()) as simulation:
        took = in_turn({"tick": tick_of(simulation)}, rounds=5)["tick"]
    figures = f"{shown(took)}; the server's latency {shown(LATENCY)}"
    yield Row("A tick of 1,000 agents over HTTP", figures, took / LATENCY, at_most=1.7)


def workers():
    def host_time(simulation):
        began = time.process_time()
        tick_of(simulation)()
        return (time.process_time() - began) / AGENTS

    with (
        slow_model() as model,
        Simulation(Market, agents=AGENTS, model=model()) as alone,
        Simulation(Market, agents=AGENTS, model=model(workers=2)) as spread,
    ):
        took = in_turn({x: partial(host_time, x) for x in (alone, spread)}, rounds=5)
    figures = f"{shown(took[spread])}; with none {shown(took[alone])}"
    work = "The host's CPU time for a turn over HTTP, with two workers"
    yield Row(work, figures, took[spread] / took[alone])
