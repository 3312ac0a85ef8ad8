"""Objects and their classes go into a runtime and come back, on every backend."""

import dataclasses
import datetime
import enum
import importlib
import shutil
import sys
import threading

import numpy as np
import pandas as pd
import pytest
from sample_worlds import Farmer, Village

from townsim import Entity, Runtime, UsageError, WrongType, action


def test_retrieve_gives_a_native_copy_of_an_entity(shared, village):
    copy = shared.retrieve("village", Village)
    assert (type(copy), type(copy.farmers), type(copy.farmers[0])) == (Village, list, Farmer)
    assert copy.farmers[0].world is copy
    copy.farmers[0].give(copy.farmers[1], 1)
    assert (copy.farmers[0].coins, village.farmers[0].coins) == (9, 10)


def test_retrieve_checks_the_type(shared, village):
    assert len(shared.retrieve(village.farmers, list[Farmer])) == 2
    with pytest.raises(WrongType, match="village must be Farmer, not Village"):
        shared.retrieve("village", Farmer)
    with pytest.raises(WrongType, match=r"must be dict\[str, str\]"):
        shared.retrieve(village.prices, dict[str, str])


def test_retrieving_an_unknown_name_lists_the_known_ones(shared, village):
    with pytest.raises(UsageError, match="no variable 'vilage'.*village"):
        shared.retrieve("vilage")


@pytest.mark.parametrize("order", [("alice", "village"), ("village", "alice")])
def test_an_entity_injected_twice_is_one_object(shared, order):
    alice = Farmer(name="alice")
    objects = {"alice": alice, "village": Village(farmers=[alice])}
    shared.inject(order[0], objects[order[0]])
    shared.inject("group", [alice])[0].coins = 3
    shared.inject(order[1], objects[order[1]])
    assert shared.execute("alice is village.farmers[0] is group[0], alice.coins").output == (
        "(True, 3)\n"
    )


def test_a_second_world_is_refused(shared, village):
    with pytest.raises(UsageError, match="one World"):
        shared.inject("other", Village())


def test_an_array_is_writable_on_both_sides(shared):
    grid = shared.inject("grid", np.zeros(3))
    assert shared.execute("grid[0] = 1").ok
    grid[1] = 2
    grid += 1
    back = shared.retrieve("grid", np.ndarray)
    back[2] = 9
    assert back.tolist() == [2, 3, 9]
    assert grid[1] == 3


def test_a_data_frame_goes_in_and_a_new_one_comes_out(shared, ada):
    sales = shared.inject("sales", pd.DataFrame({"month": [1, 1, 2], "eggs": [3, 4, 5]}))
    assert ada.execute("sales.loc[0, 'eggs'] = 6\ntotals = sales.groupby('month').sum()").ok
    assert ada.retrieve("totals", pd.DataFrame)["eggs"].tolist() == [10, 5]
    assert (tuple(sales.shape), sales["eggs"].max()) == ((3, 2), 6)


def test_classes_from_inside_a_function_come_back_as_themselves(shared, ada):
    class Mood(enum.Enum):
        CALM = "calm"
        CROSS = "cross"

    @dataclasses.dataclass
    class Egg:
        size: int

    class Hen(Entity):
        mood: Mood = Mood.CALM
        hatched: datetime.date = datetime.date(2020, 1, 2)
        tags: set[str] = {"brown"}

        @action
        def tease(self, mood: Mood) -> None:
            self.mood = mood

    before = dict(vars(Hen)), Egg.__init__
    hen = shared.inject("hen", Hen())
    shared.inject("egg", Egg(1))
    shared.inject("Egg", Egg)
    assert ada.execute("hen.tease('cross'); laid = Egg(2); isinstance(egg, Egg)").output == "True\n"
    back = shared.retrieve("hen", Hen)
    assert (back.mood, back.hatched.year, back.tags) == (Mood.CROSS, 2020, {"brown"})
    assert hen.mood is Mood.CROSS
    assert ada.retrieve("laid", Egg) == Egg(2)
    assert (dict(vars(Hen)), Egg.__init__) == before


def test_a_local_module_may_be_deleted_after_injection(backend, shared, tmp_path, monkeypatch):
    name, folder = f"orchard_{backend}", tmp_path / "code"
    folder.mkdir()
    (folder / f"{name}_rules.py").write_text("YIELD = 7\n")
    (folder / f"{name}.py").write_text(
        f"from townsim import Entity, action\nimport {name}_rules\n"
        "class Tree(Entity):\n    apples: int = 0\n"
        f"    @action\n    def grow(self):\n        self.apples += {name}_rules.YIELD\n"
    )
    monkeypatch.syspath_prepend(folder)
    module = importlib.import_module(name)
    shared.inject("tree", module.Tree())
    shutil.rmtree(folder)
    assert shared.execute("tree.grow()\nisinstance(tree, Tree)").output == "True\n"
    assert shared.retrieve("tree", module.Tree).apples == 7
    assert sys.modules[name] is module


def test_functions_travel_both_ways(shared, ada):
    rate = 3
    shared.inject("tax", lambda coins: coins * rate)
    ada.execute("extra = 1\ndef total(coins): return tax(coins) + extra + math.floor(0.5)")
    assert ada.execute("total(2)").output == "7\n"
    assert ada.retrieve("total", trust=True)(3) == 10


def test_an_instance_of_a_cells_class_can_be_retrieved(ada):
    ada.execute("class Tally:\n    n = 2\n    def twice(self): return 2 * self.n\ntally = Tally()")
    assert ada.retrieve("tally", trust=True).twice() == 4


def test_an_object_that_cannot_travel_is_named(backend, shared, ada):
    holder = {"lock": threading.Lock()}
    ada.execute("lazy = (i for i in range(3))")
    if backend == "inline":
        shared.inject("holder", holder)
        assert shared.retrieve("holder") is holder
    else:
        with pytest.raises(UsageError, match=r"holder cannot be sent.*lock.*bridge\(\)"):
            shared.inject("holder", holder)
        with pytest.raises(UsageError, match="lazy cannot be retrieved"):
            ada.retrieve("lazy")
    assert ada.execute("next(lazy)").output == "0\n"


def test_code_that_cannot_travel_does_not_spoil_the_next_injection():
    lock = threading.Lock()

    def helper():
        return lock

    class Guard:
        def hold(self):
            return helper()

    with Runtime("process") as runtime:
        for unsendable in (lambda: helper(), Guard()):
            with pytest.raises(UsageError, match="cannot be sent.*lock"):
                runtime.inject("guard", unsendable)
            assert runtime.inject("double", lambda n: 2 * n)(2) == 4


def test_an_inline_runtime_gives_the_hosts_entities_back_when_it_closes():
    village = Village(farmers=[Farmer(name="ada")])
    with Runtime("inline") as runtime:
        runtime.inject("village", village).farmers[0].coins = 4
        assert village.farmers[0].coins == 4
    village.farmers[0].coins += 1
    assert (type(village.farmers), village.farmers[0].coins) == (list, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "rey"}, "Choose from: ray, process, inline"),
        ({"backend": "inline", "address": "127.0.0.1:1"}, "for the ray backend"),
        ({"backend": "inline", "seed": "1"}, "whole number"),
        ({"backend": "inline", "limits": 5}, "must be a Limits"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Runtime(**options)
