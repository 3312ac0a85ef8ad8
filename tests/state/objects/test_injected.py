"""An injected object's changes and reads have authors, and it can be given rights and laws."""

import copy
import json
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from functools import cached_property
from types import SimpleNamespace

import attrs
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import yaml
from backends import without_ray  # noqa: F401
from plain_worlds import Item, Order, Shop, solvent
from sortedcontainers import SortedList

from townsim import (
    Agent,
    Character,
    Entity,
    Guard,
    Runtime,
    ScriptedModel,
    UsageError,
    action,
    private,
)
from townsim.state.objects.heap import LARGE


@pytest.fixture
def cy(shared):
    session = shared.session("cy")
    yield session
    session.close()


def changes(session, code):
    result = session.execute(code)
    assert result.ok, result.error
    return [str(change) for change in result.changes]


@pytest.mark.parametrize("size", [3, LARGE + 1])
def test_a_change_has_a_path_and_an_author_and_so_has_its_read(shared, cy, size):
    shared.inject("shop", Shop(size))
    written = cy.execute("shop.cancel('#W1')")
    assert [str(change) for change in written.changes] == [
        "shop.till: 10 → 6",
        "shop.db.orders['#W1'].status: 'pending' → 'cancelled'",
    ]
    assert shared.execute(written.changes[1].path).output == "'cancelled'\n"
    reads = shared.execute("shop.db.orders['#W1'].status").reads
    assert [(x.entity, x.field, x.written_in) for x in reads if x.writer == "cy"] == [
        ("shop.db.orders['#W1']", "status", written.number)
    ]
    assert "cy" not in [x.writer for x in shared.execute("shop.db.orders['#W2'].status").reads]


def frame():
    return pd.DataFrame({"a": [1, 2], "b": ["x", "y"]})


WORDED = [
    (lambda: {"egg": 1}, "x['egg'] = 2; x['ham'] = [3]", ["x['egg']: 1 → 2", "x['ham'] = [3]"]),
    (lambda: {"egg": 1}, "del x['egg']", ["x lost 'egg'"]),
    (lambda: {"egg": 1000}, "x['egg'] += 1; x['egg'] -= 1", []),
    (lambda: {1}, "x.add(2)", ["x gained 2"]),
    (lambda: [1], "x.append(2)", ["x += [2]"]),
    (lambda: list(range(999)), "x.append(2)", ["x[999:999] = [2]"]),
    (lambda: Item(1, ["a"]), "x.tags = ['b']", ["x.tags: ['a'] → ['b']"]),
    (lambda: Item(1), "x.tags.append(type(x)(2))", ["x.tags += [{'qty': 2, 'tags': []}]"]),
    (lambda: Item(1), "del x.qty", ["x.qty was deleted"]),
    (lambda: nx.path_graph(3), "x.add_edge(0, 2)", ["x.edges gained (0, 2)"]),
    (lambda: nx.path_graph(999), "x.add_edge(0, 2)", ["x.edges gained (0, 2)"]),
    (
        lambda: nx.path_graph(2),
        "x.add_edge(7, 8)",
        ["x.nodes gained 7", "x.nodes gained 8", "x.edges gained (7, 8)"],
    ),
    (lambda: nx.DiGraph([(0, 1)]), "x.add_edge(1, 0)", ["x.edges gained (1, 0)"]),
    (lambda: nx.path_graph(2), "x.edges[0, 1]['toll'] = 2", ["x.adj[0][1]['toll'] = 2"]),
    (lambda: nx.path_graph(3), "x.degree[0]; list(x.edges); x.nodes[1]", []),
    (lambda: np.zeros(10), "x[:3] = 1", ["x: 3 of 10 items changed"]),
    (frame, "x.loc[0, 'a'] = 5; x['c'] = 0", ["x: added column 'c'; 1 item changed in column 'a'"]),
    (frame, "x.a.sum(); x.describe()", []),
]


@pytest.mark.parametrize(("make", "code", "expected"), WORDED)
def test_a_change_is_worded_for_its_kind_of_object(make, code, expected):
    with Runtime("inline") as rt:
        rt.inject("x", make())
        assert changes(rt.session("cy"), code) == expected


@pytest.mark.parametrize(
    "code",
    [
        "shop.till = 99",
        "shop.db.orders['#W1'].status = 'paid'",
        "shop.db.orders['#W1'].lines.append(1)",
        "shop.db.orders.clear()",
        "shop._audit()",
        "type(shop).cancel(shop, '#W1')",
        "lines.append(1)",
        "lines.append(1); shop.cancel('#W2')",
        "shop.each(lambda order: lines.append(1))",
    ],
)
def test_with_actions_a_session_changes_it_only_through_its_methods(shared, cy, code):
    shop = shared.inject("shop", Shop(), actions=True)
    cy.execute("lines = shop.db.orders['#W0'].lines")
    error = cy.execute(code).error
    assert error.kind == "Refused" and "its methods: cancel, each, refund" in error
    assert (shop.till, shared.retrieve("shop").db) == (10, Shop().db)
    assert changes(cy, "shop.refund(1)") == [
        "shop.till: 10 → 9",
        "shop.db.orders['#W0'].lines += [-1]",
    ]
    assert changes(shared, "shop.till = 99") == ["shop.till: 9 → 99"]


def test_such_a_method_is_atomic_and_a_list_narrows_them(shared, cy):
    shared.inject("shop", Shop(), actions=["refund"])
    assert changes(cy, "try: shop.refund(7)\nexcept ValueError: pass") == []
    assert cy.execute("shop.cancel('#W1')").error.kind == "Refused"
    assert "def refund(coins: int)" in cy.execute("shop?").output


def test_only_its_actions_are_offered_as_tools():
    model = ScriptedModel(["Done."])
    with Runtime("inline") as rt:
        rt.inject("shop", Shop(), actions=["cancel"])
        Agent("clerk", model=model, runtime=rt, interface="tools").run("Hello")
    offered = json.dumps(model.requests[0].tools)
    assert "Cancel an order." in offered and "refund" not in offered


def test_a_law_is_checked_whoever_changes_it(shared, cy):
    shop = shared.inject("shop", Shop(), laws=[solvent])
    for session, code in [(cy, "shop.refund(11)"), (shared, "shop.till = -1")]:
        error = session.execute(code).error
        assert error.kind == "LawBroken"
        assert "shop would break the law solvent. The till is never negative." in error
    assert shop.till == 10


def test_rights_and_laws_outlive_the_process():
    with Runtime("process", path="a.db") as rt:
        rt.inject("shop", Shop(), actions=True, laws=[solvent])
        rt.session("cy").execute("refund = shop.refund")
    with Runtime("process", path="a.db") as rt:
        results = [
            rt.session("cy").execute(x) for x in ("refund(1)", "refund(99)", "shop.till = 1")
        ]
    assert [x.error and x.error.kind for x in results] == [None, "LawBroken", "Refused"]


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        ({}, {"actions": True}, "instance of a Python class"),
        (Shop(), {"actions": ["cancle"]}, "Did you mean cancel"),
        (Shop(), {"actions": "cancel"}, "list of method names"),
        (Shop(), {"actions": True, "read_only": True}, "Choose one"),
        (Shop(), {"laws": ["solvent"]}, "must be functions"),
        (3, {"laws": [bool]}, "plain objects that can change"),
    ],
)
def test_a_mistake_in_rights_is_named(value, options, message):
    with Runtime("inline") as rt, pytest.raises(UsageError, match=message):
        rt.inject("x", value, **options)


@pytest.mark.parametrize(
    ("make", "keep", "write"),
    [
        (frame, "held = x.loc", "held[0, 'a'] = 9"),
        (frame, "", "x['a'].array[0] = 9"),
        (frame, "held = x['a'].array", "held[0] = 9"),
        (lambda: np.zeros(3), "held = x.flat", "held[0] = 9"),
        (lambda: np.zeros(3), "held = x.data", "held[0] = 9"),
        (lambda: [[n] for n in range(999)], "held = iter(x)", "next(held).append(9)"),
        (lambda: {n: [] for n in range(999)}, "held = x.values()", "[*held][0].append(9)"),
        (lambda: nx.path_graph(999), "x.edges", "[*x.edges(data=True)][0][2]['toll'] = 9"),
        (lambda: [[n] for n in range(999)], "import copy", "copy.copy(x)[0].append(9)"),
        (lambda: [[n] for n in range(999)], "", "([] + x)[0].append(9)"),
        (lambda: {n: [] for n in range(999)}, "", "{**x}[0].append(9)"),
        (lambda: list(range(999)), "import heapq", "heapq.heappush(x, -1)"),
        (lambda: list(range(999)), "", "list.sort(x, reverse=True)"),
        (lambda: [list(range(999))], "def push(): list.append(x[0], 1)", "push()"),
        (lambda: {n: [] for n in range(999)}, "", "dict.get(x, 0).append(9)"),
    ],
)
@pytest.mark.parametrize("read_only", [False, True])
def test_a_write_through_anything_that_leads_to_it_is_seen(make, keep, write, read_only):
    def shown():
        value = rt.retrieve("x")
        return repr(getattr(value, "adj", value))

    with Runtime("inline") as rt:
        rt.inject("x", make(), read_only=read_only)
        cy, before = rt.session("cy"), shown()
        assert cy.execute(keep).ok
        error = cy.execute(write if read_only else f"{write}; 1 / 0").error
        assert error.kind == ("Refused" if read_only else "ZeroDivisionError")
        assert shown() == before


def test_a_function_s_global_counter_and_a_class_s_go_back(backend):
    scope = {"__name__": "__main__"}
    source = """
count = 0
def ticket():
    global count
    count += 1
    return count
class Desk:
    served = 0
    def serve(self):
        Desk.served += 1
        return Desk.served
"""
    exec(source, scope)
    with Runtime(backend) as rt:
        rt.inject("ticket", scope["ticket"])
        rt.inject("desk", scope["Desk"]())
        rt.execute("ticket(); desk.serve(); 1 / 0")
        assert rt.execute("ticket(), desk.serve()").output == "(1, 1)\n"


@pytest.mark.parametrize("kind", [dict, OrderedDict, Counter, list, set, deque, defaultdict])
def test_a_large_container_passes_for_its_own_type(kind):
    items = dict.fromkeys(range(999), 1)
    value = defaultdict(int, items) if kind is defaultdict else kind(items)
    checks = [repr, copy.copy, copy.deepcopy, lambda x: type(x) == kind, lambda x: type(x).__name__]  # noqa: E721
    checks += [json.dumps, yaml.safe_dump] if kind in (dict, list) else []
    with Runtime("inline", guard=Guard(rules=())) as rt:
        rt.inject("x", value)
        for check in checks:
            rt.inject("check", check)
            assert rt.execute("seen = check(x)").changes == []
            assert (type(seen := rt.retrieve("seen")), seen) == (type(check(value)), check(value))
        assert type(value) is kind


def test_inline_leaves_classes_as_they_were_between_cells():
    copy.deepcopy(Shop())  # Python itself caches `__slotnames__` on the first copy or pickle
    before = [dict(vars(cls)) for cls in (Shop, Order)]
    with Runtime("inline") as rt:
        rt.inject("shop", shop := Shop(), actions=True)
        assert rt.session("cy").execute("shop.cancel('#W1')").ok
        assert [dict(vars(cls)) for cls in (Shop, Order)] == before
        shop.till = 50  # the host's own object, which it may change
        assert rt.execute("shop.till += 1; 1 / 0").error and shop.till == 50
        assert changes(rt, "shop.till += 1") == ["shop.till: 50 → 51"]


def test_what_cannot_be_tracked_is_named_when_it_is_injected(caplog):
    with Runtime("inline") as rt:
        rt.inject("parts", {"tickets": iter([1, 2])})
    assert (
        "parts is not tracked in full: changes to a list_iterator in it are neither" in caplog.text
    )


class Spy(Character):
    file: Item = private(default_factory=Item)

    @action
    def note(self, spy: "Spy") -> Item:
        spy.file.qty += 1
        return spy.file


def test_an_object_in_a_private_field_is_private_in_every_part():
    with Runtime("inline") as rt:
        spies = rt.inject("spies", [Spy(name="ada"), Spy(name="bo")])
        ada = rt.session("ada", me=spies[0])
        assert changes(ada, "me.note(me)") == ["ada.file.qty: 0 → 1"]
        result = ada.execute("theirs = me.note(spies[1])")
        assert (result.changes, [x for x in result.reads if "bo" in x.entity]) == ([], [])
        assert changes(rt, "spies[1].file.qty = 7") == ["bo.file.qty: 1 → 7"]
        assert ada.execute("theirs.qty").output == "1\n"


sales = 0


class Seller(Character):
    @action
    def sell(self) -> int:
        global sales
        sales += 1
        return sales

    @action
    def ring(self) -> int:
        return self.receipt

    @property
    def receipt(self):
        return self.count()

    def count(self):
        global sales
        sales += 1
        return sales


@pytest.mark.parametrize("call", ["me.sell()", "me.ring()"])
def test_an_action_s_global_counter_goes_back_too(call):
    with Runtime("inline") as rt:
        ada = rt.session("ada", me=Seller(name="ada"))
        first = int(ada.execute(call).output)
        assert not ada.execute(f"{call}; 1 / 0").ok
        assert int(ada.execute(call).output) == first + 1


def test_a_change_of_class_is_undone_and_named(caplog):
    class Closed(Shop):
        pass

    with Runtime("inline", guard=Guard(rules=())) as rt:
        rt.inject("shop", shop := Shop())
        rt.inject("Closed", Closed)
        assert rt.execute("shop.__class__ = Closed; 1 / 0").error and type(shop) is Shop
        assert changes(rt, "shop.__class__ = Closed; shop.till = 0") == ["shop.till: 10 → 0"]
    assert "changed its class" in caplog.text


class Stepper:
    """It replaces its method on the instance, as a Mesa model does."""

    def __init__(self):
        self.steps, self.step = 0, self._counted

    def step(self): ...

    def _counted(self):
        self.steps += 1


def test_a_method_that_the_instance_replaces_is_still_an_action(shared, cy):
    shared.inject("stepper", Stepper(), actions=True)
    assert changes(cy, "stepper.step()") == ["stepper.steps: 0 → 1"]
    assert cy.execute("stepper._counted()").error.kind == "Refused"


def test_an_object_that_a_container_holds_is_named_by_its_place_there():
    cells = {"a": Item(1), "b": Item(2)}
    with Runtime("inline") as rt:
        rt.inject("x", Item([Item(cells["a"])], Item(0, Item(0, cells))))
        assert changes(rt.session("cy"), "x.qty[0].qty = x.tags.tags.tags['b']") == [
            "x.qty[0].qty: <x.tags.tags.tags['a']> → <x.tags.tags.tags['b']>"
        ]


def menu():
    """A new class each time, as the tests try to change it."""

    class Menu:
        prices = {"egg": [1]}
        fee = 1
        printed = 0

        def __init__(self):
            Menu.printed += 1
            self.day = 1

        @cached_property
        def index(self):
            return {"egg": 0}

        def as_dict(self):
            return self.__dict__

        def reprice(self):
            self.prices["egg"].append(2)
            self.index["ham"] = 1

        def __repr__(self):
            return repr((self.prices, self.fee, self.day, self.index, self.as_dict.__name__))

    return Menu()


@pytest.mark.parametrize(
    "code",
    [
        "x.prices['egg'].append(0)",
        "type(x).prices.clear()",
        "type(x).fee = 0",
        "type(x).as_dict = lambda self: {}",
        "type(x).day = property(lambda self: 9)",
        "x.index['egg'] = 9",
        "held['day'] = 9",
    ],
)
@pytest.mark.parametrize("rights", [{}, {"actions": ["reprice"]}, {"read_only": True}], ids=str)
def test_its_class_its_caches_and_its_dict_are_undone_and_have_its_rights(code, rights, caplog):
    with Runtime("inline") as rt:
        rt.inject("x", x := menu(), **rights)
        cy = rt.session("cy")
        before = cy.execute("held = x.as_dict(); x").output
        assert cy.execute(f"{code}; 1 / 0").error.kind == "ZeroDivisionError"
        assert f"{x}\n" == before
        if rights:
            assert cy.execute(code).error.kind == "Refused"
            assert f"{x}\n" == before
    assert not caplog.records


def test_rights_leave_room_for_methods_and_constructors_that_change_the_class(caplog):
    with Runtime("inline") as rt:
        rt.inject("x", x := menu(), actions=True)
        assert rt.session("cy").execute("x.reprice(); type(x)()").ok
        assert (x.prices, x.index["ham"], x.printed) == ({"egg": [1, 2]}, 1, 2)
    assert not caplog.records


def test_a_write_through_vars_is_recorded():
    with Runtime("inline") as rt:
        rt.inject("x", menu())
        assert changes(rt.session("cy"), "held = vars(x); held['day'] = 2") == ["x.day: 1 → 2"]
        assert changes(rt.session("cy"), "held.update(day=3)") == ["x.day: 2 → 3"]


def test_a_change_inside_a_frame_s_cell_is_named(caplog):
    with Runtime("inline") as rt:
        rt.inject("x", pd.DataFrame({"tags": [["a"]]}))
        assert rt.execute("x.tags[0]").ok and not caplog.records
        assert rt.execute("x.tags[0].append('b')").ok
    assert "A list in x changed, and that is not recorded" in caplog.text


class Host(Character):
    roads: nx.Graph = private(default_factory=nx.Graph, visible_to=lambda self, other: True)


class Keeper(Character):
    file: SimpleNamespace = private(
        default_factory=lambda: SimpleNamespace(grid=np.zeros((2, 2)), marks={"a": [0]})
    )

    @action
    def show(self, other: "Keeper", row: bool):
        return other.file.grid[0] if row else {"marks": other.file.marks.values()}


def test_a_slice_or_a_view_of_a_private_object_shows_no_later_write():
    with Runtime("inline") as rt:
        keepers = rt.inject("keepers", [Keeper(name="ada"), Keeper(name="bo")])
        ada = rt.session("ada", me=keepers[0])
        assert ada.execute("row, marks = (me.show(keepers[1], x) for x in (True, False))").ok
        assert rt.execute("file = keepers[1].file; file.grid += 1; file.marks['a'][0] = 1").ok
        assert ada.execute("row.tolist(), marks").output == "([0.0, 0.0], {'marks': [[0]]})\n"


class Basket:
    def __init__(self):
        self.eggs = [1]
        self.ranks = SortedList(range(0, 4000, 2))

    @cached_property
    def total(self):
        return sum(self.eggs)


class Stall(Entity):
    basket: Basket = None


def test_no_cache_keeps_what_came_from_an_edit_that_was_undone():
    with Runtime("inline") as rt:
        rt.inject("stall", Stall(basket=Basket()))
        cy = rt.session("cy")
        assert cy.execute("x = stall.basket; x.ranks[1500]").output == "3000\n"
        assert "your own copy" in cy.execute("x.eggs.append(5); x.total; x.ranks.add(1)").output
        assert cy.execute("x.total, x.ranks[1500]").output == "(1, 3000)\n"
        for code in ("x.total = 9", "type(x).total = 9", "x.__class__ = type(x)"):
            assert cy.execute(code).error.kind == "Refused"
        assert cy.execute("vars(x)['total'] = 9; x.total").output == "1\n"


def test_a_read_that_fills_a_library_s_cache_is_no_change():
    @attrs.define
    class Shelf:
        ranks: SortedList

        @cached_property
        def middle(self):
            return self.ranks[1500]

    with Runtime("inline") as rt:
        rt.inject("shelf", Shelf(SortedList(range(2000))), read_only=True)
        result = rt.session("cy").execute("shelf.middle")
        assert (result.output, list(result.changes)) == ("1500\n", [])


def test_a_viewer_is_told_that_it_changed_only_a_copy():
    with Runtime("inline") as rt:
        hosts = rt.inject("hosts", [Host(name="ada"), Host(name="bo")])
        ada = rt.session("ada", me=hosts[0])
        assert "your own copy" not in str(ada.execute("list(hosts[1].roads.edges)"))
        result = ada.execute("hosts[1].roads.add_edge(1, 2)")
        assert "only your own copy of Host.roads" in str(result) and not result.changes


SCRIPT = """
from townsim import Runtime

class Bank:
    coins = 3

with Runtime("process", packages=["networkx", "pickle"]) as rt:
    rt.inject("bank", Bank())
    ada = rt.session("ada")
    ada.execute("import networkx, pickle; graph = networkx.MultiDiGraph([(0, 1)])")
    print(ada.retrieve("graph").edges, ada.execute("pickle.loads(pickle.dumps(bank)).coins").output)
"""


def test_a_new_script_retrieves_a_graph_and_its_cells_pickle_its_objects():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout.strip() == "[(0, 1, 0)] 3", done.stderr


def test_only_a_call_past_its_barrier_has_a_large_container_saved_whole():
    class Pile:
        def __init__(self):
            self.items = list(range(LARGE + 1))

        def is_saved_whole(self):
            return type(self.items) is list, type(self)

    class Stack(Pile):
        def push(self):
            list.append(self.items, 1)

    with Runtime("inline") as rt:
        rt.inject("pile", Pile())
        rt.inject("stack", Stack())
        assert rt.execute("pile.is_saved_whole()[0]").output == "False\n"
        assert changes(rt, "stack.push()") == [f"stack.items[{LARGE + 1}:{LARGE + 1}] = [1]"]
