"""Cells that hide a helper, list their names, or fail inside a function of their own."""

import shutil
from pathlib import Path

import pytest
from sample_worlds import code

from townsim import Agent, Runtime, ScriptedModel, Simulation

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format-1.db"


@pytest.fixture
def rt():
    with Runtime("inline") as runtime:
        runtime.inject("rows", [1, 2])
        yield runtime


def run(rt, *cells):
    model = ScriptedModel(list(map(code, cells)))
    return Agent("ada", model=model, runtime=rt, max_steps=len(cells)).run("Count hens"), model


@pytest.mark.parametrize(
    "cells",
    [
        ["start, finish = 9, 17", "finish(finish - start)"],
        ["for finish in [8]: pass\nfinish(finish)"],
        ["x = drop = variables = 1", "drop('x'); finish(len(variables()) + 6)"],
        ["history = [8]", "assert history.search('hens'); finish(history[0])"],
        ["def drop(n): return 2 * n", "finish(drop(4))"],
    ],
)
def test_a_helper_can_be_called_though_a_variable_has_its_name(rt, cells):
    assert run(rt, *cells)[0].value == 8


def test_an_agent_whose_own_function_hides_a_helper_is_told_how_to_get_it_back(rt):
    answer, model = run(rt, "def finish(x): pass", "del finish\nfinish(8)")
    assert "`del finish` brings" in model.requests[1].messages[-1].content
    assert answer.value == 8


@pytest.mark.parametrize("names", ["globals()", "locals()", "dir()", "vars()", "listed()"])
def test_injected_names_are_listed_and_stay_shared(rt, names):
    ada = rt.session("ada")
    rt.bridge("twice", lambda n: 2 * n)
    ada.execute("def listed(): return globals()")
    cell = f"a = 'rows' in {names}; twice(1); a, 'rows' in {names}, [v.name for v in variables()]"
    assert ada.execute(cell).output == "(True, True, ['listed', 'a'])\n"
    assert not ada.execute("globals()['rows'].append(3); 1 / 0").ok
    assert rt.retrieve("rows") == [1, 2]
    rt.inject("rows", [5])
    assert ada.execute("globals()['x'] = 1; rows, x").output == "([5], 1)\n"


def test_a_run_of_format_1_keeps_its_rules():
    with Simulation.resume(shutil.copy(FORMAT_1, "old.db"), model={}, backend="inline") as sim:
        assert sim.runtime.execute("'world' in globals()").output == "False\n"
        assert sim.runtime.execute("variables = 1; variables()").error.kind == "TypeError"


def test_an_error_in_a_function_of_an_earlier_cell_shows_the_line_that_raised(tmp_path):
    with Runtime("inline", path=tmp_path / "rt.db") as rt:
        ada = rt.session("ada")
        ada.execute("def mean(xs):\n    return sum(xs) / len(xs)")
        ada.execute("class Box:\n    def size(self):\n        return [x.y for x in [1]]")
    with Runtime("inline", path=tmp_path / "rt.db") as rt:
        ada = rt.session("ada")
        assert ada.execute("x = []\nmean(x)").error.startswith(
            "Line 2: mean(x)\nIn mean, line 2: return sum(xs) / len(xs)\nZeroDivisionError"
        )
        assert ada.execute("Box().size()").error.startswith("In Box.size, line 3: return [x.y")
        assert ada.execute("[1 / x for x in [0]]").error.startswith("ZeroDivisionError")
        ada.execute("old = mean")
        ada.execute("def mean(xs):\n    return 0")
        assert "return 0" not in ada.execute("old([])").error


def test_the_source_of_another_sessions_function_is_not_shown(rt):
    rt.session("bo").execute("def f():\n    return 'secret' / 2\nrows.append(f)")
    assert rt.session("ada").execute("rows[-1]()").error.startswith("TypeError")
