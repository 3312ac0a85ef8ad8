"""A file of format 1 is migrated to be written, is read as it is, and keeps its rules."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from townsim import Run, Runtime, ScriptedModel, Simulation, StorageError
from townsim.kernel.kernel import Kernel
from townsim.storage import database

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def old():
    return Path(shutil.copy(FIXTURES / "format-1.db", "old.db"))


@pytest.fixture
def model():
    reply = json.loads((FIXTURES / "format-1.json").read_text())["reply"]
    return ScriptedModel(lambda request: reply)


@pytest.fixture
def rules(monkeypatch):
    """The rules of each inline kernel that starts."""
    seen, start = [], Kernel.__init__

    def watched(self, *args):
        start(self, *args)
        seen.append(self.store.format)

    monkeypatch.setattr(Kernel, "__init__", watched)
    return seen


def layout(path):
    with closing(sqlite3.connect(path)) as db:
        return [
            db.execute(query).fetchall()
            for query in (
                "PRAGMA user_version",
                "SELECT t.name, c.* FROM sqlite_master AS t, pragma_table_info(t.name) AS c "
                "ORDER BY 1, 2",
                "SELECT name, sql FROM sqlite_master WHERE type != 'table' ORDER BY 1",
            )
        ]


def test_a_resumed_file_and_a_fork_have_the_layout_of_a_new_file(old, model):
    Runtime("inline", path="new.db").close()
    Simulation.fork(old, 1, model=model, backend="inline", out="fork.db").close()
    Simulation.resume(old, model=model, backend="inline").close()
    assert layout(old) == layout("fork.db") == layout("new.db")


def test_reading_replaying_and_forking_leave_the_file_as_it_is(old, model):
    before = old.read_bytes()
    assert Run.open(old).settings["rules"] == 1
    Run.open(old).report("report.html")
    assert Simulation.replay(old, backend="inline").ok
    Simulation.fork(old, 1, model=model, backend="inline", out="fork.db").close()
    assert old.read_bytes() == before


def test_a_run_keeps_the_rules_under_which_it_began(old, model, rules):
    Simulation.replay(old, backend="inline")
    Simulation.fork(old, 1, model=model, backend="inline", out="fork.db").close()
    for path in ("fork.db", old, old):
        Simulation.resume(path, model=model, backend="inline").close()
    assert set(rules) == {1}
    rules.clear()
    for path in (None, "new.db", "new.db"):
        Runtime("inline", path=path).close()
    assert rules == [2, 2, 2]


def test_a_reader_sees_what_an_older_townsim_goes_on_to_write(old):
    run = Run.open(old)
    with closing(sqlite3.connect(old)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        for count in (1, 2):
            with db:
                db.execute("INSERT OR REPLACE INTO settings VALUES ('count', ?)", (count,))
            assert run.settings["count"] == count


def test_a_migration_that_fails_changes_nothing(old, model, monkeypatch):
    before, script = layout(old), database._script
    broken = {"migration.sql": "DELETE FROM ticks; SELECT * FROM nowhere;"}
    monkeypatch.setattr(database, "_script", lambda name: broken.get(name) or script(name))
    with pytest.raises(StorageError, match="nowhere"):
        Simulation.resume(old, model=model, backend="inline")
    monkeypatch.setattr(database, "_script", script)
    assert layout(old) == before
    assert Run.open(old).ticks()
