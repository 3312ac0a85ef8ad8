"""A world for tests of run files, and a scripted model whose replies follow from the request."""

import enum
import hashlib
import random

from townsim import Character, Entity, ScriptedModel, World, action, law, private


class Sky(enum.Enum):
    CLEAR = "clear"
    RAIN = "rain"


class Receipt(Entity):
    coins: int


class Trader(Character):
    """You trade."""

    coins: int = 10
    secret: str = private(default="")
    friends: set[str] = set()

    @action
    def give(self, to: "Trader", coins: int) -> None:
        """Hand over coins."""
        to.coins += coins
        self.coins -= coins
        self.friends.add(to.name)
        self.world.receipts.append(Receipt(coins=coins))

    @law
    def no_debt(self) -> bool:
        return self.coins >= 0

    def routine(self) -> str:
        return f"me.give(random.choice(fair.traders), {2 if self.world.sky is Sky.RAIN else 1})"


class Fair(World):
    traders: list[Trader] = []
    receipts: list[Receipt] = []
    sky: Sky = Sky.CLEAR
    note: str = ""
    luck: float = 0.0

    def setup(self, agents: int = 3) -> None:
        self.traders = [Trader(name=f"t{i}", secret=f"secret {i}") for i in range(agents)]

    def step(self) -> None:
        self.luck = random.random()
        del self.receipts[:-40]

    def metrics(self) -> dict[str, float]:
        return {"richest": max(trader.coins for trader in self.traders)}


FIRST = """\
turns = 0
friends = me.friends
def pick():
    global turns
    turns += 1
    return fair.traders[(turns + len(friends) + random.randrange(9)) % len(fair.traders)]
me.give(pick(), 1)"""
LATER = ["me.give(pick(), 1)", "me.give(pick(), 2)", "print(turns)", "me.give(pick(), 99)"]


def reply_to(messages):
    """It depends on the whole conversation, and on a function and variables of the first cell."""
    if len(messages) == 2:
        return f"```python\n{FIRST}\n```"
    draw = hashlib.sha256("".join(messages).encode()).digest()[0]
    return f"```python\n{LATER[draw % len(LATER)]}\n```"


def scripted():
    return ScriptedModel(lambda request: reply_to([m.content for m in request.messages]))
