"""A table gives the same problem however it was saved, or a message that names the cause."""

import datetime
import io
import re
import zipfile

import numpy as np
import pandas as pd
import pytest

from townsim import UsageError
from townsim.worlds.automl import automl
from townsim.worlds.automl.problem import make_problem
from townsim.worlds.automl.table import from_frame, read_table

FRAME = pd.DataFrame(
    {
        "city": ["Zürich", "Málaga", "Oslo", "Besançon"] * 10,
        "joined": [datetime.datetime(2024, 1 + n % 12, 1 + n % 27) for n in range(40)],
        "weight": [np.nan if n == 3 else 1000.25 + 37.5 * n for n in range(40)],
        "label": ["stay", "leave"] * 20,
    }
)
CSV = FRAME.to_csv(index=False)
HEAD, BODY = CSV.split("\n", 1)
GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")


def workbook(**sheets):
    with pd.ExcelWriter(data := io.BytesIO()) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=2, startcol=1)
    return data.getvalue()


def saved(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / "t.csv"


def read(tmp_path, content, target="label", sheet=None, **how):
    table = read_table(saved(tmp_path, content), target, sheet)
    return make_problem(table, target, **how), table.notes


FORMS = {
    "plain": CSV,
    "semicolons and decimal commas": GERMAN,
    "thousands": re.sub(r";(\d)(\d{3},)", r";\1.\2", GERMAN),
    "tabs": CSV.replace(",", "\t"),
    "byte-order mark": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": GERMAN.encode("cp1252"),
    "utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "titles": f"Members, by city\nExported:,2024\n\n{CSV}",
    "empty rows": f"{HEAD}\n,,,\n\n{BODY}\n,,,\n",
    "total": f"{CSV}Total,,70000,\nSource: the club\n",
    "units row": f"{HEAD}\n,,kg,\n{BODY}",
    "units": re.sub(r"(\.[27]5)", r"\1 kg", CSV),
    "separator line": f"sep=|\n{CSV.replace(',', '|')}",
    "joined files": CSV.replace("\nOslo", f"\n{HEAD}\nOslo", 1),
    "target's case": CSV.replace("label", " LABEL "),
    "label's case": CSV.replace("stay", "Stay ", 1),
    "month first": FRAME.to_csv(index=False, date_format="%m/%d/%Y"),
    "month names": FRAME.to_csv(index=False, date_format="%d %b %Y"),
    "some serial dates": CSV.replace("2024-01-01", "45292").replace("2024-02-02", "45324"),
    **{f"missing {gap}": FRAME.to_csv(index=False, na_rep=gap) for gap in ("NA", "?", "#N/A", "-")},
    "xlsx": workbook(about=pd.DataFrame({"note": ["members"]}), data=FRAME),
    "parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_is_the_same_however_it_was_saved(tmp_path, form):
    problem, _ = read(tmp_path, FORMS[form])
    assert list(problem.rows) == ["city", "joined", "weight"]
    assert list(problem.rows.city) == list(FRAME.city.str.casefold())
    assert list(problem.rows.joined) == list(FRAME.joined)
    np.testing.assert_array_equal(problem.rows.weight, FRAME.weight)
    assert list(problem.labels[problem.y]) == list(FRAME.label)


@pytest.mark.parametrize(
    ("name", "cells", "values"),
    [
        ("x", ["(1,200.50)", "$(3)", "4.5-", "$7"], [-1200.5, -3, -4.5, 7]),
        ("x", ["1 day", "2 days"], [1, 2]),
        ("x", ["1 kg", *["2 g"] * 19], ["1 kg", "2 g"]),
        ("x", pd.to_timedelta(["1min", "2h"]), [60, 7200]),
        ("x", ["9999-12-31", "2024-01-31"], [pd.Timestamp("9999-12-31")]),
        ("Order Date", [45322.5, 45323], [pd.Timestamp("2024-01-31 12:00")]),
        ("salary", [45322, 45323], [45322, 45323]),
        ("sales_to_date", [45322, 45323], [45322, 45323]),
    ],
)
def test_a_column_is_read_as_it_was_meant(name, cells, values):
    frame = pd.DataFrame({name: list(cells) * (40 // len(cells)), "label": FRAME.label})
    assert (
        list(make_problem(from_frame(frame, "label"), "label").rows[name][: len(values)]) == values
    )


def test_what_is_skipped_or_unreadable_is_noted_with_its_line(tmp_path):
    _, notes = read(
        tmp_path, "Members\n" + CSV.replace("1037.75", "heavy").replace(",stay", ",", 1)
    )
    assert "The header is line 2" in notes[0]
    assert "'heavy' in line 4" in notes[1]
    assert "no 'label' were left out: 1" in notes[2]


DOUBTFUL_DATES = "when,label\n" + "01/02/2024,a\n03/02/2024,b\n" * 20
DOUBTFUL_NUMBERS = "size;label\n" + "1.234;a\n2.500;b\n" * 20


def test_an_option_settles_what_is_ambiguous(tmp_path):
    assert read(tmp_path, DOUBTFUL_DATES, dates="day-first")[0].rows.when[0].month == 2
    assert read(tmp_path, DOUBTFUL_DATES, dates="month-first")[0].rows.when[0].month == 1
    assert read(tmp_path, DOUBTFUL_NUMBERS, decimal="comma")[0].rows["size"][0] == 1234
    assert read(tmp_path, DOUBTFUL_NUMBERS, decimal="point")[0].rows["size"][0] == 1.234
    assert len(read(tmp_path, workbook(a=FRAME, b=FRAME[:32]), sheet="B")[0].y) == 32


def archive():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as zipped:
        zipped.writestr("t.csv", CSV)
    return data.getvalue()


MISTAKES = [
    (DOUBTFUL_DATES, {}, "line 2, column 'when'.*--dates day-first"),
    (DOUBTFUL_NUMBERS, {}, "line 2, column 'size'.*--decimal comma"),
    (workbook(a=FRAME, b=FRAME), {}, "'a' and 'b' each have 'label'.*--sheet"),
    (CSV, {"target": "lable"}, "Did you mean 'label'"),
    (CSV, {"target": "price"}, "The columns are 'city', 'joined'"),
    ("1,2,3\n" * 40, {}, "add a row of column names"),
    (CSV.replace("city", "label"), {}, "two columns are named 'label'"),
    (CSV.replace("leave", "stay"), {}, "single class"),
    (CSV.replace("leave", "stay", 18), {}, "too few rows: two classes"),
    (FRAME[:9].to_csv(), {}, "too few rows: 9"),
    (HEAD, {}, "too few rows: 0"),
    ("", {}, "it is empty"),
    ("label\n" + "a\nb\n" * 20, {}, "one column"),
    (CSV.replace("Oslo", "Oslo, Norway", 1), {}, "line 4 has 5 cells"),
    (CSV.replace("Oslo", '"Oslo', 1), {}, "line 4: a quotation mark"),
    (archive(), {}, "not an xlsx workbook"),
    (FRAME.to_parquet()[:99], {}, "damaged Parquet"),
    (CSV, {"target": "joined"}, "holds dates"),
    (CSV, {"metric": "acuracy"}, "Did you mean 'accuracy'"),
    (CSV, {"metric": "rmse"}, "regression needs numbers"),
    (CSV, {"target": "city", "metric": "f1"}, "Try f1_macro"),
    (CSV, {"group": "city"}, "too few groups"),
    (CSV, {"order_by": "city"}, "neither dates nor numbers"),
    (CSV, {"drop": ["city", "joined", "weight"]}, "no column is left"),
    (CSV.replace("leave", "gone", 1), {"metric": "roc_auc_ovr"}, "'gone' is missing from one side"),
    (CSV, {"model": "qwen3"}, "such as OpenAIModel"),
    (CSV, {"encoding": "ansi-x"}, "'ansi-x' is not an encoding"),
    (CSV, {"seed": -1}, "seed must be"),
    (CSV.replace("Oslo", "NA"), {"target": "city"}, "line 4: 'NA'.*--na-labels class"),
    (FRAME.assign(label=[[1]] * 40).to_parquet(), {}, "the target 'label' holds lists"),
    (CSV, {"describe": {"wieght": "kg"}}, "Did you mean 'weight'"),
    (CSV, {"describe": "columns.csv"}, "given as dictionary"),
    (CSV, {"dictionary": "t.csv"}, "t.csv: no row names a column"),
    (CSV, {"goal": "x" * 60_000}, "may have 50,000"),
]


@pytest.mark.parametrize(("content", "options", "cause"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named_before_anything_is_started_or_written(
    tmp_path, content, options, cause
):
    with pytest.raises(UsageError, match=cause):
        automl(saved(tmp_path, content), **{"target": "label", **options})
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["0", "1.0"], [0, 1]),
        (["TRUE", "false"], [False, True]),
        (["None", "Mild"], ["Mild", "None"]),
        (["Aa", "AA"], ["AA", "Aa"]),
        (["007", "012"], ["007", "012"]),
        (["007", "7"], ["007", "7"]),
        (["5 kg", "10 kg"], ["10 kg", "5 kg"]),
        (["+", "-"], ["+", "-"]),
        (["1", "?"], ["1", "?"]),
    ],
)
def test_labels_keep_their_type_and_spelling(tmp_path, cells, labels):
    problem, _ = read(tmp_path, "x,label\n" + "".join(f"{n},{cells[n % 2]}\n" for n in range(40)))
    assert repr(problem.labels.tolist()) == repr(labels)


@pytest.mark.parametrize(
    ("cells", "gap", "choice", "labels"),
    [
        (["EU", "AS", "NA"], "", "class", ["AS", "EU", "NA"]),
        (["EU", "AS", "NA"], "", "missing", ["AS", "EU"]),
        (["EU", "AS", "NA"], "NA", None, ["AS", "EU"]),
        (["yes", "no", "NA"], "", None, ["no", "yes"]),
        (["+", "-", "?"], "", None, ["+", "-"]),
        (["1", "2", "-"], "", "class", ["-", "1", "2"]),
    ],
)
def test_a_mark_for_missing_is_a_class_if_the_table_or_the_user_says_so(
    tmp_path, cells, gap, choice, labels
):
    lines = "".join(f"{n or gap},{cells[n % 3]}\n" for n in range(60))
    problem, notes = read(tmp_path, "x,label\n" + lines, na_labels=choice)
    assert problem.labels.tolist() == labels
    assert choice or "--na-labels" in notes[0]


def test_a_frame_s_labels_of_text_stay_text():
    frame = FRAME.assign(label=["1", "2"] * 20)
    assert make_problem(from_frame(frame, "label"), "label").labels.tolist() == ["1", "2"]


@pytest.mark.parametrize("target", ["label", "weight"])
def test_no_group_is_split_and_no_fold_learns_from_the_future(target):
    frame = pd.concat([FRAME.assign(club=range(40))] * 3)
    by_group = make_problem(from_frame(frame, target), target, group="club")
    in_time = make_problem(from_frame(frame, target), target, order="joined")
    for problem in (by_group, in_time):
        train, held = problem.hold_out(seed=1)
        assert sorted([*train, *held]) == list(range(len(problem.y)))
        for learnt, tested in [(train, held), *problem.folds(train, seed=1)]:
            before, after = problem.rows.iloc[learnt], problem.rows.iloc[tested]
            if problem is by_group:
                assert not set(before.club) & set(after.club)
            else:
                assert before.joined.max() < after.joined.min()
