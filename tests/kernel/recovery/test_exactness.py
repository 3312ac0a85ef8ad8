"""Which checkpoints count as exact, and what a recovery does and says about the others."""

import importlib
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import networkx as nx
import pandas as pd
import pytest
from barter import Fair
from plain_worlds import Shop

from townsim import Runtime, Simulation
from townsim import protocol as p
from townsim.runtime.client import client_of
from townsim.worlds.town import Town

COUNTING = """
from townsim import World

class Ticket:
    issued = 0

class Office(World):
    last: int = 0

    def step(self) -> None:
        Ticket.issued += 1
        self.last = Ticket.issued
"""


def doubts(runtime):
    snapshot = client_of(runtime).ask(p.Save()).value
    assert snapshot.exact == (not snapshot.doubts)
    return snapshot.doubts


def kill_kernel(runtime):
    process = client_of(runtime).engine.backend._kernel.process
    process.kill()
    process.wait()


def test_the_town_has_exact_checkpoints():
    with Simulation(Town, agents=4, backend="inline") as sim:
        sim.run(3)
        assert doubts(sim.runtime) == {}


def test_models_graphs_and_tables_have_exact_checkpoints():
    with Runtime("inline") as rt:
        rt.inject("shop", Shop())
        rt.inject("graph", nx.karate_club_graph())
        rt.inject("table", pd.DataFrame({"n": [1, 2], "name": ["a", "b"]}))
        code = "shop.cancel('#W1'); ties = graph.degree[0]; n = table['n']; top = table.head(1)"
        assert rt.session("ada").execute(code).ok
        assert doubts(rt) == {}


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("d = {}; x = d.keys()", "dict_keys"),
        ("x = [iter([1])]", "list_iterator"),
        ("import numpy; a = numpy.ones(3); x = a[1:]", "shares its memory"),
        ("class K:\n    def __reduce__(self): return K, ()\nx = K()", "__reduce__ of its own"),
        ("x = {0, 8}; x.remove(0)", "order follows from its history"),
    ],
)
def test_a_value_that_is_not_known_to_come_back_is_named(code, why):
    with Runtime("inline", packages=["numpy"]) as rt:
        assert rt.session("ada").execute(code).ok
        [(label, reason)] = doubts(rt).items()
    assert label == "x of session ada" and why in reason


def test_inexact_checkpoints_never_cut_a_journal_in_memory():
    with Runtime("process") as rt:
        client, ada = client_of(rt), rt.session("ada")
        ada.execute("seen = [0]; rest = iter(seen); d = {}; keys = d.keys()")
        for _ in range(40):
            client.checkpoint()
        kill_kernel(rt)
        assert ada.execute("d[1] = 1; list(keys)").output == "[1]\n"


def test_a_cell_that_prints_something_else_is_named(caplog):
    with Runtime("inline", path="a.db") as rt:
        rt.session("ada").execute("import uuid; rest = iter([]); object()")
        rt.session("ada").execute("print(uuid.uuid4())")
    with Runtime("inline", path="a.db"):
        [told] = caplog.messages
    assert "ada: `print(uuid.uuid4())`) printed something else" in told


def test_reopening_a_runtime_does_not_repeat_a_write_for_an_inexact_checkpoint(tmp_path, caplog):
    (folder := tmp_path / "work").mkdir()
    for _ in range(3):
        with Runtime("inline", path="a.db", workspace=folder) as rt:
            if "ada" not in rt.sessions:
                assert rt.session("ada").execute("rest = iter([1]); open('log', 'a').write('x')").ok
            assert rt.session("ada").execute("n = 1").ok
    assert (folder / "log").read_text() == "x"
    assert "rest of session ada may not be as it was" in caplog.text


@pytest.mark.parametrize("mode", ["a", "ab", "x", "w+b"])
def test_a_closed_file_in_a_variable_comes_back_and_is_not_written_again(mode, tmp_path, caplog):
    data = b"x" if "b" in mode else "x"
    look = "print(file, file.closed, file.name, file.mode)"
    with Runtime("inline", path="a.db", workspace=tmp_path / "work") as rt:
        assert rt.execute(f"with open('log', {mode!r}) as file: file.write({data!r})").ok
        assert doubts(rt) == {}
        before = rt.execute(look).output
    with Runtime("inline", path="a.db", workspace=tmp_path / "work") as rt:
        assert rt.execute(look).output == before
    assert (tmp_path / "work" / "log").read_text() == "x"
    assert not caplog.messages


def test_a_write_that_a_recovery_repeats_is_named(tmp_path, caplog):
    with Runtime("process", workspace=tmp_path) as rt:
        client_of(rt).engine.automatic_checkpoints = False
        assert rt.execute("with open('log', 'w') as file: file.write('x')").ok
        kill_kernel(rt)
        assert rt.execute("file.closed").output == "True\n"
    assert "An entry wrote to log again" in caplog.text


def test_a_resume_checks_each_ticks_state_hash(caplog):
    with Simulation(Fair, backend="inline", out="a.db") as sim:
        recorded = sim.run(2).state_hash.encode()
    with closing(sqlite3.connect("a.db")) as db, db:
        db.create_function("altered", 1, lambda blob: blob.replace(recorded, recorded[::-1]))
        db.execute("UPDATE entries SET outcome = altered(outcome)")
        db.execute("DELETE FROM checkpoints")
    with Simulation.resume("a.db", backend="inline"):
        assert "state hash that was recorded for tick 2" in caplog.text


def test_an_inline_resume_does_not_count_twice_in_the_hosts_module(tmp_path, monkeypatch, caplog):
    (tmp_path / "counting_office.py").write_text(COUNTING)
    monkeypatch.syspath_prepend(tmp_path)
    office = importlib.import_module("counting_office").Office
    with Simulation(office, backend="inline", out="a.db") as sim:
        sim.run(2)
    with Simulation.resume("a.db", backend="inline") as sim:
        sim.run(1)
        assert sim.world.last == 3 and not caplog.text
    with Simulation(office, backend="inline"):
        assert "in this process changed counting_office.Ticket.issued" in caplog.text


def test_a_set_of_text_is_named_if_another_process_orders_it_otherwise():
    def reopen(seed, code):
        program = f"import townsim\nwith townsim.Runtime('inline', path='a.db') as rt: {code}"
        env = {**os.environ, "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr

    assert not reopen("1", "rt.session('ada').execute('words = {\"a\", \"b\"}')")
    assert "words of session ada holds a set whose order differs" in reopen("2", "pass")


def test_a_cells_class_keeps_the_hash_of_a_later_base():
    code = """
from dataclasses import dataclass
class Mixin: pass
@dataclass(frozen=True)
class Point:
    x: int
class Both(Mixin, Point): pass
len({Both(1), Both(1)}), len({Mixin(), Mixin()})
"""
    with Runtime("inline") as rt:
        assert rt.session("ada").execute(code).output == "(1, 2)\n"
