"""Agents play three households in Mesa's own Schelling model, which is imported unchanged."""

from pathlib import Path
from tempfile import TemporaryDirectory

from common import chosen_model
from mesa.examples.basic.schelling.model import Schelling

from townsim import Character, Refused, Run, Simulation, World, action, compare

PLAYERS, FORK_AT, TICKS = ("ada", "bo", "cy"), 1, 4
TOLERANCE = "for household in city.model.agents: household.homophily = 0"


class Household(Character):
    """You like to live among households of your own type. You may move to any empty cell."""

    unique_id: int

    @property
    def agent(self):
        """Mesa's agent. It is looked up, because a field would be given a copy of the model."""
        return next(each for each in self.world.model.agents if each.unique_id == self.unique_id)

    def share_alike(self, x: int, y: int) -> float:
        """The share of the households around a cell that are of your type."""
        around = self.world.model.grid[x, y].neighborhood.agents
        agent = self.agent
        types = [each.type for each in around if each is not agent]
        return types.count(agent.type) / max(len(types), 1)

    def empty_cells(self) -> list[tuple[int, int]]:
        return [cell.coordinate for cell in self.world.model.grid.all_cells if cell.is_empty]

    @action
    def move(self, x: int, y: int):
        """Move to an empty cell."""
        cell = self.world.model.grid[x, y]
        if not cell.is_empty:
            raise Refused(f"({x}, {y}) is taken.")
        self.agent.cell = cell

    def observe(self) -> str:
        home = self.agent.cell.coordinate
        return f"You live at {home}, and {self.share_alike(*home):.0%} around you are like you."

    def routine(self) -> str:
        if self.share_alike(*self.agent.cell.coordinate) >= 0.9:
            return ""
        return "me.move(*max(me.empty_cells(), key=lambda cell: me.share_alike(*cell)))"


class City(World):
    model: Schelling | None = None
    households: list[Household] = []

    def setup(self, agents: int = len(PLAYERS)):
        self.model = Schelling(width=8, height=8, density=0.7, seed=1)
        played = zip(PLAYERS, self.model.agents, strict=False)
        self.households = [Household(name=name, unique_id=x.unique_id) for name, x in played]

    def step(self):
        for household in self.households:
            household.agent.happy = True  # Mesa moves only the unhappy, and these move themselves
        self.model.step()

    def metrics(self):
        return {"happy": self.model.happy / len(self.model.agents)}


def main() -> None:
    with chosen_model(__doc__, "rule-based") as model, TemporaryDirectory() as folder:
        first, second = Path(folder, "city.db"), Path(folder, "tolerant.db")
        with Simulation(City, model=model, backend="process", out=first) as sim:
            sim.run(TICKS // 2)
        with Simulation.resume(first, model=model, backend="process") as sim:
            sim.run(TICKS - TICKS // 2)
        run, replay = Run.open(first), Simulation.replay(first, backend="process")
        print(f"The city ran {TICKS} ticks, with a resume half way.")
        print(f"Its replay {'matches' if replay.ok else f'differs: {replay.difference}'}.")

        # The latest move of a player, if there was one, and otherwise of Mesa's own rule.
        moves = [change for change in run.changes() if change["field"] == "_mesa_cell"]
        path = max(reversed(moves), key=lambda move: move["author"] in PLAYERS)["entity"] + ".cell"
        write = run.why(path)
        print(f"\nWhy {path}? In tick {write.tick}, {write.author} ran {write.code}")
        print(*(f"  {change}" for change in write.changes), sep="\n")
        print("It had read writes of", ", ".join(sorted({x.author for x in write.causes})))

        with Simulation.fork(
            first, FORK_AT, do=TOLERANCE, out=second, model=model, backend="process"
        ) as sim:
            sim.run(TICKS - FORK_AT)
        print(f"\nForked after tick {FORK_AT} with: {TOLERANCE}")
        for before, after in zip(run.metrics(), Run.open(second).metrics(), strict=True):
            print(f"  tick {before['tick']}: {before['happy']:.0%} → {after['happy']:.0%} happy")
        moved = [x for x in compare(first, second).fields if x.field == "_mesa_cell"]
        print(f"{len(moved)} households end up elsewhere, such as:", *moved[:2], sep="\n  ")


if __name__ == "__main__":
    main()
