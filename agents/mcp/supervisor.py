"""A script that runs a server, and sees to it that nothing of the server outlives its host.

The SDK ends a server that will not leave. It does not end the children of one that has left, and
can do nothing if the host is killed.
"""

import os
import signal
import subprocess
import sys
import time

_GRACE = 1.0
"""Seconds for a server to end by itself."""


def supervise(host: int, command: list[str]) -> None:
    asked_to_end = []
    signal.signal(signal.SIGTERM, lambda *_: asked_to_end.append(True))
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"{command[0]} cannot be run: {error.strerror}")
    while server.poll() is None and os.getppid() == host and not asked_to_end:
        time.sleep(0.05)
    try:
        status = server.wait(_GRACE)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
    else:
        if not asked_to_end:
            print(f"(exit status {status})", file=sys.stderr, flush=True)
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    supervise(int(sys.argv[1]), sys.argv[2:])
