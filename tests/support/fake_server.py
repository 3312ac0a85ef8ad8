"""A real HTTP server on loopback that plays an OpenAI-compatible one from a script.

    with FakeServer(["hello", error(500), completion("cut", finish_reason="length")]) as server:
        model = OpenAIModel("fake", base_url=server.url)

The script is a list of responses, or a function (sync or async) of the request's JSON body.
A response is a str (the reply's text), `completion(...)`, `error(...)`, a `Response` or `DROP`.
A completion is streamed when the request asks for that. `paths` are where the script answers, and
`pages` maps other paths to the JSON that a GET finds there.
"""

import asyncio
import inspect
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web

DROP = object()  # closes the connection without an answer


@dataclass
class Response:
    """Sent as it is: a str as text, bytes as they are, anything else as JSON."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Events:
    """A stream of these chunks. `DROP` breaks it off, and a function holds it until it is true."""

    chunks: list


@dataclass
class Endless:
    """A body that repeats `piece` for ever, with `pause` seconds between."""

    piece: bytes
    pause: float = 0
    content_type: str = "application/json"


@dataclass
class Completion:
    message: dict
    finish_reason: str
    usage: dict | bool | None


def completion(content, *, finish_reason="stop", usage=True, **message):
    """A reply. `usage` is a dict, None for none, or True for a token per four characters."""
    return Completion({"role": "assistant", "content": content, **message}, finish_reason, usage)


def error(status, message="failed", *, headers=None, **fields):
    """An error in OpenAI's form. `fields` are such as `code`, `type` and `param`."""
    return Response({"error": {"message": message, **fields}}, status, headers or {})


def delta(finish_reason=None, **fields):
    """One chunk of a stream."""
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


class FakeServer:
    """`requests` holds the JSON bodies received, `paths`, `headers` and `queries` what came with
    them, and `in_flight` how many requests were being served as each arrived, itself included."""

    def __init__(self, script, *, paths=("/v1/chat/completions",), pages=None):
        self.paths, self._routes, self._pages = [], paths, pages or {}
        self.requests, self.headers, self.queries, self.in_flight = [], [], [], []
        self._script = script if callable(script) else list(script)
        self._active = 0
        self._crashes = []

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._start())
        return self

    def __exit__(self, *exception):
        self._run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._crashes:
            raise self._crashes[0]

    def _run(self, work):
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self):
        app = web.Application(client_max_size=2**26)
        for path in self._routes:
            app.router.add_post(path, self._serve)
        for path in self._pages:
            app.router.add_get(path, self._page)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start()
        self.root = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.root}/v1"

    async def _page(self, request):
        return web.json_response(self._pages[request.path])

    async def _serve(self, request):
        body = await request.json()
        self._active += 1
        self.requests.append(body)
        self.paths.append(request.path)
        self.headers.append(request.headers)
        self.queries.append(dict(request.query))
        self.in_flight.append(self._active)
        try:
            response = await self._next(body)
        except Exception as crash:
            self._crashes.append(crash)
            response = error(400, f"the fake server's script raised {crash!r}")
        finally:
            self._active -= 1
        if isinstance(response, str):
            response = completion(response)
        if isinstance(response, Completion):
            response = _render(response, body)
        if response is DROP:
            request.transport.close()
            return web.Response()
        if isinstance(response, Events):
            return await _stream(request, response.chunks)
        if isinstance(response, Endless):
            return await _repeat(request, response)
        options = {"status": response.status, "headers": response.headers}
        if isinstance(response.body, str):
            return web.Response(text=response.body, **options)
        if isinstance(response.body, bytes):
            return web.Response(body=response.body, **options)
        return web.json_response(response.body, **options)

    async def _next(self, body):
        if callable(self._script):
            response = self._script(body)
            return await response if inspect.isawaitable(response) else response
        if not self._script:
            raise AssertionError(f"no response is left for request {len(self.requests)}")
        return self._script.pop(0)


def _render(reply, body):
    text, usage = reply.message["content"] or "", reply.usage
    if usage is True:
        sent = sum(len(message["content"]) for message in body["messages"])
        usage = {"prompt_tokens": 1 + sent // 4, "completion_tokens": 1 + len(text) // 4}
    if not body.get("stream"):
        choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish_reason}
        return Response({"choices": [choice], **({"usage": usage} if usage else {})})
    chunks = [delta(**{**reply.message, "content": None})]
    chunks += [delta(content=word) for word in re.findall(r"\S+\s*|\s+", text)]
    chunks.append(delta(reply.finish_reason))
    if usage and body.get("stream_options", {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    return Events(chunks)


async def _repeat(request, endless):
    response = web.StreamResponse(headers={"Content-Type": endless.content_type})
    await response.prepare(request)
    with suppress(ConnectionError):
        while True:
            await response.write(endless.piece)
            await asyncio.sleep(endless.pause)
    return response


async def _stream(request, chunks):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for chunk in chunks:
        if callable(chunk):
            while not chunk():
                await asyncio.sleep(0.001)
            continue
        if chunk is DROP:
            request.transport.close()
            return response
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response
