"""The one place where Ray is started or joined.

Left to itself, Ray listens on every interface and asks cloud metadata addresses where it runs.
There is no public switch for that, so this module replaces some private names while Ray starts.
Ray's version is bounded for that reason, and a name that has moved stops the start.
"""

import atexit
import contextlib
import copy
import ipaddress
import logging
import os
import pkgutil
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from townsim.errors import RuntimeLost, UsageError

JOIN_SECONDS = 3

_CHECK_CLUSTER = """
import signal, sys
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.services import find_node_ids
from ray._raylet import GcsClient
from ray.exceptions import AuthenticationError

signal.alarm(int(sys.argv[2]))
try:
    ensure_token_if_auth_enabled(create_token_if_missing=False)
    nodes = {node.hex() for node in GcsClient(address=sys.argv[1]).get_all_node_info()}
except AuthenticationError:
    print("set RAY_AUTH_TOKEN to the cluster's token, or RAY_AUTH_MODE=disabled if it has none")
    sys.exit(1)
signal.alarm(0)
if nodes.isdisjoint(find_node_ids()):
    print("this machine is not one of its nodes. Run on one, or use the cluster's ray:// address")
    sys.exit(1)
"""


_NODE = {
    "include_dashboard": False,
    "object_store_memory": 256 * 2**20,
    "num_gpus": 0,
    "resources": {"TPU": 0},  # a TPU that Ray detects is looked up at a metadata address
}
# A socket's path holds 103 bytes, and the names below the temporary folder take 81 of them.
_LONGEST_TEMP_FOLDER = 22

# None removes a variable: those would point a private Ray at someone else's services.
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_ADDRESS": None,
    "RAY_REDIS_ADDRESS": None,
    "RAY_GCS_SERVER_PORT": None,
    "RAY_JOB_CONFIG_JSON_ENV_VAR": None,
    "RAY_RUNTIME_ENV_HOOK": None,
    "RAY_LOG_TO_STDERR": None,
}

# Warnings that starting Ray gives, the last two in older versions, and that no user can act on.
_NOISE = {
    "IProgress not found": "tqdm.auto",
    "Tip: In future versions of Ray": "ray._private.worker",
    "unclosed file .*/dev/null": "ray._private.node",
}

_SYSTEM_CONFIG = {
    "enable_metrics_collection": False,
    # Otherwise Ray kills the actor whenever other programs fill the machine's memory.
    "memory_monitor_refresh_ms": 0,
    # Otherwise each worker leaves the process group that townsim ends.
    "process_group_cleanup_enabled": False,
}

# The raylet will not start without its two agents, which serve metrics and `runtime_env`. `cat`
# stands in for them, as it also lives until its input closes; the shell swallows the flags that
# the raylet adds. A port of -1 means none.
_RAYLET_FLAGS = {
    "--dashboard_agent_command": "/bin/sh -c cat",
    "--runtime_env_agent_command": "/bin/sh -c cat",
    "--metrics-agent-port": "-1",
    "--metrics_export_port": "-1",
    "--dashboard_agent_listen_port": "-1",
    "--runtime_env_agent_port": "-1",
    "--num_prestart_python_workers": "1",
}

# USR2 ends the rest of the group first, so that nothing writes to the folder while it is removed.
_GROUP_LEADER = (
    """trap '' USR2; read -r _; kill -s USR2 0; rm -rf "$1" || rm -rf "$1"; kill -s KILL 0"""
)

_lock = threading.Lock()
_attempt: Future[None] | None = None
_private = threading.Event()


def connect(address: str | None = None) -> ModuleType:
    """Return the `ray` module, ready for use.

    A Ray that is already connected is used as it is. Otherwise `address` (HOST:PORT or
    ray://HOST:PORT) joins that cluster, and no address starts a private Ray, which uses loopback
    only, has no `runtime_env` support, and ends with this process or on `ray.shutdown()`.
    """
    global _attempt
    # Or importing Ray in a notebook would advise installing widgets that townsim never shows.
    logging.getLogger("ray.widgets.util").setLevel(logging.WARNING)
    for message, module in _NOISE.items():
        warnings.filterwarnings("ignore", message, module=module)
    with _lock:
        if _attempt is not None:
            wait([_attempt])  # its caller may have been interrupted
        if "ray" not in sys.modules or not _ray().is_initialized():
            _attempt = _in_thread(_start if address is None else lambda: _join(address))
            _attempt.result()
        elif address is not None:
            _require_same_cluster(address)
        # After a shutdown, any call on an old actor would otherwise run a plain start.
        pkgutil.resolve_name("ray._private.auto_init_hook").enable_auto_connect = False
        return _ray()


def is_shared() -> bool:
    """Whether this process uses a Ray other than its private one."""
    return "ray" in sys.modules and _ray().is_initialized() and not _private.is_set()


def is_client() -> bool:
    """Whether this process reaches its cluster by a `ray://` address, and so is on no node."""
    return bool(_ray().util.client.ray.is_connected())


def is_connected_as(worker: str) -> bool:
    """Whether this process is still the Ray worker of this id: Ray may have been shut down."""
    return bool(_ray().is_initialized() and _ray().get_runtime_context().get_worker_id() == worker)


def _ray() -> ModuleType:
    import ray

    return ray


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """Off the main thread, Ctrl-C cannot leave Ray half started, and Ray sets no signal handler."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    threading.Thread(target=run, name="townsim-ray-start", daemon=False).start()
    return done


class _ProcessGroup:
    """Ray's process group, led by a shell that ends the group when its pipe from us closes.

    That happens however this process ends. Ray's own parent-death signal would not do: it fires
    when the starting *thread* ends, and it misses workers and their children. A group of its own
    also keeps a terminal's Ctrl-C away from Ray.
    """

    def __init__(self) -> None:
        base = os.path.abspath(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
        if len(os.fsencode(base)) > _LONGEST_TEMP_FOLDER:
            base = "/tmp"
        self.folder = tempfile.mkdtemp(prefix="townsim-", dir=base)
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _GROUP_LEADER, "townsim-ray-keeper", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._members: list[subprocess.Popen[bytes]] = []
        os.register_at_fork(after_in_child=self._let_go)

    def spawn(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        """Start one of Ray's processes in the group."""
        if Path(command[0]).name == "raylet":
            command = [part for part in command if part.partition("=")[0] not in _RAYLET_FLAGS]
            command += [f"{flag}={value}" for flag, value in _RAYLET_FLAGS.items()]
        options.update(preexec_fn=None, process_group=self._shell.pid, stdin=subprocess.DEVNULL)
        self._members.append(subprocess.Popen(command, **options))
        return self._members[-1]

    def close(self) -> None:
        """End the group and remove the folder."""
        self._let_go()
        for process in [self._shell, *self._members]:
            process.wait()

    def _let_go(self) -> None:
        if self._shell.stdin is not None:
            self._shell.stdin.close()


def _start() -> None:
    if os.name != "posix":
        raise UsageError("a local Ray needs Linux or macOS. Use the process backend.")
    # Children inherit this, which covers the moment before they change group.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        with contextlib.ExitStack() as stack:
            _init_private(stack.enter_context(_private_group()))
            _private.set()
            stack.callback(_private.clear)
            _close_with_ray(stack.pop_all())
    except Exception as error:
        raise RuntimeLost(
            f"Ray could not start: {_one_line(error)}. The process backend runs without it."
        ) from error


@contextlib.contextmanager
def local_cluster(**settings: object) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """For tests: an empty `ray.cluster_utils.Cluster`, and the function that adds a node to it.

    It is as private as the Ray that `connect` starts. `settings` join its `_system_config`.
    """
    with _private_group() as group, _replaced(_private_names(group)):
        cluster = pkgutil.resolve_name("ray.cluster_utils:Cluster")(shutdown_at_exit=False)

        def add_node(cpus: int) -> Any:
            head = {"temp_dir": group.folder, "_system_config": _SYSTEM_CONFIG | settings}
            options = copy.deepcopy(_NODE) | ({} if cluster.head_node else head)
            return cluster.add_node(num_cpus=cpus, **options)

        yield cluster, add_node


@contextlib.contextmanager
def _private_group() -> Iterator[_ProcessGroup]:
    variables = {**_ENVIRONMENT, "RAY_AUTH_TOKEN": secrets.token_hex()}
    with _configured(variables), contextlib.closing(_ProcessGroup()) as group:
        yield group


def _private_names(group: _ProcessGroup) -> dict[str, object]:
    return {
        # These are read at import, and the user may have imported Ray before us.
        "ray_constants.ENABLE_RAY_CLUSTER": False,
        "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
        "ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,  # a stack dump on SIGTERM
        "node.Node.start_api_server": _nothing,  # the one that asks metadata addresses
        "node.Node.start_monitor": _nothing,
        "node.Node.start_log_monitor": _nothing,
        "node.Node.start_reaper_process": _nothing,
        "services.ConsolePopen": group.spawn,
        "utils.write_ray_address": _nothing,  # other programs would join by it
        "worker.listen_error_messages": _nothing,  # it prints on standard output
    }


def _init_private(group: _ProcessGroup) -> None:
    # Workers find this copy of townsim even where it is not installed.
    job = _ray().job_config.JobConfig(_py_driver_sys_path=[str(Path(__file__).parents[3])])
    with _replaced(_private_names(group)):
        _init(
            address="local",
            job_config=job,
            _temp_dir=group.folder,
            _system_config=dict(_SYSTEM_CONFIG),
            **copy.deepcopy(_NODE),
        )


def _close_with_ray(stack: contextlib.ExitStack) -> None:
    """Close `stack` on `ray.shutdown()`, and shut down at exit without Ray's pause for logs."""
    owner = os.getpid()

    def at_exit() -> None:
        if os.getpid() == owner:
            _ray().shutdown()

    node = pkgutil.resolve_name("ray._private.worker:_global_node")
    node.kill_all_processes = lambda **_: stack.close()
    atexit.register(at_exit)
    stack.callback(atexit.unregister, at_exit)


def _init(**options: Any) -> None:
    # Ray points `breakpoint()` at its own debugger.
    with _environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT")}):
        try:
            _ray().init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception:
            _ray().shutdown()  # so that the next attempt starts clean
            raise


def _join(address: str) -> None:
    host, port = parse(address)
    try:
        with socket.create_connection((host, port), timeout=JOIN_SECONDS) as probe:
            on_loopback = ipaddress.ip_address(probe.getpeername()[0]).is_loopback
        private_names: dict[str, object] = {
            "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
            "worker.listen_error_messages": _nothing,  # or a lost node spoils standard output
        }
        if on_loopback:  # or Ray swaps the address for this machine's outward one
            private_names["ray_constants.ENABLE_RAY_CLUSTER"] = False
        with _replaced(private_names):
            if not address.startswith("ray://"):
                check_cluster(address)
            _init(address=address)
    except Exception as error:
        raise UsageError(f"cannot join Ray at {address!r}: {_one_line(error)}.") from error


def check_cluster(address: str) -> None:
    """Check in another process that a cluster can be joined: Ray would retry for minutes."""
    check = subprocess.run(
        [sys.executable, "-P", "-c", _CHECK_CLUSTER, address, str(JOIN_SECONDS)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if check.returncode != 0:
        raise ConnectionError(check.stdout or "no Ray cluster answers there")


def endpoints(address: str) -> set[object]:
    host, port = parse(address)
    try:
        return {found[4] for found in socket.getaddrinfo(host, port)}
    except (OSError, UnicodeError):
        return {(host, port)}


def parse(address: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        bare = address.removeprefix("ray://")
        parts = urlsplit(f"//{bare}")
        if parts.hostname and parts.port and parts.netloc == bare and parts.username is None:
            return parts.hostname, parts.port
    raise UsageError(f"{address!r} is not a Ray address. Write HOST:PORT or ray://HOST:PORT.")


def _require_same_cluster(address: str) -> None:
    current = _ray().get_runtime_context().gcs_address
    known = endpoints(current)
    if is_client():
        current = "ray://" + _ray().util.client.ray.get_context().client_worker._conn_str
        known |= endpoints(current)
    if endpoints(address).isdisjoint(known):
        raise UsageError(
            f"cannot join Ray at {address!r}: this process already uses the one at {current}. "
            "Leave the address out, or call ray.shutdown() first."
        )


@contextlib.contextmanager
def _replaced(values: Mapping[str, object]) -> Iterator[None]:
    """Give other values, for a while, to names that must exist under `ray._private`."""
    with contextlib.ExitStack() as stack:
        for path, value in values.items():
            parent, _, name = path.rpartition(".")
            owner = pkgutil.resolve_name(f"ray._private.{parent}")
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextlib.contextmanager
def _configured(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables for a while, in Ray's compiled core too, which keeps what it first read."""

    def reread() -> None:
        core = pkgutil.resolve_name("ray._raylet")
        core.Config.initialize("")
        core.AuthenticationTokenLoader.instance().reset_cache()

    try:
        with _environment(variables):
            reread()
            yield
    finally:
        reread()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
