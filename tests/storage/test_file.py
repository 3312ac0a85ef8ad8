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


def test_a_run_that_was_killed_as_it_started_is_explained_and_then_swept_away(tmp_path):
    code = "import barter, os, townsim\n"
    code += "townsim.Simulation(barter.Fair, backend='inline', on_ready=lambda sim: os._exit(0))"
    path = os.pathsep.join(
        [str(Path(__file__).parents[1] / "support"), os.environ.get("PYTHONPATH", "")]
    )
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": path}, check=True)
    [draft] = tmp_path.glob("runs/*-new")
    with pytest.raises(UsageError, match="killed before it began"):
        Simulation.resume(draft.with_suffix(".db"))

    def start_another(starting):
        Simulation(World, backend="inline").close()

    with Simulation(World, backend="inline", on_ready=start_another):
        pass
    assert [path.suffix for path in tmp_path.glob("runs/*")] == [".db"] * 2


def test_a_write_that_a_kill_cut_in_half_is_undone_by_the_next_reader(good, tmp_path):
    shutil.copy(good, "a.db")
    code = (
        "import os, sqlite3; db = sqlite3.connect('a.db'); db.execute('PRAGMA cache_size = 1');"
        "db.execute('UPDATE entries SET output = zeroblob(9999)'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert (tmp_path / "a.db-journal").exists()
    assert Run.open("a.db").cells() == Run.open(good).cells()


@pytest.mark.parametrize("in_a_transaction", [False, True])
def test_a_reader_that_keeps_the_end_of_a_run_out_of_its_file_is_named(in_a_transaction, caplog):
    with (
        Simulation(Fair, backend="inline", out="a.db") as sim,
        closing(sqlite3.connect("a.db")) as reader,
    ):
        if in_a_transaction:
            reader.execute("BEGIN")
        reader.execute("SELECT * FROM ticks").fetchall()
        sim.run(2)
        sim.close()
        subprocess.run(["cp", "a.db", "copy.db"], check=True)
    assert ("a.db-wal" in caplog.text) == in_a_transaction
    assert (len(Run.open("copy.db").ticks()) < 3) == in_a_transaction
    assert len(Run.open("a.db").ticks()) == 3
