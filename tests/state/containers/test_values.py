"""Any other object in a field rolls back whole, or is refused with a reason."""

import pytest
from state_worlds import Village

NAMES = """
import collections, datetime, threading, networkx, numpy, pandas
from state_worlds import Basket, Offer, Spot
"""
CASES = [
    ("collections.deque([1], 3)", "x.append(2)"),
    ("collections.defaultdict(list)", "x['a'].append(2)"),
    ("collections.Counter('ab')", "x['a'] += 1"),
    ("bytearray(b'a')", "x.append(98)"),
    ("Basket([1])", "x.eggs.append(2)"),
    ("(1, [2])", "x[1].append(3)"),
    ("Spot(1, [2])", "x.y.append(3)"),
    ("Offer([2])", "x.price.append(3)"),
    ("numpy.zeros(3)", "x[1:] += 2"),
    ("pandas.DataFrame({'a': [1, 2], 'b': ['x', 'y']})", "x.loc[0, 'a'] = 5"),
    ("networkx.path_graph(3)", "x.edges[0, 1]['toll'] = 2"),
    ("random.Random(1)", "x.random()"),
]
SHOW = "x.edges.data() if hasattr(x, 'edges') else x.getstate() if hasattr(x, 'gauss') else x"


@pytest.mark.parametrize(("value", "change"), CASES)
@pytest.mark.parametrize(
    ("holder", "path"), [("VALUE", ""), ("[*range(30), {'k': VALUE}]", "[-1]['k']")]
)
def test_a_change_commits_rolls_back_and_is_closed_to_sessions(stage, value, change, holder, path):
    stage.do(f"{NAMES}\nvillage.thing = {holder.replace('VALUE', value)}")
    get = f"x = village.thing{path}; "
    before = stage.do(get + SHOW)
    stage.fail(f"{get}{change}; 1 / 0")
    assert "only your own copy of Village.thing" in stage.do(get + change, stage.ada)
    assert stage.rt.execute(get + SHOW).changes == []
    assert stage.do(get + SHOW, stage.ada) == before
    [recorded] = stage.rt.execute(get + change).changes
    assert str(recorded).startswith("village.thing")
    after = stage.do(get + SHOW)
    assert after != before
    assert after == stage.do(f"x = {value}; {change}; {SHOW}")


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("lambda: 1", "lambda"),
        ("collections.defaultdict(lambda: 0)", "lambda"),
        ("threading.Lock()", "lock cannot be saved"),
        ("(i for i in [1])", "generator cannot be saved"),
        ("Basket([math])", "module cannot be saved"),
        ("type('Mine', (), {})()", "a cell defined it"),
        ("{Offer(()): 1, object(): 2}", "must be immutable"),
        ("{math.nan}", "would not equal itself"),
        ("{(1, math.nan): 1}", "would not equal itself"),
        ("datetime.time(tzinfo=datetime.tzinfo())", "time zone"),
        ("UnicodeDecodeError.__new__(UnicodeDecodeError)", "cannot be restored"),
        ("(loop := [], loop.append(loop))[0]", "contains itself"),
        ("__import__('functools').reduce(lambda b, _: Basket([b]), range(999), 0)", "too deep"),
    ],
)
def test_what_cannot_be_saved_is_refused_where_it_is_put(stage, value, reason):
    stage.do(NAMES)
    for code, field in [
        ("village.thing = {}", "Village.thing"),
        ("ada.hens += [{}]", "Farmer.hens"),
    ]:
        error = stage.fail(code.format(value))
        assert f"{field} cannot hold this value" in error
        assert reason in error


def test_what_cannot_be_saved_is_refused_inside_an_object_too(stage):
    error = stage.fail("ada.coins = 1; village.tally['f'] = lambda: 1")
    assert "Village.tally cannot hold this value" in error
    assert "your own copy" in stage.do("village.tally['f'] = lambda: 1", stage.ada)


def test_nesting_is_limited_even_one_level_at_a_time(stage):
    code = "x = ada.hens\nfor _ in range(5000): x.append([]); x = x[-1]"
    assert "nested more than 50 deep" in stage.fail(code)


def test_one_copy_serves_a_whole_cell_and_its_actions(stage):
    code = """
tally = village.tally
tally["a"] += 1
village.count("a")
village.tally += type(tally)("a")
try: village.count(5)
except TypeError: pass
try: village.fumble("unrelated")
except TypeError: pass
tally["a"] += 1
"""
    stage.do(code)
    assert stage.do("village.tally") == "Counter({'a': 4})"


def test_an_object_can_be_used_again_after_a_failed_action_changed_it(stage):
    stage.do("""
tally = village.tally
tally["kept"] += 1
try: village.count("undone", fail=True)
except ValueError: pass
tally["later"] += 1
""")
    assert stage.do("village.tally") == "Counter({'kept': 1, 'later': 1})"


def test_an_iterator_in_a_field_is_kept_encoded_and_rolls_back_too(stage):
    stage.do("village.thing = iter([1, 2, 3])")
    stage.fail("next(village.thing); 1 / 0")
    assert [stage.do("next(village.thing)") for _ in range(2)] == ["1", "2"]
    assert "your own copy" in stage.do("next(village.thing)", stage.ada)


def test_a_session_sees_what_its_action_did_to_an_object(stage):
    code = "village.tally; village.count('a'); village.tally"
    assert stage.do(code, stage.ada) == "Counter({'a': 1})"


def test_entities_inside_an_object_keep_their_identity(rt):
    rt.inject("village", Village())
    assert rt.execute(f"{NAMES}\nvillage.thing = networkx.Graph([(village, 1)])").ok
    assert rt.execute("next(iter(village.thing[1])) is village").output == "True\n"
