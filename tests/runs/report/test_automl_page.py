"""The page of an AutoML run. Its agents are rule-based or scripted."""

import gzip
import json
import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from townsim import Pipeline, Run, Stage
from townsim.runs.report import write_report
from townsim.runs.report.automl_data import automl_data

RELEASED = Path(__file__).parents[2] / "fixtures/format-1/automl"
MARKUP = "<img src=x><b>bold</b>"


@pytest.fixture
def released():
    Path("old").mkdir()
    for name in ("run.db", "report.json"):
        Path("old", name).write_bytes(gzip.decompress((RELEASED / f"{name}.gz").read_bytes()))
    return json.loads(Path("old/report.json").read_text())


def store(result):
    stage = Stage(lambda: json.dumps(result), outputs={"automl_report": str})
    Pipeline([stage], out="new.db").run()


def test_a_released_folder_opens_with_its_result_and_no_model_call(released, visit):
    page = visit(write_report("old"))
    expect(page.locator("h1")).to_have_text("AutoML: predict price")
    expect(page.locator("#result .value")).to_have_text(["0.9988", "−0.02678", "linear 1.2"])
    expect(page.locator("#leaderboard tbody tr")).to_have_count(len(released["leaderboard"]))
    expect(page.locator("header")).to_contain_text("rule-based, with no language model")
    assert len(Run("old/run.db").calls()) == 3
    expect(page.locator("header dl div").last).to_have_text("model calls0")
    bars = page.locator("#stages .js-plotly-plot").evaluate("chart => chart.data[0].text")
    assert bars == ["data agent", "batch 1", "fit linear 1.2"]
    assert page.locator("select, #usage").count() == 0


def test_leaks_importances_and_attempts_are_shown_as_text(released, visit):
    attempts = [
        {"name": "script 1", "parent": None, "score": None, "error": MARKUP},
        {"name": "script 2", "parent": "script 1", "score": 0.5, "code": MARKUP},
        {"name": "script 3", "parent": None, "score": 0.25},
    ]
    store(
        released
        | {"winner": "script 2", "attempts": attempts, "notes": ["It holds code."], "goal": MARKUP}
        | {"dropped": {"paid": "it gives the target away"}, "leaks": {"paid": "", MARKUP: "gaps"}}
        | {"importances": {"age": -0.1, MARKUP: 0.3}}
    )
    page = visit(write_report("new.db"))
    expect(page.locator("#result li")).to_contain_text([f"{MARKUP} is in the model", "holds code"])
    expect(page.locator("#dropped td")).to_contain_text(["paid", "likely leak"])
    expect(page.locator("#importances span")).to_have_text([MARKUP, "0.3", "age", "−0.1"])
    expect(page.locator("#attempts > ul > li")).to_have_count(2)
    expect(page.locator("#attempts ul ul summary")).to_have_text("script 2 0.5000 winner")
    assert page.locator("#page img").count() == 0


@pytest.mark.parametrize("content", [None, "{", "[]", '{"target": 1}'])
def test_a_result_that_cannot_be_read_is_named(released, caplog, content):
    Path("old/report.json").unlink()
    if content:
        Path("old/report.json").write_text(content)
    assert automl_data(Run("old/run.db")) is None
    assert "The AutoML result of" in caplog.text


def test_another_run_in_the_folder_is_not_given_its_result(released):
    shutil.copy("old/run.db", "old/other.db")
    assert automl_data(Run("old/other.db")) is None


def test_the_stored_result_is_never_unpickled(released):
    class Touch:
        def __reduce__(self):
            return open, ("touched", "w")

    store(released)
    with closing(sqlite3.connect("new.db")) as db, db:
        db.execute("UPDATE stage_outputs SET value = ?", [pickle.dumps(Touch())])
    assert automl_data(Run("new.db")) is None and not Path("touched").exists()
