import dataclasses
import math
import random
import signal
import statistics
import threading
from random import random as uniform

import numpy as np
import pytest

from townsim import Character, Entity, Runtime, Simulation, World, action, law
from townsim.kernel import dice, world_code
from townsim.kernel.cells import cell

NUMBERS = [0.125]


def shown():
    return str(np.array(NUMBERS))


class Counter(Entity):
    count: int = 0
    held: object = None
    STEPS = (1, 2)

    @action(when=lambda self: self.count < 10)
    def step(self) -> None:
        self.count += math.floor(random.choice(self.STEPS))

    @law
    def is_counted(self) -> bool:
        return self.count >= 0


class ByGlobal(Counter):
    @action
    def show(self) -> str:
        return str(np.array([0.125]))


class ByHelper(Counter):
    @property
    def text(self):
        return shown()


class ByImport(Counter):
    def show(self):
        import numpy

        return str(numpy.array([0.125]))


class ByConstant(Counter):
    ARRAYS = (np.array([0.125]),)


class ByDefault(Counter):
    def show(self, make=np.array):
        return str(make([0.125]))


class Table(Entity):
    rows: list = [np.array([0.125])]


class ByNewField(Counter):
    @action
    def make(self) -> Entity:
        return Table()


class ByMaking(Counter):
    @action
    def make(self) -> Entity:
        return ByGlobal()


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (ByGlobal, "print(it.show())"),
        (ByHelper, "print(it.text)"),
        (ByImport, "print(it.show())"),
        (ByConstant, "print(it.ARRAYS[0])"),
        (ByDefault, "print(it.show())"),
        (ByNewField, "print(it.make().rows[0])"),
        (ByMaking, "print(it.make().show())"),
        (lambda: Counter(held=np.array([0.125])), "print(it.held)"),
        (lambda: Counter(held=(np.array([0.125]),)), "print(it.held[0])"),
    ],
)
def test_a_sessions_options_hold_wherever_an_entity_leads_to_a_library(make, code):
    with Runtime("inline", packages=["numpy"]) as rt:
        rt.inject("it", make())
        ada = rt.session("ada")
        assert ada.execute("import numpy; numpy.set_printoptions(precision=1)").ok
        assert ada.execute(code).output == "[0.1]\n"
        assert rt.session("bo").execute(code).output == "[0.125]\n"


class Token(Entity):
    luck: float = dataclasses.field(default_factory=random.random)


class Steady(Counter):
    """Its own action cannot draw, though others of its class can."""

    @action
    def play(self, by: object = None) -> float:
        return by() if by else self.doubled(0.5)

    def doubled(self, number):
        return math.fabs(2 * number)

    def luck(self):
        return random.random()


def playing(body):
    class Player(Steady):
        @action
        def play(self) -> float:
            return body(self)

        @property
        def lucky(self):
            return self.luck()

    return Player


def by_pattern(player):
    match player:
        case Steady(lucky=number):
            return number


class Moody(Counter):
    @action
    def play(self) -> float:
        return float(self)

    def __float__(self):
        return random.random()


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (playing(lambda self: uniform()), ""),
        (playing(lambda self: self.lucky), ""),
        (playing(lambda self: getattr(self, "kcul"[::-1])()), ""),
        (playing(lambda self: Token().luck), ""),
        (playing(lambda self: statistics.NormalDist().samples(1)[0]), ""),
        (playing(lambda self: float(np.random.random())), ""),
        (playing(by_pattern), ""),
        (Moody, ""),
        (Steady, "random.random"),
    ],
)
def test_an_action_has_its_own_stream_by_whichever_way_it_draws(cls, arguments):
    with Runtime("inline", packages=["numpy"]) as rt:
        rt.inject("it", cls())
        ada = rt.session("ada")
        ada.execute("import numpy")
        code = f"random.seed(1); numpy.random.seed(1); print(it.play({arguments}))"
        assert len({float(ada.execute(code).output) for _ in range(2)}) == 2


def roll():
    return 0.5


class Roller(Counter):
    @action
    def play(self) -> float:
        return roll()


def test_an_action_gets_its_stream_once_a_function_that_it_calls_is_redefined(monkeypatch):
    with Runtime("inline") as rt:
        rt.inject("it", Roller())
        ada, code = rt.session("ada"), "random.seed(1); print(it.play())"
        assert ada.execute(code).output == "0.5\n"
        monkeypatch.setitem(globals(), "roll", lambda: random.random())
        assert ada.execute(code).output != ada.execute(code).output


def test_an_action_of_a_class_that_a_cell_defined_has_its_own_stream():
    with Runtime("inline") as rt:
        rt.inject("Base", Entity)
        rt.inject("action", action)
        rt.inject("it", Counter())
        made = rt.execute(
            "class Die(Base):\n    @action\n    def play(self):\n        return random.random()\n"
            "it.held = Die()"
        )
        assert made.ok, made.error
        ada, code = rt.session("ada"), "random.seed(1); print(it.held.play())"
        assert float(ada.execute(code).output) != float(ada.execute(code).output)


class PlainDie:
    def play(self):
        return random.random()


def test_an_action_of_an_injected_object_has_its_own_stream():
    with Runtime("inline") as rt:
        rt.inject("it", PlainDie(), actions=True)
        ada, code = rt.session("ada"), "random.seed(1); print(it.play())"
        assert float(ada.execute(code).output) != float(ada.execute(code).output)


class Gambler(Character):
    luck: float = 0.0

    @action
    def note(self, luck: float) -> None:
        self.luck = luck

    def routine(self):
        return self.gamble

    def gamble(self):
        self.note(float(np.random.random()))


class Casino(World):
    gambler: Gambler | None = None

    def setup(self, agents):
        self.gambler = Gambler(name="ada")


@pytest.mark.parametrize("simultaneous", [False, True])
def test_numpy_follows_the_seed_in_a_routines_function(simultaneous):
    hashes, settings = set(), {"simultaneous": simultaneous}
    for hosts_seed in range(2):
        np.random.seed(hosts_seed)
        with Simulation(Casino, agents=1, settings=settings, backend="inline") as sim:
            hashes.add(sim.run(2).state_hash)
            assert sim.world.gambler.luck > 0
    assert len(hashes) == 1


@pytest.fixture
def blind(monkeypatch):
    """A search through the world's code that finds nothing."""
    monkeypatch.setattr(world_code._Walk, "packages", lambda self: set())


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (lambda self: self.luck(), "it.luck()"),
        (lambda self: self.luck(), "random.seed(1); it.play()"),
        (lambda self: float(np.random.random()), "it.play()"),
        (lambda self: float(np.random.random()), "random.seed(1); it.play()"),
    ],
)
def test_a_draw_that_the_search_missed_is_named_and_later_ones_are_seeded(
    blind, body, code, caplog
):
    outputs = set()
    for hosts_seed in range(2):
        random.seed(hosts_seed)
        np.random.seed(hosts_seed)
        caplog.clear()
        with Runtime("inline") as rt:
            rt.inject("it", playing(body)())
            ada = rt.session("ada")
            assert ada.execute(code).ok
            outputs.add(ada.execute(code).output)
        assert caplog.text.count("had not been seeded") == 1
    assert len(outputs) == 1


def test_a_routines_draw_from_numpy_that_the_search_missed_is_named(blind, caplog):
    with Simulation(Casino, agents=1, backend="inline") as sim:
        sim.run(3)
    assert caplog.text.count("had not been seeded") == 1


class Closing(Counter):
    @action(final=True)
    def close(self) -> None:
        self.count += 1


def test_the_draws_after_a_final_action_are_the_same_if_nothing_is_skipped(monkeypatch):
    outputs = set()
    for _ in range(2):
        with Runtime("inline") as rt:
            rt.inject("it", Closing())
            ada = rt.session("ada")
            assert ada.execute("it.close()").ok
            outputs.add(float(ada.execute("random.random()").output))
        monkeypatch.setattr(world_code.WorldCode, "is_plain", lambda self: False)
    assert len(outputs) == 1


def test_a_plain_action_costs_no_stream_and_no_display(monkeypatch):
    monkeypatch.delattr(dice.Dice, "start_action")
    monkeypatch.delattr(cell, "CellDisplay")
    with Runtime("inline") as rt:
        rt.inject("it", Steady())
        ada = rt.session("ada")
        assert ada.execute("random.random(); it.play()").output == "1.0\n"
        monkeypatch.delattr(dice.Dice, "start_segment")
        assert ada.execute("it.play()").output == "1.0\n"


@pytest.mark.parametrize(
    "code",
    [
        "random.random()",
        "it.luck()",
        "[it.lucky for _ in range(1)]",
        "getattr(it, 'kcul'[::-1])()",
        "'{0.lucky}'.format(it)",
        "match it:\n    case object(lucky=x): print(x)",
        "float(moody)",
    ],
)
def test_a_cell_follows_the_seed_by_whichever_way_it_draws(code):
    outputs = set()
    for hosts_seed in range(2):
        random.seed(hosts_seed)
        with Runtime("inline") as rt:
            rt.inject("it", playing(float)())
            if "moody" in code:
                rt.inject("moody", Moody())
            outputs.add(rt.session("ada").execute(code).output)
    assert len(outputs) == 1 and "0." in outputs.pop()


def test_the_hosts_draw_after_ctrl_c_is_not_blamed_on_a_cell(caplog):
    with Runtime("inline") as rt:
        rt.inject("it", Steady())
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            rt.execute("while True: pass")
        random.random()
        assert not rt.execute("1 +").ok
    assert not caplog.messages
