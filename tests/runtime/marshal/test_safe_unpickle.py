"""A kernel cannot choose code for the host to run, unless the caller trusts it.

The effect that these tests try for is a marker file in their own folder.
"""

import dataclasses
import enum
import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from backends import without_ray  # noqa: F401
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from townsim import Agent, Entity, Runtime, ScriptedModel, UsageError
from townsim.protocol import Payload, RefValue


class Mood(enum.Enum):
    CALM = "calm"


class Crate(Entity):
    content: object = None


class Note:
    def __init__(self, path=None):
        if path:
            Path(path).touch()


class Log:
    path = None

    def __setstate__(self, state):
        if state["path"]:
            Path(state["path"]).touch()


class Plugin:
    def __setstate__(self, state):
        self.version = importlib.import_module(state["module"]).VERSION


class Scratch:
    def __del__(self):
        if hasattr(self, "path"):
            Path(self.path).touch()


def touch(path):
    Path(path).touch()


def never_sent(path):
    Path(path).touch()


@pytest.fixture
def marker(tmp_path):
    yield str(tmp_path / "marker")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "recipe",
    ["Note, (marker,)", "touch, (marker,)", "Log, (), {'path': marker}", "getattr, (Note, 'mro')"],
)
def test_a_cell_cannot_have_the_hosts_own_code_called(shared, marker, recipe):
    session = shared.session("eve", Note=Note, Log=Log, touch=touch, marker=marker)
    made = session.execute(f"class Trap:\n    def __reduce__(self): return {recipe}\nx = [Trap()]")
    assert made.ok, made.error
    with pytest.raises(UsageError, match="x cannot be retrieved.*trust=True"):
        session.retrieve("x")


def test_an_agents_code_needs_trust_and_then_works_with_its_globals(shared):
    shared.inject("rate", 3)
    session = shared.session("coder")
    session.execute(
        "import collections.abc\n"
        "extra = [1]\n"
        "def tax(n): return n * rate + sum(x for x in extra)\n"
        "class Base:\n    def due(self): return tax(math.floor(2.5))\n"
        "class Bill(Base):\n"
        "    @property\n"
        "    def total(self):\n"
        "        try: return super().due() + isinstance([], collections.abc.Sized)\n"
        "        except KeyError: return None\n"
        "bill = Bill()"
    )
    with pytest.raises(UsageError, match=r"bill cannot be .*code.*\(Bill, Base, tax\).*trust=True"):
        session.retrieve("bill")
    bill = session.retrieve("bill", trust=True)
    session.close()
    assert bill.total == 8


def test_an_agents_classes_without_code_come_back_as_data(ada):
    made = ada.execute(
        "from dataclasses import dataclass, field\n"
        "from enum import Enum\n"
        "from typing import NamedTuple\n"
        "class Size(Enum):\n    BIG = 2\n"
        "class Spot(NamedTuple):\n    x: int\n    y: int = 0\n"
        "@dataclass(frozen=True)\nclass Egg:\n    size: Size\n    at: 'Spot'\n"
        "@dataclass(slots=True)\nclass Box:\n    eggs: list = field(default_factory=list)\n"
        "box = Box([Egg(Size.BIG, Spot(1))])\n"
        "@dataclass\nclass Loud:\n    n: int\n    def __repr__(self): return 'LOUD'\n"
        "loud = Loud(1)"
    )
    assert made.ok, made.error
    box = ada.retrieve("box")
    assert repr(box) == "Box(eggs=[Egg(size=<Size.BIG: 2>, at=Spot(x=1, y=0))])"
    assert dataclasses.is_dataclass(box) and box == ada.retrieve("box")
    with pytest.raises(UsageError, match=r"\(Loud\).*trust=True"):
        ada.retrieve("loud")


def test_fitted_estimators_need_no_trust(shared):
    x, y = np.arange(40.0).reshape(20, 2), np.arange(20) // 10
    steps = make_pipeline(StandardScaler(), KNeighborsClassifier())
    models = [
        RandomForestClassifier(3),
        HistGradientBoostingClassifier(max_iter=2, min_samples_leaf=2),
        GridSearchCV(steps, {"kneighborsclassifier__n_neighbors": [1, 3]}, cv=2, scoring="f1"),
    ]
    session = shared.session("fitter", models=models, x=x, y=y)
    assert (result := session.execute("for model in models: model.fit(x, y)")).ok, result.error
    for model in session.retrieve("models", list[BaseEstimator]):
        assert model.predict(x[[0, -1]]).tolist() == [0, 1]


def test_a_finish_value_with_code_goes_back_to_the_model_unless_trusted(shared):
    code = (
        "```python\n"
        "class Twice(TransformerMixin, BaseEstimator):\n"
        "    def fit(self, x, y=None):\n        self.by_ = 2\n        return self\n"
        "    def transform(self, x): return x * self.by_\n"
        "finish(Pipeline([('twice', Twice())]).fit(frame))\n```"
    )
    frame = pd.DataFrame({"a": [1, 2]})
    classes = {x.__name__: x for x in (BaseEstimator, TransformerMixin, Pipeline)}
    shared.session("trainer", frame=frame, **classes)
    model = ScriptedModel([code, code, code])
    agent = Agent("trainer", model=model, runtime=shared)
    assert agent.run("Fit", returns=Pipeline, max_steps=2).stop_reason == "max_steps"
    told = model.requests[-1].messages[-1].content
    assert "(Twice)" in told and "trust=True" in told
    fitted = agent.run("Fit", returns=Pipeline, trust=True).value
    assert fitted.transform(frame)["a"].tolist() == [2, 4]


def during_an_import(folder, work):
    path = folder / "calls_back.py"
    path.write_text("result = work()")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    module.work = work
    spec.loader.exec_module(module)
    return module.result


def test_retrieving_during_an_import_refuses_effects_but_may_import(tmp_path, marker, monkeypatch):
    with Runtime("process") as runtime:
        runtime.inject("log", Log()).path = marker
        runtime.inject("plugin", Plugin()).module = "needed_by_plugin"
        (tmp_path / "needed_by_plugin.py").write_text("VERSION = 3")
        monkeypatch.syspath_prepend(tmp_path)
        with pytest.raises(UsageError, match="would have an effect in the host"):
            during_an_import(tmp_path, lambda: runtime.retrieve("log"))
        assert "needed_by_plugin" not in sys.modules
        assert during_an_import(tmp_path, lambda: runtime.retrieve("plugin")).version == 3
    del sys.modules["needed_by_plugin"]


@pytest.fixture(scope="module")
def marshaller():
    """The host's end of a runtime, to be handed what a kernel that was taken over might write."""
    with Runtime("process") as runtime:
        runtime.inject("sent", [Note(), Log(), Scratch, touch, Mood.CALM, Crate(), pd.DataFrame()])
        run = subprocess.run
        runtime.inject("shell", lambda command: run(command))
        yield runtime._client.marshaller


def named(module, name):
    return f"c{module}\n{name}\n".encode()


def value(data):
    return pickle.dumps(data, 2)[2:-1]


def call(function, *args):
    return function + b"(" + b"".join(args) + b"tR"


def forgeries(marker):
    here, path = __name__, value(marker)
    hook, member = named("townsim", "townsim_hook"), named("builtins", "getattr")
    calm = call(named(here, "Mood"), value("calm"))
    method = call(named("cloudpickle.cloudpickle", "_builtin_type"), value("MethodType"))
    return {
        "a system call": call(named("os", "mkdir"), path),
        "eval": call(named("builtins", "eval"), value(f"open({marker!r}, 'w')")),
        "the old way to call": b"(" + path + b"ios\nmkdir\n",
        "a dotted walk": call(named(here, "os.mkdir"), path),
        "a walk from an allowlisted module": call(
            named("pandas.core.frame", "sys.modules.get"), path
        ),
        "a writer from an allowlisted package": call(named("pandas", "ExcelWriter"), path),
        "a method of an allowlisted class": call(
            member, named("pathlib", "PosixPath"), value("touch")
        ),
        "a function's globals": call(member, named(here, "touch"), value("__globals__")),
        "a function that was not sent": named(here, "never_sent"),
        "what a sent function uses": named("subprocess", "run"),
        "the class of code": call(hook, value("named"), value("builtins:code")),
        "a function made from parts": call(hook, value("function")),
        "a new class": call(named("builtins", "type"), value("A"), value(()), value({})),
        "a call of a partial": call(
            call(named("functools", "partial"), named(here, "touch"), path)
        ),
        "a constructor by the back door": call(
            named("copyreg", "_reconstructor"), named(here, "Note"), named(here, "Note"), path
        ),
        "a call made by an allowlisted function": call(
            named("numpy.random._pickle", "__generator_ctor"), path, named(here, "touch")
        ),
        "a finalizer": named(here, "Scratch") + b")\x81" + value({"path": marker}) + b"b",
        "a change to a class": named(here, "Note") + value((None, {"hacked": 1})) + b"b",
        "a change to a function": named(here, "touch") + value({"hacked": 1}) + b"b",
        "the same through a method": (
            call(method, named(here, "touch"), path) + value({"hacked": 1}) + b"b"
        ),
        "a change to an enum's member": calm + value({"hacked": 1}) + b"b",
        "an array over raw memory": call(named("numpy", "ndarray"), value(1), value("O")),
        "source in a field's name": call(
            hook, *map(value, ["class", "namedtuple", "A", [("a=1", {})], {"defaults": []}])
        ),
        "an import": named("this", "s"),
        "an import in an allowlisted package": named("sklearn.tree.tests.test_tree", "Tree"),
    }


@pytest.mark.parametrize("trick", forgeries(""))
def test_a_forged_pickle_is_refused(marshaller, marker, trick):
    with pytest.raises(UsageError):
        marshaller.unpack(Payload(b"\x80\x04" + forgeries(marker)[trick] + b"."))
    assert not any(hasattr(thing, "hacked") for thing in (Note, touch, Mood.CALM))
    assert not {"this", "sklearn.tree.tests"} & sys.modules.keys()


def test_such_a_pickle_does_its_work_when_trusted(marshaller, tmp_path):
    marshaller.unpack(
        Payload(forgeries(str(tmp_path / "made"))["a system call"] + b"."), trust=True
    )
    assert os.path.isdir(tmp_path / "made")


def test_forged_fields_and_scalars_are_refused(marshaller, marker):
    def made_by(name, *args, **more):
        return {"$box": {"$object": {"make": {"$named": name}, "args": list(args), **more}}}

    for encoded in (
        made_by("os:mkdir", marker),
        made_by(f"{__name__}:Note", marker),
        made_by("copyreg:__newobj__", {"$named": f"{__name__}:Log"}, state={"path": marker}),
        made_by(f"{__name__}:Mood", "calm", state={"hacked": 1}),
        {"$record": [f"{__name__}:Scratch", {"path": marker}]},
        {"$enum": ["this:Mood", "CALM"]},
    ):
        entities = [(f"{__name__}:Crate", {"content": encoded})]
        with pytest.raises(UsageError, match="trust=True"):
            marshaller.unpack(Payload(pickle.dumps(None), entities=entities))
        with pytest.raises(UsageError, match="trust=True"):
            marshaller.scalar(RefValue("scalar", encoded))
    with pytest.raises(UsageError, match="trust=True"):
        marshaller.entity_class("this:Crate")
    assert "this" not in sys.modules and not hasattr(Mood.CALM, "hacked")
