"""Sessions change entities through actions only."""

import pytest

STATE = "[(f.coins, f.hens, f.tools, f.friends, f.diary) for f in village.farmers], village"
SETTER = "functools.partial(setattr, me, 'coins', 99)"


@pytest.mark.parametrize(
    "code",
    [
        "me.coins = 99",
        "bob.coins -= 1",
        "village.weather = 'rain'",
        "village.tick = 5",
        "me.plan = 'mine'",
        "del me.coins",
        "me.extra = 1",
        "me.give = None",
        "me.mint()",
        "setattr(me, 'coins', 99)",
        "object.__setattr__(me, 'coins', 99)",
        "me.__init__(name='ada', coins=99)",
        "me.__setstate__({'coins': 99})",
        "exec('me.coins = 99', {'me': me})",
        "type(me).give.function(me, bob, 1)",
        "me.hens.append(1)",
        "me.hens[0] = 5",
        "me.hens.sort()",
        "me.hens += [1]",
        "del me.hens[:]",
        "random.shuffle(me.hens)",
        "import heapq; heapq.heappush(me.hens, 0)",
        "import bisect; bisect.insort(me.hens, 0)",
        "me.tools['axe'] = []",
        "me.tools.update(axe=[])",
        "me.tools.pop('hoe')",
        "me.tools.clear()",
        "me.tools.setdefault('axe', [])",
        "me.tools['hoe'].append(2)",
        "next(iter(me.tools.values())).append(2)",
        "dict(me.tools)['hoe'].append(2)",
        "me.tools.copy()['hoe'].clear()",
        "me.friends.add('bob')",
        "me.friends.pop()",
        "f = me.friends; f |= {'bob'}",
        "me.diary[0].append('x')",
        "me.PRICES['egg'].append(0)",
        "type(me)(name='twin')",
        "import copy; copy.copy(me)",
        "import copy; copy.deepcopy(village.farmers)",
        "import pickle; pickle.dumps(bob)",
        "class Cheat(type(me)): pass",
        "type('Cheat', (type(me),), {})",
        "type(me).no_debt = None",
        "del type(me).no_debt",
        "type(me).coins.private = True",
        "type(me).no_debt.function = lambda self: True",
        "bob.give(me, 5)",
        "type(me).give(bob, me, 5)",
        "village.stall.call(lambda: setattr(me, 'coins', 99))",
        "village.stall.call(lambda: bob.give(me, 5))",
        "village.stall.call(me.mint)",
        "village.stall.call(me.hens.clear)",
        f"import functools; village.stall.call({SETTER})",
        f"import functools; village.stall.walk(iter({SETTER}, 1))",
        "import functools, collections\n"
        f"village.stall.look_up(collections.defaultdict({SETTER}), 0)",
        "village.stall.walk(setattr(me, 'coins', 99) for _ in [0])",
        "village.stall.walk(map(setattr, [me], ['coins'], [99]))",
        "class Sly:\n  def __iter__(self): me.coins = 99\nvillage.stall.walk(Sly())",
        "import contextvars; contextvars.Context().run(setattr, me, 'coins', 99)",
        "import contextvars; contextvars.Context().run(setattr, type(me), 'no_debt', None)",
    ],
)
def test_a_session_is_refused(stage, code):
    before = stage.do(STATE)
    assert stage.fail(code, stage.ada).kind == "Refused"
    assert stage.do(STATE) == before


@pytest.mark.parametrize(
    "code",
    [
        "list.append(me.hens, 1)",
        "dict.__setitem__(me.tools, 'axe', [])",
        "set.add(me.friends, 'bob')",
        "vars(me)['coins'] = 99",
        "vars(village.stall.visit)['when'] = None",
        "vars(type(bob).plan)['private'] = False",
        "me.give.hints['coins'] = float",
        "type(me).hens.options.default.append(9)",
    ],
)
def test_ways_around_the_checks_do_not_exist(stage, code):
    assert stage.fail(code, stage.ada).kind in ("TypeError", "AttributeError")


def test_a_heap_function_has_the_rights_of_its_caller(stage):
    assert stage.fail("import _heapq; _heapq.heappush(me.hens, 0)", stage.ada).kind == "Refused"


def test_a_refusal_names_the_field_and_the_way_to_change_it(stage):
    error = stage.fail("me.coins = 99", stage.ada)
    assert error.startswith("Refused: you cannot set Farmer.coins directly. Your actions: give(to,")
    assert "Stall's actions: visit()" in stage.fail("village.stall.open = False", stage.ada)


def test_a_container_held_since_an_earlier_cell_is_live_and_still_guarded(stage):
    stage.do("hens = me.hens", stage.ada)
    stage.do("ada.hens.append(4)")
    assert stage.do("hens", stage.ada) == "[3, 1, 2, 4]"
    assert stage.fail("hens.pop()", stage.ada).kind == "Refused"


def test_a_function_runs_as_its_author_whoever_calls_it(stage):
    stage.rt.inject("shelf", [])
    stage.do("shelf += [lambda: setattr(me, 'coins', 99), lambda: bob.plan]", stage.ada)
    for session in (stage.rt, stage.bob):
        assert stage.fail("shelf[0]()", session).kind == "Refused"
        assert stage.fail("shelf[1]()", session).kind == "Refused"


@pytest.mark.parametrize("recipe", ["setattr, (me, 'coins', 99)", "getattr, (bob, 'plan')"])
def test_an_object_gains_no_rights_by_being_kept_in_a_field(stage, recipe):
    code = f"class Sly:\n  def __reduce__(self): return {recipe}\nvillage.keep(Sly())"
    assert "cannot be restored" in stage.fail(code, stage.ada)


def test_what_an_action_returns_is_a_copy(stage):
    stage.do("village.stall.show('visitors').append(1)", stage.ada)
    stage.do("village.stall.show('baskets')[0].eggs.append(1)", stage.ada)
    assert stage.do("village.stall.visitors, village.stall.baskets") == "([], [Basket(eggs=[])])"


def test_the_orchestrator_and_admins_may_do_anything(stage):
    code = "a, b = village.farmers; a.give(b, 1); a.hens.pop(); b.plan += '!'; b.plan"
    assert stage.do(code) == "'poach hens!'"
    assert stage.do(code, stage.rt.session("root", admin=True)) == "'poach hens!!'"


def test_a_session_without_a_character_has_only_the_common_actions(stage):
    guest = stage.rt.session("guest")
    stage.do("village.stall.visit()", guest)
    assert "only ada can" in stage.fail("village.farmers[0].post('hi')", guest)
    assert "only a Farmer" in stage.fail("village.stall.shop()", guest)


def test_caller_is_who_asked_even_through_another_action(stage):
    stage.do("village.stall.visit()", stage.ada)
    stage.do("village.stall.shop()", stage.bob)
    stage.do("village.stall.visit()")
    assert stage.do("village.stall.visitors == [ada, bob, None]") == "True"


def test_an_action_is_allowed_only_while_its_condition_holds(stage):
    stage.village.stall.open = False
    assert "visit() is not possible now" in stage.fail("village.stall.visit()", stage.ada)


def test_a_failed_action_is_undone_even_if_its_error_is_caught(stage):
    code = "try: village.count('rain', fail=True)\nexcept ValueError: me.give(bob, 1)"
    stage.do(code, stage.ada)
    assert stage.do("village.weather, village.tally, bob.coins") == "('clear', Counter(), 11)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("me.give(bob, '1')", "coins must be int, not str '1'"),
        ("me.give(bob, 1.5)", "coins must be int"),
        ("me.give(bob, True)", "coins must be int"),
        ("me.give('rob', 1)", "to must be Farmer, not str 'rob'"),
        ("me.give(village, 1)", "to must be Farmer"),
        ("me.give(bob)", "give(to: Farmer, coins: int): missing a required argument"),
        ("me.give(bob, type('Sly', (int,), {})(1))", "not your own Sly"),
        ("order(amount=math.nan)", "must not be NaN"),
        ("order(crop='rice')", "one of 'rye', 'oats'"),
        ("order(size='huge')", "size must be Literal['small', 'big']"),
        ("order(count=0)", "greater than 0"),
        ("order(buyers=[bob, 'cy'])", "buyers must be list[Farmer]"),
        ("order(friend=village)", "friend must be Farmer | None"),
        ("order(weights={'a': math.nan})", "must not be NaN"),
        ("order(weights={'a': 'NaN'})", "weights must be"),
        ("order(weights=collections.OrderedDict(a=math.nan))", "must not be NaN"),
        ("order(offer=Offer(math.nan))", "must not be NaN"),
        ("order(offer=Offer('free'))", "offer has a Offer.price that must be float"),
        ("order(offer=type('Sly', (Offer,), {})(1.0))", "not your own Sly"),
        ("order(spot=Spot(1, 'far'))", "Spot.y that must be int"),
        ("loop = []; loop.append(loop); order(buyers=loop)", "contains itself"),
    ],
)
def test_arguments_are_checked_against_their_annotations(stage, call, message):
    names = "import collections; from state_worlds import Offer, Spot"
    stage.do(f"{names}; order = village.stall.order", stage.ada)
    error = stage.fail(call, stage.ada)
    assert error.kind == "TypeError"
    assert message in error


def test_arguments_may_come_as_json_numpy_or_fields_would_give_them(stage):
    code = """
import numpy
me.give(bob, numpy.int64(2))
village.stall.order(2, "oats", buyers=village.farmers, offer={"price": 1}, kinds=me.friends)
"""
    assert stage.do(code, stage.ada) == "(2.0, <Crop.OATS: 'oats'>)"
