"""An action gives the same result as outside a runtime, or its author is told why not."""

import copy
import heapq
import random
from dataclasses import dataclass, field

import pytest

from townsim import Runtime, World, action


@dataclass(order=True)
class Lot:
    qty: int
    notes: list = field(default_factory=list, compare=False)


class Depot(World):
    a: list = []
    b: list = []
    index: dict = {}
    best: object = None

    @action
    def run(self, code: str) -> None:
        exec(code, {"self": self, "Lot": Lot, "heapq": heapq, "rng": random.Random(1), **HELPERS})


def bump(item):
    if isinstance(item, Lot):
        item.qty += 10
    else:
        item["qty"] += 10


HELPERS = {"bump": bump, "qty": lambda item: item.qty if isinstance(item, Lot) else item["qty"]}
KINDS = {"objects": Lot, "dicts": lambda qty: {"qty": qty, "notes": [Lot(qty)]}}

MOVES = [
    "rng.shuffle(self.a)",
    "self.a[0], self.a[-1] = self.a[-1], self.a[0]",
    "self.a[0], self.b[0] = self.b[0], self.a[0]",
    "self.a, self.b = self.b, self.a",
    "self.a.sort(key=qty, reverse=True)",
    "self.a = sorted(self.a, key=qty)",
    "self.a[:] = self.a[::-1]",
    "self.b = [x for x in self.b if qty(x) != 4] + [self.a.pop()]",
    "self.a.insert(0, self.b.pop())",
    "self.b.append(self.a[0]); del self.a[0]",
    "self.index[len(self.index)] = self.a.pop(0)",
    "self.index = {k + 1: v for k, v in self.index.items()}",
    "self.best, self.a[0] = self.a[0], self.b.pop()",
]
WRITES = ["for x in held: bump(x)", "bump(held[1])", "bump(self.a[0])", "bump(self.b[-1])"]
COPIES = [
    "self.best = self.a[0]",
    "self.b.append(self.a[1])",
    "self.b = self.a",
    "self.b = list(self.a)",
    "new = Lot(7); self.b.append(new); held.append(new)",
    "new = {'qty': 7}; self.a.append(new); self.b.append(new)",
    "new = [Lot(7)]; self.best = new; new.append(Lot(8))",
    "new = [Lot(7)]; self.best = new; self.best.append(Lot(8)); self.index[-1] = len(new)",
    "self.index[-2] = [[]] * 2; self.index[-2][0].append(1)",
]


def state(depot):
    return repr([depot.a, depot.b, depot.index, depot.best])


def both_ways(kind, cells, caplog):
    """Whether the states agree after each cell, and whether a warning has been given."""
    make = KINDS[kind]
    plain = Depot(a=list(map(make, [0, 3, 2, 5, 8, 9])), b=list(map(make, [1, 4, 6, 7, 11, 12])))
    caplog.clear()
    with Runtime("inline") as rt:
        rt.inject("depot", Depot(a=copy.deepcopy(plain.a), b=copy.deepcopy(plain.b)))
        ada = rt.session("ada")
        for lines, fails in cells:
            code = "\n".join(["held = [*self.a, *self.b]", *lines, "1 / 0" * fails])
            result = ada.execute(f"depot.run({code!r})")
            assert result.ok != fails, result.error
            if not fails:
                plain.run(code)
            yield state(rt.retrieve("depot")) == state(plain), bool(caplog.records), code


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("move", MOVES)
def test_a_value_that_is_moved_keeps_its_identity(kind, move, caplog):
    cells = [([move, WRITES[0]], fails) for fails in (True, False, False)]
    assert [x[:2] for x in both_ways(kind, cells, caplog)] == [(True, False)] * 3


def test_a_heap_of_objects_keeps_their_identity(caplog):
    push = "heapq.heapify(self.a); heapq.heappush(self.a, Lot(1))"
    push += "; self.b.append(heapq.heappop(self.a))"
    assert next(both_ways("objects", [([push, WRITES[0]], False)], caplog))[:2] == (True, False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("line", COPIES[:4])
def test_a_write_that_a_copy_misses_is_named(kind, later, line, caplog):
    cells = [([line], False), (["bump(self.a[0]); bump(self.a[1])"], False)]
    results = list(
        both_ways(kind, cells if later else [(cells[0][0] + cells[1][0], False)], caplog)
    )
    assert [x[:2] for x in results] == [(True, False)] * later + [(False, True)]
    assert "Depot.a" in caplog.text and "Assignment to a field copies" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(25))
def test_no_program_differs_from_plain_python_in_silence(kind, seed, caplog):
    rng = random.Random(seed)
    stock = MOVES + WRITES * 3 + COPIES * (seed % 2)
    cells = [(rng.choices(stock, k=2), rng.random() < 0.3) for _ in range(3)]
    for agree, warned, code in both_ways(kind, cells, caplog):
        assert (agree or warned) if seed % 2 else (agree and not warned), code
