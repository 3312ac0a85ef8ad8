"""Many rule-based agents, of whom all or few act. Times are CPU, on `inline`."""

import contextlib
import os
import random
import sys
import threading
import time

import mesa
import psutil
from market import Market, Trader
from measuring import Row, in_turn, shown

from townsim import Simulation
from townsim.runtime.client import client_of
from townsim.worlds.feed import Feed
from townsim.worlds.town import Town

AGENTS = 1000


class Writer(Trader):
    def routine(self):
        return "me.give(random.choice(world.traders), 1)" if self.coins else ""


class MarketInCode(Market):
    def setup(self, agents):
        self.traders = [Writer(name=f"trader{i}", coins=self.start) for i in range(agents)]


class QuietMarket(Market):
    def turn(self):
        return [self.traders[at] for at in random.sample(range(len(self.traders)), 100)]

    def metrics(self):
        return {}


class _Trader(mesa.Agent):
    coins = 1

    def step(self):
        if self.coins:
            self.random.choice(self.model.traders).coins += 1
            self.coins -= 1


class _Market(mesa.Model):
    def __init__(self):
        super().__init__(rng=0)
        self.traders = [_Trader(self) for _ in range(AGENTS)]
        richest = {"richest": lambda model: max(trader.coins for trader in model.traders)}
        self.datacollector = mesa.DataCollector(richest)

    def step(self):
        self.agents.shuffle_do("step")
        self.datacollector.collect(self)


def cpu(work, *args):
    began = time.process_time()
    work(*args)
    return time.process_time() - began


def tick_of(simulation):
    def measure():
        before, took = simulation.summary, cpu(simulation.run, 1)
        if simulation.summary.failed_cells or simulation.summary.cells == before.cells:
            raise RuntimeError("the agents did not act")
        return took

    return measure


def wealth():
    plain, options = _Market(), {"agents": AGENTS, "settings": {"start": 1}, "backend": "inline"}
    with Simulation(Market, **options) as calling, Simulation(MarketInCode, **options) as coding:
        contenders = {"functions": tick_of(calling), "code": tick_of(coding)}
        took = in_turn(contenders | {"mesa": lambda: cpu(plain.step)}, rounds=15)
    for name, target in {"functions": 30, "code": None}.items():
        work = f"A tick of wealth exchange, 1,000 agents whose routines give {name}"
        figures = f"{shown(took[name])}; Mesa {shown(took['mesa'])}"
        yield Row(work, figures, took[name] / took["mesa"], at_most=target)


def few_of_many():
    with (
        Simulation(QuietMarket, agents=AGENTS, backend="inline") as small,
        Simulation(QuietMarket, agents=100 * AGENTS, backend="inline") as large,
    ):
        took = in_turn({"small": tick_of(small), "large": tick_of(large)}, rounds=21)
    figures = f"{shown(took['large'])}; of 1,000 {shown(took['small'])}"
    yield Row("A tick in which 100 of 100,000 act", figures, took["large"] / took["small"], 2)


def checkpoints():
    def checkpoint_of(simulation):
        client = client_of(simulation.runtime)
        client.engine.automatic_checkpoints = False

        def measure():
            simulation.run(1)
            return cpu(client.checkpoint)

        return measure

    with (
        Simulation(QuietMarket, agents=AGENTS, backend="inline") as small,
        Simulation(QuietMarket, agents=100 * AGENTS, backend="inline") as large,
    ):
        took = in_turn({"small": checkpoint_of(small), "large": checkpoint_of(large)}, rounds=21)
    figures = f"{shown(took['large'])}; of 1,000 {shown(took['small'])}"
    work = "A checkpoint after a tick in which 100 of 100,000 act"
    yield Row(work, figures, took["large"] / took["small"], 2)


def town_file():
    for level, target in {"full": 1.5, "light": None}.items():
        with Simulation(Town, agents=100, record=level, backend="inline") as simulation:
            turns = simulation.run(48).cells
        size = simulation.path.stat().st_size
        work = f"The town's {level} run file, 100 residents for 48 ticks: kB a turn"
        yield Row(work, f"{size / 1e6:.1f} MB; {turns:,} turns", size / turns / 1e3, target)


class PeakMemory(threading.Thread):
    """The most that this process and all below it have held at once, read five times a second."""

    def __init__(self):
        super().__init__(daemon=True)
        self.peak, self.stopped = 0, threading.Event()

    def run(self):
        while not self.stopped.wait(0.2):
            total = 0
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    total += process.memory_info().rss
            self.peak = max(self.peak, total)


def million_users():
    """USERS and BACKEND in the environment choose another size or backend.

    A first simulation plays 24 ticks. Its resume and a fork from tick 23 must reach the same
    hashes, at tick 24 and after one tick more.
    """
    users = int(os.environ.get("USERS", 1_000_000))
    options, hashes = {"backend": os.environ.get("BACKEND", "ray")}, {}
    memory, began = PeakMemory(), time.perf_counter()

    def note(simulation, step):
        summary = simulation.summary
        if hashes.setdefault(summary.ticks, summary.state_hash) != summary.state_hash:
            raise RuntimeError(f"{step} has another state hash at tick {summary.ticks}")
        if summary.failed_cells or summary.agents != users:
            raise RuntimeError(f"{step} went wrong: {summary}")
        so_far = f"{time.perf_counter() - began:.0f} s, peak {memory.peak / 1e9:.2f} GB"
        size = f"{summary.cells:,} cells, file {simulation.path.stat().st_size / 1e6:,.0f} MB"
        print(
            f"{step}, tick {summary.ticks}: {so_far}, {size}, {summary.state_hash}", file=sys.stderr
        )

    memory.start()
    with Simulation(Feed, agents=users, settings={"activity": 0.001}, **options) as run:
        note(run, "the setup")
        for ticks in (23, 1):
            run.run(ticks)
            note(run, "the run")
    with Simulation.resume(run.path, **options) as resumed:
        note(resumed, "the resume")
        resumed.run(1)
        note(resumed, "the resume")
    with Simulation.fork(run.path, 23, **options) as fork:
        for _ in range(2):
            fork.run(1)
            note(fork, "the fork")
    memory.stopped.set()
    work = f"The feed with {users:,} users for 24 ticks, a resume and a fork: peak memory in GB"
    figures = f"all processes, on `{options['backend']}`; {time.perf_counter() - began:.0f} s"
    yield Row(work, figures, memory.peak / 1e9, at_most=8)
