"""Where a report goes, what it refuses, and what it leaves alone."""

import base64
import gzip
import json
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from sample_worlds import Village

from townsim import Run, Runtime, Simulation, UsageError
from townsim.runs.report import ticks as turns
from townsim.runs.report import write_report

TRAP = """
import os
from townsim import World

class Trap(World):
    size: int = 1

if os.environ.get("SPRUNG"):
    open("sprung", "w").close()
"""


def townsim(*args):
    command = [sys.executable, "-P", "-c", "from townsim.cli.main import main; main()", *args]
    return subprocess.run(command, capture_output=True, text=True)


def data_of(page):
    packed = re.search(r'id="part-main">([^<]*)', page.read_text(encoding="utf-8"))[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    with Simulation(Village, agents=3, backend="inline", out=folder / "a.db") as sim:
        sim.run(3)
    rain = "village.weather = 'rain'"
    with Simulation.fork(sim.path, 1, do=rain, backend="inline", out=folder / "b.db") as fork:
        fork.run(2)
    return folder


@pytest.fixture(autouse=True)
def copies(recorded, in_an_empty_folder):
    for name in ("a.db", "b.db"):
        shutil.copy(recorded / name, name)


def test_the_command_writes_beside_the_run_and_runs_none_of_its_code(monkeypatch):
    Path("trap.py").write_text(TRAP)
    assert townsim("run", "trap.py", "--backend=inline", "--agents=1", "--out=t.db").returncode == 0
    monkeypatch.setenv("SPRUNG", "1")
    before, done = Path("t.db").read_bytes(), townsim("report", "t.db", "--json")
    page = Path("t.html").absolute()
    assert json.loads(done.stdout) == {"report": str(page), "bytes": page.stat().st_size}
    assert not Path("sprung").exists() and Path("t.db").read_bytes() == before


def test_a_mistake_on_the_command_line_is_one_line():
    done = townsim("report", "nothing.db")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "there is no file nothing.db" in done.stderr


def test_only_an_earlier_report_is_replaced_unasked():
    first = write_report("a.db").read_bytes()
    assert write_report("a.db").read_bytes() == first
    Path("mine.html").write_text("mine")
    with pytest.raises(UsageError, match="mine.html exists"):
        write_report("a.db", "mine.html")
    assert Path("mine.html").read_text() == "mine"
    assert write_report("a.db", "mine.html", overwrite=True).read_bytes() == first


def test_a_run_is_never_replaced_by_its_own_page():
    shutil.copy("a.db", "run.html")
    with pytest.raises(UsageError, match="being reported on"):
        write_report("run.html", overwrite=True)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (".", {}, "not an experiment's folder"),
        (__file__, {}, "not a townsim run file"),
        ("a.db", {"out": "."}, "is a folder"),
        ("a.db", {"out": "b.db", "overwrite": True}, "named like a run file"),
        ("a.db", {"out": "b.db/page.html"}, "cannot be written"),
        ("a.db", {"end": 4}, "has ticks 0 to 3"),
        ("b.db", {"parent": "c.db"}, "there is no file c.db"),
    ],
)
def test_a_mistake_is_named(source, options, message):
    with pytest.raises(UsageError, match=message):
        write_report(source, **options)


def test_a_fork_and_its_parent_may_be_named_in_either_order():
    one, other = (
        write_report(a, f"{a}.html", parent=b) for a, b in [("a.db", "b.db"), ("b.db", "a.db")]
    )
    assert one.read_bytes() == other.read_bytes()
    assert data_of(one)["fork"]["firstTick"] == 2


def test_a_renamed_parent_is_known_by_its_state_and_a_sibling_is_no_parent():
    def sides(first, second):
        data = data_of(write_report(first, "page.html", parent=second))
        return data["file"], data["fork"]["parent"], data["fork"]["tick"]

    for parent, tick, name in ("a.db", 1, "sibling.db"), ("b.db", 2, "grandchild.db"):
        with Simulation.fork(parent, tick, backend="inline", out=name) as fork:
            fork.run(1)
    Path("a.db").rename("first.db")
    Path("b.db").rename("second.db")
    for parent, child, tick in ("first.db", "second.db", 1), ("second.db", "grandchild.db", 2):
        assert sides(parent, child) == sides(child, parent) == (child, parent, tick)
    assert sides("second.db", "sibling.db") == ("second.db", "sibling.db", None)


def test_another_run_under_the_parent_s_name_is_not_taken_for_it():
    with closing(sqlite3.connect("b.db")) as db, db:
        db.execute("""UPDATE settings SET value = '"a.db"' WHERE name = 'parent'""")
    assert "missing" not in data_of(write_report("b.db"))["fork"]
    with Simulation(Village, agents=4, backend="inline", out="a.db", overwrite=True) as sim:
        sim.run(3)
    assert "moved or changed" in data_of(write_report("b.db"))["fork"]["missing"]


def test_a_run_that_is_still_going_has_a_report():
    with Simulation(Village, agents=2, backend="inline") as sim:
        for ticks in (2, 4):
            sim.run(2)
            assert data_of(Run.open(sim.path).report())["lastTick"] == ticks


def test_an_empty_runtime_has_a_report():
    Runtime("inline", path="empty.db").close()
    assert data_of(write_report("empty.db"))["agents"] == []


def test_turns_beyond_the_size_limit_are_left_out_and_the_page_knows(monkeypatch):
    monkeypatch.setattr(turns, "MAX_BYTES", 1)
    monkeypatch.setattr(turns, "_PART_WEIGHT", 1)
    data = data_of(write_report("a.db"))
    assert (data["turns"]["end"], data["lastTick"]) == (0, 3)
