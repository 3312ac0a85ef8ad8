"""Calls between a runtime's owner and a process that is attached to it, in both directions.

Both ends are the user's own programs, so the messages are pickles. What a kernel made is only ever
plain data inside them.
"""

import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Protocol

from townsim.errors import RuntimeLost, TownsimError

_CLOSE_SECONDS = 1.0


class Transport(Protocol):
    """A channel for whole messages. It raises EOFError or OSError once either end has gone."""

    def send(self, message: bytes) -> None: ...

    def receive(self) -> bytes: ...

    def close(self) -> None: ...

    def release(self) -> None:
        """Close it and free what it holds. Only for the thread that receives."""


class Request(NamedTuple):
    """A call of a method of the other end's handler."""

    number: int
    method: str
    arguments: bytes


class Response(NamedTuple):
    """The pickled result of a request, or its error."""

    number: int
    value: bytes
    failed: bool


class Close(NamedTuple):
    """The last message of a connection, with the reason for closing it."""

    why: str


class RpcConnection:
    """One end of a connection over which both ends make calls.

    Each request is served in a thread of its own, and none is ever sent twice.
    """

    def __init__(self, transport: Transport, lost: str) -> None:
        """`lost` says what it means if the transport breaks."""
        self.gone = ""
        """Why no more calls can be made."""
        self._transport = transport
        self._lost = lost
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._serving: set[threading.Thread] = set()
        self._lock = threading.RLock()  # a finalizer may close it at any moment
        self._sending = threading.Lock()
        self._ended = threading.Event()

    def serve(self, handler: object, on_close: Callable[[], None] = lambda: None) -> None:
        """Let the other end call the methods of `handler`, until it goes."""
        threading.Thread(
            target=self._listen, args=(handler, on_close), name="townsim-rpc", daemon=True
        ).start()

    def begin(self, method: str, *args: Any, **kwargs: Any) -> Future[Any]:
        request = Request(next(self._numbers), method, pickle.dumps((args, kwargs)))
        done: Future[Any] = Future()
        done.set_running_or_notify_cancel()
        with self._lock:
            if self.gone:
                raise RuntimeLost(self.gone)
            self._pending[request.number] = done
        if not self._send(request):
            self._ended.wait(_CLOSE_SECONDS)  # the listener may still find a Close
            self._end(self._lost)
        return done

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.begin(method, *args, **kwargs).result()

    def close(self, why: str) -> None:
        """The other end is told why, after the answers that are about to be given."""
        self._lost = why
        if not self.gone:
            closer = threading.Thread(target=self._send_close, args=(why,), daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread can start as Python exits
                closer.start()
                closer.join(2 * _CLOSE_SECONDS)  # the other end may have stopped reading
        self._end(why)

    def _send_close(self, why: str) -> None:
        until = time.monotonic() + _CLOSE_SECONDS
        for thread in list(self._serving):
            thread.join(max(0.0, until - time.monotonic()))
        if self._send(Close(why)):
            self._ended.wait(_CLOSE_SECONDS)

    def _send(self, message: Request | Response | Close) -> bool:
        data = pickle.dumps(message)
        with self._sending:
            try:
                self._transport.send(data)
            except (OSError, EOFError):
                self._transport.close()
                return False
            except BaseException:
                self._end("the connection was interrupted in the middle of a message.")
                raise
        return True

    def _listen(self, handler: object, on_close: Callable[[], None]) -> None:
        why = ""
        try:
            while not isinstance(message := pickle.loads(self._transport.receive()), Close):
                if isinstance(message, Request):
                    thread = threading.Thread(
                        target=self._answer, args=(handler, message), daemon=True
                    )
                    thread.start()
                else:
                    self._settle(message)
            why = message.why
        except (OSError, EOFError, pickle.UnpicklingError):
            pass
        finally:
            self._lost = why or self._lost
            self._transport.release()
            self._end(self._lost)
            on_close()

    def _answer(self, handler: object, request: Request) -> None:
        self._serving.add(threading.current_thread())
        try:
            args, kwargs = pickle.loads(request.arguments)
            value, failed = pickle.dumps(getattr(handler, request.method)(*args, **kwargs)), False
        except BaseException as error:
            ours = type(error).__module__ == TownsimError.__module__
            sent = error if ours else TownsimError(f"{type(error).__name__}: {error}")
            value, failed = pickle.dumps(sent), True
        self._send(Response(request.number, value, failed))
        self._serving.discard(threading.current_thread())

    def _settle(self, response: Response) -> None:
        value = pickle.loads(response.value)
        with self._lock:
            done = self._pending.pop(response.number, None)
        if done is not None:
            (done.set_exception if response.failed else done.set_result)(value)

    def _end(self, why: str) -> None:
        with self._lock:
            self.gone = self.gone or why
            pending, self._pending = self._pending, {}
        self._transport.close()
        self._ended.set()
        for done in pending.values():
            done.set_exception(
                RuntimeLost(f"{self.gone} The last request may or may not have taken effect.")
            )


class Remote:
    """A proxy for the other end's handler, so that calls can be checked against its class."""

    def __init__(self, connection: RpcConnection) -> None:
        self._connection = connection

    def __getattr__(self, method: str) -> Any:
        return partial(self._connection.call, method)
