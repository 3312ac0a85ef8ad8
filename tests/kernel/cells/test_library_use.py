import math
import random

import numpy as np
import pytest

from townsim import Entity, Runtime, action, law
from townsim.kernel.cells.library_use import may_reach_libraries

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


def test_a_class_that_uses_only_the_standard_library_needs_no_display():
    assert not may_reach_libraries([Counter])
