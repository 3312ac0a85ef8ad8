"""What holds after a recovery, and when a run file is opened again."""

import base64
import json

import numpy
import pytest
from sample_worlds import Village

from townsim import Guard, RegexRule, Rule, Run, Runtime, Simulation

NUMPY_CELL = "import numpy; village.weather = str(numpy.ones(1).sum())"


class NoLambdas(Rule):
    def check(self, cell):
        if "lambda" in cell.source:
            yield 1, "Use def."


def assert_narrow(rt, secret):
    assert "Use def." in rt.execute("lambda: 1").error
    assert rt.execute("'hush'").error.kind == "RuleBroken"
    assert rt.execute("import sys").error.kind == "RuleBroken"
    assert rt.execute("import numpy").ok
    assert rt.execute(f"open({str(secret)!r})").error.kind == "Refused"


RULES = [*Guard.rules, NoLambdas(), RegexRule("hush")]


@pytest.mark.parametrize("backend", ["process", "ray"])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_policy_holds_after_a_recovery(backend, secret, checkpoint):
    with Runtime(backend, packages=["os"], workspace="desk", guard=Guard(rules=RULES)) as rt:
        layers = rt.layers
        rt.inject("grid", numpy.ones(2))
        rt.execute("import dataclasses as d, os\nfrom operator import attrgetter\ngrid = None")
        if checkpoint:
            rt._client.engine.checkpoint()
        assert rt.execute("os._exit(1)").error.kind == "KernelDied"
        assert_narrow(rt, secret)
        assert rt.execute("m = d; m.sys").error.kind == "RuleBroken"
        assert rt.execute("attrgetter('__se' + 'lf__')").error.kind == "RuleBroken"
        assert rt.execute("open('note', 'w').close()").ok
        assert layers == rt.layers


def record(secret, **options):
    guard = Guard(rules=RULES, read=[secret], **options)
    with Simulation(
        Village, packages=["numpy"], workspace="desk", guard=guard, out="a.db", backend="process"
    ) as sim:
        sim.at(1, NUMPY_CELL)
        sim.run(2)


REOPENINGS = [
    lambda **options: Simulation.resume("a.db", backend="process", **options),
    lambda **options: Simulation.fork("a.db", 1, backend="process", **options),
]


@pytest.mark.parametrize("reopen", REOPENINGS, ids=["resume", "fork"])
def test_a_run_keeps_its_rules_and_packages_but_cannot_grant_itself_more(secret, caplog, reopen):
    record(secret, network=True, audit=False)
    for _ in range(2):
        caplog.clear()
        with reopen() as sim:
            assert_narrow(sim.runtime, secret)
            assert "audit" in sim.runtime.layers
        for named in ("workspace=", f"read=[{str(secret)!r}]", "network=True", "audit=False"):
            assert named in caplog.text


@pytest.mark.parametrize("reopen", REOPENINGS, ids=["resume", "fork"])
def test_grants_can_be_given_again_without_losing_the_rules(secret, caplog, reopen):
    record(secret)
    with reopen(workspace="desk", guard=Guard(read=[secret]), packages=["os"]) as sim:
        assert sim.runtime.execute(f"import os, numpy; open({str(secret)!r}).close()").ok
        assert "Use def." in sim.runtime.execute("lambda: 1").error
    assert caplog.text == ""


def test_a_replay_has_the_runs_rules_and_names_the_grants_that_it_lacks(secret):
    record(secret)
    granted = {"workspace": "desk", "guard": Guard(read=[secret]), "backend": "process"}
    with Simulation.resume("a.db", **granted) as sim:
        assert not sim.runtime.execute("lambda: 1").ok
        sim.at(3, f"village.weather = open({str(secret)!r}).read()")
        sim.run(1)
    replay = Simulation.replay("a.db", backend="process")
    assert (replay.difference.tick, "cannot grant itself" in replay.notes[0]) == (3, True)
    assert Simulation.replay("a.db", **granted).ok


def test_a_lasting_runtime_follows_the_same_rule(secret, caplog):
    guard = Guard(rules=RULES, read=[secret])
    Runtime("process", path="a.db", packages=["numpy"], guard=guard).close()
    with Runtime("inline", path="a.db") as rt:
        assert_narrow(rt, secret)
    assert str(secret) in caplog.text


def test_a_stored_policy_does_not_say_where_our_modules_are(secret):
    record(secret)
    stored = Run.open("a.db").settings["guard"]
    [pickled] = [base64.b64decode(rule["pickle"]) for rule in stored["rules"] if "pickle" in rule]
    assert "townsim" not in json.dumps(stored["rules"])
    assert b"townsim.kernel.guard" not in pickled


def test_a_cell_s_function_is_still_a_cell_s_after_a_checkpoint():
    with Runtime("process", path="a.db", guard=Guard(rules=())) as rt:
        assert rt.session("ada").execute("def peek(): return open(0, closefd=False)").ok
    with Runtime("process", path="a.db") as rt:
        assert "opened by its name" in rt.session("ada").execute("peek()").error
