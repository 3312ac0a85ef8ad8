"""Generates small worlds and scripted agents' cells from a stock of everyday Python.

Each idiom of the stock sets something up, and later gives a value that is written into the world.
So whatever a recovery gets wrong about it shows in a state hash.
"""

import random
import re
from typing import NamedTuple

TICKS = 5
AGENTS = ("ada", "bo")


class Idiom(NamedTuple):
    setup: str
    use: str
    """Statements, of which the last is the expression whose value is noted."""
    unrepeatable: str = ""
    """If no two runs can agree on it, the variable that the user must be told of."""


def _class(body, head="class K"):
    return f"{head}:\n" + "".join(f"    {line}\n" for line in body.splitlines())


NP, PD = "import numpy as np\n", "import pandas as pd\n"
PLAIN = _class("def __init__(self, n):\n    self.n = n")
DATA = "from dataclasses import dataclass, field\n"

# In a cell, `v`, `w`, `f` and `K` are given names of their own for each idiom.
CELLS = {
    # Imports and generators
    "import": Idiom("import random", "random.random()"),
    "from import": Idiom("from random import randint", "randint(0, 999)"),
    "import as": Idiom("import random as v", "v.gauss(0, 1)"),
    "from import as": Idiom("from random import choice as f", "f(range(999))"),
    "import star": Idiom("from random import *; import random", "uniform(0, 1)"),
    "import in a function": Idiom("def f():\n    import random\n    return random.random()", "f()"),
    "bound draw": Idiom("v = {'draw': random.random}", "v['draw']()"),
    "seeded Random": Idiom("v = random.Random(3)", "v.gauss(0, 1)"),
    "unseeded Random": Idiom("v = random.Random()", "v.random()"),
    "method of a Random": Idiom("v = random.Random(3); f = v.random", "f(), v.random()"),
    "reseeding": Idiom("v = 0", "v += 1; random.seed(v); me.bet(); random.random()"),
    "numpy draw": Idiom("from numpy.random import rand", "rand()"),
    "numpy Generator": Idiom(NP + "v = np.random.default_rng(5)", "v.normal()"),
    "unseeded Generator": Idiom(NP + "v = np.random.default_rng()", "v.random()"),
    "spawned Generator": Idiom(NP + "v = np.random.default_rng(5)", "v.spawn(1)[0].random()"),
    "RandomState": Idiom(NP + "v = np.random.RandomState(5)", "v.randn()"),
    # Functions
    "global": Idiom("v = 0\ndef f():\n    global v\n    v += 1\n    return v", "f()"),
    "closures": Idiom(
        "def f():\n    n = 0\n    def up():\n        nonlocal n\n        n += 1\n"
        "    return up, lambda: n\nv, w = f()",
        "v(); w()",
    ),
    "default argument": Idiom("def f(seen=[]):\n    seen.append(1)\n    return len(seen)", "f()"),
    "shared default": Idiom("v = []\ndef f(*, to=v):\n    to.append(1)", "f(); len(v)"),
    "function attribute": Idiom("def f():\n    f.n += 1\nf.n = 0", "f(); f.n"),
    "late binding": Idiom("w = 1; v = [lambda: w + i for i in range(2)]", "w += 1; v[0]()"),
    "partial": Idiom("import functools; v = []; f = functools.partial(v.append, 1)", "f(); v"),
    "decorator": Idiom(
        "import functools\ndef w(g):\n    calls = []\n    @functools.wraps(g)\n"
        "    def inner():\n        calls.append(g())\n        return calls\n    return inner\n"
        "@w\ndef f():\n    return random.randrange(9)",
        "f()",
    ),
    "cache": Idiom(
        "import functools\n@functools.cache\ndef f(n):\n    return random.random()", "f(1)"
    ),
    "lru_cache": Idiom(
        "import functools\nf = functools.lru_cache(2)(lambda n: random.random())",
        "f(random.randrange(3))",
    ),
    "itemgetter": Idiom("from operator import itemgetter; f = itemgetter(1)", "f('abc')"),
    "bound action": Idiom("f = me.bet", "f(); me.coins"),
    # Views and iterators
    "keys": Idiom("w = {}; v = w.keys()", "w[len(w)] = 1; list(v)"),
    "items": Idiom("w = {1: 1}; v = [w.items(), w.values()]", "w[1] += 1; [*v[0], *v[1]]"),
    "mapping of a field": Idiom("v = me.bag.keys()", "me.take(); list(v)"),
    "list iterator": Idiom("w = [1, 2]; v = iter(w)", "w.append(len(w)); next(v)"),
    "dict iterator": Idiom(
        "w = dict.fromkeys(range(9), 0); v = iter(w.values())", "w[8] += 1; next(v)"
    ),
    "generator": Idiom("v = (random.random() for _ in range(99))", "next(v)"),
    "generator function": Idiom(
        "def f():\n    while True:\n        yield me.coins\nv = f()", "next(v)"
    ),
    "count": Idiom("import itertools; v = itertools.count(3)", "next(v)"),
    "cycle": Idiom("import itertools; v = itertools.cycle(game.players)", "next(v).name"),
    "tee": Idiom("import itertools; v, w = itertools.tee(range(99))", "next(v), next(v), next(w)"),
    "map": Idiom("v = enumerate(map(lambda n: n * me.coins, range(99)))", "next(v)"),
    "memoryview": Idiom("w = bytearray(3); v = memoryview(w)", "v[0] += 1; bytes(w)"),
    "StringIO": Idiom("import io; v = io.StringIO()", "v.write('a'); v.getvalue()"),
    "match": Idiom("import re; w = re.compile('b+'); v = w.search('abb')", "v.span(), w.pattern"),
    # Containers
    "alias": Idiom("v = []; w = {'a': v, 'b': (v, v)}", "v.append(1); w"),
    "cycle of lists": Idiom("v = [0]; v.append(v)", "v[1][1][0] += 1; v[0]"),
    "dict order": Idiom("v = dict.fromkeys('abc')", "w = next(iter(v)); v[w] = v.pop(w); list(v)"),
    "Counter": Idiom("from collections import Counter; v = Counter('aab')", "v['b'] += 1; v"),
    "defaultdict": Idiom(
        "from collections import defaultdict; v = defaultdict(lambda: [me.coins])",
        "v[len(v)]; dict(v)",
    ),
    "deque": Idiom("import collections; v = collections.deque(maxlen=2)", "v.append(me.coins); v"),
    "OrderedDict": Idiom(
        "import collections; v = collections.OrderedDict(a=1, b=2)",
        "v.move_to_end(next(iter(v))); list(v)",
    ),
    "ChainMap": Idiom(
        "import collections; w = {}; v = collections.ChainMap(w)", "v[len(w)] = 1; w"
    ),
    "heap": Idiom("import heapq; v = []", "heapq.heappush(v, random.random()); v"),
    "queue": Idiom("import queue; v = queue.Queue()", "v.put(1); v.qsize()"),
    "numbers": Idiom(
        "import decimal, fractions, datetime\n"
        "v = [decimal.Decimal('1.10'), fractions.Fraction(1, 3), datetime.date(2020, 1, 1), -0.0]",
        "v",
    ),
    "sentinel": Idiom("v = object(); w = [v]", "w[0] is v"),
    "exception": Idiom(
        "try:\n    int('x')\nexcept ValueError as error:\n    v = error", "v.args, v.__cause__"
    ),
    # Sets
    "set of numbers": Idiom("v = {8, 0, 16}", "v.add(random.randrange(99)); list(v)"),
    "shrunk set": Idiom("v = set(range(40)); v -= set(range(3, 37))", "v.add(len(v) * 8); list(v)"),
    "set with a gap": Idiom("v = {0, 8}; v.discard(0)", "v.add(8 * len(v) + 8); list(v)"),
    "popped set": Idiom("v = {1, 2, 3}", "w = v.pop(); v.add(w); w"),
    "set of text": Idiom("v = set('abcde')", "v.add(str(len(v))); list(v)"),
    "set of entities": Idiom("v = set(game.players)", "[p.name for p in v]"),
    "copy of a field's set": Idiom(
        "me.take(); me.take(); v = me.tags.copy()", "v.add('x'); list(v)"
    ),
    "set of records": Idiom(
        DATA + _class("n: int", "@dataclass(frozen=True)\nclass K") + "v = {K(1), K(2), K(3)}",
        "[k.n for k in v]",
    ),
    "set of objects": Idiom(PLAIN + "v = {K(n) for n in range(9)}", "[k.n for k in v]"),
    "passing set of objects": Idiom(
        PLAIN + "v = [K(n) for n in range(9)]", "[k.n for k in set(v)]"
    ),
    "set of slotted objects": Idiom(
        PLAIN + "    __slots__ = ('n',)\nv = {K(n) for n in range(9)}", "[k.n for k in v]", "v"
    ),
    "set of the world's objects": Idiom("v = set(me.cards())", "[card.n for card in v]", "v"),
    "an object's set of objects": Idiom(
        "me.deal()", "me.deal(); sorted(x.n for x in me.purse.deck)", "purse"
    ),
    "objects as keys": Idiom(PLAIN + "w = K(1); v = {w: 0}", "v[w] += 1; v[w]"),
    "keys in a cycle": Idiom(
        _class(
            "def __init__(self):\n    self.n, self.near = 1, {}\n"
            "def __hash__(self):\n    return self.n"
        )
        + "v = K(); v.near[v] = 0",
        "v.near[v] += 1; v.near[v]",
    ),
    # Classes
    "object": Idiom(PLAIN + "v = K(0); w = [v]", "v.n += 1; w[0].n, isinstance(v, K)"),
    "class attribute": Idiom(_class("n = 0\nall = []"), "K.n += 1; K.all.append(K.n); K().all"),
    "inheritance": Idiom(
        PLAIN
        + _class(
            "def __init__(self):\n    super().__init__(2)\n"
            "@property\ndef m(self):\n    return self.n * 2",
            "class w(K)",
        )
        + "v = w()",
        "v.n += 1; v.m, w().m",
    ),
    "dataclass": Idiom(
        DATA + _class("xs: list = field(default_factory=list)", "@dataclass\nclass K") + "v = K()",
        "v.xs.append(1); v, K() == v",
    ),
    "slots": Idiom(_class("__slots__ = ('n',)") + "v = K(); v.n = 0", "v.n += 1; v.n"),
    "enum": Idiom(
        "import enum\n" + _class("A = 1\nB = 2", "class K(enum.Enum)") + "v = K.B", "v is K(2)"
    ),
    "namedtuple": Idiom(
        "import collections; K = collections.namedtuple('K', 'a b'); v = K(1, [])",
        "v.b.append(1); v, type(v) is K",
    ),
    "vars": Idiom(PLAIN + "v = K(0); w = vars(v)", "w['n'] += 1; v.n"),
    "bound method": Idiom(
        _class("n = 0\ndef up(self):\n    self.n += 1") + "v = K(); f = v.up", "f(); v.n"
    ),
    "cached_property": Idiom(
        "import functools\n"
        + _class("@functools.cached_property\ndef n(self):\n    return random.random()")
        + "v = K(); v.n",
        "v.n",
    ),
    "getstate": Idiom(
        _class("n = 0\ndef __getstate__(self):\n    return {}") + "v = K()", "v.n += 1; v.n"
    ),
    "reduce": Idiom(
        _class("n = 0\ndef __reduce__(self):\n    return type(self), ()") + "v = K()",
        "v.n += 1; v.n",
    ),
    "getattr": Idiom(
        _class(
            "def __init__(self):\n    self.d = {'n': 1}\n"
            "def __getattr__(self, k):\n    return self.d[k]"
        )
        + "v = K()",
        "v.d['n'] += 1; v.n",
    ),
    "list subclass": Idiom(
        _class("def append(self, x):\n    self += [x, x]", "class K(list)") + "v = K([1])",
        "v.append(2); list(v)",
    ),
    # numpy, pandas and networkx
    "array": Idiom(NP + "v = np.arange(4.0); w = [v]", "v *= 2; w[0].tolist()"),
    "slice": Idiom(NP + "w = np.zeros(4); v = w[1:3]", "v += 1; w.tolist()"),
    "transpose": Idiom(NP + "w = np.zeros((2, 2)); v = w.T", "w[0] += 1; v.tolist()"),
    "two slices": Idiom(NP + "v = np.zeros(4); v, w = v[:3], v[1:]", "v += 1; w.tolist()"),
    "strided": Idiom(NP + "v = np.zeros((4, 4))[:, :2]", "v.ravel()[0] += 1; v.sum()"),
    "frombuffer": Idiom(NP + "w = bytearray(2); v = np.frombuffer(w, 'u1')", "v += 1; bytes(w)"),
    "array of objects": Idiom(
        NP + "w = []; v = np.empty(1, object); v[0] = w", "w.append(1); v[0]"
    ),
    "frame": Idiom(
        PD + "v = pd.DataFrame({'a': [1, 2], 'b': ['x', 'y']})", "v['a'] += 1; v.to_dict()"
    ),
    "column": Idiom(
        PD + "v = pd.DataFrame({'a': [1, 2]}); w = v['a']", "v.loc[0, 'a'] += 1; list(w)"
    ),
    "values of a frame": Idiom(
        PD + "v = pd.DataFrame({'a': [1, 2]}); w = v.to_numpy()", "v.iloc[0, 0] += 1; w.tolist()"
    ),
    "groupby": Idiom(
        PD + "v = pd.DataFrame({'a': [1, 1], 'b': [1, 2]}); w = v.groupby('a')",
        "v['b'] += 1; w['b'].sum().tolist()",
    ),
    "loc": Idiom(PD + "v = pd.Series([1, 2]); w = v.loc", "w[0] += 1; v.tolist()"),
    "graph": Idiom(
        "import networkx as nx; v = nx.path_graph(3); w = v.edges", "v.add_edge(len(v), 0); list(w)"
    ),
    "subgraph": Idiom(
        "import networkx as nx; w = nx.path_graph(3); v = w.subgraph([0, 1])",
        "w.nodes[0]['n'] = me.coins; v.nodes[0]",
    ),
    # The world, and what was injected
    "a field's list": Idiom("v = me.notes", "len(v)"),
    "a replaced list": Idiom("v = me.hand; me.redeal()", "list(v), list(me.hand)"),
    "a dropped entity": Idiom("v = me.mint(); me.mint()", "v.worth"),
    "an object in a field": Idiom("v = me.purse", "me.save(); v.coins, v is me.purse"),
    "a constant of the module": Idiom("v = me.prices()", "me.inflate(); v"),
    "a closure of the module": Idiom("f = me.teller()", "me.inflate(); f()"),
    "final": Idiom("v = []", "v.append(me.wager()); v"),
    "injected object": Idiom("v = till.log", "till.ring(me.coins); v, till.total"),
    "injected model": Idiom("v = stock.lines", "stock.add(me.name); len(v)"),
    "injected function": Idiom("f = tally", "f()"),
    # What no run can repeat
    "clock": Idiom("import time; v = time.time_ns()", "v", "v"),
    "uuid": Idiom("import uuid; v = [uuid.uuid4()]", "v", "v"),
}

# A world's idiom is set up at the top of its file, and used in an action or a hook.
WORLDS = {
    "from import": Idiom("from random import randint", "randint(0, 999)"),
    "bound draw": Idiom("v = [random.random]", "v[0]()"),
    "draw as a default": Idiom("def f(draw=random.random):\n    return draw()", "f()"),
    "numpy draw": Idiom("from numpy.random import rand", "rand()"),
    "constant": Idiom("v = {'a': [1, 2]}", "v"),
    "global": Idiom("v = 0\ndef f():\n    global v\n    v += 1\n    return v", "f()"),
    "list": Idiom("v = []", "v.append(1); len(v)"),
    "class counter": Idiom(_class("n = 0\ndef __init__(self):\n    K.n += 1"), "K().n"),
    "registry": Idiom(_class("all = {}"), "K.all[len(K.all)] = 1; len(K.all)"),
    "cache": Idiom("@functools.cache\ndef f(n):\n    return random.random()", "f(1)"),
    "cached method": Idiom(
        _class("@staticmethod\n@functools.lru_cache\ndef f():\n    return random.random()"), "K.f()"
    ),
    "default argument": Idiom("def f(seen=[]):\n    seen.append(1)\n    return len(seen)", "f()"),
    "closure": Idiom(
        "def w():\n    n = 0\n    def up():\n        nonlocal n\n        n += 1\n        return n\n"
        "    return up\nf = w()",
        "f()",
    ),
    "count": Idiom("import itertools\nv = itertools.count()", "next(v)"),
    "seeded Random": Idiom("v = random.Random(1)", "v.random()"),
    "array": Idiom(NP + "v = np.zeros(2)", "v[0] += 1; v.sum()"),
    "object": Idiom(PLAIN + "v = K(0)", "v.n += 1; v.n"),
    "clock": Idiom("import time\nv = time.time_ns()", "v", "v"),
}

WORLD = '''\
import functools
import random

import pydantic

from townsim import Character, Entity, World, action, law

PRICES = {{"tea": 1}}
RATE = 1

{top}

class Purse:
    def __init__(self):
        self.coins, self.deck = [], set()


class Card:
    def __init__(self, n):
        self.n = n


class Till:
    def __init__(self):
        self.total, self.log = 0, []

    def ring(self, coins):
        self.total += coins
        self.log.append(random.randrange(99))


class Stock(pydantic.BaseModel):
    lines: list[str] = []

    def add(self, line):
        self.lines.append(line)


def injected():
    calls = []
    return {{"till": Till(), "stock": Stock(), "tally": lambda: calls.append(1) or len(calls)}}


class Coin(Entity):
    worth: int


class Player(Character):
    """You play."""

    coins: int = 20
    notes: list[str] = []
    hand: list[int] = [1, 2]
    bag: dict[str, int] = {{}}
    tags: set[str] = set()
    coin: Coin | None = None
    purse: object = None

    @action
    def note(self, text: str) -> None:
        self.notes.append(text)

    @action
    def bet(self) -> None:
        self.coins += random.choice([-1, 1])

    @action(final=True)
    def wager(self) -> int:
        self.coins += random.randint(-2, 2)
        return self.coins

    @action
    def spend(self, coins: int) -> None:
        self.coins -= coins

    @action
    def take(self) -> None:
        self.bag[str(len(self.bag))] = 1
        self.tags.add(str(random.random()))

    @action
    def redeal(self) -> None:
        self.hand = [random.randrange(9)]

    @action
    def mint(self) -> Coin:
        self.coin = Coin(worth=random.randrange(99))
        return self.coin

    @action
    def save(self) -> None:
        self.purse.coins.append(self.coins)

    @action
    def inflate(self) -> None:
        global RATE
        RATE += 1
        PRICES["tea"] += 1

    @action
    def deal(self) -> None:
        self.purse.deck.update(self.cards())

    def cards(self):
        return [Card(random.randrange(999)) for _ in range(5)]

    def prices(self):
        return PRICES

    def teller(self):
        return lambda: RATE

    @action
    def work(self) -> None:
        self.notes.append(repr([{action}]))

    @law
    def no_debt(self) -> bool:
        return self.coins >= 0

    def observe(self) -> str:
        [{observe}]
        return f"It is tick <{{self.world.tick}}>."


class Game(World):
    simultaneous = {simultaneous}
    players: list[Player] = []
    log: list[str] = []

    def setup(self, agents: int = 2) -> None:
        self.players = [Player(name=name, purse=Purse()) for name in {agents}]

    def step(self) -> None:
        self.log.append(repr([{step}]))

    def metrics(self) -> dict[str, float]:
        [{metrics}]
        return {{"coins": sum(player.coins for player in self.players)}}
'''
HOOKS = ("action", "step", "observe", "metrics")
ENDINGS = ("1 / 0", "me.spend(999)", "me.wager(); 1 / 0", "me.bet(); assert me.coins < 0")


class Program(NamedTuple):
    """A world, its agents' cells, and the points at which its runs are broken."""

    name: str
    idioms: list[str]
    world: str
    cells: dict[str, list[str]]
    """Each agent's cell for each tick."""
    unrepeatable: list[str]
    is_script: bool
    schedule: str
    checkpoints: list[int]
    resume_at: int
    fork_at: int
    kill_at: int
    """The number of the model call during which the kernel is killed, from tick 2 on."""


def _renamed(idiom, number):
    def rename(code):
        return re.sub(r"(?<![\w'])([vwfK])(?![\w'])", rf"\g<1>{number}", code)

    return Idiom(*map(rename, idiom))


def _with_value(use, template):
    *steps, value = use.split("; ")
    return "; ".join([*steps, template.format(value)])


def generate(seed, cells=None, worlds=None, **fixed):
    """The program of a seed. Its idioms, and any field of `Program`, can be chosen instead.

    `worlds` maps an idiom of the world to the hook that uses it besides an action.
    """
    rng = random.Random(seed)
    if cells is None:
        cells = rng.sample(sorted(CELLS), rng.randint(2, 6))
    if worlds is None:
        names = rng.sample(sorted(WORLDS), rng.choice([0, 0, 1, 1, 2]))
        worlds = {name: rng.choice(HOOKS) for name in names}
    lines = {agent: [[] for _ in range(TICKS)] for agent in AGENTS}
    top, calls, unrepeatable = [], {hook: [] for hook in HOOKS}, []
    for number, name in enumerate(cells):
        idiom, agent = _renamed(CELLS[name], number), lines[rng.choice(AGENTS)]
        # What cannot be repeated happens before any break, or a difference would prove nothing.
        first = 0 if idiom.unrepeatable else rng.choice([0, 0, 1, 2])
        agent[first].append(idiom.setup)
        for tick in range(first, TICKS):
            if tick == TICKS - 1 or rng.random() < 0.7:
                agent[tick].append(_with_value(idiom.use, "me.note(repr(({})))"))
        unrepeatable.append(idiom.unrepeatable)
    for number, (name, hook) in enumerate(worlds.items(), 100):
        idiom = _renamed(WORLDS[name], number)
        use = _with_value(idiom.use, "return {}")
        top.append(f"{idiom.setup}\ndef use{number}():\n    {use}\n")
        for each in {hook, "action"}:
            calls[each].append(f"use{number}()")
        unrepeatable.append(idiom.unrepeatable)
    for agent in lines.values():
        for tick, cell in enumerate(agent):
            cell.append("me.work()")
            if tick < TICKS - 1 and rng.random() < 0.2:
                cell.append(rng.choice(ENDINGS))
    world = WORLD.format(
        top="\n".join(top),
        agents=AGENTS,
        # While moves are sealed, a cell may not change what was injected.
        simultaneous=rng.random() < 0.15 and not any("injected" in name for name in cells),
        **{hook: ", ".join(each) for hook, each in calls.items()},
    )
    return Program(
        name=str(seed),
        idioms=[*cells, *(f"{name} in {hook}" for name, hook in worlds.items())],
        world=world,
        cells={agent: ["\n".join(cell) for cell in each] for agent, each in lines.items()},
        unrepeatable=list(filter(None, unrepeatable)),
        is_script=rng.random() < 0.35,
        schedule=rng.choice(["lockstep", "lockstep", "sequential"]),
        checkpoints=sorted(rng.sample(range(1, TICKS), rng.choice([0, 1, 2, 2, 3, 4]))),
        resume_at=rng.randrange(1, TICKS),
        fork_at=rng.randrange(1, TICKS),
        kill_at=rng.randrange(len(AGENTS) * (TICKS - 1)),
    )._replace(**fixed)
