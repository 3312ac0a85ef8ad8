"""What a cell can do and how it fails, on every backend."""

import asyncio
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from sample_worlds import Farmer, Village

from townsim import Limits, Runtime, UsageError
from townsim import protocol as p
from townsim.runtime.client import client_of


@pytest.fixture(scope="module")
def shared(backend):
    with Runtime(backend, packages=["os", "sys", "threading"]) as runtime:
        yield runtime


LANGUAGE = [
    ("k = 2\n[k * i for i in range(3)]", "[0, 2, 4]"),
    ("def twice(f): return lambda: 2 * f()\n@twice\ndef one(): return 1\none()", "2"),
    ("class A:\n    n = 1\nclass B(A):\n    def f(self): return super().n\nB().f()", "1"),
    ("from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\nP(1)", "P(x=1)"),
    ("match [1, 2]:\n    case [a, b]: print(a + b)", "3"),
    ("def f():\n    global g\n    g = 4\nf()\ng", "4"),
    ("import asyncio\nv = await asyncio.sleep(0, 7)\nv", "7"),
    ("import asyncio\nawait asyncio.gather(asyncio.sleep(0, 1), asyncio.sleep(0, 2))", "[1, 2]"),
    ("import asyncio\nasyncio.run(asyncio.sleep(0, 8))", "8"),
    ("try:\n    1 / 0\nexcept ZeroDivisionError as e:\n    print(e)", "division by zero"),
    ("import sys\nprint('to stderr', file=sys.stderr)", "to stderr"),
    ("import json\njson.dumps(village.prices)", """'{"egg": 1}'"""),
    ("x = 1\r\nx + 1\r\n", "2"),
    ("print('żółć 你好')", "żółć 你好"),
    ('def main(): print(5)\nif __name__ == "__main__":\n    main()', "5"),
    ("math.floor(2.5)", "2"),
]


@pytest.mark.parametrize(("source", "output"), LANGUAGE)
def test_cells_are_python(ada, source, output):
    result = ada.execute(source)
    assert (result.error, result.output) == (None, output + "\n")


def test_a_function_sees_the_variables_of_later_cells(ada):
    ada.execute("n = 1\ndef f(): return n")
    assert ada.execute("n = 2; f()").output == "2\n"


def test_a_session_outlives_clearing_its_globals(ada):
    ada.execute("globals().clear()")
    ada.execute("def name(): return me.name.upper()\ndef four(): return math.isqrt(16)")
    assert (ada.execute("name()").output, ada.retrieve("four", trust=True)()) == ("'ADA'\n", 4)


def test_the_last_value_follows_the_prints_and_is_evaluated_once(ada):
    ada.execute("counter = iter(range(9))")
    assert ada.execute('print("a"); next(counter)').output == "a\n0\n"
    assert ada.execute("next(counter)").output == "1\n"


@pytest.mark.parametrize("source", ["", "  \n", "# nothing", "None"])
def test_an_empty_cell_succeeds_in_silence(ada, source):
    result = ada.execute(source)
    assert (result.ok, result.output, result.changes) == (True, "", [])


@pytest.mark.parametrize("handler", ["except Exception", "except BaseException", "except"])
def test_finish_cannot_be_caught(village, ada, handler):
    result = ada.execute(f"try:\n    me.say('x')\n    finish('a')\n{handler}:\n    pass\nprint(1)")
    assert (result.ok, result.finished, result.output) == (True, True, "")
    assert len(village.board) == 1


def test_output_holds_no_memory_addresses(ada):
    result = ada.execute("print(object(), map(str, []), [lambda: 1])\nobject()")
    assert result.ok
    assert "0x" not in result.output


def test_a_million_lines_are_capped_to_their_head_and_tail(shared, ada):
    output = ada.execute("for i in range(1000): print(f'{i}\\n' * 1000, end='')").output
    assert output.startswith("0\n0\n")
    assert output.endswith("999\n999\n")
    assert "characters left out" in output
    assert len(output) < shared.limits.output + 100


def test_a_cell_that_replaces_stdout_silences_no_one_else(ada, bo):
    source = "import contextlib, io; contextlib.redirect_stdout(io.StringIO()).__enter__()"
    assert ada.execute(source).ok
    assert bo.execute("print(1)").output == "1\n"


ERRORS = [
    ("input('name? ')", "nobody to type"),
    ("import sys; sys.exit(3)", "cannot exit"),
    ("raise KeyboardInterrupt", "KeyboardInterrupt"),
    ("def f(): f()\nf()", "calls itself without end"),
    ("[0] * 10**15", "out of memory"),
    ("me.giv(me, 1)", "Did you mean give?"),
    ("vilage", "Did you mean village?"),
    ("me.coins = 99", "Your actions: give(to, coins), say(words)."),
    ("me.give(7, 1)", "to must be Farmer, not int 7"),
    ("me.give(me, 0)", "ValueError: give at least one coin."),
    ("x = 1\nif x\n    pass", "Line 2: if x\nSyntaxError"),
    ("a\0b", "null bytes"),
    pytest.param("(" * 1000 + ")" * 1000, "too many nested parentheses", id="deep brackets"),
    pytest.param("-" * 50_000 + "1", "nested too deeply", id="deep signs"),
    pytest.param("1+" * 40_000 + "1", "nested too deeply", id="deep sum"),
    pytest.param("x = 1\n" * 20_000, "120,000 characters, and the limit is 100,000", id="long"),
    ("raise ValueError('x' * 10**6)", "ValueError: xxx"),
    ("import threading\nraise ValueError('held', threading.Lock())", "held"),
    ("class Odd(Exception):\n    def __str__(self): 1 / 0\nraise Odd", "Odd"),
    ("raise ValueError(chr(0xD800))", "ValueError"),
]


@pytest.mark.parametrize(("source", "expected"), ERRORS)
def test_an_error_is_short_and_explained_and_the_others_go_on(ada, bo, source, expected):
    error = ada.execute(source).error
    assert expected in error
    assert len(error) < 1_000
    assert "Traceback" not in error
    assert ".py" not in error
    assert bo.execute("me.coins").output == "10\n"


def test_what_was_printed_before_an_error_arrives(ada):
    assert ada.execute("print('so far')\n1 / 0").output == "so far\n"


def test_a_cell_must_be_text(ada):
    with pytest.raises(UsageError, match="a cell is text"):
        ada.execute(b"1")


def test_a_killed_kernel_is_explained_and_restored(backend, village, ada, bo):
    if backend == "inline":
        pytest.skip("an inline kernel is this process")
    bo.execute("kept = 1; me.give(village.farmers[0], 2)")
    result = ada.execute("import os; me.say('last words'); os.kill(os.getpid(), 9)")
    assert result.error.kind == "KernelDied"
    assert bo.execute("kept, me.coins, village.board").output == "(1, 8, [])\n"


def test_calls_work_inside_a_running_event_loop(village, ada):
    async def main():
        result = ada.execute("import asyncio\nawait asyncio.sleep(0, me.name)")
        await asyncio.sleep(0)
        return result.output, village.weather

    assert asyncio.run(main()) == ("'ada'\n", "clear")


def test_cells_from_many_threads_each_apply_once_with_their_own_output(village, ada, bo):
    def speak(i):
        return (ada, bo)[i % 2].execute(f"me.say('{i}'); print({i})").output

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(speak, range(40))) == [f"{i}\n" for i in range(40)]
    assert len(set(village.board)) == len(village.board) == 40


def test_cells_leave_the_hosts_random_state_alone(ada):
    before = random.getstate()
    ada.execute("random.random()")
    assert random.getstate() == before


@pytest.fixture(scope="module")
def hasty(backend):
    with Runtime(backend, limits=Limits(time=0.25)) as runtime:
        runtime.inject("village", Village(farmers=[Farmer(name="ada")]))
        yield runtime


def assert_stopped_cleanly(runtime, source):
    runtime.execute("before = 1")
    result = runtime.execute(
        f"before = 2\nvillage.weather = 'rain'\n{source}\nvillage.board += 'x'"
    )
    assert result.error.kind == "Timeout"
    assert "time limit of 0.25 s" in result.error
    assert runtime.execute("before, village.weather, village.board").output == "(1, 'clear', [])\n"


ENDLESS = [
    "while True: pass",
    "while True:\n    try:\n        while True: pass\n    except:\n        pass",
    "import contextlib\nwhile True:\n    with contextlib.suppress(BaseException):\n"
    "        while True: pass",
    "import time; time.sleep(60)",
    "import asyncio; await asyncio.sleep(60)",
]


@pytest.mark.parametrize("source", ENDLESS)
def test_an_endless_cell_is_stopped_and_undone(hasty, source):
    assert_stopped_cleanly(hasty, source)


def test_an_endless_cell_is_stopped_outside_the_main_thread(hasty):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_stopped_cleanly, hasty, ENDLESS[1]).result()


@pytest.mark.parametrize("source", ["7 ** 10 ** 9", "sum(range(10**12))"])
def test_one_long_call_of_c_code_is_stopped_or_named_as_unenforced(hasty, source):
    if hasty.backend == "inline":
        assert any("C code" in gap for gap in hasty.unenforced)
    else:
        assert not any("time" in gap for gap in hasty.unenforced)
        assert_stopped_cleanly(hasty, source)


def test_waiting_in_the_queue_is_not_running(hasty):
    with ThreadPoolExecutor(25) as pool:
        results = list(pool.map(hasty.execute, ["import time; time.sleep(0.02)"] * 25))
    assert [result.error for result in results] == [None] * 25


@pytest.fixture(scope="module", params=["process", "ray"])
def strict(request):
    limits = Limits(time=1, memory=2**30)
    with Runtime(request.param, limits=limits, packages=["os", "sys"]) as runtime:
        village = runtime.inject(
            "village", Village(farmers=[Farmer(name="ada"), Farmer(name="bo")])
        )
        runtime.session("ada", me=village.farmers[0])
        runtime.session("bo", me=village.farmers[1]).execute("kept = 7")
        yield runtime


HARMLESS = [
    "n = 1\ndef f(): return n\nn = 2\nf()",
    'counter = iter(range(3)); print("a"); next(counter)',
    "import asyncio; v = await asyncio.sleep(0, 7)",
    'try:\n    finish("a")\nexcept Exception:\n    pass',
    "print('line\\n' * 10**6)",
]
HARMFUL = [
    *((source, "Timeout") for source in (*ENDLESS[:2], "7 ** 10 ** 9", "sum(range(10**12))")),
    ("input()", "Refused"),
    ("import sys; sys.exit()", "SystemExit"),
    ("def f(): f()\nf()", "RecursionError"),
    ("[0] * (20 * 10**9 // 8)", "MemoryError"),
    ("hoard = []\nwhile True: hoard.append(bytes(10**7))", "MemoryError"),
    ("import os; os.kill(os.getpid(), 9)", "KernelDied"),
]


@pytest.mark.parametrize(("source", "kind"), [*((cell, None) for cell in HARMLESS), *HARMFUL])
def test_after_any_cell_the_world_is_whole_and_another_agent_goes_on(strict, source, kind):
    if kind == "MemoryError" and any("memory" in gap for gap in strict.unenforced):
        pytest.skip("memory is not limited here")
    spending = "me.give(village.farmers[1], 1); me.say('paid')\n" if kind else ""
    error = strict.session("ada").execute(spending + source).error
    assert (error and error.kind) == kind
    check = "kept, [f.coins for f in village.farmers], village.board, len(bytes(10**8))"
    assert strict.session("bo").execute(check).output == "(7, [10, 10], [], 100000000)\n"


def test_the_default_memory_limit_stops_a_20_gb_list_or_is_named_as_unenforced(shared, ada):
    if any("memory" in gap for gap in shared.unenforced):
        assert shared.backend == "inline" or sys.platform != "linux"
    else:
        assert "the limit is 8,192 MiB" in ada.execute("[0] * (20 * 10**9 // 8)").error


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_each_cell_has_its_whole_time_limit_whatever_ran_just_before(backend):
    with Runtime(backend, limits=Limits(time=0.4), packages=["time"]) as rt:
        nap = p.Cell("ada", "import time; time.sleep(0.25)")
        cells = [p.Cell("ada", "1"), nap, nap, p.Cell("ada", "time.sleep(30)"), nap]
        rt.session("ada")
        failures = [record.outcome.failure for record in client_of(rt).submit(cells)]
        assert [x and x.kind for x in failures] == [None, None, None, "Timeout", None]
