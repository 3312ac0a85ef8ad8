"""Runs generated programs unbroken, resumed, forked, replayed and killed, and compares every hash.

    python tests/support/agreement.py --programs 1000

Each of those runs has a process of its own, forked from this one, which has done the imports. One
program in `--process-every` runs on the process backend, where the kernel alone is killed. The
others run inline, where killing the kernel kills the driver too.
"""

import argparse
import gc
import importlib
import itertools
import json
import logging
import os
import random
import re
import signal
import sqlite3
import sys
import tempfile
import traceback
import types
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from programs import TICKS, Program, generate

from townsim import Run, ScriptedModel, Simulation
from townsim.runtime.client import client_of

PACKAGES = ("numpy", "pandas", "networkx")
ADVICE = re.compile("a random generator that was made outside|final=True")
"""Warnings about how a world is written, which say nothing of a recovery."""
EXPECTED = re.compile(r"1 / 0|no_debt|me.coins < 0|the code that created it was undone")
"""The errors of the cells that are meant to fail."""


class Verdict(NamedTuple):
    name: str
    kind: str
    """`agreed`, `named`, or one of the faults `silent`, `false alarm` and `error`."""
    details: list[str]
    checkpoints: list[bool]
    """Whether each checkpoint of the unbroken run was exact."""


def in_child(work):
    """What `work` returned in a new process, or None if that was killed, and what it logged."""
    Path("log").write_text("")
    Path("result").write_text("null")
    if (pid := os.fork()) == 0:
        try:
            logging.basicConfig(filename="log", format="%(message)s", force=True)
            # Or every process would put its objects at the same addresses.
            junk = [types.SimpleNamespace() for _ in range(500)]
            junk += [type("Junk", (), {})() for _ in range(5)] + [Verdict.__new__] * 9
            junk = random.SystemRandom().sample(junk, 200)
            Path("result").write_text(json.dumps(work()))
        except BaseException:
            Path("result").write_text(json.dumps({"error": traceback.format_exc()}))
        os._exit(0)
    os.waitpid(pid, 0)
    result = json.loads(Path("result").read_text())
    if isinstance(result, dict):
        raise RuntimeError(result["error"])
    told = Path("log").read_text().splitlines()
    return result, [line for line in told if not ADVICE.search(line)]


def hashes(path):
    return [tick["state_hash"] for tick in Run.open(path).ticks()]


class Trial:
    """The five runs of one program, in the current folder."""

    def __init__(self, program, backend):
        self.program = program
        self.options = {"backend": backend, "packages": PACKAGES}

    def model(self, before_reply=lambda: None):
        def reply(request):
            before_reply()
            text = "".join(message.content for message in request.messages)
            tick = int(re.findall(r"tick <(\d+)>", text)[-1])
            return f"```python\n{self.program.cells[request.agent][tick - 1]}\n```"

        return ScriptedModel(reply)

    def load_world(self):
        if self.program.is_script:
            sys.modules["__main__"] = module = types.ModuleType("__main__")
            exec(self.program.world, vars(module))
            return module
        Path("generated_world.py").write_text(self.program.world)
        sys.path.insert(0, os.getcwd())
        importlib.invalidate_caches()
        return importlib.import_module("generated_world")

    def unbroken(self):
        """It leaves copies of its file, as they would be if it had been stopped at those ticks."""
        program, module = self.program, self.load_world()
        settings = {"interface": "code", "max_steps": 1, "schedule": program.schedule}

        def on_tick(report):
            if report.tick in program.checkpoints:
                client_of(sim.runtime).checkpoint()
            for copy, tick in (("resumed.db", program.resume_at), ("killed.db", 1)):
                if report.tick == tick:
                    with closing(sqlite3.connect("a.db")) as db:
                        db.execute("VACUUM INTO ?", [copy])

        with Simulation(
            module.Game, model=self.model(), out="a.db", **settings, **self.options
        ) as sim:
            for name, value in module.injected().items():
                if any(name in cell for cells in program.cells.values() for cell in cells):
                    sim.runtime.inject(name, value)
            sim.run(TICKS, on_tick=on_tick)
        for cell in Run.open("a.db").cells():  # or the program would prove nothing
            assert not cell["error"] or EXPECTED.search(cell["error"]), cell["error"]
        return hashes("a.db")

    def resumed(self, path="resumed.db"):
        with Simulation.resume(path, model=self.model(), **self.options) as sim:
            sim.run()
        return hashes(path)

    def forked(self):
        at = self.program.fork_at
        with Simulation.fork("a.db", at, model=self.model(), out="b.db", **self.options) as sim:
            sim.run()
        return hashes("b.db")

    def replayed(self):
        return str(Simulation.replay("a.db", **self.options).difference or "")

    def killed(self):
        calls = itertools.count()

        def kill():
            if next(calls) == self.program.kill_at:
                kernel = getattr(client_of(sim.runtime).engine.backend._kernel, "process", None)
                os.kill(kernel.pid if kernel else os.getpid(), signal.SIGKILL)

        def on_tick(report):
            if report.tick in self.program.checkpoints:
                client_of(sim.runtime).checkpoint()

        with Simulation.resume("killed.db", model=self.model(kill), **self.options) as sim:
            sim.run(on_tick=on_tick)
        assert next(calls) > self.program.kill_at, "nothing was killed"
        return hashes("killed.db")

    def judge(self):
        """The kind of verdict, and what led to it."""
        expected, _ = in_child(self.unbroken)
        runs = {name: in_child(getattr(self, name)) for name in ("resumed", "forked", "killed")}
        if runs["killed"][0] is None:
            found, told = in_child(lambda: self.resumed("killed.db"))
            runs["killed"] = found, runs["killed"][1] + told
        difference, _ = in_child(self.replayed)
        causes = self.program.unrepeatable
        findings = [("named" if causes else "silent", f"replay: {difference}")] * bool(difference)
        for name, (found, told) in runs.items():
            is_named = any(re.search(rf"\b{cause}\b", line) for cause in causes for line in told)
            if found != expected:
                findings.append(("named" if is_named else "silent", f"{name} differs: {told}"))
            elif told and not causes:
                findings.append(("false alarm", f"{name}: {told}"))
        kinds = [kind for kind, _ in findings]
        worst = next((x for x in ("silent", "false alarm", "named") if x in kinds), "agreed")
        return worst, [text for kind, text in findings if kind == worst]


def verdict_on(program, backend):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            kind, details = Trial(program, backend).judge()
        except RuntimeError as error:
            return Verdict(program.name, "error", [str(error)], [])
        with closing(sqlite3.connect("a.db")) as db:
            exact = [bool(x) for (x,) in db.execute("SELECT whole FROM checkpoints ORDER BY entry")]
    return Verdict(program.name, kind, details, exact)


def warm_up():
    """Do the imports, which are most of what a small run costs."""
    for name in (*PACKAGES, "numpy.random", "pydantic.main"):
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main, trial = sys.modules["__main__"], Trial(generate(0, [], {}, is_script=True), "inline")
        trial.unbroken(), trial.forked(), trial.replayed()
        sys.modules["__main__"] = main
    gc.freeze()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--process-every", type=int, default=20)
    parser.add_argument("--given", action="store_true", help="read programs from standard input")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warm_up()
    logging.disable(logging.NOTSET)
    if options.given:
        jobs = [(Program(*fields), backend) for fields, backend in json.load(sys.stdin)]
    else:
        seeds = range(options.first, options.first + options.programs)
        jobs = (
            (generate(x), "inline" if (x + 1) % options.process_every else "process") for x in seeds
        )
    counts = Counter()
    for program, backend in jobs:
        verdict = verdict_on(program, backend)
        counts[verdict.kind] += 1
        print(json.dumps({**verdict._asdict(), "idioms": program.idioms}), flush=True)
    print(dict(counts), file=sys.stderr)
    sys.exit(bool(counts.keys() - {"agreed", "named"}))
