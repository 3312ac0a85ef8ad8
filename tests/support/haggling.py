"""Small worlds with rounds, retirement and a game master, and scripted models for them."""

import random
import re

from townsim import Character, ScriptedModel, World, action, llm_available, llm_query, retire


class Haggler(Character):
    coins: int = 0

    @action
    def offer(self, price: int) -> None:
        """Name a price. The same price as your partner's is a deal."""
        self.world.offers.append((self.world.tick, self.name, price, random.random()))
        self.coins += 1

    @action
    def evict(self, name: str) -> None:
        retire(next(each for each in self.world.hagglers if each.name == name))

    def observe(self):
        return f"I am {self.name}. Offers so far: {len(self.world.offers)}."

    def routine(self):
        return f"me.offer({random.randrange(10**9)})"


class Stalls(World):
    """Everyone acts once in a tick."""

    hagglers: list[Haggler] = []
    offers: list[tuple[int, str, int, float]] = []

    def setup(self, agents=4):
        self.hagglers = [Haggler(name=f"h{i}") for i in range(agents)]


class Haggling(Stalls):
    """Buyers and sellers speak in turn."""

    length: int = 4

    def turn(self, round):
        if round < self.length:
            return self.hagglers[round % 2 :: 2]


class Refereed(Haggling):
    """A referee rules twice in each step, and the last haggler leaves in tick 2."""

    steps: int = 0
    rulings: list[tuple[int, float]] = []
    topic: str = "fish"

    def step(self):
        self.steps += 1
        for question in (f"Price of {self.topic}", "Price of salt"):
            ruling = llm_query(f"{question} in {self.tick}?", int) if llm_available() else 0
            self.rulings.append((ruling, random.random()))
        if self.tick == 2:
            retire(self.hagglers[-1])


def bid(request):
    seen = re.findall(r"Offers so far: (\d+)", request.messages[-1].content)[-1]
    return f"```python\nme.offer({seen})\n```"


def rule(request):
    return f'{{"value": {len(request.messages[-1].content.partition("?")[0])}}}'


def models():
    return {Haggler: ScriptedModel(bid), "world": ScriptedModel(rule)}
