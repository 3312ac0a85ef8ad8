"""An unbroken run, a resumed one, a fork, a replay and a killed run agree, or the user is told."""

import json
import subprocess
import sys
from pathlib import Path

import programs
import pytest
from programs import TICKS, generate

_BREAKS = {"checkpoints": [3], "resume_at": 3, "fork_at": 4, "is_script": False}


def kept(cells=(), worlds=None, **fixed):
    return generate(0, list(cells), worlds or {}, **_BREAKS | fixed)


def failing_with(cached=""):
    """A script whose action calls a cached function, or this in its place, in cells that fail."""
    program = kept(worlds={"cache": "step", "object": "observe"}, is_script=True)
    made = "@functools.cache\ndef f100(n):\n    return random.random()"
    assert made in program.world
    cells = dict.fromkeys(("ada", "bo"), ["me.work()\n1 / 0"] * TICKS)
    return program._replace(world=program.world.replace(made, cached or made), cells=cells)


# Each of these found a fault.
KEPT = {
    "a script's fields keep their order": kept(is_script=True, checkpoints=[]),
    "a closure that only an action uses": kept(worlds={"closure": "action"}, is_script=True),
    "a cache in a script": kept(worlds={"cache": "observe"}, is_script=True),
    "an object whose state is read through pickle": kept(["StringIO"]),
    "a script's default argument in a cell that fails": kept(
        worlds={"default argument": "step", "constant": "action"}, is_script=True
    )._replace(cells={"ada": ["me.work()\n1 / 0"] * TICKS, "bo": ["me.work()"] * TICKS}),
    "a script's cache in cells that fail": failing_with(),
    "a script's partial in cells that fail": failing_with(
        "f100 = functools.partial(lambda seen, n: seen.append(n) or len(seen), [])"
    ),
    "a set of a cell's objects": kept(["set of objects", "passing set of objects"]),
}
SAMPLE = {f"seed {seed}": generate(seed) for seed in range(8)}
UNREPEATABLE = {
    "a clock in a cell": kept(["clock"], checkpoints=[]),
    "a clock in the module": kept(worlds={"clock": "step"}),
}


@pytest.fixture(scope="module")
def verdicts():
    every = KEPT | SAMPLE | UNREPEATABLE
    jobs = [(program._replace(name=name), "inline") for name, program in every.items()]
    jobs.append((kept(["slice"], {"cache": "observe"}, name="a kernel alone"), "process"))
    script = Path(programs.__file__).with_name("agreement.py")
    done = subprocess.run(
        [sys.executable, script, "--given"], input=json.dumps(jobs), capture_output=True, text=True
    )
    found = {x["name"]: x for x in map(json.loads, done.stdout.splitlines())}
    assert len(found) == len(jobs), done.stderr
    return found


@pytest.mark.parametrize("name", [*KEPT, "a kernel alone"])
def test_every_run_has_the_same_hashes(verdicts, name):
    assert verdicts[name]["kind"] == "agreed", verdicts[name]["details"]


@pytest.mark.parametrize("name", SAMPLE)
def test_no_run_differs_in_silence(verdicts, name):
    assert verdicts[name]["kind"] in ("agreed", "named"), verdicts[name]["details"]


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_what_cannot_be_repeated_is_named(verdicts, name):
    assert verdicts[name]["kind"] == "named"
    assert any("resumed differs" in detail for detail in verdicts[name]["details"])
