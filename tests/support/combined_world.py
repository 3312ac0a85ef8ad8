"""A world whose settings switch its features on, so that any of them can be tried together."""

import random
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial

import networkx as nx
import numpy as np

from townsim import Character, Entity, World, action, law, llm_query, private, retire


@dataclass
class Book:
    lines: dict = field(default_factory=dict)
    recent: deque = field(default_factory=lambda: deque(maxlen=3))
    counts: Counter = field(default_factory=Counter)


class Token(Entity):
    worth: int
    marks: list[int] = []


def is_friend(self, viewer):
    return viewer in self.friends


class Member(Character):
    coins: int = 6
    bag: dict[str, list[int]] = {}
    tokens: list[Token] = []
    friends: "set[Member]" = set()
    diary: str = private(default="", visible_to=is_friend)
    book: Book | None = None

    @law
    def solvent(self):
        return self.coins >= 0

    def _do(self, what):
        world, n = self.world, random.randrange(100)
        other = random.choice(world.members)
        match what:
            case "pay":
                self.coins, other.coins = self.coins - n % 4, other.coins + n % 4
            case "bag":
                self.bag.setdefault(str(n % 3), []).append(n)
            case "swap":
                self.bag, other.bag = other.bag, self.bag
            case "mint":
                self.tokens.append(Token(worth=n))
            case "mark" if other.tokens:
                other.tokens[-1].marks.append(n)
            case "hand" if self.tokens:
                other.tokens.append(self.tokens.pop(0))
            case "burn" if self.tokens:
                self.tokens.pop()
            case "befriend":
                self.friends.add(other)
            case "write":
                self.diary += f"{n} " * n
            case "book":
                self.book = Book({"first": [n]})
            case "note":
                book = self.book or world.book
                book.lines.setdefault(str(n % 3), []).append(n)
                book.recent.append([n])
                book.counts[str(n % 2)] += 1
            case "tear" if world.book.lines:
                world.book.lines.popitem()
            case "link":
                world.graph.add_edge(self.name, other.name, weight=n)
            case "heat":
                world.heat[n % 3] += np.random.randint(9)
            case "birth" if len(world.members) < 8:
                world.add()

    @action
    def do(self, what: str):
        self._do(what)

    @action(final=True)
    def settle(self, what: str):
        self._do(what)

    @action
    def botch(self, what: str):
        self._do(what)
        raise ValueError("botched")

    def play(self):
        for _ in range(random.randint(1, 3)):
            what, luck = random.choice(DEEDS), random.random()
            if luck < 0.15:
                try:
                    self.botch(what)
                except ValueError:
                    continue
            (self.settle if self.world.final and luck > 0.6 else self.do)(what)
        if random.random() < 0.2:
            raise ValueError("a change of mind")

    def routine(self):
        return partial(Member.play, self) if self.world.functions else "me.play()"


class Plain(Member):
    """A world in which nobody has a final action takes a quicker path."""

    settle = None


DEEDS = [
    *("pay", "bag", "swap", "mint", "mark", "hand", "burn", "befriend", "write", "book", "note"),
    *("note", "tear", "link", "heat", "birth"),
]


class Club(World):
    final: bool = False
    functions: bool = False
    rounds: int = 1
    referee: bool = False
    leaving: bool = False

    members: list[Member] = []
    born: int = 0
    book: Book = Book()
    graph: nx.Graph = nx.Graph()
    heat: np.ndarray = np.zeros(3, int)

    def setup(self, agents: int = 4):
        for _ in range(agents):
            self.add()

    def add(self):
        self.born += 1
        self.members.append((Member if self.final else Plain)(name=f"m{self.born}"))

    def turn(self, round):
        return self.members[:: round + 1] if round < self.rounds else []

    def step(self):
        self.book.lines.setdefault("days", []).append(self.tick)
        if self.referee:
            self.book.lines["verdict"] = [llm_query(f"And in tick {self.tick}?")]
        if self.leaving and len(self.members) > 2 and random.random() < 0.5:
            retire(self.members.pop(random.randrange(len(self.members))))

    def picture(self):
        """Its state, as `recorded_picture` makes it from a run file."""
        members = [
            [x.name, x.coins, x.diary, {k: list(v) for k, v in x.bag.items()}, _fields(x.book)]
            for x in self.members
        ]
        tokens = [[(token.worth, list(token.marks)) for token in x.tokens] for x in self.members]
        edges = sorted((*sorted(pair), n) for *pair, n in self.graph.edges(data="weight"))
        return repr([members, tokens, _fields(self.book), edges, self.heat.tolist()])


def _fields(book):
    return book and {"lines": book.lines, "recent": list(book.recent), "counts": dict(book.counts)}


def recorded_picture(state):
    club, named = state[0], {f"<{entity['entity']}>": entity for entity in state}
    people = [named[repr(member)] for member in club["members"]]
    members = [[x["name"], x["coins"], x["diary"], x["bag"], x["book"]] for x in people]
    held = ([named[repr(token)] for token in x["tokens"]] for x in people)
    tokens = [[(token["worth"], token["marks"]) for token in each] for each in held]
    edges = sorted((*sorted(pair), x["weight"]) for pair, x in club["graph"]["edges"].items())
    return repr([members, tokens, club["book"], edges, club["heat"]])
