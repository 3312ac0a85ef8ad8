"""Ordinary classes that know nothing of townsim, and random programs that change their objects."""

import contextlib
import heapq
import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pydantic


@dataclass
class Item:
    qty: int = 0
    tags: list = field(default_factory=list)


class Slotted:
    __slots__ = ("left", "right")

    def __init__(self):
        self.left, self.right = 1, {"k": []}


class Order(pydantic.BaseModel):
    status: str = "pending"
    lines: list = []


class Database(pydantic.BaseModel):
    orders: dict[str, Order]


class Shop:
    """A shop."""

    def __init__(self, size=3):
        self.db = Database(orders={f"#W{n}": Order(lines=[n]) for n in range(size)})
        self.till = 10

    def cancel(self, order: str) -> str:
        """Cancel an order."""
        self.db.orders[order].status = "cancelled"
        self.till -= 4
        return self.db.orders[order].status

    def refund(self, coins: int) -> None:
        self.till -= coins
        self.db.orders["#W0"].lines.append(-coins)
        if coins == 7:
            raise ValueError("unlucky")

    def each(self, function):
        for order in self.db.orders.values():
            function(order)

    def _audit(self):
        self.till = 0


def solvent(shop):
    """The till is never negative."""
    return shop.till >= 0


class Yard:
    def __init__(self):
        shared = Item(1, ["shared"])
        self.things = [
            [shared, Item(2), [1, 2], {"a": shared}, 3, 4, 5, 6],
            {key: [key] for key in range(8)},
            set(range(8)),
            deque([Item(3), 1, 2, 3, 4, 5, 6, 7], maxlen=9),
            OrderedDict.fromkeys("abcdefgh", 1),
            defaultdict(list, {key: [] for key in "abcdefgh"}),
            Counter("abcdefghh"),
            Slotted(),
            Order(lines=[shared]),
            SimpleNamespace(left=(1, [2])),
            np.arange(8),
            nx.path_graph(8),
        ]

    def act(self, seeds):
        perform(self, seeds, self.held)


def parts(value):
    if isinstance(value, nx.Graph):
        return [data for *_, data in value.edges(data=True)]
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, Slotted):
        return [getattr(value, name) for name in Slotted.__slots__ if hasattr(value, name)]
    return list(getattr(value, "__dict__", {}).values())


def is_mutable(value):
    return not isinstance(value, int | str | type(None))


def pick(yard, rng):
    """By index and key where it can, which is all that a large container sees."""
    value = yard.things[rng.randrange(len(yard.things))]
    while rng.random() < 0.4:
        if isinstance(value, list | deque) and value:
            inner = value[rng.randrange(len(value))]
        elif isinstance(value, dict) and value:
            inner = value[rng.choice(list(value))]
        else:
            inner = rng.choice(parts(value) or [0])
        value = inner if is_mutable(inner) else value
    return value


def made(yard, rng):
    makers = [Item, Slotted, Order, list, dict, lambda: [[1], {2}], lambda: (Item(),)]
    kind = rng.random()
    return (
        rng.randrange(9) if kind < 0.4 else rng.choice(makers)() if kind < 0.7 else pick(yard, rng)
    )


def change(x, new, rng):
    """One ordinary operation, of those that the object's type has."""
    n, key = rng.randrange(8), rng.choice([*"abcz", *range(10)])

    def swap():
        x[0], x[n] = x[n], x[0]

    def heap():
        if all(type(item) is int for item in x):
            heapq.heapify(x)
            heapq.heappush(x, n)

    if isinstance(x, list | deque):
        ways = [lambda: x.append(new), x.pop, swap, x.reverse, lambda: x.extend([new, n])]
        ways += [lambda: x.insert(n, new), lambda: x.__setitem__(-1, new), lambda: x.__delitem__(n)]
        ways += [lambda: rng.shuffle(x), heap] if isinstance(x, list) else [x.popleft, x.rotate]
    elif isinstance(x, Counter):
        ways = [lambda: x.update("abz"), lambda: x.__setitem__(key, x[key] + 1), x.popitem]
    elif isinstance(x, dict):
        ways = [lambda: x.__setitem__(key, new), lambda: x.pop(key), x.popitem, lambda: x[key]]
        ways += [lambda: x.setdefault(key, new), lambda: x.update({key: new, n: n})]
        ways += [lambda: x.__setitem__(key, x.pop(key))]
    elif isinstance(x, set):
        ways = [lambda: x.add(n + 4), lambda: x.discard(n), lambda: x.__ixor__({n, 20})]
    elif isinstance(x, np.ndarray):
        ways = [lambda: x.__setitem__(n, n * 3), lambda: x.__iadd__(1), x.sort]
    elif isinstance(x, nx.Graph):
        ways = [lambda: x.add_edge(n, rng.randrange(11), toll=n), lambda: x.remove_node(n)]
        ways += [lambda: x.edges[n, n + 1].update(toll=0), lambda: x.nodes[n].update(seen=n)]
    elif isinstance(x, tuple):
        ways = [list]
    else:
        name = rng.choice(
            {Item: ["qty", "tags"], Order: ["status", "lines"]}.get(type(x), ["left", "right"])
        )
        ways = [lambda: setattr(x, name, new)] * 3
        ways += [lambda: delattr(x, name)] if isinstance(x, Slotted | SimpleNamespace) else []
    with contextlib.suppress(LookupError, AttributeError, nx.NetworkXError):
        rng.choice(ways)()


def perform(yard, seeds, held):
    """Each seed is one step, and None is a failure."""
    for seed in seeds:
        if seed is None:
            raise ZeroDivisionError
        rng = random.Random(seed)
        target = held[seed % len(held)] if held and rng.random() < 0.3 else pick(yard, rng)
        change(target, made(yard, rng), rng)


def picture(value):
    """All that can be seen of an object, with the order of its parts and which are the same."""
    seen, lines, pending = {}, [], [value]

    def name(part):
        if not is_mutable(part):
            return repr(part)
        if id(part) not in seen:
            seen[id(part)] = (len(seen), part)
            pending.append(part)
        return f"@{seen[id(part)][0]}"

    for each in pending:
        if isinstance(each, nx.Graph):
            keys = [list(each.nodes(data=True)), list(each.edges)]
        elif isinstance(each, set | np.ndarray):
            keys = sorted(each) if isinstance(each, set) else each.tolist()
        elif isinstance(each, Slotted):
            keys = [hasattr(each, slot) for slot in each.__slots__]
        else:
            keys = list(each) if isinstance(each, dict) else list(getattr(each, "__dict__", ()))
        keys = [[node for node, _ in keys[0]], keys[1]] if isinstance(each, nx.Graph) else keys
        lines.append(f"{each.__class__.__name__} {keys} {list(map(name, parts(each)))}")
    return lines
