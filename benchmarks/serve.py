"""Measures what a live page costs the process that plays a rule-based town of 1,000.

python benchmarks/serve.py [RUN.db]

After each tick it reads what a page asks for. Times are CPU, and the tick's includes the kernel's.
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict

from townsim import Simulation
from townsim.runs.report.growing import GrowingRun
from townsim.runs.report.page import as_json
from townsim.worlds.town import Town

TICKS = 6


def main():
    seconds, sizes = defaultdict(list), defaultdict(list)

    def timed(name, work, *arguments, **options):
        began = time.process_time()
        sent = as_json(work(*arguments, **options))
        seconds[name].append(time.process_time() - began)
        sizes[name].append(len(sent))

    with tempfile.TemporaryDirectory() as folder:
        out = sys.argv[1] if sys.argv[1:] else f"{folder}/town.db"
        with Simulation(Town, agents=1000, backend="inline", out=out) as sim:
            sim.at(2, 'town.weather = "storm_warning"')
            page = GrowingRun(sim.path)
            for tick in range(1, TICKS + 1):
                timed("the tick itself", lambda: sim.run(1).ticks)
                timed("the map", page.ticks, tick - 1, tick, [], public=False)
                timed("one agent's turn", page.turns, tick, "Ada")
                timed("the totals", page.totals, None, public=False)
                timed("an intervention's reach", page.reach)
    for name, times in seconds.items():
        size = statistics.median(sizes[name]) / 1000
        print(f"{name}: median {statistics.median(times) * 1000:.0f} ms, {size:.0f} kB")


if __name__ == "__main__":
    main()
