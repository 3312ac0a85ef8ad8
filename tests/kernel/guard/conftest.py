"""Things outside a kernel for its cells to be kept from. The tests make all of them."""

import socket
import subprocess
import sys

import pytest


@pytest.fixture
def secret(tmp_path):
    path = tmp_path / "secret.csv"
    path.write_text("word\nswordfish\n")
    return path


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture
def bystander():
    command = [sys.executable, "-c", "input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


@pytest.fixture(scope="module", autouse=True)
def with_threads():
    """Libraries must be able to start their threads in a confined kernel."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OMP_NUM_THREADS")
        yield
