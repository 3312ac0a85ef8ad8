"""The encoding is a stored format: stable, the same after a round trip, and readable as data."""

import datetime as dt
import enum
import json
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import networkx as nx
import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from state_worlds import Basket, Crop, Offer, Spot, Village

from townsim import Runtime, UsageError
from townsim.runtime.client import client_of
from townsim.state.codec.decoding import PlainDecoder
from townsim.state.codec.encoding import to_json
from townsim.state.records import record_of
from townsim.storage import database


class Level(enum.IntEnum):
    LOW = 1


class Access(enum.Flag):
    READ = 1
    ALL = 2**70


class Order(pydantic.BaseModel):
    item: str
    sizes: list[int] = []


def tangle():
    queue, basket = deque([1]), Basket()
    basket.eggs += [queue, queue, basket, OrderedDict(a=queue), np.ones(1), (basket.eggs,)]
    return basket


def trip(value):
    """A field's JSON, its JSON after being restored from that, and the restored value."""
    world = Village(thing=value)
    with Runtime("inline") as rt:
        # So that every object is boxed, as one is on its way to another process.
        client_of(rt).engine.backend._kernel.store.format = 1
        rt.inject("village", world)
        store = record_of(world).store
        first = to_json(store.fields_of(record_of(world))["thing"])
        rt.inject("load", lambda: store.decode(json.loads(first), for_fields=True))
        assert rt.execute("village.thing = load()").error is None
        second = to_json(store.fields_of(record_of(world))["thing"])
    return first.decode(), second.decode(), world.thing


def as_data(text):
    return PlainDecoder(lambda number: f"#{number}").decode(json.loads(text))


FORMAT = [
    ([None, True, 1, 1.0, -0.0, "é"], '[null,true,1,1.0,-0.0,"é"]'),
    (
        [2**63, float("-inf"), "\ud800"],
        '[{"$int":"0x8000000000000000"},{"$float":"-inf"},{"$str":"7aCA"}]',
    ),
    ([b"a", 1j, Decimal("1.50")], '[{"$bytes":"YQ=="},{"$complex":"1j"},{"$decimal":"1.50"}]'),
    ([range(2**63), Fraction(1, 3)], '[{"$range":[0,"0x8000000000000000",1]},{"$fraction":[1,3]}]'),
    (
        [UUID(int=1), Path("a/b")],
        '[{"$uuid":"00000000-0000-0000-0000-000000000001"},{"$path":"a/b"}]',
    ),
    ([dt.date(2030, 1, 2), dt.timedelta(1, 2)], '[{"$date":"2030-01-02"},{"$timedelta":[1,2,0]}]'),
    (dt.time(3, tzinfo=dt.UTC), '{"$time":"03:00:00+00:00"}'),
    (
        dt.datetime(2030, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Oslo"), fold=1),
        '{"$datetime":["2030-10-27T02:30:00+01:00","Europe/Oslo",1,null]}',
    ),
    (
        dt.time(3, tzinfo=dt.timezone(dt.timedelta(hours=1), "CET")),
        '{"$time":["03:00:00+01:00",null,0,"CET"]}',
    ),
    ({"b": 1, "a": {1: 2, "$x": 3}}, '{"b":1,"a":{"$dict":[[1,2],["$x",3]]}}'),
    ([(1,), {2, 1}, frozenset("ba")], '[{"$tuple":[1]},{"$set":[1,2]},{"$frozenset":["a","b"]}]'),
    ([Crop.RYE, int], '[{"$enum":["state_worlds:Crop","RYE"]},{"$named":"builtins:int"}]'),
    (Spot(1, 2), '{"$record":["state_worlds:Spot",{"x":1,"y":2}]}'),
    (np.float32(0.5), '{"$numpy":["<f4",0.5]}'),
    (np.array([[1], [2]], "i1"), '{"$box":{"$array":["|i1",[2,1],"AQI="]}}'),
    (
        deque([[]] * 2),
        '{"$box":{"$object":{"class":"deque","make":{"$named":"collections:deque"},"args":[],"items":[[],{"$same":1}]}}}',
    ),
]


@pytest.mark.parametrize(("value", "text"), FORMAT, ids=range(len(FORMAT)))
def test_the_format_of_this_version(value, text):
    assert database.FORMAT == 2  # a change to the above needs a new one
    first, second, restored = trip(value)
    assert first == second == text
    assert repr(restored) == repr(value) or restored == value
    as_data(text)


OBJECTS = [
    (Level.LOW, "LOW"),
    (Access.READ | Access.ALL, 2**70 + 1),
    ([np.int64(3), np.bool_(True), np.str_("a"), np.uint64(2**64 - 1)], [3, True, "a", 2**64 - 1]),
    (Offer(2.0), {"price": 2.0, "crop": "RYE"}),
    ({Offer(2.0): 1}, {"{'price': 2.0, 'crop': 'RYE'}": 1}),
    (Basket([{1}]), {"eggs": [{1}]}),
    (SimpleNamespace(a=1), {"a": 1}),
    (deque([1, 2], 5), [1, 2]),
    (Counter("aab"), {"a": 2, "b": 1}),
    (defaultdict(list, a=[1]), {"a": [1]}),
    (OrderedDict(b=1, a=2), {"b": 1, "a": 2}),
    (Order(item="rye", sizes=[1]), {"item": "rye", "sizes": [1]}),
    (Basket([deque([1])] * 2), {"eggs": [[1], [1]]}),
]


@pytest.mark.parametrize(("value", "data"), OBJECTS, ids=range(len(OBJECTS)))
def test_an_object_comes_back_equal_and_reads_as_data(value, data):
    first, second, restored = trip(value)
    assert first == second
    assert (type(restored), restored) == (type(value), value)
    assert as_data(first) == data


def frame():
    table = pd.DataFrame({"n": [1, 2], "x": [0.5, None], "t": ["a", None], "o": [[1], {}]})
    table["when"] = pd.date_range("2030-01-01", periods=2, tz="UTC")
    table["kind"] = pd.Categorical(["u", "v"])
    return table.set_index(["n", "kind"])


@pytest.mark.parametrize(
    ("make", "show"),
    [
        (frame, lambda table: (table.to_string(), str(table.dtypes))),
        (lambda: pd.Series([1, None], dtype="Int64", name="s"), repr),
        (lambda: pd.Timestamp("2030-01-01", tz="Europe/Oslo"), repr),
        (lambda: nx.grid_2d_graph(2, 2), nx.to_dict_of_dicts),
        (lambda: nx.MultiDiGraph([(1, 2, {"w": 1}), (1, 2, {})]), nx.to_dict_of_dicts),
        (lambda: np.arange(6.0).reshape(2, 3).T[::2], repr),
        (lambda: [np.zeros((0, 2)), np.array(1), np.array([None, [1]], object)], repr),
        (lambda: [np.zeros(1, [("a", "i4")]), np.datetime64("2030"), np.array(["ab"])], repr),
        (lambda: np.random.default_rng(1), lambda generator: generator.random()),
        (tangle, lambda b: [b.eggs[0] is b.eggs[1], b.eggs[2] is b, b.eggs[5][0] is b.eggs]),
    ],
)
def test_a_librarys_object_encodes_the_same_after_a_round_trip(make, show):
    first, second, restored = trip(make())
    assert first == second
    assert show(restored) == show(make())
    assert repr(as_data(first)) == repr(as_data(second))


keys = st.one_of(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary(),
    st.text(st.characters()) | st.sampled_from(["$entity", "$set", "$", ""]),
    st.datetimes() | st.times() | st.timedeltas() | st.fractions() | st.uuids(),
)
values = st.recursive(
    keys,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(keys | st.tuples(keys), inner, max_size=3),
        st.sets(keys, max_size=3) | st.frozensets(keys, max_size=3),
        st.builds(Basket, inner) | st.builds(Spot, inner, inner),
    ),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(values)
def test_any_nesting_survives_a_round_trip(value):
    first, second, restored = trip(value)
    assert first == second
    assert restored == value
    as_data(first)


@pytest.mark.parametrize("key", ["1.0", "True", "numpy.int64(1)", "Level.LOW", "Decimal(1)"])
@pytest.mark.parametrize("kept_first", [False, True])
def test_edits_apply_whichever_equal_key_the_code_used(key, kept_first):
    kept, used = (key, "1") if kept_first else ("1", key)
    world = Village()
    with Runtime("inline") as rt:
        rt.inject("village", world)
        rt.session("root", admin=True, numpy=np, Level=Level, Decimal=Decimal).execute(
            f"village.thing = [{{'a': 0, {kept}: 0}}, {{{kept}, 2}}, *range(30)]"
        )
        record = record_of(world)
        state = record.store.fields_of(record)["thing"]
        for code in ["d[K] = []; d[K].append(1)", "s.add(K); s.remove(K)", "del d[K]"]:
            code = f"d, s = village.thing[:2]; K = {used}; {code}"
            [change] = rt.session("root").execute(code)._effects.changes
            state = change.applied_to(state)
            assert to_json(state) == to_json(record.store.fields_of(record)["thing"])


def test_plain_data_has_no_arrays_and_no_cycles():
    eggs = as_data(trip(tangle())[0])["eggs"]
    assert eggs == [[1], [1], {"class": "Basket"}, {"a": [1]}, [1.0], ("…",)]


def test_an_unknown_tag_is_named():
    with pytest.raises(UsageError, match=r"\$future"):
        as_data('{"$future": 1}')
