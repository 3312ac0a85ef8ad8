"""Seeds decide every draw, however the generator was imported, bound or kept."""

import random
import subprocess
import sys

import pytest

from townsim import Entity, Runtime, action

SCRIPT = """
import sys
from random import randint, random
from numpy.random import rand
import numpy as np
from townsim import Runtime, Entity, action

def closure(draw=np.random.randint):
    return lambda: int(draw(10**9))
inner = closure()

class Dice(Entity):
    @action
    def roll(self, draw=randint):
        return [randint(0, 10**9), random(), float(rand()), draw(0, 10**9), inner()]

for backend, seed in [("inline", 7), ("process", 7), ("process", 8)]:
    with Runtime(backend, seed=seed) as rt:
        rt.inject("dice", Dice())
        print(rt.session("ada").execute("dice.roll()").output, end="")
"""


def test_the_seed_decides_functions_that_a_script_bound_early(tmp_path):
    (script := tmp_path / "dice.py").write_text(SCRIPT)
    lines = subprocess.check_output([sys.executable, script], text=True).splitlines()
    inline, process, other = map(eval, lines)
    assert inline == process
    assert len(other) == 5 and all(a != b for a, b in zip(process, other, strict=True))


BOUND = """
from random import randint, random as uniform
import functools, numpy as np
rand, late = np.random.rand, functools.partial(randint, 0, 10**9)
def roll(draw=random.getrandbits): return draw(30)
"""


def test_functions_kept_in_variables_still_follow_the_seed_after_a_reopening():
    draw = "randint(0, 10**9), uniform(), float(rand()), late(), roll(), randint is random.randint"
    options = {"seed": 3, "packages": ["numpy"]}
    with Runtime("process", path="kept.db", **options) as rt:
        assert rt.session("ada").execute(BOUND).ok
    with Runtime("process", path="kept.db", **options) as rt:
        reopened = rt.session("ada").execute(draw).output
    with Runtime("inline", **options) as rt:
        rt.session("ada").execute(BOUND)
        assert rt.session("ada").execute(draw).output == reopened
    assert reopened.endswith("True)\n")


class Cup(Entity):
    draw: object = None

    @action
    def shake(self):
        return self.draw(0, 10**9)


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_function_in_a_field_follows_the_seed_and_comes_back_as_itself(backend):
    from random import randint

    outputs = []
    for seed in (1, 1, 2):
        with Runtime(backend, seed=seed) as rt:
            rt.inject("cup", Cup(draw=randint))
            outputs.append(rt.execute("cup.shake()").output)
            assert rt.retrieve("cup").draw is randint
    assert outputs[0] == outputs[1] != outputs[2]


AT_IMPORT = random.Random()


def draw_at_import():
    return AT_IMPORT.random()


class Wheel(Entity):
    @action
    def spin(self):
        return draw_at_import()


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_generator_that_was_made_at_import_is_named_once_it_is_used(backend, caplog):
    with Runtime(backend) as rt:
        rt.inject("cup", Cup())
        assert not caplog.records
        rt.inject("wheels", [Wheel(), Wheel()])
    [record] = caplog.records
    assert "Wheel uses AT_IMPORT" in record.message


def test_numpy_follows_the_seed_when_an_action_is_the_first_to_import_it(tmp_path):
    (script := tmp_path / "late.py").write_text(LATE)
    lines = subprocess.check_output([sys.executable, script], text=True).splitlines()
    inline, process, warm = lines
    assert inline == process == warm and len(set(eval(warm))) == 3


LATE = """
from townsim import Runtime, Entity, action

class Dice(Entity):
    @action
    def roll(self):
        import numpy
        return float(numpy.random.rand())

for backend in ["inline", "process", "inline"]:
    with Runtime(backend, seed=1, packages=["numpy"]) as rt:
        rt.inject("dice", Dice())
        cell = "a = dice.roll(); import numpy; a, float(numpy.random.rand()), dice.roll()"
        print(rt.session("ada").execute(cell).output, end="")
"""
