"""Defining entities, and using them outside a runtime."""

from __future__ import annotations

import copy
import dataclasses
import enum
import gc
import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import pytest
from state_worlds import Farmer, Notice, Village

import townsim
from townsim import (
    Character,
    Entity,
    Guard,
    Refused,
    Runtime,
    UsageError,
    WorldError,
    action,
    private,
)


def make_shop():
    class Size(enum.Enum):
        BIG = "big"

    class Greeter:
        @action
        def greet(self, whom: Customer) -> str:
            return f"Hello, {whom.name}"

    class Shop(Entity, Greeter):
        PRICES: ClassVar[dict[str, int]] = {"egg": 1}
        stock: list[str] = dataclasses.field(default_factory=lambda: ["egg"])
        secret: int = private(default=1)
        sign: str = dataclasses.field(init=False)

        def __post_init__(self):
            self.sign = f"{len(self.stock)} for sale"

        @action
        def sell(self, to: Customer, size: Size) -> None:
            to.bag.append(self.stock.pop())

    class Bakery(Shop):
        secret = 2
        stock = ["bun", "loaf"]

        @action
        def sell(self, to: Customer, size: Size) -> None:
            super().sell(to, size)
            to.bag.append("napkin")

    class Customer(Character):
        bag: list[str] = []

    return Shop, Bakery, Customer


def test_classes_from_inside_a_function_work_with_inheritance_and_postponed_annotations(rt):
    shop, bakery, customer = make_shop()
    others = make_shop()
    gc.collect()
    rt.inject("shop", bakery())
    ada = rt.session("ada", me=customer(name="ada"), Shop=shop, other=others[2](name="cy"))
    result = ada.execute("shop.sell(me, 'big'); me.bag, shop.sign")
    assert (result.error, result.output) == (None, "(['loaf', 'napkin'], '2 for sale')\n")
    assert "must be Customer" in ada.execute("shop.sell(other, 'big')").error
    assert "is private" in ada.execute("shop.secret").error
    assert "has its own sell" in ada.execute("Shop.sell(shop, me, 'big')").error
    assert "constant of its class" in ada.execute("shop.PRICES['egg'] = 0").error
    assert not ada.execute("vars(shop)['sell'] = None").ok


def test_an_action_can_come_from_a_plain_mixin(rt):
    shop, _, customer = make_shop()
    ada = rt.session("ada", me=customer(name="ada"), shop=shop())
    assert ada.execute("print(shop.greet(me))").output == "Hello, ada\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = private(default=1)", "needs a type annotation"),
        ("x: int = private", "must call private"),
        ("x: list = private(default=[], default_factory=list)", "not both"),
        ("tick: int = 5", "kept by townsim"),
        ("world: int = 5", "kept by townsim"),
        ("done: bool = False", "both a field and a method"),
        ("vote: str = ''\n  @action\n  def vote(self): pass", "both a field and a method"),
        ("def __eq__(self, other): return True", "equals only itself"),
        ("@action\n  async def go(self): pass", "no async"),
        ("@action\n  def go(self): yield", "no yield"),
        ("@action\n  def go(): pass", "needs self"),
        ("@action(when=True)\n  def go(self): pass", "must be a function"),
        ("@action(options={'x': list})\n  def go(self): pass", "no parameter of go"),
        ("@action('go')\n  def go(self): pass", "keyword options only"),
        ("@law\n  def holds(self, x): pass", "must take only self"),
        ("@law(every='day')\n  def holds(self): pass", "every="),
        ("x: int = 0\nimport dataclasses; dataclasses.dataclass(Bad)", "needs no @dataclass"),
    ],
)
def test_a_mistake_in_a_class_is_explained(body, message):
    with pytest.raises(WorldError, match=message):
        exec(f"from townsim import World, action, law, private\nclass Bad(World):\n  {body}", {})


def test_an_annotation_that_names_nothing_is_explained(stage):
    class Well(Entity):
        @action
        def draw(self, into: Bucket) -> None:  # noqa: F821
            pass

    stage.rt.inject("well", Well())
    assert "into in draw cannot be understood" in stage.fail("well.draw(1)", stage.ada)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Farmer("ada"), "keyword arguments only"),
        (lambda: Farmer(), "needs a value for name"),
        (lambda: Farmer(name="ada", coin=1), "Did you mean coins?"),
        (lambda: setattr(Farmer(name="ada"), "mood", 1), "has no field mood"),
    ],
)
def test_a_mistake_in_making_an_entity_is_explained(make, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        make()


def test_outside_a_runtime_an_entity_is_an_ordinary_object():
    ada, bob = Farmer(name="ada"), Farmer(name="bob", plan="sow")
    ada.give(bob, 3)
    ada.tools["hoe"].append(2)
    ada.diary.append(ada)
    assert (ada.coins, bob.plan, bob.tools, type(ada.hens)) == (7, "sow", {"hoe": [1]}, list)
    for twin in (copy.deepcopy(ada), pickle.loads(pickle.dumps(ada))):
        assert (twin.coins, twin.diary[1]) == (7, twin)
        assert twin != ada
    with pytest.raises(UsageError, match="not in a runtime"):
        ada.post("hi")


def test_an_entity_lent_to_an_inline_runtime_is_guarded_until_it_closes():
    village = Village(notices=[Notice(text="hi")])
    with Runtime("inline", guard=Guard(rules=())) as rt:
        rt.inject("village", village).weather = "rain"
        with pytest.raises(Refused, match="belongs to a runtime"):
            village.notices.clear()
    village.notices.clear()
    assert (village.weather, village.notices, type(village.notices)) == ("rain", [], list)


TYPED = """
from dataclasses import field
from townsim import Character, World, action, caller, private

class Farmer(Character):
    world: "Village" = field(init=False)
    coins: int = 10
    plan: str = private(default="")
    diary: list[str] = private(default_factory=list)
    pin: int = private()
    mood: str = private(default=0)  # wrong

    @action(when=lambda self: self.coins > 0)
    def give(self, coins: int) -> None:
        caller(Farmer).coins += coins
        self.world.weather = 1  # wrong

class Village(World):
    weather: str = "clear"

Village(weather="rain").tick + Farmer(name="ada", pin=1, plan="sow").coins
Farmer(name="ada")  # wrong
Farmer(name="ada", pin=1, coins="ten")  # wrong
Farmer(name="ada", pin=1, coin=1)  # wrong
Farmer("ada", pin=1)  # wrong
Farmer(name="ada", pin=1).give("one")  # wrong
Village(weather=1)  # wrong
"""


@pytest.mark.skipif(find_spec("mypy") is None, reason="mypy is in the dev extra")
def test_mypy_understands_fields_private_and_actions(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    # Only the entities' own package is followed, which keeps this quick.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = True\nmypy_path = {Path(townsim.__file__).parent.parent}\n"
        "follow_imports = skip\n[mypy-townsim,townsim.state.*]\nfollow_imports = silent\n"
    )
    command = [sys.executable, "-m", "mypy", "typed.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    flagged = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    wrong = {number for number, line in enumerate(TYPED.split("\n"), 1) if "# wrong" in line}
    assert flagged == wrong, report
    exec(TYPED.partition('Farmer(name="ada")')[0], {})
