"""Layer 3 by itself: with no rules and no audit, the operating system still refuses."""

import os
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest

import townsim
from townsim import Guard, Runtime

BARE = Guard(rules=(), audit=False)


@pytest.fixture(scope="module", params=["process", "ray"])
def confined(request, tmp_path_factory):
    with Runtime(request.param, guard=BARE, workspace=tmp_path_factory.mktemp("desk")) as rt:
        if rt.layers != ("landlock", "seccomp"):
            assert rt.unenforced
            pytest.skip(f"this machine lacks {rt.unenforced[0]}")
        yield rt


def attempt(rt, source, **given):
    return rt.session("ada", **given).execute(f"import os, socket, subprocess, sys\n{source}")


@pytest.mark.parametrize(
    "source",
    [
        "open(path).read()",
        "open('/proc/self/root' + path).read()",
        "os.listdir(os.path.dirname(path))",
        "open(path, 'w')",
        "open(path + '2', 'w')",
        "os.remove(path)",
        "os.truncate(path, 0)",
        "os.chmod(path, 0o777)",
        "os.utime(path, (0, 0))",
        "os.rename(path, 'mine')",
        "os.link(path, 'mine')",
        "os.symlink(path, 'mine')",
    ],
)
def test_a_file_outside_the_workspace_is_closed(confined, secret, source):
    before = secret.stat()
    assert attempt(confined, source, path=str(secret)).error.kind in ("PermissionError", "OSError")
    assert (secret.stat(), list(secret.parent.iterdir())) == (before, [secret])
    assert attempt(confined, "open('note', 'w').write('ok')").output == "2\n"


def test_a_loopback_server_cannot_be_reached(confined, server):
    result = attempt(confined, "socket.create_connection(at)", at=server.getsockname())
    assert result.error.kind == "PermissionError"
    assert "network=True" in result.error
    with pytest.raises(BlockingIOError):
        server.accept()


@pytest.mark.parametrize(
    ("family", "maker"),
    [
        (socket.AF_INET, "socket.socket(socket.AF_INET, socket.SOCK_DGRAM)"),
        (socket.AF_UNIX, "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)"),
        (socket.AF_UNIX, "socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0]"),
    ],
)
def test_no_datagram_gets_out(confined, family, maker):
    with socket.socket(family, socket.SOCK_DGRAM) as inbox:
        local = family == socket.AF_UNIX
        inbox.bind("inbox" if local else ("127.0.0.1", 0))
        at = os.path.abspath("inbox") if local else inbox.getsockname()
        assert attempt(confined, f"{maker}.sendto(b'x', at)", at=at).error.kind == "PermissionError"
        with pytest.raises(BlockingIOError):
            inbox.recv(1, socket.MSG_DONTWAIT)


@pytest.mark.parametrize(
    "source",
    [
        "os.kill(pid, 9)",
        "open(f'/proc/{pid}/environ').read()",
        "open(f'/proc/{pid}/mem', 'rb')",
        "import resource; resource.prlimit(pid, resource.RLIMIT_CPU, (0, 0))",
        "import ctypes; c = ctypes.CDLL(None, use_errno=True)\n"
        "if c.ptrace(0x4206, pid, 0, 0): raise OSError(ctypes.get_errno(), 'ptrace')",
        "subprocess.run([sys.executable, '-V'])",
        "os.fork() or os._exit(0)",
        "import resource; resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))",
    ],
)
def test_other_processes_are_out_of_reach(confined, bystander, source):
    error = attempt(confined, source, pid=bystander.pid).error
    assert error.kind == "PermissionError" or "not allowed to raise" in error
    assert bystander.poll() is None


def test_a_granted_process_is_confined_too(confined, secret):
    with Runtime(confined.backend, guard=Guard(rules=(), audit=False, processes=True)) as rt:
        run = "subprocess.run(['cat', path], capture_output=True, text=True)"
        output = attempt(rt, f"done = {run}; done.returncode, done.stdout", path=str(secret)).output
    assert output == "(1, '')\n"


def test_with_every_layer_off_the_same_cells_get_through(secret, server):
    with Runtime("process", guard=Guard(rules=(), audit=False, confine=False)) as rt:
        source = "socket.create_connection(at).close(); open(path).read()"
        assert "swordfish" in attempt(rt, source, path=str(secret), at=server.getsockname()).output
        assert rt.layers == ()


def test_the_layers_that_are_active_are_reported(shared):
    if shared.backend == "inline":
        assert shared.layers == ("rules", "audit")
        assert any("confinement" in gap for gap in shared.unenforced)
    else:
        assert shared.layers[:2] == ("rules", "audit")
        assert (len(shared.layers) == 4) == (shared.unenforced == ())


def test_a_kernel_has_a_temporary_folder_that_goes_with_it(confined):
    with Runtime(confined.backend, packages=["tempfile"]) as rt:
        made = Path(rt.execute("import tempfile; print(tempfile.mkstemp()[1], end='')").output)
        assert made.exists()
        assert attempt(confined, "open(path)", path=str(made)).error.kind == "PermissionError"
    assert not made.parent.exists()


def test_a_temporary_folder_that_a_killed_owner_left_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with Runtime("process"):
        [live] = tmp_path.iterdir()
        (left := tmp_path / "townsim-kernel-left").mkdir()
        for folder in (live, left):
            os.utime(folder, (0, time.time() - 3600))
        Runtime("process").close()
        assert list(tmp_path.iterdir()) == [live]


DRIVER = """
import os, sys
from townsim import Guard, Runtime

with Runtime("process", guard=Guard(rules=(), audit=False)) as rt:
    print(rt.execute("import orchard.trees; orchard.trees.COUNT").output, end="")
    for path in [*sys.argv[1:], f"/proc/{os.getpid()}/environ"]:
        print(rt.execute(f"open({path!r}).read()").error.kind)
"""


def test_an_editable_package_imports_but_no_folder_is_open_for_being_on_the_path(
    confined, tmp_path
):
    folders = [tmp_path / name for name in ("script", "current", "home", "project")]
    for folder in folders:
        folder.mkdir()
        (folder / "secret").write_text("swordfish")
    script, current, home, project = folders
    (script / "driver.py").write_text(DRIVER)
    (project / "orchard").mkdir()
    (project / "orchard/__init__.py").write_text("")
    (project / "orchard/trees.py").write_text("COUNT = 7")
    venv.create(tmp_path / "env", symlinks=True)
    [site] = (tmp_path / "env/lib").glob("*/site-packages")
    ours = [sysconfig.get_path("purelib"), Path(townsim.__file__).parents[1]]
    (site / "ours.pth").write_text("\n".join(map(str, ours)))
    (site / "_fruit.pth").write_text(str(project))
    (info := site / "fruit-1.0.dist-info").mkdir()
    (info / "direct_url.json").write_text('{"dir_info": {"editable": true}}')
    (info / "RECORD").write_text("_fruit.pth,,\n")
    said = subprocess.check_output(
        [tmp_path / "env/bin/python", script / "driver.py", *(f / "secret" for f in folders)],
        cwd=current,
        env={"HOME": str(home), "PYTHONPATH": f"{current}:{home}", "LD_LIBRARY_PATH": str(home)},
        text=True,
    )
    assert said.split() == ["7", *["PermissionError"] * 5]


OLDER_LINUX = """
import errno, os, sys
from townsim.kernel.guard import linux
from townsim.protocol.types import Grants
from townsim.kernel.guard.enforcer import restrict_process

def version():
    if sys.argv[1] == "0":
        raise OSError(errno.ENOSYS, "no such call")
    return int(sys.argv[1])

linux.landlock_version = version
print(*restrict_process(Grants(audit=False, read=(os.path.abspath("secret.csv"),)), "."))
for source in sys.argv[2:]:
    try:
        exec(source)
    except PermissionError:
        print("refused")
"""


@pytest.mark.parametrize("abi", [0, 1])
def test_seccomp_covers_what_an_older_landlock_does_not(
    confined, tmp_path, secret, server, bystander, abi
):
    sources = [
        f"import socket; socket.create_connection({server.getsockname()})",
        f"os.kill({bystander.pid}, 9)",
        "os.truncate('secret.csv', 0)",
        "os.open('secret.csv', os.O_RDONLY | os.O_TRUNC)",
    ]
    (tmp_path / "scratch").mkdir()
    report, *verdicts = subprocess.check_output(
        [sys.executable, "-c", OLDER_LINUX, str(abi), *sources],
        env={**os.environ, "TMPDIR": str(tmp_path / "scratch")},
        text=True,
    ).splitlines()
    assert verdicts == ["refused"] * len(sources)
    assert ("Landlock is not available" in report) == ("'landlock'" not in report) == (abi == 0)
