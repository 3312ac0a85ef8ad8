import json

import pytest
from sample_worlds import Farmer, Village
from tills import Till, cell, till_task

from townsim import (
    Agent,
    Budget,
    BudgetSpent,
    Character,
    Entity,
    ModelError,
    Notes,
    Run,
    Runtime,
    ScriptedModel,
    Simulation,
    UsageError,
    World,
    action,
    evaluate,
    learn_notes,
)

GOOD, BAD, BETTER = "Give cents above zero.", "Always refund 9.", "Cents must be positive."


def prompt_of(request):
    return "\n".join([*(m.content for m in request.messages), json.dumps(request.tools)])


def reader(request):
    """It errs once and then gets it right, but does as any note says."""
    step, prompt = len(request.messages) // 2, prompt_of(request)
    plan = [9] if BAD in prompt else [5] if GOOD in prompt else [0, 5]
    return cell(f"till.refund({plan[step - 1]})") if step <= len(plan) else "Done."


def play(notes, script=reader, **options):
    model = ScriptedModel(script)
    result = evaluate(
        till_task(), model, interfaces="code", notes=notes, backend="inline", **options
    )
    return result, prompt_of(model.requests[0])


def statuses(notes):
    return [note.status for note in Notes(notes.path).versions("Till.refund")]


def test_a_note_is_made_shown_rejected_and_rolled_back():
    notes, writer = Notes("notes.yaml"), ScriptedModel([BAD, BAD, GOOD])
    first, prompt = play(notes)
    assert "Note" not in prompt

    [harmful] = learn_notes(first, notes, writer)
    assert "refund at least one cent" in prompt_of(writer.requests[0])
    assert (harmful.status, notes.shown) == ("rejected", {})
    assert "reward 1.00 to 0.00" in harmful.reason
    assert learn_notes(first, notes, writer) == []

    [kept] = learn_notes(first, notes, writer)
    assert (kept.version, kept.status, kept.sources[0].cell) == (2, "shown", "till.refund(0)")
    later, prompt = play("notes.yaml")
    assert f"# Give money back.\n        # Note: {GOOD}" in prompt
    assert (first.episodes[0].api_errors, later.episodes[0].api_errors) == (1, 0)

    notes.propose("Till.refund", BETTER)
    assert notes.shown == {"Till.refund": GOOD}
    notes.approve("Till.refund")
    assert BETTER in play(notes)[1]
    assert notes.roll_back("Till.refund").text == GOOD
    assert statuses(notes) == ["rejected", "shown", "rolled back"]
    assert GOOD in play(notes)[1]
    assert notes.roll_back("Till.refund") is None
    assert "Note" not in play(notes)[1]
    assert notes.roll_back("Till.refund", 3).text == notes.shown["Till.refund"] == BETTER


def test_a_note_that_only_brings_more_errors_is_rejected():
    def script(request):
        tries = 2 if "Note:" in prompt_of(request) else 1
        return cell("till.refund(0)") if len(request.messages) <= 2 * tries else "No."

    [note] = learn_notes(play(None, script)[0], "notes.yaml", ScriptedModel([GOOD]))
    assert note.status == "rejected"
    assert "errors 1 to 2" in note.reason


def test_a_note_whose_rerun_was_cut_short_is_not_shown_until_it_has_had_one():
    notes, writer = Notes("notes.yaml"), ScriptedModel(lambda request: GOOD)
    first, _ = play(notes, budget=Budget(calls=5))
    with pytest.raises(BudgetSpent):
        learn_notes(first, notes, writer)
    assert statuses(notes) == ["proposed"]
    learn_notes(first, notes, writer, budget=Budget(calls=5))
    assert statuses(notes) == ["shown"]
    with pytest.raises(UsageError, match="Evaluate again"):
        learn_notes(first, notes, writer)


def test_a_rerun_that_the_server_refused_does_not_vouch_for_a_note():
    first, _ = play(None, [cell("till.refund(0)"), "No.", ModelError("bad request")])
    [note] = learn_notes(first, "notes.yaml", ScriptedModel([GOOD]))
    assert (note.status, Notes("notes.yaml").shown) == ("proposed", {})


def test_a_private_file_stays_private():
    notes = Notes("notes.yaml")
    notes.propose("Till.refund", GOOD)
    notes.path.chmod(0o600)
    notes.approve("Till.refund")
    assert notes.path.stat().st_mode & 0o777 == 0o600


class Door(Entity):
    @action(when=lambda self: True)
    def knock(self, times: int) -> None:
        raise ValueError("nobody is in")


class Cart:
    def add(self, item: str) -> None:
        raise KeyError(item)


def weigh(item: str) -> int:
    raise KeyError(item)


CALLS = {
    "Till.refund": "def f(): till.refund(0)\nf()",
    "Door.knock": "door.knock('twice')",
    "Farmer.give": "me.give(village.farmers[1], 99)",
    "Cart.add": "cart.add('x')",
    "far.add": "far.add('x')",
    "weigh": "weigh('x')",
    "tools.lift": "tools.lift('x')",
}


@pytest.fixture(scope="module")
def rt():
    with Runtime("process") as rt:
        village = rt.inject("village", Village(farmers=[Farmer(name="ada"), Farmer(name="bo")]))
        for name, value in {"till": Till(), "door": Door(), "cart": Cart(), "weigh": weigh}.items():
            rt.inject(name, value)
        rt.bridge("far", Cart())
        rt.session("ada", me=village.farmers[0])
        yield rt


@pytest.mark.parametrize("interface", ["code", "stateless", "tools", "choice"])
def test_every_kind_of_method_is_named_in_its_errors_and_shown_with_its_note(rt, interface):
    notes = {method: f"Advice {n}." for n, method in enumerate([*CALLS, "Absent.method"])}
    model = ScriptedModel(["Done."])
    agent = Agent(
        "ada", model=model, runtime=rt, interface=interface, notes=notes, tools={"lift": weigh}
    )
    agent.run("Go", max_steps=1)
    assert [agent.session.execute(code).error.method for code in CALLS.values()] == [*CALLS]
    assert agent.session.execute("int('x')").error.method == ""
    [request] = model.requests
    lines = prompt_of(request).replace('{"name"', "\n").replace("\n    # Note:", "")
    lines = lines.replace("\n        # Note:", "").splitlines()
    for method in CALLS:
        [line] = [line for line in lines if notes[method] in line]
        assert method.rpartition(".")[2] in line
    assert notes["Absent.method"] not in prompt_of(request)


class Clerk(Character):
    pass


class Store(World):
    clerks: list[Clerk] = []
    tills: list[Till] = []

    def setup(self, agents: int = 1) -> None:
        self.clerks, self.tills = [Clerk(name="cy")], [Till()]


def test_notes_from_ticks_wait_for_approval_and_a_run_keeps_those_that_it_began_with():
    def script(request):
        return cell(f"store.tills[0].refund({int(GOOD in prompt_of(request))}); finish()")

    options = {"model": ScriptedModel(script), "backend": "inline"}
    with Simulation(Store, max_steps=1, **options) as sim:
        assert sim.run(2).failed_cells == 2
    notes = Notes("notes.yaml")
    [note] = learn_notes(sim.path, notes, ScriptedModel([GOOD]))
    assert (note.method, note.status, notes.shown) == ("Till.refund", "proposed", {})
    assert "tick 1" in note.sources[0].where

    notes.approve("Till.refund")
    with Simulation(Store, notes=notes, **options) as sim:
        sim.run(1)
    notes.path.unlink()
    with Simulation.resume(sim.path, **options) as sim:
        assert sim.run(1).failed_cells == 0
    with Simulation.fork(sim.path, 1, **options) as fork:
        fork.run(1)
    assert Run.open(fork.path).calls()[-1]["reused"]
    assert Run.open(fork.path).ticks() == Run.open(sim.path).ticks()
    assert Simulation.replay(sim.path, backend="inline").difference is None


WRITTEN = """format: 1
notes:
- {method: Till.refund, version: 1, status: shown, text: Café prices are in €.}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_that_a_person_wrote_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "n.yaml").write_text(WRITTEN, encoding=encoding, newline="\r\n")
    assert Notes("n.yaml").shown == {"Till.refund": "Café prices are in €."}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("format: 2\nnotes: []", "format 2"),
        ("format: 1\nnotes: [", "line 2"),
        ("shopping: [tea]", "shopping"),
        (WRITTEN + WRITTEN.splitlines()[-1].replace("1", "2"), "two shown versions"),
        (WRITTEN.replace("shown", "kept"), "kept"),
        ("a: &a [1]\nb: *a", "alias"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, text, cause):
    (tmp_path / "n.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        Notes("n.yaml").propose("Till.refund", GOOD)
    assert (tmp_path / "n.yaml").read_text() == text


def test_a_misspelt_path_is_not_taken_for_no_notes():
    with pytest.raises(UsageError, match="no file of notes"):
        play("ntoes.yaml")
