"""A routine's function is a cell: the same moves as code, with the same guarantees."""

from pathlib import Path

import crowd_worlds
import pytest
from crowd_worlds import Casino, Den, Tally

from townsim import Budget, BudgetSpent, Character, Limits, Run, ScriptedModel, Simulation, World
from townsim.runtime.client import client_of


def play(ticks=4, schedule="lockstep", backend="inline", **settings):
    with Simulation(Casino, settings=settings, schedule=schedule, backend=backend) as sim:
        sim.run(ticks)
    return Run(sim.path)


def story(run):
    return run.metrics(), [(cell["tick"], cell["author"], cell["ok"]) for cell in run.cells()]


def hashes(path):
    return [tick["state_hash"] for tick in Run(path).ticks()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rounds": 2},
        {"simultaneous": True, "rounds": 2},
        {"schedule": "sequential"},
        {"schedule": "free"},
    ],
    ids=str,
)
def test_functions_make_the_moves_that_code_makes_and_replay(options):
    functions = play(**options)
    assert story(functions) == story(play(as_code=True, **options))
    assert {cell["ok"] for cell in functions.cells()} == {True, False}
    assert Simulation.replay(functions.path, backend="inline").ok


def test_a_cell_is_named_after_its_function_and_has_its_routines_reads():
    run = play()
    assert {cell["code"] for cell in run.cells()} == {"Gambler.routine()"}
    assert {row["author"] for row in run.observations() if row["tick"] == 1} == {"g0", "g4"}
    write = run.why("casino.luck")
    assert (write.tick, write.code, bool(write.causes)) == (4, "Gambler.routine()", True)
    readers = {x["author"] for x in run.reads(3) if x["field"] == "as_code"}
    assert readers == {cell["author"] for cell in run.cells(3)}


@pytest.mark.parametrize("simultaneous", [False, True])
@pytest.mark.parametrize(
    ("deed", "error"),
    [
        ("steal", "Refused: you cannot set Rogue.coins directly"),
        ("spy", "secret of g1 is private"),
        ("impersonate", "only g1 can use its action give"),
        ("overdraw", "would break the law Rogue.no_debt"),
        ("scribble", "ValueError: oops"),
        ("loop", "ran past the time limit"),
    ],
)
def test_a_function_that_fails_changes_nothing(deed, error, simultaneous):
    limits = Limits(time=0.5) if deed == "loop" else None
    settings = {"deed": deed, "simultaneous": simultaneous}
    with Simulation(Den, settings=settings, limits=limits, backend="inline") as sim:
        summary = sim.run(3)
    [failed] = [cell for cell in Run(sim.path).cells() if not cell["ok"]]
    assert (failed["tick"], failed["author"], failed["code"]) == (2, "g0", f"Rogue.{deed}()")
    assert error in failed["error"]
    assert deed != "scribble" or "crowd_worlds.py, line" in failed["error"]
    assert summary.metrics.items() >= {"ledger": 0, "g0": 3, "g1": 3}.items()


def test_a_function_that_only_makes_a_coroutine_fails():
    with Simulation(Den, settings={"deed": "delegate"}, backend="inline") as sim:
        sim.run(2)
    [error] = [cell["error"] for cell in Run(sim.path).cells() if not cell["ok"]]
    assert "Rogue.wait() did not run: no async, no yield" in error


@pytest.mark.parametrize(
    ("deed", "problem"),
    [
        ("routine_fails", "no idea"),
        ("routine_writes", "returns the code or the function that acts, and itself may only read"),
        ("wait", "no async"),
    ],
)
def test_a_routine_that_fails_costs_only_its_own_turn(deed, problem):
    with Simulation(Den, settings={"deed": deed}, backend="inline") as sim:
        summary = sim.run(3)
    [lost] = Run(sim.path).problems()
    assert (lost["tick"], lost["agent"], summary.cells) == (2, "g0", 11)
    assert problem in lost["message"]


@pytest.mark.parametrize("simultaneous", [False, True])
def test_a_final_action_stands_though_its_function_then_fails(simultaneous):
    settings = {"deed": "regret", "has_donors": True, "simultaneous": simultaneous}
    with Simulation(Den, settings=settings, backend="inline") as sim:
        summary = sim.run(3)
    assert (summary.failed_cells, summary.metrics["g1"]) == (1, 4)
    with Simulation(Den, settings=settings | {"deed": "regret_in_code"}, backend="inline") as sim:
        assert sim.run(3).metrics == summary.metrics


def test_a_function_that_calls_final_actions_runs_once():
    settings = {"deed": "count_down", "has_donors": True}
    with Simulation(Den, settings=settings, backend="inline") as sim:
        assert sim.run(2).metrics["g1"] == 5


def test_the_final_action_of_an_entity_that_the_function_has_just_made_stands():
    with Simulation(Den, settings={"deed": "collect"}, backend="inline") as sim:
        summary = sim.run(2)
    assert (summary.failed_cells, -1000 <= summary.metrics["luck"] < 0) == (1, True)


def test_a_routine_that_keeps_a_global_variable_is_called_once_a_turn(monkeypatch):
    monkeypatch.setattr(crowd_worlds, "CALLS", [])
    with Simulation(Tally, agents=3, backend="inline") as sim:
        sim.run(3)
    assert len(crowd_worlds.CALLS) == 9


def test_one_class_may_send_functions_and_code():
    with Simulation(Den, settings={"deed": "code"}, backend="inline") as sim:
        assert sim.run(3).metrics["g1"] == 4


def test_the_others_functions_outlive_a_kernel_that_one_of_them_kills(caplog):
    with Simulation(Den, agents=9, settings={"deed": "die"}, backend="process") as sim:
        summary = sim.run(3)
    assert (summary.cells, summary.failed_cells, caplog.text) == (27, 1, "")
    assert Simulation.replay(sim.path, backend="inline").ok


def test_a_run_that_stops_before_its_functions_have_run_resumes_as_if_unbroken(caplog):
    model = {"g1": ScriptedModel(lambda request: "pass")}
    with Simulation(Casino, model=model, backend="inline") as unbroken:
        unbroken.run(4)
    with Simulation(Casino, model=model, budget=Budget(calls=2), backend="inline") as sim:
        with pytest.raises(BudgetSpent):
            sim.run(4)
        client_of(sim.runtime).checkpoint()
    with Simulation.resume(sim.path, model=model, backend="inline") as resumed:
        resumed.run()
    assert Run(sim.path).cells() == Run(unbroken.path).cells()
    assert (hashes(sim.path), caplog.text) == (hashes(unbroken.path), "")


def test_a_change_that_is_refused_as_read_only_leaves_no_trace_in_the_state_hash():
    def hash_after(code):
        with Simulation(Casino, backend="inline") as sim:
            sim.runtime.inject("kept", [sim.world.gamblers[1]], read_only=True)
            sim.world.gamblers[1].coins = 9
            assert not sim.runtime.session("g0").execute(code).ok
            sim.world.rounds = 0
            return sim.run(1).state_hash

    assert hash_after("me.give(kept[0], 1)") == hash_after("1 / 0")


def test_a_fork_goes_on_as_its_parent_unless_it_leaves_a_function_out(caplog):
    run = play()
    with Simulation.fork(run.path, 2, backend="inline") as same:
        same.run()
    assert (Run(same.path).cells(), hashes(same.path)) == (run.cells(), hashes(run.path))
    cell = next(x for x in run.cells(3) if x["ok"] and x["author"] not in ("g0", "g4"))
    for left_out in ({"without_cell": cell["number"]}, {"without_agent": cell["author"]}):
        with Simulation.fork(run.path, 2, backend="inline", **left_out) as fork:
            fork.run()
        assert cell["author"] not in {change["author"] for change in Run(fork.path).changes(3)}
    assert not caplog.text


def test_a_replay_names_a_routine_that_now_acts_where_it_did_nothing(tmp_path):
    run, source = play(6), Path(crowd_worlds.__file__).read_text()
    edited = tmp_path / "edited" / "crowd_worlds.py"
    edited.parent.mkdir()
    edited.write_text(
        source.replace("if not self.coins:", "if not self.coins and type(self) is Watcher:")
    )
    difference = Simulation.replay(run.path, world=edited, backend="inline").difference
    assert difference.field.startswith("the routine of g")
    assert (difference.recorded, difference.replayed) == ("nothing", "Gambler.routine()")


class Talker(Character):
    def routine(self):
        return lambda: "me.wave()"


class Porch(World):
    talkers: list[Talker] = []

    def setup(self, agents):
        self.talkers = [Talker(name="ada"), Talker(name="bo")]


def test_a_function_that_returns_code_is_named_once(caplog):
    with Simulation(Porch, backend="inline") as sim:
        sim.run(2)
    assert caplog.text.count("returned code, which is not run") == 1
