"""The live page's HTTP routes. Whatever reads a file or waits for a run does so in a thread."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from typing import Annotated, Any

import msgspec
from aiohttp import web

from townsim.cli.server import branches as b
from townsim.cli.server.access import Access
from townsim.cli.server.branch import Branch
from townsim.errors import TownsimError, UsageError
from townsim.runs.report.page import as_json, render
from townsim.runs.run import Run
from townsim.runtime.event_loop import in_thread
from townsim.state.codec.encoding import valid_text

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Whole = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]

MAX_BODY = 1_000_000
_FRAME, _FILE_LOOK, _HEARTBEAT = 0.05, 1.0, 20.0
_FOR_WATCHERS = ("page", "events", "ticks", "totals")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Asked(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of a request, from its query or its JSON. Each route takes a few of them."""

    token: str = ""
    start: Whole = 0
    end: Whole = 0
    tick: Whole | None = None
    ticks: Annotated[int, msgspec.Meta(ge=1, le=10**9)] = 1
    entry: Whole = 0
    entity: Whole = 0
    step: Whole = 0
    seconds: Annotated[float, msgspec.Meta(ge=0, le=10**6)] = 0
    agent: str | None = None
    name: str = ""
    code: str = ""
    text: str = ""
    is_text: bool = False
    without_cells: list[Whole] = []
    without_agents: list[str] = []


class Routes:
    """The handlers of one server."""

    def __init__(self, access: Access, branches: b.Branches) -> None:
        self._access, self._branches = access, branches
        # Reading takes its share of the run's process, so only a few requests read at once.
        self._readers = {False: asyncio.Semaphore(4), True: asyncio.Semaphore(2)}

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY)
        app.router.add_get("/", self._page, name="page")
        app.router.add_get("/events", self._events, name="events")
        for add, routes in (app.router.add_get, _READS), (app.router.add_post, self._commands()):
            for name, answer in routes.items():
                add(rf"/runs/{{run:\d{{1,6}}}}/{name}", partial(self._answer, answer), name=name)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        has_control = self._access.has_control(request)
        if not has_control and request.match_info.route.name not in _FOR_WATCHERS:
            raise web.HTTPForbidden(text="This link is for watching only.")
        try:
            response = await handler(request)
        except (TownsimError, msgspec.MsgspecError, UnicodeError) as error:
            # An error may quote what a watcher must not see.
            message = valid_text(str(error)) if has_control else "The run cannot be read."
            response = web.Response(text=message, status=400)
        if not response.prepared:
            response.headers.update(_HEADERS)
        return response

    async def _page(self, request: web.Request) -> web.Response:
        page = await in_thread(partial(render, "townsim", {}, live=True))
        return web.Response(body=page, content_type="text/html", charset="utf-8")

    async def _events(self, request: web.Request) -> web.WebSocketResponse:
        """Sends the latest status of all branches. A slow page is sent fewer, and none queue up."""
        has_control = self._access.has_control(request)
        socket = web.WebSocketResponse(heartbeat=_HEARTBEAT, compress=False)
        await socket.prepare(request)
        self._branches.count_pages(has_control)
        sending = asyncio.create_task(self._send(socket, has_control))
        try:
            async for _ in socket:
                pass
        finally:
            sending.cancel()
            self._branches.count_pages(-has_control)
        return socket

    async def _send(self, socket: web.WebSocketResponse, has_control: bool) -> None:
        sent, next_look = None, 0.0
        while not socket.closed:
            branches = list(self._branches.all)
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + _FILE_LOOK
                for branch in branches:
                    with suppress(UsageError):  # the page is told when it asks for data
                        await in_thread(branch.look_at_file)
            for branch in branches:
                branch.note_watcher()
            if (versions := [branch.version for branch in branches]) != sent:
                sent = versions
                runs = [
                    branch.status(has_control=has_control)
                    | {"parent": branch.parent and branches.index(branch.parent)}
                    for branch in branches
                ]
                watch = self._access.watch_path if has_control else None
                status = {"runs": runs, "hasControl": has_control, "watchPath": watch}
                with suppress(ConnectionError):
                    await socket.send_str(as_json(status).decode())
            await asyncio.sleep(_FRAME)

    async def _answer(self, answer: Callable[..., Any], request: web.Request) -> web.Response:
        number = int(request.match_info["run"])
        if number >= len(self._branches.all):
            raise web.HTTPNotFound(text="There is no such run.")
        branch = self._branches.all[number]
        turn: AbstractAsyncContextManager[None] = nullcontext()
        if request.method == "POST":
            asked = msgspec.json.decode(await request.read() or b"{}", type=Asked)
            work = partial(answer, branch, asked)
        else:
            asked = msgspec.convert(dict(request.query), Asked, strict=False)
            public = not self._access.has_control(request)
            work, turn = partial(answer, branch, asked, public), self._readers[public]

        def encoded() -> bytes:
            value = work()
            return as_json(value.result() if isinstance(value, Future) else value)

        async with turn:
            return web.Response(body=await in_thread(encoded), content_type="application/json")

    def _commands(self) -> dict[str, Callable[[Branch, Asked], Any]]:
        branches = self._branches

        def fork(parent: Branch, asked: Asked) -> int:
            made = branches.fork(
                parent,
                tick=asked.tick,
                do=[asked.code] if asked.code.strip() else [],
                without_cell=asked.without_cells,
                without_agent=asked.without_agents,
            )
            return branches.all.index(made)

        def interview(branch: Branch, asked: Asked) -> None:
            tick = branch.tick if asked.tick is None else asked.tick
            branches.interview(branch, asked.agent or "", tick, asked.text)

        return {
            "play": lambda branch, _: branch.opened() and branch.play(True),
            "pause": lambda branch, _: branch.play(False),
            "step": lambda branch, asked: branch.opened() and branch.step(asked.ticks),
            "pace": lambda branch, asked: branch.set_pace(asked.seconds),
            "execute": lambda branch, asked: b.execute(branch, asked.code),
            "assign": lambda branch, x: b.assign(branch, x.entity, x.name, x.text, x.is_text),
            "take-over": lambda branch, asked: b.take_over(branch, asked.agent),
            "act": _act,
            "interview": interview,
            "resume": lambda branch, _: branches.resume(branch),
            "fork": fork,
        }


def _act(branch: Branch, asked: Asked) -> None:
    if (player := branch.player) is None:
        raise UsageError("no character has been taken over.")
    player.answer(asked.step, valid_text(asked.code).strip())


def _ticks(branch: Branch, asked: Asked, public: bool) -> dict[str, Any]:
    return branch.data.ticks(asked.start, asked.end, branch.cast, public=public, needed=asked.tick)


def _entry(branch: Branch, asked: Asked, public: bool) -> Any:
    return branch.data.place_of(asked.entry)


def _last_write(branch: Branch, asked: Asked, public: bool) -> int:
    """As the file stands, if the tick is its last: an edit may have come after that tick's end."""
    tick = None if asked.tick == branch.tick and branch.is_at_rest else asked.tick
    return Run(branch.path).why(asked.name, tick, depth=0).entry


_READS: dict[str, Callable[[Branch, Asked, bool], Any]] = {
    "ticks": _ticks,
    "totals": lambda branch, _, public: branch.totals(public=public),
    "reach": lambda branch, *_: branch.data.reach(),
    "network": lambda branch, *_: branch.data.network(),
    "turns": lambda branch, asked, _: branch.data.turns(asked.tick or 0, asked.agent),
    "entry": _entry,
    "entity": lambda branch, asked, _: branch.data.entity(asked.name, asked.tick),
    "last-write": _last_write,
    "prompt": lambda branch, asked, _: Run(branch.path).prompt(asked.entry),
    "persona": lambda branch, asked, _: b.persona(branch, asked.name),
}
