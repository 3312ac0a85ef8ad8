"""What a pipeline saves in its file, and what it reuses the next time."""

import subprocess
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import pytest
from sample_worlds import Farmer
from stage_workers import agent, statuses

from townsim import (
    ModelUnavailable,
    Pipeline,
    Run,
    Runtime,
    Stage,
    StageFailed,
    UsageError,
)


def test_a_stage_out_of_attempts_fails_and_the_rest_is_saved(local):
    ran = []

    def side():
        ran.append("side")
        return 1

    def stages(worker):
        return [
            Stage(worker, "Count", outputs={"n": int}, attempts=2),
            Stage(side, outputs={"m": int}),
            Stage(lambda n, m: n + m, inputs=["n", "m"], outputs={"sum": int}),
        ]

    with pytest.raises(StageFailed, match="stage w failed after 2 attempts: n must be int"):
        Pipeline(stages(agent("w", local, "finish('a')", "finish('b')")), out="p.db").run()
    local.session("w").close()
    outputs = Pipeline(stages(agent("w", local, "finish(2)")), out="p.db").run()
    assert outputs["sum"] == 3 and ran == ["side"]
    assert [s["pass"] for s in Run.open("p.db").stages()] == [1, 1, 1, 2, 2, 2]


def test_a_fallback_is_named_also_when_it_is_reused(local):
    worker = agent("w", local, "finish('a')")
    stage = Stage(worker, "Count", outputs={"n": int}, attempts=1, fallback=lambda: 7)
    pipeline = Pipeline([stage])
    first, second = pipeline.run(), pipeline.run()
    assert statuses(first) == [("w", "failed"), ("w", "fell back")]
    assert statuses(second) == [("w", "reused")]
    assert first == second == {"n": 7} and first.fell_back == second.fell_back == ["w"]


def test_a_model_that_was_down_is_tried_again_next_time(local):
    worker = agent("w", local, ModelUnavailable("no server"), "finish(1)")
    pipeline = Pipeline([Stage(worker, "Count", outputs={"n": int}, fallback=lambda: 7)])
    assert [pipeline.run()["n"], pipeline.run()["n"]] == [7, 1]


def test_after_an_edit_only_what_it_affects_runs_again(local):
    def run(task="Double it", offset=1, raw=(1, 2), check=None, reply="finish(2 * total)"):
        options = {"offset": offset}
        local.session("w").close()
        stages = [
            Stage(sum, inputs=["raw"], outputs={"total": int}),
            Stage(
                agent("w", local, reply),
                task,
                inputs=["total"],
                outputs={"twice": int},
                check=check,
            ),
            Stage(lambda twice: twice + options["offset"], inputs=["twice"], outputs={"end": int}),
        ]
        outputs = Pipeline(stages, out="p.db").run(raw=raw)
        return outputs["end"], [name for name, status in statuses(outputs) if status != "reused"]

    assert run() == (7, ["sum", "w", "end"])
    assert run() == (7, [])
    assert run(offset=2) == (8, ["end"])
    assert run(offset=2, task="Double it, please") == (8, ["w"])
    assert run(offset=2, raw=(3, 0)) == (8, ["sum"])
    assert run(offset=2, check=lambda twice: twice < 9) == (8, [])
    assert run(offset=2, check=lambda twice: twice > 8, reply="finish(9)") == (11, ["w", "end"])


SCRIPT = """
import dataclasses, os, sys
from townsim import Agent, Pipeline, Runtime, ScriptedModel, Stage

@dataclasses.dataclass
class Bag:
    words: frozenset

def scale():
    return {scale}

def collect(words):
    print("collect")
    return Bag(frozenset(words))

def weigh(size):
    print("weigh")
    return size * scale()

def reply(request):
    step = len(request.messages) // 2
    if step == 2 and "crash" in sys.argv:
        sys.stdout.flush()
        os._exit(9)
    print("call", step)
    return "```python\\n" + ["n = len(bag.words); n", "finish(n)"][step - 1] + "\\n```"

with Runtime("inline") as rt:
    counter = Agent("counter", model=ScriptedModel(reply), runtime=rt)
    outputs = Pipeline([
        Stage(collect, inputs=["words"], outputs={{"bag": Bag}}),
        Stage(counter, "Count", inputs=["bag"], outputs={{"size": int}}),
        Stage(weigh, inputs=["size"], outputs={{"weight": int}}),
    ], out="p.db").run(words=set("abcdefgh"))
print(isinstance(outputs["bag"], Bag), outputs["weight"])
"""


def test_after_a_crash_no_finished_stage_and_no_reply_is_paid_for_again():
    def run(*arguments, scale=1, heading=""):
        Path("job.py").write_text(heading + textwrap.dedent(SCRIPT.format(scale=scale)))
        done = subprocess.run(
            [sys.executable, "job.py", *arguments], capture_output=True, text=True
        )
        assert done.stderr == ""
        return done.stdout.splitlines()

    assert run("crash") == ["collect", "call 1"]
    assert run(heading="# A comment is no edit.\n\n") == ["call 2", "weigh", "True 8"]
    assert run(scale=2) == ["weigh", "True 16"]


def test_an_entity_passes_as_itself_and_is_not_saved(local, caplog):
    ada = local.inject("ada", Farmer(name="ada"))
    picker = agent("picker", local, "finish(ada)")
    judge = agent("judge", local, "finish(winner is ada)")
    outputs = Pipeline(
        [
            Stage(picker, "Pick", outputs={"winner": Farmer}),
            Stage(judge, "Judge", inputs=["winner"], outputs={"same": bool}),
        ]
    ).run()
    assert outputs["same"] is True and outputs["winner"].name == ada.name
    assert "winner cannot be saved" in caplog.text


EDITED = {
    "an object that it changes": "rng = random.Random(N)\ndef work(): return rng.random()",
    "a class's list": "class C: names = [N]\ndef work(): return C.names",
    "a private constant": "class C: _n = N\ndef work(): return C._n",
    "an enum": "class C(enum.Enum): A = N\ndef work(): return C.A.value",
    "a model's default": "class C(pydantic.BaseModel): n: int = N\ndef work(): return C().n",
    "a factory": "@dataclasses.dataclass\n"
    "class C: n: int = dataclasses.field(default_factory=lambda: N)\ndef work(): return C().n",
    "a TypedDict's field": "class C(typing.TypedDict): nN: int\n"
    "def work(): return sorted(C.__annotations__)",
    "a field's type": "@dataclasses.dataclass\nclass C: n: typing.Literal[N]\n"
    "def work(): return C(0).n",
    "a cached function": "@functools.cache\ndef f(): return N\ndef work(): return f()",
    "a cached property": "class C:\n @functools.cached_property\n def n(self): return N\n"
    "def work(): return C().n",
    "twin closures": "def k(n): return lambda: n\nf, g = k(N), k(0)\ndef work(): return f() + g()",
    "a module's import": "import outer\ndef work(): return outer.f()",
    "an import in the body": "def work():\n from outer import f\n return f()",
    "a module's setting": "import fixed\nfixed.n = N\ndef work(): return fixed.n",
}


@pytest.mark.parametrize("source", EDITED.values(), ids=EDITED)
def test_an_edit_is_seen_wherever_it_is(source, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("outer.py").write_text("from inner import f")
    Path("fixed.py").write_text("n = 0")

    def runs(n):
        Path("inner.py").write_text(f"def f(): return {n}")
        script = types.ModuleType("__main__")
        with mock.patch.dict(sys.modules, __main__=script):
            imports = "import dataclasses, enum, functools, random, typing, pydantic\n"
            exec(imports + source.replace("N", str(n)), vars(script))
            pipeline = Pipeline([Stage(script.work, outputs=["x"])], out="p.db")
            found = [pipeline.run().attempts[0].status for _ in range(2)]
        return found

    assert runs(1) == ["passed", "reused"]
    assert runs(1) == ["reused", "reused"]
    assert runs(2) == ["passed", "reused"]


def test_another_kind_of_file_is_left_alone():
    Path("notes.txt").write_text("mine")
    Runtime("inline", path="rt.db").close()
    for name, message in [("notes.txt", "not a townsim run file"), ("rt.db", "holds a runtime")]:
        with pytest.raises(UsageError, match=message):
            Pipeline([Stage(lambda: 1, outputs=["x"])], out=name).run()
    assert Path("notes.txt").read_text() == "mine"


def test_a_pipeline_that_is_given_earlier_outputs_joins_their_pass(local):
    def two_steps():
        first = Pipeline([Stage(agent("a", local, "finish(1)"), "Go", outputs=["x"])], out="p.db")
        second = Stage(agent("a", local, "finish(2)"), "Go on", outputs=["y"], name="later")
        return Pipeline([second], out=first.run()).run()

    assert (two_steps()["y"], two_steps()["y"]) == (2, 2)
    run = Run.open("p.db")
    found = [(stage["pass"], stage["status"]) for stage in run.stages()]
    assert found == [(1, "passed"), (1, "passed"), (2, "reused"), (2, "reused")]
    assert [(call["tick"], call["number"]) for call in run.calls()] == [(1, 1), (1, 2)]


class Row:
    pickled = 0

    def __getstate__(self):
        Row.pickled += 1
        return {}


def test_a_function_that_uses_a_session_is_reused_without_a_look_at_the_runtime():
    def count():
        return session.execute("n = len(rows)") and session.retrieve("n")

    with Runtime("inline") as runtime:
        session = runtime.session("reader", rows=[Row(), Row()])
        before = Row.pickled
        pipeline = Pipeline([Stage(count, "Count", outputs={"n": int})], out="count.db")
        assert [pipeline.run().attempts[0].status for _ in range(2)] == ["passed", "reused"]
        assert Row.pickled == before
