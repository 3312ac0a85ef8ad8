"""Rule-based worlds on a grid and on a network."""

import networkx as nx

from townsim import Character, Entity, Grid, Scene, World, action, private, retire


class Walker(Character):
    pos: tuple[int, int] = private()
    steps: int = 0

    @action
    def walk(self) -> None:
        self.pos, self.steps = self.world.grid.shift(self, 1, 0), self.steps + self.pos[1]

    def routine(self) -> str:
        return "me.walk()"


class Well(Entity):
    name: str
    pos: tuple[int, int]


class Field(World):
    grid: Grid = Grid(8, 5, wrap=True)
    walkers: list[Walker] = []
    wells: list[Well] = []

    def setup(self, agents: int = 4) -> None:
        self.walkers = [Walker(name=f"w{i}", pos=(i % 8, i % 5)) for i in range(agents)]
        self.wells = [Well(name="<b>well</b>", pos=(7, 4))]

    def step(self) -> None:
        if self.tick == 2:
            retire(self.walkers[0])

    def scene(self) -> Scene:
        return Scene(grid=self.grid, colour="steps")


class Member(Character):
    knows: bool = False


class Ring(World):
    """Each tick cuts one tie."""

    ties: nx.Graph = nx.Graph()

    def setup(self, agents: int = 8) -> None:
        members = [Member(name=f"m{i}", knows=i == 0) for i in range(agents)]
        self.ties = nx.relabel_nodes(nx.cycle_graph(agents), dict(enumerate(members)))

    def step(self) -> None:
        first, second = next(iter(self.ties.edges))
        self.ties.remove_edge(first, second)
        second.knows = True

    def scene(self) -> Scene:
        return Scene(network=self.ties, colour="knows")
