"""A user's script: its own classes, its secrets, and the kernel that must not outlive it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from townsim import Runtime

SCRIPT = """
import sys
from townsim import Entity, Runtime, action

class Hen(Entity):
    eggs: int = 0

    @action
    def lay(self) -> "Hen":
        self.eggs += 1
        return self

class Basket:
    def weigh(self):
        return 1

rt = Runtime(sys.argv[1], packages=["os"], workspace=".")
before = dict(vars(Hen)), Basket.weigh
rt.inject("things", [Hen(), Basket(), Hen, Basket])
check = "isinstance(things[0].lay(), things[2]), isinstance(things[1], things[3])"
assert rt.execute(check).output == "(True, True)\\n"
hen, basket, *classes = rt.retrieve("things")
assert (type(hen), type(basket), hen.eggs, classes) == (Hen, Basket, 1, [Hen, Basket])
assert (dict(vars(Hen)), Basket.weigh) == before
print(rt.execute("import os; os.getpid(), 'secret' in str(os.environ)").output, end="", flush=True)
"""
BUSY = 'rt.execute(\'open("busy", "w").close(); sum(range(10**12))\')'
ENDINGS = {
    "exit": ("", None),
    "error": ("raise RuntimeError('the end')", None),
    "ctrl-c": (BUSY, signal.SIGINT),
    "kill -9": (BUSY, signal.SIGKILL),
}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start(folder, backend, ending):
    (folder / "script.py").write_text(SCRIPT + ending)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return subprocess.Popen(
        [sys.executable, "script.py", backend],
        cwd=folder,
        env={**inherited, "OPENAI_API_KEY": "secret"},
        stdout=subprocess.PIPE,
        text=True,
        # A test run that was started in the background hands down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


@pytest.mark.parametrize(
    ("backend", "ending"),
    [*(("process", ending) for ending in ENDINGS), ("ray", "ctrl-c"), ("ray", "kill -9")],
)
def test_a_scripts_kernel_has_its_classes_but_no_key_and_ends_with_it(tmp_path, backend, ending):
    last_line, interruption = ENDINGS[ending]
    with start(tmp_path, backend, last_line) as script:
        try:
            pid, has_key = script.stdout.readline().strip("()\n").split(", ")
            if interruption:
                assert eventually((tmp_path / "busy").exists)
                script.send_signal(interruption)
            assert (script.wait(30) == 0) == (ending == "exit")
        finally:
            script.kill()
    assert has_key == "False"
    assert eventually(lambda: is_gone(int(pid)))


def test_a_scripts_classes_work_inline(tmp_path):
    with start(tmp_path, "inline", "") as script:
        assert script.wait(30) == 0


def test_close_ends_the_kernel(backend):
    rt = Runtime(backend, packages=["os"])
    pid = int(rt.execute("import os; os.getpid()").output)
    rt.close()
    assert pid == os.getpid() if rt.backend == "inline" else is_gone(pid)
