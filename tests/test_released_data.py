"""All that a release has stored still works. Nothing here depends on how prompts are worded.

The scripts in fixtures/ made the data. A failure here is never mended by making it again.
"""

import base64
import dataclasses
import gzip
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import pandas as pd
import pytest
from sample_worlds import everything_in

import townsim
from townsim import (
    Agent,
    Columns,
    ExperimentResults,
    Notes,
    Pipeline,
    Run,
    Runtime,
    ScriptedModel,
    Simulation,
    Stage,
    Usage,
    compare,
)
from townsim.orchestrator.simulation.world_loader import stored_sources
from townsim.state.codec.encoding import added_field
from townsim.state.objects.strategies import walk
from townsim.storage.journal import read_definitions

FOLDER = Path(__file__).parent / "fixtures"
FORMATS = [1, 2]


@pytest.fixture(params=FORMATS, ids="format-{}".format)
def expected(request):
    """What is known of the file, which is now old.db."""
    shutil.copy(FOLDER / f"format-{request.param}.db", "old.db")
    return json.loads((FOLDER / f"format-{request.param}.json").read_text())


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def players(expected):
    model = ScriptedModel(lambda request: expected["reply"])
    return model, {"ada": model, "bo": model}


def test_the_format_that_is_written_now_has_fixtures():
    Runtime("inline", path="new.db").close()
    assert sql("new.db", "PRAGMA user_version") == [(FORMATS[-1],)]


def test_an_old_file_opens(expected):
    run, tick = Run.open("old.db"), expected["ticks"]
    assert run.ticks()[-1]["state_hash"] == expected["hash"]
    coins = {e["name"]: e["coins"] for e in run.state(tick) if e["class"] == "Trader"}
    assert coins == expected["coins"]
    assert run.metrics()[tick]["richest"] == max(coins.values())
    assert [cell["author"] for cell in run.cells() if not cell["ok"]] == ["cy"]
    assert len(run.calls()) == expected["calls"]
    assert any("def pick" in message["content"] for message in run.prompt(expected["calls"]))
    assert run.why("ada.friends").code == "me.give(pick(), 1)"


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_an_old_file_replays(expected, backend):
    replay = Simulation.replay("old.db", backend=backend)
    assert (replay.difference, replay.state_hash) == (None, expected["hash"])


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_an_old_file_resumes_in_the_tick_that_was_cut_short(expected, backend, caplog):
    model, cast = players(expected)
    with Simulation.resume("old.db", model=cast, backend=backend) as sim:
        assert sim.run().state_hash == expected["final_hash"]
    assert len(model.requests) == expected["calls_left"]
    causes = [] if sys.version_info[:2] == (3, 11) else ["it holds bytecode of Python 3.11."]
    assert [text.rpartition("The cause: ")[2] for text in caplog.messages] == causes
    assert Simulation.replay("old.db", backend=backend).ok


def test_an_old_file_forks(expected):
    with Simulation.fork("old.db", 1, model=players(expected)[1], backend="process") as sim:
        assert sim.run().state_hash == expected["final_hash"]


@pytest.fixture(params=FORMATS, ids="others-{}".format)
def others(request):
    shutil.copytree(FOLDER / f"others-{request.param}", ".", dirs_exist_ok=True)


def test_an_old_lasting_runtime_opens_with_its_sessions_and_conversations(others):
    with Runtime("process", path="runtime.db") as runtime:
        assert runtime.session("taker").retrieve("total") == 2
        model = ScriptedModel(["Four."])
        Agent("counter", model=model, runtime=runtime).run("How many?")
    assert "finish(4)" in everything_in(model.requests[0])


def test_an_old_pipeline_lists_its_attempts_and_is_not_paid_for_again(others):
    assert [stage["status"] for stage in Run.open("pipeline.db").stages()] == ["rejected", "passed"]
    with Runtime("inline") as runtime:
        counter = Agent("counter", model=ScriptedModel([]), runtime=runtime)
        stage = Stage(counter, "Count", inputs=["words"], outputs={"count": int})
        outputs = Pipeline([stage], out="pipeline.db").run(words="one two three four")
    assert outputs == {"count": 4}


def test_old_notes_and_an_old_experiment_open(others):
    assert Notes("notes.yaml").shown == {"Trader.give": "Give whole coins."}
    results = ExperimentResults.open("experiment")
    assert results.complete
    assert [(x.condition, x.metric, x.mean) for x in results.differences()] == [
        ("lucky", "richest", 0)
    ]


RUNS = {
    1: ["town", "sealed", "commons", "naming", "naming-pool"],
    2: ["town", "sealed", "study", "feed"],
}
KILLED = ["killed", "killed-in-a-cell"]


@pytest.fixture(params=FORMATS, ids="format-{}".format)
def unpack(request, caplog, in_an_empty_folder):
    """Puts a fixture's files in the current folder, and gives what is known of them."""

    def unpack(name):
        folder = FOLDER / f"format-{request.param}" / name
        for path in folder.glob("*.gz"):
            Path(path.stem).write_bytes(gzip.decompress(path.read_bytes()))
        return json.loads((folder / "expected.json").read_text())

    yield unpack
    warnings = [record.getMessage() for record in caplog.get_records("call")]
    # The fixtures' checkpoints hold bytecode, which only the Python that made them can load,
    # and `leave_only` alters a variable in them.
    expected = "holds bytecode of Python|another value in restored_from of"
    if request.param > 1 and "runtime.db" in os.listdir():  # which keeps odd things on purpose
        expected += "|may not be as it was"
    assert [each for each in warnings if not re.search(expected, each)] == []


def same_python(known):
    return known["python"] == list(sys.version_info[:2])


def leave_only(source, path):
    """Gives the checkpoints a text of their own, which shows whether one was used."""
    if source == "the entries":
        sql(path, "DELETE FROM checkpoints")
        return
    with closing(sqlite3.connect(path)) as db, db:
        db.create_function("marked", 1, lambda data: data.replace(b"the entries", source.encode()))
        if db.execute("PRAGMA user_version").fetchone() == (1,):
            db.execute("UPDATE checkpoints SET rest = marked(rest)")
        else:
            db.execute("UPDATE checkpoint_rows SET rest = marked(rest)")
            db.execute("UPDATE chunks SET data = marked(data) WHERE data IS NOT NULL")


either_source = pytest.mark.parametrize("source", ["checkpoints", "the entries"])


def data_in(page):
    [packed] = re.findall(r'id="part-main">([^<]*)<', page.read_text())
    return gzip.decompress(base64.b64decode(packed)).decode()


def scripted(known):
    cell = f"```python\n{known['cell']}\n```"
    model = ScriptedModel(lambda request: "Good day." if request.purpose == "query" else cell)
    return {"Gambler": model, "world": model} if "bet" in cell else model


def finish(sim, known):
    summary = sim.run(known["final_tick"] - sim.tick)
    assert (summary.state_hash, summary.failed_cells) == (known["final_hash"], 0)


def assert_whole(run, known):
    assert [tick["state_hash"] for tick in run.ticks()] == known["hashes"]
    assert run.metrics()[-1] == known["metrics"]
    state = json.dumps(run.state(), skipkeys=True, default=lambda items: sorted(map(repr, items)))
    assert json.loads(state) == known["state"]
    # The release did not count the replies that wait in a killed run's lock file.
    committed = known["counts"]["calls"]
    counts = known["counts"] | {"calls": committed + known.get("waiting", 0)}
    assert {name: len(getattr(run, name)()) for name in counts} == counts
    assert all(run.prompt(call["id"]) for call in run.calls()[:committed])


def runs(*others):
    cases = [(n, name) for n in FORMATS for name in (*RUNS[n], *others)]
    return pytest.mark.parametrize(("unpack", "name"), cases, indirect=["unpack"])


@runs(*KILLED)
def test_a_run_opens_whole_and_replays(unpack, name):
    known = unpack(name)
    assert_whole(Run.open("run.db"), known)
    replay = Simulation.replay("run.db", backend="process")
    assert (replay.difference, replay.state_hash) == (None, known["hashes"][-1])


@runs("killed")
def test_a_run_reports(unpack, name):
    known = unpack(name)
    data = data_in(Run.open("run.db").report("report.html"))
    assert all(f'"{metric}"' in data for metric in known["metrics"])


@runs()
def test_a_run_resumes_from_its_checkpoint(unpack, name):
    known = unpack(name)
    leave_only("checkpoints", "run.db")
    with Simulation.resume("run.db", model=scripted(known), backend="process") as sim:
        assert sim.runtime.retrieve("restored_from") == "checkpoints" or not same_python(known)
        finish(sim, known)


@runs()
def test_a_run_forks_where_it_has_no_checkpoint(unpack, name):
    known = unpack(name)
    leave_only("the entries", "run.db")
    with Simulation.fork("run.db", 3, model=scripted(known), backend="process") as sim:
        finish(sim, known)


def test_residents_keep_their_variables_memories_and_rest(unpack):
    known = unpack("town")
    first, rester, _ = [e["name"] for e in known["state"] if e["class"] == "Resident"]
    leave_only("checkpoints", "run.db")
    model = scripted(known)
    with Simulation.fork("run.db", 2, model=model, backend="inline") as sim:
        assert sim.runtime.retrieve("restored_from") == "checkpoints" or not same_python(known)
        assert sim.runtime.session(first).retrieve("turns") == 2
        assert f"{first} owes the miller a sack." in everything_in(sim.prompt(first))
        reports = []
        sim.run(1, on_tick=reports.append)
        assert [cell.code for cell in reports[0].cells if cell.author == rester] == ["habit()"]
        finish(sim, known)


def test_a_fork_opens_compares_and_goes_on_with_what_it_inherited(unpack):
    known = unpack("town")["fork"]
    assert_whole(Run.open("fork.db"), known)
    with Simulation.resume("fork.db", model=scripted(known), backend="process") as sim:
        assert sim.world.levee.layers == 2
        finish(sim, known)
    assert compare("run.db", "fork.db").first_tick == 3
    assert "levee.layers = 2" in data_in(Run.open("fork.db").report("fork.html", parent="run.db"))


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_run_resumes_and_pays_for_no_reply_twice(unpack, name):
    known = unpack(name)
    assert Path("run.db-wal").stat().st_size
    waiting = Path("run.db-lock").read_bytes().rstrip(b"\0").splitlines()
    assert len(waiting) == known["waiting"]
    model = scripted(known)
    with Simulation.resume("run.db", model=model, backend="process") as sim:
        finish(sim, known)
    # A waiting reply serves only the very same request, and a prompt may have been reworded.
    asked = {digest for (digest,) in sql("run.db", "SELECT digest FROM calls")}
    reworded = sum(json.loads(line)[3] not in asked for line in waiting)
    assert len(model.requests) == known["calls_left"] + reworded
    # A reply that could not be used was paid for all the same.
    assert len(Run.open("run.db").calls()) == known["calls_in_all"] + reworded


KEPT = {
    "ada": [
        "items == ['saw', 'file'] and items is shop.items and top is shop.bins['top']",
        "bins is shop.bins and tags is shop.tags and lookup('top') == [1]",
        "[list(keys), list(values), list(pairs)] == [['top'], [[1]], [('top', [1])]]",
        "union == {'old', 'new'}",
        "container_types[:6] == [type(x) for x in (items, bins, tags, keys, values, pairs)]",
        "container_types[6] is type(tags | {'new'})",
        "list(ledger.lines) == list(shop.ledger.lines) == ['opened']",
        "odds[:-1] == shop.odds[:-1] and odds[2].calls == 3 and odds[-1].sum() == 3",
        "pay.__name__ == unbound.__name__ == later.func.__name__ == 'pay' and law()",
        "friend is shop.smiths[1] is by_ref['smith'] and observe() == me.observe()",
        "helpers == [rest, remember, recall, llm_query, llm_query_batched, history, finish]",
        "skill_helpers == [activate_skill, read_skill_file, save_skill]",
        "stand_ins == [getattr, setattr, vars, print] and search == history.search",
        "sqrt(4) == math.sqrt(4) == json.loads('2')",
        "tool(2) == 4 and each([1, 2]) == [2, 4] and await deferred(3) == 6",
        "method('SELECT 3').fetchall() == bridged.execute('SELECT 3').fetchall() == [(3,)]",
        "fetch() == (1,) and rows.fetchall() == [(2,)]",
        "cursor.execute('SELECT 4').fetchone() == (4,)",
        "own[:3] == [Point(1), Pair(2), Colour.RED] and (own[3].n, own[4].n) == (7, 2)",
        "isinstance(own[5], Oops) and count() == 2",
        "type(caught(lambda: friend.plan)) is type(errors[0])",
        "postage(box.kilos) == 7 and isinstance(box, Box) and FREE_FROM == 50",
        "read_skill_file('postage', 'zones.csv') == '1'",
        "answer.ok and answer.value == 6 and answers[0].value == 6 and asked == 8",
        "repr(colleague) == repr(helper) and type(child) is type(helper)",
        "till.put(2) is None and till.cash == 2 and office.clerks[0].desk == 4",
        "triple(2) == 6 and prices == {'saw': 4}",
    ],
    "reader": ["slug('A b') == 'a-b'"],
    "helper": ["numbers == [1, 2, 3]"],
    "taker": [
        "table.price.sum() == imported.price.sum() == 2 and own[0].x == 1",
        "gift[0](9) == 3 and gift[1].length == 9 and gift[2] == rest",
    ],
}
REFUSED = [
    *("import fractions", "divmod(1, 1)", "'a'.swapcase()", "'WHISPER'", "'SHOUT'", "eval('1')"),
    *("prices['saw'] = 0", "me.pay(99)", "friend.plan", "till.log", "till.put(-99)"),
]


def double(n: int) -> int:
    return 2 * n


@either_source
@pytest.mark.parametrize("backend", ["inline", "process"])
def test_a_lasting_runtime_gives_back_every_kind_of_thing(unpack, source, backend):
    known = unpack("runtime")
    if not same_python(known):
        pytest.skip("its rule and its script's classes are another Python's bytecode")
    leave_only(source, "runtime.db")
    with Runtime(backend, path="runtime.db") as rt, closing(sqlite3.connect(":memory:")) as db:
        assert rt.retrieve("restored_from") == source
        assert (rt.limits.time, rt.limits.output) == (20, 3_000)
        assert sorted(rt.sessions) == ["ada", "ada/child", "giver", "helper", "reader", "taker"]
        rt.bridge("double", double)
        rt.bridge("db", db)
        for name, claims in KEPT.items():
            for claim in claims:
                result = rt.session(name).execute(f"assert {claim}")
                assert (result.error, result.output) == (None, ""), claim
        ada = rt.session("ada")
        assert [cell for cell in REFUSED if ada.execute(cell).ok] == []
        assert ada.execute("kinds = [type(error).__name__ for error in errors]").ok
        assert ada.retrieve("kinds") == known["errors"]
        assert rt.execute("shop.items.append('awl')\nundone = repr(nails[0])").ok
        assert "Nail" in rt.retrieve("undone") and ada.retrieve("items")[-1] == "awl"
        contract = rt.session("taker").retrieve("contract", trust=True)
        assert isinstance(contract.__metadata__[0], Columns)

        cell = "finish([errand('Again.', returns=int).value, own_tool(5), *recall('saw', 1)])"
        model = ScriptedModel([f"```python\n{cell}\n```"])
        helper = Agent("helper", model=ScriptedModel(["```python\nfinish(9)\n```"]), runtime=rt)
        leader = Agent("ada", model=model, runtime=rt, tools=[double], agents=[helper])
        assert leader.run("Go on.", returns=list).value == [9, 10, "The saw is blunt."]
        assert "Keep things." in everything_in(model.requests[0])


@either_source
def test_an_action_that_was_kept_in_a_variable_can_be_called(unpack, source):
    if not same_python(unpack("runtime")):
        pytest.skip("its rule and its script's classes are another Python's bytecode")
    leave_only(source, "runtime.db")
    with Runtime("inline", path="runtime.db") as rt:
        assert rt.session("ada").execute("pay(1); unbound(me, 1); later()").error is None
        assert rt.ref("shop").smiths[0].coins == 7


def released_repr(value, then):
    """Without the fields that its classes have gained since, which must have their defaults."""
    text = repr(value)
    for part in walk([value]).values():
        fields = dataclasses.fields(part) if dataclasses.is_dataclass(type(part)) else ()
        for field in (each for each in fields if added_field in each.metadata):
            if f"{field.name}=" not in then:
                text = text.replace(f", {field.name}={field.default!r}", "")
    return text


@either_source
def test_public_classes_and_their_objects_are_found_by_their_stored_names(unpack, source):
    known = unpack("public")
    leave_only(source, "runtime.db")
    with Runtime("inline", path="runtime.db") as rt:
        assert rt.retrieve("restored_from") == source
        public, values = rt.retrieve("public", trust=True), rt.retrieve("values", trust=True)
        result = rt.retrieve("result", trust=True)
    assert public == {name: getattr(townsim, name) for name in known["names"]}
    assert [type(value) for value in values] == [getattr(townsim, x) for x in known["classes"]]
    assert list(map(released_repr, values, known["values"])) == known["values"]
    assert (result.ok, result.output.strip()) == (True, "paid")
    assert [(change.field, change.new) for change in result.changes] == [("coins", 2)]


def test_the_fixtures_hold_every_kind_of_entry(unpack):
    kinds = set()
    for name, path in (("runtime", "runtime.db"), ("sealed", "run.db")):
        unpack(name)
        kinds.update(kind for (kind,) in sql(path, "SELECT kind FROM entries"))
    assert kinds == {
        *("Define", "Inject", "Hand", "Bridge", "OfferSkills", "SkillSaved", "Answer", "Cell"),
        *("OpenSession", "CloseSession", "Reveal", "RefCell", "Setup", "BeginTick", "Cast"),
        *("Observe", "Step", "Survey"),
    }


def test_a_stage_whose_contract_names_our_classes_is_not_paid_for_again(unpack):
    pytest.importorskip("pandas", "3.1")  # an older one pickles the input to another fingerprint
    unpack("pipeline")
    contract = Annotated[pd.DataFrame, Columns(price=float)]
    with Runtime("inline") as rt:
        stage = Stage(
            Agent("doubler", model=ScriptedModel([]), runtime=rt),
            "Double",
            inputs={"prices": contract, "spent": Usage},
            outputs={"table": contract, "cost": Usage},
        )
        pipeline = Pipeline([stage], out="pipeline.db")
        outputs = pipeline.run(prices=pd.DataFrame({"price": [1.5]}), spent=Usage(calls=2))
    assert [attempt.status for attempt in outputs.attempts] == ["reused"]
    assert (outputs["table"].price.tolist(), outputs["cost"]) == ([3.0], Usage(calls=2))
    assert "doubler" in data_in(Run.open("pipeline.db").report("pipeline.html"))


def test_an_old_experiment_reports_and_its_trials_replay(others):
    assert "lucky" in data_in(ExperimentResults.open("experiment").report("page.html"))
    assert Simulation.replay("experiment/trials/lucky/seed-0.db", backend="inline").ok


class Till(townsim.Entity):
    refunded: int = 0

    @townsim.action
    def refund(self, cents: int) -> None:
        if cents < 50:
            raise ValueError("the least refund is 50")
        self.refunded += cents


def test_an_evaluation_exports_the_same_records_and_its_notes_open(unpack):
    """Nothing reads trajectories back, so it is their readers who need the shape to stay."""
    known = unpack("evaluation")
    task = townsim.Task(
        name="refund",
        setup=lambda runtime: runtime.inject("till", Till()),
        turns="Refund 12 dollars.",
        checks={"refunded": lambda till: till.refunded == 1_200},
    )
    model = ScriptedModel(known["replies"])
    result = townsim.evaluate(task, model, interfaces="code", backend="inline")
    result.export("now.jsonl")
    then, now = (json.loads(Path(x).read_text()) for x in ("trajectories.jsonl", "now.jsonl"))
    for record in (then, now):
        record["messages"] = [
            m if m["role"] == "assistant" else m["role"] for m in record["messages"]
        ]
    counted = [key for key in then if "tokens" in key]  # they follow the prompts' length
    assert then.keys() <= now.keys()
    assert all(now[key] == then[key] for key in then.keys() - counted)
    assert known["summary"][0].keys() <= result.summary()[0].keys()
    notes = Notes("notes.yaml")
    notes.approve("Till.refund")
    assert notes.shown == {"Till.refund": "Give cents."}


def test_an_automl_model_predicts_without_townsim(unpack):
    pytest.importorskip("sklearn", "1.9.1")  # the version that fitted it
    known = unpack("automl")
    program = (
        "import pickle, sys; sys.modules['townsim'] = None;"
        f"print(pickle.load(open('model.pkl', 'rb')).predict({known['rows']}).tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-W", "error", "-c", program])
    assert json.loads(printed) == pytest.approx(known["predictions"])


def test_an_automl_run_opens_and_reports(unpack):
    known = unpack("automl")
    assert json.loads(Path("report.json").read_text())["target"] == "price"
    assert Run.open("run.db").stages() == known["stages"]
    assert known["stages"][0]["name"] in data_in(Run.open("run.db").report("report.html"))


def stored_modules(path):
    with closing(sqlite3.connect(path)) as db:
        stored = stored_sources(read_definitions(lambda query: db.execute(query).fetchall()))
    return {name: source.text for name, source in stored.items()}


@pytest.mark.parametrize("backend", ["inline", "process"])
def test_an_experiment_on_a_built_in_world_takes_more_seeds_with_its_own_code(
    unpack, caplog, backend
):
    known = unpack("experiment")
    shutil.unpack_archive("town.tar", filter="data")
    results = townsim.Experiment("town", seeds=2, **known["plan"]).run("town", backend=backend)
    assert [trial.status for trial in results.trials] == ["finished"] * 4
    assert [trial.series for trial in results.trials] == known["series"]
    old, new = (stored_modules(f"town/trials/storm/seed-{seed}.db") for seed in (0, 1))
    assert new == old
    warnings = caplog.text
    caplog.clear()

    with pytest.raises(townsim.UsageError, match="agents has changed"):
        townsim.Experiment("town", seeds=2, **known["plan"] | {"agents": 4}).run("town")
    afresh = townsim.Experiment("town", seeds=1, **known["plan"])
    afresh.run("town", overwrite=True, backend=backend)
    present = stored_modules("town/trials/storm/seed-0.db")
    assert "townsim.worlds.text_file" not in present
    if present != old or same_python(known):  # another Python digests the same source otherwise
        assert ("another version of a built-in world" in warnings) == (present != old)
