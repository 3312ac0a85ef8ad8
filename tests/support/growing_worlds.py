"""Worlds that grow, or make and drop things, in every tick. Their characters follow routines."""

from townsim import Character, Entity, World, action


class Diary:
    def __init__(self):
        self.text, self.pages = "", {"first": ""}


class Chronicle(World):
    story: str = ""
    logs: dict[str, str] = {"north": ""}
    diary: object = None

    def setup(self, agents):
        self.diary = Diary()

    def step(self):
        line = f"In tick {self.tick}, señor 🐓 crowed. " * 10
        self.story += line
        self.logs["north"] += line
        self.diary.text += line
        self.diary.pages["first"] += line


class Ledger(World):
    size: int = 20_000
    rows: list[int] = []
    index: dict[int, int] = {}

    def setup(self, agents):
        self.rows = list(range(self.size))
        self.index = dict.fromkeys(range(self.size), 0)

    def step(self):
        self.rows.append(self.tick)
        self.index[-self.tick] = self.index[7] = self.tick


class Egg(Entity):
    yolk: str = ""
    shell: object = None


class Mayfly(Character):
    eggs: int = 0

    @action
    def lay(self):
        self.eggs += 1

    def routine(self):
        return "def mine(): return me\nmemory = bytes(20_000)\nme.lay()"


class Pond(World):
    """Ten mayflies and ten eggs are alive at a time."""

    flies: list[Mayfly] = []
    eggs: list[Egg] = []

    def setup(self, agents):
        self.step()

    def step(self):
        self.flies = [*self.flies[-9:], Mayfly(name=f"fly{self.tick}")]
        self.eggs = [*self.eggs[-9:], Egg(yolk=str(self.tick) * 5_000, shell=Diary())]
