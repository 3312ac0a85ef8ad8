"""docs/run-file.md describes the format that is written."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from barter import Fair, Trader, scripted

from townsim import Simulation
from townsim.state.codec import encoding
from townsim.state.codec import encoding as scalars

PAGE = (Path(__file__).parents[2] / "docs" / "run-file.md").read_text()


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    class Market(Fair):
        def setup(self, agents):
            self.traders = [Trader(name="ada"), Trader(name="bo")]

    folder = tmp_path_factory.mktemp("format")
    with Simulation(Market, model=scripted(), backend="inline", out=folder / "a.db") as sim:
        sim.runtime.inject("fair", sim.world)
        sim.run(8)
    Simulation.fork(sim.path, 8, backend="inline", out=folder / "b.db").close()
    with closing(sqlite3.connect(folder / "b.db")) as connection:
        yield connection


def test_each_table_and_view_has_a_row_that_names_all_its_columns(db):
    rows = re.findall(r"^\| `(\w+)` \|(.*\|.*)\|$", PAGE, re.MULTILINE)
    columns = db.execute(
        "SELECT t.name, c.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c "
        "WHERE t.type IN ('table', 'view')"
    ).fetchall()
    assert ("cells", "code") in columns
    missing = [
        f"{table}.{column}"
        for table, column in columns
        if not any(name == table and f"`{column}`" in text for name, text in rows)
    ]
    assert missing == []


def test_the_version_every_setting_and_every_tag_are_named(db):
    assert f"This is format {db.execute('PRAGMA user_version').fetchone()[0]}." in PAGE
    assert str(db.execute("PRAGMA application_id").fetchone()[0]) in PAGE
    source = Path(encoding.__file__).read_text() + Path(scalars.__file__).read_text()
    names = re.findall(r'"(\$\w+)"', source) + [
        n for (n,) in db.execute("SELECT name FROM settings")
    ]
    assert [name for name in names if f"`{name}`" not in PAGE] == []


@pytest.mark.parametrize("query", re.findall(r"^-- .*?;$", PAGE, re.DOTALL | re.MULTILINE))
def test_an_example_query_finds_something(db, query):
    assert db.execute(query).fetchall()
