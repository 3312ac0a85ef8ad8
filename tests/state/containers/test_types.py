"""A field's lists, dicts and sets behave in a cell as ordinary ones do."""

import pytest
from state_worlds import Village

from townsim import Guard, Runtime

DATA = {
    "xs": [3, 1, 2],
    "d": {"b": 2, "a": 1},
    "s": {1, 2, 3},
    "rows": [{"n": 1, "t": "x"}, {"n": 2, "t": "y"}],
    "grid": [[1, 2], [3, 4]],
    "cols": {"p": [1, 2], "q": [3, 4]},
    "wide": {key: [key * 30] * 3 for key in "zy"},
}
NAMES = """
import bisect, collections, copy, dataclasses, functools, heapq, itertools, json, math, operator
import pickle, pprint, random, statistics
import networkx as nx, numpy as np, pandas as pd, pydantic
from collections import abc
def shape(x):
    match x:
        case [first, *rest]: return first, rest
        case {"a": a, **rest}: return a, rest
        case set(): return "set"
"""
EXPRESSIONS = """
str(xs), repr(d), str(s), str(rows), f"{xs} {d!r} {s} {xs!s:>12}", "%s %s" % (xs, d), "%(a)s" % d
str(d.keys()), str(d.values()), str(cols.items()), "{a}".format(**d), "{a}".format_map(d)
xs[1:], xs[::-1], xs[-1], grid[0][1], list(reversed(xs)), list(reversed(d.items())), len(s)
xs == [3, 1, 2], [3, 1, 2] == xs, xs != (3, 1, 2), xs < [4], grid == [[1, 2], [3, 4]], xs == xs
d == {"a": 1, "b": 2}, {1, 2, 3} == s, s <= {1, 2, 3, 4}, s > {1}, s == frozenset(s), d != cols
[isinstance(x, k) for x in (xs, d, s) for k in (list, dict, set, abc.Sequence, abc.Mapping)]
[isinstance(x, k) for x in (xs, d, s) for k in (abc.MutableSet, abc.Hashable, abc.Sized)]
shape(xs), shape(d), shape(s)
xs + [4], [0] + xs, xs + xs, xs * 2, 2 * xs, sum(grid, []), [*xs, *s], {**d, "c": 3}, dict(**d)
d | {"c": 3}, {"c": 3} | d, d | cols, dict(d), d.copy(), xs.copy(), s.copy(), type(xs)([1])
2 in xs, [1, 2] in grid, "a" in d, 1 in d.values(), ("a", 1) in d.items(), {1} in s, bool(xs)
1 in d.items(), xs.index(1), xs.count(3)
d.get("z", 0), d.keys() == {"a", "b"}, sorted(d.keys() - ["a"])
s | {9}, {1} | s, s & {2}, s - {2}, {1, 9} - s, s ^ {1, 9}, s.union([7], [8]), s.isdisjoint([9])
s.intersection(xs), s.issubset(range(9)), {1}.issubset(s), sorted(d.keys() & {"a"}), set() | s
json.dumps(rows), json.dumps({"k": [cols]}), json.dumps(d, sort_keys=True), json.dumps(xs)
json.dumps(rows, indent=2), json.dumps(cols, default=str, separators=(",", ":"))
json.dumps([s, xs], default=sorted, indent=1), json.dumps(grid, cls=json.JSONEncoder)
sorted(xs), sorted(grid, reverse=True), max(d, key=d.get), sorted(d.items()), sum(d.values())
random.choice(xs), random.sample(xs, 2), random.choices(rows, weights=xs[:2]), random.choice(grid)
collections.Counter(d), collections.Counter(xs), collections.OrderedDict(d), collections.deque(xs)
collections.defaultdict(int, d), collections.ChainMap(d)["a"], collections.Counter(d).most_common()
heapq.nsmallest(2, xs), bisect.bisect(xs, 2), statistics.mean(xs), math.dist(*grid), ",".join(d)
[(type(c), c) for c in (copy.copy(xs), copy.deepcopy(cols), pickle.loads(pickle.dumps(rows)))]
pprint.pformat(d), pprint.pformat(wide), pprint.pformat([rows], width=20), pprint.pformat(s)
np.array(xs), np.array(grid), np.mean(xs), np.arange(5)[xs], np.ones(3) * xs, xs * np.ones(3)
np.concatenate(grid), np.stack(grid), np.zeros(grid[0]), np.random.default_rng(1).choice(xs)
pd.DataFrame(rows)
pd.DataFrame(cols)
pd.DataFrame(grid)
pd.DataFrame(grid, columns=xs[:2], index=grid[0])
pd.Series(xs), pd.Series(d), pd.Index(xs), pd.Series(xs).isin(s), pd.Series(["a"]).map(d)
pd.DataFrame.from_dict(cols, orient="index"), pd.DataFrame.from_records(rows)
pd.DataFrame([d, d]), pd.json_normalize(rows)
list(nx.Graph(grid).edges), list(nx.Graph(cols).edges)
pydantic.TypeAdapter(dict[str, list[int]]).validate_python(cols)
""".strip().splitlines()


@pytest.fixture(scope="module")
def sessions():
    with Runtime("inline", guard=Guard(rules=())) as rt:
        rt.inject("village", Village(thing=DATA))
        tracked, ordinary = rt.session("tracked"), rt.session("ordinary")
        for session, source in [(tracked, "village.thing"), (ordinary, repr(DATA))]:
            assert session.execute(f"{NAMES}\n{', '.join(DATA)} = {source}.values()").ok
        yield tracked, ordinary


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_gives_what_it_gives_for_ordinary_containers(sessions, expression):
    tracked, ordinary = (session.execute(f"random.seed(1); {expression}") for session in sessions)
    assert ordinary.ok, ordinary.error
    assert (tracked.error, tracked.output) == (None, ordinary.output)


@pytest.mark.parametrize(
    "code", ["xs[9]", "xs['a']", "d['z']", "xs.index(9)", "xs + (1,)", "s | [1]", "{xs}", "d < d"]
)
def test_a_mistake_raises_what_it_does_for_ordinary_containers(sessions, code):
    tracked, ordinary = (session.execute(code) for session in sessions)
    assert tracked.error.kind == ordinary.error.kind


def test_shuffle_and_heaps_work_on_nested_items(stage):
    code = """
import heapq
random.seed(1); random.shuffle(x); heapq.heapify(x)
heapq.heappush(x, [0, "z"]); heapq.heapreplace(x, [4, "y"]); heapq.heappushpop(x, [3, "w"])
heapq.heappop(x), x
"""
    rows = "[[n, 'a'] for n in range(20)]"
    ordinary = stage.do(f"x = {rows}{code}")
    assert stage.do(f"village.thing = {rows}; x = village.thing{code}") == ordinary


def test_a_container_is_copied_on_assignment_and_has_one_owner(stage):
    stage.do("mine = [[1]]; ada.hens = mine; bob.hens = ada.hens; mine[0].append(2)")
    stage.do("ada.hens[0].append(3)")
    assert stage.do("mine, ada.hens, bob.hens") == "([[1, 2]], [[1, 3]], [[1]])"


@pytest.mark.parametrize(
    ("expression", "order"),
    [
        ("s", "pear fig apple kiwi"),
        ("s.copy()", "pear fig apple kiwi"),
        ("s | {'z', 'b', 'm'}", "pear fig apple kiwi b m z"),
        ("s - {'fig'}", "pear apple kiwi"),
        ("{'kiwi', 'apple', 'pear'} & s", "pear apple kiwi"),
        ("(s ^ {'fig', 'z', 'b'}) - {'pear'}", "apple kiwi b z"),
        ("s.union(['z', 'b'])", "pear fig apple kiwi z b"),
        ("d.keys() & {'kiwi', 'apple', 'pear'}", "pear apple kiwi"),
        ("d.keys() - {'fig'}", "pear apple kiwi"),
        ("{'z', 'b', 'm', 'fig'} - d.keys()", "b m z"),
    ],
)
def test_sets_and_what_is_made_from_them_have_a_repeatable_order(stage, expression, order):
    stage.do("s = ada.friends; s.clear(); s.update(['pear', 'fig', 'apple', 'kiwi'])")
    stage.do("ada.tools = dict.fromkeys(s); d = ada.tools")
    assert stage.do(f"print(*({expression}))") == order
    assert stage.do(f"bob.friends = {expression}; print(*bob.friends)") == order
