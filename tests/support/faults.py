"""Kills the kernel, the actor and the driver of a run at seeded random points.

    python tests/support/faults.py --kills 1000 --per-run 50

Each run is a driver process, with scripted replies over HTTP. A kill comes a random moment
after a random request. A kernel that is killed inside a cell fails that cell, as it must, so such a
run is checked by replay, and by its hashes up to that cell. Its kills are counted as named.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import random
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
from barter import Fair, reply_to
from fake_server import FakeServer

from townsim import OpenAIModel, Run, Simulation

TICKS_PER_KILL, LEAST_TICKS, AGENTS = 2, 30, 4
VICTIMS = ("kernel", "actor", "driver")

# Importing is most of what a driver costs, so each is forked from a process that has done that.
DRIVERS = multiprocessing.get_context("forkserver")
DRIVERS.set_forkserver_preload(
    [
        *("townsim.orchestrator.simulation.simulation", "townsim.agents.models.http.connections"),
        *("openai.resources.chat", "aiohttp.web", "psutil", "ray"),
    ]
)


def drive(out, url, ticks, backend):
    if Path(out).exists():
        sim = Simulation.resume(out, backend=backend)
    else:
        model = OpenAIModel("scripted", base_url=url)
        sim = Simulation(Fair, agents=AGENTS, model=model, out=out, backend=backend)
    with sim:
        sim.run(ticks - sim.tick)


def find(driver, victim):
    if victim == "driver":
        return driver
    for process in driver.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "townsim.kernel.process" in " ".join(process.cmdline()):
                return process if victim == "kernel" else process.parent()
    return None


def play(out, plan, ticks, backend):
    """Run to the end. `plan` holds a request's number, a delay and a victim for each kill."""
    killed, asked, plan = Counter(), [], sorted(plan)
    state = {"driver": None, "killer": None}
    received = {}

    def kill(process, delay, victim):
        time.sleep(delay)
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
            killed[victim] += 1

    def answer(body):
        messages = tuple(message["content"] for message in body["messages"])
        asked.append(messages)
        busy = state["killer"] is not None and state["killer"].is_alive()
        if plan and len(asked) >= plan[0][0] and not busy:
            with contextlib.suppress(psutil.Error, IndexError):
                if target := find(state["driver"], plan[0][2]):
                    state["killer"] = threading.Thread(target=kill, args=(target, *plan.pop(0)[1:]))
                    state["killer"].start()
        return reply_to(messages)

    with FakeServer(answer) as server:
        while True:
            start = len(asked)
            driver = DRIVERS.Process(target=drive, args=(out, server.url, ticks, backend))
            driver.start()
            state["driver"] = psutil.Process(driver.pid)
            driver.join(300 + 30 * len(plan))
            status = driver.exitcode
            driver.kill()
            paid_twice = set(received.values()).intersection(asked[start:])
            assert not paid_twice, "a reply that had been received was asked for again"
            if status == 0:
                return killed
            assert status == -9, f"the driver ended with status {status}"
            run = Run.open(out)
            for number in {call["id"] for call in run.calls()} - {None, *received}:
                received[number] = tuple(message["content"] for message in run.prompt(number))


def history(out, before):
    """The state hashes and the cells of the ticks before this one."""
    run = Run.open(out)
    cells = [(cell["tick"], cell["author"], cell["code"], cell["ok"]) for cell in run.cells()]
    hashes = [tick["state_hash"] for tick in run.ticks()]
    return hashes[:before], [cell for cell in cells if cell[0] < before]


def campaign(kills, seed, folder, per_run=4, backend="ray", report=print):
    """Returns how many kills of each victim were made. It fails if a run differs in silence."""
    rng, unbroken = random.Random(seed), f"{folder}/unbroken.db"
    ticks = max(LEAST_TICKS, TICKS_PER_KILL * per_run)
    victims = itertools.cycle(x for x in VICTIMS if backend == "ray" or x != "actor")
    play(unbroken, [], ticks, "process")
    requests, total, named = len(Run.open(unbroken).calls()), Counter(), 0
    for number in range(1, kills + 1):
        out = f"{folder}/{number}.db"
        plan = [
            (rng.randrange(1, requests * 3 // 4), rng.random() * 0.03, next(victims))
            for _ in range(min(per_run, kills - total.total()))
        ]
        total += play(out, plan, ticks, backend)
        died = [x["tick"] for x in Run.open(out).cells() if "kernel died" in (x["error"] or "")]
        end = min(died, default=ticks + 1)
        assert history(out, end) == history(unbroken, end), f"{out} differs from the unbroken run"
        assert not died or Simulation.replay(out, backend="process").ok, f"{out} does not replay"
        named += len(died)
        verdict = f"as unbroken until tick {end}, and replays" if died else "as unbroken"
        report(f"run {number}: {verdict}. So far {dict(total)}, of which {named} failed a cell")
        if total.total() >= kills:
            return total
    raise AssertionError("too many kills found no victim")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--per-run", type=int, default=4)
    parser.add_argument("--backend", choices=["ray", "process"], default="ray")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        say = functools.partial(print, flush=True)
        campaign(options.kills, options.seed, scratch, options.per_run, options.backend, say)
