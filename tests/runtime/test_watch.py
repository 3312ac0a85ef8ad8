"""Cancelling interrupts the running cell, and no wait for a cell holds up an event loop."""

import asyncio
import os
import signal
import sqlite3
import threading
from contextlib import aclosing, closing
from pathlib import Path

import pytest
from other_process import eventually
from sample_worlds import Farmer, Village, code, everything_in

from townsim import (
    Agent,
    Experiment,
    ExperimentResults,
    Guard,
    Limits,
    OutputArrived,
    Pipeline,
    Runtime,
    ScriptedModel,
    Simulation,
    Stage,
    Task,
    UsageError,
    call_async,
    evaluate,
    llm_query,
)

PATIENT = Limits(time=120)
"""A test that waited for this limit would find a Timeout where it expects a cancellation."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("watch")


@pytest.fixture(scope="module")
def kept(backend, folder):
    options = {"path": folder / f"{backend}.db", "guard": Guard(write=[folder]), "limits": PATIENT}
    with Runtime(backend, **options) as runtime:
        yield runtime


@pytest.fixture
def flag(folder):
    """A file by which a cell says that it has begun."""
    (folder / "flag").unlink(missing_ok=True)
    return folder / "flag"


def endless(flag):
    return f"log.append('undone')\nlost = 1\nopen({str(flag)!r}, 'w').close()\nwhile True: pass"


async def cancel_once(has_begun, work):
    """This loop must go on while the work runs, or it could never cancel it."""
    running = asyncio.ensure_future(work)
    while not (has_begun() or running.done()):
        await asyncio.sleep(0.01)
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running


def agent(runtime, name, *cells, **options):
    return Agent(name, model=ScriptedModel([code(x) for x in cells]), runtime=runtime, **options)


def test_output_comes_while_the_cell_runs_and_closing_the_stream_rolls_it_back(kept):
    log = kept.inject("log", [])
    cell = "log.append(1)\nlost = 1\nprint('begun')\n"
    cell += "while True:\n  try: sum(range(99))\n  except: pass"
    worker = agent(kept, "streamer", cell, "finish('lost' in dir())")

    async def main():
        async with aclosing(worker.stream("Work", details=True)) as events:
            async for event in events:
                if isinstance(event, OutputArrived):
                    return event.text

    assert asyncio.run(main()).startswith("begun") and list(log) == []
    assert worker.run("Look").value is False
    assert "it was cancelled. The world is unchanged" in everything_in(worker.model.requests[1])


def test_cancelling_after_a_call_out_keeps_the_work_before_it(kept, flag):
    log = kept.inject("log", [])
    cell = f"log.append('kept'); tools.pay()\n{endless(flag)}"
    worker = agent(kept, "payer", cell, "finish()", tools={"pay": lambda: None})
    asyncio.run(cancel_once(flag.exists, worker.arun("Pay")))
    assert list(log) == ["kept"] and not kept._client.waiting_cells
    worker.run("Look")
    assert "tools.pay() finished" in everything_in(worker.model.requests[1])


def test_ctrl_c_rolls_the_cell_back_and_keeps_the_kernel(kept, flag):
    log, session = kept.inject("log", []), kept.session("typist")
    before = session.execute("token = object(); id(token)").output
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def press():
        if eventually(flag.exists):
            os.kill(os.getpid(), signal.SIGINT)

    try:
        threading.Thread(target=press).start()
        with pytest.raises(KeyboardInterrupt):
            session.execute(endless(flag))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert kept._client.engine._in_step
    assert list(log) == [] and session.execute("id(token)").output == before


def test_a_call_that_waits_for_its_turn_is_cancelled_without_touching_the_running_cell(kept, flag):
    log = kept.inject("log", [])

    async def main():
        first = asyncio.ensure_future(call_async(kept.execute, endless(flag)))
        await call_async(eventually, flag.exists)
        second = asyncio.ensure_future(call_async(kept.execute, "log.append('second')"))
        await asyncio.sleep(0)
        await cancel_once(lambda: True, second)
        assert not first.done()
        await cancel_once(lambda: True, first)

    asyncio.run(main())
    assert list(log) == []


def test_a_cell_that_cannot_be_interrupted_is_ended_and_is_not_run_again_on_reopening(flag):
    options = {"path": "a.db", "guard": Guard(write=[flag.parent]), "limits": PATIENT}
    cell = endless(flag).replace("while True: pass", "sum(range(10**13))")
    with Runtime("process", **options) as rt:
        rt.inject("log", ["first"])
        worker = agent(rt, "stuck", cell, "log.append('last'); finish()")
        asyncio.run(cancel_once(flag.exists, worker.arun("Add up")))
        worker.run("Go on")
        assert "it was cancelled" in everything_in(worker.model.requests[1])
    flag.unlink()
    with Runtime("inline", **options) as rt:
        assert rt.retrieve("log") == ["first", "last"] and not flag.exists()


def test_an_import_is_left_to_end(tmp_path, monkeypatch, flag):
    """A library that is interrupted half way may never load again."""
    done = tmp_path / "done"
    source = f"import time\nopen({str(flag)!r}, 'w').close()\ntime.sleep(0.3)\n"
    (tmp_path / "slow_library.py").write_text(f"{source}open({str(done)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    guard = Guard(rules=[], write=[flag.parent, tmp_path])
    with Runtime("inline", guard=guard, limits=PATIENT) as rt:
        work = call_async(rt.execute, "import slow_library\nwhile True: pass")
        asyncio.run(cancel_once(flag.exists, work))
    assert done.exists()


class Hesitant(Village):
    """Its farmers' cells wait in the second tick for as long as the file `hold` is there."""

    folder: str = ""

    def setup(self, agents=2):
        self.farmers = [Waiter(name=f"farmer{i}") for i in range(agents)]


class Waiter(Farmer):
    def routine(self):
        hold, flag = (f"open({self.world.folder!r} + '/{x}'" for x in ("hold", "flag"))
        wait = f"{flag}, 'w').close()\nwhile {hold}).read(): pass" * (self.world.tick == 2)
        return f"me.give(random.choice(hesitant.farmers), 1)\n{wait}"


def test_a_cancelled_simulation_carries_on_as_if_unbroken(backend, folder, flag):
    guard = Guard(write=[folder])
    options = {"agents": 2, "settings": {"folder": str(folder)}, "guard": guard, "limits": PATIENT}
    (folder / "hold").write_text("yes")
    with Simulation(Hesitant, backend=backend, **options) as sim:
        asyncio.run(cancel_once(flag.exists, call_async(sim.run, 3)))
        assert sim.tick == 1
        (folder / "hold").write_text("")
        summary = asyncio.run(call_async(sim.run))
    with Simulation(Hesitant, backend="inline", **options) as unbroken:
        assert summary.state_hash == unbroken.run(3).state_hash and summary.failed_cells == 0
    assert Simulation.replay(sim.path, backend="inline", guard=guard).difference is None


@pytest.mark.parametrize("schedule", ["lockstep", "free"])
def test_a_simulation_that_was_cancelled_within_a_call_out_goes_on_in_another_thread(schedule):
    asked = []

    async def reply(request):
        if request.purpose != "query":
            return code("me.say(llm_query('Say something'))")
        asked.append(request)
        if len(asked) == 1:
            await asyncio.Event().wait()
        return "hello"

    options = {"agents": 1, "backend": "inline", "schedule": schedule, "max_steps": 1}
    with Simulation(Village, model=ScriptedModel(reply), **options) as sim:
        asyncio.run(cancel_once(lambda: asked, call_async(sim.run, 1)))
        sim.run()
        assert list(sim.world.board) == ["farmer0: hello"]


class Oracle(Village):
    def step(self):
        self.weather = llm_query("What weather?")


def test_a_world_that_was_cancelled_while_it_asked_a_model_can_be_read_and_goes_on():
    asked = []

    async def reply(request):
        asked.append(request)
        if len(asked) == 1:
            await asyncio.Event().wait()
        return "rain"

    models = {"world": ScriptedModel(reply)}
    with Simulation(Oracle, agents=1, model=models, backend="inline") as sim:
        asyncio.run(cancel_once(lambda: asked, call_async(sim.run, 1)))
        assert sim.world.weather == "clear"
        sim.run()
        assert sim.world.weather == "rain"


def test_a_call_that_waited_for_approval_goes_on_in_a_runtime_that_another_thread_reopened():
    paid = []

    def clerk(rt, approver):
        options = {"tools": {"pay": paid.append}, "needs_approval": ["pay"], "approver": approver}
        return agent(rt, "clerk", "tools.pay(5); finish()", **options)

    def copy_the_file_as_it_waits(request):
        with closing(sqlite3.connect("a.db")) as db, closing(sqlite3.connect("b.db")) as copy:
            db.backup(copy)
        return False

    async def main():
        with await call_async(Runtime, "inline", path="b.db") as rt:
            worker = clerk(rt, lambda request: True)
            assert (await worker.arun("Pay")).ok and not worker.model.requests

    with Runtime("inline", path="a.db") as rt:
        clerk(rt, copy_the_file_as_it_waits).run("Pay")
    asyncio.run(main())
    assert paid == [5]


def test_an_experiment_is_cancelled():
    asked = []

    async def never(request):
        asked.append(request)
        await asyncio.Event().wait()

    study = Experiment(Village, agents=1, ticks=1, seeds=1, model=ScriptedModel(never))
    asyncio.run(cancel_once(lambda: asked, call_async(study.run, "study", backend="inline")))
    assert [trial.status for trial in ExperimentResults.open("study").trials] == ["stopped"]


def test_cancelling_an_evaluation_interrupts_its_cell():
    seen = []
    task = Task(
        name="count",
        setup=lambda runtime: runtime.bridge("note", seen.append),
        turns="Count",
        checks={"it ends": lambda: True},
        solution="note('begun')\nfor _ in range(10**8): pass\nnote('ended')",
        limits=PATIENT,
    )
    work = call_async(evaluate, task, interfaces="code", backend="inline")
    asyncio.run(cancel_once(lambda: seen, work))
    assert seen == ["begun"]


def test_an_item_that_ends_while_anothers_cell_runs_does_not_hold_up_the_loop(flag):
    ended = []

    def once_the_other_runs(n):
        ended.append(n)
        return eventually(flag.exists)

    async def late(request):
        while "[1]" in request.agent and not ended:
            await asyncio.sleep(0.01)
        return code(endless(flag) if "[1]" in request.agent else "finish(1)")

    with Runtime("inline", guard=Guard(write=[flag.parent]), limits=PATIENT) as rt:
        log = rt.inject("log", [])
        worker = Agent("worker", model=ScriptedModel(late), runtime=rt)
        stage = Stage(
            worker,
            "Go",
            each={"x": "xs"},
            inputs={"x": int},
            outputs={"n": int},
            check=once_the_other_runs,
        )
        attempts = []
        pipeline = Pipeline([stage], on_attempt=attempts.append)
        asyncio.run(cancel_once(lambda: attempts, pipeline.arun(xs=[1, 2])))
        assert list(log) == [] and rt.sessions == ["worker"]


def test_call_async_gives_the_result_or_the_error_and_explains_misuse():
    async def main():
        with await call_async(Runtime, "inline") as rt:
            numbers = await call_async(rt.inject, "numbers", [1, 2])
            assert await call_async(list, numbers) == [1, 2]
            with pytest.raises(UsageError, match="a cell is text"):
                await call_async(rt.execute, Path())
            with pytest.raises(UsageError, match="not a CellResult. Write call_async"):
                await call_async(rt.execute("1"))
            with pytest.raises(UsageError, match="async already"):
                await call_async(main)

    asyncio.run(main())
