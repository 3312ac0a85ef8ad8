"""Many residents, many ticks, a killed kernel, and starting up."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from cave import cave
from market import Market
from measuring import Row, in_turn, seconds, shown, small_cell

from townsim import ScriptedModel, Simulation
from townsim.worlds.town import Town

COMMAND = Path(sys.executable).with_name("townsim")


def memory_of(root):
    """Bytes of a process and all below it. A page that several share counts once."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def below_us(text):
    """Only ever a process that this one started."""
    found = psutil.Process().children(recursive=True)
    [process] = [x for x in found if x.status() != "zombie" and text in " ".join(x.cmdline())]
    return process


def residents():
    def town(size):
        """The ticks alone, without the start of Ray that would flatter the ratio."""
        script = (
            "import time, townsim, townsim.worlds.town as town\n"
            f"with townsim.Simulation(town.Town, agents={size}) as sim:\n"
            "    began = time.perf_counter(); sim.run(24); print(time.perf_counter() - began)"
        )
        peak = 0
        with psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as run:
            while run.poll() is None:
                peak = max(peak, memory_of(run))
                time.sleep(1)
            return float(run.stdout.read()), peak

    before, (large, peak), after = town(1000)[0], town(10_000), town(1000)[0]
    small = (before + after) / 2
    work = "The town, 10,000 residents for 24 ticks"
    yield Row(work, f"{shown(large)}; 1,000 residents {shown(small)}", large / small, at_most=12)
    yield Row(f"{work}: peak memory in GB", "all processes", peak / 1e9, at_most=2)


def long_run():
    class Forgetful(ScriptedModel):
        async def complete(self, request):
            self.requests.clear()  # or this list would be what grows
            return await super().complete(request)

    model = Forgetful(lambda request: f"```python\n{small_cell().replace('[', '[0 * ')}\n```")
    times, memory, sizes = [], [], []
    with Simulation(Market, agents=25, model=model, context=2000) as simulation:
        for _ in range(10):
            times.append(statistics.median(seconds(simulation.run, 1) for _ in range(100)))
            memory.append(memory_of(psutil.Process()))
            sizes.append(
                sum(x.stat().st_size for x in Path("runs").glob(f"{simulation.path.name}*"))
            )
    early, late = statistics.median(times[:3]), statistics.median(times[-3:])
    work = "1,000 ticks of 25 scripted agents"
    yield Row(work, f"late ticks {shown(late)}; early {shown(early)}", late / early, at_most=1.2)
    figures = f"at the end {memory[-1] / 1e6:,.0f} MB; at tick 200 {memory[1] / 1e6:,.0f} MB"
    yield Row(f"{work}: memory", figures, memory[-1] / memory[1], at_most=1.1)
    first, last = sizes[3] - sizes[0], sizes[-1] - sizes[-4]
    figures = f"the last 300 ticks add {last / 1e6:.1f} MB; ticks 100 to 400 {first / 1e6:.1f} MB"
    yield Row(f"{work}: the file", figures, last / first, at_most=1.1)


def recovery():
    """From the kill to the next cell that passes, near and far from a checkpoint."""
    times = []
    with Simulation(Town, agents=1000) as simulation:
        look = "[(x.name, x.coins, x.place) for x in town.residents][::50]"
        for _ in range(7):
            simulation.run(3)
            before = simulation.runtime.execute(look).output
            below_us("townsim.kernel.process").kill()
            began = time.perf_counter()
            after = simulation.runtime.execute(look)
            times.append(time.perf_counter() - began)
            if not after.ok or after.output != before:
                raise RuntimeError("something was lost")
    with cave(kernel=True) as peer:
        below_us("ipykernel").kill()
        began = time.perf_counter()
        while True:
            with contextlib.suppress(Exception):
                if not peer.wait(peer.runtime.execute("1 + 1")).error:
                    break
        theirs = time.perf_counter() - began
    ours = max(times)
    figures = f"{shown(ours)}, the worst of 7; cave-agent {shown(theirs)}, without its world"
    yield Row("Back at work after a kill, 1,000 residents", figures, theirs / ours, at_least=30)


def startup():
    def command(*words):
        env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
        return lambda: seconds(
            lambda: subprocess.run(words, env=env, check=True, capture_output=True)
        )

    contenders = {
        "`import townsim`": command(sys.executable, "-c", "import townsim"),
        "`from townsim import Simulation`": command(
            sys.executable, "-c", "from townsim import Simulation"
        ),
        "`townsim --help`": command(COMMAND, "--help"),
        "peer": command(sys.executable, "-c", "import cave_agent"),
    }
    took = in_turn(contenders, rounds=9)
    theirs = took.pop("peer")
    for name, ours in took.items():
        figures = f"{shown(ours)}; `import cave_agent` {shown(theirs)}"
        yield Row(name, figures, ours / theirs, at_most=None if "Simulation" in name else 1)
