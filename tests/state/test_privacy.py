"""A private field appears in nothing that is shown to anyone else."""

import pytest
from state_worlds import Farmer, Village

from townsim import ScriptedModel, Simulation, action, caller, private


@pytest.mark.parametrize(
    "code",
    [
        "bob.plan",
        "bob.diary",
        "bob.wealth",
        "getattr(bob, 'plan', None)",
        "'{0.plan}'.format(bob)",
        "import operator; list(map(operator.attrgetter('plan'), village.farmers))",
        "village.stall.call(lambda: bob.plan)",
        "import functools; village.stall.call(functools.partial(getattr, bob, 'plan'))",
        "import contextvars; contextvars.Context().run(getattr, bob, 'plan')",
        "match bob:\n  case object(plan=plan): print(plan)",
    ],
)
def test_another_character_cannot_read_it(stage, code):
    error = stage.fail(code, stage.ada)
    assert error.kind == "Refused"
    assert "is private" in error
    assert "poach" not in error


@pytest.mark.parametrize(
    "use", ["page", "len(page)", "page[0]", "'x' in page", "page == []", "[*page]", "page + []"]
)
def test_a_private_container_is_closed_however_it_was_reached(stage, use):
    stage.rt.inject("shelf", [])
    stage.do("shelf.append(me.diary[0])", stage.bob)
    assert "is private" in stage.fail(f"page = shelf[0]; {use}", stage.ada)
    stage.do(f"page = shelf[0]; {use}", stage.bob)


def test_reprs_leave_it_out_even_for_the_owner(stage):
    for session in (stage.ada, stage.bob, stage.rt):
        shown = stage.do("print(village.farmers, village, f'{village.farmers[1]!r}')", session)
        assert "coins=10" in shown
        assert not any(secret in shown for secret in ("poach", "4321", "diary"))


def test_change_and_read_lists_show_only_ones_own(stage):
    result = stage.ada.execute("me.tip(bob)")
    assert [str(change) for change in result.changes] == ["ada.savings: 0 → -1"]
    assert [read.entity for read in result.reads if read.field == "savings"] == ["ada"]
    assert len(stage.rt.execute("ada.tip(bob)").changes) == 2


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        ("'poach hens'", "poach"),
        ("987.5", "987"),
        ("{'bid': [987]}", "987"),
        ("Offer(987.0, Crop.OATS)", "987"),
        ("Crop.OATS", "OATS"),
        ("Basket([987])", "987"),
        ("numpy.array([987])", "987"),
        ("numpy.arange(90_988)", "90987"),
        ("pandas.DataFrame({'bid': [987]})", "987"),
    ],
)
def test_an_actions_error_masks_the_private_values_that_it_read(stage, value, secret):
    stage.do(f"import numpy, pandas; from state_worlds import *; bob.plan = {value}")
    error = stage.fail("me.spy(bob, 'plan')", stage.ada)
    assert error.startswith("ValueError: it is")
    assert secret not in error
    assert "4322" not in error
    caught = "try: me.spy(bob, 'plan')\nexcept ValueError as e: print(e.args, e.__context__)"
    assert secret not in stage.do(caught, stage.ada)
    assert secret in stage.fail("me.spy(me, 'plan')", stage.bob)


def test_a_value_is_masked_even_after_the_action_has_replaced_it(stage):
    assert "4321" not in stage.fail("me.spy(bob, 'savings')", stage.ada)


def test_a_law_that_raises_does_not_say_why(stage):
    error = stage.fail("me.give(bob, 9)", stage.ada)
    assert error.kind == "LawBroken"
    assert "poach" not in error
    assert "poach" in stage.fail("ada.give(bob, 9)")


class Spy(Farmer):
    plan = "watch"

    def observe(self):
        return self.world.farmers[0].plan


class Meddler(Farmer):
    def observe(self):
        self.coins += 1


class Hamlet(Village):
    frost: int = private(default=987)

    def setup(self, agents):
        self.farmers = [Farmer(name="ada", plan="poach hens"), Farmer(name="bob", plan="sow")]

    @action(when=lambda self: caller(Farmer).name == "ada")
    def preside(self) -> None:
        pass


def test_a_prompt_holds_ones_own_secrets_and_offers_only():
    with Simulation(Hamlet, agents=2, model=ScriptedModel([]), backend="inline") as sim:
        ada, bob = (repr(sim.prompt(name)) for name in ("ada", "bob"))
    assert "sow" in bob
    assert "poach" not in bob
    assert "987" not in bob
    assert ada.count("preside") > bob.count("preside")


@pytest.mark.parametrize(("kind", "problem"), [(Spy, "is private"), (Meddler, "may only read")])
def test_observe_has_its_characters_rights_and_cannot_write(kind, problem):
    with Simulation(Hamlet, agents=2, backend="inline") as sim:
        sim.world.farmers.append(kind(name="cy"))
        reports = []
        sim.run(1, on_tick=reports.append)
    [(name, text)] = reports[0].problems
    assert name == "cy"
    assert problem in text
