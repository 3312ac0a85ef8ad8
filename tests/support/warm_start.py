"""Starts the `townsim` command by forking an interpreter that has done its imports already.

Importing is most of what a short command costs. Each command is still a process of its own, with
its own session, folder, environment, streams, signals and exit.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

PRELOADED = [
    *(
        f"townsim.cli.{name}"
        for name in (
            "main",
            "driver",
            "assignments",
            "display.live",
            "mcp.transport",
            "server.server",
        )
    ),
    *("townsim.kernel.process", "townsim.worlds.town", "openai.resources.chat", "aiohttp"),
    *("pydantic.type_adapter", "networkx"),
]


class WarmStarter:
    def __init__(self, env):
        self.env = dict(env)
        self._requests, theirs = socket.socketpair()
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        with theirs:
            self._server = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()])

    def suits(self, env):
        """An interpreter reads these only as it starts."""
        names = (name for name in {*env, *self.env} if name.startswith(("PYTHON", "LC_", "LANG")))
        return all(env.get(name) == self.env.get(name) for name in names)

    def start(self, args, *, cwd, env, stdin, stdout, stderr):
        return Forked(self._requests, [args, str(cwd), env], [stdin, stdout, stderr])

    def close(self):
        self._requests.close()
        self._server.wait()


class Forked:
    """As much of a `subprocess.Popen` as the tests use."""

    def __init__(self, requests, job, streams):
        self.args, self.returncode = job[0], None
        self._line, theirs = socket.socketpair()
        self.stdin, self.stdout, self.stderr = None, None, None
        given = []
        for name, stream in zip(("stdin", "stdout", "stderr"), streams, strict=True):
            if stream == subprocess.PIPE:
                child, ours = os.pipe() if name == "stdin" else reversed(os.pipe())
                setattr(self, name, os.fdopen(ours, "w" if name == "stdin" else "r", -1, "utf-8"))
            elif stream == subprocess.DEVNULL:
                child = os.open(os.devnull, os.O_RDWR)
            elif stream == subprocess.STDOUT:
                child = os.dup(given[1])
            else:
                child = os.dup(stream if isinstance(stream, int) else stream.fileno())
            given.append(child)
        with theirs:
            socket.send_fds(requests, [b"!"], [theirs.fileno(), *given])
        for child in given:
            os.close(child)
        self._line.sendall(json.dumps(job).encode() + b"\n")
        self.pid = self._number()

    def _number(self):
        return int(self._line.recv(12, socket.MSG_WAITALL))

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._line], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._number()
            self._line.close()
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, input=None, timeout=None):
        with ThreadPoolExecutor(2) as pool:
            reads = [pipe and pool.submit(pipe.read) for pipe in (self.stdout, self.stderr)]
            try:
                if self.stdin:
                    with contextlib.suppress(BrokenPipeError), self.stdin:
                        self.stdin.write(input or "")
                self.wait(timeout)
            finally:
                self.kill()
        return tuple(read and read.result() for read in reads)


def serve(requests):
    """Returns in each command's process, and nowhere else."""
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork() == 0:
            requests.close()
            return watch(socket.socket(fileno=descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
    with contextlib.suppress(ChildProcessError):
        while os.wait():
            pass
    os._exit(0)


def watch(line, streams):
    """Only a parent learns how a process ended, so each command has one that passes it on."""
    with line.makefile() as reader:
        args, cwd, env = json.loads(reader.readline())
    if pid := os.fork():
        for descriptor in streams:
            os.close(descriptor)
        with contextlib.suppress(OSError):
            line.sendall(b"%12d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as in a terminal, also if pytest is under nohup
    with line:
        line.sendall(b"%12d" % os.getpid())
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[:] = ["townsim", *args]
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[number], number)
        os.close(streams[number])
        by_line = number == 2 or (number == 1 and os.isatty(1))
        errors = "backslashreplace" if number == 2 else "strict"
        mode, buffering = "w" if number else "r", 1 if by_line else -1
        stream = os.fdopen(number, mode, buffering, "utf-8", errors, closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
    importlib.import_module("townsim.cli.main").main()
