"""What does a storm warning change? One town is forked, and only one branch gets it."""

from pathlib import Path
from tempfile import TemporaryDirectory

from common import chosen_model

from townsim import Run, Simulation
from townsim.worlds.town import Town

RESIDENTS, FORK_AT, TICKS = 6, 2, 9
WARNING = 'town.weather = "storm_warning"'


def compare(calm: Run, warned: Run) -> None:
    print(f"\n{'':4}{'sheltered':>18}{'price of a meal':>18}")
    print("tick" + f"{'calm':>10}{'warned':>8}" * 2 + "  state")
    rows = zip(calm.metrics(), warned.metrics(), calm.ticks(), warned.ticks(), strict=True)
    for a, b, first, second in rows:
        state = "same" if first["state_hash"] == second["state_hash"] else "differs"
        print(
            f"{a['tick']:4}{a['sheltered']:10.0%}{b['sheltered']:8.0%}"
            f"{a['meal_price']:10.2f}{b['meal_price']:8.2f}  {state}"
        )

    print(f"\nAfter tick {TICKS}:")
    others = {entity["entity"]: entity for entity in warned.state()}
    for one in (entity for entity in calm.state() if entity["class"] == "Resident"):
        lives = [
            f"{who['doing']} ({who['place']}), {who['coins']} coins"
            for who in (one, others[one["entity"]])
        ]
        print(f"  {one['entity']:6} calm: {lives[0]:34} warned: {lives[1]}")


def main() -> None:
    with chosen_model(__doc__, "rule-based") as model, TemporaryDirectory() as folder:
        calm, twin, warned = (Path(folder, f"{name}.db") for name in ("calm", "twin", "warned"))
        options = {"model": model, "backend": "process"}
        with Simulation(Town, agents=RESIDENTS, seed=1, out=calm, **options) as sim:
            original = sim.run(TICKS)
        print(f"A town of {RESIDENTS} has run for {TICKS} ticks.")

        with Simulation.fork(calm, FORK_AT, out=twin, **options) as sim:
            control = sim.run()
        ending = "the same state" if control.state_hash == original.state_hash else "another state"
        print(
            f"Forked after tick {FORK_AT} with no change, it ends in {ending}, "
            f"for {control.usage.calls} new model calls."
        )

        with Simulation.fork(calm, FORK_AT, do=WARNING, out=warned, **options) as sim:
            sim.run()
        print(f"Forked there with {WARNING}, and the same random numbers:")
        compare(Run.open(calm), Run.open(warned))


if __name__ == "__main__":
    main()
