"""Times the three schedules when some replies are slow. The model is scripted, and only sleeps."""

import argparse
import asyncio
import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from townsim import Request, ScriptedModel, Simulation
from townsim.orchestrator.simulation.config import Schedule
from townsim.worlds.town import Town

USUAL, SLOW, SHARE = 0.2, 2.0, 0.05


async def reply(request: Request) -> str:
    """The same calls are slow under every schedule."""
    draw = random.Random(f"{request.agent} {len(request.messages)}")
    await asyncio.sleep(SLOW if draw.random() < SHARE else USUAL)
    return "```python\npass\n```"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=10)
    parser.add_argument("--ticks", type=int, default=20)
    args = parser.parse_args()
    print(f"Scripted replies take {USUAL} s, and {SHARE:.0%} of them {SLOW} s.")
    for schedule in get_args(Schedule):
        with (
            TemporaryDirectory() as folder,
            Simulation(
                Town,
                agents=args.agents,
                model=ScriptedModel(reply),
                schedule=schedule,
                backend="process",
                out=Path(folder, "run.db"),
            ) as sim,
        ):
            began = time.perf_counter()
            turns = sim.run(args.ticks).cells
            seconds = time.perf_counter() - began
        print(f"{schedule:>10}: {seconds:5.1f} s, {turns} turns, {turns / seconds:.1f} a second")


if __name__ == "__main__":
    main()
