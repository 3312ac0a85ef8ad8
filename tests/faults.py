"""Kills the kernel, the actor and the driver of a run at seeded random points.

    python tests/faults.py --kills 100

Each run is a driver process on Ray, with scripted replies over HTTP. A kill comes a random moment
after a random request. A kernel that is killed inside a cell fails that cell, as it must, so such a
run is checked by replay instead of by its hash, and its kills are drawn again.
"""

import argparse
import contextlib
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
from barter import Fair, reply_to
from fake_server import FakeServer

from townsim import OpenAIModel, Run, Simulation

TICKS, AGENTS, KILLS_PER_RUN = 30, 4, 4
VICTIMS = ("kernel", "actor", "driver")


def drive(out, url):
    if Path(out).exists():
        sim = Simulation.resume(out)
    else:
        sim = Simulation(Fair, agents=AGENTS, model=OpenAIModel("scripted", base_url=url), out=out)
    with sim:
        sim.run(TICKS - sim.tick)


def find(driver, victim):
    if victim == "driver":
        return driver
    for process in driver.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "townsim.kernel.serve" in " ".join(process.cmdline()):
                return process if victim == "kernel" else process.parent()
    return None


def play(out, plan):
    """Run to the end. `plan` holds a request's number, a delay and a victim for each kill."""
    killed, asked, plan = Counter(), [], sorted(plan)
    state = {"driver": None, "killer": None, "received": set()}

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
            state["driver"] = psutil.Popen([sys.executable, __file__, "--drive", out, server.url])
            status = state["driver"].wait(300)
            paid_twice = state["received"].intersection(asked[start:])
            assert not paid_twice, "a reply that had been received was asked for again"
            if status == 0:
                return killed
            assert status == -9, f"the driver ended with status {status}"
            run = Run.open(out)
            state["received"] = {
                tuple(m["content"] for m in run.prompt(c["id"])) for c in run.calls()
            }


def ending(out):
    run = Run.open(out)
    cells = [(cell["tick"], cell["author"], cell["code"], cell["ok"]) for cell in run.cells()]
    return run.ticks()[-1]["state_hash"], cells


def campaign(kills, seed, folder, report=print):
    """Returns how many kills of each victim ended with the unbroken run's hash."""
    rng, unbroken = random.Random(seed), f"{folder}/unbroken.db"
    play(unbroken, [])
    expected, requests = ending(unbroken), len(Run.open(unbroken).calls())
    survived, runs = Counter(), 0
    while survived.total() < kills:
        runs += 1
        assert runs <= kills, "too many runs had to be drawn again"
        out = f"{folder}/{runs}.db"
        plan = [
            (
                rng.randrange(1, requests * 3 // 4),
                rng.random() * 0.03,
                VICTIMS[(survived.total() + i) % 3],
            )
            for i in range(min(KILLS_PER_RUN, kills - survived.total()))
        ]
        killed = play(out, plan)
        if any("kernel died" in (cell["error"] or "") for cell in Run.open(out).cells()):
            assert Simulation.replay(out, backend="process").ok, f"{out} does not replay"
            report(f"run {runs}: a cell was running and failed; the run replays")
        else:
            assert ending(out) == expected, f"{out} differs from the unbroken run"
            survived += killed
            report(f"run {runs}: {dict(killed)}, same hash")
    return survived


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--drive", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.drive:
        drive(*options.drive)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            print(
                dict(campaign(options.kills, options.seed, scratch)), "ended with the unbroken hash"
            )
