"""What a plan's keys mean, and how its mistakes are named."""

import codecs
from pathlib import Path

import pytest

from townsim import Experiment, UsageError
from townsim.orchestrator.experiments.plan import shipped_plans


def load(text, **changes):
    Path("plan.toml").write_text(text, encoding="utf-8")
    return Experiment.load("plan.toml", **changes)


def varies(experiment):
    return {each.name: each.varies for each in experiment.conditions}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("seed = 3", "seed is not a key. Did you mean seeds?"),
        ("[condition.a]", "condition is not a key. Did you mean conditions?"),
        (
            "[conditions.a]\nsetings = {}",
            "conditions.a.setings is not a key. Did you mean settings?",
        ),
        ("[conditions.a]\ndiscussion = false", "Did you mean settings.discussion?"),
        ("[conditions.a]\nseeds = 3", "It belongs at the top"),
        ("[conditions.a.settings]\ndiscusion = false", "Did you mean discussion?"),
        ("[conditions.a.settings]\ncatch = 'ten'", "condition a: Lake.catch must be int"),
        ("[sweep]\nagent = [2]", "sweep.agent is not a key. Did you mean agents?"),
        ("[sweep]\nsettings.cacth = [2]", "Did you mean catch?"),
        ("[sweep]\nagents = 2", "sweep.agents must be a list"),
        ("[sweep]\nagents = [2, 2]", "agents=2 is there twice"),
        ("[sweep]\nagents = [2]\n[conditions.a]\nagents = 3", "agents is in the sweep"),
        ("[budget]\ncall = 3", "budget.call is not a key. Did you mean calls?"),
        ("schedule = 'sequental'", "Did you mean sequential?"),
        ("baseline = 'tld'\n[conditions.told]", "Did you mean told?"),
        ("at = [{tick = 1, cod = 'x'}]", "at[0].cod is not a key. Did you mean code?"),
        ("at = [{tick = 1, code = 'x ='}]", "at[0] is not valid Python"),
        ("ticks = 2\nat = [{tick = 3, code = 'x'}]", "ends the trials at 2"),
        ("branch = 2\n[conditions.a]\nagents = 3", "agents is fixed before the branch"),
        ("branch = 2\n[conditions.a]\nat = [{tick = 2, code = 'x'}]", "after the branch at 2"),
        ("seeds = [1, 1]", "different seeds"),
        ("seeds = true", "seeds must be a whole number"),
        ("seeds = 1_000_000_000_000", "more than 100,000 trials"),
        ("seeds = 60_000\n[sweep]\nagents = [2, 3]", "more than 100,000 trials"),
        ("api_key = 'sk-1'", "A plan holds no key"),
        ("personas = 'people.csv'", "Lake has no field for personas"),
        ("notes = 'nots.yaml'", "there is no file of notes"),
        ("seeds = ", "not valid TOML"),
        pytest.param("x = " + "[" * 5_000, "nested", id="deep"),
    ],
)
def test_a_mistake_is_named_in_one_line(text, said):
    with pytest.raises(UsageError) as caught:
        load(f'world = "commons"\n{text}')
    [line] = str(caught.value).splitlines()
    assert line.startswith("plan.toml") and said in line


def test_a_misspelt_world_key_or_plan_name_gets_the_nearest():
    with pytest.raises(UsageError, match="Did you mean world?"):
        load('wrld = "commons"')
    with pytest.raises(UsageError, match="Did you mean commons?"):
        Experiment.load("comons")
    with pytest.raises(UsageError, match='world = "village.py"'):
        Experiment.load("village.py")


def test_a_sweep_is_crossed_with_the_conditions():
    plan = """
        world = "commons"
        [conditions.told.settings]
        universalization = true
        [conditions.plain]
        [sweep]
        agents = [2, 3]
        settings.catch = [10]
    """
    told = {"settings.universalization": True, "settings.catch": 10}
    assert varies(load(plan)) == {
        "told, agents=2, catch=10": {"agents": 2, **told},
        "told, agents=3, catch=10": {"agents": 3, **told},
        "plain, agents=2, catch=10": {"agents": 2, "settings.catch": 10},
        "plain, agents=3, catch=10": {"agents": 3, "settings.catch": 10},
    }
    assert list(varies(load(plan, agents=4, settings={"catch": 1}))) == ["told", "plain"]


def test_any_names_get_folders_of_their_own_inside_the_experiment():
    names = ["a", "A", "../a", "a/b", "..", "_prefix", "日本", "x" * 300]
    conditions = Experiment("commons", conditions={name: {} for name in names}).conditions
    folders = [each.folder for each in conditions]
    assert len({name.lower() for name in folders}) == len(names)
    assert all(name[0].isalnum() and "/" not in name and len(name) < 70 for name in folders)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_plan_saved_on_windows_reads_the_same(encoding):
    text = 'world = "commons"\r\n[conditions."café"]\r\nagents = 2\r\n'
    Path("plan.toml").write_bytes(codecs.encode(text, encoding))
    assert varies(Experiment.load("plan.toml")) == {"café": {"agents": 2}}


@pytest.mark.parametrize("name", shipped_plans())
def test_a_shipped_plan_loads_by_name(name):
    experiment = Experiment.load(name)
    assert experiment.name == name and len(experiment.conditions) > 1
