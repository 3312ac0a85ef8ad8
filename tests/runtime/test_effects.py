"""Outside effects happen once, take a limited time, and are accounted for on a full disk."""

import asyncio
import re
import resource
import signal
import sqlite3
import threading
from contextlib import closing, contextmanager

import pytest

from townsim import Agent, Runtime, ScriptedModel, StorageError, UsageError

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"


@pytest.fixture
def hang():
    released = threading.Event()
    yield lambda *args: released.wait()
    released.set()


def test_a_blocking_call_is_given_up_at_its_timeout(hang):
    with Runtime("process") as rt:
        rt.bridge("hang", hang, timeout=0.05)
        rt.bridge("quick", str.upper, timeout=30)
        for code in ("hang()", "hang.map([1, 2])"):
            error = rt.execute(code).error
            assert (error.kind, "hang gave no answer in 0.05 s" in error) == ("TimeoutError", True)
        assert rt.execute("try: hang()\nexcept TimeoutError: print(quick('a'))").output == "A\n"


def test_an_async_call_is_cancelled_at_its_timeout_and_its_own_error_stays_its_own():
    cleaned = []

    async def wait(fail=False):
        if fail:
            raise TimeoutError("the server's own")
        try:
            await asyncio.Event().wait()
        finally:
            cleaned.append(True)

    with Runtime("inline") as rt:
        session = rt.session("ada")
        session.bridge("wait", wait, timeout=0.05, threads=False)
        assert "may have taken effect" in session.execute("wait()").error
        assert cleaned == [True]
        assert "the server's own" in session.execute("wait(True)").error


@pytest.mark.parametrize("threads", [None, True])
def test_an_endless_query_is_interrupted(threads):
    db = sqlite3.connect(":memory:", check_same_thread=not threads)
    with Runtime("inline") as rt, closing(db):
        rt.bridge("db", db, timeout=0.1, threads=threads)
        assert rt.execute(f"db.execute({ENDLESS!r})").error.kind == "TimeoutError"
        rt.bridge("db", db, threads=threads)
        assert rt.execute("db.execute('SELECT 1').fetchall()").output == "[(1,)]\n"


def test_an_agent_is_told_of_a_tool_that_timed_out(hang):
    model = ScriptedModel(["```python\ntools.hang()\n```", "It hung."])
    with Runtime("inline") as rt:
        Agent("ada", model=model, runtime=rt, tools={"hang": hang}, tool_timeout=0.05).run("Go")
    assert "tools.hang gave no answer in 0.05 s" in model.requests[1].messages[-1].content


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        *(({"timeout": bad}, "positive number") for bad in (0, -1, "3", True, float("nan"))),
        ({"timeout": 1, "threads": False}, "thread of its own"),
    ],
)
def test_a_timeout_that_cannot_be_kept_is_refused(options, complaint):
    with Runtime("inline") as rt, pytest.raises(UsageError, match=complaint):
        rt.bridge("f", str.upper, **options)


@contextmanager
def disk():
    """Gives a function that lets no file of this process be written to until the block ends."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_cell_that_a_full_disk_refuses_is_not_applied(backend):
    with Runtime(backend, path="a.db") as rt:
        rt.inject("log", [])
        rt.execute("log.append(1)")
        with disk() as fill, pytest.raises(StorageError, match="cell was not applied"):
            fill()
            rt.execute("log.append(2)")
        assert rt.execute("log.append(3); log").output == "[1, 3]\n"
    with Runtime(backend, path="a.db") as rt:
        assert rt.retrieve("log") == [1, 3]


def test_a_disk_that_fills_during_a_call_says_that_the_call_was_made():
    with Runtime("process", path="a.db") as rt:
        rt.inject("log", [])
        with disk() as fill:
            rt.bridge("pay", lambda coins: fill())
            with pytest.raises(StorageError, match=r"pay\(5\) was made.*rest was not applied"):
                rt.execute("log.append(1); pay(5); log.append(2)")
        assert rt.execute("log").output.startswith("[1]\n")
        assert not rt._client.waiting_cells


def test_a_checkpoint_that_does_not_fit_is_no_failure_of_the_cell(caplog):
    with Runtime("process", path="a.db") as rt:
        rt.execute("x = 1")
        with disk() as fill:
            fill()
            rt._client.checkpoint()
        assert rt.execute("x").output == "1\n"
    assert "No checkpoint could be made" in caplog.text


@pytest.mark.parametrize(
    ("damage", "cause"), [("rest = x'c1'", "it is damaged"), ("entities = '[1'", "The cause: .+")]
)
def test_a_checkpoint_that_cannot_be_loaded_is_logged_with_the_cause(damage, cause, caplog):
    with Runtime("inline", path="a.db") as rt:
        rt.execute("x = 1")
    with closing(sqlite3.connect("a.db")) as db, db:
        db.execute(f"UPDATE checkpoint_rows SET {damage}")
    with Runtime("inline", path="a.db") as rt:
        assert rt.retrieve("x") == 1
    [warning] = caplog.messages
    assert re.search(f"checkpoint could not be used.*{cause}", warning)
