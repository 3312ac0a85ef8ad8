"""What a tick adds to the file and to memory, and how long it takes, at ten times the size."""

import statistics
import time

import numpy
import psutil
from growing import Chronicle, Ledger, Network, Pond
from measuring import Row, shown

from townsim import Simulation


def megabytes(simulation):
    """Of the closed file."""
    return simulation.path.stat().st_size / 1e6


def cpu_per_tick(simulation, ticks):
    times = []
    for _ in range(ticks):
        began = time.process_time()
        simulation.run(1)
        times.append(time.process_time() - began)
    return statistics.median(times)


def tick_times(work, small, large):
    """In turn, so that noise falls on both alike."""
    with small, large:
        rounds = [(cpu_per_tick(small, 10), cpu_per_tick(large, 10)) for _ in range(5)]
    quick, slow = map(statistics.median, zip(*rounds, strict=True))
    return Row(
        work, f"{shown(slow)}; a tenth of the size {shown(quick)}", slow / quick, at_most=1.5
    )


def untouched_table():
    table = numpy.random.default_rng(0).random(2_500_000)
    with Simulation(Ledger, settings={"size": 10}, backend="process") as simulation:
        simulation.runtime.inject("table", table, read_only=True)
        for _ in range(20):
            simulation.run(25)
            simulation.runtime._client.checkpoint()
    size = megabytes(simulation)
    work = "An untouched table of 20 MB, for 500 ticks and at least 20 checkpoints: the file"
    yield Row(work, f"{size:.1f} MB; the table 20 MB", size / 20, at_most=1.2)


def appends():
    sizes = []
    for ticks in (200, 2_000):
        with Simulation(Chronicle, backend="inline") as simulation:
            simulation.run(ticks)
        sizes.append(megabytes(simulation))
    work = "1,000 characters added to a text in each of 2,000 ticks: the file"
    figures = f"{sizes[1]:.1f} MB; 200 ticks {sizes[0]:.2f} MB"
    yield Row(work, figures, sizes[1] / sizes[0], at_most=11)
    for work, world, size in [
        ("appends to a text of 2 million characters", Chronicle, 2_000_000),
        ("appends to a list and a dict of 200,000", Ledger, 200_000),
        ("adds an edge to a graph of 100,000 nodes", Network, 100_000),
    ]:
        pair = (
            Simulation(world, settings={"size": n}, backend="inline") for n in (size // 10, size)
        )
        yield tick_times(f"A tick that {work}", *pair)


def turnover():
    for backend in ("inline", "process"):
        with Simulation(Pond, backend=backend) as simulation:
            peaks = []
            for _ in range(2):
                peaks.append(max(memory_after(simulation, 50) for _ in range(20)))
        work = f"Ten characters and ten entities alive at a time, on {backend}: peak memory"
        figures = f"ticks 1,000 to 2,000 {peaks[1]:.0f} MB; before {peaks[0]:.0f} MB"
        yield Row(work, figures, peaks[1] / peaks[0], at_most=1.1)


def memory_after(simulation, ticks):
    simulation.run(ticks)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(x.memory_full_info().pss for x in processes if x.status() != "zombie") / 1e6
