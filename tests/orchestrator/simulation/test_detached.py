"""What a detached run's actor is given. tests/runtime/backends/test_cluster.py runs it on Ray."""

import threading
from types import SimpleNamespace

import cloudpickle
import pytest
from crowd_worlds import Casino

from townsim import Budget, Reply, Run, ScriptedModel, Simulation, Usage
from townsim.runtime import detached


@pytest.fixture
def start_actor(monkeypatch):
    """A function that runs the latest detached program here, as its actor would after a restart."""
    programs = []

    def prepare(options, path, program):
        programs.append(cloudpickle.dumps(program))
        return SimpleNamespace(start=lambda: None)

    def start():
        stopping = threading.Event()

        def report(state):
            if not state.startswith("running"):
                stopping.set()

        cloudpickle.loads(programs[-1])(report, stopping)

    monkeypatch.setattr(detached, "prepare", prepare)
    return start


def test_a_limit_on_cost_outlasts_a_restart_though_earlier_calls_had_no_price(start_actor):
    reply = Reply("```python\npass\n```", usage=Usage(prompt_tokens=1, completion_tokens=10**6))
    local, hosted = (ScriptedModel(lambda request: reply) for _ in range(2))
    hosted.name, hosted.prices = "hosted", {"input": 0, "output": 1}
    with Simulation(Casino, model={"g1": local}, backend="inline") as sim:
        sim.run(1)
    options = {"model": {"g1": hosted}, "budget": Budget(cost=2.5), "backend": "inline"}
    with Simulation.resume(sim.path, **options) as sim:
        sim.run(9, detached=True)
    for _ in range(2):
        start_actor()
        assert [call["model"] for call in Run(sim.path).calls()].count("hosted") == 2


def test_a_relative_skill_folder_stays_where_it_was(start_actor, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    with Simulation(Casino, skill_folder="skills", backend="inline") as sim:
        sim.run(1, detached=True)
    monkeypatch.chdir(elsewhere)
    start_actor()
    assert not list(elsewhere.iterdir())
