"""The one thread on which all model traffic runs.

Connections belong to the event loop that opened them, while callers' loops come and go. With a
loop of their own they are reused across callers, and closed once, at exit.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Coroutine
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

_T = TypeVar("_T")


class Network:
    """An event loop in a background thread, and its pool of connections."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="townsim-models", daemon=True).start()
        atexit.register(self._close)

    @staticmethod
    def shared() -> "Network":
        with _lock:
            # A forked process inherits the object but not its thread.
            if os.getpid() not in _networks:
                _networks[os.getpid()] = Network()
            return _networks[os.getpid()]

    def run(self, work: Coroutine[Any, Any, _T]) -> asyncio.Future[_T]:
        """Start `work` on the network thread. Cancelling the future cancels the work."""
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    @cached_property
    def http(self) -> Any:
        import openai

        return openai.DefaultAioHttpClient()

    def _close(self) -> None:
        if os.getpid() == self._pid:
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result(timeout=2)

    async def _finish(self) -> None:
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        if "http" in vars(self):
            await self.http.aclose()


_networks: dict[int, Network] = {}
_lock = threading.Lock()
