"""An object goes from one agent to another, typed, within a runtime and between two."""

import dataclasses
import datetime
import os
import signal
import threading
from typing import Annotated

import numpy as np
import pandas as pd
import pydantic
import pytest
from sample_worlds import Farmer, Village

from townsim import (
    Agent,
    CheckFailed,
    Columns,
    Limits,
    Runtime,
    ScriptedModel,
    UsageError,
    WrongType,
    handoff,
    protocol,
)
from townsim.runtime.backends import ray_actor


@dataclasses.dataclass
class Order:
    item: str
    counts: list[int]


class Invoice(pydantic.BaseModel):
    total: float
    orders: list[Order] = []


class Unpicklable:
    def __init__(self):
        self.items = [1]

    def __reduce_ex__(self, protocol):
        raise TypeError("never serialise me")

    def __deepcopy__(self, memo):
        twin = Unpicklable()
        twin.items = list(self.items)
        return twin


@pytest.fixture(scope="module")
def other(backend):
    with Runtime(backend) as runtime:
        yield runtime


@pytest.fixture
def pair(shared):
    sessions = shared.session("giver"), shared.session("taker")
    yield sessions
    for session in sessions:
        session.close()


@pytest.fixture(params=["one runtime", "two runtimes"])
def ends(request, pair, other):
    taker = pair[1] if request.param == "one runtime" else other.session("taker")
    yield pair[0], taker
    taker.close()


def run(session, source):
    result = session.execute(source)
    assert result.ok, result.error
    return result.output.strip()


def test_the_receivers_edits_do_not_reach_the_sender(ends):
    giver, taker = ends
    giver.inject("table", pd.DataFrame({"tags": [["a"], ["b"]], "n": [1, 2]}))
    run(giver, "box = {'table': table, 'column': table.tags.copy(), 'grid': table.n.to_numpy()}")
    ref = handoff(giver, taker, "box", dict, to="mine")
    run(taker, "t = mine['table']; t.tags[0].append('x'); t.loc[1, 'n'] = 9")
    run(taker, "mine['column'][1].append('y'); mine['grid'] = None")
    assert run(giver, "table.to_dict('list')") == "{'tags': [['a'], ['b']], 'n': [1, 2]}"
    assert list(taker.retrieve(ref)["table"].tags) == [["a", "x"], ["b", "y"]]


def test_an_array_arrives_writable(ends):
    giver, taker = ends
    giver.inject("grid", np.zeros(200_000))
    handoff(giver, taker, "grid", np.ndarray)
    assert run(taker, "grid[0] = 1; float(grid.sum())") == "1.0"
    assert run(giver, "float(grid.sum())") == "0.0"


def test_an_agents_functions_and_classes_work_for_the_receiver(ends):
    giver, taker = ends
    run(
        giver,
        "import statistics\nbase = 10\ndef shift(x): return x + base\n"
        "class Scale:\n    def apply(self, xs): return statistics.mean(map(shift, xs))\n"
        "scale = Scale()",
    )
    handoff(giver, taker, "scale")
    assert run(taker, "base = 0; scale.apply([1, 3])") == "12"


def test_a_class_of_the_program_is_the_same_class_on_both_sides(ends):
    @dataclasses.dataclass
    class Local:
        n: int

    giver, taker = ends
    giver.inject("things", [Local(1), Order("tea", [2])])
    handoff(giver, taker, "things", list[Local | Order])
    assert taker.retrieve("things") == [Local(1), Order("tea", [2])]


def test_a_misfit_or_a_failed_check_leaves_the_receiver_as_it_was(ends):
    giver, taker = ends
    run(giver, "xs = [1, 2]"), run(taker, "xs = 'mine'")
    with pytest.raises(WrongType, match=r"giver's xs must be list\[str\]"):
        handoff(giver, taker, "xs", list[str])
    with pytest.raises(CheckFailed, match="giver's xs failed the check: only 2"):
        handoff(giver, taker, "xs", check=lambda xs: len(xs) > 2 or f"only {len(xs)}")
    with pytest.raises(CheckFailed, match="IndexError"):
        handoff(giver, taker, "xs", check=lambda xs: xs[5])
    with pytest.raises(UsageError, match="giver has no variable 'ys'. It has: .*xs"):
        handoff(giver, taker, "ys")
    assert taker.retrieve("xs") == "mine"
    handoff(giver, taker, "xs", list[int], check=lambda xs: len(xs) == 2)
    assert taker.retrieve("xs") == [1, 2]


def test_within_a_runtime_nothing_is_serialised(pair):
    giver, taker = pair
    giver.inject("Unpicklable", Unpicklable)
    run(giver, "thing = Unpicklable()")
    handoff(giver, taker, "thing", Unpicklable, check=lambda thing: thing.items == [1])
    assert run(taker, "thing.items.append(2); thing.items") == "[1, 2]"
    assert run(giver, "thing.items") == "[1]"


def test_sharing_gives_the_very_object_and_needs_one_runtime(pair, other):
    giver, taker = pair
    run(giver, "log = []; numbers = (n for n in range(3))")
    handoff(giver, taker, "log", share=True)
    run(taker, "log.append(1)")
    assert not taker.execute("log.append(2); 1 / 0").ok
    assert run(giver, "log") == "[1]"
    with pytest.raises(UsageError, match="numbers cannot be copied.*share=True"):
        handoff(giver, taker, "numbers")
    with pytest.raises(UsageError, match="between two runtimes"):
        handoff(giver, other.session("far"), "log", share=True)


def test_entities_stay_themselves_and_keep_their_secrets(ada, bo):
    run(ada, "team = {'lead': me, 'all': village.farmers}")
    handoff(ada, bo, "team")
    assert run(bo, "team['lead'] is village.farmers[0], team['all'][1] is me") == "(True, True)"
    assert bo.execute("team['lead'].plan").error.kind == "Refused"
    assert bo.execute("team['lead'].give(me, 1)").error.kind == "Refused"


def test_between_runtimes_an_entity_is_copied(ada, other):
    far = other.session("far")
    handoff(ada, far, "me", Farmer, to="visitor")
    assert run(far, "visitor.name, visitor.coins") == "('ada', 10)"


@pytest.fixture(scope="module")
def local():
    with Runtime("inline") as runtime:
        yield runtime.session("giver"), runtime.session("taker")


TABLE = pd.DataFrame(
    {
        "id": [1, 2],
        "unit price": [1.5, None],
        "kind": pd.Categorical(["a", "b"]),
        "day": pd.to_datetime(["2026-01-01", None]),
    }
)


def table(*names, **types):
    return Annotated[pd.DataFrame, Columns(*names, **types)]


def edited(model, **fields):
    for name, value in fields.items():
        setattr(model, name, value)
    return model


@pytest.mark.parametrize(
    ("value", "kind", "complaint"),
    [
        ({"a": [1]}, dict[str, list[int]], None),
        ({"a": ["1"]}, dict[str, list[int]], "valid integer"),
        (True, int, "must be int"),
        (Order("tea", [1]), Order, None),
        (Order("tea", ["1"]), Order, r"Order.counts that must be list\[int\]"),
        ([Order(5, [])], list[Order], "Order.item that must be str"),
        ({"item": "tea", "counts": []}, Order, "must be Order, not dict"),
        (Invoice(total=1, orders=[Order("tea", [1])]), Invoice, None),
        (edited(Invoice(total=1), total="much"), Invoice, "Invoice.total that must be float"),
        (edited(Invoice(total=1), orders=[Order(5, [])]), Invoice, "Order.item"),
        (TABLE, table({"unit price": float}, id=float, kind=str, day=datetime.datetime), None),
        (TABLE, table("id", kind="category"), None),
        (TABLE, table("id", "price"), "no column 'price'; it has .*unit price"),
        (TABLE, table({"unit price": int}), "'unit price' is float64, not int"),
        ({"x": TABLE}, dict[str, table(id=str)], "'id' is int64, not str"),
        (TABLE[["id", "id"]], table("id"), "2 columns named 'id'"),
        (TABLE.id, table("id"), "must be DataFrame with Columns.'id'., not Series"),
    ],
)
def test_types_are_checked_throughout(local, value, kind, complaint):
    local[0].inject("value", value)
    if complaint is None:
        assert type(local[1].retrieve(handoff(*local, "value", kind))) is type(value)
    else:
        with pytest.raises(WrongType, match=complaint):
            handoff(*local, "value", kind)


@pytest.mark.parametrize(
    "verdict", [None, False, np.False_, 0, "", 0.9, np.float32(0.9), 3, (False, "why"), ["a fault"]]
)
def test_a_check_passes_only_by_saying_so(local, verdict):
    local[0].inject("value", 1)
    with pytest.raises(CheckFailed):
        handoff(*local, "value", check=lambda value: verdict)


def test_an_async_check_does_not_pass_unasked(local):
    async def never(value):
        return False

    local[0].inject("value", 1)
    with pytest.raises(CheckFailed, match="returned a coroutine"):
        handoff(*local, "value", check=never)
    handoff(*local, "value", check=lambda value: np.True_)


@pytest.mark.parametrize("edit", ["lot.count = -1", "del lot.table['a']"])
def test_a_models_bounds_and_columns_hold_after_an_edit(local, edit):
    class Lot(pydantic.BaseModel, arbitrary_types_allowed=True):
        count: int = pydantic.Field(gt=0)
        table: Annotated[pd.DataFrame, Columns("a")]
        tags: Annotated[list[str], pydantic.BeforeValidator(str.split)]

    local[0].inject("lot", Lot(count=1, table=pd.DataFrame({"a": [1]}), tags="x y"))
    handoff(*local, "lot", Lot)
    assert local[0].execute(edit).ok
    with pytest.raises(WrongType, match=r"greater than 0|no column 'a'"):
        handoff(*local, "lot", Lot)


def test_a_numpy_number_arrives_as_the_plain_one_that_was_asked_for(local):
    local[0].inject("total", TABLE.id.sum())
    assert repr(local[1].retrieve(handoff(*local, "total", int))) == "3"


def test_mistaken_arguments_are_named(local):
    for call, message in [
        (lambda: handoff("giver", local[1], "x"), "sender must be an Agent or a Session"),
        (lambda: handoff(*local, "x", "int"), "kind must be a type"),
        (lambda: handoff(*local, "x", check=True), "check must be a function"),
        (lambda: handoff(*local, "x", to="no good"), "cannot be a variable's name"),
        (lambda: Columns(price=list), "cannot be a"),
        (lambda: Columns(["a"]), "names and mappings"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_the_receiving_agent_is_shown_the_object():
    with Runtime("inline") as runtime:
        model = ScriptedModel(["Seen."])
        cleaner, trainer = (Agent(name, model=model, runtime=runtime) for name in "ab")
        cleaner.session.inject("clean", TABLE)
        handoff(cleaner, trainer, "clean", pd.DataFrame, description="No impossible rows")
        trainer.run("Look")
    assert "clean: DataFrame  # shape (2, 4)" in model.requests[0].messages[0].content
    assert "No impossible rows" in model.requests[0].messages[0].content


def test_code_needs_trust_to_enter_this_process_and_gains_no_imports_or_rights(local):
    with Runtime("process", packages=["os"]) as wide, Runtime("process") as narrow:
        giver, taker = wide.session("giver", admin=True), narrow.session("taker")
        run(giver, "import os\ndef pid(): return os.getpid()\ndef rob(f): f.coins = 0")
        with pytest.raises(UsageError, match="cannot enter an inline runtime.*trust=True"):
            handoff(giver, local[1], "pid")
        handoff(giver, local[1], "pid", trust=True)
        assert run(local[1], "pid()") == str(os.getpid())
        with pytest.raises(UsageError, match="uses os, which the receiver may not import"):
            handoff(giver, taker, "pid")
        narrow.inject("village", Village(farmers=[Farmer(name="ada")]))
        handoff(giver, taker, "rob")
        narrow._client.engine.checkpoint()
        os.kill(narrow._client.engine.backend._kernel.process.pid, signal.SIGKILL)
        assert narrow.execute("taker = 1").ok or narrow.execute("taker = 1").ok
        assert taker.execute("rob(village.farmers[0])").error.kind == "Refused"


def test_a_check_that_never_ends_is_stopped():
    with Runtime("process", limits=Limits(time=0.2)) as runtime:
        giver, taker = runtime.session("giver", x=1), runtime.session("taker")
        with pytest.raises(UsageError, match="giver's x was not handed over.*time limit"):
            handoff(giver, taker, "x", check=lambda x: threading.Event().wait())


def test_between_ray_runtimes_the_bytes_stay_out_of_the_driver_even_in_a_recovery(monkeypatch):
    with Runtime("ray", packages=["numpy"]) as one, Runtime("ray") as two:
        giver, taker = one.session("giver"), two.session("taker")
        for runtime in (one, two):
            runtime._client.engine.automatic_checkpoints = False
        run(giver, "import numpy; big = numpy.arange(2_000_000)")
        sizes = []

        def measured(function):
            def call(*args):
                result = function(*args)
                sizes.append(len(result if isinstance(result, bytes) else args[0]))
                return result

            return call

        for name in ("encode", "decode_outcome"):
            monkeypatch.setattr(protocol, name, measured(getattr(protocol, name)))
        handoff(giver, taker, "big", np.ndarray, check=lambda big: len(big) == 2_000_000)
        one.close()
        backend = two._client.engine.backend
        assert isinstance(backend, ray_actor.RayBackend)
        backend._ray.kill(backend._actor)
        assert run(taker, "int(big[-1])") == "1999999"
        assert sizes and max(sizes) < 100_000


def test_a_lasting_runtime_keeps_what_was_handed_to_it(local):
    local[0].inject("order", Order("tea", [1]))
    with Runtime("process", path="kept.db") as runtime:
        handoff(local[0], runtime.session("a"), "order", Order)
        handoff(runtime.session("a"), runtime.session("b"), "order", Order)
        runtime._client.engine.checkpoint_at_rest = lambda: None
    with Runtime("process", path="kept.db") as runtime:
        assert runtime.session("b").retrieve("order") == Order("tea", [1])
