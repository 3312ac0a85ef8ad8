import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from barter import Fair, reply_to
from fake_server import FakeServer

from townsim import OpenAIModel, Run, Runtime, Simulation, UsageError, World, WorldError

OPENERS = [
    Run.open,
    lambda path: Simulation.resume(path, backend="inline"),
    lambda path: Simulation.replay(path, backend="inline"),
    lambda path: Simulation.fork(path, 1, out="b.db", backend="inline"),
]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    with Simulation(Fair, backend="inline", out=tmp_path_factory.mktemp("good") / "a.db") as sim:
        sim.run(5)
    return sim.path


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(statement)


def foreign(path):
    path.unlink()
    execute(path, "CREATE TABLE notes (text)")


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size // 2), "cut off"),
        (lambda path: os.truncate(path, path.stat().st_size - 10), "cut off"),
        (lambda path: os.truncate(path, 0), "is empty"),
        (lambda path: path.write_text("name,coins\n" * 100), "not a townsim run file"),
        (foreign, "not a townsim run file"),
        (lambda path: execute(path, "PRAGMA user_version = 99"), "format 99.*Upgrade"),
    ],
)
def test_a_bad_file_is_refused_and_left_unharmed(good, opener, spoil, message, tmp_path):
    path = Path(shutil.copy(good, tmp_path))
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(UsageError, match=message):
        opener(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_a_second_writer_is_refused_and_the_first_goes_on():
    with Simulation(Fair, backend="inline", out="a.db") as sim:
        sim.run(1)
        with pytest.raises(UsageError, match="another run"):
            Simulation.resume("a.db")
        with pytest.raises(UsageError, match="another run"):
            Simulation(Fair, backend="inline", out="a.db", overwrite=True)
        code = "import townsim; townsim.Simulation.resume('a.db')"
        other = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert "being written by another run" in other.stderr
        sim.run(1)
    assert Simulation.replay("a.db", backend="inline").ticks == 2


def test_each_run_gets_one_fresh_file(tmp_path):
    for _ in range(3):
        Simulation(Fair, backend="inline").close()
    assert [path.suffix for path in (tmp_path / "runs").iterdir()] == [".db"] * 3


def test_a_file_is_replaced_only_on_request_and_only_by_a_run_that_starts(good, tmp_path):
    class Broken(World):
        def setup(self, agents):
            raise ValueError("no")

    path = Path(shutil.copy(good, tmp_path))
    with pytest.raises(UsageError, match="exists"):
        Simulation(Fair, backend="inline", out=path)
    with pytest.raises(WorldError):
        Simulation(Broken, backend="inline", out=path, overwrite=True)
    assert path.read_bytes() == good.read_bytes()
    Simulation(Fair, backend="inline", out=path, overwrite=True).close()
    assert len(Run.open(path).ticks()) == 1
    assert list(tmp_path.iterdir()) == [path]


def test_a_simulation_is_not_opened_as_a_runtime(good):
    with pytest.raises(UsageError, match="Simulation.resume"):
        Runtime("inline", path=good)


def test_no_key_is_stored_even_if_the_world_s_file_holds_it(tmp_path, monkeypatch):
    key = "sk-" + "not-a-real-key" * 2
    (tmp_path / "keyed.py").write_text(
        f"from barter import Fair\nKEY = {key!r}\nclass Keyed(Fair): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    from keyed import Keyed

    with FakeServer(lambda body: reply_to(["", ""]).replace("fair", "world")) as server:
        model = OpenAIModel("m", base_url=server.url, api_key=key)
        with Simulation(Keyed, model=model, backend="process", out="a.db") as sim:
            assert sim.run(1).failed_cells == 0
    assert key.encode() not in sim.path.read_bytes()
    assert "class Keyed" in Run.open("a.db").sources()["keyed"]
