import array
import random
import re
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field

import networkx as nx
import numpy as np
import pandas as pd
import pydantic
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.neighbors import KNeighborsClassifier

from townsim import CellFailed, Limits, Runtime, UsageError


@dataclass
class Person:
    name: str
    coins: int = 10
    goods: list = field(default_factory=list)


@dataclass
class PlainTown:
    people: dict

    def trade(self, buyer, seller, price):
        self.people[seller].coins += price
        self.people[buyer].goods.append(self.people[seller].goods.pop())
        if self.people[buyer].coins < price:
            raise ValueError("not enough coins")
        self.people[buyer].coins -= price


@dataclass(slots=True)
class Slotted:
    x: int


class Order(pydantic.BaseModel):
    items: list[str]
    note: str = ""


def town():
    return PlainTown({"ada": Person("ada"), "bo": Person("bo", goods=["hen"])})


@pytest.fixture
def cy(shared):
    session = shared.session("cy")
    yield session
    session.close()


def test_a_town_of_plain_dataclasses_keeps_its_money_through_a_failed_trade(shared, cy):
    shared.inject("town", town())
    cy.execute("bo = town.people['bo']; goods = bo.goods")
    result = cy.execute("town.trade('ada', 'bo', 99)")
    assert "not enough coins. The world is unchanged." in result.error
    assert shared.retrieve("town") == town()
    assert cy.execute("bo is town.people['bo'] and goods is bo.goods").output == "True\n"
    assert cy.execute("town.trade('ada', 'bo', 4)").ok
    assert [person.coins for person in shared.retrieve("town").people.values()] == [6, 14]


def frame():
    return pd.DataFrame({"a": [1, 2], "b": ["x", "y"], "c": [[1], [2]]})


CHANGES = [
    (lambda: [1, [2]], "x[1].append(3); x.reverse()"),
    (lambda: {"a": 1, "b": 2}, "del x['a']; x['a'] = 1"),
    (lambda: {1, 2}, "x.clear()"),
    (lambda: OrderedDict(a=1, b=2), "x.move_to_end('a')"),
    (lambda: defaultdict(list, a=[1]), "x['b'].append(1); x['a'].clear()"),
    (lambda: Counter("aab"), "x.update('zz')"),
    (lambda: deque([1, 2], maxlen=2), "x.append(3)"),
    (lambda: (bytearray(b"ab"), array.array("i", [1])), "x[0].append(1); x[1][0] = 5"),
    (lambda: Slotted(1), "del x.x; x.x = 2"),
    (lambda: Person("a"), "x.extra = 1; x.coins = 0"),
    (lambda: Order(items=["a"]), "x.items.append('b'); x.note = 'n'"),
    (lambda: np.arange(6.0).reshape(2, 3), "x[0] *= 0; x.shape = (3, 2)"),
    (lambda: np.array([[1], None], dtype=object), "x[0].append(2); x[1] = 3"),
    (frame, "x.loc[0, 'a'] = 9"),
    (frame, "x['d'] = 1; del x['a']"),
    (frame, "x.columns = list('pqr'); x.index.name = 'i'"),
    (frame, "x.c[0].append(5)"),
    (lambda: pd.Series([1.0, 2.0], name="s"), "x[0] = 7; x.name = 't'"),
    (lambda: nx.path_graph(3), "x.add_edge(0, 9); x.remove_node(1)"),
]


@pytest.mark.parametrize(("make", "change"), CHANGES)
def test_a_failed_cell_puts_an_object_back_in_place(shared, cy, make, change):
    shared.inject("x", make())
    show = "print(repr(x), getattr(x, 'edges', ''), getattr(x, 'extra', ''))"
    before = cy.execute(f"held = x; {show}").output
    result = cy.execute(f"{change}; 1 / 0")
    assert (result.error.kind, result.unprotected) == ("ZeroDivisionError", [])
    assert cy.execute(f"assert held is x; {show}").output == before
    assert cy.execute(f"{change}; {show}").output not in ("", before)


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_generator_goes_back_to_where_it_was(shared, cy, make):
    shared.inject("x", make(1))
    cy.execute("x.random(); 1 / 0")
    assert float(cy.execute("float(x.random())").output) == make(1).random()


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("bo = town.people['bo']", "bo.coins = 0"),
        ("def spend(): town.people['bo'].coins = 0", "spend()"),
        ("class Thief:\n def rob(self): town.people.clear()\nthief = Thief()", "thief.rob()"),
        ("add = town.people['bo'].goods.append", "add(1)"),
        ("people = (p for p in town.people.values())", "next(people).coins = 0"),
        ("mine = {'of': [town.people['ada']]}", "mine['of'][0].goods.append(1)"),
    ],
)
def test_an_object_is_put_back_however_the_cell_reached_it(shared, cy, setup, change):
    shared.inject("town", town())
    assert cy.execute(setup).ok
    assert cy.execute(f"{change}; 1 / 0").error.kind == "ZeroDivisionError"
    assert shared.retrieve("town") == town()


def test_the_agent_s_own_objects_stay_but_those_it_was_given_go_back(shared, cy):
    shared.inject("town", town())
    cy.inject("cart", [])
    cy.execute("notes = [town.people['bo']]")
    cy.execute("notes[0].coins = 0; notes.append('tried'); cart.append(1); 1 / 0")
    assert cy.execute("notes[0].coins, notes[1:], cart").output == "(10, ['tried'], [])\n"


def test_a_call_through_a_ref_is_atomic_too(shared):
    ref = shared.inject("town", town())
    with pytest.raises(CellFailed, match="not enough"):
        ref.trade("ada", "bo", 99)
    assert shared.retrieve("town") == town()


def test_a_cell_that_runs_out_of_time_leaves_nothing(backend):
    with Runtime(backend, limits=Limits(time=0.2)) as rt:
        rt.inject("grid", np.zeros(3))
        rt.execute("mine = []")
        assert rt.execute("grid[0] = 1; mine.append(1)\nwhile True: pass").error.kind == "Timeout"
        assert rt.execute("grid.sum().item(), mine").output == "(0.0, [])\n"


def test_what_is_too_large_is_named_but_only_by_a_cell_that_reaches_it(backend):
    with Runtime(backend, limits=Limits(snapshot=10_000)) as rt:
        rt.inject("big", np.zeros(10_000))
        rt.inject("small", [1])
        assert rt.execute("small[0]").unprotected == []
        result = rt.execute("big[0] = small[0] = 5; 1 / 0")
        assert result.unprotected == ["big"]
        assert "except perhaps big (it is larger than Limits.snapshot)" in result.error
        assert rt.retrieve("small") == [1]
        with pytest.raises(UsageError, match="cannot be kept read-only"):
            rt.inject("fixed", np.zeros(10_000), read_only=True)


def test_what_cannot_be_saved_is_named_and_the_rest_goes_back():
    with Runtime("inline") as rt:
        parts = {"ticket": iter([1, 2]), "log": [], "lock": threading.Lock()}
        rt.inject("parts", parts)
        result = rt.execute("parts['log'].append(next(parts['ticket'])); 1 / 0")
    assert "except perhaps parts (the state of a list_iterator cannot be saved)" in result.error
    assert parts["log"] == []


@pytest.mark.parametrize(("make", "change"), CHANGES)
def test_a_read_only_object_refuses_every_change(shared, cy, make, change):
    shared.inject("x", make(), read_only=True)
    before = cy.execute("alias = x; print(x)").output
    assert "x is read-only" in cy.execute(re.sub(r"\bx(?=[.[])", "alias", change)).error
    assert cy.execute("print(x)").output == before
    assert shared.execute(change).ok


def test_a_read_only_object_can_be_read_and_copied(shared, cy):
    shared.inject("sales", frame(), read_only=True)
    shared.inject("roads", nx.path_graph(3), read_only=True)
    work = "mine = sales.copy(); mine.loc[0, 'a'] = 5; sales.groupby('b').a.sum(); sales.describe()"
    assert cy.execute(f"{work}; list(roads.edges); roads.degree[0]").error is None
    assert cy.execute("mine['a'] += 1; sales.a.sum().item()").output == "3\n"


def test_read_only_entities_refuse_their_actions(shared, village, ada):
    shared.inject("village", village, read_only=True)
    assert "village is read-only" in ada.execute("me.give(village.farmers[1], 1)").error
    shared.inject("village", village)
    assert ada.execute("me.give(village.farmers[1], 1)").ok


def test_a_write_through_a_view_of_an_injected_array_is_rolled_back(shared, cy):
    shared.inject("grid", np.zeros((2, 2)))
    assert cy.execute("row = grid[0]; mine = grid.copy()[0]").ok
    assert not cy.execute("row[:] = 9; mine[:] = 9; 1 / 0").ok
    assert not cy.execute("grid[:] = 9; row.sum() / None").ok
    assert shared.retrieve("grid").sum() == 0
    assert cy.retrieve("mine").tolist() == [9, 9]


def test_a_view_of_a_read_only_array_is_read_only_too(shared, cy):
    shared.inject("grid", np.zeros((2, 2)), read_only=True)
    assert cy.execute("row = grid[0]").ok
    assert "grid is read-only" in cy.execute("row[0] = 9").error
    assert shared.retrieve("grid").sum() == 0


@pytest.mark.parametrize("kind", [KNeighborsClassifier, HistGradientBoostingClassifier])
def test_a_read_only_fitted_model_can_predict(kind):
    points = np.arange(60.0).reshape(-1, 1)
    with Runtime("inline") as rt:
        rt.inject("model", kind().fit(points, points[:, 0] > 30), read_only=True)
        result = rt.session("cy").execute("model.predict([[0], [59]]).tolist()")
    assert (result.error, result.output) == (None, "[False, True]\n")


def test_an_object_too_large_to_save_is_named_under_an_alias_too():
    with Runtime("inline", limits=Limits(snapshot=10_000)) as rt:
        rt.inject("grid", np.zeros(10_000))
        cy = rt.session("cy")
        assert cy.execute("alias = grid; mine = grid.copy()").ok
        result = cy.execute("alias[0] = mine[0] = 1; 1 / 0")
    assert list(result.unprotected) == ["alias"]
    assert "except perhaps alias" in result.error


def test_a_function_s_own_globals_go_back_when_it_is_called_by_another_name():
    scope = {"__name__": "__main__"}
    exec("log = []\ndef post(x):\n log.append(x)\n return len(log)", scope)
    with Runtime("process") as rt:
        rt.inject("post", scope["post"])
        rt.execute("alias = post")
        rt.execute("alias(1); 1 / 0")
        assert rt.execute("post(2)").output == "1\n"
