"""Another Python program, which a test feeds one piece of code at a time."""

import json
import os
import subprocess
import sys
import textwrap
import time

_LOOP = """
import ast, json, os, sys, threading, time
from townsim import Agent, Entity, Runtime, ScriptedModel, handoff

def _run(source):
    body = ast.parse(source).body
    last = body.pop() if isinstance(body[-1], ast.Expr) else ast.Expr(ast.Constant(None))
    exec(compile(ast.Module(body, []), "<test>", "exec"), globals())
    value = ast.fix_missing_locations(ast.Expression(last.value))
    return eval(compile(value, "<test>", "eval"), globals())

for _line in sys.stdin:
    try:
        _said = {"value": _run(json.loads(_line))}
    except BaseException as _error:
        _said = {"error": f"{type(_error).__name__}: {_error}"}
    print(json.dumps(_said, default=repr), flush=True)
"""


class Program:
    def __init__(self, folder, **env):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        self.process = subprocess.Popen(
            [sys.executable, "-c", _LOOP],
            cwd=folder,
            env={**inherited, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def begin(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin, flush=True)

    def _hear(self):
        return json.loads(self.process.stdout.readline())

    def result(self):
        said = self._hear()
        assert "error" not in said, said["error"]
        return said["value"]

    def __call__(self, code):
        """The value of the code's last expression."""
        self.begin(code)
        return self.result()

    def error(self, code=None):
        if code is not None:
            self.begin(code)
        return self._hear()["error"]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        """It must end by itself, and well, unless it was killed."""
        killed = self.process.returncode is not None
        try:
            self.process.stdin.close()
            assert self.process.wait(60) == 0 or killed
        finally:
            self.kill()
            self.process.stdout.close()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
