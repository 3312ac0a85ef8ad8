"""A named runtime, and other programs that are attached to it."""

import tempfile
from pathlib import Path

import pytest
from other_process import Program
from sample_worlds import Farmer, Village

from townsim import Runtime


@pytest.fixture(scope="module", autouse=True)
def names():
    """Short enough for a socket, and apart from every other test run's."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOWNSIM_NAMES", folder)
        yield Path(folder)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("attach")


@pytest.fixture(scope="module")
def owner(home):
    with Runtime("process", name="town", path=home / "town.db") as rt:
        rt.inject("village", Village(farmers=[Farmer(name="ada", plan="hens"), Farmer(name="bo")]))
        yield rt


def attached(folder):
    """It cannot import the world's module."""
    program = Program(folder)
    program("rt = Runtime.attach('town')")
    return program


@pytest.fixture(scope="module")
def client(owner, home):
    with attached(home) as program:
        yield program


@pytest.fixture(scope="module")
def other(owner, home):
    with attached(home) as program:
        yield program


@pytest.fixture
def doomed(owner, home):
    with attached(home) as program:
        yield program
