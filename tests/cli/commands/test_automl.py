"""`townsim automl`, as a user runs it."""

import json

import pandas as pd
import pytest
from fake_server import FakeServer, error
from sample_worlds import code
from sklearn.datasets import load_iris


def test_it_shows_progress_prints_json_and_saves_a_folder(cli):
    iris = load_iris(as_frame=True).frame[50:].rename(columns={"target": "Species"})
    iris["=cmd\x1b[31m"] = 1
    iris.to_csv(cli.folder / "iris.csv", sep=";", decimal=",")
    with FakeServer(lambda body: code("print(df.shape)")) as server:
        done = cli(
            *("automl", "iris.csv", "--target", "species", "--rounds", 1, "--out", "out", "--json"),
            *("--backend", "inline", "--model", "fake", "--base-url", server.url, "--max-calls", 2),
        )
    result = json.loads(done.stdout)
    assert (result["task"], result["metric"], result["rows"]) == ("classification", "accuracy", 100)
    assert result["score"] > 0.8 > result["baseline"]
    assert list(result["dropped"]) == ["Unnamed: 0", "=cmd"]
    assert result["model_file"] == str(cli.folder / "out" / "model.pkl")
    assert (result["model_calls"], len(server.requests), len(result["fell_back"])) == (2, 2, 3)
    assert "trainer 2 (rule-based): cross-validated" in done.stderr
    saved = sorted(path.name for path in (cli.folder / "out").iterdir())
    assert saved == [
        "leaderboard.csv",
        "model.pkl",
        "report.json",
        "rows.parquet",
        "run.db",
        "train.py",
    ]
    names = set(pd.read_csv(cli.folder / "out" / "leaderboard.csv").name)
    assert {"baseline", "default boosting"} < names


def test_a_model_that_writes_scripts_has_room_for_them(cli):
    pd.DataFrame({"x": [1, 2, 3] * 20, "y": [0, 1] * 30}).to_csv(cli.folder / "a.csv", index=False)
    with FakeServer(lambda body: error(401)) as server:
        done = cli(
            *("automl", "a.csv", "--target", "y", "--write-code", "--trainers", 1),
            *("--backend", "inline", "--model", "fake", "--base-url", server.url),
            status=2,
        )
    if "confines" in done.stderr:
        pytest.skip("this machine cannot confine a kernel")
    assert [request["max_tokens"] for request in server.requests] == [8192]


def test_a_mistake_is_one_line(cli):
    line = cli.mistake("automl", "absent.csv", "--target", "y")
    assert line == "townsim: absent.csv: it cannot be read: No such file or directory."
