"""An experiment pools no trials of different code, and hides no failure."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

from townsim import Experiment, ScriptedModel, UsageError, WorldError

WORLD = """
from townsim import Character, World, action

RATES = {"day": 1}

def bonus():
    return 0

class Saver(Character):
    coins: int = 0

    @action
    def earn(self):
        self.coins += RATES["day"] + bonus()

    def instructions(self):
        return "Save."

    def routine(self):
        return "me.earn()"

class Bank(World):
    savers: list[Saver] = []

    def setup(self, agents=1):
        self.savers = [Saver(name="ada")]

    def step(self):
        self.tick + 0

    def metrics(self):
        return {"coins": self.savers[0].coins}
"""


@pytest.fixture
def notebook(monkeypatch):
    """Runs a cell in `__main__`, as a notebook does, and gives its world."""
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    return lambda cell: exec(cell, vars(main)) or main.Bank


def run(world, seeds, **plan):
    return Experiment(world, seeds=seeds, ticks=1, **plan).run("out", backend="inline")


def test_an_edit_in_a_notebook_is_refused_by_name_and_running_its_cell_again_is_not(notebook):
    run(notebook(WORLD), 1)
    for old, new, named in [
        ("self.coins +=", "self.coins -=", "Saver.earn"),
        ("coins: int = 0", "coins: int = 1000", "Saver"),
        ('"day": 1', '"day": 1000', "RATES"),
        ("return 0", "return 1", "bonus"),
    ]:
        with pytest.raises(UsageError, match=rf"the world's code \({named}\) has changed"):
            run(notebook(WORLD.replace(old, new)), 2)
    assert run(notebook("# Moved.\n" + WORLD), 2).complete


def test_a_variable_that_is_set_after_the_plan_was_made_counts(notebook):
    experiment = Experiment(notebook(WORLD), seeds=1, ticks=1)
    experiment.run("out", backend="inline")
    notebook("RATES['day'] = 2")
    with pytest.raises(UsageError, match="RATES"):
        experiment.run("out", backend="inline")


def test_a_file_that_is_edited_while_the_experiment_runs_makes_no_trial():
    file = Path("edited_bank.py")
    file.write_text(WORLD)

    def edit(progress):
        if progress.ended:
            file.write_text(WORLD.replace('"day": 1', '"day": 1000'))

    experiment = Experiment(file, seeds=2, ticks=1)
    first, second = experiment.run("out", backend="inline", on_progress=edit).trials
    assert (first.status, second.status) == ("finished", "failed")
    assert "edited_bank" in second.error
    with pytest.raises(UsageError, match="the module edited_bank"):
        experiment.run("out", backend="inline")
    file.write_text(WORLD)
    assert experiment.run("out", backend="inline").complete


@pytest.mark.parametrize(
    ("old", "hook", "model"),
    [
        ('"Save."', "instructions", ScriptedModel([])),
        ('"me.earn()"', "routine", None),
        ("self.tick + 0", "step", ScriptedModel([])),
    ],
)
def test_a_dry_run_raises_what_a_hook_raises(old, hook, model):
    Path(f"bad_{hook}.py").write_text(WORLD.replace(old, "1 / 0"))
    experiment = Experiment(f"bad_{hook}.py", model=model, ticks=2)
    with pytest.raises(WorldError, match=f"condition baseline: .*{hook}.*ZeroDivisionError"):
        experiment.estimate(check=True)


def test_a_dry_run_passes_over_a_routine_that_a_model_replaces():
    Path("idle.py").write_text(WORLD.replace('"me.earn()"', "1 / 0"))
    experiment = Experiment("idle.py", model=ScriptedModel([]), seeds=1, ticks=2)
    assert experiment.estimate(check=True).calls


@pytest.mark.parametrize("ending", ["", "    def done(self):\n        return self.tick == 1\n"])
def test_a_trial_in_which_no_agent_could_act_fails_each_time(notebook, ending):
    world = notebook(WORLD.replace('"me.earn()"', "1 / 0") + ending)
    for _ in range(2):
        [trial] = Experiment(world, seeds=1, ticks=3).run("out", backend="inline").trials
        assert trial.status == "failed"
        assert "no agent could act" in trial.error and "ZeroDivisionError" in trial.error
