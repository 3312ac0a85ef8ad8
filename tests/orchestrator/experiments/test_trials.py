"""Running a plan: its trials, its budget, its failures and running it again."""

import asyncio
import csv
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from fake_server import FakeServer, completion

from townsim import (
    Budget,
    Character,
    Experiment,
    ModelError,
    ModelUnavailable,
    Run,
    ScriptedModel,
    Simulation,
    UsageError,
    World,
    action,
)
from townsim.orchestrator.experiments import trial as remote


class Saver(Character):
    coins: int = 0

    @action
    def earn(self, coins: int) -> None:
        self.coins += coins * self.world.rate

    def routine(self) -> str:
        return "me.earn(random.randint(1, 100))"


class Bank(World):
    savers: list[Saver] = []
    rate: int = 1
    working: int | None = None
    crash: float = 0.0

    def setup(self, agents: int = 2) -> None:
        self.savers = [Saver(name=f"saver{i}") for i in range(agents)]

    def turn(self):
        return self.savers[: self.working]

    def step(self) -> None:
        if self.tick == 2 and random.random() < self.crash:
            raise RuntimeError("a run on the bank")

    def metrics(self):
        return {"coins": sum(each.coins for each in self.savers)}


def earning(coins=1):
    return ScriptedModel(lambda request: f"```python\nme.earn({coins})\n```")


def run(out="out", backend="inline", overwrite=False, **plan):
    experiment = Experiment(Bank, **{"seeds": 2, "ticks": 3} | plan)
    return experiment.run(out, backend=backend, overwrite=overwrite)


def coins(results):
    return {(row.condition, row.seed): row.value for row in results.table()}


def statuses(results):
    return [trial.status for trial in results.trials]


def test_a_trial_is_the_simulation_that_its_keys_describe():
    own = {"settings": {"rate": 2}, "agents": 3, "schedule": "sequential", "interface": "choice"}
    at = [{"tick": 2, "code": "bank.rate += 5"}]
    results = run(seeds=[7], conditions={"a": {**own, "at": at}})
    with Simulation(Bank, seed=7, backend="inline", **own) as sim:
        sim.at(2, "bank.rate += 5")
        alone = sim.run(3)
    [trial] = results.trials
    assert (trial.state_hash, trial.metrics) == (alone.state_hash, alone.metrics)
    recorded = Run.open(results.path / trial.run_file).settings
    assert (recorded["schedule"], recorded["interface"]) == ("sequential", "choice")


def test_conditions_vary_models_and_are_labelled():
    conditions = {"all": {"model": earning(5)}, "one": {"model": {"saver0": earning()}}, "none": {}}
    results = run(seeds=1, conditions=conditions)
    assert coins(results)["all", 0] == 30
    assert [trial.calls for trial in results.trials] == [6, 3, 0]
    players = [each.players for each in results.conditions]
    assert players == ["scripted", "scripted, any others rule-based", "rule-based"]


def test_personas_are_found_beside_the_plan():
    Path("study").mkdir()
    Path("study/people.csv").write_text("name,job\nAda,baker\nBo,farmer\n")
    plan = 'world = "town"\nseeds = 1\nticks = 1\n[conditions.a]\npersonas = "people.csv"'
    Path("study/plan.toml").write_text(plan)
    results = Experiment.load("study/plan.toml").run(backend="inline")
    assert results.path == Path("runs/plan").absolute()
    cells = Run.open(results.path / results.trials[0].run_file).cells()
    assert {cell["author"] for cell in cells} == {"Ada", "Bo"}


def test_a_plan_names_the_encoding_of_its_personas():
    Path("people.csv").write_bytes("name\nŁukasz\nBo\n".encode("cp1250"))
    plan = 'world = "town"\nseeds = 1\nticks = 1\npersonas = "people.csv"\nencoding = "cp1250"'
    Path("plan.toml").write_text(plan + "\n[conditions.a]")
    results = Experiment.load("plan.toml").run(backend="inline")
    cells = Run.open(results.path / results.trials[0].run_file).cells()
    assert {cell["author"] for cell in cells} == {"Łukasz", "Bo"}


def test_the_tables_are_tidy_and_hold_no_formula():
    results = run(conditions={"baseline": {}, "=2+2": {"settings": {"rate": 3}}})
    rows = {path.stem: list(csv.DictReader(path.open())) for path in Path("out").glob("*.csv")}
    base = coins(results)["baseline", 1]
    assert rows["results"][-1] == {
        "condition": "'=2+2",
        "seed": "1",
        "metric": "coins",
        "value": str(3 * base),
        "stepped_down": "0",
    }
    assert float(rows["differences"][0]["mean"]) == 2 * float(rows["summary"][0]["mean"])
    assert (len(rows["trials"]), len(rows["series"])) == (4, 16)


def test_a_step_down_shows_in_every_table_of_the_condition_that_had_it():
    weak = ScriptedModel(lambda request: '{"action": "wait"}' if request.schema else "Hmm.")
    results = run(conditions={"baseline": {"model": earning()}, "weak": {"model": weak}})
    assert [trial.stepped_down for trial in results.trials] == [0, 0, 2, 2]
    for name, expected in ("results", "0022"), ("summary", "02"), ("differences", "2"):
        rows = csv.DictReader(Path(f"out/{name}.csv").read_text().splitlines())
        assert "".join(row["stepped_down"] for row in rows) == expected


def test_branches_share_a_prefix_that_is_paid_for_once():
    model = earning()
    conditions = {
        "baseline": {},
        "set": {"settings": {"rate": 10}},
        "at": {"at": [{"tick": 4, "code": "bank.rate = 10"}]},
        "other": {"model": earning(2)},
        "rules": {"model": False, "settings": {"rate": 0}},
    }
    experiment = Experiment(Bank, seeds=1, ticks=4, branch=2, model=model, conditions=conditions)
    results = experiment.run("out", backend="inline")
    assert list(coins(results).values()) == [8, 44, 26, 12, 4]
    assert len(model.requests) == 4 + 3 * 4
    assert [trial.calls for trial in results.prefixes + results.trials] == [4, 4, 4, 4, 4, 0]
    assert Simulation.replay(results.path / results.trials[1].run_file, backend="inline").ticks == 4


def test_a_failed_prefix_fails_its_branches():
    results = run(seeds=1, branch=2, settings={"crash": 1.0}, conditions={"a": {}, "b": {}})
    assert statuses(results) == ["failed", "failed"]
    assert "shared prefix" in results.trials[0].error and "a run on" in results.trials[0].error


def test_the_estimate_counts_only_those_who_act_and_only_what_is_left():
    model = earning()
    experiment = Experiment(Bank, seeds=2, ticks=3, agents=4, settings={"working": 1}, model=model)
    assert experiment.estimate("out").calls == 6
    assert not model.requests and not Path("out").exists()
    experiment.run("out", backend="inline")
    assert (len(model.requests), experiment.estimate("out").calls) == (6, 0)


def test_one_budget_holds_across_parallel_trials_and_sittings():
    waiting, together = [], asyncio.Event()

    async def once_two_trials_ask(request):
        waiting.append(request)
        if len(waiting) == 2:
            together.set()
        await asyncio.wait_for(together.wait(), 60)
        return "```python\nme.earn(1)\n```"

    model = ScriptedModel(once_two_trials_ask)
    plan = {"model": model, "agents": 1}
    first = run(backend="process", budget=Budget(calls=3), **plan)
    assert len(model.requests) == 3 and "budget" in "".join(t.error for t in first.trials)
    assert not run(budget={"calls": 4}, **plan).complete and len(model.requests) == 4
    assert list(coins(run(**plan)).values()) == [3, 3] and len(model.requests) == 6


def test_a_failed_trial_spares_the_others_and_is_left_out_of_the_figures():
    results = run(seeds=6, conditions={"baseline": {}, "risky": {"settings": {"crash": 0.5}}})
    failed = [trial for trial in results.trials if trial.status == "failed"]
    assert 0 < len(failed) < 6 and all("a run on the bank" in trial.error for trial in failed)
    assert [row.n for row in results.summary()] == [6, 6 - len(failed)]
    assert [(row.n, row.mean) for row in results.differences()] == [(6 - len(failed), 0)]


def test_a_failed_intervention_is_not_skipped_on_resuming_and_can_be_mended():
    def plan(code):
        return run(seeds=1, conditions={"a": {}, "b": {"at": [{"tick": 2, "code": code}]}})

    for _ in range(2):
        results = plan("bank.rat = 2")
        assert statuses(results) == ["finished", "failed"] and "tick 2" in results.trials[1].error
    assert plan("bank.rate = 2").complete


def test_a_model_that_is_down_is_asked_once_and_stops_only_its_own_trials():
    down = ScriptedModel([ModelUnavailable("no quota")] * 9)
    results = run(agents=1, conditions={"a": {"model": down}, "b": {"model": earning()}})
    assert statuses(results) == ["stopped", "stopped", "finished", "finished"]
    assert len(down.requests) == 1 and results.trials[1].error == "no quota"


def test_a_trial_whose_model_never_replied_is_no_result_and_starts_again():
    results = run(seeds=1, model=ScriptedModel([ModelError("bad request")] * 6))
    assert statuses(results) == ["failed"] and "bad request" in results.trials[0].error
    assert coins(run(seeds=1, model=earning())) == {("baseline", 0): 6}


def test_more_seeds_and_conditions_are_added_to_what_is_there():
    model = earning()
    run(seeds=1, model=model, conditions={"a": {}})
    results = run(seeds=2, model=model, conditions={"a": {}, "b": {}})
    assert results.complete and len(model.requests) == 4 * 6


def test_trials_of_a_changed_plan_are_neither_mixed_in_nor_lost_unasked():
    before = coins(run(seeds=1, conditions={"a": {}, "b": {}}))
    run(seeds=1, conditions={"b": {}})
    changed = {"seeds": 1, "conditions": {"a": {"settings": {"rate": 2}}}}
    with pytest.raises(UsageError, match="trials of a, and settings.rate has changed"):
        run(**changed)
    assert coins(run(overwrite=True, **changed)) == {("a", 0): 2 * before["a", 0]}


def test_a_folder_of_other_files_or_in_use_is_refused():
    Path("mine").mkdir()
    Path("mine/results.csv").write_text("precious")
    with pytest.raises(UsageError, match="holds other files"):
        run("mine", overwrite=True)
    assert Path("mine/results.csv").read_text() == "precious"
    with pytest.raises(UsageError, match="another experiment is running"):
        Experiment(Bank, seeds=1).run("out", backend="inline", on_progress=lambda _: run(seeds=1))


def test_a_trial_played_in_legs_on_a_ray_worker_ends_in_the_same_state(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_SEGMENT", 0.0)
    plan = {"seeds": 1, "ticks": 2, "at": [{"tick": 2, "code": "bank.rate = 3"}]}
    [there], [here] = run("there", backend="ray", **plan).trials, run("here", **plan).trials
    assert there == here and there.status == "finished"


def test_replies_are_short_until_the_model_is_seen_to_reason():
    def reasons_from_the_second_call(body):
        if len(server.requests) > 1 and body["max_tokens"] < 1_000:
            return completion("<think>Well", finish_reason="length")
        return "```python\nme.earn(1)\n```"

    with FakeServer(reasons_from_the_second_call) as server:
        plan = {"seeds": 1, "agents": 1, "model": "fake", "base_url": server.url}
        [trial] = run(**plan).trials
        assert [body["max_tokens"] for body in server.requests] == [400, 400, 8_192, 8_192]
        assert (trial.metrics, trial.cut_off) == ({"coins": 3}, 0)
        assert run(**plan).complete and len(server.requests) == 4
        [held] = run("held", reply_tokens=50, max_steps=1, **plan).trials
        assert (held.calls, held.cut_off, server.requests[-1]["max_tokens"]) == (3, 3, 50)


def test_a_setting_that_would_not_reach_the_model_is_refused():
    with pytest.raises(UsageError, match="condition hot: temperature would have no effect"):
        Experiment(Bank, model=earning(), conditions={"cold": {}, "hot": {"temperature": 1}})


def test_conditions_vary_notes_and_edited_notes_are_another_plan():
    noted, plain = earning(), earning()
    conditions = {"noted": {"model": noted}, "plain": {"model": plain, "notes": False}}
    run(seeds=1, ticks=1, notes={"Saver.earn": "Earn little."}, conditions=conditions)
    shown = ["Earn little." in str(model.requests[0].messages) for model in (noted, plain)]
    assert shown == [True, False]
    with pytest.raises(UsageError, match="trials of noted, and notes has changed"):
        run(seeds=1, ticks=1, notes={"Saver.earn": "Earn much."}, conditions=conditions)


def test_a_released_experiment_is_continued_with_more_seeds():
    shutil.copytree(Path(__file__).parents[2] / "fixtures/others-1/experiment", "old")
    first = Path("old/trials/lucky/seed-0.db")
    with closing(sqlite3.connect(first)) as db:
        [source] = db.execute("SELECT text FROM sources").fetchone()
    Path("bazaar.py").write_text(source)
    before = first.read_bytes()
    conditions = {"plain": {}, "lucky": {"settings": {"luck": 1.0}}}
    experiment = Experiment("bazaar.py", seeds=2, ticks=1, conditions=conditions)
    ran = []
    results = experiment.run("old", backend="process", on_progress=lambda p: ran.append(p.ended))
    assert results.complete and len(results.trials) == 4
    assert [trial.seed for trial in ran if trial] == [1, 1]
    assert first.read_bytes() == before
