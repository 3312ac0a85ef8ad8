"""The run file is compact, and any SQLite client reads from it what townsim does."""

import sqlite3
from contextlib import closing

import pytest

from townsim import Run, Simulation, UsageError
from townsim.storage import database, pieces
from townsim.storage.file import RunFile
from townsim.worlds.town import Town


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


@pytest.fixture(scope="module")
def towns(tmp_path_factory):
    paths = {level: tmp_path_factory.mktemp("towns") / "run.db" for level in ("full", "light")}
    for level, path in paths.items():
        with Simulation(Town, agents=12, record=level, out=path, backend="inline") as sim:
            sim.run(8)
    return paths


def test_any_text_comes_back_whole_in_sql_and_in_python_at_each_width(monkeypatch):
    monkeypatch.setattr(pieces, "_REMEMBERED", 300)
    texts = ["é🥚, " * 99, "a, \0b. " * 99, ", " * 99, ", ".join(map(str, range(600)))] * 2
    file, rows = RunFile.create("a.db", ""), []
    for last in (0, 2**16 - 1000, 2**24 - 1000):
        writer = pieces.PieceWriter([(last, "")])
        writer.forget()
        for text in texts:
            rows.append((len(rows) + 1, 1, "Observe", "a", None, text, "", None, text, b"\0", b""))
            file.put("entry_rows", writer.compact(rows[-1]))
        file.put("pieces", *writer.take_rows())
    file.publish()
    file.close()
    widths = "SELECT DISTINCT hex(substr(text, 1, 1)) FROM entry_rows WHERE typeof(text) = 'blob'"
    assert sql("a.db", widths) == [("02",), ("03",), ("04",)]
    assert sql("a.db", "SELECT * FROM entries") == rows
    with database.reading(file.path) as db:
        assert db.execute("SELECT * FROM entries").fetchall() == rows


def test_the_views_give_a_plain_client_what_a_run_gives(towns):
    path = towns["full"]
    run, fields = Run(path), ("entry", "author", "path", "written_in", "writer")
    reads = [tuple(read[name] for name in fields) for read in run.reads()]
    assert sql(path, f"SELECT {', '.join(fields)} FROM reads") == reads != []
    assert sql(path, "SELECT entry, path FROM changes") == [
        (change["entry"], change["path"]) for change in run.changes()
    ]
    size = "SELECT total(length(text) + length(effects)) FROM {} WHERE tick"
    [(whole,)], [(kept,)] = (sql(path, size.format(name)) for name in ("entries", "entry_rows"))
    [(shared,)] = sql(path, "SELECT total(length(data)) FROM pieces")
    assert kept + shared < whole / 2


def test_a_light_run_is_the_same_run_and_resumes_replays_and_forks(towns, caplog):
    full, light = Run(towns["full"]), Run(towns["light"])
    assert (light.ticks(), light.changes()) == (full.ticks(), full.changes())
    assert (sql(light.path, "SELECT * FROM reads"), light.observations()) == ([], [])
    replay = Simulation.replay(light.path, backend="inline")
    assert (replay.ok, replay.notes) == (True, [])
    with Simulation.fork(light.path, 5, backend="inline") as fork:
        fork.run(1)
    with Simulation.resume(fork.path, backend="inline") as resumed:
        resumed.run(2)
    assert (Run(fork.path).changes(), caplog.text) == (full.changes(), "")
    assert sql(fork.path, "SELECT * FROM reads") == []


def test_a_light_run_says_what_it_cannot_tell(towns, caplog):
    full, light = (Run(towns[level]).why("Ada.place") for level in ("full", "light"))
    assert (light.entry, light.code, light.changes) == (full.entry, full.code, full.changes)
    assert full.causes and not light.causes
    assert caplog.text.count("not the causes") == 1
    for question in (Run.reads, Run.influence):
        with pytest.raises(UsageError, match="keeps no reads"):
            question(Run(towns["light"]))
