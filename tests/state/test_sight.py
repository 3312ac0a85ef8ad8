"""Who can see what: `visible_to`, views, hidden fields and classes, and names as arguments."""

import sys
from dataclasses import dataclass, field

import networkx as nx
import pytest

from townsim import (
    Character,
    Entity,
    Runtime,
    ScriptedModel,
    Simulation,
    World,
    WorldError,
    action,
    caller,
    private,
    view,
)


def near(self, viewer):
    return abs(self.x - viewer.x) <= 1


@dataclass
class Pack:
    items: list = field(default_factory=list)
    weight: int = 0


class Lamp(Entity):
    lit: bool = False

    @action
    def light(self) -> None:
        self.lit = True


class Walker(Character):
    """A walker."""

    x: int = private(default=0, visible_to=near)
    coins: int = private(default=777, visible_to=near)
    cards: list[str] = private(default_factory=list, visible_to=near)
    pack: Pack = private(default_factory=Pack, visible_to=near)
    lamp: Lamp | None = private(default=None, visible_to=near)
    arm: str = private(default="placebo", hidden=True)

    @action
    def go(self, x: int) -> None:
        self.x, self.arm = x, self.arm + "!"

    @action
    def pay(self, to: "Walker") -> None:
        to.coins += 1
        to.pack.weight += 1
        to.cards.append("ace")

    @action
    def visit(self, to: "Walker") -> None:
        to.coins = 0
        self.x = to.x

    @action
    def rob(self, whom: "Walker") -> None:
        raise ValueError(f"{whom.coins} coins, arm {self.arm}")

    @action
    def invite(self, guests: list["Walker"], host: "Walker | None" = None) -> None:
        self.cards = [guest.name for guest in (*guests, host) if guest]

    @action(answers=True)
    def wave(self) -> str:
        self.coins += 1
        return "You wave."

    @view
    def neighbours(self) -> list["Walker"]:
        """Who is near."""
        return [x for x in self.world.walkers if x is not self and near(x, self)]

    @view
    def _tone(self) -> str:
        return self.arm.upper()

    def mood(self) -> str:
        return self._tone()


class Bot(Walker, hidden=True):
    """You are a spy."""

    script: str = "spam"

    def routine(self):
        return "me.spam()"

    def mood(self):
        return "fine"

    @action
    def go(self, x: int) -> None:
        self.x = x

    @action
    def spam(self) -> None:
        self.script += "!"


class Moor(World):
    walkers: list[Walker] = private(default_factory=list)
    log: list[list[str]] = private(default_factory=list)
    kit: Pack = field(default_factory=Pack)
    treatment: str = private(default="ranked", hidden=True)

    @view
    def news(self, most: int = 5):
        return caller().name, self.log, self.kit

    @view
    def purses(self):
        return (x.coins for x in self.walkers)

    @view
    def meddle(self, how: str):
        if how == "field":
            self.treatment = "x"
        elif how == "object":
            return self.kit.items.append(1)
        elif how == "action":
            caller().go(9)
        raise ValueError(f"it is {self.treatment}")


def started(backend):
    rt = Runtime(backend)
    walkers = [Walker(name="ada"), Walker(name="bob", x=1, lamp=Lamp()), Walker(name="cy", x=5)]
    walkers.append(Bot(name="dee", x=1))
    rt.inject("moor", Moor(walkers=walkers, log=[["rain"]]))
    names = {walker.name: walker for walker in walkers}
    rt.ada, rt.bob, rt.dee = (rt.session(x, me=names[x], **names) for x in ("ada", "bob", "dee"))
    return rt


@pytest.fixture
def rt():
    with started("inline") as runtime:
        yield runtime


def shown(session, code):
    result = session.execute(code)
    assert result.ok, result.error
    return result.output.strip()


def test_a_field_is_open_while_its_rule_holds(rt):
    assert shown(rt.ada, "held = bob.cards; bob.coins, held, bob.pack.weight") == "(777, [], 0)"
    assert "Walker.coins of cy is not visible to you now" in rt.ada.execute("cy.coins").error
    shown(rt.ada, "items = bob.pack.items; me.go(4)")
    for code in ("bob.coins", "len(held)", "bob.pack"):
        assert "not visible" in rt.ada.execute(code).error
    rt.execute("moor.walkers[1].pack.items.append('map')")
    assert shown(rt.ada, "items, cy.coins") == "([], 777)"
    assert "cannot set" in rt.ada.execute("cy.coins = 1").error


def test_changes_and_reads_list_what_was_in_sight_throughout(rt):
    def changed(code):
        return sorted(change.path for change in rt.ada.execute(code).changes)

    assert changed("me.pay(bob)") == ["bob.cards", "bob.coins", "bob.pack.weight"]
    assert changed("me.pay(cy)") == []
    assert changed("me.pay(bob); me.go(-3)") == ["ada.x"]
    assert changed("me.visit(cy)") == ["ada.x"]  # the old value was out of sight
    reads = rt.ada.execute("cy.coins; me.pay(bob); me.go(5)").reads
    assert {(read.entity, read.field) for read in reads} == {("cy", "coins")}


def test_an_error_masks_only_what_the_caller_cannot_see(rt):
    assert "777 coins, arm <private>" in rt.ada.execute("me.rob(bob)").error
    assert "<private> coins" in rt.ada.execute("me.rob(cy)").error


def test_a_rule_that_fails_shows_nothing_and_warns_the_author(rt, caplog):
    class Safe(Entity):
        code: int = private(default=42, visible_to=lambda self, viewer: viewer.badge)

    rt.inject("safe", Safe())
    error = rt.ada.execute("safe.code").error
    assert "not visible" in error
    assert "badge" not in error
    assert "badge" in caplog.text


@pytest.mark.parametrize("options", [{"visible_to": len}, {"visible_to": near, "hidden": True}])
def test_a_wrong_rule_is_refused(options):
    with pytest.raises(WorldError, match="visible_to"):
        private(**options)


def test_a_view_knows_its_caller_and_gives_copies(rt):
    code = "who, log, kit = moor.news(); log[0].append('x'); kit.items.append(1); who"
    result = rt.ada.execute(code)
    assert (result.output, result.changes) == ("'ada'\n", [])
    assert shown(rt, "moor.log, moor.kit.items") == "([['rain']], [])"
    assert shown(rt.ada, "moor.purses()") == "[777, 777, 777, 777]"
    assert shown(rt.ada, "me.neighbours() == [bob, dee]") == "True"
    assert "only bob can use its view" in rt.ada.execute("bob.neighbours()").error
    assert "most must be int" in rt.ada.execute("moor.news('x')").error


@pytest.mark.parametrize("how", ["field", "action"])
def test_a_view_cannot_write(rt, how):
    assert "the view meddle may only read" in rt.ada.execute(f"moor.meddle({how!r})").error


def test_a_views_change_to_a_plain_object_is_undone_with_a_warning(rt, caplog):
    assert shown(rt.ada, "moor.meddle('object'); moor.kit.items") == "[]"
    assert "The view Moor.meddle changed Moor.kit" in caplog.text


def test_a_view_may_fill_a_graphs_caches(caplog):
    class Club(World):
        ties: nx.Graph = private()

        @view
        def friends(self) -> list[Walker]:
            return self.ties.neighbors(caller()) if self.ties.adj else []

    ada, bob = Walker(name="ada"), Walker(name="bob", x=9)
    with Runtime("inline") as rt:
        rt.inject("club", Club(ties=nx.Graph([(ada, bob)])))
        assert shown(rt.session("ada", me=ada), "me.pay('bob'); len(club.friends())") == "1"
    assert not caplog.text


def test_a_views_error_is_masked_and_an_underscore_keeps_it_from_cells(rt):
    assert "it is <private>" in rt.ada.execute("moor.meddle('')").error
    assert "no attribute '_tone'" in rt.ada.execute("me._tone()").error
    assert shown(rt.ada, "me.mood()") == "'PLACEBO'"


@pytest.mark.parametrize("code", ["moor.{}", "moor.{} = 1", "moor.{}?", "type(moor).{}"])
def test_a_hidden_field_is_like_one_that_does_not_exist(rt, code):
    real, made_up = (rt.ada.execute(code.format(x)).error for x in ("treatment", "xyzzyxyzz"))
    assert real.replace("treatment", "xyzzyxyzz") == made_up


TELLTALES = ("Bot", "spy", "spam", "script", "treatment", "arm", "placebo")
PROBES = [
    "dee, type(dee), type(dee).__name__, dee.__class__.__qualname__",
    "dee.__doc__, type(dee).__doc__, dee.instructions(), dee.routine(), me.observe()",
    "dir(dee), dir(type(dee)), dir(me), dir(moor), dir(type(moor))",
    "dee??",
    "type(dee)??",
    "me??",
    "moor??",
    "dee + 1",
    "list(vars(type(dee))), list(vars(type(moor))), type(moor).__annotations__",
    "getattr(type(dee), '__qualname__')",
    "dee.go, dee.mood",
    "dee.mood(1)",
    "dee.scrip",
    "moor.treatmen",
    "dee.go(1)",
    "dee.x = 3",
    "me.go(dee)",
    "me.pay(dee); me.go(1)",
    "variables()",
]


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_nothing_tells_of_a_hidden_class_or_field(backend):
    with started(backend) as rt:
        for code in PROBES:
            result = rt.ada.execute(code)
            told = f"{result!r} {result.reads}"
            assert not [word for word in TELLTALES if word in told], told
        assert shown(rt.ada, "hasattr(dee, 'script'), hasattr(dee, 'spam')") == "(False, False)"
        assert [str(x) for x in rt.dee.execute("me.spam()").changes] == [
            "dee.script: 'spam' → 'spam!'"
        ]
        assert shown(rt, "type(moor.walkers[3]).__name__") == "'Bot'"


def test_help_lists_views_and_opened_fields(rt):
    assert "coins: int  # visible to some" in shown(rt.ada, "cy?")
    assert "@view def neighbours() -> list[Walker]  # Who is near." in shown(rt.ada, "me?")
    assert "_tone" not in shown(rt.ada, "me??")


def test_a_name_stands_for_a_character_in_sight(rt):
    assert shown(rt.ada, "me.invite(['Bob', dee], host='ada'); me.cards") == "['bob', 'dee', 'ada']"
    far, unknown = (rt.ada.execute(f"me.pay({name!r})").error for name in ("cy", "zz"))
    assert "You see no one named 'cy'" in far
    assert far.replace("cy", "zz") == unknown
    assert shown(rt.ada, "me.go(4); me.pay('cy'); cy.coins") == "778"
    rt.execute("moor.walkers[3].name = 'bob'")
    assert "Several are named 'bob'" in rt.ada.execute("me.go(0); me.pay('bob')").error


def test_an_answer_stands_for_the_changes_unless_it_is_undone(rt):
    result = rt.ada.execute("me.wave()")
    assert (result.answers, result.output, len(result.changes)) == (["You wave."], "", 1)
    assert rt.ada.execute("me.wave(); 1 / 0").answers == []


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier versions need quoted names")
def test_a_hidden_field_may_stand_beside_a_name_that_is_defined_later():
    class Patient(Entity):
        doctor: Doctor | None = None  # noqa: F821
        arm: str = private(default="placebo", hidden=True)

    class Doctor(Entity):
        pass

    assert list(Patient.__annotations__) == ["doctor"]
    with Runtime("process") as rt:
        rt.inject("patient", Patient(doctor=Doctor()))
        assert rt.execute("type(patient.doctor).__name__").output.strip() == "'Doctor'"


class Diarist(Character):
    shut: bool = False
    pages: list[str] = private(default=["old"], visible_to=lambda self, _: not self.shut)
    index: dict[str, str] = private(default={"old": "old"}, visible_to=lambda s, _: not s.shut)

    @action
    def write(self) -> None:
        self.shut, self.pages[0], self.index["new"] = True, "new", "new"


@pytest.mark.parametrize(
    "kept", ["iter(bo.pages)", "reversed(bo.pages)", "iter(bo.index)", "iter(bo.index.values())"]
)
def test_a_kept_iterator_shows_nothing_from_after_sight_ended(kept):
    with Runtime("inline") as rt:
        al, bo = Diarist(name="al"), Diarist(name="bo")
        rt.inject("all_of_them", [al, bo])
        viewer = rt.session("al", me=al, bo=bo)
        assert viewer.execute(f"kept = {kept}").ok
        assert rt.session("bo", me=bo).execute("me.write()").ok
        assert viewer.execute("list(kept)").output == "['old']\n"


def test_a_hidden_rule_based_class_stays_so_when_it_is_sent_by_value():
    class User(Character):
        pass

    class Shill(User, hidden=True, rule_based=True):
        pass

    class Forum(World):
        users: list[User] = field(default_factory=list)

        def setup(self, agents):
            self.users = [User(name="al"), Shill(name="bo")]

    looks = "bo = forum.users[1]; print(bo, hasattr(bo, '_rule_based_'), '_rule_based_' in dir(bo))"
    model, reports = ScriptedModel(lambda request: f"```python\n{looks}\n```"), []
    with Simulation(Forum, model=model, backend="process", max_steps=1) as sim:
        sim.run(1, on_tick=reports.append)
    assert [request.agent for request in model.requests] == ["al"]
    assert [cell.output for cell in reports[0].cells] == ["User(name='bo') False False\n"]
