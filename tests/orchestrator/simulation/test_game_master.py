"""`townsim.llm_query` in `World.step()`. The models are scripted."""

import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import psutil
import pytest
from haggling import Haggler, Refereed, Stalls, bid, models, rule

import townsim
from townsim import (
    Budget,
    BudgetSpent,
    Experiment,
    Limits,
    ModelError,
    ModelUnavailable,
    Refused,
    Run,
    ScriptedModel,
    Simulation,
    UsageError,
    WorldError,
    action,
    law,
    llm_available,
    llm_query,
    llm_query_batched,
)


def simulate(world=Refereed, replies=rule, **options):
    model = {"world": ScriptedModel(replies)} if replies else None
    return Simulation(world, **{"backend": "inline", "model": model, **options})


def rulings(sim):
    return [ruling for ruling, _ in sim.runtime.retrieve("world").rulings]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with simulate(out=tmp_path_factory.mktemp("unbroken") / "run.db") as sim:
        return sim.run(2).state_hash


def test_step_asks_the_model_named_world_and_replays_without_it(backend, unbroken):
    with simulate(backend=backend) as sim:
        summary = sim.run(2)
        assert (rulings(sim), sim.world.steps) == ([18] * 4, 2)
    assert (summary.usage.calls, summary.state_hash) == (4, unbroken)
    run = Run(sim.path)
    assert {(call["agent"], call["purpose"]) for call in run.calls()} == {("world", "query")}
    asked = [(prompt.partition("\n")[0], reply) for prompt, reply in run.why("world.steps").queries]
    assert asked == [(f"Price of {what} in 2?", '{"value": 18}') for what in ("fish", "salt")]
    replay = Simulation.replay(sim.path, backend="inline")
    assert replay.ok and not replay.notes


@dataclass(frozen=True)
class Stance:
    side: Literal["for", "against"]
    strength: int


class Coded(Stalls):
    stances: list[Stance] = []

    def step(self):
        self.stances = llm_query_batched(["one", "two"], returns=Stance)


FOR = '{"value": {"side": "for", "strength": 2}}'


def test_a_batch_gives_typed_values_and_asks_again_for_one_that_does_not_fit():
    with simulate(Coded, [FOR, '{"value": 3}', FOR.replace("for", "against")]) as sim:
        sim.run(1)
        assert sim.runtime.retrieve("world").stances == [Stance("for", 2), Stance("against", 2)]


def test_a_world_follows_its_rules_unless_a_model_is_named_world():
    with simulate(model=ScriptedModel(bid)) as sim:
        sim.run(1)
        assert rulings(sim) == [0, 0]


def test_a_step_that_needs_the_model_says_so_and_goes_on_once_it_has_one():
    with simulate(Coded, None) as sim, pytest.raises(UsageError, match="--model world=NAME"):
        sim.run(1)
    with Simulation.resume(
        sim.path, model={"world": ScriptedModel([FOR] * 2)}, backend="inline"
    ) as sim:
        assert sim.run().ticks == 1
    assert Simulation.replay(sim.path, backend="inline").ok


def test_an_experiment_gives_the_world_its_model():
    model = ScriptedModel(lambda request: FOR)
    experiment = Experiment(Coded, ticks=2, seeds=1, max_rounds=3, model={"world": model})
    assert experiment.estimate().calls > 0
    experiment.run(backend="process")
    assert len(model.requests) == 4


def test_a_run_that_loses_its_world_model_is_told(caplog):
    with simulate() as sim:
        sim.run(1)
    with Simulation.resume(sim.path, model=ScriptedModel(bid), backend="inline") as sim:
        sim.run(2)
    assert caplog.text.count("had a model named world") == 1


@pytest.mark.parametrize("failure", [[ModelError("filtered")], ["no", "never"]])
def test_a_step_that_gets_no_answer_is_undone_and_then_asks_only_for_that_one(failure):
    with simulate(replies=["1", *failure, "2"]) as sim:
        with pytest.raises(WorldError, match=r"Refereed.step\(\).*no usable answer"):
            sim.run(1)
        assert (sim.world.steps, rulings(sim)) == (0, [])
        ended = sim.run()
        assert (sim.world.steps, rulings(sim)) == (1, [1, 2])
    assert Simulation.replay(sim.path, backend="inline").ok
    with Simulation.fork(sim.path, 0, backend="inline") as fork:
        assert fork.run().state_hash == ended.state_hash


def test_a_step_may_catch_the_model_s_error():
    class Careful(Stalls):
        verdict: str = ""

        def step(self):
            try:
                self.verdict = llm_query("Well?")
            except ModelError as error:
                self.verdict = str(error)

    with simulate(Careful, [ModelError("filtered")]) as sim:
        sim.run(1)
        assert "filtered" in sim.world.verdict


@pytest.mark.parametrize("stop", [BudgetSpent, ModelUnavailable])
def test_a_stop_in_mid_step_shows_no_half_of_it_and_loses_no_reply(stop, unbroken):
    down = [ModelUnavailable("down")] * (stop is ModelUnavailable)
    budget = None if down else Budget(calls=1)
    with simulate(replies=["18", *down, "18", "18", "18"], budget=budget) as sim:
        with pytest.raises(stop):
            sim.run(2)
        assert (sim.world.steps, rulings(sim)) == (0, [])
        sim.budget = Budget()
        assert sim.run().state_hash == unbroken
    assert len(Run(sim.path).calls()) == 4


def test_an_edit_after_a_stop_gets_no_answer_to_another_question():
    with simulate(budget=Budget(calls=1)) as sim:
        with pytest.raises(BudgetSpent):
            sim.run(1)
        sim.world.topic, sim.budget = "lobster", Budget()
        sim.run()
        assert rulings(sim) == [21, 18]
    assert Simulation.replay(sim.path, backend="inline").ok


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_look_at_the_world_while_step_waits_changes_nothing(backend, unbroken):
    seen = []

    def peek(request):
        seen.append(sim.world.steps)
        return rule(request)

    with simulate(replies=peek, backend=backend) as sim:
        assert sim.run(2).state_hash == unbroken
    assert seen == [0, 0, 1, 1]


def test_a_kernel_that_is_killed_while_step_waits_is_restored(unbroken):
    before = set(psutil.Process().children(recursive=True))

    def kill(request):
        if "salt in 1" in request.messages[-1].content:
            started = set(psutil.Process().children(recursive=True)) - before
            [kernel] = [each for each in started if "townsim.kernel" in " ".join(each.cmdline())]
            kernel.kill()
        return rule(request)

    with simulate(replies=kill, backend="process") as sim:
        summary = sim.run(2)
    assert (summary.state_hash, summary.usage.calls) == (unbroken, 4)


DIES = """
import os
from haggling import Refereed, rule
from townsim import ScriptedModel, Simulation

def reply(request):
    if "salt in 2" in request.messages[-1].content:
        os.kill(os.getpid(), 9)
    return rule(request)

Simulation(Refereed, model={"world": ScriptedModel(reply)}, backend="inline", out="run.db").run(2)
"""


def test_a_host_that_is_killed_in_mid_step_resumes(unbroken):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", DIES], env=env).returncode == -9
    with Simulation.resume("run.db", model={"world": ScriptedModel(rule)}, backend="inline") as sim:
        summary = sim.run()
    assert (summary.state_hash, summary.usage.calls) == (unbroken, 1)


def test_a_fork_reuses_each_answer_whose_prompt_is_the_same_wherever_it_comes():
    class Coding(Stalls):
        posts: list[str] = ["a", "b", "c"]
        codes: list[str] = []

        def step(self):
            self.codes = llm_query_batched(self.posts)

    with simulate(Coding, ["A", "B", "C"]) as sim:
        sim.run(1)
    model, edit = {"world": ScriptedModel(["D"])}, "world.posts = ['d', 'c', 'b']"
    with Simulation.fork(sim.path, 0, do=edit, model=model, backend="inline") as fork:
        assert fork.run().reused_replies == 2
        assert list(fork.world.codes) == ["D", "C", "B"]


def test_a_replay_notices_other_prompts():
    with simulate(Coded, [FOR] * 2) as sim:
        sim.run(1)

    def edited(prompts):
        def step(self):
            self.stances = llm_query_batched(prompts, returns=Stance)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Coded, "step", step)
            return Simulation.replay(sim.path, world=Coded, backend="inline")

    assert "prompts of step() differ" in " ".join(edited(["one", "three"]).notes)
    assert "prompts was 2, and is now 1" in str(edited(["one"]).difference)


def test_a_step_that_never_stops_asking_is_stopped():
    class Endless(Stalls):
        def step(self):
            while True:
                llm_query("More?")

    with (
        simulate(Endless, limits=Limits(calls=1)) as sim,
        pytest.raises(WorldError, match="may send 20 prompts"),
    ):
        sim.run(1)


class Asker(Haggler):
    @action
    def ask(self) -> None:
        self.coins = 1 + llm_available()
        self.coins = llm_query("How many?", int)

    def routine(self):
        return "me.ask()"


class Elsewhere(Stalls):
    where: str = ""

    def setup(self, agents):
        self.hagglers = [Asker(name="a")]
        self._ask("setup")

    def _ask(self, where):
        if self.where == where and (self.tick or where == "setup"):
            assert not llm_available()
            llm_query("Well?")

    def turn(self):
        self._ask("turn")

    def step(self):
        self.hagglers[0].ask()
        self.offers.append((0, "", 0, 0.0))

    def metrics(self):
        self._ask("metrics")
        return {}

    @law
    def lawful(self):
        if self.offers:
            self._ask("law")
        return True


@pytest.mark.parametrize("where", ["setup", "turn", "metrics", "law"])
def test_no_other_hook_may_ask(where):
    with (
        pytest.raises(WorldError, match=r"only within World.step\(\)"),
        simulate(Elsewhere, settings={"where": where}) as sim,
    ):
        sim.run(1)


def test_an_action_may_ask_if_step_calls_it_but_not_if_an_agent_does():
    reports = []
    with simulate(Elsewhere, ["5"]) as sim:
        sim.run(1, on_tick=reports.append)
        assert sim.world.hagglers[0].coins == 5
    assert "Note the question in a field" in reports[0].cells[0].error


def test_outside_a_run_there_is_no_model():
    assert not townsim.llm_available()
    with pytest.raises(Refused, match="only within"):
        townsim.llm_query("Well?")


def test_a_resume_from_a_checkpoint_or_from_the_start_needs_no_model():
    with simulate(model=models()) as sim:
        first = sim.run(2)
    with Simulation.resume(sim.path, backend="process") as sim:
        assert (sim.summary.state_hash, rulings(sim)) == (first.state_hash, [18] * 4)
