"""What a search leaves behind: leaks, importances, train.py, and a model to predict with."""

import gzip
import io
import json
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from sample_worlds import code
from typer.testing import CliRunner

from townsim import ScriptedModel, UsageError
from townsim.cli.main import app
from townsim.worlds.automl import automl, predict

INLINE = {"backend": "inline", "trainers": 1}
MINUTES = "(df['left'] - df['came']).dt.total_seconds() / 60"


def visits(count):
    """Plan 012 is for those who spend much. Most of them, and no others, then get a card."""
    rng = np.random.default_rng(count)
    spent = rng.uniform(500, 2500, count).round(2)
    came = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, count), "D")
    large = spent + rng.normal(0, 250, count) > 1500
    return pd.DataFrame(
        {
            "spent": spent,
            "came": came,
            "left": came + pd.to_timedelta(rng.integers(1, 9, count), "D"),
            "city": rng.choice(["Zürich", "Oslo"], count),
            "card_sent": came.where(large & (rng.random(count) < 0.85)),
            "plan": np.where(large, "012", "007"),
        }
    )


NEW = visits(12).drop(columns="plan")
GERMAN = {"index": False, "sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"}


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    visits(100).to_csv(folder / "visits.csv", **GERMAN)
    (folder / "columns.csv").write_text(
        "Name;Type;Description\nSpent;euros;In one visit\ncity;text;Old\nshoe;text;Not there\n"
    )
    mixed = code(f"finish({{'minutes': {MINUTES!r}, 'share': 'df.spent / df.spent.sum()'}})")
    model = ScriptedModel(
        {
            "model's data agent": [code("finish([])")],
            "model's feature agent": [mixed, mixed],
            "model's trainer": [
                code("from sklearn.svm import LinearSVC\nfinish(LinearSVC(C=0.5))"),
            ],
        }
    )
    said = {"goal": "Offer the right plan.", "describe": {"CITY": "Where", "plan": "The contract"}}
    result = automl(
        folder / "visits.csv",
        "plan",
        dictionary=folder / "columns.csv",
        model=model,
        time=1000,
        rounds=1,
        out=folder / "out",
        **said | INLINE,
    )
    return result, model


def homes():
    rng = np.random.default_rng(0)
    area, tags = rng.uniform(30, 200, 60), [["lift", "garden"][: n % 3] for n in range(60)]
    price = area * 1000 + rng.normal(0, 20_000, 60)
    return pd.DataFrame({"area": area, "tags": tags, "noise": rng.random(60), "price": price})


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prices")
    homes().to_parquet(folder / "homes.parquet")
    options = {"refit": True, "time": 0.001, "goal": "Value homes."}
    return automl(folder / "homes.parquet", "price", out=folder / "out", **options | INLINE)


def test_a_model_is_told_the_goal_and_the_meanings_and_the_rules_say_that_they_are_not(
    plans, prices
):
    result, model = plans
    meanings = {"spent": "euros; In one visit", "city": "Where", "plan": "The contract"}
    assert result.meanings == meanings
    for request in model.requests:
        told = "".join(message.content for message in request.messages)
        assert "Offer the right plan." in told
        assert "'spent': euros; In one visit" in told
    assert any("such as 'shoe'" in note for note in result.notes)
    assert any("only recorded" in note for note in prices.notes)


def test_the_valid_formulas_of_a_refused_proposal_are_tried(plans):
    result, model = plans
    recipes = "".join(result.leaderboard.recipe)
    assert MINUTES in recipes
    assert "sum()" not in recipes
    assert any("sum, used in this way" in r.messages[-1].content for r in model.requests)


def test_lightgbm_is_among_the_candidates(plans):
    assert plans[0].leaderboard.recipe.str.startswith("LGBMClassifier(").any()


def test_a_column_that_is_filled_for_one_class_only_is_named_as_a_likely_leak(plans):
    result, _ = plans
    assert list(result.leaks) == ["card_sent"]
    assert "in 0.0% of the rest" in result.leaks["card_sent"]
    assert any("'card_sent' is a likely leak" in note for note in result.notes)
    assert "likely_leaks=['card_sent']" in repr(result)


def test_importances_put_first_what_the_target_depends_on(prices):
    first, *others = prices.importances.items()
    assert first[0] == "area"
    assert first[1] > 1
    assert {name for name, fall in others if abs(fall) < 0.1} == {"tags", "noise"}


def test_a_refitted_model_has_learnt_from_all_rows_and_keeps_the_earlier_score(prices):
    [member] = prices.model[-1].members
    assert member[0].columns_["numbers"][-1].n_samples_seen_ == 60
    held = homes().iloc[prices.hold_out]
    assert prices.refitted
    assert prices.model.score(held, held.price) != prices.score > 0.7


def test_a_column_of_lists_is_used_and_reads_the_same_from_parquet_as_from_python(prices):
    assert any("'tags' holds lists" in note for note in prices.notes)
    homes().to_parquet("new.parquet")
    expected = prices.model.predict(homes())
    assert list(predict(prices.folder, "new.parquet").prediction) == list(expected)


WITHOUT_TOWNSIM = """
import pickle, runpy, sys
sys.modules["townsim"] = None
outputs = []
for script, data, copies, rows in pickle.load(open("jobs", "rb")):
    models = list(map(pickle.loads, copies))
    for more in ([], [data]):
        sys.argv = [script, *more, "--out", "again.pkl"]
        runpy.run_path(script, run_name="__main__")
        models.append(pickle.load(open("again.pkl", "rb")))
    outputs.append([getattr(m, "predict_proba", m.predict)(rows) for m in models])
pickle.dump(outputs, open("outputs", "wb"))
"""


def test_train_py_and_a_model_that_is_pickled_again_need_no_townsim(plans, prices):
    jobs = []
    for result, data, rows in ((plans[0], "visits.csv", NEW), (prices, "homes.parquet", homes())):
        loaded = pickle.loads(result.model_file.read_bytes())
        copies = [pickle.dumps(loaded), cloudpickle.dumps(loaded)]  # as for joblib's workers
        jobs.append(
            (str(result.folder / "train.py"), str(result.folder.parent / data), copies, rows)
        )
    Path("jobs").write_bytes(pickle.dumps(jobs))
    done = subprocess.run([sys.executable, "-c", WITHOUT_TOWNSIM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (*of_plans, from_all_visits), of_prices = pickle.loads(Path("outputs").read_bytes())
    for outputs in of_plans:
        np.testing.assert_allclose(outputs, plans[0].model.predict_proba(NEW), rtol=1e-9)
    for outputs in of_prices:
        np.testing.assert_allclose(outputs, prices.model.predict(homes()), rtol=1e-9)
    assert 0 < np.abs(from_all_visits - of_plans[0]).mean() < 0.2
    assert f"accuracy on 20 held-out rows: {plans[0].score:.4f}" in done.stdout


def test_a_train_py_of_the_user_s_own_is_never_replaced(tmp_path):
    (tmp_path / "train.py").write_text("mine")
    with pytest.raises(UsageError, match="train.py is no part of a result"):
        automl(homes(), "price", out=tmp_path, overwrite=True, **INLINE)


def workbook(frame):
    with pd.ExcelWriter(data := io.BytesIO()) as writer:
        pd.DataFrame({"city": ["Notes"]}).to_excel(writer, sheet_name="about")
        frame.to_excel(writer, sheet_name="rows", index=False, startrow=2)
    return data.getvalue()


FORMS = {
    "as in training": NEW.to_csv(**GERMAN).encode("cp1252"),
    "commas and points": NEW.to_csv(index=False).encode(),
    "American": NEW.assign(spent=NEW.spent.map("${:,.2f}".format))
    .to_csv(index=False, date_format="%m/%d/%Y")
    .encode("utf-16"),
    "other headings, under a title": b"Visits\n\n"
    + NEW.iloc[:, ::-1].rename(columns=str.upper).to_csv(sep="\t").encode(),
    "xlsx": workbook(NEW),
    "Parquet": NEW.to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_new_rows_get_the_same_predictions_however_they_were_saved(plans, form):
    model = plans[0].model
    Path("new").write_bytes(FORMS[form])
    made = predict(plans[0].folder, "new", probabilities=True, on_note=print)
    assert list(made.prediction) == list(model.predict(NEW))
    assert set(made.prediction) == {"007", "012"}
    np.testing.assert_allclose(made.probability_012, model.predict_proba(NEW)[:, 1])


HEAD = "spent,came,left,city,card_sent\n"
ROW = "900,2024-02-01,2024-02-03,Oslo,2024-02-01\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEAD, "no rows below"),
        (HEAD.replace("city", "town") + ROW, "lack: 'city'. Its other columns are 'town'"),
        ("spent," + HEAD + "1," + ROW, "two columns could be 'spent'"),
        (HEAD + ROW.replace("900", "1.250"), "line 2, column 'spent'.*--decimal"),
        (HEAD + ROW.replace("900", "9 kg"), "line 2: the model learnt 'spent' as numbers"),
    ],
)
def test_new_rows_that_cannot_be_understood_are_refused_with_the_cause(plans, text, cause):
    Path("new.csv").write_text(text)
    with pytest.raises(UsageError, match=cause):
        predict(plans[0].folder, "new.csv")


def test_what_is_assumed_of_new_rows_is_a_warning(plans):
    rows = pd.read_csv(io.StringIO(HEAD + ROW * 2 + "much,01/02/2024,,Lima,\n-,,,,\n"))
    rows = rows.set_axis([6, 7, 8, 9])
    with warnings.catch_warnings(record=True, action="always") as caught:
        made = predict(plans[0].model_file, rows)
    said = "\n".join(str(each.message) for each in caught)
    assert "'01/02/2024' are read with the day first" in said
    assert "'much' in row 3" in said
    assert "'Lima' in row 3" in said
    assert "all the same: 1, such as row 4" in said
    assert made.drop(columns="prediction").equals(rows)


def townsim(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def test_the_command_writes_the_rows_with_their_predictions(plans):
    NEW.assign(note=["=1+1", "-3.5", "+"] * 4).to_csv("new.csv", index=False)
    command = ("predict", plans[0].folder, "new.csv", "--probabilities")
    done = townsim(*command, "--out", "made.csv")
    assert done.stdout == "Wrote 12 predictions to made.csv.\n"
    assert "before 4 texts" in done.stderr
    made = pd.read_csv("made.csv", dtype=str)
    assert list(made) == [*NEW, "note", "prediction", "probability_007", "probability_012"]
    assert list(made.prediction) == list(plans[0].model.predict(NEW))
    assert list(made.note[:3]) == ["'=1+1", "-3.5", "+"]
    assert townsim(*command).stdout == Path("made.csv").read_text()
    assert json.loads(townsim(*command, "--out", "made.parquet", "--json").stdout)["rows"] == 12
    assert pd.read_parquet("made.parquet").note[0] == "=1+1"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["OUT", "new.csv", "--out", "new.csv"], "exists"),
        (["OUT", "new.csv", "--out", "new.csv", "--overwrite"], "holds the rows themselves"),
        (["OUT", "new.csv", "--out", "made.xls"], "saved as .csv"),
        (["OUT", "new.csv", "--probabilities"], "has no probabilities"),
        ([".", "new.csv"], "model.pkl cannot be read"),
        (["new.csv", "OUT"], "not a model that townsim automl saved"),
        (["cut.pkl", "new.csv"], "is damaged"),
    ],
)
def test_a_mistake_in_the_command_is_named(prices, args, cause):
    homes().to_csv("new.csv")
    Path("cut.pkl").write_bytes(prices.model_file.read_bytes()[:-40])
    with pytest.raises(UsageError, match=cause):
        townsim("predict", *(prices.folder if arg == "OUT" else arg for arg in args))


def test_a_released_version_s_folder_predicts():
    pytest.importorskip("sklearn", "1.9.1")  # the version that fitted it
    released = Path(__file__).parents[2] / "fixtures" / "format-1" / "automl"
    for path in released.glob("*.gz"):
        Path(path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    known = json.loads((released / "expected.json").read_text())
    rows = pd.DataFrame(known["rows"]).astype({"width": float, "built": "datetime64[s]"})
    rows.to_csv("new.csv", **GERMAN)
    for source in (".", "model.pkl"):
        assert list(predict(source, "new.csv").prediction) == pytest.approx(known["predictions"])
