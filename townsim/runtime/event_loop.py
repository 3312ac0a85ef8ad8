"""The host's event loops, and the ways between blocking and asynchronous code.

`block_on` runs a coroutine in the calling thread. `BackgroundLoop` runs coroutines in a thread of
its own. `call_async` runs a blocking function for a coroutine.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import contextvars
import inspect
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

from townsim.errors import UsageError
from townsim.kernel.cells.suspend import no_running_loop
from townsim.runtime.watch import POLL, Interrupted, Watch, current_watch

T = TypeVar("T")
P = ParamSpec("P")

Blocking = Callable[..., Awaitable[Any]]
"""Runs a blocking function with its arguments on behalf of a coroutine, as `directly` does."""

_local = threading.local()
_threads = threading.BoundedSemaphore(256)
_networks: dict[int, Network] = {}
_lock = threading.Lock()


class _ThreadLoop:
    """The event loop of one thread, which is closed when that thread ends."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.loop.close()


def _own_loop() -> asyncio.AbstractEventLoop:
    """One loop for each thread, so that a model's connections outlive a call."""
    if getattr(_local, "pid", None) != os.getpid():
        _local.pid, _local.holder = os.getpid(), _ThreadLoop()
    loop: asyncio.AbstractEventLoop = _local.holder.loop
    return loop


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end in the calling thread, as SQLite connections need.

    A loop that is running in this thread is blocked anyway, and is set aside until the end.
    """
    loop = _own_loop()
    nested = loop.is_running()
    if nested:
        loop = asyncio.new_event_loop()
    with no_running_loop():
        running = loop.create_task(coroutine)
        try:
            return run_watched(loop, running)
        finally:
            try:
                if not running.done():
                    running.cancel()
                    loop.run_until_complete(asyncio.wait([running]))
            finally:
                if nested:
                    loop.close()


def run_watched(loop: asyncio.AbstractEventLoop, running: asyncio.Task[T]) -> T:
    """Run a loop until a task ends. If this thread's watch is cancelled, so is the task."""
    watch, was_cancelled = current_watch(), False
    if watch is None:
        return loop.run_until_complete(running)

    def cancel() -> None:
        nonlocal was_cancelled
        if watch.cancelled and running.cancel():
            watch.cancelled, was_cancelled = False, True

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(cancel)

    outer, watch.wake = watch.wake, wake
    loop.call_soon(cancel)
    try:
        return loop.run_until_complete(running)
    finally:
        watch.wake = outer
        if was_cancelled:
            raise Interrupted


async def to_its_end(
    thread: ThreadPoolExecutor,
    function: Callable[..., T],
    *args: Any,
    on_output: Callable[[str], object] | None = None,
) -> T:
    """Call a function in `thread`. If cancelled, interrupt it, and wait until it has cleaned up.

    `on_output` is called on this loop with what its cell prints.
    """
    watch = Watch(streams=on_output is not None)
    running: asyncio.Future[T] = asyncio.get_running_loop().run_in_executor(
        thread, partial(contextvars.copy_context().run, watch.run, function, *args)
    )
    cancellation = None
    while True:
        try:
            await asyncio.wait([running], timeout=POLL if watch.streams else None)
        except asyncio.CancelledError as error:
            if cancellation is None:
                watch.cancel()
            cancellation = error
        has_ended = running.done()
        if on_output is not None and (text := watch.take_output()):
            on_output(text)
        if has_ended and cancellation is not None:
            running.exception()  # or asyncio would log it
            raise cancellation
        if has_ended:
            return running.result()


async def call_async(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """The async form of any blocking call, such as `await call_async(session.execute, code)`.

    The call is made in a thread of its own. Cancelling acts on it as Ctrl-C would: the running
    cell is rolled back, and the cancellation is raised once the call has cleaned up.
    """
    if not callable(function):
        raise UsageError(
            f"call_async takes a function and its arguments, not a {type(function).__name__}. "
            "Write call_async(sim.run, 10), and not call_async(sim.run(10))."
        )
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"{function!r:.60} is async already. Await it without call_async.")
    thread = ThreadPoolExecutor(1, "townsim-call")
    try:
        return await to_its_end(thread, partial(function, *args, **kwargs))
    finally:
        thread.shutdown(wait=False)


async def directly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


async def in_thread(function: Callable[[], Any]) -> Any:
    """Call a function in a daemon thread, so that it cannot keep the program alive."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def deliver(*result: Any) -> None:
        if not done.cancelled():
            done.set_result(result)

    def work() -> None:
        try:
            result: tuple[Any, BaseException | None] = (function(), None)
        except BaseException as error:
            result = (None, error)
        _threads.release()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver, *result)

    while not _threads.acquire(blocking=False):
        await asyncio.sleep(0.005)
    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    value, error = await done
    if error is not None:
        raise error if isinstance(error, Exception) else RuntimeError(repr(error))
    return value


async def all_of(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    """Gather results. An error is raised only once all have ended, as none can be taken back."""
    results = await asyncio.gather(*awaitables, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


_Ended = tuple[asyncio.Future[Any], asyncio.Task[Any]]
"""The future that a caller holds, and the task that has ended for it."""


class BackgroundLoop:
    """An event loop in a thread of its own.

    Work and results cross in batches, since waking a thread takes longer than much work does.
    """

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._given: deque[tuple[Any, contextvars.Context, asyncio.Future[Any]]] = deque()
        self._is_woken = False
        self._tasks: dict[asyncio.Future[Any], asyncio.Task[Any]] = {}
        self._ended: dict[asyncio.AbstractEventLoop, list[_Ended]] = {}
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """Start `work` on this loop. Cancelling the future cancels the work."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        future.add_done_callback(self._pass_on_cancel)
        self._given.append((work, contextvars.copy_context(), future))
        if not self._is_woken:
            try:
                self._is_woken = True
                self.call_soon(self._start_given)
            except BaseException:  # such as Ctrl-C, after which later work must still wake it
                self._is_woken = False
                raise
        return future

    def _start_given(self) -> None:
        self._is_woken = False
        for _ in range(len(self._given)):
            work, context, future = self._given.popleft()
            task = self._tasks[future] = self._loop.create_task(work, context=context)
            task.add_done_callback(partial(self._note_end, future))

    def _pass_on_cancel(self, future: asyncio.Future[Any]) -> None:
        def cancel() -> None:
            self._start_given()
            if future in self._tasks:
                self._tasks[future].cancel()

        if future.cancelled():
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.call_soon(cancel)

    def _note_end(self, future: asyncio.Future[Any], task: asyncio.Task[Any]) -> None:
        if not self._ended:
            self._loop.call_soon(self._hand_back)
        self._ended.setdefault(future.get_loop(), []).append((future, self._tasks.pop(future)))

    def _hand_back(self) -> None:
        while self._ended:
            caller, ended = self._ended.popitem()
            try:
                caller.call_soon_threadsafe(_settle, ended)
            except RuntimeError:  # that loop has closed
                for _, task in ended:
                    _ = task.cancelled() or task.exception()  # or asyncio would log it

    def call_soon(self, function: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(function)

    def close(self) -> None:
        self.call_soon(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _settle(ended: list[_Ended]) -> None:
    for future, task in ended:
        if task.cancelled():
            future.cancel()
        elif (error := task.exception()) is not None and not future.done():
            future.set_exception(error)
        elif not future.done():
            future.set_result(task.result())


class Network(BackgroundLoop):
    """The process's background loop for model traffic, and its pool of connections.

    Connections belong to the event loop that opened them, while callers' loops come and go. On this
    loop they are reused across callers, and closed once, at exit.
    """

    def __init__(self) -> None:
        super().__init__("townsim-models")
        self._pid = os.getpid()
        self._clients: dict[str, Any] = {}
        atexit.register(self._close)

    @staticmethod
    def shared() -> Network:
        # A forked process inherits the object but not its thread.
        if (network := _networks.get(os.getpid())) is not None:
            return network
        with _lock:
            if os.getpid() not in _networks:
                _networks[os.getpid()] = Network()
            return _networks[os.getpid()]

    def client(self, key: str, make: Callable[[], Any]) -> Any:
        """The HTTP client of this key, which is made at its first use."""
        if key not in self._clients:
            self._clients[key] = make()
        return self._clients[key]

    def _close(self) -> None:
        if os.getpid() == self._pid:
            with contextlib.suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result(timeout=2)

    async def _finish(self) -> None:
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        for client in self._clients.values():
            await client.aclose()
