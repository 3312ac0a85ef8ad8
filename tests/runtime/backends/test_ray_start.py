"""Ray starts quietly, keeps to loopback and leaves nothing behind. Each driver is a process."""

import contextlib
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest

PRELUDE = """
import json, os, subprocess, sys, tempfile, threading, time
from townsim.errors import RuntimeLost, UsageError
from townsim.runtime.backends.ray_start import connect

class Owner:
    def __init__(self):
        self.child = subprocess.Popen(["sleep", "120"])

    def where(self):
        import townsim
        return townsim.__file__

def new_actor(ray):
    actor = ray.remote(num_cpus=0)(Owner).remote()
    assert answers(ray, actor)
    return actor

def answers(ray, actor):
    return ray.get(actor.where.remote(), timeout=60) == sys.modules["townsim"].__file__

def say(value):
    print(json.dumps(value), flush=True)

def refusal(address):
    try:
        connect(address)
    except UsageError as error:
        return str(error)
"""


class Driver:
    """A script in a session of its own, by which all that it starts can be told apart."""

    def __init__(self, script, cwd, env):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
        self.process = subprocess.Popen(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
            cwd=cwd,
            env={**inherited, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.seen = set()

    def hear(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def tree(self):
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.process.pid:
                    self.seen.update([process, *process.children(recursive=True)])
        return [process for process in self.seen if is_alive(process)]

    def names(self):
        names = set()
        for process in self.tree():
            with contextlib.suppress(psutil.Error):
                names.add(process.name())
        return names

    def finish(self):
        out, err = self.process.communicate(timeout=60)
        return self.process.returncode, out, err

    def close(self):
        for process in self.tree():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.__exit__(None, None, None)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.fixture
def temp():
    """A temporary folder with a path short enough for Ray's sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def drive(tmp_path, temp):
    with contextlib.ExitStack() as stack:

        def start(script, **env):
            driver = Driver(script, tmp_path, {"TMPDIR": str(temp), **env})
            stack.callback(driver.close)
            return driver

        yield start


@pytest.fixture
def closed_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """What a process says of the Ray that its threads started, under a long temporary folder."""
    driver = Driver(
        """
        seen = []
        def use():
            seen.append(connect().get_runtime_context().gcs_address)
        threads = [threading.Thread(target=use) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        actor = new_actor(ray := sys.modules["ray"])
        token, folder = os.environ["RAY_AUTH_TOKEN"], tempfile.gettempdir()
        say({"addresses": seen, "token": token, "folder": folder, "answers": answers(ray, actor)})
        sys.stdin.read()
        """,
        cwd=None,
        env={"TMPDIR": str(tmp_path_factory.mktemp("long" * 30))},
    )
    with contextlib.closing(driver):
        yield driver.hear()
        assert {"gcs_server", "raylet"} <= driver.names()
        assert driver.finish() == (0, "", "")


@pytest.fixture
def cluster(host):
    """A running Ray in another process: its address, and the variables that let a client in."""
    return host["addresses"][0], {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": host["token"]}


@pytest.mark.parametrize("first", ["", "import ray; ray._raylet.get_authentication_mode()"])
def test_a_private_ray_is_quiet_on_loopback_and_gone_at_exit(drive, temp, closed_address, first):
    driver = drive(
        f"""
        {first}
        actor = new_actor(connect())
        from ray._private.authentication.authentication_utils import is_token_auth_enabled
        say(is_token_auth_enabled())
        sys.stdin.read()
        """,
        RAY_ADDRESS=closed_address,
        RAY_AUTH_MODE="disabled",
        PYTHONWARNINGS="default",
    )
    assert driver.hear() is True

    sockets = [found for process in driver.tree() for found in process.net_connections()]
    assert {psutil.CONN_LISTEN, psutil.CONN_ESTABLISHED} <= {found.status for found in sockets}
    ends = {end.ip for found in sockets for end in (found.laddr, found.raddr) if end}
    assert [ip for ip in ends if not is_loopback(ip)] == []
    commands = [" ".join(process.cmdline()) for process in driver.tree()]
    assert [c for c in commands if "dashboard.py" in c or "agent.py" in c] == []
    assert list(temp.iterdir())

    assert driver.finish() == (0, "", "")
    assert list(temp.iterdir()) == []
    assert eventually(lambda: not driver.tree())


def test_nothing_starts_if_the_private_name_has_moved(drive, temp):
    driver = drive("""
        import inspect, ray
        from ray._private.node import Node
        say("self.start_api_server(" in inspect.getsource(Node.start_head_processes))
        del Node.start_api_server
        try:
            connect()
        except RuntimeLost as error:
            say(str(error))
        sys.stdin.read()
    """)
    assert driver.hear() is True
    assert "start_api_server" in driver.hear()
    assert eventually(lambda: len(driver.tree()) == 1)
    assert list(temp.iterdir()) == []


@pytest.mark.parametrize("ending", ["error", "SIGTERM", "SIGKILL"])
def test_nothing_outlives_the_driver(drive, temp, ending):
    driver = drive("""
        actor = new_actor(connect())
        say("ready")
        sys.stdin.read()
        raise KeyError("uncaught")
    """)
    driver.hear()
    assert {"gcs_server", "raylet", "sleep"} <= driver.names()
    if ending != "error":
        driver.process.send_signal(signal.Signals[ending])
        driver.process.wait(timeout=60)
    status, _, err = driver.finish()
    if ending == "error":
        assert (status, err.splitlines()[-1]) == (1, "KeyError: 'uncaught'")
    else:
        assert (status, err) == (-signal.Signals[ending], "")
    assert eventually(lambda: not driver.tree())
    assert list(temp.iterdir()) == []


def test_ray_still_answers_while_the_driver_handles_ctrl_c(drive, temp):
    driver = drive("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ray = connect()
        actor = new_actor(ray)
        try:
            say("ready")
            time.sleep(60)
        finally:
            say(answers(ray, actor))
            sys.stdin.read()
    """)
    driver.hear()
    os.killpg(driver.process.pid, signal.SIGINT)
    assert driver.hear() is True
    assert {"gcs_server", "raylet", "sleep"} <= driver.names()
    assert driver.finish()[2].endswith("KeyboardInterrupt\n")
    assert eventually(lambda: not driver.tree())
    assert list(temp.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "once", "last_words"),
    [("SIGINT", "gcs_server", ["KeyboardInterrupt"]), ("SIGKILL", "raylet", [])],
)
def test_a_signal_during_start_up_leaves_nothing(drive, temp, name, once, last_words):
    driver = drive("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        connect()
        time.sleep(60)
    """)
    assert eventually(lambda: once in driver.names())
    os.killpg(driver.process.pid, signal.Signals[name])
    assert driver.finish()[2].splitlines()[-1:] == last_words
    assert eventually(lambda: not driver.tree())
    assert list(temp.iterdir()) == []


def test_short_lived_threads_share_one_ray_that_outlives_them(host):
    assert host["addresses"] == host["addresses"][:1] * 4
    assert host["answers"]


def test_ray_starts_under_a_long_temporary_folder(host):
    assert len(host["folder"]) > 120
    assert host["answers"]


def test_after_a_shutdown_ray_joins_or_starts_anew_but_never_by_itself(drive, cluster):
    address, credentials = cluster
    driver = drive(
        f"""
        import ray
        before = dict(os.environ)
        new_actor(connect())
        ray.shutdown()
        say(os.listdir(os.environ["TMPDIR"]))
        say([name for name in os.environ if os.environ[name] != before.get(name)])

        say(connect({address!r}).get_runtime_context().gcs_address)
        ray.shutdown()
        new_actor(connect())
        ray.shutdown()

        ray.init = lambda: say("started by itself")
        try:
            ray.put(1)
        except ray.exceptions.RaySystemError:
            say("not connected")
        """,
        **credentials,
    )
    assert [driver.hear() for _ in range(4)] == [[], [], address, "not connected"]
    assert driver.finish() == (0, "", "")
    assert eventually(lambda: not driver.tree())


def test_an_address_joins_that_cluster_and_no_other(drive, cluster, closed_address):
    address, credentials = cluster
    driver = drive(
        f"""
        ray = connect({address!r})
        new_actor(ray)
        say(connect().get_runtime_context().gcs_address)
        say(refusal({address.replace("127.0.0.1", "localhost")!r}))
        say(refusal({closed_address!r}))
        """,
        **credentials,
    )
    assert driver.hear() == address
    assert driver.hear() is None
    assert f"already uses the one at {address}" in driver.hear()
    assert driver.finish() == (0, "", "")


def test_a_ray_that_the_user_connected_is_used_as_it_is(drive, cluster):
    address, credentials = cluster
    driver = drive(
        f"""
        import ray
        ray.init(address={address!r}, namespace="mine")
        say(connect().get_runtime_context().namespace)
        sys.stdin.read()
        """,
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        **credentials,
    )
    assert driver.hear() == "mine"
    assert "raylet" not in driver.names()
    assert driver.finish()[0] == 0


def test_a_bad_address_gives_one_line(drive, cluster, closed_address):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        causes = {
            "": "not a Ray address",
            "local": "not a Ray address",
            "127.0.0.1:port": "not a Ray address",
            "127.0.0.1:99999": "not a Ray address",
            "http://127.0.0.1:1\n\x1b[2J": "not a Ray address",
            closed_address: "refused",
            f"ray://{closed_address}": "refused",
            f"127.0.0.1:{silent.getsockname()[1]}": "no Ray",
            cluster[0]: "RAY_AUTH_TOKEN",
        }
        driver = drive(
            f"for address in {list(causes)!r}: say(refusal(address))",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN="stale",
        )
        for address, cause in causes.items():
            message = driver.hear()
            assert repr(address) in message
            assert cause in message
            assert message.isprintable()
        assert driver.finish() == (0, "", "")
