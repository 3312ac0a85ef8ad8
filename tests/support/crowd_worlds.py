"""Worlds whose rule-based characters send functions, or the same moves as code."""

import os
import random
from functools import partial

from townsim import Character, Entity, Grid, Scene, World, action, law, private, retire

LEDGER = []


class Gambler(Character):
    coins: int = 3
    secret: int = private(default=7)

    @action
    def give(self, to: "Gambler", coins: int) -> None:
        self.coins -= coins
        to.coins += coins
        self.world.luck += random.randrange(100)

    @action
    def leave(self) -> None:
        retire(self)

    @law
    def no_debt(self) -> bool:
        return self.coins >= 0

    def routine(self):
        at = random.randrange(len(self.world.gamblers))
        if not self.coins:
            return None
        if self.world.as_code:
            return f"me.give(world.gamblers[{at}], random.randint(1, 3))"
        return lambda: self.give(self.world.gamblers[at], random.randint(1, 3))


class Watcher(Gambler):
    def observe(self):
        return f"You have {self.coins} coins, and see a {random.randrange(6)}."


CALLS = []


class Counter(Character):
    def routine(self):
        CALLS.append(random.random())
        return lambda: None


class Tally(World):
    counters: list[Counter] = []

    def setup(self, agents):
        self.counters = [Counter(name=f"c{i}") for i in range(agents)]


class Casino(World):
    gamblers: list[Gambler] = []
    as_code: bool = False
    rounds: int = 1
    luck: int = 0

    def setup(self, agents=8):
        self.gamblers = [(Gambler if i % 4 else Watcher)(name=f"g{i}") for i in range(agents)]

    def turn(self, round):
        return self.gamblers if round < self.rounds else []

    def metrics(self):
        return {"luck": self.luck} | {each.name: each.coins for each in self.gamblers}


class Rogue(Gambler):
    """It behaves in tick 1, and tries `world.deed` in tick 2."""

    def routine(self):
        if self.world.tick != 2 or self.name != "g0":
            return partial(self.give, self, 0)
        other = self.world.gamblers[1]
        if self.world.deed == "routine_fails":
            raise ValueError("no idea")
        if self.world.deed == "routine_writes":
            self.give(other, 1)
        if self.world.deed == "code":
            return "me.give(world.gamblers[1], 1)"
        if self.world.deed == "count_down":
            return self.counting_down(other, 2)
        if self.world.deed == "delegate":
            return lambda: self.wait(other)
        if self.world.deed == "regret_in_code":
            return "me.donate(world.gamblers[1]); me.give(world.gamblers[1], 1); 1 / 0"
        return partial(getattr(self, self.world.deed), other)

    def steal(self, other):
        self.give(other, 1)
        other.coins = 0

    def spy(self, other):
        self.give(other, 1)
        print(other.secret)

    def impersonate(self, other):
        other.give(self, 1)

    def overdraw(self, other):
        self.give(other, 4)

    def scribble(self, other):
        LEDGER.append(self.name)
        raise ValueError("oops")

    def counting_down(self, other, left):
        def donate_all():
            nonlocal left
            while left:
                left -= 1
                self.donate(other)

        return donate_all

    def regret(self, other):
        self.donate(other)
        self.give(other, 1)
        raise ValueError("too late")

    def collect(self, other):
        self.world.lay_plate()
        self.world.plate.fill()
        raise ValueError("too late")

    def loop(self, other):
        self.give(other, 1)
        while True:
            pass

    def die(self, other):
        os._exit(1)

    async def wait(self, other):
        self.give(other, 1)


class Donor(Rogue):
    @action(final=True)
    def donate(self, to: Gambler) -> None:
        self.give(to, 1)


class Plate(Entity):
    @action(final=True)
    def fill(self) -> None:
        self.world.luck -= 1000


class Den(World):
    gamblers: list[Gambler] = []
    plate: Plate | None = None
    deed: str = ""
    has_donors: bool = False
    luck: int = 0

    def setup(self, agents=4):
        self.gamblers = [(Donor if self.has_donors else Rogue)(name=f"g{i}") for i in range(agents)]

    @action
    def lay_plate(self) -> None:
        self.plate = Plate()

    def metrics(self):
        return {"ledger": len(LEDGER), "luck": self.luck} | {
            each.name: each.coins for each in self.gamblers
        }


class Crowd(World):
    """Five of its many characters act in a tick."""

    gamblers: list[Gambler] = []
    as_code: bool = False
    luck: int = 0

    def setup(self, agents):
        self.gamblers = [Gambler(name=f"g{i}") for i in range(agents)]

    def turn(self):
        return [self.gamblers[i] for i in random.sample(range(len(self.gamblers)), 5)]


class Ant(Character):
    pos: tuple | None = None
    load: int = 0


class Hill(World):
    """In each tick, an ant moves, hides, loads, arrives, leaves, retires or takes another name."""

    ants: list[Ant] = []
    names: int = 10**6
    stirs: int = 2

    def setup(self, agents):
        self.ants = [Ant(name=f"a{i}", pos=(i % 5, 0)) for i in range(agents)]

    def turn(self):
        return []

    def step(self):
        for _ in range(self.stirs):
            ant, name = random.choice(self.ants), f"a{random.randrange(self.names)}"
            random.choice(
                [
                    partial(setattr, ant, "pos", (random.randrange(5), 1)),
                    partial(setattr, ant, "pos", None),
                    partial(setattr, ant, "load", self.tick),
                    partial(setattr, ant, "name", name),
                    partial(self.ants.append, Ant(name=name, pos=(4, 4))),
                    partial(self.ants.remove, ant),
                    partial(retire, ant),
                ]
            )()

    def scene(self):
        return Scene(grid=Grid(5, 5), colour="load" if self.tick % 9 else None)
