"""Many rule-based agents, of whom all or few act. Times are CPU, on `inline`."""

import random
import resource
import time

import mesa
from market import Market, Trader
from measuring import Row, in_turn, shown

from townsim import Simulation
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


def town_file():
    for level, target in {"full": 1.5, "light": None}.items():
        with Simulation(Town, agents=100, record=level, backend="inline") as simulation:
            turns = simulation.run(48).cells
        size = simulation.path.stat().st_size
        work = f"The town's {level} run file, 100 residents for 48 ticks: kB a turn"
        yield Row(work, f"{size / 1e6:.1f} MB; {turns:,} turns", size / turns / 1e3, target)


def million_users(users=3000):
    """Scaled up from a small feed, whose memory grows in step with its users."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with Simulation(Feed, agents=users, settings={"activity": 0.001}, backend="inline") as run:
        run.run(3)
    grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    work = "The feed with 1,000,000 users: peak memory in GB, extrapolated"
    yield Row(work, f"{grown / 1e6:,.0f} MB for {users:,} users", grown / users / 1e3, at_most=8)
