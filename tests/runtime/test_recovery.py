import contextlib
import logging
import threading

import numpy as np
import psutil
import pytest
from barter import Fair, Trader

from townsim import Limits, Runtime

SETUP = """
import dataclasses, enum
rate = 1
def pay(to):
    me.give(to, rate)
@dataclasses.dataclass
class Note:
    text: str
    def shout(self):
        return self.text * rate
class Side(enum.Enum):
    LEFT = 1
def counter():
    n = 0
    def up():
        nonlocal n
        n += 1
    return up, lambda: n
up, count = counter()
up()
note, side, held, row, other = Note("a"), Side.LEFT, me.friends, table["row"], fair.traders[1]
pay(other)
"""
CHECK = """
rate = 2
up()
pay(fair.traders[2])
print(count(), note.shout(), isinstance(note, Note), side is Side.LEFT, sorted(held))
print(row is table["row"], other is fair.traders[1], me.coins, double(grid).sum())
"""


def kernels():
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "townsim.kernel.process" in " ".join(process.cmdline()):
                found.add(process)
    return found


class Rig:
    def __init__(self, backend, time=30):
        self.others = kernels()
        self.rt = Runtime(backend, limits=Limits(time=time))
        self.fair = self.rt.inject("fair", Fair(traders=[Trader(name=f"t{i}") for i in range(3)]))
        self.ada = self.rt.session("ada", me=self.fair.traders[0])

    def find(self, victim):
        [kernel] = kernels() - self.others
        return kernel if victim == "kernel" else kernel.parent()

    def checkpoint(self):
        self.rt._client.engine.checkpoint()


@pytest.fixture(params=["process kernel", "ray kernel", "ray actor"])
def rig(request):
    backend, victim = request.param.split()
    rig = Rig(backend)
    rig.victim = lambda: rig.find(victim)
    with rig.rt:
        yield rig


@pytest.mark.parametrize("checkpointed", [False, True])
def test_variables_functions_and_identities_survive(rig, checkpointed):
    grid = np.ones(3)
    rig.rt.inject("grid", grid)
    grid[:] = 50  # the journal must not share the host's memory
    rig.rt.inject("table", {"row": [1]})
    rig.rt.inject("double", lambda x: x * 2)
    assert rig.ada.execute(SETUP).ok
    assert not rig.ada.execute("kept = 1; pay(fair.traders[1]); 1 / 0").ok
    if checkpointed:
        rig.checkpoint()
    rig.victim().kill()
    assert rig.ada.execute(CHECK).output == "2 aa True True ['t1', 't2']\nTrue True 7 6.0\n"
    assert rig.ada.retrieve("kept") == 1
    assert "private" in rig.ada.execute("(lambda: other.secret)()").error
    assert [trader.coins for trader in rig.fair.traders] == [7, 11, 12]


def test_the_running_cell_fails_once_and_leaves_no_trace(rig):
    rig.ada.execute("x = 1")
    threading.Timer(1, rig.victim().kill).start()
    result = rig.ada.execute("x = 2; me.give(fair.traders[1], 3)\nwhile True: pass")
    assert result.error.kind == "KernelDied"
    assert rig.ada.execute("x, me.coins").output == "(1, 10)\n"


@pytest.mark.parametrize("backend", ["process", "ray"])
def test_a_cell_that_cannot_be_interrupted_is_ended(backend):
    rig = Rig(backend, time=0.3)
    with rig.rt:
        rig.ada.execute("me.give(fair.traders[1], 1)")
        result = rig.ada.execute("me.give(fair.traders[1], 1); 7 ** 10 ** 9")
        assert result.error.kind == "Timeout"
        assert rig.fair.traders[0].coins == 9


def test_the_recorded_changes_win_over_a_cell_that_goes_another_way(caplog):
    rig = Rig("process")
    with rig.rt, caplog.at_level(logging.WARNING, "townsim"):
        admin = rig.rt.session("admin", admin=True)
        admin.execute(
            "fair.luck = random.SystemRandom().random(); fair.traders += [Trader(name='new')]"
        )
        rig.ada.execute("me.give(fair.traders[3], 4)")
        luck = rig.fair.luck
        rig.find("kernel").kill()
        assert (rig.fair.luck, rig.fair.traders[3].coins) == (luck, 14)
        assert "gave another result" in admin.execute("1").output
        assert rig.ada.execute("1").output == "1\n"
    assert "gave another result" in caplog.text


def test_a_variable_that_no_checkpoint_can_hold_is_rebuilt():
    rig = Rig("process")
    with rig.rt:
        rig.ada.execute("squares = (n * n for n in range(9)); next(squares); next(squares)")
        rig.checkpoint()
        rig.find("kernel").kill()
        assert rig.ada.execute("next(squares)").output == "4\n"


def test_random_numbers_go_on_as_they_would_have():
    draws = []
    for kill in (False, True):
        rig = Rig("process")
        with rig.rt:
            rig.ada.execute("random.random()")
            rig.checkpoint()
            rig.ada.execute("random.random()")
            if kill:
                rig.find("kernel").kill()
            draws.append(rig.ada.execute("random.random()").output)
    assert draws[0] == draws[1]
