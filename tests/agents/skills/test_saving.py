"""Skills that agents write."""

import os

import pytest
import yaml
from barter import Fair, Trader
from sample_worlds import code
from skill_folders import make_skill, prompt_of, skilled

from townsim import Guard, RegexRule, Runtime, ScriptedModel, Simulation, UsageError

CELLS = [
    "import re, statistics as stats\nfrom collections import *\nimport json",
    "WORD = re.compile(r'\\w+')\nSKIP = {'a'}\nSKIP.add('the')\nunused = 'a secret'",
    """import functools
from dataclasses import dataclass
@dataclass
class Tally:
    top: str
    mean: float
    def again(self) -> 'Tally':
        return tally(self.top)
@functools.cache
def words(text):
    # Small words do not count.
    return [w for w in WORD.findall(text) if w not in SKIP]""",
    '''def tally(text: str, size=len) -> Tally:
    """Sum up a text."""
    found = words(text)
    return Tally(Counter(found).most_common(1)[0][0], stats.mean(map(size, found)))
save_skill(tally, "word-tally", "Use when: words --- need counting")''',
]
SMALL = "def one(): return 1\n"


@pytest.fixture
def runtime():
    with Runtime("process") as rt:
        yield rt


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "library"


@pytest.fixture
def run(runtime, folder):
    return skilled(runtime, "ada", skill_folder=folder).session.execute


def test_a_function_is_saved_with_what_it_needs_for_others_and_for_later(rt, folder, caplog):
    use = "activate_skill('word-tally'); finish(repr(tally('the hen a hen the fox').again()))"
    ada, bo = (skilled(rt, name, skill_folder=folder) for name in ("ada", "bo"))
    outsider = skilled(rt, "cy")
    assert [ada.session.execute(cell).error for cell in CELLS] == [None] * 4
    assert "'word-tally': Use when: words --- need counting" in prompt_of(bo)
    assert "word-tally" not in prompt_of(outsider)
    assert bo.session.execute(use).ok

    head = (folder / "word-tally/SKILL.md").read_text().split("\n---\n")[0]
    assert yaml.safe_load(head)["name"] == "word-tally"
    source = (folder / "word-tally/injection.py").read_text()
    assert "Small words" in source
    assert "secret" not in source and "json" not in source
    with Runtime("process") as later:
        session = skilled(later, "dee", folder).session
        assert "Sum up a text." in session.execute(use).output
        assert session.execute("tally('a hen')").output == "Tally(top='hen', mean=3)\n"
    assert not caplog.text


@pytest.mark.parametrize("name", ["../out", "/out", "a/b", "..", "", "Big", "a\n", "a" * 65])
def test_a_name_cannot_be_a_path(run, folder, name):
    assert "lowercase letters" in run(f"{SMALL}save_skill(one, {name!r}, 'One')").error
    assert list(folder.parent.rglob("*")) == [folder]


def test_nothing_is_overwritten(run, folder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    make_skill(folder, "newer", "kept")
    assert run(f"{SMALL}save_skill(one, 'first', 'One')").ok
    for name in ("first", "newer", "link"):
        assert "already" in run(f"def two(): return 2\nsave_skill(two, {name!r}, 'Two')").error
    assert "def one" in (folder / "first/injection.py").read_text()
    assert (folder / "newer/injection.py").read_text() == "kept"
    assert not os.listdir(tmp_path / "elsewhere")


@pytest.mark.parametrize(
    ("cell", "error"),
    [
        ("f = len", "a function that you defined"),
        ("def f(): return missing", "uses missing, which is not defined"),
        ("box = [object()]\ndef f(): return box", "uses box, a list that cannot be written out"),
        ("def f(): return mine", "uses mine, which was given to you alone"),
    ],
)
def test_what_would_not_work_elsewhere_is_refused(runtime, run, folder, cell, error):
    runtime.session("ada", mine=1)
    assert error in run(f"{cell}\nsave_skill(f, 'f', 'F')").error
    assert not os.listdir(folder)


def test_saving_needs_a_folder_that_cells_cannot_write_in(runtime, tmp_path):
    session = skilled(runtime, "bo").session
    assert "skill_folder" in session.execute(f"{SMALL}save_skill(one, 'one', 'One')").error
    with Runtime("inline", workspace=tmp_path) as rt, pytest.raises(UsageError, match="can write"):
        skilled(rt, "ada", skill_folder=tmp_path / "library")


def test_it_is_checked_like_a_cell_when_it_is_loaded(run, folder):
    run(f"{SMALL}save_skill(one, 'one', 'One')")
    guard = Guard(rules=[*Guard.rules, RegexRule("return 1")])
    with Runtime("process", guard=guard) as strict:
        bo = skilled(strict, "bo", folder).session
        assert "'return 1' is not allowed" in bo.execute("activate_skill('one')").error


def test_a_skill_that_cells_could_have_written_is_checked_too(tmp_path, caplog):
    folder = make_skill(tmp_path / "work", "planted", "import os\n__exports__ = ['os']")
    with Runtime("process", workspace=tmp_path / "work") as rt:
        error = skilled(rt, "ada", folder).session.execute("activate_skill('planted')").error
    assert "os cannot be imported" in error
    assert "cells may write in its folder" in caplog.text


def test_it_has_a_cells_rights_even_after_a_checkpoint(folder):
    source = """def act(how):
    if how == "give": me.give(fair.traders[0], 1)
    if how == "cheat": me.coins = 99
    if how == "pry": getattr(act, "__glo" + "bals__")
    if how == "scribble": rules.append(1)
save_skill(act, "act", "Acts")"""
    with Runtime("process", path="rt.db") as rt:
        fair = rt.inject("fair", Fair(traders=[Trader(name="ada"), Trader(name="bo")]))
        rt.inject("rules", [], read_only=True)
        for trader in fair.traders:
            rt.session(trader.name, me=trader)
        assert skilled(rt, "ada", skill_folder=folder).session.execute(source).ok
        bo = skilled(rt, "bo", folder).session
        assert "read-only" in bo.execute("activate_skill('act'); act('scribble')").error
        rt.session("boss", admin=True)
        assert "admin" in skilled(rt, "boss", folder).session.execute("activate_skill('act')").error
    with Runtime("process", path="rt.db") as rt:
        run = rt.session("bo").execute
        assert run("act('give'); me.coins").output == "9\n"
        assert "Refused" in run("act('cheat')").error
        assert "__globals__ is not allowed" in run("act('pry')").error
        assert "read-only" in run("rules = None; act('scribble')").error


def test_an_annotation_is_not_run_for_a_model_that_calls_tools(runtime, run, folder):
    runtime.inject("seen", [])
    run("def f(x: 'seen.append(1) or int', y: list['seen.append(2)']): return seen")
    assert run("save_skill(f, 'f', 'F')").ok
    agent = skilled(runtime, "bo", folder, interface="tools")
    assert agent.session.execute("activate_skill('f')").ok
    agent.run("Wait.")
    assert runtime.retrieve("seen") == []


def told_in(request):
    return "\n".join(each.content for each in request.messages if each.role != "assistant")


def inventor(request):
    told = told_in(request)
    if "def share" in told:
        return code("share()")
    if "'share'" in told:
        return code("activate_skill('share')")
    return code(
        "def share(): me.give(fair.traders[0], 1)\n"
        "if me is fair.traders[1] and fair.tick == 2: save_skill(share, 'share', 'Shares')"
    )


def test_a_characters_skill_spreads_and_the_run_replays_and_forks(folder):
    options = {"model": ScriptedModel(inventor), "backend": "process"}
    with Simulation(Fair, agents=3, skill_folder=folder, out="run.db", **options) as sim:
        summary = sim.run(5)
        assert summary.failed_cells == 0
        assert "def share" in told_in(sim.prompt(sim.world.traders[2].name))
    assert Simulation.replay("run.db", backend="process").ok
    with Simulation.fork("run.db", 1, out="a.db", skill_folder=folder, **options) as sim:
        assert sim.run(4).state_hash == summary.state_hash
    with Simulation.fork("run.db", 1, out="b.db", **options) as sim:
        errors = []
        sim.run(1, on_tick=lambda report: errors.extend(cell.error for cell in report.cells))
        assert "reopened without its skill_folder" in str(errors)
