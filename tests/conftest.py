"""Runtimes on each backend. All tests share one Ray, which starts with the first that needs it."""

import gc
import os
import signal

import pytest
from sample_worlds import Farmer, Village

from townsim import Runtime


def pytest_configure():
    """The tests' data is small, and a library's idle threads spin on a core that others need."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # A shell's background job starts with Ctrl-C ignored, and some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, as tests also wait: for time limits, for Ray, for the disk."""
    return (os.cpu_count() or 1) + 1


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Folders of quick files go last, so that no core idles at the end."""
    items.sort(key=lambda item: item.path.parent.name in ("agents", "state", "storage"))


@pytest.fixture(scope="module", autouse=True)
def imports_are_not_collected():
    """Or each full collection would go through every library and test that is loaded."""
    gc.collect()
    gc.freeze()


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
