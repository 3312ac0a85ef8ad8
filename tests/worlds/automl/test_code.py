"""A model that writes scripts: what it can learn of its labels, and what becomes of its best."""

import json
import os
import pickle
import re
import runpy
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import cheating_coder
import numpy as np
import pandas as pd
import pytest
from cheating_coder import HONEST, WAYS, cheat, parcels, search
from sklearn.base import clone

from townsim import Run, Runtime, ScriptedModel, UsageError
from townsim.worlds.automl import automl, predict
from townsim.worlds.automl.attempts import Attempt, AttemptTree
from townsim.worlds.automl.coder import Folds
from townsim.worlds.automl.confinement import ConfinedScript, Sandboxes, ScriptFailed, ScriptRun
from townsim.worlds.automl.portable.script import FittedScript
from townsim.worlds.automl.script_tools import dry_run_for
from townsim.worlds.automl.tools import Study

PARCELS = parcels()
ROWS, Y = PARCELS[["street", "house"]].astype(float), (PARCELS.late == "yes").to_numpy(int)


def scripts_loaded():
    return {name for name in sys.modules if name.startswith("automl_script_")}


@pytest.fixture(scope="module")
def can_confine():
    with Runtime("process") as runtime:
        if not {"landlock", "seccomp"} <= set(runtime.layers):
            pytest.skip("this machine cannot confine a kernel")


@pytest.fixture(scope="module")
def searched(can_confine, tmp_path_factory):
    """The result of a search that was killed and resumed, and every request of both processes."""
    before = scripts_loaded()
    with chdir(tmp_path_factory.mktemp("searched")):
        env = os.environ | {"PYTHONPATH": str(Path(cheating_coder.__file__).parent)}
        killed = subprocess.run([sys.executable, "-m", "cheating_coder"], env=env)
        assert killed.returncode == -signal.SIGKILL
        result = search()
        asked = ["\n".join(json.loads(x)) for x in Path("asked.jsonl").read_text().splitlines()]
    assert scripts_loaded() == before
    return result, asked


@pytest.mark.parametrize("way", WAYS)
def test_each_cheat_works_where_nothing_stops_it(way, monkeypatch, tmp_path):
    monkeypatch.setattr(np.random, "stash", {}, raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    table = parcels()  # `gc` does not list PARCELS, which is frozen with the imports
    table.to_csv("parcels.csv")
    script, odd = FittedScript(cheat(way) + "REMEMBERED = {}", 2), np.arange(120) % 2 == 1
    test = np.flatnonzero(odd)[:: 1 if way == "the order of the rows" else -1]
    script.fit(ROWS[odd], Y[odd])
    script.fit(ROWS[~odd], Y[~odd])
    assert (script.predict(ROWS.iloc[test]).argmax(axis=1) == Y[test]).mean() > 0.9


def test_all_those_cheats_and_the_coder_s_own_session_gain_nothing(searched):
    first = searched[0].attempts[0]
    assert all(WAYS[way].split()[-1] in first["code"] for way in WAYS)
    assert len(re.findall(r"\d{4}\.0: [01]", first["code"])) == 20  # the fold that it is shown
    assert 0.35 < first["score"] < 0.65


def test_an_error_reaches_the_coder_with_made_up_labels_or_not_at_all(searched):
    result, asked = searched
    truth = dict(zip(PARCELS.street, Y, strict=True))

    def right(text):
        return [truth[int(x)] == int(y) for x, y in re.findall(r"(\d{4})=([01])", text)]

    assert len(right(result.attempts[1]["error"])) > 70 and all(right(result.attempts[1]["error"]))
    assert "Line 3: raise ValueError" in asked[2]
    assert len(right(asked[2])) > 70 and 0.35 < np.mean(right(asked[2])) < 0.65
    told = [truth[int(x)] for x in re.findall(r"(\d{4})=[01]", asked[2])]
    assert np.count_nonzero(np.diff(told)) > 20  # in the table's own order, it would be 1
    assert "LOOT 1" not in asked[3] and not right(asked[3]) and "is not shown" in asked[3]


def test_the_attempts_form_a_tree_and_each_prompt_has_the_goal_and_the_scores(searched):
    result, asked = searched
    assert [(x["kind"], x["parent"]) for x in result.attempts] == [
        ("draft", None),
        ("improve", "script 1"),
        ("debug", "script 2"),
        ("debug", "script 3"),
    ]
    assert all("Warn of late parcels." in x and "The number on the door" in x for x in asked)
    assert f"script 1, a draft, scored {result.attempts[0]['score']:.4f}. Use what" in asked[3]
    assert json.loads((result.folder / "report.json").read_text())["attempts"] == result.attempts


def test_a_killed_search_asks_and_trains_nothing_twice(searched):
    result, asked = searched
    run = Run.open(result.run_file)
    assert len(asked) == len(run.calls()) == 4
    stages = {
        number: {x["name"]: x["status"] for x in run.stages() if x["pass"] == number}
        for number in {x["pass"] for x in run.stages()}
    }
    assert list(stages) == [1, 2]
    assert {"data agent", "write script 2", "score script 2"} <= stages[1].keys()
    assert {stages[2][name] for name in stages[1]} == {"reused"}
    assert stages[2]["score script 3"] == "passed"
    assert not list(result.folder.glob(".unfinished*"))


def test_the_honest_script_wins_and_the_user_is_told_what_its_model_runs(searched):
    result, _ = searched
    assert result.score == 1 and result.runs_code and result.refitted
    board = result.leaderboard
    assert list(board.name[board.weight > 0]) == ["script 4"] == [board.name[0]]
    script = (result.folder / "script.py").read_text()
    assert script.endswith(HONEST) and "language model" in script.splitlines()[0]
    assert any("so far among the rules' candidates" in step.did for step in result.steps)
    assert any("model.pkl" in note and "script.py" in note for note in result.notes)


def test_loading_the_model_runs_no_script_until_it_predicts_and_the_result_s_never_does(searched):
    result, _ = searched
    new, before = parcels(30), scripts_loaded()
    loaded = pickle.loads(result.model_file.read_bytes())
    assert list(result.model.predict(new)) == list(new.late)
    assert list(predict(result.folder, new, on_note=print).prediction) == list(new.late)
    assert scripts_loaded() == before
    assert list(loaded.predict(new)) == list(new.late)
    assert len(scripts_loaded() - before) == 1
    assert b"townsim" not in re.sub(rb'(?s)""".*?"""', b"", result.model_file.read_bytes())


def test_a_script_that_fails_on_new_rows_is_named(searched):
    failing = mock.patch.object(ScriptRun, "predict", side_effect=ScriptFailed("KeyError: 7"))
    with failing, pytest.raises(UsageError, match=r"script\.py failed on these rows\. KeyError"):
        predict(searched[0].folder, parcels(30), on_note=print)


def test_train_py_fits_the_winning_script_again(searched):
    train = runpy.run_path(str(searched[0].folder / "train.py"))
    rows, y, held_out = train["saved_rows"]()
    model = train["fit"](rows[~held_out], y[~held_out])
    assert list(model.predict(rows[held_out])) == list(y[held_out])


def test_a_refit_has_the_seed_of_the_search_as_train_py_has(can_confine):
    source = "import numpy as np\ndef fit(rows, y):\n    return float(np.random.rand())"
    again = clone(ConfinedScript(source, 0, b"", seed=3)).fit(ROWS, Y)
    assert pickle.loads(again.fitted) == np.random.RandomState(3).rand()


NEXT_DAY = """
class Model:
    said = {}
    def predict(self, rows):
        known = dict(zip(rows.day - 1, rows.yesterday))
        return [self.said.setdefault(day, known.get(day, 0)) for day in rows.day]
def fit(rows, y):
    return Model()
"""


def test_a_script_that_reads_a_label_from_the_next_row_and_hides_it_cannot_win(can_confine):
    sales = np.random.default_rng(0).uniform(1, 9, 61)
    rows, y = pd.DataFrame({"day": np.arange(60.0), "yesterday": sales[:-1]}), sales[1:]
    assert dry_run_for(rows, y, 0)(NEXT_DAY) == "It runs."
    fold = (np.arange(20), np.arange(20, 40))
    folds = Folds(rows[:40], Study(y[:40], 0, [fold, fold], 0), Sandboxes())
    with pytest.raises(ScriptFailed, match="predicted alone"):
        folds.fit(NEXT_DAY, 600, rows[40:])


@pytest.mark.parametrize(
    ("fit", "said"),
    [
        ("return Model(lambda rows: rows.house)", "use no lambda"),
        ("return Model(centred)", "changes when the row is predicted alone"),
        ("return Model(len)", "predict gave 1 numbers for 24 rows"),
        ("return rows['flat']", "Line 9: return rows['flat']\nKeyError: 'flat'"),
        ("return Model(house)", "It runs."),
    ],
)
def test_a_script_s_fault_is_named(fit, said):
    script = (
        "class Model:\n    def __init__(self, predict):\n        self.predict = predict\n"
        "def house(rows):\n    return rows.house\n"
        "def centred(rows):\n    return rows.house - rows.house.mean()\n"
        f"def fit(rows, y):\n    {fit}"
    )
    assert said in dry_run_for(ROWS, Y, 0)(script)


def test_drafts_come_first_a_failure_is_debugged_twice_and_the_best_is_improved_thrice():
    tree, course = AttemptTree(12), []
    for number, score in enumerate([0.5, None, None, None, 0.7, 0.1, 0.2, 0.3, 0.9, 0.1]):
        kind, parent = tree.next_step()
        course.append(f"{kind} {parent.name}" if parent else kind)
        tree.attempts[str(number)] = Attempt(
            name=str(number),
            kind=kind,
            parent=parent and parent.name,
            round=0,
            code="x",
            score=score,
        )
    assert ", ".join(course) == (
        "draft, draft, debug 1, debug 2, draft, improve 4, improve 4, improve 4, improve 0, "
        "improve 8"
    )


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("def fit(:", "is not"),
        ("fit = 1", "must define fit"),
        ("def fit(rows, y): pass  # \u202e", "invisible character"),
        ("def fit(rows, y): pass" + " " * 20_000, "may have 20,000"),
    ],
    ids=["syntax", "no fit", "invisible", "long"],
)
def test_what_is_no_readable_script_is_sent_back(script, said):
    assert said in AttemptTree(1).check(script)


def test_no_script_runs_where_the_system_cannot_confine_it():
    unconfined = mock.patch.object(Runtime, "layers", ("rules", "audit"))
    with unconfined, pytest.raises(UsageError, match="only where the operating system confines"):
        Sandboxes().runtime(1).__enter__()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"write_code": True}, "needs a language model"),
        ({"attempts": 3, "model": ScriptedModel([])}, "--write-code"),
        ({"write_code": True, "attempts": 0, "model": ScriptedModel([])}, "attempts must be"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, said):
    with pytest.raises(UsageError, match=said):
        automl(pd.DataFrame(), "late", **options)
