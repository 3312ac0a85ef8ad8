"""Worlds that grow, or make and drop things, in every tick. No model plays in them."""

import networkx

from townsim import Character, Entity, World


class Chronicle(World):
    size: int = 0
    story: str = ""

    def setup(self, agents):
        self.story = "x" * self.size

    def step(self):
        self.story += f"{self.tick:9} " * 100


class Ledger(World):
    size: int = 0
    rows: list[int] = []
    index: dict[int, int] = {}

    def setup(self, agents):
        self.rows, self.index = list(range(self.size)), dict.fromkeys(range(self.size), 0)

    def step(self):
        self.rows.append(self.tick)
        self.index[-self.tick] = 0


class Network(World):
    size: int = 0
    graph: object = None

    def setup(self, agents):
        self.graph = networkx.empty_graph(self.size)

    def step(self):
        self.graph.add_edge(self.tick, 7 * self.tick)


class Egg(Entity):
    yolk: str = ""


class Mayfly(Character):
    def routine(self):
        return "memories = b'x' * 20_000"


class Pond(World):
    flies: list[Mayfly] = []
    eggs: list[Egg] = []

    def setup(self, agents):
        self.step()

    def step(self):
        self.flies = [*self.flies[-9:], Mayfly(name=f"fly{self.tick}")]
        self.eggs = [*self.eggs[-9:], Egg(yolk=f"{self.tick:9} " * 200)]
