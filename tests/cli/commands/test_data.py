"""`survey`, `panel` and `--personas`. The server is a fake with scripted replies."""

import csv
import io

from fake_server import FakeServer


def rows(done):
    return list(csv.DictReader(io.StringIO(done.stdout)))


def test_a_study_goes_from_a_table_of_personas_to_tables_of_answers_and_fields(cli):
    (cli.folder / "people.csv").write_text("Name;Opinion\n=ada;12,5\nbo;80")
    (cli.folder / "items.toml").write_text('ticks = [0, 1]\nitems.x = {question="?", scale=[1, 7]}')
    with FakeServer(
        lambda body: '{"value": 3}' if "interviewer" in str(body) else "pass"
    ) as server:
        model = ["--model", "m", "--base-url", server.url]
        cli("run", "feed", "--personas", "people.csv", "--ticks", 1, "--out", "a.db", *model)
        survey = ["survey", "a.db", "items.toml", "--backend", "inline"]
        assert "1 of 2 waves" in cli(*survey, "--max-calls", 3, status=1).stderr
        assert cli.json_of(*survey)["model_calls"] == 1
    answers = [(row["tick"], row["agent"], row["value"]) for row in rows(cli(*survey))]
    assert answers == [(tick, agent, "3") for tick in "01" for agent in ("'=ada", "bo")]
    assert rows(cli("panel", "a.db", "opinion", "muted", "--tick", 1))[0] == {
        "tick": "1",
        "agent": "'=ada",
        "class": "User",
        "opinion": "12.5",
        "muted": "[]",
    }
    assert "Did you mean opinion?" in cli.mistake("panel", "a.db", "opinon")
    assert "Add `personas:" in cli.mistake("run", "naming", "--personas", "people.csv")


def test_what_an_experiment_spent_includes_its_survey(cli):
    (cli.folder / "plan.toml").write_text(
        'world = "feed"\nseeds = 1\nticks = 1\nagents = 2\nsettings.activity = 1\n'
        'survey.items.x = {question="?", scale=[1, 7]}'
    )
    with FakeServer(
        lambda body: '{"value": 3}' if "interviewer" in str(body) else "pass"
    ) as server:
        flags = ["--model", "m", "--base-url", server.url, "--backend", "inline"]
        assert cli.json_of("experiment", "plan.toml", *flags)["total_calls"] == 4
