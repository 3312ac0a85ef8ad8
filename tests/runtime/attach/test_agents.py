"""Scripted agents in an attached client: streaming, cancelling, images and approval."""

import asyncio
import io
from contextlib import aclosing

import PIL.Image
from sample_worlds import code, everything_in

from townsim import Agent, OutputArrived, Runtime, ScriptedModel


def test_output_comes_while_the_cell_runs_and_closing_the_stream_rolls_it_back(owner):
    log = owner.inject("log", [])
    cells = ["log.append(1); print('begun')\nwhile True: pass", "print('brief'); finish()"]

    async def first_output(worker):
        async with aclosing(worker.stream("Work", details=True)) as events:
            return await anext(x.text async for x in events if isinstance(x, OutputArrived))

    with Runtime.attach("town") as rt:
        worker = Agent("guest", model=ScriptedModel([code(x) for x in cells]), runtime=rt)
        assert asyncio.run(first_output(worker)).startswith("begun") and list(log) == []
        assert asyncio.run(first_output(worker)).startswith("brief")
    assert "it was cancelled" in everything_in(worker.model.requests[1])


def test_an_image_and_a_wait_for_approval_outlast_the_client(owner):
    png, paid = io.BytesIO(), []
    PIL.Image.new("RGB", (4, 4), "red").save(png, "PNG")

    def clerk(rt, approver, *cells):
        model = ScriptedModel([code(x) for x in cells])
        options = {"tools": {"pay": paid.append}, "needs_approval": "cells", "approver": approver}
        return Agent("clerk", model=model, runtime=rt, **options)

    async def leave_it_waiting(rt):
        asked = asyncio.Event()

        async def never(request):
            asked.set()
            await asyncio.Event().wait()

        worker = clerk(rt, never, "tools.pay(5)")
        running = asyncio.ensure_future(worker.arun("Pay this", images=[png.getvalue()]))
        await asyncio.wait(
            [running, asyncio.ensure_future(asked.wait())], return_when="FIRST_COMPLETED"
        )
        assert running.cancel(), running.exception()
        await asyncio.wait([running])

    with Runtime.attach("town") as rt:
        asyncio.run(leave_it_waiting(rt))
    with Runtime.attach("town") as rt:
        worker = clerk(rt, lambda request: True, "finish()")
        assert worker.run("Pay this", images=[png.getvalue()]).ok and paid == [5]
    [request] = worker.model.requests
    assert [len(x.images) for x in request.messages if x.images] == [1]
