"""Runs a coroutine to its end from blocking code, inside a running event loop too."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from townsim.kernel.calling import no_running_loop

T = TypeVar("T")

_local = threading.local()


def _own_loop() -> asyncio.AbstractEventLoop:
    """One loop for each thread, so that a model's connections outlive a call."""
    if getattr(_local, "pid", None) != os.getpid():
        _local.pid, _local.holder = os.getpid(), _Holder()
    loop: asyncio.AbstractEventLoop = _local.holder.loop
    return loop


class _Holder:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.loop.close()


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """It runs in the calling thread, as objects such as SQLite connections need. Any loop that is
    running there is blocked by this call anyway, and is set aside until it returns.
    """
    loop = _own_loop()
    nested = loop.is_running()
    if nested:
        loop = asyncio.new_event_loop()
    with no_running_loop():
        running = loop.create_task(coroutine)
        try:
            return loop.run_until_complete(running)
        finally:
            try:
                if not running.done():
                    running.cancel()
                    loop.run_until_complete(asyncio.wait([running]))
            finally:
                if nested:
                    loop.close()
