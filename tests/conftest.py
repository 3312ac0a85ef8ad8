"""Runtimes on each backend. All tests share one Ray, which starts with the first that needs it."""

import pytest
from sample_worlds import Farmer, Village

from townsim import Runtime


@pytest.fixture(scope="module", params=["inline", "process", "ray"])
def backend(request):
    return request.param


@pytest.fixture
def rt(backend):
    """An empty runtime. On Ray it takes most of a second to open, so prefer `shared`."""
    with Runtime(backend) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def shared(backend):
    """One runtime for all the tests of a module."""
    with Runtime(backend) as runtime:
        yield runtime


@pytest.fixture
def village(shared):
    """A new village in `shared`, where ada and bo have ten coins each."""
    farmers = [Farmer(name="ada", plan="buy hens"), Farmer(name="bo", plan="sell eggs")]
    return shared.inject("village", Village(farmers=farmers), "The village")


@pytest.fixture
def ada(shared, village):
    session = shared.session("ada", me=village.farmers[0])
    yield session
    session.close()


@pytest.fixture
def bo(shared, village):
    session = shared.session("bo", me=village.farmers[1])
    yield session
    session.close()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Every simulation writes a run file."""
    monkeypatch.chdir(tmp_path)
