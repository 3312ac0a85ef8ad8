import pytest
from state_worlds import Farmer, Stall, Village

from townsim import Guard, Runtime


class Stage:
    """A village in a runtime, with a session for each of its two farmers."""

    def __init__(self, rt):
        self.rt = rt
        farmers = [Farmer(name="ada"), Farmer(name="bob", plan="poach hens", savings=4321)]
        self.village = rt.inject("village", Village(farmers=farmers, stall=Stall()))
        self.ada = rt.session("ada", me=farmers[0], bob=farmers[1])
        self.bob = rt.session("bob", me=farmers[1], ada=farmers[0])
        self.do("ada, bob = village.farmers")

    def do(self, code, session=None):
        """The output of a cell that must succeed."""
        result = (session or self.rt).execute(code)
        assert result.ok, result.error
        return result.output.strip()

    def fail(self, code, session=None):
        """The error of a cell that must fail."""
        result = (session or self.rt).execute(code)
        assert not result.ok, result
        assert result.changes == []
        return result.error


@pytest.fixture
def stage():
    with Runtime("inline", guard=Guard(rules=())) as rt:
        yield Stage(rt)


@pytest.fixture(params=["inline", "process"])
def rt(request):
    with Runtime(request.param, guard=Guard(rules=())) as runtime:
        yield runtime
