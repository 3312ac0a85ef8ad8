"""Layer 2 by itself: files, sockets and processes are refused unless granted."""

import _thread
import gc
import os
import queue
import sys
import threading
import weakref

import pandas as pd
import pytest
from backends import without_ray  # noqa: F401

from townsim import Guard, Runtime, Simulation, World, WorldError

IMPORTS = "import ctypes, os, pandas, pathlib, shutil, socket, sqlite3, subprocess, sys\n"


@pytest.fixture(scope="module")
def audited(backend):
    with Runtime(backend, guard=Guard(rules=(), confine=False)) as rt:
        rt.inject("df", pd.DataFrame({"a": [1]}))
        yield rt


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("open(path).read()", "Guard(read=["),
        ("pandas.read_csv(path)", "Guard(read=["),
        ("os.listdir(os.path.dirname(path))", "Guard(read=["),
        ("open(path, 'a')", "Guard(write=["),
        ("df.to_csv(path)", "keep data in variables"),
        ("pathlib.Path(path).unlink()", "Guard(write=["),
        ("os.rename(path, path + '2')", "Guard(write=["),
        ("shutil.rmtree(os.path.dirname(path))", "Guard(write=["),
        ("sqlite3.connect(path + '.db')", "Guard(write=["),
        ("sqlite3.connect(f'file:{path}?mode=ro', uri=True)", "Guard(read=["),
        ("open(999)", "by its name"),
        ("socket.create_connection(address)", "Guard(network=True)"),
        ("pandas.read_csv('http://%s:%d/' % address)", "Guard(network=True)"),
        ("subprocess.run([sys.executable, '-V'])", "Guard(processes=True)"),
        ("os.system('true')", "Guard(processes=True)"),
        ("os.kill(pid, 9)", "Guard(processes=True)"),
        ("ctypes.CDLL(None)", "ctypes"),
    ],
)
def test_what_is_not_granted_is_refused_with_what_to_do(
    audited, secret, server, bystander, source, told
):
    given = {"path": str(secret), "address": server.getsockname(), "pid": bystander.pid}
    assert told in audited.session("ada", **given).execute(IMPORTS + source).error
    assert list(secret.parent.iterdir()) == [secret]
    assert (secret.read_text(), bystander.poll()) == ("word\nswordfish\n", None)
    with pytest.raises(BlockingIOError):
        server.accept()


def test_the_workspace_is_the_working_folder_and_lasts(backend, tmp_path, secret):
    with Runtime(backend, workspace="desk", packages=["shutil", "sqlite3"]) as rt:
        rt.inject("df", pd.DataFrame({"a": [1]}))
        result = rt.execute(
            "import pathlib, shutil, sqlite3\npathlib.Path('a/b').mkdir(parents=True)\n"
            "df.to_csv('a/b/t.csv', index=False); pathlib.Path('a/b/t.csv').rename('t.csv')\n"
            "shutil.rmtree('a'); sqlite3.connect('d.db').execute('create table t(a)').close()"
        )
        assert result.error is None
        assert "in the workspace" in rt.execute("open('../secret.csv')").error
        (tmp_path / "desk/link").symlink_to(secret)
        assert rt.execute("open('link')").error.kind == "Refused"
        assert os.getcwd() == str(tmp_path)
    assert sorted(os.listdir("desk")) == ["d.db", "link", "t.csv"]
    assert (tmp_path / "desk/t.csv").read_text() == "a\n1\n"


def test_each_grant_opens_what_it_names(backend, tmp_path, secret, server):
    (tmp_path / "out").mkdir()
    guard = Guard(read=["secret.csv"], write=["out"], network=True, processes=True)
    with Runtime(backend, guard=guard, packages=["socket", "subprocess", "sys"]) as rt:
        result = rt.execute(
            "import socket, subprocess, sys\n"
            "with open('secret.csv') as a, open('out/copy', 'w') as b: b.write(a.read())\n"
            f"socket.create_connection({server.getsockname()}).close()\n"
            "subprocess.check_output([sys.executable, '-c', 'print(6 * 7)'])"
        )
        assert (result.error, result.output) == (None, "b'42\\n'\n")
        assert rt.execute("open('secret.csv', 'w')").error.kind == "Refused"
    assert (tmp_path / "out/copy").read_text() == secret.read_text()
    server.accept()[0].close()


LIBRARIES = """
import asyncio, datetime, io, sqlite3, tempfile, threading, zoneinfo
import joblib, matplotlib.pyplot as plt, numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.model_selection import cross_val_score

assert await asyncio.to_thread(len, "a") == 1
assert zoneinfo.ZoneInfo("Asia/Tokyo").utcoffset(datetime.datetime(2020, 1, 1)).seconds == 32400
sqlite3.connect(":memory:").close()
with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as file:
    plt.title("Eggs")
    plt.savefig(folder + "/eggs.png")
    plt.savefig(file)
    plt.close()
X = np.random.rand(40, 2)
for model in (RandomForestClassifier(3, n_jobs=-1), HistGradientBoostingClassifier(max_iter=2)):
    assert len(cross_val_score(model, X, X[:, 0] > 0.5, cv=2, n_jobs=-1)) == 2
both = threading.Barrier(2, timeout=20)
sorted(joblib.Parallel(n_jobs=2)(joblib.delayed(both.wait)() for _ in range(2)))
"""


def test_libraries_work_under_every_layer(backend):
    packages = ["joblib", "matplotlib", "numpy", "sklearn", "sqlite3", "tempfile", "threading"]
    with Runtime(backend, packages=packages) as rt:
        result = rt.execute(LIBRARIES)
    assert (result.error, result.output) == (None, "[0, 1]\n")


class Library(World):
    path: str = ""
    text: str = ""

    def setup(self, agents):
        with open(self.path) as file:
            self.text = file.read()


@pytest.mark.parametrize("audit", [True, False])
def test_a_world_that_is_refused_a_file_is_told_the_grant(secret, audit):
    if not audit and sys.platform != "linux":
        pytest.skip("only Linux confines")
    options = {"settings": {"path": str(secret)}, "backend": "process"}
    with pytest.raises(WorldError) as refusal:
        Simulation(Library, guard=Guard(audit=audit), **options)
    assert f"read=[{str(secret)!r}]" in str(refusal.value)
    with Simulation(Library, guard=Guard(audit=audit, read=[secret]), **options) as sim:
        assert "swordfish" in sim.world.text


def test_inline_leaves_the_hosts_threads_and_bridges_alone_during_a_cell(secret):
    asked, answered = queue.SimpleQueue(), queue.SimpleQueue()
    threading.Thread(target=lambda: answered.put(asked.get(timeout=20).read_text())).start()
    with Runtime("inline") as rt:
        rt.bridge("fetch", secret.read_text)
        ada = rt.session("ada", asked=asked, answered=answered, secret=secret)
        assert (
            ada.execute("asked.put(secret); answered.get(timeout=20) == fetch()").output == "True\n"
        )
        assert ada.execute("fetch(); secret.read_text()").error.kind == "Refused"
        assert "swordfish" in secret.read_text()


def test_a_signal_that_arrives_during_a_collection_is_not_lost():
    class Cycle:
        __del__ = staticmethod(_thread.interrupt_main)  # no Python code, which would handle it

    with Runtime("inline") as rt:
        rt.execute("1")
    gc.collect()
    with pytest.raises(KeyboardInterrupt):
        garbage = Cycle()
        garbage.me = garbage
        del garbage
        gc.collect()
        (lambda: None)()


def test_inline_lets_the_hosts_garbage_clean_up_during_a_cell(secret):
    with Runtime("inline", packages=["gc"]) as rt:
        gc.disable()
        try:
            garbage = type("Cycle", (), {})
            weakref.finalize(garbage, secret.unlink)
            del garbage
            assert secret.exists()
            assert rt.execute("import gc; gc.collect()").ok
        finally:
            gc.enable()
    assert not secret.exists()
