"""Objects of many kinds keep their types, methods and inner references, on every backend."""

import array
import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import importlib
import io
import pathlib
import re
import sqlite3
import statistics
import threading
import types
import uuid
from contextlib import closing
from typing import NamedTuple
from zoneinfo import ZoneInfo

import networkx as nx
import numpy as np
import pandas as pd
import pydantic
import pytest
import scipy.sparse
import shapely
from matplotlib.figure import Figure

from townsim import Entity, Runtime, UsageError


class Mood(enum.Enum):
    CALM = "calm"


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass(slots=True)
class Egg:
    size: int


class Order(pydantic.BaseModel):
    item: str
    due: dt.date


class SoldOut(Exception):
    pass


class Shelf(dict):
    pass


@dataclasses.dataclass
class Till:
    """It drops its lock when pickled, as many classes do."""

    coins: int
    lock: object = dataclasses.field(default_factory=threading.Lock, compare=False)

    def __getstate__(self):
        return {"coins": self.coins}

    def __setstate__(self, state):
        self.__init__(**state)


@dataclasses.dataclass
class Price:
    cents: int

    def __reduce__(self):
        return price_of, (self.cents,)


def price_of(cents):
    return Price(cents)


class Crate(Entity):
    content: object = None


VALUES = [
    {"a": [1, 2.5, None, b"x", (1j, frozenset({1}))], "b": bytearray(2), "c": range(3)},
    collections.OrderedDict(a=1),
    collections.Counter("eggs"),
    collections.deque([1], 3),
    collections.defaultdict(list, a=[1]),
    array.array("i", [1]),
    types.SimpleNamespace(a=1),
    dt.datetime(2024, 3, 1, tzinfo=ZoneInfo("Europe/Oslo")),
    decimal.Decimal("1.10"),
    fractions.Fraction(1, 3),
    uuid.UUID(int=7),
    pathlib.Path("a/b"),
    re.compile("a+"),
    statistics.NormalDist(1, 2),
    np.float32(1.5),
    pd.Timestamp("2024-03-01", tz="Europe/Oslo"),
    shapely.Point(0, 0).buffer(1),
    Mood.CALM,
    Point(1, 2),
    Egg(3),
    Order(item="jam", due=dt.date(2024, 3, 1)),
    Shelf(jam=1),
    Till(5),
    Price(250),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_equal_and_of_its_type(shared, value):
    shared.inject("value", value)
    back = shared.retrieve("value")
    assert (type(back), back) == (type(value), value)


def test_the_same_values_come_back_from_an_entitys_field(shared):
    values = [value for value in VALUES if not isinstance(value, Shelf | types.SimpleNamespace)]
    shared.inject("crate", Crate(content=values))
    assert shared.retrieve("crate", Crate).content == values


def test_classes_and_functions_come_back_as_themselves(shared):
    def local():
        return 1

    for thing in (Egg, price_of, local, statistics.median, np.log, len, pd.DataFrame):
        shared.inject("thing", thing)
        assert shared.retrieve("thing") is thing


def test_inner_references_and_methods_survive(shared):
    class Node:
        def __init__(self):
            self.ring = [self]
            self.on_call = self.size

        def size(self):
            return len(self.ring)

    node = Node()
    shared.inject("graph", {"a": node, "b": node, "half": functools.partial(price_of, 50)})
    assert shared.execute("graph['a'].ring.append(0); graph['b'].on_call()").output == "2\n"
    back = shared.retrieve("graph")
    assert back["a"] is back["b"] is back["a"].ring[0]
    assert (type(back["a"]), back["a"].on_call(), back["half"]()) == (Node, 2, Price(50))


def test_a_private_object_is_for_its_session_alone(shared, ada, bo):
    ada.inject("nest", [Egg(1)])
    assert ada.execute("nest.append(type(nest[0])(2))").ok
    assert ada.retrieve("nest", list[Egg]) == [Egg(1), Egg(2)]
    assert "NameError" in bo.execute("nest").error
    with pytest.raises(UsageError, match="no variable 'nest'"):
        shared.retrieve("nest")


def test_a_frame_keeps_every_kind_of_column(shared):
    rows = 1500
    frame = pd.DataFrame(
        {
            "text": [f"row {i}" for i in range(rows)],
            "mixed": [None, 1, "a"] * (rows // 3),
            "kind": pd.Categorical(["a", "b"] * (rows // 2)),
            "when": pd.date_range("2024", periods=rows, tz="Europe/Oslo"),
            "month": pd.period_range("2024", periods=rows, freq="M"),
            "maybe": pd.array([1, None] * (rows // 2)),
            "band": pd.cut(np.arange(rows), 3),
        }
    ).set_index(["kind", "when"])
    shared.inject("frame", frame)
    pd.testing.assert_frame_equal(shared.retrieve("frame", pd.DataFrame), frame)


def test_arrays_matrices_and_graphs_come_back(shared):
    strided = np.arange(16).reshape(4, 4)[::2, ::2]
    masked = np.ma.array([1, 2], mask=[0, 1])
    sparse, graph = scipy.sparse.csr_array(np.eye(2)), nx.path_graph(3)
    shared.inject("things", [strided, masked, sparse, graph, np.random.default_rng(1)])
    back = shared.retrieve("things")
    assert (back[0].tolist(), back[1].tolist()) == ([[0, 2], [8, 10]], [1, None])
    assert (back[2].sum(), list(back[3].edges)) == (2, [(0, 1), (1, 2)])
    assert back[4].random() == np.random.default_rng(1).random()


def test_a_chart_that_a_cell_drew_can_be_saved_by_the_host(shared, ada):
    ada.inject("figure", Figure())
    drawn = ada.execute(
        "left, right = figure.subplots(1, 2)\n"
        "left.bar(['jam', 'tea'], [3, 4], label='sold'); left.legend(); left.set_yscale('log')\n"
        "figure.colorbar(right.scatter([1, 2], [1, 2], c=[1, 2]))"
    )
    assert drawn.ok, drawn.error
    figure, picture = ada.retrieve("figure", Figure), io.BytesIO()
    figure.savefig(picture, format="png")
    assert [bar.get_height() for bar in figure.axes[0].patches] == [3, 4]
    assert picture.getvalue().startswith(b"\x89PNG")


def test_a_class_from_a_file_outside_the_package_is_the_same_on_both_sides(
    backend, shared, tmp_path, monkeypatch
):
    name = f"pantry_{backend}"
    (tmp_path / f"{name}.py").write_text(
        "class Lid: pass\nclass Jar:\n    def open(self): return Lid()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    pantry = importlib.import_module(name)
    before = dict(vars(pantry.Jar))
    shared.inject("jar", pantry.Jar())
    shared.inject("Jar", pantry.Jar)
    assert shared.execute("lid = jar.open(); isinstance(jar, Jar)").output == "True\n"
    assert isinstance(shared.retrieve("lid"), pantry.Lid)
    assert {**vars(pantry.Jar), "__slotnames__": []} == {**before, "__slotnames__": []}


def test_an_exception_is_an_object_like_any_other(shared):
    shared.inject("errors", [SoldOut("jam"), KeyError("tea")])
    assert repr(shared.retrieve("errors")) == "[SoldOut('jam'), KeyError('tea')]"


def test_the_text_of_an_exception_that_cannot_be_pickled_arrives(ada):
    result = ada.execute(
        "class Odd(Exception):\n"
        "    def __init__(self): super().__init__('no jam'); self.rest = (i for i in ())\n"
        "raise Odd()"
    )
    assert "Odd: no jam" in result.error


def test_a_connection_is_named_and_pointed_to_bridge(backend, shared):
    with closing(sqlite3.connect(":memory:")) as connection:
        if backend == "inline":
            assert shared.session("clerk", db=connection).retrieve("db") is connection
        else:
            with pytest.raises(UsageError, match=r"^db cannot be sent.*Connection.*bridge\(\)"):
                shared.session("clerk", jam=1, db=connection)


def test_a_reopened_runtime_gives_back_the_functions_that_were_injected(backend, tmp_path):
    def inject_and_close(name, factor):
        with Runtime(backend, path=tmp_path / "shop.db") as runtime:
            runtime.inject(name, lambda n: n * factor)

    inject_and_close("double", 2)
    inject_and_close("triple", 3)
    with Runtime(backend, path=tmp_path / "shop.db") as runtime:
        runtime.inject("negate", lambda n: -n)
        names = ["double", "triple", "negate"]
        assert [runtime.retrieve(name)(5) for name in names] == [10, 15, -5]
        assert [runtime.ref(name)(5) for name in names] == [10, 15, -5]


def test_a_large_array_arrives_whole_aligned_and_writable(shared):
    grid = np.arange(500_000.0)
    shared.inject("grid", grid.copy())
    assert shared.execute("grid += 1; grid.flags.aligned").output == "True\n"
    back = shared.retrieve("grid", np.ndarray)
    assert np.array_equal(back, grid + 1) and back.flags.aligned and back.flags.writeable


def test_a_local_class_with_slots_or_a_cached_property_goes_in_and_comes_back(shared):
    class Point:
        __slots__ = ("x",)

    class Circle:
        radius = 2

        @functools.cached_property
        def diameter(self):
            return 2 * self.radius

    point = Point()
    point.x = 1
    shared.inject("shapes", [point, Circle()])
    assert shared.execute("shapes[0].x += shapes[1].diameter").ok
    assert shared.retrieve("shapes")[0].x == 5
