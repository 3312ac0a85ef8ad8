"""Plays the feed's two reproductions as ordinary objects, with no runtime and so no record.

The worlds, routines and actions are those of the plans. Only the random draws differ.
"""

import argparse
import random
from unittest.mock import patch

from townsim import Entity, Experiment
from townsim.runs.experiment import intervals
from townsim.worlds.feed import Confidence, Contagion

PLANS = {"feed-contagion": Contagion, "feed-confidence": Confidence}


def play(kind, recipe, seed):
    random.seed(seed)
    prefix = "settings."
    world = kind(**{k.removeprefix(prefix): v for k, v in recipe.items() if k.startswith(prefix)})
    with patch.object(Entity, "world", world):
        world.setup(recipe["agents"])
        while world.tick < recipe["ticks"] and not world.done():
            world.tick += 1
            for act in filter(None, [user.routine() for user in world.turn()]):
                act()
            world.step()
        return world.metrics()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="two or more")
    seeds = range(parser.parse_args().seeds)
    for plan, kind in PLANS.items():
        for condition in Experiment.load(plan).conditions:
            ends = [play(kind, condition.recipe, seed) for seed in seeds]
            found = intervals([[end[name] for end in ends] for name in ends[0]])
            figures = (
                f"{name} {x.mean:.3g} [{x.low:.3g}, {x.high:.3g}]"
                for name, x in zip(ends[0], found, strict=True)
            )
            print(f"{condition.name}:", *figures, flush=True)


if __name__ == "__main__":
    main()
