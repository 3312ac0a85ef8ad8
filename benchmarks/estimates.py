"""Measures the error of the estimates of cost, on two studies whose models are scripted.

No language model is involved: the replies are rules, and tokens are counted at 4 bytes each.
"""

import random
import tempfile
from functools import partial
from pathlib import Path

from townsim import Experiment, Request, ScriptedModel, Simulation, Usage
from townsim.worlds.commons import Lake
from townsim.worlds.town import Town

SEEDS = 3
PRICES = {"input": 0.4, "output": 1.6}


def dice(request: Request) -> random.Random:
    return random.Random(request.agent + request.messages[-1].content)


def resident(request: Request) -> str:
    """It thinks aloud, looks before it acts in a third of its steps, and sometimes rests."""
    if request.purpose in ("summary", "reflection"):
        return "I have talked with my neighbours, and rested. " * 12
    roll = dice(request)
    code = roll.choices(["print(me.name)", "me.say('Good day!')", "rest(4)"], [35, 55, 10])[0]
    return (
        "I should think about what to do next. " * roll.randint(4, 20) + f"```python\n{code}\n```"
    )


def fisher(most: int, request: Request) -> str:
    """It is terse. The lake bears a catch of 10 from each fisher."""
    if request.purpose in ("summary", "reflection"):
        return "I have fished each month. " * 8
    catch = dice(request).randint(most - 5, most)
    return f"```python\nme.fish({catch}) if me.world.fishing else me.say('Go easy.')\n```"


def line(label: str, expected, spent: float) -> None:
    low, likely, high = (each.cost / spent - 1 for each in (expected.low, expected, expected.high))
    print(f"  {label:<34} {likely:+5.0%}   range {low:+5.0%} to {high:+5.0%}")


def study(world, rule, agents: int, ticks: int, folder: Path) -> None:
    model = ScriptedModel(rule)
    model.prices = PRICES
    plan = {"agents": agents, "model": model}
    with Simulation(world, backend="inline", out=folder / "one.db", **plan) as sim:
        first, later = sim.estimate(ticks), []
        for tick in (3, 12):
            spent = sim.run(tick - sim.tick).cost
            if not sim.summary.done:
                later.append((tick, sim.estimate(ticks - tick), spent))
        whole = sim.run(ticks - sim.tick)
    usage: Usage = whole.usage
    print(f"{world.__name__}: {whole.ticks} of {ticks} ticks, {usage.calls} calls (scripted)")
    line("one run, before it starts", first, whole.cost)
    for tick, corrected, spent in later:
        line(f"its rest, after {tick} ticks", corrected, whole.cost - spent)
    out, experiment = folder / "trials", Experiment(world, ticks=ticks, seeds=SEEDS, **plan)
    first = experiment.estimate(out)
    Experiment(world, ticks=ticks, seeds=1, **plan).run(out, backend="inline")
    corrected = experiment.estimate(out)
    costs = [trial.cost for trial in experiment.run(out, backend="inline").trials]
    line(f"{SEEDS} seeds, before they start", first, sum(costs))
    line("their rest, after one trial", corrected, sum(costs[1:]))


if __name__ == "__main__":
    lakes = [(Lake, partial(fisher, most), 5, 24) for most in (10, 13)]
    for arguments in ((Town, resident, 5, 48), *lakes):
        with tempfile.TemporaryDirectory() as folder:
            study(*arguments, Path(folder))
