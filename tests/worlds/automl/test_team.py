"""Whole searches: by the rules alone, with scripted advice, and with a model that is no use."""

import asyncio
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sample_worlds import code
from sklearn.metrics import fbeta_score, make_scorer, r2_score

from townsim import ModelUnavailable, Run, Runtime, ScriptedModel, Session, UsageError
from townsim.worlds.automl import automl
from townsim.worlds.automl.tools import Study, criticise, invent

QUICK = {"backend": "inline", "time": 1000, "trainers": 1}


def parcels(count=120):
    """A parcel is late if its two numbers add up to an odd one, which no learner can see."""
    rng = np.random.default_rng(count)
    street, house = rng.integers(1000, 9000, (2, count))
    late = (street + house) % 2
    return pd.DataFrame(
        {
            "parcel_id": rng.permutation(count),
            "street": street,
            "house": house,
            "colour": rng.choice(["red", "blue"], count),
            "refund": np.where(late, rng.uniform(1, 9, count), np.nan),
            "late": np.where(late, "late", "on time"),
        }
    )


PARCELS = parcels()
ODD = "(df.street + df.house) % 2"
SCRIPT = {
    "model's data agent": [code("finish([])")],
    "model's feature agent": [
        code("finish({'cheat': 'y'})"),
        code(f"finish({{'odd': {ODD!r}}})"),
        code("finish({})"),
    ],
    "model's trainer": [
        # It learns by heart all the labels that it can reach.
        code(
            "from sklearn.frozen import FrozenEstimator\n"
            "from sklearn.tree import DecisionTreeClassifier as Tree\n"
            "finish(FrozenEstimator(Tree().fit(df[['street']], y)))"
        ),
        code("finish(Tree(max_depth=-1))"),
        code("finish(Tree(max_depth=2))"),
    ],
    "model's critic": [code("finish(Finding('Colour is noise.', 'omit', ('colour', 'house')))")],
}


@pytest.fixture(scope="module")
def advised(tmp_path_factory):
    """The result, the scripted model, and every frame that was put into a runtime."""
    model, frames = ScriptedModel(SCRIPT), []
    with pytest.MonkeyPatch.context() as patch:
        for kind in (Runtime, Session):

            def inject(self, name, value, *rest, _inject=kind.inject, **named):
                if isinstance(value, pd.DataFrame):
                    frames.append((name, value))
                return _inject(self, name, value, *rest, **named)

            patch.setattr(kind, "inject", inject)
        out = tmp_path_factory.mktemp("advised")
        return automl(PARCELS, "LATE", model=model, rounds=2, out=out, **QUICK), model, frames


def test_an_agent_s_feature_wins_where_the_plain_search_cannot(advised):
    result, _, _ = advised
    board = result.leaderboard
    assert board[~board.recipe.str.contains("% 2") & (board["round"] > 0)].score.max() < 0.7
    assert result.features["odd"] == ODD
    assert "model's feature agent" in board[board.weight > 0].ideas_from.iloc[0]
    assert result.score == 1 > 0.6 > result.baseline


def test_the_critic_s_finding_changes_the_next_round(advised):
    result, model, _ = advised
    theirs = result.leaderboard[result.leaderboard.recipe.str.contains("without colour, house")]
    assert set(theirs["round"]) == {2}
    assert theirs.ideas_from.str.contains("model's critic").any()
    asked = [r for r in model.requests if r.agent == "model's feature agent"]
    assert "Colour is noise." in asked[-1].messages[-1].content


def test_wrong_ideas_go_back_to_their_agent_and_then_fall_back(advised):
    result, model, _ = advised
    told = "\n".join(request.messages[-1].content for request in model.requests)
    assert "y is not allowed" in told
    assert "no FrozenEstimator" in told
    [step] = result.fell_back
    assert (step.agent, step.round, step.played_by) == ("model's trainer", 1, "scripted")
    assert "max_depth" in step.did
    assert "DecisionTreeClassifier(max_depth=2)" in "".join(result.leaderboard.recipe)
    assert "fell back" in str(Run.open(result.run_file).stages())


def test_identifiers_and_leaks_are_dropped_and_reported(advised):
    reasons = {name: why.partition(":")[0] for name, why in advised[0].dropped.items()}
    assert reasons == {"parcel_id": "identifier", "refund": "leaks the target"}


def test_no_runtime_gets_the_hold_out_and_the_model_sees_one_fold(advised):
    result, _, frames = advised
    held = set(PARCELS.iloc[result.hold_out][["street", "house"]].itertuples(index=False))
    assert len(held) == 24
    for _, frame in frames:
        assert not held & set(frame[["street", "house"]].itertuples(index=False))
    assert {name: len(frame) for name, frame in frames} == {"table": 96, "df": 20}
    # The other 76 rows are all that a cross-validation score counts.
    assert all(round(score * 76, 6).is_integer() for score in result.leaderboard.score)


WITHOUT_TOWNSIM = """
import json, pickle, sys
class Absent:
    def find_spec(name, *_):
        if name in ("townsim", "pyarrow"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent)
import pandas
model, rows = pickle.load(open(sys.argv[1], "rb")), pandas.read_csv("new.csv")
print(json.dumps([*model.predict(rows), *model.predict(rows[:1])]))
"""


def test_the_saved_model_predicts_from_raw_rows_without_townsim(advised):
    new = parcels(30)
    new.drop(columns=["late", "refund"]).assign(colour="green").to_csv("new.csv", index=False)
    command = [sys.executable, "-c", WITHOUT_TOWNSIM, advised[0].model_file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == ""
    assert json.loads(done.stdout) == [*new.late, new.late[0]]


def test_an_earlier_result_is_not_overwritten_unasked(advised):
    before = advised[0].model_file.read_bytes()
    with pytest.raises(UsageError, match="model.pkl exists"):
        automl(PARCELS, "late", out=advised[0].folder, **QUICK)
    assert advised[0].model_file.read_bytes() == before


def test_a_model_that_cannot_be_reached_is_a_mistake_and_leaves_nothing(tmp_path):
    model = ScriptedModel([ModelUnavailable("no server")] * 3)
    with pytest.raises(UsageError, match="no server"):
        automl(PARCELS, "late", model=model, out="out", **QUICK)
    assert list(tmp_path.iterdir()) == []


def test_a_useless_or_silent_model_still_leaves_a_model_scored_by_the_user_s_scorer():
    async def reply(request):
        if "feature" in request.agent:
            await asyncio.sleep(1000)
        return code("df.fit(")

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": (x := rng.normal(size=80)), "y": x + rng.normal(size=80) / 2 > 0})
    scorer = make_scorer(fbeta_score, beta=2)
    options = QUICK | {"time": 3, "rounds": 1}
    result = automl(table, "y", model=ScriptedModel(reply), metric=scorer, **options)
    assert len(result.fell_back) == 3
    assert "share of the time" in result.fell_back[1].did
    held = table.iloc[result.hold_out]
    assert result.score == scorer(result.model, held, held.y) > 0.6


def test_the_rule_based_critic_and_feature_agent_read_the_errors():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(400, 3)), columns=["a", "b", "c"])
    folds = [([], np.arange(400))]
    rare = Study((rows.a > 1).to_numpy(int), 2, folds, 0)
    assert criticise(rows, rare, np.array([[0.9, 0.1]] * 400))[0].advice == "balance"
    assert "balance" not in str(criticise(rows, rare, np.eye(2)[rare.y]))
    skewed = Study(np.exp(rows.a.to_numpy()), 0, folds, 0)
    assert criticise(rows, skewed, skewed.y * 1.2)[0].advice == "log_target"
    product = Study((rows.a * rows.c).to_numpy(), 0, folds, 0)
    assert next(iter(invent(rows, product, np.zeros(400), [], []))) in ("a * c", "c * a")


def test_default_boosting_is_tried_and_can_win_however_short_the_time():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"kind": rng.choice(list("abcd"), 250), "size": rng.normal(size=250)})
    table["y"] = table.kind.isin(["a", "b"]) ^ (table["size"] > 0)
    # With no time, only default boosting and the linear model are tried.
    result = automl(table, "y", **QUICK | {"time": 0.001})
    assert list(result.leaderboard.name[result.leaderboard.weight > 0]) == ["default boosting"]
    assert result.score > 0.9


def test_the_rules_alone_learn_from_messy_columns_in_time_order():
    count, rng = 90, np.random.default_rng(0)
    days = pd.date_range("2023-01-01", periods=count)
    size, urgent = rng.uniform(1, 9, count).round(1), rng.random(count) < 0.5
    table = pd.DataFrame(
        {
            "day": days.strftime("%d.%m.%Y"),
            "size": [f"{value} kg".replace(".", ",") for value in size],
            "note": [
                f"{'very urgent' if u else 'in no hurry'} order {n}" for n, u in enumerate(urgent)
            ],
            "unused": None,
            "cost": 3 * size + 20 * urgent + rng.normal(size=count),
        }
    ).sample(frac=1, random_state=0)
    result = automl(table, "cost", order_by="day", rounds=1, **QUICK)
    held = table.iloc[result.hold_out]
    assert sorted(held.index) == list(range(72, 90))
    assert result.score == r2_score(held.cost, result.model.predict(held)) > 0.8
    assert list(result.dropped) == ["unused"]
    scores = result.leaderboard.set_index("name").score
    assert scores.iloc[0] >= scores["default boosting"] > scores["baseline"]
    with pytest.raises(ValueError, match="lack these columns: 'size'"):
        result.model.predict(held.drop(columns="size"))


BRIEF = QUICK | {"time": 0.001}


def test_the_rules_alone_are_one_pass_with_no_model_call(tmp_path):
    automl(PARCELS, "LATE", out=tmp_path, **BRIEF | {"trainers": 2})
    stages = Run.open(tmp_path / "run.db").stages()
    assert any(stage["name"].startswith("fit") for stage in stages)
    assert {(stage["pass"], stage["status"]) for stage in stages} == {(1, "passed")}
    assert len({stage["name"] for stage in stages}) == len(stages)
    assert Run.open(tmp_path / "run.db").calls() == []


def test_an_interrupted_search_reuses_its_trials_for_the_same_table_alone(caplog):
    def interrupt(step):
        if "so far" in step.did:
            raise KeyboardInterrupt

    def reused(table):
        result = automl(table, "late", out="out", overwrite=True, **BRIEF)
        return [x["name"] for x in Run.open(result.run_file).stages() if x["status"] == "reused"]

    with pytest.raises(KeyboardInterrupt):
        automl(PARCELS, "late", out="out", on_step=interrupt, **BRIEF)
    assert "start it again with --out" in caplog.text
    assert reused(PARCELS.assign(house=PARCELS.house + 1)) == []
    assert reused(PARCELS) == ["data agent", "round 1: batch 1"]


def miss(truth, predictions):
    return np.abs(truth - predictions).mean()


@pytest.fixture(scope="module")
def gappy(tmp_path_factory):
    """Each row is there twice, and the first ten have no target."""
    x = np.random.default_rng(0).normal(size=30)
    once = pd.DataFrame({"x": x, "seen": pd.date_range("2024-01-01", periods=30), "y": 3 * x})
    table = pd.concat([once[:10].assign(y=np.nan), once, once])
    out = tmp_path_factory.mktemp("gappy")
    return table, automl(table, "y", metric=miss, keep="x", seed=np.int64(1), out=out, **BRIEF)


def test_a_loss_of_any_name_is_lowered_and_the_hold_out_indexes_the_user_s_table(gappy):
    table, result = gappy
    held = table.iloc[result.hold_out]
    assert result.metric == "neg_miss"
    assert result.score == -miss(held.y, result.model.predict(held)) > result.baseline


def test_copies_on_both_sides_of_the_split_are_noted(gappy):
    assert "repeat a training row" in gappy[1].notes[-1]


def test_rows_come_in_any_usual_shape_and_an_unreadable_cell_is_not_passed_over(gappy):
    table, result = gappy
    rows, read = table[["x", "seen"]][:2], result.model[0].transform
    for same in (rows.to_dict("list"), rows.to_numpy().tolist(), rows.iloc[0]):
        assert read(same).iloc[0].equals(read(rows).iloc[0])
    days = read({"x": [1, 1, 1], "seen": ["05.01.2024", "1/31/2024", "2/2/2024"]}).seen
    assert list(days.dt.day_of_year) == [5, 31, 33]
    with pytest.warns(UserWarning, match="'seen'.*such as '05/01/2024'"):
        result.model.predict({"x": 1, "seen": "05/01/2024"})


def test_a_rare_class_is_found_at_once_though_the_earliest_rows_have_none():
    rng = np.random.default_rng(0)
    x, day = rng.normal(size=200), np.arange(200)
    table = pd.DataFrame({"x": x, "day": day, "y": (x + rng.normal(size=200) > 2) & (day > 30)})
    result = automl(table, "y", metric="balanced_accuracy", order_by="day", **BRIEF)
    board = result.leaderboard
    plain = board[~board.recipe.str.contains("balanced") & (board["round"] > 0)]
    assert len(plain) == 2
    assert board.score[0] > plain.score.max() + 0.05


def test_what_is_the_same_throughout_a_group_is_not_taken_for_a_leak():
    rng, patient = np.random.default_rng(0), np.repeat(np.arange(12), 6)
    ill = patient % 2
    table = pd.DataFrame({"who": patient, "age": rng.uniform(20, 80, 12)[patient], "ill": ill})
    result = automl(table.assign(treated=ill), "ill", group="who", **BRIEF)
    assert list(result.dropped) == ["who", "treated"]


def test_a_model_is_saved_even_if_the_metric_refuses_its_last_predictions():
    day = np.arange(50)
    table = pd.DataFrame({"day": day, "y": np.maximum(42 - day, 0) * 10})
    result = automl(table, "y", metric="mean_squared_log_error", order_by="day", **BRIEF)
    assert "cannot score the hold-out" in result.notes[-1]
    assert json.loads((result.folder / "report.json").read_text())["score"] is None
